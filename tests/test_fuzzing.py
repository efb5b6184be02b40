import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzzing import SEEDS


@pytest.mark.parametrize("target", SEEDS)
@given(edits=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4)), max_size=4))
def test_no_input_makes_a_parser_raise(target, edits):
    data = SEEDS[target]
    for place, removed, added in edits:
        at = int(place * len(data))
        data = data[:at] + added + data[at + removed :]
    assert target(data) is None
