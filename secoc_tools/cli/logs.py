"""protect, verify, explain, export-wireshark"""

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

import click

from dbc.errors import InputError, SecocError, some
from dbc.files import replacing, write_bytes
from dbc.model import Vehicle
from keymgmt.events import Event, Report
from keymgmt.records import RETIRED_KEYS
from keymgmt.storage.secret_files import read_key
from secoc.native.choice import choose_for_log
from secoc_tools.cli.common import (
    FILE,
    bus_named,
    data_plane_option,
    finish,
    frame_argument,
    json_option,
    note,
    print_json,
    say,
    stored_vehicle_argument,
    vehicle_argument,
)
from secoc_tools.cli.outputs import check_output, note_input
from secoc_tools.recording.format_1.recognition import open_as_recorded
from secoc_tools.recording.formats.records import Write
from secoc_tools.recording.logs import LogReader, keeps_date, log_writer
from secoc_tools.recording.playback import LogKeys, open_log
from secoc_tools.recording.verify import Verification, listening_role

_REJECTIONS_SHOWN = 10


def _read_keys(_: object, __: object, pairs: Sequence[str]) -> dict[str, bytes]:
    keys = {}
    for name, _, file in (pair.partition("=") for pair in pairs):
        if not (name and file and Path(file).exists()):  # what was typed is not echoed: it may be a key
            looks_like_a_key = len(file) >= 32 and file.isalnum()
            shown = f" ({file} does not exist)" if file and not looks_like_a_key else ""
            raise InputError(f"--key takes NAME=FILE, where the file holds the key in hex{shown}")
        keys[name] = read_key(Path(file))
        note_input(Path(file))
    return keys


_key_option = click.option(
    "--key",
    "keys",
    multiple=True,
    metavar="NAME=FILE",
    callback=_read_keys,
    help="A static key, in place of the stores'.",
)


_drive_keys_option = click.option(
    "--drive-keys", type=FILE, help="From `secoc keys extract`, in place of the key service's store."
)


@click.command()
@vehicle_argument
@click.argument("log", type=FILE)
@click.option("-o", "--output", required=True, type=FILE, metavar="LOG", help="- for candump text on stdout.")
@_key_option
@click.option(
    "--stored-keys",
    is_flag=True,
    help="Use the stores' static keys, under which the log is valid on their bus.",
)
@json_option
def protect(
    vehicle: Vehicle, log: Path, output: Path, keys: dict[str, bytes], stored_keys: bool, as_json: bool
) -> None:
    """Write a log as the secured vehicle would have sent it.

    \b
    Example:
      secoc protect vehicle/vehicle.toml drive.log -o secured.log
    """
    from secoc_tools.recording.protect import Protection

    check_output(output, vehicle)
    if not stored_keys and (lacking := sorted(vehicle.static_keys - keys.keys())):
        raise InputError(
            f"under the stored key {lacking[0]!r} the vehicle would accept this log, and then refuse its own "
            f"frames; give --key {lacking[0]}=FILE with a key for tests, or on a bench --stored-keys"
        )
    reader = open_log(vehicle, log, plain=True)
    with ExitStack() as cleanup:
        held = LogKeys(vehicle, keys, cleanup)
        result = Protection(vehicle, held, cleanup.enter_context(log_writer(output, reader))).run(reader)
    text = "{protected:,} protected, {unsecured:,} unsecured; {frames:,} frames written".format(**result)
    _conclude(result, text, reader, as_json, output)
    if not result["protected"]:
        raise SecocError(f"{log} has no frame of a secured message; check its ids and channels")


