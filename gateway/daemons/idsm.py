"""Reports as messages of AUTOSAR's intrusion detection protocol, version 2.

The layout is that of a third party's implementation of R24-11, and was not checked against the standard.
"""

import struct
from collections.abc import Iterator

from dbc.message import Secured
from dbc.model import Vehicle
from keymgmt.events import Event
from keymgmt.session.reports import REASONS

MAC_VERIFICATION_FAILED, FRESHNESS_NOT_AVAILABLE = 44, 45

_VERSION, _WITH_CONTEXT, _WITH_TIMESTAMP = 2, 1, 2
_EVENT = struct.Struct(">BHHHx")  # version and flags, instance and sensor, event id, count
_TIMESTAMP = struct.Struct(">II")  # nanoseconds, seconds
_CONTEXT = struct.Struct(">HBH")  # its version and length, and the data id
_FIRST_MAKERS_ID = 0x8000
_SENSOR_BITS = 6
_MOST_COUNT = 0xFFFF
_MOST_MESSAGES = 16  # for one count, which an ECU that is taken over could make up
_STANDARD_IDS = {
    **dict.fromkeys(("bad_mac", "replay", "late", "reordered", "bad_link"), MAC_VERIFICATION_FAILED),
    **dict.fromkeys(("no_sync", "resync"), FRESHNESS_NOT_AVAILABLE),
}


def idsm_messages(vehicle: Vehicle, event: Event) -> Iterator[bytes]:
    """The instance is the node's place in the alphabet, and the sensor the bus's in the file, from 1."""
    assert event.reason and event.time is not None
    instance = _number(list(vehicle.roles), event.node)
    sensor = _number(list(vehicle.buses), event.bus)
    event_id = _STANDARD_IDS.get(event.reason, _FIRST_MAKERS_ID + REASONS.index(event.reason))
    seconds, nanoseconds = divmod(round(event.time * 1e6) * 1000, 10**9)
    flags, rest = _WITH_TIMESTAMP, _TIMESTAMP.pack(nanoseconds, seconds & 0xFFFF_FFFF)
    message = vehicle.buses[event.bus].messages.get(event.message or "") if sensor and event.bus else None
    if isinstance(message, Secured):
        flags, rest = flags | _WITH_CONTEXT, rest + _CONTEXT.pack(1, 2, message.layout.data_id & 0xFFFF)
    count = min(event.count or 0, _MOST_COUNT * _MOST_MESSAGES)
    for left in range(count, 0, -_MOST_COUNT):
        source = (instance << _SENSOR_BITS) | sensor
        yield _EVENT.pack((_VERSION << 4) | flags, source, event_id, min(left, _MOST_COUNT)) + rest


def _number(names: list[str], name: str | None) -> int:
    return names.index(name) + 1 if name in names else 0
