"""export-dbc, export-arxml"""

import sys
from pathlib import Path
from urllib.parse import quote

import click

from dbc.errors import InputError, printable, spelled
from dbc.files import write_bytes
from dbc.formats.export import export_dbc as exported
from dbc.model import Vehicle
from secoc_tools.cli.common import FILE, bus_named, say, stored_vehicle_argument
from secoc_tools.cli.outputs import ARXML, DATABASE, check_output


@click.command("export-dbc")
@stored_vehicle_argument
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
    for path in paths:
        check_output(path, vehicle, may_replace=DATABASE)
    for path, each in paths.items():
        _write(path, exported(vehicle, each))


@click.command("export-arxml")
@stored_vehicle_argument
@click.option("-o", "--output", type=FILE, default="-", help="An .arxml file.")
@click.option("--node", help="Only this ECU's extract.")
def export_arxml(vehicle: Vehicle, output: Path, node: str | None) -> None:
    """Write the secured vehicle as an AUTOSAR system description. It holds no key.

    \b
    Example:
      secoc export-arxml vehicle --node Brake -o brake.arxml
    """
    from dbc.formats.arxml import export

    check_output(output, vehicle, may_replace=ARXML)
    node = node and (spelled(node, vehicle.legacy_nodes) or vehicle.role(node).name)
    _write(output, export.export_arxml(vehicle, node))


def _write(path: Path, content: bytes) -> None:
    if str(path) == "-":
        shown = (
            printable(content.decode(errors="replace").replace("\r", "")) if sys.stdout.isatty() else content
        )
        click.echo(shown, nl=False)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, content)
        say(f"Wrote {path}")
