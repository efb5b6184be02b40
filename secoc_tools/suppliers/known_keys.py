"""The test keys of a kit. Each is a digest of its name, so they are no secret, and the same everywhere."""

import hashlib
from contextlib import closing
from dataclasses import replace

from msgspec import structs

from dbc.config.schema import HsmTable
from dbc.model import SERVICE, Vehicle
from keymgmt.hsm import KEY_BYTES, POOL_USE, Key
from keymgmt.hsm.backends import open_hsm
from keymgmt.records import Holdings, IssuedKey, KeyState
from keymgmt.session.derivation import static_subject
from keymgmt.session.issuer import Issuer, start_ledger
from keymgmt.session.needs import Files
from keymgmt.storage.folder import open_store
from keymgmt.storage.provision import store_owners
from keymgmt.store import Contents, KeyStore

FOLDER = "@test-keys"  # among the stores


def known_key(subject: str) -> bytes:
    return hashlib.sha256(f"secoc test key {subject}".encode()).digest()[:KEY_BYTES]


def known_static_key(name: str) -> bytes:
    return known_key(static_subject(name))


def known_stores(vehicle: Vehicle) -> dict[str, KeyStore]:
    """By owner, in memory: what `provision` would make of the test keys."""
    hsm = open_hsm("cryptography")
    stores = {owner: KeyStore(Contents(owner, "cryptography"), hsm) for owner in store_owners(vehicle)}
    for owner, store in stores.items():
        for name in vehicle.roles[owner].imported_keys if owner != SERVICE else ():
            store.set_static(name, known_static_key(name))
        if owner == SERVICE or vehicle.roles[owner].has_session_keys:
            halves = known_key(f"device/{owner}/mac"), known_key(f"device/{owner}/wrap")
            for each in {store, stores[SERVICE]}:
                each.keep_device(owner, *halves)
    if SERVICE in stores:
        _issue(vehicle, stores)
    return stores


def under_test_keys(vehicle: Vehicle) -> Vehicle:
    """With stores of its own, which are written anew. Their counters go on from the run before."""
    software = HsmTable()
    vehicle = replace(
        vehicle,
        stores=structs.replace(vehicle.stores, folder=f"{vehicle.stores.folder}/{FOLDER}"),
        hsm=software,
        key_service=structs.replace(vehicle.key_service, hsm=software, entropy=("kernel",)),
        node_settings={node: structs.replace(each, hsm=None) for node, each in vehicle.node_settings.items()},
    )
    for owner, known in known_stores(vehicle).items():
        with open_store(vehicle, owner, "provision") as store:
            store.set_contents(known.contents)
    return vehicle


def _issue(vehicle: Vehicle, stores: dict[str, KeyStore]) -> None:
    service = stores[SERVICE]

    def key_of(subject: str) -> Key:
        return service.hsm.import_key(known_key(subject), POOL_USE)

    start_ledger(service, lambda count: [key_of(f"storage/{SERVICE}")])
    with closing(Issuer(service, Files(vehicle), lambda count: None, bytes)) as issuer:
        wrap = issuer.keyring.storage_key.wrap
        ids = {
            subject: int.from_bytes(known_key(f"id/{subject}")[:4]) or 1 for subject in issuer.needs.stored
        }
        issuer.save({s: KeyState(IssuedKey(ids[s], wrap(key_of(s)), issuer.holders(s), 0)) for s in ids})
        for role in vehicle.session_roles:
            stores[role.name].set_holdings(issuer.holdings_for(role.name, Holdings()))
