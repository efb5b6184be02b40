"""What each id of a bus is for, in the four lists that the C library searches in turn."""

from typing import NamedTuple

from dbc import transport
from dbc.frames import EXTENDED, ID_MASK, J1939_PRIORITY, MAX_STANDARD_ID, j1939_pgn
from dbc.message import Message, Secured
from dbc.model import Bus
from keymgmt.session.v2.derivation import clearance_prefix
from secoc_tools.firmware.tables import Tables


class Use(NamedTuple):
    name: str  # of a SECOC_ID_ constant
    number: int | None = None  # of the message, the channel or the domain
    speaker: int = 0


IdList = dict[int, Use]

_PLAIN, _FOREIGN = Use("PLAIN"), Use("FOREIGN")


def id_lists(tables: Tables, bus: Bus) -> list[IdList]:
    """Whole ids; then for J1939, ids without the priority, also without the destination, and PGNs alone."""
    numbers: dict[Message, int] = {message: number for number, message in enumerate(tables.messages)}

    def use_of(message: Message) -> Use:
        if message in numbers:
            return Use("MESSAGE", numbers[message])
        if message in bus.on_former_ids:
            return Use("FORMER", clearance_prefix(bus.name))
        return _FOREIGN if isinstance(message, Secured) else _PLAIN

    secured_pgns = {j1939_pgn(message.id) for message in bus.secured if message.guards_its_pgn}
    listed = [
        message
        for message in bus.messages.values()
        if use_of(message) != _PLAIN or (message.id & EXTENDED and j1939_pgn(message.id) in secured_pgns)
    ]
    whole = _security_ids(tables, bus) | {
        message.id: use_of(message) for message in listed if not message.by_pgn
    }
    whole |= {
        message.companion_id: use_of(message) for message in bus.secured if message.companion_id is not None
    }
    defined = {message.id for message in bus.messages.values()}
    for message in bus.secured:
        other_length = message.id ^ EXTENDED
        if (message.id & ID_MASK) <= MAX_STANDARD_ID and other_length not in defined:
            whole.setdefault(other_length, Use("LOOKALIKE", numbers.get(message)))
    return [
        whole,
        {message.id & ~J1939_PRIORITY: use_of(message) for message in listed if message.by_pgn},
        {
            key: use_of(message)
            for key, message in bus.for_any_destination.items()
            if j1939_pgn(key) in secured_pgns
        },
        _pgns(bus, numbers),
    ]


def _security_ids(tables: Tables, bus: Bus) -> IdList:
    """Those of the time, of keys and of flow control."""
    of_messages = {can_id for message in bus.secured for can_id in message.ids}
    uses = dict.fromkeys(bus.security_ids.keys() - of_messages, _FOREIGN)
    for number, domain in enumerate(tables.role.domains):
        for place, speaker in enumerate(tables.speakers(domain)):
            if domain.members[tables.node] == bus.name and (domain.bus, speaker) in bus.time_ids:
                uses[bus.time_ids[domain.bus, speaker]] = Use("TIME", number, place)
    for number, channel in enumerate(tables.channels):
        if channel.bus.name != bus.name:
            continue
        if channel.message is None and not channel.sends:
            _, from_service = bus.key_ids[tables.node]
            uses[from_service] = Use("KEYS", number)
        elif channel.message and channel.sends and channel.message.flow_control_id is not None:
            uses[channel.message.flow_control_id] = Use("FLOW_CONTROL", number)
    return uses


def _pgns(bus: Bus, numbers: dict[Message, int]) -> IdList:
    """A secured PGN from an address that no message has, and the transfers in which one could come."""
    by_pgn = [message for message in bus.secured if message.guards_its_pgn]
    strictest_last = sorted(by_pgn, key=lambda message: (message.refuses_other_sources, message in numbers))
    uses = {
        j1939_pgn(message.id): Use(
            "REFUSED_SOURCE" if message.refuses_other_sources else "OTHER_SOURCE", numbers.get(message)
        )
        for message in strictest_last
    }
    if uses:
        uses |= dict.fromkeys((transport.CONTROL_PGN, transport.EXTENDED_CONTROL_PGN), Use("TRANSPORT"))
    return {EXTENDED | (pgn << 8): use for pgn, use in uses.items()}
