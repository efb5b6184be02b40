"""Rewrite a vehicle.toml of format 1 as format 2, keeping its comments and its layout."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import tomlkit

from dbc.config.document import Source
from dbc.config.load import build_vehicle
from dbc.config.time_domains import written_time_ids
from dbc.errors import spelled
from dbc.model import Secured, Vehicle
from dbc.planner.plan import PLACEHOLDERS
from dbc.planner.timekeepers import choose_timekeepers
from dbc.planner.toml_text import Hex


def upgraded(old: Vehicle, text: str) -> tuple[str, Vehicle, list[str]]:
    """The new text, what it loads as, and what has changed. Raises VehicleError if format 2 refuses it."""

    def load() -> Vehicle:
        source = Source(old.path, document.as_string())
        return build_vehicle(source, source.parse())

    document, notes = tomlkit.parse(text), []
    _set(document, "format", 2)
    for message, data_id in _renumbered(old):
        _set(_table(document, "buses", message.bus, "messages", message.name), "data_id", data_id)
        notes.append(f"{message.label} has the data id {data_id}, since each now names a key")
    for node in sorted(old.node_settings.keys() & PLACEHOLDERS.values()):
        _set(_table(document, "nodes", node), "fitted", False)
    vehicle = load()
    for domain in vehicle.domains:
        timekeepers = choose_timekeepers(vehicle, vehicle.buses[domain.bus])
        _set(_table(document, "buses", domain.bus), "timekeepers", timekeepers)
        notes.append(
            f"{' and '.join(timekeepers)} keep the time of {domain.bus}; docs/planning.md says how to choose"
        )
    for name, bus in load().buses.items():
        if bus.key_sync_id is not None:
            _set(_table(document, "buses", name), "key_sync_id", _hex(bus.key_sync_id))
        if time_ids := written_time_ids(bus):
            table = tomlkit.inline_table()
            table.update({label: _hex(can_id) for label, can_id in time_ids.items()})
            _set(_table(document, "buses", name), "time_ids", table)
    return document.as_string(), load(), notes


def _renumbered(vehicle: Vehicle) -> Iterator[tuple[Secured, int]]:
    used = {message.layout.data_id for message in vehicle.secured}
    free, seen = (number for number in count(1) if number not in used), set()
    for message in vehicle.session_messages:
        if message.layout.data_id in seen:
            yield message, next(free)
        seen.add(message.layout.data_id)


def _table(table: Any, *names: str) -> Any:
    for name in names:
        if spelled(name, table) is None:
            table[name] = tomlkit.inline_table()
        table = table[spelled(name, table)]
    return table


def _set(table: Any, key: str, value: object) -> None:
    table[spelled(key, table) or key] = value


def _hex(can_id: int) -> object:
    return tomlkit.value(f"0x{Hex.of_frame(can_id):03X}")
