"""The session keys that a store holds. Each is wrapped under the store's storage key."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dbc.model import SERVICE
from keymgmt.chain import NO_HEAD, NOBODY, ChainLink, links_in, mark_of, next_head
from keymgmt.static_state import STATIC, StaticState

RETIRED_KEYS = 8  # for each subject
_NAMED_VERSIONS = 16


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
    owners: dict[str, str] = {}  # by subject: the message that its keys are for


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


class Grant(Struct, frozen=True, omit_defaults=True):
    """Who holds one subject, by the files."""

    senders: frozenset[str] = frozenset()
    receivers: frozenset[str] = frozenset()  # of a key that is no message's, all who hold it
    label: str = ""  # of the message
    source: str = ""  # of a pair key: the time key from which it is derived

    def joined_with(self, other: "Grant | None") -> "Grant":
        other = other or self
        return replace(self, senders=self.senders | other.senders, receivers=self.receivers | other.receivers)


class Version(Struct, frozen=True):
    """What one version of the files gives to whom. It is stored, since the next one may overwrite them."""

    id: str
    grants: dict[str, Grant]
    clearances: frozenset[str] = frozenset()  # which it gives once no update is open


class OpenUpdate(Struct, frozen=True):
    earlier: tuple[str, ...]  # the ids of the versions since the last finished update, the newest first
    kept: dict[str, Grant]  # what those gave, where the present one differs
    age_s: float = 0  # how long the service has run since


class Testimony(NamedTuple):
    """The chain of revocations as one node has stored it."""

    revocations: int
    head: bytes


class Ledger(Struct, frozen=True):
    """The service's keys."""

    storage_key: bytes
    keys: dict[str, KeyState] = {}
    retired: dict[str, tuple[IssuedKey, ...]] = {}  # the newest first; only to read recordings
    chain: tuple[bytes, ...] = ()  # the head after each revocation
    generation: int = 1
    stale: frozenset[str] = frozenset()  # nodes whose stores lack a key that is in use
    due: frozenset[str] = frozenset()  # subjects whose rotation is ordered, and has yet to begin
    version: Version | None = None
    update: OpenUpdate | None = None
    adopted: frozenset[Testimony] = frozenset()  # of a chain that was lost with an earlier store
    recovered: frozenset[ChainLink] = frozenset()  # what those named
    restored_at: int | None = None  # the chain's length in the backup; later links may differ at nodes
    all_named: bool = False  # the operator has named everyone who was revoked after that
    owners: dict[str, str] = {}  # by subject: the message that its keys are for, even if that is long gone
    cleared: frozenset[str] = frozenset()  # the clearances that are in force
    static: StaticState = StaticState()

    @property
    def all_owners(self) -> dict[str, str]:
        """The stores of version 0.2 name them only in their grants."""
        versions = self.version.grants if self.version else {}, self.update.kept if self.update else {}
        granted = {subject: grant.label for grants in versions for subject, grant in grants.items()}
        return {subject: label for subject, label in granted.items() if label} | self.owners

    def head(self, revocations: int) -> bytes:
        return self.chain[revocations - 1] if revocations else NO_HEAD

    def covers(self, testimony: Testimony) -> bool:
        """Whether every revocation that a node has stored is in force here."""
        revocations, head = testimony
        return testimony in self.adopted or (
            revocations <= len(self.chain) and self.head(revocations) == head
        )

    @property
    def common_length(self) -> int:
        """How much of the chain every node shares."""
        return len(self.chain) if self.restored_at is None else self.restored_at

    def knows(self, link: ChainLink) -> bool:
        """A later link of ours may name the same node at the same place, and yet be another revocation."""
        if link.position > self.common_length:
            return link in self.recovered
        return link in self.recovered or links_in(link.position, self.head(link.position))[0] == link

    def taking(self, version: Version) -> "Ledger":
        """Other files open an update, or go on with one. A rollback is just that too."""
        ledger = self._updating_to(version)
        owners = {subject: grant.label for subject, grant in version.grants.items() if grant.label}
        cleared = version.clearances & self.cleared if ledger.update else version.clearances
        return replace(ledger, owners=self.all_owners | owners, cleared=cleared)

    def _updating_to(self, version: Version) -> "Ledger":
        if self.version in (None, version):
            return replace(self, version=version)
        assert self.version
        before = self.update or OpenUpdate((), {})
        given = before.kept | {
            s: grant.joined_with(before.kept.get(s)) for s, grant in self.version.grants.items()
        }
        kept = {subject: grant for subject, grant in given.items() if grant != version.grants.get(subject)}
        earlier = [each for each in dict.fromkeys((self.version.id, *before.earlier)) if each != version.id]
        return replace(self, version=version, update=OpenUpdate(tuple(earlier[:_NAMED_VERSIONS]), kept))

    def retiring(self, subject: str, keys: list[IssuedKey]) -> tuple[IssuedKey, ...]:
        ended = [replace(key, until=len(self.chain)) for key in reversed(keys)]
        return (*ended, *self.retired.get(subject, ()))[:RETIRED_KEYS]

    def revoking(self, node: str) -> "Ledger":
        """Without any key that the node has held. New ones are made later, so this needs no randomness."""
        return self._voiding(lambda state: held_by(state, node), mark_of(node))

    def adopting(
        self, testimonies: Collection[Testimony], missed: Collection[ChainLink], *, all_named: bool
    ) -> "Ledger":
        """With no key, since it cannot know who held them, and a chain that is longer than any node's."""
        ledger = self._voiding(lambda state: True, NOBODY)
        known = [*(each.revocations for each in testimonies), *(link.position for link in missed)]
        while len(ledger.chain) <= max(known, default=0):
            ledger = ledger._voiding(lambda state: False, NOBODY)
        return replace(
            ledger,
            adopted=self.adopted.union(testimonies),
            recovered=self.recovered.union(missed),
            restored_at=self.common_length,
            all_named=all_named or self.all_named,
        )

    def _voiding(self, is_void: Callable[[KeyState], bool], mark: bytes) -> "Ledger":
        known = {subject: state.keys for subject, state in self.keys.items() if is_void(state)}
        void = {subject: keys for subject, keys in known.items() if not subject.startswith(STATIC)}
        ids = b"".join(key.id.to_bytes(4) for keys in void.values() for key in keys)
        link = next_head(self.head(len(self.chain)), mark, ids)
        holders = {holder for keys in void.values() for key in keys for holder in key.holders}
        return replace(
            self,
            keys={subject: state for subject, state in self.keys.items() if subject not in void},
            retired=self.retired | {subject: self.retiring(subject, keys) for subject, keys in void.items()},
            chain=(*self.chain, link),
            generation=self.generation + 1,
            stale=(self.stale | holders) - {SERVICE},
            static=self.static.exposing(known.keys() - void.keys()),
        )


def held_by(state: KeyState, node: str) -> bool:
    return any(node in key.holders for key in state.keys)
