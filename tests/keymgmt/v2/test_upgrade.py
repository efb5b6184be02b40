"""`secoc upgrade`, and the files of format 2."""

import shutil
from itertools import count

import can
import pytest

from dbc.config.load import load_vehicle
from dbc.model import SERVICE
from keymgmt.storage.folder import open_store
from keymgmt.storage.upgrade import upgrade
from tests.keymgmt.test_stores import PowerCut, failing_at
from tests.support import arrives, cli, cli_json, frame, message, write_vehicle

DBC = message() + message("Lock", 0x110, sender="B", receivers="C")
TOML = "# Mind the door\nmessages.Door = {}\nmessages.Lock = {}\n"


@pytest.fixture
def old(tmp_path):
    (folder := tmp_path / "old").mkdir()
    cli("provision", path := write_vehicle(folder, TOML, DBC, 'key_service.node = "S"'))
    return path


def talks(path, log):
    """`protect` joins every node, and `verify` reads the result with the service's store."""
    log.write_text("(1.0) pt 100#01020304\n")
    cli("protect", path, log, "-o", log.with_name("secured.log"))
    return cli_json("verify", path, log.with_name("secured.log"))["verified"] == 1


def contents(path, owner):
    with open_store(load_vehicle(path), owner, "read") as store:
        return store.contents


def test_an_upgraded_vehicle_starts_with_no_service(old):
    cli("upgrade", old)
    with (
        can.Bus("pt", "secoc", vehicle=old, node="A") as a,
        can.Bus("pt", "secoc", vehicle=old, node="B") as b,
    ):
        assert arrives(a, b, frame(0x100, b"open"))


def test_it_keeps_device_keys_revocations_comments_and_a_backup(old):
    cli("keys", "revoke", old, "C")
    before, text = contents(old, SERVICE), old.read_text()
    cli("upgrade", old)
    after = contents(old, SERVICE)
    assert before.devices.items() <= after.devices.items()
    assert after.revoked == {"C"}
    assert "# Mind the door" in old.read_text()
    assert contents(old, "C").format == 1
    assert old.with_name("vehicle.toml.format-1.bak").read_text() == text
    assert "format 2 already" in cli("upgrade", old).stdout


def test_the_ids_on_the_wire_stay(truck):
    def ids():
        buses = load_vehicle(truck).buses.values()
        return [
            (bus.key_ids, [(m.id, m.companion_id, m.flow_control_id) for m in bus.secured]) for bus in buses
        ]

    before = ids()
    cli("upgrade", truck)
    assert "fewer than 56 bits" in cli("check", truck, status=1).stdout
    assert ids() == before


@pytest.mark.slow
def test_after_a_power_cut_at_any_step_it_talks_and_can_be_run_again(old, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    for step in count():
        path = shutil.copytree(old.parent, tmp_path / str(step)) / old.name
        with monkeypatch.context() as patch:
            failing_at(patch, step, PowerCut)
            try:
                upgrade(path)
                break
            except PowerCut:
                pass
        assert talks(path, tmp_path / "drive.log")
        upgrade(path)
        keys = [contents(path, node).holdings.keys["sync/pt"][0].id for node in "ABC"]
        assert keys == [contents(path, SERVICE).ledger.keys["sync/pt"].current.id] * 3
        backup = path.parent / "keys" / "A" / "store.json.format-1.bak"
        assert backup.read_bytes() == (old.parent / "keys" / "A" / "store.json").read_bytes()
    assert step > 30


def test_a_running_node_stops_it_before_anything_has_changed(old):
    files = {file: file.read_bytes() for file in old.parent.rglob("*.*")}
    with open_store(load_vehicle(old), "B"):
        assert "running as B" in cli("upgrade", old, status=1).stderr
    assert files == {file: file.read_bytes() for file in old.parent.rglob("*.*")}
