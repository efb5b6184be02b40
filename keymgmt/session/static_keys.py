"""The key service's static keys: their values, who lacks them, and what a revoked ECU can still forge."""

from contextlib import closing
from typing import TypedDict

from dbc.errors import InputError
from dbc.model import SERVICE, Vehicle
from keymgmt.hsm import Key, Use
from keymgmt.hsm.backends import open_hsm
from keymgmt.records import IssuedKey, Ledger
from keymgmt.session.derivation import static_subject
from keymgmt.session.keyring import Keyring
from keymgmt.store import Contents, KeyStore


class StaticStatus(TypedDict):
    forgeable: list[str]  # messages and syncs
    unloaded: list[str]  # ECUs whose SHEs lack a key that is in use


def holders_in_files(vehicle: Vehicle) -> dict[str, set[str]]:
    """By subject."""
    holders: dict[str, set[str]] = {static_subject(name): set() for name in vehicle.pool_keys}
    for role in vehicle.roles.values():
        for name in role.pool_keys:
            holders[static_subject(name)].add(role.name)
    return holders


def exposed_subjects(vehicle: Vehicle, ledger: Ledger) -> set[str]:
    """Those whose key is known to an ECU that has been revoked, or that the files no longer give it to."""
    return {
        subject
        for subject, holders in holders_in_files(vehicle).items()
        if subject in ledger.static.exposed or any(key.holders - holders for key in _in_use(ledger, subject))
    }


def wanted_in_she(vehicle: Vehicle, ledger: Ledger, node: str) -> dict[int, int]:
    """By slot, the id of the key. It is 0 for one that is imported, or not yet made."""
    return {
        slot: next((key.id for key in _in_use(ledger, static_subject(name))), 0) * (name in vehicle.pool_keys)
        for name, slot in vehicle.shes[node].slots.items()
    }


def static_status(vehicle: Vehicle, contents: Contents, ledger: Ledger) -> StaticStatus:
    def counts(node: str) -> bool:
        return vehicle.fitted(node) and node in vehicle.roles and node not in contents.revoked

    lingering = (subjects for node, subjects in ledger.static.lingering.items() if counts(node))
    exposed = exposed_subjects(vehicle, ledger).union(*lingering)
    names = {name for name in vehicle.pool_keys if static_subject(name) in exposed}
    syncs = [
        f"the sync of {name}" for name, bus in vehicle.buses.items() if bus.sync and bus.sync.key in names
    ]
    return {
        "forgeable": [message.label for message in vehicle.secured if message.key in names] + syncs,
        "unloaded": [
            node
            for node in filter(counts, vehicle.shes)
            if not wanted_in_she(vehicle, ledger, node).items() <= ledger.static.she(node).loaded.items()
        ],
    }


def values_of(service: KeyStore, name: str) -> list[bytes]:
    """The key that is in use, and then those that it has replaced. A SHE's key has to leave the HSM."""
    ledger, subject = service.ledger, static_subject(name)
    if not (in_use := _in_use(ledger, subject)):
        raise InputError(f"the key service has yet to make the key {name!r}; run `secoc provision`")
    in_memory = KeyStore(service.contents, service.hsm, open_hsm("cryptography"))
    with closing(Keyring(in_memory, SERVICE, lambda: ledger.storage_key, lambda subject: ())) as keyring:
        return [keyring.opened(subject, key).export() for key in (*in_use, *ledger.retired.get(subject, ()))]


def in_software(value: bytes) -> Key:
    return open_hsm("cryptography").import_key(value, Use.MAC)


def _in_use(ledger: Ledger, subject: str) -> list[IssuedKey]:
    return ledger.keys[subject].keys if subject in ledger.keys else []
