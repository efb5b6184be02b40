"""Simulated ECUs, each running the product's own station, router or key service."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from dbc.errors import SecocError
from dbc.model import Bus, Message, Role, Secured
from gateway.routing.router import Router
from keymgmt.events import Event
from keymgmt.hsm import KEY_BYTES, POOL_USE, Key
from keymgmt.store import SERVICE
from secoc.core.freshness import SendError
from secoc.core.pdu import Codec
from secoc.core.port import Handler, Port
from secoc.core.service_station import ServiceStation
from secoc.core.station import Station
from secoc.core.timers import Timers
from secoc.links.link import Frame
from secoc_tools.simulation.hardware import Hardware, PowerCut
from secoc_tools.simulation.observer import Ledger, state_of
from secoc_tools.simulation.wires import Controller

if TYPE_CHECKING:
    from secoc_tools.simulation.world import World

_REBOOT_S = 0.3


class Host(ABC):
    def __init__(self, world: World, name: str, buses: Iterable[Bus]) -> None:
        self.world, self.name, self.buses = world, name, list(buses)
        self.hardware = Hardware(name, lambda: world.schedule.now)
        self.machine: Any = None  # None while the power is off
        self.controllers: dict[str, Controller] = {}
        self.events: Counter[str] = Counter()
        self.asleep = self.retired = False
        self._timers = Timers(self.hardware.clock)
        self._armed = math.inf
        self._reason: str | None = None

    def start(self) -> None:
        if self.machine or self.retired:
            return
        self.world.schedule.note(self.name, "starts")
        self._timers, self._armed, self.asleep = Timers(self.hardware.clock), math.inf, False
        self.controllers = {
            bus.name: Controller(self.world.wires[bus.name], self.name, self._hear, self._report)
            for bus in self.buses
        }
        for controller in self.controllers.values():
            controller.port.transmit = partial(self._transmit, controller)
        try:
            self.machine = self._boot(
                {name: controller.port for name, controller in self.controllers.items()}
            )
        except (PowerCut, SecocError):
            self.restart()
        self.run(lambda: None)

    def stop(self) -> None:
        """A power cut: nothing is saved, and what was waiting to be sent is lost."""
        self.world.schedule.note(self.name, "loses power")
        self.world.restarts += self.machine is not None
        self.machine, self.hardware.steps_to_live = None, 0
        for controller in self.controllers.values():
            controller.remove()

    def restart(self) -> None:
        self.stop()
        schedule = self.world.schedule
        schedule.at(schedule.now + _REBOOT_S * schedule.random.random() ** 2, self.start)

    def run(self, work: Callable[..., object], *arguments: Any) -> None:
        if self.machine is None or self.asleep:
            return
        try:
            work(*arguments)
        except PowerCut:
            return self.restart()
        if self._timers.next < self._armed:
            self._armed = self._timers.next
            self.world.schedule.at(self._armed, self.wake)

    def wake(self) -> None:
        if self._armed <= self.world.schedule.now:
            self._armed = math.inf
        self.run(self._timers.run, self.world.schedule.now)

    @abstractmethod
    def _boot(self, ports: dict[str, Port]) -> Any: ...

    def _transmit(self, controller: Controller, can_id: int, data: bytes, flags: int) -> None:
        self.hardware.step()
        controller.transmit(can_id, data, flags)

    def _hear(self, controller: Controller, frame: Frame, injected: bool) -> None:
        machine = self.machine
        if controller.off or controller.removed or not machine:
            return
        if not (injected and self.world.inspect_rejections):
            return self.run(controller.port.receive, *frame, self.world.schedule.now)
        before, events, delivered = state_of(machine), self.events.copy(), self.world.observer.delivered
        self.run(controller.port.receive, *frame, self.world.schedule.now)
        news = self.events - events
        rejected = news and all(kind.endswith("rejected") for kind in news)
        # One frame can end a spoiled transfer, which is a rejection, and be a good message itself.
        rejected = rejected and delivered == self.world.observer.delivered and self._reason != "bad_transfer"
        if rejected and self.machine is machine and state_of(machine) != before:
            self.world.observer.violated(4, f"a frame that {self.name} rejected changed its state")

    def _report(self, event: Event) -> None:
        self.events[event.kind] += 1
        self._reason = event.reason
        self.world.schedule.note(self.name, event)


class NodeHost(Host):
    machine: Station | None

    def __init__(self, world: World, role: Role) -> None:
        super().__init__(world, role.name, role.buses)
        self.role, self.ledger = role, Ledger()
        self.router: Router | None = None

    def stop(self) -> None:
        super().stop()
        self.ledger.forgive_since(self.hardware.counters.checkpoint_at)

    def send(self, message: Message, data: bytes) -> None:
        def send(station: Station) -> None:
            with suppress(SendError):
                if isinstance(message, Secured):
                    station.senders[message].send(message.id, data, message.flags, self.world.schedule.now)
                else:
                    station.ports[message.bus].transmit(message.id, data, message.flags)

        self.run(send, self.machine)

    def _boot(self, ports: dict[str, Port]) -> Station:
        vehicle, hardware = self.world.vehicle, self.hardware
        station = Station(
            vehicle,
            self.role,
            ports,
            self._timers,
            hardware.keys.static,
            hardware.counters,
            lambda *_: None,
            self._report,
        )
        station.join(hardware.keys, self.world.schedule.random.randbytes)
        for message, sender in station.senders.items():
            sender.codec = _WatchedCodec(message, self.world)
        if self.name == vehicle.gateway.node:
            self.router = Router(station, hardware.clock)
            self.router.load(vehicle.routes)
        for message, receiver in station.receivers.items():
            receiver.on_verified = self._watched(message, receiver.on_verified, verified=True)
            receiver.on_unverified = self._watched(message, receiver.on_unverified, verified=False)
        for port in ports.values():
            for message in port.bus.secured:
                if message.id not in port.handlers:
                    self.world.observer.violated(5, f"{self.name} would take {message.name} as a plain frame")
        return station

    def _watched(self, message: Secured, onward: Handler, *, verified: bool) -> Handler:
        def deliver(can_id: int, data: bytes, flags: int, now: float) -> None:
            self.world.observer.received(self.name, self.ledger, message, data, verified)
            onward(can_id, data, flags, now)

        return deliver


class _WatchedCodec(Codec):
    def __init__(self, message: Secured, world: World) -> None:
        super().__init__(message.layout)
        self._message, self._observer = message, world.observer

    def seal(self, key: Key, payload: bytes, freshness: int) -> tuple[bytes, bytes]:
        sealed = super().seal(key, payload, freshness)
        self._observer.sealed(self._message, key, payload, freshness)
        return sealed


class ServiceHost(Host):
    machine: ServiceStation | None

    def __init__(self, world: World) -> None:
        super().__init__(world, SERVICE, (bus for bus in world.vehicle.buses.values() if bus.key_ids))
        self.keys_left = math.inf  # finite while the entropy source is stalled

    def command(self, command: Callable[[Any], object]) -> None:
        def run(station: ServiceStation) -> None:
            if station.service:
                station.wake()
                with suppress(SecocError):
                    command(station.service)

        self.run(run, self.machine)

    def _boot(self, ports: dict[str, Port]) -> ServiceStation:
        random = self.world.schedule.random.randbytes
        return ServiceStation(
            self.world.vehicle, self.hardware.keys, ports, self._timers, self._draw, random, self._report
        )

    def _draw(self, count: int) -> list[Key] | None:
        if count > self.keys_left:
            return None
        self.keys_left -= count
        random = self.world.schedule.random.randbytes
        return [self.hardware.import_key(random(KEY_BYTES), POOL_USE) for _ in range(count)]
