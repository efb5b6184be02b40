"""plan, check, diff, upgrade, export-dbc"""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from dbc.config import schema
from dbc.config.load import load_vehicle
from dbc.database import Database, Location, Repair
from dbc.errors import InputError, Problem, VehicleError, check_limit, spelled, suggest
from dbc.files import write_bytes
from dbc.formats.databases import locations_in, read_databases
from dbc.formats.export import export_dbc as exported
from dbc.frames import j1939_pgn
from dbc.limits import MAX_BITRATE, MAX_BUSES, MIN_BITRATE, MIN_CMAC_BITS
from dbc.model import Vehicle
from dbc.planner import cpu
from dbc.planner.assessment import assess
from dbc.planner.difference import difference
from dbc.planner.earlier import Earlier
from dbc.planner.observed import Observed
from dbc.planner.plan import Plan, Request
from dbc.planner.update import Update
from secoc_tools.cli.common import (
    FILE,
    Number,
    bus_named,
    finish,
    json_option,
    note,
    print_json,
    vehicle_argument,
)
from secoc_tools.recording.formats.records import Source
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


@click.command()
@click.argument("dbcs", nargs=-1, required=True, type=FILE, metavar="[CHANNEL=]DBC...")
@click.option("-o", "--output", required=True, type=FILE, metavar="DIR", help="Where the files go.")
@click.option("--from", "old", type=FILE, metavar="VEHICLE", help="Keep this version's edits and ids.")
@click.option("--log", type=FILE, help="A recording, for rates and for ids that the DBCs lack.")
@click.option(
    "--format",
    type=click.IntRange(1, schema.FORMAT),
    default=schema.FORMAT,
    help="1 is for ECUs that run version 0.1.",
)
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
    "--max-load", "max_load_percent", type=Number(0, 100, min_open=True), default=70, metavar="PERCENT"
)
@click.option(
    "--min-mac-bits",
    "least_mac_bits",
    type=click.IntRange(MIN_CMAC_BITS, 128),
    default=MIN_CMAC_BITS,
    metavar="BITS",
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
    log: Path | None,
    encoding: str | None,
    processors: Sequence[str],
    as_json: bool,
    **options: Any,
) -> None:
    """Write a vehicle.toml that runs, and a report of what it costs.

    Each DBC, and each cluster of an ARXML file, becomes a bus, on the channel given or else on one of its
    own name. Exits 1 if no choice fits, and says what would. With --from, each DBC replaces that of its
    bus, and only what has changed is planned.

    \b
    Examples:
      secoc plan can0=chassis.dbc can1=body.dbc --log drive.log -o vehicle
      secoc plan new/chassis.dbc -o next --from vehicle
    """
    check_limit("plan", len(dbcs), MAX_BUSES, "buses")
    for rate in ("bitrate", "data_bitrate"):
        if click.get_current_context().get_parameter_source(rate) == click.core.ParameterSource.DEFAULT:
            options[rate] = None
    locations, channels = _name_buses(dbcs, encoding)
    earlier = Earlier(old) if old else None
    if earlier:
        locations, channels = earlier.adopt(locations, channels)
    path, databases = output / "vehicle.toml", read_databases(locations)
    observed = _observe(log, channels, databases, transfers=options["format"] > 1) if log else {}
    request = Request(path, databases, channels, observed, locations, **options)
    result = Update(earlier, request) if earlier else Plan(request)
    report, shown = _assess(result.vehicle, processors)
    report |= {"advice": result.advice, "remarks": result.remarks}
    output.mkdir(parents=True, exist_ok=True)
    if path.is_file() and (replaced := path.read_bytes()) != result.text.encode():
        backup = next(b for n in count(1) if not (b := path.with_name(f"vehicle.toml.{n}.bak")).exists())
        write_bytes(backup, replaced)
        note(f"The earlier {path} is kept as {backup.name}.")
        if not earlier:
            note(f"To keep its edits and its ids, plan again with --from {shlex.quote(str(backup))}.")
    write_bytes(path, result.text.encode())
    write_bytes(output / "report.html", render_page(report, shown).encode())
    _print(report, shown, as_json)
    if not as_json:
        click.echo("".join(f"note: {line}\n" for line in result.remarks + result.advice))
        step = f"secoc provision {shlex.quote(str(path))}" if report["ok"] else "mend the errors above"
        if old and report["ok"] and earlier and earlier.path.resolve() != path.resolve():
            step = shlex.join(["secoc", "diff", str(old), str(output)])
        click.echo(f"Wrote {path} and {output / 'report.html'}. Next: {step}")
    finish(report["ok"])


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
        report, shown = _assess(load_vehicle(vehicle), processors)
    except VehicleError as error:
        problems = [problem._asdict() for problem in error.problems]
        if as_json:
            print_json({"ok": False, "problems": problems})
        else:
            _print_problems(problems)
        return finish(False)
    if html:
        write_bytes(html, render_page(report, shown).encode())
    _print(report, shown, as_json)
    finish(report["ok"])


