"""demo, simulate, doctor, bench"""

import platform
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import click
import msgspec

from dbc.config.load import load_vehicle
from dbc.errors import SecocError
from dbc.files import write_bytes
from dbc.model import SERVICE, Vehicle
from dbc.planner.cpu import PROFILE_FORMAT
from keymgmt.hsm import KEY_BYTES, Use
from keymgmt.hsm.backends import CHIPS, backend_names, open_hsm
from keymgmt.storage.folder import hsm_settings
from secoc_tools.cli.common import (
    FILE,
    SECONDS,
    finish,
    json_option,
    note,
    print_json,
    say,
    vehicle_argument,
)
from secoc_tools.cli.outputs import check_output
from secoc_tools.report import terminal

_optional_vehicle = click.argument(
    "vehicle",
    required=False,
    type=FILE,
    callback=lambda _, __, path: path and load_vehicle(path),
)


@click.command()
@click.option(
    "--copy-to",
    type=FILE,
    metavar="DIR",
    help="Only copy the sample truck's files, to try other commands on.",
)
def demo(copy_to: Path | None) -> None:
    """Watch the sample truck: a start with no key service, a forgery, a dead timekeeper, a rotation.

    \b
    Examples:
      secoc demo
      secoc demo --copy-to truck
    """
    from secoc_tools.demo import copy_truck, run_demo

    if copy_to:
        say(f"Wrote {copy_truck(copy_to)}")
    else:
        run_demo(terminal.console())


@click.command()
@vehicle_argument
@click.option("--seed", type=int, default=0)
@click.option("--seeds", type=click.IntRange(1), default=1, metavar="N", help="Run so many, from --seed on.")
@click.option("--seconds", type=SECONDS, default=8, help="Of simulated faults.")
@json_option
def simulate(vehicle: Vehicle, seed: int, seeds: int, seconds: float, as_json: bool) -> None:
    """Run the vehicle under faults and attacks, and check the threat model's promises.

    It uses throw-away keys and no bus. A seed replays exactly, and a violation prints its trace.

    \b
    Example:
      secoc simulate vehicle/vehicle.toml --seed 7 --seeds 100
    """
    from secoc_tools.simulation.campaign import simulate as run

    totals: Counter[str] = Counter()
    kinds: Counter[str] = Counter()
    slowest = 0.0
    for number in range(seed, seed + seeds):
        result = run(vehicle, number, seconds)
        totals.update({"seeds": 1} | {name: result[name] for name in ("delivered", "faults", "restarts")})
        kinds.update(result["faults_by_kind"])
        slowest = max(slowest, result["recovery_s"] or 0)
        if result["violations"]:
            note("\n".join(result["trace"]))
            break
    violations = [{"seed": number} | violation for violation in result["violations"]]
    if as_json:
        print_json(
            {**totals, "faults_by_kind": kinds, "slowest_recovery_s": slowest, "violations": violations}
        )
    else:
        say(f"{terminal.counts(totals)}; slowest recovery {slowest:.1f} s; {len(violations)} violations")
        for violation in violations:
            say("seed {seed}, {time_s} s, invariant {invariant}: {text}".format(**violation))
    finish(not violations)


@click.command()
@_optional_vehicle
@click.option("--node", help="Only what this node needs.")
@json_option
def doctor(vehicle: Vehicle | None, node: str | None, as_json: bool) -> None:
    """Check this host's modules, interfaces, entropy and key stores.

    \b
    Example:
      secoc doctor vehicle/vehicle.toml --node Gateway
    """
    from secoc_tools.doctor import examine

    findings = list(examine(vehicle, node))
    ok = all(finding.level != "problem" for finding in findings)
    if as_json:
        print_json({"ok": ok, "findings": [finding._asdict() for finding in findings]})
    else:
        for level, subject, text, mend in findings:
            say(f"{level:8} {subject}: {text}")
            if mend:
                say(f"{'':8} $ {mend}")
    finish(ok)


@click.command()
@_optional_vehicle
@click.option("-o", "--output", type=FILE, help="Save a profile for `plan --cpu` and `check --cpu`.")
@click.option("--seconds", type=SECONDS, default=0.05, help="For each figure.")
@json_option
def bench(vehicle: Vehicle | None, output: Path | None, seconds: float, as_json: bool) -> None:
    """Time each HSM back end at hand. A vehicle adds those that need its options.

    \b
    Example:
      secoc bench -o this-host.json
    """
    from keymgmt.hsm.openssl import OpensslKey
    from secoc_tools.hsm_bench import measure, profile

    if output:
        check_output(output, vehicle)
    settings = [hsm_settings(vehicle, owner) for owner in (SERVICE, *vehicle.roles)] if vehicle else []
    options = {each.backend.lower(): each.options for each in settings}
    results: dict[str, Any] = {}
    for backend in backend_names():
        try:
            with closing(
                open_hsm(backend, options.get(backend), vehicle.path.parent if vehicle else Path())
            ) as hsm:
                if backend in CHIPS and isinstance(hsm.import_key(bytes(KEY_BYTES), Use.MAC), OpensslKey):
                    note(f"{backend} is left out: its session keys are in memory, as with cryptography")
                else:
                    results[backend] = measure(hsm, seconds)
        except SecocError as error:
            if backend in options:
                raise
            note(f"{backend} is left out: {error}")
    profiles = [profile(f"{platform.machine()}, {backend}", rows) for backend, rows in results.items()]
    report = {"format": PROFILE_FORMAT, "results": results, "profiles": msgspec.to_builtins(profiles)}
    if output:
        write_bytes(output, msgspec.json.format(msgspec.json.encode(report)))
    if as_json:
        return print_json(report)
    columns = ("Back end", "Operation", ">Bytes", ">Median us", ">Spread us", ">MB/s")
    terminal.console().print(
        terminal.table(columns, ((name, *row.values()) for name in results for row in results[name]))
    )
