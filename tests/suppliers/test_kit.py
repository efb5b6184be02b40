"""What a kit holds. test_stand_in.py builds an ECU from one."""

import json

import cantools
import pytest
from autosar_data import AutosarModel

from dbc.config.load import load_vehicle
from keymgmt.session.static_keys import values_of
from keymgmt.storage.folder import open_store
from tests.suppliers.mixed import plan_mixed
from tests.support import cli


def kit_of(path, node, name="kit"):
    cli("kit", path, "--node", node, "-o", path.parent / name)
    folder = path.parent / name
    return {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


@pytest.mark.parametrize("node", ["Brake", "Cruise"])
def test_it_holds_no_key_of_the_vehicle(tmp_path, node):
    path = plan_mixed(tmp_path)
    before = kit_of(path, node, "before")
    cli("provision", path)
    after, vehicle = kit_of(path, node), load_vehicle(path)
    with open_store(vehicle, "@service", "read") as service:
        secrets = [values_of(service, name)[0] for name in vehicle.pool_keys]
    spellings = [form for key in secrets for form in (key, key.hex().encode(), key.hex().upper().encode())]
    assert not any(form in content for form in spellings for content in after.values())
    assert before["SPECIFICATION.md"] == after["SPECIFICATION.md"]


def test_other_tools_read_its_files_and_find_only_that_ecu(tmp_path):
    files = kit_of(plan_mixed(tmp_path), "Brake")
    model = AutosarModel()
    model.load_file(str(tmp_path / "kit" / "Brake.arxml"), strict=True)
    assert model.check_references() == []
    names = {message.name for message in cantools.database.load_file(tmp_path / "kit" / "pt.dbc").messages}
    assert {"Request", "Status"} <= names
    assert not any(b"Lamp" in content for content in files.values())
    cli("check", tmp_path / "kit" / "bench")


def test_a_secoc_node_gets_its_c_and_the_key_protocol(tmp_path):
    files = kit_of(plan_mixed(tmp_path), "Dash")
    assert {"c/secoc_node.c", "c/Makefile", "test-keys.bin"} <= files.keys()
    assert json.loads(files["vectors.json"])["join"]
