"""What the sending end and the receiving end of every carrier share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from functools import partial

from dbc.errors import InputError, SecocError
from dbc.frames import padded
from dbc.model import Secured
from keymgmt.events import Event, Report
from secoc.core.freshness import SendError
from secoc.core.pdu import Codec
from secoc.core.port import Handler, Port
from secoc.core.timers import Timers
from secoc.core.verifier import Lane, Verifier

Deliver = Callable[[Secured, bool, int, bytes, int, float], None]  # message, verified, id, data, flags, now


class Sender:
    """`inline` and `append`. `send` raises InputError for a wrong length, and SendError otherwise."""

    def __init__(
        self,
        message: Secured,
        port: Port,
        timers: Timers,
        report: Report,
        on_failure: Callable[[SecocError], None],
    ) -> None:
        self.message, self.codec = message, Codec(message.layout)
        self.lane: Lane | None = None
        self.sent = 0
        self.unsent: Counter[str] = Counter()
        self._port, self._report, self._on_failure = port, report, on_failure
        self._frame_bytes = message.length if message.carrier == "inline" else 0
        self._attach(timers)

    def _attach(self, timers: Timers) -> None:
        # Nearly every payload has one length, and its frame one shape.
        layout = self.message.layout
        self._usual_bytes = -1 if layout.header_bytes else layout.length
        length = padded(max(layout.pdu_bytes, self._frame_bytes))
        self._padding, self._flags = bytes(length - layout.pdu_bytes), self._port.flags_for(length)

    @property
    def busy(self) -> bool:
        return False

    def send(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        if len(data) == self._usual_bytes:
            payload, trailer = self._seal(data)
            return self._port.transmit(can_id, payload + trailer + self._padding, flags or self._flags)
        payload, trailer = self._seal(self._payload_in(data))
        pdu = self.codec.header(payload) + payload + trailer
        self._transmit(can_id, pdu.ljust(self._frame_bytes, b"\0"), flags)

    def _transmit(self, can_id: int, data: bytes, flags: int) -> None:
        length = padded(len(data))
        self._port.transmit(can_id, data.ljust(length, b"\0"), flags or self._port.flags_for(length))

    def _payload_in(self, data: bytes) -> bytes:
        """Programs may also give a whole frame, with its padding or with room for an inline trailer."""
        if len(data) in self.codec.lengths:
            return data
        message, layout = self.message, self.message.layout
        if len(data) not in (message.length, padded(message.length)):
            lengths = self.codec.lengths
            wanted = f"{lengths[0]} to {lengths[-1]}" if layout.dynamic else message.length
            advice = "if the DBC is wrong, set length_bytes or dynamic_length"
            text = f"takes {wanted} bytes, not {len(data)}; {advice}"
            self._refusal("bad_length", f"it {text}")
            raise InputError(f"{message.name} {text}")
        start = layout.header_bytes if self._frame_bytes else 0
        return data[start : start + layout.length]

    def _seal(self, payload: bytes) -> tuple[bytes, bytes]:
        try:
            if self.lane is None:
                raise SendError("no_key", "it has no key; the node has not joined, or has been stopped")
            key, freshness = self.lane
            sealed = self.codec.seal(key, payload, freshness.next())
        except SendError as error:
            raise self._refusal(error.reason, str(error)) from None
        except SecocError as error:
            self._on_failure(error)
            raise self._refusal("unavailable", str(error)) from None
        self.sent += 1
        return sealed

    def _refusal(self, reason: str, text: str) -> SendError:
        self.unsent[reason] += 1
        self._report(Event("not_sent", text, None, self.message.bus, self.message.name, reason))
        return SendError(reason, f"{self.message.name} was not sent: {text}")


class Receiver(ABC):
    def __init__(self, verifier: Verifier, port: Port, timers: Timers, deliver: Deliver) -> None:
        self.verifier, self.message = verifier, verifier.message
        self.on_verified: Handler = partial(deliver, self.message, True)
        self.on_unverified: Handler = partial(deliver, self.message, False)
        self._codec = verifier.codec
        port.handlers |= dict.fromkeys(self.message.ids, self._receive)
        self._attach(port, timers)

    @abstractmethod
    def _attach(self, port: Port, timers: Timers) -> None: ...

    @abstractmethod
    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None: ...

    def _deliver_unverified(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        self.verifier.unverified += 1
        self.on_unverified(can_id, data, flags, now)

    def refusing(self, reason: str) -> Handler:
        return lambda can_id, data, flags, now: self.verifier.reject(reason)
