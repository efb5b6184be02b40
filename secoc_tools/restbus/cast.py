"""Who sends what on a bench from which some ECUs are left out."""

from collections.abc import Iterator

from dbc.message import Message, Secured
from dbc.model import SERVICE, Bus, Role, Vehicle


class Cast:
    """`senders` has the node for each message. It is empty for a plain one, which needs no keys."""

    def __init__(self, vehicle: Vehicle, left_out: frozenset[str]) -> None:
        self._vehicle, self._left_out = vehicle, left_out
        self.roles: list[Role] = [
            role
            for role in vehicle.roles.values()
            if role.name not in left_out and (role.sends or role.receives or role.static_keys or role.domains)
        ]
        self.relays = dict(self._relays()) if vehicle.gateway.node not in left_out else {}
        routed = {far for route in vehicle.routes for far in route.far_messages}
        theirs = routed if vehicle.gateway.node in left_out else set()
        self.senders: dict[Message, str] = {
            message: self._sender_of(bus, message)
            for bus in vehicle.buses.values()
            for message in bus.messages.values()
            if left_out.isdisjoint(message.senders) and message not in theirs and _can_be_built(bus, message)
        }

    def own_ids(self, bus: Bus) -> set[int]:
        """Nobody else on the bus may send these."""
        messages = (message for message in self.senders if message.bus == bus.name)
        ids = {can_id for message in messages for can_id in message.frame_ids or [message.id]}
        ids -= {*bus.diagnostic_ids, *(m.id for m in bus.messages.values() if m.definition.service)}
        ids |= {far_id for far_bus, far_id in self.relays.values() if far_bus == bus.name}
        if bus.sync and bus.sync.master and bus.sync.master not in self._left_out:
            ids.add(bus.sync.id)
        ours = {role.name for role in self.roles} - {SERVICE}
        ids |= {can_id for (home, node), can_id in bus.time_ids.items() if node in ours and home == bus.name}
        return ids | {up for node, (up, _) in bus.key_ids.items() if node in ours}

    def _sender_of(self, bus: Bus, message: Message) -> str:
        container = bus.messages[message.within] if message.within else message
        secured = (
            each
            for each in (message, container, *bus.containers.get(container, ()))
            if isinstance(each, Secured)
        )
        return next((self._vehicle.sender_of(each) or "" for each in secured), "")

    def _relays(self) -> Iterator[tuple[tuple[str, int], tuple[str, int]]]:
        """What a gateway carries unchanged, since only the sender can make it."""
        for route in (*self._vehicle.routes, *self._vehicle.time_routes):
            pairs = route.pairs if route.action == "forward" else ()
            ids = [each for near, far in pairs for each in zip(near.frame_ids, far.frame_ids, strict=False)]
            for near_id, far_id in (*ids, *route.time_ids):
                yield (route.source, near_id), (route.target, far_id)


def _can_be_built(bus: Bus, message: Message) -> bool:
    if message.blocked or message.container:
        return False
    if isinstance(message, Secured):
        return bool(message.senders) and not message.forwarded
    return bool(message.within) or message.length <= (64 if message.fd and bus.fd else 8)
