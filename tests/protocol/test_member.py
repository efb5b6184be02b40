"""When one member of a bus's time serves, yields, sleeps and wakes."""

import math
from random import Random

import pytest
from pytest import approx

from keymgmt.session.time import frames
from keymgmt.session.time.member import Member, Traffic
from keymgmt.session.time.sleep import SleepOrder
from tests.protocol.time_parts import DOMAIN, INSTANT, TimeKeys, answer, beacon, kinds, run_of, sync

ONE, ANOTHER = b"1" * 15, b"2" * 15


class Alone(Member):
    """It starts at 0, and the test speaks for all others. A period is 100 s."""

    def __init__(self, name):
        self.name, self.now, self.keys, self.sent = name, 0, TimeKeys(), []
        self.counts, self.backlog = Traffic(), False
        super().__init__(
            DOMAIN,
            name,
            self.keys,
            period_s=100,
            lifetime_s=1000,
            transmit=self.sent.append,
            queued=lambda: self.backlog,
            traffic=lambda: self.counts,
            random=Random(0).randbytes,
            on_dropped=lambda runs: None,
            now=0,
        )
        self.tick(0)

    def until(self, end, or_until=lambda: False):
        """Returns the time at which it has stopped."""
        for _ in range(1000):
            if or_until():
                return self.now
            if self.deadline > end:
                self.now = end
                return end
            self.now = max(self.now, self.deadline)
            self.tick(self.now)
        raise AssertionError("its deadline does not move")

    def begins(self):
        return self.until(self.now + 4, lambda: self.timekeeper.serving)

    def rests(self):
        return self.until(100, lambda: not self.awake)

    def gets(self, speaker, *heard):
        """Returns what it sends at once."""
        self.sent.clear()
        for frame in heard:
            assert self.hear(speaker, frame, self.now)
            self.tick(self.now)
        self.tick(self.now)
        return kinds(self.sent)

    def asked_by(self, speaker, nonce=ONE, waking=False):
        return self.gets(speaker, *frames.request_frames(nonce, waking=waking))

    def answered_by(self, speaker, after_s=0):
        self.gets(speaker, *beacon(run_of(speaker)))
        self.until(self.now + after_s)
        self.gets(speaker, *answer(run_of(speaker), self.name, self.clock.request.nonce))
        return self


def serving(name):
    member = Alone(name)
    member.until(1)
    return member


class TestBeginning:
    @pytest.mark.parametrize(("name", "at"), [("T", 0.03), ("U", 0.045), ("S", 0.06)])
    def test_the_earlier_in_the_list_begins_sooner_and_answers_itself(self, name, at):
        member = Alone(name)
        assert member.begins() == approx(at)
        assert member.clock.runs.sending.id.timekeeper == name
        assert "ANSWER" not in kinds(member.sent)

    def test_its_wait_counts_from_when_it_sends_the_request(self):
        member = Alone("U").answered_by("T")
        member.clock.ask(member.now)
        member.now += 0.2
        assert member.begins() == approx(0.245)

    def test_a_node_that_is_no_timekeeper_only_asks(self):
        member = Alone("A")
        member.until(0.05)
        assert kinds(member.sent) == "WAKING WAKING"

    def test_it_does_not_begin_once_it_is_answered(self):
        assert Alone("T").answered_by("U").begins() == 4

    def test_without_keys_it_tries_again_later_and_losing_them_stops_it(self):
        member = Alone("T")
        member.keys.pair = None
        member.until(0.1)
        del member.keys.pair
        assert member.begins() == approx(0.56)
        member.keys.pair = None
        assert member.asked_by("A") == ""
        assert not member.timekeeper.serving

    def test_it_answers_recent_requests_and_timekeepers_first(self):
        member = Alone("T")
        for at, speaker in [(0.03 - 0.1, "B"), (0, "A"), (0, "S")]:
            member.now = at
            member.asked_by(speaker)
        member.begins()
        told = frames.unchecked_beacon("pt", "T", *member.sent[-4:-2])
        for node, frame in zip("SA", member.sent[-2:], strict=True):
            assert frames.read_answer(member.keys.pair, told, node, ONE, frame) == 1

    @pytest.mark.parametrize(
        ("requests", "at"),
        [
            ([("T", ONE)], 0.055),
            ([("T", ONE), ("T", ANOTHER)], 0.055),
            ([("S", ONE)], 0.045),
            ([("A", ONE)], 0.045),
        ],
    )
    def test_it_gives_an_earlier_one_that_has_started_time_once(self, requests, at):
        member = Alone("U")
        for number, request in enumerate(requests, 1):
            member.until(number / 100)
            member.asked_by(*request)
        assert member.begins() == approx(at)

    def test_a_node_repeats_its_request_for_a_timekeeper_that_has_come_up(self):
        member = Alone("A")
        for at, speaker, said in [(1, "B", ""), (1.1, "T", "WAKING"), (1.2, "T", "")]:
            member.until(at)
            assert member.asked_by(speaker) == said

    def test_a_timekeeper_asks_when_another_node_goes_unanswered(self):
        member = Alone("U").answered_by("T")
        assert [member.asked_by("A"), member.asked_by("A")] == ["", "REQUEST"]
        node = Alone("B").answered_by("T")
        assert [node.asked_by("A"), node.asked_by("A")] == ["", ""]

    def test_no_request_joins_one_that_has_yet_to_leave_unless_it_serves(self):
        for member, said in [(Alone("A"), ""), (Alone("T"), ""), (serving("T"), "REQUEST")]:
            member.backlog = True
            member.now += 0.02
            member.clock.ask(member.now)
            assert member.gets("B").split()[:1] == said.split()


