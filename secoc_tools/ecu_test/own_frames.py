"""Judge what the ECU itself sends, all through the other tests."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dbc.errors import SecocError, some
from dbc.message import NONE, Secured
from keymgmt.events import Report
from secoc.core.carriers import make_receiver
from secoc.core.carriers.ends import Deliver, Receiver
from secoc.core.plane import OnFailure, Plane
from secoc.core.port import Frame, Port
from secoc.core.timers import Timers
from secoc.core.verifier import Rejected, Verdict, Verified, Verifier
from secoc_tools.ecu_test.probes import CannotTellError
from secoc_tools.ecu_test.rig import FailedError, NotApplicableError

_REMEMBERED_VALUES = 1024
_EXAMPLES = 50
_SETTLING_S, _CATCHING_UP_S = 0.25, 1.0


class _Example(NamedTuple):
    at: float
    frame: Frame
    what: str
    is_repeat: bool


class OwnFrames(Plane):
    """As a bench's plane, it sees the verdicts on the node's messages, from one receiver of each."""

    def __init__(self, node: str) -> None:
        self._node = node
        self.messages: list[Secured] = []
        self.verified: Counter[str] = Counter()
        self.rejected: Counter[str] = Counter()
        self.repeated: Counter[str] = Counter()
        self.examples: deque[_Example] = deque(maxlen=_EXAMPLES)
        self._excuses_repeats = True
        self.excused_until = float("inf")  # it may not have the bench's period
        self.hurried_until = 0.0

    def receiver(
        self,
        message: Secured,
        port: Port,
        timers: Timers,
        report: Report,
        on_failure: OnFailure,
        *,
        deliver: Deliver,
        passive: bool,
    ) -> Receiver:
        if self._node not in message.senders or message.forwarded or message in self.messages:
            return super().receiver(
                message, port, timers, report, on_failure, deliver=deliver, passive=passive
            )
        self.messages.append(message)
        verifier = _Witness(self, message, timers.clock, report, on_failure)
        return make_receiver(verifier, port, timers, deliver, passive=passive)

    def attend(self) -> None:
        self.excused_until = time.monotonic() + _SETTLING_S

    def note_extra_sync(self) -> None:
        """These come far faster than in a vehicle, so a frame that is some periods old is no fault."""
        self.hurried_until = time.monotonic() + _CATCHING_UP_S

    @contextmanager
    def excused(self, *, repeats: bool = True) -> Iterator[None]:
        self.excused_until, self._excuses_repeats = float("inf"), repeats
        try:
            yield
        finally:
            self.attend()

    def note(self, counts: Counter[str], what: str, frame: Frame | None) -> None:
        is_repeat = counts is self.repeated
        if (now := time.monotonic()) > self.excused_until or (is_repeat and not self._excuses_repeats):
            counts[what] += 1
            self.examples.extend([_Example(now, frame, what, is_repeat)] if frame else [])

    def verify(self) -> str:
        """Its own frames verify."""
        self._need_frames()
        if self.rejected:
            raise FailedError(f"the bench has rejected {_listed(self.rejected)}")
        unseen = [message.name for message in self.messages if not self.verified[message.name]]
        return f"{self.verified.total():,} verified" + (f"; it has not sent {some(unseen)}" if unseen else "")

    def never_repeat(self) -> None:
        """Its counters never repeat."""
        self._need_frames()
        if all(message.scheme == NONE for message in self.messages):
            raise NotApplicableError("its messages have no freshness")
        if self.repeated:
            raise FailedError(f"it has used a freshness value again in {_listed(self.repeated)}")
        if not self.verified:
            raise CannotTellError("none of its frames has verified")

    def _need_frames(self) -> None:
        if not self.messages:
            raise NotApplicableError(f"{self._node} sends no secured message")
        if not (self.verified or self.rejected or self.repeated):
            raise CannotTellError(f"it has sent none of {some([message.name for message in self.messages])}")


class _Witness(Verifier):
    def __init__(
        self,
        own: OwnFrames,
        message: Secured,
        clock: Callable[[], float],
        report: Report,
        on_failure: Callable[[SecocError], None],
    ) -> None:
        super().__init__(message, clock, report, on_failure)
        self._own, self._used = own, deque[int](maxlen=_REMEMBERED_VALUES)
        self._is_repeat = False

    def verify(self, payload: bytes, trailer: bytes, can_id: int, arrived: float) -> Verdict:
        if isinstance(verdict := super().verify(payload, trailer, can_id, arrived), Verified):
            self._own.verified[self.message.name] += 1
            self._used.extend(
                counter.value for _, counter in self.keying.keys[:1] if hasattr(counter, "value")
            )
        return verdict

    def give_up(
        self,
        verdict: Rejected,
        payload: bytes,
        trailer: bytes,
        now: float,
        can_id: int = 0,
        frame: Frame | None = None,
    ) -> None:
        sent, mask = self.codec.sent_freshness(trailer), (1 << self.message.layout.freshness_bits) - 1
        self._is_repeat = verdict.reason == "replay" or any(
            self.codec.open(key, payload, trailer, value, can_id) is not None
            for key, _ in self.keying.keys
            for value in self._used
            if value & mask == sent
        )
        super().give_up(verdict, payload, trailer, now, can_id, frame)
        self._is_repeat = False

    def reject(self, reason: str, frame: Frame | None = None) -> None:
        name, own = self.message.name, self._own
        if self._is_repeat:
            own.note(own.repeated, name, frame)
        elif reason != "late" or time.monotonic() > own.hurried_until:
            own.note(own.rejected, f"{name} ({reason})", frame)
        super().reject(reason, frame)


def _listed(counts: Counter[str]) -> str:
    return some([f"{number:,} x {what}" for what, number in counts.most_common()])
