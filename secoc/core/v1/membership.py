"""Put a node's agent, or a recording's follower, on the buses."""

from collections.abc import Callable, Mapping

from dbc.errors import SecocError
from dbc.model import Role, Vehicle
from keymgmt.events import Report
from keymgmt.session.v1.agent import Agent
from keymgmt.session.v1.follower import Follower
from keymgmt.session.v1.keyring import Keyring
from keymgmt.session.v1.protocol import SYNC_BYTES, Kind, kind_of
from keymgmt.store import KeyStore
from secoc.core.key_channels import KeyChannels
from secoc.core.port import Port
from secoc.core.timers import Timers


class Membership:
    """An agent with its key channels, its syncs and its timer."""

    def __init__(
        self,
        vehicle: Vehicle,
        role: Role,
        store: KeyStore,
        keyring: Keyring,
        ports: Mapping[str, Port],
        *,
        timers: Timers,
        random: Callable[[int], bytes],
        report: Report,
        on_failure: Callable[[SecocError], None],
    ) -> None:
        self._on_failure = on_failure
        self.channels = KeyChannels(ports, timers, "node", [role.name], self._receive)
        period_s = vehicle.key_service.sync_period_ms / 1000
        self.agent = Agent(role, store, keyring, period_s, self.channels, random, report)
        self._timer = timers.timer(self._tick)
        self._timer.set(timers.clock())
        hear_syncs(
            ports, lambda frame, now: self._guarded(lambda: self.agent.sync(frame, now)) or not keyring.runs
        )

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
            self.agent.cause = str(error)
            return True
        finally:
            self._timer.set(self.agent.deadline)


def follow_recording(
    vehicle: Vehicle, store: KeyStore, keyring: Keyring, ports: Mapping[str, Port], timers: Timers
) -> None:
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
                port.reject("sync", "bad_mac")

        if port.bus.key_sync_id is not None:
            port.listen(port.bus.key_sync_id, receive)
