"""Make up the next version of a vehicle, for ECUs to be updated to and rolled back from."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

from dbc.algorithms import Algorithm
from dbc.message import Secured
from dbc.model import Vehicle

_CHANGED_MESSAGES = 6
_SAFE_MAC_BITS = 32  # a shorter one would let a frame of the other version through by luck


def revised(vehicle: Vehicle, random: Random) -> Vehicle:
    """Every CAN id stays, and so does every message that a route carries."""
    routed = {message for route in vehicle.routes for pair in route.flows for message in pair}
    messages = [
        message for message in vehicle.session_messages if message.receivers and message not in routed
    ]
    used = {message.layout.data_id for message in vehicle.secured}
    free_data_ids = (number for number in range(0xFFFF, 0, -1) if number not in used)
    for old in random.sample(messages, min(len(messages), _CHANGED_MESSAGES)):
        new = random.choice(
            [old, *_new_layouts(old, next(free_data_ids)), *_new_holders(vehicle, old, random)]
        )
        bus = vehicle.buses[old.bus]
        listed = (new if message is old else message for message in bus.messages.values())
        vehicle = vehicle.with_bus(replace(bus, messages={message.name: message for message in listed}))
    return vehicle


def _new_layouts(message: Secured, data_id: int) -> Iterator[Secured]:
    layout = message.layout
    if layout.mac_bits < _SAFE_MAC_BITS or message.observe:
        return
    rescaled = replace(message, layout=replace(layout, data_id=data_id))
    yield rescaled
    yield replace(rescaled, name=f"{message.name}_{data_id}")  # one is removed, and another added
    if layout.algorithm.encrypts:
        yield replace(message, layout=replace(layout, algorithm=Algorithm.GMAC))
    shorter = replace(layout, mac_bits=layout.mac_bits - 1)
    if (
        not layout.algorithm.needs_nonce
        and not layout.link_bits
        and shorter.trailer_bytes == layout.trailer_bytes
    ):
        yield replace(message, layout=shorter)


def _new_holders(vehicle: Vehicle, message: Secured, random: Random) -> Iterator[Secured]:
    if message.segmented:  # its flow control depends on who they are
        return
    (members,) = (domain.members for domain in vehicle.domains if domain.bus == message.bus)
    holders = message.senders + message.receivers
    if others := [node for node, bus in members.items() if bus == message.bus and node not in holders]:
        other = random.choice(others)
        yield replace(message, receivers=(*message.receivers, other))
        if len(message.senders) == 1:
            yield replace(message, senders=(*message.senders, other))
    if len(message.receivers) > 1:
        yield replace(message, receivers=message.receivers[1:])
