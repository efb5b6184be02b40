import gc
import math
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import pytest

import keymgmt
from dbc import traffic
from dbc.errors import InputError, SecocError
from dbc.load import load_vehicle
from keymgmt import protocol
from keymgmt.agent import Agent
from keymgmt.follower import Follower
from keymgmt.generations import Generations
from keymgmt.hsm import HsmError, Use
from keymgmt.keyring import Keyring
from keymgmt.protocol import Entry, Kind, Reason, State
from keymgmt.service import Service
from keymgmt.store import Contents
from tests.keymgmt.network import DBC, TICK_S, TOML, Network
from tests.support import key, message, write_vehicle


@pytest.fixture
def cold(tmp_path):
    return Network(tmp_path)


@pytest.fixture
def net(cold):
    return cold.start(*"ABC").run(0.25)


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


def link_mac(net, node="A"):
    return net.service.peers[node].session.link.mac


def context(net):
    return net.last(Kind.PROOF)[2:34]


def proof_in_hand(net, node="A"):
    net.lose = {Kind.PROOF}
    net.start(node).run(0.05)
    net.lose = set()
    return net.last(Kind.PROOF, node)


class TestJoin:
    def test_each_node_gets_only_its_own_groups_keys(self, net):
        assert net.talking() and all(agent.in_step for agent in net.agents.values())
        assert len({net.sending(name) for name in ("AtoB", "BtoC", "Sealed")}) == 3
        assert (
            net.rings["C"].receiving(net.group("AtoB")) == net.rings["A"].receiving(net.group("BtoC")) == []
        )
        uses = [net.rings["A"].sending(net.group(name)).key.use for name in ("AtoB", "Sealed")]
        assert (uses, net.rings["A"].newest.slots[None][0].key.use) == ([Use.MAC, Use.AEAD], Use.MAC)
        assert net.said("joined")[:4] == [("A", ""), ("B", ""), ("C", ""), (None, "generation 1, period 2")]

    def test_the_device_key_is_used_three_times_and_never_for_rotation(self, net):
        net.service.rotate()
        assert net.run(5).hsms["A"].uses == 3

    def test_a_grant_brings_the_sync_forward_but_not_within_100_ms(self, net):
        assert net.times(Kind.GRANT, since=1) == [7 * TICK_S]
        net.run(0.5)
        period, began = net.service.period, net.now
        net.start("C").run(0)
        assert net.times(Kind.GRANT, "C", began) == [0]
        assert net.rings["C"].newest.floor == net.service.period == period + 1

    def test_a_quiet_vehicle_carries_only_syncs(self, net):
        began = net.now
        net.agents["A"].tick(began)
        net.run(20)
        assert not [entry for entry in net.log if entry[0] >= began]
        assert set(gaps([when for when, _ in net.syncs if when > began])) == {1}

    def test_node_is_in_step_only_once_a_sync_confirms_the_period(self, cold):
        cold.lose = {"sync"}
        assert not cold.start("A").run(0.25).agents["A"].in_step

    def test_a_replayed_proof_changes_nothing(self, net):
        events, session = len(net.events), net.service.peers["A"].session
        assert not net.service.receive("A", 0, net.last(Kind.PROOF), net.now)
        assert (len(net.run(1).events), net.service.peers["A"].session) == (events, session)

    def test_a_completed_join_voids_other_challenges(self, cold):
        held = proof_in_hand(cold)
        cold.start("A").run(0.25)
        assert not cold.service.receive("A", 0, held, cold.now)

    def test_a_proof_is_for_one_node_and_one_service_run(self, cold):
        held = proof_in_hand(cold)
        uses = cold.store.hsm.uses
        assert not cold.service.receive("B", 0, held, cold.now)
        assert not cold.service.receive("A", 0, held[:18] + bytes(8) + held[26:], cold.now)
        assert cold.store.hsm.uses == uses
        assert cold.service.receive("A", 0, held, cold.now) is True

    def test_a_wrong_device_key_is_refused_and_rate_limited(self, cold):
        good = proof_in_hand(cold)
        bad, now = good[:-1] + bytes([good[-1] ^ 1]), cold.now
        results = [
            cold.service.receive("A", 0, *each)
            for each in ((bad, now), (good, now + 0.099), (good, now + 0.1))
        ]
        assert (results, cold.said("refused")) == ([False, False, True], [("A", "bad_proof")])
        assert "grants nothing" in cold.agents["A"].cause

    def test_a_node_with_no_device_key(self, cold):
        held = proof_in_hand(cold)
        cold.store.contents = Contents("S", "")
        assert not cold.service.receive("A", 0, held, cold.now)
        assert set(cold.service.status(cold.now)["nodes"].values()) == {"no device key"}
        with pytest.raises(InputError, match="no device key"):
            cold.start("B")
        del cold.agents["A"]
        began = cold.now
        assert not cold.run(5).sent(Kind.PROMPT, "A", began)

    def test_an_earlier_grant_is_useless_to_a_new_run(self, net):
        grant = net.last(Kind.GRANT)
        proof_in_hand(net)
        assert not net.agents["A"].receive(0, grant, net.now)
        assert not net.rings["A"].epochs

    def test_junk_costs_a_bounded_number_of_device_key_operations(self, cold):
        proof_in_hand(cold)
        for _ in range(50):
            assert not cold.agents["A"].receive(0, protocol.plain(Kind.GRANT, bytes(99)), cold.now)
        assert cold.hsms["A"].uses == 1 + 4
        assert cold.run(2).agents["A"].in_step

    def test_junk_hellos_are_answered_at_a_bounded_rate(self, net):
        hello = protocol.plain(Kind.HELLO, bytes(16))
        assert [net.service.receive("A", 0, hello, 5 + wait) for wait in (0, 0.019, 0.02)] == [
            True,
            False,
            True,
        ]

    @pytest.mark.parametrize("kind", list(Kind))
    def test_malformed_messages_are_of_no_use(self, net, kind):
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

    def test_only_the_first_challenge_that_echoes_the_nonce_is_answered(self, cold):
        cold.lose = {Kind.CHALLENGE}
        agent, challenge = cold.start("A").run(0).agents["A"], cold.last(Kind.CHALLENGE)
        wrong = challenge[:9] + bytes([challenge[9] ^ 1]) + challenge[10:]
        assert [agent.receive(2, each, cold.now) for each in (wrong, challenge, challenge)] == [
            False,
            True,
            False,
        ]
        assert [entry[3] for entry in cold.sent(Kind.PROOF)] == [2]

    def test_authentic_nonsense_is_ignored(self, net):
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

    def test_retries_back_off_with_jitter_and_try_each_bus(self, cold):
        cold.service = None
        waits = gaps(cold.start("A").run(20).times(Kind.HELLO))
        for wait, most in zip(waits, (0.15, 0.3, 0.6, 1.2, 2, 2, 2, 2), strict=False):
            assert max(0.15, 0.75 * most) <= wait <= most + TICK_S
        assert len(set(waits[4:])) > 2
        assert [entry[3] for entry in cold.sent(Kind.HELLO)][:3] == [0, 1, 2]
        assert not cold.said("service_silent")

    @pytest.mark.parametrize(("busy", "wait"), [(set(), 1), ({"A"}, 30)])
    def test_a_lost_grant_is_awaited_longer_while_a_transfer_runs(self, cold, busy, wait):
        cold.lose, cold.busy = {Kind.GRANT}, busy
        assert wait <= gaps(cold.start("A").run(31).times(Kind.HELLO))[0] <= wait + 0.2

    def test_a_lost_ack_is_made_up_for(self, cold):
        cold.lose = {Kind.ACK}
        cold.start(*"ABC").run(0.25).lose = set()
        assert set(cold.service.status(cold.now)["nodes"].values()) == {"behind"}
        assert cold.run(2).service.pending() == []
        assert cold.times(Kind.KEYS, since=cold.times(Kind.GRANT)[0]) == [2]

    def test_differing_configuration_is_named(self, cold, tmp_path_factory):
        toml = TOML.replace("AtoB = {}", "AtoB = { mac_bits = 72 }")
        other = load_vehicle(
            write_vehicle(tmp_path_factory.mktemp("other"), toml, DBC, '[key_service]\nnode = "S"')
        )
        cold.start("A", "C", vehicle=other).run(0.25)
        agent = cold.agents["A"]
        assert (agent.refused, agent.stopped, agent.in_step, cold.agents["C"].in_step) == (
            True,
            False,
            False,
            True,
        )
        assert "differs in pt/AtoB;" in agent.cause
        assert cold.said("refused") == [("A", "mismatch"), (None, "mismatch")]
        assert not agent.receive(0, cold.last(Kind.REFUSAL), cold.now)
        cold.lose, cold.vehicle = {Kind.PROMPT}, other
        cold.start_service()
        assert (cold.run(3).times(Kind.HELLO, since=1), agent.refused, agent.in_step) == ([0, 2], False, True)

    @pytest.mark.parametrize("uses", range(6))
    def test_hsm_failure_during_a_grant_leaves_nothing_behind(self, cold, uses):
        cold.lose = {Kind.GRANT}
        cold.start("A").run(0.25).hsms["A"].uses_left = uses
        with pytest.raises(HsmError):
            cold.agents["A"].receive(0, cold.last(Kind.GRANT), cold.now)
        assert (cold.hsms["A"].alive, cold.rings["A"].epochs) == (set(), [])

    def test_the_planner_knows_the_message_sizes(self, net):
        net.service.rotate()
        net.run(1)
        sizes = len(net.last(Kind.KEYS)), len(net.last(Kind.ACK)), len(net.syncs[0][1])
        assert sizes == (
            traffic.KEYS_BYTES + 2 * traffic.KEY_ENTRY_BYTES,
            traffic.ACK_BYTES,
            traffic.SYNC_BYTES,
        )


