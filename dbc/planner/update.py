"""The next version of a vehicle: the earlier file, edited only where the DBCs have changed."""

import hashlib
import math
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dbc.config import schema
from dbc.config.drafts import Draft
from dbc.config.drift import undecided
from dbc.config.load import location_of
from dbc.config.resolve import Resolver, far_name_of
from dbc.database import Location
from dbc.errors import InputError, folded, some, spelled
from dbc.meaning import meaning_of, still_means
from dbc.model import PLACEHOLDERS, Vehicle
from dbc.planner import options, routing, suppliers
from dbc.planner.earlier import Earlier
from dbc.planner.editing import Editor
from dbc.planner.formats import Formats
from dbc.planner.former_ids import given_up
from dbc.planner.pinning import free_taken_ids, pin
from dbc.planner.plan import UNCHOSEN, UNCHOSEN_COMPANION, Plan, candidates_to_leave_out
from dbc.planner.request import PlanRequest
from dbc.planner.revision import Revision, drafts_of
from dbc.planner.toml_text import Hex, toml_text
from dbc.planner.written import files_from

_GIVEN_OUT = ("key_ids", "key_sync_id", "time_ids", "companion_id", "flow_control_id", "sync")


class Update:
    """It has `text`, `vehicle` and `remarks`, as a `Plan` has."""

    def __init__(self, earlier: Earlier, request: PlanRequest) -> None:
        self._earlier, self._request = earlier, options.with_earlier_stacks(request, earlier.document)
        self._remarks: list[str] = []
        self._doubts: list[str] = []
        self._retired = list(earlier.document.retired_data_ids)
        self._replaced = self._replaced_buses()
        self._file = Revision(self._start(), request.databases)
        self._formats = Formats(self._file)
        unchanged = self._file.editor.text
        if earlier.vehicle:
            pin(self._file.editor, earlier.vehicle, meanings_of=self._replaced)
        self._file.note("read in full", list(options.read_anew(earlier.vehicle, request.databases)))
        self._remove_what_is_gone()
        restacked = options.set_stacks(self._file, request)
        self._used = {
            *self._retired,
            *request.used_data_ids,
            *(d.keys.get("data_id") for d in self._file.drafts()),
        }
        resolved = self._file.resolved()
        for draft in drafts_of(resolved):
            self._compare(draft, self._definer_of(draft, resolved))
        self._add_what_is_new()
        rewired = self._apply_options(restacked)
        self._spare_legacy_nodes()
        options.tidy_plain(self._file)
        self._file.note(
            "given other ids", free_taken_ids(self._file.editor, self._file.document(), self._file.resolved())
        )
        resolved = self._file.resolved()
        options.replace_foreign_timekeepers(self._file, {*resolved.legacy, *resolved.autosar})
        options.replace_absent_timekeepers(self._file)
        suppliers.release_keys(self._file)
        self._formats.reopen(rewired)
        self._formats.choose()
        pin(self._file.editor, self._file.build(), meanings_of=request.databases)
        suppliers.pin_suppliers(self._file, self._file.build())
        in_use = {draft.keys.get("data_id") for draft in self._file.drafts()}  # under another static key
        if retired := [data_id for data_id in self._retired if data_id not in in_use]:
            self._file.editor.set(("retired_data_ids",), retired)
        vehicle = self._file.build()
        if (
            not self._file.news
            and earlier.vehicle
            and _same_ids(earlier.vehicle, vehicle)
            and not suppliers.is_unpinned(earlier.document, vehicle)
        ):
            self._file.editor = Editor(request.path, unchanged)
        else:
            self._conclude(vehicle)
        self.text, self.vehicle = self._file.editor.text, self._file.build()
        if restacked:
            self._remarks += suppliers.remarks_on(self.vehicle)

    @property
    def remarks(self) -> list[str]:
        remarks = [f"{what}: {some(names, 20)}" for what, names in self._file.news.items()] + self._remarks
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
            location = self._request.locations[bus]
            if _files(location_of(self._request.path, table)) != _files(location):
                editor.set(("buses", bus, "dbc"), files_from(folder, location))
            if location.cluster not in (None, table.cluster):
                editor.set(("buses", bus, "cluster"), location.cluster)
            if (encoding := self._request.locations[bus].encoding) != table.encoding:
                editor.set(("buses", bus, "encoding"), encoding)
        return editor

    def _replaced_buses(self) -> list[str]:
        """Those whose earlier DBC is still there to compare with."""
        earlier, given = self._earlier.locations, self._request.locations
        return [bus for bus in earlier if _files(earlier[bus]) != _files(given[bus])]

    def _remove_what_is_gone(self) -> None:
        document = self._earlier.document
        known = {bus: set(map(folded, self._request.databases[bus].messages)) for bus in document.buses}
        ends = [(spelled(r.source, known) or "", spelled(r.target, known) or "") for r in document.routes]
        for _ in known:  # a route lends its messages to the far bus, along a chain too
            for route, (near, far) in zip(document.routes, ends, strict=True):
                there = (name for name in route.messages if folded(name) in known.get(near, ()))
                known.get(far, set()).update(folded(far_name_of(route, name)) for name in list(there))
        for number, route in reversed(list(enumerate(document.routes))):
            kept = [name for name in route.messages if folded(name) in known.get(ends[number][0], ())]
            builds_nothing = route.message and folded(route.message) not in known.get(ends[number][1], ())
            if (route.messages and not kept) or builds_nothing:
                self._file.editor.remove(("routes", number))
            elif len(kept) < len(route.messages):
                options.keep_in_route(self._file.editor, number, route, kept)
        for bus, table in self._file.document().buses.items():
            if gone := [name for name in table.plain if folded(name) not in known[bus]]:
                self._file.editor.set(
                    ("buses", bus, "plain"), [name for name in table.plain if name not in gone]
                )
                self._file.note("removed", [f"{bus}/{name}" for name in gone])
            for name, keys in table.messages.items():
                if folded(name) not in known[bus]:
                    self._file.editor.remove(("buses", bus, "messages", name))
                    self._retire(keys.data_id)
                    self._file.note("removed", [f"{bus}/{name}"])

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
        definition, label = draft.definition, _label(draft)
        meaning = draft.own.get("meaning")
        if meaning is not None:
            self._file.editor.set((*draft.at, "meaning"), meaning_of(definition))
        if not draft.secured or draft.origin:
            if meaning is not None and not still_means(definition, meaning):
                self._file.note("changed", [label])
            return
        if meaning is None and definer is not draft:
            meaning = self._earlier_meaning(definer)
        if meaning is None:
            if draft.own and definer.bus in self._earlier.given:
                self._doubts.append(label)
        elif still_means(definition, meaning):
            if meaning.lower() != meaning_of(definition):
                self._file.note("gained a signal in unused bits", [label])
        elif "data_id" in definition.security or draft.profile == "toyota":
            self._file.note("changed, under a data id that another maker has fixed", [label])
        else:
            self._retire(draft.keys.get("data_id"))
            self._file.editor.set((*draft.at, "data_id"), self._fresh_data_id(label, meaning_of(definition)))
            self._file.note("changed, and given a new data id", [label])
            self._formats.reopen_if_outgrown(draft)

    def _add_what_is_new(self) -> None:
        earlier, databases = self._earlier.document, self._request.databases
        new = {
            bus: self._new_on(bus) if bus in earlier.buses else list(db.messages)
            for bus, db in databases.items()
        }
        if not any(new.values()):
            return
        fresh = self._fresh
        for bus, names in new.items():
            drafted = fresh.document["buses"][bus]
            messages = {
                name: self._drafted(fresh, bus, name) for name in names if name in drafted["messages"]
            }
            if messages:
                table = {} if bus in earlier.buses else _without(drafted, _GIVEN_OUT)
                text = toml_text(
                    {"buses": {bus: table | {"messages": messages}}}, _without(fresh.notes, [()])
                )
                self._file.editor.add(text, after=("buses", bus) if bus in earlier.buses else ("buses",))
            self._file.note("added", [f"{bus}/{name}" for name in names])
            secured = [databases[bus].messages[name] for name, keys in messages.items() if "data_id" in keys]
            self._remarks += candidates_to_leave_out(secured)
        self._remarks += [why for (bus, name), why in fresh.proposal.refusals.items() if name in new[bus]]
        self._add_placeholders()
        for route in fresh.document["routes"]:
            if names := [name for name in routing.far_names(route) if name in new[route["to"]]]:
                added = [route | {"messages": names} if "messages" in route else route]
                self._file.editor.add(
                    toml_text({"routes": added}, {("routes", 0): [routing.why_proposed(route)]})
                )
                self._remarks += routing.announce(added)
                if not earlier.gateway.node:
                    self._file.editor.set(("gateway", "node"), fresh.document["gateway"]["node"])

    @cached_property
    def _fresh(self) -> Plan:
        """The DBCs as if they were new, on ids that need not fit the file's ranges."""
        return Plan(replace(self._request, id_ranges=()))

    def _add_placeholders(self) -> None:
        for node in PLACEHOLDERS.values():
            if node in self._file.editor.text and self._file.editor.get(("nodes", node)) is None:
                self._file.editor.set(("nodes", node, "fitted"), False)

    def _spare_legacy_nodes(self) -> None:
        """What they send becomes plain, and what they hear a companion."""
        resolved, buses = self._file.resolved(), self._file.document().buses
        for draft in drafts_of(resolved):
            fd = buses[draft.bus].data_bitrate is not None
            is_theirs = draft.own.get("secured") and not resolved.legacy.isdisjoint(draft.senders)
            if is_theirs or (draft.legacy_receivers and draft.definition.length > (64 if fd else 8)):
                options.unsecure(self._file.editor, draft)
                self._retire(draft.keys.get("data_id"))
                self._file.note("no longer secured, because of a legacy ECU", [_label(draft)])
            elif draft.legacy_receivers and draft.settings.get("carrier", "companion") != "companion":
                origin = draft.origin or draft
                self._file.set_all(origin.at, UNCHOSEN_COMPANION)
                if origin is draft:
                    self._formats.open(draft.bus, draft.definition.name)
                self._file.note("given a companion, for a legacy ECU", [_label(draft)])
        if resolved.legacy:
            self._remarks += routing.announce(options.refit_routes(self._file.editor, self._file.resolved()))

    def _apply_options(self, restacked: Collection[str]) -> set[str]:
        """Returns the buses on which every format is to be chosen again."""
        request, rewired = self._request, set()
        for bus, table in self._file.document().buses.items():
            changed = list(options.set_bus_options(self._file.editor, request, bus, table))
            self._file.note("set", [f"{key} of {bus}" for key in changed])
            if "data_bitrate" in changed or (request.min_mac_bits or math.inf) < table.min_mac_bits:
                rewired.add(bus)
        if request.observed:
            self._take_log()
        if request.secure or request.leave_out:
            self._reselect()
        senders = (each for each in self._file.drafts() if not set(restacked).isdisjoint(each.senders))
        if names := [each.definition.name for each in senders if not each.secured]:
            self._remarks.append(f"these stay plain, unless you give --secure: {some(names)}")
        return rewired

    def _take_log(self) -> None:
        for bus, table in self._file.document().buses.items():
            if options.is_secured_log(table, self._request.observed.get(bus)):
                raise InputError(
                    f"the log has the time frames of {bus}; give a plain one, as `verify -o` writes"
                )
            drafted = self._fresh.document["buses"][bus]
            if options.take_other_traffic(self._file.editor, bus, table, drafted.get("other_traffic", [])):
                self._file.note("taken from the log", [f"other_traffic of {bus}"])
        for draft in self._file.drafts():
            measured = self._fresh.document["buses"][draft.bus]["messages"].get(draft.definition.name, {})
            if keys := options.take_measurements(self._file.editor, draft, measured):
                self._file.note("taken from the log", [_label(draft)])
                if draft.secured and "length_bytes" in keys:
                    self._formats.reopen_if_outgrown(
                        replace(draft, keys=draft.keys | {key: measured[key] for key in keys})
                    )

    def _reselect(self) -> None:
        """`--secure` only adds, so that no message loses its protection by being left out of a pattern."""
        request, others = self._request, []
        for draft in self._file.drafts():
            name, drafted = draft.definition.name, self._fresh.document["buses"][draft.bus]["messages"]
            if (draft.secured or draft.is_unsupported) and request.leaves_out(draft.definition):
                options.unsecure(self._file.editor, draft)
                self._retire(draft.keys.get("data_id"))
                self._file.note("no longer secured", [_label(draft)])
            elif (
                not draft.secured
                and request.asks_for(draft.definition)
                and "data_id" in drafted.get(name, {})
            ):
                self._file.set_all(draft.at, _without(self._drafted(self._fresh, draft.bus, name), draft.own))
                if draft.own:
                    self._file.editor.remove((*draft.at, "secured"))
                self._file.note("now secured", [_label(draft)])
            elif draft.secured and request.secure and not request.asks_for(draft.definition):
                others.append(_label(draft))
        self._add_placeholders()
        self._remarks += routing.announce(options.refit_routes(self._file.editor, self._file.resolved()))
        if others:
            self._remarks.append(f"these stay secured, unless you give --except or --fresh: {some(others)}")

    def _conclude(self, vehicle: Vehicle) -> None:
        """Write down all that the newest format would otherwise read in another way."""
        earlier, resolved = self._earlier, self._file.resolved()
        for name, bus in vehicle.buses.items():
            before = earlier.vehicle.buses.get(name) if earlier.vehicle else None
            former = (
                (bus.former_ids | given_up(earlier.document.buses.get(name), before, bus))
                - bus.security_ids.keys()
                - bus.moved_ids
            )
            if former != bus.former_ids:
                self._file.editor.set(("buses", name, "former_ids"), list(map(Hex.of_frame, sorted(former))))
            waiting = [message.label for message in replace(bus, former_ids=former).on_former_ids]
            waiting += [m.label for m in bus.on_moved_ids if bus.moved_ids != (before and before.moved_ids)]
            self._file.note("blocked until the update is finished, since secoc has used their ids", waiting)
            for draft in undecided(resolved, name):
                self._file.editor.set((*draft.at, "secured"), False)
                self._file.note("left plain, since the file does not list them", [_label(draft)])
        self._file.editor.set(("format",), schema.FORMAT)

    def _new_on(self, bus: str) -> list[str]:
        resolved, before = self._file.resolved(), self._earlier.vehicle
        if before and bus in self._replaced:
            unlisted = (draft for draft in resolved.drafts[bus].values() if not draft.own)
            names = [draft.definition.name for draft in unlisted]
            return [name for name in names if name not in before.buses[bus].messages]
        # `plan` lists every message, so in a file from `plan` any other is new.
        planned = any(keys.meaning for keys in self._earlier.document.buses[bus].messages.values())
        drafts = resolved.drafts[bus].values()
        marked = [
            draft
            for draft in drafts
            if draft.definition.security.get("secured") and draft.secured and not draft.own
        ]
        return [draft.definition.name for draft in (*undecided(resolved, bus), *marked)] if planned else []

    def _drafted(self, fresh: Plan, bus: str, name: str) -> dict[str, Any]:
        keys = _without(fresh.document["buses"][bus]["messages"][name], _GIVEN_OUT)
        if keys.get("key") in fresh.vehicle.pool_keys:  # it joins the keys of the file
            del keys["key"]
        if "data_id" in keys and "data_id" not in self._request.databases[bus].messages[name].security:
            keys["data_id"] = self._fresh_data_id(f"{bus}/{name}", keys["meaning"])
        if name in fresh.open_names[bus]:
            keys |= (
                UNCHOSEN_COMPANION
                if self._request.legacy_among(self._request.databases[bus].messages[name].receivers)
                else UNCHOSEN
            )
            self._formats.open(bus, name)
            notes = fresh.notes["buses", bus, "messages", name]
            notes[0] = notes[0].partition(". ")[0] + "."  # its carrier is chosen again, beside the older ones
        return keys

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


def _files(location: Location) -> list[Path]:
    return [path.resolve() for path in (location.path, *location.others)]


def _label(draft: Draft) -> str:
    return f"{draft.bus}/{draft.definition.name}"


def _same_ids(one: Vehicle, other: Vehicle) -> bool:
    return all(bus.security_ids == other.buses[name].security_ids for name, bus in one.buses.items())


def _without(table: dict[Any, Any], keys: Any) -> dict[Any, Any]:
    return {key: value for key, value in table.items() if key not in keys}
