"""One node's state machine. Frames and time go in; frames, deliveries, events and deadlines come out.

Live nodes, the gateway, `protect`, `verify` and the simulator all drive this, and it does no I/O.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial

from dbc.errors import SecocError
from dbc.message import MULTIPLE, Message, Secured
from dbc.model import Role, Vehicle
from dbc.timings import SETTLING_S
from keymgmt.events import Event, Report
from keymgmt.hsm import HsmError, Key, KeyLostError
from keymgmt.session.derivation import static_subject
from keymgmt.session.disk import DIRECT, Disk
from keymgmt.session.errands import AT_ONCE, Errands
from keymgmt.session.owners import usurpation
from keymgmt.session.time.sleep import SleepOrder
from keymgmt.store import KeyStore
from secoc.core.blockade import Blockade
from secoc.core.carriers.ends import Deliver, Receiver, Sender
from secoc.core.carriers.transport import TransportSender
from secoc.core.containers import Containers
from secoc.core.counters import CounterStore
from secoc.core.e2e import E2eSender
from secoc.core.ids import IdTable, Meaning, Purpose, id_table
from secoc.core.j1939.guard import Guard
from secoc.core.keying import NO_KEYS
from secoc.core.moves import Moves
from secoc.core.plane import Plane
from secoc.core.port import Handler, Port, ignore
from secoc.core.session.ends import Ends
from secoc.core.session.membership import Membership
from secoc.core.static_keys import StaticKeys
from secoc.core.status import MessageStatus
from secoc.core.timers import Timers


class Station:
    """A node's senders and receivers, and the keys that they use. Session keys come with `join`.

    A `passive` station only listens: it sends no flow control and masters no sync. `owners` are those of
    the keys in its store. A message that is blocked for good has no sender and no receiver. `static_key` is
    None for a node that has no store.
    """

    def __init__(
        self,
        vehicle: Vehicle,
        role: Role,
        ports: Mapping[str, Port],
        timers: Timers,
        *,
        static_key: Callable[[str], Key | None] | None,
        counters: CounterStore,
        deliver: Deliver,
        report: Report,
        passive: bool = False,
        plane: Plane | None = None,
        owners: Mapping[str, str] | None = None,
    ) -> None:
        self.vehicle, self.role, self.ports = vehicle, role, ports
        self.timers = timers
        self._outer_report, report = report, self._report
        self._e2e_senders: dict[Message, E2eSender] = {}
        self.plane = plane = plane or Plane()
        self.membership: Membership | None = None
        self._static_key, self._pool_keys = static_key or _lacking, role.pool_keys
        checkpoint_s = vehicle.stores.checkpoint_ms / 1000
        self.static = StaticKeys(
            role if static_key else role._replace(buses=()),
            self._open_static_key,
            counters,
            timers,
            checkpoint_s=checkpoint_s,
            report=report,
        )
        self.blockade = Blockade(role, report, self._review_ids)
        self.moves: Moves = Moves(
            ports.values(), timers, lambda: self.blockade.follow_moves(serving=self.moves.listening)
        )
        for message in dict.fromkeys(m for m in (*role.sends, *role.receives) if m.has_session_key):
            if why := usurpation(message, owners or {}, vehicle.buses):
                self.blockade.block(message, why)
        for port in ports.values():
            port.report, port.on_gap = report, partial(self._miss_frames, port)
            if static_key and role.follows(port.bus):
                master = not passive and port.bus.sync is not None and port.bus.sync.master == role.name
                self.static.attach(port, partial(self._restart_counters, port.bus.name), master=master)
        passive = passive or role.name in vehicle.key_service.monitors
        self.containers = Containers(dict(ports), timers, deliver)
        self.senders: dict[Secured, Sender] = {
            m: plane.sender(m, self.port_of(m), timers, report, self._failed)
            for m in role.sends
            if m not in self.blockade
        }
        self.receivers: dict[Secured, Receiver] = {
            m: plane.receiver(
                m,
                self.port_of(m),
                timers,
                report,
                self._failed,
                deliver=self.containers.delivery_of(m),
                passive=passive,
            )
            for m in role.receives
            if m not in self.blockade
        }
        self.containers.connect(self.senders, self.receivers.keys())
        self.not_received: list[Secured] = []  # it has heard these, and the files give them to no real ECU
        self.ids: dict[str, IdTable] = {name: {} for name in ports}
        self._on_new_ids: Callable[[], None] = lambda: None
        self._review_ids()
        self.guards = {
            name: Guard(port, timers, self.receivers, None if passive else role.name, report)
            for name, port in ports.items()
            if any(message.guards_its_pgn for message in port.bus.secured)
        }
        for message, sender in self.senders.items():
            if isinstance(sender, TransportSender):
                sender.line = self.guards[message.bus].line
        self._take_static_keys(lambda message: static_key is not None)
        self.ends = Ends(self.senders, self.receivers, ports, timers, plane, self.blockade, self.moves)

    def join(
        self,
        store: KeyStore,
        random: Callable[[int], bytes],
        errands: Errands = AT_ONCE,
        disk: Disk = DIRECT,
    ) -> None:
        for message, receiver in self.receivers.items():
            receiver.verifier.listen(not message.has_session_key)
        if self.role.has_session_keys:
            self.membership = Membership(
                self.vehicle,
                self.role,
                store,
                self.ends,
                random=random,
                report=self._report,
                on_failure=self._failed,
                errands=errands,
                disk=disk,
                on_keys=self._follow_wallet,
            )
            self._follow_wallet()

    def renew_static_keys(self, names: Iterable[str], revocations: int = 0) -> None:
        """These may have other values now. If any cannot be opened, the earlier ones go all the same."""
        keys: dict[str, Key | None] = dict.fromkeys(names)
        try:
            keys = {name: self._open_static_key(name) for name in keys}
        finally:
            changed = self.static.renew(keys, revocations)
            self._take_static_keys(lambda message: message.key in changed and message.scheme != MULTIPLE)

    def obey(self, order: SleepOrder) -> None:
        self.static.obey(order)
        if self.membership:
            (self.membership.sleep if order is SleepOrder.ASLEEP else self.membership.wake)()

    def port_of(self, message: Message) -> Port:
        return self.containers.ports.get(message) or self.ports[message.bus]

    def with_e2e(self, message: Message, data: bytes) -> bytes:
        """For a payload that secoc has built from signals. Each call takes the next value of the counter."""
        if message.e2e and message not in self._e2e_senders:
            self._e2e_senders[message] = E2eSender(message)
        return self._e2e_senders[message].protect(data) if message.e2e else data

    def watch_ids(self, on_change: Callable[[], None]) -> None:
        """For a router, which must tap the ports again. It takes the place of any earlier one."""
        self._on_new_ids = on_change

    @property
    def ready(self) -> bool:
        return self.membership is None or self.membership.ready

    @property
    def busy(self) -> bool:
        """Whether a transfer is under way."""
        if self.containers.busy or (self.membership and self.membership.busy):
            return True
        return any(sender.busy for sender in self.senders.values())

    def observe(self, messages: Container[Secured]) -> None:
        """Put these in observe mode, and enforce all others."""
        for message, sender in self.senders.items():
            sender.set_mode(observe=message in messages)
        for message, receiver in self.receivers.items():
            receiver.verifier.set_mode(observe=message in messages)
        if self.membership:
            self.membership.restate_modes()
        self.plane.commit()

    def resume(self, now: float) -> None:
        """Its driver calls this first when it finds that it has stood still, as in a suspend."""
        if self.membership:
            self.membership.resume(now)

    def counts(self) -> list[MessageStatus]:
        self.plane.collect()
        rows = [sender.status() for sender in self.senders.values()]
        for message, receiver in self.receivers.items():
            rows.append(receiver.verifier.status())
            if message.guards_its_pgn:
                rows[-1]["other_sources"] = self.guards[message.bus].other_sources[message]
        return rows

    def close(self) -> None:
        for sender in self.senders.values():
            sender.rekey(NO_KEYS)
        self.static.close()

    def _miss_frames(self, port: Port, now: float) -> None:
        """Every counter begins again with the next period."""
        bus, session_ms = port.bus, self.vehicle.key_service.sync_period_ms
        for message, receiver in self.receivers.items():
            if message.bus == bus.name:
                period_ms = bus.sync.period_ms if bus.sync and message.key else session_ms
                receiver.verifier.lose_place(now, period_ms / 1000 + SETTLING_S)
        if self.membership:
            self.membership.doubt(bus.name, now)

    def _review_ids(self) -> None:
        """Ends, time and key channels listen on their own ids. No other listed id may reach the program."""
        for name, port in self.ports.items():
            before, self.ids[name] = (
                self.ids[name],
                id_table(self.vehicle, self.role, port.bus, self.blockade, moving=self.moves.listening),
            )
            for can_id in before.keys() - self.ids[name].keys():
                port.forget(can_id)
            for can_id, meaning in self.ids[name].items():
                if can_id not in port.listeners:
                    port.listen(can_id, self._listener_for(meaning))
        self._on_new_ids()

    def _listener_for(self, meaning: Meaning) -> Handler:
        match meaning:
            case Purpose.OWN, Secured() as message:
                return self.senders[message].hear_own_id
            case Purpose.LOOKALIKE, Secured() as message if message in self.receivers:
                return self.receivers[message].hear_lookalike
            case Purpose.CONTAINER, Message() as container:
                return self.containers.unpackers[container].hear
            case Purpose.UNCLAIMED, Secured() as message:
                return partial(self._hear_unclaimed, message)
        return ignore

    def _hear_unclaimed(self, message: Secured, can_id: int, data: bytes, flags: int, now: float) -> None:
        if message not in self.not_received:
            self.not_received.append(message)
            text = f"the files name no real receiver; if it is for {self.role.name}, add that to `receivers`"
            self._report(Event("not_received", text, bus=message.bus, message=message.name))

    def _open_static_key(self, name: str) -> Key | None:
        if not (self.role.domains and name in self.role.all_pool_keys):
            return self._static_key(name)
        return self.membership.wallet.keyring.first(static_subject(name)) if self.membership else None

    def _follow_wallet(self) -> None:
        if self.membership and self._pool_keys:
            self.renew_static_keys(self._pool_keys, self.membership.wallet.holdings.revocations)

    def _take_static_keys(self, wanted: Callable[[Secured], bool]) -> None:
        for message, sender in self.senders.items():
            if message.key and wanted(message):
                sender.rekey(self.static.keying(message, sending=True))
        for message, receiver in self.receivers.items():
            if message.key and wanted(message):
                receiver.verifier.rekey(self.static.keying(message, sending=False))

    def _restart_counters(self, bus: str) -> None:
        """The bus's trip counter has wrapped, or a key that follows it has changed."""
        self._take_static_keys(lambda message: message.bus == bus and message.scheme == MULTIPLE)

    def _report(self, event: Event) -> None:
        if self.membership:
            self.membership.note(event)
        self._outer_report(event)

    def _failed(self, error: SecocError) -> None:
        self._report(Event("hsm_failed" if isinstance(error, HsmError) else "store_failed", str(error)))
        if isinstance(error, KeyLostError) and self.membership:
            self.membership.start_over()


def _lacking(name: str) -> Key:
    raise SecocError(f"this node has no store, and so no key {name!r}")