class TestSync:
    def test_forged_and_replayed_syncs_move_nothing(self, net):
        old, agent = net.syncs[0][1], net.run(2).agents["A"]
        deadline, period = agent.deadline, net.rings["A"].newest.period
        assert [agent.sync(frame, net.now) for frame in (old, bytes(8), net.syncs[-1][1])] == [
            False,
            False,
            True,
        ]
        assert (agent.deadline, net.rings["A"].newest.period) == (deadline, period)

    @pytest.mark.parametrize(
        ("known", "sent", "read"),
        [
            ((1, 1, 4090), (1, 4100), True),
            ((1, 1, 5), (1, 4100), True),
            ((1, 1, 5), (1, 4101), False),
            ((1, 1, 5), (1, 4), False),
            ((1, 21, 5), (21, 6), True),
            ((1, 21, 5), (1, 6), True),
            ((1, 21, 5), (17, 6), False),
            ((3, 3, 5), (18, 6), True),
            ((3, 3, 5), (19, 6), False),
            ((1, 1, 2**32 - 2), (1, 2**32 - 1), True),
            ((1, 1, 2**32 - 2), (1, 0), False),
        ],
    )
    def test_generation_and_period_are_rebuilt_from_their_low_bits(self, known, sent, read):
        assert protocol.read_sync(key(), protocol.sync_frame(key(), *sent), *known) == (
            sent if read else None
        )

    def test_the_service_reports_a_sync_that_it_did_not_send(self, net):
        forged = protocol.sync_frame(net.service.keys.sync_key, 1, 99)
        for frame in (net.syncs[-1][1], bytes(8), forged):
            net.service.overhear(frame)
        assert [detail[-9:] for _, detail in net.said("foreign_sync")] == ["period 99"]

    def test_revocation_brings_back_a_period_that_was_driven_ahead(self, net):
        net.agents["A"].sync(protocol.sync_frame(net.service.keys.sync_key, 9, 99), net.now)
        net.revoke("C")
        epoch = net.run(0.25).rings["A"].newest
        assert (epoch.period, epoch.active, len(epoch.slots[None])) == (net.service.period, 2, 1)

    def test_the_last_period_stops_the_service(self, net):
        net.service.period = 2**32 - 2
        net.run(1)
        with pytest.raises(SecocError, match="last period"):
            net.run(1)

    def test_three_silent_periods_bring_a_rejoin_that_rotates_nothing(self, net):
        slot, last_sync = net.rings["A"].sending(net.group("Sealed")), net.syncs[-1][0]
        floor, net.lose = slot.epoch.floor, {"sync"}
        net.run(3.5)
        assert net.times(Kind.HELLO, since=last_sync) == [pytest.approx(3.2, abs=TICK_S)]
        assert (net.rings["A"].sending(net.group("Sealed")), slot.epoch.floor, net.service.keys.issued) == (
            slot,
            floor,
            1,
        )
        assert len(net.said("service_silent")) == 3 and ("A", "again") in net.said("joined")
        assert (len(net.hsms["A"].alive), len(net.store.hsm.alive), net.sent(Kind.STOP)) == (5, 10, [])

    def test_returning_syncs_do_not_call_off_a_join(self, net):
        net.lose = {"sync", Kind.GRANT, Kind.KEYS}
        net.run(3.5).lose = {Kind.KEYS}
        assert net.run(1.5).service.pending() == []


