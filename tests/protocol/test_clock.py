"""How a node asks for the time, one frame at a time."""

import math
from random import Random

import pytest
from pytest import approx

from keymgmt.session.time import frames
from keymgmt.session.time.clock import Clock
from keymgmt.session.time.frames import TimeKind
from tests.protocol.time_parts import DOMAIN, INSTANT, TimeKeys, answer, beacon, run_of, sync

OF_T, OF_U = run_of("T"), run_of("U")
JUNK_SYNC = bytes([TimeKind.SYNC << 4]) + bytes(7)


class Asker(Clock):
    """A period is 10 s, so a run falls silent after 32 s. `asked` has the time and nonce of each request."""

    def __init__(self):
        self.now, self.keys = 0, TimeKeys()
        self.asked, self.waking, self.echoed, self.dropped = [], [], [], []
        callbacks = {"send": self._note, "echo": self.echoed.append, "on_dropped": self.dropped.extend}
        super().__init__(DOMAIN, "A", self.keys, period_s=10, random=Random(0).randbytes, **callbacks)
        self.tick(0)

    def until(self, end):
        """Returns the times of its requests."""
        start = len(self.asked)
        for _ in range(1000):
            if self.deadline > end:
                self.now = end
                return [at for at, _ in self.asked[start:]]
            self.now = max(self.now, self.deadline)
            self.tick(self.now)
        raise AssertionError("its deadline does not move")

    def gets(self, *heard, speaker="T"):
        return [self.hear(speaker, frame, self.now) for frame in heard][-1]

    def answered(self, run=OF_T, nonce=None, **options):
        self.gets(*answer(run, "A", nonce or self.asked[-1][1], **options), speaker=run.timekeeper)

    def hears_of(self, run, **options):
        """Returns whether it asks at once."""
        self.gets(*beacon(run, **options), speaker=run.timekeeper)
        return bool(self.until(self.now))

    def _note(self, request):
        self.asked.append((self.now, frames.read_request(*request)))
        self.waking.append(frames.kind_of(request[1]) == TimeKind.WAKING_TAIL)


@pytest.fixture
def asking():
    return Asker()


@pytest.fixture
def settled(asking):
    """It follows T, and its request has closed."""
    asking.answered()
    asking.until(8)
    return asking


class TestAsking:
    def test_it_repeats_one_nonce_ever_more_slowly(self, asking):
        assert asking.until(4) == approx([0.02, 0.06, 0.14, 0.3, 0.62, 1.26, 2.26, 3.26])
        assert len({nonce for _, nonce in asking.asked}) == 1
        assert not any(asking.waking)

    def test_asking_again_keeps_the_nonce_and_repeats_it_sooner(self, asking):
        asking.until(1.265)
        asking.ask(asking.now, waking=True)
        assert asking.until(1.5) == approx([1.28])
        assert asking.asked[-1][1] == asking.asked[0][1]
        assert asking.waking[-1]

    def test_a_doubt_hurries_an_open_request_and_costs_nothing(self, asking):
        for at in range(200, 210):
            asking.until(at / 32)
            asking.doubt(asking.now)
            assert asking.until(asking.now + 0.02)

    def test_only_an_answer_to_its_nonce_counts(self, asking):
        asking.answered(nonce=bytes(15))
        assert not asking.in_step(0)
        asking.answered()
        assert asking.in_step(0)
        assert asking.until(31) == []

    @pytest.mark.parametrize("lacking", ["sync", "pair"])
    def test_without_a_key_it_reads_no_answer(self, asking, lacking):
        setattr(asking.keys, lacking, None)
        asking.answered()
        assert asking.runs.held == {}

    def test_junk_between_the_frames_of_an_answer_does_not_spoil_it(self, asking):
        head, tail, told = answer(OF_T, "A", asking.asked[0][1])
        others = [frame for period in (6, 6, 6, 7) for frame in beacon(OF_T, period)]
        asking.gets(head, beacon(run_of("T", 1))[0], tail, *others, told)
        assert asking.in_step(0)

    def test_it_remembers_only_two_heads_and_three_beacons(self, asking):
        head, tail, told = answer(OF_T, "A", asking.asked[0][1])
        asking.gets(head, *[beacon(run_of("T", 1))[0]] * 2, tail, told)
        asking.gets(head, tail, *(frame for period in (6, 7, 8) for frame in beacon(OF_T, period)), told)
        assert not asking.in_step(0)

    def test_it_asks_when_syncs_stop(self, settled):
        assert settled.in_step(32 - INSTANT)
        assert not settled.in_step(32)
        assert settled.until(32) == [32]
        assert settled.asked[-1][1] != settled.asked[0][1]


