"""Key stores on disk: who may open and write one, and what provisioning puts into them."""

import fcntl
import hashlib
import os
import shutil
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from dbc.config.load import load_vehicle
from dbc.errors import InputError, SecocError
from dbc.model import SERVICE
from keymgmt.hsm import HsmError
from keymgmt.hsm.openssl import OpensslHsm, OpensslKey
from keymgmt.storage import envelope
from keymgmt.storage.folder import (
    NotEncryptedError,
    OtherBackendError,
    contents_before_upgrade,
    has_store,
    hsm_settings,
    is_unencrypted,
    make_folder,
    open_store,
    store_folder,
    stores_at_hand,
)
from keymgmt.storage.provision import provision, replace_device
from keymgmt.storage.static_keys import GIVEN_FILE, import_static
from keymgmt.store import static_fingerprint
from tests.support import KEY, message, write_vehicle

TOML = 'messages.Door = {}\nmessages.Lock = { key = "k", data_id = 9 }\n'
ENCRYPTED = 'hsm.passphrase_file = "phrase"'


@pytest.fixture(autouse=True)
def quick_disk_and_passphrases(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(hashlib, "scrypt", lambda phrase, salt, **_: hashlib.sha256(phrase + salt).digest())


@pytest.fixture
def edit(tmp_path):
    """A and B share session keys, A and C a static key, and D has no key."""
    (tmp_path / "phrase").write_text("correct horse")

    def load(top="", toml=TOML, receivers="C"):
        dbc = message() + message("Lock", 5, receivers=receivers) + message("Open", 6, sender="D")
        return load_vehicle(write_vehicle(tmp_path, toml, dbc, f'key_service.node = "S"\n{top}'))

    return load


@pytest.fixture
def vehicle(edit):
    provision(vehicle := edit())
    return vehicle


def contents(vehicle, owner, folder=None):
    with open_store(vehicle, owner, "read", folder) as store:
        return store.contents


def sent(vehicle, owner, count):
    with open_store(vehicle, owner, "read") as store:
        return {f"{static_fingerprint(store.static('k'))}/9/sent": count}


def lose(vehicle, owner):
    shutil.rmtree(store_folder(vehicle, owner))


def keep_in(key):
    raise HsmError("this key stays inside")


class TestOpening:
    @pytest.mark.parametrize(
        ("owner", "name"), [("A", "A"), ("..", "%2E%2E"), ("a/b", "a%2Fb"), (SERVICE, "@service")]
    )
    def test_no_name_leads_out_of_the_stores_folder(self, edit, tmp_path, owner, name):
        assert store_folder(edit(), owner) == tmp_path / "keys" / name

    @pytest.mark.parametrize(
        ("top", "backends"),
        [
            ('hsm.backend = "all"', ["all", "all"]),
            ('nodes.S.hsm.backend = "host"', ["host", "cryptography"]),
            ('key_service.hsm.backend = "own"\nnodes.S.hsm.backend = "host"', ["own", "cryptography"]),
            ('nodes.A.hsm.backend = "own"', ["cryptography", "own"]),
        ],
    )
    def test_the_nearest_hsm_table_applies(self, edit, top, backends):
        vehicle = edit(top)
        assert [hsm_settings(vehicle, owner).backend for owner in (SERVICE, "A")] == backends

    @pytest.mark.parametrize("purpose", ["run", "read"])
    def test_a_missing_store_is_not_made_up(self, edit, tmp_path, purpose):
        with pytest.raises(InputError, match="no readable key store for A"):
            open_store(edit(), "A", purpose)
        assert not (tmp_path / "keys").exists()

    def test_another_nodes_store_is_refused(self, vehicle):
        with pytest.raises(InputError, match="the store of B, not of A"):
            open_store(vehicle, "A", folder=store_folder(vehicle, "B"))

    def test_the_software_back_ends_read_each_others_stores(self, vehicle, edit):
        assert contents(edit('hsm.backend = "PyCryptodome"'), "A") == contents(vehicle, "A")

    def test_another_back_end_does_not(self, vehicle, edit):
        with pytest.raises(OtherBackendError, match="made for the back end cryptography"):
            open_store(edit('hsm.backend = "pkcs11"'), "A")

    def test_a_hardware_back_end_reads_its_own_store(self, edit, monkeypatch):
        monkeypatch.setattr("keymgmt.storage.folder.open_hsm", lambda name, *rest: OpensslHsm(*rest))
        provision(vehicle := edit('hsm.backend = "pkcs11"'))
        assert contents(vehicle, "A").backend == "pkcs11"

    def test_session_keys_may_have_a_back_end_of_their_own(self, vehicle, edit):
        with open_store(edit('hsm.session_backend = "pycryptodome"'), "A") as store:
            assert type(store.hsm).__name__ == "OpensslHsm"
            assert type(store.session_hsm).__name__ == "PycryptodomeHsm"

    def test_closing_it_closes_each_back_end(self, vehicle, edit, monkeypatch):
        closed = []
        monkeypatch.setattr(OpensslHsm, "close", lambda hsm: closed.append(hsm))
        with open_store(edit('hsm.session_backend = "cryptography"'), "A") as store:
            assert closed == []
        assert closed == [store.session_hsm, store.hsm]

    def test_a_folder_that_cannot_be_made_is_named(self, edit, tmp_path):
        (tmp_path / "keys").touch()
        with pytest.raises(SecocError, match="keys/A: cannot make it"):
            open_store(edit(), "A", "provision")

    def test_a_folder_that_cannot_be_opened_is_named(self, vehicle, monkeypatch):
        def refuse(*_):
            raise PermissionError(13, "Permission denied")

        with monkeypatch.context() as patch, pytest.raises(InputError, match="keys/A: cannot open it"):
            patch.setattr(os, "open", refuse)
            open_store(vehicle, "A")

    def test_new_folders_are_owner_only_however_deep(self, edit, tmp_path):
        provision(edit('stores.folder = "deep/down/keys"'))
        folders = [tmp_path / "deep/down/keys", tmp_path / "deep/down/keys/A"]
        assert [folder.stat().st_mode & 0o777 for folder in folders] == [0o700, 0o700]

    def test_the_entry_of_each_new_folder_is_flushed(self, edit, tmp_path, monkeypatch):
        flushed = set()
        monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
        open_store(edit(), "A", "provision").close()
        assert {tmp_path.stat().st_ino, (tmp_path / "keys").stat().st_ino} <= flushed


class TestCounterFile:
    def test_a_new_node_gets_one_and_the_service_does_not(self, vehicle, tmp_path):
        assert sorted(path.parent.name for path in tmp_path.glob("keys/*/counters.json")) == ["A", "B", "C"]

    def test_it_outlasts_the_loss_of_the_store_beside_it(self, vehicle):
        envelope.write(
            path := store_folder(vehicle, "A") / "counters.json", counters := sent(vehicle, "A", 7)
        )
        path.with_name("store.json").unlink()
        provision(vehicle)
        assert envelope.read(path, dict) == counters


class TestLocks:
    @pytest.mark.parametrize("purpose", ["run", "provision"])
    def test_a_running_owner_keeps_others_out_until_it_stops(self, vehicle, purpose):
        with open_store(vehicle, "A"), pytest.raises(SecocError, match="another process is running as A"):
            open_store(vehicle, "A", purpose)
        open_store(vehicle, "A", purpose).close()

    @pytest.mark.parametrize("purpose", ["read", "replace"])
    def test_it_does_not_keep_out_a_reader_or_its_replacement(self, vehicle, purpose):
        with open_store(vehicle, "A") as running, open_store(vehicle, "A", purpose) as other:
            assert other.contents == running.contents

    def test_only_one_process_makes_a_replacements_store(self, edit):
        with open_store(edit(), "A", "replace"), pytest.raises(SecocError, match="another process"):
            open_store(edit(), "A", "replace")

    def test_a_reader_cannot_write(self, vehicle):
        with open_store(vehicle, "A", "read") as store, pytest.raises(SecocError, match="only for reading"):
            store.set_static("k", KEY)

    def test_a_write_is_refused_once_another_process_has_written(self, vehicle):
        with open_store(vehicle, "A") as running, open_store(vehicle, "A", "replace") as other:
            other.set_static("k", KEY)
            with pytest.raises(SecocError, match="another process has changed it"):
                running.set_static("k", bytes(16))
        assert contents(vehicle, "A").static == {"k": KEY.hex()}

    def test_so_it_is_once_an_older_copy_has_been_put_back(self, vehicle):
        path = store_folder(vehicle, "A") / "store.json"
        backup = path.read_bytes()
        with open_store(vehicle, "A") as store:
            store.set_static("k", KEY)
            store.set_static("k", bytes(16))
            path.write_bytes(backup)
            with pytest.raises(SecocError, match="another process has changed it"):
                store.set_static("k", KEY)

    @pytest.mark.parametrize("replaced", [False, True])
    def test_its_own_failed_write_does_not_block_the_next(self, vehicle, monkeypatch, replaced):
        def fail(path, encoded, write=envelope.write_file):
            if replaced:
                write(path, encoded)
            raise SecocError("the disk failed")

        with open_store(vehicle, "A") as store:
            with monkeypatch.context() as patch, pytest.raises(SecocError, match="disk failed"):
                patch.setattr(envelope, "write_file", fail)
                store.set_static("k", bytes(16))
            store.set_static("k", KEY)
        assert contents(vehicle, "A").static == {"k": KEY.hex()}

    def test_the_file_is_locked_while_it_is_written(self, vehicle, monkeypatch):
        def try_to_lock(path, encoded):
            with path.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)

        monkeypatch.setattr(envelope, "write_file", try_to_lock)
        with open_store(vehicle, "A") as store, pytest.raises(BlockingIOError):
            store.set_static("k", KEY)


