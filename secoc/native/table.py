"""Turn a station's id tables and a router's hops into the table that the pump looks ids up in."""

from collections.abc import Container, Iterator, Mapping, Sequence

from dbc.frames import J1939_DESTINATION, J1939_PRIORITY, REMOTE
from dbc.message import Message, Secured
from dbc.model import Bus
from dbc.services import TRANSFER_IDS, carries_transfers
from secoc.core.ids import Purpose
from secoc.core.port import Port
from secoc.core.station import Station
from secoc.native import records
from secoc.native.ends import NativeReceiver, NativeSender
from secoc.native.plane import NativePlane
from secoc.native.records import Match, PumpEntry, PumpHop, PumpUse

_UNHEARD = (Purpose.SHARED, Purpose.BLOCKED, Purpose.FOREIGN)
_PRIORITY_STEP = J1939_PRIORITY & -J1939_PRIORITY


class TableDraft:
    """Add each bus and each receiver's exits, and then `load` it."""

    def __init__(self, plane: NativePlane, station: Station) -> None:
        self._plane, self._station = plane, station
        self._hops: list[PumpHop] = []
        self._entries: list[PumpEntry] = []
        self._exits = [range(0)] * plane.most_ends
        self._buses = [records.PumpBus(range(0))] * len(plane.links)

    def add_exits(self, receiver: NativeReceiver, hops: Sequence[PumpHop]) -> None:
        self._exits[receiver.end.number] = self._place(hops)

    def add_bus(
        self,
        name: str,
        taps: Mapping[int, Sequence[PumpHop]],
        patterns: Sequence[PumpHop],
        *,
        middle: bool = False,
        taken: Container[Message] = (),
    ) -> None:
        """`taken` holds the messages that routes send on it by name."""
        link = self._plane.links[name]
        self._buses[link] = records.PumpBus(self._place(patterns), middle)
        placed = {can_id: self._place(hops) for can_id, hops in taps.items()}
        self._entries += _Entries(link, self._station.ports[name], self._station, placed, taken)

    def load(self, row_count: int, latency_limits: Sequence[float] = ()) -> None:
        self._plane.commit()
        self._plane.pump.load(
            records.PumpTable(
                row_count,
                self._hops,
                self._entries,
                self._exits,
                self._buses,
                list(latency_limits),
                list(TRANSFER_IDS),
            )
        )

    def _place(self, hops: Sequence[PumpHop]) -> range:
        first = len(self._hops)
        self._hops += hops
        return range(first, len(self._hops))


def message_number(message: Message | None) -> int | None:
    """No two messages of a bus share an id."""
    return message.id if message else None


class _Entries:
    """Those of one bus. `Port.tap` and `Port.handler` are the reference."""

    def __init__(
        self, link: int, port: Port, station: Station, taps: Mapping[int, range], taken: Container[Message]
    ) -> None:
        self._link, self._port, self._taps, self._taken = link, port, taps, taken
        self._key_ids = {can_id for ids in port.bus.key_ids.values() for can_id in ids}
        self._station, self._ids = station, station.ids[port.bus.name]

    def __iter__(self) -> Iterator[PumpEntry]:
        port, bus = self._port, self._port.bus
        ids = {*self._ids, *self._taps, *bus.diagnostic_ids}
        ids.update(can_id for message in bus.messages.values() for can_id in message.ids)
        if bus.for_any_destination:  # or these would count as frames to a destination that no message names
            ids.update([can_id | REMOTE for can_id in ids])
        for can_id in ids:
            yield self._entry(Match.ID, can_id, can_id)
        for can_id in _open_to_any_destination(bus):
            yield self._entry(Match.ANY_DESTINATION, can_id & ~J1939_DESTINATION, can_id)
        for pgn in port.by_pgn:
            yield PumpEntry(self._link, Match.PGN, pgn, PumpUse.GUARD)

    def _entry(self, match: Match, value: int, can_id: int) -> PumpEntry:
        bus = self._port.bus
        listed = can_id if can_id in self._ids else bus.listed(can_id)
        message = bus.message_at(can_id)
        use, end = self._use(listed)
        return PumpEntry(
            self._link,
            match,
            value,
            use,
            hops=self._taps.get(listed, range(0)),
            end=end,
            message=message_number(message),
            reserved=bus.security_use(can_id) is not None or message in self._taken,
            patient=can_id in self._key_ids,
            segments=carries_transfers(bus, can_id),
            companion_id=message.companion_id if isinstance(message, Secured) else None,
        )

    def _use(self, can_id: int) -> tuple[PumpUse, int | None]:
        if can_id not in self._ids:
            return PumpUse.GUARD if self._port.guard_of(can_id) else PumpUse.PATTERNS, None
        purpose, message = self._ids[can_id]
        if not isinstance(message, Secured):
            return PumpUse.NOTHING if purpose in _UNHEARD else PumpUse.PYTHON, None
        sender, receiver = self._station.senders.get(message), self._station.receivers.get(message)
        match purpose:
            case Purpose.OWN if isinstance(sender, NativeSender):
                return PumpUse.OWN_ID, sender.end.number
            case Purpose.OWN:
                return PumpUse.OWN_ID_IN_PYTHON, None
            case Purpose.RECEIVED if isinstance(receiver, NativeReceiver):
                return PumpUse.RECEIVE, receiver.end.number
            case Purpose.LOOKALIKE if isinstance(receiver, NativeReceiver):
                return PumpUse.LOOKALIKE, receiver.end.number
            case Purpose.LOOKALIKE if receiver is None:
                return PumpUse.NOTHING, None
        return PumpUse.NOTHING if purpose in _UNHEARD else PumpUse.PYTHON, None


def _open_to_any_destination(bus: Bus) -> Iterator[int]:
    for message in bus.for_any_destination.values():
        for priority in range(0, J1939_PRIORITY + 1, _PRIORITY_STEP):
            can_id = (message.id & ~J1939_PRIORITY) | priority
            yield from (can_id, can_id | REMOTE)
