"""Simulated ECUs, each running the product's own station, router or key service."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from dbc.errors import SecocError
from dbc.message import Message, Secured
from dbc.model import SERVICE, Bus, Role, Vehicle
from dbc.timings import STALL_S
from gateway.routing.router import Router
from gateway.routing.table import build_table
from keymgmt.events import Event
from keymgmt.hsm import KEY_BYTES, POOL_USE, Key
from secoc.core.freshness import SendError
from secoc.core.pdu import Codec
from secoc.core.port import Port
from secoc.core.session.service_station import ServiceStation
from secoc.core.station import Station
from secoc.core.timers import Timers
from secoc.core.verifier import Verified
from secoc.links.link import Frame
from secoc_tools.simulation.hardware import Hardware, PowerCut
from secoc_tools.simulation.observer import Deliveries, state_of
from secoc_tools.simulation.stage import Stage
from secoc_tools.simulation.wires import Controller

_REBOOT_S = 0.3


class Host(ABC):
    def __init__(self, stage: Stage, name: str, buses: Iterable[Bus]) -> None:
        self.stage, self.name, self.buses = stage, name, list(buses)
        self.hardware = Hardware(name, lambda: stage.schedule.now)
        self.machine: Any = None  # None while the power is off
        self.controllers: dict[str, Controller] = {}
        self.events: Counter[str] = Counter()
        self.asleep = self.retired = self.updated = False
        self.mailboxes = 0  # of each controller
        self._timers = Timers(self.hardware.clock)
        self._armed = math.inf
        self._spoiled = False
        self._frames: Counter[Controller] = Counter()  # received or sent

    @property
    def files(self) -> Vehicle:
        return self.stage.next_version if self.updated else self.stage.vehicle

    def install(self, *, updated: bool) -> None:
        """Give it one version of the files. Call this while it is off."""
        self.updated = updated
        self.buses = [self.files.buses[bus.name] for bus in self.buses]

    def start(self) -> None:
        if self.machine or self.retired:
            return
        self.stage.schedule.note(self.name, "starts")
        self._timers, self._armed, self.asleep = Timers(self.hardware.clock), math.inf, False
        self._frames.clear()
        self.controllers = {
            bus.name: Controller(self.stage.wires[bus.name], self.name, self._hear, self._report)
            for bus in self.buses
        }
        for bus in self.buses:
            controller = self.controllers[bus.name]
            controller.mailboxes = self.mailboxes
            transmit = partial(self._transmit, controller)
            controller.port = Port(bus, transmit, self._report, controller.outbox.backlog)
            controller.port.count_frames = partial(self._frames.__getitem__, controller)
        try:
            self.machine = self._boot(
                {name: controller.port for name, controller in self.controllers.items()}
            )
        except (PowerCut, SecocError):
            self.restart()
        self.run(lambda: None)

    def stop(self) -> None:
        """A power cut: nothing is saved, and what was waiting to be sent is lost."""
        self.stage.schedule.note(self.name, "loses power")
        self.stage.restarts += self.machine is not None
        self.machine, self.hardware.steps_to_live = None, 0
        for controller in self.controllers.values():
            controller.remove()

    def restart(self) -> None:
        self.stop()
        schedule = self.stage.schedule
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
            self.stage.schedule.at(self._armed, self.wake)

    def wake(self) -> None:
        if self._armed <= self.stage.schedule.now:
            self._armed = math.inf
        self.run(self._timers.run, self.stage.schedule.now)

    def suspend(self) -> None:
        """To RAM: it hears and does nothing, while its clock goes on."""
        self.asleep = True

    def resume(self) -> None:
        was_asleep, self.asleep = self.asleep, False
        if was_asleep and self.stage.schedule.now > self._timers.next + STALL_S:
            self.run(self._note_stall)
        self.wake()

    def _note_stall(self) -> None:
        if isinstance(self.machine, Station):
            self.machine.resume(self.stage.schedule.now)

    @abstractmethod
    def _boot(self, ports: dict[str, Port]) -> Any: ...

    def _state(self) -> object:
        return state_of(self.machine)

    def _transmit(self, controller: Controller, can_id: int, data: bytes, flags: int) -> None:
        self.hardware.step()
        self._frames[controller] += 1
        controller.transmit(can_id, data, flags)

    def _hear(self, controller: Controller, frame: Frame, injected: bool) -> None:
        machine = self.machine
        if controller.off or controller.removed or not machine:
            return
        self._frames[controller] += 1
        if not (injected and self.stage.inspect_rejections):
            return self.run(controller.port.receive, *frame, self.stage.schedule.now)
        before, events, delivered = self._state(), self.events.copy(), self.stage.observer.delivered
        self._spoiled = False
        self.run(controller.port.receive, *frame, self.stage.schedule.now)
        news = self.events - events
        only_rejections = news and all(kind.endswith("rejected") for kind in news)
        # One frame can end a spoiled transfer, which is a rejection, and complete a good message. A genuine
        # one that is rejected as `resync` moves its counter.
        rejected = only_rejections and delivered == self.stage.observer.delivered and not self._spoiled
        if rejected and self.machine is machine and self._state() != before:
            self.stage.observer.violated(4, f"a frame that {self.name} rejected changed its state")

    def _report(self, event: Event) -> None:
        self.events[event.kind] += 1
        self._spoiled |= event.reason in ("bad_transfer", "resync")
        self.stage.schedule.note(self.name, event)


class NodeHost(Host):
    machine: Station | None

    def __init__(self, stage: Stage, role: Role) -> None:
        super().__init__(stage, role.name, role.buses)
        self.role, self.ledger = role, Deliveries()
        self.router: Router | None = None
        self.random: Callable[[int], bytes] = stage.schedule.random.randbytes
        self.revoked_in = math.inf  # the number of the revocation that has shut this device out

    def install(self, *, updated: bool) -> None:
        super().install(updated=updated)
        self.role = self.files.roles[self.name]

    def own(self, message: Message) -> Message:
        """What its files have in that message's place."""
        messages = self.files.buses[message.bus].messages
        return messages.get(message.name) or self.files.buses[message.bus].in_place_of(message) or message

    def stop(self) -> None:
        super().stop()
        self.hardware.counters.trouble = None

    def send(self, message: Message, data: bytes) -> None:
        def send(station: Station) -> None:
            self.stage.observer.offered(message, data)
            with suppress(SendError):
                if isinstance(message, Secured):
                    station.senders[message].send(message.id, data, message.flags, self.stage.schedule.now)
                else:
                    station.port_of(message).transmit(message.id, data, message.flags)

        self.run(send, self.machine)

    def _boot(self, ports: dict[str, Port]) -> Station:
        vehicle, hardware = self.files, self.hardware
        station = Station(
            vehicle,
            self.role,
            ports,
            self._timers,
            static_key=hardware.keys.static,
            counters=hardware.counters,
            deliver=self._deliver,
            report=self._report,
        )
        station.join(hardware.keys, self.random)
        for message, sender in station.senders.items():
            sender.codec = _WatchedCodec(message, self)
        if self.name == vehicle.gateway.node:
            self.router = Router(hardware.clock)
            self.router.load(build_table(vehicle.routes + vehicle.time_routes), station)
        for port in ports.values():
            for message in port.bus.secured:
                for can_id in (message.id, message.id ^ message.free_bits):
                    if port.bus.listed(can_id) not in port.handlers:
                        self.stage.observer.violated(
                            5, f"{self.name} would take {message.name} as a plain frame"
                        )
        return station

    def _deliver(
        self, message: Secured, payload: Verified | None, can_id: int, data: bytes, flags: int, now: float
    ) -> None:
        observer, membership = self.stage.observer, self.machine and self.machine.membership
        observer.received(self.name, self.ledger, message, payload)
        if payload is not None and membership:
            observer.timely(self.name, message, payload)
            observer.believed(self.name, membership.wallet.holdings.revocations, message, payload)
        if self.router:
            if payload is not None and message in observer.maps.sources:
                observer.maps.note_verified(message, payload, now)
            self.router.deliver(message, payload, can_id, data, flags, now)

    def _transmit(self, controller: Controller, can_id: int, data: bytes, flags: int) -> None:
        super()._transmit(controller, can_id, data, flags)
        message = controller.port.bus.message_at(can_id) if self.router else None
        if message and message.container and not isinstance(message, Secured):
            for place, pdu in message.container.split(data):
                slot = message.container.slot_at.get(place)
                member = controller.port.bus.messages[slot.name] if slot else None
                if member and not isinstance(member, Secured) and self.stage.observer.is_routed(member):
                    self.stage.observer.arrived(self.name, member, pdu)
            message = message if self.stage.observer.is_routed(message) else None
        if message and not isinstance(message, Secured) and not controller.port.bus.security_use(can_id):
            self.stage.observer.arrived(self.name, message, data)


