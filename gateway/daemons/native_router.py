"""Give a routing table to the pump. A hop from or to a message that Python carries stays in Python."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import count

from dbc.frames import EXTENDED, ID_MASK, REMOTE
from gateway.routing.router import Router
from gateway.routing.table import Hop, HopName, Table
from gateway.routing.tally import LATENCY_BUCKETS_S, Tally
from gateway.status import RouteStatus
from secoc.core.port import Handler, each
from secoc.core.station import Station
from secoc.native import records
from secoc.native.ends import NativeReceiver, NativeSender
from secoc.native.plane import NativePlane
from secoc.native.records import FIRST_BUCKET, LATENCY_NS, HopKind, Outcome
from secoc.native.table import TableDraft, message_number

_WHOLE_ID = EXTENDED | REMOTE | ID_MASK


class NativeRouter(Router):
    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__(clock)
        self._plane: NativePlane
        self._rows: dict[HopName, int] = {}
        self._python_hops: dict[int, Handler] = {}
        self._subjects = count()

    def status(self) -> list[RouteStatus]:
        self._plane.collect()
        return super().status()

    def _install(self, table: Table, station: Station) -> None:
        assert isinstance(station.plane, NativePlane)
        self._plane = plane = station.plane
        self._keep_tallies(table, station)
        old_rows, old_hops = self._rows, self._python_hops
        self._rows, self._python_hops = self._rows_for(self._tallies), {}
        for name, row in self._rows.items():
            plane.accounts[row] = partial(_count, self._tallies[name])
        draft = self._draft(table, station)
        plane.python_hops = old_hops | self._python_hops  # frames of the old table may still be waiting
        draft.load(max(self._rows.values(), default=plane.free_row) + 1, LATENCY_BUCKETS_S)
        plane.collect()
        for name in old_rows.keys() - self._rows.keys():
            del plane.accounts[old_rows[name]]

    def _rows_for(self, names: Iterable[HopName]) -> dict[HopName, int]:
        """A route keeps its row, and so its rate limit. The pump is still counting in the old ones."""
        used = set(self._rows.values())
        free = (row for row in count(self._plane.free_row) if row not in used)
        return {name: self._rows[name] if name in self._rows else next(free) for name in names}

    def _draft(self, table: Table, station: Station) -> TableDraft:
        def recorded(hops: Iterable[Hop]) -> list[records.PumpHop]:
            return [self._record(hop, station) for hop in hops]

        draft = TableDraft(self._plane, station)
        self._exits = {}
        for message, hops in table.payloads.items():
            receiver = station.receivers[message]
            if isinstance(receiver, NativeReceiver):
                draft.add_exits(receiver, recorded(hops))
            else:
                self._exits[message.label] = [(hop.resigns, self._compile(hop, station)) for hop in hops]
        for bus in station.ports:
            draft.add_bus(
                bus,
                {can_id: recorded(hops) for can_id, hops in table.frames.get(bus, {}).items()},
                recorded(table.patterns.get(bus, ())),
                middle=bus in table.middles,
                taken={message for hop in table.hops if hop.route.target == bus for message in hop.taken},
            )
        self._tap_containers(table, station)
        for bus, port in station.ports.items():
            if port.bus.containers:  # Python unpacks those, and so must offer them to the patterns
                port.fallback = each([self._compile(hop, station) for hop in table.patterns.get(bus, ())])
        return draft

    def _record(self, hop: Hop, station: Station) -> records.PumpHop:
        row, route = self._rows[hop.name], hop.route
        kind, subject = HopKind.RELAY, 0
        value, mask = route.pattern or (0, 0)
        if hop.work or hop.secures or (hop.far and hop.far.within):
            sender = hop.secures and station.senders[hop.secures]
            if not isinstance(sender, NativeSender):
                subject = next(self._subjects)
                self._python_hops[subject] = self._compile(hop, station)
                kind = HopKind.PYTHON_LAST if hop.work == "guard" else HopKind.PYTHON
                return records.PumpHop(
                    kind, row, subject=subject, resigns=hop.resigns, value=value, mask=mask
                )
            kind, subject = HopKind.SECURE, sender.end.number
        port = station.ports[route.target]
        far_flags = hop.far.flags if hop.far else 0
        return records.PumpHop(
            kind,
            row,
            target=self._plane.links[route.target],
            subject=subject,
            resigns=hop.resigns,
            value=value,
            mask=mask,
            destination=hop.destination,
            rate_hz=route.max_rate_hz or 0.0,
            burst=hop.burst,
            far_id=hop.far_id,
            kept_bits=_WHOLE_ID if route.pattern else hop.kept_bits,
            keeps_flags=hop.keeps_flags,
            far_flags=far_flags,
            long_flags=far_flags or port.fd_flags,
            checks_name=hop.could_be_misread_on(port.bus),
            far_message=message_number(hop.far),
            lengths=hop.lengths,
            payload_start=hop.payload[0],
            payload_end=hop.payload[1],
            pad_to=hop.pad_to,
        )


def _count(tally: Tally, column: int, number: int) -> None:
    if column >= FIRST_BUCKET:
        tally.latencies[column - FIRST_BUCKET] += number
    elif column == LATENCY_NS:
        tally.latency_sum_s += number / 1e9
    else:
        tally.dropped[Outcome(column).reason] += number
