"""The chain of revocations. A node stores only its length and its head, so a head names the latest ones.

That is how a service whose store was restored from a backup learns whom it had revoked since.
"""

import hashlib
from typing import NamedTuple

HEAD_BYTES = 16
NO_HEAD = bytes(HEAD_BYTES)
NAMED = 4  # how many revocations a head names
NOBODY = bytes(2)  # the mark of a link that revokes no node

_MARK_BYTES = len(NOBODY)
_HASH_BYTES = HEAD_BYTES - NAMED * _MARK_BYTES


class ChainLink(NamedTuple):
    position: int  # from 1
    mark: bytes


def mark_of(node: str) -> bytes:
    mark = hashlib.sha256(node.encode()).digest()[:_MARK_BYTES]
    return b"\0\1" if mark == NOBODY else mark


def next_head(head: bytes, mark: bytes, voided_ids: bytes) -> bytes:
    """With the voided keys' ids in it, a restored backup adds the same link only by voiding the same keys."""
    digest = hashlib.sha256(head + voided_ids + mark).digest()
    return digest[:_HASH_BYTES] + mark + head[_HASH_BYTES:-_MARK_BYTES]


def links_in(length: int, head: bytes) -> list[ChainLink]:
    """The newest first."""
    marks = [head[at : at + _MARK_BYTES] for at in range(_HASH_BYTES, HEAD_BYTES, _MARK_BYTES)]
    return [ChainLink(position, mark) for position, mark in zip(range(length, 0, -1), marks, strict=False)]
