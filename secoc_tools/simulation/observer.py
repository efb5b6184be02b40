"""Check the six invariants from ledgers of what was sealed and delivered, not from the nodes' own state.

Only invariant 4, which is about state, looks inside.
"""

from collections import Counter, defaultdict
from typing import Any

from dbc.model import NONE, SINGLE, Secured
from keymgmt.hsm import Key
from secoc.core.freshness.periods import PeriodCounter
from secoc.core.freshness.single_counter import SingleCounter
from secoc.core.service_station import ServiceStation
from secoc.core.station import Station
from secoc_tools.simulation.wires import Schedule

Pdu = tuple[object, int, bytes]  # key or key group, data id, what is under the MAC

_MAX_VIOLATIONS = 20


class Ledger:
    """What one node has delivered, over all of its runs."""

    def __init__(self) -> None:
        self.counts: Counter[Pdu] = Counter()
        self.single_counter: list[tuple[float, Pdu]] = []

    def copy(self) -> "Ledger":
        other = Ledger()
        other.counts = self.counts.copy()
        return other

    def forgive_since(self, checkpoint_at: float) -> None:
        """The documented window of a static key: what came after the last checkpoint, after a power cut."""
        self.counts.subtract(pdu for when, pdu in self.single_counter if when >= checkpoint_at)
        self.single_counter.clear()


class Observer:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.violations: list[dict[str, Any]] = []
        self.trace: list[str] = []
        self.delivered = 0
        self.heard: dict[tuple[str, Secured], float] = defaultdict(lambda: -1)  # when the latest was sealed
        self._sealed: Counter[Pdu] = Counter()
        self._sealed_at: dict[Pdu, float] = {}
        self._nonces: set[tuple[bytes, int, int]] = set()

    def violated(self, invariant: int, text: str) -> None:
        self.trace = self.trace or self._schedule.trace_lines()
        if len(self.violations) < _MAX_VIOLATIONS:
            self.violations.append(
                {"invariant": invariant, "time_s": round(self._schedule.now, 6), "text": text}
            )

    def sealed(self, message: Secured, key: Key, payload: bytes, freshness: int) -> None:
        pdu = _pdu(message, payload)
        self._sealed[pdu] += 1
        self._sealed_at[pdu] = self._schedule.now
        if message.layout.algorithm != "cmac" or (message.key and message.scheme != NONE):
            nonce = (key.export(), message.layout.data_id, freshness)
            if nonce in self._nonces:
                self.violated(3, f"{message.name} used freshness {freshness:#x} twice under one key")
            self._nonces.add(nonce)

    def received(self, node: str, ledger: Ledger, message: Secured, data: bytes, verified: bool) -> None:
        if not verified:
            if not message.observe:
                self.violated(5, f"{node} delivered {message.name} unverified")
            return
        layout, now = message.layout, self._schedule.now
        pdu = _pdu(
            message, data[layout.header_bytes :][: layout.length] if message.carrier == "inline" else data
        )
        self.delivered += 1
        ledger.counts[pdu] += 1
        if message.scheme == SINGLE:
            ledger.single_counter.append((now, pdu))
        if not self._sealed[pdu]:
            return self.violated(1, f"{node} delivered a {message.name} that nobody sent: {data.hex()}")
        if ledger.counts[pdu] > self._sealed[pdu] and message.scheme != NONE:
            self.violated(2, f"{node} delivered a {message.name} twice: {data.hex()}")
        self.heard[node, message] = self._sealed_at[pdu]


def state_of(machine: Station | ServiceStation) -> object:
    """Keys, freshness and sessions."""
    if isinstance(machine, ServiceStation):
        service = machine.service
        return service and (
            (service.period, service.keys.issued, service.keys.active, service.rotating),
            [(peer.answered, peer.session and dict(vars(peer.session))) for peer in service.peers.values()],
        )
    lanes = [lane for receiver in machine.receivers.values() for lane in receiver.verifier.lanes]
    return (
        [(key, fresh.value) for key, fresh in lanes if isinstance(fresh, PeriodCounter | SingleCounter)],
        [sender.lane for sender in machine.senders.values()],
        [(epoch.run, epoch.period, epoch.active, epoch.issued) for epoch in machine.keyring.epochs],
        [clock.period for clock in machine.static.clocks.values()],
    )


def _pdu(message: Secured, payload: bytes) -> Pdu:
    layout = message.layout
    return message.group or message.key, layout.data_id, payload[layout.area_offset :][: layout.area_length]