class TestSeveralAnswers:
    @pytest.mark.parametrize("order", [(OF_T, OF_U), (OF_U, OF_T)])
    def test_it_follows_the_earlier_timekeeper(self, asking, order):
        for run in order:
            asking.answered(run)
        assert asking.runs.followed.id == OF_T
        assert asking.runs.held.keys() == {OF_T, OF_U}

    def test_of_one_timekeepers_runs_it_follows_the_latest(self, asking):
        assert not asking.half_answered
        asking.answered(retiring=True)
        assert asking.half_answered
        for number in (1, 2):
            asking.answered(run_of("T", number))
            assert asking.runs.followed.id == run_of("T", number)
        assert not asking.half_answered

    @pytest.mark.parametrize(("late_s", "followed"), [(4 - INSTANT, OF_T), (4, OF_U)])
    def test_a_request_closes_four_seconds_after_its_first_answer(self, asking, late_s, followed):
        for at in (0, 1):
            asking.until(at)
            asking.answered(OF_U)
        asking.until(late_s)
        asking.answered()
        assert asking.runs.followed.id == followed


class TestDroppedRuns:
    def test_a_recorded_answer_cannot_bring_back_a_run_that_was_crowded_out(self, asking):
        runs = [run_of("T", number) for number in range(5)]
        for run in runs:
            asking.answered(run)
        (dropped,) = asking.dropped
        asking.answered(dropped)
        assert dropped not in asking.runs.held

    def test_a_run_that_expires_voids_the_nonce_of_a_waiting_request(self, asking):
        asking.answered(OF_U)
        asking.answered()
        asking.until(31)
        asking.ask(31, waking=True)
        asking.until(31)
        voided = asking.asked[-1][1]
        asking.gets(sync(OF_T, 6))
        assert asking.until(32)[-1] == 32
        assert (asking.dropped, asking.waking[-1]) == ([OF_U], True)
        asking.answered(OF_U, voided)
        assert OF_U not in asking.runs.held

    def test_clearing_drops_every_run_and_beacon(self, asking):
        asking.answered()
        asking.clear(0)
        assert asking.dropped == [OF_T]
        asking.tick(0)
        asking.gets(answer(OF_T, "A", asking.asked[-1][1])[-1])
        assert asking.runs.held == {}

    @pytest.mark.parametrize("end", [Clock.clear, Clock.sleep])
    def test_no_nonce_outlasts_sleep_or_a_revocation(self, asking, end):
        end(asking, 0)
        asking.answered()
        assert asking.runs.held == {}

    def test_after_sleep_it_asks_although_its_run_is_not_silent(self, asking):
        asking.answered(OF_U)
        asking.answered()
        asking.sleep(0)
        assert asking.dropped == [OF_U]
        assert not asking.in_step(0)
        asking.tick(1)
        assert len(asking.asked) == 2


