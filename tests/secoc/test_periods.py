from itertools import product
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbc.message import SESSION_COUNTERS, Counters
from secoc.core.freshness import SendError
from secoc.core.freshness.periods import NO_PERIOD, Gap, PeriodCounter, RecordedCounter

WIDTHS = Counters(8, 6, 2)


def value(period, counter):
    return period << 8 | counter << 2 | period & 3


def counter_at(period, floor=0, sent_bits=4, **options):
    return PeriodCounter(SimpleNamespace(period=period, floor=floor), WIDTHS, sent_bits, **options)


def candidates(receiver, period, counter, sent_bits=4):
    return receiver.candidates(value(period, counter) % (1 << sent_bits))


def test_sender_counts_from_one_in_each_period_and_never_goes_back():
    sender = counter_at(5)
    assert [sender.next(), sender.next()] == [value(5, 1), value(5, 2)]
    sender.clock.period = 6
    assert sender.next() == value(6, 1)
    sender.clock.period = 5
    assert sender.next() == value(6, 2)


@pytest.mark.parametrize("period", range(4, 8))
def test_spent_counter_stops_until_the_next_period(period):
    sender = counter_at(period)
    assert [sender.next() for _ in range(63)][-1] == value(period, 63)
    with pytest.raises(SendError) as error:
        sender.next()
    assert error.value.reason == "counter_spent"
    sender.clock.period += 1
    assert sender.next() == value(period + 1, 1)


def test_nothing_before_the_first_sync():
    with pytest.raises(SendError) as error:
        counter_at(NO_PERIOD).next()
    assert error.value.reason == "no_sync"
    assert not any(counter_at(NO_PERIOD).candidates(sent) for sent in range(16))


@pytest.mark.parametrize(
    ("sent_in", "tried"), [(10, [10]), (9, [9]), (11, [11]), (8, [8, 12]), (12, [8, 12])]
)
def test_two_periods_either_side(sent_in, tried):
    assert candidates(counter_at(10), sent_in, 1) == [value(period, 1) for period in tried]


def test_order_of_periods_with_no_flag():
    receiver = PeriodCounter(SimpleNamespace(period=10, floor=0), Counters(8, 6, 0), 2)
    assert [candidate >> 6 for candidate in receiver.candidates(1)] == [10, 9, 11, 8, 12]


def test_floor_and_ceiling():
    assert candidates(counter_at(10, floor=10), 9, 1) == []
    assert candidates(counter_at(10, floor=10), 10, 0) == [value(10, 0)]
    assert candidates(counter_at(254), 255, 1) == [value(255, 1)]
    assert candidates(counter_at(255), 256, 1) == []


def test_a_raised_floor_ends_the_current_period():
    receiver = counter_at(10, floor=10)
    receiver.accept(value(10, 1))
    assert candidates(receiver, 10, 2) == [value(10, 2)]
    receiver.clock.floor = 11
    assert candidates(receiver, 10, 2) == []


def test_within_a_period_the_counter_only_rises():
    receiver = counter_at(10)
    receiver.accept(value(10, 6))
    assert [candidates(receiver, 10, n) for n in (7, 6, 5)] == [[value(10, n)] for n in (7, 10, 9)]
    assert candidates(receiver, 9, 7) == []
    receiver.accept(value(10, 59))
    assert candidates(receiver, 10, 63) == [value(10, 63)]
    receiver.accept(value(10, 63))
    assert not any(candidates(receiver, 10, n) for n in range(4))


def test_period_bits_that_are_sent_must_match():
    receiver = counter_at(10, sent_bits=16)
    assert receiver.candidates(value(10, 40)) == [value(10, 40)]
    assert receiver.candidates(value(14, 40)) == []


def test_a_pinned_period_stands_in_for_the_clock():
    receiver = counter_at(20)
    receiver.pinned = 10
    assert candidates(receiver, 10, 1) == [value(10, 1)]


def test_each_period_is_reserved_once():
    reserved = []
    receiver = counter_at(10, reserve=reserved.append)
    for period, counter in ((10, 1), (10, 2), (11, 1)):
        receiver.accept(value(period, counter))
    assert reserved == [10, 11]


@given(st.lists(st.sampled_from(["deliver", "lose", "sync", "replay"]), max_size=60), st.randoms())
def test_nothing_twice_and_short_gaps_are_ridden_out(steps, random):
    sender = counter_at(1)
    receiver, seen, lost = PeriodCounter(sender.clock, WIDTHS, 4), [], 0
    for step in steps:
        if step == "sync":
            sender.clock.period, lost = sender.clock.period + 1, 0
        elif step == "replay":
            assert not any(old in receiver.candidates(old & 15) for old in seen)
        elif (sent := sender.next()) in receiver.candidates(sent & 15) and step == "deliver":
            receiver.accept(sent)
            seen, lost = [*seen, sent], 0
        else:
            assert step == "lose" or lost >= 3
            lost += 1


