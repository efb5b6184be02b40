from functools import partial

import pytest

from tests.c.host import CHost
from tests.protocol.bench import Bench


@pytest.fixture
def bench(tmp_path):
    """Makes benches whose ECUs are all in C, and checks afterwards that none broke a promise."""
    made = []

    def make(*arguments, chip=None, **options):
        made.append(Bench(tmp_path, *arguments, make_host=partial(CHost, **chip or {}), **options))
        return made[-1]

    yield make
    assert [violation for each in made for violation in each.world.observer.violations] == []
