"""How a timekeeper counts periods and gives floors."""

import math
from random import Random

import pytest
from pytest import approx

from keymgmt.session.time import frames, timekeeper
from keymgmt.session.time.frames import TimeKind
from keymgmt.session.time.timekeeper import Timekeeper
from tests.protocol.time_parts import INSTANT, TimeKeys, kinds, sync

ONE, ANOTHER = b"1" * 15, b"2" * 15


class Keeper(Timekeeper):
    """A period is a second, and a run lasts 10."""

    def __init__(self):
        self.keys, self.sent, self.whispered, self.now = TimeKeys(), [], [], 0
        callbacks = {
            "send": self.sent.append,
            "whisper": self.whispered.append,
            "random": Random(0).randbytes,
        }
        super().__init__("pt", "T", self.keys, period_s=1, lifetime_s=10, **callbacks)

    def until(self, end):
        """Returns when it has sent something."""
        times = []
        while self.deadline <= end:
            self.now, count = max(self.now, self.deadline), len(self.sent)
            self.tick(self.now)
            assert len(self.sent) > count
            times.append(self.now)
        self.now = end
        return times

    def beacons(self):
        pairs = zip(self.sent, self.sent[1:], strict=False)
        heads = ((head, tail) for head, tail in pairs if frames.kind_of(head) == TimeKind.BEACON_HEAD)
        return [frames.unchecked_beacon("pt", "T", *pair) for pair in heads]

    def floor(self, node, nonce):
        """Returns the period too."""
        self.answer({node: nonce}, self.now)
        told = self.beacons()[-1]
        return told.period, frames.read_answer(self.keys.pair, told, node, nonce, self.sent[-1])


@pytest.fixture
def begun():
    keeper = Keeper()
    keeper.begin(0)
    return keeper


@pytest.fixture
def serving(begun):
    """It is in period 2, which began at 0.05 s."""
    begun.until(0.05)
    return begun


def test_it_serves_from_its_beginning_until_it_is_stopped():
    keeper = Keeper()
    assert (keeper.serving, keeper.taking_over, keeper.paused, keeper.deadline) == (
        False,
        False,
        False,
        math.inf,
    )
    keeper.begin(0)
    assert (keeper.serving, keeper.taking_over) == (True, True)
    assert kinds(keeper.sent) == "BEACON SYNC"
    assert keeper.until(2.5) == approx([0.05, 1.05, 2.05])
    assert [each.period for each in keeper.beacons()] == [2, 3, 4]
    assert kinds(keeper.sent) == " ".join(["BEACON SWITCHED_SYNC"] * 3)
    assert not keeper.taking_over
    keeper.stop()
    assert not keeper.serving


@pytest.mark.parametrize(
    ("at", "paused", "serving_on"), [(3.25 - INSTANT, False, True), (3.25, False, False), (9, True, True)]
)
def test_a_run_that_it_has_left_without_syncs_is_over(serving, at, paused, serving_on):
    serving.paused = paused
    serving.stop_if_lapsed(at)
    assert serving.serving == serving_on


def test_a_takeover_waits_for_each_newcomer_but_not_for_ever(begun):
    for at, node, nonce, switch_at in [
        (0.01, "A", ONE, 0.05),
        (0.04, "B", ONE, 0.065),
        (0.06, "B", ANOTHER, 0.065),
        (0.06, "C", ONE, 0.085),
        (0.08, "D", ONE, 0.1),  # a hurried period ends first
        (0.1, "E", ONE, 0.12),
    ]:
        begun.until(at)
        begun.floor(node, nonce)
        assert begun.deadline == approx(switch_at)


def test_a_run_is_served_beside_its_successor_for_two_seconds(serving):
    serving.until(10 - INSTANT)
    old = serving.beacons()[-1].run
    serving.sent.clear()
    assert serving.until(10) == [10]
    assert not serving.taking_over
    serving.floor("A", ONE)
    assert [(each.run == old, each.retiring) for each in serving.beacons()[-2:]] == [
        (True, True),
        (False, False),
    ]
    serving.until(12 - INSTANT)
    serving.sent.clear()
    assert serving.until(13) == [12, 13]
    assert old not in {each.run for each in serving.beacons()}


