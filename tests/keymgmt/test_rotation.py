"""Make-before-break key changes."""

import gc
import tracemalloc

import pytest

import keymgmt
from keymgmt.session.v1 import protocol
from keymgmt.session.v1.generations import Generations
from keymgmt.session.v1.protocol import Kind
from tests.keymgmt.network import TICK_S, Network, gaps
from tests.rig import key
from tests.support import message


def test_make_before_break_and_five_periods_of_grace(net):
    old = net.sending("AtoB")
    net.service.rotate()
    net.lose = {Kind.ACK}
    net.run(0.25)
    assert net.sending("AtoB") == old
    assert len(net.receiving("AtoB")) == 2
    assert net.receiving("AtoB")[0] == old
    assert net.service.rotating
    assert net.service.pending() == ["A", "B", "C"]
    net.lose = set()
    net.run(0.25)
    assert net.receiving("AtoB") == [net.sending("AtoB"), old]
    assert not net.service.rotating
    assert net.said("rotated") == [(None, "generation 2")]
    assert len(net.said("keys_received")) == 3
    changes = len(net.changes["B"])
    assert old in net.run(5.9).receiving("AtoB")
    assert len(net.changes["B"]) == changes
    assert old not in net.run(0.2).receiving("AtoB")
    assert len(net.changes["B"]) == changes + 1


def test_keys_rotate_by_age(tmp_path):
    net = Network(tmp_path, "rotate_after_s = 5").start(*"ABC")
    assert [net.run(seconds).service.keys.active for seconds in (4.9, 0.5, 4.5, 0.5)] == [1, 2, 2, 3]
    assert net.service.status(net.now)["key_age_s"] == pytest.approx(0.2, abs=0.05)


def test_retired_keys_are_destroyed(net):
    for _ in range(40):
        net.service.rotate()
        assert net.run(0.125).talking()
    net.run(7)
    assert net.service.keys.active == 41
    assert len(net.store.hsm.alive) == 10
    assert len(net.hsms["B"].alive) == 6
    net.service.close()
    assert net.store.hsm.alive == set()


def test_a_cut_off_node_delays_one_rotation_and_catches_up(net):
    net.cut, began = {"C"}, net.now
    net.service.rotate()
    assert net.run(2 - TICK_S).service.rotating
    assert not net.run(TICK_S).service.rotating
    assert net.said("rotated")[-1][1] == "generation 2, without C"
    assert [(e[0] - began, e[3]) for e in net.sent(Kind.KEYS, "C")] == [(0, 0), (0.5, 0), (1.5, 1)]
    net.service.rotate()
    began = net.now
    assert not net.run(0.25).service.rotating
    assert gaps(net.run(16).times(Kind.KEYS, "C", began)) == [0.5, 1, 2, 4, 4, 4]
    net.cut = set()
    assert net.run(4).talking()
    assert net.service.pending() == []
    net.cut = {"C"}
    net.service.rotate()
    assert net.run(1).service.rotating


def test_acknowledgements_extend_the_wait(net):
    net.cut = {"B", "C"}
    net.service.rotate()
    net.run(1).cut = {"C"}
    assert net.run(2.4).service.rotating
    assert not net.run(0.2).service.rotating


def test_restarts_cannot_put_off_a_switch_over_for_ever(net):
    net.cut = {"C"}
    for _ in range(59):
        assert net.start("A").run(1).service.keys.active == 1
        assert net.talking("Sealed")
        assert len(net.receiving("Sealed")) <= 8
    assert len(net.receiving("Sealed")) == 8
    assert len(net.store.hsm.alive) == 11
    assert net.start("A").run(1.25).service.keys.active > 1


def test_a_node_that_misses_only_the_keys_rejoins(net):
    net.lose = {Kind.KEYS}
    net.service.rotate()
    assert net.run(6).said("service_silent")
    assert net.service.pending() == []
    assert net.talking()


def test_a_rotation_waits_for_the_one_under_way(net):
    net.cut = {"C"}
    for _ in range(2):
        net.service.rotate()
        assert net.run(0.25).service.keys.issued == 2
    assert net.run(2).service.keys.active == 3


