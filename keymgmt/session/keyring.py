"""Open stored keys, and derive the others from them, each once and only when it is first needed."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from dbc.message import Secured
from keymgmt.hsm import HsmError, Key, Use
from keymgmt.records import StoredKey
from keymgmt.session import derivation
from keymgmt.store import KeyStore


class _Purpose(NamedTuple):
    node: str | None = None
    run: bytes | None = None


class Keyring:
    """`held` gives a subject's keys. Call `tidy` when they have changed."""

    def __init__(
        self,
        store: KeyStore,
        owner: str,
        storage_key: Callable[[], bytes],
        held: Callable[[str], Sequence[StoredKey]],
    ) -> None:
        self._store, self._owner, self._hsm = store, owner, store.session_hsm
        self._wrapped_storage_key, self.held = storage_key, held
        self._storage_key: Key | None = None
        # By the stored key that each comes from, and then by what it is derived for.
        self._open: dict[tuple[str, StoredKey], dict[_Purpose, Key]] = {}

    @property
    def storage_key(self) -> Key:
        if self._storage_key is None:
            device = self._store.device(self._owner)
            assert device
            self._storage_key = self._store.unwrap_from(device, self._wrapped_storage_key())
        return self._storage_key

    def first(self, subject: str) -> Key | None:
        held = self.held(subject)
        return self.opened(subject, held[0]) if held else None

    def opened(self, subject: str, stored: StoredKey) -> Key:
        return self._once(
            subject, stored, _Purpose(), lambda: self.storage_key.unwrap(stored.wrapped, Use.MAC)
        )

    def pair_key(self, bus: str, timekeeper: str, node: str) -> Key | None:
        """A node stores its own, and whoever holds the time key derives anyone's."""
        subject = derivation.time_subject(bus, timekeeper)
        time_key = self.first(subject)
        if time_key is None:
            return self.first(derivation.pair_subject(bus, timekeeper))
        return self._once(
            subject,
            self.held(subject)[0],
            _Purpose(node),
            lambda: derivation.derive_pair_key(self._hsm, time_key, node),
        )

    def working_key(self, message: Secured, sender: str, stored: StoredKey, run: bytes) -> Key:
        subject = derivation.message_subject(message, sender)

        def derive() -> Key:
            return derivation.derive_working_key(
                self._hsm, self.opened(subject, stored), run, message, sender
            )

        return self._once(subject, stored, _Purpose(sender, run), lambda: _OnFirstUse(derive))

    def forget_runs(self, runs: Collection[bytes]) -> None:
        for keys in self._open.values():
            for purpose in [each for each in keys if each.run in runs]:
                keys.pop(purpose).destroy()

    def tidy(self) -> None:
        for subject, stored in list(self._open):
            if stored not in self.held(subject):
                for key in self._open.pop((subject, stored)).values():
                    key.destroy()

    def close(self) -> None:
        """Destroy every handle. They are made again as they are needed."""
        handles = [key for keys in self._open.values() for key in keys.values()]
        for key in filter(None, (self._storage_key, *handles)):
            key.destroy()
        self._storage_key, self._open = None, {}

    def start_over(self, storage_key: Key) -> None:
        self.close()
        self._storage_key = storage_key

    def _once(self, subject: str, stored: StoredKey, purpose: _Purpose, make: Callable[[], Key]) -> Key:
        keys = self._open.setdefault((subject, stored), {})
        if purpose not in keys:
            keys[purpose] = make()
        return keys[purpose]


class _OnFirstUse(Key):
    """So that a node with hundreds of messages, or a slow HSM, does not stall at each new run."""

    def __init__(self, derive: Callable[[], Key]) -> None:
        self._derive, self._destroyed = derive, False

    @cached_property
    def _key(self) -> Key:
        if self._destroyed:
            raise HsmError("this working key has been dropped")
        return self._derive()

    def cmac(self, data: bytes) -> bytes:
        vars(self)["cmac"] = self._key.cmac  # so that later frames go straight to it
        return self._key.cmac(data)

    def encrypt(self, nonce: bytes, associated: bytes, plaintext: bytes) -> bytes:
        return self._key.encrypt(nonce, associated, plaintext)

    def decrypt(self, nonce: bytes, associated: bytes, ciphertext: bytes, tag: bytes) -> bytes | None:
        return self._key.decrypt(nonce, associated, ciphertext, tag)

    def wrap(self, key: Key) -> bytes:
        return self._key.wrap(key)

    def unwrap(self, wrapped: bytes, use: Use, *, exportable: bool = False) -> Key:
        return self._key.unwrap(wrapped, use, exportable=exportable)

    def export(self) -> bytes:
        return self._key.export()

    def destroy(self) -> None:
        self._destroyed = True
        if "_key" in vars(self):
            self._key.destroy()
