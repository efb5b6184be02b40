"""When a bus's time rests.

Senders say about once a second that they are awake, and one such frame speaks for all of them. So no
node has to watch the data frames of others. A timekeeper stays up a second longer than a node, so that
nobody sends in a period that its timekeeper has already given up.
"""

import math
from typing import Literal

QUIET_S = 4.0
POLL_S = 0.5

_TIMEKEEPER_QUIET_S = QUIET_S + 1
_ANNOUNCE_S = 1.0


class Sleep:
    """A program that does network management overrides the timer through `order`."""

    def __init__(self, now: float) -> None:
        self.order: Literal["timer", "awake", "asleep"] = "timer"
        self._announced_at = now  # by anyone
        self._needed_at = now  # by this node, which may be too far away to hear the senders

    def hear_awake(self, now: float) -> None:
        self._announced_at = now

    def need(self, now: float) -> None:
        self._needed_at = now

    def should_announce(self, now: float) -> bool:
        return now >= self._announced_at + _ANNOUNCE_S

    @property
    def node_rests_at(self) -> float:
        return self._rests_at(max(self._announced_at, self._needed_at) + QUIET_S)

    @property
    def timekeeper_rests_at(self) -> float:
        return self._rests_at(max(self._announced_at + _TIMEKEEPER_QUIET_S, self._needed_at + QUIET_S))

    def _rests_at(self, by_timer: float) -> float:
        return {"timer": by_timer, "awake": math.inf, "asleep": -math.inf}[self.order]