class TestServing:
    def test_one_answer_does_for_retries_that_come_at_once(self):
        member = serving("T")
        for at, nonce, answered in [
            (1, ONE, 2),  # one of them tells a newcomer that it may hear the current period
            (1.01 - INSTANT, ONE, 0),
            (1.01, ONE, 2),
            (1.01, ANOTHER, 1),
        ]:
            member.now = at
            assert member.asked_by("A", nonce).count("ANSWER") == answered

    @pytest.mark.parametrize(("waited_s", "answered"), [(0.5, 0), (0.48, 2)])
    def test_nor_does_it_answer_a_retry_that_came_before_its_answer_left(self, waited_s, answered):
        member = serving("T")
        member.asked_by("A")
        member.sent.clear()
        for frame in frames.request_frames(ONE, waking=False):
            member.hear("A", frame, 1.5, waited_s)
        assert kinds(member.sent).count("ANSWER") == answered

    def test_its_own_node_hears_its_syncs(self):
        assert serving("T").clock.runs.followed.period == 2

    def test_it_answers_its_own_request_once(self):
        member = serving("T")
        heard_at = member.clock.runs.followed.heard_at
        member.gets("A")
        assert member.clock.runs.followed.heard_at == heard_at < 1

    @pytest.mark.parametrize(("other", "yields"), [("T", True), ("S", False)])
    def test_it_yields_only_to_an_earlier_one(self, other, yields):
        assert serving("U").answered_by(other).timekeeper.serving != yields

    def test_it_yields_even_if_it_asks_again_before_its_next_tick(self):
        member = serving("U")
        member.gets("T", *beacon(run_of("T")))
        for frame in answer(run_of("T"), "U", member.clock.request.nonce):
            member.hear("T", frame, member.now)
        member.clock.ask(member.now)
        member.tick(member.now)
        assert not member.timekeeper.serving

    @pytest.mark.parametrize(("after_s", "asks_at", "lag_s"), [(1, 4, 2), (2, 4, 3), (1, 59, 2), (1, 63, 0)])
    def test_after_that_it_gives_the_other_more_time_for_a_minute(self, after_s, asks_at, lag_s):
        member = serving("U")
        member.sleep.obey(SleepOrder.AWAKE)
        member.answered_by("T", after_s).until(asks_at)
        member.clock.ask(asks_at)
        assert member.begins() == approx(asks_at + 0.045 + lag_s)

    def test_a_revocation_ends_its_run(self):
        for member in (serving("T"), Alone("A").answered_by("T")):
            member.start_afresh(1)
            assert member.clock.runs.held == {}
            assert not (member.timekeeper and member.timekeeper.serving)

    def test_a_foreign_sync_ends_it_too(self):
        member = serving("T")
        run = member.clock.runs.followed
        assert not Alone("A").overhear(sync(run.id, 99), 2)
        assert member.overhear(sync(run.id, 99), 2)


