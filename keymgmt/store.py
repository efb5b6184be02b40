"""What a key store holds, and how it changes. `keymgmt.storage` keeps it on disk."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple, Self

import msgspec
from msgspec import UNSET, UnsetType

from dbc.errors import InputError, SecocError
from keymgmt.chain import ChainLink
from keymgmt.hsm import Hsm, HsmError, Key, Use
from keymgmt.records import Holdings, Ledger, Testimony
from keymgmt.static_state import StaticState


class Contents(msgspec.Struct, frozen=True):
    owner: str
    backend: str
    devices: dict[str, tuple[str, str]] = {}  # node: the records of its device key's two halves
    static: dict[str, str] = {}
    revoked: frozenset[str] = frozenset()
    revocations: int = 0
    certificates: dict[str, str] = {}  # node: the fingerprint under which it enrolled
    barred: frozenset[str] = frozenset()  # the fingerprints of revoked devices
    holdings: Holdings | UnsetType = UNSET  # format 2, at a node
    ledger: Ledger | UnsetType = UNSET  # format 2, at the service
    vehicle: str = ""  # its id, if it was provisioned with one
    changed_at: dict[str, int] = {}  # node: the number of the revocation that last replaced or revoked it

    @property
    def format(self) -> int:
        return 1 if self.holdings is UNSET and self.ledger is UNSET else 2

    @property
    def keyed_nodes(self) -> list[str]:
        """At the service: every ECU that has been given a key, whether or not the files still have it."""
        shes = () if self.ledger is UNSET else self.ledger.static.shes
        return [node for node in dict.fromkeys((*self.devices, *shes)) if node != self.owner]

    def __repr__(self) -> str:
        return f"<Contents of {self.owner}>"


class Identity(NamedTuple):
    """An enrolled device, as fingerprints."""

    public_key: str = ""
    certificates: frozenset[str] = frozenset()  # version 0.1 barred a device by its certificate

    @property
    def fingerprints(self) -> frozenset[str]:
        return self.certificates | {self.public_key}


ANONYMOUS = Identity()  # a device that was provisioned, not enrolled


class BarredError(SecocError):
    pass


def check_same_vehicle(ours: str, theirs: str, what: str) -> None:
    """A store that was provisioned without an id may be any vehicle's."""
    if ours and theirs and ours != theirs:
        raise InputError(f"{what} belongs to another vehicle: {theirs!r}, and not {ours!r}")


def static_fingerprint(key: Key) -> str:
    """Counters are filed under the key's value, so a renamed key goes on and a new one starts afresh."""
    return hashlib.sha256(key.cmac(b"")).hexdigest()[:16]


class Pair(NamedTuple):
    """One key to authenticate and another to wrap, so that no key serves two algorithms."""

    mac: Key
    wrap: Key

    def destroy(self) -> None:
        self.mac.destroy()
        self.wrap.destroy()