class TestEncryption:
    @pytest.mark.parametrize("purpose", ["run", "read"])
    def test_a_plain_store_is_refused_once_a_passphrase_is_set(self, vehicle, edit, purpose):
        with pytest.raises(NotEncryptedError):
            open_store(edit(ENCRYPTED), "A", purpose)

    def test_provisioning_encrypts_it_and_keeps_its_keys(self, vehicle, edit):
        before = contents(vehicle, "A")
        provision(edit(ENCRYPTED))
        assert before.static["k"] not in (store_folder(vehicle, "A") / "store.json").read_text()
        assert contents(edit(ENCRYPTED), "A") == before

    def test_a_running_service_stops_that_before_any_store_is_encrypted(self, edit):
        provision(vehicle := edit(receivers="1st"))  # a name that sorts before the service's
        with open_store(vehicle, SERVICE), pytest.raises(SecocError, match="running as @service"):
            provision(edit(ENCRYPTED, receivers="1st"))
        assert [contents(vehicle, node).owner for node in ("1st", "A", "B")] == ["1st", "A", "B"]


class TestProvisioning:
    def test_each_store_gains_what_its_owner_needs(self, edit):
        assert provision(edit()) == {
            "A": ["device key", "static key k", "session keys"],
            "B": ["device key", "session keys"],
            "C": ["static key k"],
            SERVICE: ["device key of A", "device key of B", "session keys"],
        }

    def test_each_node_shares_its_own_device_key_with_the_service(self, vehicle):
        devices = contents(vehicle, SERVICE).devices
        assert [devices[node] for node in "AB"] == [contents(vehicle, node).devices[node] for node in "AB"]
        assert len({*devices["A"], *devices["B"]}) == 4

    def test_the_users_of_a_static_key_share_it(self, vehicle):
        assert contents(vehicle, "A").static == contents(vehicle, "C").static

    def test_a_replaced_static_key_is_not_handed_out_again(self, vehicle, edit):
        moved = edit(toml=TOML.replace("9 }", '9, sender = "B" }'))
        import_static(moved, "k", KEY)
        provision(edit(toml=TOML.replace("9 }", '9, sender = "B" }'), receivers="C,D"))
        assert contents(vehicle, "D").static == {"k": KEY.hex()}

    def test_a_user_that_missed_a_replacement_is_named(self, vehicle, edit):
        import_static(edit(receivers="B"), "k", KEY)
        with pytest.raises(SecocError, match="stores of A, C differ in the key 'k'"):
            provision(vehicle)

    def test_static_keys_alone_need_no_service(self, edit):
        provision(vehicle := edit(toml=TOML.replace("messages.Door = {}", "")))
        assert not has_store(vehicle, SERVICE)

    def test_a_second_run_adds_nothing_and_waits_for_nobody(self, vehicle, monkeypatch):
        monkeypatch.setattr(OpensslKey, "export", keep_in)
        with open_store(vehicle, "A"), open_store(vehicle, SERVICE):
            assert not any(provision(vehicle).values())

    def test_a_lost_store_gets_a_copy_of_its_device_key(self, vehicle):
        before = contents(vehicle, "B")
        lose(vehicle, "B")
        assert provision(vehicle)["B"] == ["device key", "session keys"]
        assert contents(vehicle, "B") == before

    @pytest.mark.parametrize("as_version_0_2_left_it", [False, True])
    def test_a_lost_store_with_a_static_key_wants_a_new_one(self, vehicle, as_version_0_2_left_it):
        old = bytes.fromhex(contents(vehicle, "A").static["k"])
        if as_version_0_2_left_it:
            (store_folder(vehicle, "A").parent / GIVEN_FILE).unlink()
        lose(vehicle, "C")
        for attempt in (provision, provision, lambda _: import_static(vehicle, "k", old)):
            with pytest.raises(SecocError, match="C may have run under the static key 'k'"):
                attempt(vehicle)
        import_static(vehicle, "k", KEY)
        provision(vehicle)
        assert contents(vehicle, "A").static == contents(vehicle, "C").static == {"k": KEY.hex()}

    def test_a_new_receiver_of_a_static_key_begins_where_the_others_are(self, vehicle, edit):
        envelope.write(
            store_folder(vehicle, "A") / "counters.json", sent(vehicle, "A", 70) | {"other/9/sent": 1}
        )
        envelope.write(store_folder(vehicle, "C") / "counters.json", sent(vehicle, "A", 8))
        provision(edit(receivers="C,D"))
        assert envelope.read(store_folder(vehicle, "D") / "counters.json", dict) == sent(vehicle, "A", 70)

    def test_a_revoked_node_gets_no_copy(self, vehicle):
        with open_store(vehicle, SERVICE) as service:
            service.revoke("B")
        lose(vehicle, "B")
        assert provision(vehicle)["B"] == []

    def test_a_new_node_can_be_added(self, vehicle, edit):
        gained = provision(edit(toml=TOML + "messages.Open = {}"))
        assert gained[SERVICE] == ["device key of D", "session keys"]

    def test_a_lost_service_store_is_not_made_up(self, vehicle):
        lose(vehicle, SERVICE)
        with pytest.raises(SecocError, match="A has a device key that"):
            provision(vehicle)

    @pytest.mark.parametrize(("node", "advice"), [("B", "keys replace"), ("C", "keys import")])
    def test_a_key_that_cannot_leave_its_hsm_is_not_replaced(self, vehicle, monkeypatch, node, advice):
        lose(vehicle, node)
        monkeypatch.setattr(OpensslKey, "export", keep_in)
        with pytest.raises(SecocError, match=advice):
            provision(vehicle)

    def test_a_static_key_is_copied_from_the_holder_that_gives_it_out(self, vehicle, edit, monkeypatch):
        monkeypatch.setattr(OpensslKey, "export", keep_in)
        provision(edit('nodes.C.hsm.backend = "pycryptodome"', receivers="C,E"))
        assert contents(vehicle, "E").static == contents(vehicle, "A").static


