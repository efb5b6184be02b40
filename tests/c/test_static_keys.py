"""Static keys on a C node: beside Python nodes, through power cuts, and in a SHE."""

from collections import Counter
from random import Random

import pytest

from keymgmt.storage.image import pack_bank
from secoc_tools.firmware.tables import Tables
from secoc_tools.simulation.hosts import NodeHost
from tests.c.binding import CEvent, Result, Status
from tests.c.chip import ChipHost
from tests.c.flash import Flash
from tests.c.host import CHost
from tests.c.static_bus import COUNTED, DBC, count, lost, toml
from tests.c.test_keys import damage
from tests.protocol.bench import Bench
from tests.support import message

pytestmark = pytest.mark.c


@pytest.mark.parametrize("in_c", ["A", "B", "M", "ABM"])
@pytest.mark.parametrize(
    ("profile", "more"),
    [
        ("autosar-1", ""),
        ("autosar-1", 'carrier = "companion", freshness_full_bits = 30'),
        ("autosar-1", 'carrier = "isotp", mac_bits = 64'),
        ("autosar-2", ""),
        ("autosar-3", ""),
        ("autosar-3", 'carrier = "companion", mac_bits = 60'),
        ("autosar-3", 'carrier = "isotp", mac_bits = 60'),
        ("toyota", ""),
    ],
)
def test_both_cores_make_the_same_frames_and_take_them_all(bus, profile, more, in_c):
    dbc = DBC.replace("Door: 4", "Door: 8") if profile == "toyota" else DBC
    python, c = (bus(profile, names, more, dbc=dbc) for names in ("", in_c))
    assert [lost(b, 250) for b in (python, c)] == [0, 0]
    assert [data for can_id, data, _ in c.frames if can_id == 0x100][:80] == [
        data for can_id, data, _ in python.frames if can_id == 0x100
    ][:80]


@pytest.mark.parametrize("profile", [*COUNTED, "autosar-2"])
@pytest.mark.parametrize("seed", range(3))
def test_both_cores_deliver_the_same_of_a_spoiled_trace(bus, profile, seed):
    random, source, delivered = Random(seed), bus(profile, ""), []
    lost(source, 600)
    trace = []
    for at, (can_id, data, flags) in enumerate(source.frames):
        flipped = (int.from_bytes(data) ^ 1 << random.randrange(8 * len(data))).to_bytes(len(data))
        spoiled = (
            [],
            [(can_id, flipped, flags)],
            [source.frames[random.randrange(at + 1)]],
            [(can_id, data[:3], 0)],
        )
        trace += random.choice(spoiled) if random.random() < 0.1 else [(can_id, data, flags)]
    for in_c in ("", "B"):
        b, payloads = bus(profile, in_c), []
        b.stop("ABM")
        b["B"].hardware.counters.values.clear()
        b["B"].flash = Flash(None)
        b["B"]._flashed = None
        b.world.observer.received = lambda node, ledger, secured, data, to=payloads: to.append(data)
        b.start("B")
        for frame in trace:
            b.inject([frame])
            b.wait(0.009)
        delivered.append(payloads)
    assert delivered[0] == delivered[1]
    assert 450 < len(delivered[0]) < 600


@pytest.mark.parametrize("profile", COUNTED)
def test_each_rejection_has_its_reason(bus, profile):
    b = bus(profile)
    lost(b, 3)
    can_id, data, flags = genuine = [frame for frame in b.frames if frame[0] == 0x100][-1]
    assert not b.inject([genuine, (can_id, b"x" + data[1:], flags), (can_id, b"open", 0)])
    assert [count(b, "B", each) for each in (CEvent.REPLAY, CEvent.BAD_MAC, CEvent.NO_TRAILER)] == [1, 1, 1]


@pytest.mark.parametrize(("profile", "missed", "most_lost"), [("autosar-1", 3000, 3), ("autosar-3", 9, 1)])
def test_a_receiver_finds_its_place_again(bus, profile, missed, most_lost):
    b = bus(profile, "B")
    assert b.flows()
    b.deafen("B", [0x100])
    lost(b, missed, 0.001)
    b.deafen("B", [])
    assert 0 < lost(b, 20) <= most_lost
    assert count(b, "B", CEvent.RESYNC)


