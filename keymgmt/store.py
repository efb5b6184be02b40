"""A key store: one folder for each node, and one for the key service."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote

import msgspec

from dbc.config import schema
from dbc.errors import InputError, SecocError
from dbc.files import cannot, flush
from dbc.model import Vehicle
from keymgmt.hsm import Hsm, HsmError, Key, Use
from keymgmt.hsm.backends import open_hsm
from keymgmt.storage import envelope
from keymgmt.storage.secret_files import read_secret

SERVICE = "@service"  # stands for a node's name; no node's folder can have it
STORE_FILE = "store.json"
COUNTER_FILE = "counters.json"


class Contents(msgspec.Struct, frozen=True):
    owner: str
    backend: str
    devices: dict[str, tuple[str, str]] = {}  # node: the records of its device key's two halves
    static: dict[str, str] = {}
    revoked: frozenset[str] = frozenset()
    revocations: int = 0
    certificates: dict[str, str] = {}  # node: the fingerprint under which it enrolled
    barred: frozenset[str] = frozenset()  # the fingerprints of revoked devices

    def __repr__(self) -> str:
        return f"<Contents of {self.owner}>"


class BarredError(SecocError):
    pass


class OtherBackendError(InputError):
    pass


class Pair(NamedTuple):
    """One key to authenticate and another to wrap, so that no key serves two algorithms."""

    mac: Key
    wrap: Key

    def destroy(self) -> None:
        self.mac.destroy()
        self.wrap.destroy()


def store_folder(vehicle: Vehicle, owner: str) -> Path:
    name = owner if owner == SERVICE else quote(owner, safe="").replace(".", "%2E")
    return vehicle.resolve(vehicle.stores.folder) / name


def hsm_settings(vehicle: Vehicle, owner: str) -> schema.Hsm:
    if owner == SERVICE:
        return vehicle.key_service.hsm or hsm_settings(vehicle, vehicle.key_service.node or "")
    return vehicle.node_settings.get(owner, schema.Node()).hsm or vehicle.hsm


class KeyStore:
    """`hsm` holds the long-term keys, and `session_hsm`, which may be the same, all others."""

    def __init__(
        self,
        contents: Contents,
        hsm: Hsm,
        session_hsm: Hsm | None = None,
        write: Callable[[Contents], None] = lambda contents: None,
    ) -> None:
        self.contents, self.hsm, self.session_hsm = contents, hsm, session_hsm or hsm
        self._write = write
        self._cleanup = ExitStack()

    @classmethod
    def open(
        cls,
        vehicle: Vehicle,
        owner: str,
        *,
        lock: bool = True,
        create: bool = False,
        folder: Path | None = None,
    ) -> KeyStore:
        """`create` makes a missing store, and encrypts a plain one if a passphrase is configured."""
        folder = folder or store_folder(vehicle, owner)
        path, settings, base = folder / STORE_FILE, hsm_settings(vehicle, owner), vehicle.path.parent
        passphrase = read_secret(base, settings.passphrase_file, settings.passphrase_credential)
        with ExitStack() as cleanup:
            if create:
                _make_folder(folder)
            elif not os.path.exists(path):
                raise InputError(f"{path}: no readable key store for {owner}; run `secoc provision`")
            if lock:
                cleanup.callback(os.close, _lock(folder, owner))
            contents, encrypted = Contents(owner, settings.backend.lower()), passphrase is not None
            if path.exists():
                contents, encrypted = envelope.read(path, Contents, passphrase)
                _check(path, contents, owner, settings.backend.lower())
            elif owner != SERVICE and not (folder / COUNTER_FILE).exists():
                envelope.write(folder / COUNTER_FILE, {})  # first, so that no store is ever without one
            if passphrase and not encrypted:
                if not create:
                    raise InputError(f"{path}: not encrypted yet; run `secoc provision` to encrypt it")
                envelope.write(path, contents, passphrase)
            tiers = []
            for backend in filter(None, (settings.backend, settings.session_backend)):
                tiers.append(open_hsm(backend, settings.options, base))
                cleanup.callback(tiers[-1].close)
            store = cls(contents, tiers[0], tiers[-1], lambda new: envelope.write(path, new, passphrase))
            store._cleanup = cleanup.pop_all()
        return store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def device(self, node: str) -> Pair | None:
        records = self.contents.devices.get(node)
        return (
            Pair(self.hsm.load(records[0], Use.MAC), self.hsm.load(records[1], Use.WRAP)) if records else None
        )

    def static(self, name: str) -> Key:
        if name not in self.contents.static:
            raise InputError(
                f"the store of {self.contents.owner} lacks the key {name!r}; "
                "run `secoc provision` or `secoc keys import`"
            )
        return self.hsm.load(self.contents.static[name], Use.MAC)

    def set_static(self, name: str, material: bytes) -> None:
        old = self.contents.static.get(name)
        self._update(static=self.contents.static | {name: self.hsm.store(material, Use.MAC)})
        self._erase(old)

    def set_device(self, node: str, records: tuple[str, str], certificate: str = "") -> None:
        """Replacing a device key revokes the old device."""
        old = self.contents.devices.get(node, ())
        self._update(
            devices=self.contents.devices | {node: records},
            revoked=self.contents.revoked - {node},
            revocations=self.contents.revocations + bool(old),
            certificates=self.contents.certificates | {node: certificate},
            barred=self._barring(node) - {certificate},
        )
        self._erase(*old)

    def keep_device(self, node: str, mac: bytes, wrap: bytes, certificate: str = "") -> None:
        if certificate in self.contents.barred:
            raise BarredError("its certificate is that of a revoked device")
        self.set_device(node, (self.hsm.store(mac, Use.MAC), self.hsm.store(wrap, Use.WRAP)), certificate)

    def revoke(self, node: str) -> None:
        """Its device key stays, only so that the node can be told why it is refused."""
        self._update(
            revoked=self.contents.revoked | {node},
            revocations=self.contents.revocations + 1,
            barred=self._barring(node),
        )

    def wrap_for(self, device: Pair, key: Key) -> bytes:
        """A session-tier key under a device key."""
        if self.hsm is self.session_hsm:
            return device.wrap.wrap(key)
        copy = self.hsm.import_key(key.export(), Use.WRAP)
        try:
            return device.wrap.wrap(copy)
        finally:
            copy.destroy()

    def unwrap_from(self, device: Pair, wrapped: bytes) -> Key:
        if self.hsm is self.session_hsm:
            return device.wrap.unwrap(wrapped, Use.WRAP)
        copy = device.wrap.unwrap(wrapped, Use.WRAP, exportable=True)
        try:
            return self.session_hsm.import_key(copy.export(), Use.WRAP)
        finally:
            copy.destroy()

    def _barring(self, node: str) -> frozenset[str]:
        return (self.contents.barred | {self.contents.certificates.get(node, "")}) - {""}

    def _update(self, **changes: Any) -> None:
        contents = msgspec.structs.replace(self.contents, **changes)
        self._write(contents)
        self.contents = contents

    def _erase(self, *records: str | None) -> None:
        for record in filter(None, records):
            with suppress(HsmError):  # the change is stored, and nothing refers to this key any more
                self.hsm.erase(record)


def _check(path: Path, contents: Contents, owner: str, backend: str) -> None:
    if contents.owner != owner:
        raise InputError(
            f"{path}: this is the store of {contents.owner}, not of {owner}; give each ECU its own folder"
        )
    if contents.backend != backend and not {contents.backend, backend} <= {"cryptography", "pycryptodome"}:
        raise OtherBackendError(
            f"{path}: made for the back end {contents.backend}, not {backend}; "
            "move its folder away, then run `secoc provision`"
        )


def _make_folder(folder: Path) -> None:
    try:
        for level in (folder.parent, folder):
            if not level.is_dir():
                level.mkdir(mode=0o700, parents=True)
                flush(level.parent)
    except OSError as error:
        raise SecocError(cannot("make", folder, error)) from None


def _lock(folder: Path, owner: str) -> int:
    """The folder itself is locked, which works on a read-only mount too."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(cannot("open", folder, error)) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise SecocError(f"{folder}: another process is running as {owner}; stop it first") from None
    return descriptor
