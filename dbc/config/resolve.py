"""Resolve the names in vehicle.toml, and let routes say who secures what."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dbc.config import schema
from dbc.config.addresses import match_by_pgn
from dbc.config.defaults import OF_FORMAT
from dbc.config.document import Place, Source
from dbc.config.drafts import Draft
from dbc.config.suppliers import give_pool_keys
from dbc.database import Database, Definition, Signal
from dbc.errors import check_limit, folded, spelled
from dbc.frames import id_text, with_flag
from dbc.limits import MAX_MESSAGES, MAX_NODES, MAX_SENDERS
from dbc.routes import UdsIds

_OWN_TO_A_BUS = {
    "secured",
    "sender",
    "senders",
    "receivers",
    "mode",
    "companion_id",
    "source_address",
    "match",
    "other_sources",
    "fd",
    "brs",
}
_SENDER_KEYS = {"sender", "senders"}
_LENT = ("fd", "marked_fd", "brs", "j1939", "marked_j1939", "signals", "varies", "e2e")
_TIMING = {"cycle_ms", "timeout_ms"}


class RouteDraft(NamedTuple):
    table: schema.RouteTable
    at: Place
    source: str
    target: str
    pairs: list[tuple[Draft, Draft]]


class _Definitions:
    """One bus's messages, with an index, so that a name in another letter case is found as quickly."""

    def __init__(self, messages: Mapping[str, Definition]) -> None:
        self.by_name: dict[str, Definition] = {}
        self._alike: dict[str, list[str]] = {}
        for definition in messages.values():
            self.add(definition)

    def add(self, definition: Definition) -> None:
        self.by_name[definition.name] = definition
        self._alike.setdefault(folded(definition.name), []).append(definition.name)

    def spelled(self, name: str) -> str | None:
        return spelled(name, self._alike.get(folded(name), ()))


