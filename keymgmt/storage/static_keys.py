"""Give static keys to stores, but never a second time: a node that has lost its counters needs a new key."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from dbc.errors import InputError, SecocError, some
from dbc.model import Vehicle
from keymgmt.hsm import KEY_BYTES, HsmError, Use
from keymgmt.hsm.backends import open_hsm
from keymgmt.storage import envelope
from keymgmt.storage.folder import COUNTER_FILE, Stores, store_folder
from keymgmt.store import KeyStore, static_fingerprint

GIVEN_FILE = ".static-keys.json"  # beside the stores, so that it outlasts the loss of one


def import_static(vehicle: Vehicle, name: str, material: bytes) -> list[str]:
    vehicle.check_static_key(name)
    if name in vehicle.pool_keys:
        advice = "to import it, take it out of `static_keys` in [key_service]"
        raise InputError(f"the key service makes the key {name!r}; {advice}")
    nodes = [role.name for role in vehicle.roles.values() if name in role.imported_keys]
    if not nodes:
        raise InputError(f"no node uses the key {name!r}; set `sender` and `receivers` in {vehicle.path}")
    with ExitStack() as cleanup:
        stores = Stores(vehicle, nodes, cleanup)
        for node in nodes:  # every lock before any change
            stores.locked(node)
        gift = Gift(vehicle, stores, name, material, nodes)
        gift.check()
        gift.give()
    return nodes


def missing_static_keys(vehicle: Vehicle, stores: Stores) -> list["Gift"]:
    """What `provision` is to give. Raises SecocError, before anything is written, if it must not."""
    roles = [role for role in vehicle.roles.values() if role.name in stores.opened]
    gifts = []
    for name in sorted({name for role in roles for name in role.imported_keys}):
        users = [role.name for role in roles if name in role.imported_keys]
        having = {node: store for node, store in stores.opened.items() if name in store.contents.static}
        # A node that no longer uses the key may have missed its replacement.
        holders = {node: having[node] for node in users if node in having} or having
        if len({static_fingerprint(store.static(name)) for store in holders.values()}) > 1:
            raise SecocError(
                f"the stores of {some(list(holders))} differ in the key {name!r}; run `secoc keys import`"
            )
        if any(node not in having for node in users):
            gifts.append(Gift(vehicle, stores, name, _value_of(name, holders), users))
            gifts[-1].check()
    return gifts


class Gift:
    """One key's value, for those of its users that lack it."""

    def __init__(
        self, vehicle: Vehicle, stores: Stores, name: str, material: bytes, users: list[str]
    ) -> None:
        self._vehicle, self._stores, self._name, self._material = vehicle, stores, name, material
        self._fingerprint = static_fingerprint(open_hsm("cryptography").import_key(material, Use.MAC))
        self._record = vehicle.resolve(vehicle.stores.folder) / GIVEN_FILE
        self._holders = [node for node in stores.opened if self._has_it(node, name)]
        self._takers = [node for node in users if node not in self._holders]

    def check(self) -> None:
        """With no record, as in the stores of version 0.2, a node that lacks the key may well have had it."""
        had_it = self._given().get(self._fingerprint, self._takers if self._holders else [])
        if lost := [node for node in self._takers if node in had_it and not self._remembers_it(node)]:
            raise SecocError(
                f"{some(lost)} may have run under the static key {self._name!r}, and its counters are gone, "
                "so recorded frames would verify again; give the vehicle a new key with `secoc keys import`"
            )

    def give(self) -> None:
        """A node is recorded only once it has the key, so that this can be run again after a power cut."""
        self._note(self._holders)
        for node in self._takers:
            store = self._stores.locked(node)
            self._catch_up(node)
            store.set_static(self._name, self._material)
            self._note([node])
            copied = ", copied from another store" if self._holders else ""
            self._stores.gained[node].append(f"static key {self._name}{copied}")

    def _has_it(self, node: str, name: str) -> bool:
        store = self._stores.opened[node]
        return name in store.contents.static and static_fingerprint(store.static(name)) == self._fingerprint

    def _remembers_it(self, node: str) -> bool:
        """Its counters for the key are still there, or it holds the key under another name."""
        names = self._stores.opened[node].contents.static
        return any(self._has_it(node, name) for name in names) or bool(self._counters(node))

    def _catch_up(self, node: str) -> None:
        """A newcomer begins where the others have got to, or it would take their recorded frames."""
        path = self._counter_file(node)
        own = envelope.read(path, dict[str, int])
        known = (entry for each in (node, *self._holders) for entry in self._counters(each).items())
        if (merged := own | dict(sorted(known))) != own:  # sorting puts the highest of each name last
            envelope.write(path, merged)

    def _counters(self, node: str) -> dict[str, int]:
        path = self._counter_file(node)
        values = envelope.read(path, dict[str, int]) if path.exists() else {}
        return {name: value for name, value in values.items() if name.startswith(f"{self._fingerprint}/")}

    def _counter_file(self, node: str) -> Path:
        return store_folder(self._vehicle, node) / COUNTER_FILE

    def _given(self) -> dict[str, list[str]]:
        """The nodes that have had each key, by its fingerprint."""
        return envelope.read(self._record, dict[str, list[str]]) if self._record.exists() else {}

    def _note(self, nodes: list[str]) -> None:
        given = self._given()
        envelope.write(
            self._record, given | {self._fingerprint: sorted({*given.get(self._fingerprint, ()), *nodes})}
        )


def _value_of(name: str, holders: Mapping[str, KeyStore]) -> bytes:
    if not holders:
        return os.urandom(KEY_BYTES)
    for store in holders.values():
        try:
            return store.static(name).export()
        except HsmError:
            continue
    raise SecocError(f"the key {name!r} cannot leave its HSM; run `secoc keys import` with its value")
