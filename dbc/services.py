"""Recognise diagnostics, network management and XCP, whose other end is a tool or stack that has no key."""

import re

from dbc.database import Definition, words_of
from dbc.frames import EXTENDED, ID_MASK, j1939_pgn
from dbc.message import Secured
from dbc.model import Bus
from dbc.transport import CONTROL_PGN, DATA_PGN

DIAGNOSTICS, NETWORK_MANAGEMENT, XCP = "diagnostics", "network management", "XCP"
# As id and mask: where testers speak with 11 bits, and ISO 15765-2's two forms with 29
DIAGNOSTIC_IDS = ((0x700, EXTENDED | 0x1FFF_FF00), (EXTENDED | 0x00DA_0000, EXTENDED | 0x03FE_0000))
# Those, and J1939's transport protocol
TRANSFER_IDS = (
    *DIAGNOSTIC_IDS,
    *((EXTENDED | (pgn << 8), EXTENDED | 0x03FF_0000) for pgn in (CONTROL_PGN, DATA_PGN)),
)

# They only read: OBD's, and fault codes, data by identifier and "tester present" in UDS.
OPEN_SERVICES = frozenset({0x01, 0x02, 0x03, 0x05, 0x06, 0x07, 0x09, 0x0A, 0x19, 0x22, 0x3E})

_OBD_IDS = range(0x7DF, 0x7F0)
_DIAGNOSTIC_WORDS = {"diag", "diagnose", "diagnostic", "diagnostics", "uds", "obd", "tester", "kwp"}
_EXCHANGE_WORDS = {"req", "request", "res", "resp", "response", "physical", "phys", "functional", "func"}
# Acknowledgement, request, the two transport protocols, address claimed and commanded address
_J1939_MANAGEMENT = {0xE800, 0xEA00, 0xEB00, 0xEC00, 0xC700, 0xC800, 0xEE00, 0xFED8}


def functional_id(request_id: int) -> int | None:
    """Where ISO 15765-4 puts the requests to all ECUs, beside these to one."""
    if not request_id & EXTENDED:
        return _OBD_IDS.start
    return (request_id & 0xFFFE_00FF) | 0x1_3300 if _has_addresses(request_id) else None


def addressing_mask(can_id: int) -> int:
    """The bits that say whom a request is for. With 29 bits, those of the priority and the tester do not."""
    if not _has_addresses(can_id):
        return EXTENDED | ID_MASK
    return EXTENDED | (0x03FF_0000 if can_id & 0x1_0000 else 0x03FF_FF00)


def _has_addresses(can_id: int) -> bool:
    value, mask = DIAGNOSTIC_IDS[1]
    return (can_id & mask) == value


def carries_transfers(bus: Bus, can_id: int) -> bool:
    """Whether frames of this id are segments, so that losing one spoils hundreds."""
    message = bus.message_at(can_id)
    if isinstance(message, Secured):
        return message.carrier == "isotp"
    if bus.security_use(can_id):
        return False
    if can_id in bus.diagnostic_ids:
        return True
    cyclic = message is not None and message.cycle_ms is not None
    return not cyclic and any((can_id & mask) == value for value, mask in TRANSFER_IDS)


def service_of(definition: Definition) -> str:
    """By its attributes or a standard's ids. Empty for an ordinary message, whatever its name."""
    if definition.service:
        return definition.service
    if definition.j1939 and j1939_pgn(definition.id) in _J1939_MANAGEMENT:
        return NETWORK_MANAGEMENT
    in_diagnostic_range = any((definition.id & mask) == value for value, mask in DIAGNOSTIC_IDS)
    named = not _DIAGNOSTIC_WORDS.isdisjoint(words_of(definition.name))
    by_iso = (definition.id & ID_MASK & 0x1FFE_0000) == 0x18DA_0000 or definition.id in _OBD_IDS
    by_id = by_iso or (in_diagnostic_range and (named or definition.j1939))
    return DIAGNOSTICS if by_id and not definition.cycle_ms else ""  # no tester is answered cyclically


def service_by_name(definition: Definition) -> str:
    """A guess, which may prompt a user but never leaves a message plain."""
    words = set(words_of(definition.name))
    if words & {"xcp", "ccp"}:
        return XCP
    if words & _DIAGNOSTIC_WORDS and words & _EXCHANGE_WORDS:
        return DIAGNOSTICS
    # Not `Nm` further on in a name, where it is a unit of torque.
    managing = re.search(
        r"(?:^|_)NMH?(?![A-Za-z])|^Nm[A-Z_]|(?i:network_?(?:mgmt|management))", definition.name
    )
    return NETWORK_MANAGEMENT if managing else ""
