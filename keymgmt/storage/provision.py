"""Put keys into stores. Each step can be run again after a power cut."""

import os
from contextlib import ExitStack, closing, suppress
from hmac import compare_digest
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from dbc.errors import SecocError
from dbc.model import SERVICE, Vehicle
from keymgmt.hsm import HsmError, Use
from keymgmt.records import Holdings
from keymgmt.session.issuer import Issuer, start_ledger
from keymgmt.session.needs import Files
from keymgmt.session.owners import BY_CODE, check_owners
from keymgmt.storage.first_keys import draw_directly
from keymgmt.storage.folder import Stores, hide_from_git, open_store, store_folder
from keymgmt.storage.static_keys import missing_static_keys
from keymgmt.store import KeyStore, check_same_vehicle


def store_owners(vehicle: Vehicle) -> list[str]:
    nodes = [role.name for role in vehicle.roles.values() if role.has_store]
    return [*nodes, SERVICE] if vehicle.has_key_service else nodes


def provision(vehicle: Vehicle, vehicle_id: str = "") -> dict[str, list[str]]:
    """Add the keys that are missing, and replace none. Returns what each store gained."""
    owners = store_owners(vehicle)
    roles = [vehicle.roles[owner] for owner in owners if owner != SERVICE]
    with ExitStack() as cleanup:
        stores = Stores(vehicle, owners, cleanup)
        for owner in owners:
            with suppress(SecocError):  # an ECU's folder may be read-only, and is then in no repository
                hide_from_git(store_folder(vehicle, owner))
        _keep_keys_with_their_messages(vehicle, stores)
        _label(vehicle, stores, vehicle_id)
        gifts = missing_static_keys(vehicle, stores)
        for role in roles:
            if role.has_session_keys:
                _add_device_key(vehicle, stores, role.name)
        for gift in gifts:
            gift.give()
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


def _keep_keys_with_their_messages(vehicle: Vehicle, stores: Stores) -> None:
    """A store of version 0.2 first learns whose keys it holds, so that its node too refuses these files."""
    service = stores.opened.get(SERVICE)
    owners = service.ledger.all_owners if service and service.contents.ledger is not UNSET else {}
    for node in list(stores.opened):
        held = stores.opened[node].holdings
        if unnamed := {
            subject: owners[subject] for subject in held.keys.keys() & owners.keys() - held.owners.keys()
        }:
            with suppress(SecocError):  # it is running, and records them at its next change of keys
                store = stores.locked(node)
                store.set_holdings(replace(store.holdings, owners=store.holdings.owners | unnamed))
    check_owners(vehicle, owners)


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
                and same_device(service, stores.opened[node], node)
                and _differ(issuer.holdings_for(node, held), held)
            ):
                store = stores.locked(node)
                store.set_holdings(issuer.holdings_for(node, store.holdings))
                stores.gained[node].append("session keys")


def _differ(wanted: Holdings, held: Holdings) -> bool:
    """Owners that it has yet to record are not worth a lock."""
    named = {subject: owner for subject, owner in held.owners.items() if not owner.startswith(BY_CODE)}
    renamed = any(wanted.owners.get(subject) != owner for subject, owner in named.items())
    return renamed or replace(wanted, owners=held.owners) != held


def same_device(service: KeyStore, ecu: KeyStore, node: str) -> bool:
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
