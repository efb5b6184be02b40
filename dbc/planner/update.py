"""The next version of a vehicle: the earlier file, edited only where the DBCs have changed."""

import hashlib
from collections import defaultdict
from dataclasses import replace
from typing import Any

from dbc.config import schema
from dbc.config.document import Place
from dbc.config.drafts import Draft
from dbc.config.drift import undecided
from dbc.config.load import build_vehicle
from dbc.config.resolve import Resolver
from dbc.errors import VehicleError, folded, some, spelled
from dbc.meaning import meaning_of, still_means
from dbc.model import Vehicle
from dbc.planner.choice import Chooser
from dbc.planner.earlier import Earlier
from dbc.planner.editing import Editor
from dbc.planner.pinning import free_taken_ids, pin
from dbc.planner.plan import PLACEHOLDERS, UNCHOSEN, Plan, Request, format_keys, path_from
from dbc.planner.toml_text import toml_text

_GIVEN_OUT = ("key_ids", "key_sync_id", "time_ids", "companion_id", "flow_control_id")


class Update:
    """It has `text`, `vehicle`, `advice` and `remarks`, as a `Plan` has."""

    def __init__(self, earlier: Earlier, request: Request) -> None:
        self._earlier, self._request = earlier, request
        self.advice: list[str] = []
        self._news: dict[str, list[str]] = defaultdict(list)
        self._doubts: list[str] = []
        self._changed: set[Place] = set()
        self._open: dict[str, list[str]] = defaultdict(list)
        self._retired = list(earlier.document.retired_data_ids)
        self._replaced = self._replaced_buses()
        self._editor = self._start()
        unchanged = self._editor.text
        if earlier.vehicle:
            pin(self._editor, earlier.vehicle, meanings_of=self._replaced)
        self._remove_what_is_gone()
        self._used = {*self._retired, *(draft.keys.get("data_id") for draft in self._drafts())}
        resolved = self._resolved()
        for draft in _drafts_of(resolved):
            self._compare(draft, self._definer_of(draft, resolved))
        self._note_one_sided_changes()
        self._add_what_is_new()
        self._note("moved, since a DBC now uses their ids", free_taken_ids(self._editor, self._resolved()))
        self._choose()
        pin(self._editor, self._build(), meanings_of=request.databases)
        in_use = {draft.keys.get("data_id") for draft in self._drafts()}  # under another static key
        if retired := [data_id for data_id in self._retired if data_id not in in_use]:
            self._editor.set(("retired_data_ids",), retired)
        if not self._news and earlier.vehicle and _same_ids(earlier.vehicle, self._build()):
            self._editor = Editor(request.path, unchanged)
        self.text, self.vehicle = self._editor.text, self._build()

    @property
    def remarks(self) -> list[str]:
        remarks = [f"{what}: {some(names, 20)}" for what, names in self._news.items()]
        if self._doubts:
            remarks.append(
                f"the earlier DBC is gone and the file has no `meaning` for {some(self._doubts)}; "
                "give each a new data_id if its signals have changed"
            )
        return remarks or ["no message needs planning"]

    def _start(self) -> Editor:
        editor = Editor(self._request.path, self._earlier.text)
        folder = self._request.path.parent
        for bus, table in self._earlier.document.buses.items():
            file = self._request.databases[bus].path
            if (folder / table.dbc).resolve() != file.resolve():
                editor.set(("buses", bus, "dbc"), path_from(folder, file))
            if (encoding := self._request.locations[bus].encoding) != table.encoding:
                editor.set(("buses", bus, "encoding"), encoding)
        return editor

    def _replaced_buses(self) -> list[str]:
        """Those whose earlier DBC is still there to compare with."""
        files, databases = self._earlier.files, self._request.databases
        return [bus for bus in files if files[bus].resolve() != databases[bus].path.resolve()]

    def _remove_what_is_gone(self) -> None:
        document = self._earlier.document
        known = {bus: set(map(folded, self._request.databases[bus].messages)) for bus in document.buses}
        ends = [(spelled(r.source, known) or "", spelled(r.target, known) or "") for r in document.routes]
        for _ in known:  # a route lends its messages to the far bus, along a chain too
            for route, (near, far) in zip(document.routes, ends, strict=True):
                known.get(far, set()).update(known.get(near, set()) & set(map(folded, route.messages)))
        for number, route in reversed(list(enumerate(document.routes))):
            kept = [name for name in route.messages if folded(name) in known.get(ends[number][0], ())]
            if route.messages and not kept:
                self._editor.remove(("routes", number))
            elif len(kept) < len(route.messages):
                self._editor.set(("routes", number, "messages"), kept)
        for bus, table in self._document().buses.items():
            for name, keys in table.messages.items():
                if folded(name) not in known[bus]:
                    self._editor.remove(("buses", bus, "messages", name))
                    self._retire(keys.data_id)
                    self._note("removed", [f"{bus}/{name}"])

    def _definer_of(self, draft: Draft, resolved: Resolver) -> Draft:
        """A message that its own DBC lacks takes its signals from the bus on which its routes begin."""
        upstream = [draft]
        for each in upstream:  # the list grows as routes are followed back
            if each.definition.name in self._request.databases[each.bus].messages:
                return each
            for route in resolved.routes:
                upstream += [near for near, far in route.pairs if far is each and near not in upstream]
        return draft

    def _earlier_meaning(self, draft: Draft) -> str | None:
        if "meaning" in draft.own:
            return str(draft.own["meaning"])
        if self._earlier.vehicle and draft.bus in self._replaced:
            message = self._earlier.vehicle.buses[draft.bus].messages.get(draft.definition.name)
            return meaning_of(message.definition) if message else None
        return None

    def _compare(self, draft: Draft, definer: Draft) -> None:
        if not draft.secured or draft.origin:
            return
        definition, label = draft.definition, f"{draft.bus}/{draft.definition.name}"
        meaning = draft.own.get("meaning")
        if meaning is None and definer is not draft:
            meaning = self._earlier_meaning(definer)
        if meaning is None:
            if draft.own and definer.bus in self._earlier.given:
                self._doubts.append(label)
        elif still_means(definition, meaning):
            if meaning.lower() != meaning_of(definition):
                self._note("gained a signal in unused bits", [label])
        elif "data_id" in definition.security or draft.profile == "toyota":
            self._note("changed, under a data id that another maker has fixed", [label])
        else:
            self._retire(draft.keys.get("data_id"))
            self._editor.set((*draft.at, "data_id"), self._fresh_data_id(label, meaning_of(definition)))
            self._note("changed, and given a new data id", [label])
            self._changed.add(draft.at)
            self._reopen_if_outgrown(draft)

    def _note_one_sided_changes(self) -> None:
        """A route carries a payload as it is, so the far DBC must change with the near one."""
        for route in self._resolved().routes:
            for near, far in route.pairs:
                if near.at in self._changed and not still_means(near.definition, meaning_of(far.definition)):
                    self._note(
                        "changed at its source, but not in the DBC of the bus to which it is routed",
                        [f"{far.bus}/{far.definition.name}"],
                    )

    def _reopen_if_outgrown(self, draft: Draft) -> None:
        fd = self._earlier.document.buses[draft.bus].data_bitrate is not None
        carrier, layout = draft.wire_format(fd, 0, None)
        needed = {"append": layout.pdu_bytes, "companion": layout.header_bytes + layout.length}
        if needed.get(carrier, 0) <= (64 if fd else 8):
            return
        if "companion_id" in draft.own:
            self._editor.remove((*draft.at, "companion_id"))
        if layout.algorithm == "cmac" and not draft.on_j1939:
            self._set_all(draft.at, UNCHOSEN)
            self._open[draft.bus].append(draft.definition.name)
        else:
            self._set_all(
                draft.at,
                {"carrier": "j1939", "freshness_bits": 16} if draft.on_j1939 else {"carrier": "isotp"},
            )

    def _add_what_is_new(self) -> None:
        earlier, databases = self._earlier.document, self._request.databases
        new = {
            bus: self._new_on(bus) if bus in earlier.buses else list(db.messages)
            for bus, db in databases.items()
        }
        if not any(new.values()):
            return
        fresh = Plan(replace(self._request, format=schema.FORMAT))
        for bus, names in new.items():
            drafted = fresh.document["buses"][bus]
            messages = {name: self._drafted(fresh, bus, name) for name in names}
            if messages:
                table = {} if bus in earlier.buses else _without(drafted, _GIVEN_OUT)
                text = toml_text(
                    {"buses": {bus: table | {"messages": messages}}}, _without(fresh.notes, [()])
                )
                self._editor.add(text, after=("buses", bus) if bus in earlier.buses else ("buses",))
            self._note("added", [f"{bus}/{name}" for name in names])
        for node in PLACEHOLDERS.values():
            if node in self._editor.text and spelled(node, earlier.nodes) is None:
                self._editor.set(("nodes", node, "fitted"), False)
        for route in fresh.document["routes"]:
            if names := [name for name in route["messages"] if name in new[route["to"]]]:
                self._editor.add(toml_text({"routes": [route | {"messages": names}]}, _route_notes(fresh)))
                if not earlier.gateway.node:
                    self._editor.set(("gateway", "node"), fresh.document["gateway"]["node"])

    def _new_on(self, bus: str) -> list[str]:
        resolved, before = self._resolved(), self._earlier.vehicle
        if before and bus in self._replaced:
            unlisted = (draft for draft in resolved.drafts[bus].values() if not draft.own)
            names = [draft.definition.name for draft in unlisted]
            return [name for name in names if name not in before.buses[bus].messages]
        # `plan` lists every message, so in a file from `plan` any other is new.
        planned = any(keys.meaning for keys in self._earlier.document.buses[bus].messages.values())
        return [draft.definition.name for draft in undecided(resolved, bus)] if planned else []

    def _drafted(self, fresh: Plan, bus: str, name: str) -> dict[str, Any]:
        keys = _without(fresh.document["buses"][bus]["messages"][name], _GIVEN_OUT)
        if "data_id" in keys and "data_id" not in self._request.databases[bus].messages[name].security:
            keys["data_id"] = self._fresh_data_id(f"{bus}/{name}", keys["meaning"])
        if name in fresh.open_names[bus]:
            keys |= UNCHOSEN
            self._open[bus].append(name)
            notes = fresh.notes["buses", bus, "messages", name]
            notes[0] = notes[0].partition(". ")[0] + "."  # its carrier is chosen again, beside the older ones
        return keys

    def _choose(self) -> None:
        vehicle = self._build()
        for bus, names in self._open.items():
            chooser = Chooser(vehicle, vehicle.buses[bus], names, self._request.least_mac_bits)
            chosen, fits = chooser.choose()
            if not fits:
                self.advice += chooser.advice()
            for message in chosen.values():
                self._set_all(("buses", bus, "messages", message.name), format_keys(message))

    def _fresh_data_id(self, label: str, meaning: str) -> int:
        """Drawn from what it names, so that two updates from one version do not use one id for two things."""
        start = int.from_bytes(hashlib.sha256(f"{label} {meaning}".encode()).digest()[:2])
        numbers = ((start + step) & 0xFFFF for step in range(1 << 16))
        number = next(number for number in numbers if number not in self._used)
        self._used.add(number)
        return number

    def _retire(self, data_id: int | None) -> None:
        if data_id is not None and data_id not in self._retired:
            self._retired.append(data_id)

    def _note(self, what: str, labels: list[str]) -> None:
        if labels:
            self._news[what] += labels

    def _set_all(self, at: Place, keys: dict[str, Any]) -> None:
        for key, value in keys.items():
            self._editor.set((*at, key), value)

    def _document(self) -> schema.Document:
        source = self._editor.source
        document = source.parse()
        if document is None:
            raise VehicleError(source.problems)
        return document

    def _resolved(self) -> Resolver:
        document = self._document()
        databases = {bus: self._request.databases[bus] for bus in document.buses}
        return Resolver(self._editor.source, document, databases)

    def _drafts(self) -> list[Draft]:
        return _drafts_of(self._resolved())

    def _build(self) -> Vehicle:
        return build_vehicle(self._editor.source, self._document(), self._request.databases)


def _drafts_of(resolved: Resolver) -> list[Draft]:
    return [draft for drafts in resolved.drafts.values() for draft in drafts.values()]


def _same_ids(one: Vehicle, other: Vehicle) -> bool:
    return all(bus.security_ids == other.buses[name].security_ids for name, bus in one.buses.items())


def _without(table: dict[Any, Any], keys: Any) -> dict[Any, Any]:
    return {key: value for key, value in table.items() if key not in keys}


def _route_notes(fresh: Plan) -> dict[Place, list[str]]:
    return {("routes", 0): fresh.notes["routes", 0]}
