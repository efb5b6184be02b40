"""Turn the resolved tables of routes and of [diagnostics] into the vehicle's routes."""

from collections.abc import Mapping
from functools import cached_property

from dbc import conversion
from dbc.config import schema
from dbc.config.document import Place, Source
from dbc.config.drafts import Draft
from dbc.config.resolve import Resolver, RouteDraft
from dbc.conversion import Span
from dbc.database import Signal
from dbc.errors import spelled
from dbc.frames import EXTENDED, ID_MASK, with_flag
from dbc.meaning import misread_across
from dbc.message import Message
from dbc.routes import Condition, Diagnosis, MappedSignal, Route, SignalMap, SignalSource, TesterRole
from dbc.services import functional_id, service_of

_KEYS_OF = {
    "map": {"message", "signals", "on_change", "accept_weak_source"},
    "diagnose": {"nodes", "functional_ids"},
}
_KEYS_OF_OTHERS = {"messages", "far_names", "far_ids", "id", "mask", "max_rate_hz", "accept_weak_source"}
_NARROWED = {"identifiers": {0x2E, 0x2F}, "routines": {0x31}}


def pattern_of(route: schema.RouteTable) -> tuple[int, int] | None:
    if route.id is None:
        return None
    mask = ID_MASK if route.mask is None else route.mask & ID_MASK
    return with_flag(route.id) & (mask | EXTENDED), mask | EXTENDED