class TestRotation:
    def test_make_before_break_and_five_periods_of_grace(self, net):
        old = net.sending("AtoB")
        net.service.rotate()
        net.lose = {Kind.ACK}
        net.run(0.25)
        assert (net.sending("AtoB"), len(net.receiving("AtoB")), net.receiving("AtoB")[0]) == (old, 2, old)
        assert net.service.rotating and net.service.pending() == ["A", "B", "C"]
        net.lose = set()
        net.run(0.25)
        assert net.receiving("AtoB") == [net.sending("AtoB"), old]
        assert (net.service.rotating, net.said("rotated"), len(net.said("keys_received"))) == (
            False,
            [(None, "generation 2")],
            3,
        )
        changes = len(net.changes["B"])
        assert old in net.run(5.9).receiving("AtoB") and len(net.changes["B"]) == changes
        assert old not in net.run(0.2).receiving("AtoB") and len(net.changes["B"]) == changes + 1

    def test_keys_rotate_by_age(self, tmp_path):
        net = Network(tmp_path, "rotate_after_s = 5").start(*"ABC")
        assert [net.run(seconds).service.keys.active for seconds in (4.9, 0.5, 4.5, 0.5)] == [1, 2, 2, 3]
        assert net.service.status(net.now)["key_age_s"] == pytest.approx(0.2, abs=0.05)

    def test_retired_keys_are_destroyed(self, net):
        for _ in range(40):
            net.service.rotate()
            assert net.run(0.125).talking()
        net.run(7)
        assert (net.service.keys.active, len(net.store.hsm.alive), len(net.hsms["B"].alive)) == (41, 10, 6)
        net.service.close()
        assert net.store.hsm.alive == set()

    def test_a_cut_off_node_delays_one_rotation_and_catches_up(self, net):
        net.cut, began = {"C"}, net.now
        net.service.rotate()
        assert net.run(2 - TICK_S).service.rotating and not net.run(TICK_S).service.rotating
        assert net.said("rotated")[-1][1] == "generation 2, without C"
        assert [(e[0] - began, e[3]) for e in net.sent(Kind.KEYS, "C")] == [(0, 0), (0.5, 0), (1.5, 1)]
        net.service.rotate()
        began = net.now
        assert not net.run(0.25).service.rotating
        assert gaps(net.run(16).times(Kind.KEYS, "C", began)) == [0.5, 1, 2, 4, 4, 4]
        net.cut = set()
        assert net.run(4).talking() and net.service.pending() == []
        net.cut = {"C"}
        net.service.rotate()
        assert net.run(1).service.rotating

    def test_acknowledgements_extend_the_wait(self, net):
        net.cut = {"B", "C"}
        net.service.rotate()
        net.run(1).cut = {"C"}
        assert net.run(2.4).service.rotating and not net.run(0.2).service.rotating

    def test_restarts_cannot_put_off_a_switch_over_for_ever(self, net):
        net.cut = {"C"}
        for _ in range(59):
            assert net.start("A").run(1).service.keys.active == 1
            assert net.talking("Sealed") and len(net.receiving("Sealed")) <= 8
        assert (len(net.receiving("Sealed")), len(net.store.hsm.alive)) == (8, 11)
        assert net.start("A").run(1.25).service.keys.active > 1

    def test_a_node_that_misses_only_the_keys_rejoins(self, net):
        net.lose = {Kind.KEYS}
        net.service.rotate()
        assert net.run(6).said("service_silent") and net.service.pending() == [] and net.talking()

    def test_a_rotation_waits_for_the_one_under_way(self, net):
        net.cut = {"C"}
        for _ in range(2):
            net.service.rotate()
            assert net.run(0.25).service.keys.issued == 2
        assert net.run(2).service.keys.active == 3

    def test_a_replayed_state_brings_no_dropped_key_back(self, net):
        states = []
        for _ in range(2):
            net.service.rotate()
            states.append(net.run(0.25).last(Kind.KEYS, "B"))
        keys, epoch = net.run(7).receiving("AtoB"), net.rings["B"].newest
        before = dict(vars(epoch))
        assert all(net.agents["B"].receive(0, state, net.now) for state in states)
        assert (net.receiving("AtoB"), len(keys), vars(epoch)) == (keys, 1, before)

    def test_old_and_forged_acknowledgements_count_for_nothing(self, net):
        old, net.cut = net.last(Kind.ACK), {"A"}
        net.service.rotate()
        net.run(0.25)
        for ack in (old, protocol.seal(key(), Kind.ACK, protocol.ACK.pack(2, False))):
            assert net.service.receive("A", 0, ack, net.now) is False
        assert net.service.pending() == ["A"]

    def test_keys_follow_the_bus_last_heard_on_and_wait_for_a_free_channel(self, net):
        net.busy = {"A"}
        net.service.rotate()
        assert not net.run(0.25).sent(Kind.KEYS)
        net.busy, net.lose = set(), {Kind.KEYS}
        net.agents["A"].receive(3, net.run(0.125).last(Kind.KEYS), net.now)
        net.lose = set()
        net.run(1).service.rotate()
        assert net.run(0).sent(Kind.KEYS)[-1][3] == 3

    def test_an_empty_pool_holds_back_joins_and_rotations(self, net):
        net.keys_left = 1
        net.service.rotate()
        net.start("C").run(1.25)
        assert (net.service.keys.issued, net.agents["C"].in_step, len(net.said("pool_empty"))) == (
            1,
            False,
            1,
        )
        net.keys_left = 99
        assert net.run(0.125).service.keys.issued == 2 and net.run(3).talking()


