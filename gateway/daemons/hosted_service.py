"""The key service inside a daemon: the operator's commands, and taking new files without a restart."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from dbc.config.load import load_vehicle
from dbc.errors import InputError, SecocError
from dbc.model import SERVICE, Vehicle
from dbc.version import version_of
from gateway.daemons.collector import Collector
from gateway.daemons.control import Request
from gateway.daemons.keyserver import KeyServer, check_needed
from gateway.daemons.operator import outcome, recover_store, session_node
from gateway.status import ServiceStatus
from keymgmt.events import Event, Report
from keymgmt.storage.folder import hsm_settings, open_store, store_folder
from keymgmt.storage.recovery import Recovery


class HostedService:
    """Any thread may call it."""

    def __init__(self, vehicle: Vehicle, report: Report) -> None:
        self._vehicle, self._outer_report = vehicle, report
        check_needed(vehicle)
        with ExitStack() as cleanup:
            self._store = cleanup.enter_context(open_store(vehicle, SERVICE))  # and so locked, throughout
            self.collector = Collector(vehicle, self.vehicle_id, report)
            cleanup.callback(self.collector.close)
            self._server = KeyServer(vehicle, self._report, store=self._store)
            cleanup.pop_all()
        self._lock = threading.RLock()  # held while one server gives way to the next

    @property
    def vehicle_id(self) -> str:
        return self._store.contents.vehicle

    def status(self) -> ServiceStatus:
        with self._lock:
            return {**self._server.status(), **self.collector.status()}

    def ping(self) -> None:
        """Returns once its thread has answered."""
        with self._lock:
            self._server.loop.call(lambda: None).result()

    def reload(self) -> None:
        """Serve the files as they are now. If they are unusable, raises SecocError and serves the old.

        Nodes lose nothing when the service starts again, so that is all that it takes.
        """
        with self._lock:
            old, new = self._vehicle, load_vehicle(self._vehicle.path)
            if _host_settings(new, old) != _host_settings(old, new):
                raise InputError(
                    f"{new.path}: another store, HSM, entropy source, channel or collector takes a restart"
                )
            if new == old:
                return
            self._server.close()
            try:
                self._server, self._vehicle = KeyServer(new, self._report, store=self._store), new
            except Exception:
                self._server = KeyServer(old, self._report, store=self._store)
                raise
            self.collector.vehicle = new
            self._report(Event("reloaded", f"the key service has version {version_of(new)}"))

    def command(self, request: Request, opened: Path | None) -> Any:
        with self._lock:
            if request.command == "rotate":
                self._server.rotate(force=request.force, static=request.static)
            elif request.command == "loaded":
                self._server.note_load(request.node, request.she)
            elif request.command == "finish":
                self._server.finish_update(force=request.force)
            elif request.command == "reload":
                self.reload()
            elif request.command == "recover":
                return {"recovery": self._recover(request.nodes)._asdict()}
            elif request.command != "status":
                return self._command_about_node(request, opened)
            return self.status()

    def close(self) -> None:
        with self._lock, self._store, closing(self.collector):
            self._server.close()

    def _report(self, event: Event) -> None:
        if event.kind == "reported":
            self.collector.take(event)
        self._outer_report(event)

    def _recover(self, named: Sequence[str]) -> Recovery:
        heard = self._server.testimonies()
        self._server.close()
        try:
            return recover_store(self._vehicle, self._store, heard, named)
        finally:
            self._server = KeyServer(self._vehicle, self._report, store=self._store)

    def _command_about_node(self, request: Request, opened: Path | None) -> Any:
        server, vehicle = self._server, self._vehicle
        node = session_node(vehicle, request.node, server.removable if request.command == "revoke" else ())
        if request.command == "revoke":
            server.revoke(node)
        elif request.command == "admit":
            if node in vehicle.shes:
                raise InputError(f"{node} has a stock stack, which cannot enrol; use `secoc keys load`")
            server.admit(node, request.seconds)
        else:
            named = Path(request.folder) if request.folder else store_folder(vehicle, node)
            try:
                server.replace(node, opened or named)
            except SecocError as error:
                raise type(error)(str(error).replace(str(opened or named), str(named))) from None
        store, warnings, _ = outcome(vehicle, self._store, node, request.command)  # the status has the rest
        return {**server.status(), "outcome": {"store": store, "warnings": warnings}}


def _host_settings(vehicle: Vehicle, other: Vehicle) -> object:
    """A mistake in these could show only later, and would then stop a gateway too."""
    links = {name: (bus.interface, bus.channel) for name, bus in vehicle.buses.items() if name in other.buses}
    service = vehicle.key_service
    entropy = (
        service.entropy,
        service.entropy_bits_per_byte,
        service.entropy_stall_s,
        service.on_entropy_failure,
    )
    return (
        store_folder(vehicle, SERVICE).resolve(),
        hsm_settings(vehicle, SERVICE),
        entropy,
        links,
        vehicle.collector,
    )
