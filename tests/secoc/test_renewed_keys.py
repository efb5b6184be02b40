"""Static keys that change while a station runs."""

from unittest.mock import Mock

import pytest

from dbc.config.load import load_vehicle
from dbc.errors import SecocError
from secoc.core.freshness import SendError
from tests.ecu import Ecu
from tests.support import message, write_vehicle

TOML = """sync = { master = "A", key = "sync" }
messages.Door = { profile = "autosar-3", key = "door", data_id = 1 }
messages.Lamp = { key = "lamp", data_id = 2 }
messages.Horn = { key = "horn", data_id = 3 }
"""


@pytest.fixture
def values():
    return {"lamp": "first"}


@pytest.fixture
def ends(tmp_path, values):
    dbc = message() + message("Lamp", 0x110) + message("Horn", 0x120)
    a, b = (Ecu(load_vehicle(write_vehicle(tmp_path, TOML, dbc)), name, keys=values) for name in "AB")
    b.hear(*a.wait(0))
    return a, b


def test_a_single_counters_key_changes_alone(ends, values):
    a, b = ends
    earlier, horn = a.send(name="Lamp"), a.sender("Horn").keying
    values["lamp"] = "second"
    for end in ends:
        end.station.renew_static_keys(["lamp"])
    assert b.hear(*earlier, *a.send(b"lamp", "Lamp"), *a.send(b"door")) == [b"lamp", b"door"]
    assert a.sender("Horn").keying is horn


@pytest.mark.parametrize("name", ["door", "sync"])
def test_a_follower_whose_key_is_opened_again_takes_nothing_twice_and_waits_for_one_sync(ends, name):
    a, b = ends
    assert b.hear(*(recorded := a.send())) == [b"data"]
    b.station.renew_static_keys([name])
    assert b.hear(*recorded, *a.send()) == []
    assert b.hear(*a.wait(1), *a.send()) == [b"data"]


def test_after_a_revocation_the_master_leaps_at_once_past_the_one_that_it_may_replace(ends):
    a, _ = ends
    a.station.renew_static_keys(["sync"], revocations=1)
    ((_, sync, _),) = a.wait(0)
    assert int.from_bytes(sync[:3]) == 0x10001


@pytest.mark.parametrize(("key", "name"), [("lamp", "Lamp"), ("door", "Door"), ("sync", "Door")])
def test_if_the_new_one_cannot_be_opened_the_old_one_goes_too(ends, key, name):
    a, _ = ends
    a.station._static_key = Mock(side_effect=SecocError("the HSM is busy"))
    with pytest.raises(SecocError, match="busy"):
        a.station.renew_static_keys([key])
    with pytest.raises(SendError, match="lacks its key"):
        a.send(name=name)
