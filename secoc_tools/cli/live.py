"""dump, send, top"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import click
import msgspec

from dbc.errors import InputError, SecocError
from dbc.frames import EXTENDED, frame_text, id_text
from dbc.message import Message
from dbc.model import SERVICE, Role, Vehicle
from gateway.daemons.control import GATEWAY, BrokenFile, NotRunningError, Request, ask
from gateway.status import ForwarderStatus
from keymgmt.events import Event
from keymgmt.storage.folder import has_store
from secoc.core.freshness import SendError
from secoc.links.link import Frame
from secoc.runtime import clock
from secoc.runtime.event_log import EventLog
from secoc.runtime.live_node import JOIN_TIMEOUT_S, Listener, LiveNode
from secoc.runtime.mailbox import Mailbox
from secoc_tools.cli.common import (
    SECONDS,
    bus_named,
    frame_argument,
    json_option,
    node_option,
    note,
    number_or_label,
    print_json,
    running_vehicle_argument,
    say,
    vehicle_argument,
)

_QUEUED_LINES = 65_536
_DEAF = Listener(lambda *_: None, lambda event: None)
_timeout_option = click.option(
    "--timeout", type=SECONDS, default=JOIN_TIMEOUT_S, metavar="SECONDS", help="How long to wait for keys."
)


@contextmanager
def _running(
    vehicle: Vehicle, node: str, listener: Listener, timeout: float, *, wary: bool = False
) -> Iterator[LiveNode]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    live = LiveNode(vehicle, vehicle.role(node), listener)
    try:
        live.loop.start()
        live.wait_until_ready(timeout, wary=wary)
        yield live
    finally:
        live.close()


@click.command()
@vehicle_argument
@node_option
@click.option("--bus", help="Only this bus.")
@click.option("-s", "--signals", is_flag=True, help="Add each message's name, status and signals.")
@click.option("-n", "--count", type=click.IntRange(1), metavar="N", help="Stop after so many frames.")
@click.option("--json", "as_json", is_flag=True, help="One JSON object a line, with signals.")
@_timeout_option
def dump(
    vehicle: Vehicle,
    node: str,
    bus: str | None,
    signals: bool,
    count: int | None,
    as_json: bool,
    timeout: float,
) -> None:
    """Print what a node receives, like `candump -L`. Rejections go to stderr.

    \b
    Example:
      secoc dump vehicle/vehicle.toml --node Brake --signals
    """
    only, arrived = bus and bus_named(vehicle, bus).name, threading.Event()
    lines: Mailbox[Any] = Mailbox(_QUEUED_LINES, arrived.set)
    log = EventLog(lines.put)
    listener = Listener(
        lambda *delivery: lines.put((clock.wall_time_of(delivery[-1]), *delivery[:-1])), log.report
    )
    with _running(vehicle, node, listener, timeout) as live:
        note(f"Listening as {live.role.name} on {', '.join(each.name for each in live.role.buses)}.")
        with suppress(KeyboardInterrupt), _until_the_reader_leaves():
            while count != 0:
                arrived.wait(1)
                arrived.clear()
                log.flush()
                live.check()
                for line in lines.take(1024):
                    if isinstance(line, Event):
                        note(line)
                    elif only in (None, line[1]) and count != 0 and _is_shown(line[2], signals or as_json):
                        say(_dump_line(vehicle, signals, as_json, *line))
                        count = count and count - 1
        rows = live.loop.call(live.status).result()["messages"]
    rejected = sum(sum(row.get("rejected", {}).values()) for row in rows)
    unprinted = f"; {lines.dropped:,} not printed in time" if lines.dropped else ""
    note(f"{sum(row.get('verified', 0) for row in rows):,} verified, {rejected:,} rejected{unprinted}")


@contextmanager
def _until_the_reader_leaves() -> Iterator[None]:
    """A dump has no end of its own, so `| head` is a way to end it."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _is_shown(message: Message | None, by_name: bool) -> bool:
    """A container as its frame, or else as its PDUs."""
    return not (message and (message.container if by_name else message.within))


def _dump_line(
    vehicle: Vehicle,
    signals: bool,
    as_json: bool,
    stamp: float,
    bus: str,
    message: Message | None,
    can_id: int,
    data: bytes,
    flags: int,
    status: str,
) -> str:
    values = message.decode(data) if message and (signals or as_json) else {}
    if as_json:
        fields = {"time": stamp, "bus": bus, "id": id_text(can_id), "data": data.hex(), "status": status}
        return json.dumps(fields | {"name": message and message.name, "signals": values}, default=str)
    line = f"({stamp:.6f}) {vehicle.buses[bus].channel} {frame_text(can_id, data, flags)}"
    shown = (
        f"{name}={value:.10g}" if isinstance(value, int | float) else f"{name}={str(value)!r}"
        for name, value in values.items()
    )
    return " ".join((line, "", message.name if message else "-", status, *shown)) if signals else line


@click.command()
@vehicle_argument
@click.argument("frame")
@click.argument("values", nargs=-1, metavar="[SIGNAL=VALUE]...")
@node_option
@click.option("--bus", help="Needed where the node could send it on several.")
@click.option("-n", "--count", type=click.IntRange(1), default=1, metavar="N", help="Send it so many times.")
@click.option("--every", type=SECONDS, default=0.1, metavar="SECONDS", help="With --count.")
@_timeout_option
def send(
    vehicle: Vehicle,
    frame: str,
    values: Sequence[str],
    node: str,
    bus: str | None,
    count: int,
    every: float,
    timeout: float,
) -> None:
    """Secure and send a frame, written as for cansend or by message and signals.

    \b
    Examples:
      secoc send vehicle/vehicle.toml --node Cruise 080#E8030100
      secoc send vehicle/vehicle.toml --node Cruise BrakeRequest Deceleration=1 Mode=Comfort
    """
    role, bus = vehicle.role(node), bus and bus_named(vehicle, bus).name
    name, parsed = _frame_to_send(role, bus, frame, values)
    built = None if "#" in frame else role.message(frame, bus)
    deadline = time.monotonic() + timeout
    with _running(vehicle, node, _DEAF, timeout, wary=True) as live:
        _wait_for_current_keys(live, deadline)
        deadline = time.monotonic() + timeout
        while count:
            try:
                live.hand_over(name, parsed, member=built and built.as_member, built=built).result()
                count, deadline = count - 1, time.monotonic() + timeout
                time.sleep(every if count else 0)
            except SendError as error:
                if error.reason not in ("no_sync", "queue_full") or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


