"""The promise: the files in tests/vehicles open in every release. test_upgrade.py has those of format 1."""

import gzip
import json
import shutil

import can
import pytest

from dbc.config.load import load_vehicle
from keymgmt.storage.folder import open_store
from tests.release.stored import unpacked
from tests.support import arrives, cli, cli_json, frame


@pytest.fixture
def stored(tmp_path):
    return unpacked(tmp_path, "format-2")


@pytest.mark.usefixtures("plane")
def test_a_drive_with_a_rotation_a_revocation_and_static_keys(tmp_path):
    path = unpacked(tmp_path, "drive-0.2")
    assert cli_json("verify", path, path / "drive.log.gz", "-o", path / "plain.log")["verified"] == 135
    assert (path / "plain.log").read_bytes() == gzip.decompress((path / "delivered.log.gz").read_bytes())


def test_its_nodes_go_on_from_their_stores_and_counters(tmp_path, open_bus):
    path = unpacked(tmp_path, "drive-0.2")
    engine, brake, legacy = (open_bus("front", path, node) for node in ("Engine", "Brake", "Legacy"))
    assert arrives(engine, brake, frame(0x80, b"new"))
    assert arrives(legacy, brake, frame(0xC0, b"new"))
    assert (
        brake.status()["vehicle"]
        == json.loads((path / "keys" / "manifest.json").read_text())["vehicles"][0]["id"]
    )


def test_nodes_start_from_their_stores(stored):
    with (
        can.Bus("pt", "secoc", vehicle=stored, node="A") as a,
        can.Bus("pt", "secoc", vehicle=stored, node="B") as b,
    ):
        assert arrives(a, b, frame(0x100, b"open"))


def test_a_recording_verifies(stored):
    assert cli_json("verify", stored, stored / "drive.log")["verified"] == 2


def test_the_history_gives_the_gcm_key_of_a_recording(stored):
    assert cli_json("verify", stored, stored / "mid-drive.log")["verified"] == 3


def test_a_drives_keys_need_no_store(stored):
    shutil.rmtree(stored / "keys")
    result = cli_json("verify", stored, stored / "drive.log", "--drive-keys", stored / "drive.keys")
    assert result["verified"] == 2


@pytest.mark.parametrize("source", ["store", "backup"])
def test_the_service_keeps_its_keys_and_its_revocation(stored, source):
    if source == "backup":
        shutil.rmtree(stored / "keys" / "@service")
        cli("keys", "restore", stored, stored / "service.backup", "--passphrase-file", stored / "phrase")
    with open_store(load_vehicle(stored), "@service", "read") as store:
        assert store.contents.revoked == {"C"}
    assert cli_json("verify", stored, stored / "drive.log")["verified"] == 2
