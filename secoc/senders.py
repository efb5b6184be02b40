"""The sending end of each carrier: a payload in, secured frames out."""

from collections import Counter
from collections.abc import Callable

from dbc.errors import InputError, SecocError
from dbc.frames import padded
from dbc.model import Secured
from keymgmt.events import Event, Report
from secoc.freshness import SendError
from secoc.pdu import Codec
from secoc.port import Port
from secoc.segments import Segmenter
from secoc.timers import Timers
from secoc.verifier import Lane

_QUEUED_PDUS = 16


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


class CompanionSender(Sender):
    def send(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        assert self.message.companion_id is not None
        payload, trailer = self._seal(self._payload_in(data))
        self._transmit(can_id, self.codec.header(payload) + payload, flags)
        self._transmit(self.message.companion_id, trailer, self.message.flags)


class SegmentedSender(Sender):
    def _attach(self, timers: Timers) -> None:
        flow_control_id = self.message.flow_control_id
        self._error: SendError | None = None
        self._segmenter = Segmenter(
            self._port, timers, self.message.id, _QUEUED_PDUS, self._aborted, flow=flow_control_id is not None
        )
        if flow_control_id is not None:
            self._port.handlers[flow_control_id] = self._segmenter.flow_control

    @property
    def busy(self) -> bool:
        return self._segmenter.busy

    def send(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        payload = self._payload_in(data)
        idle, self._error = not self.busy, None
        if not self._segmenter.send(lambda: self._pdu(payload), now):
            raise self._refusal("queue_full", "earlier transfers are still under way; send less often")
        if idle and self._error:
            raise self._error

    def _pdu(self, payload: bytes) -> bytes | None:
        try:
            return self.codec.header(payload) + b"".join(self._seal(payload))
        except SendError as error:
            self._error = error
            return None

    def _aborted(self) -> None:
        self._refusal("no_flow_control", "the receiver did not take the transfer; is it running?")


SENDERS = {"inline": Sender, "append": Sender, "companion": CompanionSender, "isotp": SegmentedSender}
