"""The key messages and the sync of protocol 1, as far as a recording's keys depend on them."""

import struct
from enum import IntEnum
from hmac import compare_digest
from typing import NamedTuple

from keymgmt.hsm import WRAPPED_BYTES, Key

VERSION = 1
SYNC_BYTES = 8
SYNC_GROUP = 0xFFFF
CONTEXT_BYTES = 32  # the node's nonce, the service's run and the cookie
RUN_IN_CONTEXT = slice(16, 24)
LINK_BYTES = 2 * WRAPPED_BYTES

_LAST_PERIOD = 0xFFFF_FFFF
_STATE = struct.Struct(">IIII?")
_ENTRY = struct.Struct(f">HI?{WRAPPED_BYTES}s")


class OldKind(IntEnum):
    SYNC = 0  # only in the sync's MAC input
    HELLO = 1
    PROOF = 3
    GRANT = 4
    KEYS = 6
    ENROL = 10  # the same in both protocols


class Entry(NamedTuple):
    group: int  # its place among the node's own groups, or SYNC_GROUP
    generation: int
    voids_older: bool
    wrapped: bytes


class State(NamedTuple):
    """The body of KEYS, and the end of GRANT. Taking one twice, or late, changes nothing."""

    entries: list[Entry]
    issued: int  # the newest generation
    active: int  # the generation that senders use
    period: int
    revocations: int
    handed_over: bool  # senders leave the keys of earlier service runs


def kind_of(message: bytes) -> int | None:
    return message[1] if len(message) >= 2 and message[0] == VERSION else None


def unpack_state(body: bytes, groups: int) -> State | None:
    if len(body) < _STATE.size or (len(body) - _STATE.size) % _ENTRY.size:
        return None
    entries = [Entry(*fields) for fields in _ENTRY.iter_unpack(body[_STATE.size :])]
    if any(groups <= entry.group < SYNC_GROUP for entry in entries):
        return None
    return State(entries, *_STATE.unpack_from(body))


def read_sync(key: Key, frame: bytes, active: int, issued: int, period: int) -> tuple[int, int] | None:
    """The generation and period of an authentic sync that is not behind what the reader knows."""
    low = int.from_bytes(frame[:2])
    period += (low - period) & 0xFFF
    ahead = issued + (((low >> 12) - issued) & 0xF)
    for generation in {active, ahead}:
        if (generation & 0xF) == low >> 12 and max(generation, period) <= _LAST_PERIOD:
            mac = key.cmac(bytes([VERSION, OldKind.SYNC]) + generation.to_bytes(4) + period.to_bytes(4))
            if compare_digest(mac[: SYNC_BYTES - 2], frame[2:]):
                return generation, period
    return None
