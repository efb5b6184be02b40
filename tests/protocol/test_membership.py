"""What a Python node says of itself, and what it does with frames while it lacks the time."""

import pytest
from msgspec.structs import replace

from dbc.errors import SecocError
from keymgmt.session.time import frames
from secoc.core.session import working_keys
from tests.protocol.bench import TOML

pytestmark = pytest.mark.python_only

STORED = TOML.replace('"gcm"', '"cmac"')


def membership(b, name="B"):
    return b[name].machine.membership


def row(b, name, message="Door"):
    return next(each for each in b[name].machine.counts() if each["message"] == message)


def without(b, name, *subjects):
    held = b.stored(name)
    keys = {subject: each for subject, each in held.keys.items() if not subject.startswith(subjects)}
    b[name].hardware.keys.set_holdings(replace(held, keys=keys))


def news(b, name, action, seconds):
    before = b[name].events.copy()
    action()
    b.wait(seconds)
    return dict(b[name].events - before)


class TestReadiness:
    def test_with_its_keys_and_the_time_it_is_ready_and_settled(self, bench):
        b = bench("TB", toml=STORED)
        node, status = membership(b), b.status("B")
        assert (node.ready, node.settled, node.working, node.stopped, node.cause) == (
            True,
            True,
            True,
            False,
            "",
        )
        assert (status["can_start_alone"], status["joined"], status["lacking_keys"]) == (True, False, [])
        assert status["period"] == b.time("T")["period"] > 0
        assert 0.9 < b.time("B")["run_age_s"] < 1
        assert sorted(node.labels.values())[0] == "pt/Door"

    def test_with_no_timekeeper_it_names_them(self, bench):
        b = bench("B", toml=STORED)
        assert (membership(b).ready, membership(b).settled) == (False, False)
        assert "timekeeper of pt; start T, U, `secoc keyserver`" in membership(b).cause
        assert b.time("B") == {
            "timekeeper": None,
            "keeping": False,
            "in_step": False,
            "asleep": False,
            "period": 0,
            "run_age_s": 0,
        }

    def test_with_no_time_keys_it_names_those(self, bench):
        without(b := bench("T"), "B", "sync", "pair", "message")
        b.start("B")
        assert membership(b).cause.startswith("it lacks the keys of the time, pt/Door")
        assert not b.status("B")["can_start_alone"]

    def test_in_another_vehicle_it_says_so_unless_it_has_the_time(self, bench):
        b = bench("B")
        membership(b).agent.misplaced = "elsewhere"
        assert membership(b).cause == "elsewhere"
        b.start("T", seconds=1)
        assert membership(b).cause == ""

    @pytest.mark.parametrize(("heard", "wait_s"), [(False, 0.3), (True, 3)])
    def test_a_program_waits_a_little_for_keys_that_the_service_may_bring(self, bench, heard, wait_s):
        b = bench("T")
        b.start("B", seconds=wait_s - 0.01)
        membership(b).agent.service_heard = heard
        assert (membership(b).ready, membership(b).settled) == (True, False)
        assert (b.status("B")["lacking_keys"], b.status("B")["can_start_alone"]) == (["pt/Secret"], True)
        b.wait(0.02)
        assert membership(b).settled

    @pytest.mark.parametrize(("running", "settled"), [("T", False), ("TS", True)])
    def test_and_so_does_a_node_that_is_not_fitted(self, bench, running, settled):
        b = bench(running, "nodes.B.fitted = false", STORED)
        b.start("B", seconds=0.25)
        assert membership(b).settled == settled

    def test_a_revoked_node_is_stopped_and_silent(self, bench):
        b = bench("STAB", toml=STORED)
        b["S"].hardware.keys.revoke("T")
        b["S"].command(lambda station: station.expel("T"))
        b.wait(0.5)
        node = membership(b, "T")
        assert (node.ready, node.settled, node.stopped, "revoked" in node.cause) == (False, False, True, True)
        before = b["T"].events.copy()
        assert b.time_ids["T"] not in [can_id for can_id, *_ in b.wait(3) + b.send("Lamp", 0)]
        assert (row(b, "T", "Lamp")["not_sent"], "sync_rejected" in b["T"].events - before) == (
            {"no_key": 1},
            False,
        )

    def test_a_new_timekeeper_is_busy_until_others_have_asked(self, bench):
        b = bench("", toml=STORED)
        b.start("T", seconds=0.04)
        assert b["T"].machine.busy
        b.wait(0.1)
        assert not b["T"].machine.busy


