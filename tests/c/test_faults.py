"""C nodes in the simulator, beside Python ones, under every fault."""

from collections import Counter
from random import Random

import pytest

from dbc.config.load import SAMPLE_TRUCK, load_vehicle
from secoc_tools.simulation.campaign import simulate
from secoc_tools.simulation.faults import _SESSION_WEIGHTS, _WEIGHTS
from secoc_tools.simulation.injector import TRICKS
from tests.c.chip import some_in_c
from tests.support import FIRMWARE, ROOT

pytestmark = pytest.mark.c


def campaign(path, seed, share=0.7, plant=None):
    return simulate(load_vehicle(path), seed, make_host=some_in_c(Random(seed), share, plant))


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_every_promise_holds(first):
    results = [campaign(FIRMWARE, seed) for seed in range(first, first + 10)]
    assert [(each["seed"], each["violations"]) for each in results if each["violations"]] == []
    faults = sum((Counter(each["faults_by_kind"]) for each in results), Counter())
    assert faults.keys() == {*_WEIGHTS, *_SESSION_WEIGHTS, *TRICKS}


@pytest.mark.parametrize("first", range(0, 12, 6))
def test_with_static_keys_too(first):
    path = ROOT / "tests" / "vehicles" / "mixed.toml"
    results = [campaign(path, seed, share=0.8) for seed in range(first, first + 6)]
    assert [(each["seed"], each["violations"]) for each in results if each["violations"]] == []


@pytest.mark.parametrize("seed", range(2))
def test_on_the_sample_truck_too(seed):
    result = campaign(SAMPLE_TRUCK, seed, share=1)
    assert result["violations"] == []
    assert result["delivered"] > 1000


@pytest.mark.parametrize(
    ("plant", "promise"),
    [
        (("pdu.c", "secoc_equal(expected, pdu->trailer, size) &&", ""), 1),
        (("session_pdus.c", "accept(stream, &stream->last[run->slot], &candidates[at]);", ""), 2),
        (("runs.c", "run->floor = floor;", "run->floor = 0U;"), 2),
        (
            (
                "session_pdus.c",
                "if (secoc_pdu_opens(&arrival->pdu, &node->crypto, key,",
                "stream->last[run->slot] = candidates[at]; if (secoc_pdu_opens(&arrival->pdu, &node->crypto, key,",
            ),
            4,
        ),
        (("member.c", "time->offered = false;", ""), 11),
    ],
    ids=["no MAC check", "no counter", "no floor", "counter before MAC", "no sleep"],
)
def test_the_observer_catches_bugs_that_are_planted_in_c(plant, promise):
    results = (campaign(FIRMWARE, seed, share=1, plant=plant) for seed in range(30))
    assert any(each["invariant"] == promise for result in results for each in result["violations"])
