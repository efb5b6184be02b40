"""Apply the options of `plan` to the buses and messages that a vehicle has already."""

import glob
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

from dbc.config import schema
from dbc.config.defaults import OF_FORMAT
from dbc.config.drafts import Draft
from dbc.config.resolve import Resolver
from dbc.database import Database, Definition
from dbc.errors import folded, spelled
from dbc.formats.databases import is_arxml
from dbc.frames import with_flag
from dbc.model import Vehicle
from dbc.planner.editing import Editor
from dbc.planner.observed import Observed
from dbc.planner.request import PlanRequest
from dbc.planner.revision import Revision
from dbc.planner.routing import ACTIONS
from dbc.planner.timekeepers import choose_timekeepers
from dbc.planner.toml_text import toml_text

_OF_SECURITY = (
    "data_id",
    "carrier",
    "mac_bits",
    "freshness_bits",
    "companion_id",
    "flow_control_id",
    "meaning",
    "profile",
    "key",
)
_RENAMINGS = ("far_names", "far_ids")
_TIME_FRAME_LENGTHS = {1, 8}  # another maker's message on the same id would have only one
_MEASURED = ("cycle_ms", "source_address", "length_bytes", "dynamic_length", "header_bytes", "fd", "brs")


def set_bus_options(editor: Editor, request: PlanRequest, bus: str, table: schema.BusTable) -> Iterator[str]:
    """Yields each key that has changed."""
    keys = dict(request.bus_keys)
    if request.channels[bus] != str(bus if table.channel is None else table.channel):
        keys["channel"] = request.channels[bus]
    if table.data_bitrate is None and request.fd:
        usual = request.databases[bus].data_bitrate or schema.USUAL_DATA_BITRATE
        keys["data_bitrate"] = request.data_bitrate or usual
    elif table.data_bitrate and request.data_bitrate:
        keys["data_bitrate"] = request.data_bitrate
    for key, value in keys.items():
        if editor.get(("buses", bus, key)) != value:
            editor.set(("buses", bus, key), value)
            yield key


def read_anew(earlier: Vehicle | None, databases: Mapping[str, Database]) -> Iterator[str]:
    """The buses in whose ARXML the earlier format has found less, or other things, than the newest does."""
    if earlier is None or OF_FORMAT[earlier.format].reads_whole_arxml:
        return
    for name, bus in earlier.buses.items():
        if is_arxml(bus.files[0]):
            before = [
                _reading(m.definition) for m in bus.messages.values() if m.name in databases[name].messages
            ]
            if sorted(before) != sorted(map(_reading, databases[name].messages.values())):
                yield name


def _reading(definition: Definition) -> str:
    ends = definition.senders, definition.receivers
    return repr(
        (
            definition.name,
            definition.id,
            definition.fd,
            ends,
            sorted(definition.security.items()),
            definition.unsupported,
        )
    )


def with_earlier_stacks(request: PlanRequest, earlier: schema.Document) -> PlanRequest:
    """So that new messages are planned for the ECUs as the file has them."""
    drawn = {node for database in request.databases.values() for node in database.nodes}
    written = ((spelled(name, drawn), table.stack) for name, table in earlier.nodes.items())
    return replace(
        request, stacks=[*((glob.escape(node), stack) for node, stack in written if node), *request.stacks]
    )


def set_stacks(file: Revision, request: PlanRequest) -> list[str]:
    """Returns the nodes that have come onto secoc."""
    promoted = []
    for node, stack in request.stack_of.items():
        if stack != (file.editor.get(("nodes", node, "stack")) or "secoc"):
            file.editor.set(("nodes", node, "stack"), stack)
            file.note(f"now {stack}", [node])
            promoted += [node] if stack == "secoc" else []
    return promoted


def replace_foreign_timekeepers(file: Revision, foreign: Container[str]) -> None:
    """And the master of a sync."""
    buses = file.document().buses
    for bus in (bus for bus, table in buses.items() if table.sync.master in foreign):
        file.editor.remove(("buses", bus, "sync", "master"))
    kept = {
        bus: [node for node in table.timekeepers if node not in foreign]
        for bus, table in buses.items()
        if any(node in foreign for node in table.timekeepers)
    }
    for bus, nodes in kept.items():
        file.editor.set(("buses", bus, "timekeepers"), nodes)
    for bus, nodes in kept.items():
        vehicle = file.build()
        others = [node for node in choose_timekeepers(vehicle, vehicle.buses[bus]) if node not in nodes]
        file.editor.set(("buses", bus, "timekeepers"), [*nodes, *others][: schema.MAX_TIMEKEEPERS])
        file.note("given other timekeepers", [bus])


