"""kit, restbus, test-ecu"""

import runpy
import shlex
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dbc.database import Signal
from dbc.errors import InputError, SecocError, spelled, suggest
from dbc.files import write_bytes
from dbc.message import Message, Secured
from dbc.model import Vehicle
from secoc.runtime.event_log import EventLog
from secoc_tools.cli.common import (
    FILE,
    SECONDS,
    bus_named,
    finish,
    note,
    number_or_label,
    say,
    vehicle_argument,
)
from secoc_tools.cli.outputs import check_output

if TYPE_CHECKING:
    from secoc_tools.ecu_test.probes import Probe
    from secoc_tools.restbus import Restbus

_MAX_LINE_CHARS = 65_536
_WORTH_SAYING = ("rejected", "link_down", "store_failed", "hsm_failed", "sync_failed", "joined", "she_loaded")


def _key_options(command: Any) -> Any:
    stored = click.option(
        "--stored-keys", "keys", flag_value="stored", help="Use the stores, also off softcan."
    )
    test = click.option("--test-keys", "keys", flag_value="test", help="Use the test keys of the kit.")
    return stored(test(command))


@click.command()
@vehicle_argument
@click.option("--node", required=True, help="The ECU that the supplier builds.")
@click.option("-o", "--output", required=True, type=FILE, metavar="DIR")
def kit(vehicle: Vehicle, node: str, output: Path) -> None:
    """Write what a supplier needs for one ECU: its files, a specification and vectors. It holds no secret.

    \b
    Example:
      secoc kit vehicle/vehicle.toml --node Brake -o brake-kit
    """
    from secoc_tools.suppliers.kit import write_kit

    write_kit(vehicle, vehicle.role(node), output)
    say(f"Wrote the kit to {output}. Its SPECIFICATION.md says what each file is for.")


@click.command()
@vehicle_argument
@click.option("--except", "left_out", multiple=True, metavar="NODE", help="An ECU on the bench; repeatable.")
@click.option("--bus", "buses", multiple=True, help="Open only this bus; repeatable.")
@_key_options
def restbus(vehicle: Vehicle, left_out: Sequence[str], buses: Sequence[str], keys: Any) -> None:
    """Run every other node, with the syncs and the key service, until it is interrupted.

    Each line of its input sets signals: MESSAGE SIGNAL=VALUE...

    \b
    Example:
      secoc restbus vehicle/vehicle.toml --except Brake
    """
    from secoc_tools.restbus import Restbus

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    names = [name.strip() for each in left_out for name in each.split(",")]
    opened = [bus_named(vehicle, name).name for name in buses] or None
    log = EventLog(note)

    def report(event: Any) -> None:
        if event.kind in _WORTH_SAYING:
            log.report(event)

    with (
        suppress(KeyboardInterrupt),
        Restbus(vehicle, names, keys=keys or None, buses=opened, on_event=report) as bench,
    ):
        cyclic = sum(bool(message.cycle_ms) for message in bench.programs)
        note(f"Running {len(bench.programs)} messages, {cyclic} of them cyclic.")
        threading.Thread(target=_obey_input, args=(bench,), daemon=True).start()
        while True:
            with suppress(TimeoutError):
                bench.loop.ended.exception(0.5)
            bench.check()
            log.flush()


def _obey_input(bench: "Restbus") -> None:
    with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as lines:
        for number, line in enumerate(iter(partial(lines.readline, _MAX_LINE_CHARS), ""), 1):
            try:
                if words := shlex.split(line, comments=True):
                    pairs = (word.partition("=") for word in words[1:])
                    bench.set(words[0], {name: number_or_label(text) for name, _, text in pairs})
            except (SecocError, ValueError) as error:
                note(f"secoc: line {number} of the input: {error}")