class Resolver:
    def __init__(self, source: Source, document: schema.Document, databases: Mapping[str, Database]) -> None:
        self._source, self._document, self.databases = source, document, databases
        self.defaults = OF_FORMAT[document.format]
        self._nodes = {node for database in databases.values() for node in database.nodes}
        self._nodes |= document.nodes.keys()
        check_limit(source.path, len(self._nodes), MAX_NODES, "nodes")
        self._new_nodes: set[str] = set()
        self.legacy, self.autosar = frozenset(self._nodes_with("legacy")), self._nodes_with("autosar")
        self.gateway = self.secoc_node(document.gateway.node, ("gateway", "node"))
        self.service = self.secoc_node(document.key_service.node, ("key_service", "node"))
        monitors = (
            self.secoc_node(each, ("key_service", "monitors")) for each in document.key_service.monitors
        )
        self.monitors = list(filter(None, monitors))
        self._definitions = {bus: _Definitions(database.messages) for bus, database in databases.items()}
        named = [self._route_names(table, ("routes", n)) for n, table in enumerate(document.routes)]
        self._lend_definitions([route for route in named if route])
        self.drafts = {bus: self._bus_drafts(bus) for bus in databases}
        self.routes = [self._pair(route) for route in named if route]
        for route in self.routes:
            for near, far in route.pairs:
                self._apply(route, near, far)
        self.built: dict[Place, Draft] = {}  # by the place of each map route
        self.read: dict[Place, tuple[Draft, Signal]] = {}  # by the place that names a signal
        self._find_signals()
        self.uds_ids = self._read_uds_ids()
        self._settle_forwards()
        self._set_legacy_apart()
        self._lend_to_far_messages()
        drafts = [draft for bus in self.drafts.values() for draft in bus.values()]
        give_pool_keys(drafts, self.autosar, frozenset(document.key_service.static_keys))
        self.addresses = {bus: self._addresses(bus, database) for bus, database in databases.items()}

    def node(self, name: str | None, at: Place) -> str | None:
        """A name that no DBC has is a new node, unless it looks like a slip of the pen."""
        if name is None or name in self._nodes or name in self._new_nodes:
            return name
        if known := spelled(name, self._nodes | self._new_nodes):
            return known
        if like := difflib.get_close_matches(name, self._nodes, n=1, cutoff=0.8):
            text = f"unknown node {name!r}; did you mean {like[0]!r}? Declare a new node with [nodes.{name}]"
            self._source.report(at, text)
        self._new_nodes.add(name.strip())
        check_limit(self._source.where(at), len(self._nodes | self._new_nodes), MAX_NODES, "nodes")
        return name.strip()

    def is_stranger(self, node: str) -> bool:
        """Whether nothing but its name says that it exists."""
        return node not in self._nodes and node not in (self.gateway, self.service)

    def secoc_node(self, name: str | None, at: Place) -> str | None:
        """One that has a part which only secoc can play."""
        if (node := self.node(name, at)) in self.legacy or node in self.autosar:
            stack = "legacy" if node in self.legacy else "autosar"
            self._source.report(at, f'{node} has stack = "{stack}", so it cannot do this; name another node')
        return node

    def _nodes_with(self, stack: str) -> dict[str, schema.NodeTable]:
        """A slip of the pen here would change the frames that the real ECU hears."""
        drawn = {node for database in self.databases.values() for node in database.nodes}
        found: dict[str, schema.NodeTable] = {}
        for name, table in (item for item in self._document.nodes.items() if item[1].stack == stack):
            known = spelled(name, drawn)
            if not known and (like := difflib.get_close_matches(name, drawn, n=1, cutoff=0.8)):
                self._source.report(("nodes", name), f"no DBC has a node {name!r}; did you mean {like[0]!r}?")
            found |= {name: table, known or name: table}
        return found

    def _set_legacy_apart(self) -> None:
        """What such an ECU sends is plain, and of a secured message it only overhears the payload."""
        for draft in (each for drafts in self.drafts.values() for each in drafts.values() if each.secured):
            if senders := [node for node in draft.senders if node in self.legacy]:
                draft.secured, draft.keys["secured"] = False, False
                if draft.own:
                    text = f"{draft.definition.name} is sent by the legacy node {senders[0]}, so it is plain"
                    self._source.report(
                        draft.at, f"{text}; run `secoc plan --from`, or set `secured = false`"
                    )
            else:
                draft.legacy_receivers = tuple(sorted(self.legacy.intersection(draft.receivers)))
                draft.receivers = [node for node in draft.receivers if node not in self.legacy]

    def _addresses(self, bus: str, database: Database) -> dict[str, int]:
        table, known = self._document.buses[bus].addresses, dict(database.addresses)
        for name, address in table.items():
            known[self.node(name, ("buses", bus, "addresses", name)) or name] = address
        return match_by_pgn(self.drafts[bus].values(), known)

    def _node_list(self, names: Iterable[str], at: Place) -> list[str]:
        return [node for name in names if (node := self.node(name, at))]

    def _bus(self, written: str, at: Place) -> str | None:
        if (name := spelled(written, self._definitions)) is None:
            self._source.report(
                at, f"unknown bus {written!r}{self._source.suggest(written, self._definitions)}"
            )
        return name

    def _message(self, written: str, bus: str, at: Place) -> str | None:
        known = self._definitions[bus]
        if (name := known.spelled(written)) is None:
            self._source.report(
                at, f"unknown message {written!r}{self._source.suggest(written, known.by_name)}"
            )
        return name

    def _route_names(self, table: schema.RouteTable, at: Place) -> RouteDraft | None:
        source, target = self._bus(table.source, (*at, "from")), self._bus(table.target, (*at, "to"))
        return RouteDraft(table, at, source, target, []) if source and target else None

    def _lend_definitions(self, routes: list[RouteDraft]) -> None:
        """A message that the far DBC lacks keeps its id and length, along a chain of routes too."""
        routed = sum(len(route.table.messages) for route in routes)
        check_limit(self._source.path, routed, MAX_MESSAGES, "messages in routes")
        for _ in self._definitions:
            for route in routes:
                near, far = self._definitions[route.source], self._definitions[route.target]
                for name in filter(None, map(near.spelled, route.table.messages)):
                    if not far.spelled(far_name := far_name_of(route.table, name)):
                        lent, ids = near.by_name[name], route.table.far_ids
                        can_id = with_flag(ids[key]) if (key := spelled(name, ids)) else lent.id
                        shape = {key: getattr(lent, key) for key in _LENT}
                        far.add(Definition(far_name, can_id, lent.length, **shape))

    def _bus_drafts(self, bus: str) -> dict[str, Draft]:
        table, definitions = self._document.buses[bus], self._definitions[bus].by_name
        listed: dict[str, schema.MessageTable] = {}
        for written, keys in table.messages.items():
            at = ("buses", bus, "messages", written)
            if keys.meaning and not self._definitions[bus].spelled(written):
                # Its id has gone with it, so no node could keep its frames from the program.
                text = f"{written} has left the DBC since the file was planned; run `secoc plan --from`"
                self._source.report(at, text)
                continue
            name = self._message(written, bus, at)
            if name in listed:
                self._source.report(at, f"{name} is listed twice; remove one")
            elif name:
                listed[name] = keys
        defaults = schema.given(table, schema.MessageKeys)
        plain = {self._message(name, bus, ("buses", bus, "plain")) for name in table.plain}
        # A bus's `secured = true` secures a container as a whole, unless the file secures PDUs in it.
        guarded = {each.within for each in definitions.values() if each.is_marked}
        unasked = {key: value for key, value in defaults.items() if key != "secured"}
        drafts = {}
        for name, definition in definitions.items():
            is_spoken_for = bool(definition.within) or name in guarded
            own = (
                {"secured": True} | schema.given(listed[name], schema.MessageTable) if name in listed else {}
            )
            opted_out = {"secured": False} if name in plain else {}
            settings: dict[str, Any] = (
                definition.security
                | (unasked if is_spoken_for and table.secured else defaults)
                | opted_out
                | own
            )
            at = ("buses", bus, "messages", name)
            receivers = self._node_list(settings.get("receivers", definition.receivers), (*at, "receivers"))
            secured = settings.get("secured", False)
            drafts[name] = draft = Draft(bus, definition, at, settings, own, secured, [], receivers)
            draft.is_spoken_for = is_spoken_for
            draft.is_unsupported = bool(definition.unsupported) and not (
                "profile" in own or (opted_out | own).get("secured") is False
            )
            draft.on_j1939 = self.defaults.knows_j1939 and definition.j1939
            draft.senders = self._senders(draft, own if own.keys() & _SENDER_KEYS else defaults)
        return drafts

    def _senders(self, draft: Draft, table: Mapping[str, Any]) -> list[str]:
        """Only session keys give each sender counters of its own. Under others, only one may be fitted."""
        name, key = draft.definition.name, draft.keys.get("key")
        is_ours = (
            key in self._document.key_service.static_keys
            if key
            else draft.profile in ("session", "autosar-3")
        )
        most = MAX_SENDERS if self.defaults.several_senders and is_ours else 1
        if "senders" not in table:
            names = [table["sender"]] if "sender" in table else draft.definition.senders[:most]
            return list(dict.fromkeys(self._node_list(names, (*draft.at, "sender"))))
        at = (*draft.at, "senders")
        senders = list(dict.fromkeys(self._node_list(table["senders"], at)))
        if "sender" in table:
            self._source.report(at, f"{name} has both `sender` and `senders`; remove one")
        elif sum(map(self.is_fitted, senders)) > most and draft.secured:
            self._source.report(at, f"{name}: under a static key, senders would repeat each other's counters")
        return senders

    def busiest(self, drafts: list[Draft]) -> list[str]:
        """Their fitted ends. Those that send the most come first, and the two that start late last."""
        sent = Counter(draft.senders[0] for draft in drafts if len(draft.senders) == 1)
        ends = {
            node for draft in drafts for node in (*draft.senders, *draft.receivers) if self.is_fitted(node)
        }
        return sorted(ends, key=lambda node: (node in (self.gateway, self.service), -sent[node], node))

    def is_fitted(self, node: str) -> bool:
        return self._document.nodes.get(node, schema.NodeTable()).fitted

    def _pair(self, route: RouteDraft) -> RouteDraft:
        near, far = self.drafts[route.source], self.drafts[route.target]
        for written in route.table.messages:
            if name := self._message(written, route.source, (*route.at, "messages")):
                far_name = far_name_of(route.table, name)
                route.pairs.append(
                    (near[name], far[self._definitions[route.target].spelled(far_name) or far_name])
                )
        routed = {near.definition.name: far.definition for near, far in route.pairs}
        named = [(key, name) for key in ("far_names", "far_ids") for name in getattr(route.table, key)]
        for key, written in named:
            if (name := spelled(written, routed)) is None:
                self._source.report(
                    (*route.at, key), f"{written} is not among the route's `messages`; add it"
                )
            elif key == "far_ids" and routed[name].id != with_flag(route.table.far_ids[written]):
                text = (
                    f"the DBC of {route.target} gives {routed[name].name} the id {id_text(routed[name].id)}"
                )
                self._source.report((*route.at, key), f"{text}; remove it here, or change that")
        return route

    def _find_signals(self) -> None:
        """Those that the gateway reads, for which it becomes a receiver."""
        for route in (each for each in self.routes if each.table.action == "map"):
            table = route.table
            if not table.message or all(isinstance(rule, float) for rule in table.signals.values()):
                self._source.report(route.at, "a map route takes `message`, and `signals` with a source")
            elif name := self._message(table.message, route.target, (*route.at, "message")):
                self.built[route.at] = far = self.drafts[route.target][name]
                self._send_by_gateway(route, far)
            for name, rule in table.signals.items():
                if not isinstance(rule, float):
                    text = rule if isinstance(rule, str) else rule.source
                    self._find_signal(text, route.source, (*route.at, "signals", name))
        if any(route.table.action == "diagnose" for route in self.routes):
            for name, role in self._document.diagnostics.roles.items():
                for text in role.only_while:
                    self._find_signal(text, "", ("diagnostics", "roles", name, "only_while", text))

    def _find_signal(self, text: str, usual_bus: str, at: Place) -> None:
        bus, _, rest = text.rpartition("/")
        message, _, written = rest.rpartition(".")
        if not (message and (bus or usual_bus)):
            form = "MESSAGE.SIGNAL" if usual_bus else "BUS/MESSAGE.SIGNAL"
            return self._source.report(at, f"{text!r} names no signal; write {form}, in quotation marks")
        if (known := self._bus(bus or usual_bus, at)) and (name := self._message(message, known, at)):
            draft, signals = self.drafts[known][name], self.drafts[known][name].definition.signals
            if (signal := spelled(written, signals)) is None:
                return self._source.report(
                    at, f"{name} has no signal {written!r}{self._source.suggest(written, signals)}"
                )
            draft.receivers.append(self.gateway or "the gateway")
            self.read[at] = draft, signals[signal]

    def _read_uds_ids(self) -> dict[str, UdsIds]:
        drawn = {node for database in self.databases.values() for node in database.nodes}
        tables = ((name, table.uds_ids) for name, table in self._document.nodes.items())
        return {spelled(name, drawn) or name: UdsIds(*map(with_flag, ids)) for name, ids in tables if ids}

    def _apply(self, route: RouteDraft, near: Draft, far: Draft) -> None:
        action = route.table.action
        gateway = self.gateway or "the gateway"  # that it has no name is one error, not one for each message
        if action in ("resign", "strip"):
            near.receivers.append(gateway)
        if action in ("resign", "sign", "forward") and far.own.get("secured", True):
            far.secured = True
        if action == "forward":
            far.origin = near
        else:
            self._send_by_gateway(route, far)

    def _send_by_gateway(self, route: RouteDraft, far: Draft) -> None:
        if far.own.keys() & _SENDER_KEYS and self.gateway and far.senders != [self.gateway]:
            self._source.report(route.at, f"{far.definition.name} on {far.bus} is sent by the gateway")
        far.senders = [self.gateway or "the gateway"]

    def _settle_forwards(self) -> None:
        for far in (draft for drafts in self.drafts.values() for draft in drafts.values() if draft.origin):
            origin, seen = far, set()
            while origin.origin and origin not in seen:
                seen.add(origin)
                origin = origin.origin
            if origin.origin or not (origin.secured and far.secured):  # reported with the routes
                far.origin = None
                continue
            far.origin, far.senders = origin, origin.senders
            origin.forwarded_to += 1
            kept = {key: value for key, value in far.keys.items() if key in _OWN_TO_A_BUS | _TIMING}
            for key in far.own.keys() - kept.keys() - {"flow_control_id", "e2e"}:
                if origin.settings.get(key, far.own[key]) != far.own[key]:
                    self._source.report((*far.at, key), f"a forwarded message keeps its {key}; remove this")
            far.keys = {key: value for key, value in origin.keys.items() if key not in _OWN_TO_A_BUS} | kept

    def _lend_to_far_messages(self) -> None:
        """With no rate of its own, a routed message leaves as often as it arrives and is let through.

        One that the far DBC lacks has the near one's E2E too.
        """
        for _ in self._definitions:
            for route in self.routes:
                least_ms = 1000 / route.table.max_rate_hz if route.table.max_rate_hz else 0
                for near, far in route.pairs:
                    if near.cycle_ms and not far.cycle_ms:
                        far.keys["cycle_ms"] = max(near.cycle_ms, least_ms)
                    if far.definition.name not in self.databases[far.bus].messages:
                        far.definition.e2e = near.own.get("e2e", near.definition.e2e)


def far_name_of(route: schema.RouteTable, name: str) -> str:
    return route.far_names[key] if (key := spelled(name, route.far_names)) else name
