"""Give out free CAN ids. The result depends on the files alone, so every node finds the same."""

from collections.abc import Iterable
from itertools import chain

from dbc.errors import InputError
from dbc.frames import EXTENDED, ID_MASK, J1939_PRIORITY, MAX_STANDARD_ID

_DIAGNOSTICS = range(0x700, 0x800)  # UDS and OBD ids seldom appear in a DBC, so these go last
_OBD = range(0x7DF, 0x7F0)
_J1939_PROPRIETARY = EXTENDED | 0x00FF_0000  # the PGNs of proprietary B


class IdSpace:
    def __init__(self, taken: Iterable[int]) -> None:
        self._taken = set(taken)

    def after(self, can_id: int, j1939: bool = False) -> int:
        """The nearest id that loses arbitration to `can_id`."""
        if j1939:  # the next id up would be another ECU's source address
            groups = (_J1939_PROPRIETARY | group << 8 | can_id & 0xFF for group in range(255, -1, -1))
            used = {taken & ~J1939_PRIORITY for taken in self._taken}
            free = [group for group in groups if group not in used]
            own = (group | level << 26 for level in range(8) for group in free)
            return self._first(chain((each for each in own if each > can_id), self._last_extended()))
        if can_id & EXTENDED:
            return self._first(range(can_id + 1, (EXTENDED | ID_MASK) + 1))
        end = MAX_STANDARD_ID + 1 if can_id in _DIAGNOSTICS else _DIAGNOSTICS.start
        same_base = range(EXTENDED | can_id << 18 | 0x800, (EXTENDED | ID_MASK) + 1)
        return self._first(chain(range(can_id + 1, end), same_base))

    def urgent(self) -> int:
        return self._first(chain(range(0x010, _DIAGNOSTICS.start), self._last_extended()))

    def unhurried(self) -> int:
        return self._first(chain(range(_DIAGNOSTICS.start - 1, 0x3FF, -1), self._last_extended()))

    @staticmethod
    def _last_extended() -> Iterable[int]:
        return range(EXTENDED | 0x1BFF_FFFF, EXTENDED, -1)

    def _first(self, candidates: Iterable[int]) -> int:
        for can_id in candidates:
            if can_id not in self._taken and can_id not in _OBD:
                self._taken.add(can_id)
                return can_id
        raise InputError("no CAN id of lower priority is free; set companion_id or flow_control_id")
