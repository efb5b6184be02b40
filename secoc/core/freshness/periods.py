"""The multiple-counter scheme, for session keys and static keys alike.

A value is period | message counter | low bits of the period. A sync moves the clock's period, and
a new period restarts the counter at 1. A receiver looks up to two periods either side of its clock,
never below the clock's floor, and never at or below the last value that it accepted.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol

from dbc.message import Counters
from secoc.core.freshness import OVERTAKEN_BY, Freshness, SendError

NO_PERIOD = -3  # before the first sync: too far from period 0 to give a candidate
_REACH = 2
_SEARCHED_WRAPS = 4


class PeriodClock(Protocol):
    period: int
    floor: int
    trusted_until: float  # by when a later period must have been heard of


class Gap(NamedTuple):
    """Up to this period, the bits that are sent may have wrapped so often before a frame is seen."""

    period: int
    wraps: int


@cache
def _offsets(flag_bits: int) -> list[list[int]]:
    """For each difference between a received flag and the clock's, the periods to try."""
    size = 1 << flag_bits
    return [[d for d in (0, -1, 1, -2, 2) if d % size == difference] for difference in range(size)]


class PeriodCounter(Freshness):
    """`reserve` is told of each period before a PDU is accepted in it."""

    def __init__(
        self,
        clock: PeriodClock,
        widths: Counters,
        sent_bits: int,
        reserve: Callable[[int], None] | None = None,
    ) -> None:
        self.clock, self._reserve = clock, reserve
        self.pinned: int | None = None  # the clock's period at a segmented PDU's first frame
        self._period = NO_PERIOD
        self.value = self._period_end = -1  # the last one sent or accepted, and the first of the next period
        self._before = -1  # the last one accepted in an earlier period
        self._flag_mask, self._step = (1 << widths.flag_bits) - 1, 1 << widths.flag_bits
        self._period_shift = widths.counter_bits + widths.flag_bits
        self._last_period = (1 << widths.period_bits) - 1
        self._sent_mask = (1 << sent_bits) - 1
        self._offsets = _offsets(widths.flag_bits)

    def next(self) -> int:
        if self.clock.period > self._period:
            self._enter(self.clock.period)
            self.value = (self._period << self._period_shift) | (self._period & self._flag_mask)
        value = self.value + self._step
        if value < self._period_end:
            self.value = value
            return value
        if self._period == NO_PERIOD:
            raise SendError(
                "no_sync", "no sync has been received yet; is the ECU under `sync.master` running?"
            )
        raise SendError(
            "counter_spent", "the message counter is spent until the next sync; send less, or sync more often"
        )

    def candidates(self, sent: int) -> list[int]:
        """For each period that fits the flag, its lowest unused value that ends in the bits sent."""
        latest = self.clock.period if self.pinned is None else self.pinned
        values = []
        for offset in self._offsets[(sent - latest) & self._flag_mask]:
            period = latest + offset
            value = self._lowest_unused(period, sent)
            in_period = value >> self._period_shift == period
            if in_period and period >= self._period and self.clock.floor <= period <= self._last_period:
                values.append(value)
        return values

    def pin(self) -> None:
        """Rebuild values against the present period, however long a segmented PDU takes."""
        self.pinned = self.clock.period

    def unpin(self) -> None:
        self.pinned = None

    def overtaken(self, sent: int) -> list[int]:
        """A value just behind the last one accepted, in its period or at the end of the one before."""
        period, counter = divmod(self.value, 1 << self._period_shift)
        behind = (self.value - sent) & self._sent_mask
        if period >= 0 and behind % self._step == 0:
            return [self.value - behind] if 0 < behind <= min(counter, OVERTAKEN_BY * self._step) else []
        if period <= self.clock.floor or counter // self._step > OVERTAKEN_BY:
            return []
        unused = max(self._before + 1, (period - 1) << self._period_shift)
        return self._within(period - 1, unused + ((sent - unused) & self._sent_mask))

    def late(self, sent: int) -> list[int]:
        """Unused values from before the window: the first after the last one accepted, and the latest."""
        lowest = max(self.clock.floor, self._period)
        first = lowest + ((sent - lowest) & self._flag_mask)
        periods = range(first, self.clock.period - _REACH, self._step)
        ends = sorted({*periods[:1], *periods[-1:]})
        return [value for period in ends for value in self._within(period, self._lowest_unused(period, sent))]

    def search(self, sent: int, verifies: Callable[[int], bool], now: float) -> bool:
        """Called for a frame that failed. Returns whether it is genuine, but has outrun the bits sent.

        It then counts as used, so that the next one fits. A forger had more chances, so it is not delivered.
        """
        for nearest in self.candidates(sent):
            for wraps in range(1, _SEARCHED_WRAPS + 1):
                value = nearest + wraps * (self._sent_mask + 1)
                if self._within(nearest >> self._period_shift, value) and verifies(value):
                    self.accept(value)
                    return True
        return False

    def accept(self, value: int) -> None:
        period = value >> self._period_shift
        if period != self._period:
            if self._reserve:
                self._reserve(period)
            self._before = self.value
            self._enter(period)
        self.value = value

    def _within(self, period: int, value: int) -> list[int]:
        """Where the bits sent reach into the period's own, a value can lie anywhere, even past the last."""
        return [value] if value >> self._period_shift == period else []

    def _lowest_unused(self, period: int, sent: int) -> int:
        used = self.value if period == self._period else (period << self._period_shift) - 1
        return used + 1 + ((sent - used - 1) & self._sent_mask)

    def _enter(self, period: int) -> None:
        self._period, self._period_end = period, (period + 1) << self._period_shift


class RecordedCounter(PeriodCounter):
    """For a recording that begins in the middle of a period."""

    def __init__(self, clock: PeriodClock, widths: Counters, sent_bits: int, gap: Gap) -> None:
        super().__init__(clock, widths, sent_bits)
        self._gap = gap

    def candidates(self, sent: int) -> list[int]:
        values = super().candidates(sent)
        if self._period != NO_PERIOD:
            return values
        early = [value for value in values if value >> self._period_shift <= self._gap.period]
        window = self._sent_mask + 1
        return values + [value + wraps * window for value in early for wraps in range(1, self._gap.wraps + 1)]