class TestSyncs:
    @pytest.mark.parametrize(("period", "known", "asks"), [(5, 5, False), (7, 7, False), (8, 5, True)])
    def test_one_that_leaps_only_makes_it_ask(self, settled, period, known, asks):
        assert settled.gets(sync(OF_T, period))
        assert settled.runs.followed.period == known
        assert bool(settled.until(8)) == asks

    def test_asleep_it_does_not_ask_even_then(self, settled):
        settled.sleep(8)
        assert settled.gets(sync(OF_T, 50))
        assert settled.request is None

    def test_it_counts_only_from_its_runs_own_timekeeper(self, settled):
        assert not settled.gets(sync(OF_T, 6), speaker="U")
        assert settled.runs.followed.period == 5

    def test_only_a_switched_one_moves_its_sending(self, asking):
        asking.answered(retiring=True)
        asking.answered(new := run_of("T", 1))
        asking.gets(sync(new, 6), sync(OF_T, 6))
        assert [run.period for run in asking.runs.held.values()] == [6, 6]
        assert asking.runs.sending.id == OF_T
        asking.gets(sync(new, 7, switched=True))
        assert asking.runs.sending.id == new

    def test_a_bad_one_is_an_alarm_only_when_nothing_explains_it(self, asking):
        asking.until(1)
        assert asking.gets(JUNK_SYNC)
        asking.until(1.3)
        asking.answered()
        asking.until(1.26 + 0.25 - INSTANT)
        assert asking.gets(JUNK_SYNC)
        asking.now = asking.asked[-1][0] + 0.25
        assert not asking.gets(JUNK_SYNC)
        assert asking.gets(*beacon(run_of("T", 1)), JUNK_SYNC)

    def test_nor_is_it_one_without_the_key(self, settled):
        settled.keys.sync = None
        assert settled.gets(JUNK_SYNC)

    def test_it_shows_its_period_to_a_timekeeper_that_is_behind(self, settled):
        for at, period, echoes in [(8, 5, 0), (8, 4, 1), (8.5 - INSTANT, 4, 1), (8.5, 4, 2)]:
            settled.now = at
            settled.gets(*beacon(OF_T, period))
            assert settled.echoed == [sync(OF_T, 5)] * echoes
        settled.sleep(9)
        settled.now = 10
        settled.gets(*beacon(OF_T, 4))
        assert len(settled.echoed) == 2


class TestDoubts:
    def test_only_a_run_that_it_does_not_follow_and_that_lasts_is_news(self, settled):
        assert not settled.hears_of(OF_T)
        assert not settled.hears_of(OF_U, retiring=True)
        assert settled.hears_of(OF_U)

    def test_it_asks_four_times_at_once_and_then_twice_a_second(self, settled):
        def asks(at):
            settled.until(at)
            settled.doubt(at)
            asked = settled.until(at)
            settled.answered()
            return len(asked)

        assert [asks(at) for at in (8, 8, 8, 8, 8, 8.25, 8.5, 8.5)] == [1, 1, 1, 1, 0, 0, 1, 0]

    def test_a_beacon_just_after_a_request_may_begin_its_answer(self, asking):
        asking.answered()
        asking.until(0.1)
        assert not asking.hears_of(OF_U)
        asking.until(0.11)
        asking.gets(*beacon(OF_U), speaker="U")
        assert asking.until(0.13) == approx([0.12])

    def test_then_the_answer_settles_it(self, asking):
        asking.answered()
        asking.answered(OF_U)
        assert asking.until(1) == []
        assert asking.hears_of(OF_U)  # T may have died since
        assert asking.asked[-1][1] != asking.asked[0][1]

    def test_a_run_that_does_not_answer_is_asked_ever_more_rarely_with_the_same_nonce(self, settled):
        for step in range(8 * 8, 8 * 24):
            settled.until(step / 8)
            if settled.hears_of(OF_U):
                settled.answered()
        assert [at for at, _ in settled.asked[1:]] == [8, 8.25, 8.75, 9.75, 11.75, 15.75, 19.75, 23.75]
        assert len({nonce for _, nonce in settled.asked[1:6]}) == 1

    def test_one_that_has_answered_is_asked_with_a_new_nonce(self, settled):
        for at in (8, 9):
            settled.until(at)
            assert settled.hears_of(OF_U)
            settled.answered()
            settled.answered(OF_U)
        assert len({nonce for _, nonce in settled.asked}) == 3

    def test_a_run_that_it_could_not_ask_about_is_still_news(self, settled):
        for _ in range(4):
            settled.doubt(8)
            settled.until(8)
            settled.answered()
        settled.until(8.375)
        assert not settled.hears_of(OF_U)
        settled.until(8.5)
        assert settled.hears_of(OF_U)

    @pytest.mark.parametrize(("others", "same_nonce"), [(7, True), (8, False)])
    def test_it_remembers_eight_such_runs(self, settled, others, same_nonce):
        for number in (*range(1 + others), 0):
            settled.until(settled.now + 1)
            assert settled.hears_of(run_of("U", number))
            settled.answered()
        assert (settled.asked[-1][1] == settled.asked[-2][1]) == same_nonce

    def test_sleep_ends_a_doubt(self, settled):
        settled.gets(*beacon(OF_U), speaker="U")
        settled.sleep(8)
        assert 8 < settled.deadline < math.inf
