"""What a node does when it has lost the time, its place, or a stretch of its own life."""

from collections import Counter

import pytest

from keymgmt.session.time.frames import AWAKE
from secoc_tools.simulation.observer import Observer
from tests.protocol.bench import TOML
from tests.support import flipped, message

STORED = TOML.replace('"gcm"', '"cmac"')
CYCLIC = STORED.replace("messages.Door = {}", "messages.Door.timeout_ms = 500")
# Its trailer has six bits of the counter.
COMPANION = 'timekeepers = ["T", "U"]\nmessages.Door.carrier = "companion"\nmessages.Lamp = {}\n'
OBSERVED = COMPANION + 'messages.Door.mode = "observe"\n'
CLASSIC = "BU_: A B C T U\n" + message("Door", 0x100, 8) + message("Lamp", 0x140, sender="T", receivers="C")


def door_frames(frames):
    return [frame for frame in frames if frame[0] in (0x100, 0x101)]


def reasons_at(b, name):
    """Counts that node's rejections from now on."""
    reasons = Counter()

    def note(who, event):
        if who == name and getattr(event, "kind", "") == "rejected":
            reasons[event.reason.replace("no_time", "no_sync")] += 1

    b.world.schedule.note = note
    return reasons


def stay_awake(b, seconds):
    for _ in range(seconds):
        b.inject([(b.time_ids["C"], AWAKE, 0)])
        b.wait(1)


def held_back(b):
    b.deafen("B", [0x100, 0x101])
    frames = door_frames(b.send())
    b.deafen("B", [])
    return frames


class TestOutOfStep:
    @pytest.mark.parametrize("toml", [STORED, CYCLIC], ids=["no time-out", "time-out"])
    def test_a_frame_that_was_held_back_with_the_syncs_is_not_delivered(self, bench, toml):
        b = bench("TAB", toml=toml)
        assert b.flows()
        frames = held_back(b)
        b.stop("T")
        stay_awake(b, 15)
        reasons = reasons_at(b, "B")
        assert (b.inject(frames), reasons) == (False, {"no_sync": 1})

    def test_nor_one_that_is_the_first_of_its_message(self, bench):
        b = bench("TAB", toml=STORED)
        frames = held_back(b)
        b.stop("T")
        stay_awake(b, 15)
        reasons = reasons_at(b, "B")
        assert (b.inject(frames), reasons) == (False, {"no_sync": 1})

    @pytest.mark.parametrize(
        ("toml", "gap_s"), [(STORED, 2.9), (CYCLIC, 0.45)], ids=["no time-out", "time-out"]
    )
    def test_an_unbroken_message_goes_on_until_its_first_gap(self, bench, toml, gap_s):
        b = bench("TAB", toml=toml)
        b.flows()
        b.stop("T")
        assert all(b.flows(seconds=gap_s) for _ in range(12))
        b.wait(0.15)
        assert door_frames(b.send()) == []  # its sender knows that nobody would deliver it
        b.start("U", seconds=2)
        assert b.flows()

    def test_a_change_of_timekeeper_costs_even_a_rare_message_nothing(self, bench):
        for delay_s in (2.2, 2.5, 2.55, 2.6, 2.7):
            b = bench("TUAB", toml=CYCLIC)
            b.stop("T")
            stay_awake(b, 1)
            b.wait(delay_s - 1)
            assert b.flows(seconds=0.3)

    def test_the_observer_would_see_an_old_payload(self, bench, monkeypatch):
        b, seen = bench("TAB", toml=STORED), []
        monkeypatch.setattr(Observer, "violated", lambda self, promise, text: seen.append(promise))
        frames, door = held_back(b), b.wire.bus.messages["Door"]
        for _ in range(2):
            b.wait(4.5)
            b.world.observer.timely("B", door, frames[0][1][:4])
        assert seen == [12]


class TestSuspend:
    @pytest.mark.parametrize("seconds", [0.9, 3.1, 3.6, 4.5, 30])
    @pytest.mark.parametrize(("running", "suspended"), [("TAB", "A"), ("TAB", "TAB"), ("TUAB", "TAB")])
    def test_the_first_send_afterwards_arrives(self, bench, running, suspended, seconds):
        b = bench(running, toml=CYCLIC)
        b.drive(1, "Door")
        self.suspend(b, suspended, seconds)
        assert b.flows(seconds=0.3)

    @pytest.mark.parametrize("seconds", [3.6, 4.5, 30])
    @pytest.mark.parametrize("running", ["TC", "TUC"])
    def test_also_if_the_sender_kept_the_time(self, bench, running, seconds):
        b = bench(running, toml=STORED)
        b.drive(1, "Lamp")
        self.suspend(b, "T", seconds)
        assert b.flows("Lamp", 0.3)

    def test_with_no_timekeeper_left_an_unbroken_message_only_waits(self, bench):
        b = bench("TAB", toml=STORED)
        b.drive(1, "Door")
        b.stop("T")
        self.suspend(b, "A", 1)
        assert b.flows(seconds=0.3)

    def suspend(self, b, names, seconds):
        for name in names:
            b[name].suspend()
        b.wait(seconds)
        for name in names:
            b[name].resume()


