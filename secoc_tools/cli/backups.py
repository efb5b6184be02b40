"""keys backup, keys restore, keys recover"""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from dbc.errors import InputError
from dbc.model import SERVICE, Vehicle
from gateway.daemons import operator
from gateway.daemons.control import BrokenFile
from keymgmt.hsm.backends import CHIPS
from keymgmt.storage.backup import back_up
from keymgmt.storage.folder import hsm_settings, open_store
from keymgmt.storage.recovery import Recovery
from keymgmt.storage.secret_files import read_secret
from secoc_tools.cli.common import (
    FILE,
    json_option,
    note,
    print_json,
    running_vehicle_argument,
    say,
    stored_vehicle_argument,
)
from secoc_tools.cli.outputs import BACKUP, check_output
from secoc_tools.report.status import forgeable_text

_passphrase_option = click.option(
    "--passphrase-file", type=FILE, help="Of the backup.  [default: that of the service's store, or ask]"
)
_revoke_option = click.option(
    "--revoke",
    "named",
    multiple=True,
    metavar="NODE",
    help="An ECU that was revoked or replaced since the backup, beyond those that the others can name.",
)


@click.command()
@stored_vehicle_argument
@click.option("-o", "--output", required=True, type=FILE)
@_passphrase_option
def backup(vehicle: Vehicle, output: Path, passphrase_file: Path | None) -> None:
    """Write the key service's store to an encrypted file. The service may be running.

    \b
    Example:
      secoc keys backup vehicle/vehicle.toml -o truck.backup --passphrase-file phrase
    """
    check_output(output, vehicle, may_replace=BACKUP)
    contents = back_up(vehicle, output, _passphrase(vehicle, passphrase_file, confirm=True))
    say(f"Wrote {output}, which has {contents.revocations} revocations. Back up again after each new one.")
    if contents.backend in CHIPS:
        note(
            f"warning: the keys stay in the {contents.backend} back end, so the backup needs that same chip."
        )


@click.command()
@stored_vehicle_argument
@click.argument("file", type=FILE)
@_passphrase_option
@_revoke_option
def restore(vehicle: Vehicle, file: Path, passphrase_file: Path | None, named: Sequence[str]) -> None:
    """Put a backup in the place of the key service's store. A store that is newer stays.

    \b
    Example:
      secoc keys restore vehicle/vehicle.toml truck.backup --passphrase-file phrase
    """
    result = operator.restore(vehicle, file, _passphrase(vehicle, passphrase_file, confirm=False), named)
    if not result.taken:
        say(f"The service's store is no older than {file}, so it stays as it is.")
        return
    say(f"Restored the service's store, with {result.revocations} revocations.")
    _print_recovery(result.recovery)
    if vehicle.needs_upgrade:
        note("warning: in format 1 no ECU stores revocations, so repeat each one that came after the backup.")
    else:
        say(
            "Every session, sync and time key is made anew, so each ECU needs the key service once.\n"
            "Start it and the ECUs, and run `secoc keys recover`. `secoc keys status` lists who is left."
        )
    _print_forgeable(vehicle)


@click.command()
@running_vehicle_argument
@_revoke_option
@json_option
def recover(vehicle: Vehicle | BrokenFile, named: Sequence[str], as_json: bool) -> None:
    """After a restore: revoke again whom the ECUs know to be revoked, and replace every session key.

    \b
    Example:
      secoc keys recover vehicle/vehicle.toml
    """
    result = operator.recover(vehicle, named)
    if as_json:
        return print_json(result._asdict())
    _print_recovery(result)
    if not (result.revoked or result.witnesses):
        say("No ECU that has been heard knows of a revocation that the service lacks.")
    _print_forgeable(vehicle)


def _print_forgeable(vehicle: Vehicle | BrokenFile) -> None:
    if isinstance(vehicle, Vehicle) and vehicle.pool_keys:
        with open_store(vehicle, SERVICE, "read") as service:
            if labels := operator.forgeable(vehicle, service):
                say(forgeable_text(labels))


def _passphrase(vehicle: Vehicle, file: Path | None, *, confirm: bool) -> str:
    settings = hsm_settings(vehicle, SERVICE)
    if file:
        passphrase = read_secret(Path(), str(file), None)
    else:
        passphrase = read_secret(
            vehicle.path.parent, settings.passphrase_file, settings.passphrase_credential
        )
    if not passphrase and sys.stdin.isatty():
        passphrase = click.prompt(
            "Passphrase", hide_input=True, confirmation_prompt=confirm, err=True
        ).strip()
    if not passphrase:
        raise InputError("a backup is encrypted; give --passphrase-file, or set passphrase_file under [hsm]")
    return passphrase


def _print_recovery(result: Recovery) -> None:
    if result.witnesses:
        say(f"Took over what {', '.join(result.witnesses)} had stored. Every session key is being replaced.")
    for node in result.revoked:
        if node in result.replaced:
            say(f"The discarded {node} is out, and its replacement is in force again.")
        else:
            say(f"{node} is revoked. If the vehicle has a new one, key that with `secoc keys replace`.")
