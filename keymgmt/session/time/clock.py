"""How a node learns the time: it asks with a fresh nonce, and trusts nothing but the answer.

- It follows the first timekeeper in the list that has answered its latest nonce.
- It asks again when syncs stop, and at a bounded rate when it hears of a run that it does not follow.
- Each time that it hears of the same such run, it waits longer, so that a slow timekeeper is not swamped.
- Dropping any run voids the nonce, or a recorded answer could bring that run back without its counters.
- Every member can make a sync, so one that leaps ahead only makes it ask. If it finds itself ahead of a
  beacon, it shows its period to the timekeeper, which ends the run if it never began that period.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from dbc.model import TimeDomain
from dbc.timings import (
    ANSWER_SOON_S,
    DOUBT_COST_S,
    ECHO_SPACING_S,
    LONGEST_REQUEST_RETRY_S,
    REQUEST_OPEN_S,
    REQUEST_RETRY_S,
    SILENT_PERIODS,
    SYNC_REACH_PERIODS,
)
from keymgmt.hsm import Key
from keymgmt.session.derivation import sync_subject
from keymgmt.session.keyring import Keyring
from keymgmt.session.time import frames
from keymgmt.session.time.frames import Beacon, RunId, TimeKind
from keymgmt.session.time.runs import Runs

_DOUBTS_AT_ONCE = 4
_SUSPECTS = 8


class Rank(NamedTuple):
    """Of two answers to one request, the lower is followed."""

    place: int  # of its timekeeper in the list
    retiring: bool


class _Suspect(NamedTuple):
    """A run that the node has asked about."""

    wait_s: float
    again_at: float


@dataclass
class TimeRequest:
    nonce: bytes
    made_at: float
    waking: bool
    sent_at: float = -math.inf
    retry_at: float = -math.inf
    tries: int = 0
    closes_at: float = math.inf
    best: Rank | None = None  # of the answer that is followed
    answered_in: set[RunId] = field(default_factory=set)
    deferred_to: set[str] = field(default_factory=set)  # the timekeepers for which its patience began anew


class Clock:
    """`send` takes a request's frames, and `echo` a sync. `on_dropped` is told of runs that are gone."""

    def __init__(
        self,
        domain: TimeDomain,
        node: str,
        keyring: Keyring,
        *,
        period_s: float,
        send: Callable[[tuple[bytes, bytes]], None],
        echo: Callable[[bytes], object],
        random: Callable[[int], bytes],
        on_dropped: Callable[[list[RunId]], None],
    ) -> None:
        self.runs = Runs(SILENT_PERIODS * period_s)
        self.request: TimeRequest | None = None
        self._domain, self._node, self._keyring = domain, node, keyring
        self._send, self._random, self._on_dropped = send, random, on_dropped
        self._echo, self._echo_after = echo, -math.inf
        # A few of each are kept, so that junk between a timekeeper's frames does not spoil its answer.
        self._heads: dict[str, deque[bytes]] = defaultdict(lambda: deque(maxlen=2))
        self._beacons: dict[str, deque[Beacon]] = defaultdict(lambda: deque(maxlen=3))
        self._doubted: RunId | None = None
        self._doubt_at = math.inf
        self._suspects: dict[RunId, _Suspect] = {}
        self._doubts, self._doubts_at = float(_DOUBTS_AT_ONCE), -math.inf

    @property
    def unanswered(self) -> TimeRequest | None:
        return self.request if self.request and self.request.best is None else None

    @property
    def half_answered(self) -> bool:
        """It was answered in a retiring run, so the answer in the next one is on its way."""
        return bool(self.request and self.request.best and self.request.best.retiring)

    @property
    def deadline(self) -> float:
        if request := self.unanswered:
            due = request.retry_at
        else:
            due = min(self.runs.silent_at, self.request.closes_at if self.request else math.inf)
        return min(due, self._doubt_at, self.runs.next_expiry)

    def in_step(self, now: float) -> bool:
        return self.runs.sending is not None and now < self.runs.silent_at

    def ask(self, now: float, *, waking: bool = False) -> None:
        """A request that is still unanswered keeps its nonce, and is only repeated sooner."""
        if request := self.unanswered:
            request.waking |= waking
            request.retry_at = min(request.retry_at, request.sent_at + REQUEST_RETRY_S)
        else:
            self.request = TimeRequest(self._random(frames.NONCE_BYTES), now, waking)

    def doubt(self, now: float) -> None:
        """Ask, on a hint that anyone could have sent."""
        self._doubts = min(_DOUBTS_AT_ONCE, self._doubts + (now - self._doubts_at) / DOUBT_COST_S)
        self._doubts_at = now
        if self.unanswered:
            self.ask(now)
        elif self._doubts >= 1:
            self._doubts -= 1
            self.ask(now)

    def tick(self, now: float) -> None:
        if self.request and now >= self.request.closes_at:
            self.request = None
        self.runs.expire(now)
        self._collect_dropped(now)
        if now >= self._doubt_at:
            assert self._doubted
            self._doubt_at = math.inf
            self._ask_about(self._doubted, now)
        if not self.unanswered and (now >= self.runs.silent_at or not self.runs.accepted):
            self.ask(now)
        request = self.unanswered
        if request and now >= request.retry_at:
            if not request.tries:
                request.made_at = now  # nobody could have answered while the node itself was slow to ask
            request.retry_at = now + min(
                REQUEST_RETRY_S * 2 ** min(request.tries, 8), LONGEST_REQUEST_RETRY_S
            )
            request.tries += 1
            self._repeat(request, now)

    def hear(self, timekeeper: str, frame: bytes, now: float) -> bool:
        """Take a frame from a timekeeper's id. Returns False for a sync that has no reason to fail."""
        kind = frames.kind_of(frame)
        if kind == TimeKind.BEACON_HEAD:
            self._heads[timekeeper].appendleft(frame)
        elif kind in frames.BEACON_TAILS:
            self._beacon(timekeeper, frame, now)
        elif kind == TimeKind.ANSWER and self.request:
            self._answer(timekeeper, self.request, frame, now)
        elif kind in frames.SYNCS:
            return self._sync(timekeeper, frame, now) or self._is_asking(now) or self._doubt_at < math.inf
        return True

    def sleep(self, now: float) -> None:
        self.request, self._doubt_at = None, math.inf
        self.runs.distrust()
        self._collect_dropped(now)

    def clear(self, now: float) -> None:
        self.request = None
        self._beacons.clear()
        self.runs.clear()
        self._collect_dropped(now)

    def _is_asking(self, now: float) -> bool:
        return bool(self.unanswered or (self.request and now < self.request.sent_at + ANSWER_SOON_S))

    def _ask_about(self, run: RunId, now: float) -> None:
        request = self.request
        answered = request is not None and run in request.answered_in
        if answered and self._is_asking(now):  # later on, the timekeeper that it follows may have died
            return
        suspect = self._suspects.pop(run, None)
        if suspect and request and not answered:  # a new nonce would void an answer that is only slow
            self._repeat(request, now)
        else:
            self.doubt(now)
            if not self.unanswered:  # it has asked too often of late
                return
        wait_s = min(2 * suspect.wait_s, REQUEST_OPEN_S) if suspect else ANSWER_SOON_S
        self._suspects[run] = _Suspect(wait_s, now + wait_s)
        if len(self._suspects) > _SUSPECTS:
            del self._suspects[next(iter(self._suspects))]

    def _repeat(self, request: TimeRequest, now: float) -> None:
        request.sent_at = now
        self._send(frames.request_frames(request.nonce, waking=request.waking))

    def _is_news(self, beacon: Beacon, now: float) -> bool:
        followed, suspect = self.runs.followed, self._suspects.get(beacon.run)
        if beacon.retiring or (followed and followed.id == beacon.run):
            return False
        return suspect is None or now >= suspect.again_at

    def _beacon(self, timekeeper: str, tail: bytes, now: float) -> None:
        sync_key = self._keyring.first(sync_subject(self._domain.bus))
        if sync_key is None:
            return
        for head in self._heads[timekeeper]:
            if beacon := frames.read_beacon(sync_key, self._domain.bus, timekeeper, head, tail):
                if beacon not in self._beacons[timekeeper]:
                    self._beacons[timekeeper].appendleft(beacon)
                self._echo_if_ahead(sync_key, beacon, now)
                if self._is_news(beacon, now):
                    self._doubted = beacon.run
                    # Just after a request, the beacon may well be the start of its answer.
                    self._doubt_at = min(
                        self._doubt_at, now + REQUEST_RETRY_S if self._is_asking(now) else now
                    )
                return

    def _echo_if_ahead(self, sync_key: Key, beacon: Beacon, now: float) -> None:
        run = self.runs.held.get(beacon.run)
        if run and run.confirmed and run.period > beacon.period and now >= self._echo_after:
            self._echo_after = now + ECHO_SPACING_S
            self._echo(frames.sync_frame(sync_key, run.id, run.period, switched=False))

    def _answer(self, timekeeper: str, request: TimeRequest, frame: bytes, now: float) -> None:
        pair_key = self._keyring.pair_key(self._domain.bus, timekeeper, self._node)
        if pair_key is None:
            return
        for beacon in self._beacons[timekeeper]:
            floor = frames.read_answer(pair_key, beacon, self._node, request.nonce, frame)
            if floor is not None:
                standing = Rank(self._domain.timekeepers.index(timekeeper), beacon.retiring)
                follow = request.best is None or standing <= request.best
                if follow:
                    request.best = standing
                request.closes_at = min(request.closes_at, now + REQUEST_OPEN_S)
                request.answered_in.add(beacon.run)
                self.runs.take(beacon, floor, now, follow=follow)
                return self._collect_dropped(now)

    def _sync(self, timekeeper: str, frame: bytes, now: float) -> bool:
        sync_key = self._keyring.first(sync_subject(self._domain.bus))
        if sync_key is None:
            return True
        for run in reversed(self.runs.held.values()):
            if run.id.timekeeper == timekeeper:
                period = frames.read_sync(sync_key, run.id, run.period, frame)
                if period is None:
                    continue
                if period <= run.period + SYNC_REACH_PERIODS:
                    self.runs.advance(
                        run, period, now, switched=frames.kind_of(frame) == TimeKind.SWITCHED_SYNC
                    )
                elif run.confirmed:  # or else it asks when it wakes
                    self.doubt(now)
                return True
        return False

    def _collect_dropped(self, now: float) -> None:
        if self.runs.dropped:
            was_waiting, self.request = self.unanswered, None
            if was_waiting:
                self.ask(now, waking=was_waiting.waking)
            dropped, self.runs.dropped = self.runs.dropped, []
            self._on_dropped(dropped)
