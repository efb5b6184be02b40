"""The service's keys: for each group the active one, and at most one that is staged to follow it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dbc.message import Group
from keymgmt.hsm import Key
from keymgmt.session.v1.protocol import SYNC_GROUP, Entry


class _Issued(NamedTuple):
    generation: int
    key: Key


class Generations:
    """The group None stands for the sync key."""

    def __init__(self, groups: Sequence[Group], keys: Sequence[Key]) -> None:
        self.issued = self.active = 1
        self._active = {group: _Issued(1, key) for group, key in zip((None, *groups), keys, strict=True)}
        self._staged: dict[Group | None, _Issued] = {}
        self._voided_in: dict[Group | None, int] = {}

    @property
    def sync_key(self) -> Key:
        return self._active[None].key

    def stage(self, groups: Iterable[Group | None], keys: Sequence[Key]) -> None:
        self.issued += 1
        for group, key in zip(groups, keys, strict=True):
            if group in self._staged:
                self._staged[group].key.destroy()
            self._staged[group] = _Issued(self.issued, key)

    def activate(self) -> None:
        for group in self._staged:
            self._active[group].key.destroy()
        self._active |= self._staged
        self._staged = {}
        self.active = self.issued

    def void(self, groups: Sequence[Group | None], keys: Sequence[Key]) -> None:
        """Replace keys at once, with no grace."""
        self.stage(groups, keys)
        self.activate()
        self._voided_in |= dict.fromkeys(groups, self.issued)

    def entries(
        self, groups: Sequence[Group], after: int, under: Key, not_before: dict[Group, int]
    ) -> Iterator[Entry]:
        """The keys of a node's groups that are newer than the generation `after`."""
        for number, group in [(SYNC_GROUP, None), *enumerate(groups)]:
            voids = self._voided_in.get(group, 0) > after
            least = max(after + 1, not_before.get(group, 0) if group else 0)
            for generation, key in filter(None, (self._active[group], self._staged.get(group))):
                if generation >= least:
                    yield Entry(number, generation, voids, under.wrap(key))
                    voids = False

    def destroy(self) -> None:
        for _, key in (*self._active.values(), *self._staged.values()):
            key.destroy()
