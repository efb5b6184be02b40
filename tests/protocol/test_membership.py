"""What a Python node says of itself, and what it does with frames while it lacks the time."""

from functools import partial
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from dbc.errors import SecocError
from dbc.frames import FD_FLAGS
from dbc.timings import HOLD_S
from keymgmt.session.time import frames
from keymgmt.session.time.sleep import SleepOrder
from secoc.core.session import working_keys
from secoc.core.session.bus_time import BusTime
from tests.protocol.bench import TOML
from tests.protocol.key_parts import SlowDisk, is_destroyed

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
        assert (node.ready, node.is_settled(), node.working, node.stopped, node.cause) == (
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
        b.wait(2.5)
        assert {flags for *_, flags in b.frames if _[0] == b.time_ids["B"]} == {0}
        assert sum(can_id == b.wire.bus.key_ids["B"][0] for can_id, *_ in b.frames) == 5
        assert (membership(b).ready, membership(b).is_settled()) == (False, False)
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
        assert (membership(b).ready, membership(b).is_settled()) == (True, False)
        assert (b.status("B")["lacking_keys"], b.status("B")["can_start_alone"]) == (["pt/Secret"], True)
        b.wait(0.02)
        assert membership(b).is_settled()

    @pytest.mark.parametrize(("running", "settled"), [("T", False), ("TS", True)])
    def test_and_so_does_a_node_that_is_not_fitted(self, bench, running, settled):
        b = bench(running, "nodes.B.fitted = false", STORED)
        b.start("B", seconds=0.25)
        assert membership(b).is_settled() == settled

    def test_a_revoked_node_is_stopped_and_silent(self, bench):
        b = bench("STAB", toml=STORED)
        b["S"].hardware.keys.revoke("T")
        b["S"].command(lambda station: station.expel("T"))
        b.wait(0.5)
        node = membership(b, "T")
        assert (node.ready, node.is_settled(), node.stopped, "revoked" in node.cause) == (
            False,
            False,
            True,
            True,
        )
        before = b["T"].events.copy()
        assert b.time_ids["T"] not in [can_id for can_id, *_ in b.wait(3) + b.send("Lamp", 0)]
        assert (row(b, "T", "Lamp")["not_sent"], "sync_rejected" in b["T"].events - before) == (
            {"no_key": 1},
            False,
        )

    def test_a_node_is_busy_while_its_reply_waits_for_the_disk(self, bench):
        b = bench("SB", toml=STORED)
        disk = b["B"].machine.membership.wallet._disk = SlowDisk()
        b.rotate()
        b.wait(0.2)
        assert b["B"].machine.busy
        disk.wait()
        b.wait(0.2)
        assert not b["B"].machine.busy

    def test_a_node_that_has_joined_and_is_idle_is_not_busy(self, bench):
        assert not bench("SB", toml=STORED)["B"].machine.busy

    def test_after_a_revocation_it_is_out_of_step_until_it_is_answered(self, bench):
        b = bench("TB", toml=STORED)
        membership(b).domains["pt"].time.runs.sending = None
        assert not membership(b).ready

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
        assert membership(b)._ends.timers.next > b.world.schedule.now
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

    def test_a_frame_wakes_a_node_that_has_missed_the_announcement(self, bench):
        b = bench("TAB", toml=STORED)
        b.wait(6)
        b.deafen("B", [b.time_ids["A"]])
        assert b.flows(seconds=0.2)
        assert frames.TimeKind.WAKING_TAIL not in [
            frames.kind_of(data) for can_id, data, _ in b.frames[-12:] if can_id == b.time_ids["B"]
        ]

    def test_a_program_and_the_service_can_each_wake_the_bus(self, bench):
        b = bench("STAB", toml=STORED)
        for wake in (b.rotate, lambda: b["A"].run(membership(b, "A").wake)):
            b.wait(9)
            assert b.time("B")["asleep"]
            wake()
            b.wait(0.01)
            assert not b.time("B")["asleep"]

    def test_a_sender_that_cannot_send_keeps_the_bus_awake_too(self, bench):
        without(b := bench("T", toml=STORED), "A", "message/1")
        b.start("A")
        for _ in range(20):
            b.send("Long", 0)
            b.send(seconds=0.5)
        assert "asleep" not in b["T"].events

    def test_something_to_send_ends_an_order_to_sleep(self, bench):
        b = bench("TAB", toml=STORED)
        b["A"].run(membership(b, "A").sleep)
        assert b.flows(seconds=0.3)

    def test_told_to_sleep_it_does_not_answer_the_service(self, bench):
        b = bench("TB", toml=STORED)
        b["B"].run(membership(b).sleep)
        b.start("S", seconds=1)
        assert (b.status("B")["joined"], b["B"].events["key_message_rejected"]) == (False, 0)


class TestKeys:
    def keys(self, b, name, message="Door"):
        station, message = b[name].machine, b.wire.bus.messages[message]
        end = station.senders.get(message) or station.receivers[message].verifier
        return [key for key, _ in end.keying.keys]

    def test_a_dropped_run_takes_its_working_keys_with_it_at_once(self, bench):
        b = bench("TAB", toml=STORED)
        for name in "AB":
            (key,) = self.keys(b, name)
            b[name].run(membership(b, name).domains["pt"].time.start_afresh, b.world.schedule.now)
            assert (self.keys(b, name), is_destroyed(key)) == ([], True)
        b.wait(0.11)
        assert b.flows()

    def test_a_volatile_key_goes_at_once_too_when_a_dropped_run_comes_back(self, bench):
        b = bench("STAB")
        b.wait(2)
        node = membership(b, "A")
        node._dropped.update(node.domains["pt"].time.runs.held)
        b["A"].run(node._renew_volatile_keys)
        assert self.keys(b, "A", "Secret") == []
        b.wait(0)
        assert b.flows()

    def test_a_sender_has_one_key_even_if_it_also_receives(self, bench):
        b = bench(
            "STAB",
            toml=STORED.replace("Door = {}", 'Door = { senders = ["A", "C"], receivers = ["A", "B"] }'),
        )
        b.rotate()
        b.wait(1)
        assert (len(b.stored("A").keys["message/1"]), len(self.keys(b, "A"))) == (2, 1)

    def test_keys_are_handed_out_only_when_the_runs_change(self, bench):
        b = bench("TAB", toml=STORED)
        keying = b["A"].machine.senders[b.wire.bus.messages["Door"]].keying
        b.wait(2)
        assert b["A"].machine.senders[b.wire.bus.messages["Door"]].keying is keying

    def test_the_native_plane_has_new_keys_before_they_are_stored_and_is_asked_for_its_counts(self, bench):
        b = bench("TB", toml=STORED)
        plane = b["B"].machine.plane
        plane.commit, plane.collect = Mock(), Mock()
        b["B"].run(membership(b).keys_changed, b.world.schedule.now)
        assert plane.commit.call_count == 1
        b.wait(1)
        assert plane.collect.called

    def test_a_transfer_stays_in_its_period_unless_the_node_has_slept(self, bench):
        b = bench("TAB", toml=STORED)
        ((_, counter),) = b["B"].machine.receivers[b.wire.bus.messages["Long"]].verifier.keying.keys
        counter.pin()
        membership(b).domains["pt"].time.runs.followed.counters["of the pump"] = object()
        b["B"].run(membership(b).keys_changed, b.world.schedule.now)
        assert counter.pinned is not None
        b["B"].run(membership(b).sleep)
        assert counter.pinned is None

    def test_a_static_message_is_left_alone(self, bench):
        b = bench("AB", toml=STORED.replace("Door = {}", 'Door = { key = "k", data_id = 9 }'))
        assert b.flows()

    def test_with_new_time_keys_it_asks_at_once_and_a_program_waits_anew(self, bench):
        without(b := bench("T"), "B", "sync", "pair")
        b.start("B", seconds=2.3)
        b.start("S", seconds=0.2)
        assert membership(b).ready
        assert membership(b)._progress_at > 3.3

    def test_a_message_on_a_former_id_is_blocked_until_the_update_is_finished(self, bench):
        toml = STORED.replace("Lamp = {}", "Lamp.secured = false\nformer_ids = [0x140]")
        b = bench("", toml=toml)
        cleared = b.stored("B")
        without(b, "B", "code/")
        b.start("B", seconds=0)
        assert (len(b["B"].machine.blockade), b.stored("B") != cleared) == (1, True)
        b.start("S", seconds=1)
        assert len(b["B"].machine.blockade) == 0

    def test_after_its_first_keys_a_forgery_counts(self, bench):
        b = bench("TAB", toml=STORED)
        b.inject([(0x100, bytes(20), FD_FLAGS)])
        assert sum(row(b, "B")["rejected"].values()) == 1


class TestPromptness:
    def due(self, b, name):
        return membership(b, name).domains["pt"].time._timer.when - b.world.schedule.now

    @pytest.mark.parametrize(
        "call", [BusTime.need_to_receive, BusTime.announce, partial(BusTime.take_new_keys, stopped=False)]
    )
    def test_a_sleeping_node_looks_at_its_time_at_once(self, bench, call):
        b = bench("TB", toml=STORED)
        b.wait(6)
        call(membership(b).domains["pt"].time, b.world.schedule.now)
        assert self.due(b, "B") == 0

    def test_a_timekeeper_hurries_its_period_for_a_request(self, bench):
        b = bench("TB", toml=STORED)
        b.wait(0.09)  # just after a period has begun
        b.inject([(b.time_ids["A"], frame, 0) for frame in frames.request_frames(bytes(15), waking=False)])
        assert self.due(b, "T") < 0.1

    def test_a_foreign_sync_is_one_event_and_a_new_run_at_once(self, bench):
        b = bench("TB", toml=STORED)
        run, keyring = membership(b).domains["pt"].time.runs.followed, membership(b).wallet.keyring
        forged = frames.sync_frame(keyring.first("sync/pt"), run.id, run.period + 1, switched=True)
        b["T"].machine.ports["pt"].receive(b.time_ids["B"], forged, 0, b.world.schedule.now)
        assert (self.due(b, "T"), b["T"].events["foreign_sync"], b["T"].events["sync_rejected"]) == (0, 1, 0)

    def test_a_program_wakes_the_bus_with_its_very_first_request(self, bench):
        b = bench("B", toml=STORED)
        b.wait(6)
        b["B"].run(membership(b).wake)
        assert frames.TimeKind.WAKING_TAIL in [frames.kind_of(data) for _, data, _ in b.wait(0.01)]

    def test_a_sender_knows_from_its_start_that_only_the_time_is_lacking(self, bench):
        b = bench("", toml=STORED)
        b["A"].start()
        b.send(seconds=0)
        assert row(b, "A")["not_sent"] == {"no_sync": 1}


def test_a_node_does_not_listen_to_its_own_time_id(bench):
    b = bench("TB", toml=STORED)
    b.inject([(b.time_ids["B"], bytes(8), 0)])
    assert (b["T"].events["sync_rejected"], b["B"].events["sync_rejected"]) == (1, 0)


def test_on_several_buses_it_shows_the_highest_period(bench):
    b = bench("TB", toml=STORED)
    membership(b).domains["other"] = Mock(**{"time.status.return_value": {"period": 999}})
    assert b.status("B")["period"] == 999


def test_what_it_could_not_send_counts_as_offered_too(bench):
    b = bench("A", toml=STORED)
    b.send()
    assert membership(b, "A").domains["pt"].messages.traffic() == (1, 0)


class TestFailures:
    @pytest.mark.parametrize("action", ["hear", "tick"])
    def test_a_failure_in_the_time_is_reported_and_tried_again_a_little_later(self, bench, action):
        b = bench("TAB", toml=STORED)
        name = {"hear": "B", "tick": "T"}[action]
        b[name].hardware.hsm_failing = True
        b.wait(1)
        assert 0 < b[name].events["hsm_failed"] < 12
        b[name].hardware.hsm_failing = False
        b.wait(1)
        assert b.flows()

    def test_a_failure_over_a_key_message_is_no_rejection(self, bench, monkeypatch):
        def fail(*_):
            raise SecocError("no randomness")

        b = bench("B", toml=STORED)
        monkeypatch.setattr(membership(b).agent, "receive", fail)
        b.start("S", seconds=0.1)
        assert (b["B"].events["store_failed"] > 0, b["B"].events["key_message_rejected"]) == (True, 0)

    def test_a_failed_tick_is_tried_again_only_after_a_tenth_of_a_second(self, bench, monkeypatch):
        b, tries = bench("TB", toml=STORED), []

        def fail(now):
            tries.append(now)
            assert len(tries) < 20
            raise SecocError("no randomness")

        monkeypatch.setattr(membership(b).domains["pt"].time.member, "tick", fail)
        b.wait(1)
        assert tries[1] - tries[0] == pytest.approx(0.1)

    def test_a_node_that_fails_to_hand_out_a_key_keeps_none_of_the_old_ones(self, bench, monkeypatch):
        b = bench("TAB", toml=STORED)
        monkeypatch.setattr(working_keys.WorkingKeys, "_counted", Mock(side_effect=SecocError("no room")))
        b["B"].run(membership(b).keys_changed, b.world.schedule.now)
        b.wait(3)
        assert (b.flows(), membership(b).is_settled()) == (False, False)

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
        assert (b.flows(), membership(b).ready) == (True, True)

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


def test_a_node_that_is_just_in_step_waits_until_others_can_hear_it(bench):
    b = bench("TA", toml=STORED)
    b.start("B", 0.05)
    assert (membership(b).ready, membership(b).is_settled()) == (True, False)
    b.wait(0.2)
    assert membership(b).is_settled()


def test_a_new_mode_is_told_to_the_service_once(bench):
    b = bench("STAB", toml=STORED)
    station = b["B"].machine
    for joins in (1, 0):
        said = news(b, "B", lambda: b["B"].run(partial(station.observe, set(station.receivers))), 1)
        assert (said.get("joined", 0), b.status("S")["observing"]) == (joins, ["B"])


@pytest.mark.parametrize(("bus", "idle_s", "asks"), [("pt", 0, True), ("other", 0, False), ("pt", 10, False)])
def test_a_node_that_has_missed_frames_asks_for_the_time_unless_it_sleeps(bench, bus, idle_s, asks):
    b = bench("TAB", toml=STORED)
    b.send(seconds=0.3 + idle_s)
    b["B"].run(
        lambda: (
            b["B"].machine.ports["pt"].on_gap(b.world.schedule.now)
            if bus == "pt"
            else membership(b).doubt(bus, 0)
        )
    )
    assert (b.time_ids["B"] in [frame[0] for frame in b.wait(0.1) if len(frame[1]) == 8]) == asks


def test_a_sleeping_node_that_has_stood_still_stays_silent(bench):
    b = bench("TAB", toml=STORED)
    b.wait(10)
    b["B"].run(lambda: b["B"].machine.resume(b.world.schedule.now))
    assert b.wait(1) == []


@pytest.mark.parametrize(("lag_s", "at_once"), [(0.2, 0), (HOLD_S, 1)])
def test_a_frame_is_held_unless_it_came_while_the_node_stood_still(bench, lag_s, at_once):
    b = bench("TAB", toml=STORED)
    b.deafen("B", [0x100])
    (frame,) = (each for each in b.send() if each[0] == 0x100)
    port, now, messages = (
        b["B"].machine.ports["pt"],
        b.world.schedule.now,
        membership(b).domains["pt"].messages,
    )
    messages.hold(sending=True)
    port.lag_s = lag_s
    port.receive(*frame, now)
    assert row(b, "B")["verified"] == at_once
    messages.release(now)
    verifier = b["B"].machine.receivers[b.wire.bus.messages["Door"]].verifier
    assert verifier.vitals.verified_at == pytest.approx(now - lag_s)


def test_whoever_waits_for_a_held_payload_hears_that_it_was_not_sent(bench):
    b, told = bench("TA", toml=STORED), []
    b.stop("T")
    b.wait(10)
    b["A"].machine.senders[b.wire.bus.messages["Door"]].send(
        0x100, b"data", 0, b.world.schedule.now, told.append
    )
    b["A"].wake()
    b.wait(0.3)
    assert [error.reason for error in told] == ["no_sync"]


def test_what_goes_out_plain_counts_as_offered(bench):
    b = bench("A", toml=STORED.replace("Door = {}", 'Door.mode = "observe"'))
    b.send()
    assert membership(b, "A").domains["pt"].messages.traffic() == (1, 0)


def test_a_message_is_unbroken_for_its_time_out_or_else_three_periods(bench):
    b = bench("TB", toml=STORED.replace("Door = {}", "Door.timeout_ms = 500"))
    assert {each.verifier.keying.unbroken_s for each in b["B"].machine.receivers.values()} == {0.5, 3}


def test_a_station_passes_on_the_orders_to_sleep_and_to_wake(bench):
    b = bench("TB", toml=STORED)
    for order in (SleepOrder.ASLEEP, SleepOrder.AWAKE):
        b["B"].run(b["B"].machine.obey, order)
        assert b.time("B")["asleep"] is (order is SleepOrder.ASLEEP)


def test_a_node_that_has_lost_its_sync_key_drops_that_buses_runs(bench, monkeypatch):
    node = membership(bench("TB", toml=STORED))
    monkeypatch.setattr(node.wallet, "held", lambda subject: ())
    node.drop_runs(1)
    assert node.domains["pt"].time.runs.sending is None


class TestSettling:
    def test_a_node_that_has_lost_the_time_again_is_not_settled(self, bench):
        b = bench("TB", toml=STORED)
        b["B"].run(membership(b).wake)
        b.stop("T")
        b.wait(5)
        assert not membership(b).is_settled()

    def test_it_waits_for_the_bus_that_was_last_to_get_the_time(self, bench):
        b = bench("TB", toml=STORED)
        membership(b)._known_at["other"] = b.world.schedule.now
        assert not membership(b).is_settled()

    @pytest.mark.parametrize(("after_s", "settled"), [(0.59, False), (0.61, True)])
    def test_it_gives_a_service_that_it_has_heard_a_moment_to_serve_it(self, bench, after_s, settled):
        b = bench("T", toml=STORED)
        b.start("B", after_s)
        membership(b).agent.service_heard = True
        assert membership(b).is_settled() is settled


class TestStandingStill:
    def resume(self, b):
        b["A"].run(b["A"].machine.resume, b.world.schedule.now)
        return b["A"].machine.senders[b.wire.bus.messages["Door"]]

    def test_a_node_asks_at_once_as_one_that_wakes_and_holds_its_payloads_until_the_answer(self, bench):
        b = bench("TA", toml=STORED)
        b.wait(0.3)
        sender = self.resume(b)
        assert sender.diverted
        said = [frames.kind_of(data) for can_id, data, _ in b.wait(0.015) if can_id == b.time_ids["A"]]
        assert (frames.TimeKind.WAKING_TAIL in said, sender.diverted) == (True, False)

    def test_with_no_answer_they_go_on_after_a_moment(self, bench):
        b = bench("TA", toml=STORED)
        b.stop("T")
        sender = self.resume(b)
        b.wait(HOLD_S + 0.001)
        assert not sender.diverted

    def test_no_answer_is_awaited_from_a_timekeeper_that_was_lost_before(self, bench):
        b = bench("TA", toml=STORED)
        b["A"].run(membership(b, "A").wake)
        b.stop("T")
        b.wait(5)
        assert not self.resume(b).diverted
