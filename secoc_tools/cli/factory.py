"""provision"""

import sys
from collections.abc import Iterable
from pathlib import Path

import click

from dbc.errors import InputError, some
from dbc.model import SERVICE, Vehicle
from keymgmt.storage import factory
from keymgmt.storage import provision as provisioning
from keymgmt.storage.folder import hsm_settings, is_unencrypted
from secoc_tools.cli.common import FILE, json_option, note, print_json, say, vehicle_argument


@click.command()
@vehicle_argument
@click.option("--id", "vehicle_id", metavar="ID", help="The vehicle's id, such as its VIN, for every store.")
@click.option("--ids", type=FILE, help="One id on each line. Each vehicle gets a folder in DIR.")
@click.option(
    "-o", "--output", type=FILE, metavar="DIR", help="Where the stores go.  [default: their folder]"
)
@json_option
def provision(
    vehicle: Vehicle, vehicle_id: str | None, ids: Path | None, output: Path | None, as_json: bool
) -> None:
    """Make the key stores and keys that are missing. No key is ever replaced.

    \b
    Examples:
      secoc provision vehicle/vehicle.toml
      secoc provision vehicle/vehicle.toml --ids vins.txt -o line-7
    """
    if ids and (vehicle_id is not None or not output):
        raise click.UsageError("--ids goes with -o DIR, and without --id")
    if not provisioning.store_owners(vehicle) and (ids or vehicle_id is not None or not as_json):
        raise InputError(f"no node needs a key; set `sender` and `receivers` in {vehicle.path}")
    if ids and output:
        return _fleet(vehicle, factory.read_ids(ids), output, as_json)
    if vehicle.has_key_service and hsm_settings(vehicle, SERVICE).backend.lower() == "pkcs11":
        note("Moving a new key between tokens takes a second or two for each node.")
    vehicle = factory.with_stores_in(vehicle, output) if output else vehicle
    if vehicle_id is None:
        gained = provisioning.provision(vehicle)
    else:
        gained, _ = factory.provision_vehicle(vehicle, factory.clean_id(vehicle_id, "--id"))
    _warn_if_unencrypted(vehicle, (owner for owner, keys in gained.items() if keys))
    if as_json:
        return print_json({"added": gained})
    changed = sum(map(bool, gained.values()))
    folder = output or vehicle.resolve(vehicle.stores.folder)
    say(f"{len(gained)} stores are ready in {folder}; {changed} got keys.")
    if changed:
        service = f" {SERVICE} is the key service's." if SERVICE in gained else ""
        say(f"Give each ECU its own folder and no other.{service}")


def _fleet(vehicle: Vehicle, ids: list[str], folder: Path, as_json: bool) -> None:
    _warn_if_unencrypted(vehicle, provisioning.store_owners(vehicle))
    work = factory.provision_fleet(vehicle, ids, folder)
    with click.progressbar(
        work, len(ids), "Provisioning", hidden=not sys.stderr.isatty(), show_pos=True, file=sys.stderr
    ) as bar:
        results = list(bar)
    factory.write_manifest(folder, [entry for _, entry in results])
    changed, manifest = sum(gained for gained, _ in results), folder / factory.MANIFEST_FILE
    if as_json:
        return print_json({"vehicles": len(ids), "changed": changed, "manifest": str(manifest)})
    say(f"{len(ids):,} vehicles are ready in {folder}; {changed:,} got keys. {manifest} lists them.")


def _warn_if_unencrypted(vehicle: Vehicle, owners: Iterable[str]) -> None:
    if bare := [owner for owner in owners if is_unencrypted(vehicle, owner)]:
        note(f"warning: the keys of {some(bare)} are written unencrypted; set passphrase_file under [hsm]")
