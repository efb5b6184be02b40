"""Put the key service on the buses. Like a node's station, it does no I/O."""

from collections.abc import Callable, Mapping
from typing import Any

from dbc.errors import SecocError
from dbc.model import Vehicle
from keymgmt.events import Event, Report
from keymgmt.hsm import HsmError, Key, KeyLostError
from keymgmt.session.channels import Enrol, is_enrolment
from keymgmt.session.v1.service import Service
from keymgmt.store import KeyStore
from secoc.core.key_channels import KeyChannels
from secoc.core.port import Port
from secoc.core.timers import Timers
from secoc.core.v1.membership import hear_syncs

_POLL_S = 0.02
_RETRY_S = 0.1


class ServiceStation:
    """`service` is None until `draw` has given its first keys, and again after the HSM has lost them."""

    def __init__(
        self,
        vehicle: Vehicle,
        store: KeyStore,
        ports: Mapping[str, Port],
        timers: Timers,
        *,
        draw: Callable[[int], list[Key] | None],
        random: Callable[[int], bytes],
        report: Report,
        enrol: Enrol | None = None,
    ) -> None:
        self._vehicle, self._store, self._ports, self._timers = vehicle, store, ports, timers
        self._draw, self._random, self._report = draw, random, report
        self.service: Service | None = None
        self._enrol = enrol
        nodes = [role.name for role in vehicle.session_roles]
        self._channels = KeyChannels(ports, timers, "service", nodes, self._receive)
        hear_syncs(ports, self._overhear)
        self._timer = timers.timer(self._tick)
        self.wake()

    def status(self) -> dict[str, Any]:
        state = self.service.status(self._timers.clock()) if self.service else {}
        return state | {"serving": self.service is not None}

    def rotate(self, *, force: bool = False) -> None:
        """Under this protocol no rotation waits long for a node, so none needs `force`."""
        if self.service is None:
            raise SecocError("the key service is still waiting for keys; see `secoc keys status`")
        self.service.rotate()
        self.wake()

    def expel(self, node: str) -> None:
        if self.service:  # one that has no keys yet has none to void
            self.service.expel(node)
            self.wake()

    def wake(self) -> None:
        """Call after a command to the service."""
        self._timer.set(self._timers.clock())

    def _tick(self, now: float) -> None:
        if self.service is None and (keys := self._draw(1 + len(self._vehicle.groups))):
            self.service = Service(
                self._vehicle,
                self._store,
                keys,
                draw=self._draw,
                channels=self._channels,
                broadcast=self._broadcast,
                random=self._random,
                report=self._report,
                now=now,
            )
            self._report(Event("service_started", f"{len(self._vehicle.groups)} key groups"))
        if self.service is None:
            return self._timer.set(now + _POLL_S)
        try:
            self.service.tick(now)
            self._timer.set(self.service.deadline)
        except HsmError as error:
            self._failed(error, now)

    def _receive(self, node: str, route: int, message: bytes, now: float) -> bool:
        if self.service is None:
            return True
        try:
            if is_enrolment(message) and self._enrol:
                if answer := self._enrol(node, message, now):
                    self._channels.send(node, route, answer)
                return True
            used = self.service.receive(node, route, message, now)
        except SecocError as error:
            self._failed(error, now)
            return True
        self._timer.set(self.service.deadline)
        return used

    def _overhear(self, frame: bytes, now: float) -> bool:
        try:
            if self.service:
                self.service.overhear(frame)
        except HsmError as error:
            self._failed(error, now)
        return False

    def _broadcast(self, frame: bytes) -> None:
        for port in self._ports.values():
            if port.bus.key_sync_id is not None:
                port.transmit(port.bus.key_sync_id, frame, 0)

    def _failed(self, error: SecocError, now: float) -> None:
        self._report(Event("hsm_failed" if isinstance(error, HsmError) else "store_failed", str(error)))
        if isinstance(error, KeyLostError) and self.service:
            self._report(Event("keys_lost", "the service starts over"))
            self.service.close()
            self.service = None
        self._timer.set(now + _RETRY_S)
