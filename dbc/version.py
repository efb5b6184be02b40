"""A short name for one version of a vehicle's files, by which ECUs and the key service tell them apart."""

import hashlib
import json

from dbc.message import Message, Secured
from dbc.model import Vehicle

VERSION_BYTES = 4


def version_of(vehicle: Vehicle) -> str:
    """It leaves out what may differ between the copies on two ECUs, such as paths and interfaces."""
    messages = [_facts(message) for bus in vehicle.buses.values() for message in bus.messages.values()]
    timekeepers = [(domain.bus, domain.timekeepers) for domain in vehicle.domains]
    routes = [
        (
            route.source,
            route.target,
            route.action,
            route.pattern,
            sorted(near.name for near, _ in route.pairs),
        )
        for route in vehicle.routes
    ]
    moved = [(bus.name, sorted(bus.moved_ids)) for bus in vehicle.buses.values() if bus.moved_ids]
    built = [
        (route.mapping.message.label, [(each.far.name, each.source.label) for each in route.mapping.signals])
        for route in vehicle.routes
        if route.mapping
    ]
    lines = sorted(map(json.dumps, (*messages, *timekeepers, *routes, *moved, *built)))
    return hashlib.sha256("\n".join(lines).encode()).digest()[:VERSION_BYTES].hex()


def _facts(message: Message) -> tuple[object, ...]:
    plain = message.label, message.id, message.length, message.senders, message.receivers
    if not isinstance(message, Secured):
        return plain
    return *plain, message.layout.text, message.carrier, message.companion_id, message.key
