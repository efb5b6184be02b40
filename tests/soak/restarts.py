"""Simulated power cuts, close together, with replays before and after each restarted ECU is in step.

The mixed vehicle, which has every carrier and algorithm, gets about half of the CPU time, and the
corpus's vehicles share the rest. A seed powers the timekeepers and a few ECUs that talk to each
other, and one in eight also the key service, which rotates keys.
"""

import gc
import os
from collections import Counter, deque
from itertools import count
from pathlib import Path

from dbc.config.load import load_vehicle
from secoc_tools.simulation.injector import Injector
from secoc_tools.simulation.wires import Controller
from secoc_tools.simulation.world import World
from tests.support import MIXED, cli

ROUNDS = 300
MESSAGES = 3
LUCKY_MAC_BITS = 31  # among so many replays, one would pass by luck
PATIENCE_S = 5
MAX_REPORTS = 5
FIXED_COST = 20  # of a restart, counted in messages


class Drive:
    def __init__(self, vehicle, seed):
        self.world = world = World(vehicle, seed)
        self.schedule, self.random = world.schedule, world.schedule.random
        world.inspect_rejections = False
        self.served = seed % 8 == 0
        usable = [
            message
            for message in vehicle.session_messages
            if message.receivers
            and message in world.sources()
            and message.layout.mac_bits > LUCKY_MAC_BITS
            and (self.served or message.layout.algorithm == "cmac")
        ]
        messages = self.random.sample(usable, min(MESSAGES, len(usable)))
        self.pairs = [(self.random.choice(message.receivers), message) for message in messages]
        homes = [domain for domain in vehicle.domains if any(m.home == domain.bus for m in messages)]
        self.timekeepers = sorted({name for domain in homes for name in domain.timekeepers[:-1]})
        talkers = {name for receiver, message in self.pairs for name in (receiver, message.sender)}
        self.ecus = sorted(talkers.union(self.timekeepers))
        self.injector, self.recent = Injector(world), deque(maxlen=8)
        for wire in world.wires.values():
            self.listen(wire, {i for m in messages for i in (m.id, m.companion_id)})

    def listen(self, wire, ids):
        record, mouth = wire.on_frame, Controller(wire, "replayer", None, None)

        def on_frame(frame):
            record(frame)
            if frame[0] in ids and self.schedule.trace[-1][1] != "replayer":
                self.recent.append((mouth, frame))

        wire.on_frame = on_frame

    def run(self):
        world = self.world
        hosts = [world.nodes[name] for name in self.ecus] + [world.service] * self.served
        writes = sum(host.hardware.store_writes for host in hosts)
        for host in hosts:
            host.start()
        for _ in range(ROUNDS):
            self.talk()
            self.cut(self.victims(hosts))
            if world.observer.violations:
                break
        if not self.served and sum(host.hardware.store_writes for host in hosts) != writes:
            world.observer.violated(7, "a store was written at a start")
        return world

    def victims(self, hosts):
        chance = self.random.random()
        if chance < 0.5:
            return hosts
        if chance < 0.6:
            return [self.world.nodes[name] for name in self.timekeepers]
        return self.random.sample(hosts, self.random.randint(1, 2))

    def cut(self, victims):
        schedule, random = self.schedule, self.random
        if self.served and random.random() < 0.05:
            self.world.service.command(lambda station: station.rotate())
            schedule.run(0.2 * random.random())
        for host in victims:
            host.stop()
            if random.random() < 0.1:  # and again, in the middle of its start
                host.hardware.steps_to_live = random.randint(1, 30)
            schedule.at(schedule.now + 0.06 * random.random() ** 2, host.start)
        if random.random() < 0.05:
            self.injector.impersonate_timekeepers(random.choice(victims).name)
        schedule.run(0.15 * random.random())
        self.replay()
        schedule.run(0.15)
        for host in victims:
            host.hardware.steps_to_live = 0
        self.replay()

    def replay(self):
        for mouth, frame in list(self.recent):
            mouth.transmit(*frame)

    def talk(self):
        """Promise 7: every message flows again."""
        world, since = self.world, self.schedule.now
        while silent := [pair for pair in self.pairs if world.observer.heard[pair] < since]:
            if self.schedule.now > since + PATIENCE_S:
                return world.observer.violated(7, f"{silent[0][0]} hears no {silent[0][1].name}")
            for _, message in silent:
                world.send(message)
            self.schedule.run(0.02 + (self.schedule.now - since) / 2)


def restarts(folder, number, first_seed=0):
    """Runs with other first seeds can share the work."""
    vehicles = {"mixed": load_vehicle(MIXED)}
    for dbc in sorted(Path(os.environ["SECOC_CORPUS"], "dbc").glob("*.dbc")):
        cli("plan", dbc, "-o", folder / dbc.stem, status=None)
        vehicles[dbc.stem] = load_vehicle(folder / dbc.stem)
    counted, delivered, broken = Counter(), 0, 0
    costs = {name: FIXED_COST + len(vehicle.secured) for name, vehicle in vehicles.items()}
    costs["mixed"] /= len(vehicles) - 1
    gc.freeze()
    gc.set_threshold(100_000)
    for seed in count(first_seed):
        name = min(vehicles, key=lambda name: counted[name] * costs[name])
        world = Drive(vehicles[name], seed).run()
        counted[name] += world.restarts
        delivered += world.observer.delivered
        if seed % 20 == 19:
            print(f"{counted.total():,} restarts so far", flush=True)
        if world.observer.violations:
            broken += 1
            print(*world.observer.trace, f"{name}, seed {seed}: {world.observer.violations}", sep="\n")
        if broken > MAX_REPORTS or counted.total() >= number:
            break
    print(
        f"{counted.total():,} restarts, {delivered:,} deliveries, {broken} broken seeds of {seed + 1 - first_seed}"
    )
    print(dict(counted))
    return not broken