class RouteBuilder:
    def __init__(
        self, source: Source, document: schema.Document, resolved: Resolver, messages: Mapping[Draft, Message]
    ) -> None:
        self._source, self._document, self._resolved, self._messages = source, document, resolved, messages

    def route(self, route: RouteDraft) -> Route:
        table, where = route.table, self._source.where(route.at)
        self._check_keys(route)
        ends = route.source, route.target, table.action
        if table.action == "map":
            accepts = bool(table.accept_weak_source)
            return Route(*ends, (), where=where, accepts_weak_source=accepts, mapping=self._mapping(route))
        if table.action == "diagnose":
            return Route(*ends, (), where=where, diagnosis=self._diagnosis(route))
        pairs = tuple((self._messages[near], self._messages[far]) for near, far in route.pairs)
        if bool(table.messages) == (table.id is not None) or (table.id is None and table.mask is not None):
            self._source.report(route.at, "a route takes either `messages`, or `id` with an optional `mask`")
        pattern = pattern_of(table)
        crossing = [*pairs, *(self._under_one_id(route, *pattern) if pattern else ())]
        return Route(
            *(*ends, pairs, pattern, table.max_rate_hz, where),
            misread={far: names for near, far in crossing if (names := misread_across(near, far))},
            accepts_weak_source=table.accept_weak_source or self._resolved.defaults.accept_weak_source,
        )

    def _check_keys(self, route: RouteDraft) -> None:
        table = route.table
        own = {"source", "target", "action", *_KEYS_OF.get(table.action, _KEYS_OF_OTHERS)}
        for key in table.__struct_fields__:
            if key not in own and getattr(table, key) not in (None, (), {}):
                self._source.report((*route.at, key), f"a {table.action} route takes no `{key}`; remove it")

    def _under_one_id(self, route: RouteDraft, value: int, mask: int) -> list[tuple[Message, Message]]:
        """The messages that a pattern joins, except diagnostics, whose bytes each DBC names its own way."""
        near, far = (
            {d.id: self._messages[d] for d in self._resolved.drafts[bus].values() if not d.definition.within}
            for bus in (route.source, route.target)
        )
        pairs = ((near[can_id], far[can_id]) for can_id in near if can_id in far and (can_id & mask) == value)
        return [pair for pair in pairs if not any(service_of(each.definition) for each in pair)]

    def _mapping(self, route: RouteDraft) -> SignalMap | None:
        if not (built := self._resolved.built.get(route.at)):
            return None
        message, known = self._messages[built], built.definition.signals
        constants = {name: signal.start_value for name, signal in known.items()}
        signals, contradictions = [], []
        for written, rule in route.table.signals.items():
            at = (*route.at, "signals", written)
            try:
                if (name := spelled(written, known)) is None:
                    raise ValueError(
                        f"{message.name} has no signal {written!r}{self._source.suggest(written, known)}"
                    )
                if name not in constants:
                    raise ValueError(f"{name} is given twice; remove one")
                if isinstance(rule, float):
                    constants[name] = conversion.raw_of(known[name], rule)
                elif source := self._source_at(at):
                    table = schema.SignalTable(source=rule) if isinstance(rule, str) else rule
                    signals.append(self._mapped(known[name], source, table, at))
                    found = conversion.contradictions(source.signal, known[name], signals[-1].labels)
                    contradictions += [f"{name}: {text}" for text in found]
                    del constants[name]
            except ValueError as error:
                self._source.report(at, str(error))
        on_change = not message.cycle_ms if route.table.on_change is None else route.table.on_change
        return SignalMap(message, tuple(signals), constants, on_change, tuple(contradictions))

    def _mapped(
        self, far: Signal, source: SignalSource, table: schema.SignalTable, at: Place
    ) -> MappedSignal:
        stated, room = Span(*sorted(table.range)) if table.range else None, conversion.span_of(far)
        if text := conversion.overflow(source.signal, far, stated):
            self._source.report(at[:2], f"{far.name}: {text}", "finding")
        low, high = stated or room
        return MappedSignal(
            far,
            source,
            conversion.translation(source.signal, far, table.values),
            Span(max(low, room.low), min(high, room.high)),
            None if table.substitute is None else conversion.raw_of(far, table.substitute),
        )

    def _source_at(self, at: Place) -> SignalSource | None:
        found = self._resolved.read.get(at)
        return found and SignalSource(self._messages[found[0]], found[1])

    def _diagnosis(self, route: RouteDraft) -> Diagnosis:
        known, ecus = self._resolved.uds_ids, {}
        if not route.table.nodes:
            self._source.report(route.at, "a diagnose route takes `nodes`, the ECUs that it leads to")
        for written in route.table.nodes:
            name = self._resolved.node(written, (*route.at, "nodes")) or written
            if name in known:
                ecus[name] = known[name]
            else:
                advice = f"set uds_ids = [request, answer] in [nodes.{name}]"
                self._source.report(
                    (*route.at, "nodes"), f"the diagnostic ids of {name} are unknown; {advice}"
                )
        usual = {name: functional_id(ids.request) for name, ids in ecus.items()}
        given = route.table.functional_ids
        functional = {
            can_id: tuple(name for name, ids in ecus.items() if not (ids.request ^ can_id) & EXTENDED)
            for can_id in (filter(None, usual.values()) if given is None else map(with_flag, given))
        }
        return Diagnosis(ecus, functional, known.get(self._resolved.gateway or ""), self._roles)

    @cached_property
    def _roles(self) -> dict[str, TesterRole]:
        roles = {}
        for name, table in self._document.diagnostics.roles.items():
            at = ("diagnostics", "roles", name)
            for key, services in _NARROWED.items():
                if getattr(table, key) is not None and services.isdisjoint(table.services):
                    wanted = " or ".join(f"0x{service:02X}" for service in sorted(services))
                    self._source.report((*at, key), f"`{key}` narrows {wanted}; add that to `services`")
            conditions = (
                self._condition((*at, "only_while", key), value) for key, value in table.only_while.items()
            )
            roles[name] = TesterRole(
                frozenset(table.services),
                None if table.identifiers is None else frozenset(table.identifiers),
                None if table.routines is None else frozenset(table.routines),
                tuple(filter(None, conditions)),
            )
        return roles

    def _condition(self, at: Place, wanted: conversion.Value | tuple[float, ...]) -> Condition | None:
        if not (source := self._source_at(at)):
            return None
        ends = wanted if isinstance(wanted, tuple) else (wanted, wanted)
        try:
            raw = Span(*sorted(conversion.raw_of(source.signal, end) for end in ends))
        except ValueError as error:
            self._source.report(at, str(error))
            return None
        text = (
            wanted
            if isinstance(wanted, str)
            else Span(*wanted)
            if isinstance(wanted, tuple)
            else f"{wanted:g}"
        )
        return Condition(source, raw, f"{source.label} is {text}")
