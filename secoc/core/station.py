"""One node's state machine. Frames and time go in; frames, deliveries, events and deadlines come out.

Live nodes, the gateway, `protect`, `verify` and the simulator all drive this, and it does no I/O.
"""

from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any

from dbc.errors import SecocError
from dbc.frames import EXTENDED, ID_MASK, MAX_STANDARD_ID, REMOTE
from dbc.message import MULTIPLE, Secured
from dbc.model import PLACEHOLDERS, Role, Vehicle
from keymgmt.events import Event, Report
from keymgmt.hsm import HsmError, Key, KeyLostError
from keymgmt.session.errands import AT_ONCE, Errands
from keymgmt.session.v2.follower import Follower
from keymgmt.session.v2.owners import usurpation
from keymgmt.session.v2.recorded_keys import KeySource
from keymgmt.store import KeyStore
from secoc.core.blockade import Blockade
from secoc.core.carriers.ends import Deliver, Receiver, Sender
from secoc.core.carriers.transport import TransportSender
from secoc.core.counters import CounterStore
from secoc.core.j1939.guard import Guard
from secoc.core.membership import Ends, Membership
from secoc.core.plane import Plane
from secoc.core.port import Port, ignore
from secoc.core.static_keys import StaticKeys
from secoc.core.timers import Timers
from secoc.core.v1 import membership as membership_1
from secoc.core.v2 import membership as membership_2
from secoc.core.v2 import recording as recording_2


