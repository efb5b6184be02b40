"""Tell a program when a message that it receives changes its state, or has timed out."""

import math
import time
from collections.abc import Callable

from dbc.message import Message, Secured
from keymgmt.events import Event, Report
from secoc.core.e2e import E2eReceiver
from secoc.core.station import Station
from secoc.core.status import MessageState
from secoc.core.timers import Timers
from secoc.core.vitals import Vitals

OnState = Callable[[str, MessageState], object]
OnTimeout = Callable[[str], object]


class Watch:
    """It lives on the driver's thread. A plain message can time out too, but has no state."""

    def __init__(self, bus: str | None, on_state: OnState, on_timeout: OnTimeout, report: Report) -> None:
        self._bus, self._on_state, self._on_timeout, self._report = bus, on_state, on_timeout, report
        self._plain: dict[Message, Vitals] = {}
        self._e2e: dict[Message, E2eReceiver] = {}
        self._watched: list[_Watched] = []

    def start(self, station: Station, timers: Timers) -> None:
        for bus in (each for each in station.role.buses if self._bus in (None, each.name)):
            for message in (each for each in bus.messages.values() if station.role.name in each.receivers):
                if isinstance(message, Secured) and message in station.receivers:
                    vitals = station.receivers[message].verifier.vitals
                    self._watched.append(_Watched(message, vitals, timers, self._on_state, self._time_out))
                elif message not in station.role.receives or message in station.blockade:
                    if message.e2e:
                        self._e2e[message] = E2eReceiver(message)
                    vitals = self._plain[message] = Vitals(message.timeout_ms)
                    self._watched.append(_Watched(message, vitals, timers, lambda *_: None, self._time_out))

    def stop(self) -> None:
        for watched in self._watched:
            watched.stop()

    def note_plain(self, message: Message | None, data: bytes, arrived: float) -> None:
        if message in self._plain and (message not in self._e2e or self._e2e[message].accepts(data)):
            self._plain[message].note_verified(arrived)

    def _time_out(self, message: Message) -> None:
        self._report(Event("timeout", bus=message.bus, message=message.name, time=time.time()))
        self._on_timeout(message.name)


class _Watched:
    def __init__(
        self,
        message: Message,
        vitals: Vitals,
        timers: Timers,
        on_state: OnState,
        on_gap: Callable[[Message], None],
    ) -> None:
        self._message, self._vitals, self._clock = message, vitals, timers.clock
        self._on_state, self._on_gap = on_state, on_gap
        self._state: MessageState = "never"
        self._since, self._in_gap = timers.clock(), False
        self._timer = timers.timer(self._review)
        vitals.watchers += (self._review_now,)
        self._review_now()

    def stop(self) -> None:
        self._timer.cancel()
        self._vitals.watchers = tuple(each for each in self._vitals.watchers if each != self._review_now)

    def _review_now(self) -> None:
        self._review(self._clock())

    def _review(self, now: float) -> None:
        vitals = self._vitals
        if (state := vitals.state(now)) != self._state:
            self._state = state
            self._on_state(self._message.name, state)
        due = max(vitals.verified_at, self._since) + vitals.timeout_s
        was_in_gap, self._in_gap = self._in_gap, now >= due
        if self._in_gap and not was_in_gap:
            self._on_gap(self._message)
        self._timer.set(min(vitals.next_change(now), math.inf if self._in_gap else due))
