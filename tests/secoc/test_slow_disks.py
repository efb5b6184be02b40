"""A running node whose disk takes long over a write of its store."""

from threading import Event

import pytest

from dbc.config.load import load_vehicle
from dbc.model import SERVICE
from gateway.daemons.control import Request, ask
from keymgmt.storage import envelope
from keymgmt.storage.folder import open_store
from tests.garage import REQUEST
from tests.support import PATIENCE_S, arrives, until


@pytest.fixture
def disk_ready(garage, monkeypatch):
    """A rotation has begun, and the brake's first write of it waits for this event."""
    writing, ready, write_file = Event(), Event(), envelope.write_file

    def write_slowly(path, encoded):
        if path.parent.name == "Brake" and not writing.is_set():
            writing.set()
            ready.wait(2 * PATIENCE_S)
        write_file(path, encoded)

    garage.start_service()
    for node in ("Brake", "Cruise", "Radio"):
        garage.start(node)
    garage.settle()
    monkeypatch.setattr(envelope, "write_file", write_slowly)
    ask(load_vehicle(garage.file), SERVICE, Request("rotate"))
    assert writing.wait(PATIENCE_S)
    yield ready
    ready.set()


def holdings(garage):
    with open_store(load_vehicle(garage.file), "Brake", "read") as store:
        return store.holdings


def test_frames_flow_meanwhile_and_the_rotation_waits(garage, disk_ready):
    brake, before = garage.running["Brake"], holdings(garage).keys
    assert not brake.status()["can_start_alone"]
    assert arrives(garage.running["Cruise"], brake, REQUEST)
    assert garage.status()["rotating"]
    disk_ready.set()
    garage.settle()
    assert brake.status()["can_start_alone"]
    assert holdings(garage).keys != before


def test_a_revocation_does_not_wait_for_the_write_and_is_stored_after_it(garage, disk_ready):
    wallet = garage.running["Brake"]._live.station.membership.wallet
    garage.run("revoke", "Cruise")
    until(lambda: wallet.holdings.revocations)
    assert holdings(garage).revocations == 0
    disk_ready.set()
    garage.stop("Brake")
    assert holdings(garage).revocations == 1