class Station:
    """A node's senders and receivers, and the keys that they use. Session keys come with `join`.

    A `passive` station only listens: it sends no flow control and masters no sync. `owners` are those of
    the keys in its store. A message that is blocked has no sender and no receiver.
    """

    def __init__(
        self,
        vehicle: Vehicle,
        role: Role,
        ports: Mapping[str, Port],
        timers: Timers,
        *,
        static_key: Callable[[str], Key],
        counters: CounterStore,
        deliver: Deliver,
        report: Report,
        passive: bool = False,
        plane: Plane | None = None,
        owners: Mapping[str, str] | None = None,
    ) -> None:
        self.vehicle, self.role, self.ports = vehicle, role, ports
        self._outer_report, report = report, self._report
        self.plane = plane = plane or Plane()
        self.membership: Membership | None = None
        checkpoint_s = vehicle.stores.checkpoint_ms / 1000
        self.static = StaticKeys(role, static_key, counters, timers, checkpoint_s=checkpoint_s, report=report)
        for port in ports.values():
            for can_id in port.bus.security_ids:  # what is secured for others never comes out as plain
                port.listen(can_id, ignore)
            if role.follows(port.bus):
                master = not passive and port.bus.sync is not None and port.bus.sync.master == role.name
                self.static.attach(port, partial(self._restart_counters, port.bus.name), master=master)
        passive = passive or role.name in vehicle.key_service.monitors
        self.blockade = Blockade(role, ports, report)
        for message in dict.fromkeys(m for m in (*role.sends, *role.receives) if m.group):
            if why := usurpation(message, owners or {}, vehicle.buses):
                self.blockade.block(message, why)
        self.senders: dict[Secured, Sender] = {
            m: plane.sender(m, ports[m.bus], timers, report, self._failed)
            for m in role.sends
            if m not in self.blockade
        }
        self.receivers: dict[Secured, Receiver] = {
            m: plane.receiver(
                plane.verifier(m, report, self._failed), ports[m.bus], timers, deliver, passive=passive
            )
            for m in role.receives
            if m not in self.blockade
        }
        for message, sender in self.senders.items():
            for can_id in message.own_ids:
                ports[message.bus].listen(can_id, sender.hear_own_id)
        self.not_received: list[Secured] = []  # it has heard these, and the files give them to no real ECU
        for port in ports.values():
            self._watch_unclaimed(port)
            self._refuse_lookalikes(port)
            port.report = report
        self.guards = {
            name: Guard(port, timers, self.receivers, None if passive else role.name, report)
            for name, port in ports.items()
            if any(message.guards_its_pgn for message in port.bus.secured)
        }
        for message, sender in self.senders.items():
            if isinstance(sender, TransportSender):
                sender.line = self.guards[message.bus].line
        self._take_static_keys(lambda message: True)
        self._ends = Ends(self.senders, self.receivers, ports, timers, plane, self.blockade)

    def join(self, store: KeyStore, random: Callable[[int], bytes], errands: Errands = AT_ONCE) -> None:
        for message, receiver in self.receivers.items():
            receiver.verifier.listening = not message.group
        if self.role.has_session_keys:
            kind = membership_1.Membership if self.vehicle.format == 1 else membership_2.Membership
            self.membership = kind(
                self.vehicle,
                self.role,
                store,
                self._ends,
                random=random,
                report=self._report,
                on_failure=self._failed,
                errands=errands,
            )

    def follow_recording(self, keys: KeyStore | KeySource) -> Follower | None:
        """Take session keys from what is overheard, in place of `join`. Format 1 takes a store."""
        if isinstance(keys, KeySource):
            return recording_2.follow_recording(self.vehicle, keys, self._ends, self._report)
        membership_1.follow_recording(self.vehicle, keys, self._ends)
        return None

    @property
    def ready(self) -> bool:
        return self.membership is None or self.membership.ready

    @property
    def busy(self) -> bool:
        """Whether a transfer is under way."""
        if self.membership and self.membership.busy:
            return True
        return any(sender.busy for sender in self.senders.values())

    def observe(self, messages: Container[Secured]) -> None:
        """Receive these in observe mode, and enforce all others."""
        for message, receiver in self.receivers.items():
            receiver.verifier.observe = message in messages
        self.plane.commit()

    def counts(self) -> list[dict[str, Any]]:
        self.plane.collect()
        rows: list[dict[str, Any]] = [
            {
                "bus": m.bus,
                "message": m.name,
                "sent": sender.sent,
                "not_sent": dict(sender.unsent),
                "own_id": sender.impersonated,
            }
            for m, sender in self.senders.items()
        ]
        for message, receiver in self.receivers.items():
            rows.append({"bus": message.bus, "message": message.name} | receiver.verifier.counts())
            if message.guards_its_pgn:
                rows[-1]["other_sources"] = self.guards[message.bus].other_sources[message]
        return rows

    def close(self) -> None:
        for sender in self.senders.values():
            sender.key = None
        self.static.close()

    def _watch_unclaimed(self, port: Port) -> None:
        """A DBC that names no receiver has left out a real one, whose program would wait in vain."""

        def hear(message: Secured, can_id: int, data: bytes, flags: int, now: float) -> None:
            if message not in self.not_received:
                self.not_received.append(message)
                text = (
                    f"the files name no real receiver; if it is for {self.role.name}, add that to `receivers`"
                )
                self._report(Event("not_received", text, bus=message.bus, message=message.name))

        if self.role.name not in self.vehicle.roles or self.role.name == self.vehicle.gateway.node:
            return
        stand_ins = {*PLACEHOLDERS.values(), *self.vehicle.key_service.monitors}
        for message in port.bus.secured:
            if stand_ins.issuperset(message.receivers) and self.role.name not in message.senders:
                for can_id in (each for each in message.ids if port.listeners[each] is ignore):
                    port.listen(can_id, partial(hear, message))

    def _refuse_lookalikes(self, port: Port) -> None:
        """Programs often match on the number alone, so a secured id's other forms must not reach them."""
        defined = {message.id for message in port.bus.messages.values()}
        for message in port.bus.secured:
            receiver = self.receivers.get(message)
            refuse = receiver.refusing("wrong_frame_type") if receiver else ignore
            forms = [can_id | REMOTE for can_id in (*message.ids, message.companion_id) if can_id is not None]
            other_length = message.id ^ EXTENDED
            if (message.id & ID_MASK) <= MAX_STANDARD_ID and other_length not in defined:
                forms += [other_length, other_length | REMOTE]
            for can_id in forms:
                if can_id not in port.handlers:
                    port.listen(can_id, refuse)

    def _take_static_keys(self, wanted: Callable[[Secured], bool]) -> None:
        for message, sender in self.senders.items():
            if message.key and wanted(message):
                sender.key = self.static.counted(message, sending=True)
        for message, receiver in self.receivers.items():
            if message.key and wanted(message):
                receiver.verifier.keys = [self.static.counted(message, sending=False)]

    def _restart_counters(self, bus: str) -> None:
        """The bus's trip counter has wrapped."""
        self._take_static_keys(lambda message: message.bus == bus and message.scheme == MULTIPLE)

    def _report(self, event: Event) -> None:
        if self.membership:
            self.membership.note(event)
        self._outer_report(event)

    def _failed(self, error: SecocError) -> None:
        self._report(Event("hsm_failed" if isinstance(error, HsmError) else "store_failed", str(error)))
        if isinstance(error, KeyLostError) and self.membership:
            self.membership.start_over()