class TestReplacing:
    def test_the_new_ecu_shares_a_new_key_with_the_service(self, vehicle, tmp_path):
        with open_store(vehicle, SERVICE) as service:
            replace_device(vehicle, service, "B", tmp_path / "new")
        new = contents(vehicle, "B", tmp_path / "new").devices["B"]
        assert contents(vehicle, SERVICE).devices["B"] == new != contents(vehicle, "B").devices["B"]

    def test_the_old_ecu_stays_if_the_new_store_cannot_be_written(self, vehicle, tmp_path):
        (tmp_path / "new" / ".new-store.json").mkdir(parents=True)
        with open_store(vehicle, SERVICE) as service, pytest.raises(SecocError, match="cannot write"):
            replace_device(vehicle, service, "B", tmp_path / "new")
        assert contents(vehicle, SERVICE).devices["B"] == contents(vehicle, "B").devices["B"]


class TestReplacementStores:
    def test_one_knows_its_vehicle_and_the_revocation_that_made_room_for_it(self, vehicle, tmp_path):
        with open_store(vehicle, SERVICE) as service:
            assert service.contents.changed_at == {}
            service.label("truck 1")
            for number in (1, 2):
                replace_device(vehicle, service, "B", tmp_path / str(number))
                new = contents(vehicle, "B", tmp_path / str(number))
                assert new.vehicle == "truck 1"
                assert new.changed_at == {"B": number}
                assert service.contents.changed_at == {"B": number}

    @pytest.mark.parametrize("named", [False, True])
    def test_another_vehicles_store_is_not_overwritten(self, vehicle, named):
        folder = store_folder(vehicle, "B")
        with open_store(vehicle, "B") as ecu:
            ecu.label("truck 2")
        with open_store(vehicle, SERVICE) as service:
            service.label("truck 1")
            with pytest.raises(SecocError, match=f"{folder}: the store that is there"):
                replace_device(vehicle, service, "B", folder if named else None)


