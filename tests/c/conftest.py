from functools import partial

import pytest

from secoc_tools.simulation.hosts import NodeHost
from tests.c.host import CHost
from tests.c.static_bus import DBC, toml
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


@pytest.fixture
def bus(tmp_path):
    """The nodes that are named run in C, and the others in Python."""
    made = []

    def make(profile, in_c="ABM", more="", keys="", top="", host=CHost, dbc=DBC, seed=0, **chip):
        def make_host(stage, role):
            return host(stage, role, **chip) if role.name in in_c else NodeHost(stage, role)

        made.append(Bench(tmp_path, "", top, toml(profile, more, keys), seed, dbc, make_host))
        made[-1].start([name for name in "ABM" if made[-1][name].role.static_keys], seconds=0.1)
        return made[-1]

    yield make
    assert [violation for each in made for violation in each.world.observer.violations] == []