def replace_absent_timekeepers(file: Revision) -> None:
    """Where this variant of the vehicle has none of a bus's timekeepers."""
    is_fitted = file.resolved().is_fitted
    for bus, table in file.document().buses.items():
        if table.timekeepers and not any(map(is_fitted, table.timekeepers)):
            vehicle = file.build()
            if nodes := list(filter(is_fitted, choose_timekeepers(vehicle, vehicle.buses[bus]))):
                file.editor.set(("buses", bus, "timekeepers"), nodes)
                file.note("given other timekeepers", [bus])


def tidy_plain(file: Revision) -> None:
    """A message that has got a table of its own leaves its bus's `plain` list."""
    for bus, table in file.document().buses.items():
        listed = set(map(folded, table.messages))
        if not listed.isdisjoint(map(folded, table.plain)):
            file.editor.set(
                ("buses", bus, "plain"), [name for name in table.plain if folded(name) not in listed]
            )


def unsecure(editor: Editor, draft: Draft) -> None:
    for key in (key for key in _OF_SECURITY if key in draft.own):
        editor.remove((*draft.at, key))
    editor.set((*draft.at, "secured"), False)


def take_measurements(editor: Editor, draft: Draft, measured: Mapping[str, Any]) -> list[str]:
    """What the user has written stays. Returns the keys that are new."""
    keys = [key for key in _MEASURED if key in measured and key not in draft.own]
    if keys and not (draft.own or draft.secured):  # or its new table would secure it
        editor.set((*draft.at, "secured"), False)
    for key in keys:
        editor.set((*draft.at, key), measured[key])
    return keys


def is_secured_log(table: schema.BusTable, observed: Observed | None) -> bool:
    """Its lengths would include trailers, and secoc's own frames would count as strangers."""
    lengths = observed.lengths if observed else {}
    time_ids = (with_flag(each) for each in table.time_ids.values())
    return any(can_id in lengths and lengths[can_id].keys() >= _TIME_FRAME_LENGTHS for can_id in time_ids)


def take_other_traffic(editor: Editor, bus: str, table: schema.BusTable, rows: list[Any]) -> bool:
    """Returns whether any id is new."""
    known = {with_flag(frame.id) for frame in table.other_traffic}
    new = [row for row in rows if with_flag(row["id"]) not in known]
    if new:
        written = editor.get(("buses", bus, "other_traffic"))
        editor.set(("buses", bus, "other_traffic"), [*(written.unwrap() if written else ()), *new])
    return bool(new)


def keep_in_route(editor: Editor, number: int, route: schema.RouteTable, names: list[str]) -> None:
    editor.set(("routes", number, "messages"), names)
    for key in (key for key in _RENAMINGS if getattr(route, key)):
        editor.set(("routes", number, key), _renamings(route, names).get(key, {}))


def _renamings(route: schema.RouteTable, names: list[str]) -> dict[str, Any]:
    tables = {
        key: {n: far for n, far in getattr(route, key).items() if spelled(n, names)} for key in _RENAMINGS
    }
    return {key: table for key, table in tables.items() if table}


def refit_routes(editor: Editor, resolved: Resolver) -> list[dict[str, Any]]:
    """Move each message whose ends no longer suit its route's action to a route that does. Returns those."""
    added = []
    for number, route in reversed(list(enumerate(resolved.routes))):
        moved: dict[str, list[str]] = {}
        for near, far in route.pairs:
            action = ACTIONS[near.secured, far.secured]
            if action != route.table.action.replace("forward", "resign"):
                moved.setdefault(action, []).append(near.definition.name)
        gone = {name for names in moved.values() for name in names}
        kept = [near.definition.name for near, _ in route.pairs if near.definition.name not in gone]
        if gone and kept:
            keep_in_route(editor, number, route.table, kept)
        elif gone:
            editor.remove(("routes", number))
        rate = {"max_rate_hz": route.table.max_rate_hz} if route.table.max_rate_hz else {}
        ends = {"from": route.source, "to": route.target}
        added += [
            ends | {"messages": names, "action": action} | rate | _renamings(route.table, names)
            for action, names in moved.items()
        ]
    if added:
        editor.add(toml_text({"routes": added}, {}))
    return added
