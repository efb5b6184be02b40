"""Run a routing table: carry frames between a station's buses, and count them."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from dbc.errors import InputError
from dbc.message import Secured
from gateway.routing.emitters import addressed_to, emitter, limited
from gateway.routing.login import Examiner
from gateway.routing.table import Hop, HopName, Table, build_table
from gateway.routing.tally import Tally, counted
from gateway.routing.works import Works
from gateway.status import RouteStatus
from keymgmt.events import Report
from secoc.core.port import Handler, Port, each, ignore
from secoc.core.station import Station
from secoc.core.verifier import Verified


class Router:
    """Give `deliver` to a station, and then `load` a table for that station."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._tallies: dict[HopName, Tally] = {}
        self._exits: dict[str, list[tuple[bool, Handler]]] = {}  # by message: does it sign again, and how
        self._chain = _Chain(clock)
        self.works = Works()

    def load(
        self,
        table: Table,
        station: Station,
        examiner: Examiner | None = None,
        audit: Report = lambda event: None,
    ) -> None:
        """Replace the routes, keeping all freshness. Raises InputError and keeps the old if it cannot.

        Every log-in ends, and with no `examiner` there is none.
        """
        check_fit(table, station)
        self.works.arrange(table.routes, station, examiner, audit)
        station.watch_ids(partial(self._follow_ids, table, station))
        self._follow_ids(table, station)

    def _follow_ids(self, table: Table, station: Station) -> None:
        self._install(_unblocked(table, station), station)

    def deliver(
        self, message: Secured, payload: Verified | None, can_id: int, data: bytes, flags: int, arrived: float
    ) -> None:
        for resigns, leave in self._exits.get(message.label, ()):
            if not resigns:
                leave(can_id, data, flags, arrived)
            elif payload is not None:
                leave(can_id, payload, flags, arrived)

    def status(self) -> list[RouteStatus]:
        return [
            {
                "from": source,
                "to": target,
                "action": action,
                "message": label,
                "forwarded": sum(tally.latencies),
                "dropped": dict(tally.dropped),
                "latency_counts": list(tally.latencies),
                "latency_sum_s": tally.latency_sum_s,
            }
            for (source, target, action, label), tally in self._tallies.items()
        ]

    def _install(self, table: Table, station: Station) -> None:
        self._keep_tallies(table, station)
        followed = table.has_meetings

        def compiled(hops: Sequence[Hop]) -> Handler:
            handler = each([self._compile(hop, station) for hop in hops])
            return self._chain.starting_on(hops[0].arrives_on, handler) if followed and hops else handler

        self._exits = {
            message.label: [(hop.resigns, compiled([hop])) for hop in hops]
            for message, hops in table.payloads.items()
        }
        for bus, port in station.ports.items():
            taps = {
                can_id: _on_arrival(port, compiled(hops))
                for can_id, hops in table.frames.get(bus, {}).items()
            }
            on_sent = partial(self._chain.take_up, port) if bus in table.middles else None
            port.tap(taps, _on_arrival(port, compiled(table.patterns.get(bus, ()))), on_sent)
        self._tap_containers(table, station)

    def _tap_containers(self, table: Table, station: Station) -> None:
        for member, port in station.containers.ports.items():
            hops = table.frames.get(member.label, {}).get(member.id, ())
            leave = each([self._compile(hop, station) for hop in hops])
            port.tap({member.id: _on_arrival(port, leave)} if hops else {}, ignore, None)

    def _keep_tallies(self, table: Table, station: Station) -> None:
        self._tallies = {hop.name: self._tallies.get(hop.name) or Tally() for hop in table.hops}
        self.works.connect(table, station, self._tallies)

    def _compile(self, hop: Hop, station: Station) -> Handler:
        if hop.work:
            return self.works.handler(hop)
        tally = self._tallies[hop.name]
        emit = limited(hop, tally, emitter(hop, station))
        if hop.destination is not None:
            emit = addressed_to(hop.destination, emit)
        leave = counted(emit, tally, self._clock)
        return self._matching(hop, leave) if hop.route.pattern else leave

    def _matching(self, hop: Hop, leave: Handler) -> Handler:
        assert hop.route.pattern
        (value, mask), target = hop.route.pattern, hop.route.target

        def match(can_id: int, data: bytes, flags: int, now: float) -> None:
            if (can_id & mask) == value and self._chain.first_visit(target, can_id):
                leave(can_id, data, flags, now)

        return match


class _Chain:
    """A bus does not give a node its own frames back, so a chain of routes is followed here.

    `check` refuses loops and double routes by name. Patterns can still meet, so each takes an id to a
    bus only once.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._visited: set[tuple[str, int]] = set()  # empty between frames
        self._sent: deque[tuple[Port, tuple[int, bytes, int]]] = deque()

    def starting_on(self, bus: str, handler: Handler) -> Handler:
        def follow(can_id: int, data: bytes, flags: int, now: float) -> None:
            if self._visited:
                handler(can_id, data, flags, now)
                return
            self._visited.add((bus, can_id))
            try:
                handler(can_id, data, flags, now)
                while self._sent:
                    port, frame = self._sent.popleft()
                    port.take_up(*frame, now)
            finally:
                self._visited.clear()

        return follow

    def take_up(self, port: Port, can_id: int, data: bytes, flags: int) -> None:
        if self._visited:
            self._visited.add((port.bus.name, can_id))
            self._sent.append((port, (can_id, data, flags)))
        else:  # a later ISO-TP segment, sent from a timer
            port.take_up(can_id, data, flags, self._clock())

    def first_visit(self, bus: str, can_id: int) -> bool:
        if (bus, can_id) in self._visited:
            return False
        if self._visited:
            self._visited.add((bus, can_id))
        return True


def check_fit(table: Table, station: Station) -> None:
    """A reload may ask for more than the station was started with."""
    table = _unblocked(table, station)
    lacking = [(hops[0], near.name) for near, hops in table.payloads.items() if near not in station.receivers]
    for hop in table.hops:
        lacking += [(hop, bus) for bus in (hop.route.source, hop.route.target) if bus not in station.ports]
        if hop.route.action in ("resign", "sign") and hop.far not in station.senders:
            lacking.append((hop, hop.label))
        built = hop.route.mapping and hop.route.mapping.message
        if isinstance(built, Secured) and built not in station.senders:
            lacking.append((hop, hop.label))
        if hop.reads and hop.reads.bus not in station.ports:
            lacking.append((hop, hop.reads.bus))
    if lacking:
        hop, what = lacking[0]
        raise InputError(f"{hop.route.where}: this run has no key or link for {what}; restart it")


def _unblocked(table: Table, station: Station) -> Table:
    if not (station.blockade or station.moves.listening):
        return table
    return build_table(list(map(station.moves.relayed, table.routes)), station.blockade)


def _on_arrival(port: Port, leave: Handler) -> Handler:
    """A hop is told when its frame arrived, and not the present time."""
    if leave is ignore:
        return leave
    return lambda can_id, data, flags, now: leave(can_id, data, flags, now - port.lag_s)
