"""What the loader has given out or chosen for a new vehicle, as keys of its file."""

import os
from collections.abc import Container
from functools import reduce
from pathlib import Path
from typing import Any

from dbc.config.time_domains import written_time_ids
from dbc.database import Location
from dbc.meaning import meaning_of
from dbc.message import Secured
from dbc.model import Vehicle
from dbc.planner import suppliers
from dbc.planner.toml_text import Hex

Notes = dict[tuple[str | int, ...], list[str]]  # the comments, by their place


def write_suppliers(document: dict[str, Any], vehicle: Vehicle) -> None:
    profiles = ((at, "autosar-3") for at in suppliers.profiles_to_write(vehicle))
    for (*tables, key), value in (*profiles, *suppliers.given_to_suppliers(vehicle)):
        table: Any = reduce(lambda outer, name: outer.setdefault(str(name), {}), tables, document)
        table[key] = table.get(key, value) if key == "profile" else value
    for table in document["buses"].values():
        table["messages"] = table.pop("messages")


def write_ids(document: dict[str, Any], notes: Notes, vehicle: Vehicle, j1939: Container[str]) -> None:
    """Written out, ids stay put when messages are added later."""
    for name, bus in vehicle.buses.items():
        table = document["buses"][name]
        table["key_ids"] = {node: list(map(Hex.of_frame, ids)) for node, ids in bus.key_ids.items()}
        notes["buses", name, "key_ids"] += ["Each node's key channel: to the service, and back."]
        if not bus.key_ids:
            del table["key_ids"]
        if bus.key_sync_id is not None:
            table["key_sync_id"] = Hex.of_frame(bus.key_sync_id)
        if time_ids := written_time_ids(bus):
            table["time_ids"] = {label: Hex.of_frame(can_id) for label, can_id in time_ids.items()}
            notes["buses", name, "time_ids"] += ["Where each node asks for the time, or tells it."]
        if name in j1939:
            table["addresses"] = {node: Hex(address) for node, address in sorted(bus.addresses.items())}
            notes["buses", name, "addresses"] += ["Each node's J1939 address, from the DBC and the log."]
        table["messages"] = table.pop("messages")
        for message in bus.secured:
            table["messages"][message.name] |= second_ids(message) | _varying(message)
            table["messages"][message.name]["meaning"] = meaning_of(message.definition)


def format_keys(message: Secured) -> dict[str, Any]:
    layout = message.layout
    return {"carrier": message.carrier, "mac_bits": layout.mac_bits, "freshness_bits": layout.freshness_bits}


def _varying(message: Secured) -> dict[str, Any]:
    if not message.definition.varies or message.definition.is_marked:
        return {}
    return {"carrier": message.carrier, "header_bytes": message.layout.header_bytes, "dynamic_length": True}


def second_ids(message: Secured) -> dict[str, Hex]:
    ids = {"companion_id": message.companion_id, "flow_control_id": message.flow_control_id}
    return {key: Hex.of_frame(can_id) for key, can_id in ids.items() if can_id is not None}


def files_from(folder: Path, location: Location) -> str | list[str]:
    """As a bus's `dbc`."""
    files = [_path_from(folder, file) for file in (location.path, *location.others)]
    return files if location.others else files[0]


def _path_from(folder: Path, file: Path) -> str:
    """Relative if the two are neighbours, and so likely to move together."""
    folder, file = folder.resolve(), file.resolve()
    near = len(folder.parts) > 2 and file.is_relative_to(folder.parent)
    return os.path.relpath(file, folder) if near or file.is_relative_to(folder) else str(file)
