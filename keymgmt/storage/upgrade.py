"""Take a vehicle from format 1 to format 2.

The stores only gain keys, and vehicle.toml is replaced last. So after a power cut it can be run again.
"""

from contextlib import ExitStack
from pathlib import Path

from dbc.config.load import load_stored_vehicle
from dbc.errors import some
from dbc.files import read_text, write_bytes
from dbc.limits import MAX_TOML_BYTES
from dbc.model import SERVICE
from dbc.planner.upgrade import Upgrade
from keymgmt.storage.folder import BACKUP_SUFFIX, STORE_FILE, Stores, has_store, store_folder
from keymgmt.storage.provision import add_session_keys


def upgrade(path: Path) -> list[str]:
    """Returns what the operator should know."""
    old = load_stored_vehicle(path)
    if old.format > 1:
        return [f"{old.path} has format {old.format} already"]
    result = Upgrade(old, read_text(old.path, MAX_TOML_BYTES))
    new, notes = result.vehicle, result.notes
    expected = [SERVICE, *(role.name for role in new.session_roles)] if new.domains else []
    owners = [owner for owner in expected if has_store(new, owner)]
    with ExitStack() as cleanup:
        stores = Stores(new, owners, cleanup)
        for owner in owners:  # every lock before any change
            stores.locked(owner)
        for owner in owners:
            if stores.opened[owner].contents.format == 1:
                _back_up(store_folder(new, owner) / STORE_FILE, mode=0o600)
        _back_up(old.path, mode=0o666)
        if SERVICE in owners:
            add_session_keys(new, stores)
        write_bytes(old.path, result.text.encode())
    keyed = {owner for owner in owners if stores.opened[owner].holdings.keys}
    if waiting := [node for node in expected[1:] if node not in keyed]:
        notes.append(
            f"these get their keys from the key service, when they next meet it: {some(waiting, 20)}"
        )
    if any(problem.severity == "finding" for problem in new.problems):
        notes.append("it runs, but `secoc check` has findings")
    return [
        *notes,
        f"{old.path} has format 2; keep the files that end in {BACKUP_SUFFIX}, for old recordings",
    ]


def _back_up(path: Path, mode: int) -> None:
    write_bytes(path.with_name(path.name + BACKUP_SUFFIX), path.read_bytes(), mode)
