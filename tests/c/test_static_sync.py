"""The sync of trip and reset counters on a C node, as master and as follower."""

import pytest

from dbc.config.load import load_vehicle
from secoc_tools.simulation.world import World
from tests.c.binding import CEvent, Status
from tests.c.host import CHost
from tests.c.static_bus import DBC, count, toml
from tests.protocol import test_static_rotation as rotation
from tests.protocol.bench import Bench
from tests.protocol.conftest import ours_in_c
from tests.support import message

pytestmark = pytest.mark.c


class TestMaster:
    def syncs(self, b, seconds):
        return sum(frame[0] == b.wire.bus.sync.id for frame in b.wait(seconds))

    def test_it_is_silent_when_it_is_ordered_to_sleep(self, bus):
        b = bus("autosar-3")
        node = b["M"].machine
        b["M"].run(node.sleep)
        b.send()
        assert (self.syncs(b, 3), node.has(Status.AWAKE)) == (0, False)
        b["M"].run(node.wake)
        assert (self.syncs(b, 2.5), node.has(Status.AWAKE)) == (3, True)

    def test_it_takes_no_sync_from_another(self, bus):
        b = bus("autosar-3")
        b.inject(b.frames[:1])
        assert not count(b, "M", CEvent.BAD_TIME_FRAME)

    def test_a_sync_that_cannot_leave_is_not_counted(self, bus):
        b = bus("autosar-3")
        b["M"].run(b["M"].machine.call, "secoc_note_controller", 0, 1)
        assert self.syncs(b, 10) == 0
        b["M"].run(b["M"].machine.call, "secoc_note_controller", 0, 0)
        assert [data[4] for _, data, _ in b.wait(0.2)] == [2]

    def test_a_short_or_forged_sync_is_rejected(self, bus):
        b = bus("autosar-3")
        can_id, data, _ = b.frames[0]
        b.inject([(can_id, data[:7], 0), (can_id, b"\1" + data[1:], 0)])
        assert count(b, "B", CEvent.BAD_TIME_FRAME) == 2
        assert b.flows()

    def test_one_that_sleeps_with_its_bus_is_woken_by_any_frame(self, bus):
        b = bus("autosar-3", keys="sync.sleeps = true")
        b.wait(30)
        assert (self.syncs(b, 5), b["M"].machine.has(Status.AWAKE)) == (0, False)
        b.inject([(0x555, b"", 0)])
        assert (self.syncs(b, 2.5), b.flows()) == (2, True)
        b["M"].run(b["M"].machine.wake)
        b.wait(30)
        assert self.syncs(b, 5) == 5

    def test_its_own_message_ends_an_order_to_sleep(self, bus):
        other = 'messages.Other = { profile = "autosar-3", key = "k", data_id = 2 }'
        b = bus("autosar-3", keys=other)
        b["M"].run(b["M"].machine.sleep)
        b.wait(2)
        b.send("Other")
        assert (self.syncs(b, 2.5), b.flows("Other")) == (2, True)

    def test_it_follows_another_buses_master_and_sleeps_though_that_bus_is_busy(self, tmp_path):
        (tmp_path / "a.dbc").write_text(DBC)
        (tmp_path / "b.dbc").write_text(message("Door", sender="N", receivers="M"))
        far = toml("autosar-3").replace('"M"', '"N"').replace('"k"', '"l"')
        (tmp_path / "vehicle.toml").write_text(
            f'format = 3\n[buses.a]\ndbc = "a.dbc"\n{toml("autosar-3", top="sync.sleeps = true")}'
            f'[buses.b]\ndbc = "b.dbc"\n{far}'
        )
        world = World(load_vehicle(tmp_path), make_host=CHost)
        world.start()
        world.schedule.run(1.1)
        for _ in range(300):
            world.send(world.vehicle.buses["b"].messages["Door"])
            world.schedule.run(0.1)
        assert (world.observer.delivered, world.nodes["M"].machine.has(Status.AWAKE)) == (300, False)


