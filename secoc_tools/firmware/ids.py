"""What each id of a bus is for, in the lists that the C library searches in turn."""

from typing import NamedTuple

from dbc import transport
from dbc.frames import EXTENDED, ID_MASK, J1939_PRIORITY, MAX_STANDARD_ID, REMOTE, j1939_pgn
from dbc.message import Message, Secured
from dbc.model import Bus
from keymgmt.session.derivation import clearance_prefix
from secoc.core.ids import Meaning, Purpose, id_table, moved_ids
from secoc_tools.firmware.tables import Tables


class IdUse(NamedTuple):
    name: str  # of a SECOC_ID_ constant
    number: int | None = None  # of the message, the channel or the domain
    speaker: int = 0


IdList = dict[int, IdUse]

_PLAIN, _FOREIGN = IdUse("PLAIN"), IdUse("FOREIGN")
_HASH_FACTOR = 0x9E37_79B1
_BARRED_BYTES = 2 * (MAX_STANDARD_ID + 1) // 8
_ID_BYTES = 8


def buckets_of(uses: IdList) -> list[list[int]]:
    """The ids as the library hashes them, about one to a bucket."""
    buckets: list[list[int]] = [[] for _ in range(1 << (len(uses) * 2 // 3).bit_length())]
    for can_id in sorted(uses):
        buckets[(can_id * _HASH_FACTOR % 2**32 >> 16) % len(buckets)].append(can_id)
    return buckets


def set_barred_apart(uses: IdList) -> tuple[IdList, bytes]:
    """Most ids of a large bus are other nodes' or lookalikes. One bit says as much of those up to 0x7FF."""

    def is_implied(can_id: int, use: IdUse) -> bool:
        twin = uses.get(can_id ^ EXTENDED, _FOREIGN)
        implied = (
            [IdUse("LOOKALIKE", twin.number)]
            if twin.name in ("MESSAGE", "QUICK")
            else [_FOREIGN, IdUse("LOOKALIKE")]
        )
        return (can_id & ID_MASK) <= MAX_STANDARD_ID and use in implied

    barred = {can_id for can_id, use in uses.items() if is_implied(can_id, use)}
    if _ID_BYTES * len(barred) <= _BARRED_BYTES:
        return uses, b""
    bits = sum(1 << ((each & ID_MASK) + bool(each & EXTENDED) * (MAX_STANDARD_ID + 1)) for each in barred)
    listed = {can_id: use for can_id, use in uses.items() if can_id not in barred}
    return listed, bits.to_bytes(_BARRED_BYTES, "little")


def id_lists(tables: Tables, bus: Bus) -> list[IdList]:
    """Whole ids; for J1939, ids without the priority, also without the destination, and PGNs; moved ids."""
    numbers: dict[Message, int] = {message: number for number, message in enumerate(tables.messages)}
    table = id_table(tables.vehicle, tables.role, bus, blocked=bus.on_former_ids)
    uses = {
        can_id: _use(tables, bus, can_id, meaning, numbers)
        for can_id, meaning in table.items()
        if not can_id & REMOTE  # the library refuses those by itself
        and (meaning.purpose is not Purpose.CONTAINER or meaning.message in bus.guarded)
    }
    secured_pgns = {j1939_pgn(message.id) for message in bus.secured if message.guards_its_pgn}
    for message in bus.messages.values():
        if message.id & EXTENDED and j1939_pgn(message.id) in secured_pgns:
            uses.setdefault(message.id, _PLAIN)
    by_pgn = [message for message in bus.messages.values() if message.by_pgn and message.id in uses]
    at_any_priority = {can_id for message in by_pgn for can_id in message.ids}
    return [
        {can_id: use for can_id, use in uses.items() if can_id not in at_any_priority},
        {message.id & ~J1939_PRIORITY: uses[message.id] for message in by_pgn},
        {
            key: uses[each.id]
            for key, each in bus.for_any_destination.items()
            if j1939_pgn(key) in secured_pgns
        },
        _pgns(bus, numbers),
        {
            can_id: _use(tables, bus, can_id, meaning, numbers)
            for can_id, meaning in moved_ids(tables.role, bus).items()
        },
    ]


def _use(tables: Tables, bus: Bus, can_id: int, meaning: Meaning, numbers: dict[Message, int]) -> IdUse:
    match meaning:
        case Purpose.RECEIVED | Purpose.OWN | Purpose.SHARED, Message() as message:
            is_quick = (
                meaning.purpose is Purpose.RECEIVED
                and isinstance(message, Secured)
                and tables.is_quick(message)
            )
            return IdUse("QUICK" if is_quick else "MESSAGE", numbers[message])
        case Purpose.LOOKALIKE, Message() as message:
            return IdUse("LOOKALIKE", numbers.get(message))
        case Purpose.BLOCKED, _:
            return IdUse("FORMER", clearance_prefix(bus.name))
        case Purpose.STATIC_SYNC, _:
            return IdUse("STATIC_SYNC", list(tables.static.synced).index(bus.name))
        case Purpose.TIME, _:
            time_ids = (*bus.time_ids.items(), *bus.former_time_ids.items())
            home, speaker = next(key for key, each in time_ids if each == can_id)
            number = [domain.bus for domain in tables.role.domains].index(home)
            return IdUse("TIME", number, tables.speakers(tables.role.domains[number]).index(speaker))
        case Purpose.KEYS | Purpose.FLOW_CONTROL as purpose, served:
            for number, channel in enumerate(tables.channels):  # a node that does not join has none for keys
                if (channel.bus.name, channel.message, channel.sends) == (
                    bus.name,
                    served,
                    served is not None,
                ):
                    return IdUse(purpose.name, number)
    return _FOREIGN


def _pgns(bus: Bus, numbers: dict[Message, int]) -> IdList:
    """A secured PGN from an address that no message has, and the transfers in which one could come."""
    by_pgn = [message for message in bus.secured if message.guards_its_pgn]
    strictest_last = sorted(by_pgn, key=lambda message: (message.refuses_other_sources, message in numbers))
    uses = {
        j1939_pgn(message.id): IdUse(
            "REFUSED_SOURCE" if message.refuses_other_sources else "OTHER_SOURCE", numbers.get(message)
        )
        for message in strictest_last
    }
    if uses:
        uses |= dict.fromkeys((transport.CONTROL_PGN, transport.EXTENDED_CONTROL_PGN), IdUse("TRANSPORT"))
    return {EXTENDED | (pgn << 8): use for pgn, use in uses.items()}
