"""What must hold for the guard of a `diagnose` route to be the only way to its ECUs."""

from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

from dbc.config.signal_rules import source_problems
from dbc.errors import Problem
from dbc.frames import EXTENDED, ID_MASK, id_text
from dbc.message import Secured
from dbc.model import Vehicle
from dbc.routes import Diagnosis, Route
from dbc.services import addressing_mask, functional_id


class _Guarded(NamedTuple):
    """Only the guard may send these frames."""

    bus: str
    can_id: int
    what: str
    route: Route


def problems(vehicle: Vehicle) -> Iterator[Problem]:
    routes = [(route, route.diagnosis) for route in vehicle.routes if route.diagnosis]
    for route, diagnosis in routes:
        yield from (Problem("error", route.where, text) for text in _errors(vehicle, route, diagnosis))
    for (one, first), (other, second) in combinations(routes, 2):
        if text := _clash(one, first, other, second):
            yield Problem("error", other.where, f"with the route at {one.where}, {text}")
    guarded = [each for route, diagnosis in routes for each in _guarded(route, diagnosis)]
    for route in vehicle.routes:
        if hit := next((each for each in guarded if _carries(route, each)), None):
            text = f"it would carry {hit.what} ({id_text(hit.can_id)}) to {hit.bus}"
            yield Problem("error", route.where, f"{text}, round the guard at {hit.route.where}; narrow it")
    for route, diagnosis in routes[:1]:
        yield from _login_problems(vehicle, route, diagnosis)


def _guarded(route: Route, diagnosis: Diagnosis) -> Iterator[_Guarded]:
    """On the tester's bus too, where a request from elsewhere would use its log-in."""
    requests = {ids.request: f"requests to {name}" for name, ids in diagnosis.ecus.items()}
    requests |= dict.fromkeys(diagnosis.functional_ids, "functional requests")
    for (can_id, what), bus in product(requests.items(), (route.target, route.source)):
        yield _Guarded(bus, can_id, what, route)
    for usual in filter(None, (functional_id(ids.request) for ids in diagnosis.ecus.values())):
        yield _Guarded(route.target, usual, "functional requests", route)  # whatever the route carries
    for name, ids in diagnosis.ecus.items():
        yield _Guarded(route.source, ids.answer, f"answers of {name}", route)
    for can_id in diagnosis.login_ids or ():
        yield _Guarded(route.source, can_id, "the log-in", route)


def _carries(route: Route, guarded: _Guarded) -> bool:
    if route.target != guarded.bus:
        return False
    ways = [(far.id, (EXTENDED | ID_MASK) & ~far.free_bits) for far in route.far_messages]
    ways += [
        (far.id, (EXTENDED | ID_MASK) & ~near.free_bits) for near, far in route.pairs if near.id == far.id
    ]
    ways += [route.pattern] if route.pattern else []
    # An ECU takes a request from any tester's address, but each tester has its own answers.
    kept = EXTENDED | ID_MASK if "answers" in guarded.what else addressing_mask(guarded.can_id)
    return any(not (value ^ guarded.can_id) & mask & kept for value, mask in ways)


def _errors(vehicle: Vehicle, route: Route, diagnosis: Diagnosis) -> Iterator[str]:
    if route.source == route.target:
        yield "it leads to the bus that it comes from"
    users = [(can_id, name) for name, ids in diagnosis.ecus.items() for can_id in ids]
    users += [(can_id, "the gateway") for can_id in diagnosis.login_ids or ()]
    users += [(can_id, "functional requests") for can_id in diagnosis.functional_ids]
    seen: dict[int, str] = {}
    for can_id, user in users:
        if can_id in seen:
            yield f"the id {id_text(can_id)} serves both {seen[can_id]} and {user}; change one"
        seen[can_id] = user
        for bus in (vehicle.buses[route.source], vehicle.buses[route.target]):
            if use := bus.security_use(can_id):
                yield f"the id {id_text(can_id)} of {user} is {use} on {bus.name}; change one"
    for name in diagnosis.ecus:
        homes = [bus.name for bus in vehicle.buses.values() if name in bus.nodes | bus.legacy_nodes]
        if homes and route.target not in homes:
            yield f"{name} is on {' and '.join(homes)}, and not on {route.target}"


def _clash(one: Route, first: Diagnosis, other: Route, second: Diagnosis) -> str:
    ids = [{can_id for ids in each.ecus.values() for can_id in ids} for each in (first, second)]
    is_chain = one.target == other.source or other.target == one.source
    if (shared := ids[0] & ids[1]) and (one.source == other.source or is_chain):
        return f"it shares the id {id_text(min(shared))}; give each ECU its own ids and one route from a bus"
    if (one.source, one.target) == (other.source, other.target):
        return "it joins the same buses; put their `nodes` in one route"
    if is_chain and first.functional_ids.keys() & second.functional_ids.keys():
        return "a functional request would go on under another log-in; set functional_ids = [] on one"
    return ""


def _login_problems(vehicle: Vehicle, route: Route, diagnosis: Diagnosis) -> Iterator[Problem]:
    if diagnosis.roles and not vehicle.diagnostics.ca:
        yield Problem("error", route.where, "a log-in needs certificates; set `ca` in [diagnostics]")
    if diagnosis.roles and not diagnosis.login_ids:
        advice = f"set uds_ids = [request, answer] in [nodes.{vehicle.gateway.node}]"
        yield Problem("error", route.where, f"a tester logs in at the gateway's own ids; {advice}")
    sources = [condition.source for condition in diagnosis.conditions]
    for message in dict.fromkeys(source.message for source in sources):
        if not isinstance(message, Secured) or message.observe or not message.layout.freshness_full_bits:
            text = f"anyone could forge or replay {message.label}, which `only_while` reads"
            yield Problem("error", route.where, f"{text}; secure it with freshness, and enforce it")
    yield from source_problems(
        sources, {far for each in vehicle.routes for far in each.far_messages}, route.where
    )