@pytest.mark.parametrize("flag_bits", range(4))
def test_candidates_equal_a_search_through_every_value(flag_bits):
    widths, clock = Counters(4, 2, flag_bits), SimpleNamespace(period=0, floor=0)

    def values_of(period):
        return [(period << 2 | counter) << flag_bits | period % (1 << flag_bits) for counter in range(4)]

    for sent_bits, last in product(range(flag_bits, flag_bits + 4), values_of(7) + values_of(8)):
        receiver = PeriodCounter(clock, widths, sent_bits)
        receiver.accept(last)
        for clock.period, sent in product(range(4, 11), range(1 << sent_bits)):
            periods = (clock.period + offset for offset in (0, -1, 1, -2, 2))
            fitting = (
                [v for v in values_of(p) if v > last and v % (1 << sent_bits) == sent] for p in periods
            )
            assert receiver.candidates(sent) == [values[0] for values in fitting if values]


@pytest.mark.parametrize(
    ("floor", "accepted_in", "now_in", "sent_in", "is_late"),
    [
        (0, 10, 12, 10, False),  # still within reach
        (0, 10, 13, 10, True),
        (0, 10, 500, 10, True),  # what a stalled queue holds follows the last frame that got through
        (0, 10, 500, 13, True),
        (0, 10, 500, 14, False),
        (0, 10, 500, 493, False),
        (0, 10, 500, 494, True),  # and of a message that is seldom sent, it is recent
        (0, 10, 500, 497, True),
        (0, 10, 20, 9, False),  # anything older could be a replay
        (12, 10, 20, 11, False),
        (0, 11, 500, 11, True),
    ],
)
def test_which_values_are_known_as_late(floor, accepted_in, now_in, sent_in, is_late):
    clock = SimpleNamespace(period=accepted_in, floor=floor)
    counter = PeriodCounter(clock, SESSION_COUNTERS, 8)
    counter.accept(accepted_in << 32 | 100 << 2 | accepted_in % 4)
    clock.period = now_in
    value = sent_in << 32 | (110 if sent_in == accepted_in else 5) << 2 | sent_in % 4
    assert (value in counter.late(value & 0xFF)) == is_late


def test_a_recording_tries_the_wraps_that_it_missed_until_a_frame_verifies():
    receiver = RecordedCounter(SimpleNamespace(period=5, floor=0), WIDTHS, 4, Gap(period=5, wraps=2))
    assert candidates(receiver, 5, 9) == [value(5, 1), value(5, 5), value(5, 9)]
    assert candidates(receiver, 6, 9) == [value(6, 1)]
    receiver.accept(value(5, 9))
    assert candidates(receiver, 5, 10) == [value(5, 10)]


@pytest.mark.parametrize("period", [0, 5])
def test_a_value_just_behind_the_last_one_is_known_as_overtaken(period):
    receiver = counter_at(period, sent_bits=8)
    receiver.accept(value(period, 10))
    assert receiver.overtaken(value(period, 9) & 0xFF) == [value(period, 9)]
    assert receiver.overtaken(value(period, 10) & 0xFF) == []


def test_so_it_is_with_no_flag():
    receiver = PeriodCounter(SimpleNamespace(period=0, floor=0), Counters(8, 6, 0), 4)
    receiver.accept(10)
    assert receiver.overtaken(9) == [9]


def test_of_the_period_before_only_values_after_its_last_one_are_known_as_overtaken():
    receiver, last = counter_at(6), value(5, 7)
    receiver.accept(last)
    receiver.accept(value(6, 1))
    for unused in range(last + 1, last + 17):
        if unused % 4 != 6 % 4:
            assert receiver.overtaken(unused % 16) == [unused]


def test_a_pinned_counter_judges_by_the_period_in_which_its_transfer_began():
    receiver = counter_at(5)
    receiver.pin()
    receiver.clock.period = 20
    assert value(5, 1) in candidates(receiver, 5, 1)
    receiver.unpin()
    assert value(5, 1) not in candidates(receiver, 5, 1)


@pytest.mark.parametrize("sent_bits", [12, 16])
def test_no_forged_bits_lead_to_a_value_beyond_the_last(sent_bits):
    receiver = counter_at(255, sent_bits=sent_bits)
    receiver.accept(value(250, 1))
    suspects = [
        each for sent in range(1 << sent_bits) for each in receiver.overtaken(sent) + receiver.late(sent)
    ]
    assert 0 < max(suspects) < value(255, 0)


@pytest.mark.parametrize(("wraps", "is_found"), [(0, False), (1, True), (4, True), (5, False)])
def test_a_sender_that_has_outrun_the_bits_sent_is_searched_for(wraps, is_found):
    receiver, genuine = counter_at(5), value(5, 1 + 4 * wraps)
    assert receiver.search(genuine % 16, genuine.__eq__, 0) is is_found
    assert (receiver.value == genuine) is is_found


def test_the_search_ends_with_the_period():
    receiver, tried = counter_at(5), []
    receiver.accept(value(5, 58))
    receiver.search(value(5, 59) % 16, tried.append, 0)
    assert tried == [value(5, 63)]
