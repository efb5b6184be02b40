"""A node's runs, one answer or sync at a time."""

import math

import pytest

from keymgmt.session.time.frames import Beacon, RunId
from keymgmt.session.time.runs import Runs

SILENCE_S = 3
OLD, NEW, *OTHERS = (RunId("pt", "T", bytes([number]) * 8) for number in range(6))


def answered(runs, run, period=5, floor=5, now=0, follow=True):
    runs.take(Beacon(run, period, retiring=False), floor, now, follow=follow)
    return runs.held.get(run)


@pytest.fixture
def runs():
    return Runs(SILENCE_S)


def test_it_sends_only_once_its_floor_has_begun(runs):
    run = answered(runs, OLD, floor=6)
    runs.advance(run, 5, 1, switched=True)
    assert runs.sending is None
    assert runs.accepted == [run]
    runs.advance(run, 6, 1, switched=False)
    assert runs.sending is run


def test_a_held_run_keeps_its_floor_and_counters_and_its_period_only_rises(runs):
    run = answered(runs, OLD)
    assert answered(runs, OLD, period=9, floor=10) is run
    assert (run.floor, run.period) == (5, 9)
    answered(runs, OLD, period=7, floor=7)
    runs.advance(run, 8, 1, switched=False)
    assert run.period == 9


def test_only_an_answer_or_a_new_period_is_a_sign_of_life(runs):
    assert runs.silent_at == -math.inf
    run = answered(runs, OLD, now=1)
    runs.advance(run, 5, 2, switched=True)
    assert runs.silent_at == 1 + SILENCE_S
    runs.advance(run, 6, 2, switched=True)
    assert runs.silent_at == 2 + SILENCE_S
    answered(runs, OLD, now=3)
    assert runs.silent_at == 3 + SILENCE_S


def test_it_accepts_both_runs_and_sends_in_the_old_until_told_to_switch(runs):
    old, new = answered(runs, OLD), answered(runs, NEW)
    runs.advance(new, 6, 1, switched=False)
    assert runs.sending == old
    assert runs.accepted == [old, new]
    runs.advance(new, 7, 1, switched=True)
    assert runs.sending == new
    assert runs.accepted == [new, old]


def test_a_run_that_it_does_not_follow_cannot_tell_it_to_switch(runs):
    old, new = answered(runs, OLD), answered(runs, NEW, follow=False)
    runs.advance(new, 6, 1, switched=True)
    assert runs.sending is runs.followed is old


def test_a_run_is_dropped_when_it_has_been_neither_used_nor_heard_for_a_while(runs):
    answered(runs, OLD)
    (new := answered(runs, NEW, now=1))
    assert runs.next_expiry == 1 + SILENCE_S
    runs.advance(new, 6, 2, switched=True)
    runs.advance(new, 7, 3, switched=True)
    runs.expire(4.9)
    assert runs.next_expiry == 2 + SILENCE_S
    assert runs.dropped == []
    runs.expire(5)
    runs.expire(99)
    assert runs.dropped == [OLD]
    assert runs.accepted == [new]
    assert runs.next_expiry == math.inf


def test_when_the_run_that_it_sends_in_ends_it_sends_in_the_followed_one(runs):
    answered(runs, OLD)
    (new := answered(runs, NEW))
    runs.expire(SILENCE_S)
    assert runs.sending is new


def test_it_holds_four_runs_and_keeps_those_in_use(runs):
    answered(runs, OLD)
    answered(runs, NEW)
    for other in OTHERS[:3]:
        answered(runs, other, follow=False)
    assert runs.dropped == OTHERS[:1]
    assert len(runs.held) == 4


def test_after_sleep_only_an_answer_confirms_the_followed_run(runs):
    answered(runs, OLD)
    (new := answered(runs, NEW))
    runs.distrust()
    runs.advance(new, 6, 1, switched=True)
    assert runs.dropped == [OLD]
    assert runs.accepted == []
    assert runs.sending is None
    assert answered(runs, NEW) is new is runs.sending


def test_a_revocation_drops_every_run(runs):
    answered(runs, OLD)
    answered(runs, NEW)
    runs.clear()
    assert runs.dropped == [OLD, NEW]
    assert runs.held == {}
    assert runs.sending is None
    assert runs.followed is None


def test_the_run_that_was_heard_longest_ago_expires_first(runs):
    answered(runs, OLD)
    answered(runs, NEW, now=1, follow=False)
    answered(runs, OTHERS[0], now=2, follow=False)
    assert runs.next_expiry == 1 + SILENCE_S


def test_it_sends_in_no_run_that_it_has_slept_in(runs):
    answered(runs, OLD)
    runs.distrust()
    assert runs.sending is None


def test_a_run_is_trusted_until_its_silence_and_the_wait_for_an_answer_are_over(runs):
    assert answered(runs, OLD, now=1).trusted_until == 1 + SILENCE_S + 0.25
