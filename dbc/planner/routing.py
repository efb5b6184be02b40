"""Propose a route for each message that several DBCs define alike."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from dbc.database import Database, Definition
from dbc.errors import some
from dbc.meaning import misread

# By whether the message is secured where it comes from, and where it goes
ACTIONS = {(True, True): "resign", (True, False): "strip", (False, True): "sign", (False, False): "pass"}
WHY = "Proposed, since both DBCs define these messages alike."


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
    refusals = {}
    for name, found in copies.items():
        own = {bus: each for bus, each in found.items() if each.senders[:1] != (gateway,)}
        ranks = {bus: (bool(each.senders), homes[bus, each.senders[:1]]) for bus, each in own.items()}
        source = max(ranks, key=ranks.__getitem__, default="")
        for target in (bus for bus in found if source and bus != source):
            near, far = found[source], found[target]
            if difference := _difference(near, far):
                refusals[target, name] = f"{name} is not routed from {source} to {target}: {difference}"
            elif near in secured and far in secured and _is_one_pdu(near, far):
                routes[source, target, "forward"].append(name)
            else:
                routes[source, target, ACTIONS[near in secured, far in secured]].append(name)
    tables = [
        {"from": source, "to": target, "messages": names, "action": action}
        for (source, target, action), names in routes.items()
    ]
    return Proposal(tables, refusals)


def announce(routes: Iterable[Mapping[str, Any]]) -> list[str]:
    return [
        f"routes {', '.join(route['messages'])} from {route['from']} to {route['to']} ({route['action']})"
        for route in routes
    ]


def _is_one_pdu(near: Definition, far: Definition) -> bool:
    """Whether the files secure it alike on both buses, so that it keeps its trailer from end to end."""
    ours, theirs = ({k: v for k, v in each.security.items() if k != "companion_id"} for each in (near, far))
    return near.is_marked and "data_id" in ours and ours == theirs and ours.get("profile") != "autosar-3"


def _difference(near: Definition, far: Definition) -> str:
    if near.length != far.length:
        return f"the DBCs give it {near.length} and {far.length} bytes"
    names = misread(near.signals.values(), far.signals.values())
    return f"the DBCs differ in {some(names)}" if names else ""
