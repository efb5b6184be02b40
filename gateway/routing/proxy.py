"""A proxy is a gateway between a node's secured buses and plain copies of them."""

from collections.abc import Mapping
from dataclasses import fields, replace

from dbc.errors import InputError, suggest
from dbc.frames import EXTENDED, ID_MASK
from dbc.message import Message, Secured
from dbc.model import Bus, Role, Vehicle
from dbc.routes import Route
from dbc.services import DIAGNOSTIC_IDS, DIAGNOSTICS, service_by_name, service_of


def proxy_routes(
    vehicle: Vehicle, role: Role, channels: Mapping[str, str], interface: str | None
) -> tuple[Role, list[Route]]:
    """The node with its plain buses added, and the routes to and from them."""
    names = [bus.name for bus in role.buses]
    if unknown := channels.keys() - set(names):
        name = min(unknown)
        raise InputError(f"{role.name} is not on the bus {name!r}{suggest(name, names)}")
    in_use = {(bus.interface, bus.channel) for bus in vehicle.buses.values()}
    plain_buses, routes = [], []
    for bus in (bus for bus in role.buses if bus.name in channels):
        name = f"{bus.name} (plain)"
        plain = Bus(
            name=name,
            interface=interface or ("softcan" if bus.interface == "softcan" else "socketcan"),
            channel=channels[bus.name],
            options={},
            bitrate=bus.bitrate,
            data_bitrate=bus.data_bitrate or bus.bitrate,  # a payload that came in segments may need FD
            messages={m.name: _plain_copy(m, name) for m in bus.messages.values() if m.length <= 64},
            nodes=frozenset(),
            diagnostic_ids=bus.diagnostic_ids,
        )
        if (plain.interface, plain.channel) in in_use:
            raise InputError(f"{plain.channel} is in use; the plain side needs a channel of its own")
        in_use.add((plain.interface, plain.channel))
        plain_buses.append(plain)
        routes += _routes(role, bus, plain)
    return role._replace(buses=(*role.buses, *plain_buses)), routes


def _plain_copy(message: Message, bus: str) -> Message:
    return replace(
        Message(**{field.name: getattr(message, field.name) for field in fields(Message)}), bus=bus
    )


def _routes(role: Role, bus: Bus, plain: Bus) -> list[Route]:
    routes = []
    sends, receives = set(role.sends), set(role.receives)
    patterns = list(DIAGNOSTIC_IDS)
    for can_id in sorted(bus.diagnostic_ids):
        if not any((can_id & mask) == value for value, mask in DIAGNOSTIC_IDS):
            patterns.append((can_id, EXTENDED | ID_MASK))
    for copy in plain.messages.values():
        message = bus.messages[copy.name]
        if message in bus.guarded or (message.within and bus.messages[message.within] not in bus.guarded):
            continue  # a container crosses whole, unless it holds secured PDUs
        unsecured = not isinstance(message, Secured) and (
            bool(message.within) or message.id not in bus.security_ids
        )
        if unsecured and any((message.id & mask) == value for value, mask in patterns):
            continue  # the patterns below carry it
        # A DBC often names no sender for these, or one for all ECUs.
        services = service_of(message.definition), service_by_name(message.definition)
        either_way = not message.senders or DIAGNOSTICS in services
        if message in receives or (unsecured and (either_way or message.senders != (role.name,))):
            routes.append(Route(bus.name, plain.name, "pass" if unsecured else "strip", ((message, copy),)))
        if message in sends or (unsecured and (either_way or role.name in message.senders)):
            routes.append(Route(plain.name, bus.name, "pass" if unsecured else "sign", ((copy, message),)))
    for pattern in patterns:  # most DBCs leave them out
        routes += [
            Route(*ends, "pass", (), pattern) for ends in ((bus.name, plain.name), (plain.name, bus.name))
        ]
    return routes
