"""Make the service's keys, and wrap them for the nodes that hold them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from msgspec import UNSET
from msgspec.structs import replace

from dbc.errors import InputError
from dbc.model import SERVICE
from keymgmt.hsm import POOL_USE, Key
from keymgmt.records import Holdings, IssuedKey, KeyState, Ledger, OpenUpdate, StoredKey
from keymgmt.session import derivation
from keymgmt.session.keyring import Keyring
from keymgmt.session.needs import Files, Need, Needs
from keymgmt.session.owners import check_owners
from keymgmt.store import KeyStore

Draw = Callable[[int], list[Key] | None]  # so many new keys, or None while there are too few


def start_ledger(store: KeyStore, draw: Draw) -> None:
    """Give the service's store a device key of its own and a storage key, unless it has them."""
    if store.contents.ledger is not UNSET:
        return
    if SERVICE not in store.contents.devices:
        store.make_device(SERVICE)
    device, keys = store.device(SERVICE), draw(1)
    assert device and keys
    with _destroying(keys[0]) as storage_key:
        store.set_ledger(Ledger(store.wrap_for(device, storage_key)))


def keys_to_hold(state: KeyState | None, need: Need) -> list[IssuedKey]:
    """Receivers take a new key first, and a sender only once they all have it. It sends under its first."""
    if state is None:
        return []
    in_use = state.next if state.switched else state.current
    to_send = [in_use] if in_use and need.sends else []
    return to_send + [key for key in state.keys if need.receives and key not in to_send]


class Issuer:
    """`keyring` has the service's own keys for keeping time. The next `save` records the files' version."""

    def __init__(self, store: KeyStore, files: Files, draw: Draw, random: Callable[[int], bytes]) -> None:
        self.store, self._draw, self._random = store, draw, random
        check_owners(files.vehicle, store.ledger.all_owners)
        self.needs = Needs(files, store.ledger.taking(files.version))
        self.keyring = Keyring(store, SERVICE, lambda: store.ledger.storage_key, self._held)

    @property
    def update(self) -> OpenUpdate | None:
        return self.store.ledger.taking(self.needs.files.version).update

    @property
    def cleared(self) -> frozenset[str]:
        return self.store.ledger.taking(self.needs.files.version).cleared

    def holders(self, subject: str) -> frozenset[str]:
        return frozenset(self.needs.holders[subject] - self.store.contents.revoked)

    def new_key(self, subject: str) -> IssuedKey | None:
        """None while the pool is empty."""
        keys = self._draw(1)
        if keys is None:
            return None
        with _destroying(keys[0]) as key:
            wrapped = self.keyring.storage_key.wrap(key)
        key_id = int.from_bytes(self._random(4)) or 1
        return IssuedKey(key_id, wrapped, self.holders(subject), len(self.store.ledger.chain))

    def is_complete(self) -> bool:
        known = self.store.ledger.keys
        return all(
            subject in known and known[subject] == _also_held_by(known[subject], holders)
            for subject in self.needs.stored
            if (holders := self.holders(subject))
        )

    def complete(self) -> tuple[dict[str, KeyState], bool]:
        """The changes that give each stored subject a key and its holders, and whether that is all."""
        changes, known, whole = {}, self.store.ledger.keys, True
        for subject in self.needs.stored:
            holders = self.holders(subject)
            if subject in known:
                state = _also_held_by(known[subject], holders)
                if state != known[subject]:
                    changes[subject] = state
            elif holders and whole:
                if key := self.new_key(subject):
                    changes[subject] = KeyState(key)
                else:
                    whole = False
        return changes, whole

    def storage_key_for(self, node: str) -> bytes:
        device = self.store.device(node)
        if device is None:
            raise InputError(f"the service has no device key of {node}; run `secoc provision`")
        with self._storage_key_of(node) as key:
            return self.store.wrap_for(device, key)

    @contextmanager
    def wrapping_for(self, node: str) -> Iterator[Callable[[Need, StoredKey], bytes]]:
        """Yields the function that wraps a key under the node's storage key."""

        def wrap(need: Need, stored: StoredKey) -> bytes:
            with _destroying(self._wrappable(stored)) as key:
                if need.subject == need.source:
                    return storage_key.wrap(key)
                with _destroying(derivation.derive_pair_key(self.store.session_hsm, key, node)) as pair_key:
                    return storage_key.wrap(pair_key)

        with self._storage_key_of(node) as storage_key:
            yield wrap

    def holdings_for(self, node: str, earlier: Holdings) -> Holdings:
        """A node's stored keys with those added that it lacks, as if it had joined."""
        ledger, keys = self.store.ledger, dict(earlier.keys)
        codes = set(map(derivation.subject_code, keys))
        with self.wrapping_for(node) as wrap:
            for need in self.needs.by_node[node]:
                if not need.volatile and derivation.subject_code(need.subject) not in codes:
                    issued = keys_to_hold(ledger.keys.get(need.source), need)
                    keys[need.subject] = tuple(StoredKey(key.id, wrap(need, key)) for key in issued)
        owners = {subject: label for subject, label in ledger.all_owners.items() if subject in keys}
        if earlier.storage_key:
            return replace(earlier, keys=keys, owners=earlier.owners | owners)
        revocations = len(ledger.chain)
        return Holdings(
            self.storage_key_for(node), keys, revocations, ledger.head(revocations), ledger.generation, owners
        )

    def save(self, changes: Mapping[str, KeyState], **others: object) -> None:
        ledger = self.store.ledger.taking(self.needs.files.version)
        updated = replace(ledger, keys=ledger.keys | dict(changes), **others)
        if updated != self.store.ledger:
            self.store.set_ledger(updated)

    def finish_update(self) -> None:
        """Forget what only earlier files gave. The keys of removed messages stay, to read recordings."""
        files = self.needs.files
        ledger = replace(self.store.ledger.taking(files.version), update=None).taking(files.version)
        needs = Needs(files, ledger)
        removed = set(filter(derivation.is_stored_message, ledger.keys)) - needs.messages.keys()
        retired = {
            subject: ledger.retiring(subject, ledger.keys[subject].keys) for subject in sorted(removed)
        }
        keys = {subject: state for subject, state in ledger.keys.items() if subject not in removed}
        self.store.set_ledger(replace(ledger, keys=keys, retired=ledger.retired | retired))
        self.needs = needs

    def close(self) -> None:
        self.keyring.close()

    @contextmanager
    def _storage_key_of(self, node: str) -> Iterator[Key]:
        (stored,) = self._held(derivation.storage_subject(node))
        with _destroying(self._wrappable(stored)) as key:
            yield key

    def _wrappable(self, stored: StoredKey) -> Key:
        return self.keyring.storage_key.unwrap(stored.wrapped, POOL_USE, exportable=True)

    def _held(self, subject: str) -> list[IssuedKey]:
        state = self.store.ledger.keys.get(subject)
        return state.keys if state else []


def _also_held_by(state: KeyState, holders: Iterable[str]) -> KeyState:
    current, following = (
        key and replace(key, holders=key.holders.union(holders)) for key in (state.current, state.next)
    )
    return KeyState(current, following, state.switched)


@contextmanager
def _destroying(key: Key) -> Iterator[Key]:
    try:
        yield key
    finally:
        key.destroy()
