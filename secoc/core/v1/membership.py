"""Put a node's agent, or a recording's follower, on the buses."""

from collections.abc import Callable, Mapping
from typing import Any

from dbc.errors import InputError, SecocError
from dbc.message import Secured
from dbc.model import Role, Vehicle
from keymgmt.events import Event, Report
from keymgmt.session.errands import Errands
from keymgmt.session.v1.agent import Agent
from keymgmt.session.v1.follower import Follower
from keymgmt.session.v1.keyring import HeldKey, Keyring
from keymgmt.session.v1.protocol import SYNC_BYTES, Kind, kind_of
from keymgmt.store import KeyStore
from secoc.core.key_channels import KeyChannels
from secoc.core.membership import Ends
from secoc.core.port import Port
from secoc.core.verifier import CountedKey


class Membership:
    """An agent with its key channels, its syncs and its timer."""

    def __init__(
        self,
        vehicle: Vehicle,
        role: Role,
        store: KeyStore,
        ends: Ends,
        *,
        random: Callable[[int], bytes],
        report: Report,
        on_failure: Callable[[SecocError], None],
        errands: Errands,
    ) -> None:
        self._node, self._on_failure = role.name, on_failure
        self._failure = ""
        self.keyring = keyring = keyring_for(ends)
        self._channels = KeyChannels(ends.ports, ends.timers, "node", [role.name], self._receive)
        period_s = vehicle.key_service.sync_period_ms / 1000
        self.agent = Agent(role, store, keyring, period_s, self._channels, random, report, errands=errands)
        self._timer = ends.timers.timer(self._tick)
        self._timer.set(ends.timers.clock())
        hear_syncs(
            ends.ports,
            lambda frame, now: self._guarded(lambda: self.agent.sync(frame, now)) or not keyring.runs,
        )

    @property
    def ready(self) -> bool:
        return self.agent.in_step

    @property
    def settled(self) -> bool:
        return self.ready

    @property
    def cause(self) -> str:
        return self.agent.cause

    @property
    def unanswered(self) -> bool:
        return not (self.stopped or self.refused or self.agent.cause == self._failure)

    @property
    def stopped(self) -> bool:
        return self.agent.stopped

    @property
    def refused(self) -> bool:
        return self.agent.refused

    @property
    def busy(self) -> bool:
        return self._channels.sending(self._node)

    def status(self) -> dict[str, Any]:
        run = self.keyring.newest
        return {"generation": run.active, "period": run.period} if run else {}

    def note(self, event: Event) -> None:
        """Protocol 1 has no reports."""

    def keep_asking(self) -> None:
        """It always does."""

    def sleep(self) -> None:
        raise InputError("a vehicle of format 1 cannot sleep; run `secoc upgrade`")

    def wake(self) -> None:
        """It is always awake."""

    def start_over(self) -> None:
        self.agent.start_over()
        self._timer.set(self.agent.deadline)

    def _receive(self, node: str, route: int, message: bytes, now: float) -> bool:
        routine = kind_of(message) in (Kind.PROMPT, Kind.STOP)  # a node that starts often gets one of each
        return self._guarded(lambda: self.agent.receive(route, message, now)) or routine

    def _tick(self, now: float) -> None:
        self.agent.tick(now)
        self._timer.set(self.agent.deadline)

    def _guarded(self, step: Callable[[], bool]) -> bool:
        try:
            return step()
        except SecocError as error:
            self._on_failure(error)
            self.agent.cause = self._failure = str(error)
            return True
        finally:
            self._timer.set(self.agent.deadline)


def keyring_for(ends: Ends) -> Keyring:
    """One that keeps the senders' and receivers' keys current."""

    def hand_out() -> None:
        for message, sender in ends.senders.items():
            if message.group:
                held = keyring.sending(message.group)
                sender.key = _counted(ends, held, message) if held else None
        groups = {message.group for message in ends.receivers if message.group}
        held_keys = {group: keyring.receiving(group) for group in groups}
        for message, receiver in ends.receivers.items():
            if message.group:
                receiver.verifier.keys = [_counted(ends, held, message) for held in held_keys[message.group]]
                receiver.verifier.listening |= bool(held_keys[message.group])

    keyring = Keyring(hand_out)
    return keyring


def _counted(ends: Ends, held: HeldKey, message: Secured) -> CountedKey:
    counted: CountedKey | None = held.counters.get(message)
    if counted is None:
        counted = held.counters[message] = held.key, ends.plane.session_counter(held.run, message)
    return counted


def follow_recording(vehicle: Vehicle, store: KeyStore, ends: Ends) -> None:
    keyring, ports, timers = keyring_for(ends), ends.ports, ends.timers
    follower = Follower(vehicle, store, keyring)
    nodes = [role.name for role in vehicle.session_roles]
    KeyChannels(
        ports, timers, "listener", nodes, lambda node, route, message, now: follower.receive(node, message)
    )
    hear_syncs(ports, lambda frame, now: keyring.follow(frame) is not None or not keyring.runs)


def hear_syncs(ports: Mapping[str, Port], follow: Callable[[bytes, float], bool]) -> None:
    for port in ports.values():

        def receive(can_id: int, data: bytes, flags: int, now: float, port: Port = port) -> None:
            if len(data) != SYNC_BYTES or not follow(data, now):
                port.reject("sync", "bad_mac", (can_id, data, flags))

        if port.bus.key_sync_id is not None:
            port.listen(port.bus.key_sync_id, receive)