def test_a_replayed_state_brings_no_dropped_key_back(net):
    states = []
    for _ in range(2):
        net.service.rotate()
        states.append(net.run(0.25).last(Kind.KEYS, "B"))
    keys, run = net.run(7).receiving("AtoB"), net.rings["B"].newest
    before = dict(vars(run))
    assert all(net.agents["B"].receive(0, state, net.now) for state in states)
    assert net.receiving("AtoB") == keys
    assert len(keys) == 1
    assert vars(run) == before


def test_old_and_forged_acknowledgements_count_for_nothing(net):
    old, net.cut = net.last(Kind.ACK), {"A"}
    net.service.rotate()
    net.run(0.25)
    for ack in (old, protocol.seal(key(), Kind.ACK, protocol.ACK.pack(2, False))):
        assert net.service.receive("A", 0, ack, net.now) is False
    assert net.service.pending() == ["A"]


def test_keys_follow_the_bus_last_heard_on_and_wait_for_a_free_channel(net):
    net.busy = {"A"}
    net.service.rotate()
    assert not net.run(0.25).sent(Kind.KEYS)
    net.busy, net.lose = set(), {Kind.KEYS}
    net.agents["A"].receive(3, net.run(0.125).last(Kind.KEYS), net.now)
    net.lose = set()
    net.run(1).service.rotate()
    assert net.run(0).sent(Kind.KEYS)[-1][3] == 3


def test_an_empty_pool_holds_back_joins_and_rotations(net):
    net.keys_left = 1
    net.service.rotate()
    net.start("C").run(1.25)
    assert net.service.keys.issued == 1
    assert not net.agents["C"].in_step
    assert len(net.said("pool_empty")) == 1
    net.keys_left = 99
    assert net.run(0.125).service.keys.issued == 2
    assert net.run(3).talking()


def test_each_key_change_has_one_key_for_each_group(cold):
    with pytest.raises(ValueError, match="zip"):
        cold.service.keys.stage(cold.vehicle.groups, cold.draw(1))
    with pytest.raises(ValueError, match="zip"):
        Generations(cold.vehicle.groups, cold.draw(1))


def test_a_late_state_fills_a_gap_without_becoming_the_newest_key(net):
    net.lose = {Kind.KEYS}
    net.service.rotate()
    skipped = net.run(2.25).last(Kind.KEYS)
    net.service.rotate()
    net.run(0.25).lose = set()
    newest = net.run(0.5).sending("AtoB")
    assert net.agents["A"].receive(0, skipped, net.now)
    assert net.sending("AtoB") == newest


def test_each_replaced_key_has_its_own_five_periods(net):
    first = net.sending("AtoB")
    net.service.rotate()
    last_period = net.run(0.25).service.period + 5
    for _ in range(7):
        net.service.rotate()
        assert (first in net.run(0.125).receiving("AtoB")) == (net.service.period <= last_period)
    quiet, count = net.service.period, len(net.receiving("AtoB"))
    while net.service.period == quiet:
        net.run(TICK_S)
    assert len(net.receiving("AtoB")) == count - 1


def test_rotations_leave_no_memory_behind(tmp_path):
    """Of 17 nodes, one has 19 groups: sizes that make tuples of 20, which CPython 3.11 hoards."""
    receivers = [*"BCDEFGHIJKLMNOPQ", "B,C", "B,D", "B,E"]
    dbc = "".join(message(f"M{n}", n, receivers=names) for n, names in enumerate(receivers, 1))
    toml = "data_bitrate = 2_000_000\n" + "".join(f"messages.M{n} = {{}}\n" for n in range(1, 20))
    net = Network(tmp_path, toml=toml, dbc=dbc).start(*"ABCDEFGHIJKLMNOPQ").run(1)

    def blocks_after(rotations):
        for _ in range(rotations):
            net.service.rotate()
            net.run(0.125)
            for record in (net.log, net.syncs, net.events, *net.changes.values()):
                record.clear()
        ours = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, f"{keymgmt.__path__[0]}/*")]
        )
        return len(ours.traces)

    gc.collect()  # empties the interpreter's free lists, and must not do so again
    gc.disable()
    tracemalloc.start()
    try:
        settled, later = blocks_after(40), blocks_after(160)
    finally:
        tracemalloc.stop()
        gc.enable()
    assert net.service.keys.active == 201
    assert later - settled < 80  # half a block for each rotation
