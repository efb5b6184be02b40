"""The session keys that `provision` puts into the stores of format 2."""

import json

import pytest

from dbc.config.load import load_vehicle
from dbc.model import SERVICE
from keymgmt.storage.folder import open_store, store_folder
from keymgmt.storage.provision import provision, replace_device
from tests.keymgmt.test_folders import contents, lose, quick_disk_and_passphrases  # noqa: F401
from tests.support import message, write_vehicle

DOOR = 'timekeepers = ["A"]\nmessages.Door.data_id = 1\n'
LOCK = DOOR + "messages.Lock.data_id = 2\n"


@pytest.fixture
def edit(tmp_path):
    def load(toml=DOOR, top=""):
        dbc = message(receivers="B,C") + message("Lock", 5)
        return load_vehicle(write_vehicle(tmp_path, toml, dbc, f'key_service.node = "S"\n{top}'))

    return load


@pytest.fixture
def vehicle(edit):
    provision(vehicle := edit())
    return vehicle


def key_ids(vehicle, node):
    return {subject: keys[0].id for subject, keys in contents(vehicle, node).holdings.keys.items()}


def revoke(vehicle, node):
    with open_store(vehicle, SERVICE) as service:
        service.revoke(node)


def test_each_node_gets_its_own_keys_and_no_other(edit):
    assert provision(vehicle := edit(LOCK))["C"] == ["device key", "session keys"]
    assert key_ids(vehicle, "A").keys() == {
        "sync/pt",
        "time/pt/A",
        "pair/pt/@service",
        "message/1",
        "message/2",
    }
    assert key_ids(vehicle, "C").keys() == {"sync/pt", "pair/pt/A", "pair/pt/@service", "message/1"}
    assert key_ids(vehicle, "C").items() <= key_ids(vehicle, "B").items()


def test_a_store_with_session_keys_says_that_it_has_format_2(vehicle):
    files = (store_folder(vehicle, owner) / "store.json" for owner in ("A", SERVICE))
    assert [json.loads(file.read_text())["format"] for file in files] == [2, 2]


def test_again_it_changes_nothing_and_waits_for_no_running_owner(vehicle):
    with open_store(vehicle, SERVICE), open_store(vehicle, "A"):
        assert not any(provision(vehicle).values())


def test_a_new_message_gets_a_key_and_the_others_keep_theirs(vehicle, edit):
    before = key_ids(vehicle, "B")
    assert provision(edit(LOCK)) == {owner: ["session keys"] for owner in ("A", "B", SERVICE)} | {"C": []}
    assert before.items() < key_ids(vehicle, "B").items()


def test_a_lost_store_gets_the_same_keys_again(vehicle):
    before = key_ids(vehicle, "B")
    lose(vehicle, "B")
    provision(vehicle)
    assert key_ids(vehicle, "B") == before


def test_neither_a_revoked_node_nor_one_that_has_missed_that_gets_a_new_key(vehicle, edit):
    revoke(vehicle, "A")
    assert provision(edit(LOCK)) == {SERVICE: ["session keys"], "A": [], "B": [], "C": []}


def test_a_replacement_starts_from_the_revocations_so_far(vehicle):
    with open_store(vehicle, SERVICE) as service:
        replace_device(vehicle, service, "B")
    assert provision(vehicle)["B"] == ["session keys"]
    assert contents(vehicle, "B").holdings.revocations == 1


def test_the_folder_of_an_ecu_that_was_replaced_gets_nothing(vehicle, tmp_path):
    with open_store(vehicle, "B") as blank:
        blank.set_holdings(type(blank.holdings)())
    with open_store(vehicle, SERVICE) as service:
        replace_device(vehicle, service, "B", tmp_path / "spare")
    assert provision(vehicle)["B"] == []
