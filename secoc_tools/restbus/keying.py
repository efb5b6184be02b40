"""Where a bench gets its keys, its counters and its key service."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import cache
from typing import Literal, NamedTuple

from dbc.errors import InputError
from dbc.message import MULTIPLE, NONE
from dbc.model import SERVICE, Role, Vehicle
from gateway.daemons.control import ControlServer, NotRunningError, Request, alias_path, ask, socket_path
from gateway.daemons.hosted_service import HostedService
from keymgmt.events import Report
from keymgmt.hsm import Key
from keymgmt.session.static_keys import in_software, values_of
from keymgmt.storage import envelope
from keymgmt.storage.folder import COUNTER_FILE, has_store, make_folder, open_store, store_folder
from keymgmt.storage.provision import store_owners
from keymgmt.store import KeyStore
from secoc.core.counters import CounterStore
from secoc.runtime.counter_file import CounterFile
from secoc_tools.suppliers.known_keys import under_test_keys

KeyChoice = Literal["stored", "test"] | None


class NodeKeys(NamedTuple):
    store: KeyStore | None
    static: Callable[[str], Key]
    counters: CounterStore


def with_chosen_keys(vehicle: Vehicle, choice: KeyChoice) -> Vehicle:
    """On softcan it takes the stores, unless it is told otherwise."""
    real = [bus for bus in vehicle.buses.values() if bus.interface != "softcan"]
    if choice is None and real:
        raise InputError(
            f"{real[0].name} is on {real[0].interface}, where these frames could command a real vehicle; "
            "give --test-keys for an ECU with the keys of its kit, or --stored-keys if you are sure"
        )
    if choice == "test":
        return under_test_keys(vehicle)
    if not any(has_store(vehicle, owner) for owner in store_owners(vehicle)) and store_owners(vehicle):
        raise InputError(f"{vehicle.path} has no stores; run `secoc provision`, or give --test-keys")
    return vehicle


def keys_of(vehicle: Vehicle, role: Role, report: Report, cleanup: ExitStack) -> NodeKeys:
    """A supplier's ECU has no store, so its stand-in reads the service's."""
    store = cleanup.enter_context(open_store(vehicle, role.name)) if role.has_store else None
    opened = cache(in_software)  # a station takes another handle for another key

    def static(name: str) -> Key:
        if store and name in role.imported_keys:
            return store.static(name)
        with open_store(vehicle, SERVICE, "read") as service:
            return opened(values_of(service, name)[0])

    # Followers of a sync would cost a write every few seconds, and a master makes each run's periods new.
    is_master = any(bus.sync and bus.sync.master == role.name for bus in role.buses)
    if not (
        is_master or any(message.key and message.scheme not in (MULTIPLE, NONE) for message in role.sends)
    ):
        return NodeKeys(store, static, CounterStore())
    path = store_folder(vehicle, role.name) / COUNTER_FILE
    if not (store or path.exists()):
        make_folder(path.parent)
        envelope.write(path, {})
    return NodeKeys(store, static, CounterFile(path, report))


def host_service(vehicle: Vehicle, report: Report, cleanup: ExitStack) -> None:
    """Unless it runs already. The `keys` commands then reach it as they would a daemon."""
    with suppress(NotRunningError):
        ask(vehicle, SERVICE, Request("status"))
        return
    service = cleanup.enter_context(closing(HostedService(vehicle, report)))
    aliases = [alias_path(vehicle.path, SERVICE)]
    cleanup.callback(ControlServer(socket_path(vehicle, SERVICE), aliases, service.command).close)
