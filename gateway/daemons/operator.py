"""An operator's orders: to the key service if it is running, and else straight to its store."""

from pathlib import Path
from typing import Any

from dbc.errors import InputError, spelled, suggest
from dbc.model import Vehicle
from gateway.daemons.audit import AUDIT_FILE, AuditLog
from gateway.daemons.control import NotRunningError, Request, ask
from keymgmt.events import Event
from keymgmt.storage.provision import replace_device
from keymgmt.store import SERVICE, KeyStore, store_folder


def session_node(vehicle: Vehicle, node: str) -> str:
    names = [role.name for role in vehicle.session_roles]
    if name := spelled(node, names):
        return name
    hint = suggest(node, names) or "; static keys come from `secoc provision` and `secoc keys import`"
    raise InputError(f"no node {node!r} uses session keys{hint}")


def revoke(vehicle: Vehicle, node: str) -> dict[str, Any]:
    """Returns the service's status, if it is running."""
    name = session_node(vehicle, node)
    try:
        return dict(ask(vehicle, SERVICE, Request("revoke", name)))
    except NotRunningError:
        with KeyStore.open(vehicle, SERVICE) as store:
            store.revoke(name)
            _audit(vehicle, Event("revoked", node=name))
        return {}


def replace(vehicle: Vehicle, node: str, folder: Path | None) -> None:
    name = session_node(vehicle, node)
    try:
        ask(vehicle, SERVICE, Request("replace", name, str(folder.resolve()) if folder else None))
    except NotRunningError:
        with KeyStore.open(vehicle, SERVICE) as store:
            replace_device(vehicle, store, name, folder)
            _audit(vehicle, Event("replaced", node=name))


def _audit(vehicle: Vehicle, event: Event) -> None:
    log = AuditLog(store_folder(vehicle, SERVICE) / AUDIT_FILE)
    log.write(event)
    log.close()
