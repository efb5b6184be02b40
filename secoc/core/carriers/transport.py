"""`j1939`: the PDU as a long PGN. `secoc.core.j1939` has the transfers, since PGNs share those."""

from collections.abc import Callable

from dbc import transport
from dbc.frames import FD_FLAGS, j1939_pgn
from secoc.core.carriers.ends import VerifyingReceiver
from secoc.core.carriers.transfers import TransferSender
from secoc.core.j1939.outbound import Line
from secoc.core.parcels import Parcel
from secoc.core.timers import Timers
from secoc.core.verifier import Verified


class TransportSender(TransferSender):
    line: Callable[[tuple[int, int]], Line]  # between two addresses; the station sets it

    def _attach(self, timers: Timers) -> None:
        self._used: set[Line] = set()

    @property
    def busy(self) -> bool:
        return any(line.busy for line in self._used)

    def pdu(self, payload: bytes, can_id: int) -> bytes:
        as_received = transport.frame_id(j1939_pgn(can_id), *transport.ends_of(can_id))
        return super().pdu(payload, as_received)

    def fitted(self, data: bytes) -> bytes:
        """The payload in what a program gives. Raises InputError for a wrong length."""
        return data if len(data) in self._lengths else self._payload_in(data)

    def _queue(self, parcel: Parcel, now: float) -> bool:
        line, pgn = self.line(transport.ends_of(parcel.subject)), j1939_pgn(parcel.subject)
        self._used.add(line)
        # One to another destination could overtake this, and receivers would then take this for old.
        crossing = any(other.carries(pgn) for other in self._used - {line})
        return not crossing and line.send(parcel._replace(subject=pgn), now)


class TransportReceiver(VerifyingReceiver):
    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        self.verifier.reject("no_trailer", (can_id, data, flags))  # with its trailer it never fits one frame

    def open(self, pdu: bytes, can_id: int, now: float) -> Verified | None:
        parts = self._codec.split(pdu, self._codec.trailer_bytes)
        if parts is None:
            self.verifier.reject("bad_length")
            return None
        verdict = self.verifier.verify(*parts, can_id, now - self._port.lag_s)
        if isinstance(verdict, Verified):
            return verdict
        self.verifier.give_up(verdict, *parts, now, can_id)
        return None

    def take(self, pdu: bytes, can_id: int, now: float) -> None:
        if (payload := self.open(pdu, can_id, now)) is not None:
            flags = FD_FLAGS if len(payload) > 8 else 0
            self.deliver(self.message, payload, can_id, payload, flags, now - self._port.lag_s)
