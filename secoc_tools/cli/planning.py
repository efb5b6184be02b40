"""plan, check"""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, get_args

import click

from dbc.config import schema
from dbc.config.load import load_vehicle
from dbc.database import Database, Location, Repair
from dbc.errors import InputError, Problem, VehicleError, check_limit, spelled, suggest
from dbc.files import write_bytes
from dbc.formats.databases import is_arxml, locations_in, read_databases
from dbc.frames import j1939_pgn
from dbc.limits import MAX_BITRATE, MAX_BUSES, MIN_BITRATE, MIN_CMAC_BITS, SAFE_MAC_BITS
from dbc.model import Vehicle
from dbc.planner import cpu
from dbc.planner.assessment import assess
from dbc.planner.choice import advice
from dbc.planner.earlier import Earlier
from dbc.planner.observed import Observed
from dbc.planner.plan import Plan
from dbc.planner.request import PlanRequest
from dbc.planner.update import Update
from keymgmt.session.derivation import is_stored_message, stored_data_id
from keymgmt.storage.export import owners_at_hand
from secoc_tools.cli.common import (
    FILE,
    Number,
    finish,
    json_option,
    note,
    print_json,
    say,
)
from secoc_tools.cli.outputs import check_output, note_input
from secoc_tools.recording.formats.records import LogSource
from secoc_tools.recording.logs import bus_of, ids_by_name
from secoc_tools.recording.transfers import TransferReader
from secoc_tools.report import terminal
from secoc_tools.report.page import render_page

_BITRATE = click.IntRange(MIN_BITRATE, MAX_BITRATE)
_cpu_option = click.option(
    "--cpu",
    "processors",
    multiple=True,
    metavar="NAME|FILE",
    help="Show a published processor, or a profile from `bench -o`.",
)


