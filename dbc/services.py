"""Recognise diagnostics, network management and XCP, whose other end is a tool or stack that has no key."""

import re

from dbc.database import Definition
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

_OBD_IDS = range(0x7DF, 0x7F0)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_DIAGNOSTIC_WORDS = {"diag", "diagnose", "diagnostic", "diagnostics", "uds", "obd", "tester", "kwp"}
_EXCHANGE_WORDS = {"req", "request", "res", "resp", "response", "physical", "phys", "functional", "func"}
# Acknowledgement, request, the two transport protocols, address claimed and commanded address
_J1939_MANAGEMENT = {0xE800, 0xEA00, 0xEB00, 0xEC00, 0xC700, 0xC800, 0xEE00, 0xFED8}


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
    """Empty for an ordinary message. A name that only mentions diagnostics is not enough."""
    words = [word.lower() for word in _WORD.findall(definition.name)]
    in_diagnostic_range = any((definition.id & mask) == value for value, mask in DIAGNOSTIC_IDS)
    named = _DIAGNOSTIC_WORDS.intersection(words) and (
        in_diagnostic_range or _EXCHANGE_WORDS.intersection(words)
    )
    by_iso = (definition.id & ID_MASK & 0x1FFE_0000) == 0x18DA_0000 or (
        definition.j1939 and in_diagnostic_range
    )
    if definition.service:
        return definition.service
    if {"xcp", "ccp"}.intersection(words):
        return XCP
    if named or by_iso or definition.id in _OBD_IDS:
        return DIAGNOSTICS
    if definition.j1939 and j1939_pgn(definition.id) in _J1939_MANAGEMENT:
        return NETWORK_MANAGEMENT
    # Not `Nm` further on in a name, where it is a unit of torque.
    managing = re.search(
        r"(?:^|_)NMH?(?![A-Za-z])|^Nm[A-Z_]|(?i:network_?(?:mgmt|management))", definition.name
    )
    return NETWORK_MANAGEMENT if managing else ""
