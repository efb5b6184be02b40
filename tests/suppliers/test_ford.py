"""Ford's powertrain bus, with a third of its ECUs on each stack."""

import shutil
from collections import Counter
from contextlib import closing

import pytest

from dbc.config.load import load_vehicle
from secoc_tools.restbus import Restbus
from tests.suppliers.mixed import plan_ford
from tests.suppliers.workbench import Workbench
from tests.support import until

pytestmark = [pytest.mark.slow, pytest.mark.alone]

STOCK = "ABS_ESC", "PSCM", "IPMA_ADAS", "TCCM"
FROM_ABS, FROM_PCM = "WheelSpeed", "EngVehicleSpThrottle"  # every keyed ECU hears these


@pytest.fixture
def ford(tmp_path, corpus, open_bus):
    with closing(Workbench(plan_ford(tmp_path, corpus))) as made:
        yield made


def test_it_is_keyed_and_runs_and_replaced_ecus_are_heard_nowhere(ford):
    vehicle, heard = load_vehicle(ford.path), Counter()
    assert max(len(she.slots) for she in vehicle.shes.values()) <= 10
    for node in STOCK:
        ford.fit(node)
        ford.first_load(node)

    def hearers(name):
        return {node for node, names in ford.taken.items() if name in names} | (
            {"bench"} if heard[name] else set()
        )

    def listen(bench):
        bench.on_delivery.append(lambda message, data: heard.update([message.name]))
        heard.clear()
        ford.taken.clear()

    def runs():
        return hearers(FROM_ABS) >= {"PSCM", "IPMA_ADAS", "TCCM", "bench"} and hearers(FROM_PCM) >= {*STOCK}

    with Restbus(ford.path, STOCK) as bench:
        listen(bench)
        until(runs)
    shutil.copytree(ford.folder / "keys", ford.folder / "old" / "keys")

    shutil.rmtree(ford.folder / "keys" / "PCM")
    for node in ("ABS_ESC", "PCM"):
        ford.keys("replace", node)
    ford.fit("ABS_ESC", "second")
    ford.first_load("ABS_ESC")
    with Restbus(ford.path, STOCK) as bench:
        until(lambda: "PCM" not in ford.status()["pending"])
        assert f"pt/{FROM_ABS}" in ford.status()["forgeable"]
        ford.keys("rotate", "--static")
        assert ford.status()["forgeable"] == []
        listen(bench)
        until(runs)

    # The old PCM and ABS still understand each other. The new ECUs, and those that were kept, hear neither.
    ford.fit("ABS_ESC", "first")
    old = shutil.copy(ford.path, ford.folder / "old")
    shutil.copy(ford.folder / "pt.dbc", ford.folder / "old")
    with Restbus(old, STOCK) as bench:
        listen(bench)
        until(lambda: heard[FROM_ABS] > 50 and ford.taken["ABS_ESC"].count(FROM_PCM) > 50)
        assert (hearers(FROM_ABS), hearers(FROM_PCM)) == ({"bench"}, {"ABS_ESC"})
    with Restbus(ford.path, STOCK) as bench:
        listen(bench)
        until(lambda: ford.taken["PSCM"].count(FROM_PCM) > 50)
        assert hearers(FROM_ABS) == set()