@click.command()
@stored_vehicle_argument
@click.argument("log", type=FILE)
@click.option(
    "-o",
    "--output",
    type=FILE,
    metavar="LOG",
    help="What receivers would deliver, and unsecured frames. A .pcapng gets every frame, with its verdict.",
)
@_key_option
@_drive_keys_option
@json_option
@data_plane_option
def verify(
    vehicle: Vehicle,
    log: Path,
    output: Path | None,
    keys: dict[str, bytes],
    drive_keys: Path | None,
    as_json: bool,
    data_plane: str | None,
) -> None:
    """Check a recording. Exits 1 if any PDU is rejected, any run is a replay, or nothing verifies.

    \b
    Example:
      secoc verify vehicle/vehicle.toml secured.log -o plain.log
    """
    if output:
        check_output(output, vehicle)
    vehicle, reader = open_as_recorded(vehicle, log)
    rejections, replayed_runs = count(), count()
    first_events: list[tuple[str, Event]] = []  # only the end of the log shows what they mean

    def report(event: Event) -> None:
        shown = replayed_runs if event.kind == "replayed_run" else rejections
        if next(shown) < _REJECTIONS_SHOWN:
            first_events.append((reader.where, event))

    with ExitStack() as cleanup:
        held = _log_keys(vehicle, keys, drive_keys, cleanup)
        if output and output.suffix.lower() == ".pcapng":
            check = _annotation(vehicle, held, output, report, cleanup)
        else:
            write = cleanup.enter_context(log_writer(output, reader)) if output else None
            check = _verification(vehicle, held, reader, write, report, data_plane)
        result = check.run(reader)
    for where, event in first_events:
        # With other keys, the key and time frames fail too.
        if not result["unknown_keys"] or (
            event.message and f"{event.bus}/{event.message}" not in result["unknown_keys"]
        ):
            note(f"{where}: {event}")
    _conclude(result, _verdict_text(result), reader, as_json, output)
    finish(result["verified"] and not (result["rejected"] or result["replayed_runs"] or result["only_bare"]))


def _verdict_text(result: dict[str, Any]) -> str:
    text = (
        f"{result['verified']:,} verified, {result['rejected']:,} rejected, {result['unsecured']:,} unsecured"
    )
    text += "".join(f"\n  {reason}: {number:,}" for reason, number in result["reasons"].items())
    if result["other_sources"]:
        text += f"\n{result['other_sources']:,} have a secured PGN, but an unlisted source address"
    if result["unfinished"]:
        text += (
            f"\n{result['unfinished']:,} could not be checked, since the log begins or ends in their middle"
        )
    if result["replayed_runs"]:
        text += f"\n{result['replayed_runs']:,} of its runs are replays of earlier ones"
    if result["only_bare"]:
        text += f"\nThese came only with no trailer: {some(result['only_bare'])}"
    if result["unknown_keys"]:
        text += (
            f"\nThe keys seem to be older than the log: they do not fit {some(result['unknown_keys'])}.\n"
            "Use a newer copy of the key service's store. If you have the newest, the log is another "
            f"vehicle's, from more than {RETIRED_KEYS} rotations ago, or forged."
        )
    elif result["rejected"]:
        text += "\nTo see why, run `secoc explain` with --log and --line."
    elif not result["verified"]:
        text += "\nNothing has verified; is the log from this vehicle, while it was secured?"
    return text


@click.command()
@stored_vehicle_argument
@click.argument("frames", nargs=-1, metavar="[FRAME]...")
@click.option("--bus", help="Needed where several buses secure the id.")
@click.option("--log", type=FILE, help="What came before: joins, syncs and earlier frames.")
@click.option("--line", type=click.IntRange(1), metavar="N", help="Explain this line of the log.")
@click.option(
    "--last", type=lambda text: int(text, 0), metavar="N", help="The freshness value accepted last."
)
@_key_option
@_drive_keys_option
@json_option
def explain(
    vehicle: Vehicle,
    frames: Sequence[str],
    bus: str | None,
    log: Path | None,
    line: int | None,
    last: int | None,
    keys: dict[str, bytes],
    drive_keys: Path | None,
    as_json: bool,
) -> None:
    """Show why a frame fails, and which common mistake would explain it.

    The last frame is the one explained. Give its sync, or its PDU's other frames, before it.

    \b
    Examples:
      secoc explain vehicle.toml 00F#0001000015E30AAD 2E4#F17031E4579C7C66 --key vehicle=key.hex
      secoc explain vehicle.toml --log secured.log --line 4711
    """
    from secoc_tools.recording.explain import explain as explained

    parsed = [frame_argument(frame) for frame in frames]
    if bool(parsed) == bool(line) or (line and not log):
        raise click.UsageError("give either frames, or --log with --line")
    vehicle, reader = open_as_recorded(vehicle, log) if log else (vehicle, None)
    with ExitStack() as cleanup:
        check = Verification(vehicle, _log_keys(vehicle, keys, drive_keys, cleanup), None, lambda event: None)
        if reader:
            check.look_ahead(reader)
            for name, _, can_id, data, flags in check.time.play(reader):
                if reader.position == line:
                    frames_of_it = reader.transfer.frames if reader.transfer else [(can_id, data)]
                    bus, parsed = name, [(each_id, each_data, flags) for each_id, each_data in frames_of_it]
                    break
                check.ports[name].receive(can_id, data, flags, check.time.now)
        if not parsed:
            raise InputError(
                f"{log}:{line}: there is no frame on that line; give one that `secoc verify` names"
            )
        having = [b.name for b in vehicle.buses.values() if b.security_use(parsed[-1][0])]
        if bus is None and len(having) > 1:
            raise InputError(f"that id is secured on {' and '.join(having)}; choose with --bus")
        result = explained(check, bus_named(vehicle, bus or [*having, *vehicle.buses][0]).name, parsed, last)
    if as_json:
        print_json(result)
    else:
        _print_explanation(result)
    finish(result["verdict"] == "verified")