class TestRestart:
    def test_only_gcm_and_gmac_sending_keys_are_replaced(self, net):
        cmac, gcm = net.sending("AtoB"), net.sending("Sealed")
        net.start("B").run(0.25)
        assert net.service.keys.issued == 1 and ("B", "restarted") in net.said("joined")
        net.cut = {"C"}
        net.start("A").run(0.25)
        held = [slot.key.export() for slot in net.rings["A"].receiving(net.group("Sealed"))]
        assert (net.sending("AtoB"), gcm in held, net.service.keys.active, net.talking()) == (
            cmac,
            False,
            1,
            True,
        )

    def test_old_keys_stay_withheld_when_the_same_run_joins_again(self, net):
        net.cut = {"C"}
        old = net.sending("Sealed")
        net.start("A").run(0.25).agents["A"].deadline = net.now
        assert net.run(0.25).sending("Sealed") != old and ("A", "again") in net.said("joined")

    @pytest.mark.parametrize("notice_lost", [False, True])
    def test_a_superseded_run_is_told_and_stops(self, net, notice_lost):
        first, ring, hsm = net.agents["A"], net.rings["A"], net.hsms["A"]
        net.start("A").run(0.25)
        session, net.agents["A"] = net.service.peers["A"].session, first
        if not notice_lost:
            assert first.receive(0, net.last(Kind.STOP), net.now) is True
        net.run(4)
        assert (first.stopped, ring.epochs, hsm.alive, first.in_step) == (True, [], set(), False)
        assert net.said("stopped") == [(None, "superseded")] and "another run" in first.cause
        assert net.service.peers["A"].session is session
        assert not first.receive(0, protocol.plain(Kind.PROMPT), net.now)
        first.start_over()
        assert first.deadline == math.inf

    def test_starting_over_is_a_new_run(self, net):
        net.agents["A"].start_over()
        assert net.sending("AtoB") is None and net.changes["A"][-1] == net.now
        assert net.run(0.25).talking() and ("A", "restarted") in net.said("joined")


