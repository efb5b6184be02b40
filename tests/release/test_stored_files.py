"""The promise: the files in tests/vehicles/format-2 open in every release."""

import shutil

import can
import pytest

from dbc.config.load import load_vehicle
from keymgmt.storage.folder import open_store
from tests.support import ROOT, arrives, cli, cli_json, frame


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(ROOT / "tests" / "vehicles" / "format-2", tmp_path, dirs_exist_ok=True)
    (tmp_path / "stores").rename(tmp_path / "keys")
    for file in (*tmp_path.glob("keys/*/*"), tmp_path / "drive.keys"):
        file.chmod(0o600)
    return tmp_path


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
