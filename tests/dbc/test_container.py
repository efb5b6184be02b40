"""The layout of a container, with no station."""

import pytest

from dbc.container import NO_HEADER, SHORT_HEADER, Container, Slot

_BAD_ID, _TOO_LONG = "its header id is 0, or too large", "it is longer than its container"


@pytest.mark.parametrize(
    ("header", "slot", "why"),
    [
        (SHORT_HEADER, Slot("B", 2, 2), "it has the header id of A"),
        (SHORT_HEADER, Slot("B", 2, 0), _BAD_ID),
        (SHORT_HEADER, Slot("B", 2, 0x1000000), _BAD_ID),
        (SHORT_HEADER, Slot("B", 0, 1), ""),
        (SHORT_HEADER, Slot("B", 4, 0xFFFFFF), ""),
        (SHORT_HEADER, Slot("B", 5, 1), _TOO_LONG),
        (NO_HEADER, Slot("B", 2, 2), "it has the place of A"),
        (NO_HEADER, Slot("B", 2, 7), "it reaches past the end"),
        (NO_HEADER, Slot("B", 2, 4, update_bit=64), "it reaches past the end"),
        (NO_HEADER, Slot("B", 2, 1), "it overlaps A"),
        (NO_HEADER, Slot("B", 2, 3), "it overlaps A"),
        (NO_HEADER, Slot("B", 2, 0, update_bit=63), ""),
        (NO_HEADER, Slot("B", 4, 4), ""),
        (NO_HEADER, Slot("B", 0, 8), ""),
    ],
)
def test_a_slot_that_does_not_fit_is_explained(header, slot, why):
    assert Container(header, 8, (Slot("A", 2, 2),)).misfit(slot) == why


@pytest.mark.parametrize("rest", [bytes(8), b"\xcc" * 5], ids=["the id 0", "padding"])
def test_the_list_ends_where_no_pdu_follows(rest):
    container = Container(SHORT_HEADER, 64, (Slot("A", 2, 1),))
    assert container.split(b"\0\0\1\2on" + rest) == [(1, b"on")]


def test_a_short_frame_lacks_the_pdus_and_the_update_bits_past_its_end():
    container = Container(NO_HEADER, 8, (Slot("A", 1, 0), Slot("B", 1, 1, update_bit=16), Slot("C", 1, 2)))
    assert container.split(b"ab") == [(0, b"a")]


def test_an_absent_pdu_has_its_update_bit_cleared_whatever_the_filling():
    slots = Slot("A", 1, 0, update_bit=17), Slot("B", 1, 1, update_bit=19)
    assert Container(NO_HEADER, 3, slots, fill=0xFF).join([(0, b"a")]) == b"a\xff\xf7"


@pytest.mark.parametrize(
    ("wait_ms", "threshold", "frames_per_s"),
    [(0, None, 200), (8, None, 125 + 1600 / 64), (20, 32, 100 + 1600 / 32), (20, 1, 200)],
)
def test_waiting_saves_frames(wait_ms, threshold, frames_per_s):
    slots = tuple(Slot(name, 4, number, wait_ms=wait_ms, cycle_ms=10) for number, name in enumerate("AB", 1))
    assert Container(SHORT_HEADER, 64, slots, threshold=threshold).frames_per_s == frames_per_s


def test_with_a_threshold_of_one_byte_each_pdu_may_have_a_frame():
    slots = tuple(Slot(name, 1, place, wait_ms=20, cycle_ms=10) for place, name in enumerate("ABCD"))
    assert Container(NO_HEADER, 8, slots, threshold=1).frames_per_s == 400