class TestFrames:
    @pytest.mark.parametrize(
        ("speaker", "frame"), [("T", b"short"), ("B", sync(run_of("T"), 6)), ("T", sync(run_of("T", 1), 6))]
    )
    def test_one_that_is_of_no_use(self, speaker, frame):
        member = Alone("A").answered_by("T")
        assert not member.hear(speaker, frame, member.until(1))

    def test_asleep_it_cannot_judge_a_sync(self):
        member = Alone("A").answered_by("T")
        assert member.hear("T", sync(run_of("T", 1), 6), member.rests())

    def test_half_a_request_is_ignored(self):
        assert serving("T").gets("A", frames.request_frames(ONE, waking=True)[1]) == ""


class TestSleep:
    def test_a_timekeeper_rests_a_second_after_its_node(self):
        member = serving("T")
        assert member.rests() == 4
        assert member.clock.runs.sending is None
        assert member.until(100, lambda: member.timekeeper.paused) == 5
        assert member.deadline == math.inf

    def test_a_timekeeper_stays_up_with_a_node_that_verifies_frames(self):
        member = serving("T")
        member.sleep.need(member.until(3))
        assert member.until(100, lambda: member.timekeeper.paused) == 7

    def test_a_sleeping_timekeeper_does_not_begin_or_ask(self):
        member = Alone("U").answered_by("T")
        member.rests()
        assert [member.asked_by("A"), member.asked_by("A")] == ["", ""]
        assert member.clock.request is None
        member.clock.ask(member.now)
        member.tick(9)
        assert not member.timekeeper.serving

    @pytest.mark.parametrize(("waking", "rests_at"), [(True, 5), (False, 4)])
    def test_a_waking_request_keeps_it_up_and_a_retry_does_not(self, waking, rests_at):
        member = Alone("A").answered_by("T")
        for at in (1, 2):
            member.until(at)
            member.asked_by("B", waking=waking)
        assert member.rests() == rests_at

    def test_anyones_announcement_keeps_it_up(self):
        member = Alone("A").answered_by("T")
        member.until(3)
        member.gets("B", frames.AWAKE)
        assert member.rests() == 7

    @pytest.mark.parametrize(("name", "poll_s"), [("A", 0.5), ("B", 0.499)])
    def test_so_does_a_frame_that_it_verifies(self, name, poll_s):
        member = Alone(name).answered_by("T")
        member.until(1.2)
        member.counts = Traffic(verified=1)
        assert member.rests() == approx(3 * poll_s + 4)
        assert "AWAKE" not in kinds(member.sent)

    def test_it_looks_at_its_traffic_once_more_before_it_rests(self):
        member = Alone("B").answered_by("T")
        member.until(4 - INSTANT)
        member.counts = Traffic(verified=1)
        assert member.rests() == 8

    @pytest.mark.parametrize(
        ("order", "offers", "said"),
        [(SleepOrder.BY_TIMER, 1, 3), (SleepOrder.BY_TIMER, 0, 0), (SleepOrder.AWAKE, 0, 3)],
    )
    def test_a_sender_says_once_a_second_that_it_is_awake(self, order, offers, said):
        member = Alone("A").answered_by("T")
        member.sleep.obey(order)
        for step in range(1, 14):
            member.counts = Traffic(offered=step * offers)
            member.until(step / 4)
        assert member.sent.count(frames.AWAKE) == said

    def test_ordered_asleep_it_announces_and_answers_nothing(self):
        member = serving("T")
        member.until(2)
        member.counts = Traffic(offered=1)
        member.sleep.obey(SleepOrder.ASLEEP)
        assert member.asked_by("A", waking=True) == ""
        assert not member.awake

    def test_something_to_send_wakes_the_bus(self):
        member = Alone("A").answered_by("T")
        member.rouse(member.rests())
        assert member.gets("B") == "WAKING"


def test_a_timekeeper_that_has_stood_still_does_not_answer_from_its_old_run():
    keeper = Alone("T")
    keeper.begins()
    keeper.hear("A", frames.AWAKE, keeper.now + 400)
    assert not keeper.timekeeper.serving
