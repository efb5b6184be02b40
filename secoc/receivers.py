"""The receiving end of each carrier: frames in, verified payloads out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from dbc.frames import FD_FLAGS, padded
from dbc.model import BLOCK_FRAMES, COMPANION_PAYLOADS, Secured
from secoc.port import Handler, Port
from secoc.segments import Reassembler
from secoc.timers import Timers
from secoc.verifier import Verifier

Deliver = Callable[[Secured, bool, int, bytes, int, float], None]  # message, verified, id, data, flags, now

COMPANION_WAIT_S = 0.25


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


class FrameReceiver(Receiver):
    """`inline` and `append`: the whole PDU in one frame."""

    def _attach(self, port: Port, timers: Timers) -> None:
        message, layout = self.message, self.message.layout
        self._inline = message.carrier == "inline"
        self._frame_bytes = message.length if self._inline else 0
        self._kept_flags = FD_FLAGS if self._inline or message.fd else 0

        # Nearly every frame has one fixed shape, and is cut without asking the codec.
        fixed = not (layout.header_bytes or layout.dynamic or self._frame_bytes > layout.pdu_bytes)
        self._usual_bytes = padded(layout.pdu_bytes) if fixed else -1
        self._payload, self._trailer = slice(layout.length), slice(layout.length, layout.pdu_bytes)

    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        if len(data) == self._usual_bytes:
            payload, trailer = data[self._payload], data[self._trailer]
        elif parts := self._codec.split(data, self._codec.trailer_bytes, self._frame_bytes):
            payload, trailer = parts
        else:
            plain = self.verifier.observe and len(data) <= padded(self.message.length)
            self.verifier.reject("no_trailer" if len(data) == padded(self.message.length) else "bad_length")
            if plain:
                self._deliver_unverified(can_id, data, flags, now)
            return
        clear = self.verifier.verify(payload, trailer)
        if clear is not None:
            if self._inline:  # bytes past the trailer are not under the MAC
                clear = (self._codec.header(clear) + clear + trailer).ljust(self._frame_bytes, b"\0")
            self.on_verified(can_id, clear, flags & self._kept_flags, now)
            return
        self.verifier.reject(self.verifier.diagnose(payload, trailer, now))
        if self.verifier.observe:
            whole = self._inline or len(data) == padded(self.message.length)
            self._deliver_unverified(can_id, data if whole else payload, flags & self._kept_flags, now)


@dataclass(slots=True, eq=False)
class _Waiting:
    data: bytes
    until: float
    can_id: int = 0
    flags: int = 0
    counted: bool = False  # a trailer has failed against it, which was its rejection
    delivered: bool = False


class CompanionReceiver(Receiver):
    """The payload in its own frame, the trailer in a second one, which may also arrive first.

    A trailer is tried against the last few payloads, and a match consumes only that one. A failed
    trailer evicts nothing.
    """

    def _attach(self, port: Port, timers: Timers) -> None:
        assert self.message.companion_id is not None
        port.handlers[self.message.companion_id] = self._receive_trailer
        self._payloads: list[_Waiting] = []
        self._early: _Waiting | None = None  # a trailer that no payload was waiting for
        self._paired = False  # in observe mode, payloads wait only while trailers are coming
        self._timer = timers.timer(self._expire)

    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        parts = self._codec.split(data, 0)
        if parts is None:
            self.verifier.reject("bad_length")
            if self.verifier.observe:
                self._deliver_unverified(can_id, data, flags, now)
            return
        waiting = _Waiting(parts[0], now + COMPANION_WAIT_S, can_id, flags)
        if self._early and self._try(waiting, self._early.data, now):
            self._early = None
            return
        if len(self._payloads) == COMPANION_PAYLOADS:
            self._give_up(self._payloads.pop(0), now)
        self._payloads.append(waiting)
        self._timer.set(waiting.until)
        if self.verifier.observe and not self._paired:
            self._release(waiting, now)

    def _receive_trailer(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        size = self._codec.trailer_bytes
        if len(data) != size and len(data) != padded(size):
            return self.verifier.reject("bad_length")
        trailer = data[:size]
        for waiting in reversed(self._payloads):
            if self._try(waiting, trailer, now):
                return self._payloads.remove(waiting)
        suspect = self._payloads[-1] if self._payloads else None
        if suspect and not suspect.counted:
            suspect.counted = True
            linked = self._codec.linked(suspect.data, trailer)
            self.verifier.reject(self.verifier.diagnose(suspect.data, trailer, now) if linked else "bad_link")
            if self.verifier.observe:
                self._release(suspect, now)
            return
        self._drop_early()
        self._early = _Waiting(trailer, now + COMPANION_WAIT_S)
        self._timer.set(self._early.until)

    def _try(self, waiting: _Waiting, trailer: bytes, now: float) -> bool:
        if not self._codec.linked(waiting.data, trailer):
            return False
        clear = self.verifier.verify(waiting.data, trailer)
        if clear is None:
            return False
        self._paired = True
        if not waiting.delivered:
            self.on_verified(waiting.can_id, clear, waiting.flags, now)
        return True

    def _release(self, waiting: _Waiting, now: float) -> None:
        if not waiting.delivered:
            waiting.delivered = True
            self._deliver_unverified(waiting.can_id, waiting.data, waiting.flags, now)

    def _give_up(self, waiting: _Waiting, now: float) -> None:
        if not waiting.counted:
            self.verifier.reject("no_trailer")
        if self.verifier.observe:
            self._paired = False
            for held in (waiting, *self._payloads):
                self._release(held, now)

    def _drop_early(self) -> None:
        if self._early:
            self._early = None
            self.verifier.reject("no_payload")

    def _expire(self, now: float) -> None:
        while self._payloads and self._payloads[0].until <= now:
            self._give_up(self._payloads.pop(0), now)
        if self._early and self._early.until <= now:
            self._drop_early()
        for waiting in filter(None, (self._early, *self._payloads[:1])):
            self._timer.set(waiting.until)


class SegmentedReceiver(Receiver):
    """`isotp`. Of the receivers, only one that `answers` sends flow control."""

    answers = True

    def _attach(self, port: Port, timers: Timers) -> None:
        self._reassembler = Reassembler(
            port,
            timers,
            self.message.flow_control_id if self.answers else None,
            BLOCK_FRAMES,
            max(self.message.layout.pdu_bytes, 8),
            lambda: self.verifier.reject("bad_transfer"),
        )

    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        if Reassembler.starts(data):
            self.verifier.pin()
        pdu = self._reassembler.feed(data, now)
        if pdu is None:
            return
        parts = self._codec.split(pdu, self._codec.trailer_bytes)
        if parts is None:
            return self.verifier.reject("bad_length")
        clear = self.verifier.verify(*parts)
        if clear is None:
            return self.verifier.reject(self.verifier.diagnose(*parts, now))
        self.on_verified(can_id, clear, FD_FLAGS if len(clear) > 8 else self.message.flags, now)


class SegmentListener(SegmentedReceiver):
    answers = False


def make_receiver(
    verifier: Verifier, port: Port, timers: Timers, deliver: Deliver, *, passive: bool
) -> Receiver:
    segmented = SegmentListener if passive else SegmentedReceiver
    kinds: dict[str, type[Receiver]] = {"companion": CompanionReceiver, "isotp": segmented}
    return kinds.get(verifier.message.carrier, FrameReceiver)(verifier, port, timers, deliver)
