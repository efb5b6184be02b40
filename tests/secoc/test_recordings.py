"""A station that follows a recording, in each format."""

import pytest

from dbc.config.load import load_vehicle
from dbc.model import Role
from keymgmt.session.v2.history import History
from keymgmt.session.v2.recorded_keys import ServiceKeys
from secoc_tools.simulation.world import World
from tests.bench import Ecu
from tests.support import write_vehicle


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("algorithm", ["cmac", "gcm"])
def test_it_verifies_each_recorded_frame_once(tmp_path, format, algorithm):
    toml = f'data_bitrate = 2_000_000\nmessages.Door.algorithm = "{algorithm}"'
    vehicle = load_vehicle(write_vehicle(tmp_path, toml, top='key_service.node = "S"', format=format))
    world, recorded = World(vehicle), []
    world.wires["pt"].on_frame = recorded.append
    world.start()
    world.schedule.run(1)
    world.send(*vehicle.secured)
    world.schedule.run(0.01)
    reader = Ecu(vehicle, "", role=Role("", tuple(vehicle.buses.values()), (), tuple(vehicle.secured)))
    store = world.service.hardware.keys
    reader.station.follow_recording(store if format == 1 else ServiceKeys(vehicle, store, History()))
    assert reader.hear(*recorded, recorded[-1]) == [b"\1\0\0\0"]
