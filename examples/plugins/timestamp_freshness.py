"""Freshness from a clock that all ECUs share, for instance through gPTP.

profile = "timestamp"
key = "vehicle"
freshness_bits = 16
profile_options = { tick_ms = 1, window_ms = 100 }

A window alone would let a frame be replayed within it, so each value must also exceed the last.
That leaves a receiver that restarts within one window, and a clock that is set back.
"""

from secoc import Freshness, FreshnessContext, SecocError


class Timestamp(Freshness):
    def __init__(self, context: FreshnessContext):
        self._clock, self._step = context.clock, 1 << context.sent_bits
        self._tick_ms = context.options.get("tick_ms", 1)
        self._window = context.options.get("window_ms", 100) // self._tick_ms
        self._last = 0

    def next(self):
        value = max(self._now(), self._last + 1)
        if value > self._now() + self._window:
            raise SecocError("more than one frame a tick, or the clock was set back")
        self._last = value
        return value

    def candidates(self, sent):
        earliest = max(self._now() - self._window, self._last + 1)
        first = earliest + (sent - earliest) % self._step
        return range(first, self._now() + self._window + 1, self._step)

    def accept(self, value):
        self._last = value

    def _now(self):
        return int(1000 * self._clock() / self._tick_ms)
