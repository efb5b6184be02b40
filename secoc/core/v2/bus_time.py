"""Put one member of a bus's time on its port."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dbc.errors import SecocError
from dbc.model import TimeDomain, Vehicle
from keymgmt.events import Event, Report
from keymgmt.session.v2.keyring import Keyring
from keymgmt.session.v2.time.frames import SYNCS, Kind, RunId, kind_of
from keymgmt.session.v2.time.member import Member, Traffic
from secoc.core.port import Port
from secoc.core.timers import Timers

_RETRY_S = 0.1
_MOVING = (Kind.ANSWER, *SYNCS)  # only these frames change a node's runs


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
            transmit=lambda frame: port.transmit(own_id, frame, 0),
            queued=lambda: bool(port.backlog and port.backlog(own_id)),
            traffic=traffic,
            random=random,
            on_dropped=on_dropped,
            now=timers.clock(),
        )
        self.runs = self.member.clock.runs
        self.ended = False
        self._state: object = None
        self._said: dict[str, object] = {"awake": True, "keeping": False, "following": None, "lost": False}
        self._timer = timers.timer(self.tick)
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
        return self.runs.followed is not None and not self._said["lost"]

    def status(self) -> dict[str, Any]:
        run, timekeeper = self.runs.followed, self.member.timekeeper
        return {
            "timekeeper": run.id.timekeeper if run else None,
            "keeping": bool(timekeeper and timekeeper.serving),
            "in_step": self.in_step,
            "asleep": not self.member.awake,
            "period": run.period if run else 0,
            "run_age_s": round(self._timers.clock() - run.taken_at, 3) if run else 0,
        }

    def poke(self) -> None:
        """Call after changing the member from outside."""
        self._timer.set(self._timers.clock())

    def hand_out_again(self) -> None:
        self._state = None
        self.poke()

    def _hear(self, speaker: str, can_id: int, data: bytes, flags: int, now: float) -> None:
        if self.ended or self._overhear(can_id, data, flags, now):
            return
        try:
            if not self.member.hear(speaker, data, now):
                return self._port.reject("sync", "bad_mac", (can_id, data, flags))
        except SecocError as error:
            self._on_failure(error)
        deadline = self.member.deadline
        if now >= deadline or not self.member.awake:
            return self.tick(now)
        self._timer.set(deadline)
        if kind_of(data) in _MOVING or self.member.timekeeper:
            self._settle(now)

    def _overhear(self, can_id: int, data: bytes, flags: int, now: float) -> bool:
        try:
            if self.ended or not self.member.overhear(data, now):
                return False
            text = "a node that holds the sync key has announced a later period; a new run has begun"
            self._report(Event("foreign_sync", text, bus=self.member.domain.bus))
        except SecocError as error:
            self.member.start_afresh(now)  # it cannot tell whether its run is spoiled
            self._on_failure(error)
        self.poke()
        return True

    def tick(self, now: float) -> None:
        if self.ended:
            return
        try:
            self.member.tick(now)
        except SecocError as error:
            self._on_failure(error)
            return self._timer.set(now + _RETRY_S)
        self._timer.set(self.member.deadline)
        self._settle(now)

    def _settle(self, now: float) -> None:
        state = self.member.awake, self.member.clock.half_answered, self.runs.sending, self.runs.accepted
        if state != self._state:
            self._state = state
            self._on_change(now)
        self._report_news(now)

    def _report_news(self, now: float) -> None:
        member, run, bus = self.member, self.runs.followed, self.member.domain.bus
        lost = self._said["lost"]  # nothing changes that during sleep
        if member.awake:
            lost = run is not None and run.confirmed and now >= self.runs.silent_at
        news: dict[str, object] = {
            "awake": member.awake,
            "keeping": bool(member.timekeeper and member.timekeeper.serving),
            "following": run.id.timekeeper if run else None,
            "lost": lost,
        }
        said, self._said = self._said, news
        if news["awake"] != said["awake"]:
            self._report(Event("awake" if member.awake else "asleep", bus=bus))
        if news["keeping"] != said["keeping"]:
            self._report(Event("keeping_time" if news["keeping"] else "yielded_time", bus=bus))
        if run and news["following"] != said["following"]:
            self._report(Event("following", f"{run.id.timekeeper} keeps time", bus=bus))
        if news["lost"] and not said["lost"]:
            self._report(Event("time_lost", "no valid sync for three periods; asking again", bus=bus))