class TestServiceRestart:
    def test_nodes_carry_on_while_it_is_down(self, net):
        keys, net.service = net.sending("AtoB"), None
        assert net.run(30).talking() and net.sending("AtoB") == keys

    def test_senders_switch_over_once_all_have_the_new_keys(self, net):
        old = net.run(1).sending("AtoB")
        net.start_service()
        net.cut = {"C"}
        net.run(1)
        assert (net.sending("AtoB"), len(net.receiving("AtoB")), net.service.pending()) == (old, 2, ["C"])
        assert net.service.status(net.now)["nodes"] == {"A": "joined", "B": "joined", "C": "not joined"}
        net.cut = set()
        for _ in range(64):
            assert net.run(TICK_S).talking()
        assert net.receiving("AtoB") == [net.sending("AtoB"), old]
        period = net.service.period
        while old in net.run(TICK_S).receiving("AtoB"):
            assert net.service.period < period + 6
        assert (net.service.period, len(net.hsms["B"].alive), len(net.sent(Kind.KEYS))) == (period + 6, 6, 1)

    def test_the_switch_over_does_not_wait_for_ever(self, net):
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

    def test_repeated_restarts_keep_the_keys_in_use(self, net):
        old, net.cut = net.sending("BtoC"), {"C"}
        for _ in range(5):
            net.run(0.75).start_service()
        assert (net.run(0.75).sending("BtoC"), len(net.rings["B"].epochs), len(net.hsms["B"].alive)) == (
            old,
            3,
            14,
        )

    def test_keys_that_were_handed_over_end_with_the_next_restart(self, net):
        old = net.sending("AtoB")
        for _ in range(2):
            net.run(1).start_service()
        assert old not in net.run(1).receiving("AtoB")

    def test_forged_prompts_cost_a_hello_twice_a_second(self, net):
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

    def test_a_prompted_join_is_retried_and_a_prompt_does_not_disturb_it(self, net):
        net.run(1).start_service()
        net.lose, began = {Kind.GRANT}, net.now
        net.run(0.75).lose = {Kind.PROMPT}
        assert not net.agents["A"].receive(0, protocol.plain(Kind.PROMPT), net.now)
        assert net.run(0.5).times(Kind.HELLO, since=began) == [0, 1] and not net.said("service_silent")

    def test_an_earlier_service_run_is_never_joined_again(self, net):
        first = net.service
        net.run(1).start_service()
        net.run(1).service = first
        began = net.now
        assert net.run(5).sent(Kind.CHALLENGE, since=began) and not net.sent(Kind.PROOF, since=began)


