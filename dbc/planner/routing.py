"""Propose a route for each message that several DBCs define: whole if they agree, and else by its signals."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from dbc import conversion, e2e
from dbc.database import Database, Definition, Signal
from dbc.errors import some, spelled
from dbc.meaning import bits_of, misread

# By whether the message is secured where it comes from, and where it goes
ACTIONS = {(True, True): "resign", (True, False): "strip", (False, True): "sign", (False, False): "pass"}
_WHY = "Proposed, since both DBCs define these messages alike."
_WHY_MAP = "Proposed, since both DBCs have these signals, in other layouts."


class Proposal(NamedTuple):
    routes: list[dict[str, Any]]
    refusals: dict[tuple[str, str], str]  # by far bus and message: why it is not routed there


def propose(databases: Mapping[str, Database], secured: Container[Definition], gateway: str) -> Proposal:
    copies: dict[str, dict[str, Definition]] = defaultdict(dict)
    for bus, database in databases.items():
        # A container crosses whole, unless it holds secured PDUs.
        opened = {each.within for each in database.messages.values() if each.within and each.is_marked}
        for definition in database.messages.values():
            is_a_unit = definition.within in opened if definition.within else definition.name not in opened
            if definition.length <= 64 and is_a_unit and not definition.unsupported:
                copies[definition.name][bus] = definition
    homes = Counter(
        (bus, d.senders[:1]) for found in copies.values() if len(found) == 1 for bus, d in found.items()
    )
    routes: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    refusals, maps = {}, []
    for name, found in copies.items():
        own = {bus: each for bus, each in found.items() if each.senders[:1] != (gateway,)}
        ranks = {bus: (bool(each.senders), homes[bus, each.senders[:1]]) for bus, each in own.items()}
        source = max(ranks, key=ranks.__getitem__, default="")
        for target in (bus for bus in found if source and bus != source):
            near, far = found[source], found[target]
            if difference := _difference(near, far):
                trusts_plain = far in secured and near not in secured
                if obstacle := "it is plain where it comes from" if trusts_plain else _why_no_map(near, far):
                    text = f"{name} is not routed from {source} to {target}: {difference}"
                    refusals[target, name] = f"{text}; no map route is proposed, since {obstacle}"
                else:
                    ends = {"from": source, "to": target, "action": "map", "message": name}
                    maps.append(ends | {"signals": _mapped_names(near, far)})
            elif near in secured and far in secured and _is_one_pdu(near, far):
                routes[source, target, "forward"].append(name)
            else:
                routes[source, target, ACTIONS[near in secured, far in secured]].append(name)
    tables = [
        {"from": source, "to": target, "messages": names, "action": action}
        for (source, target, action), names in routes.items()
    ]
    return Proposal([*tables, *maps], refusals)


def why_proposed(route: Mapping[str, Any]) -> str:
    return _WHY_MAP if route["action"] == "map" else _WHY


def far_names(route: Mapping[str, Any]) -> list[str]:
    return [route["message"]] if route["action"] == "map" else list(route["messages"])


def announce(routes: Iterable[Mapping[str, Any]]) -> list[str]:
    return [
        f"routes {', '.join(far_names(route))} from {route['from']} to {route['to']} ({route['action']})"
        for route in routes
    ]


def _is_one_pdu(near: Definition, far: Definition) -> bool:
    """Whether the files secure it alike on both buses, so that it keeps its trailer from end to end."""
    ours, theirs = ({k: v for k, v in each.security.items() if k != "companion_id"} for each in (near, far))
    return near.is_marked and "data_id" in ours and ours == theirs and ours.get("profile") != "autosar-3"


def _own_signals(far: Definition) -> list[Signal]:
    """Without those that E2E fills in."""
    filled_in = e2e.header_bits(far.e2e) if far.e2e else 0
    return [each for each in far.signals.values() if not bits_of(each, far.length) & filled_in]


def _mapped_names(near: Definition, far: Definition) -> dict[str, str]:
    return {each.name: f"{near.name}.{spelled(each.name, near.signals)}" for each in _own_signals(far)}


def _why_no_map(near: Definition, far: Definition) -> str:
    signals, guessed = _own_signals(far), {*e2e.guessed_counters(far), *e2e.guessed_sums(far)}
    if not signals or far.container or near.container:
        return "it has no signals of its own"
    if not (near.cycle_ms or far.cycle_ms is None):
        return "its source has no cycle time"
    for signal in signals:
        if not (name := spelled(signal.name, near.signals)):
            return f"only one of them has {signal.name}"
        source = near.signals[name]
        if signal.name in guessed:
            return f"{signal.name} looks like E2E, which `e2e` must describe first"
        if signal.is_selector or signal.selected_by:
            return "it is multiplexed"
        if signal.byte_span.stop > far.length or source.byte_span.stop > near.length:
            return f"{signal.name} lies beyond its message"
        table = conversion.translation(source, signal, {})
        if any(conversion.contradictions(source, signal, table)) or conversion.overflow(source, signal, None):
            return f"the unit, the range or the labels of {signal.name} do not carry over"
    return ""


def _difference(near: Definition, far: Definition) -> str:
    if near.length != far.length:
        return f"the DBCs give it {near.length} and {far.length} bytes"
    if far.e2e and far.e2e != near.e2e:
        return "the files give it other E2E settings"
    names = misread(near.signals.values(), far.signals.values())
    return f"the DBCs differ in {some(names)}" if names else ""
