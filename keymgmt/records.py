"""Format 2: the session keys that a store holds. Each is wrapped under the store's storage key."""

import hashlib

from msgspec import Struct
from msgspec.structs import replace

from dbc.model import SERVICE

HEAD_BYTES = 16
NO_HEAD = bytes(HEAD_BYTES)
RETIRED_KEYS = 4  # for each subject


class StoredKey(Struct, frozen=True):
    id: int  # random, and never 0
    wrapped: bytes

    def __repr__(self) -> str:
        return f"<key {self.id:08x}>"


class Holdings(Struct, frozen=True):
    """A node's keys. It sends under a subject's first key, and accepts all of them."""

    storage_key: bytes = b""  # wrapped under the device key
    keys: dict[str, tuple[StoredKey, ...]] = {}
    revocations: int = 0
    head: bytes = NO_HEAD  # of the chain of revocations
    generation: int = 0


class IssuedKey(StoredKey, frozen=True):
    holders: frozenset[str]  # every node that may ever have been given it
    since: int  # how many revocations there had been when it was made
    until: int | None = None  # the same, when it was last in use


class KeyState(Struct, frozen=True):
    """One subject at the service. While it has a `next` key, it is changing."""

    current: IssuedKey | None
    next: IssuedKey | None = None
    switched: bool = False  # every receiver has the next key, so the sender is to use it

    @property
    def keys(self) -> list[IssuedKey]:
        return [key for key in (self.current, self.next) if key]


class Ledger(Struct, frozen=True):
    """The service's keys."""

    storage_key: bytes
    keys: dict[str, KeyState] = {}
    retired: dict[str, tuple[IssuedKey, ...]] = {}  # the newest first; only to read recordings
    chain: tuple[bytes, ...] = ()  # the head after each revocation
    generation: int = 1
    stale: frozenset[str] = frozenset()  # nodes whose stores lack a key that is in use

    def head(self, revocations: int) -> bytes:
        return self.chain[revocations - 1] if revocations else NO_HEAD

    def retiring(self, subject: str, keys: list[IssuedKey]) -> tuple[IssuedKey, ...]:
        ended = [replace(key, until=len(self.chain)) for key in reversed(keys)]
        return (*ended, *self.retired.get(subject, ()))[:RETIRED_KEYS]

    def revoking(self, node: str) -> "Ledger":
        """Without any key that the node has held. New ones are made later, so this needs no randomness."""
        void = {subject: state.keys for subject, state in self.keys.items() if held_by(state, node)}
        # With the voided keys' ids in it, a restored backup adds the same link only by voiding the same keys.
        ids = b"".join(key.id.to_bytes(4) for keys in void.values() for key in keys)
        link = hashlib.sha256(self.head(len(self.chain)) + ids + node.encode()).digest()[:HEAD_BYTES]
        holders = {holder for keys in void.values() for key in keys for holder in key.holders}
        return replace(
            self,
            keys={subject: state for subject, state in self.keys.items() if subject not in void},
            retired=self.retired | {subject: self.retiring(subject, keys) for subject, keys in void.items()},
            chain=(*self.chain, link),
            generation=self.generation + 1,
            stale=(self.stale | holders) - {SERVICE},
        )


def held_by(state: KeyState, node: str) -> bool:
    return any(node in key.holders for key in state.keys)
