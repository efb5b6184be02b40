"""A station that follows a recording."""

import pytest

from dbc.config.load import load_vehicle
from dbc.model import Role
from keymgmt.session.history import History
from keymgmt.session.recorded_keys import ServiceKeys
from secoc.core.session.recording import follow_recording
from secoc_tools.simulation.world import World
from tests.ecu import Ecu
from tests.support import write_vehicle


@pytest.mark.parametrize("algorithm", ["cmac", "gcm"])
def test_it_verifies_each_recorded_frame_once(tmp_path, algorithm):
    toml = f'data_bitrate = 2_000_000\nmessages.Door.algorithm = "{algorithm}"'
    vehicle = load_vehicle(write_vehicle(tmp_path, toml, top='key_service.node = "S"'))
    world, recorded = World(vehicle), []
    world.wires["pt"].on_frame = recorded.append
    world.start()
    world.schedule.run(1)
    world.send(*vehicle.secured)
    world.schedule.run(0.01)
    reader = Ecu(vehicle, "", role=Role("", tuple(vehicle.buses.values()), (), tuple(vehicle.secured)))
    store = world.service.hardware.keys
    follow_recording(
        vehicle, ServiceKeys(vehicle, store, History()), reader.station.ends, reader.events.append
    )
    assert reader.hear(*recorded, recorded[-1]) == [b"\1\0\0\0"]
