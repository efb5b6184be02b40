"""A key store on disk: one folder for each node, and one for the key service.

Whoever runs as a store's owner locks its folder. Every write also locks the file, and is refused if
another process has written the file since this one read it.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from dbc.config import schema
from dbc.errors import InputError, SecocError
from dbc.files import cannot, flush, keep_out_of_git
from dbc.model import SERVICE, Vehicle
from keymgmt.forks import Descriptor, not_inherited
from keymgmt.hsm.backends import open_hsm
from keymgmt.storage import envelope
from keymgmt.storage.secret_files import read_secret
from keymgmt.store import Contents, KeyStore

STORE_FILE = "store.json"
COUNTER_FILE = "counters.json"
BACKUP_SUFFIX = ".format-1.bak"

_SECRET_FILES = (f"/{STORE_FILE}*", f"/{COUNTER_FILE}", "/history.log*", "/audit.log*", "/.new-*")
_SOFTWARE = {"cryptography", "pycryptodome"}  # these read each other's stores


class OtherBackendError(InputError):
    pass


class NotEncryptedError(InputError):
    pass


def store_folder(vehicle: Vehicle, owner: str) -> Path:
    return vehicle.resolve(vehicle.stores.folder) / (owner if owner == SERVICE else folder_name(owner))


def folder_name(text: str) -> str:
    return quote(text, safe="").replace(".", "%2E")


def is_unencrypted(vehicle: Vehicle, owner: str) -> bool:
    settings = hsm_settings(vehicle, owner)
    return settings.backend.lower() in _SOFTWARE and not (
        settings.passphrase_file or settings.passphrase_credential
    )


def reads_stores_of(backend: str, other: str) -> bool:
    return backend == other or {backend, other} <= _SOFTWARE


def hsm_settings(vehicle: Vehicle, owner: str) -> schema.HsmTable:
    if owner == SERVICE:
        return vehicle.key_service.hsm or hsm_settings(vehicle, vehicle.key_service.node or "")
    return vehicle.node_settings.get(owner, schema.NodeTable()).hsm or vehicle.hsm


def has_store(vehicle: Vehicle, owner: str) -> bool:
    return os.path.exists(store_folder(vehicle, owner) / STORE_FILE)


def open_store(
    vehicle: Vehicle,
    owner: str,
    purpose: Literal["run", "read", "provision", "replace"] = "run",
    folder: Path | None = None,
) -> KeyStore:
    """Open the owner's store, in its usual folder unless another is given.

    `provision` makes a missing store, and encrypts a plain one if a passphrase is configured. `replace`
    does too, but does not wait for a running owner to stop, since that is the ECU being replaced.
    """
    folder = folder or store_folder(vehicle, owner)
    settings, base = hsm_settings(vehicle, owner), vehicle.path.parent
    backend = settings.backend.lower()
    passphrase = read_secret(base, settings.passphrase_file, settings.passphrase_credential)
    file = _StoreFile(folder / STORE_FILE, passphrase, writable=purpose != "read")
    creates, exists = purpose in ("provision", "replace"), os.path.exists(file.path)
    if not (exists or creates):
        raise InputError(f"{file.path}: no readable key store for {owner}; run `secoc provision`")
    with ExitStack() as cleanup:
        if creates:
            make_folder(folder)
        if purpose in ("run", "provision") or not exists:
            cleanup.enter_context(_locked_folder(folder, owner))
        if file.path.exists():
            contents = file.read(owner, backend, encrypt=creates)
        else:
            contents = Contents(owner, backend)
            if owner != SERVICE and not (folder / COUNTER_FILE).exists():
                envelope.write(folder / COUNTER_FILE, {})  # first, so that no store is ever without one
        tiers = []
        for name in filter(None, (settings.backend, settings.session_backend)):
            tiers.append(open_hsm(name, settings.options, base))
            cleanup.callback(tiers[-1].close)
        return KeyStore(contents, tiers[0], tiers[-1], file.write, cleanup.pop_all().close)


def contents_before_upgrade(vehicle: Vehicle, owner: str) -> Contents | None:
    path, settings = store_folder(vehicle, owner) / (STORE_FILE + BACKUP_SUFFIX), hsm_settings(vehicle, owner)
    if not path.exists():
        return None
    passphrase = read_secret(vehicle.path.parent, settings.passphrase_file, settings.passphrase_credential)
    contents, _ = envelope.decode(path, envelope.read_file(path), Contents, passphrase)
    return contents


def stores_at_hand(vehicle: Vehicle) -> Iterator[tuple[str, KeyStore]]:
    """Each node's store that is in its usual folder and can be read here. It is open until the next."""
    for role in vehicle.session_roles:
        try:
            store = open_store(vehicle, role.name, "read")
        except SecocError:
            continue
        with store:
            yield role.name, store