def test_a_run_ends_before_its_periods_do(serving, monkeypatch):
    monkeypatch.setattr(timekeeper, "_LAST_WHOLE_PERIOD", 2)
    assert serving.until(1) == []
    serving.until(1.05)
    assert [each.period for each in serving.beacons()] == [1, 2, 3, 1]


class TestFloors:
    def test_only_a_nodes_first_is_the_present_period(self, serving):
        asked = [("A", ONE), ("A", ONE), ("A", ANOTHER), ("A", ANOTHER), ("B", ONE)]
        assert [serving.floor(*each) for each in asked] == [(2, 2), (2, 2), (2, 3), (2, 3), (2, 2)]

    def test_a_newcomer_is_first_told_a_lower_one_even_at_a_retry(self, begun):
        def floors(nonce):
            begun.sent.clear()
            begun.answer({"A": nonce}, begun.now)
            told = begun.beacons()[-1]
            return [frames.read_answer(begun.keys.pair, told, "A", nonce, each) for each in begun.sent[2:]]

        assert floors(ONE) == [1]
        begun.until(1.1)
        assert [floors(ONE), floors(ANOTHER), floors(ANOTHER)] == [[1, 3], [4], [4]]

    def test_a_request_hurries_the_next_period_and_a_retry_does_not(self, serving):
        serving.floor("A", ONE)
        assert serving.until(0.5) == approx([0.15])
        assert serving.floor("A", ONE) == (3, 3)
        assert serving.until(1.5) == approx([1.15])

    @pytest.mark.parametrize(("waited_s", "ends_at"), [(0.09, 0.15), (0.3, 0.35), (5, 1.05)])
    def test_a_request_that_has_waited_hurries_it_less(self, serving, waited_s, ends_at):
        serving.answer({"A": ONE}, serving.now, waited_s)
        assert serving.until(1.1) == approx([ends_at])

    def test_a_period_that_is_old_enough_ends_at_once_for_a_node_that_must_wait(self, serving):
        serving.now = 0.05 + 0.1
        assert serving.floor("A", ONE) == (2, 2)
        serving.answer({"B": ONE, "A": ANOTHER}, serving.now)
        assert serving.beacons()[-1].period == 3

    def test_its_own_answer_stays_off_the_bus(self, serving):
        serving.sent.clear()
        serving.answer({"T": ONE}, serving.now)
        assert (kinds(serving.sent), kinds(serving.whispered)) == ("", "BEACON ANSWER")
        serving.answer({"T": ONE, "A": ONE}, serving.now)
        assert (kinds(serving.sent), kinds(serving.whispered)) == ("BEACON ANSWER ANSWER", "ANSWER")


class TestAfterAPause:
    @pytest.mark.parametrize(("at", "period"), [(0.15 - INSTANT, 2), (0.05 + 0.1, 5)])
    def test_it_leaps_beyond_every_receivers_window(self, serving, at, period):
        serving.paused, serving.now = True, at
        assert serving.floor("A", ONE) == (period, period)
        assert not serving.paused

    def test_a_tick_resumes_it_too(self, serving):
        serving.paused = True
        serving.tick(5)
        assert serving.beacons()[-1].period == 5

    def test_a_handover_gives_way_to_one_new_run(self, serving):
        serving.until(10)
        before, serving.paused = {each.run for each in serving.beacons()}, True
        serving.tick(10)
        assert serving.taking_over
        assert serving.beacons()[-1].run not in before

    def test_a_beginning_ends_it(self):
        keeper = Keeper()
        keeper.paused = True
        keeper.begin(0)
        assert not keeper.paused


class TestForeignSyncs:
    def test_only_one_for_a_later_period_ends_the_run(self, serving):
        run = serving.beacons()[-1].run
        for harmless in (sync(run, 2), sync(run._replace(random=bytes(8)), 3), bytes(8)):
            assert not serving.overhear(harmless, 0.5)
        assert serving.overhear(sync(run, 3), 0.5)
        assert serving.taking_over
        assert serving.beacons()[-1].run != run

    def test_without_its_keys_it_cannot_tell(self, serving):
        serving.keys.sync = None
        assert not serving.overhear(sync(serving.beacons()[-1].run, 3), 0.5)
