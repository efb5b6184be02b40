"""What a node asks of its CAN driver: which frames to let in, and how many to queue."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from dbc.frames import EXTENDED, ID_MASK, MAX_STANDARD_ID, REMOTE
from dbc.message import BLOCK_FRAMES, Message
from dbc.model import Bus
from dbc.planner.traffic import frame_seconds
from secoc.core.ids import Purpose, id_table, moved_ids
from secoc_tools.firmware.tables import Tables

TASK_MS = 10
_HEARD = Purpose.RECEIVED, Purpose.OWN, Purpose.FLOW_CONTROL, Purpose.TIME, Purpose.STATIC_SYNC
_OWN_TIME_FRAMES = 4
_BURST_FRAMES = 8  # of messages that are sent on an event


class IdFilter(NamedTuple):
    """A frame passes if its id equals this one in the bits of the mask."""

    id: int
    mask: int

    @property
    def size(self) -> int:
        return 1 << (_whole_mask(self.id) & ~self.mask).bit_count()

    def passes(self, can_id: int) -> bool:
        return can_id & self.mask == self.id

    def joined_with(self, other: "IdFilter") -> "IdFilter":
        mask = self.mask & other.mask & ~(self.id ^ other.id)
        return IdFilter(self.id & mask, mask)


def filters(tables: Tables, bus: Bus, most: int | None = None) -> list[IdFilter]:
    """For its secured and plain messages and its protocols. With `most`, they may let other frames in too."""
    found = sorted(set(_wanted(tables, bus)), key=lambda each: (each.id & EXTENDED, each))
    while pairs := [
        (one.joined_with(other).size - one.size - other.size, at)
        for at, (one, other) in enumerate(pairwise(found))
        if not (one.id ^ other.id) & EXTENDED
    ]:
        extra_ids, at = min(pairs)
        if extra_ids > 0 and (most is None or len(found) <= most):
            break
        joined = found[at].joined_with(found[at + 1])
        found[at : at + 2] = [joined]
        found = [each for each in found if each is joined or joined.joined_with(each) != joined]
    return found


def receive_queue_frames(tables: Tables, bus: Bus, passing: list[IdFilter]) -> int:
    """That can pass between two tasks: every message, a block of a key message, and a change of time."""

    def passes(can_id: int) -> bool:
        return any(each.passes(can_id) for each in passing)

    heard = (message for message in bus.messages.values() if message.senders != (tables.node,))
    frames = sum(
        _in_a_task(message) * sum(passes(can_id) for can_id, _, _ in message.frames()) for message in heard
    )
    frames += 4 * sum(map(passes, bus.time_ids.values())) + bool(bus.sync) + _BURST_FRAMES
    if tables.joining and tables.node in bus.key_ids:
        frames += bus.key_pacing(tables.node).block_frames or 0
    return min(frames, math.ceil(TASK_MS / 1000 / frame_seconds(bus, 0, 0, 0) * 1.2))  # with no stuff bits


def transmit_queue_frames(tables: Tables, bus: Bus) -> int:
    """That one task can hand over: every message at once, and a burst of the node's own."""
    sent = (message for message in bus.messages.values() if tables.node in message.senders)
    frames = sum(_in_a_task(message) * min(len(message.frames()), BLOCK_FRAMES) for message in sent)
    return frames + _OWN_TIME_FRAMES + BLOCK_FRAMES * tables.joining


def _in_a_task(message: Message) -> int:
    return math.ceil(TASK_MS / message.cycle_ms) if message.cycle_ms else 1


def _wanted(tables: Tables, bus: Bus) -> Iterator[IdFilter]:
    purposes = (*_HEARD, Purpose.KEYS) if tables.joining else _HEARD
    meanings = (*id_table(tables.vehicle, tables.role, bus).items(), *moved_ids(tables.role, bus).items())
    for can_id, (purpose, message) in meanings:
        if purpose in purposes and not can_id & REMOTE:
            yield _filter_for(can_id, message.free_bits if message and can_id in message.ids else 0)
    for message in bus.messages.values():
        if tables.node in message.receivers and message not in tables.role.receives and not message.within:
            yield _filter_for(message.id, message.free_bits)


def _filter_for(can_id: int, free_bits: int) -> IdFilter:
    mask = _whole_mask(can_id) & ~free_bits
    return IdFilter(can_id & mask, mask)


def _whole_mask(can_id: int) -> int:
    return EXTENDED | (ID_MASK if can_id & EXTENDED else MAX_STANDARD_ID)
