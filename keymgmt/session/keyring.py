"""The session keys that one node holds, and the period that it has reached.

- Keys belong to an epoch: one run of the key service. Syncs are followed in the newest epoch only.
- A sender uses the oldest epoch that is not handed over, and in it the newest active key.
- A replaced key still verifies for five periods. A voided one does not.
- A key that was dropped is never taken again, since its counters went with it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dbc.model import Group
from keymgmt.hsm import HsmError, Key, Use
from keymgmt.session.protocol import GRACE_PERIODS, SYNC_GROUP, State, read_sync

_MAX_EPOCHS = 3
_MAX_KEYS = 8  # per group and epoch; only a sender that restarts in a loop gets near it
_REMEMBERED_EPOCHS = 4096


@dataclass(eq=False)
class Slot:
    key: Key
    epoch: Epoch
    generation: int
    last_period: int | None = None  # set once a newer key is active
    counters: dict[Any, Any] = field(default_factory=dict)  # freshness lives exactly as long as its key


@dataclass(eq=False)
class Epoch:
    run: bytes
    floor: int  # the first period that began after this node's run
    period: int
    revocations: int
    active: int = 0
    issued: int = 0
    last_period: int | None = None  # of the newest epoch; set once this one is handed over
    slots: dict[Group | None, list[Slot]] = field(default_factory=dict)  # oldest first; None: the sync key
    dropped: dict[Group | None, int] = field(default_factory=dict)

    def current(self, group: Group) -> Slot | None:
        slots = self.slots.get(group, [])
        return next((s for s in reversed(slots) if s.generation <= self.active), slots[0] if slots else None)

    def drop(self, group: Group | None, through: int) -> None:
        self.dropped[group] = max(through, self.dropped.get(group, 0))
        slots = self.slots.get(group, [])
        while slots and slots[0].generation <= through:
            slots.pop(0).key.destroy()


class Keyring:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.epochs: list[Epoch] = []
        self._ended: deque[bytes] = deque(maxlen=_REMEMBERED_EPOCHS)
        self._on_change = on_change
        self._next_expiry: int | None = None

    @property
    def newest(self) -> Epoch | None:
        return self.epochs[-1] if self.epochs else None

    @property
    def holding_over(self) -> bool:
        return any(epoch.last_period is None for epoch in self.epochs[:-1])

    def sending(self, group: Group) -> Slot | None:
        return next(filter(None, (e.current(group) for e in self.epochs if e.last_period is None)), None)

    def receiving(self, group: Group) -> list[Slot]:
        """The likeliest key first."""
        first = self.sending(group)
        slots = [slot for epoch in reversed(self.epochs) for slot in reversed(epoch.slots.get(group, []))]
        return sorted(slots, key=lambda slot: slot is not first)

    def accepts(self, run: bytes) -> bool:
        """A service run that was succeeded never comes back."""
        return run not in self._ended

    def apply(self, run: bytes, state: State, groups: Sequence[Group], unwrapping: Key) -> None:
        """Take in an authentic state. If the HSM fails, nothing has changed."""
        known = self.newest if self.newest and self.newest.run == run else None
        epoch = known or Epoch(run, state.period, state.period, state.revocations)
        keys = self._unwrap(epoch, state, groups, unwrapping)
        if not known:
            self._begin(epoch)
        for (group, generation), key in keys.items():
            slots = epoch.slots.setdefault(group, [])
            slots.append(Slot(key, epoch, generation))
            slots.sort(key=lambda slot: slot.generation)
            if group is None:  # whoever held the old sync key may have driven these ahead
                epoch.period, epoch.active = state.period, state.active
                epoch.drop(None, generation - 1)
            elif len(slots) > _MAX_KEYS:
                epoch.drop(group, slots[0].generation)
        for entry in state.entries:
            if entry.voids_older and entry.group != SYNC_GROUP:
                epoch.drop(groups[entry.group], entry.generation - 1)
        epoch.issued = max(epoch.issued, state.issued)
        epoch.active = max(epoch.active, state.active)
        epoch.period = max(epoch.period, state.period)
        for older in self.epochs[:-1]:
            if older.revocations < state.revocations:
                self._end(older)
            elif state.handed_over and older.last_period is None:
                older.last_period = epoch.period + GRACE_PERIODS
        epoch.revocations = max(epoch.revocations, state.revocations)
        self._review(epoch)

    def follow(self, frame: bytes) -> tuple[int, bool] | None:
        """For an authentic sync, its generation and whether it began a new period."""
        epoch = self.newest
        if not (epoch and epoch.slots.get(None)):
            return None
        found = read_sync(epoch.slots[None][0].key, frame, epoch.active, epoch.issued, epoch.period)
        if found is None:
            return None
        generation, period = found
        forward, switched = period > epoch.period, generation > epoch.active
        epoch.period, epoch.active = period, max(generation, epoch.active)
        if switched or (self._next_expiry is not None and period > self._next_expiry):
            self._review(epoch)
        return generation, forward

    def clear(self) -> None:
        for epoch in list(self.epochs):
            self._end(epoch)
        self._ended.clear()
        self._on_change()

    def _unwrap(
        self, epoch: Epoch, state: State, groups: Sequence[Group], unwrapping: Key
    ) -> dict[tuple[Group | None, int], Key]:
        keys: dict[tuple[Group | None, int], Key] = {}
        try:
            for entry in state.entries:
                group = None if entry.group == SYNC_GROUP else groups[entry.group]
                held = any(slot.generation == entry.generation for slot in epoch.slots.get(group, []))
                if entry.generation > epoch.dropped.get(group, 0) and not held:
                    use = Use.AEAD if group and group.algorithm != "cmac" else Use.MAC
                    keys[group, entry.generation] = unwrapping.unwrap(entry.wrapped, use)
        except HsmError:
            for key in keys.values():
                key.destroy()
            raise
        return keys

    def _begin(self, epoch: Epoch) -> None:
        for older in list(self.epochs):
            if older.last_period is not None:  # its grace was counted in periods that have now stopped
                self._end(older)
        if self.newest:
            self._ended.append(self.newest.run)
        if len(self.epochs) == _MAX_EPOCHS:
            self._end(self.epochs[1])  # the oldest is the one that peers still send under
        self.epochs.append(epoch)

    def _end(self, epoch: Epoch) -> None:
        self.epochs.remove(epoch)
        for slots in epoch.slots.values():
            for slot in slots:
                slot.key.destroy()

    def _review(self, epoch: Epoch) -> None:
        """Start the grace of replaced keys, and drop those whose grace is over."""
        expiries = []
        for group, slots in epoch.slots.items():
            current = epoch.current(group) if group and len(slots) > 1 else None
            for slot in slots[: slots.index(current)] if current else ():
                if slot.last_period is None:
                    slot.last_period = epoch.period + GRACE_PERIODS
                if epoch.period > slot.last_period:
                    epoch.drop(group, slot.generation)
                else:
                    expiries.append(slot.last_period)
        for older in self.epochs[:-1]:
            if older.last_period is not None and epoch.period > older.last_period:
                self._end(older)
            elif older.last_period is not None:
                expiries.append(older.last_period)
        self._next_expiry = min(expiries, default=None)
        self._on_change()
