"""A live node whose deliveries go to a router: the gateway and the proxy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from dbc.config.load import load_vehicle
from dbc.errors import InputError
from dbc.model import Role, Vehicle
from dbc.routes import Route
from gateway.routing.router import Router, check_fit
from gateway.routing.table import build_table
from gateway.status import ForwarderStatus
from keymgmt.events import Event, Report
from secoc.native.choice import Choice, choose
from secoc.runtime import clock
from secoc.runtime.live_node import Listener, LiveNode

if TYPE_CHECKING:
    from gateway.daemons.doorkeeper import Doorkeeper
    from gateway.daemons.examiner import BackgroundExaminer

Arrange = Callable[[Vehicle], tuple[Role, Sequence[Route]]]


def gateway_routes(vehicle: Vehicle) -> tuple[Role, Sequence[Route]]:
    if not vehicle.gateway.node:
        raise InputError(f"{vehicle.path} names no gateway; set `node` in [gateway]")
    if vehicle.gateway.node not in vehicle.roles:
        raise InputError(f"{vehicle.path} gives the gateway nothing to do; add a [[routes]] table")
    return vehicle.role(vehicle.gateway.node), vehicle.routes + vehicle.time_routes


def _settings(vehicle: Vehicle) -> object:
    """What a daemon reads only as it starts."""
    links = [(b.interface, b.channel, b.options, b.bitrate, b.data_bitrate) for b in vehicle.buses.values()]
    tables = vehicle.key_service, vehicle.gateway, vehicle.stores, vehicle.hsm, vehicle.node_settings
    return links, tables, vehicle.secured


def _open(vehicle: Vehicle, role: Role, listener: Listener, choice: Choice) -> tuple[Router, LiveNode]:
    if choice.cause:
        router = Router(clock.now)
        return router, LiveNode(vehicle, role, listener, route=router.deliver)
    from gateway.daemons.native_router import NativeRouter  # these need the extension
    from secoc.runtime.pumped import PumpedNode

    router = NativeRouter(clock.now)
    return router, PumpedNode(vehicle, role, listener, router.deliver, choice.carried)


class Forwarder:
    def __init__(
        self,
        vehicle: Vehicle,
        arrange: Arrange,
        report: Report,
        data_plane: str | None = None,
        collect: Callable[[Event], bool] = lambda event: False,
    ) -> None:
        """`collect` gives an event to the collector, and is false if that runs elsewhere."""
        self._arrange, self._report, self._collect = arrange, report, collect
        self._doorkeeper: Doorkeeper | None = None
        role, routes = arrange(vehicle)
        self._observed = role.observed
        self._service_failure = ""
        self._choice = choose(vehicle, role, data_plane)
        self._router, self.live = _open(vehicle, role, Listener(lambda *_: None, report), self._choice)
        self.loop = self.live.loop
        try:
            self._router.load(build_table(routes), self.live.station, *self._guard_for(vehicle, routes))
        except InputError:
            self.close()
            raise
        self._report_findings(vehicle, routes)
        self.live.start()

    def reload(self) -> None:
        """Read routes and modes again. If they are bad, raises InputError and keeps the old."""
        vehicle = load_vehicle(self.live.vehicle.path)
        role, routes = self._arrange(vehicle)
        self._check_wire(role)
        table, (examiner, audit) = build_table(routes), self._guard_for(vehicle, routes)

        def switch() -> None:
            station = self.live.station
            check_fit(table, station)
            # The pump runs on between these steps, so neither table may meet the other's looser modes.
            station.observe(self._observed & role.observed)
            self._router.load(table, station, examiner, audit)
            station.observe(role.observed)
            self._observed = role.observed

        self.loop.call(switch).result()
        if self._doorkeeper:
            self._doorkeeper.close_all_but(examiner)
        rest = "; other changes take a restart" if _settings(vehicle) != _settings(self.live.vehicle) else ""
        self._report(Event("reloaded", f"{sum(not route.time_ids for route in routes)} routes{rest}"))
        self._report_findings(vehicle, routes)

    @property
    def ready(self) -> bool:
        return self.loop.call(lambda: self.live.station.ready).result()

    def note_service(self, failure: str) -> None:
        self._service_failure = failure

    def ping(self) -> None:
        """Returns once its thread has answered."""
        self.loop.call(lambda: None).result()

    def status(self) -> ForwarderStatus:
        return self.loop.call(self._status).result()

    def close(self) -> None:
        self.live.close()
        self._router.works.close("the gateway has stopped")
        if self._doorkeeper:
            self._doorkeeper.close()

    def _guard_for(
        self, vehicle: Vehicle, routes: Sequence[Route]
    ) -> tuple[BackgroundExaminer | None, Report]:
        if not any(route.diagnosis for route in routes):
            return None, self._report
        from gateway.daemons.doorkeeper import Doorkeeper  # X.509 takes a while to load

        self._doorkeeper = self._doorkeeper or Doorkeeper(self.live, self._report, self._collect)
        return self._doorkeeper.examiner_for(vehicle), self._doorkeeper.report

    def _status(self) -> ForwarderStatus:
        status = self.live.status()
        for row in status["messages"]:
            message = self.live.vehicle.buses[row["bus"]].messages[row["message"]]
            row["data_plane"], row["data_plane_cause"] = self._choice.plane_of(message)
        plane, cause = self._choice.plane_of()
        return {
            **status,
            "data_plane": plane,
            "data_plane_cause": cause,
            "routes": self._router.status(),
            "diagnostics": self._router.works.status(clock.now()),
            "service_failure": self._service_failure,
        }

    def _report_findings(self, vehicle: Vehicle, routes: Sequence[Route]) -> None:
        """A route that `check` refuses still loads, so that it does not take the others down."""
        places = {route.where for route in routes}
        for problem in vehicle.problems:
            if problem.severity == "finding" and problem.where in places:
                self._report(Event("route_unfit", str(problem)))

    def _check_wire(self, role: Role) -> None:
        """The new routes were checked against the new file, so it must secure the ids that this node does."""
        running = {bus.name: bus.security_ids for bus in self.live.role.buses}
        for bus in role.buses:
            if bus.name in running and bus.security_ids.keys() - running[bus.name]:
                raise InputError(f"{bus.where}: {bus.name} has new secured ids, which takes a restart")
