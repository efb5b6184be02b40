"""Check the promises from ledgers of what was sealed and delivered, not from the nodes' own state.

Only invariant 4, which is about state, looks inside.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dbc.message import NONE, Message, Secured
from dbc.routes import Route
from keymgmt.hsm import Key
from secoc.core.freshness.periods import PeriodCounter
from secoc.core.freshness.single_counter import SingleCounter
from secoc.core.session.bus_time import BusTime
from secoc.core.session.service_station import ServiceStation
from secoc.core.station import Station
from secoc_tools.simulation.mapping import MapChecker
from secoc_tools.simulation.wires import Schedule

_MAX_VIOLATIONS = 20
_OLDEST_PERIODS, _OLDEST_EXTRA_S = 7, 1.0  # of promise 12


class Pdu(NamedTuple):
    home: str
    message: str
    layout: str
    covered: bytes  # what is under the MAC


class Deliveries:
    """What one node has delivered, over all of its runs."""

    def __init__(self) -> None:
        self.counts: Counter[Pdu] = Counter()

    def copy(self) -> "Deliveries":
        other = Deliveries()
        other.counts = self.counts.copy()
        return other


class Observer:
    def __init__(self, schedule: Schedule, routes: Sequence[Route], period_s: float) -> None:
        self._schedule, self._oldest_s = schedule, _OLDEST_PERIODS * period_s + _OLDEST_EXTRA_S
        self._routed_from = {far: near for route in routes for near, far in route.pairs}
        self.maps = MapChecker(routes, schedule.random)
        self._offered: dict[Message, set[bytes]] = defaultdict(set)
        self.violations: list[dict[str, Any]] = []
        self.trace: list[str] = []
        self.delivered = 0
        self.heard: dict[tuple[str, Message], float] = defaultdict(lambda: -1)  # when the latest was sealed
        self._sealed: Counter[Pdu] = Counter()
        self._sealed_at: dict[Pdu, float] = {}
        self._void_from: dict[Pdu, float] = {}  # the revocation of whoever sealed it
        self._nonces: set[tuple[bytes, int, int]] = set()

    def violated(self, invariant: int, text: str) -> None:
        self.trace = self.trace or self._schedule.trace_lines()
        if len(self.violations) < _MAX_VIOLATIONS:
            self.violations.append(
                {"invariant": invariant, "time_s": round(self._schedule.now, 6), "text": text}
            )

    def sealed(
        self, message: Secured, key: Key | None, payload: bytes, freshness: int, revoked_in: float
    ) -> None:
        """A sender whose key cannot be seen gives none."""
        pdu = _pdu(message, payload)
        self._check_built(message, payload)
        self._void_from[pdu] = max(revoked_in, self._void_from.get(pdu, 0))
        self._sealed[pdu] += 1
        self._sealed_at[pdu] = self._schedule.now
        if key and (message.layout.algorithm.needs_nonce or (message.key and message.scheme != NONE)):
            nonce = (key.export(), message.layout.data_id, freshness)
            if nonce in self._nonces:
                self.violated(3, f"{message.name} used freshness {freshness:#x} twice under one key")
            self._nonces.add(nonce)

    def believed(self, node: str, revocations: int, message: Secured, payload: bytes) -> None:
        if message.has_session_key and revocations >= self._void_from.get(_pdu(message, payload), math.inf):
            self.violated(1, f"{node} believed a {message.name} from an ECU that it knows is revoked")

    def timely(self, node: str, message: Secured, payload: bytes) -> None:
        age_s = self._schedule.now - self._sealed_at.get(_pdu(message, payload), math.inf)
        if message.has_session_key and age_s > self._oldest_s:
            self.violated(12, f"{node} delivered a {message.name} that was {age_s:.1f} s old")

    def is_routed(self, message: Message) -> bool:
        return message in self._routed_from

    def _check_built(self, message: Message, payload: bytes) -> None:
        if message in self.maps.maps:
            self.offered(message, payload)
            for text in self.maps.faults(message, payload, self._schedule.now):
                self.violated(13, text)

    def offered(self, message: Message, payload: bytes) -> None:
        """A program has handed this over."""
        self._offered[message].add(payload)

    def arrived(self, node: str, message: Message, data: bytes) -> None:
        """At the end of any number of routes, the payload must be one that a program has sent, whole."""
        self.heard[node, message] = self._schedule.now
        if not isinstance(message, Secured):
            self._check_built(message, data[: message.length])
        path = [message]
        while path[-1] in self._routed_from:
            path.append(self._routed_from[path[-1]])
        secured = [each for each in path if isinstance(each, Secured)]
        if any(each.observe or each.layout.area_bytes < each.layout.length for each in secured):
            return  # `check` warns that anyone can change these
        origin = path[-1]
        length = origin.layout.length if isinstance(origin, Secured) else origin.length
        start = 0
        if not all(isinstance(each, Secured) for each in path):  # a plain frame may keep an inline header
            start = max((each.layout.header_bytes for each in secured if each.carrier == "inline"), default=0)
        if not {data[:length], data[start : start + length]} & self._offered[origin]:
            self.violated(1, f"{message.name} reached {node} as {data.hex()}, which no program has sent")

    def received(self, node: str, ledger: Deliveries, message: Secured, data: bytes | None) -> None:
        """`data` is None for a frame that was delivered without having verified."""
        if data is None:
            if not message.observe:
                self.violated(5, f"{node} delivered {message.name} unverified")
            return
        pdu = _pdu(message, data)
        self.delivered += 1
        ledger.counts[pdu] += 1
        if not self._sealed[pdu] and pdu in (each._replace(layout=pdu.layout) for each in self._sealed):
            return self.violated(10, f"{node} delivered a {message.name} that was sent in another layout")
        if not self._sealed[pdu]:
            return self.violated(1, f"{node} delivered a {message.name} that nobody sent: {data.hex()}")
        if ledger.counts[pdu] > self._sealed[pdu] and message.scheme != NONE:
            self.violated(2, f"{node} delivered a {message.name} twice: {data.hex()}")
        if message in self._routed_from:
            self.arrived(node, message, data)
        self.heard[node, message] = self._sealed_at[pdu]


def state_of(machine: Station | ServiceStation) -> object:
    """Keys, freshness and sessions."""
    if not isinstance(machine, Station):
        sessions = [
            (peer.answered, peer.session and peer.session.pages) for peer in machine.service.peers.values()
        ]
        return machine.service.issuer.store.ledger, sessions, _runs_of(machine.times.values())
    membership = machine.membership
    session = membership and (
        membership.wallet.inventory(),
        _runs_of(domain.time for domain in membership.domains.values()),
    )
    keys = [counted for receiver in machine.receivers.values() for counted in receiver.verifier.keying.keys]
    return (
        [(key, fresh.value) for key, fresh in keys if isinstance(fresh, PeriodCounter | SingleCounter)],
        [sender.keying.keys for sender in machine.senders.values()],
        session,
        [clock.period for clock in machine.static.clocks.values()],
    )


def _runs_of(times: Iterable[BusTime]) -> object:
    return [[(run.id, run.floor, run.period) for run in time.runs.held.values()] for time in times]


def _pdu(message: Secured, payload: bytes) -> Pdu:
    layout = message.layout
    covered = payload[layout.area_offset :][: layout.area_length]
    return Pdu(message.home, message.name.lower(), layout.text, covered)