class TestFollower:
    def test_a_sync_whose_key_it_lacks_for_one_message_serves_the_others(self, bus):
        other = 'messages.Other = { profile = "autosar-3", key = "a", data_id = 2 }'
        b = bus("autosar-3", keys=other, has_she=True)
        b["A"].without.add("mac")
        b.restart("AM", seconds=1.1)
        assert (b.flows(), b.flows("Other")) == (True, False)

    def test_past_the_last_period_there_is_none_to_try(self, bus):
        b = bus("autosar-3", keys="sync.trip_bits = 2\nsync.reset_bits = 2")
        b.wait(20)
        assert b.flows()
        assert not b.inject((0x100, b"open" + bytes([flags << 6]) + bytes(3), 0) for flags in range(4))
        assert b.flows()

    def test_a_transfer_that_began_before_the_first_sync_arrives(self, bus):
        dbc = DBC + message("Long", 0x120, 40)
        long = 'messages.Long = { profile = "autosar-3", key = "k", data_id = 2, carrier = "isotp", mac_bits = 60 }'
        b = bus("autosar-3", keys=long, dbc=dbc)
        assert b.flows() and b.flows("Long")
        b.stop("B")
        b.restart("M")
        sync = b.frames[-1]
        b["B"].start()
        b.stop("M")
        b.wait(0.1)
        b.send("Long", seconds=0.0003)
        b["B"].run(b["B"].machine.receive, *sync)
        b.wait(0.1)
        assert count(b, "B", CEvent.VERIFIED) == 1


def test_new_keys_in_the_middle_of_a_counters_write(tmp_path):
    b = Bench(tmp_path, "STUABC", rotation.TOP, rotation.TOML, dbc=rotation.DBC, make_host=ours_in_c)
    host = b["C"]
    host.without -= {"busy"}
    b.restart("CA", seconds=2)
    host.flash.clock, host.flash.write_s = lambda: b.world.schedule.now, 6
    b.restart("A", seconds=0.1)
    host.flash.write_s = 0
    rotation.rotate(b)
    assert host.flash.busy() and not b.flows("Lock")
    rotation.load(b)
    assert (b.flows("Lock", 0.1), b.world.observer.violations) == (True, [])


class TestWrap:
    """The trip counter has four bits, and may go from one of its last two values to one of its first two."""

    KEYS = "sync.trip_bits = 4\nsync.trip_wrap_window = 2"

    @pytest.fixture
    def trips(self, bus):
        """Each trip's first sync and first frame."""
        source, recorded = bus("autosar-3", "", keys=self.KEYS), {}
        for trip in range(1, 16):
            recorded[trip] = [source.frames[-1], *source.send()]
            source.restart("M", seconds=0.01)
        return recorded

    @pytest.mark.parametrize(
        ("order", "taken"),
        [
            ([14, 1], [14, 1]),
            ([15, 2], [15, 2]),
            ([13, 1], [13]),
            ([15, 3], [15]),
            ([14, 2, 15, 1], [14, 2, 15]),
        ],
    )
    def test_it_is_followed_once_and_only_within_its_window(self, bus, trips, order, taken):
        other = 'messages.Third = { profile = "autosar-1", key = "k", data_id = 3 }'
        b = bus("autosar-3", "B", keys=f"{self.KEYS}\n{other}", dbc=DBC + message("Third", 0x120))
        b.stop("AM")
        b.world.observer.received, verified = lambda *_: None, []
        for trip in order:
            before = count(b, "B", CEvent.VERIFIED)
            for frame in trips[trip]:
                b.inject([frame])
                b.wait(0.05)
            verified += [trip] * (count(b, "B", CEvent.VERIFIED) - before)
        assert verified == taken

    def test_it_reopens_no_frame_of_another_bus(self, tmp_path):
        keys = toml("autosar-3", top=self.KEYS)
        (tmp_path / "pt.dbc").write_text(DBC)
        (tmp_path / "far.dbc").write_text(message("Door", sender="N", receivers="B"))
        far = keys.replace('"M"', '"N"').replace('"k"', '"l"')
        (tmp_path / "vehicle.toml").write_text(
            f'format = 3\n[buses.pt]\ndbc = "pt.dbc"\n{keys}[buses.far]\ndbc = "far.dbc"\n{far}'
        )
        world = World(load_vehicle(tmp_path), make_host=CHost)
        frames = {name: [] for name in world.wires}
        for name, wire in world.wires.items():
            wire.on_frame = frames[name].append
        world.start()
        for _ in range(14):
            world.schedule.run(0.05)
            world.nodes["M"].stop()
            world.nodes["M"].start()
        world.send(world.vehicle.buses["far"].messages["Door"])
        world.schedule.run(0.05)
        node = world.nodes["B"]
        for bus, frame in ("pt", frames["pt"][0]), ("far", frames["far"][-1]):
            node.run(node.machine.receive, *frame, [each.name for each in node.buses].index(bus))
        events = CEvent.BAD_TIME_FRAME, CEvent.VERIFIED, CEvent.REPLAY
        assert [node.machine.count(each) for each in events] == [0, 1, 1]
