import pytest

from secoc_tools.simulation.hosts import NodeHost
from tests.c.host import CHost
from tests.protocol.bench import Bench


def pytest_generate_tests(metafunc):
    """A test on the bench drives ECUs in Python, and then in C."""
    if "core" in metafunc.fixturenames and not metafunc.definition.get_closest_marker("python_only"):
        cores = [pytest.param(NodeHost, id="python"), pytest.param(CHost, id="c", marks=pytest.mark.c)]
        metafunc.parametrize("core", cores)


def ours_in_c(stage, role):
    return (NodeHost if role.name in stage.vehicle.loadable else CHost)(stage, role)


@pytest.fixture
def core():
    return NodeHost


@pytest.fixture
def bench(tmp_path, core):
    """Makes benches, and checks afterwards that none of them broke a promise."""
    made = []

    def make(*arguments, **options):
        made.append(Bench(tmp_path, *arguments, make_host=core if core is NodeHost else ours_in_c, **options))
        return made[-1]

    yield make
    assert [violation for each in made for violation in each.world.observer.violations] == []
