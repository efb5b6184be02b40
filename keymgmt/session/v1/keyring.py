"""The session keys that one node holds, and the period that it has reached.

- Keys belong to one run of the key service. Syncs are followed in the newest run only.
- A sender uses the oldest run that is not handed over, and in it the newest active key.
- A replaced key still verifies for five periods. A voided one does not.
- A key that was dropped is never taken again, since its counters went with it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dbc.message import Group
from keymgmt.hsm import HsmError, Key, Use
from keymgmt.session.v1.protocol import GRACE_PERIODS, SYNC_GROUP, State, read_sync

_MAX_RUNS = 3
_MAX_KEYS = 8  # per group and run; only a sender that restarts in a loop gets near it
_REMEMBERED_RUNS = 4096


@dataclass(eq=False)
class HeldKey:
    key: Key
    run: ServiceRun
    generation: int
    last_period: int | None = None  # set once a newer key is active
    counters: dict[Any, Any] = field(default_factory=dict)  # freshness lives exactly as long as its key


@dataclass(eq=False)
class ServiceRun:
    id: bytes
    floor: int  # the first period that began after this node's run
    period: int
    revocations: int
    active: int = 0
    issued: int = 0
    last_period: int | None = None  # of the newest run; set once this one is handed over
    keys: dict[Group | None, list[HeldKey]] = field(default_factory=dict)  # oldest first; None: the sync key
    dropped: dict[Group | None, int] = field(default_factory=dict)

    def current(self, group: Group) -> HeldKey | None:
        held_keys = self.keys.get(group, [])
        for held in reversed(held_keys):
            if held.generation <= self.active:
                return held
        return held_keys[0] if held_keys else None

    def drop(self, group: Group | None, through: int) -> None:
        self.dropped[group] = max(through, self.dropped.get(group, 0))
        held_keys = self.keys.get(group, [])
        while held_keys and held_keys[0].generation <= through:
            held_keys.pop(0).key.destroy()


class Keyring:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.runs: list[ServiceRun] = []
        self._ended: deque[bytes] = deque(maxlen=_REMEMBERED_RUNS)
        self._on_change = on_change
        self._next_expiry: int | None = None

    @property
    def newest(self) -> ServiceRun | None:
        return self.runs[-1] if self.runs else None

    @property
    def holding_over(self) -> bool:
        return any(run.last_period is None for run in self.runs[:-1])

    def sending(self, group: Group) -> HeldKey | None:
        return next(filter(None, (run.current(group) for run in self.runs if run.last_period is None)), None)

    def receiving(self, group: Group) -> list[HeldKey]:
        """The likeliest key first."""
        first = self.sending(group)
        held_keys = [held for run in reversed(self.runs) for held in reversed(run.keys.get(group, []))]
        return sorted(held_keys, key=lambda held: held is not first)

    def accepts(self, run_id: bytes) -> bool:
        """A service run that was succeeded never comes back."""
        return run_id not in self._ended

    def apply(self, run_id: bytes, state: State, groups: Sequence[Group], unwrapping: Key) -> None:
        """Take in an authentic state. If the HSM fails, nothing has changed."""
        known = self.newest if self.newest and self.newest.id == run_id else None
        run = known or ServiceRun(run_id, state.period, state.period, state.revocations)
        keys = self._unwrap(run, state, groups, unwrapping)
        if not known:
            self._begin(run)
        for (group, generation), key in keys.items():
            held_keys = run.keys.setdefault(group, [])
            held_keys.append(HeldKey(key, run, generation))
            held_keys.sort(key=lambda held: held.generation)
            if group is None:  # whoever held the old sync key may have driven these ahead
                run.period, run.active = state.period, state.active
                run.drop(None, generation - 1)
            elif len(held_keys) > _MAX_KEYS:
                run.drop(group, held_keys[0].generation)
        for entry in state.entries:
            if entry.voids_older and entry.group != SYNC_GROUP:
                run.drop(groups[entry.group], entry.generation - 1)
        run.issued = max(run.issued, state.issued)
        run.active = max(run.active, state.active)
        run.period = max(run.period, state.period)
        for older in self.runs[:-1]:
            if older.revocations < state.revocations:
                self._end(older)
            elif state.handed_over and older.last_period is None:
                older.last_period = run.period + GRACE_PERIODS
        run.revocations = max(run.revocations, state.revocations)
        self._review(run)

    def follow(self, frame: bytes) -> tuple[int, bool] | None:
        """For an authentic sync, its generation and whether it began a new period."""
        run = self.newest
        if not (run and run.keys.get(None)):
            return None
        found = read_sync(run.keys[None][0].key, frame, run.active, run.issued, run.period)
        if found is None:
            return None
        generation, period = found
        forward, switched = period > run.period, generation > run.active
        run.period, run.active = period, max(generation, run.active)
        if switched or (self._next_expiry is not None and period > self._next_expiry):
            self._review(run)
        return generation, forward

    def clear(self) -> None:
        for run in list(self.runs):
            self._end(run)
        self._ended.clear()
        self._on_change()

    def _unwrap(
        self, run: ServiceRun, state: State, groups: Sequence[Group], unwrapping: Key
    ) -> dict[tuple[Group | None, int], Key]:
        keys: dict[tuple[Group | None, int], Key] = {}
        try:
            for entry in state.entries:
                group = None if entry.group == SYNC_GROUP else groups[entry.group]
                known = any(held.generation == entry.generation for held in run.keys.get(group, []))
                if entry.generation > run.dropped.get(group, 0) and not known:
                    use = Use.AEAD if group and group.algorithm != "cmac" else Use.MAC
                    keys[group, entry.generation] = unwrapping.unwrap(entry.wrapped, use)
        except HsmError:
            for key in keys.values():
                key.destroy()
            raise
        return keys

    def _begin(self, run: ServiceRun) -> None:
        for older in list(self.runs):
            if older.last_period is not None:  # its grace was counted in periods that have now stopped
                self._end(older)
        if self.newest:
            self._ended.append(self.newest.id)
        if len(self.runs) == _MAX_RUNS:
            self._end(self.runs[1])  # the oldest is the one that peers still send under
        self.runs.append(run)

    def _end(self, run: ServiceRun) -> None:
        self.runs.remove(run)
        for held_keys in run.keys.values():
            for held in held_keys:
                held.key.destroy()

    def _review(self, run: ServiceRun) -> None:
        """Start the grace of replaced keys, and drop those whose grace is over."""
        expiries = []
        for group, held_keys in run.keys.items():
            current = run.current(group) if group and len(held_keys) > 1 else None
            if current:
                for held in held_keys[: held_keys.index(current)]:
                    if held.last_period is None:
                        held.last_period = run.period + GRACE_PERIODS
                    if run.period > held.last_period:
                        run.drop(group, held.generation)
                    else:
                        expiries.append(held.last_period)
        for older in self.runs[:-1]:
            if older.last_period is not None and run.period > older.last_period:
                self._end(older)
            elif older.last_period is not None:
                expiries.append(older.last_period)
        self._next_expiry = min(expiries, default=None)
        self._on_change()
