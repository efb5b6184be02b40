"""An operator's orders: to the key service if it is running, and else straight to its store."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dbc.errors import InputError, spelled, suggest
from dbc.model import SERVICE, Vehicle
from gateway.daemons.audit import AUDIT_FILE, AuditLog
from gateway.daemons.control import BrokenFile, NotRunningError, Request, ask
from keymgmt.events import Event
from keymgmt.records import Testimony
from keymgmt.session.static_keys import static_status
from keymgmt.she_loading import record_load
from keymgmt.static_state import SheState
from keymgmt.storage import backup, recovery
from keymgmt.storage.folder import make_folder, open_store, store_folder
from keymgmt.storage.provision import replace_device
from keymgmt.storage.recovery import Recovery
from keymgmt.store import KeyStore


def removable(service: KeyStore) -> list[str]:
    """An ECU that has been taken out of the files still holds stored keys."""
    return service.contents.keyed_nodes


def session_node(vehicle: Vehicle, node: str, others: Iterable[str] = ()) -> str:
    names = list(dict.fromkeys([*(role.name for role in vehicle.session_roles), *vehicle.loadable, *others]))
    if name := spelled(node, names):
        return name
    hint = suggest(node, names) or "; static keys come from `secoc provision` and `secoc keys import`"
    raise InputError(f"no node {node!r} uses session keys{hint}")


class Aftermath(NamedTuple):
    """What the operator must know after an order about one node."""

    store: str  # the node's usual folder; one with a SHE has none
    warnings: Sequence[str]
    forgeable: Sequence[str]  # under the service's static keys, until those are rotated


def outcome(vehicle: Vehicle, service: KeyStore, node: str, command: str) -> Aftermath:
    warnings = []
    if node == vehicle.gateway.node and vehicle.routes:
        when = "once the new one enrols, the old one stops" if command == "admit" else "it stops"
        warnings.append(
            f"{node} is the gateway: {when} its {len(vehicle.routes)} routes, "
            "until a gateway with a new device key is started."
        )
    if command == "revoke" and node in vehicle.roles:
        for name in sorted(vehicle.role(node).imported_keys):
            warnings.append(f"It still knows the static key {name}; replace that with `secoc keys import`.")
    store = "" if node in vehicle.shes else str(store_folder(vehicle, node))
    return Aftermath(store, warnings, forgeable(vehicle, service))


def forgeable(vehicle: Vehicle, service: KeyStore) -> list[str]:
    return static_status(vehicle, service.contents, service.ledger)["forgeable"] if vehicle.pool_keys else []


def note_load(vehicle: Vehicle, node: str, state: SheState) -> None:
    try:
        ask(vehicle, SERVICE, Request("loaded", node, she=state))
    except NotRunningError:
        with open_store(vehicle, SERVICE) as store:
            record_load(vehicle, store, node, state)
            if state.loaded:
                _audit(vehicle, store.contents.vehicle, Event("she_loaded", f"UID {state.uid.hex()}", node))


def revoke(vehicle: Vehicle | BrokenFile, node: str) -> tuple[Mapping[str, object], Aftermath]:
    """Returns the service's status too, which is empty if it is not running."""
    try:
        return _order(vehicle, Request("revoke", node))
    except NotRunningError:
        assert isinstance(vehicle, Vehicle)
        if not vehicle.domains:  # name a wrong node before a missing store
            session_node(vehicle, node)
        with open_store(vehicle, SERVICE) as store:
            name = session_node(vehicle, node, removable(store))
            store.revoke(name)
            _audit(vehicle, store.contents.vehicle, Event("revoked", node=name))
            return {}, outcome(vehicle, store, name, "revoke")


def replace(vehicle: Vehicle | BrokenFile, node: str, folder: Path | None) -> Aftermath:
    try:
        if folder is None:
            return _order(vehicle, Request("replace", node))[1]
        return _replace_into(vehicle, node, folder)
    except NotRunningError:
        assert isinstance(vehicle, Vehicle)
        name = session_node(vehicle, node)
        with open_store(vehicle, SERVICE) as store:
            store.replace_she(name) if name in vehicle.shes else replace_device(vehicle, store, name, folder)
            _audit(vehicle, store.contents.vehicle, Event("replaced", node=name))
            return outcome(vehicle, store, name, "replace")


def recover(vehicle: Vehicle | BrokenFile, named: Sequence[str]) -> Recovery:
    try:
        return Recovery(**ask(vehicle, SERVICE, Request("recover", nodes=tuple(named)))["recovery"])
    except NotRunningError:
        assert isinstance(vehicle, Vehicle)
        with open_store(vehicle, SERVICE) as store:
            return recover_store(vehicle, store, {}, named)


def recover_store(
    vehicle: Vehicle, store: KeyStore, heard: Mapping[str, Testimony], named: Sequence[str]
) -> Recovery:
    names = [session_node(vehicle, node, removable(store)) for node in named]
    result = recovery.recover(vehicle, store, heard, names)
    _audit_recovery(vehicle, store.contents.vehicle, result)
    return result


def restore(vehicle: Vehicle, path: Path, passphrase: str, named: Sequence[str]) -> backup.Restored:
    result = backup.restore(vehicle, path, passphrase, [session_node(vehicle, node) for node in named])
    if result.taken:
        _audit(vehicle, result.vehicle_id, Event("restored", f"{result.revocations} revocations"))
        _audit_recovery(vehicle, result.vehicle_id, result.recovery)
    return result


def admit(vehicle: Vehicle | BrokenFile, node: str, seconds: float) -> Aftermath:
    return _order(vehicle, Request("admit", node, seconds=seconds))[1]


def _replace_into(vehicle: Vehicle | BrokenFile, node: str, folder: Path) -> Aftermath:
    """The daemon is sent the folder open, since the same path may mean another place to it."""
    ask(vehicle, SERVICE, Request("status"))  # no folder is made for a daemon that is not there
    make_folder(folder)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return _order(vehicle, Request("replace", node, str(folder.resolve())), [descriptor])[1]
    finally:
        os.close(descriptor)


def _order(
    vehicle: Vehicle | BrokenFile, request: Request, descriptors: Sequence[int] = ()
) -> tuple[Mapping[str, object], Aftermath]:
    status = ask(vehicle, SERVICE, request, descriptors)
    return status, Aftermath(**status.pop("outcome"), forgeable=status.get("forgeable", []))


def _audit_recovery(vehicle: Vehicle, vehicle_id: str, result: Recovery) -> None:
    if result.witnesses:
        _audit(vehicle, vehicle_id, Event("recovered", f"from what {', '.join(result.witnesses)} had stored"))
    for node in result.revoked:
        _audit(vehicle, vehicle_id, Event("replaced" if node in result.replaced else "revoked", node=node))


def _audit(vehicle: Vehicle, vehicle_id: str, event: Event) -> None:
    log = AuditLog(store_folder(vehicle, SERVICE) / AUDIT_FILE, vehicle_id)
    log.write(event)
    log.close()
