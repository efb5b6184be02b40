"""keys, enrol"""

import time
from collections.abc import Sequence
from pathlib import Path

import click

from dbc.errors import InputError, SecocError, spelled, suggest
from dbc.files import write_bytes
from dbc.model import SERVICE, Vehicle
from gateway.daemons.control import BrokenFile, Request, ask
from gateway.status import ServiceStatus
from keymgmt.storage import image
from keymgmt.storage.export import counters_of, store_to_export
from keymgmt.storage.secret_files import read_key
from keymgmt.storage.static_keys import import_static
from secoc_tools.cli import backups, ecu_keys
from secoc_tools.cli.common import (
    FILE,
    SECONDS,
    json_option,
    node_option,
    print_json,
    running_vehicle_argument,
    say,
    vehicle_argument,
)
from secoc_tools.cli.common import finish as finish_with
from secoc_tools.cli.outputs import DRIVE_KEYS, IMAGE, check_output, hide_secret
from secoc_tools.report import terminal
from secoc_tools.report.status import service_status

_ROTATION_PATIENCE_S = 90


@click.group()
def keys() -> None:
    """Control the key service, and manage stored keys.

    \b
    Example:
      secoc keys status vehicle/vehicle.toml
    """


@keys.command("import")
@vehicle_argument
@click.argument("name")
@click.argument("file", type=FILE)
def import_(vehicle: Vehicle, name: str, file: Path) -> None:
    """Put a static key, in hex in FILE, into the stores that need it.

    \b
    Example:
      secoc keys import vehicle/vehicle.toml vehicle key.hex
    """
    say(f"Stored {name} for {', '.join(import_static(vehicle, name, read_key(file)))}.")


def _number(text: str | int) -> int:
    return int(str(text), 0)


@keys.command()
@vehicle_argument
@click.argument("node")
@click.option(
    "-o", "--output", required=True, type=FILE, help="Intel HEX if it ends in .hex, and otherwise raw."
)
@click.option(
    "--bank-bytes",
    type=_number,
    metavar="N",
    help="The size of each of the two banks.  [default: 4096, or more to leave room for twice its keys]",
)
@click.option("--address", type=_number, default=0, metavar="N", help="Intel HEX: where the first bank lies.")
@click.option("--without-device-key", is_flag=True, help="A SHE or an HSM holds it; see `secoc she update`.")
@click.option("--without-key", "in_chip", multiple=True, metavar="NAME", help="The same for a static key.")
def export(
    vehicle: Vehicle,
    node: str,
    output: Path,
    bank_bytes: int | None,
    address: int,
    without_device_key: bool,
    in_chip: tuple[str, ...],
) -> None:
    """Write a node's store as the flash image that a C node reads. The image is secret.

    \b
    Example:
      secoc keys export vehicle/vehicle.toml Brake -o brake.hex --address 0x3E000
    """
    role = vehicle.role(node)
    if role.name in vehicle.shes and role.pool_keys:
        raise InputError(f"{role.name} has a stock stack, and gets its keys from `secoc keys load`")
    if not role.has_store:
        raise InputError(f"{role.name} has no secured messages, so it needs no store")
    for name in in_chip:
        vehicle.check_static_key(name)
    replaces_an_image = check_output(output, vehicle, may_replace=IMAGE)
    with store_to_export(vehicle, role.name) as store:
        kept = (
            image.check_replaceable(output, role.name, store.holdings.revocations)
            if replaces_an_image
            else b""
        )
        counters = counters_of(vehicle, role.name) if role.static_keys else {}
        banks = image.export(
            store, role, counters, bank_bytes, with_device_key=not without_device_key, in_chip=in_chip
        )
    as_hex = output.suffix.lower() in (".hex", ".ihex")
    write_bytes(output, image.as_intel_hex(banks, address) if as_hex else banks + kept, 0o600)
    hide_secret(output, vehicle)
    say(f"Wrote two banks of {len(banks) // 2:,} bytes to {output}. It is secret, and for one ECU only.")


@keys.command()
@vehicle_argument
@click.argument("log", type=FILE)
@click.option("-o", "--output", required=True, type=FILE)
def extract(vehicle: Vehicle, log: Path, output: Path) -> None:
    """Write the keys with which an analyst can verify this recording, and no other drive.

    It refuses while the vehicle still uses the recording's run, in which those keys could forge.

    \b
    Example:
      secoc keys extract vehicle/vehicle.toml crash.log -o crash.keys
    """
    from secoc_tools.recording.drive_keys import extract_keys

    check_output(output, vehicle, may_replace=DRIVE_KEYS)
    runs = extract_keys(vehicle, log, output)
    hide_secret(output, vehicle)
    say(f"Wrote {output}, for `secoc verify --drive-keys`. It is secret, and opens these runs:")
    for run in runs:
        say(f"  {run.bus}: run {run.random.hex()} of {run.timekeeper}")


@keys.command()
@running_vehicle_argument
@json_option
def status(vehicle: Vehicle | BrokenFile, as_json: bool) -> None:
    """Show the generation, the pool and its sources, and who still lacks keys.

    \b
    Example:
      secoc keys status vehicle/vehicle.toml --json
    """
    _print_status(ask(vehicle, SERVICE, Request("status")), as_json)