def _wait_for_current_keys(live: LiveNode, deadline: float) -> None:
    """A service that has answered may have newer keys, however slow it is."""
    membership = live.station.membership
    if not membership or live.role.only_observes:
        return
    while membership.agent.service_heard and not membership.agent.served:
        live.check()
        if time.monotonic() > deadline:
            raise SecocError(
                f"the key service has not confirmed the keys of {live.role.name}; see `secoc keys status`"
            )
        live.loop.call(membership.keep_asking).result()
        time.sleep(0.01)


def _frame_to_send(role: Role, bus: str | None, frame: str, values: Sequence[str]) -> tuple[str, Frame]:
    if "#" not in frame:
        message = role.message(frame, bus)
        signals = {name: number_or_label(text) for name, _, text in (pair.partition("=") for pair in values)}
        return message.bus, (message.id, message.encode(signals), message.flags)
    if values:
        raise click.UsageError("signals go with a message's name, not with a frame")
    parsed = frame_argument(frame, lambda can_id: any(b.message_at(can_id) in role.sends for b in role.buses))
    buses = [each.name for each in role.buses if bus in (None, each.name)]
    meant = [each.message_at(parsed[0]) or each.message_at(parsed[0] ^ EXTENDED) for each in role.buses]
    own = [message.bus for message in role.sends if message.bus in buses and message in meant]
    if len(own or buses) != 1:
        raise InputError(f"give --bus with one of {', '.join(each.name for each in role.buses)}")
    return (own or buses)[0], parsed


@click.command()
@running_vehicle_argument
@click.option("--node", help="[default: the gateway if it runs here, else the first monitor, else none]")
@click.option("--once", is_flag=True, help="Print one second's view and exit.")
@json_option
@_timeout_option
def top(vehicle: Vehicle | BrokenFile, node: str | None, once: bool, as_json: bool, timeout: float) -> None:
    """Watch messages, routes and keys, live.

    It asks the node's daemon if that runs on this host, and otherwise joins as the node. It also shows the
    key service, if that runs here.

    \b
    Example:
      secoc top vehicle/vehicle.toml
    """
    from rich.console import Group, RenderableType
    from rich.live import Live

    from secoc_tools.report import terminal
    from secoc_tools.report.status import node_status, service_status

    console = terminal.console()
    with ExitStack() as cleanup, suppress(KeyboardInterrupt):
        read = _status_source(vehicle, node, timeout, cleanup)
        once = once or as_json or not console.is_terminal
        live = None if once else cleanup.enter_context(Live(console=console, screen=True, auto_refresh=False))
        earlier, earlier_at = read and read(), time.monotonic()
        while True:
            time.sleep(1)
            status, now = read and read(), time.monotonic()
            result: dict[str, object] = dict(status or {})
            parts: list[RenderableType] = (
                [node_status(status, earlier, now - earlier_at)] if status and earlier else []
            )
            with suppress(SecocError) if read else nullcontext():
                result["key_service"] = service = ask(vehicle, SERVICE, Request("status"))
                parts[:0] = service_status(service), ""
            view = Group(*parts)
            if live is None:
                return print_json(result) if as_json else console.print(view)
            live.update(view, refresh=True)
            earlier, earlier_at = status, now


def _status_source(
    vehicle: Vehicle | BrokenFile, node: str | None, timeout: float, cleanup: ExitStack
) -> Callable[[], ForwarderStatus] | None:
    """None if there is only a key service to ask."""
    if isinstance(vehicle, BrokenFile):
        only_service = not node and not _answers(vehicle, GATEWAY) and _answers(vehicle, SERVICE)
        return None if only_service else partial(_status_of, vehicle, node or GATEWAY)
    daemon = vehicle.role(node).name if node else vehicle.gateway.node
    if daemon and _answers(vehicle, daemon):
        return partial(_status_of, vehicle, daemon)
    monitor = next(iter(vehicle.key_service.monitors), None)
    if not (node or (monitor and has_store(vehicle, monitor))) and _answers(vehicle, SERVICE):
        return None
    if (node := node or monitor) is None:
        raise InputError("no daemon runs here; give --node, or name `monitors` in [key_service]")
    live = cleanup.enter_context(_running(vehicle, node, _DEAF, timeout))
    return lambda: ForwarderStatus(
        **live.loop.call(live.status).result(),
        data_plane="",
        data_plane_cause="",
        routes=[],
        diagnostics=[],
        service_failure="",
    )


def _answers(vehicle: Vehicle | BrokenFile, daemon: str) -> bool:
    with suppress(NotRunningError):
        ask(vehicle, daemon, Request("status"))
        return True
    return False


def _status_of(vehicle: Vehicle | BrokenFile, daemon: str) -> ForwarderStatus:
    try:
        return msgspec.convert(ask(vehicle, daemon, Request("status")), ForwarderStatus)
    except msgspec.ValidationError:
        raise SecocError(f"the daemon of {daemon} runs another version of secoc; restart it") from None
