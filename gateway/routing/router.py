"""Carry frames between buses. Nothing crosses unless a route allows it. No I/O happens here."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dbc.errors import InputError
from dbc.frames import FD_FLAGS, ID_MASK, J1939_PRIORITY, id_text, padded
from dbc.model import Message, Route, Secured
from secoc.core.freshness import SendError
from secoc.core.port import Handler, Port, ignore
from secoc.core.station import Station

LATENCY_BUCKETS_S = (25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 1e-3, 2.5e-3, 10e-3, 50e-3, math.inf)
_BURST_S = 0.1  # a rate limit lets so much through at once, and two frames at least


class Tally:
    """One route's counts for one message or pattern. They outlast a reload."""

    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()
        self.latencies = [0] * len(LATENCY_BUCKETS_S)
        self.latency_sum_s = 0.0
        self.tokens, self.tokens_at = math.inf, 0.0


class Router:
    def __init__(self, station: Station, clock: Callable[[], float]) -> None:
        self._station, self._clock = station, clock
        self._own_handlers = {name: dict(port.handlers) for name, port in station.ports.items()}
        self._tallies: dict[tuple[str, str, str, str], Tally] = {}

    def load(self, routes: Sequence[Route]) -> None:
        """Replace the routes, keeping all freshness. Raises InputError and keeps the old if it cannot."""
        for route in routes:
            self._check(route)
        earlier, self._tallies = self._tallies, {}
        verified: dict[Message, list[Handler]] = defaultdict(list)
        raw: dict[str, dict[int, list[Handler]]] = defaultdict(lambda: defaultdict(list))
        patterns: dict[str, list[Handler]] = defaultdict(list)
        for route in routes:

            def tally(label: str, route: Route = route) -> Tally:
                name = (route.source, route.target, route.action, label)
                return self._tallies.setdefault(name, earlier.get(name) or Tally())

            if route.pattern:
                label = f"{id_text(route.pattern[0])}/{route.pattern[1] & ID_MASK:X}"
                hop = self._hop(route, tally(label), _relay(self._station.ports[route.target], None))
                patterns[route.source].append(_matching(*route.pattern, hop))
            for near, far in route.pairs:
                for can_id, emit in self._outputs(route, near, far):
                    hops = verified[near] if can_id is None else raw[route.source][can_id]
                    hops.append(self._hop(route, tally(near.name), emit))
        for message, receiver in self._station.receivers.items():
            receiver.on_verified = receiver.on_unverified = _each(verified[message])
        for name, port in self._station.ports.items():
            own, port.fallback = self._own_handlers[name], _each(patterns[name])
            port.handlers.clear()
            port.handlers |= own | {
                i: _each([*hops, own.get(i, port.fallback)]) for i, hops in raw[name].items()
            }

    def status(self) -> list[dict[str, Any]]:
        return [
            {"from": source, "to": target, "action": action, "message": label}
            | {"forwarded": sum(tally.latencies), "dropped": dict(tally.dropped)}
            | {"latency_counts": list(tally.latencies), "latency_sum_s": tally.latency_sum_s}
            for (source, target, action, label), tally in self._tallies.items()
        ]

    def _check(self, route: Route) -> None:
        station = self._station
        missing = [bus for bus in (route.source, route.target) if bus not in station.ports]
        for near, far in route.pairs:
            if route.action in ("resign", "strip") and near not in station.receivers:
                missing.append(near.name)
            if route.action in ("resign", "sign") and far not in station.senders:
                missing.append(far.name)
        if missing:
            raise InputError(f"{route.where}: this run has no key or link for {missing[0]}; restart it")

    def _outputs(self, route: Route, near: Message, far: Message) -> Iterator[tuple[int | None, Handler]]:
        """What to do with each id of the message. None stands for its verified payloads."""
        port = self._station.ports[route.target]
        if route.action in ("resign", "sign"):
            assert isinstance(far, Secured)
            emit = _reframe(near, far, self._station.senders[far].send)
        elif route.action == "strip":
            emit = _reframe(near, far, _relay(port, None))
        else:
            emit = _relay(port, None if near.id == far.id else far.id, far.flags)
        if route.action in ("resign", "strip"):
            yield None, emit
            return
        yield from ((can_id, emit) for can_id in near.ids)
        if isinstance(near, Secured) and isinstance(far, Secured) and near.companion_id is not None:
            yield near.companion_id, _relay(port, far.companion_id, far.flags)

    def _hop(self, route: Route, tally: Tally, emit: Handler) -> Handler:
        clock, latencies = self._clock, tally.latencies
        if route.max_rate_hz:
            emit = _limited(route.max_rate_hz, tally, emit)

        def hop(can_id: int, data: bytes, flags: int, now: float) -> None:
            try:
                emit(can_id, data, flags, now)
            except (SendError, InputError) as error:
                tally.dropped[error.reason if isinstance(error, SendError) else "bad_length"] += 1
                return
            latency = clock() - now
            latencies[bisect_left(LATENCY_BUCKETS_S, latency)] += 1
            tally.latency_sum_s += latency

        return hop


def _limited(rate_hz: float, tally: Tally, emit: Handler) -> Handler:
    burst = max(2.0, rate_hz * _BURST_S)

    def limited(can_id: int, data: bytes, flags: int, now: float) -> None:
        tally.tokens, tally.tokens_at = min(burst, tally.tokens + (now - tally.tokens_at) * rate_hz), now
        if tally.tokens < 1:
            raise SendError("rate_limit", "the route is at its max_rate_hz")
        emit(can_id, data, flags, now)
        tally.tokens -= 1

    return limited


def _reframe(near: Message, far: Message, send: Handler) -> Handler:
    """Give a payload the id, length and frame format that the far DBC has for it."""
    kept = J1939_PRIORITY if near.any_priority and far.any_priority else 0
    far_id, far_flags, resize = far.id & ~kept, far.flags, near.length != far.length

    def emit(can_id: int, data: bytes, flags: int, now: float) -> None:
        if resize:  # one end has an inline trailer
            if len(data) < near.length:
                raise InputError("the frame is too short")
            data = data[: far.length].ljust(far.length, b"\0")
        send(far_id | can_id & kept, data, far_flags, now)

    return emit


def _relay(port: Port, far_id: int | None, far_flags: int = 0) -> Handler:
    fd, transmit = port.bus.fd, port.transmit

    def emit(can_id: int, data: bytes, flags: int, now: float) -> None:
        if len(data) > 8:
            if not fd:
                raise SendError("unfit", "a classic bus cannot carry it")
            data, flags = data.ljust(padded(len(data)), b"\0"), flags or FD_FLAGS
        transmit(can_id if far_id is None else far_id, data, (flags or far_flags) if fd else 0)

    return emit


def _matching(value: int, mask: int, hop: Handler) -> Handler:
    return lambda can_id, data, flags, now: hop(can_id, data, flags, now) if can_id & mask == value else None


def _each(handlers: list[Handler]) -> Handler:
    handlers = [handler for handler in handlers if handler is not ignore]
    if len(handlers) < 2:
        return handlers[0] if handlers else ignore

    def each(can_id: int, data: bytes, flags: int, now: float) -> None:
        for handler in handlers:
            handler(can_id, data, flags, now)

    return each
