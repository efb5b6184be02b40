"""Whether one received message is healthy. docs/failures.md tells a program what to do about it.

Only a verified frame makes it `ok`, and forgeries between genuine frames do not end that.
"""

import math
from collections.abc import Callable

from secoc.core.status import MessageState


class Vitals:
    """Each of its `watchers` is called when a frame has verified or failed."""

    def __init__(self, timeout_ms: float | None) -> None:
        self.timeout_s = timeout_ms / 1000 if timeout_ms else math.inf
        self.verified_at = self.failed_at = -math.inf
        self._is_sound = True
        self.watchers: tuple[Callable[[], None], ...] = ()

    def note_verified(self, arrived: float, is_sound: bool = True) -> None:
        """One that is authentic and fails E2E shows a fault of its sender, so it counts at once."""
        self.verified_at, self._is_sound = arrived, is_sound
        for watcher in self.watchers:
            watcher()

    def note_failed(self, now: float) -> None:
        self.failed_at = now
        for watcher in self.watchers:
            watcher()

    def state(self, now: float) -> MessageState:
        is_timely = now - self.verified_at < self.timeout_s
        is_failing = self.failed_at > self.verified_at and now - self.failed_at < self.timeout_s
        if is_failing and not (is_timely and self.timeout_s < math.inf):
            return "failing"
        if is_timely:
            return "ok" if self._is_sound else "failing"
        return "never" if self.verified_at == -math.inf else "timed_out"

    def next_change(self, now: float) -> float:
        """The soonest that time alone could change its state."""
        ends = (at + self.timeout_s for at in (self.verified_at, self.failed_at) if now - at < self.timeout_s)
        return min(ends, default=math.inf)
