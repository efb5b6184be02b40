"""Rewrite a vehicle.toml of format 1 as format 2, keeping its comments, its layout and its wire."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import count
from typing import Any

from dbc.config.load import build_vehicle
from dbc.config.route_rules import weakly_sourced
from dbc.frames import id_text
from dbc.message import Message, Secured
from dbc.model import PLACEHOLDERS, Bus, Vehicle
from dbc.planner.editing import Editor
from dbc.planner.pinning import pin
from dbc.planner.timekeepers import choose_timekeepers
from dbc.planner.written import format_keys


class Upgrade:
    """`text` is the new file, `vehicle` what it loads as, and `notes` what the operator should know."""

    def __init__(self, old: Vehicle, text: str) -> None:
        self._old, self._editor = old, Editor(old.path, text)
        self.notes: list[str] = []
        pin(self._editor, old)
        for name, bus in old.buses.items():
            self._write_down(name, bus)
        self._accept_weak_sources()
        for message, data_id in _renumbered(old):
            self._set(message, "data_id", data_id)
        for node in sorted(old.node_settings.keys() & PLACEHOLDERS.values()):
            self._editor.set(("nodes", node, "fitted"), False)
        self._editor.set(("format",), 2)
        self._name_timekeepers()
        pin(self._editor, self._load(), meanings_of=old.buses)
        self.text, self.vehicle = self._editor.text, self._load()
        self.notes += _differences(old, self.vehicle)

    def _write_down(self, name: str, bus: Bus) -> None:
        """What format 1 has chosen, where format 2 could choose otherwise."""
        if self._editor.get(("buses", name, "bitrate")) is None:
            self._editor.set(("buses", name, "bitrate"), bus.bitrate)
        if any(message.definition.j1939 for message in bus.messages.values()):
            self._editor.set(("buses", name, "match"), "id")
            self.notes.append(
                f"on {name}, J1939 messages with no source_address stay matched by their whole ids, "
                "and a secured PGN from another address is now dropped; see docs/j1939.md"
            )
        for message in (each for each in bus.secured if not each.forwarded):
            if message.definition.j1939 and message.carrier == "isotp":
                for key, value in format_keys(message).items():
                    self._set(message, key, value)
            if (
                message.has_session_key
                and len(message.definition.senders) > 1
                and not self._is_routed(message)
            ):
                self._keep_sender(message)

    def _is_routed(self, message: Secured) -> bool:
        return any(far == message for route in self._old.routes for _, far in route.pairs)

    def _keep_sender(self, message: Secured) -> None:
        """The DBC's other senders have no stores yet."""
        places = ("buses", message.bus), ("buses", message.bus, "messages", message.name)
        if all(self._editor.get((*at, key)) is None for at in places for key in ("sender", "senders")):
            self._set(message, "sender", message.sender)
            self.notes.append(
                f"{message.label} keeps its one sender; remove `sender` to allow all of the DBC's"
            )

    def _accept_weak_sources(self) -> None:
        for route, text in weakly_sourced(self._old):
            self._editor.set(("routes", self._old.routes.index(route), "accept_weak_source"), True)
            self.notes.append(f"{text}; its route now says accept_weak_source")

    def _name_timekeepers(self) -> None:
        vehicle = self._load()
        for bus in (vehicle.buses[domain.bus] for domain in vehicle.domains):
            names = choose_timekeepers(vehicle, bus)
            self._editor.set(("buses", bus.name, "timekeepers"), names)
            self.notes.append(
                f"{' and '.join(names)} keep the time of {bus.name}; docs/planning.md says how to choose"
            )

    def _set(self, message: Secured, key: str, value: object) -> None:
        self._editor.set(("buses", message.bus, "messages", message.name, key), value)

    def _load(self) -> Vehicle:
        source = self._editor.source
        return build_vehicle(source, source.parse())


def _renumbered(vehicle: Vehicle) -> Iterator[tuple[Secured, int]]:
    """Each data id now names a key."""
    used = {message.layout.data_id for message in vehicle.secured}
    free, seen = (number for number in count(1) if number not in used), set()
    for message in vehicle.session_messages:
        if message.layout.data_id in seen:
            yield message, next(free)
        seen.add(message.layout.data_id)


def _differences(old: Vehicle, new: Vehicle) -> Iterator[str]:
    """Whatever shows on the wire, beyond the key protocol itself."""
    for name, bus in old.buses.items():
        later = new.buses[name]
        pairs = [(name, _wire_of_bus(bus), _wire_of_bus(later))]
        pairs += [
            (each.label, _wire_of(each), _wire_of(later.messages[each.name]))
            for each in bus.messages.values()
        ]
        for label, before, after in pairs:
            for key in (key for key in before if before[key] != after.get(key)):
                yield f"on the wire, {label} changes its {key} from {before[key]} to {after.get(key)}"


def _wire_of_bus(bus: Bus) -> dict[str, Any]:
    return {
        "bitrate": bus.bitrate,
        "data_bitrate": bus.data_bitrate,
        "sync": bus.sync,
        "key_ids": bus.key_ids,
    }


def _wire_of(message: Message) -> dict[str, Any]:
    frames = [(id_text(can_id), length, flags) for can_id, length, flags in message.frames()]
    wire = {"frames": frames, "matching by PGN": message.by_pgn}
    if isinstance(message, Secured):
        layout = asdict(message.layout)
        layout["MAC's cover of the destination"] = layout.pop("addressed")
        wire |= {"carrier": message.carrier, "senders": message.senders} | layout
    return wire
