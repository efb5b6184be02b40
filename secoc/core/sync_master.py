"""Send a bus's static sync, and fall silent with the bus where the files say so."""

import math
from collections.abc import Callable

from dbc.errors import SecocError
from dbc.frames import padded
from dbc.timings import QUIET_S
from keymgmt.events import Event, Report
from keymgmt.session.time.sleep import SleepOrder
from secoc.core.freshness.static_sync import SyncClock
from secoc.core.port import Port
from secoc.core.timers import Timers

_LOOK_S = 0.1  # how soon a resting master notices traffic


class SyncMaster:
    """`clock` gives None while the node lacks the key."""

    def __init__(
        self, port: Port, timers: Timers, clock: Callable[[], SyncClock | None], report: Report
    ) -> None:
        assert port.bus.sync
        self._port, self._sync, self._clock, self._report = port, port.bus.sync, clock, report
        self._order, self._now = SleepOrder.BY_TIMER, timers.clock
        self._frames, self._quiet_at = 0, math.inf
        self._timer = timers.timer(self._announce)
        self.begin()

    def begin(self) -> None:
        self._quiet_at = self._now() + QUIET_S
        self._timer.set(self._now())

    def obey(self, order: SleepOrder) -> None:
        self._order = order
        if order is SleepOrder.AWAKE:
            self.begin()

    def _announce(self, now: float) -> None:
        if self._rests(now):
            return self._timer.set(now + _LOOK_S)
        self._timer.set(now + self._sync.period_ms / 1000)
        port = self._port
        try:
            if clock := self._clock():
                frame = clock.advance()
                port.transmit(
                    self._sync.id, frame.ljust(padded(len(frame)), b"\0"), port.flags_for(len(frame))
                )
                self._frames += 1
        except SecocError as error:
            self._report(Event("sync_failed", str(error), bus=port.bus.name))

    def _rests(self, now: float) -> bool:
        if self._order is not SleepOrder.BY_TIMER:
            return self._order is SleepOrder.ASLEEP
        if not (self._sync.sleeps and self._port.count_frames):
            return False
        if (frames := self._port.count_frames()) > self._frames:  # beyond its own syncs
            self._quiet_at = now + QUIET_S
        self._frames = frames
        return now >= self._quiet_at
