"""Follow the runs of a recording by their beacons, and tell a replayed run from a new one.

A recording has no nonce of ours in it, so freshness can only be judged by how runs follow each other. A new
run begins at period 1, the old one then retires or falls silent, and it never comes back.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, count

from dbc.message import Secured
from dbc.model import Vehicle
from dbc.timings import SILENT_PERIODS
from keymgmt.events import Event, Report
from keymgmt.hsm import Key
from keymgmt.session.recorded_keys import KeySource
from keymgmt.session.time import frames
from keymgmt.session.time.frames import Beacon, RunId
from keymgmt.session.time.runs import HeldRun

_RUNS = 3  # for each bus
_RESTING_RUNS = 256  # which keep their counters, since replayed beacons may have pushed out the live run
_ENDED_RUNS = 4096
_YOUNG_PERIODS = 3  # by which a logger has seen a new run, even if it loses frames
_RIVAL_PERIODS = 4  # two timekeepers have sorted themselves out by then
_OLDER = "the key service's records put it before a run that this log has had"


@dataclass(eq=False)
class Followed:
    run: HeldRun
    order: int
    first_period: int  # in which, and before which, frames may have gone by unrecorded
    foreseen: bool  # its first beacon is still to come
    retiring: bool


class Follower:
    """`on_change` is given the bus whose runs have changed."""

    def __init__(
        self, vehicle: Vehicle, source: KeySource, on_change: Callable[[str], None], report: Report
    ) -> None:
        self._source, self._on_change, self._report = source, on_change, report
        self._period_s = vehicle.key_service.sync_period_ms / 1000
        self._runs: dict[str, list[Followed]] = defaultdict(list)  # the latest to be heard first
        self._resting: dict[RunId, Followed] = {}
        self._ended: deque[RunId] = deque(maxlen=_ENDED_RUNS)
        self._replayed: deque[RunId] = deque(maxlen=_ENDED_RUNS)
        self._heads: dict[tuple[str, str], deque[bytes]] = defaultdict(lambda: deque(maxlen=2))
        self._order = count()

    def keys_for(self, message: Secured, sender: str) -> list[tuple[Key, Followed]]:
        return [
            (key, followed)
            for followed in self._runs[message.home]
            for key in self._source.working_keys(message, sender, followed.run.id)
        ]

    @property
    def runs(self) -> list[HeldRun]:
        """Those that are not refused, as far as they are remembered."""
        return [each.run for each in chain(self._resting.values(), *self._runs.values())]

    def foresee(self, bus: str, timekeeper: str, frame: bytes) -> bool:
        """Take a time frame early, for the frames before it. Returns whether it ends a beacon."""
        beacon = self._beacon(bus, timekeeper, frame)
        if beacon and self._find(beacon.run) is None:
            self._take(beacon._replace(period=max(beacon.period - 1, 0)), beacon.period, 0, foreseen=True)
        return beacon is not None

    def hear_time(self, bus: str, timekeeper: str, frame: bytes, now: float) -> bool:
        """Returns False for a sync that fails, and for what is no time frame."""
        if frames.kind_of(frame) not in frames.SYNCS:
            if beacon := self._beacon(bus, timekeeper, frame):
                self._follow(beacon, now)
            return frames.is_well_formed(frame)
        for run in (followed.run for followed in self._runs[bus]):
            if (period := self._source.read_sync(run.id, run.period, frame)) is not None:
                run.period = period
                return True
        return not self._runs[bus]

    def _beacon(self, bus: str, timekeeper: str, frame: bytes) -> Beacon | None:
        kind, heads = frames.kind_of(frame), self._heads[bus, timekeeper]
        if kind == frames.TimeKind.BEACON_HEAD:
            heads.appendleft(frame)
        if kind not in frames.BEACON_TAILS:
            return None
        return next(
            filter(None, (self._source.read_beacon(bus, timekeeper, head, frame) for head in heads)), None
        )

    def _follow(self, beacon: Beacon, now: float) -> None:
        if beacon.run in self._replayed:
            return self._source.forget(beacon.run)
        known = self._find(beacon.run)
        if known:
            self._hear_again(known, beacon, now)
        elif beacon.run in self._ended:  # its counters are gone, so its frames would verify again
            self._refuse(beacon.run, "it has been in this log before")
        elif self._is_older(beacon.run):
            self._refuse(beacon.run, _OLDER)
        elif beacon.period > _YOUNG_PERIODS and any(
            self._is_alive(each, now) for each in self._runs[beacon.run.bus]
        ):
            self._refuse(beacon.run, f"it appears in its period {beacon.period}, while another is live")
        else:
            self._take(beacon, beacon.period, now, foreseen=False)

    def _hear_again(self, known: Followed, beacon: Beacon, now: float) -> None:
        runs, run = self._runs[beacon.run.bus], known.run
        later = [each for each in runs if each.order > known.order and not (each.foreseen or each.retiring)]
        if not self._is_alive(known, now) and any(self._has_succeeded(each.run, run) for each in later):
            return self._refuse(run.id, "it had ended, and a newer one had begun")
        if beacon.period > run.period and not beacon.retiring:
            for rival in filter(lambda each: self._should_have_ended(run, each.run), later):
                self._refuse(
                    rival.run.id, "the run before it goes on; its frames so far were taken as genuine"
                )
        if known.foreseen:
            if self._is_older(run.id):
                return self._refuse(run.id, _OLDER)
            known.foreseen, run.taken_at = False, now
        if beacon.period >= run.period:
            run.period, run.heard_at, known.retiring = beacon.period, now, beacon.retiring
        if known not in runs:
            self._put_first(self._resting.pop(run.id))
        for ended in [
            each for each in runs if self._has_succeeded(run, each.run) and not self._is_alive(each, now)
        ]:
            runs.remove(ended)
            self._rest(ended)
            self._on_change(run.id.bus)

    def _should_have_ended(self, run: HeldRun, successor: HeldRun) -> bool:
        return run.id.timekeeper == successor.id.timekeeper or self._has_lasted(successor)

    def _has_succeeded(self, successor: HeldRun, run: HeldRun) -> bool:
        return self._has_lasted(successor) and successor.heard_at > run.heard_at

    def _has_lasted(self, run: HeldRun) -> bool:
        return run.heard_at - run.taken_at > _RIVAL_PERIODS * self._period_s

    def _is_alive(self, followed: Followed, now: float) -> bool:
        return now <= followed.run.heard_at + SILENT_PERIODS * self._period_s

    def _is_older(self, run: RunId) -> bool:
        """Runs of two timekeepers may begin together, and reach the service in either order."""
        settled = (each.run for each in self._runs[run.bus] if not each.foreseen and each.run.period > 1)
        return any(self._source.came_before(run, other.id) for other in settled)

    def _find(self, run: RunId) -> Followed | None:
        return next((each for each in self._runs[run.bus] if each.run.id == run), self._resting.get(run))

    def _take(self, beacon: Beacon, first_period: int, now: float, *, foreseen: bool) -> None:
        run = HeldRun(beacon.run, 0, beacon.period, now, now)
        self._put_first(Followed(run, next(self._order), first_period, foreseen, beacon.retiring))

    def _put_first(self, followed: Followed) -> None:
        bus = followed.run.id.bus
        self._runs[bus].insert(0, followed)
        if len(self._runs[bus]) > _RUNS:
            self._rest(self._runs[bus].pop())
        self._on_change(bus)

    def _rest(self, followed: Followed) -> None:
        self._resting[followed.run.id] = followed
        self._source.forget(followed.run.id)
        if len(self._resting) > _RESTING_RUNS:
            self._ended.append(self._resting.pop(next(iter(self._resting))).run.id)

    def _refuse(self, run: RunId, why: str) -> None:
        self._replayed.append(run)
        self._resting.pop(run, None)
        self._runs[run.bus][:] = [each for each in self._runs[run.bus] if each.run.id != run]
        self._on_change(run.bus)
        self._source.forget(run)
        self._report(Event("replayed_run", f"run {run.random.hex()} of {run.timekeeper}: {why}", bus=run.bus))
