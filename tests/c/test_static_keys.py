"""Static keys on a C node: beside Python nodes, and in a SHE."""

from random import Random

import pytest

from keymgmt.storage.image import pack_bank
from tests.c.binding import CEvent, Result
from tests.c.flash import Flash
from tests.c.static_bus import COUNTED, DBC, count, lost
from tests.c.test_keys import damage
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