def _id_range(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(0x[0-9a-f]+|[0-9]+)\s*-\s*(0x[0-9a-f]+|[0-9]+)\s*", text, re.IGNORECASE)
    if not found:
        raise ValueError("it takes two ids, as in 0x600-0x6FF")
    low, high = (int(part, 16 if "x" in part.lower() else 10) for part in found.groups())
    return low, high


def _stack(text: str) -> tuple[str, str]:
    nodes, _, stack = text.rpartition("=")
    known = get_args(schema.Stack)
    if not nodes or not (name := spelled(stack, known)):
        raise ValueError(f"it takes NODE=STACK, where the stack is {', '.join(known[:-1])} or {known[-1]}")
    return nodes, name


@click.command()
@click.argument("dbcs", nargs=-1, required=True, type=FILE, metavar="[CHANNEL=]DBC...")
@click.option("-o", "--output", required=True, type=FILE, metavar="DIR", help="Where the files go.")
@click.option(
    "--from", "old", type=FILE, metavar="VEHICLE", help="Keep this version's edits and ids.  [default: DIR's]"
)
@click.option("--fresh", is_flag=True, help="Start again, though DIR has a vehicle.")
@click.option("--log", type=FILE, help="A recording, for rates and for ids that the DBCs lack.")
@click.option("--fd", is_flag=True, help="Make every bus CAN FD.")
@click.option("--static", is_flag=True, help="One static key and AUTOSAR profile 1, with no key service.")
@click.option(
    "--bitrate",
    type=_BITRATE,
    default=schema.USUAL_BITRATE,
    metavar="BIT/S",
    help="By default the file's own comes first.",
)
@click.option(
    "--data-bitrate",
    type=_BITRATE,
    default=schema.USUAL_DATA_BITRATE,
    metavar="BIT/S",
    help="The same, of CAN FD buses.",
)
@click.option("--encoding", help="Of the DBCs; Vector's editor saves cp1252.  [default: UTF-8]")
@click.option("--interface", default="softcan", help="socketcan, softcan or any python-can interface.")
@click.option(
    "--max-load",
    "max_load_percent",
    type=Number(0, 100, min_open=True),
    default=schema.USUAL_MAX_LOAD_PERCENT,
    metavar="PERCENT",
)
@click.option(
    "--min-mac-bits",
    type=click.IntRange(MIN_CMAC_BITS, 128),
    default=SAFE_MAC_BITS,
    metavar="BITS",
    help="Fewer cost the bus less, and can be guessed.",
)
@click.option(
    "--id-range", "id_ranges", multiple=True, type=_id_range, metavar="LOW-HIGH", help="For secoc's own ids."
)
@click.option(
    "--stack",
    "stacks",
    multiple=True,
    type=_stack,
    metavar="NODE=STACK",
    help="`autosar` for stock SecOC, `legacy` for no security. NODE may be a pattern.",
)
@click.option("--secure", multiple=True, metavar="PATTERN", help="Only these messages or senders.")
@click.option(
    "--except", "leave_out", multiple=True, metavar="PATTERN", help="Not these messages or senders."
)
@_cpu_option
@json_option
def plan(
    dbcs: tuple[Path, ...],
    output: Path,
    old: Path | None,
    fresh: bool,
    log: Path | None,
    encoding: str | None,
    processors: Sequence[str],
    as_json: bool,
    **options: Any,
) -> None:
    """Write a vehicle.toml that runs, and a report of what it costs.

    Each DBC, and each cluster of an ARXML file, becomes a bus, on the channel given or else on one of its
    own name. Exits 1 if no choice fits, and says what would. A vehicle that is in DIR, or given with
    --from, is continued: each DBC replaces that of its bus, and only what has changed is planned.

    \b
    Examples:
      secoc plan can0=chassis.dbc can1=body.dbc --log drive.log -o vehicle
      secoc plan new/chassis.dbc -o next --from vehicle
    """
    check_limit("plan", sum(not is_arxml(each) for each in dbcs), MAX_BUSES, "buses")
    check_limit("plan", len(dbcs), schema.MAX_FILES, "files")
    for name in ("bitrate", "data_bitrate", "interface", "max_load_percent", "min_mac_bits"):
        if click.get_current_context().get_parameter_source(name) == click.core.ParameterSource.DEFAULT:
            options[name] = None  # so that the DBC's or the earlier file's comes first
    if old and fresh:
        raise click.UsageError("give either --from or --fresh")
    path, (locations, channels) = output / "vehicle.toml", _name_buses(dbcs, encoding)
    earlier = Earlier(old) if old else None if fresh else _continued(path)
    if earlier:
        _check_continuable(earlier, static=options["static"])
        locations, channels = earlier.adopt(locations, channels)
    databases = read_databases(locations)
    observed = _observe(log, channels, databases) if log else {}
    request = PlanRequest(path, databases, channels, observed, locations, **options)
    result = Update(earlier, request) if earlier else _plan_afresh(request)
    check_output(output / "report.html", result.vehicle)
    report, shown = _assess(result.vehicle, processors)
    report |= {"advice": [] if report["ok"] else advice(result.vehicle), "remarks": result.remarks}
    output.mkdir(parents=True, exist_ok=True)
    if path.is_file() and (replaced := path.read_bytes()) != result.text.encode():
        backup = next(b for n in count(1) if not (b := path.with_name(f"vehicle.toml.{n}.bak")).exists())
        write_bytes(backup, replaced)
        note(f"The earlier {path} is kept as {backup.name}.")
    write_bytes(path, result.text.encode())
    write_bytes(output / "report.html", render_page(report, shown).encode())
    _print(report, shown, as_json)
    if not as_json:
        step = f"secoc provision {shlex.quote(str(path))}" if report["ok"] else "mend the errors above"
        if old and report["ok"] and earlier and earlier.path.resolve() != path.resolve():
            step = shlex.join(["secoc", "diff", str(old), str(output)])
        say(f"Wrote {path} and {output / 'report.html'}. Next: {step}")
    finish(report["ok"])


def _continued(path: Path) -> Earlier | None:
    if not path.exists():
        return None
    try:
        return Earlier(path)
    except InputError as error:
        raise InputError(
            f"{error}\n`plan` continues the vehicle in its folder; --fresh starts again"
        ) from None


def _check_continuable(earlier: Earlier, *, static: bool) -> None:
    if static and earlier.document.key_service.node:
        raise InputError(f"{earlier.path} has session keys; to plan it with --static, give --fresh")


def _plan_afresh(request: PlanRequest) -> Plan:
    """The folder may have stores, whose keys stay with the messages that had their data ids."""
    first = Plan(request)
    present = [first.vehicle]
    with suppress(InputError):  # it may keep its stores elsewhere, or under a passphrase
        present.append(load_vehicle(request.path))
    owners = (subject for vehicle in present for subject in owners_at_hand(vehicle))
    used = frozenset(map(stored_data_id, filter(is_stored_message, owners)))
    return Plan(replace(request, used_data_ids=used)) if used else first


@click.command()
@click.argument("vehicle", type=FILE)
@click.option("--html", type=FILE, help="Also write the report as a page.")
@_cpu_option
@json_option
def check(vehicle: Path, html: Path | None, processors: Sequence[str], as_json: bool) -> None:
    """Find every problem in a vehicle, and apply its load and deadline budgets.

    \b
    Example:
      secoc check vehicle/vehicle.toml --html report.html
    """
    try:
        loaded = load_vehicle(vehicle)
    except VehicleError as error:
        problems = [problem._asdict() for problem in error.problems]
        if as_json:
            print_json({"ok": False, "problems": problems})
        else:
            _print_problems(problems)
        return finish(False)
    report, shown = _assess(loaded, processors)
    if html:
        check_output(html, loaded)
        write_bytes(html, render_page(report, shown).encode())
    _print(report, shown, as_json)
    finish(report["ok"])


def _name_buses(
    arguments: Sequence[Path], encoding: str | None
) -> tuple[dict[str, Location], dict[str, str]]:
    """Each bus's file and channel, by a name made from the file's, or with several clusters from theirs."""
    locations: dict[str, Location] = {}
    channels = {}
    for channel, files in _by_channel(arguments):
        found, file = locations_in(files, encoding), files[0]
        if channel and len(found) > 1:
            raise InputError(
                f"{file} has several buses; leave out {channel}=, and set their channels afterwards"
            )
        for location in found:
            is_one_of_several = sum(each.path == location.path for each in found) > 1
            stem = location.cluster if location.cluster and is_one_of_several else location.path.stem
            stem = stem.rpartition("/")[2]
            stem = "".join(c if c.isprintable() else "_" for c in stem).strip().replace(" ", "_")[:190]
            names = (f"{stem or 'bus'}_{n}" if n > 1 else stem or "bus" for n in count(1))
            name = next(name for name in names if name not in locations)
            locations[name], channels[name] = location, channel or name
    check_limit("plan", len(locations), MAX_BUSES, "buses")
    return locations, channels


def _by_channel(arguments: Sequence[Path]) -> list[tuple[str, list[Path]]]:
    """ARXML files are read together, unless they are given different channels."""
    groups: dict[object, tuple[str, list[Path]]] = {}
    for number, argument in enumerate(arguments):
        channel, _, rest = str(argument).partition("=")
        channel, file = (channel, Path(rest)) if rest and not argument.exists() else ("", argument)
        groups.setdefault(channel if is_arxml(file) else number, (channel, []))[1].append(file)
    return list(groups.values())


def _observe(path: Path, channels: dict[str, str], databases: dict[str, Database]) -> dict[str, Observed]:
    """A J1939 transfer of a DBC's PGN counts as one long frame."""
    observed: dict[str, Observed] = defaultdict(Observed)
    messages = {bus: database.messages for bus, database in databases.items()}
    pgns = {
        bus: {j1939_pgn(each.id) for each in known.values() if each.j1939} for bus, known in messages.items()
    }

    def wanted(channel: str, can_id: int) -> int | None:
        return can_id if j1939_pgn(can_id) in pgns[bus_of(channel, channels, str(path))] else None

    log = TransferReader(path, LogSource(id_named=ids_by_name(channels, messages)), wanted, singles=False)
    seconds, previous = 0.0, None
    for timestamp, channel, can_id, data, flags, _ in log:
        seconds, previous = seconds + (max(0, timestamp - previous) if previous is not None else 0), timestamp
        bus = observed[bus_of(channel, channels, log.where)]
        if not log.transfer:
            bus.add(can_id, len(data), flags, seconds)
        elif (can_id, data) == log.transfer.frames[0] and (whole := log.transfer.pdu):
            bus.add(log.transfer.can_id, len(whole), 0, seconds)
    if log.cut_off:
        note(log.cut_off)
    for each in observed.values():
        each.seconds = seconds
    return dict(observed)


def _assess(vehicle: Vehicle, processors: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    published = [profile.name for profile in cpu.PUBLISHED]
    measured, shown = [], []
    for processor in processors:
        if name := spelled(processor, published):
            shown.append(name)
        elif Path(processor).exists():
            profiles = cpu.read_profiles(Path(processor))
            note_input(Path(processor))
            measured += profiles
            shown += [profile.name for profile in profiles]
        else:
            raise InputError(
                f"{processor!r} is no file and no published processor{suggest(processor, published)}"
            )
    return assess(vehicle, measured), shown


def _print(report: dict[str, Any], shown: list[str], as_json: bool) -> None:
    if as_json:
        return print_json(report)
    for repair in report["repairs"]:
        note(f"repaired: {Repair(**repair)}")
    say(f"{report['secured']:,} of {report['messages']:,} messages secured\n")
    _print_problems(sorted(report["problems"], key=lambda problem: problem["severity"] == "warning"))
    for line in (*report.get("advice", ()), *report.get("remarks", ())):
        say(f"note: {line}")
    terminal.console().print("", terminal.summary(report, shown), "")


def _print_problems(problems: list[dict[str, Any]]) -> None:
    for problem in problems:
        say(f"{'warning' if problem['severity'] == 'warning' else 'error'}: {Problem(**problem)}")