class TestWaking:
    @pytest.mark.parametrize("slow_s", [0.06, 0.12, 0.5])
    def test_in_a_new_run_a_slow_receiver_delivers_the_waking_frame(self, bench, slow_s):
        b = bench("TUAB", toml=STORED)
        b.wait(8)
        b.stop("T")
        controller, schedule = b["B"].controllers["pt"], b.world.schedule
        hear = controller.hear
        controller.hear = lambda *frame: schedule.at(
            waking_until if schedule.now < waking_until else 0, hear, *frame
        )
        waking_until = schedule.now + slow_s
        assert b.flows(seconds=0.8)


class TestLostPlace:
    def test_after_lost_frames_one_is_named_resync_and_the_next_is_delivered(self, bench):
        b = bench("TAB", toml=COMPANION, dbc=CLASSIC)
        b.wait(0.1)
        assert b.flows()
        b.deafen("B", [0x100, 0x101])
        for _ in range(200):
            b.send(seconds=0.002)
        b.deafen("B", [])
        reasons = reasons_at(b, "B")
        assert ([b.flows(), b.flows()], reasons) == ([False, True], {"resync": 1})

    def test_a_forgery_is_still_a_forgery(self, bench):
        b = bench("TAB", toml=COMPANION, dbc=CLASSIC)
        assert b.flows()
        payload, trailer = held_back(b)
        b.wait(0.1)
        reasons = reasons_at(b, "B")
        assert (b.inject([flipped(payload), trailer]), reasons) == (False, {"bad_mac": 1})

    def test_a_receiver_that_resets_as_the_timekeeper_blames_nobody(self, bench):
        b = bench("AB", toml=COMPANION.replace('"T", "U"', '"B"'), dbc=CLASSIC)
        b.drive(1, "Door")
        reasons = reasons_at(b, "B")
        b.restart("B", seconds=0)
        for _ in range(40):
            b.send(seconds=0.01)
        assert (set(reasons), b.flows()) == ({"resync"}, True)


class TestMailboxes:
    @pytest.mark.parametrize("mailboxes", [3, 5])
    def test_a_burst_of_a_companion_message_arrives_whole(self, bench, mailboxes):
        b = bench("TAB", toml=COMPANION, dbc=CLASSIC)
        b["A"].controllers["pt"].mailboxes, before = mailboxes, b.world.observer.delivered
        door = b.wire.bus.messages["Door"]
        for _ in range(40):
            b.world.send(door)
        ids = [can_id for can_id, *_ in door_frames(b.wait(0.1))]
        assert (b.world.observer.delivered - before, ids[: mailboxes - 1]) == (40, [0x100] * (mailboxes - 1))


class TestObserveMode:
    @pytest.fixture
    def arrivals(self, monkeypatch):
        arrived, received = [], Observer.received

        def note(self, node, ledger, message, data):
            arrived.append(data is not None)
            received(self, node, ledger, message, data)

        monkeypatch.setattr(Observer, "received", note)
        return arrived

    def test_with_no_timekeeper_the_payload_goes_out_plain_and_at_once(self, bench, arrivals):
        b = bench("AB", toml=OBSERVED, dbc=CLASSIC)
        assert ([can_id for can_id, *_ in door_frames(b.send())], arrivals) == ([0x100], [False])

    def test_a_wake_is_worth_waiting_for(self, bench, arrivals):
        b = bench("TAB", toml=OBSERVED, dbc=CLASSIC)
        b.send()
        b.wait(8)
        assert (b.flows(seconds=0.2), arrivals) == (
            True,
            [False, True],
        )  # no trailer had come before the first

    @pytest.mark.parametrize("cycle_s", [0.01, 0.1])
    def test_but_only_once_and_it_costs_no_frame(self, bench, arrivals, cycle_s):
        b = bench("TAB", toml=OBSERVED, dbc=CLASSIC)
        b.wait(8)
        b.stop("T")
        for _ in range(60):
            b.send(seconds=cycle_s)
        assert arrivals == [False] * 60

    def test_a_payload_whose_trailer_is_lost_does_not_follow_a_newer_one(self, bench, arrivals):
        b = bench("TAB", toml=OBSERVED, dbc=CLASSIC)
        b.send()
        b.deafen("B", [0x101])
        b.send()
        b.deafen("B", [])
        b.send()
        assert arrivals == [False, False, True]

    def test_the_service_knows_who_observes_whatever_its_own_files_say(self, bench):
        b = bench("T", toml=COMPANION, dbc=CLASSIC)
        b.world.next_version = b.files(toml=OBSERVED, dbc=CLASSIC)
        b["B"].install(updated=True)
        b.start("SB", seconds=1)
        for _ in range(3):
            b.inject([(0x100, bytes(8), 0)])
        b.wait(2)
        status = b.status("S")
        assert (status["observing"], sum(row["count"] for row in status["unverified"])) == (["B"], 3)
        assert "reported" not in b["S"].events
        b.world.update(b["B"], updated=False)
        b.wait(2)
        assert b.status("S")["observing"] == []
