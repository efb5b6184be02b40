"""keyserver, gateway, proxy, bus"""

import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click

from dbc.errors import InputError
from dbc.model import Role, Vehicle
from dbc.routes import Route
from gateway.daemons.daemon import DEFAULT_METRICS, Daemon, Options
from gateway.daemons.forwarder import gateway_routes
from gateway.routing.proxy import proxy_routes
from secoc.links.hub import Hub
from secoc.runtime.paths import hub_path
from secoc_tools.cli.common import FILE, data_plane_option, node_option, note, vehicle_argument


def _address(_: object, __: object, text: str | None) -> tuple[str, int] | None:
    if text is None or text == "off":
        return DEFAULT_METRICS if text is None else None
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and int(port) < 65_536):
        raise click.BadParameter("it takes PORT, HOST:PORT or off")
    return host.strip("[]") or DEFAULT_METRICS[0], int(port)


def _daemon_options(command: Any) -> Any:
    default = ":".join(map(str, DEFAULT_METRICS))
    command = click.option(
        "--heartbeat", type=FILE, help="A file to touch twice a second while all is well."
    )(command)
    command = click.option("--json", is_flag=True, help="Log events as JSON lines.")(command)
    metrics = click.option(
        "--metrics",
        metavar="[HOST:]PORT|off",
        callback=_address,
        help=f"For Prometheus.  [default: {default}]",
    )
    return vehicle_argument(metrics(command))


@click.command()
@_daemon_options
def keyserver(vehicle: Vehicle, **options: Any) -> None:
    """Run the key service.

    Where only suppliers' ECUs use a static sync, it sends that sync too.

    \b
    Example:
      secoc keyserver vehicle/vehicle.toml
    """
    node = vehicle.key_service.node
    role = vehicle.roles.get(node or "")
    only_syncs = role and role.pool_keys and not (role.sends or role.receives or node == vehicle.gateway.node)
    arrange = (lambda current: (current.role(node), ())) if only_syncs and node else None
    Daemon(vehicle, Options(**options), arrange, key_service=True).run()


@click.command()
@_daemon_options
@data_plane_option
@click.option("--no-key-service", is_flag=True, help="Leave the key service to `secoc keyserver`.")
def gateway(vehicle: Vehicle, no_key_service: bool, **options: Any) -> None:
    """Run the routes, and the key service if the gateway is its node.

    SIGHUP reloads routes and modes.

    \b
    Example:
      secoc gateway vehicle/vehicle.toml --metrics 9464
    """
    hosts = (
        bool(vehicle.has_key_service)
        and vehicle.key_service.node == vehicle.gateway.node
        and not no_key_service
    )
    Daemon(vehicle, Options(**options), gateway_routes, key_service=hosts).run()


@click.command()
@_daemon_options
@data_plane_option
@node_option
@click.option(
    "--plain", multiple=True, required=True, metavar="[BUS=]CHANNEL", help="The plain side of a bus."
)
@click.option("--plain-interface", help="[default: socketcan, or softcan beside a softcan bus]")
def proxy(
    vehicle: Vehicle, node: str, plain: Sequence[str], plain_interface: str | None, **options: Any
) -> None:
    """Secure unchanged programs: they use a plain local bus, and never hold a key.

    \b
    Example:
      secoc proxy vehicle/vehicle.toml --node Brake --plain vcan0
    """

    def arrange(current: Vehicle) -> tuple[Role, Sequence[Route]]:
        role, channels = current.role(node), {}
        for bus, _, channel in (pair.rpartition("=") for pair in plain):
            if not bus and len(role.buses) > 1:
                raise InputError(
                    f"{role.name} is on several buses; write --plain {role.buses[0].name}={channel}"
                )
            channels[bus or role.buses[0].name] = channel
        return proxy_routes(current, role, channels, plain_interface)

    Daemon(vehicle, Options(**options), arrange, key_service=False).run()


@click.command()
def bus() -> None:
    """Run the softcan hub, which serves every channel of every vehicle.

    Without it, the first program to use softcan is the hub, and frames are lost for a moment when
    that program ends. SECOC_SOFTCAN names another socket.

    \b
    Example:
      secoc bus
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with suppress(KeyboardInterrupt):
        try:
            hub = Hub(hub_path())
        except BlockingIOError:
            note(f"Another program is the hub at {hub_path()}; waiting to take over.")
            hub = Hub(hub_path(), wait=True)
        note(f"The softcan hub is listening at {hub_path()}.")
        hub.serve()
