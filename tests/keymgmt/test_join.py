"""A node's challenge and response with the key service."""

from dataclasses import replace

import pytest

from dbc.config.load import load_vehicle
from dbc.errors import InputError
from dbc.planner import traffic
from keymgmt.hsm import HsmError, Use
from keymgmt.session.v1 import protocol
from keymgmt.session.v1.agent import Agent
from keymgmt.session.v1.protocol import Entry, Kind, State
from keymgmt.session.v1.service import Service
from keymgmt.store import Contents
from tests.keymgmt.network import DBC, TICK_S, TOML, gaps, proof_in_hand
from tests.support import write_vehicle


def link_mac(net, node="A"):
    return net.service.peers[node].session.link.mac


def context(net):
    return net.last(Kind.PROOF)[2:34]


def test_each_node_gets_only_its_own_groups_keys(net):
    assert net.talking()
    assert all(agent.in_step for agent in net.agents.values())
    assert len({net.sending(name) for name in ("AtoB", "BtoC", "Sealed")}) == 3
    assert net.rings["C"].receiving(net.group("AtoB")) == net.rings["A"].receiving(net.group("BtoC")) == []
    uses = [net.rings["A"].sending(net.group(name)).key.use for name in ("AtoB", "Sealed")]
    assert uses == [Use.MAC, Use.AEAD]
    assert net.rings["A"].newest.keys[None][0].key.use == Use.MAC
    assert net.said("joined")[:4] == [("A", ""), ("B", ""), ("C", ""), (None, "generation 1, period 2")]


def test_the_device_key_is_used_three_times_and_never_for_rotation(net):
    net.service.rotate()
    assert net.run(5).hsms["A"].uses == 3


def test_a_grant_brings_the_sync_forward_but_not_within_100_ms(net):
    assert net.times(Kind.GRANT, since=1) == [7 * TICK_S]
    net.run(0.5)
    period, began = net.service.period, net.now
    net.start("C").run(0)
    assert net.times(Kind.GRANT, "C", began) == [0]
    assert net.rings["C"].newest.floor == net.service.period == period + 1


def test_a_quiet_vehicle_carries_only_syncs(net):
    began = net.now
    net.agents["A"].tick(began)
    net.run(20)
    assert not [entry for entry in net.log if entry[0] >= began]
    assert set(gaps([when for when, _ in net.syncs if when > began])) == {1}


def test_node_is_in_step_only_once_a_sync_confirms_the_period(cold):
    cold.lose = {"sync"}
    assert not cold.start("A").run(0.25).agents["A"].in_step


def test_a_replayed_proof_changes_nothing(net):
    events, session = len(net.events), net.service.peers["A"].session
    assert not net.service.receive("A", 0, net.last(Kind.PROOF), net.now)
    assert len(net.run(1).events) == events
    assert net.service.peers["A"].session == session


def test_a_completed_join_voids_other_challenges(cold):
    held = proof_in_hand(cold)
    cold.start("A").run(0.25)
    assert not cold.service.receive("A", 0, held, cold.now)


def test_a_proof_is_for_one_node_and_one_service_run(cold):
    held = proof_in_hand(cold)
    uses = cold.store.hsm.uses
    assert not cold.service.receive("B", 0, held, cold.now)
    assert not cold.service.receive("A", 0, held[:18] + bytes(8) + held[26:], cold.now)
    assert cold.store.hsm.uses == uses
    assert cold.service.receive("A", 0, held, cold.now) is True


def test_a_wrong_device_key_is_refused_and_rate_limited(cold):
    good = proof_in_hand(cold)
    bad, now = good[:-1] + bytes([good[-1] ^ 1]), cold.now
    results = [
        cold.service.receive("A", 0, *each) for each in ((bad, now), (good, now + 0.099), (good, now + 0.1))
    ]
    assert results == [False, False, True]
    assert cold.said("refused") == [("A", "bad_proof")]
    assert "grants nothing" in cold.agents["A"].cause


def test_a_node_with_no_device_key(cold):
    held = proof_in_hand(cold)
    cold.store.contents = Contents("S", "")
    assert not cold.service.receive("A", 0, held, cold.now)
    assert set(cold.service.status(cold.now)["nodes"].values()) == {"no device key"}
    with pytest.raises(InputError, match="no device key"):
        cold.start("B")
    del cold.agents["A"]
    began = cold.now
    assert not cold.run(5).sent(Kind.PROMPT, "A", began)


def test_an_earlier_grant_is_useless_to_a_new_run(net):
    grant = net.last(Kind.GRANT)
    proof_in_hand(net)
    assert not net.agents["A"].receive(0, grant, net.now)
    assert not net.rings["A"].runs


