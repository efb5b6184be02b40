"""Rewrite a vehicle.toml of format 1 as format 2, keeping its comments and its layout."""

from collections.abc import Iterator
from itertools import count

from dbc.config.load import build_vehicle
from dbc.message import Secured
from dbc.model import PLACEHOLDERS, Vehicle
from dbc.planner.editing import Editor
from dbc.planner.pinning import pin
from dbc.planner.timekeepers import choose_timekeepers


def upgraded(old: Vehicle, text: str) -> tuple[str, Vehicle, list[str]]:
    """The new text, what it loads as, and what has changed. Raises VehicleError if format 2 refuses it."""

    def load() -> Vehicle:
        source = editor.source
        return build_vehicle(source, source.parse())

    editor, notes = Editor(old.path, text), []
    editor.set(("format",), 2)
    for message, data_id in _renumbered(old):
        editor.set(("buses", message.bus, "messages", message.name, "data_id"), data_id)
        notes.append(f"{message.label} has the data id {data_id}, since each now names a key")
    for node in sorted(old.node_settings.keys() & PLACEHOLDERS.values()):
        editor.set(("nodes", node, "fitted"), False)
    for message in load().session_messages:
        if len(message.senders) > 1:  # the others have no stores yet
            editor.set(("buses", message.bus, "messages", message.name, "sender"), message.sender)
            notes.append(f"{message.label} keeps its one sender; remove `sender` to allow all of the DBC's")
    vehicle = load()
    for domain in vehicle.domains:
        timekeepers = choose_timekeepers(vehicle, vehicle.buses[domain.bus])
        editor.set(("buses", domain.bus, "timekeepers"), timekeepers)
        notes.append(
            f"{' and '.join(timekeepers)} keep the time of {domain.bus}; docs/planning.md says how to choose"
        )
    pin(editor, load(), meanings_of=old.buses)
    return editor.text, load(), notes


def _renumbered(vehicle: Vehicle) -> Iterator[tuple[Secured, int]]:
    used = {message.layout.data_id for message in vehicle.secured}
    free, seen = (number for number in count(1) if number not in used), set()
    for message in vehicle.session_messages:
        if message.layout.data_id in seen:
            yield message, next(free)
        seen.add(message.layout.data_id)
