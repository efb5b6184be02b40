"""The key protocol's messages, byte by byte. docs/protocol-1.md is their specification."""

import hashlib
import struct
from enum import IntEnum
from hmac import compare_digest
from typing import NamedTuple

from dbc.message import Secured
from dbc.model import Role
from keymgmt.hsm import WRAPPED_BYTES, Key

VERSION = 1
TAG_BYTES = 16
NONCE_BYTES = 16
ID_BYTES = 8  # of a run, a cookie, an echo or a digest
SYNC_BYTES = 8
SYNC_GROUP = 0xFFFF

MIN_PERIOD_S = 0.1
LAST_PERIOD = 0xFFFF_FFFF
SILENT_PERIODS = 3
GRACE_PERIODS = 5


class Kind(IntEnum):
    SYNC = 0  # only in the sync's MAC input
    HELLO = 1
    CHALLENGE = 2
    PROOF = 3
    GRANT = 4
    REFUSAL = 5
    KEYS = 6
    ACK = 7
    PROMPT = 8
    STOP = 9
    ENROL = 10


class Reason(IntEnum):
    MISMATCH = 1
    REVOKED = 2
    SUPERSEDED = 3


HELLO = struct.Struct(">16s")  # nonce
CHALLENGE = struct.Struct(">8s8s8s")  # the nonce's start, service run, cookie
PROOF = struct.Struct(">16s8s8s8s8s")  # nonce, service run, cookie, node run, configuration digest
ACK = struct.Struct(">I?")  # generation held, whether it still sends under an earlier service run
_STATE = struct.Struct(">IIII?")
_ENTRY = struct.Struct(f">HI?{WRAPPED_BYTES}s")
LINK_BYTES = 2 * WRAPPED_BYTES


class Entry(NamedTuple):
    group: int  # its place among the node's own groups, or SYNC_GROUP
    generation: int
    voids_older: bool
    wrapped: bytes


class State(NamedTuple):
    """The body of KEYS, and the end of GRANT. Applying one twice, or late, changes nothing."""

    issued: int  # the newest generation
    active: int  # the generation that senders use
    period: int
    revocations: int
    handed_over: bool  # senders leave the keys of earlier service runs
    entries: list[Entry]

    def pack(self) -> bytes:
        return _STATE.pack(*self[:-1]) + b"".join(_ENTRY.pack(*entry) for entry in self.entries)


def unpack_state(body: bytes, groups: int) -> State | None:
    if len(body) < _STATE.size or (len(body) - _STATE.size) % _ENTRY.size:
        return None
    entries = [Entry(*fields) for fields in _ENTRY.iter_unpack(body[_STATE.size :])]
    if any(groups <= entry.group < SYNC_GROUP for entry in entries):
        return None
    return State(*_STATE.unpack_from(body), entries)  # type: ignore[call-arg]


def plain(kind: Kind, body: bytes = b"") -> bytes:
    return bytes([VERSION, kind]) + body


def kind_of(message: bytes) -> int | None:
    return message[1] if len(message) >= 2 and message[0] == VERSION else None


def seal(key: Key, kind: Kind, body: bytes, context: bytes = b"") -> bytes:
    message = plain(kind, body)
    return message + key.cmac(message + context)


def unseal(key: Key, message: bytes, context: bytes = b"") -> bytes | None:
    """The body, if the tag is right."""
    signed, tag = message[:-TAG_BYTES], message[-TAG_BYTES:]
    return signed[2:] if compare_digest(key.cmac(signed + context), tag) else None


def sync_frame(key: Key, generation: int, period: int) -> bytes:
    mac = key.cmac(plain(Kind.SYNC, generation.to_bytes(4) + period.to_bytes(4)))
    return (((generation & 0xF) << 12) | (period & 0xFFF)).to_bytes(2) + mac[:6]


def read_sync(key: Key, frame: bytes, active: int, issued: int, period: int) -> tuple[int, int] | None:
    """The generation and period of an authentic sync that is not behind what the reader knows."""
    low = int.from_bytes(frame[:2])
    period += (low - period) & 0xFFF
    ahead = issued + (((low >> 12) - issued) & 0xF)
    for generation in {active, ahead}:
        fits = (generation & 0xF) == low >> 12 and max(generation, period) <= LAST_PERIOD
        if fits and compare_digest(sync_frame(key, generation, period), frame):
            return generation, period
    return None


def listing(role: Role) -> dict[str, str]:
    """For each of the node's session messages, a short digest of all that its peers must agree on."""
    numbers = {group: number for number, group in enumerate(role.groups)}
    return {
        f"{message.bus}/{message.name}": _digest(_describe(message, numbers[message.group], sends))[:4].hex()
        for sends, messages in ((True, role.sends), (False, role.receives))
        for message in messages
        if message.group
    }


def listing_text(role: Role) -> bytes:
    return "".join(sorted(f"{name} {digest}\n" for name, digest in listing(role).items())).encode()


def configuration_digest(role: Role) -> bytes:
    return _digest(listing_text(role))[:ID_BYTES]


def _describe(message: Secured, group: int, sends: bool) -> bytes:
    layout = message.layout
    numbers = (
        *(sends, group, message.id, message.companion_id or 0, message.flow_control_id or 0),
        *(layout.data_id, layout.length, layout.dynamic, layout.header_bytes),
        *(layout.mac_bits, layout.freshness_bits, layout.link_position, layout.link_bits),
        *(layout.area_offset, layout.area_bytes),
    )
    return " ".join((message.carrier, layout.algorithm, *(str(int(n)) for n in numbers))).encode()


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
