"""One message at a receiver, on either plane: its keys, its mode and its counts."""

import math
from collections import Counter
from collections.abc import Callable

from dbc.errors import SecocError
from dbc.frames import frame_text
from dbc.message import Secured
from keymgmt.events import Event, Report
from secoc.core.keying import NO_KEYS, Keying
from secoc.core.port import Frame
from secoc.core.status import MessageStatus
from secoc.core.vitals import Vitals


class Reception:
    def __init__(
        self,
        message: Secured,
        clock: Callable[[], float],
        report: Report,
        on_failure: Callable[[SecocError], None],
    ) -> None:
        self.message, self.keying = message, NO_KEYS
        self.observe, self.listening = message.observe, True
        self.verified = self.unverified = 0
        self.rejected: Counter[str] = Counter()
        self.vitals = Vitals(message.timeout_ms)
        self._clock, self._report, self._on_failure = clock, report, on_failure
        self._lost_at = self._lost_until = -math.inf

    def rekey(self, keying: Keying) -> None:
        self.keying = keying

    def set_mode(self, *, observe: bool) -> None:
        self.observe = observe

    def listen(self, listening: bool = True) -> None:
        """What passes by before a node's first keys is not a rejection."""
        self.listening = listening

    def lose_place(self, now: float, seconds: float) -> None:
        """It has missed frames. Until one verifies, it cannot tell a genuine one from a forgery."""
        self._lost_at, self._lost_until = now, max(now + seconds, self._lost_until)

    def reject(self, reason: str, frame: Frame | None = None) -> None:
        self.vitals.note_failed(self._clock())
        if self.listening:
            reason = self._named(reason)
            self.rejected[reason] += 1
            self._report(self._rejection(reason, frame))

    def status(self) -> MessageStatus:
        return MessageStatus(
            bus=self.message.bus,
            message=self.message.name,
            state=self.vitals.state(self._clock()),
            mode="observe" if self.observe else "enforce",
            verified=self.verified,
            unverified=self.unverified,
            rejected=dict(self.rejected),
        )

    def _named(self, reason: str) -> str:
        is_lost = self.vitals.verified_at < self._lost_at and self._clock() < self._lost_until
        return "resync" if is_lost and reason == "bad_mac" else reason

    def _rejection(self, reason: str, frame: Frame | None) -> Event:
        return Event(
            "unverified" if self.observe else "rejected",
            bus=self.message.bus,
            message=self.message.name,
            reason=reason,
            frame=frame and frame_text(*frame),
        )