@pytest.mark.parametrize(
    ("top", "unencrypted"),
    [
        ("", True),
        (ENCRYPTED, False),
        ('hsm.passphrase_credential = "phrase"', False),
        ('hsm.backend = "tpm"', False),
    ],
)
def test_which_stores_are_unencrypted(edit, top, unencrypted):
    assert is_unencrypted(edit(top), "A") == unencrypted


class TestImporting:
    def test_only_the_keys_users_get_it(self, vehicle):
        assert import_static(vehicle, "k", KEY) == ["A", "C"]
        assert [contents(vehicle, node).static.get("k") for node in "ABC"] == [KEY.hex(), None, KEY.hex()]

    def test_nobody_gets_it_while_one_user_runs(self, vehicle):
        with open_store(vehicle, "C"), pytest.raises(SecocError, match="running as C"):
            import_static(vehicle, "k", KEY)
        assert contents(vehicle, "A").static == contents(vehicle, "C").static

    def test_an_unknown_name_is_refused(self, edit):
        with pytest.raises(InputError, match="names no static key 'other'"):
            import_static(edit(), "other", KEY)

    def test_a_key_that_nobody_uses_is_refused(self, tmp_path):
        dbc = message(sender="Vector__XXX", receivers="Vector__XXX")
        vehicle = load_vehicle(write_vehicle(tmp_path, 'messages.Door = { key = "k", data_id = 9 }', dbc))
        with pytest.raises(InputError, match="no node uses the key"):
            import_static(vehicle, "k", KEY)


