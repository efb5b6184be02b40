"""Put one member of a bus's time on its port."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from dbc.errors import SecocError
from dbc.model import TimeDomain, Vehicle
from dbc.timings import FAILURE_RETRY_S, HOLD_S
from keymgmt.events import Event, Report
from keymgmt.session.keyring import Keyring
from keymgmt.session.time.frames import SYNCS, RunId, TimeKind, kind_of
from keymgmt.session.time.member import Member, Traffic
from keymgmt.session.time.sleep import SleepOrder
from secoc.core.moves import Moves
from secoc.core.port import Port
from secoc.core.status import TimeStatus
from secoc.core.timers import Timers

_MOVING = (TimeKind.ANSWER, *SYNCS)  # only these frames change a node's runs


class _News(NamedTuple):
    awake: bool = True
    keeping: bool = False
    following: str | None = None
    lost: bool = False


class BusTime:
    """`on_change` is called when the runs to send and accept in have changed, or it has slept or woken."""

    def __init__(
        self,
        vehicle: Vehicle,
        domain: TimeDomain,
        node: str,
        keyring: Keyring,
        port: Port,
        timers: Timers,
        *,
        moves: Moves,
        random: Callable[[int], bytes],
        report: Report,
        on_failure: Callable[[SecocError], None],
        on_change: Callable[[float], None],
        on_dropped: Callable[[list[RunId]], None],
        traffic: Callable[[], Traffic] = Traffic,
    ) -> None:
        self._port, self._timers, self._report = port, timers, report
        self._on_failure, self._on_change = on_failure, on_change
        own_id = port.bus.time_ids[domain.bus, node]
        self.member = Member(
            domain,
            node,
            keyring,
            period_s=vehicle.key_service.sync_period_ms / 1000,
            lifetime_s=vehicle.key_service.rotate_after_s,
            transmit=lambda frame: port.transmit(moves.spoken_on(port.bus, own_id), frame, 0),
            queued=lambda: bool(port.backlog and port.backlog(moves.spoken_on(port.bus, own_id))),
            traffic=traffic,
            random=random,
            on_dropped=on_dropped,
            now=timers.clock(),
        )
        self.runs = self.member.clock.runs
        self.domain, self._ended = domain, False
        self._state: object = None
        self._said = _News()
        self._unsure_until = -math.inf  # after it has stood still
        self._timer = timers.timer(self._tick)
        self._timer.set(timers.clock())
        for (home, speaker), can_id in port.bus.time_ids.items():
            if home == domain.bus and speaker != node:
                port.listen(can_id, partial(self._hear, speaker))
        if self.member.timekeeper:
            port.listen(own_id, self._overhear)

    @property
    def in_step(self) -> bool:
        """Asleep, it counts as in step if it was so before."""
        if self.member.awake:
            return self.member.clock.in_step(self._timers.clock())
        return self.runs.followed is not None and not self._said.lost

    @property
    def awake(self) -> bool:
        return self.member.awake

    @property
    def ordered_asleep(self) -> bool:
        return self.member.sleep.order is SleepOrder.ASLEEP

    @property
    def is_known(self) -> bool:
        """Whether it has a run to send in, and awaits no answer in a newer one."""
        clock, runs = self.member.clock, self.runs
        if self._timers.clock() < self._unsure_until and (
            clock.unanswered or runs.sending is not runs.followed
        ):
            return False
        return runs.sending is not None and not clock.half_answered

    @property
    def taking_over(self) -> bool:
        timekeeper = self.member.timekeeper
        return timekeeper is not None and timekeeper.taking_over and not timekeeper.paused

    def status(self) -> TimeStatus:
        run, timekeeper = self.runs.followed, self.member.timekeeper
        return {
            "timekeeper": run.id.timekeeper if run else None,
            "keeping": bool(timekeeper and timekeeper.serving),
            "in_step": self.in_step,
            "asleep": not self.member.awake,
            "period": run.period if run else 0,
            "run_age_s": round(self._timers.clock() - run.taken_at, 3) if run else 0,
        }

    def sleep(self) -> None:
        self.member.sleep.obey(SleepOrder.ASLEEP)
        self._tick(self._timers.clock())

    def wake(self) -> None:
        self.member.sleep.obey(SleepOrder.AWAKE)
        self._rouse(self._timers.clock())
        self._tick(self._timers.clock())

    def keep_asking(self) -> None:
        if not self.in_step and self.member.sleep.order is SleepOrder.BY_TIMER:
            self._rouse(self._timers.clock())

    def need_to_send(self, now: float) -> None:
        if self.ordered_asleep:
            self.member.sleep.obey(SleepOrder.BY_TIMER)
        self._rouse(now)

    def need_to_receive(self, now: float) -> None:
        if not self.awake:
            self.member.sleep.need(now)
            self._poke()

    def doubt(self, now: float) -> None:
        """It has missed frames, and syncs may have been among them."""
        if self.awake:
            self.member.clock.doubt(now)
            self._poke()

    def resume(self, now: float) -> bool:
        """It has stood still. Returns whether an answer is worth waiting for."""
        if self._ended or not self.awake or self._said.lost or not self.is_known:
            return False
        self.member.clock.ask(now, waking=True)
        self._unsure_until = now + HOLD_S
        self._timers.timer(self._tick).set(self._unsure_until)
        self.hand_out_again()
        return True

    def announce(self, now: float) -> None:
        """Keep the bus awake, or wake it."""
        self.member.announce(now)
        self._poke()

    def take_new_keys(self, now: float, *, stopped: bool) -> None:
        """With them, an answer that it could not read may now be of use."""
        self._ended = stopped
        if self.member.clock.unanswered:
            self.member.clock.ask(now)
        self._poke()

    def start_afresh(self, now: float) -> None:
        self.member.start_afresh(now)

    def hand_out_again(self) -> None:
        self._state = None
        self._poke()

    def _rouse(self, now: float) -> None:
        if not self.awake:
            self.member.rouse(now)
        self._poke()

    def _poke(self) -> None:
        self._timer.set(self._timers.clock())

    def _hear(self, speaker: str, can_id: int, data: bytes, flags: int, now: float) -> None:
        if self._ended or self._overhear(can_id, data, flags, now):
            return
        try:
            if not self.member.hear(speaker, data, now, self._port.lag_s):
                return self._port.reject("sync", "bad_mac", (can_id, data, flags))
        except SecocError as error:
            self._on_failure(error)
        deadline = self.member.deadline
        if now >= deadline or not self.member.awake:
            return self._tick(now)
        self._timer.set(deadline)
        if kind_of(data) in _MOVING or self.member.timekeeper:
            self._settle(now)

    def _overhear(self, can_id: int, data: bytes, flags: int, now: float) -> bool:
        try:
            if self._ended or not self.member.overhear(data, now):
                return False
            text = "a node that holds the sync key has announced a later period; a new run has begun"
            self._report(Event("foreign_sync", text, bus=self.domain.bus))
        except SecocError as error:
            self.member.start_afresh(now)  # it cannot tell whether its run is spoiled
            self._on_failure(error)
        self._poke()
        return True

    def _tick(self, now: float) -> None:
        if self._ended:
            return
        try:
            self.member.tick(now)
        except SecocError as error:
            self._on_failure(error)
            return self._timer.set(now + FAILURE_RETRY_S)
        self._timer.set(self.member.deadline)
        self._settle(now)

    def _settle(self, now: float) -> None:
        state = self.member.awake, self.is_known, self.runs.sending, self.runs.accepted
        if state != self._state:
            self._state = state
            self._on_change(now)
        self._report_news(now)

    def _report_news(self, now: float) -> None:
        member, run, bus, said = self.member, self.runs.followed, self.domain.bus, self._said
        is_silent = run is not None and run.confirmed and now >= self.runs.silent_at
        self._said = news = _News(
            member.awake,
            keeping=bool(member.timekeeper and member.timekeeper.serving),
            following=run.id.timekeeper if run else None,
            lost=is_silent if member.awake else said.lost,
        )
        if news.awake != said.awake:
            self._report(Event("awake" if news.awake else "asleep", bus=bus))
        if news.keeping != said.keeping:
            self._report(Event("keeping_time" if news.keeping else "yielded_time", bus=bus))
        if news.following and news.following != said.following:
            self._report(Event("following", f"{news.following} keeps time", bus=bus))
        if news.lost and not said.lost:
            self._report(Event("time_lost", "no valid sync for three periods; asking again", bus=bus))