@click.command("export-wireshark")
@stored_vehicle_argument
@click.option("-o", "--output", required=True, type=FILE)
def export_wireshark(vehicle: Vehicle, output: Path) -> None:
    """Write a Lua dissector for the vehicle's trailers, and its key and time frames.

    \b
    Example:
      secoc export-wireshark vehicle/vehicle.toml -o truck.lua
    """
    from secoc_tools.wireshark import dissector

    check_output(output, vehicle)
    write_bytes(output, dissector(vehicle).encode())
    say(f"Wrote {output}. Put it in Wireshark's plug-in folder, or start that with -X lua_script:FILE.")


def _print_explanation(result: dict[str, Any]) -> None:
    rows = [
        ("message", "{message} on {bus} ({algorithm}, {carrier})"),
        ("data id", "{data_id} ({data_id:#06x})"),
    ]
    if "payload" in result:
        rows += [("payload", "{payload}"), ("freshness", "{freshness_sent:#x} ({freshness_bits} bits sent)")]
        rows += [("MAC", "{mac} ({mac_bits} bits sent)")]
    rows = [(label, text.format(**result)) for label, text in rows]
    for candidate in result.get("candidates", ()):
        fields = [
            f"{name} {candidate[name]}"
            for name in ("trip", "reset", "period", "counter")
            if name in candidate
        ]
        rows.append(("candidate", ", ".join([f"{candidate['freshness']:#x}", *fields])))
        if "mac_input" in candidate:
            rows.append(("MAC input", candidate["mac_input"]))
    rows += [(name, result[name]) for name in ("verdict", "cause") if name in result]
    if len(pdus := result.get("pdus", {})) > 1:
        rows.append(("its frame", ", ".join(f"{name} {verdict}" for name, verdict in pdus.items())))
    if (chance := result.get("chance_of_coincidence", 0)) > 1e-3:
        rows.append(("caution", f"a coincidence is {chance:.1%} likely; confirm it with a second frame"))
    say("\n".join(f"{label:10} {text}" for label, text in rows))


def _conclude(
    result: dict[str, Any], text: str, reader: LogReader, as_json: bool, output: Path | None
) -> None:
    err = str(output) == "-"  # stdout carries the frames
    if as_json:
        print_json(result, err=err)
    else:
        say(text, err=err)
    if reader.source.dropped:
        note(f"warning: {reader.path} says that its logger has dropped {reader.source.dropped:,} frames")
    if reader.source.began_s and output and not keeps_date(output):
        date = datetime.fromtimestamp(reader.source.began_s, UTC).replace(tzinfo=None)
        note(f"note: the times count from {date}, for which the output has no place")
    if reader.cut_off:
        raise reader.cut_off


def _log_keys(
    vehicle: Vehicle, static: dict[str, bytes], drive_keys: Path | None, cleanup: ExitStack
) -> LogKeys:
    if drive_keys is None:
        return LogKeys(vehicle, static, cleanup)
    from secoc_tools.recording.drive_keys import DriveKeys

    if vehicle.needs_upgrade:
        raise InputError(f"{vehicle.path} has format 1, whose recordings need the service's store")
    return LogKeys(vehicle, static, cleanup, DriveKeys(drive_keys))


def _annotation(
    vehicle: Vehicle, keys: LogKeys, output: Path, report: Report, cleanup: ExitStack
) -> Verification:
    from secoc_tools.recording.annotate import AnnotatedVerification
    from secoc_tools.recording.formats import pcapng

    file = cleanup.enter_context(cleanup.enter_context(replacing(output)).open("wb"))
    return AnnotatedVerification(vehicle, keys, pcapng.PcapngWriter(file), report)


def _verification(
    vehicle: Vehicle, keys: LogKeys, log: LogReader, write: Write | None, report: Report, setting: str | None
) -> Verification:
    """The pump helps only with formats that it can read."""
    carried = choose_for_log(listening_role(vehicle), setting).carried
    if not (carried and log.can_be_skimmed):
        return Verification(vehicle, keys, write, report)
    from secoc_tools.recording.native_verify import NativeVerification  # it needs the extension

    return NativeVerification(vehicle, keys, write, report, carried)
