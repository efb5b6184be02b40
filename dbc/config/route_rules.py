"""What routes must satisfy: fitting ends, no loop, no clash, no way round security."""

from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from dbc.errors import Problem, folded, some
from dbc.frames import EXTENDED, ID_MASK, J1939_DESTINATION, id_text, padded
from dbc.limits import MIN_CMAC_BITS
from dbc.message import NONE, Message, Secured
from dbc.model import Vehicle
from dbc.routes import Route

_ENDS = {  # is the message secured where it comes from, and where it goes?
    "resign": (True, True),
    "forward": (True, True),
    "strip": (True, False),
    "sign": (False, True),
    "pass": (False, False),
}
_EXACT = EXTENDED | ID_MASK


class _Hop(NamedTuple):
    route: int
    label: str
    near: tuple[str, int, int]  # bus, id, mask
    far: tuple[str, int, int]


def problems(vehicle: Vehicle) -> Iterator[Problem]:
    if vehicle.routes and not vehicle.gateway.node:
        yield Problem("error", vehicle.routes[0].where, "routes need a gateway; set `node` in [gateway]")
        return
    fed: set[Message] = set()
    gateway = vehicle.roles.get(vehicle.gateway.node or "")
    heard = set(gateway.receives if gateway else ())
    patterns = {
        bus: [
            (route.pattern, route.where) for route in vehicle.routes if route.pattern and route.target == bus
        ]
        for bus in vehicle.buses
    }
    for route in vehicle.routes:
        texts = list(_route_errors(vehicle, route))
        for near, far in route.pairs:
            if not (near.blocked or far.blocked):
                texts += [f"{near.name}: {text}" for text in _pair_errors(vehicle, route, near, far, heard)]
        for far in route.far_messages:
            if far in fed:
                texts.append(f"{far.name}: id clash, another route already sends it on {far.bus}")
            fed.add(far)
            for (value, mask), where in patterns[far.bus]:
                if (far.id & mask) == value:
                    texts.append(f"{far.name}: id clash, the route at {where} also carries its id")
        yield from (Problem("error", route.where, text) for text in texts)
        if not texts:
            yield from (Problem("finding", route.where, text) for text in _losses(vehicle, route))
    yield from _loops(vehicle)
    yield from _dead_ends(vehicle)
    yield from _laundering(vehicle)


def _route_errors(vehicle: Vehicle, route: Route) -> Iterator[str]:
    if route.action == "forward" and route.max_rate_hz:
        yield "max_rate_hz with forward would drop frames until short counters are outrun; use resign"
    if route.pattern:
        if route.action != "pass":
            yield "only pass selects frames by id; name the messages"
        value, mask = route.pattern
        for bus in (route.source, route.target):
            ids = vehicle.buses[bus].security_ids.items()
            if hit := next(((i, user) for i, user in ids if (i & mask) == value), None):
                yield f"pass would carry the secured id {id_text(hit[0])} ({hit[1]}) of {bus}; narrow it"


def _pair_errors(
    vehicle: Vehicle, route: Route, near: Message, far: Message, heard: set[Secured]
) -> Iterator[str]:
    if any(end in vehicle.buses[end.bus].guarded for end in (near, far)):
        yield "it is a container that holds secured PDUs; route those by their names"
        return
    ends = isinstance(near, Secured), isinstance(far, Secured)
    if ends != _ENDS[route.action]:
        here, there = ("secured" if end else "not secured" for end in ends)
        fitting = " or ".join(action for action in _ENDS if _ENDS[action] == ends)
        yield f"it is {here} on {near.bus} and {there} on {far.bus}; change that, or use {fitting}"
        return
    if isinstance(near, Secured) and route.action != "forward":
        if near.observe and route.action == "resign":
            yield "resign from observe mode would sign forgeries; enforce it first"
        if near not in heard:
            yield "the gateway sends it, or hears it on another bus first; route it from there"
    for message in (near, far):
        is_relayed = message.by_transport and (route.action, message) in (("pass", near), ("sign", near))
        is_relayed |= route.action == "pass" and near.by_transport and far.by_pgn
        too_long = message.length > (64 if vehicle.buses[message.bus].fd else 8)
        if too_long and not (isinstance(message, Secured) or is_relayed):
            yield f"its {message.length} bytes do not fit one plain frame on {message.bus}"
    if near.length != far.length and _payload(near) != _payload(far):
        yield f"it has {_payload(near)} bytes on {near.bus} and {_payload(far)} on {far.bus}"
    addressed = route.action == "forward" and isinstance(near, Secured) and near.layout.addressed
    if addressed and not (far.free_bits == near.free_bits and not (near.id ^ far.id) & J1939_DESTINATION):
        yield f"its J1939 destination is under the MAC; on {far.bus}, set source_address and keep its PGN"
    if route.action == "forward" and folded(near.name) != folded(far.name):
        yield "a forwarded message keeps its name, as it keeps its key; use resign"
    if route.action == "forward" and near.by_transport:
        yield "a J1939 transfer shares its ids with other PGNs, so it cannot be forwarded; use resign"
    segmented = route.action == "forward" and isinstance(near, Secured) and near.carrier == "isotp"
    if segmented and vehicle.buses[near.bus].fd != vehicle.buses[far.bus].fd:
        yield "ISO-TP frames cannot be forwarded between classic CAN and CAN FD; use resign"


def _payload(message: Message) -> int:
    return message.layout.length if isinstance(message, Secured) else message.length


