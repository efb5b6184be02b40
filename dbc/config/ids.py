"""Give out free CAN ids. The result depends on the files alone, so every node finds the same."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from dbc.errors import InputError
from dbc.frames import (
    EXTENDED,
    ID_MASK,
    J1939_NO_ADDRESS,
    J1939_PRIORITY,
    MAX_STANDARD_ID,
    j1939_pgn,
    priority,
)

_DIAGNOSTICS = range(0x700, 0x800)  # UDS and OBD ids seldom appear in a DBC, so these go last
_OBD = range(0x7DF, 0x7F0)
_J1939_PROPRIETARY = EXTENDED | 0x00FF_0000  # the PGNs of proprietary B
_J1939_TIME_PRIORITY, _J1939_LAST_PRIORITY = 2, 7


class NoFreeIdError(InputError):
    pass


class IdSpace:
    """With `addresses`, its own frames get J1939 ids: a proprietary B PGN from their sender's address.

    No PGN of the `foreign` ids is given out, from any address. With `ranges`, no id outside them is.
    """

    def __init__(
        self,
        taken: Iterable[int],
        addresses: Mapping[str, int] | None = None,
        foreign: Iterable[int] = (),
        ranges: Sequence[range] = (),
        spare_addresses: Iterable[int] = (),
    ) -> None:
        self._run_ends: dict[int, int] = {}
        self._taken, self._spare_addresses = set(taken), spare_addresses
        self._addresses = None if addresses is None else dict(addresses)
        self._reserved = {j1939_pgn(can_id) for can_id in foreign if can_id & EXTENDED}
        self._ranges = sorted(ranges, key=lambda ids: priority(ids.start))

    def after(self, can_id: int, j1939: bool = False) -> int:
        """The nearest id that loses arbitration to `can_id`. Where the ranges have none, their last."""
        if j1939 and self._addresses is not None:
            return self._proprietary(can_id & 0xFF, (can_id & J1939_PRIORITY) >> 26, above=can_id)
        if j1939:  # the next id up would be another ECU's source address
            groups = (_J1939_PROPRIETARY | (group << 8) | (can_id & 0xFF) for group in range(255, -1, -1))
            used = {taken & ~J1939_PRIORITY for taken in self._taken}
            free = [group for group in groups if group not in used]
            own = (group | (level << 26) for level in range(8) for group in free)
            return self._first(chain((each for each in own if each > can_id), self._last_ones()))
        if self._ranges:
            return self._first(chain(*(_losing_to(can_id, ids) for ids in self._ranges), self._last_ones()))
        if can_id & EXTENDED:
            return self._first(range(self._past_taken(can_id + 1), (EXTENDED | ID_MASK) + 1))
        end = MAX_STANDARD_ID + 1 if can_id in _DIAGNOSTICS else _DIAGNOSTICS.start
        same_base = range(EXTENDED | (can_id << 18) | 0x800, (EXTENDED | ID_MASK) + 1)
        return self._first(chain(range(can_id + 1, end), same_base))

    def urgent(self, sender: str = "", *, first: bool = True) -> int:
        if self._addresses is not None:
            return self._proprietary(self._address_of(sender), _J1939_TIME_PRIORITY + (not first))
        return self._first(chain(*self._ranges or [range(0x010, _DIAGNOSTICS.start)], self._last_ones()))

    def unhurried(self, sender: str) -> int:
        if self._addresses is not None:
            return self._proprietary(self._address_of(sender), _J1939_LAST_PRIORITY)
        usual = () if self._ranges else range(_DIAGNOSTICS.start - 1, 0x3FF, -1)
        return self._first(chain(usual, self._last_ones()))

    def _address_of(self, node: str) -> int:
        """A node whose address the files do not give gets one that nothing in them uses."""
        assert self._addresses is not None
        if node not in self._addresses:
            used = {
                *self._addresses.values(),
                *(can_id & 0xFF for can_id in self._taken if can_id & EXTENDED),
            }
            spare = (address for address in self._spare_addresses if address not in used)
            self._addresses[node] = next(spare, J1939_NO_ADDRESS)
        return self._addresses[node]

    def _proprietary(self, address: int, level: int, above: int = 0) -> int:
        """A PGN that this address does not use at any priority, and that the files give to no other."""
        used = {can_id & ~J1939_PRIORITY for can_id in self._taken}
        pgns = (pgn for page in (0, 0x10000) for pgn in range(page | 0xFFFF, page | 0xFEFF, -1))
        own = [EXTENDED | (pgn << 8) | address for pgn in pgns if pgn not in self._reserved]
        free = [can_id for can_id in own if can_id not in used]
        ids = (can_id | (each << 26) for each in range(level, 8) for can_id in free)
        whatever_fits = (can_id | (each << 26) for each in range(7, -1, -1) for can_id in free)
        preferred = (can_id for can_id in ids if can_id > above)
        return self._first(chain(preferred, whatever_fits if self._ranges else ()))

    def _past_taken(self, can_id: int) -> int:
        """It remembers each run of taken ids, or thousands in a row would be gone through again and again."""
        passed = []
        while can_id in self._taken:
            passed.append(can_id)
            can_id = self._run_ends.get(can_id, can_id + 1)
        self._run_ends |= dict.fromkeys(passed, can_id)
        return can_id

    def _last_ones(self) -> Iterable[int]:
        if self._ranges:
            return chain.from_iterable(map(reversed, reversed(self._ranges)))
        return range(EXTENDED | 0x1BFF_FFFF, EXTENDED, -1)

    def _first(self, candidates: Iterable[int]) -> int:
        for can_id in candidates:
            if can_id not in self._taken and can_id not in _OBD and lies_within(can_id, self._ranges):
                self._taken.add(can_id)
                return can_id
        if self._ranges:
            raise NoFreeIdError("no fitting CAN id is free in the bus's id_ranges; widen them")
        raise NoFreeIdError("no CAN id of lower priority is free")


def lies_within(can_id: int, ranges: Sequence[range]) -> bool:
    """With no ranges, every id does."""
    return not ranges or any(can_id in ids for ids in ranges)


def _losing_to(can_id: int, ids: range) -> range:
    return ids[bisect_right(ids, priority(can_id), key=priority) :]