@keys.command()
@running_vehicle_argument
@click.option(
    "--force", is_flag=True, help="Do not wait for ECUs that are off; they then need the service once."
)
@click.option("--static", is_flag=True, help="Replace the static keys instead, at a standstill.")
@json_option
def rotate(vehicle: Vehicle | BrokenFile, force: bool, static: bool, as_json: bool) -> None:
    """Replace every session key, and wait for the switch-over.

    A message whose sender or receiver is off keeps its key until that ECU is back, and the command exits 1.

    \b
    Example:
      secoc keys rotate vehicle/vehicle.toml
    """
    if static:
        return ecu_keys.rotate_static(vehicle, force=force, as_json=as_json)
    state = ask(vehicle, SERVICE, Request("rotate", force=force))
    deadline = time.monotonic() + _ROTATION_PATIENCE_S
    while state["rotating"]:
        if time.monotonic() > deadline:
            raise SecocError("the rotation is still waiting for keys; see `secoc keys status`")
        time.sleep(0.02)
        state = ask(vehicle, SERVICE, Request("status"))
    if not as_json and state["waiting_for"]:
        absent = ", ".join(state["waiting_for"])
        say(f"Some messages keep their old keys, since they wait for {absent}. Start those, or use --force.")
    elif not as_json:
        say("Rotated. A node that is pending gets its keys when it next runs.")
    _print_status(state, as_json)
    finish_with(not state["waiting_for"])


@keys.command()
@running_vehicle_argument
@json_option
def reload(vehicle: Vehicle | BrokenFile, as_json: bool) -> None:
    """Make the running service read its files again, which opens an update or rolls one back.

    \b
    Example:
      secoc keys reload vehicle/vehicle.toml
    """
    state = ask(vehicle, SERVICE, Request("reload"))
    if as_json:
        return print_json(state)
    say(f"The key service has version {state['version']}.")
    if state["update"]:
        say("An update is open. `secoc keys status` shows its progress, and `secoc keys finish` ends it.")


@keys.command()
@running_vehicle_argument
@click.option("--force", is_flag=True, help="Do not wait for ECUs that are off or have the old files.")
@json_option
def finish(vehicle: Vehicle | BrokenFile, force: bool, as_json: bool) -> None:
    """Finish an update: senders and receivers that it has removed lose their keys.

    Going back after this is an update of its own, for which ECUs need the service.

    \b
    Example:
      secoc keys finish vehicle/vehicle.toml
    """
    state = ask(vehicle, SERVICE, Request("finish", force=force))
    if not as_json:
        say(f"The update to {state['version']} is finished. The nodes now catch up.")
    _print_status(state, as_json)


@keys.command("dev-ca")
@vehicle_argument
@click.option("-o", "--output", required=True, type=FILE, metavar="DIR")
@click.option("--tester", "testers", multiple=True, metavar="NAME=ROLE", help="Also one for this tester.")
def dev_ca(vehicle: Vehicle, output: Path, testers: Sequence[str]) -> None:
    """Make a development CA, and certificates for the service, every node and testers.

    \b
    Examples:
      secoc keys dev-ca vehicle/vehicle.toml -o vehicle/certificates
      secoc keys dev-ca vehicle/vehicle.toml -o vehicle/certificates --tester garage=workshop
    """
    from keymgmt.enrolment.development_ca import make_certificates

    if not (vehicle.has_key_service or vehicle.diagnostics.roles or testers):
        raise InputError(f"{vehicle.path} has no session keys and no roles, so nobody needs a certificate")
    service = vehicle.key_service.node if vehicle.has_key_service else None
    nodes = [role.name for role in vehicle.session_roles]
    made = make_certificates(output, service, nodes, [_tester(vehicle, text) for text in testers])
    say(f"Made {len(made)} certificates in {output}.")
    if service:
        say("For enrolment, name ca.pem and service.* in [key_service.enrolment].")
    if vehicle.diagnostics.roles:
        say("For testers, name ca.pem as `ca` in [diagnostics]. Their files are tester-NAME.pem and .key.")


def _tester(vehicle: Vehicle, text: str) -> tuple[str, str]:
    name, _, written = map(str.strip, text.rpartition("="))
    if (role := spelled(written, vehicle.diagnostics.roles)) is None:
        hint = suggest(written, vehicle.diagnostics.roles) or f"; add [diagnostics.roles.{written}]"
        raise InputError(f"{vehicle.path} has no role {written!r}{hint}")
    return name or role, role


@click.command()
@vehicle_argument
@node_option
@click.option("--ca", required=True, type=FILE, help="The CA that signed the service's certificate.")
@click.option("--certificate", required=True, type=FILE, help="This ECU's, naming the node.")
@click.option("--private-key", required=True, type=FILE)
@click.option("--timeout", type=SECONDS, default=30, metavar="SECONDS")
def enrol(
    vehicle: Vehicle, node: str, ca: Path, certificate: Path, private_key: Path, timeout: float
) -> None:
    """On a blank ECU: get a device key over the bus, after `keys admit`.

    \b
    Example:
      secoc enrol vehicle.toml --node Brake --ca ca.pem \\
        --certificate node-Brake.pem --private-key node-Brake.key
    """
    from keymgmt.enrolment.exchange import tls_context
    from secoc.runtime.enrol import enrol as enrol_node

    enrol_node(vehicle, node, tls_context(ca, certificate, private_key, service=False), timeout)
    say(f"{node} is enrolled, and can now join.")


for _command in (ecu_keys.load, ecu_keys.revoke, ecu_keys.replace, ecu_keys.admit):
    keys.add_command(_command)
for _command in (backups.backup, backups.restore, backups.recover):
    keys.add_command(_command)


def _print_status(state: ServiceStatus, as_json: bool) -> None:
    if as_json:
        print_json(state)
    else:
        terminal.console().print(service_status(state))
