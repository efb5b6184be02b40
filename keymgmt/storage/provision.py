"""Put keys into stores. Each step can be run again after a power cut."""

import os
from contextlib import ExitStack, closing, suppress
from hmac import compare_digest
from pathlib import Path

from msgspec import UNSET

from dbc.errors import InputError, SecocError, some
from dbc.model import SERVICE, Vehicle
from keymgmt.hsm import KEY_BYTES, HsmError, Use
from keymgmt.session.v2.issuer import Issuer, start_ledger
from keymgmt.session.v2.needs import Files
from keymgmt.storage.first_keys import draw_directly
from keymgmt.storage.folder import NotEncryptedError, has_store, open_store, store_folder
from keymgmt.store import KeyStore, check_same_vehicle

COPIED = ", copied from another store"


def store_owners(vehicle: Vehicle) -> list[str]:
    nodes = [role.name for role in vehicle.roles.values() if role.has_session_keys or role.static_keys]
    return [*nodes, SERVICE] if vehicle.groups else nodes


def provision(vehicle: Vehicle, vehicle_id: str = "") -> dict[str, list[str]]:
    """Add the keys that are missing, and replace none. Returns what each store gained."""
    owners = store_owners(vehicle)
    roles = [vehicle.roles[owner] for owner in owners if owner != SERVICE]
    with ExitStack() as cleanup:
        stores = Stores(vehicle, owners, cleanup)
        _label(vehicle, stores, vehicle_id)
        for role in roles:
            if role.has_session_keys:
                _add_device_key(vehicle, stores, role.name)
        for name in sorted({name for role in roles for name in role.static_keys}):
            _add_static_key(stores, name, [role.name for role in roles if name in role.static_keys])
        if vehicle.domains:
            add_session_keys(vehicle, stores)
        return stores.gained


def replace_device(vehicle: Vehicle, service: KeyStore, node: str, folder: Path | None = None) -> None:
    """The new ECU's store is written first, so the old ECU is revoked only once there is a new one."""
    service.set_device(node, key_new_device(vehicle, service, node, folder))


def key_new_device(vehicle: Vehicle, service: KeyStore, node: str, folder: Path | None) -> tuple[str, str]:
    """The slow half of `replace_device`. Returns the service's records, and leaves its store as it is."""
    with open_store(vehicle, node, "replace", folder) as ecu:
        where = folder or store_folder(vehicle, node)
        check_same_vehicle(
            service.contents.vehicle, ecu.contents.vehicle, f"{where}: the store that is there"
        )
        at_service, at_ecu = _new_device_key(service, ecu)
        ecu.set_device(node, at_ecu)
        ecu.label(service.contents.vehicle, keyed_at=service.contents.revocations + 1)
    return at_service


def import_static(vehicle: Vehicle, name: str, material: bytes) -> list[str]:
    vehicle.check_static_key(name)
    nodes = [role.name for role in vehicle.roles.values() if name in role.static_keys]
    if not nodes:
        raise InputError(f"no node uses the key {name!r}; set `sender` and `receivers` in {vehicle.path}")
    with ExitStack() as stack:  # every lock before any change
        for store in [stack.enter_context(open_store(vehicle, node, "provision")) for node in nodes]:
            store.set_static(name, material)
    return nodes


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


def _label(vehicle: Vehicle, stores: Stores, vehicle_id: str) -> None:
    """Give every store the vehicle's id, which is that of the others if none is given."""
    ids = {owner: store.contents.vehicle for owner, store in stores.opened.items()}
    vehicle_id = vehicle_id or next(filter(None, ids.values()), "")
    for owner, its_id in ids.items():
        check_same_vehicle(vehicle_id, its_id, f"{store_folder(vehicle, owner)}: this store")
    for owner, its_id in ids.items():
        if its_id != vehicle_id:
            stores.locked(owner).label(vehicle_id)


def _add_device_key(vehicle: Vehicle, stores: Stores, node: str) -> None:
    service = stores.opened[SERVICE]
    service_has, ecu_has = node in service.contents.devices, node in stores.opened[node].contents.devices
    if ecu_has and not service_has:
        raise SecocError(
            f"{node} has a device key that {store_folder(vehicle, SERVICE)} lacks; restore the "
            f"service's store, or run `secoc keys replace` for {node}"
        )
    if not service_has:
        service, ecu = stores.locked(SERVICE), stores.locked(node)
        at_service, at_ecu = _new_device_key(service, ecu)
        service.set_device(node, at_service)  # first, so that a second run can copy it from there
        ecu.set_device(node, at_ecu)
        stores.gained[SERVICE].append(f"device key of {node}")
        stores.gained[node].append("device key")
    elif not ecu_has and node not in service.contents.revoked:
        _copy_device(service, stores.locked(node), node)
        stores.gained[node].append("device key")


def _add_static_key(stores: Stores, name: str, users: list[str]) -> None:
    having = {node: store for node, store in stores.opened.items() if name in store.contents.static}
    # A node that no longer uses the key may have missed its replacement.
    holders = {node: having[node] for node in users if node in having} or having
    if len({store.static(name).cmac(b"") for store in holders.values()}) > 1:
        raise SecocError(
            f"the stores of {some(list(holders))} differ in the key {name!r}; run `secoc keys import`"
        )
    lacking = [node for node in users if node not in having]
    if not lacking:
        return
    material = _static_value(list(holders.values()), name)
    for node in lacking:
        stores.locked(node).set_static(name, material)
        stores.gained[node].append(f"static key {name}{COPIED if holders else ''}")


def add_session_keys(vehicle: Vehicle, stores: Stores) -> None:
    """The service's come first, so that no node ever holds a key that the service lacks."""
    files, service = Files(vehicle), stores.opened[SERVICE]

    def issuer_of(store: KeyStore) -> Issuer:
        return Issuer(store, files, draw_directly(store), os.urandom)

    if service.contents.ledger is UNSET or not issuer_of(service).is_complete():
        service = stores.locked(SERVICE)
        start_ledger(service, draw_directly(service))
        with closing(issuer_of(service)) as issuer:
            issuer.save(issuer.complete()[0])
        stores.gained[SERVICE].append("session keys")
    ledger = service.ledger
    with closing(issuer_of(service)) as issuer:
        for node in sorted((files.by_node.keys() & stores.opened.keys()) - service.contents.revoked):
            held = stores.opened[node].holdings
            # A node that has missed a revocation takes no new key until the service has told it of that.
            informed = not held.storage_key or held.head == ledger.head(len(ledger.chain))
            if (
                informed
                and _same_device(service, stores.opened[node], node)
                and issuer.holdings_for(node, held) != held
            ):
                store = stores.locked(node)
                store.set_holdings(issuer.holdings_for(node, store.holdings))
                stores.gained[node].append("session keys")


def _same_device(service: KeyStore, ecu: KeyStore, node: str) -> bool:
    """The folder may be that of an ECU which has been replaced since."""
    ours, theirs = service.device(node), ecu.device(node)
    return bool(ours and theirs and compare_digest(ours.mac.cmac(b""), theirs.mac.cmac(b"")))


def _new_device_key(service: KeyStore, ecu: KeyStore) -> tuple[tuple[str, str], tuple[str, str]]:
    """The records of its two halves at the service, and at the ECU."""
    service_mac, ecu_mac = service.hsm.store_shared(ecu.hsm, Use.MAC)
    service_wrap, ecu_wrap = service.hsm.store_shared(ecu.hsm, Use.WRAP)
    return (service_mac, service_wrap), (ecu_mac, ecu_wrap)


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
