"""generate"""

from pathlib import Path

import click

from dbc.model import Vehicle
from keymgmt.session.owners import check_owners
from keymgmt.storage.export import owners_at_hand
from secoc_tools.cli.common import FILE, json_option, note, print_json, say, vehicle_argument
from secoc_tools.firmware.folder import write_folder
from secoc_tools.firmware.footprint import footprint
from secoc_tools.firmware.tables import Tables


@click.command()
@vehicle_argument
@click.option("--node", required=True, help="The node to generate.")
@click.option("-o", "--output", required=True, type=FILE, metavar="DIR")
@click.option(
    "--without-joining",
    is_flag=True,
    help="Leave out the key service's side. Each change of keys then needs a new store image.",
)
@json_option
def generate(vehicle: Vehicle, node: str, output: Path, without_joining: bool, as_json: bool) -> None:
    """Write a node in C: the library, its tables, a Makefile and a CMake file. They hold no secret.

    \b
    Example:
      secoc generate vehicle/vehicle.toml --node Brake -o brake
      make -C brake
    """
    vehicle.check_unblocked()
    check_owners(vehicle, owners_at_hand(vehicle))  # a C node's store cannot say whose keys it holds
    tables = Tables(vehicle, vehicle.role(node), joining=not without_joining)
    write_folder(tables, output)
    size = footprint(tables)
    if tables.node == vehicle.gateway.node and vehicle.routes:
        note(f"warning: a C node does not route; {tables.node}'s routes need `secoc gateway`")
    if as_json:
        return print_json({"node": tables.node, "messages": len(tables.messages)} | size._asdict())
    say(f"Wrote {tables.node}, with {len(tables.messages)} secured messages, to {output}.")
    say("On a Cortex-M4 it takes:")
    say(f"  flash  about {size.code_bytes:,} bytes of code without AES, and {size.table_bytes:,} of tables")
    say(f"  RAM    {size.ram_bytes:,} bytes, and the stack")
    say(f"  store  two flash banks of {size.bank_bytes:,} bytes; `secoc keys export` writes them")