class TestWithoutTheTime:
    def test_a_frame_waits_a_quarter_of_a_second_and_is_then_no_rejection(self, bench):
        b = bench("TA", toml=STORED)
        b.deafen("A", b.wire.bus.key_ids["A"])
        b.stop("T")
        b.start("B", seconds=0)
        b.send(seconds=0.1)
        b.send(seconds=0.24)
        assert b["B"].machine.busy
        b.wait(0.02)
        assert (b["B"].machine.busy, row(b, "B")["rejected"]) == (False, {})

    def test_a_starting_sender_refuses_at_once(self, bench):
        b = bench("A", toml=STORED)
        b.send(seconds=0)
        assert row(b, "A")["not_sent"] == {"no_sync": 1}

    def test_a_sleeping_one_holds_a_bounded_number(self, bench, monkeypatch):
        monkeypatch.setattr(working_keys, "_HELD_FRAMES", 2)
        b = bench("TA", toml=STORED)
        b.wait(6)
        b.stop("T")
        for _ in range(3):
            b.send(seconds=0)
        assert row(b, "A")["not_sent"] == {"no_sync": 1}
        b.wait(0.25)
        assert row(b, "A")["not_sent"] == {"no_sync": 3}

    def test_each_change_of_its_time_is_reported_once(self, bench):
        b = bench("TAB", toml=STORED)
        assert (b["T"].events["keeping_time"], b["B"].events["following"]) == (1, 1)
        b["B"].run(membership(b).wake)
        assert news(b, "B", lambda: b.stop("T"), 5) == {"time_lost": 1}
        assert news(b, "B", lambda: b["B"].run(membership(b).sleep), 1) == {"asleep": 1}
        assert not membership(b).ready
        b.start("U")
        assert news(b, "B", lambda: b["B"].run(membership(b).wake), 1) == {"awake": 1, "following": 1}


class TestSleep:
    def test_asleep_it_stays_ready_and_a_waiting_program_does_not_wake_it(self, bench):
        b = bench("TB", toml=STORED)
        b.wait(6)
        b["B"].run(membership(b).keep_asking)
        assert (b.wait(1), membership(b).ready, b.time("B")["asleep"]) == ([], True, True)

    @pytest.mark.parametrize("ordered", [False, True])
    def test_but_one_that_lacks_the_time_asks_again_unless_it_is_told_to_sleep(self, bench, ordered):
        b = bench("B", toml=STORED)
        b.wait(6)
        if ordered:
            b["B"].run(membership(b).sleep)
        b["B"].run(membership(b).keep_asking)
        assert bool(b.wait(0.1)) != ordered

    def test_something_to_send_ends_an_order_to_sleep(self, bench):
        b = bench("TAB", toml=STORED)
        b["A"].run(membership(b, "A").sleep)
        assert b.flows(seconds=0.3)

    def test_told_to_sleep_it_does_not_answer_the_service(self, bench):
        b = bench("TB", toml=STORED)
        b["B"].run(membership(b).sleep)
        b.start("S", seconds=1)
        assert (b.status("B")["joined"], b["B"].events["key_message_rejected"]) == (False, 0)


class TestFailures:
    def test_when_keys_cannot_be_handed_out_it_is_not_ready_and_tries_again(self, bench, monkeypatch):
        def fail(*_):
            raise SecocError("no room for a counter")

        b = bench("TA", toml=STORED)
        with monkeypatch.context() as patch:
            patch.setattr(working_keys.WorkingKeys, "_counted", fail)
            b.start("B")
            assert (membership(b).working, membership(b).cause) == (False, "no room for a counter")
        assert b["B"].events["store_failed"]
        b.wait(0.11)
        assert b.flows()

    def test_a_failure_while_it_joins_is_reported_and_passes(self, bench, monkeypatch):
        def fail(size):
            raise SecocError("no randomness")

        b = bench("TB", toml=STORED)
        with monkeypatch.context() as patch:
            patch.setattr(membership(b).agent, "_random", fail)
            patch.setattr(membership(b).agent, "deadline", 0)
            b["B"].run(membership(b)._tick, 1)
        assert b["B"].events["store_failed"] == 1

    def test_a_timekeeper_that_cannot_check_a_sync_gives_up_its_run(self, bench):
        b = bench("TAB", toml=STORED)
        b["T"].hardware.hsm_failing = True
        b.inject([(b.time_ids["A"], bytes([frames.TimeKind.SYNC << 4]) + bytes(7), 0)])
        assert (b["T"].events["hsm_failed"] > 0, b.time("T")["timekeeper"]) == (True, None)
        b["T"].hardware.hsm_failing = False
        b.wait(1)
        assert b.flows()

    def test_an_hsm_that_was_reset_costs_a_join_and_no_counter(self, bench):
        b = bench("STAB", toml=STORED)
        recorded, joins = b.send(), b["B"].events["joined"]
        b["B"].hardware.hsm_resets += 1
        b["B"].run(membership(b).start_over)
        assert (membership(b).cause, b["B"].machine.receivers.popitem()[1].verifier.keying.keys) == (
            "the HSM has lost its keys",
            (),
        )
        b.wait(0.5)
        assert (b["B"].events["joined"], b.inject(recorded), b.flows()) == (joins + 1, False, True)
