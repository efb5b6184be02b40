"""The multiple-counter scheme, for session keys and static keys alike.

A value is period | message counter | low bits of the period. A sync moves the clock's period, and
a new period restarts the counter at 1. A receiver looks up to two periods either side of its clock,
never below the clock's floor, and never at or below the last value that it accepted.
"""

from collections.abc import Callable
from functools import cache
from typing import Protocol

from dbc.model import Counters
from secoc.freshness import Freshness, SendError

NO_PERIOD = -3  # before the first sync: too far from period 0 to give a candidate


class Clock(Protocol):
    period: int
    floor: int


@cache
def _offsets(flag_bits: int) -> list[list[int]]:
    """For each difference between a received flag and the clock's, the periods to try."""
    size = 1 << flag_bits
    return [[d for d in (0, -1, 1, -2, 2) if d % size == difference] for difference in range(size)]


class PeriodCounter(Freshness):
    """`reserve` is told of each period before a PDU is accepted in it."""

    def __init__(
        self, clock: Clock, widths: Counters, sent_bits: int, reserve: Callable[[int], None] | None = None
    ) -> None:
        self.clock, self._reserve = clock, reserve
        self.pinned: int | None = None  # the clock's period at a segmented PDU's first frame
        self._period, self._counter = NO_PERIOD, 0
        self._flag_bits, self._flag_mask = widths.flag_bits, (1 << widths.flag_bits) - 1
        self._period_shift = widths.counter_bits + widths.flag_bits
        self._last_period = (1 << widths.period_bits) - 1
        self._last_counter = (1 << widths.counter_bits) - 1
        self._low_mask = (1 << sent_bits - widths.flag_bits) - 1 & self._last_counter
        self._sent_mask = (1 << sent_bits) - 1
        self._offsets = _offsets(widths.flag_bits)

    def next(self) -> int:
        period = self.clock.period
        if period > self._period:
            self._period, self._counter = period, 0
        else:
            period = self._period
        if period == NO_PERIOD:
            raise SendError("no_sync", "no sync has been received yet; is the sync master running?")
        if self._counter == self._last_counter:
            raise SendError("counter_spent", "the message counter is spent until the next sync")
        self._counter += 1
        return period << self._period_shift | self._counter << self._flag_bits | period & self._flag_mask

    def candidates(self, sent: int) -> list[int]:
        latest = self.clock.period if self.pinned is None else self.pinned
        flag, low = sent & self._flag_mask, sent >> self._flag_bits & self._low_mask
        values = []
        for offset in self._offsets[flag - latest & self._flag_mask]:
            period, counter = latest + offset, low
            if period < self._period or not self.clock.floor <= period <= self._last_period:
                continue
            if period == self._period:
                counter |= self._counter & ~self._low_mask
                if counter <= self._counter:
                    counter += self._low_mask + 1
                if counter > self._last_counter:
                    continue
            value = period << self._period_shift | counter << self._flag_bits | flag
            if value & self._sent_mask == sent:
                values.append(value)
        return values

    def accept(self, value: int) -> None:
        period = value >> self._period_shift
        if self._reserve and period != self._period:
            self._reserve(period)
        self._period, self._counter = period, value >> self._flag_bits & self._last_counter
