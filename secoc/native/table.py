"""Write down what a station's ports would do with each id, as the table that the pump looks ids up in."""

from collections.abc import Container, Iterator, Mapping, Sequence

from dbc.frames import J1939_DESTINATION, J1939_PRIORITY, REMOTE
from dbc.message import Message, Secured
from dbc.model import Bus
from dbc.services import TRANSFER_IDS, carries_transfers
from secoc.core.port import Port, ignore
from secoc.core.station import Station
from secoc.native import records
from secoc.native.ends import Lookalike, NativeReceiver, NativeSender
from secoc.native.plane import NativePlane
from secoc.native.records import Entry, Hop, Match, Use

_PRIORITY_STEP = J1939_PRIORITY & -J1939_PRIORITY


class Draft:
    """Add each bus and each receiver's exits, and then `load` it."""

    def __init__(self, plane: NativePlane, station: Station) -> None:
        self._plane, self._station = plane, station
        self._hops: list[Hop] = []
        self._entries: list[Entry] = []
        self._exits = [range(0)] * plane.most_ends
        self._buses = [records.Bus(range(0))] * len(plane.links)

    def add_exits(self, receiver: NativeReceiver, hops: Sequence[Hop]) -> None:
        self._exits[receiver.end.number] = self._place(hops)

    def add_bus(
        self,
        name: str,
        taps: Mapping[int, Sequence[Hop]],
        patterns: Sequence[Hop],
        *,
        middle: bool = False,
        taken: Container[Message] = (),
    ) -> None:
        """`taken` holds the messages that routes send on it by name."""
        link = self._plane.links[name]
        self._buses[link] = records.Bus(self._place(patterns), middle)
        placed = {can_id: self._place(hops) for can_id, hops in taps.items()}
        self._entries += _Entries(link, self._station.ports[name], self._station, placed, taken)

    def load(self, row_count: int, latency_limits: Sequence[float] = ()) -> None:
        self._plane.commit()
        self._plane.pump.load(
            records.Table(
                row_count,
                self._hops,
                self._entries,
                self._exits,
                self._buses,
                list(latency_limits),
                list(TRANSFER_IDS),
            )
        )

    def _place(self, hops: Sequence[Hop]) -> range:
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
        self._senders = {
            can_id: sender
            for message, sender in station.senders.items()
            if message.bus == port.bus.name
            for can_id in message.own_ids
        }
        self._ends = {
            can_id: receiver.end.number
            for message, receiver in station.receivers.items()
            if message.bus == port.bus.name and isinstance(receiver, NativeReceiver)
            for can_id in (*message.ids, message.companion_id)
        }

    def __iter__(self) -> Iterator[Entry]:
        port, bus = self._port, self._port.bus
        ids = {*port.listeners, *self._taps, *bus.security_ids, *bus.diagnostic_ids}
        ids.update(can_id for message in bus.messages.values() for can_id in message.ids)
        if bus.for_any_destination:  # or these would count as frames to a destination that no message names
            ids.update([can_id | REMOTE for can_id in ids])
        for can_id in ids:
            yield self._entry(Match.ID, can_id, can_id)
        for can_id in _open_to_any_destination(bus):
            yield self._entry(Match.ANY_DESTINATION, can_id & ~J1939_DESTINATION, can_id)
        for pgn in port.by_pgn:
            yield Entry(self._link, Match.PGN, pgn, Use.GUARD)

    def _entry(self, match: Match, value: int, can_id: int) -> Entry:
        bus = self._port.bus
        listed = can_id if can_id in self._port.listeners else bus.listed(can_id)
        message = bus.message_at(can_id)
        use, end = self._use(listed)
        return Entry(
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

    def _use(self, can_id: int) -> tuple[Use, int | None]:
        listener = self._port.listeners.get(can_id)
        if can_id in self._ends:
            return Use.RECEIVE, self._ends[can_id]
        if sender := self._senders.get(can_id):
            return (
                (Use.OWN_ID, sender.end.number)
                if isinstance(sender, NativeSender)
                else (Use.OWN_ID_IN_PYTHON, None)
            )
        if isinstance(listener, Lookalike):
            return Use.LOOKALIKE, listener.receiver.end.number
        if listener is None:
            return Use.GUARD if self._port.guard_of(can_id) else Use.PATTERNS, None
        return Use.NOTHING if listener is ignore else Use.PYTHON, None


def _open_to_any_destination(bus: Bus) -> Iterator[int]:
    for message in bus.for_any_destination.values():
        for priority in range(0, J1939_PRIORITY + 1, _PRIORITY_STEP):
            can_id = (message.id & ~J1939_PRIORITY) | priority
            yield from (can_id, can_id | REMOTE)
