"""What may leave a node's store for a microcontroller. The service's store has the last word."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from msgspec import UNSET
from msgspec.structs import replace

from dbc.errors import InputError, SecocError
from dbc.model import SERVICE, Vehicle
from keymgmt.records import Holdings, Ledger
from keymgmt.session.issuer import Issuer
from keymgmt.session.needs import Files
from keymgmt.session.owners import check_owners
from keymgmt.storage import envelope
from keymgmt.storage.first_keys import draw_directly
from keymgmt.storage.folder import COUNTER_FILE, has_store, open_store, store_folder
from keymgmt.storage.provision import same_device
from keymgmt.store import KeyStore


@contextmanager
def store_to_export(vehicle: Vehicle, node: str) -> Iterator[KeyStore]:
    """A copy in memory, with the keys that are in use. A C node never writes back to this store."""
    with open_store(vehicle, node, "read") as stored:
        store = stored.in_memory()
        check_owners(vehicle, store.holdings.owners)
        if vehicle.role(node).has_session_keys and has_store(vehicle, SERVICE):
            with open_store(vehicle, SERVICE, "read") as service:
                _check_in_force(vehicle, service, store, node)
                if service.contents.ledger is not UNSET and _is_behind(store.holdings, service.ledger):
                    store.set_holdings(_present_holdings(vehicle, service, node))
        yield store


def counters_of(vehicle: Vehicle, node: str) -> dict[str, int]:
    """Of its static keys, as far as it has run as a Python program."""
    return envelope.read(store_folder(vehicle, node) / COUNTER_FILE, dict[str, int])


def owners_at_hand(vehicle: Vehicle) -> dict[str, str]:
    """Whose key each data id names, as far as this host can read the service's store."""
    try:
        with open_store(vehicle, SERVICE, "read") as service:
            return service.ledger.all_owners
    except SecocError:  # whoever opens it later makes the same check
        return {}


def _check_in_force(vehicle: Vehicle, service: KeyStore, store: KeyStore, node: str) -> None:
    if node in service.contents.revoked:
        raise InputError(f"{node} is revoked; give it a new device key with `secoc keys replace`")
    if node in store.contents.devices and not same_device(service, store, node):
        raise InputError(
            f"{store_folder(vehicle, node)} has a device key that the key service does not accept, as after "
            "`secoc keys replace -o`; put the new store in its place, or run `secoc keys replace` again"
        )


def _is_behind(holdings: Holdings, ledger: Ledger) -> bool:
    in_use = {key.id for state in ledger.keys.values() for key in state.keys}
    has_retired_keys = any(key.id not in in_use for keys in holdings.keys.values() for key in keys)
    return has_retired_keys or holdings.revocations < len(ledger.chain)


def _present_holdings(vehicle: Vehicle, service: KeyStore, node: str) -> Holdings:
    """Until the service has made the new keys, there are none, and the node gets them when it joins."""
    ledger = service.ledger
    with closing(Issuer(service, Files(vehicle), draw_directly(service), os.urandom)) as issuer:
        if issuer.is_complete():
            return issuer.holdings_for(node, Holdings())
    return replace(Holdings(), revocations=len(ledger.chain), head=ledger.head(len(ledger.chain)))
