"""Shutting a node out."""

import pytest

from keymgmt.session.v1 import protocol
from keymgmt.session.v1.protocol import Kind, Reason
from tests.keymgmt.network import TICK_S, gaps, proof_in_hand
from tests.rig import key


def test_every_key_that_it_held_is_void_at_once(net):
    kept, lost, sync_key = net.sending("BtoC"), net.sending("AtoB"), net.service.keys.sync_key.export()
    net.revoke("A")
    assert net.service.pending() == ["B", "C"]
    period = net.service.period
    net.run(0)
    assert lost not in net.receiving("AtoB")
    assert net.receiving("BtoC") == [kept]
    assert not net.agents["C"].sync(protocol.sync_frame(key(sync_key), 2, period + 2), net.now)
    assert net.said("stopped") == [(None, "revoked")]
    assert net.service.period == period + 1
    assert not net.service.rotating
    status = net.service.status(net.now)
    assert status["nodes"]["A"] == "revoked"
    assert status["pending"] == []
    assert status["generation"] == 2
    assert status["groups"] == 3


def test_it_cannot_join_again_after_everything_restarts(net):
    net.revoke("A")
    net.start_service()
    began = net.now
    net.start(*"ABC").run(5)
    assert net.agents["A"].stopped
    assert "revoked" in net.agents["A"].cause
    assert net.talking("BtoC")
    assert net.said("refused") == [("A", "revoked")]
    assert not net.sent(Kind.PROMPT, since=began)
    assert net.last(Kind.REFUSAL)[2:-16] == bytes([Reason.REVOKED])


@pytest.mark.parametrize("meanwhile", ["nothing", "rotations", "restart"])
def test_a_node_that_was_cut_off_gives_no_grace_either(net, meanwhile):
    lost, net.cut = net.sending("AtoB"), {"B"}
    net.revoke("A")
    assert net.run(0.25).service.pending() == ["B"]
    if meanwhile == "restart":
        net.start_service()
    for _ in range(2 * (meanwhile == "rotations")):
        net.service.rotate()
        net.run(2.25)
    net.cut = set()
    while net.service.pending():
        net.run(TICK_S)
    assert lost not in net.receiving("AtoB")


def test_revocation_during_a_hand_over_ends_the_old_keys(net):
    lost, net.cut = net.run(1).sending("AtoB"), {"C"}
    net.start_service()
    net.run(1).revoke("A")
    assert lost not in net.run(0).receiving("AtoB")


def test_an_old_revocation_does_not_cut_later_hand_overs_short(net):
    net.revoke("C")
    old = net.run(1).sending("AtoB")
    net.start_service()
    assert old in net.run(1).receiving("AtoB")


def test_later_rotations_have_their_grace_again(net):
    net.revoke("A")
    net.run(1).service.rotate()
    assert len(net.run(1).receiving("AtoB")) == 2


def test_a_grant_during_a_rotation_voids_only_what_came_before(net):
    net.revoke("A")
    net.run(1).cut = {"C"}
    net.service.rotate()
    assert len(net.start("B").run(0.25).receiving("AtoB")) == 2


def test_no_grant_while_the_pool_cannot_replace_the_keys(net):
    net.keys_left = 2
    net.revoke("A")
    assert not net.start("B").run(0.9).agents["B"].in_step
    assert net.service.pending() == ["B", "C"]
    assert net.keys_left == 2
    net.keys_left = 99
    assert net.run(0.5).talking("BtoC")


def test_a_grant_that_was_due_waits_for_the_new_keys_too(net):
    net.run(0.9).start("B").run(0)
    net.keys_left = 0
    net.revoke("A")
    syncs = len(net.syncs)
    net.lose = {Kind.HELLO}
    assert not net.run(1.5).agents["B"].in_step
    assert len(net.syncs) == syncs + 1


def test_a_proof_is_used_up_even_if_it_must_wait(cold):
    held, cold.keys_left = proof_in_hand(cold), 2
    cold.revoke("B")
    assert [cold.service.receive("A", 0, held, cold.now) for _ in range(2)] == [True, False]


def test_a_proof_from_before_is_void(cold):
    held = proof_in_hand(cold)
    cold.service.expel("A")
    assert not cold.service.receive("A", 0, held, cold.now)


def test_a_failing_hsm_does_not_keep_it_in(net):
    net.store.hsm.uses_left = 0
    net.revoke("A")
    assert net.service.peers["A"].session is None


def test_a_revocation_ends_a_rotation_and_is_pushed_at_once(net):
    net.cut = {"C"}
    net.service.rotate()
    net.run(1.75).revoke("A")
    began = net.now
    assert net.run(0).times(Kind.KEYS, "C", began) == [0]
    assert gaps(net.run(3).times(Kind.KEYS, "C", began)) == [0.5, 1]


def test_a_replaced_ecu_is_not_mistaken_for_a_superseded_run(net):
    net.start("A").run(0.25).service.expel("A")
    assert not net.service.peers["A"].superseded
