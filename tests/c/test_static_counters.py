"""The counters of static keys in a C node's flash, through power cuts and new firmware."""

from collections import Counter

import pytest

from secoc_tools.firmware.tables import Tables
from secoc_tools.simulation.hosts import NodeHost
from tests.c.binding import CEvent, Result, Status
from tests.c.chip import ChipHost
from tests.c.flash import Flash
from tests.c.host import CHost
from tests.c.static_bus import COUNTED, DBC, count, lost, toml
from tests.protocol.bench import Bench
from tests.support import message

pytestmark = pytest.mark.c


class TestPowerCuts:
    """On flash with ECC, where a torn row faults when it is read. A bank has room for ten rows."""

    def small(self, b, name):
        b.stop(name)
        b[name].flash = Flash(b.world.schedule.random, counter_bytes=640, ecc=True)
        b[name]._flashed = None
        b.start(name, seconds=0)
        return b[name].flash

    @pytest.mark.parametrize("name", "ABM")
    @pytest.mark.parametrize("profile", COUNTED)
    def test_none_at_any_step_stops_a_start_or_reopens_a_frame(self, bus, profile, name):
        if (profile, name) == ("autosar-1", "M"):
            name = "B"
        more, keys = "reserve_frames = 8", "sync.period_ms = 50\nsync.reserve_resets = 1"
        for step in range(1, 31):
            b = bus(profile, name, more, keys, "stores.checkpoint_ms = 100", seed=step)
            flash = self.small(b, name)
            flash.cut_at = step
            while flash.operations < step:
                lost(b, 3) if name != "M" else b.restart("M", seconds=0.06)
            b.wait(0.3)
            assert b[name].result != Result.NO_STORE and not b[name].machine.stopped
            b.inject(list(b.frames)[-300:])  # the observer counts any that is delivered twice
            assert lost(b, 40) < 30
            assert b.flows()

    @pytest.mark.parametrize("trouble", ["fail_at", "lie_at"])
    @pytest.mark.parametrize("step", range(1, 16))
    def test_nor_does_a_write_or_an_erase_that_fails(self, bus, trouble, step):
        b = bus("autosar-3", "B", keys="sync.period_ms = 100\nsync.reserve_resets = 1")
        setattr(self.small(b, "B"), trouble, step)
        lost(b, 300)
        assert count(b, "B", CEvent.STORE_FAILED) == 1
        assert b.flows()
        b.restart("B", seconds=0)
        assert not b.inject(b.frames)

    @pytest.mark.parametrize("profile", COUNTED)
    def test_a_bank_whose_first_row_has_decayed_still_counts(self, bus, profile):
        b = bus(profile, "B")
        lost(b, 20)
        b.stop("ABM")
        b["B"].flash.faulting.add((2, 0))
        b.start("B")
        assert not b.inject(b.frames)

    def test_a_sender_skips_no_more_than_a_simple_receiver_follows(self, bus):
        b = bus("autosar-1")
        lost(b, 200)
        b.restart("A")
        before, after = (frame[1][4] for frame in [*b.frames[-1:], *b.send()])
        assert 0 < (after - before) % 256 <= 129

    @pytest.mark.parametrize("pause_s", [0, 2.1])
    def test_a_receiver_is_deaf_for_a_checkpoint_or_so_unless_the_message_had_paused(self, bus, pause_s):
        b = bus("autosar-1")
        lost(b, 300)
        b.wait(pause_s)
        b.restart("B", seconds=0)
        assert lost(b, 200) in (range(1) if pause_s else range(50, 155))
        assert not count(b, "B", CEvent.BAD_MAC)

    def test_a_follower_waits_for_a_few_syncs_or_a_new_trip(self, bus):
        b = bus("autosar-3")
        b.restart("B", seconds=2)
        assert not b.flows() and not b["B"].machine.ready
        assert (count(b, "B", CEvent.NO_TIME), count(b, "B", CEvent.BAD_TIME_FRAME)) == (1, 0)
        b.wait(3)
        assert b.flows()
        b.restart("BM")
        assert b.flows()
        b.inject(b.frames[:1])
        assert count(b, "B", CEvent.BAD_TIME_FRAME) == 1


