import pytest

from dbc.config.load import SAMPLE_TRUCK, load_vehicle
from dbc.errors import InputError
from dbc.frames import EXTENDED, FD_FLAGS
from gateway.routing.table import build_table
from secoc_tools.simulation.wires import Controller
from secoc_tools.simulation.world import World
from tests.support import flipped


class Truck(World):
    def __init__(self):
        super().__init__(load_vehicle(SAMPLE_TRUCK))
        self.start()
        self.schedule.run(1.5)
        self.gateway = self.nodes["Gateway"]
        self.taps = {name: Controller(wire, "tap", None, None) for name, wire in self.wires.items()}
        self.crossed = []
        for name, wire in self.wires.items():
            wire.on_frame = lambda frame, name=name: self._note(name, frame)

    def _note(self, bus, frame):
        self.last = (
            frame if self.schedule.trace[-1][1] in ("Brake", "Engine") else getattr(self, "last", None)
        )
        ids = self.vehicle.buses[bus]
        own = {*ids.key_ids.get("Gateway", ()), *ids.time_ids.values()}
        if self.schedule.trace[-1][1] == "Gateway" and frame[0] not in own:
            self.crossed.append((bus, *frame))

    def inject(self, bus, *frames, gap_s=0.002):
        for frame in frames:
            self.taps[bus].transmit(*frame)
            self.schedule.run(gap_s)

    def say(self, bus, name, seconds=0.01):
        self.send(self.vehicle.buses[bus].messages[name])
        self.schedule.run(seconds)

    def heard(self, node, bus, name):
        return self.nodes[node].machine.receivers[self.vehicle.buses[bus].messages[name]].verifier


@pytest.fixture
def truck():
    return Truck()


def test_each_action(truck):
    truck.say("chassis", "VehicleSpeed")
    truck.say("powertrain", "FuelStatus")
    forwarded = truck.last[1]
    truck.say("body", "TrailerLights")
    truck.say("trailer", "TrailerLoad")
    assert [(bus, can_id, len(data), flags) for bus, can_id, data, flags in truck.crossed] == [
        ("body", 0x140, 2, 0),
        ("body", 0x141, 8, 0),
        ("body", 0x340, 3, 0),
        ("body", 0x341, 8, 0),
        ("trailer", 0x110, 1, 0),
        ("chassis", 0x300, 12, FD_FLAGS),
    ]
    assert truck.crossed[3][2] == forwarded
    ends = (
        ("Doors", "body", "VehicleSpeed"),
        ("Dashboard", "body", "FuelStatus"),
        ("Brake", "chassis", "TrailerLoad"),
    )
    assert [truck.heard(*end).verified for end in ends] == [1, 1, 1]


def test_of_every_id_only_the_routed_ones_cross(truck):
    ids = [*range(0x800), *(EXTENDED | n for n in (0x100, 0x7E0, 0x7E8, 0x7E0 << 18, 0x18140000, 0x18140001))]
    crossed = {}
    for bus in truck.wires:
        truck.crossed.clear()
        truck.inject(bus, *((can_id, bytes(2), 0) for can_id in ids), gap_s=0.001)
        crossed[bus] = {frame[:2] for frame in truck.crossed}
    assert crossed == {
        "powertrain": {("body", 0x340), ("body", 0x341), *(("body", n) for n in range(0x7E8, 0x7F0))},
        "chassis": set(),
        "body": {("powertrain", n) for n in range(0x7E0, 0x7E8)},
        "trailer": {("chassis", 0x300)},
    }


def test_junk_does_not_use_up_a_rate_limit_and_genuine_excess_is_dropped(truck):
    for _ in range(10):
        truck.say("chassis", "VehicleSpeed", 0.002)
        truck.inject("chassis", *[flipped(truck.last, 40)] * 10)
    assert truck.gateway.router.status()[0]["forwarded"] == 10
    for _ in range(100):
        truck.say("chassis", "VehicleSpeed")
    crossed = sum(can_id == 0x140 for _, can_id, *_ in truck.crossed)
    assert 10 + 50 <= crossed <= 10 + 55
    assert truck.gateway.router.status()[0]["dropped"] == {"rate_limit": 110 - crossed}


def test_a_reload_keeps_freshness_and_counts_and_a_bad_one_the_routes(truck):
    truck.say("chassis", "VehicleSpeed")
    old, routes, router = truck.last, truck.vehicle.routes, truck.gateway.router
    router.load(build_table(routes[:1]), truck.gateway.machine)
    with pytest.raises(InputError, match="no key or link for BrakeRequest"):
        request = truck.vehicle.buses["chassis"].messages["BrakeRequest"]
        router.load(
            build_table([type(routes[0])("chassis", "body", "strip", ((request, request),))]),
            truck.gateway.machine,
        )
    truck.inject("chassis", old)
    truck.say("chassis", "VehicleSpeed")
    truck.say("trailer", "TrailerLoad")
    assert [frame[1] for frame in truck.crossed] == [0x140, 0x141] * 2
    assert [row["forwarded"] for row in router.status()] == [2]


def test_the_gateway_gets_its_keys_while_its_first_bus_is_dead(truck):
    truck.gateway.controllers["powertrain"].off = True
    truck.start_traffic()
    truck.service.command(lambda service: service.rotate())
    truck.schedule.run(8)
    speed = truck.heard("Doors", "body", "VehicleSpeed")
    assert truck.service.machine.service.pending() == []
    assert speed.rejected == {}
    assert speed.verified > 155
