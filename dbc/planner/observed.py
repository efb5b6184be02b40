"""What a log shows of one bus."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from dbc.database import Database, Definition
from dbc.errors import check_limit
from dbc.frames import (
    BIT_RATE_SWITCH,
    ERROR,
    EXTENDED,
    FD,
    J1939_NO_ADDRESS,
    J1939_PRIORITY,
    REMOTE,
    j1939_free_bits,
    j1939_pgn,
    padded,
)
from dbc.limits import MAX_MESSAGES


@dataclass
class Observed:
    seconds: float = 0
    lengths: dict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    spans: dict[int, tuple[float, float]] = field(default_factory=dict)  # each id's first and latest time
    fd_ids: set[int] = field(default_factory=set)
    switching_ids: set[int] = field(default_factory=set)  # to the data bit rate

    def add(self, can_id: int, length: int, flags: int, seconds: float) -> None:
        if not can_id & (ERROR | REMOTE):
            self.lengths[can_id][length] += 1
            self.spans[can_id] = self.spans.get(can_id, (seconds,))[0], seconds
            if flags & FD:
                self.fd_ids.add(can_id)
            if flags & BIT_RATE_SWITCH:
                self.switching_ids.add(can_id)
            check_limit("--log", len(self.lengths), MAX_MESSAGES, "ids on one bus", "record one without junk")

    def cycle_ms(self, ids: list[int]) -> float | None:
        frames = sum(self.lengths[can_id].total() for can_id in ids)
        if not (frames and self.seconds):
            return None
        span_s = max(self.spans[can_id][1] for can_id in ids) - min(self.spans[can_id][0] for can_id in ids)
        gap_s = span_s / max(frames - 1, 1)
        throughout = frames > 2 and self.seconds <= span_s + 2 * gap_s  # and not in a burst
        return max(0.01, float(f"{1000 * (gap_s if throughout else self.seconds / frames):.4g}"))

    def from_other_addresses(self, database: Database) -> list[str]:
        """The messages that are not marked as J1939, though the log shows that they are."""
        known = {each.id for each in database.messages.values()}
        pgns = {j1939_pgn(can_id) for can_id in self.lengths.keys() - known if can_id & EXTENDED}
        unseen = (d for d in database.messages.values() if d.id & EXTENDED and d.id not in self.lengths)
        return [each.name for each in unseen if not each.j1939 and j1939_pgn(each.id) in pgns]

    def ids_of(self, definition: Definition, *, any_destination: bool) -> list[int]:
        """For J1939, the ids of the one source address that sends its PGN most."""
        if definition.within:
            return []
        if not definition.j1939:
            return [definition.id] if definition.id in self.lengths else []
        free_bits = j1939_free_bits(definition.id) if any_destination else J1939_PRIORITY
        group = ~(free_bits | 0xFF)
        ids = [i for i in self.lengths if i & EXTENDED and (i & group) == (definition.id & group)]
        own = [i for i in ids if (i & 0xFF) == (definition.id & 0xFF)]
        busiest = max(own or ids, key=lambda can_id: self.lengths[can_id].total(), default=0)
        return [can_id for can_id in ids if (can_id & 0xFF) == (busiest & 0xFF)]


def measured(
    definition: Definition,
    observed: Observed,
    ids: list[int],
    bus: dict[str, Any],
    notes: list[str],
) -> dict[str, Any]:
    """A message's keys for what the log, in which it has these ids, knows better than the DBC."""
    keys: dict[str, Any] = {}
    cycle_ms = observed.cycle_ms(ids)
    if cycle_ms and abs(cycle_ms - (definition.cycle_ms or 0)) > cycle_ms / 100:
        keys["cycle_ms"] = cycle_ms
    if definition.j1939 and ids and (ids[0] & 0xFF) < J1939_NO_ADDRESS:
        keys["source_address"] = ids[0] & 0xFF
    if ids and "data_bitrate" in bus:
        keys |= _frame_format(definition, observed, ids, bus.get("brs", definition.brs))
    lengths = {length for can_id in ids for length in observed.lengths[can_id]}
    longest = max(lengths, default=definition.length)
    if definition.j1939 and longest > (64 if "data_bitrate" in bus else 8):
        keys["carrier"] = "j1939"
    if lengths - {definition.length, padded(definition.length)} and not (
        definition.is_marked or definition.container
    ):
        notes.append(f"The DBC gives {definition.length} bytes, the log {sorted(lengths)}.")
        keys["length_bytes"] = longest
        if len(lengths) > 1 and "carrier" not in keys:
            keys |= {"dynamic_length": True} | ({"header_bytes": 1} if longest > 8 else {})
    return keys


def _frame_format(definition: Definition, observed: Observed, ids: list[int], brs: bool) -> dict[str, bool]:
    fd, switching = (not known.isdisjoint(ids) for known in (observed.fd_ids, observed.switching_ids))
    keys = {} if fd == definition.fd else {"fd": fd}
    return keys | ({"brs": switching} if fd and switching != brs else {})