class TestCounters:
    def update(self, b, name, text):
        b.stop(name)
        b.world.next_version = b.files(toml=text, dbc=DBC)
        b[name].install(updated=True)
        b.start(name, seconds=0)

    def test_those_of_a_python_node_go_along_in_its_image(self, bus):
        for profile in COUNTED:
            b = bus(profile, "")
            lost(b, 50)
            b.stop("ABM")
            successor = CHost(b.world, b["B"].role)
            successor.hardware, successor.ledger = b["B"].hardware, b["B"].ledger
            successor.start()
            assert not b.inject(b.frames)

    def test_later_ones_in_flash_count_for_more_than_the_images(self, bus):
        b = bus("autosar-1", "A")
        lost(b, 5)
        b.stop("B")
        successor = CHost(b.world, b["B"].role)
        successor.hardware, successor.ledger = b["B"].hardware, b["B"].ledger
        successor.start()
        lost(b, 300)
        successor.restart()
        assert not b.inject(b.frames)

    def test_more_fall_due_at_once_than_a_row_holds(self, bus):
        names = [f"More{number}" for number in range(8)]
        keys = "".join(
            f'messages.{name} = {{ profile = "autosar-1", key = "k", data_id = {10 + at} }}\n'
            for at, name in enumerate(names)
        )
        dbc = DBC + "".join(message(name, 0x200 + at) for at, name in enumerate(names))
        b = bus("autosar-1", keys=keys, dbc=dbc)
        for name in names:  # with no poll between them
            secured = b.wire.bus.messages[name]
            b["A"]._send(secured, b.world.next_payload(secured))
        b.send()
        assert b.world.observer.delivered == 9
        b.restart("B")
        assert not b.inject(b.frames)

    def test_a_payload_that_comes_after_its_trailer_waits_for_the_flash_too(self, bus):
        b = bus("autosar-1", more='carrier = "companion"')
        b.deafen("B", range(0x800))
        payload, trailer = b.send()
        b.deafen("B", [])
        b.inject([trailer, payload])
        b.wait(0.05)
        assert count(b, "B", CEvent.VERIFIED) == 1
        b.inject([payload])
        b.wait(2)
        assert count(b, "B", CEvent.NO_TRAILER) == 1

    def test_one_outlasts_firmware_that_lacks_its_message(self, bus):
        b = bus("autosar-1", top="stores.checkpoint_ms = 100")
        lost(b, 20)
        recorded = list(b.frames)
        for name in "AB":
            self.update(b, name, toml("autosar-1").replace("data_id = 1", "data_id = 2"))
        lost(b, 2000)
        assert (2, None) in b["B"].flash.log
        self.update(b, "B", toml("autosar-1"))
        assert not b.inject(recorded)

    @pytest.mark.parametrize("edit", ["sync.data_id = 77", 'sync.key = "other"', "sync.trip_bits = 23"])
    def test_a_period_outlasts_edits_of_the_sync(self, bus, edit):
        b = bus("autosar-3")
        lost(b, 20)
        recorded = [frame for frame in b.frames if frame[0] == 0x100]
        for name in "ABM":
            b[name].hardware.keys.set_static("other", bytes(16))
            self.update(b, name, toml("autosar-3", top=edit))
        b.wait(1.1)
        assert not b.inject(recorded)
        assert b.flows()

    def test_new_keys_start_afresh(self, bus):
        b = bus("autosar-3")
        b.restart("M")
        b.stop("ABM")
        b["M"].flash = Flash(None)
        for name in "ABM":
            b[name].hardware.keys.set_static("k", bytes(16))
        b.start("ABM")
        assert b.flows()

    def test_a_single_one_never_wraps(self, bus):
        b = bus("autosar-1", more="freshness_full_bits = 8")
        assert lost(b, 260) == 5
        assert b["A"].result == Result.COUNTER_SPENT
        assert not b.inject(b.frames)

    def test_nor_does_one_of_64_bits(self, bus):
        b = bus("autosar-1", "")
        lost(b, 3)
        b.stop("AB")
        successor = CHost(b.world, b["B"].role)
        successor.hardware, successor.ledger = b["B"].hardware, Counter()
        values = successor.hardware.counters.values
        values.update(dict.fromkeys(values, 2**64 - 1))
        successor.start()
        b.wait(0.1)
        b.inject(b.frames)
        assert (successor.machine.count(CEvent.VERIFIED), successor.events["rejected"]) == (0, 3)

    def test_a_master_stops_at_its_last_trip(self, bus):
        b = bus("autosar-3", keys="sync.trip_bits = 2\nsync.reset_bits = 2")
        assert len(b.wait(20)) == 8
        assert count(b, "M", CEvent.TRIPS_SPENT)

    @pytest.mark.parametrize("profile", COUNTED)
    def test_a_refused_frame_uses_none(self, bus, profile):
        b = bus(profile)
        assert b.flows()
        b["A"].takes_frames = False
        lost(b, 300, 0.001)
        b["A"].takes_frames = True
        assert b.flows(seconds=0.001)

    @pytest.mark.parametrize("profile", COUNTED)
    def test_the_flash_wears_no_faster_than_generate_says(self, bus, profile):
        b = bus(profile, host=ChipHost)
        lost(b, 100)
        for name in "AB":
            b[name].flash.log.clear()
        assert lost(b, 2400) == 0
        for name in "AB":
            rows = sum(bool(offset and offset > 64) for _, offset in b[name].flash.log)
            said = Tables(b.world.vehicle, b[name].role).static.rows_an_hour / 150
            assert 0.7 * said <= rows <= said + 1

    @pytest.mark.parametrize("name", "AB")
    @pytest.mark.parametrize("profile", COUNTED)
    def test_while_erases_are_forbidden_traffic_lasts_as_long_as_the_erased_space(self, bus, profile, name):
        b = bus(profile, name, "reserve_frames = 8", "sync.period_ms = 50", "stores.checkpoint_ms = 100")
        node = b[name].machine
        node.allow_erases(False)
        assert lost(b, 150) == 0
        lost(b, 700)
        assert not b.flows(seconds=0.3) and node.has(Status.ERASE_WANTED)
        assert all(offset is not None for _, offset in b[name].flash.log)
        b[name].run(node.allow_erases, True)
        lost(b, 20)
        assert b.flows() and not node.has(Status.ERASE_WANTED)

    def test_a_burst_of_a_rare_message_waits_for_the_flash_and_loses_nothing(self, tmp_path):
        for carrier in ("append", "companion"):
            text = toml("autosar-1", f'carrier = "{carrier}"').replace(", cycle_ms = 10", "")
            b = Bench(tmp_path, "AB", toml=text, dbc=DBC, make_host=self.slow_receiver)
            assert [lost(b, 3, 0.001, settle_s=3) for _ in range(3)] == [0] * 3

    def slow_receiver(self, stage, role):
        return (ChipHost if role.name == "B" else NodeHost)(stage, role)