class TestRevocation:
    def test_every_key_that_it_held_is_void_at_once(self, net):
        kept, lost, sync_key = net.sending("BtoC"), net.sending("AtoB"), net.service.keys.sync_key.export()
        net.revoke("A")
        assert net.service.pending() == ["B", "C"]
        period = net.service.period
        net.run(0)
        assert lost not in net.receiving("AtoB") and net.receiving("BtoC") == [kept]
        assert not net.agents["C"].sync(protocol.sync_frame(key(sync_key), 2, period + 2), net.now)
        assert (net.said("stopped"), net.service.period, net.service.rotating) == (
            [(None, "revoked")],
            period + 1,
            False,
        )
        status = net.service.status(net.now)
        assert (status["nodes"]["A"], status["pending"], status["generation"], status["groups"]) == (
            "revoked",
            [],
            2,
            3,
        )

    def test_it_cannot_join_again_after_everything_restarts(self, net):
        net.revoke("A")
        net.start_service()
        began = net.now
        net.start(*"ABC").run(5)
        assert net.agents["A"].stopped and "revoked" in net.agents["A"].cause and net.talking("BtoC")
        assert net.said("refused") == [("A", "revoked")] and not net.sent(Kind.PROMPT, since=began)
        assert net.last(Kind.REFUSAL)[2:-16] == bytes([Reason.REVOKED])

    @pytest.mark.parametrize("meanwhile", ["nothing", "rotations", "restart"])
    def test_a_node_that_was_cut_off_gives_no_grace_either(self, net, meanwhile):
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

    def test_revocation_during_a_hand_over_ends_the_old_keys(self, net):
        lost, net.cut = net.run(1).sending("AtoB"), {"C"}
        net.start_service()
        net.run(1).revoke("A")
        assert lost not in net.run(0).receiving("AtoB")

    def test_an_old_revocation_does_not_cut_later_hand_overs_short(self, net):
        net.revoke("C")
        old = net.run(1).sending("AtoB")
        net.start_service()
        assert old in net.run(1).receiving("AtoB")

    def test_later_rotations_have_their_grace_again(self, net):
        net.revoke("A")
        net.run(1).service.rotate()
        assert len(net.run(1).receiving("AtoB")) == 2

    def test_a_grant_during_a_rotation_voids_only_what_came_before(self, net):
        net.revoke("A")
        net.run(1).cut = {"C"}
        net.service.rotate()
        assert len(net.start("B").run(0.25).receiving("AtoB")) == 2

    def test_no_grant_while_the_pool_cannot_replace_the_keys(self, net):
        net.keys_left = 2
        net.revoke("A")
        assert not net.start("B").run(0.9).agents["B"].in_step and net.service.pending() == ["B", "C"]
        assert net.keys_left == 2
        net.keys_left = 99
        assert net.run(0.5).talking("BtoC")

    def test_a_grant_that_was_due_waits_for_the_new_keys_too(self, net):
        net.run(0.9).start("B").run(0)
        net.keys_left = 0
        net.revoke("A")
        syncs = len(net.syncs)
        net.lose = {Kind.HELLO}
        assert not net.run(1.5).agents["B"].in_step and len(net.syncs) == syncs + 1

    def test_a_proof_is_used_up_even_if_it_must_wait(self, cold):
        held, cold.keys_left = proof_in_hand(cold), 2
        cold.revoke("B")
        assert [cold.service.receive("A", 0, held, cold.now) for _ in range(2)] == [True, False]

    def test_a_proof_from_before_is_void(self, cold):
        held = proof_in_hand(cold)
        cold.service.expel("A")
        assert not cold.service.receive("A", 0, held, cold.now)

    def test_a_failing_hsm_does_not_keep_it_in(self, net):
        net.store.hsm.uses_left = 0
        net.revoke("A")
        assert net.service.peers["A"].session is None


