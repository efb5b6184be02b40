"""What an assessor asks of a vehicle: what crosses, who could forge it, what is open, and who may do what."""

from collections import defaultdict
from typing import Any

from dbc.frames import ID_MASK, id_text
from dbc.message import NONE, Message, Secured
from dbc.model import Vehicle
from dbc.routes import Route, TesterRole
from dbc.services import OPEN_SERVICES, service_of


class Forgers:
    """Those who hold a message's key, and those who could feed a gateway that secures it."""

    def __init__(self, vehicle: Vehicle) -> None:
        self._vehicle = vehicle
        self._feeders: dict[Message, list[Message]] = defaultdict(list)
        for near, far in (flow for route in vehicle.routes for flow in route.flows):
            self._feeders[far].append(near)
        self._holders: dict[str, set[str]] = defaultdict(set)
        for role in vehicle.roles.values():
            for key in role.static_keys:
                self._holders[key].add(role.name)

    def of(self, message: Secured) -> list[str]:
        forgers, upstream = set(), list[Message]([message])
        for each in upstream:  # which grows
            forgers |= self._direct(each) - ({each.sender} if len(each.senders) == 1 else set())
            upstream += [near for near in self._feeders.get(each, ()) if near not in upstream]
        return sorted(filter(None, forgers))

    def _direct(self, message: Message) -> set[str | None]:
        if not isinstance(message, Secured) or message.observe:
            return {f"anyone on {message.bus}"}
        if message.key is None:
            return {*message.audience, *message.senders, self._vehicle.key_service.node}
        service = [self._vehicle.key_service.node] if message.key in self._vehicle.pool_keys else []
        return {*self._holders[message.key], *service}


def exposure(vehicle: Vehicle) -> dict[str, Any]:
    diagnosis = next((route.diagnosis for route in vehicle.routes if route.diagnosis), None)
    messages = (message for bus in vehicle.buses.values() for message in bus.messages.values())
    roles = {"anyone": {"services": [*map(_hex, sorted(OPEN_SERVICES)), "10 01"]}} if diagnosis else {}
    return {
        "routes": list(map(_route, vehicle.routes)),
        "unprotected": [
            {"bus": message.bus, "message": message.name, "why": why}
            for message in messages
            if (why := _why_unprotected(vehicle, message))
        ],
        "roles": roles | {name: _role(role) for name, role in (diagnosis.roles if diagnosis else {}).items()},
    }


def _route(route: Route) -> dict[str, Any]:
    carries = [
        near.name if near.name == far.name else f"{near.name} as {far.name}" for near, far in route.pairs
    ]
    if route.pattern:
        carries.append(f"ids {id_text(route.pattern[0])}/{route.pattern[1] & ID_MASK:X}")
    if mapping := route.mapping:
        carries += [
            f"{each.source.label} as {mapping.message.name}.{each.far.name}" for each in mapping.signals
        ]
    if diagnosis := route.diagnosis:
        carries += [f"{name} ({'/'.join(map(id_text, ids))})" for name, ids in diagnosis.ecus.items()]
        carries += [f"all ECUs ({id_text(can_id)})" for can_id in diagnosis.functional_ids]
    ends = {"from": route.source, "to": route.target, "action": route.action}
    return ends | {"carries": carries, "max_rate_hz": route.max_rate_hz}


def _role(role: TesterRole) -> dict[str, list[str]]:
    lists = {"identifiers": role.identifiers, "routines": role.routines}
    return {
        "services": list(map(_hex, sorted(role.services))),
        **{
            key: [f"{n:04X}" for n in sorted(numbers)]
            for key, numbers in lists.items()
            if numbers is not None
        },
        "only_while": [condition.text for condition in role.only_while],
    }


def _hex(service: int) -> str:
    return f"{service:02X}"


def _why_unprotected(vehicle: Vehicle, message: Message) -> str:
    bus = vehicle.buses[message.bus]
    if isinstance(message, Secured):
        gaps = {
            "it is in observe mode": message.observe,
            "it has no freshness, so it can be replayed": message.scheme == NONE,
            "bytes outside its secured area can be changed": message.layout.area_bytes
            < message.layout.length,
            f"the legacy {', '.join(message.legacy_receivers)} cannot verify it": message.legacy_receivers,
        }
        return "; ".join(text for text, applies in gaps.items() if applies)
    is_covered = message.within and bus.messages[message.within] not in bus.guarded  # by its container's row
    if message.blocked or is_covered or (not message.within and message.id in bus.security_ids):
        return ""
    if senders := bus.legacy_nodes.intersection(message.senders):
        return f"the legacy {min(senders)} sends it"
    if service := service_of(message.definition):
        return f"it serves {service}, whose other end has no key"
    if message.sender and message.sender == vehicle.gateway.node:
        return "the gateway sends it plain"
    return "the files leave it plain"
