"""`secoc upgrade`, on a vehicle that version 0.1 has provisioned and driven."""

import gzip
import shutil
import subprocess
import sys
from itertools import count

import can
import pytest

from dbc.config.load import load_stored_vehicle
from dbc.model import SERVICE
from keymgmt.storage.folder import open_store
from keymgmt.storage.upgrade import upgrade
from tests.keymgmt.test_stores import PowerCut, failing_at
from tests.release.stored import unpacked
from tests.support import ROOT, STATIC, arrives, cli, cli_json, frame, message, write_vehicle

J1939 = 'BA_ "ProtocolType" "J1939";\nBA_ "NmStationAddress" BU_ A 33;\n'
SPEED = frame(0x80, b"\1\2\3")


@pytest.fixture
def old(tmp_path):
    return unpacked(tmp_path / "old", "drive-0.1")


def contents(path, owner):
    with open_store(load_stored_vehicle(path), owner, "read") as store:
        return store.contents


def verifies_whole(path):
    """Version 0.1 has itself written what it delivered."""
    result = cli_json("verify", path, path / "drive.log.gz", "-o", path.parent / "plain.log")
    delivered = gzip.decompress((path / "delivered.log.gz").read_bytes()).decode()
    return result["verified"] == 150 and (path.parent / "plain.log").read_text() == delivered


def talks(path):
    with (
        can.Bus("front", "secoc", vehicle=path, node="Engine") as engine,
        can.Bus("front", "secoc", vehicle=path, node="Brake") as brake,
    ):
        return arrives(engine, brake, SPEED)


class TestBeforeIt:
    @pytest.mark.parametrize(
        "command",
        ["provision", "keyserver", "gateway", "simulate", "dump --node Brake", "generate --node Wiper -o c"],
    )
    def test_a_vehicle_with_session_keys_is_told_to_run_it(self, old, command):
        name, *options = command.split()
        assert "run `secoc upgrade`" in cli(name, old, *options, status=2).stderr

    def test_by_check_and_a_program_too(self, old):
        assert "run `secoc upgrade`" in cli("check", old, status=1).stdout
        with pytest.raises(can.CanInitializationError, match="secoc upgrade"):
            talks(old)

    def test_one_with_only_static_keys_runs_on(self, tmp_path, open_bus):
        cli("provision", path := write_vehicle(tmp_path, STATIC + "messages.Door.data_id = 1", format=1))
        assert arrives(open_bus("pt", path, "A"), open_bus("pt", path, "B"), frame(0x100, b"open"))


@pytest.mark.usefixtures("plane")
class TestOldRecordings:
    def test_before_and_after(self, old):
        assert verifies_whole(old)
        cli("upgrade", old)
        assert verifies_whole(old)

    def test_after_the_upgrade_of_version_0_2(self, tmp_path):
        path = unpacked(tmp_path / "old", "drive-0.1", "upgraded-by-0.2")
        # That version could upgrade it only without the route from autosar-2, under which it was driven.
        shutil.copy(ROOT / "tests/vehicles/drive-0.1/vehicle.toml", path / "vehicle.toml.format-1.bak")
        assert cli_json("verify", path, path / "drive.log.gz")["verified"] == 150

    def test_after_an_ecu_is_replaced_and_the_files_are_planned_again(self, old):
        cli("upgrade", old)
        cli("keys", "replace", old, "Engine")
        cli("plan", old / "front.dbc", "-o", old, status=None)
        assert verifies_whole(old)

    @pytest.mark.slow
    def test_through_a_pipe(self, old):
        cli("upgrade", old)
        log = gzip.decompress((old / "drive.log.gz").read_bytes())
        said = subprocess.check_output([sys.executable, "-m", "secoc_tools", "verify", old, "-"], input=log)
        assert said.startswith(b"150 verified, 0 rejected")

    def test_a_forgery_and_a_replayed_drive_are_found(self, old):
        cli("upgrade", old)
        lines = gzip.decompress((old / "drive.log.gz").read_bytes()).decode().splitlines(True)
        number = next(n for n, line in enumerate(lines) if " 080#02" in line)
        (log := old / "forged.log").write_text("".join(lines).replace(" 080#02", " 080#03"))
        assert cli_json("verify", old, log, status=1)["reasons"] == {"bad_mac": 1}
        assert cli_json("explain", old, "--log", log, "--line", number + 1, status=1)["verdict"] == "bad_mac"
        log.write_text("".join(lines * 2))
        rows = cli_json("verify", old, log, status=1)["messages"]
        assert {row["verified"] for row in rows if row["message"] in ("Speed", "Pedal", "Secret")} == {15}

    def test_without_the_old_file_it_says_what_is_missing(self, old):
        cli("upgrade", old)
        (old / "vehicle.toml.format-1.bak").unlink()
        assert "vehicle.toml.format-1.bak" in cli("verify", old, old / "drive.log.gz", status=2).stderr

    def test_an_old_hello_does_not_make_a_new_recording_an_old_one(self, old):
        cli("upgrade", old)
        cli("keys", "replace", old, "Wiper")
        cli("provision", old)
        secured = cli("protect", old, "-", "-o", "-", "--stored-keys", stdin="(1) front 080#010203\n").stdout
        up, _ = load_stored_vehicle(old).buses["front"].key_ids["Brake"]
        (old / "new.log").write_text(f"(0.7) front {up:03X}#1012010100000000\n{secured}")
        assert cli_json("verify", old, old / "new.log", status=None)["verified"] == 1