def test_junk_costs_a_bounded_number_of_device_key_operations(cold):
    proof_in_hand(cold)
    for _ in range(50):
        assert not cold.agents["A"].receive(0, protocol.plain(Kind.GRANT, bytes(99)), cold.now)
    assert cold.hsms["A"].uses == 1 + 4
    assert cold.run(2).agents["A"].in_step


def test_junk_hellos_are_answered_at_a_bounded_rate(net):
    hello = protocol.plain(Kind.HELLO, bytes(16))
    assert [net.service.receive("A", 0, hello, 5 + wait) for wait in (0, 0.019, 0.02)] == [True, False, True]


@pytest.mark.parametrize("kind", list(Kind))
def test_malformed_messages_are_of_no_use(net, kind):
    junk = [
        b"",
        b"\1",
        bytes([2, kind]) + bytes(16),
        *(protocol.plain(kind, bytes(n)) for n in (1, 17, 21, 24, 64)),
    ]
    for data in junk:
        assert net.service.receive("A", 0, data, net.now) is False
        assert net.agents["A"].receive(0, data, net.now) is False
    assert net.run(1).talking()


def test_only_the_first_challenge_that_echoes_the_nonce_is_answered(cold):
    cold.lose = {Kind.CHALLENGE}
    agent, challenge = cold.start("A").run(0).agents["A"], cold.last(Kind.CHALLENGE)
    wrong = challenge[:9] + bytes([challenge[9] ^ 1]) + challenge[10:]
    assert [agent.receive(2, each, cold.now) for each in (wrong, challenge, challenge)] == [
        False,
        True,
        False,
    ]
    assert [entry[3] for entry in cold.sent(Kind.PROOF)] == [2]


def test_authentic_nonsense_is_ignored(net):
    stranger = State(9, 9, 9, 0, False, (Entry(2, 9, False, bytes(24)),)).pack()
    for kind, body in (
        (Kind.KEYS, b"short"),
        (Kind.KEYS, stranger),
        (Kind.KEYS, stranger[:-1]),
        (Kind.STOP, b"\x63"),
    ):
        assert net.agents["A"].receive(0, protocol.seal(link_mac(net), kind, body), net.now) is False
    ahead = protocol.seal(link_mac(net), Kind.ACK, protocol.ACK.pack(2, False))
    assert net.service.receive("A", 0, ahead, net.now) is False
    proof_in_hand(net)
    grant = protocol.seal(net.store.device("A").mac, Kind.GRANT, bytes(50), context(net))
    assert net.agents["A"].receive(0, grant, net.now) is False


def test_retries_back_off_with_jitter_and_try_each_bus(cold):
    cold.service = None
    waits = gaps(cold.start("A").run(20).times(Kind.HELLO))
    for wait, most in zip(waits, (0.15, 0.3, 0.6, 1.2, 2, 2, 2, 2), strict=False):
        assert max(0.15, 0.75 * most) <= wait <= most + TICK_S
    assert len(set(waits[4:])) > 2
    assert [entry[3] for entry in cold.sent(Kind.HELLO)][:3] == [0, 1, 2]
    assert not cold.said("service_silent")


def test_each_lost_grant_doubles_the_wait_for_the_next_up_to_16_s(cold):
    cold.lose = {Kind.GRANT}
    assert gaps(cold.start("A").run(50).times(Kind.PROOF)) == [1, 2, 4, 8, 16, 16]


def test_the_service_gives_a_node_longer_each_time_that_its_grant_is_not_acknowledged(cold):
    cold.lose = {Kind.GRANT, Kind.KEYS}
    cold.start("A")
    assert [cold.run(wait).patience["A"] for wait in (6, 6, 6, 16)] == [4, 8, 16, 16]
    cold.lose = set()
    cold.run(16).start("A").run(1).service.rotate()
    assert cold.run(1).patience["A"] == 1


def test_a_challenge_to_an_earlier_hello_is_still_answered(cold):
    cold.lose = {Kind.CHALLENGE}
    first = cold.start("A").run(0).last(Kind.CHALLENGE)
    cold.run(5).agents["A"].receive(0, first, cold.now)
    assert cold.run(0.25).agents["A"].in_step


def test_a_grant_that_comes_after_the_next_hello_is_still_taken(cold):
    cold.lose = {Kind.GRANT}
    cold.start("A").run(0.25).lose = {Kind.CHALLENGE}
    cold.run(5).agents["A"].receive(0, cold.last(Kind.GRANT), cold.now)
    assert cold.rings["A"].sending(cold.group("AtoB"))


def test_a_node_that_hears_no_sync_after_its_joins_waits_longer_until_it_has_heard_one(cold):
    cold.lose = {"sync"}
    waits = gaps(cold.start("A").run(20).times(Kind.HELLO))
    assert [int(wait) for wait in waits] == [3, 4, 6]
    cold.lose = set()
    cold.run(2).lose = {"sync"}
    began = cold.now
    assert cold.run(4).times(Kind.HELLO, since=began)