class TestBookkeeping:
    def test_a_new_agent(self, cold):
        agent = cold.start("A").agents["A"]
        assert (agent.refused, "no answer" in agent.cause) == (False, True)
        assert agent.receive(0, protocol.plain(Kind.PROMPT), cold.now) is True

    def test_a_fault_free_run_finds_every_message_of_use(self, cold, monkeypatch):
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

    def test_closing_destroys_every_key_while_some_nodes_are_absent(self, cold):
        cold.start("B").run(0.25).service.close()
        assert cold.store.hsm.alive == set()

    def test_a_mismatch_is_of_use(self, cold):
        proof_in_hand(cold)
        refusal = protocol.seal(cold.store.device("A").mac, Kind.REFUSAL, b"\1", context(cold))
        assert cold.agents["A"].receive(0, refusal, cold.now) is True

    def test_the_listing_tells_senders_from_receivers_and_default_areas_from_others(self, cold):
        role, sent = cold.vehicle.role("A"), cold.vehicle.role("A").sends[0]

        def digest(side, **changes):
            changed = (replace(sent, layout=replace(sent.layout, **changes)),)
            return protocol.configuration_digest(role._replace(**{"sends": (), side: changed}))

        assert digest("sends") != digest("receives")
        assert digest("sends", area_offset=1) == digest("sends", area_offset=1, area_length=3)

    def test_each_key_change_has_one_key_for_each_group(self, cold):
        with pytest.raises(ValueError, match="zip"):
            cold.service.keys.stage(cold.vehicle.groups, cold.draw(1))
        with pytest.raises(ValueError, match="zip"):
            Generations(cold.vehicle.groups, cold.draw(1))

    def test_a_state_moves_a_node_that_hears_no_sync(self, net):
        net.lose = {"sync"}
        for _ in range(2):
            net.service.rotate()
            net.run(0.25)
        epoch = net.rings["A"].newest
        assert (epoch.active, epoch.period) == (2, net.service.period - 1)

    def test_a_late_state_fills_a_gap_without_becoming_the_newest_key(self, net):
        net.lose = {Kind.KEYS}
        net.service.rotate()
        skipped = net.run(2.25).last(Kind.KEYS)
        net.service.rotate()
        net.run(0.25).lose = set()
        newest = net.run(0.5).sending("AtoB")
        assert net.agents["A"].receive(0, skipped, net.now) and net.sending("AtoB") == newest

    def test_each_replaced_key_has_its_own_five_periods(self, net):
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

    def test_a_handed_over_run_keeps_its_five_periods_through_rotations(self, net):
        old = net.run(1).sending("AtoB")
        net.start_service()
        last_period = net.run(0.25).rings["B"].epochs[0].last_period
        for _ in range(8):
            net.service.rotate()
            assert (old in net.run(0.125).receiving("AtoB")) == (net.service.period <= last_period)

    def test_of_four_service_runs_the_second_goes(self, net):
        net.cut, runs = {"C"}, [net.rings["B"].newest.run]
        for _ in range(3):
            net.run(0.75).start_service()
            runs.append(net.run(0.25).rings["B"].newest.run)
        assert [epoch.run for epoch in net.rings["B"].epochs] == [runs[0], *runs[2:]]
        net.agents["B"].start_over()
        assert net.rings["B"].accepts(runs[0])

    def test_a_forged_prompt_leaves_the_silence_timer_and_the_back_off_as_they_were(self, cold):
        service, cold.service = cold.service, None
        cold.start("A").run(5).service = service
        agent = cold.run(6).agents["A"]
        deadline = agent.deadline
        agent.receive(0, protocol.plain(Kind.PROMPT), cold.now)
        assert cold.run(0).agents["A"].deadline == deadline
        cold.service, began = None, cold.now
        assert gaps(cold.run(4).times(Kind.HELLO, since=began + TICK_S))[0] <= 0.15 + TICK_S

    def test_syncs_do_not_put_off_a_retry(self, net):
        net.lose = {"sync", Kind.HELLO}
        net.run(3.25).lose = {Kind.HELLO}
        began = net.now
        assert len(net.run(6).times(Kind.HELLO, since=began)) >= 4

    def test_a_revocation_ends_a_rotation_and_is_pushed_at_once(self, net):
        net.cut = {"C"}
        net.service.rotate()
        net.run(1.75).revoke("A")
        began = net.now
        assert net.run(0).times(Kind.KEYS, "C", began) == [0]
        assert gaps(net.run(3).times(Kind.KEYS, "C", began)) == [0.5, 1]

    def test_pushes_back_off_from_the_start_after_a_grant_and_an_ack(self, cold):
        cold.lose = {Kind.ACK}
        assert gaps(cold.start("A").run(5.5).times(Kind.KEYS)) == [1, 2]

    def test_a_sync_before_the_first_period_and_a_late_period(self, cold):
        cold.service.overhear(protocol.sync_frame(cold.service.keys.sync_key, 1, 1))
        assert len(cold.said("foreign_sync")) == 1
        cold.service.tick(cold.now)
        cold.service.tick(cold.now + 0.9995)
        assert cold.service.period == 1

    def test_an_ack_of_the_wrong_kind_or_before_a_join_is_ignored(self, cold):
        assert cold.service.receive("A", 0, protocol.plain(Kind.ACK, bytes(21)), cold.now) is False

    def test_a_replaced_ecu_is_not_mistaken_for_a_superseded_run(self, net):
        net.start("A").run(0.25).service.expel("A")
        assert not net.service.peers["A"].superseded


def test_a_follower_collects_every_key_and_takes_no_join_twice(net):
    net.service.rotate()
    net.run(1).start("A").run(1)
    ring = Keyring(lambda: None)
    follower = Follower(net.vehicle, net.store, ring)
    assert all(follower.receive(node, data) for _, node, _, _, data in net.log)
    for name in ("AtoB", "BtoC", "Sealed"):
        assert net.sending(name) in [slot.key.export() for slot in ring.receiving(net.group(name))]
    assert {kind for _, node, kind, _, data in net.log if not follower.receive(node, data)} >= {Kind.GRANT}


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
