"""Put keys into stores. Each step can be run again after a power cut."""

import os
from contextlib import ExitStack
from pathlib import Path

from dbc.errors import InputError, SecocError
from dbc.model import Vehicle
from keymgmt.hsm import KEY_BYTES, HsmError, Use
from keymgmt.store import SERVICE, STORE_FILE, KeyStore, store_folder

COPIED = ", copied from another store"


def provision(vehicle: Vehicle) -> dict[str, list[str]]:
    """Add the keys that are missing, and replace none. Returns what each store gained."""
    roles = [role for role in vehicle.roles.values() if role.groups or role.static_keys]
    owners = [role.name for role in roles] + [SERVICE] * bool(vehicle.groups)
    gained: dict[str, list[str]] = {owner: [] for owner in owners}
    with ExitStack() as stack:
        stores = {o: stack.enter_context(KeyStore.open(vehicle, o, create=True, lock=False)) for o in owners}

        def locked(owner: str) -> KeyStore:
            """Only a store that changes is locked, so that running nodes do not stand in the way."""
            if not gained[owner]:
                stores[owner] = stack.enter_context(KeyStore.open(vehicle, owner, create=True))
            return stores[owner]

        for node in (role.name for role in roles if role.groups):
            ours, theirs = (node in stores[owner].contents.devices for owner in (SERVICE, node))
            if theirs and not ours:
                raise SecocError(
                    f"{node} has a device key that {store_folder(vehicle, SERVICE)} lacks; restore the "
                    f"service's store, or run `secoc keys replace` for {node}"
                )
            if not ours:
                pair(locked(SERVICE), locked(node), node)
                gained[SERVICE].append(f"device key of {node}")
            elif not theirs and node not in stores[SERVICE].contents.revoked:
                _copy_device(stores[SERVICE], locked(node), node)
            else:
                continue
            gained[node].append("device key")
        for name in sorted({name for role in roles for name in role.static_keys}):
            holders = [store for store in stores.values() if name in store.contents.static]
            lacking = [r.name for r in roles if name in r.static_keys - stores[r.name].contents.static.keys()]
            material = _static_value(holders, name) if lacking else b""
            for node in lacking:
                locked(node).set_static(name, material)
                gained[node].append(f"static key {name}" + COPIED * bool(holders))
    return gained


def pair(service: KeyStore, ecu: KeyStore, node: str) -> None:
    """A new device key for both. The service's is stored first: from then on the old one is void."""
    mac, wrap = (service.hsm.store_shared(ecu.hsm, use) for use in (Use.MAC, Use.WRAP))
    service.set_device(node, (mac[0], wrap[0]))
    ecu.set_device(node, (mac[1], wrap[1]))


def replace_device(vehicle: Vehicle, service: KeyStore, node: str, folder: Path | None = None) -> Path:
    folder = folder or store_folder(vehicle, node)
    with KeyStore.open(vehicle, node, create=True, lock=False, folder=folder) as ecu:
        pair(service, ecu, node)
    return folder


def import_static(vehicle: Vehicle, name: str, material: bytes) -> list[str]:
    vehicle.check_static_key(name)
    nodes = [role.name for role in vehicle.roles.values() if name in role.static_keys]
    if not nodes:
        raise InputError(f"no node uses the key {name!r}; set `sender` and `receivers` in {vehicle.path}")
    with ExitStack() as stack:  # every lock before any change
        for store in [stack.enter_context(KeyStore.open(vehicle, node, create=True)) for node in nodes]:
            store.set_static(name, material)
    return nodes


def has_store(vehicle: Vehicle, owner: str) -> bool:
    return os.path.exists(store_folder(vehicle, owner) / STORE_FILE)


def _copy_device(service: KeyStore, ecu: KeyStore, node: str) -> None:
    device = service.device(node)
    assert device
    try:
        mac, wrap = device.mac.export(), device.wrap.export()
    except HsmError:
        raise SecocError(f"the device key of {node} cannot leave the HSM; run `secoc keys replace`") from None
    ecu.keep_device(node, mac, wrap)


def _static_value(holders: list[KeyStore], name: str) -> bytes:
    if not holders:
        return os.urandom(KEY_BYTES)
    for store in holders:
        try:
            return store.static(name).export()
        except HsmError:
            continue
    raise SecocError(f"the key {name!r} cannot leave its HSM; run `secoc keys import` with its value")