def test_a_lost_ack_is_made_up_for(cold):
    cold.lose = {Kind.ACK}
    cold.start(*"ABC").run(0.25).lose = set()
    assert set(cold.service.status(cold.now)["nodes"].values()) == {"behind"}
    assert cold.run(2).service.pending() == []
    assert cold.times(Kind.KEYS, since=cold.times(Kind.GRANT)[0]) == [2]


def test_differing_configuration_is_named(cold, tmp_path_factory):
    toml = TOML.replace("AtoB = {}", "AtoB = { mac_bits = 72 }")
    other = load_vehicle(
        write_vehicle(tmp_path_factory.mktemp("other"), toml, DBC, '[key_service]\nnode = "S"')
    )
    cold.start("A", "C", vehicle=other).run(0.25)
    agent = cold.agents["A"]
    assert agent.refused
    assert not agent.stopped
    assert not agent.in_step
    assert cold.agents["C"].in_step
    assert "differs in pt/AtoB;" in agent.cause
    assert cold.said("refused") == [("A", "mismatch"), (None, "mismatch")]
    assert not agent.receive(0, cold.last(Kind.REFUSAL), cold.now)
    cold.lose, cold.vehicle = {Kind.PROMPT}, other
    cold.start_service()
    assert cold.run(3).times(Kind.HELLO, since=1) == [0, 2]
    assert not agent.refused
    assert agent.in_step


@pytest.mark.parametrize("uses", range(6))
def test_hsm_failure_during_a_grant_leaves_nothing_behind(cold, uses):
    cold.lose = {Kind.GRANT}
    cold.start("A").run(0.25).hsms["A"].uses_left = uses
    with pytest.raises(HsmError):
        cold.agents["A"].receive(0, cold.last(Kind.GRANT), cold.now)
    assert cold.hsms["A"].alive == set()
    assert cold.rings["A"].runs == []


def test_the_planner_knows_the_message_sizes(net):
    net.service.rotate()
    net.run(1)
    sizes = len(net.last(Kind.KEYS)), len(net.last(Kind.ACK)), len(net.syncs[0][1])
    assert sizes == (traffic.KEYS_BYTES + 2 * traffic.KEY_ENTRY_BYTES, traffic.ACK_BYTES, traffic.SYNC_BYTES)


def test_a_new_agent(cold):
    agent = cold.start("A").agents["A"]
    assert not agent.refused
    assert "no answer" in agent.cause
    assert agent.receive(0, protocol.plain(Kind.PROMPT), cold.now) is True


def test_a_fault_free_run_finds_every_message_of_use(cold, monkeypatch):
    results = []
    for machine in (Agent, Service):

        def noting(*arguments, receive=machine.receive):
            results.append((arguments[-2][1], receive(*arguments)))

        monkeypatch.setattr(machine, "receive", noting)
    cold.start(*"ABC").run(1).service.rotate()
    cold.run(1).agents["A"].receive(0, protocol.plain(Kind.PROMPT), cold.now)
    cold.run(1)
    assert {used for kind, used in results if kind != Kind.PROMPT} == {True}
    assert cold.said("rotation_started") == [(None, "generation 2")]


def test_a_mismatch_is_of_use(cold):
    proof_in_hand(cold)
    refusal = protocol.seal(cold.store.device("A").mac, Kind.REFUSAL, b"\1", context(cold))
    assert cold.agents["A"].receive(0, refusal, cold.now) is True


def test_a_forged_refusal_is_of_no_use(cold):
    proof_in_hand(cold)
    refusal = protocol.seal(cold.store.device("B").mac, Kind.REFUSAL, b"\1", context(cold))
    assert cold.agents["A"].receive(0, refusal, cold.now) is False


def test_the_listing_tells_senders_from_receivers_and_default_areas_from_others(cold):
    role, sent = cold.vehicle.role("A"), cold.vehicle.role("A").sends[0]

    def digest(side, **changes):
        changed = (replace(sent, layout=replace(sent.layout, **changes)),)
        return protocol.configuration_digest(role._replace(**{"sends": (), side: changed}))

    assert digest("sends") != digest("receives")
    assert digest("sends", area_offset=1) == digest("sends", area_offset=1, area_length=3)


def test_pushes_back_off_from_the_start_after_a_grant_and_an_ack(cold):
    cold.lose = {Kind.ACK}
    assert gaps(cold.start("A").run(5.5).times(Kind.KEYS)) == [1, 2]


def test_an_ack_of_the_wrong_kind_or_before_a_join_is_ignored(cold):
    assert cold.service.receive("A", 0, protocol.plain(Kind.ACK, bytes(21)), cold.now) is False
