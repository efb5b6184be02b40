"""What each id of a bus means to one node. The port, the pump and a C node's tables all follow this."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from dbc.frames import EXTENDED, ID_MASK, MAX_STANDARD_ID, REMOTE
from dbc.message import Message, Secured
from dbc.model import PLACEHOLDERS, Bus, Role, Vehicle


class Purpose(Enum):
    RECEIVED = auto()  # a message that it verifies, or that one's companion
    OWN = auto()  # a message that only it sends, so a frame that arrives is an impostor's
    SHARED = auto()  # a message that it sends by turns with others
    FLOW_CONTROL = auto()  # for a message that it sends
    TIME = auto()
    KEYS = auto()
    STATIC_SYNC = auto()
    CONTAINER = auto()  # one that is not secured as a whole
    LOOKALIKE = auto()  # another form of a secured id, since programs often match on the number alone
    UNCLAIMED = auto()  # a message that the files give to no real ECU, and which may be meant for this one
    BLOCKED = auto()  # a plain message that the files cannot vouch for
    FOREIGN = auto()  # what is secured for others never comes out as plain


class Meaning(NamedTuple):
    purpose: Purpose
    message: Message | None = None


IdTable = dict[int, Meaning]


def id_table(
    vehicle: Vehicle, role: Role, bus: Bus, blocked: Iterable[Message] = (), *, moving: bool = False
) -> IdTable:
    """An id that is not listed is plain traffic. A role with no name overhears all, as in a recording."""
    barred = {message for message in blocked if message.bus == bus.name}
    table = dict.fromkeys(bus.security_ids, Meaning(Purpose.FOREIGN))
    table |= _of_the_protocols(role, bus)
    table |= _of_messages(vehicle, role, bus, barred)
    for container in (each for each in bus.containers if not (isinstance(each, Secured) or each in barred)):
        table |= dict.fromkeys(container.ids, Meaning(Purpose.CONTAINER, container))
    for message in (each for each in barred if not isinstance(each, Secured)):
        free_ids = (can_id for can_id in message.ids if can_id not in bus.security_ids)
        table |= {
            can_id | form: Meaning(Purpose.BLOCKED, message) for can_id in free_ids for form in (0, REMOTE)
        }
    return dict(_lookalikes(bus)) | table | (moved_ids(role, bus) if moving else {})


def moved_ids(role: Role, bus: Bus) -> IdTable:
    """What the ids that an update has moved mean until it is finished."""
    heard = _of_the_protocols(role, bus)
    times = (former for can_id, former in bus.former_id_of.items() if can_id in heard)
    return dict.fromkeys(bus.moved_ids, Meaning(Purpose.FOREIGN)) | dict.fromkeys(
        times, Meaning(Purpose.TIME)
    )


def _of_the_protocols(role: Role, bus: Bus) -> IdTable:
    if role.name:
        homes = {domain.bus for domain in role.domains if domain.members[role.name] == bus.name}
        time_ids = [can_id for (home, _), can_id in bus.time_ids.items() if home in homes]
        key_ids = [down for node, (_, down) in bus.key_ids.items() if node == role.name]
    else:
        time_ids = [can_id for can_id in (*bus.time_ids.values(), bus.key_sync_id) if can_id is not None]
        key_ids = [can_id for pair in bus.key_ids.values() for can_id in pair]
    table = dict.fromkeys(time_ids, Meaning(Purpose.TIME)) | dict.fromkeys(key_ids, Meaning(Purpose.KEYS))
    if bus.sync and role.follows(bus):
        table[bus.sync.id] = Meaning(Purpose.STATIC_SYNC)
    return table


def _of_messages(vehicle: Vehicle, role: Role, bus: Bus, barred: set[Message]) -> IdTable:
    sends, receives = set(role.sends) - barred, set(role.receives) - barred
    is_an_ecu = role.name in vehicle.roles and role.name != vehicle.gateway.node
    stand_ins = {*PLACEHOLDERS.values(), *vehicle.key_service.monitors}
    table: IdTable = {}
    for message in bus.secured:
        if message in receives:
            table |= dict.fromkeys(message.frame_ids, Meaning(Purpose.RECEIVED, message))
        elif message in sends:
            purpose = Purpose.OWN if len(message.senders) == 1 else Purpose.SHARED
            table |= dict.fromkeys(message.frame_ids, Meaning(purpose, message))
        elif is_an_ecu and role.name not in message.senders and stand_ins.issuperset(message.receivers):
            table |= dict.fromkeys(message.ids, Meaning(Purpose.UNCLAIMED, message))
        if message in sends and message.flow_control_id is not None:
            table[message.flow_control_id] = Meaning(Purpose.FLOW_CONTROL, message)
    return table


def _lookalikes(bus: Bus) -> Iterator[tuple[int, Meaning]]:
    defined = {message.id for message in bus.messages.values()}
    for message in (*(each for each in bus.secured if not each.within), *bus.guarded):
        forms = [can_id | REMOTE for can_id in message.frame_ids]
        other_length = message.id ^ EXTENDED
        if (message.id & ID_MASK) <= MAX_STANDARD_ID and other_length not in defined:
            forms += [other_length, other_length | REMOTE]
        yield from ((can_id, Meaning(Purpose.LOOKALIKE, message)) for can_id in forms)