class KeyStore:
    """`hsm` holds the long-term keys, and `session_hsm`, which may be the same, all others."""

    def __init__(
        self,
        contents: Contents,
        hsm: Hsm,
        session_hsm: Hsm | None = None,
        write: Callable[[Contents], None] = lambda contents: None,
        close: Callable[[], None] = lambda: None,
    ) -> None:
        self.contents, self.hsm, self.session_hsm = contents, hsm, session_hsm or hsm
        self._write = write
        self.close = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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

    def set_device(self, node: str, records: tuple[str, str], identity: Identity = ANONYMOUS) -> None:
        """Replacing a device key revokes the old device."""
        old = self.contents.devices.get(node, ())
        replaces_another = bool(old) and self.contents.owner != node
        self._update(
            changed_at=self._changing(node) if replaces_another else self.contents.changed_at,
            devices=self.contents.devices | {node: records},
            revoked=self.contents.revoked - {node},
            revocations=self.contents.revocations + bool(old),
            certificates=self.contents.certificates | {node: identity.public_key},
            barred=self._barring(node) - identity.fingerprints,
            ledger=self._ledger_without(node) if old else self.contents.ledger,
            holdings=UNSET if self.contents.holdings is UNSET else Holdings(),  # they were under the old key
        )
        self._erase(*old)

    def keep_device(self, node: str, mac: bytes, wrap: bytes, identity: Identity = ANONYMOUS) -> None:
        if identity.fingerprints & self.contents.barred:
            raise BarredError("its certificate is that of a revoked device")
        self.set_device(node, (self.hsm.store(mac, Use.MAC), self.hsm.store(wrap, Use.WRAP)), identity)

    def make_device(self, owner: str) -> None:
        """A device key that nobody else holds, made inside the HSM if it can."""
        (mac, spare_mac), (wrap, spare_wrap) = (
            self.hsm.store_shared(self.hsm, use) for use in (Use.MAC, Use.WRAP)
        )
        self.set_device(owner, (mac, wrap))
        self._erase(*{spare_mac, spare_wrap} - {mac, wrap})

    def revoke(self, node: str) -> None:
        """Its device key stays, only so that the node can be told why it is refused."""
        self._update(
            changed_at=self._changing(node),
            revoked=self.contents.revoked | {node},
            revocations=self.contents.revocations + 1,
            barred=self._barring(node),
            ledger=self._ledger_without(node),
        )

    def replace_she(self, node: str) -> None:
        """Revoke a supplier's ECU, and let one with a new SHE take its name."""
        ledger = self.ledger.revoking(node)
        self._update(
            revoked=self.contents.revoked - {node},
            revocations=self.contents.revocations + 1,
            ledger=msgspec.structs.replace(ledger, static=ledger.static.replacing(node, len(ledger.chain))),
        )

    def set_static_state(self, state: StaticState) -> None:
        self.set_ledger(msgspec.structs.replace(self.ledger, static=state))

    def adopt(
        self, testimonies: Collection[Testimony], missed: Collection[ChainLink], *, all_named: bool
    ) -> None:
        """Go on from a chain of revocations that was lost, with later numbers than any of it."""
        if self.contents.ledger is UNSET:
            self._update(revocations=max([self.contents.revocations, *(link.position for link in missed)]))
        else:
            ledger = self.ledger.adopting(testimonies, missed, all_named=all_named)
            self._update(ledger=ledger, revocations=max(self.contents.revocations, len(ledger.chain)))

    def label(self, vehicle: str, keyed_at: int | None = None) -> None:
        """`keyed_at` is for a replacement ECU: the number of the revocation that makes room for it."""
        changed_at = self.contents.changed_at if keyed_at is None else {self.contents.owner: keyed_at}
        self._update(vehicle=vehicle, changed_at=changed_at)

    def set_contents(self, contents: Contents) -> None:
        self._write(contents)
        self.contents = contents

    @property
    def holdings(self) -> Holdings:
        return Holdings() if self.contents.holdings is UNSET else self.contents.holdings

    def set_holdings(self, holdings: Holdings) -> None:
        self._update(holdings=holdings)

    @property
    def ledger(self) -> Ledger:
        if self.contents.ledger is UNSET:
            raise InputError("the key service's store has no session keys; run `secoc provision`")
        return self.contents.ledger

    def set_ledger(self, ledger: Ledger) -> None:
        self._update(ledger=ledger)

    def in_memory(self) -> KeyStore:
        """A copy whose changes are not stored."""
        return KeyStore(self.contents, self.hsm, self.session_hsm)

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

    def _changing(self, node: str) -> dict[str, int]:
        return self.contents.changed_at | {node: self.contents.revocations + 1}

    def _ledger_without(self, node: str) -> Ledger | UnsetType:
        return UNSET if self.contents.ledger is UNSET else self.contents.ledger.revoking(node)

    def _barring(self, node: str) -> frozenset[str]:
        return (self.contents.barred | {self.contents.certificates.get(node, "")}) - {""}

    def _update(self, **changes: Any) -> None:
        self.set_contents(msgspec.structs.replace(self.contents, **changes))

    def _erase(self, *records: str | None) -> None:
        for record in filter(None, records):
            with suppress(HsmError):  # the change is stored, and nothing refers to this key any more
                self.hsm.erase(record)
