"""Give a resolved document its ids, formats and keys, and make a vehicle of it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import msgspec

from dbc.bus import StaticSync
from dbc.config import schema
from dbc.config.document import Source
from dbc.config.drafts import PROFILES, Draft
from dbc.config.drift import drifted, report_drift
from dbc.config.ids import IdSpace, NoFreeIdError
from dbc.config.resolve import Resolver
from dbc.config.route_builder import RouteBuilder, pattern_of
from dbc.config.suppliers import she_of, sync_key_of
from dbc.config.time_domains import with_time
from dbc.database import Database
from dbc.errors import InputError, Problem, spelled, suggest
from dbc.frames import EXTENDED, ID_MASK, J1939_DESTINATION, MAX_STANDARD_ID, j1939_free_bits, with_flag
from dbc.limits import SAFE_MAC_BITS
from dbc.message import MULTIPLE, SESSION, SESSION_COUNTERS, Message, Secured
from dbc.model import SERVICE, Bus, Vehicle
from dbc.pacing import UNPACED, Pacing, slowest
from dbc.services import functional_id


class Builder:
    def __init__(self, source: Source, document: schema.Document, databases: Mapping[str, Database]) -> None:
        self._source, self._document, self._databases = source, document, databases
        self._resolved = Resolver(source, document, databases)
        self._defaults = self._resolved.defaults
        drafts = [draft for bus in self._resolved.drafts.values() for draft in bus.values()]
        self._audience: dict[Draft, set[str]] = defaultdict(lambda: set(self._resolved.monitors))
        for draft in drafts:
            self._audience[draft.origin or draft].update(draft.receivers)
        used = {*(draft.keys.get("data_id") for draft in drafts), *document.retired_data_ids}
        self._free_data_ids = (number for number in count(1) if number not in used)
        self._blocked = drifted(source, document, self._resolved)
        self._id_ranges = {name: self._read_id_ranges(name) for name in databases}
        self._spaces = {name: self._id_space(name) for name in databases}
        self._timekeepers = {name: self._read_timekeepers(name) for name in databases}
        self._pool_keys = {draft.keys["key"] for draft in drafts if draft.is_pooled}
        self._syncs = {name: self._sync(name) for name in databases}
        self._messages: dict[Draft, Message] = {}
        for draft in sorted(drafts, key=lambda draft: draft.origin is not None):
            self._messages[draft] = self._message(draft)

    def vehicle(self) -> Vehicle:
        document, resolved = self._document, self._resolved
        routes = RouteBuilder(self._source, document, resolved, self._messages)
        vehicle = Vehicle(
            format=document.format,
            path=self._source.path,
            buses={name: self._bus(name) for name in document.buses},
            routes=tuple(map(routes.route, resolved.routes)),
            key_service=msgspec.structs.replace(
                document.key_service, node=resolved.service, monitors=tuple(resolved.monitors)
            ),
            gateway=msgspec.structs.replace(document.gateway, node=resolved.gateway),
            stores=document.stores,
            hsm=document.hsm,
            node_settings=document.nodes,
            collector=document.collector,
            diagnostics=document.diagnostics,
            uds_ids=resolved.uds_ids,
            pool_keys=frozenset(self._pool_keys),
            repairs=tuple(
                dict.fromkeys(r for database in self._databases.values() for r in database.repairs)
            ),
        )
        for unread in dict.fromkeys(
            each for database in self._databases.values() for each in database.unread
        ):
            self._source.problems.append(Problem("finding", unread.where, unread.text))
        ecus = {node: table for node, table in resolved.autosar.items() if node in vehicle.roles}
        vehicle = replace(vehicle, shes={n: she_of(t, vehicle.roles[n].static_keys) for n, t in ecus.items()})
        report_drift(self._source, resolved, vehicle, frozenset(document.retired_data_ids))
        if not self._defaults.has_timekeepers:
            return vehicle
        return with_time(vehicle, self._timekeepers, document.buses, self._spaces)

    def _read_timekeepers(self, bus: str) -> list[str]:
        table, at = self._document.buses[bus], ("buses", bus, "timekeepers")
        nodes = [node for name in table.timekeepers if (node := self._resolved.secoc_node(name, at))]
        if len(set(nodes)) < len(nodes):
            self._source.report(at, f"{nodes[0]} is named twice; remove one")
        for node in filter(self._resolved.is_stranger, nodes):
            text = f"no DBC has the timekeeper {node}; name another, or declare it with [nodes.{node}]"
            self._source.report(at, text, "warning")
        return list(dict.fromkeys(nodes))

    def _read_id_ranges(self, bus: str) -> tuple[range, ...]:
        ranges = []
        for low, high in self._document.buses[bus].id_ranges:
            ranges.append(range(self._given_id(low), self._given_id(high) + 1))
            if not ranges[-1] or (with_flag(low) ^ with_flag(high)) & EXTENDED:
                text = (
                    f"the id range {low:#x} to {high:#x} must rise, and have only 11-bit or only 29-bit ids"
                )
                raise InputError(f"{self._source.where(('buses', bus, 'id_ranges'))}: {text}")
        return tuple(ranges)

    def _id_space(self, bus: str) -> IdSpace:
        drafts, ranges = self._resolved.drafts[bus].values(), self._id_ranges[bus]
        if not any(draft.on_j1939 for draft in drafts):
            return IdSpace(self._taken_ids(bus), ranges=ranges)
        others = [with_flag(frame.id) for frame in self._document.buses[bus].other_traffic]
        foreign = [*(draft.id for draft in drafts), *others]
        return IdSpace(
            self._taken_ids(bus),
            self._resolved.addresses[bus],
            foreign,
            ranges,
            self._defaults.spare_addresses,
        )

    def _taken_ids(self, bus: str) -> set[int]:
        table, drafts = self._document.buses[bus], self._resolved.drafts[bus].values()
        written = [table.key_sync_id, table.sync.id, self._databases[bus].sync.get("id")]
        written += [frame.id for frame in table.other_traffic]
        written += [
            can_id for ids in (*table.key_ids.values(), *table.former_key_ids.values()) for can_id in ids
        ]
        written += [*table.time_ids.values(), *table.former_time_ids.values(), *table.former_ids]
        written += [draft.keys.get(key) for draft in drafts for key in ("companion_id", "flow_control_id")]
        taken = {with_flag(number) for number in written if number is not None} | self._uds_ids()
        for route in self._resolved.routes:
            if bus in (route.source, route.target) and (pattern := pattern_of(route.table)):
                taken |= {n for n in range(MAX_STANDARD_ID + 1) if (n & pattern[1]) == pattern[0]}
        if self._defaults.spares_reserved_ids:
            taken |= self._databases[bus].reserved_ids
        return taken | {draft.id for draft in drafts}

    def _uds_ids(self) -> set[int]:
        """On every bus, since a tester may be plugged into any."""
        physical = self._resolved.uds_ids.values()
        given = (can_id for route in self._resolved.routes for can_id in route.table.functional_ids or ())
        usual = filter(None, (functional_id(ids.request) for ids in physical))
        return {*(can_id for ids in physical for can_id in ids), *usual, *map(with_flag, given)}

    def _sync(self, bus: str) -> StaticSync | None:
        drafts = self._resolved.drafts[bus].values()
        synced = [draft for draft in drafts if draft.secured and draft.settings["scheme"] == MULTIPLE]
        if not synced:
            return None
        table, first = self._document.buses[bus], synced[0]
        keys = {"key": first.keys.get("key", "")} | PROFILES[first.profile]["sync"]
        ours = (node for node in self._resolved.busiest(synced) if node not in self._resolved.autosar)
        stand_by = next(ours, self._resolved.service)
        if all(draft.is_pooled for draft in synced):
            keys |= {"key": sync_key_of(bus), "master": stand_by, "sleeps": True}
            keys |= {"mac_bits": SAFE_MAC_BITS} if table.data_bitrate else {}
        keys |= {**self._databases[bus].sync, **schema.given(table.sync, schema.SyncTable)}
        is_listed = keys["key"] in self._document.key_service.static_keys
        if is_listed or (keys["key"] == sync_key_of(bus) and first.is_pooled):
            self._pool_keys.add(keys["key"])
        keys["master"] = self._resolved.secoc_node(keys.get("master"), ("buses", bus, "sync", "master"))
        if keys["key"] in self._pool_keys and keys["master"] and not self._resolved.is_fitted(keys["master"]):
            keys["master"] = stand_by  # or a variant without it would have no sync
        keys["id"] = (
            self._given_id(keys["id"]) if "id" in keys else self._spaces[bus].urgent(keys["master"] or "")
        )
        return StaticSync(**{"data_id": keys["id"] & 0xFFFF} | keys)

    def _message(self, draft: Draft) -> Message:
        keys, definition = draft.settings, draft.definition
        bus_is_fd = self._document.buses[draft.bus].data_bitrate is not None
        cycle_ms = draft.cycle_ms
        plain: dict[str, Any] = {
            "bus": draft.bus,
            "name": definition.name,
            "id": draft.id,
            "length": keys.get("length_bytes", definition.length),
            "senders": tuple(draft.senders),
            "receivers": draft.receivers_among([*draft.receivers, *self._resolved.monitors]),
            "cycle_ms": cycle_ms,
            "timeout_ms": keys.get("timeout_ms", cycle_ms and max(3 * cycle_ms, 100)),
            "by_pgn": draft.source_address is not None,
            "brs": keys.get("brs", definition.brs),
            "definition": definition,
            "e2e": draft.own.get("e2e", definition.e2e),
            "where": self._source.where(draft.at),
            "blocked": self._blocked.get(draft, ""),
        }
        plain["fd"] = bus_is_fd and (keys.get("fd", definition.fd) or plain["length"] > 8)
        if not draft.secured:
            return Message(**plain)
        origin = self._messages[draft.origin] if draft.origin else None
        audience = draft.receivers_among(self._audience[draft.origin or draft])
        if isinstance(origin, Secured):
            carrier, layout = origin.carrier, origin.layout
            plain["blocked"] = plain["blocked"] or origin.blocked
        else:
            sync = self._syncs[draft.bus] if keys["scheme"] == MULTIPLE else None
            full_bits = sum(SESSION_COUNTERS) if keys["scheme"] == SESSION else None
            if sync:
                full_bits = sum(sync.counters)
            is_long = self._defaults.long_macs or draft.is_pooled
            least = self._document.buses[draft.bus].min_mac_bits if is_long else 0
            carrier, layout = draft.wire_format(bus_is_fd, self._data_id(draft), full_bits, least)
            self._check_profile(draft, full_bits)
            if self._defaults.knows_j1939 and keys["scheme"] == SESSION and plain["by_pgn"]:
                layout = replace(layout, addressed=bool(j1939_free_bits(plain["id"]) & J1939_DESTINATION))
        if carrier == "inline":
            plain["length"] = definition.length
        if carrier == "j1939":
            plain |= {"length": layout.length, "fd": False}
        # A monitor may be unplugged at any time, so a sender never waits for one.
        listeners = len(set(audience) - set(self._resolved.monitors))
        one_listener = listeners == 1 or (not listeners and "flow_control_id" in keys)
        answers = carrier == "isotp" and one_listener and not (origin or draft.forwarded_to)
        session = keys["scheme"] == SESSION
        other_sources = keys.get("other_sources", self._defaults.other_sources)
        has_pgn = plain["by_pgn"] or (draft.on_j1939 and bool(definition.id & EXTENDED))
        return Secured(
            **plain,
            layout=layout,
            carrier=carrier,
            bus_is_fd=bus_is_fd,
            scheme=keys["scheme"],
            options=keys.get("profile_options", {}),
            key=None if session else keys.get("key", ""),
            audience=audience if session else (),
            by_whole_id=keys.get("match") == "id",
            companion_id=self._second_id(draft, "companion_id") if carrier == "companion" else None,
            flow_control_id=self._second_id(draft, "flow_control_id") if answers else None,
            home=origin.bus if origin else draft.bus,
            observe=keys.get("mode") == "observe",
            refuses_other_sources=has_pgn and other_sources == "refuse",
            reserve_frames=keys.get("reserve_frames"),
            legacy_receivers=draft.legacy_receivers,
            pacing=slowest(map(self._pacing, audience)) if carrier == "isotp" else UNPACED,
        )

    def _pacing(self, node: str | None) -> Pacing:
        settings = self._document.nodes.get(node or "", schema.NodeTable())
        return Pacing(settings.isotp_block_frames, settings.isotp_separation_ms)

    def _check_profile(self, draft: Draft, full_bits: int | None) -> None:
        name, keys = draft.definition.name, draft.keys
        if draft.profile not in PROFILES:
            from importlib.metadata import entry_points

            known = [*PROFILES, *entry_points(group="secoc.freshness").names]
            if draft.profile not in known:
                text = f"unknown profile {draft.profile!r}{suggest(draft.profile, known)}"
                self._source.report((*draft.at, "profile"), text)
        elif draft.profile == "session" and "key" in draft.own:
            self._source.report(draft.at, f"{name}: session keys take no `key`; remove it or the profile")
        elif draft.profile != "session" and full_bits not in (
            None,
            keys.get("freshness_full_bits", full_bits),
        ):
            text = f"{name}: its freshness has {keys['freshness_full_bits']} bits, the counters {full_bits}"
            self._source.report(draft.at, f"{text}; set the widths in the bus's sync table")

    def _data_id(self, draft: Draft) -> int:
        if draft.keys.get("data_id_bytes") == 0 and draft.profile != "session":
            return 0
        if "data_id" in draft.keys:
            return int(draft.keys["data_id"])
        if draft.profile == "toyota" and (draft.definition.id & ID_MASK) <= 0xFFFF:
            return draft.definition.id & ID_MASK
        if draft.profile != "session" and not draft.is_pooled:
            self._source.report(draft.at, f"{draft.definition.name}: a static key needs a data_id; add one")
        return next(self._free_data_ids)

    def _second_id(self, draft: Draft, key: str) -> int:
        if key in draft.keys:
            return self._given_id(draft.keys[key])
        try:
            return self._spaces[draft.bus].after(draft.id, draft.on_j1939 or draft.definition.marked_j1939)
        except NoFreeIdError as error:
            name = draft.definition.name
            advice = f"set its {key}, or leave it unsecured, as `plan --except {name}` does"
            raise InputError(f"{self._source.where(draft.at)}: {name}: {error}; {advice}") from None

    def _given_id(self, number: Any) -> int:
        can_id = with_flag(number)
        if can_id & ~(EXTENDED | ID_MASK):
            self._source.report((), f"the id {number:#x} does not fit 29 bits")
        return can_id

    def _bus(self, name: str) -> Bus:
        table, resolved, space = self._document.buses[name], self._resolved, self._spaces[name]
        messages = [self._messages[draft] for draft in resolved.drafts[name].values()]
        nodes, keyed = {*self._databases[name].nodes, *resolved.monitors}, set()
        for message in messages:
            forwarded = isinstance(message, Secured) and message.forwarded
            present = {*message.receivers, *(() if forwarded else message.senders)}
            nodes |= present
            if isinstance(message, Secured) and (message.has_session_key or message.key in self._pool_keys):
                keyed |= present - resolved.autosar.keys()
        if (sync := self._syncs[name]) and sync.master:
            nodes.add(sync.master)
            keyed.update([sync.master] if sync.key in self._pool_keys else [])
        own = (m for m in messages if isinstance(m, Secured) and not (m.has_session_key and m.forwarded))
        if keyed and any(m.has_session_key or m.key in self._pool_keys for m in own):
            keyed.update(self._timekeepers[name])
            nodes.update(self._timekeepers[name])
        if resolved.gateway and any(name in (route.source, route.target) for route in resolved.routes):
            nodes.add(resolved.gateway)
        written = {resolved.node(n, ("buses", name, "key_ids", n)): ids for n, ids in table.key_ids.items()}
        key_sync_id = None
        if keyed and not self._defaults.has_timekeepers:
            key_sync_id = space.urgent() if table.key_sync_id is None else self._given_id(table.key_sync_id)
        elif keyed:  # during an update, it may still run the earlier files
            keyed.update(filter(None, written))
        key_ids = {}
        former_key_ids = {
            node: (self._given_id(up), self._given_id(down))
            for name, (up, down) in table.former_key_ids.items()
            if (node := spelled(name, keyed))
        }
        for can_id in (*table.time_ids.values(), *table.former_time_ids.values()):
            self._given_id(can_id)
        for node in sorted(keyed):
            up, down = written.get(node) or (space.unhurried(node), space.unhurried(resolved.service or ""))
            key_ids[node] = self._given_id(up), self._given_id(down)
        return Bus(
            name=name,
            interface=table.interface.lower(),
            channel=name if table.channel is None else str(table.channel),
            options=table.options,
            bitrate=self._bitrate(name),
            data_bitrate=table.data_bitrate,
            messages={message.name: message for message in messages},
            nodes=frozenset(nodes - resolved.legacy),
            legacy_nodes=resolved.legacy
            & {*nodes, *(n for d in resolved.drafts[name].values() for n in d.legacy_receivers)},
            former_key_ids=former_key_ids,
            files=(self._databases[name].path, *self._databases[name].other_files),
            reserved_ids=self._databases[name].reserved_ids,
            where=self._source.where(("buses", name)),
            sync=sync,
            key_sync_id=key_sync_id,
            key_ids=key_ids,
            other_traffic=tuple(table.other_traffic),
            diagnostic_ids=frozenset(map(self._given_id, (*table.diagnostic_ids, *self._uds_ids()))),
            pacings={node: self._pacing(node) for node in keyed} | {SERVICE: self._pacing(resolved.service)},
            max_load_percent=table.max_load_percent,
            min_mac_bits=table.min_mac_bits,
            max_pdu_bytes=table.max_pdu_bytes,
            id_ranges=self._id_ranges[name],
            former_ids=frozenset(map(self._given_id, table.former_ids)),
            brs=table.brs is not False,
            addresses=resolved.addresses[name],
            encoding=table.encoding,
            annotations=self._databases[name].annotations,
        )

    def _bitrate(self, bus: str) -> int:
        table, database = self._document.buses[bus], self._databases[bus]
        drawn = database.bitrate if self._defaults.reads_bitrate else None
        bitrate = table.bitrate or drawn or schema.USUAL_BITRATE
        rates = {
            "bitrate": (bitrate, database.bitrate),
            "data_bitrate": (table.data_bitrate, database.data_bitrate),
        }
        for key, (ours, theirs) in rates.items():
            if ours and theirs and ours != theirs:
                text = f"{bus} is planned with a {key} of {ours:,}, but {database.path.name} says {theirs:,}"
                self._source.report(("buses", bus, key), text, "warning")
        return bitrate
