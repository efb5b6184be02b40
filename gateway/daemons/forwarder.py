"""A live node whose deliveries go to a router: the gateway and the proxy."""

from collections.abc import Callable, Sequence
from typing import Any

from dbc.config.load import load_vehicle
from dbc.errors import InputError
from dbc.model import Role, Route, Vehicle
from gateway.routing.router import Router
from keymgmt.events import Event, Report
from secoc.runtime.run import Listener, Run

Arrange = Callable[[Vehicle], tuple[Role, Sequence[Route]]]


def gateway_routes(vehicle: Vehicle) -> tuple[Role, Sequence[Route]]:
    if not vehicle.gateway.node:
        raise InputError(f"{vehicle.path} names no gateway; set `node` in [gateway]")
    if vehicle.gateway.node not in vehicle.roles:
        raise InputError(f"{vehicle.path} gives the gateway nothing to do; add a [[routes]] table")
    return vehicle.role(vehicle.gateway.node), vehicle.routes


def _settings(vehicle: Vehicle) -> object:
    """What a daemon reads only as it starts."""
    links = [(b.interface, b.channel, b.options, b.bitrate, b.data_bitrate) for b in vehicle.buses.values()]
    tables = vehicle.key_service, vehicle.gateway, vehicle.stores, vehicle.hsm, vehicle.node_settings
    return links, tables, vehicle.secured


class Forwarder:
    def __init__(self, vehicle: Vehicle, arrange: Arrange, report: Report) -> None:
        self._arrange, self._report = arrange, report
        role, routes = arrange(vehicle)
        self.run = Run(vehicle, role, Listener(lambda *_: None, report), daemon=True)
        self.loop = self.run.loop
        self._router = Router(self.run.station, self.loop.timers.clock)
        self._router.load(routes)
        self.loop.start()

    def reload(self) -> None:
        """Read routes and modes again. If they are bad, raises InputError and keeps the old."""
        vehicle = load_vehicle(self.run.vehicle.path)
        role, routes = self._arrange(vehicle)
        self._check_wire(role)

        def switch() -> None:
            self._router.load(routes)
            for message in role.receives:
                if receiver := self.run.station.receivers.get(message):
                    receiver.verifier.observe = message.observe

        self.loop.call(switch).result()
        waiting = _settings(vehicle) != _settings(self.run.vehicle)
        self._report(Event("reloaded", f"{len(routes)} routes" + "; other changes take a restart" * waiting))

    def status(self) -> dict[str, Any]:
        return self.loop.call(lambda: self.run.status() | {"routes": self._router.status()}).result()

    def close(self) -> None:
        self.run.close()

    def _check_wire(self, role: Role) -> None:
        """The new routes were checked against the new file, so it must secure the ids that this run does."""
        running = {bus.name: bus.security_ids for bus in self.run.role.buses}
        for bus in role.buses:
            if bus.name in running and bus.security_ids.keys() - running[bus.name]:
                raise InputError(f"{bus.where}: {bus.name} has new secured ids, which takes a restart")
