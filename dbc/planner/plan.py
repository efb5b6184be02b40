"""Draft a vehicle, let the loader give out its ids, choose its formats, and write it all down."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from dbc.config import schema
from dbc.config.document import Source
from dbc.config.load import build_vehicle
from dbc.database import Definition, Location
from dbc.errors import some, spelled
from dbc.frames import J1939_DESTINATION, J1939_PRIORITY, id_text, j1939_free_bits
from dbc.limits import MAX_PDU_BYTES, MIN_CMAC_BITS
from dbc.model import PLACEHOLDERS, Vehicle
from dbc.planner import routing, suppliers
from dbc.planner.choice import AIM_BITS, Chooser
from dbc.planner.observed import Observed, measured
from dbc.planner.request import PlanRequest
from dbc.planner.timekeepers import WHY as WHY_TIMEKEEPERS
from dbc.planner.timekeepers import choose_timekeepers
from dbc.planner.toml_text import Hex, toml_text
from dbc.planner.wiring import wiring
from dbc.planner.written import Notes, files_from, format_keys, write_ids, write_suppliers
from dbc.services import service_by_name, service_of

UNCHOSEN: dict[str, Any] = {
    "carrier": "isotp",
    "mac_bits": 64,
    "freshness_bits": 16,
}  # a format that fits any message
UNCHOSEN_COMPANION: dict[str, Any] = {
    "carrier": "companion",
    "mac_bits": 56,
    "freshness_bits": 8,
}  # and one that fits any frame
_GATEWAY_NAME = re.compile(r"gateway.*|.{0,2}gw[my]?", re.IGNORECASE)
_MAC_SIGNAL = re.compile(r"(.*_)?(authenticator|authinfo|c?mac)", re.IGNORECASE)
_MARK_J1939 = "give it the attribute ProtocolType, or set each one's source_address"
_WHY = {
    "append": "The trailer fits after the payload.",
    "companion": "The frame stays as it is, and the trailer follows in a second one.",
    "isotp": "Too long for one frame, so it is segmented.",
}


class Plan:
    """`text` is vehicle.toml, and `vehicle` what it loads as.

    `document` and `notes` are the text as data, and `open_names` the messages whose format it chose.
    """

    def __init__(self, request: PlanRequest) -> None:
        self._request = request
        self.notes: Notes = defaultdict(list)
        self.open_names: dict[str, list[str]] = defaultdict(list)
        self._data_ids: set[tuple[str | None, int]] = set()  # each with the key that the file names
        self._drawn: list[str] = []
        self._wiring_remarks: list[str] = []
        self._left_out: dict[Definition, str] = {}  # and which service each is
        self._beyond_reach: list[Definition] = []  # because of a legacy ECU
        self._placeholders: Counter[str] = Counter()
        given = {*request.used_data_ids, *(each.security.get("data_id") for each in request.definitions)}
        self._free_data_ids = (number for number in count(1) if number not in given)
        self._selected = self._select()
        self._hub = self._gateway_name()
        self.proposal = routing.propose(request.databases, self._selected, self._hub)
        self.document: dict[str, Any] = {"format": schema.FORMAT}
        self._draft()
        self._name_timekeepers(self._build())
        self._choose(self._build())
        write_ids(self.document, self.notes, self._build(), set(filter(self._is_j1939, request.databases)))
        write_suppliers(self.document, self._build())
        self.text = toml_text(self._shortened(), self.notes)
        source = Source(request.path, self.text)
        self.vehicle = build_vehicle(source, source.parse(), request.databases)

    @property
    def remarks(self) -> list[str]:
        remarks = self._wiring_remarks + [
            f"{number} messages name no {what}; {PLACEHOLDERS[what]} stands in, marked PLACEHOLDER"
            for what, number in self._placeholders.items()
        ]
        remarks += [*routing.announce(self.proposal.routes), *self.proposal.refusals.values()]
        if len(self._request.databases) > 1:
            remarks.append(f"{self._hub} is the gateway; to choose another ECU, edit `node` under [gateway]")
        if len(self._request.databases) > 1 and not any(self.proposal):
            remarks.append("the DBCs share no message, so no route is proposed")
        remarks += [
            f"{' and '.join(domain.timekeepers[:-1])} keep the time of {domain.bus}, since they send the "
            "most there; the file says how to choose better"
            for domain in self.vehicle.domains
        ]
        for service in dict.fromkeys(self._left_out.values()):
            names = [definition.name for definition, each in self._left_out.items() if each == service]
            remarks.append(
                f"left unsecured as {service}, since the other end has no key: {some(names, 8)}; "
                "to secure any, remove its `secured = false`"
            )
        if names := [definition.name for definition in self._beyond_reach]:
            remarks.append(
                f"{len(names)} stay plain, since a legacy ECU sends them, or hears them in several frames: "
                + some(names, 8)
            )
        if names := [m.name for m in self.vehicle.secured if m.legacy_receivers and not m.receivers]:
            remarks.append(
                f"only legacy ECUs receive {len(names)} secured messages, so --except would save their load: "
                + some(names, 8)
            )
        remarks += suppliers.remarks_on(self.vehicle)
        remarks += candidates_to_leave_out([message.definition for message in self.vehicle.secured])
        for name, database in self._request.databases.items():
            if names := self._request.observed.get(name, Observed()).from_other_addresses(database):
                remarks.append(
                    f"the log has the PGNs of {some(names)} only from other addresses, which stay unsecured, "
                    f"since {database.path.name} is not marked as J1939; {_MARK_J1939}"
                )
        for bus in (bus for bus in self.vehicle.buses.values() if self._is_j1939(bus.name)):
            nodes = sorted({*bus.key_ids, self._hub} - {*bus.addresses, *PLACEHOLDERS.values()})
            if nodes and bus.key_ids:
                remarks.append(
                    f"no J1939 address is known for {some(nodes)}, so their key and time frames come from "
                    f"spare ones; see [buses.{bus.name}.addresses]"
                )
        if self._drawn:
            remarks.append(
                f"the signals of {len(self._drawn)} messages already draw a SecOC trailer "
                f"({some(self._drawn, 8)}); to talk to those ECUs, see the comments in the file"
            )
        return remarks

    def _select(self) -> set[Definition]:
        request, selected = self._request, set()
        for definition, members in self._candidates():
            marked = definition.security.get("secured")
            is_asked_for = any(map(request.asks_for, (definition, *members)))
            is_wanted = marked or is_asked_for or (marked is None and not request.secure)
            if request.leaves_out(definition) or not is_wanted:
                continue
            service = service_of(definition)
            if service and not (marked or request.names(definition)):
                self._left_out[definition] = service
            elif not self._can_be_secured(definition):
                self._beyond_reach.append(definition)
            else:
                selected.add(definition)
        return selected

    def _candidates(self) -> Iterator[tuple[Definition, list[Definition]]]:
        """Each with the PDUs that it holds. A container is secured whole, unless its file secures those."""
        for database in self._request.databases.values():
            for definition in database.messages.values():
                slots = definition.container.slots if definition.container else ()
                members = [database.messages[slot.name] for slot in slots]
                is_spoken_for = definition.within or any(member.is_marked for member in members)
                if not definition.unsupported and (definition.is_marked or not is_spoken_for):
                    yield definition, members

    def _can_be_secured(self, definition: Definition) -> bool:
        request = self._request
        fits_a_frame = definition.length <= (8 if definition.j1939 and not definition.fd else 64)
        return not request.legacy_among(definition.senders) and (
            fits_a_frame or not request.legacy_among(definition.receivers)
        )

    def _is_j1939(self, bus: str) -> bool:
        return self._request.databases[bus].j1939

    def _gateway_name(self) -> str:
        nodes = Counter(node for database in self._request.databases.values() for node in database.nodes)
        named = [node for node, _ in nodes.most_common() if _GATEWAY_NAME.fullmatch(node)]
        named = [node for node in named if self._request.stack_of.get(node, "secoc") == "secoc"]
        if named:
            return named[0]
        name = "Gateway" if len(self._request.databases) > 1 else "KeyService"
        return f"Secoc{name}" if spelled(name, nodes) else name

    def _draft(self) -> None:
        request, document, notes = self._request, self.document, self.notes
        notes[()] += [
            "Written by `secoc plan`, and yours to edit. Next: `secoc check`, then `secoc provision`.",
            "When a DBC changes, run the same `secoc plan` again, which keeps your edits. Each "
            "`meaning` records a message's signals for that.",
        ]
        if not request.static:
            document["key_service"] = {"node": self._hub, "rotate_after_s": 3600}
            notes[("key_service",)] += [
                'Add monitors = ["Tester"] for a node that holds every key, for `dump`.'
            ]
        routes = self.proposal.routes
        for number, route in enumerate(routes):
            notes["routes", number].append(routing.why_proposed(route))
        if several := len(request.databases) > 1:
            document["gateway"] = {"node": self._hub}
        document["nodes"] = {self._hub: {}} if several or not request.static else {}
        document["nodes"] |= {
            node: {"stack": stack} for node, stack in request.stack_of.items() if stack != "secoc"
        }
        routed = {
            (route["to"], name): route["action"] for route in routes for name in routing.far_names(route)
        }
        document["buses"] = {name: self._bus(name, routed) for name in request.databases}
        document["nodes"] |= {PLACEHOLDERS[what]: {"fitted": False} for what in self._placeholders}
        for what in self._placeholders:
            notes["nodes", PLACEHOLDERS[what]] += [f"PLACEHOLDER where the DBC names no {what}."]
        if not document["nodes"]:
            del document["nodes"]
        document["routes"] = routes

    def _bus(self, name: str, routed: dict[tuple[str, str], str]) -> dict[str, Any]:
        request = self._request
        database, observed = request.databases[name], request.observed.get(name, Observed())
        definitions = database.messages.values()
        location = request.locations.get(name, Location(database.path))
        table: dict[str, Any] = {"dbc": files_from(request.path.parent, location)}
        table |= {key: value for key in ("cluster", "encoding") if (value := getattr(location, key))}
        wired, remarks = wiring(name, database, observed, request)
        table |= {"interface": "softcan", "channel": request.channels[name]} | wired
        self._wiring_remarks += remarks
        self.notes["buses", name, "interface"] += [
            'On a real bus: interface = "socketcan" and channel = "can0".'
        ]
        table |= {"max_load_percent": schema.USUAL_MAX_LOAD_PERCENT} | request.bus_keys
        if (longest := max(definition.length for definition in definitions) + 18) > 4095:
            table["max_pdu_bytes"] = min(longest, MAX_PDU_BYTES)
        if request.static:
            table |= {"profile": "autosar-1", "key": "vehicle"}
        messages, known = {}, set()
        taken = {definition.id & ~J1939_PRIORITY for definition in definitions}
        # Where the DBC has a message for each destination of a PGN, the log's frames are shared out by that.
        destinations = Counter(pgn for pgn, _ in {(_pgn(d), d.id & J1939_DESTINATION) for d in definitions})
        for definition in definitions:
            ids = observed.ids_of(definition, any_destination=destinations[_pgn(definition)] == 1)
            if ids and (ids[0] & 0xFF) != (definition.id & 0xFF):
                address = (definition.id & ~(J1939_PRIORITY | 0xFF)) | (ids[0] & 0xFF)
                ids = [] if address in taken else ids  # another message of the DBC has that source address
                taken.add(address)
            known.update(ids)
            notes = self.notes["buses", name, "messages", definition.name]
            keys = measured(definition, observed, ids, table, notes)
            if definition in self._left_out:
                notes.append(f"Left unsecured as {self._left_out[definition]}.")
            if definition in self._selected:
                action, fd = routed.get((name, definition.name)), "data_bitrate" in table
                messages[definition.name] = self._secure(name, definition, action, keys, fd=fd) | keys
            elif not definition.unsupported or request.leaves_out(definition):
                keys.pop("carrier", None)
                messages[definition.name] = {"secured": False} | keys
        if strangers := sorted(observed.lengths.keys() - known):
            self.notes["buses", name, "other_traffic"] += [
                "In the log but not in the DBC. Their ids stay clear."
            ]
            table["other_traffic"] = [
                {"id": Hex.of_frame(can_id), "length_bytes": max(observed.lengths[can_id])}
                | ({"cycle_ms": cycle} if (cycle := observed.cycle_ms([can_id])) else {})
                | ({"fd": True} if can_id in observed.fd_ids else {})
                for can_id in strangers
            ]
        return table | {"key_ids": {}, "messages": messages}

    def _secure(
        self, bus: str, definition: Definition, routed: str | None, logged: dict[str, Any], *, fd: bool
    ) -> dict[str, Any]:
        at = ("buses", bus, "messages", definition.name)
        notes, given = self.notes[at], definition.security
        place = f"In {definition.within}" if definition.within else id_text(definition.id)
        notes.insert(0, f"{place}, {definition.length} bytes.")
        if routed == "forward":
            return {"receivers": list(definition.receivers)}
        data_id = given.get("data_id")
        if data_id is None or (given.get("key"), data_id) in self._data_ids:
            if data_id is not None:
                notes.append(f"The DBC's data id {data_id} is used twice.")
            data_id = next(self._free_data_ids)
        self._data_ids.add((given.get("key"), data_id))
        keys: dict[str, Any] = {"data_id": data_id}
        senders = (self._hub,) if routed else definition.senders
        if len(senders) > 1 and (self._request.static or given.get("secured")):
            notes.append(f"Only one node can send it: {senders[0]}, not {', '.join(senders[1:])}.")
            senders = senders[:1]
        if not senders:
            keys["sender"] = PLACEHOLDERS["sender"]
        elif len(senders) > 1:
            notes.append(f"{', '.join(senders)} can each send it; set `senders` to name fewer.")
        if all(senders == (node,) for node in definition.receivers):
            keys["receivers"] = [PLACEHOLDERS["receivers"]]
        for what in sorted(keys.keys() & PLACEHOLDERS.keys(), reverse=True):
            self._placeholders[what] += 1
            self.notes[(*at, what)].append("PLACEHOLDER")
        trailer = (given.get("mac_bits", MIN_CMAC_BITS) + given.get("freshness_bits", 8) + 7) // 8
        is_overheard = bool(self._request.legacy_among(definition.receivers))
        is_usable = definition.within or given.get("carrier") == "companion" or not is_overheard
        fits = given.get("carrier") != "inline" or trailer <= definition.length <= 64
        if given.get("secured") and is_usable and fits:
            notes.append("The DBC marks it as secured, so it keeps that layout, under a static key.")
            usual = "autosar-2" if given.get("freshness_full_bits") == 0 else "autosar-1"
            if self._request.static or not self._request.has_autosar_end(definition):
                return keys | {"profile": given.get("profile", usual), "key": given.get("key", "vehicle")}
            if "key" in given:
                self.document["key_service"].setdefault("static_keys", []).append(given["key"])
            fits_the_sync = given.get("freshness_full_bits", 64) == 64 and given.get("freshness_bits", 8) >= 4
            return keys | {"profile": given.get("profile", "autosar-3" if fits_the_sync else usual)}
        if definition.varies:
            notes[0] += " It is a container, which is as long as what it holds."
            widths = UNCHOSEN if fd else UNCHOSEN_COMPANION
            mac_bits = max(widths["mac_bits"], self._request.min_mac_bits or 0)
            return keys | {"mac_bits": mac_bits, "freshness_bits": widths["freshness_bits"]}
        if definition.container:  # it cannot be segmented, even while its format is open
            self.open_names[bus].append(definition.name)
            return keys | UNCHOSEN_COMPANION
        keys |= UNCHOSEN | {"mac_bits": max(AIM_BITS, self._request.min_mac_bits or 0)}
        if is_overheard:
            keys |= UNCHOSEN_COMPANION
        if logged.get("carrier") == "j1939":
            notes[0] += " Too long for one frame, so it goes by J1939's transport protocol."
            return keys
        if "freshness_full_bits" in given:
            keys["freshness_full_bits"] = 64
        if not logged.get("dynamic_length"):
            self.open_names[bus].append(definition.name)
        if any(_MAC_SIGNAL.fullmatch(s.name) and s.length >= 16 for s in definition.signals.values()):
            self._drawn.append(definition.name)
            toyota = {"RESET_FLAG", "MSG_CNT_LOWER", "RESET_CNT"} & definition.signals.keys()
            how = (
                'profile = "toyota" and a key, with no other setting'
                if toyota
                else 'carrier = "inline" and its widths'
            )
            notes.append(
                f"Its signals already draw a SecOC trailer. If ECUs on the bus fill it in, use {how}."
            )
        return keys

    def _shortened(self) -> dict[str, Any]:
        """A plain message of which there is nothing more to say needs no table."""
        buses = {}
        for bus, table in self.document["buses"].items():
            messages = dict(table["messages"])
            bare = [
                name
                for name, keys in messages.items()
                if keys == {"secured": False} and not self.notes["buses", bus, "messages", name]
            ]
            for name in bare:
                del messages[name]
            self.notes["buses", bus, "plain"] = [
                "To secure one of these, run `secoc plan --from` with --secure."
            ]
            buses[bus] = table | {"messages": messages} | ({"plain": bare} if bare else {})
        return self.document | {"buses": buses}

    def _build(self) -> Vehicle:
        source = Source(self._request.path, "")
        return build_vehicle(source, source.document(_plain(self.document)), self._request.databases)

    def _name_timekeepers(self, vehicle: Vehicle) -> None:
        for domain in vehicle.domains:
            self.document["buses"][domain.bus]["timekeepers"] = choose_timekeepers(
                vehicle, vehicle.buses[domain.bus]
            )
            self.notes["buses", domain.bus, "timekeepers"].append(WHY_TIMEKEEPERS)

    def _choose(self, vehicle: Vehicle) -> None:
        for name, bus in vehicle.buses.items():
            chosen, _ = Chooser(vehicle, bus, self.open_names[name]).choose()
            for message in chosen.values():
                self.document["buses"][name]["messages"][message.name] |= format_keys(message)
                self.notes["buses", name, "messages", message.name][0] += f" {_WHY[message.carrier]}"


def candidates_to_leave_out(secured: Sequence[Definition]) -> list[str]:
    """Remarks on the secured messages whose names hint at a tool or a stack that has no key."""
    by_service = defaultdict(list)
    for definition in secured:
        by_service[service_by_name(definition)].append(definition.name)
    return [
        f"secured, though their names suggest {service}; if their other end has no key, "
        f"give --except {shlex.quote(','.join(dict.fromkeys(names)))}"
        for service, names in by_service.items()
        if service
    ]


def _pgn(definition: Definition) -> int:
    return definition.id & ~(j1939_free_bits(definition.id) | 0xFF)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, Hex) else value
