"""When a bus's time rests.

Senders say about once a second that they are awake, and one such frame speaks for all of them. So no
node has to watch the data frames of others. A timekeeper stays up a second longer than a node, so that
nobody sends in a period that its timekeeper has already given up.
"""

import math
from enum import Enum, auto

from dbc.timings import ANNOUNCE_S, KEEPER_QUIET_S, QUIET_S


class SleepOrder(Enum):
    """A program that does network management overrides the timer."""

    BY_TIMER = auto()
    AWAKE = auto()
    ASLEEP = auto()


class Sleep:
    def __init__(self, now: float) -> None:
        self.order = SleepOrder.BY_TIMER
        self._announced_at = now  # by anyone
        self._needed_at = now  # by this node, which may be too far away to hear the senders

    def obey(self, order: SleepOrder) -> None:
        self.order = order

    def hear_awake(self, now: float) -> None:
        self._announced_at = now

    def need(self, now: float) -> None:
        self._needed_at = now

    def should_announce(self, now: float) -> bool:
        return now >= self._announced_at + ANNOUNCE_S

    @property
    def node_rests_at(self) -> float:
        return self._rests_at(max(self._announced_at, self._needed_at) + QUIET_S)

    @property
    def timekeeper_rests_at(self) -> float:
        return self._rests_at(max(self._announced_at + KEEPER_QUIET_S, self._needed_at + QUIET_S))

    def _rests_at(self, by_timer: float) -> float:
        return {SleepOrder.AWAKE: math.inf, SleepOrder.ASLEEP: -math.inf}.get(self.order, by_timer)
