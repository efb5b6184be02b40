"""The sync of the multiple-counter scheme under a static key, as master or follower.

The period is trip | reset. How far it may have got is on disk before it is used, so after a restart
no earlier sync is followed. The one way back is the trip counter's wrap, where that is configured,
and only once for each key.
"""

import math
from collections.abc import Callable
from hmac import compare_digest

from dbc.bus import StaticSync
from keymgmt.hsm import Key
from secoc.core.freshness import SendError
from secoc.core.freshness.periods import NO_PERIOD


class SyncClock:
    trusted_until = math.inf  # the standard gives a sync no lifetime

    def __init__(
        self,
        sync: StaticSync,
        key: Key,
        stored: int,
        save: Callable[[int], None],
        on_wrap: Callable[[], None],
    ) -> None:
        self.sync, self._key, self._save, self._on_wrap = sync, key, save, on_wrap
        self._last_reset = (1 << sync.reset_bits) - 1
        self._last_trip = (1 << sync.trip_bits) - 1
        self._period_bits = sync.trip_bits + sync.reset_bits
        self._wrapped, self.reached = divmod(stored, 1 << self._period_bits)
        self.period, self.floor, self._reserved = NO_PERIOD, self.reached + 1, self.reached
        self._spare_bits = 8 * sync.length - self._period_bits - sync.mac_bits

    @property
    def exact(self) -> int:
        """What to store at an orderly stop."""
        return (self._wrapped << self._period_bits) | self.reached

    def frame(self, period: int) -> bytes:
        bits, mac_bits = self._period_bits, self.sync.mac_bits
        left_aligned = (period << (-bits % 8)).to_bytes((bits + 7) // 8)
        mac = int.from_bytes(self._key.cmac(self.sync.data_id.to_bytes(2) + left_aligned))
        fields = (period << mac_bits) | (mac >> (128 - mac_bits))
        return (fields << self._spare_bits).to_bytes(self.sync.length)

    def period_in(self, frame: bytes) -> int:
        return int.from_bytes(frame[: self.sync.length]) >> (self._spare_bits + self.sync.mac_bits)

    def follow(self, frame: bytes) -> str | None:
        """Returns why the sync is rejected, if it is."""
        if len(frame) < self.sync.length:
            return "bad_length"
        period = self.period_in(frame)
        received = (int.from_bytes(frame[: self.sync.length]) >> self._spare_bits) << self._spare_bits
        if not compare_digest(self.frame(period), received.to_bytes(self.sync.length)):
            return "bad_mac"
        latest = max(self.period, self.floor - 1)
        if period > latest:
            self.reserve(period)
        elif self._wraps(latest, period):
            self._save((1 << self._period_bits) | period)
            self._wrapped = 1
            self._reserved = self.reached = self.floor = period
            self._on_wrap()
        elif self.period == NO_PERIOD and latest - period <= self.sync.reserve_resets:
            return "resync"  # a power cut has left it ahead of its master
        elif period != self.period:
            return "replay"
        self.period = period
        return None

    def advance(self) -> bytes:
        """As master: the next sync. A start begins a new trip, and so does a spent reset counter."""
        period = self.period + 1
        if self.period == NO_PERIOD or not period & self._last_reset:
            trip = (self.reached >> self.sync.reset_bits) + 1
            if trip > self._last_trip:
                raise SendError("counter_spent", "the trip counter is spent; give the bus a newly named key")
            period = (trip << self.sync.reset_bits) | 1
            self._store(period | self._last_reset)
        frame = self.frame(period)
        self.period, self.reached = period, max(period, self.reached)
        return frame

    def reserve(self, period: int) -> None:
        if period > self._reserved:
            self._store(min(period + self.sync.reserve_resets, period | self._last_reset))
        self.reached = max(period, self.reached)

    def _store(self, period: int) -> None:
        self._save((self._wrapped << self._period_bits) | period)
        self._reserved = period

    def _wraps(self, latest: int, period: int) -> bool:
        window, shift = self.sync.trip_wrap_window, self.sync.reset_bits
        return (
            not self._wrapped
            and (latest >> shift) > self._last_trip - window
            and 1 <= (period >> shift) <= window
        )
