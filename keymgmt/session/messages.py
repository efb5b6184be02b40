"""The messages between a node and the key service, byte by byte. docs/protocol.md specifies them."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum, IntFlag
from hmac import compare_digest
from typing import NamedTuple

from dbc.version import VERSION_BYTES
from keymgmt.chain import HEAD_BYTES
from keymgmt.hsm import WRAPPED_BYTES, Key
from keymgmt.session.derivation import AGREEMENT_BYTES, CODE_BYTES

VERSION = 2
TAG_BYTES = 16
NONCE_BYTES = 16
ID_BYTES = 8  # of a run, a cookie, an echo or a digest
MAX_KEYS = 2  # that a node holds for one subject
LEAST_BUFFER_BYTES = 128


class Kind(IntEnum):
    HELLO = 1
    CHALLENGE = 2
    PROOF = 3
    REFUSAL = 5
    PAGE = 6
    REPLY = 7
    PROMPT = 8
    STRANGER = 9  # the answer to a proof that fails
    REPORT = 11  # 10 is taken by enrolment
    RECEIPT = 12


class Reason(IntEnum):
    REVOKED = 2
    SUPERSEDED = 3
    STALE_SERVICE = 4  # the node knows of a revocation that the service does not


class Order(IntEnum):
    """What a page asks of the node."""

    WELCOME = 1
    LIST = 2
    REVOKE = 3
    KEYS = 4
    DIFFERENCES = 5
    STOP = 6


class ReplyFlags(IntFlag):
    UNSTORED = 1  # the node holds keys that it could not store
    REFUSED = 2  # it has had no room for this page's keys
    OBSERVING = 4  # it receives some message in observe mode
    ENFORCING = 8  # it receives none so; a node of version 0.2 sets neither
    STORING = 16  # beside UNSTORED: it only needs time, and an empty KEYS page tells it to begin


CHALLENGE = struct.Struct(">8s8s8s")  # the nonce's start, the service's epoch, cookie
# Context, node run, buffer, revocations, head, the version of its files
PROOF = struct.Struct(f">32s8sHI{HEAD_BYTES}s{VERSION_BYTES}s")
PAGE = struct.Struct(">IIB")  # number, generation, order
REPLY = struct.Struct(">IB")  # the page's number, flags
# The storage key, and the chain as far as the node knows it
WELCOME = struct.Struct(f">{WRAPPED_BYTES}sI{HEAD_BYTES}s")
LIST = struct.Struct(">I")  # how many items to skip
REVOKE = struct.Struct(f">{HEAD_BYTES}sI{HEAD_BYTES}s")  # the node's head, revocations, new head
KEY_ID = struct.Struct(">I")
ITEM = struct.Struct(f">{CODE_BYTES}s{AGREEMENT_BYTES}sII")
PAGE_OVERHEAD = 2 + PAGE.size + TAG_BYTES
REPLY_OVERHEAD = 2 + REPLY.size + TAG_BYTES
NO_AGREEMENT = bytes(AGREEMENT_BYTES)
TIME_AGREEMENT = b"time"


class Item(NamedTuple):
    """One line of a node's inventory."""

    agreement: bytes  # NO_AGREEMENT if its files lack the subject
    ids: tuple[int, ...]


Inventory = dict[bytes, Item]  # by subject code
# A subject's code, with each key's id, and its value if the node lacks it
Entry = tuple[bytes, list[tuple[int, bytes]]]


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


def pack_items(inventory: Mapping[bytes, Item]) -> list[bytes]:
    return [
        ITEM.pack(code, item.agreement, *(*item.ids, 0, 0)[:MAX_KEYS])
        for code, item in sorted(inventory.items())
    ]


def unpack_items(body: bytes) -> Inventory:
    """Raises struct.error."""
    return {
        code: Item(agreement, tuple(filter(None, ids))) for code, agreement, *ids in ITEM.iter_unpack(body)
    }


def inventory_digest(join_key: Key, inventory: Mapping[bytes, Item]) -> bytes:
    """It begins with a zero, which no message does, so it can never stand for a tag."""
    return join_key.cmac(b"\0" + b"".join(pack_items(inventory)))[:ID_BYTES]


def pack_entry(entry: Entry) -> bytes:
    code, keys = entry
    packed = (KEY_ID.pack(key_id) + bytes([len(wrapped)]) + wrapped for key_id, wrapped in keys)
    return code + bytes([len(keys)]) + b"".join(packed)


def unpack_entries(body: bytes) -> Iterator[Entry]:
    """Raises struct.error."""
    at = 0
    while at < len(body):
        code, count = struct.unpack_from(f">{CODE_BYTES}sB", body, at)
        at, keys = at + CODE_BYTES + 1, []
        for _ in range(count):
            key_id, size = struct.unpack_from(">IB", body, at)
            (wrapped,) = struct.unpack_from(f"{size}s", body, at + 5)
            keys.append((key_id, wrapped))
            at += 5 + size
        yield code, keys


def pack_ids(ids: Iterable[int]) -> bytes:
    return b"".join(map(KEY_ID.pack, ids))
