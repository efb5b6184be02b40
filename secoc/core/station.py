"""One node's state machine. Frames and time go in; frames, deliveries, events and deadlines come out.

Live nodes, the gateway, `protect`, `verify` and the simulator all drive this, and it does no I/O.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from dbc.errors import SecocError
from dbc.frames import EXTENDED, ID_MASK, MAX_STANDARD_ID, REMOTE
from dbc.model import MULTIPLE, SESSION_COUNTERS, Role, Secured, Vehicle
from keymgmt.events import Event, Report
from keymgmt.hsm import HsmError, Key, KeyLostError
from keymgmt.session.keyring import Keyring, Slot
from keymgmt.store import KeyStore
from secoc.core.carriers import SENDERS, make_receiver
from secoc.core.carriers.ends import Deliver, Receiver, Sender
from secoc.core.counters import CounterStore
from secoc.core.freshness.periods import PeriodCounter
from secoc.core.membership import Membership
from secoc.core.port import Port, ignore
from secoc.core.static_keys import StaticKeys
from secoc.core.timers import Timers
from secoc.core.verifier import Lane, Verifier


class Station:
    """A `passive` station answers nothing and masters no sync. Session keys come with `join`."""

    def __init__(
        self,
        vehicle: Vehicle,
        role: Role,
        ports: Mapping[str, Port],
        timers: Timers,
        static_key: Callable[[str], Key],
        counters: CounterStore,
        deliver: Deliver,
        report: Report,
        *,
        passive: bool = False,
    ) -> None:
        self.vehicle, self.role, self.ports = vehicle, role, ports
        self._timers, self._report = timers, report
        self.keyring = Keyring(self._take_session_keys)
        self.membership: Membership | None = None
        self.static = StaticKeys(static_key, counters, timers, vehicle.stores.checkpoint_ms / 1000, report)
        for port in ports.values():  # what is secured for others never comes out as plain
            port.handlers |= dict.fromkeys(port.bus.security_ids, ignore)
            if role.follows(port.bus):
                master = not passive and port.bus.sync is not None and port.bus.sync.master == role.name
                self.static.attach(port, partial(self._take_static_keys, port.bus.name), master=master)
        passive = passive or role.name in vehicle.key_service.monitors
        self.senders: dict[Secured, Sender] = {
            m: SENDERS[m.carrier](m, ports[m.bus], timers, report, self._failed) for m in role.sends
        }
        self.receivers: dict[Secured, Receiver] = {
            m: make_receiver(
                Verifier(m, report, self._failed), ports[m.bus], timers, deliver, passive=passive
            )
            for m in role.receives
        }
        for port in ports.values():
            self._refuse_lookalikes(port)
        self._take_static_keys()

    def join(self, store: KeyStore, random: Callable[[int], bytes]) -> None:
        for message, receiver in self.receivers.items():
            receiver.verifier.listening = not message.group
        if self.role.groups:
            self.membership = Membership(
                self.vehicle,
                self.role,
                store,
                self.keyring,
                self.ports,
                self._timers,
                random,
                self._report,
                self._failed,
            )

    @property
    def ready(self) -> bool:
        return self.membership is None or self.membership.agent.in_step

    @property
    def busy(self) -> bool:
        """Whether a transfer is under way."""
        joining = self.membership and self.membership.channels.busy(self.role.name)
        return bool(joining) or any(sender.busy for sender in self.senders.values())

    def counts(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [
            {"bus": m.bus, "message": m.name, "sent": sender.sent, "not_sent": dict(sender.unsent)}
            for m, sender in self.senders.items()
        ]
        for message, receiver in self.receivers.items():
            rows.append({"bus": message.bus, "message": message.name} | receiver.verifier.counts())
        return rows

    def close(self) -> None:
        for sender in self.senders.values():
            sender.lane = None
        self.static.close()

    def _refuse_lookalikes(self, port: Port) -> None:
        """Programs often match on the number alone, so a secured id's other forms must not reach them."""
        defined = {message.id for message in port.bus.messages.values()}
        for message in port.bus.secured:
            receiver = self.receivers.get(message)
            refuse = receiver.refusing("wrong_frame_type") if receiver else ignore
            forms = [can_id | REMOTE for can_id in message.ids]
            if message.id & ID_MASK <= MAX_STANDARD_ID and message.id ^ EXTENDED not in defined:
                forms += [message.id ^ EXTENDED, message.id ^ EXTENDED | REMOTE]
            for can_id in forms:
                port.handlers.setdefault(can_id, refuse)

    def _take_static_keys(self, wrapped_bus: str | None = None) -> None:
        def lane(message: Secured, *, sending: bool) -> Lane | None:
            if message.key and (
                wrapped_bus is None or (message.bus, message.scheme) == (wrapped_bus, MULTIPLE)
            ):
                return self.static.key(message.key), self.static.freshness(message, sending=sending)
            return None

        for message, sender in self.senders.items():
            sender.lane = lane(message, sending=True) or sender.lane
        for message, receiver in self.receivers.items():
            if fresh := lane(message, sending=False):
                receiver.verifier.lanes = [fresh]

    def _take_session_keys(self) -> None:
        for message, sender in self.senders.items():
            if message.group:
                slot = self.keyring.sending(message.group)
                sender.lane = _lane(slot, message) if slot else None
        slots = {group: self.keyring.receiving(group) for group in {m.group for m in self.receivers} if group}
        for message, receiver in self.receivers.items():
            if message.group:
                receiver.verifier.lanes = [_lane(slot, message) for slot in slots[message.group]]
                receiver.verifier.listening |= bool(slots[message.group])

    def _failed(self, error: SecocError) -> None:
        self._report(Event("hsm_failed" if isinstance(error, HsmError) else "store_failed", str(error)))
        if isinstance(error, KeyLostError) and self.membership:
            self.membership.start_over()


def _lane(slot: Slot, message: Secured) -> Lane:
    lane: Lane | None = slot.counters.get(message)
    if lane is None:
        counter = PeriodCounter(slot.epoch, SESSION_COUNTERS, message.layout.freshness_bits)
        lane = slot.counters[message] = slot.key, counter
    return lane