class TestTheWire:
    def test_only_a_repeated_data_id_changes_and_that_is_reported(self, old):
        said = cli("upgrade", old).stdout.splitlines()
        changes = [line for line in said if line.startswith("on the wire")]
        assert changes == ["on the wire, front/Pedal changes its data_id from 1 to 6"]
        rear = load_stored_vehicle(old).buses["rear"]
        assert (rear.bitrate, rear.messages["Load"].companion_id) == (500_000, 0x98FE_F001)

    @pytest.mark.parametrize(
        ("can_id", "length", "keys"),
        [
            (0x98FE_F000, 8, ""),
            (0x98FE_F0FE, 3, ""),
            (0x98FE_F000, 20, ""),
            (0x8C00_FE21, 8, "source_address = 33"),
            (0x8C00_FE21, 20, "source_address = 33"),
        ],
    )
    def test_a_static_j1939_message_keeps_its_bytes(self, tmp_path, can_id, length, keys):
        toml = f"{STATIC}{keys}\nmessages.Door.data_id = 1"
        path = write_vehicle(tmp_path, toml, "BU_: A B\n" + message("Door", can_id, length) + J1939, format=1)
        cli("provision", path)
        before = load_stored_vehicle(path).buses["pt"].messages["Door"]
        assert "on the wire" not in cli("upgrade", path).stdout
        after = load_stored_vehicle(path).buses["pt"].messages["Door"]
        assert (after.frames(), after.layout, after.ids) == (before.frames(), before.layout, before.ids)
        cli("check", path)

    def test_a_destination_that_goes_under_the_mac_is_reported(self, tmp_path):
        toml, dbc = "messages.Door.source_address = 33", message("Door", 0x8C00_FE21) + J1939
        path = write_vehicle(tmp_path, toml, "BU_: A B\n" + dbc, 'key_service.node = "S"', format=1)
        assert "pt/Door changes its MAC's cover of the destination" in cli("upgrade", path).stdout

    def test_a_route_from_autosar_2_says_that_it_accepts_that(self, old):
        assert "accept_weak_source" in cli("upgrade", old).stdout
        text = (old / "vehicle.toml").read_text()
        (old / "vehicle.toml").write_text(text.replace("accept_weak_source = true", ""))
        assert "set accept_weak_source" in cli("check", old, status=1).stdout

    def test_a_message_keeps_its_one_sender(self, tmp_path):
        dbc = "BU_: A B C\n" + message() + "BO_TX_BU_ 256 : A,C;\n"
        cli(
            "upgrade", path := write_vehicle(tmp_path, "messages.Door = {}", dbc, 'key_service.node = "S"', 1)
        )
        assert load_stored_vehicle(path).buses["pt"].messages["Door"].senders == ("A",)


class TestTheStores:
    def test_an_upgraded_vehicle_starts_with_no_service(self, old):
        cli("upgrade", old)
        assert talks(old)

    def test_device_keys_counters_revocations_and_comments_stay(self, old):
        before, text = contents(old, SERVICE), (old / "vehicle.toml").read_text()
        counters = {file: file.read_bytes() for file in old.glob("keys/*/counters.json")}
        cli("upgrade", old)
        after = contents(old, SERVICE)
        assert before.devices.items() <= after.devices.items()
        assert after.revoked == {"Wiper"}
        assert contents(old, "Wiper").format == 1
        assert counters == {file: file.read_bytes() for file in counters}
        assert "# As version 0.1 ran it" in (old / "vehicle.toml").read_text()
        assert (old / "vehicle.toml.format-1.bak").read_text() == text
        assert "format 2 already" in cli("upgrade", old).stdout

    @pytest.mark.parametrize("order", ["restore upgrade", "upgrade restore provision"])
    def test_a_backup_of_format_1_takes_the_place_of_a_lost_store(self, old, order):
        shutil.rmtree(old / "keys" / SERVICE)
        restore = "keys", "restore", old, old / "service.backup", "--passphrase-file", old / "phrase"
        for step in order.split():
            cli(*restore if step == "restore" else (step, old))
        assert contents(old, SERVICE).revoked == {"Wiper"}
        assert talks(old)
        assert verifies_whole(old)

    @pytest.mark.slow
    def test_after_a_power_cut_at_any_step_it_can_be_run_again(self, old, tmp_path, monkeypatch):
        monkeypatch.setattr("os.fsync", lambda descriptor: None)
        for step in count():
            path = shutil.copytree(old, tmp_path / str(step))
            with monkeypatch.context() as patch:
                failing_at(patch, step, PowerCut)
                try:
                    upgrade(path)
                    break
                except PowerCut:
                    pass
            upgrade(path)
            keys = {contents(path, node).holdings.keys["sync/front"][0].id for node in ("Brake", "Engine")}
            assert keys == {contents(path, SERVICE).ledger.keys["sync/front"].current.id}
            backup = path / "keys" / "Brake" / "store.json.format-1.bak"
            assert backup.read_bytes() == (old / "keys" / "Brake" / "store.json").read_bytes()
        assert step > 30

    def test_a_running_node_stops_it_before_anything_has_changed(self, old):
        files = {file: file.read_bytes() for file in old.rglob("*.*")}
        with open_store(load_stored_vehicle(old), "Brake"):
            assert "running as Brake" in cli("upgrade", old, status=1).stderr
        assert files == {file: file.read_bytes() for file in files}

    def test_encrypting_a_store_encrypts_the_copy_that_it_has_kept(self, old):
        before = contents(old, "Brake")
        cli("upgrade", old)
        text = (old / "vehicle.toml").read_text()
        (old / "vehicle.toml").write_text(text + '[nodes.Brake.hsm]\npassphrase_file = "phrase"\n')
        cli("provision", old)
        folder = old / "keys" / "Brake"
        assert not any(before.devices["Brake"][0] in file.read_text() for file in folder.iterdir())
        shutil.copy(folder / "store.json.format-1.bak", folder / "store.json")
        assert contents(old, "Brake") == before
