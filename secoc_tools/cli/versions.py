"""diff, upgrade"""

from pathlib import Path

import click

from dbc.config.load import load_vehicle
from dbc.errors import some
from dbc.planner.difference import difference
from secoc_tools.cli.common import (
    FILE,
    json_option,
    print_json,
    say,
)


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
    say("From version {} to {}".format(*result["versions"]))
    for what in ("added", "removed", "changed"):
        for label in result[what]:
            say(f"{what:8} {label}")
    for label in result["reused_data_ids"]:
        say(f"warning: {label} has the data id of another message, so its key is refused; use `plan --from`")
    for label in result["blocked"]:
        say(f"{label} is blocked until the update is finished, since secoc has used its id")
    for what in result["moved"]:
        say(f"{what} moves, and its old id serves too until the update is finished")
    for what in result["cut_off"]:
        say(f"warning: {what} moves, so ECUs of the two versions lose each other; use `plan --from`")
    for node, labels in result["observing"].items():
        say(f"{node} observes {len(labels)} messages, which are not protected there: {some(labels)}")
    for label in result["takes_ids"]:
        say(
            f"warning: {label} takes an id that secoc has used, so old ECUs' frames pass as its data; "
            "use `plan --from`, or list the id in `former_ids`"
        )
    for label in result["misread"]:
        say(
            f"warning: {label} has other signals but looks the same on the wire, "
            "so an ECU of one version would misread it from an ECU of the other"
        )
    order = ", ".join(result["order"])
    say(f"Update these ECUs, best in this order: {order}" if order else "No ECU needs the new files.")
    for outage in result["down"]:
        say(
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

    say("\n".join(convert(vehicle)))
