"""The runs that one node holds on one bus: which it follows, which it sends in, and when it drops one.

- A run is taken only from an answer to the node's own nonce, which gives its floor.
- A run that is held keeps its floor and its counters, and its period only rises.
- The node accepts every confirmed run, and sends in the old one until the followed one says to switch.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from dbc.timings import HOLD_S
from keymgmt.session.time.frames import Beacon, RunId

_MAX_RUNS = 4


@dataclass(eq=False)
class HeldRun:
    id: RunId
    floor: int  # the first period in which no earlier life of this node has sent or accepted anything
    period: int
    taken_at: float  # for the status
    heard_at: float  # its latest answer or new period
    left_at: float = -math.inf  # when the node stopped following it or sending in it
    trusted_until: float = math.inf  # later than its silence, so that a takeover costs no frame
    confirmed: bool = True  # an answer has come since the node last slept
    counters: dict[Any, Any] = field(default_factory=dict)  # they last as long as the run, whatever the key

    @property
    def begun(self) -> bool:
        return self.confirmed and self.period >= self.floor


class Runs:
    def __init__(self, silence_s: float) -> None:
        self.held: dict[RunId, HeldRun] = {}
        self.followed: HeldRun | None = None
        self.sending: HeldRun | None = None
        self.dropped: list[RunId] = []  # for the owner to collect
        self._silence_s = silence_s

    @property
    def accepted(self) -> list[HeldRun]:
        """The likeliest first."""
        confirmed = [run for run in reversed(self.held.values()) if run.confirmed]
        return sorted(confirmed, key=lambda run: run is not self.sending)

    @property
    def silent_at(self) -> float:
        return self.followed.heard_at + self._silence_s if self.followed else -math.inf

    @property
    def next_expiry(self) -> float:
        return min(
            (self._expiry(run) for run in self.held.values() if run is not self.followed), default=math.inf
        )

    def take(self, beacon: Beacon, floor: int, now: float, *, follow: bool) -> None:
        run = self.held.setdefault(beacon.run, HeldRun(beacon.run, floor, beacon.period, now, now))
        run.period = max(run.period, beacon.period)
        run.confirmed = True
        self._hear_of(run, now)
        if follow:
            if self.followed:
                self.followed.left_at = now
            self.followed = run
        if len(self.held) > _MAX_RUNS:
            self._drop(next(each for each in self.held.values() if each not in (self.followed, self.sending)))
        self._choose_sending()

    def advance(self, run: HeldRun, period: int, now: float, *, switched: bool) -> None:
        if period > run.period:
            run.period = period
            self._hear_of(run, now)
        if switched and run is self.followed and run.begun and self.sending is not run:
            if self.sending:
                self.sending.left_at = now
            self.sending = run
        self._choose_sending()

    def expire(self, now: float) -> None:
        for run in list(self.held.values()):
            if run is not self.followed and now >= self._expiry(run):
                self._drop(run)
        self._choose_sending()

    def distrust(self) -> None:
        """The node sleeps, and will not know for how long. It keeps only the followed run's counters."""
        for run in list(self.held.values()):
            run.confirmed = False
            if run is not self.followed:
                self._drop(run)
        self.sending = None

    def clear(self) -> None:
        for run in list(self.held.values()):
            self._drop(run)
        self.followed = None

    def _hear_of(self, run: HeldRun, now: float) -> None:
        run.heard_at, run.trusted_until = now, now + self._silence_s + HOLD_S

    def _expiry(self, run: HeldRun) -> float:
        return max(run.heard_at, run.left_at) + self._silence_s

    def _drop(self, run: HeldRun) -> None:
        del self.held[run.id]
        self.dropped.append(run.id)
        if run is self.sending:
            self.sending = None

    def _choose_sending(self) -> None:
        if self.sending is None and self.followed and self.followed.begun:
            self.sending = self.followed
