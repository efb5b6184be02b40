"""A node's keys, and how the service changes them. Those for GMAC and GCM are never stored."""

from collections.abc import Callable, Collection
from functools import partial
from itertools import pairwise

from msgspec.structs import replace

from dbc.errors import SecocError
from keymgmt.hsm import Key
from keymgmt.records import Holdings, StoredKey
from keymgmt.session.derivation import (
    is_volatile_subject,
    stored_subject_at,
    subject_code,
)
from keymgmt.session.disk import DIRECT, Disk
from keymgmt.session.keyring import Keyring
from keymgmt.session.messages import MAX_KEYS, NO_AGREEMENT, Entry, Inventory, Item
from keymgmt.session.needs import Need
from keymgmt.session.owners import BY_CODE
from keymgmt.store import KeyStore


class Wallet:
    """A change takes effect at once. `save` then stores it, in one write."""

    def __init__(self, store: KeyStore, node: str, needs: list[Need], disk: Disk = DIRECT) -> None:
        self._store, self.needs = store, {need.subject: need for need in needs}
        self._disk = disk
        self.holdings = self._last_saved = store.holdings
        self._volatile: dict[str, tuple[StoredKey, ...]] = {}
        self._subjects = {subject_code(subject): subject for subject in (*self.holdings.keys, *self.needs)}
        # A key that came ahead of the files which name it stays under its code, since a start writes nothing.
        self._filed_as = {self._subjects[subject_code(subject)]: subject for subject in self.holdings.keys}
        self.keyring = Keyring(store, node, lambda: self.holdings.storage_key, self.held)

    @property
    def unstored(self) -> bool:
        return self.storing or self._differs_from(self._store.holdings)

    @property
    def storing(self) -> bool:
        return self._disk.busy

    def held(self, subject: str) -> tuple[StoredKey, ...]:
        return (self._volatile if is_volatile_subject(subject) else self.holdings.keys).get(
            self._filed_as.get(subject, subject), ()
        )

    def lacking(self) -> list[Need]:
        return [need for need in self.needs.values() if not self.held(need.subject)]

    def inventory(self) -> Inventory:
        return {
            code: Item(self.needs[subject].agreement if subject in self.needs else NO_AGREEMENT, ids)
            for code, subject in self._subjects.items()
            if (ids := tuple(key.id for key in self.held(subject))) or subject in self.needs
        }

    def save(self, then: Callable[[SecocError | None], None]) -> None:
        """If that takes a write, `then` is told how it has ended."""
        if self._differs_from(self._last_saved if self.storing else self._store.holdings):
            self._last_saved = self.holdings
            self._disk.write(partial(self._write, self.holdings), then)

    def save_last(self) -> None:
        """It waits for the disk. It may fail, since the folder may have been replaced."""
        self.save(lambda error: None)
        self._disk.wait()

    def set_generation(self, generation: int) -> None:
        self.holdings = replace(self.holdings, generation=generation)

    def replace_storage_key(self, wrapped: bytes, opened: Key) -> None:
        """Every key goes with the old one, since it was wrapped under that."""
        self.keyring.start_over(opened)
        self.holdings, self._volatile = replace(self.holdings, storage_key=wrapped, keys={}), {}

    def take(self, entries: list[Entry]) -> None:
        """Each entry lists all the keys that its subject is now to have, even if the files lack it."""
        stored = dict(self.holdings.keys)
        told = {
            stored_subject_at(code): BY_CODE + following.hex()
            for (code, listed), (following, more) in pairwise(entries)
            if listed and not more and following not in self._subjects
        }
        for code, listed in entries:
            if not (listed or code in self._subjects):
                continue
            subject = self._subjects.setdefault(code, stored_subject_at(code))
            held = {key.id: key for key in self.held(subject)}
            keys = (StoredKey(key_id, wrapped) if wrapped else held.get(key_id) for key_id, wrapped in listed)
            place = self._volatile if is_volatile_subject(subject) else stored
            place[self._filed_as.get(subject, subject)] = tuple(filter(None, keys))[:MAX_KEYS]
        kept = _only(stored, None)
        owners = {
            subject: need.owner for subject, need in self.needs.items() if need.owner and subject in kept
        }
        self.holdings = replace(self.holdings, keys=kept, owners=owners | told | self.holdings.owners)
        self.keyring.tidy()

    def revoke(self, revocations: int, head: bytes, kept: Collection[int]) -> None:
        """Record a revocation, and erase every key that the service does not vouch for."""
        keys = _only(self.holdings.keys, kept)
        self.holdings = replace(self.holdings, keys=keys, revocations=revocations, head=head)
        self._volatile = _only(self._volatile, kept)
        self.keyring.tidy()

    def erase_volatile_sending_keys(self) -> bool:
        """Returns whether there were any."""
        erased = [subject for subject, keys in self._volatile.items() if keys and self.needs[subject].sends]
        for subject in erased:
            del self._volatile[subject]
        self.keyring.tidy()
        return bool(erased)

    def erase_all(self) -> None:
        self.revoke(self.holdings.revocations, self.holdings.head, ())

    def _differs_from(self, other: Holdings) -> bool:
        """A new generation or new owners alone are not worth a write."""
        return replace(self.holdings, generation=other.generation, owners=other.owners) != other

    def _write(self, holdings: Holdings) -> SecocError | None:
        try:
            self._store.set_holdings(holdings)
        except SecocError as error:
            return error
        return None


def _only(
    keys: dict[str, tuple[StoredKey, ...]], ids: Collection[int] | None
) -> dict[str, tuple[StoredKey, ...]]:
    """With just those keys, if any are named, and without the subjects that then have none."""
    kept = {
        subject: tuple(key for key in each if ids is None or key.id in ids) for subject, each in keys.items()
    }
    return {subject: each for subject, each in kept.items() if each}
