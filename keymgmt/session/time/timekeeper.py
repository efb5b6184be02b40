"""Serve time: begin runs, count their periods, and give each node a floor.

- A run is fresh randomness, so it is never resumed or continued by another.
- A node's first floor in a run lets in all that its window does, since it may be holding frames. Any later
  one lies beyond all that it may have used.
- A run that it has left without a sync for three periods is over, since others have given it up.
- Each new request brings the next period forward, so that the asker soon finds every counter at its start.
- A period lasts as long as that request has waited to be read, or its own node's unread frames would expire.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from dbc.timings import (
    HANDOVER_S,
    LONGEST_TAKEOVER_S,
    SHORTEST_PERIOD_S,
    SILENT_PERIODS,
    STRAGGLER_S,
    TAKEOVER_S,
    WAKE_PERIODS,
)
from keymgmt.hsm import Key
from keymgmt.session.derivation import sync_subject, time_subject
from keymgmt.session.keyring import Keyring
from keymgmt.session.time import frames
from keymgmt.session.time.frames import Beacon, RunId

_LAST_WHOLE_PERIOD = frames.LAST_PERIOD - 1000


@dataclass(eq=False)
class _Served:
    id: RunId
    began_at: float
    switch_at: float
    period: int = 0
    advanced_at: float = -math.inf
    hurried_s: float = math.inf  # how long this period lasts, if a request has cut it short
    switched: bool = False
    floors: dict[str, tuple[bytes, int]] = field(default_factory=dict)  # each node's latest nonce and floor
    newcomers: set[str] = field(default_factory=set)  # which have asked with only one nonce


class Timekeeper:
    """`send` takes frames for everyone, and `whisper` those that only the timekeeper's own node needs."""

    def __init__(
        self,
        bus: str,
        name: str,
        keyring: Keyring,
        *,
        period_s: float,
        lifetime_s: float,
        send: Callable[[bytes], None],
        whisper: Callable[[bytes], None],
        random: Callable[[int], bytes],
    ) -> None:
        self._bus, self._name, self._keyring = bus, name, keyring
        self._period_s, self._lifetime_s = period_s, lifetime_s
        self._send, self._whisper, self._random = send, whisper, random
        self._runs: list[_Served] = []  # one, or during a handover the old one and the new
        self.paused = False

    @property
    def serving(self) -> bool:
        return bool(self._runs)

    @property
    def taking_over(self) -> bool:
        """Whether other nodes may not yet have asked for its first run."""
        return len(self._runs) == 1 and not self._runs[0].switched

    @property
    def has_keys(self) -> bool:
        subjects = sync_subject(self._bus), time_subject(self._bus, self._name)
        return all(map(self._keyring.held, subjects))

    @property
    def deadline(self) -> float:
        if not self._runs:
            return math.inf
        newest = self._runs[-1]
        change_at = self._end_of(newest) if newest.switched else newest.switch_at
        return min(change_at, *map(self._period_end, self._runs))

    def begin(self, now: float) -> None:
        wait_s = HANDOVER_S if self._runs else TAKEOVER_S
        run = _Served(RunId(self._bus, self._name, self._random(frames.RANDOM_BYTES)), now, now + wait_s)
        self._runs.append(run)
        self.paused = False
        self._advance(run, now)

    def stop(self) -> None:
        self._runs = []

    def stop_if_lapsed(self, now: float) -> None:
        if (
            self._runs
            and not self.paused
            and now >= self._runs[-1].advanced_at + SILENT_PERIODS * self._period_s
        ):
            self.stop()

    def tick(self, now: float) -> None:
        self._resume(now)
        newest = self._runs[-1]
        if not newest.switched and now >= newest.switch_at:
            self._runs, newest.switched = [newest], True
            self._advance(newest, now)
        elif newest.switched and now >= self._end_of(newest):
            self.begin(now)
        for run in self._runs:
            if now >= self._period_end(run):
                self._advance(run, now)

    def answer(self, nonces: dict[str, bytes], now: float, waited_s: float = 0.0) -> None:
        """Answer these nodes' requests, under one beacon for each run."""
        self._resume(now)
        for run in self._runs:
            floors = {node: self._floor(run, node, nonce, now, waited_s) for node, nonce in nonces.items()}
            if max(floors.values()) > run.period and now >= self._period_end(run):
                self._advance(run, now)
            beacon = self._beacon(run)
            for frame in self._beacon_frames(beacon):
                (self._whisper if nonces.keys() == {self._name} else self._send)(frame)
            for node, nonce in nonces.items():
                pair_key = self._keyring.pair_key(self._bus, self._name, node)
                assert pair_key
                # The ordinary answer follows the other, since a node of version 0.2 can read only that.
                is_new = node in run.newcomers and run.period > 1 and node != self._name
                told = [run.period - frames.FIRST_FLOOR_BELOW] if is_new else []
                for floor in (*told, max(floors[node], run.period)):
                    frame = frames.answer_frame(pair_key, beacon, floor, node, nonce)
                    (self._whisper if node == self._name else self._send)(frame)

    def overhear(self, frame: bytes, now: float) -> bool:
        """Returns whether a frame is a sync for a period that it has not begun, which a member has made up.

        Nodes may then have used periods beyond any floor that it could give, so it ends that run at once.
        """
        if frames.kind_of(frame) in frames.SYNCS and self.has_keys:
            for run in self._runs:
                period = frames.read_sync(self._sync_key(), run.id, run.period, frame)
                if period is not None and period > run.period:
                    self.stop()
                    self.begin(now)
                    return True
        return False

    def _floor(self, run: _Served, node: str, nonce: bytes, now: float, waited_s: float) -> int:
        earlier = run.floors.get(node)
        if earlier and earlier[0] == nonce:  # a retry
            return earlier[1]
        floor = run.period + 1 if earlier else run.period
        run.floors[node], run.hurried_s = (nonce, floor), max(SHORTEST_PERIOD_S, waited_s)
        (run.newcomers.discard if earlier else run.newcomers.add)(node)
        if self.taking_over and not earlier:
            run.switch_at = min(max(run.switch_at, now + STRAGGLER_S), run.began_at + LONGEST_TAKEOVER_S)
        return floor

    def _resume(self, now: float) -> None:
        if not self.paused:
            return
        self.paused = False
        if len(self._runs) > 1:  # each node has kept one of the two, and would be a period late in the other
            self.stop()
            self.begin(now)
        for run in self._runs:
            if now >= run.advanced_at + SHORTEST_PERIOD_S:
                self._advance(run, now, WAKE_PERIODS)

    def _end_of(self, run: _Served) -> float:
        if run.period > _LAST_WHOLE_PERIOD:
            return -math.inf
        return run.began_at + self._lifetime_s

    def _period_end(self, run: _Served) -> float:
        return run.advanced_at + min(run.hurried_s, self._period_s)

    def _advance(self, run: _Served, now: float, periods: int = 1) -> None:
        run.period += periods
        run.advanced_at, run.hurried_s = now, math.inf
        sync = frames.sync_frame(self._sync_key(), run.id, run.period, switched=run.switched)
        for frame in (*self._beacon_frames(self._beacon(run)), sync):
            self._send(frame)

    def _beacon(self, run: _Served) -> Beacon:
        return Beacon(run.id, run.period, retiring=run is not self._runs[-1])

    def _beacon_frames(self, beacon: Beacon) -> tuple[bytes, bytes]:
        return frames.beacon_frames(self._sync_key(), beacon)

    def _sync_key(self) -> Key:
        sync_key = self._keyring.first(sync_subject(self._bus))
        assert sync_key
        return sync_key