def test_the_stores_at_hand_are_those_that_can_be_read(vehicle):
    lose(vehicle, "A")
    assert [(name, store.contents.owner) for name, store in stores_at_hand(vehicle)] == [("B", "B")]


def test_every_store_takes_the_vehicles_id_and_keeps_it(vehicle):
    provision(vehicle, "VIN1")
    lose(vehicle, "B")
    provision(vehicle)
    with pytest.raises(InputError, match="belongs to another vehicle: 'VIN1', and not 'VIN2'"):
        provision(vehicle, "VIN2")
    assert {contents(vehicle, owner).vehicle for owner in (SERVICE, "A", "B", "C")} == {"VIN1"}


def test_the_store_from_before_an_upgrade_is_read_and_encrypted_with_the_present_one(vehicle, edit):
    assert contents_before_upgrade(vehicle, "A") is None
    folder, before = store_folder(vehicle, "A"), contents(vehicle, "A")
    backup = shutil.copy(folder / "store.json", folder / "store.json.format-1.bak")
    provision(encrypted := edit(ENCRYPTED))
    assert before.devices["A"][0] not in backup.read_text()
    assert (contents_before_upgrade(encrypted, "A"), backup.stat().st_mode & 0o777) == (before, 0o600)


@pytest.mark.parametrize("running", [False, True])
def test_a_store_of_version_0_2_learns_whose_keys_it_holds_unless_it_is_running(vehicle, running):
    with ExitStack() as cleanup:
        store = cleanup.enter_context(open_store(vehicle, "B"))
        store.set_holdings(replace(store.holdings, owners={}))
        if not running:
            cleanup.close()
        provision(vehicle)
    assert list(contents(vehicle, "B").holdings.owners.values()) == ([] if running else ["pt/Door"])


@pytest.mark.parametrize(("other", "all_hidden"), [("store.json.bak", True), ("notes.txt", False)])
def test_git_passes_over_a_store_but_not_over_the_users_own_files(vehicle, other, all_hidden):
    ignored = store_folder(vehicle, "A") / ".gitignore"
    ignored.unlink()
    for path in ignored.parent.iterdir():
        if path.name != "store.json":
            path.unlink()
    ignored.with_name(other).touch()
    provision(vehicle)
    assert (ignored.read_text() == "*\n") == all_hidden


def test_a_new_folder_is_hidden_before_any_key_is_in_it(tmp_path):
    make_folder(tmp_path / "new")
    assert (tmp_path / "new" / ".gitignore").read_text() == "*\n"


def test_files_that_move_a_data_id_are_refused_before_any_store_is_made(vehicle, edit):
    moved = edit(toml=TOML.replace("Door = {}", "Door.secured = false\nmessages.Open.data_id = 1"))
    with pytest.raises(InputError, match="names the key of pt/Door"):
        provision(moved)
    assert not (has_store(moved, "D") and contents(moved, "D").devices)


def test_a_renamed_bus_is_recorded_in_each_store(vehicle):
    vehicle.path.write_text(vehicle.path.read_text().replace("[buses.pt]", "[buses.body]"))
    with open_store(vehicle, "B") as store:
        keys = {subject.replace("/pt", "/body"): each for subject, each in store.holdings.keys.items()}
        store.set_holdings(replace(store.holdings, keys=store.holdings.keys | keys))
    provision(renamed := load_vehicle(vehicle.path))
    assert list(contents(renamed, "B").holdings.owners.values()) == ["body/Door"]


def test_holders_from_before_the_record_of_static_keys_enter_it_with_the_next_import(vehicle):
    (record := store_folder(vehicle, "A").parent / GIVEN_FILE).unlink()
    import_static(vehicle, "k", bytes.fromhex(contents(vehicle, "A").static["k"]))
    assert '"C"' in record.read_text()
