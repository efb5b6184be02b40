import pytest

from tests.keymgmt.v2.bench import Bench


@pytest.fixture
def bench(tmp_path):
    """Makes benches, and checks afterwards that none of them broke a promise."""
    made = []

    def make(*arguments, **options):
        made.append(Bench(tmp_path, *arguments, **options))
        return made[-1]

    yield make
    assert [violation for each in made for violation in each.world.observer.violations] == []
