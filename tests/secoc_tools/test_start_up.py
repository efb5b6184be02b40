"""How soon a vehicle of format 2 talks, and what it loses, in simulated wire time.

The bus is classic CAN at 500 kbit/s, 60% loaded, with the Hyundai DBC's 20 ECUs that have the most keys.
`pytest -s` prints the figures.
"""

from dataclasses import replace
from statistics import median

import msgspec
import pytest

from dbc.config.load import load_vehicle
from dbc.planner.traffic import frame_seconds, message_stream
from secoc_tools.simulation.wires import Controller
from secoc_tools.simulation.world import World
from tests.support import cli

LOAD = 0.6
STEP_S = 0.0005


@pytest.fixture(scope="module")
def hyundai(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hyundai")
    cli("plan", corpus / "dbc" / "hyundai_2015_ccan.dbc", "-o", folder)
    return load_vehicle(folder)


class Car:
    def __init__(self, vehicle, seed=0):
        self.world = world = World(vehicle, seed)
        self.schedule, self.random = world.schedule, world.schedule.random
        (self.wire,), (domain,) = world.wires.values(), vehicle.domains
        self.ecus = sorted(world.nodes.values(), key=lambda ecu: -len(ecu.role.sends + ecu.role.receives))[
            :20
        ]
        self.timekeepers = [world.nodes[name] for name in domain.timekeepers[:-1]]
        assert set(self.timekeepers) <= set(self.ecus)
        assert not self.wire.bus.fd
        self.messages = [message for ecu in self.ecus for message in ecu.role.sends]

    def load_with_plain_frames(self):
        """Of the ids that absent ECUs send, for a bus that is loaded before any of ours can send."""
        other = Controller(self.wire, "others", None, None)
        ids = [m.id for m in self.wire.bus.secured if m not in self.messages]

        def send():
            can_id = self.random.choice(ids)
            other.transmit(can_id, bytes(8), 0)
            gap_s = frame_seconds(self.wire.bus, can_id, 8, False) / LOAD
            self.schedule.at(self.schedule.now + self.random.uniform(0, 2 * gap_s), send)

        send()

    def load_with_own_messages(self):
        cycle_s = sum(message_stream(message).seconds(self.wire.bus) for message in self.messages) / LOAD

        def send(message):
            self.schedule.at(self.schedule.now + cycle_s, send, message)
            self.world.send(message)

        for message in self.messages:
            self.schedule.at(self.schedule.now + cycle_s * self.random.random(), send, message)

    def drive(self):
        for ecu in self.ecus:
            ecu.start()
        self.schedule.run(0.3)
        self.load_with_own_messages()
        self.schedule.run(0.3)
        return self

    def seconds_until_ready(self, *ecus):
        """Every frame that they then send, or are sent, must be delivered."""
        began = self.schedule.now
        while not all(ecu.machine.ready for ecu in ecus):
            assert self.schedule.now < began + 1
            self.schedule.run(STEP_S)
        ready_at = self.schedule.now
        running = {ecu.name for ecu in self.ecus if ecu.machine}
        names = {ecu.name for ecu in ecus}
        pairs = [
            (receiver, message)
            for message in self.messages
            for receiver in running.intersection(message.receivers)
            if message.sender in running and names & {receiver, message.sender}
        ]
        for message in dict.fromkeys(message for _, message in sorted(pairs, key=lambda pair: pair[1].id)):
            self.world.send(message)
        self.schedule.run(0.25)
        assert all(self.world.observer.heard[pair] >= ready_at for pair in pairs)
        assert self.world.observer.violations == []
        return ready_at - began

    def lost(self, ecus=None):
        return sum(ecu.events["rejected"] + ecu.events["not_sent"] for ecu in ecus or self.ecus)


@pytest.mark.parametrize("spread_s", [0, 0.02, 0.1])
@pytest.mark.slow
def test_a_cold_start_with_no_service(hyundai, spread_s):
    times = []
    for seed in range(5):
        car = Car(hyundai, seed)
        car.load_with_plain_frames()
        for ecu in car.ecus:
            car.schedule.at(spread_s * car.random.random(), ecu.start)
        while not all(ecu.machine for ecu in car.ecus):
            car.schedule.run(STEP_S)
        times.append(car.seconds_until_ready(*car.ecus))
    print(f"boots within {spread_s} s: all verify after {1000 * max(times):.1f} ms at worst")
    assert max(times) <= 0.06


@pytest.mark.slow
def test_an_ecu_restarts(hyundai):
    car, times = Car(hyundai).drive(), []
    others = [ecu for ecu in car.ecus if ecu not in car.timekeepers]
    for ecu in others:
        car.schedule.run(0.2 * car.random.random())
        ecu.stop()
        ecu.start()
        times.append(car.seconds_until_ready(ecu))
    print(f"a restart: median {1000 * median(times):.1f} ms, worst {1000 * max(times):.1f} ms")
    assert median(times) <= 0.015
    assert max(times) <= 0.12


def test_an_ecu_restarts_just_after_another(hyundai):
    car = Car(hyundai).drive()
    first, second = [ecu for ecu in car.ecus if ecu not in car.timekeepers][:2]
    first.stop()
    first.start()
    second.stop()
    car.schedule.run(0.002)
    second.start()
    seconds = car.seconds_until_ready(second)
    print(f"a restart just after another: {1000 * seconds:.1f} ms")
    assert seconds <= 0.12


@pytest.mark.parametrize("later_s", [0, 0.5, 3.15, 4])
@pytest.mark.slow
def test_the_timekeeper_dies(hyundai, later_s):
    car = Car(hyundai).drive()
    starter = next(ecu for ecu in car.ecus if ecu not in car.timekeepers)
    starter.stop()
    car.timekeepers[0].stop()
    running = [ecu for ecu in car.ecus if ecu.machine]
    car.schedule.run(later_s)
    starter.start()
    began = car.schedule.now
    while not all(in_one_run(starter, ecu) for ecu in running):
        assert car.schedule.now < began + 1
        car.schedule.run(STEP_S)
    seconds = car.schedule.now - began + car.seconds_until_ready(starter)
    print(f"{later_s} s after the timekeeper's death, a node is in after {1000 * seconds:.1f} ms")
    car.schedule.run(4)
    assert seconds <= 0.2
    assert car.lost(running) == 0


def in_one_run(one, other):
    sending = [
        domain.time.runs.sending and domain.time.runs.sending.id
        for ecu in (one, other)
        for domain in ecu.machine.membership.domains.values()
    ]
    return sending[0] and sending[0] == sending[1]


@pytest.mark.slow
def test_no_frame_is_lost_to_the_service_to_age_or_to_a_rotation(hyundai):
    car = Car(replace(hyundai, key_service=msgspec.structs.replace(hyundai.key_service, rotate_after_s=5)))
    service = car.drive().world.service
    before = [ecu.hardware.keys.holdings.keys for ecu in car.ecus]
    rotate = lambda: service.command(lambda station: station.rotate(force=True))  # noqa: E731
    for step in (service.start, service.restart, rotate, service.restart, rotate, service.stop):
        step()
        car.schedule.run(3)
    assert car.lost() == 0
    assert car.world.observer.delivered > 10_000
    assert all(ecu.hardware.keys.holdings.keys != keys for ecu, keys in zip(car.ecus, before, strict=True))
