"""`j1939`: the PDU as a long PGN. `secoc.core.j1939` has the transfers, since PGNs share those."""

from collections.abc import Callable
from functools import partial

from dbc import transport
from dbc.frames import FD_FLAGS, j1939_pgn
from secoc.core.carriers.ends import Sender, VerifyingReceiver
from secoc.core.freshness import SendError
from secoc.core.j1939.outbound import Line, Outgoing
from secoc.core.timers import Timers
from secoc.core.verifier import Verified


class TransportSender(Sender):
    line: Callable[[tuple[int, int]], Line]  # between two addresses; the station sets it

    def _attach(self, timers: Timers) -> None:
        self._used: set[Line] = set()
        self._error: SendError | None = None

    @property
    def busy(self) -> bool:
        return any(line.busy for line in self._used)

    def pdu(self, payload: bytes, can_id: int) -> bytes:
        as_received = transport.frame_id(j1939_pgn(can_id), *transport.ends_of(can_id))
        payload, trailer = self._seal(payload, as_received)
        return self.codec.header(payload) + payload + trailer

    def fitted(self, data: bytes) -> bytes:
        """The payload in what a program gives. Raises InputError for a wrong length."""
        return data if len(data) in self._lengths else self._payload_in(data)

    def carry_now(self, can_id: int, payload: bytes, flags: int, now: float) -> str | None:
        line, self._error = self.line(transport.ends_of(can_id)), None
        self._used.add(line)
        idle, pgn = not line.busy, j1939_pgn(can_id)
        # One to another destination could overtake this, and receivers would then take this for old.
        crossing = any(other.carries(pgn) for other in self._used - {line})
        if crossing or not line.send(Outgoing(pgn, partial(self._made, payload, can_id), self._aborted), now):
            raise self._refusal("queue_full", "earlier transfers are still under way; send less often")
        if idle and self._error:
            raise self._error
        return None

    def _made(self, payload: bytes, can_id: int) -> bytes | None:
        try:
            return self.pdu(payload, can_id)
        except SendError as error:
            self._error = error
            return None

    def _aborted(self) -> None:
        self._refusal("no_flow_control", "its destination did not take the transfer; is it running?")


class TransportReceiver(VerifyingReceiver):
    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        self.verifier.reject("no_trailer", (can_id, data, flags))  # with its trailer it never fits one frame

    def open(self, pdu: bytes, can_id: int, now: float) -> Verified | None:
        parts = self._codec.split(pdu, self._codec.trailer_bytes)
        if parts is None:
            self.verifier.reject("bad_length")
            return None
        verdict = self.verifier.verify(*parts, can_id)
        if isinstance(verdict, Verified):
            return verdict
        self.verifier.give_up(verdict, *parts, now, can_id)
        return None

    def take(self, pdu: bytes, can_id: int, now: float) -> None:
        if (payload := self.open(pdu, can_id, now)) is not None:
            self.deliver(self.message, payload, can_id, payload, FD_FLAGS if len(payload) > 8 else 0, now)
