"""Run a routing table: carry frames between a station's buses, and count them."""

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dbc.errors import InputError
from dbc.frames import J1939_DESTINATION, padded
from dbc.message import Secured
from dbc.model import Bus
from dbc.timings import STALE_S
from gateway.routing.table import Hop, HopName, Table, build_table
from gateway.status import RouteStatus
from secoc.core.freshness import SendError
from secoc.core.port import Handler, Port, each, ignore
from secoc.core.station import Station
from secoc.core.verifier import Verified

Emit = Callable[[int, Any, int, float], str | None]  # id, data, flags, now; the reason, if it is dropped

LATENCY_BUCKETS_S = (25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 1e-3, 2.5e-3, 10e-3, 50e-3, math.inf)


class Tally:
    """One route's counts for one message or pattern. They outlast a reload."""

    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()
        self.latencies = [0] * len(LATENCY_BUCKETS_S)
        self.latency_sum_s = 0.0
        self.tokens, self.tokens_at = math.inf, 0.0


class Router:
    """Give `deliver` to a station, and then `load` a table for that station."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._tallies: dict[HopName, Tally] = {}
        self._exits: dict[str, list[tuple[bool, Handler]]] = {}  # by message: does it sign again, and how
        self._chain = _Chain(clock)

    def load(self, table: Table, station: Station) -> None:
        """Replace the routes, keeping all freshness. Raises InputError and keeps the old if it cannot."""
        check_fit(table, station)
        station.watch_ids(partial(self.load, table, station))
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
        self._keep_tallies(table)
        followed = table.has_meetings

        def compiled(hops: Sequence[Hop]) -> Handler:
            handler = each([self._compile(hop, station) for hop in hops])
            return self._chain.starting_on(hops[0].route.source, handler) if followed and hops else handler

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

    def _keep_tallies(self, table: Table) -> None:
        self._tallies = {hop.name: self._tallies.get(hop.name) or Tally() for hop in table.hops}

    def _compile(self, hop: Hop, station: Station) -> Handler:
        clock, tally = self._clock, self._tallies[hop.name]
        latencies = tally.latencies
        emit = _emitter(hop, station)
        if hop.route.max_rate_hz:
            emit = _limited(hop.route.max_rate_hz, hop.burst, tally, emit)
        if hop.destination is not None:
            emit = _addressed_to(hop.destination, emit)

        def leave(can_id: int, data: bytes, flags: int, arrived: float) -> None:
            now = clock()
            try:
                # On the far side it would look fresh, and a new trailer would vouch for that.
                dropped = "too_old" if now - arrived > STALE_S else emit(can_id, data, flags, now)
            except SendError as error:
                dropped = error.reason
            except InputError:
                dropped = "bad_length"
            if dropped:
                tally.dropped[dropped] += 1
                return
            latency = clock() - arrived
            latencies[bisect_left(LATENCY_BUCKETS_S, latency)] += 1
            tally.latency_sum_s += latency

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


def _emitter(hop: Hop, station: Station) -> Emit:
    """Give data the id, length and frame format that the far DBC has for it, and send it."""
    port, far = station.ports[hop.route.target], hop.far
    send: Emit = (
        _into(station.port_of(far), far.length)
        if far and far.within
        else _relay(port, far.flags if far else 0)
    )
    if hop.route.pattern:
        return _under_own_name(hop, port.bus, send)
    if hop.secures:
        sender = station.senders[hop.secures]
        send = sender.resign if hop.resigns and not hop.pad_to else sender.send
    if hop.pad_to or hop.lengths:
        send = _resized(hop, send)
    send = _under_own_name(hop, port.bus, send)
    far_id, kept_bits, far_flags = hop.far_id, hop.kept_bits, far.flags if far else 0
    if hop.keeps_flags:
        return lambda can_id, data, flags, now: send(far_id | (can_id & kept_bits), data, flags, now)
    return lambda can_id, data, flags, now: send(far_id | (can_id & kept_bits), data, far_flags, now)


def _under_own_name(hop: Hop, bus: Bus, send: Emit) -> Emit:
    """A J1939 frame keeps its priority and destination, which must not make it another message."""

    def checked(can_id: int, data: bytes, flags: int, now: float) -> str | None:
        message = bus.message_at(can_id)
        if hop.far:
            foreign = message not in (None, hop.far)
        else:
            foreign = bus.security_use(can_id) is not None or message in hop.taken
        return "other_message" if foreign else send(can_id, data, flags, now)

    return checked if hop.could_be_misread_on(bus) else send


def _into(port: Port, length: int) -> Emit:
    """A PDU in a container has none of the padding that it had in a frame."""

    def pack(can_id: int, data: bytes, flags: int, now: float) -> str | None:
        return port.transmit(can_id, data[:length] if len(data) == padded(length) else data, flags)

    return pack


def _relay(port: Port, far_flags: int) -> Emit:
    fd = port.bus.fd

    def relay(can_id: int, data: bytes, flags: int, now: float) -> str | None:
        if len(data) > 8:
            if not fd:
                return "unfit"
            data, flags = data.ljust(padded(len(data)), b"\0"), flags or far_flags or port.fd_flags
        return port.transmit(can_id, data, (flags or far_flags) if fd else 0)

    return relay


def _resized(hop: Hop, send: Emit) -> Emit:
    def resize(can_id: int, data: bytes, flags: int, now: float) -> str | None:
        if hop.lengths is None:
            return send(can_id, data.ljust(hop.pad_to, b"\0"), flags, now)
        if len(data) not in hop.lengths:
            return "bad_length"
        return send(can_id, data[slice(*hop.payload)], flags, now)

    return resize


def _addressed_to(destination: int, emit: Emit) -> Emit:
    def addressed(can_id: int, data: bytes, flags: int, now: float) -> str | None:
        return (
            emit(can_id, data, flags, now)
            if (can_id & J1939_DESTINATION) == destination
            else "other_destination"
        )

    return addressed


def _limited(rate_hz: float, burst: float, tally: Tally, emit: Emit) -> Emit:
    def limited(can_id: int, data: bytes, flags: int, now: float) -> str | None:
        tally.tokens = min(burst, tally.tokens + (now - tally.tokens_at) * rate_hz)
        tally.tokens_at = now
        if tally.tokens < 1:
            return "rate_limit"
        dropped = emit(can_id, data, flags, now)
        if not dropped:
            tally.tokens -= 1
        return dropped

    return limited
