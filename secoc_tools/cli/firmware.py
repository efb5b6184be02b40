"""generate"""

import re
from pathlib import Path

import click

from dbc.model import Vehicle
from keymgmt.session.owners import check_owners
from keymgmt.storage.export import owners_at_hand
from keymgmt.storage.image import COUNTER_BANK_BYTES, ROW_BYTES
from secoc_tools.cli.common import FILE, json_option, note, print_json, say, vehicle_argument
from secoc_tools.firmware.bounds import FLASH_READS, bounds
from secoc_tools.firmware.drivers import TASK_MS, filters, receive_queue_frames, transmit_queue_frames
from secoc_tools.firmware.folder import write_folder
from secoc_tools.firmware.footprint import footprint
from secoc_tools.firmware.tables import Tables

_HSM_BLOCK_MS = 0.05
_ERASE_CYCLES = 100_000


def _c_name(text: str) -> str:
    if text and not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,30}", text):
        raise ValueError("it takes a letter, and then up to 30 letters, digits and underscores")
    return text


@click.command()
@vehicle_argument
@click.option("--node", required=True, help="The node to generate.")
@click.option("-o", "--output", required=True, type=FILE, metavar="DIR")
@click.option(
    "--without-joining",
    is_flag=True,
    help="Leave out the key service's side. Each change of keys then needs a new store image.",
)
@click.option(
    "--prefix",
    type=_c_name,
    default="",
    metavar="NAME",
    help="Name its symbols and build targets apart, so that several nodes can be in one build.",
)
@click.option(
    "--filters",
    "most_filters",
    type=click.IntRange(2),
    metavar="N",
    help="Join acceptance filters until each bus has so many. They then let other frames in too.",
)
@json_option
def generate(
    vehicle: Vehicle,
    node: str,
    output: Path,
    without_joining: bool,
    prefix: str,
    most_filters: int | None,
    as_json: bool,
) -> None:
    """Write a node in C: the library, its tables, a Makefile and a CMake file. They hold no secret.

    \b
    Example:
      secoc generate vehicle/vehicle.toml --node Brake -o brake
      make -C brake
    """
    vehicle.check_unblocked()
    check_owners(vehicle, owners_at_hand(vehicle))  # a C node's store cannot say whose keys it holds
    role = vehicle.role(node)
    tables = Tables(vehicle, role, joining=not without_joining, prefix=prefix, most_filters=most_filters)
    write_folder(tables, output)
    size = footprint(tables)
    if tables.node == vehicle.gateway.node and vehicle.routes:
        note(f"warning: a C node does not route; {tables.node}'s routes need `secoc gateway`")
    if as_json:
        return print_json(
            {"node": tables.node, "messages": len(tables.messages), **size._asdict()}
            | {"most_aes_blocks": bounds(tables)._asdict(), "buses": _drivers(tables)}
            | {"counter_rows_an_hour": tables.static.rows_an_hour}
        )
    say(f"Wrote {tables.node}, with {len(tables.messages)} secured messages, to {output}.")
    say("On a Cortex-M4 it takes:")
    say(f"  flash  about {size.code_bytes:,} bytes of code without AES, and {size.table_bytes:,} of tables")
    say(f"  RAM    {size.ram_bytes:,} bytes, and the stack")
    say(f"  store  two flash banks of {size.bank_bytes:,} bytes; `secoc keys export` writes them")
    _say_bounds(tables)
    say(f"With a task of {TASK_MS} ms, its driver needs:")
    for bus, needs in _drivers(tables).items():
        say(
            f"  {bus}  {needs['filters']} acceptance filters, and queues of {needs['receive_queue_frames']} "
            f"frames to receive and {needs['transmit_queue_frames']} to send"
        )
    _say_wear(tables)


def _drivers(tables: Tables) -> dict[str, dict[str, int]]:
    needs = {}
    for bus in tables.role.buses:
        passing = filters(tables, bus, tables.most_filters)
        needs[bus.name] = {
            "filters": len(passing),
            "receive_queue_frames": receive_queue_frames(tables, bus, passing),
            "transmit_queue_frames": transmit_queue_frames(tables, bus),
        }
    return needs


def _say_bounds(tables: Tables) -> None:
    most = bounds(tables)
    say(f"No call waits. In AES blocks, and in time on an HSM with {_HSM_BLOCK_MS * 1000:g} us for one:")
    rows = {
        "a genuine PDU": most.usual_frame,
        "secoc_send at most": most.send,
        "secoc_receive at most": most.receive,
        "secoc_poll at most": most.poll,
    }
    for call, blocks in rows.items():
        say(f"  {call:22} {blocks:6,}  {blocks * _HSM_BLOCK_MS:6.2f} ms")
    say(f"  A poll also reads up to {FLASH_READS} rows of flash, and begins one write or erase at most.")


def _say_wear(tables: Tables) -> None:
    static = tables.static
    if tables.joining:
        say("While erases are forbidden, the store takes one change of keys. Later ones stay in RAM.")
    if not static.marks:
        return
    say(f"Its counters need two more banks, here of {COUNTER_BANK_BYTES:,} bytes each.")
    if static.rows_an_hour:
        hours = (COUNTER_BANK_BYTES // ROW_BYTES - static.copy_rows) / static.rows_an_hour
        say(f"  It writes up to {static.rows_an_hour:,} rows of {ROW_BYTES} bytes an hour.")
        say(f"  While erases are forbidden, an erased bank lasts {60 * hours:,.0f} minutes.")
        say(f"  Flash that takes {_ERASE_CYCLES:,} erases lasts {2 * hours * _ERASE_CYCLES:,.0f} hours.")
    if any(map(static.is_master, static.synced.values())):
        say("  As the sync master it writes once at each start.")
    if rare := sum(not message.cycle_ms for message in static.singles):
        say(f"  {rare} of its messages have no cycle time, and may cost a row for each frame.")