def test_junk_does_not_verify_at_a_place_that_it_has_just_found(bus):
    b = bus("autosar-1", "B")
    b.deafen("B", [0x100])
    lost(b, 600, 0.001)
    b.deafen("B", [])
    assert not b.flows() and count(b, "B", CEvent.RESYNC)
    assert not b.inject([(0x100, bytes(8), 0)])
    assert b.flows()


def test_between_two_polls_only_one_bad_frame_is_examined(bus):
    b = bus("autosar-3")
    ((_, data, _),) = b.send()
    for _ in range(3):
        b["B"].machine.receive(0x100, data)
    assert [count(b, "B", each) for each in (CEvent.REPLAY, CEvent.BAD_MAC)] == [1, 2]


def test_and_from_very_far_behind(bus):
    b = bus("autosar-1", "B", "reserve_frames = 100_000")
    assert b.flows()
    b.restart("A")
    assert lost(b, 200) < 120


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


class TestKeys:
    @pytest.mark.parametrize("profile", COUNTED)
    def test_a_she_computes_the_whole_cmac(self, bus, profile):
        b = bus(profile, has_she=True)
        secret = b["A"].hardware.keys.static("k").export()
        assert lost(b, 20) == 0
        assert not b["A"].keys_used
        assert secret not in b"".join(each.raw for each in (b["A"].machine.memory, *b["A"].flash.all_banks))

    def test_it_then_needs_no_store(self, bus):
        b = bus("autosar-2", has_she=True)
        node = b["A"].machine
        node.port.bank_bytes = 0
        assert node.start() == Result.OK
        assert b.flows()

    def test_a_she_that_is_not_ready_at_the_start_is_asked_again(self, bus):
        b = bus("autosar-1", has_she=True)
        b["A"].hardware.hsm_failing = True
        b.restart("A")
        assert not b.flows() and b["A"].result == Result.NO_KEY
        b["A"].hardware.hsm_failing = False
        b.wait(0.2)
        assert b.flows()

    @pytest.mark.parametrize("profile", COUNTED)
    def test_with_the_key_nowhere_nothing_flows(self, bus, profile):
        b = bus(profile, has_she=True)
        b["B"].without.add("mac")
        b.restart("B", seconds=1.1)
        assert not b.flows()
        assert count(b, "B", CEvent.NO_KEY) == 1

    def test_a_key_in_a_form_that_it_does_not_know_is_none(self, bus):
        for keys in ("", 'timekeepers = ["M"]\nmessages.Other = {}'):
            b = bus("autosar-1", keys=keys)
            b.stop("A")
            damage(b["A"], 128 + 6, b"\3", sealed=True)
            b.start("A")
            assert not b.flows() and b["A"].result == Result.NO_KEY

    @pytest.mark.parametrize("failing", [{"k"}, {"l"}, {"k", "l"}])
    def test_a_slot_that_fails_keeps_no_other_key_from_use(self, bus, failing):
        third = 'messages.Third = { profile = "autosar-1", key = "l", data_id = 3 }'
        b = bus("autosar-1", "A", keys=third, dbc=DBC + message("Third", 0x120), has_she=True)
        b.stop("A")
        b["A"].flash.load(pack_bank("A", b.stored("A"), None, bytes(16)))
        mac = b["A"].mac
        b["A"].mac = lambda name, data: None if name in failing else mac(name, data)
        b.start("A")
        assert [b.flows(), b.flows("Third")] == ["k" not in failing, "l" not in failing]
        failing.clear()
        b.wait(0.2)
        assert b.flows() and b.flows("Third")

    @pytest.mark.parametrize("lack", ["read", "counter_bytes"])
    def test_a_port_that_cannot_keep_counters_does_not_start(self, bus, lack):
        node = bus("autosar-1")["B"].machine
        setattr(node.port, lack, type(getattr(node.port, lack))())
        assert node.start() == Result.PORT_FAILED

    @pytest.mark.parametrize("has_she", [False, True])
    def test_beside_session_keys_through_a_rotation(self, bus, has_she):
        dbc = DBC + message("Third", 0x120)
        third = 'messages.Third = { profile = "autosar-1", key = "l", data_id = 3 }'
        b = bus(
            "autosar-3", keys=f'timekeepers = ["M"]\nmessages.Other = {{}}\n{third}', dbc=dbc, has_she=has_she
        )
        b.start("S", seconds=1)
        b.rotate()
        assert b.drive(3, "Door", "Other", "Third") == 0
        assert b["A"].events["keys_stored"] == 2
