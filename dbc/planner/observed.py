"""What a log shows of one bus."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from dbc.database import Definition
from dbc.errors import check_limit
from dbc.frames import ERROR, EXTENDED, FD, J1939_PRIORITY, REMOTE, j1939_free_bits
from dbc.limits import MAX_MESSAGES


@dataclass
class Observed:
    seconds: float = 0
    lengths: dict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    fd_ids: set[int] = field(default_factory=set)

    def add(self, can_id: int, length: int, flags: int) -> None:
        if not can_id & (ERROR | REMOTE):
            self.lengths[can_id][length] += 1
            if flags & FD:
                self.fd_ids.add(can_id)
            check_limit("--log", len(self.lengths), MAX_MESSAGES, "ids on one bus", "record one without junk")

    def cycle_ms(self, ids: list[int]) -> float | None:
        frames = sum(self.lengths[can_id].total() for can_id in ids)
        return max(0.01, float(f"{1000 * self.seconds / frames:.4g}")) if frames and self.seconds else None

    def ids_of(self, definition: Definition, *, any_destination: bool) -> list[int]:
        """For J1939, the ids of the one source address that sends its PGN most."""
        if not definition.j1939:
            return [definition.id] if definition.id in self.lengths else []
        free_bits = j1939_free_bits(definition.id) if any_destination else J1939_PRIORITY
        group = ~(free_bits | 0xFF)
        ids = [i for i in self.lengths if i & EXTENDED and i & group == definition.id & group]
        own = [i for i in ids if i & 0xFF == definition.id & 0xFF]
        busiest = max(own or ids, key=lambda can_id: self.lengths[can_id].total(), default=0)
        return [can_id for can_id in ids if can_id & 0xFF == busiest & 0xFF]