class Stores:
    """Only a store that changes is locked, so that running nodes do not stand in the way."""

    def __init__(self, vehicle: Vehicle, owners: list[str], cleanup: ExitStack) -> None:
        self._vehicle, self._cleanup = vehicle, cleanup
        self.gained: dict[str, list[str]] = {owner: [] for owner in owners}
        self.opened: dict[str, KeyStore] = {}
        self._locked: set[str] = set()
        # The service's comes first: if it runs and is in the way, no other store has been encrypted yet.
        for owner in sorted(owners, key=lambda owner: owner != SERVICE):
            if has_store(vehicle, owner):
                with suppress(NotEncryptedError):
                    self.opened[owner] = cleanup.enter_context(open_store(vehicle, owner, "read"))
            if owner not in self.opened:
                self.locked(owner)

    def locked(self, owner: str) -> KeyStore:
        if owner not in self._locked:
            self.opened[owner] = self._cleanup.enter_context(open_store(self._vehicle, owner, "provision"))
            self._locked.add(owner)
        return self.opened[owner]


def make_folder(folder: Path) -> None:
    """A folder for secrets, which git then passes over."""
    try:
        for level in (folder.parent, folder):
            if not level.is_dir():
                level.mkdir(mode=0o700, parents=True)
                flush(level.parent)
        hide_from_git(folder)
    except OSError as error:
        raise SecocError(cannot("make", folder, error)) from None


def hide_from_git(folder: Path) -> None:
    """The folder may be one that the user has named, and have other files."""
    others = (path for path in folder.iterdir() if not any(path.match(each[1:]) for each in _SECRET_FILES))
    keep_out_of_git(folder, _SECRET_FILES if any(others) else ["*"])


class _StoreFile:
    def __init__(self, path: Path, passphrase: str | None, *, writable: bool) -> None:
        self.path, self._passphrase, self._writable = path, passphrase, writable
        self._ours: list[bytes] = []  # what the file may hold if nobody else has written it

    def read(self, owner: str, backend: str, *, encrypt: bool) -> Contents:
        text = envelope.read_file(self.path)
        self._ours = [text.encode()]
        contents, encrypted = envelope.decode(self.path, text, Contents, self._passphrase)
        if contents.owner != owner:
            raise InputError(
                f"{self.path}: this is the store of {contents.owner}, not of {owner}; "
                "give each ECU its own folder"
            )
        if not reads_stores_of(backend, contents.backend):
            raise OtherBackendError(
                f"{self.path}: made for the back end {contents.backend}, not {backend}; "
                "move its folder away, then run `secoc provision`"
            )
        if self._passphrase and not encrypted:
            if not encrypt:
                raise NotEncryptedError(
                    f"{self.path}: not encrypted yet; run `secoc provision` to encrypt it"
                )
            self._encrypt_backup()
            self.write(contents)
        return contents

    def _encrypt_backup(self) -> None:
        """What `upgrade` has left holds the same device keys."""
        backup = self.path.with_name(self.path.name + BACKUP_SUFFIX)
        if backup.exists():
            contents, _ = envelope.decode(backup, envelope.read_file(backup), Contents, self._passphrase)
            envelope.write_file(backup, envelope.encode(contents, self._passphrase, contents.format))

    def write(self, contents: Contents) -> None:
        if not self._writable:
            raise SecocError(f"{self.path}: it was opened only for reading")
        new = envelope.encode(contents, self._passphrase, contents.format)
        with ExitStack() as lock:
            if self.path.exists():
                lock.enter_context(_locked_file(self.path))
                present = envelope.read_file(self.path).encode()
                if present not in self._ours:
                    raise SecocError(f"{self.path}: another process has changed it; restart this one")
                self._ours = [present]
            self._ours.append(new)  # a write that fails late has still replaced the file
            envelope.write_file(self.path, new)


@contextmanager
def _locked_folder(folder: Path, owner: str) -> Iterator[None]:
    """The folder itself is locked, which works on a read-only mount too."""
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise SecocError(f"{folder}: another process is running as {owner}; stop it first") from None
        yield


@contextmanager
def _locked_file(path: Path) -> Iterator[None]:
    with _opened(path) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    try:
        descriptor = not_inherited(Descriptor(os.open(path, os.O_RDONLY)))
    except OSError as error:
        raise InputError(cannot("open", path, error)) from None
    with closing(descriptor):
        yield descriptor.fileno()
