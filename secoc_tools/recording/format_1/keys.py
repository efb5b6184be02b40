"""The session keys that a recording of protocol 1 has shown so far, and the period that it has reached.

- Keys belong to one run of the key service. Syncs are followed in the newest run only.
- A replaced key still verifies for five periods. A voided one does not.
- A key that was dropped is never taken again, since its counters went with it.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dbc.algorithms import Algorithm
from dbc.message import Secured
from keymgmt.hsm import Key, Use
from secoc_tools.recording.format_1.messages import SYNC_GROUP, State, read_sync

_GRACE_PERIODS = 5
_MAX_RUNS = 3
_MAX_KEYS = 8  # for each group and run; only a sender that restarts in a loop gets near it
_REMEMBERED_RUNS = 4096


class Group(NamedTuple):
    """All messages with the same ends and algorithm shared one key."""

    sender: str
    receivers: tuple[str, ...]
    algorithm: Algorithm

    @classmethod
    def of(cls, message: Secured) -> Group:
        return cls(message.senders[0], message.audience, message.layout.algorithm)


@dataclass(eq=False)
class GroupKey:
    key: Key
    run: ServiceRun
    generation: int
    last_period: int | None = None  # set once a newer key is active
    counters: dict[Secured, Any] = field(default_factory=dict)  # they last exactly as long as their key


@dataclass(eq=False)
class ServiceRun:
    id: bytes
    floor: int
    period: int
    revocations: int
    active: int = 0
    issued: int = 0
    trusted_until: float = math.inf
    last_period: int | None = None  # of the newest run; set once this one is handed over
    keys: dict[Group | None, list[GroupKey]] = field(default_factory=dict)  # oldest first; None: the sync key
    dropped: dict[Group | None, int] = field(default_factory=dict)

    def drop(self, group: Group | None, through: int) -> None:
        self.dropped[group] = max(through, self.dropped.get(group, 0))
        self.keys[group] = [held for held in self.keys.get(group, []) if held.generation > through]


class GroupKeys:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._runs: list[ServiceRun] = []
        self._ended: deque[bytes] = deque(maxlen=_REMEMBERED_RUNS)
        self._on_change = on_change

    def of(self, group: Group) -> list[GroupKey]:
        return [held for run in reversed(self._runs) for held in reversed(run.keys.get(group, []))]

    def accepts(self, run_id: bytes) -> bool:
        """A service run that was succeeded never comes back."""
        return run_id not in self._ended

    def take(self, run_id: bytes, state: State, groups: Sequence[Group], unwrapping: Key) -> None:
        """An authentic state, for a node that has these groups."""
        if not (self._runs and self._runs[-1].id == run_id):
            self._begin(ServiceRun(run_id, state.period, state.period, state.revocations))
        run = self._runs[-1]
        for entry in state.entries:
            group = None if entry.group == SYNC_GROUP else groups[entry.group]
            held_keys = run.keys.setdefault(group, [])
            is_known = any(held.generation == entry.generation for held in held_keys)
            if entry.generation > run.dropped.get(group, 0) and not is_known:
                use = Use.AEAD if group and group.algorithm.needs_nonce else Use.MAC
                held_keys.append(GroupKey(unwrapping.unwrap(entry.wrapped, use), run, entry.generation))
                held_keys.sort(key=lambda held: held.generation)
                if group is None:  # whoever held the old sync key may have driven these ahead
                    run.period, run.active = state.period, state.active
                elif len(held_keys) > _MAX_KEYS:
                    run.drop(group, held_keys[0].generation)
            if entry.voids_older or group is None:
                run.drop(group, entry.generation - 1)
        run.issued, run.active = max(run.issued, state.issued), max(run.active, state.active)
        run.period, run.revocations = max(run.period, state.period), max(run.revocations, state.revocations)
        for older in self._runs[:-1]:
            if older.revocations < state.revocations:
                self._runs.remove(older)
            elif state.handed_over and older.last_period is None:
                older.last_period = run.period + _GRACE_PERIODS
        self._review(run)

    def follow(self, frame: bytes) -> bool:
        """Returns False for a sync that has no reason to fail."""
        if not self._runs:
            return True
        run = self._runs[-1]
        for held in run.keys.get(None, []):
            if found := read_sync(held.key, frame, run.active, run.issued, run.period):
                run.active, run.period = max(found[0], run.active), found[1]
                self._review(run)
                return True
        return False

    def _begin(self, run: ServiceRun) -> None:
        if self._runs:
            self._ended.append(self._runs[-1].id)
        # The grace of one that was handed over was counted in periods that have now stopped.
        self._runs = [older for older in self._runs if older.last_period is None]
        if len(self._runs) == _MAX_RUNS:
            del self._runs[1]  # the oldest is the one that nodes still send under
        self._runs.append(run)

    def _review(self, run: ServiceRun) -> None:
        """Start the grace of replaced keys, and drop those whose grace is over."""
        for group, held_keys in list(run.keys.items()):
            for replaced in [held for held in held_keys if held.generation <= run.active][:-1]:
                replaced.last_period = replaced.last_period or run.period + _GRACE_PERIODS
                if run.period > replaced.last_period:
                    run.drop(group, replaced.generation)
        self._runs = [each for each in self._runs if run.period <= (each.last_period or run.period)]
        self._on_change()
