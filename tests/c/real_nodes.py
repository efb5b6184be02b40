"""Hyundai's ESC and Ford's ABS_ESC on the model of a chip, with the traffic that each sends and receives."""

from collections import Counter
from functools import partial

from dbc.config.load import load_vehicle
from dbc.message import Secured
from secoc_tools.simulation.hosts import NodeHost
from secoc_tools.simulation.world import World
from tests.c.chip import ChipHost
from tests.support import cli

REAL_NODES = {"ESC": "hyundai_2015_ccan.dbc", "ABS_ESC": "ford_lincoln_base_pt.dbc"}
_SLOWEST_CYCLE_MS = 100


def planned(corpus, folder, name):
    cli("plan", corpus / "dbc" / REAL_NODES[name], "-o", folder, status=None)
    return load_vehicle(folder)


class Drive:
    """The node, those who send to it, one who hears each of its messages, the timekeepers and the service.

    Messages come at their cycle times, each from one sender, and those with none every 100 ms.
    """

    def __init__(self, vehicle, name, seed=0, *, only_timekeepers=False, **chip):
        def make_host(stage, role):
            return ChipHost(stage, role, **chip) if role.name == name else NodeHost(stage, role)

        self.world = world = World(vehicle, seed, make_host)
        world.inspect_rejections = False
        self.node, role = world.nodes[name], vehicle.role(name)
        self.timekeepers = [world.nodes[each] for each in role.domains[0].timekeepers[:-1]]
        self.ends = {message: (name, message.receivers[0]) for message in role.sends if message.receivers}
        self.ends |= {
            message: (next(each for each in message.senders if each != name), name)
            for message in role.receives
            if message not in role.sends
        }
        if only_timekeepers:
            few = {name, *(host.name for host in self.timekeepers)}
            self.ends = {message: ends for message, ends in self.ends.items() if few.issuperset(ends)}
        self.offered, self.arrivals, self._sending = Counter(), {message: [] for message in self.ends}, True
        self.running = {each for pair in self.ends.values() for each in pair} | {
            h.name for h in self.timekeepers
        }
        world.observer.received = partial(self._note_arrival, world.observer.received)
        for each in sorted(self.running):
            world.nodes[each].start()
        world.service.start()
        self.wait(3)
        for message in self.ends:
            world.schedule.at(
                world.schedule.now + self.cycle_s(message) * world.schedule.random.random(),
                self._cycle,
                message,
            )
        self.wait(1)

    def cycle_s(self, message):
        return (message.cycle_ms or _SLOWEST_CYCLE_MS) / 1000

    def wait(self, seconds):
        self.world.schedule.run(seconds)

    def begin_counting(self):
        self._pause()
        self.node.task_blocks.clear()
        self.node.machine.longest_call = 0
        self.offered.clear()
        for times in self.arrivals.values():
            times.clear()
        self.wait(0.3)

    def lost(self, but_for=""):
        self._pause()
        counted = (message for message, ends in self.ends.items() if but_for not in ends)
        return sum(self.offered[message] - len(self.arrivals[message]) for message in counted)

    def outage_s(self):
        """The longest that a message of 100 ms or less was overdue."""
        quick = {message: times for message, times in self.arrivals.items() if self.cycle_s(message) <= 0.1}
        return max(
            later - earlier - self.cycle_s(message)
            for message, times in quick.items()
            for earlier, later in zip(times, [*times[1:], self.world.schedule.now], strict=True)
        )

    def _pause(self):
        self._sending = False
        self.wait(0.04)
        self._sending = True

    def _cycle(self, message):
        schedule = self.world.schedule
        schedule.at(schedule.now + self.cycle_s(message), self._cycle, message)
        sender = self.world.nodes[self.ends[message][0]]
        if self._sending and sender.machine and not sender.retired:
            self.offered[message] += 1
            sender.send(message, self.world.next_payload(message))

    def _note_arrival(self, received, name, ledger, message, payload):
        if isinstance(message, Secured) and payload is not None and self.ends.get(message, "  ")[1] == name:
            self.arrivals[message].append(self.world.schedule.now)
        received(name, ledger, message, payload)


def rotation(drive):
    """Returns the AES blocks of the longest call, and the frames lost."""
    drive.begin_counting()
    drive.world.service.command(lambda station: station.rotate(force=True))
    drive.wait(1)
    while (
        drive.world.service.machine.service.rotating
        or drive.node.name in drive.world.service.machine.service.pending()
    ):
        drive.wait(1)
    return drive.node.machine.longest_call, drive.lost()


def revocation(drive):
    """Of the ECU that shares most of the node's keys, among those that neither send to it nor keep time."""
    world, role = drive.world, drive.node.role
    idle = (other for other in world.vehicle.session_roles if other.name not in drive.running)
    name = max(
        idle, key=lambda other: len({*role.sends, *role.receives} & {*other.sends, *other.receives})
    ).name
    drive.begin_counting()
    world.service.hardware.keys.revoke(name)
    world.service.command(lambda station: station.expel(name))
    drive.wait(4)
    return drive.outage_s()


def timekeeper_reset(drive):
    """Returns the AES blocks of the longest task before and after, and the frames lost by other senders."""
    drive.begin_counting()
    drive.wait(2)
    usual = max(drive.node.task_blocks[10:])
    drive.begin_counting()
    keeper = next(
        host for host in drive.timekeepers if host.machine.membership.status()["time"].popitem()[1]["keeping"]
    )
    keeper.stop()
    keeper.start()
    drive.wait(4.5)
    return usual, max(drive.node.task_blocks), drive.lost(but_for=keeper.name)
