"""What goes wrong in a seed, at random times and to random ECUs."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from secoc.core.session.service_station import ServiceStation
from secoc_tools.simulation.hosts import Host, NodeHost
from secoc_tools.simulation.injector import TRICKS, Injector
from secoc_tools.simulation.insider import Insider
from secoc_tools.simulation.world import World

_FAULTS_PER_S = 4.0
_INJECTIONS_PER_S = 8.0
_WEIGHTS = {
    "restart": 7,
    "cut_mid_step": 5,
    "restart_service": 1,
    "restart_into_ambush": 1.5,
    "second_run": 1.5,
    "loss": 2,
    "duplication": 1,
    "delay": 2,
    "bus_off": 1,
    "partition": 1,
    "suspend": 1.5,
    "mailboxes": 1,
    "hsm_failure": 1,
    "hsm_reset": 0.5,
    "entropy_stall": 0.5,
    "disk_full": 1,
    "rotation": 2,
    "replacement": 0.5,
    "edit": 1,
}
_SESSION_WEIGHTS = {
    "absent_timekeeper": 1.5,
    "deaf_timekeeper": 1,
    "revoked_but_running": 0.7,
    "forged_sync": 1.5,
    "forged_sync_unheard": 1,
    "cut_in_write": 1.5,
    "update": 4,
    "update_service": 1.5,
    "finish_update": 0.5,
}


class Faults:
    def __init__(self, world: World, seconds: float) -> None:
        self.counts: Counter[str] = Counter()
        self._world, self._random = world, world.schedule.random
        self._injector = Injector(world)
        self._insiders = [Insider(world, domain) for domain in world.vehicle.domains]
        self._twinned: list[NodeHost] = []
        self._nodes = [host for host in world.nodes.values() if host.role.sends or host.role.receives]
        weights = _WEIGHTS | _SESSION_WEIGHTS if world.vehicle.domains else _WEIGHTS
        weights = weights | {"static_rotation": 1} if world.vehicle.pool_keys else weights
        for _ in range(round(seconds * _FAULTS_PER_S) if self._nodes else 0):
            kind = self._random.choices(list(weights), list(weights.values()))[0]
            world.schedule.at(seconds * self._random.random(), self._strike, kind, getattr(self, f"_{kind}"))
        for _ in range(round(seconds * _INJECTIONS_PER_S)):
            trick = self._random.choice(TRICKS)
            world.schedule.at(
                seconds * self._random.random(), self._strike, trick, self._injector.play, trick
            )

    def end(self) -> None:
        world = self._world
        for twin in world.twins:
            twin.stop()
        world.service.keys_left = math.inf
        for wire in world.wires.values():
            wire.repeat = 0
        for host in world.hosts:
            hardware = host.hardware
            hardware.hsm_failing, hardware.disk_full, hardware.steps_to_live = False, False, 0
            hardware.cut_in_write = 0
            self._wake(host)
        self._supervise()

    def _supervise(self) -> None:
        """Of two live runs either may lose, and then it exits and is started again."""
        for host in self._twinned:
            if host.machine and host.machine.membership and host.machine.membership.stopped:
                host.restart()
        self._world.load_shes()
        self._world.schedule.at(self._world.schedule.now + 0.5, self._supervise)

    def _strike(self, kind: str, action: Callable[..., object], *arguments: Any) -> None:
        self.counts[kind] += 1
        self._world.schedule.note("fault", kind)
        action(*arguments)

    def _for_a_while(self, subject: object, name: str, value: object, longest_s: float = 4.5) -> None:
        normal = math.inf if name == "keys_left" else type(value)()
        setattr(subject, name, value)
        self._later(longest_s, setattr, subject, name, normal)

    def _later(self, longest_s: float, action: Callable[..., object], *arguments: Any) -> None:
        schedule = self._world.schedule
        schedule.at(schedule.now + longest_s * self._random.random() ** 2, action, *arguments)

    def _node(self) -> NodeHost:
        return self._random.choice(self._nodes)

    def _host(self) -> Host:
        service = [self._world.service] if self._world.vehicle.has_key_service else []
        return self._random.choice([*self._nodes, *service])

    def _disturb(self, name: str, value: object) -> None:
        if controllers := list(self._host().controllers.values()):
            self._for_a_while(self._random.choice(controllers), name, value)

    def _restart(self) -> None:
        self._node().restart()

    def _cut_mid_step(self) -> None:
        """At one of its next transmissions, key operations or writes; often during a join."""
        host = self._host()
        if self._random.random() < 0.5:
            host.restart()
        host.hardware.steps_to_live = self._random.randint(1, 40)

    def _restart_service(self) -> None:
        if self._world.vehicle.has_key_service:
            self._world.service.stop()
            self._later(5, self._world.service.start)

    def _restart_into_ambush(self) -> None:
        host, schedule = self._node(), self._world.schedule
        host.stop()
        host.start()
        self._injector.impersonate_timekeepers(host.name)
        self._injector.impersonate_service(host.name, 0.3)
        for controller in host.controllers.values():
            controller.side = 1
            schedule.at(schedule.now + 0.3, setattr, controller, "side", 0)

    def _second_run(self) -> None:
        """A copy of the store starts elsewhere, and the first run never hears that it is superseded."""
        first = self._node()
        if first.machine and not first.role.static_keys:  # copied counters are beyond any protocol
            self._succeed(first).start()

    def _succeed(self, first: NodeHost) -> NodeHost:
        """Another ECU with a copy of its store takes its place, while it runs on unaware."""
        world = self._world
        second = world.make_host(world, first.role)
        second.install(updated=first.updated)
        second.hardware.keys.contents, second.ledger = first.hardware.keys.contents, first.ledger.copy()
        for controller in first.controllers.values():
            controller.deaf_to = set(controller.wire.bus.key_ids.get(first.name, ()))
            self._later(6, setattr, controller, "deaf_to", set())
        world.nodes[first.name] = self._nodes[self._nodes.index(first)] = second
        world.twins.append(first)
        self._twinned.append(second)
        first.retired = True
        return second

    def _loss(self) -> None:
        self._disturb("loss", self._random.choice((0.02, 0.2, 0.9)))

    def _delay(self) -> None:
        self._disturb("delay", self._random.choice((0.05, 0.5)))

    def _bus_off(self) -> None:
        if controllers := list(self._host().controllers.values()):
            controller = self._random.choice(controllers)
            controller.off = True
            controller.abort()
            self._later(4.5, controller.recover)

    def _edit(self) -> None:
        """A static sync gets another data id, as when its id moves, or a key of its own."""
        vehicle = self._world.vehicle
        buses = [bus for bus in vehicle.buses.values() if bus.sync and bus.sync.key not in vehicle.pool_keys]
        if buses:
            bus = self._random.choice(buses)
            assert bus.sync
            edits = self.counts["edit"]
            moved = replace(bus.sync, data_id=0xFFFF - edits)
            rekeyed = replace(bus.sync, key=f"sync key {edits}")
            self._world.edit(replace(bus, sync=self._random.choice((moved, rekeyed))))

    def _duplication(self) -> None:
        self._for_a_while(self._random.choice(list(self._world.wires.values())), "repeat", 0.1)

    def _partition(self) -> None:
        controllers = self._random.choice(list(self._world.wires.values())).controllers
        apart = [each for each in controllers if not each.hostile and self._random.random() < 0.5]
        heals_at = self._world.schedule.now + 5 * self._random.random() ** 2
        for controller in apart:
            controller.side = 2
            self._world.schedule.at(heals_at, setattr, controller, "side", 0)

    def _suspend(self) -> None:
        host = self._host()
        host.suspend()
        self._later(6, self._wake, host)

    def _wake(self, host: Host) -> None:
        for controller in host.controllers.values():
            controller.heal()
        host.resume()
        host.start()

    def _mailboxes(self) -> None:
        """From now on, its controllers send by id."""
        host = self._host()
        host.mailboxes = self._random.choice((3, 5, 32))
        for controller in host.controllers.values():
            controller.mailboxes = host.mailboxes

    def _hsm_failure(self) -> None:
        self._for_a_while(self._host().hardware, "hsm_failing", True, 2)

    def _hsm_reset(self) -> None:
        self._host().hardware.hsm_resets += 1

    def _entropy_stall(self) -> None:
        self._for_a_while(self._world.service, "keys_left", self._random.randrange(12))

    def _disk_full(self) -> None:
        self._for_a_while(self._host().hardware, "disk_full", True)

    def _rotation(self) -> None:
        self._world.service.command(lambda station: station.rotate())

    def _static_rotation(self) -> None:
        self._world.service.command(lambda station: station.rotate(static=True))
        self._later(3, self._world.load_shes)

    def _replacement(self) -> None:
        """An ECU is swapped, which revokes the old one."""
        host = self._node()

        def swap(station: ServiceStation) -> None:
            host.stop()
            host.hardware.disk_full = False
            host.hardware.cut_in_write = 0
            self._later(1, host.start)
            self._world.give_device_key(host)
            station.expel(host.name)

        if host.role.has_session_keys:
            self._world.service.command(swap)

    def _timekeeper(self) -> NodeHost:
        names = [name for domain in self._world.vehicle.domains for name in domain.timekeepers[:-1]]
        return self._world.nodes[self._random.choice(names)] if names else self._node()

    def _absent_timekeeper(self) -> None:
        host = self._timekeeper()
        host.stop()
        self._later(6, host.start)

    def _deaf_timekeeper(self) -> None:
        for controller in self._timekeeper().controllers.values():
            self._for_a_while(controller, "loss", 1.0)

    def _revoked_but_running(self) -> None:
        """An ECU is replaced, and the old one goes on sending and keeping time under its old keys."""
        world = self._world
        old = self._timekeeper() if self._random.random() < 0.5 else self._node()

        def swap(station: ServiceStation) -> None:
            new = self._succeed(old)
            self._later(1, new.start)
            world.give_device_key(new)
            old.revoked_in = len(world.service.hardware.keys.ledger.chain)
            station.expel(old.name)

        if old.machine and old.role.domains and not old.role.static_keys:
            world.service.command(swap)

    def _forged_sync(self) -> None:
        periods = self._random.choice((1, 2, 3, 100, 4000))
        self._random.choice(self._insiders).attack(self._node(), periods, timekeeper_hears=True)

    def _forged_sync_unheard(self) -> None:
        """An unheard step of only one or two periods is the gap that docs/proofs.md describes."""
        self._random.choice(self._insiders).attack(self._node(), 100, timekeeper_hears=False)

    def _cut_in_write(self) -> None:
        """During a rotation, just before or just after a new store is in place."""
        self._rotation()
        self._host().hardware.cut_in_write = self._random.randint(1, 2)

    def _update(self) -> None:
        """Or a rollback, if it has been updated."""
        host = self._node()
        self._world.update(host, updated=not host.updated)

    def _update_service(self) -> None:
        service = self._world.service
        self._world.update(service, updated=not service.updated)
        if self._random.random() < 0.3:
            service.hardware.cut_in_write = self._random.randint(1, 2)

    def _finish_update(self) -> None:
        self._world.finish_update(force=True)