@click.command()
@click.argument("old", type=FILE)
@click.argument("new", type=FILE)
@json_option
def diff(old: Path, new: Path, as_json: bool) -> None:
    """Show what two versions differ in, which ECUs need the new files, and in which order.

    \b
    Example:
      secoc diff vehicle next
    """
    result = difference(load_vehicle(old), load_vehicle(new))
    if as_json:
        return print_json(result)
    click.echo("From version {} to {}".format(*result["versions"]))
    for what in ("added", "removed", "changed"):
        for label in result[what]:
            click.echo(f"{what:8} {label}")
    for label in result["reused_data_ids"]:
        click.echo(f"warning: {label} has the data id, and so the key, of another message; use `plan --from`")
    for label in result["misread"]:
        click.echo(
            f"warning: {label} has other signals but looks the same on the wire, "
            "so an ECU of one version would misread it from an ECU of the other"
        )
    order = ", ".join(result["order"])
    click.echo(f"Update these ECUs, best in this order: {order}" if order else "No ECU needs the new files.")
    for outage in result["down"]:
        click.echo(
            "{message} is down at {receiver} from the update of {from} until that of {until}".format(**outage)
        )


@click.command()
@click.argument("vehicle", type=FILE)
def upgrade(vehicle: Path) -> None:
    """Convert a vehicle of format 1, with its stores, to format 2.

    Device keys and revocations stay, and the old files are kept beside the new. All ECUs must change
    format together. After a power cut, run it again.

    \b
    Example:
      secoc upgrade vehicle/vehicle.toml
    """
    from keymgmt.storage.upgrade import upgrade as convert

    click.echo("\n".join(convert(vehicle)))


@click.command("export-dbc")
@vehicle_argument
@click.option("-o", "--output", type=FILE, default="-", help="A .dbc file, or a folder for a file per bus.")
@click.option("--bus", help="Only this bus.")
def export_dbc(vehicle: Vehicle, output: Path, bus: str | None) -> None:
    """Write the secured bus as a DBC, for cantools, SavvyCAN or CANoe.

    \b
    Example:
      secoc export-dbc vehicle/vehicle.toml --bus chassis -o chassis_secured.dbc
    """
    buses = [bus_named(vehicle, bus)] if bus else list(vehicle.buses.values())
    single = str(output) == "-" or output.suffix.lower() == ".dbc"
    if single and len(buses) > 1:
        raise InputError(
            f"one DBC holds one bus; give a folder, or --bus with one of {', '.join(vehicle.buses)}"
        )
    paths = {output if single else output / f"{quote(each.name, safe='')}.dbc": each for each in buses}
    sources = {each.dbc.resolve() for each in vehicle.buses.values()}
    for path in paths:
        if path.resolve() in sources:
            raise InputError(f"{path} is a source DBC, which is never rewritten; name another place")
    for path, each in paths.items():
        content = exported(vehicle, each)
        if str(path) == "-":
            click.echo(content, nl=False)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(path, content)
            click.echo(f"Wrote {path}")


def _name_buses(
    arguments: Sequence[Path], encoding: str | None
) -> tuple[dict[str, Location], dict[str, str]]:
    """Each bus's file and channel, by a name made from the file's, or with several clusters from theirs."""
    locations: dict[str, Location] = {}
    channels = {}
    for argument in arguments:
        channel, _, rest = str(argument).partition("=")
        channel, file = (channel, Path(rest)) if rest and not argument.exists() else ("", argument)
        found = locations_in(file, encoding)
        if channel and len(found) > 1:
            raise InputError(
                f"{file} has several buses; leave out {channel}=, and set their channels afterwards"
            )
        for location in found:
            stem = location.cluster if location.cluster and len(found) > 1 else file.stem
            stem = "".join(c if c.isprintable() else "_" for c in stem).strip().replace(" ", "_")[:190]
            names = (f"{stem or 'bus'}_{n}" if n > 1 else stem or "bus" for n in count(1))
            name = next(name for name in names if name not in locations)
            locations[name], channels[name] = location, channel or name
    check_limit("plan", len(locations), MAX_BUSES, "buses")
    return locations, channels


def _observe(
    path: Path, channels: dict[str, str], databases: dict[str, Database], *, transfers: bool
) -> dict[str, Observed]:
    """With `transfers`, a J1939 transfer of a DBC's PGN counts as one long frame."""
    observed: dict[str, Observed] = defaultdict(Observed)
    messages = {bus: database.messages for bus, database in databases.items()}
    pgns = {
        bus: {j1939_pgn(each.id) for each in known.values() if each.j1939} for bus, known in messages.items()
    }

    def wanted(channel: str, can_id: int) -> int | None:
        return (
            can_id if transfers and j1939_pgn(can_id) in pgns[bus_of(channel, channels, str(path))] else None
        )

    log = TransferReader(path, Source(id_named=ids_by_name(channels, messages)), wanted, singles=False)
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
    terminal.console().print(terminal.summary(report, shown), "")
    _print_problems(report["problems"])


def _print_problems(problems: list[dict[str, Any]]) -> None:
    for problem in problems:
        click.echo(f"{'warning' if problem['severity'] == 'warning' else 'error'}: {Problem(**problem)}")