@click.command("test-ecu")
@vehicle_argument
@click.option("--node", required=True, help="The ECU under test, which must be running.")
@click.option("--echo", metavar="IN.SIGNAL=OUT.SIGNAL", help="It copies that signal into this one.")
@click.option("--counter", metavar="IN=DID", help="Or this UDS value changes with each frame that it takes.")
@click.option(
    "--probe", "function", metavar="IN=FILE:FUNCTION", help="Or this Python function's result does."
)
@click.option("--power-cycle", metavar="COMMAND", help="A shell command that cuts its power and restores it.")
@click.option("--boot-seconds", type=SECONDS, default=2, help="How long it may take to start after that.")
@click.option("--timeout", type=SECONDS, default=10, metavar="SECONDS", help="How long to wait for the ECU.")
@click.option("--junit", type=FILE, help="Write the results as JUnit XML.")
@click.option("--html", type=FILE, help="Write a report with each test's frames.")
@_key_options
def test_ecu(
    vehicle: Vehicle,
    node: str,
    power_cycle: str | None,
    boot_seconds: float,
    timeout: float,
    junit: Path | None,
    html: Path | None,
    keys: Any,
    **probes: str | None,
) -> None:
    """Test a live ECU on a bench of all other nodes. Exits 1 if a test fails.

    \b
    Example:
      secoc test-ecu vehicle/vehicle.toml --node Brake \\
        --echo BrakeRequest.Deceleration=BrakeStatus.Pressure --junit brake.xml
    """
    from rich.progress import Progress

    from secoc_tools.ecu_test import reports
    from secoc_tools.ecu_test.campaign import TESTS, Campaign, Result
    from secoc_tools.ecu_test.own_frames import OwnFrames
    from secoc_tools.ecu_test.rig import Rig
    from secoc_tools.report import terminal
    from secoc_tools.restbus import Restbus

    role, results = vehicle.role(node), list[Result]()
    for path in filter(None, (junit, html)):
        check_output(path, vehicle)
    own = OwnFrames(role.name)
    bench = Restbus(vehicle, role.name, keys=keys or None, buses=[bus.name for bus in role.buses], plane=own)
    make_probe = _probe_of(bench, role.name, **probes)
    for path in filter(None, (junit, html)):  # so that an earlier run's results cannot pass for this one's
        write_bytes(path, b"")
    console = terminal.console()
    with bench, Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        probe, bar = make_probe(), progress.add_task("Testing", total=TESTS)
        for result in Campaign(Rig(bench, probe, timeout), own, power_cycle, boot_seconds).results():
            is_news = not results or result.text != results[-1].text
            results.append(result)
            console.print(terminal.verdict_line(result.verdict, result.title, result.text * is_news))
            progress.advance(bar)
    if junit:
        write_bytes(junit, reports.as_junit(role.name, results))
    if html:
        write_bytes(html, reports.as_page(role.name, probe.message.name, results))
    say(reports.summary(results))
    finish(all(result.verdict != "failed" for result in results))


def _probe_of(
    bench: "Restbus", node: str, echo: str | None, counter: str | None, function: str | None
) -> Callable[[], "Probe"]:
    """Its mistakes are named before the bench starts. Call the result once it runs."""
    from secoc_tools.ecu_test.probes import CountProbe, EchoProbe, is_steerable
    from secoc_tools.suppliers.uds_client import UdsClient, ids_of

    if len(given := [each for each in (echo, counter, function) if each]) != 1 or "=" not in given[0]:
        raise click.UsageError(
            "give one of --echo IN.SIGNAL=OUT.SIGNAL, --counter IN=DID and --probe IN=FILE:FUNCTION"
        )
    near, _, far = map(str.strip, given[0].partition("="))
    received = bench.vehicle.roles[node].receives
    message = bench.message(near.rpartition(".")[0] or near if echo else near, received.__contains__)
    if not isinstance(message, Secured) or message not in received or message.container:
        hint = (
            f"name one of {', '.join(each.name for each in received[:8])}" if received else "it receives none"
        )
        raise InputError(f"{message.name} is no secured message that {node} receives; {hint}")
    if message.forwarded or message.carrier == "j1939" or node in message.senders:
        raise InputError(
            f"{message.name} is forwarded, goes by J1939's transport, or is also its own; name another"
        )
    if echo:
        out = bench.message(far.rpartition(".")[0] or far, lambda each: node in each.senders)
        if node not in out.senders:
            raise InputError(f"{out.name} is not sent by {node}; name a message that is")
        if not is_steerable(message, source := _signal_of(message, near)):
            raise InputError(
                f"{source.name} is a selector, or lies outside the secured area; name another signal"
            )
        return partial(EchoProbe, message, source, out, _signal_of(out, far))
    if function:
        return partial(CountProbe, message, _function_at(far))
    ids, request = ids_of(bench.vehicle, node), b"\x22" + _identifier(far)

    def connect() -> CountProbe:
        client = bench.loop.call(
            lambda: UdsClient(bench.loop, bench.boards[message.bus].new_port(always=True), ids)
        ).result()
        return CountProbe(message, partial(client.ask, request))

    return connect


def _signal_of(message: Message, written: str) -> Signal:
    signals, name = message.definition.signals, written.rpartition(".")[2]
    if (known := spelled(name, signals)) is None:
        raise InputError(f"{message.name} has no signal {name!r}{suggest(name, signals)}")
    return signals[known]


def _identifier(text: str) -> bytes:
    try:
        return int(text, 16).to_bytes(2)
    except (ValueError, OverflowError):
        raise InputError(f"{text!r} is no data identifier; write it in hex, such as 0xFD01") from None


def _function_at(place: str) -> Callable[[], object]:
    file, _, name = place.rpartition(":")
    try:
        function = runpy.run_path(file)[name]
    except Exception as error:  # it is the user's own code
        raise InputError(f"cannot load {name!r} from {file!r}: {type(error).__name__}: {error}") from None
    return function  # type: ignore[no-any-return]
