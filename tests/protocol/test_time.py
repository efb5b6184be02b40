"""Time from a peer: starts, replays, failover and changes of run."""

from random import Random

import pytest

from keymgmt.session.time import frames
from secoc.core.freshness import SendError
from secoc_tools.simulation.insider import Insider


class TestStart:
    @pytest.mark.parametrize("timekeeper", "TUS")
    def test_any_one_timekeeper_is_enough(self, bench, timekeeper):
        b = bench(timekeeper + "AB")
        assert b.flows()
        assert b.keeping() == timekeeper

    @pytest.mark.python_only
    @pytest.mark.parametrize(("lag_s", "periods"), [(0, 10), (0.5, 2)])
    def test_a_timekeeper_that_reads_late_hurries_its_periods_less(self, bench, lag_s, periods):
        b = bench("TA")
        b["T"].machine.ports["pt"].lag_s = lag_s
        b.restart("A", seconds=1)
        before = b.time("T")["period"]
        for _ in range(20):
            b.restart("A", seconds=0.05)
        assert b.time("T")["period"] - before == periods

    def test_nothing_is_written(self, bench):
        b = bench()
        writes = [host.hardware.store_writes for host in b.world.hosts]
        b.restart("STUABC", seconds=3)
        assert [host.hardware.store_writes for host in b.world.hosts] == writes

    @pytest.mark.python_only
    def test_without_a_timekeeper_a_node_is_not_ready_and_says_whom_to_start(self, bench):
        a = bench("AB")["A"].machine
        assert not a.ready
        assert "start T, U, `secoc keyserver`" in a.membership.cause
        with pytest.raises(SendError, match="no timekeeper has answered"):
            a.senders[a.role.message("Door")].send(0x100, b"data", 0, 0)

    @pytest.mark.python_only
    def test_gcm_messages_alone_wait_for_the_service(self, bench):
        b = bench()
        assert b["A"].machine.ready
        assert b.status("A")["lacking_keys"] == ["pt/Secret"]
        assert not b.flows("Secret")
        b.start("S", seconds=3)
        assert b.flows("Secret")

    @pytest.mark.parametrize("head_start_ms", range(0, 50, 1))
    def test_two_timekeepers_that_boot_together_begin_one_run(self, bench, head_start_ms):
        b = bench("")
        b.start("UAB", seconds=head_start_ms / 1000)
        b.start("T", seconds=0.04)
        assert b.flows()
        assert b["T"].events["keeping_time"] + b["U"].events["keeping_time"] == 1

    def test_junk_on_every_time_id_does_not_hold_it_up(self, bench):
        b, random = bench("TA"), Random(1)
        b["B"].start()
        b.inject((random.choice(list(b.time_ids.values())), random.randbytes(8), 0) for _ in range(150))
        assert b.flows()

    def test_forged_requests_from_an_earlier_timekeeper_do_not_hold_it_up(self, bench):
        b = bench("AB")
        b["U"].start()
        requests = (frames.request_frames(bytes([n]) * 15, waking=True) for n in range(40))
        b.inject((b.time_ids["T"], frame, 0) for request in requests for frame in request)
        assert b.keeping() == "U"


@pytest.mark.python_only
class TestRetries:
    def test_those_that_arrive_together_get_one_answer(self, bench):
        b = bench("T")
        request = [(b.time_ids["A"], frame, 0) for frame in frames.request_frames(bytes(15), waking=True)]
        for wait_s, answers in ((0, 1), (0, 1), (0.02, 2)):
            b.wait(wait_s)
            b.inject(request)
            b.wait(0.002)
            assert sum(data[0] == 0x80 for _, data, _ in b.frames) == answers


class TestReplay:
    @pytest.mark.parametrize("cut", ["B", "AB", "TB", "TUABC"])
    def test_nothing_is_delivered_again_after_a_power_cut(self, bench, cut):
        b = bench()
        b.drive(0.3, "Door")
        drive = list(b.frames)
        b.restart(cut, seconds=0)
        assert not b.inject(drive + drive)
        b.wait(1)
        assert b.flows()

    def test_a_whole_drive_wakes_no_node_that_has_no_timekeeper(self, bench):
        b = bench()
        b.drive(0.3, "Door")
        b.stop("TUABC")
        b.start("B")
        assert not b.inject(b.frames)
        assert not b["B"].machine.ready

    def test_a_restarted_sender_does_not_repeat_its_counters(self, bench):
        b = bench()
        for _ in range(5):
            b.restart("A", seconds=0.11)
            assert b.flows()

    def test_a_run_that_was_dropped_cannot_be_brought_back(self, bench):
        b = bench()
        b.drive(0.3, "Door")
        drive = list(b.frames)
        b.restart("T")
        b.drive(5, "Door")
        b.stop("TU")
        assert not b.inject(drive)

    def test_a_node_that_missed_many_frames_catches_up_at_the_next_period(self, bench):
        b = bench()
        b.deafen("B", [0x100])
        for _ in range(300):
            b.send(seconds=0.001)
        b.deafen("B", [])
        b.wait(1)
        assert b.flows()