def _losses(vehicle: Vehicle, route: Route) -> Iterator[str]:
    """What the route is asked to carry, and cannot carry whole."""
    for far, names in route.misread.items():
        text = f"{far.bus} would misread {some(names)}, which {route.source} lacks or defines otherwise"
        yield f"{far.name} is not routed, since {text}; make the two DBCs agree"
    for near, far in route.pairs:
        if not isinstance(far, Secured):
            continue
        sent = near.layout.lengths if isinstance(near, Secured) else range(near.length, near.length + 1)
        taken = far.layout.lengths
        if sent and taken and not (sent[0] in taken and sent[-1] in taken):
            sizes = f"its payload has {_span(sent)} bytes on {near.bus} and {_span(taken)} on {far.bus}"
            yield f"{near.name}: {sizes}; make them agree with length_bytes or dynamic_length"
        elif (
            route.action == "forward"
            and far.carrier == "inline"
            and padded(near.length) != padded(far.length)
        ):
            sizes = f"its frame has {near.length} bytes on {near.bus} and {far.length} on {far.bus}"
            yield f"{near.name}: {sizes}; use resign"
    if route.pattern:
        value, mask = route.pattern
        for message in (*vehicle.buses[route.source].secured, *vehicle.buses[route.target].secured):
            if not (message.id ^ value) & mask & ~message.free_bits:
                yield f"pass would carry the secured PGN of {message.name} on {message.bus}; narrow it"


def _span(lengths: range) -> str:
    return f"{lengths[0]} to {lengths[-1]}" if len(lengths) > 1 else str(lengths[0])


def _laundering(vehicle: Vehicle) -> Iterator[Problem]:
    for route, text in weakly_sourced(vehicle):
        if route.accepts_weak_source:
            yield Problem("warning", route.where, text)
        else:
            yield Problem("error", route.where, f"{text}; strip it, or set accept_weak_source on the route")


def weakly_sourced(vehicle: Vehicle) -> Iterator[tuple[Route, str]]:
    """A new trailer vouches for all that the old one let through, on every bus further along too."""
    sources: dict[Secured, list[tuple[Secured, Route]]] = defaultdict(list)
    for route in vehicle.routes:
        for near, far in route.flows:
            if isinstance(near, Secured) and isinstance(far, Secured):
                sources[far].append((near, route))
    for far, feeders in sources.items():
        upstream = [(near, route.action != "forward") for near, route in feeders]
        for message, resigned in upstream:  # which grows; a loop is reported elsewhere
            if resigned and not message.forwarded:
                for weakness in _weaknesses(message):
                    text = f"{far.name} on {far.bus} looks protected, but is resigned from {message.bus}"
                    yield feeders[0][1], f"{text}, where {weakness}"
            further = (
                (near, resigned or route.action != "forward") for near, route in sources.get(message, ())
            )
            upstream += [each for each in further if each not in upstream]


def _weaknesses(message: Secured) -> Iterator[str]:
    layout = message.layout
    if message.scheme == NONE:
        yield "autosar-2 lets replays through"
    if layout.area_bytes < layout.length:
        yield "bytes outside its secured area can be changed"
    if layout.mac_bits < MIN_CMAC_BITS:
        yield f"its MAC has only {layout.mac_bits} bits"


def _dead_ends(vehicle: Vehicle) -> Iterator[Problem]:
    """A forwarded message has receivers where it comes from, which would hide that it has none here."""
    onward = {near for route in vehicle.routes for near, _ in route.flows}
    for route in vehicle.routes:
        for _, far in route.pairs:
            keyed = isinstance(far, Secured) and far.audience and not far.legacy_receivers
            if keyed and not far.receivers and far not in onward:
                advice = f"set `receivers` in [buses.{far.bus}.messages.{far.name}]"
                yield Problem(
                    "warning", route.where, f"{far.name}: nobody on {far.bus} has its key; {advice}"
                )


def _place(message: Message) -> tuple[str, int, int]:
    return message.label if message.within else message.bus, message.id, _EXACT


def _takes_up(onward: tuple[str, int, int], left: tuple[str, int, int]) -> bool:
    """Two patterns that only overlap, as a tester's requests and answers do, are not meant as a chain.

    The router takes the ids that they share to each bus once.
    """
    (bus, value, mask), (other_bus, other_value, other_mask) = onward, left
    is_nested = (mask & other_mask) in (mask, other_mask)
    return bus == other_bus and is_nested and not (value ^ other_value) & mask & other_mask


def _loops(vehicle: Vehicle) -> Iterator[Problem]:
    hops = []
    for number, route in enumerate(vehicle.routes):
        for near, far in route.flows:
            hops.append(_Hop(number, near.name, _place(near), _place(far)))
        if route.pattern:
            label = f"id {id_text(route.pattern[0])}"
            hops.append(_Hop(number, label, (route.source, *route.pattern), (route.target, *route.pattern)))
    exact = defaultdict(list)
    for hop in hops:
        exact[hop.near].append(hop)
    masked = [hop for hop in hops if hop.near[2] != _EXACT]
    onward = {
        hop: [
            other
            for other in (exact[hop.far] + masked if hop.far[2] == _EXACT else hops)
            if _takes_up(other.near, hop.far)
        ]
        for hop in hops
    }
    try:
        TopologicalSorter(onward).prepare()
    except CycleError as error:
        cycle: list[_Hop] = error.args[1][::-1]
        path = " -> ".join(hop.near[0] for hop in cycle)
        text = f"loop: {cycle[0].label} would travel {path}; remove one route"
        yield Problem("error", vehicle.routes[cycle[0].route].where, text)
