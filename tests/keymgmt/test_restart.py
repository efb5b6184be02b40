"""Restarts of nodes and of the key service."""

import math

import pytest

from keymgmt.session.v1 import protocol
from keymgmt.session.v1.protocol import Kind
from tests.keymgmt.network import TICK_S, gaps


def test_only_gcm_and_gmac_sending_keys_are_replaced(net):
    cmac, gcm = net.sending("AtoB"), net.sending("Sealed")
    net.start("B").run(0.25)
    assert net.service.keys.issued == 1
    assert ("B", "restarted") in net.said("joined")
    net.cut = {"C"}
    net.start("A").run(0.25)
    held = [held.key.export() for held in net.rings["A"].receiving(net.group("Sealed"))]
    assert net.sending("AtoB") == cmac
    assert gcm not in held
    assert net.service.keys.active == 1
    assert net.talking()


def test_old_keys_stay_withheld_when_the_same_run_joins_again(net):
    net.cut = {"C"}
    old = net.sending("Sealed")
    net.start("A").run(0.25).agents["A"].deadline = net.now
    assert net.run(0.25).sending("Sealed") != old
    assert ("A", "again") in net.said("joined")


@pytest.mark.parametrize("notice_lost", [False, True])
def test_a_superseded_run_is_told_and_stops(net, notice_lost):
    first, ring, hsm = net.agents["A"], net.rings["A"], net.hsms["A"]
    net.start("A").run(0.25)
    session, net.agents["A"] = net.service.peers["A"].session, first
    if not notice_lost:
        assert first.receive(0, net.last(Kind.STOP), net.now) is True
    net.run(4)
    assert first.stopped
    assert ring.runs == []
    assert hsm.alive == set()
    assert not first.in_step
    assert net.said("stopped") == [(None, "superseded")]
    assert "another run" in first.cause
    assert net.service.peers["A"].session is session
    assert not first.receive(0, protocol.plain(Kind.PROMPT), net.now)
    first.start_over()
    assert first.deadline == math.inf


def test_starting_over_is_a_new_run(net):
    net.agents["A"].start_over()
    assert net.sending("AtoB") is None
    assert net.changes["A"][-1] == net.now
    assert net.run(0.25).talking()
    assert ("A", "restarted") in net.said("joined")


def test_nodes_carry_on_while_it_is_down(net):
    keys, net.service = net.sending("AtoB"), None
    assert net.run(30).talking()
    assert net.sending("AtoB") == keys


def test_senders_switch_over_once_all_have_the_new_keys(net):
    old = net.run(1).sending("AtoB")
    net.start_service()
    net.cut = {"C"}
    net.run(1)
    assert net.sending("AtoB") == old
    assert len(net.receiving("AtoB")) == 2
    assert net.service.pending() == ["C"]
    assert net.service.status(net.now)["nodes"] == {"A": "joined", "B": "joined", "C": "not joined"}
    net.cut = set()
    for _ in range(64):
        assert net.run(TICK_S).talking()
    assert net.receiving("AtoB") == [net.sending("AtoB"), old]
    period = net.service.period
    while old in net.run(TICK_S).receiving("AtoB"):
        assert net.service.period < period + 6
    assert net.service.period == period + 6
    assert len(net.hsms["B"].alive) == 6
    assert len(net.sent(Kind.KEYS)) == 1


def test_the_switch_over_does_not_wait_for_ever(net):
    old = net.run(1).sending("AtoB")
    net.start_service()
    net.cut, began = {"C"}, net.now
    assert net.run(10 - TICK_S).sending("AtoB") == old != net.run(1).sending("AtoB")
    assert [(e[0] - began, e[3]) for e in net.sent(Kind.PROMPT, "C", began)][:4] == [
        (0, 1),
        (0.5, 2),
        (1.5, 3),
        (3.5, 4),
    ]


def test_repeated_restarts_keep_the_keys_in_use(net):
    old, net.cut = net.sending("BtoC"), {"C"}
    for _ in range(5):
        net.run(0.75).start_service()
    assert net.run(0.75).sending("BtoC") == old
    assert len(net.rings["B"].runs) == 3
    assert len(net.hsms["B"].alive) == 14


def test_keys_that_were_handed_over_end_with_the_next_restart(net):
    old = net.sending("AtoB")
    for _ in range(2):
        net.run(1).start_service()
    assert old not in net.run(1).receiving("AtoB")


def test_forged_prompts_cost_a_hello_twice_a_second(net):
    began, uses = net.run(1).now, net.hsms["A"].uses
    for _ in range(128):
        net.agents["A"].receive(2, protocol.plain(Kind.PROMPT), net.now)
        net.run(TICK_S)
    assert [(e[0] - began, e[3]) for e in net.sent(Kind.HELLO, since=began)] == [
        (0, 2),
        (0.5, 2),
        (1, 2),
        (1.5, 2),
    ]
    assert net.hsms["A"].uses == uses


def test_a_prompted_join_is_retried_and_a_prompt_does_not_disturb_it(net):
    net.run(1).start_service()
    net.lose, began = {Kind.GRANT}, net.now
    net.run(0.75).lose = {Kind.PROMPT}
    assert not net.agents["A"].receive(0, protocol.plain(Kind.PROMPT), net.now)
    assert net.run(0.5).times(Kind.HELLO, since=began) == [0, 1]
    assert not net.said("service_silent")


def test_an_earlier_service_run_is_never_joined_again(net):
    first = net.service
    net.run(1).start_service()
    net.run(1).service = first
    began = net.now
    assert net.run(5).sent(Kind.CHALLENGE, since=began)
    assert not net.sent(Kind.PROOF, since=began)


def test_closing_destroys_every_key_while_some_nodes_are_absent(cold):
    cold.start("B").run(0.25).service.close()
    assert cold.store.hsm.alive == set()


def test_a_handed_over_run_keeps_its_five_periods_through_rotations(net):
    old = net.run(1).sending("AtoB")
    net.start_service()
    last_period = net.run(0.25).rings["B"].runs[0].last_period
    for _ in range(8):
        net.service.rotate()
        assert (old in net.run(0.125).receiving("AtoB")) == (net.service.period <= last_period)


def test_of_four_service_runs_the_second_goes(net):
    net.cut, runs = {"C"}, [net.rings["B"].newest.id]
    for _ in range(3):
        net.run(0.75).start_service()
        runs.append(net.run(0.25).rings["B"].newest.id)
    assert [run.id for run in net.rings["B"].runs] == [runs[0], *runs[2:]]
    net.agents["B"].start_over()
    assert net.rings["B"].accepts(runs[0])


def test_a_forged_prompt_leaves_the_silence_timer_and_the_back_off_as_they_were(cold):
    service, cold.service = cold.service, None
    cold.start("A").run(5).service = service
    agent = cold.run(6).agents["A"]
    deadline = agent.deadline
    agent.receive(0, protocol.plain(Kind.PROMPT), cold.now)
    assert cold.run(0).agents["A"].deadline == deadline
    cold.service, began = None, cold.now
    assert gaps(cold.run(4).times(Kind.HELLO, since=began + TICK_S))[0] <= 0.15 + TICK_S


def test_a_wait_for_the_switch_over_is_reported(net):
    net.run(1).start_service()
    net.cut = {"C"}
    net.start("B").run(1)
    assert [node for node, _ in net.said("holding_over")] == ["A"]
    net.run(10).cut = set()
    assert len(net.run(5).said("holding_over")) == 1