class _WatchedCodec(Codec):
    def __init__(self, message: Secured, host: NodeHost) -> None:
        super().__init__(message.layout)
        self._message, self._host = message, host

    def seal(self, key: Key, payload: bytes, freshness: int, can_id: int = 0) -> tuple[bytes, bytes]:
        sealed = super().seal(key, payload, freshness, can_id)
        self._host.stage.observer.sealed(self._message, key, payload, freshness, self._host.revoked_in)
        return sealed


class ServiceHost(Host):
    machine: ServiceStation | None

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage, SERVICE, (bus for bus in stage.vehicle.buses.values() if bus.key_ids))
        self.keys_left = math.inf  # finite while the entropy source is stalled

    def command(self, command: Callable[[ServiceStation], object]) -> None:
        def run(station: ServiceStation) -> None:
            with suppress(SecocError):
                command(station)

        self.run(run, self.machine)

    def _boot(self, ports: dict[str, Port]) -> ServiceStation:
        random = self.stage.schedule.random.randbytes
        return ServiceStation(
            self.files,
            self.hardware.keys,
            ports,
            self._timers,
            draw=self.draw,
            random=random,
            report=self._report,
        )

    def draw(self, count: int) -> list[Key] | None:
        if count > self.keys_left:
            return None
        self.keys_left -= count
        random = self.stage.schedule.random.randbytes
        return [self.hardware.import_key(random(KEY_BYTES), POOL_USE) for _ in range(count)]
