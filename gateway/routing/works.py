"""The routes that look inside what they carry. They run in Python, on either data plane."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from dbc.frames import J1939_DESTINATION, J1939_PRIORITY
from dbc.message import Message, Secured
from dbc.routes import Route
from gateway.routing.diagnostics import Askers, Doorway
from gateway.routing.emitters import emitter, limited, relay_on
from gateway.routing.login import Examiner
from gateway.routing.passage import ages
from gateway.routing.signals import Mapper
from gateway.routing.table import Hop, HopName, Table
from gateway.routing.tally import Tally, counted
from gateway.routing.transfers import TransferRelay, Wish
from gateway.status import DiagnosticsStatus
from keymgmt.events import Report
from secoc.core.port import Handler, ignore
from secoc.core.station import Station


class Works:
    """`arrange` it for new routes, `connect` it to each table of them, and then ask it for handlers."""

    def __init__(self) -> None:
        self._mappers: dict[Message, Mapper] = {}
        self._doorways: dict[str, Doorway] = {}  # by the tester's bus
        self._relays: dict[tuple[str, str], TransferRelay] = {}

    def arrange(
        self, routes: Sequence[Route], station: Station, examiner: Examiner | None, audit: Report
    ) -> None:
        """A map that has not changed keeps its values."""
        mappers = {}
        for mapping in (route.mapping for route in routes if route.mapping):
            kept = self._mappers.get(mapping.message)
            mappers[mapping.message] = (
                kept if kept and kept.is_for(mapping) else Mapper(mapping, station.timers)
            )
        guarded = defaultdict(list)
        for route in (each for each in routes if each.diagnosis):
            guarded[route.source].append(route)
        askers: Askers = {}
        doorways = {
            bus: Doorway(own, station.ports, station.timers, examiner, audit, askers)
            for bus, own in guarded.items()
        }
        for mapper in set(self._mappers.values()) - set(mappers.values()):
            mapper.stop()
        self.close("the routes were read again")
        for bus in doorways.keys() & self._doorways.keys():
            doorways[bus].count_on_from(self._doorways[bus])
        self._mappers, self._doorways = mappers, doorways

    def connect(self, table: Table, station: Station, tallies: Mapping[HopName, Tally]) -> None:
        self._station, self._tallies, self._relays = station, tallies, {}
        self._wanting = [hop for hop in table.hops if hop.takes_transfers]
        building = {hop.route.mapping.message: hop for hop in table.hops if hop.route.mapping}
        for far, mapper in self._mappers.items():
            if hop := building.get(far):
                out = Hop(route=hop.route, label=hop.label, far=far, far_id=far.id)
                leave = counted(emitter(out, station), tallies[hop.name], station.timers.clock)
                mapper.connect(partial(self._send_built, far, leave), tallies[hop.name].dropped)
            else:
                mapper.stop()

    def handler(self, hop: Hop) -> Handler:
        if hop.reads and hop.route.mapping:
            return partial(self._mappers[hop.route.mapping.message].take, hop.reads, hop.resigns)
        if hop.reads:
            return partial(self._doorways[hop.route.source].take_state, hop.reads)
        if hop.work == "guard":
            way = self._doorways[hop.route.source].ways.get(hop.way)
            tally, clock = self._tallies[hop.name], self._station.timers.clock
            return counted(way, tally, clock, ages) if way else ignore
        return self._transfer_handler(hop)

    def status(self, now: float) -> list[DiagnosticsStatus]:
        return [doorway.status(now) for doorway in self._doorways.values()]

    def close(self, why: str) -> None:
        for doorway in self._doorways.values():
            doorway.close(why)

    def _send_built(self, far: Message, leave: Handler, data: bytes, now: float) -> bool:
        return bool(leave(far.id, self._station.with_e2e(far, data), far.flags, now))

    def _transfer_handler(self, hop: Hop) -> Handler:
        assert hop.route.pattern
        (value, mask), (near, far, _), ports = hop.route.pattern, hop.way, self._station.ports
        if (near, far) not in self._relays:
            wanting = [each for each in self._wanting if (each.arrives_on, each.route.target) == (near, far)]
            self._relays[near, far] = TransferRelay(ports[near], ports[far], partial(self._wishes, wanting))
        relay = self._relays[near, far]
        hear = relay.hear if hop.work == "transfer" else relay.hear_answer
        return lambda can_id, data, flags, now: (
            hear(can_id, data, flags, now) if (can_id & mask) == value else None
        )

    def _wishes(self, hops: Sequence[Hop], can_id: int) -> list[Wish]:
        station, wishes = self._station, []
        for hop in (each for each in hops if self._selects(each, can_id)):
            tally, port, clock = (
                self._tallies[hop.name],
                station.ports[hop.route.target],
                station.timers.clock,
            )
            far_id = hop.far_id | (can_id & hop.kept_bits) if hop.far else can_id
            is_relayed = hop.route.action == "pass" and (hop.far is None or hop.far.by_pgn)
            announce = limited(hop, tally, relay_on(port, 0))
            take = (
                self.handler(hop)
                if hop.work
                else counted(limited(hop, tally, emitter(hop, station)), tally, clock)
            )
            wishes.append(
                Wish(far_id if is_relayed else None, counted(announce, tally, clock), take, tally.drop)
            )
        return wishes

    def _selects(self, hop: Hop, can_id: int) -> bool:
        near, far = (
            self._station.ports[bus].bus.message_at(can_id) for bus in (hop.arrives_on, hop.route.target)
        )
        if hop.route.pattern:
            value, mask = hop.route.pattern
            is_free = not (isinstance(near, Secured) or isinstance(far, Secured) or far in hop.taken)
            return is_free and not (can_id ^ value) & mask & ~J1939_PRIORITY
        return near == hop.near and hop.destination in (None, can_id & J1939_DESTINATION)