class TestFailover:
    def test_the_second_takes_over_and_nothing_is_lost(self, bench):
        b = bench()
        b.stop("T")
        assert b.drive(8, "Door", "Lock") == 0
        assert b.keeping() == "U" == b.time("A")["timekeeper"]

    def test_nobody_preempts(self, bench):
        b = bench("UAB")
        b.start("TS")
        assert b.drive(5, "Door") == 0
        assert b.keeping() == "U"

    def test_a_timekeeper_that_cannot_hear_is_left(self, bench):
        b = bench()
        b["T"].controllers["pt"].loss = 1
        b.restart("B")
        assert b.flows()
        assert b.time("A")["timekeeper"] == "U"
        assert b.drive(5, "Door") == 0

    def test_after_a_partition_the_later_one_yields(self, bench):
        b = bench()
        for name in "UB":
            b[name].controllers["pt"].side = 1
        b.drive(1, "Door", "Lock")
        b.restart("A")
        b.drive(4, "Door", "Lock")
        assert b.keeping() == "TU"
        for name in "UB":
            b[name].controllers["pt"].side = 0
        b.drive(2, "Door", "Lock")
        assert b.keeping() == "T"
        assert b.flows()
        assert b.flows("Lock")

    def test_the_later_one_yields_even_if_the_earlier_answers_a_second_late(self, bench):
        b = bench()
        slow = b["T"].controllers["pt"]
        hear = slow.hear
        slow.hear = lambda *heard: b.world.schedule.at(b.world.schedule.now + 1, hear, *heard)
        b.restart("B")
        b.drive(15, "Door")
        assert b.keeping() == "T"
        assert b.drive(3, "Door") == 0

    def test_an_old_answer_does_not_keep_a_node_with_a_dead_timekeeper(self, bench):
        b = bench()
        b.restart("A", seconds=0.11)
        request = [frame for frame in b.frames if frame[0] == b.time_ids["A"] and len(frame[1]) == 8][-2:]
        b.stop("TUBC")
        b.start("UB", seconds=0.03)
        b.inject(request)
        b.wait(1.4)
        assert b.flows()

    def test_a_replayed_beacon_draws_ever_fewer_requests(self, bench):
        b = bench()
        beacon = [frame for frame in b.frames if frame[1][0] >> 4 in (5, 6)][:2]
        b.restart("T")
        b.drive(5, "Door")
        b.frames.clear()
        for _ in range(200):
            b.inject(beacon)
            b.send(seconds=0.1)
        assert 4 < sum(can_id == b.time_ids["B"] and data[0] >> 4 == 1 for can_id, data, _ in b.frames) < 12

    def test_a_node_is_not_ready_while_it_hears_no_sync(self, bench):
        b = bench("TAB")
        b.stop("T")
        b.drive(4, "Door")
        assert not b["A"].machine.ready
        b.start("U")
        assert b["A"].machine.ready

    @pytest.mark.python_only
    def test_it_reports_that_once(self, bench):
        b = bench("TAB")
        b.stop("T")
        b.drive(4, "Door")
        assert b["A"].events["time_lost"] == 1

    def test_a_run_that_ends_by_age_loses_nothing(self, bench):
        b = bench("STUABC", top="key_service.rotate_after_s = 3")
        b.wait(2)
        assert b.drive(12, "Door", "Long", "Secret") == 0
        assert (
            len({data for can_id, data, _ in b.frames if can_id == b.time_ids["T"] and data[0] >> 4 == 5}) > 2
        )

    @pytest.mark.parametrize(
        ("periods", "heard"), [(1, True), (2, True), (100, True), (4000, True), (3, False), (100, False)]
    )
    @pytest.mark.parametrize("victim", "AB")
    def test_a_sync_that_an_insider_forges_opens_no_replay(self, bench, periods, heard, victim):
        b = bench(running="")
        insider = Insider(b.world, b.world.vehicle.domains[0])
        b.start("TUABC", seconds=1)
        insider.attack(b[victim], periods, timekeeper_hears=heard)
        b.drive(1, "Door", "Lamp")
        assert b["T"].events["foreign_sync"] == heard
        assert b.flows("Door")

    def test_a_node_that_was_pushed_ahead_unheard_gets_the_run_ended(self, bench):
        b = bench(running="")
        insider = Insider(b.world, b.world.vehicle.domains[0])
        b.start("TUABC", seconds=1)
        b.drive(0.5, "Door")
        for periods in (2, 4, 6):
            insider.attack(b["C"], periods, timekeeper_hears=False)
        b.drive(1, "Door")
        assert b["T"].events["foreign_sync"] == 1
        b.drive(0.3, "Door")
        assert b.flows("Door")

    def test_a_node_that_has_lost_several_syncs_asks_at_the_next(self, bench):
        b = bench()
        b.deafen("A", [b.time_ids["T"]])
        for _ in range(4):
            b.restart("C", seconds=0.15)
        b.deafen("A", [])
        b.drive(1.1, "Lamp")
        assert b.flows("Door")

    def test_a_replayed_sync_is_no_alarm(self, bench):
        b = bench()
        b.inject(frame for frame in list(b.frames) if frame[0] == b.time_ids["T"])
        assert b["T"].events["foreign_sync"] == 0
