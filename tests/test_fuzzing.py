import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbc.frames import ERROR, parse_frame
from tests.fuzzing import SEEDS


def test_flag_bits_in_an_error_frames_id_do_not_make_it_another_kind():
    assert parse_frame("E0000004#01") == (ERROR | 4, b"\1", 0)


@pytest.mark.slow
@pytest.mark.parametrize("target", SEEDS)
@given(edits=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4)), max_size=4))
def test_no_input_makes_a_parser_raise(target, edits):
    data = SEEDS[target]
    for place, removed, added in edits:
        at = int(place * len(data))
        data = data[:at] + added + data[at + removed :]
    assert target(data) is None
