"""Do the key stores open, and do their keys work?"""

import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dbc.errors import SecocError, some
from dbc.model import SERVICE, Role, Vehicle
from keymgmt.session.needs import needs_of
from keymgmt.session.wallet import Wallet
from keymgmt.storage.folder import (
    COUNTER_FILE,
    STORE_FILE,
    OtherBackendError,
    has_store,
    hsm_settings,
    open_store,
    store_folder,
)
from keymgmt.store import KeyStore, check_same_vehicle
from secoc.runtime.counter_file import CounterFile
from secoc_tools.doctor.finding import Finding


def examine_store(vehicle: Vehicle, owner: str) -> Finding:
    folder, subject = store_folder(vehicle, owner), f"store {owner}"
    provision, quoted = f"secoc provision {shlex.quote(str(vehicle.path))}", shlex.quote(str(folder))
    if not has_store(vehicle, owner):
        return Finding("problem", subject, f"{folder / STORE_FILE} is missing or unreadable", provision)
    if any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())):
        return Finding("problem", subject, "others have access to it", f"chmod -R go-rwx {quoted}")
    role = vehicle.roles.get(owner)
    try:
        with open_store(vehicle, owner, "read") as store:
            if owner != SERVICE:
                check_same_vehicle(_services_vehicle(vehicle), store.contents.vehicle, "it")
            label = f", for the vehicle {store.contents.vehicle}" if store.contents.vehicle else ""
            nodes = [each.name for each in vehicle.session_roles if owner in (SERVICE, each.name)]
            for node in nodes:
                if (device := store.device(node)) is None:
                    return Finding("problem", subject, f"it lacks the device key of {node}", provision)
                device.mac.cmac(b"")
            if role and role.domains and (lacking := _lacking_keys(store, role)):
                text = f"it lacks {lacking} keys, so it cannot start without the key service"
                return Finding("warning", subject, text, provision)
            if owner == SERVICE and vehicle.domains and store.contents.format == 1:
                return Finding("problem", subject, "it has no session keys", provision)
            if role:
                for name in role.imported_keys:
                    store.static(name).cmac(b"")
            if role and role.static_keys:
                CounterFile(folder / COUNTER_FILE, lambda event: None)
    except OtherBackendError as error:
        return Finding("problem", subject, str(error), f"mv {quoted} {quoted}.old && {provision}")
    except SecocError as error:
        mend = provision if "secoc provision" in str(error) else f"ls -l {quoted}"
        return Finding("problem", subject, str(error), mend)
    if (owner == SERVICE or (role and role.static_keys)) and not os.access(folder, os.W_OK):
        return Finding("problem", subject, "it must be writable", f"sudo chown -R {os.getuid()} {quoted}")
    if role and role.domains and not os.access(folder, os.W_OK):
        return Finding(
            "warning",
            subject,
            "it is read-only, so it cannot keep new keys",
            f"sudo chown -R {os.getuid()} {quoted}",
        )
    return Finding("ok", subject, f"opens, and its keys work{label}")


def examine_secret_files(vehicle: Vehicle, owners: Iterable[str]) -> Iterator[Finding]:
    settings = [hsm_settings(vehicle, owner) for owner in owners]
    names = {name for each in settings for name in (each.passphrase_file, each.options.get("pin_file"))}
    for path in sorted(vehicle.resolve(name) for name in names if isinstance(name, str)):
        if path.exists() and path.stat().st_mode & 0o077:
            text = f"others have access to {path}, which opens the keys"
            yield Finding("problem", "passphrase", text, f"chmod 600 {shlex.quote(str(path))}")


def examine_strangers(vehicle: Vehicle, role: Role) -> Iterator[Finding]:
    """Whoever takes over this ECU would get those keys too."""
    own = {store_folder(vehicle, role.name)}
    if role.name == vehicle.key_service.node:
        own.add(store_folder(vehicle, SERVICE))
    stores = vehicle.resolve(vehicle.stores.folder).glob(f"*/{STORE_FILE}")
    if others := sorted({path.parent for path in stores} - own):
        text = (
            f"{role.name} is on a real bus, and has the stores of {some([path.name for path in others])} too"
        )
        yield Finding("problem", "stores", text, shlex.join(["mv", *map(str, others), "A_SAFE_PLACE"]))


def _services_vehicle(vehicle: Vehicle) -> str:
    with suppress(SecocError), open_store(vehicle, SERVICE, "read") as service:
        return service.contents.vehicle
    return ""


def _lacking_keys(store: KeyStore, role: Role) -> int:
    return sum(not need.volatile for need in Wallet(store, role.name, needs_of(role)).lacking())
