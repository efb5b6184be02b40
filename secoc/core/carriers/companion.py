"""`companion`: the payload in its own frame, and the trailer in a second one."""

from dataclasses import dataclass

from dbc.frames import padded
from dbc.message import COMPANION_PAYLOADS, COMPANION_TRIES
from dbc.timings import COMPANION_WAIT_S
from secoc.core.carriers.ends import Done, Sender, VerifyingReceiver, unheeded
from secoc.core.port import Frame, Handler, Port
from secoc.core.timers import Timers
from secoc.core.verifier import Rejected, Verdict, Verified

_BAD_LINK = Rejected("bad_link")


class CompanionSender(Sender):
    def _attach(self, timers: Timers) -> None:
        assert self.message.companion_id is not None
        self._companion_id = self.message.companion_id

    def carry_now(
        self, can_id: int, payload: bytes, flags: int, now: float, done: Done = unheeded
    ) -> str | None:
        if not (sealed := self._seal(payload, can_id, now)):
            return self._send_plain(can_id, payload, flags, done)
        payload, trailer = sealed
        payload_dropped = self._transmit(can_id, self.codec.header(payload) + payload, flags)
        trailer_dropped = self._transmit(self._companion_id, trailer, self.message.flags)
        return self._handed_over(payload_dropped or trailer_dropped, done)


@dataclass(slots=True, eq=False)
class _Waiting:
    data: bytes  # the payload, or the trailer
    until: float
    frame: Frame
    arrived: float
    counted: bool = False  # a trailer has failed against it, which was its rejection
    passed: bool = False  # a later payload has found its trailer
    delivered: bool = False

    @property
    def can_id(self) -> int:
        return self.frame[0]

    @property
    def flags(self) -> int:
        return self.frame[2]


class CompanionReceiver(VerifyingReceiver):
    """The payload in its own frame, the trailer in a second one, which may also arrive first.

    A trailer is tried against the last few payloads, and a match consumes only that one. A failed
    trailer evicts nothing. In a burst, a controller that sends by id lets many payloads overtake the first
    trailer, so one of the tries goes to the oldest.
    """

    def _handlers(self) -> dict[int, Handler]:
        assert self.message.companion_id is not None
        return super()._handlers() | {self.message.companion_id: self._receive_trailer}

    def _attach(self, port: Port, timers: Timers) -> None:
        self._payloads: list[_Waiting] = []
        self._early: _Waiting | None = None  # a trailer that no payload was waiting for
        self._paired = False  # in observe mode, payloads wait only while trailers are coming
        self._timer = timers.timer(self._expire)

    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        parts, arrived = self._codec.split(data, 0), now - self._port.lag_s
        if parts is None:
            self.verifier.reject("bad_length", (can_id, data, flags))
            if self.verifier.observe:
                self._deliver_unverified(can_id, data, flags, arrived)
            return
        waiting = _Waiting(parts[0], now + COMPANION_WAIT_S, (can_id, data, flags), arrived)
        if self._early and isinstance(self._try(waiting, self._early.data), Verified):
            self._early = None
            return
        if len(self._payloads) == COMPANION_PAYLOADS:
            self._give_up(self._payloads.pop(0))
        self._payloads.append(waiting)
        self._timer.set(waiting.until)
        if self.verifier.observe and not self._paired:
            self._release(waiting)

    def _receive_trailer(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        size = self._codec.trailer_bytes
        if len(data) != size and len(data) != padded(size):
            return self.verifier.reject("bad_length", (can_id, data, flags))
        trailer = data[:size]
        failures = []
        for waiting in self._likeliest():
            verdict = self._try(waiting, trailer)
            if isinstance(verdict, Verified):
                return self._payloads.remove(waiting)
            failures.append(verdict)
        suspect = self._payloads[-1] if self._payloads else None
        if suspect and not suspect.counted:
            suspect.counted = True
            self.verifier.give_up(failures[0], suspect.data, trailer, now, suspect.can_id, suspect.frame)
            if self.verifier.observe:
                self._release(suspect)
            return
        self._drop_early()
        self._early = _Waiting(trailer, now + COMPANION_WAIT_S, (can_id, data, flags), now)
        self._timer.set(self._early.until)

    def _likeliest(self) -> list[_Waiting]:
        likeliest = self._payloads[: -COMPANION_TRIES - 1 : -1]
        for waiting in self._payloads[:-COMPANION_TRIES]:
            if not waiting.passed:
                return [*likeliest[:-1], waiting]
        return likeliest

    def _try(self, waiting: _Waiting, trailer: bytes) -> Verdict:
        if not self._codec.linked(waiting.data, trailer):
            return _BAD_LINK
        verdict = self.verifier.verify(waiting.data, trailer, waiting.can_id, waiting.arrived)
        if isinstance(verdict, Verified):
            self._paired = True
            self._pass_those_before(waiting)
            if not waiting.delivered:
                self.deliver(self.message, verdict, waiting.can_id, verdict, waiting.flags, waiting.arrived)
        return verdict

    def _pass_those_before(self, matched: _Waiting) -> None:
        for waiting in self._payloads:
            if waiting is matched:
                return
            waiting.passed = True
            if self.verifier.observe:  # an older value must not follow a newer one
                self._release(waiting)

    def _release(self, waiting: _Waiting) -> None:
        if not waiting.delivered:
            waiting.delivered = True
            self._deliver_unverified(waiting.can_id, waiting.data, waiting.flags, waiting.arrived)

    def _give_up(self, waiting: _Waiting) -> None:
        if not waiting.counted:
            self.verifier.reject("no_trailer", waiting.frame)
        if self.verifier.observe:
            self._paired = False
            for held in (waiting, *self._payloads):
                self._release(held)

    def _drop_early(self) -> None:
        if self._early:
            frame, self._early = self._early.frame, None
            self.verifier.reject("no_payload", frame)

    def _expire(self, now: float) -> None:
        while self._payloads and self._payloads[0].until <= now:
            self._give_up(self._payloads.pop(0))
        if self._early and self._early.until <= now:
            self._drop_early()
        for waiting in filter(None, (self._early, *self._payloads[:1])):
            self._timer.set(waiting.until)
