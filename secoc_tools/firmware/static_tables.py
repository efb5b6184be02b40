"""What a C node has to know of its static keys, their counters and their syncs."""

import math
from collections.abc import Iterator
from itertools import combinations

from dbc.bus import StaticSync
from dbc.frames import padded
from dbc.layout import Layout
from dbc.message import MULTIPLE, SINGLE, Secured
from dbc.model import Bus, Role, Vehicle
from keymgmt.storage.marks import MARKS_IN_ROW, MarkName, period_marks, single_mark
from secoc.core.freshness.single_counter import block_for

MOST_KEYS = 254
FORMER_MARKS = 16  # of earlier firmware or keys, which the node carries along


class StaticTables:
    def __init__(self, vehicle: Vehicle, role: Role, messages: list[Secured]) -> None:
        self.role, self.checkpoint_ms = role, round(vehicle.stores.checkpoint_ms)
        self.keys = sorted(role.static_keys)
        self.messages = [message for message in messages if not message.has_session_key]
        self.synced = {bus.name: bus.sync for bus in role.buses if bus.sync and role.follows(bus)}
        self.period_marks = {name: period_marks(role, vehicle.buses[name]) for name in self.synced}
        self.singles = [message for message in self.messages if message.scheme == SINGLE]
        self.marks: list[MarkName] = [mark for marks in self.period_marks.values() for mark in marks]
        self.marks += map(single_mark, self.singles)

    def is_master(self, sync: StaticSync) -> bool:
        return sync.master == self.role.name

    def block(self, message: Secured) -> int:
        """How far a sender stores ahead, or how many frames a receiver expects in a checkpoint."""
        layout = message.layout
        if message in self.role.sends:
            return message.reserve_frames or block_for(layout.freshness_full_bits, layout.freshness_bits)
        return math.floor(self.checkpoint_ms / message.cycle_ms) if message.cycle_ms else 0

    @property
    def copy_rows(self) -> int:
        """With which a bank begins."""
        return 1 + math.ceil((len(self.marks) + FORMER_MARKS) / MARKS_IN_ROW)

    @property
    def rows_an_hour(self) -> int:
        """That it writes at most, while its messages come at their cycle times."""
        a_second = sum(
            math.ceil(len(self.period_marks[bus]) / MARKS_IN_ROW)
            * 1000
            / sync.period_ms
            / max(1, sync.reserve_resets)
            for bus, sync in self.synced.items()
            if not self.is_master(sync)
        )
        for message in (each for each in self.singles if each.cycle_ms):
            block = self.block(message)
            frames = block - block // 4 if message in self.role.sends else block
            a_second += 1000 / (message.cycle_ms or 1) / max(1, frames)
        return math.ceil(3600 * a_second)

    def problems(self, buses: dict[str, Bus]) -> Iterator[str]:
        if len(self.keys) > MOST_KEYS:
            yield f"{self.role.name} has {len(self.keys)} static keys, and a C node takes {MOST_KEYS}"
        for (one, marks), (other, more) in combinations(self.period_marks.items(), 2):
            if shared := sorted(mark.key for mark in set(marks) & set(more)):
                yield (
                    f"{buses[other].where}: a C node files its trip counter under its keys, and {one} and "
                    f"{other} share {shared[0]!r}; give each bus keys of its own"
                )
        for bus, sync in self.synced.items():
            if sum(sync.counters) > 64:
                yield f"{buses[bus].where}: a C node's counters have 64 bits together at most"

    @property
    def features(self) -> dict[str, bool]:
        syncs = self.synced.values()
        return {
            "STATIC": bool(self.keys),
            "SINGLE": bool(self.singles),
            "MULTIPLE": bool(syncs) or any(message.scheme == MULTIPLE for message in self.messages),
            "MASTER": any(map(self.is_master, syncs)),
            "WRAP": any(sync.trip_wrap_window and not self.is_master(sync) for sync in syncs),
        }


def sync_layout(sync: StaticSync) -> Layout:
    """Its frame is a PDU with no payload, which sends all of its freshness."""
    bits = sync.counters.period_bits
    return Layout(sync.data_id, 0, sync.mac_bits, bits, bits)


def sync_flags(bus: Bus) -> int:
    assert bus.sync
    return bus.fd_flags if padded(bus.sync.length) > 8 else 0
