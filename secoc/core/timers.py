"""Deadlines for state machines that never read a clock or sleep. A driver calls `run` at `next`."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from itertools import count


class Timers:
    """`clock` is monotonic. `wall_clock` serves only freshness plug-ins."""

    def __init__(self, clock: Callable[[], float], wall_clock: Callable[[], float] | None = None) -> None:
        self.clock, self.wall_clock = clock, wall_clock or clock
        self.next = math.inf
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = count()

    def timer(self, fire: Callable[[float], None]) -> Timer:
        return Timer(self, fire)

    def run(self, now: float) -> None:
        while self.next <= now:
            when, _, timer = heapq.heappop(self._heap)
            self.next = self._heap[0][0] if self._heap else math.inf
            if timer.when == when:
                timer.when = math.inf
                timer.fire(now)

    def _schedule(self, timer: Timer, when: float) -> None:
        heapq.heappush(self._heap, (when, next(self._order), timer))
        self.next = self._heap[0][0]


class Timer:
    """It fires at the earliest time that it was set to, so its owner checks what is due and sets it again."""

    def __init__(self, timers: Timers, fire: Callable[[float], None]) -> None:
        self._timers, self.fire = timers, fire
        self.when = math.inf

    def set(self, when: float) -> None:
        if when < self.when:
            self._timers._schedule(self, when)
            self.when = when  # last, so that an interrupt cannot leave it set and unscheduled

    def cancel(self) -> None:
        self.when = math.inf
