"""Commands that must not move a key to another message, bring an old one back, or give one away."""

import json
import re
import shutil
import subprocess
from unittest.mock import patch

import can
import pytest

from dbc.config.load import load_vehicle
from keymgmt.session import derivation
from tests.garage import BRAKE, DBC, REQUEST, VOLUME, drained
from tests.support import KEY, STATIC, arrives, cli, cli_json, frame, message, until, write_vehicle


def swap_data_ids(file):
    swapped = {"1": "2", "2": "1"}
    file.write_text(
        re.sub(r"data_id = ([12])\n", lambda found: f"data_id = {swapped[found[1]]}\n", file.read_text())
    )


def key_ids(garage, node):
    holdings = json.loads((garage.keys / node / "store.json").read_text())["content"]["holdings"]
    return {key["id"] for keys in holdings["keys"].values() for key in keys}


def radio_can_brake(garage):
    """The Radio is taken over, and edits its own files and store as it likes."""
    own = garage.copy("radio")
    garage.edit("BrakeRequest: 4 Cruise", "BrakeRequest: 4 Radio", own / "pt.dbc")
    brake, genuine = garage.start("Brake"), derivation.derive_working_key

    def as_cruise(hsm, key, run, message, sender):
        return genuine(hsm, key, run, message, "Cruise" if message.name == "BrakeRequest" else sender)

    with (
        patch.object(derivation, "derive_working_key", as_cruise),
        patch("secoc.core.station.usurpation", lambda *_: "", create=True),
    ):
        radio = garage.start("Radio", own)
        until(lambda: radio.status()["ready"] and brake.status()["ready"])
        try:
            radio.send(REQUEST)
        except can.CanOperationError:
            return False
    return any(each.arbitration_id == 0x100 for each in drained(brake))


class TestAKeyStaysWithItsMessage:
    def test_planning_and_provisioning_again(self, garage):
        garage.plan(DBC.replace(BRAKE + VOLUME, VOLUME + BRAKE))
        cli("provision", garage.vehicle)
        assert not radio_can_brake(garage)
        assert arrives(garage.start("Cruise"), garage.running["Brake"], REQUEST)

    @pytest.mark.slow
    @pytest.mark.parametrize("how", ["--fresh", "remove the file"])
    def test_starting_again_over_the_stores(self, garage, how):
        if how != "--fresh":
            garage.file.unlink()
        garage.plan(DBC.replace(BRAKE + VOLUME, VOLUME + BRAKE), *[how][: how == "--fresh"])
        cli("provision", garage.vehicle)
        assert not radio_can_brake(garage)
        assert arrives(garage.start("Cruise"), garage.running["Brake"], REQUEST)

    def test_a_node_refuses_swapped_data_ids_by_itself(self, garage):
        swap_data_ids(garage.file)
        assert not radio_can_brake(garage)
        assert "names the key of pt/Volume" in garage.running["Brake"].status()["blocked"]["pt/BrakeRequest"]

    def test_and_a_key_that_came_ahead_of_its_files(self, garage):
        before = key_ids(garage, "Brake")
        garage.start_service()
        garage.start("Brake")
        garage.settle()
        garage.plan(DBC + message("Lamp", 0x400, sender="Radio", receivers="Brake"))
        garage.run("reload")
        until(lambda: key_ids(garage, "Brake") > before)
        garage.close()
        assert not garage.start("Brake").status()["blocked"]
        lamp = load_vehicle(garage.file).buses["pt"].messages["Lamp"].layout.data_id
        garage.edit(f"data_id = {lamp:_}\n", "data_id = 9\n")
        garage.edit("data_id = 1\n", f"data_id = {lamp}\n")
        assert "key of another message" in garage.start("Brake").status()["blocked"]["pt/BrakeRequest"]

    def test_so_does_every_command_that_hands_out_keys(self, garage):
        garage.start_service()
        swap_data_ids(garage.file)
        refusals = [
            garage.run("reload", status=2),
            cli("provision", garage.vehicle, status=2),
            cli("generate", garage.vehicle, "--node", "Brake", "-o", garage.folder / "c", status=2),
            garage.run("export", "Brake", "-o", garage.folder / "image", status=2),
        ]
        assert all("names the key of pt/Volume" in each.stderr for each in refusals)

    def test_the_id_of_a_message_that_is_long_gone_stays_its_own(self, garage):
        garage.plan(DBC.replace(VOLUME, ""))
        garage.start_service()
        garage.run("finish", "--force")
        garage.stop_service()
        garage.edit("retired_data_ids = [2]", "")
        garage.edit("data_id = 1\n", "data_id = 2\n")
        assert "names the key of pt/Volume" in cli("provision", garage.vehicle, status=2).stderr

    def test_a_bus_can_be_renamed(self, garage):
        garage.edit("[buses.pt", "[buses.chassis")
        cli("provision", garage.vehicle)
        assert arrives(garage.start("Cruise"), garage.start("Brake"), REQUEST)


class TestRestoring:
    @pytest.mark.slow
    def test_with_an_ecu_off_no_key_comes_back_and_the_status_names_it(self, garage):
        garage.with_phrase("backup", "-o", garage.folder / "backup")
        known = set().union(*(key_ids(garage, node) for node in ("Brake", "Cruise", "Radio")))
        garage.start_service()
        brake, cruise, _ = map(garage.start, ("Brake", "Cruise", "Radio"))
        garage.settle()
        garage.run("rotate")
        known |= key_ids(garage, "Brake")
        garage.stop("Radio")
        garage.stop_service()
        shutil.rmtree(garage.keys / "@service")
        garage.with_phrase("restore", garage.folder / "backup")
        garage.start_service()
        garage.settle()
        assert known.isdisjoint(key_ids(garage, "Brake") | key_ids(garage, "Cruise"))
        assert arrives(cruise, brake, REQUEST)
        assert garage.status()["cannot_start_alone"] == ["Radio"]
        garage.stop_service()
        radio = garage.start("Radio")
        drained(radio, 0.3)
        assert not radio.status()["ready"]
        garage.start_service()
        assert arrives(radio, brake, frame(0x200, b"loud"))

    def test_a_newer_backup_still_counts_after_an_older_one(self, garage):
        garage.with_phrase("backup", "-o", garage.folder / "older")
        garage.run("revoke", "Radio")
        garage.with_phrase("backup", "-o", garage.folder / "newer")
        shutil.rmtree(garage.keys / "@service")
        for name in ("older", "newer", "older", "newer"):
            garage.with_phrase("restore", garage.folder / name)
        garage.start_service()
        assert garage.status()["nodes"]["Radio"] == "revoked"


class TestExporting:
    def export(self, garage, name="image", node="Brake", status=0):
        return garage.run("export", node, "-o", garage.folder / name, status=status)

    @pytest.mark.parametrize("name", ["image", "image.hex"])
    def test_an_untouched_image_can_be_written_again_for_its_node(self, garage, name):
        self.export(garage, name)
        self.export(garage, name)
        assert "another node" in self.export(garage, name, "Cruise", status=2).stderr

    @pytest.mark.parametrize("first_bank_is_erased", [False, True])
    def test_not_one_that_a_node_has_written(self, garage, first_bank_is_erased):
        self.export(garage)
        bank = (garage.folder / "image").read_bytes()[:4096]
        (garage.folder / "image").write_bytes(
            used := (b"\xff" * 4096 if first_bank_is_erased else bank) + bank
        )
        assert "would erase" in self.export(garage, status=2).stderr
        assert (garage.folder / "image").read_bytes() == used

    def test_nor_the_key_of_an_ecu_that_is_out(self, garage):
        garage.run("replace", "Brake", "-o", garage.folder / "new")
        garage.run("revoke", "Radio")
        assert "keys replace -o" in self.export(garage, status=2).stderr
        assert "revoked" in self.export(garage, node="Radio", status=2).stderr
        assert not (garage.folder / "image").exists()

    @pytest.mark.slow
    @pytest.mark.parametrize("new_keys_are_made", [False, True])
    def test_a_new_image_has_the_revocation_and_no_void_key(self, garage, new_keys_are_made):
        void = key_ids(garage, "Radio")
        garage.run("revoke", "Radio")
        if new_keys_are_made:
            cli("provision", garage.vehicle)
        self.export(garage)
        image = (garage.folder / "image").read_bytes()
        assert int.from_bytes(image[12:16]) == 1
        assert (int.from_bytes(image[6:8]) > 2) == new_keys_are_made
        assert not any(each.to_bytes(4) in image for each in void)


@pytest.mark.slow
@pytest.mark.parametrize("state", ["running", "asleep", "its timekeepers are dead"])
def test_a_drives_keys_are_extracted_only_once_its_run_has_ended(garage, open_bus, state):
    garage.edit('timekeepers = ["Brake", "Cruise"]', 'timekeepers = ["Radio"]')
    garage.edit("rotate_after_s = 3600", "sync_period_ms = 100")
    cli("provision", garage.vehicle)
    wire = open_bus("pt")
    _, brake, cruise = map(garage.start, ("Radio", "Brake", "Cruise"))
    assert arrives(cruise, brake, REQUEST)
    with can.Logger(garage.folder / "drive.log") as log:
        for each in drained(wire, 0.02):
            log(each)
    if state == "asleep":
        brake.sleep()
        cruise.sleep()
    elif state != "running":
        garage.stop("Radio")
    extract = "extract", garage.folder / "drive.log", "-o", garage.folder / "drive.keys"
    assert "could forge" in garage.run(*extract, status=1).stderr
    assert not (garage.folder / "drive.keys").exists()
    garage.start("Radio")
    garage.run(*extract)


def test_away_from_the_vehicle_only_the_history_can_show_that(garage):
    (garage.folder / "plain.log").write_text("(1) pt 100#00000000\n")
    cli("protect", garage.vehicle, garage.folder / "plain.log", "-o", garage.folder / "drive.log")
    garage.edit('"softcan"', '"socketcan"')
    garage.edit('channel = "pt"', 'channel = "absent9"')
    result = garage.run("extract", garage.folder / "drive.log", "-o", garage.folder / "k", status=1)
    assert "extract on the vehicle" in result.stderr


def test_git_adds_no_secret(garage, program, spawn):
    garage.start_service()
    garage.run("dev-ca", "-o", garage.vehicle / "certificates")
    garage.run("export", "Brake", "-o", garage.vehicle / "brake [1].img")
    garage.run("replace", "Radio", "-o", garage.vehicle)
    (garage.folder / "ids").write_text("VIN1\n")
    # It forks, which QEMU's user mode cannot do beside the service's threads.
    line = spawn("provision", garage.vehicle, "--ids", garage.folder / "ids", "-o", garage.vehicle / "line")
    assert line.wait() == 0
    git = program("git"), "-C", garage.folder
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "add", "vehicle"], check=True)
    staged = subprocess.check_output([*git, "ls-files"], text=True).splitlines()
    assert {name for name in staged if not name.endswith((".pem", ".gitignore"))} == {
        "vehicle/vehicle.toml",
        "vehicle/report.html",
    }


def test_the_doctor_fails_an_ecu_that_has_others_stores(garage):
    def problems():
        findings = cli_json("doctor", garage.vehicle, "--node", "Brake", status=None)["findings"]
        return [
            each["text"] for each in findings if each["level"] == "problem" and each["subject"] == "stores"
        ]

    assert problems() == []
    garage.edit('"softcan"', '"socketcan"')
    assert "@service, Cruise, Radio" in problems()[0]
    for other in ("@service", "Cruise", "Radio"):
        shutil.rmtree(garage.keys / other)
    assert problems() == []


def test_protect_uses_a_stored_static_key_only_when_told_to(tmp_path):
    path = write_vehicle(tmp_path, STATIC + "messages.Door = { data_id = 1 }")
    cli("provision", path)
    (tmp_path / "key").write_text(KEY.hex())
    command, log = ("protect", path, "-", "-o", "-"), "(1) pt 100#00000000\n"
    assert "--stored-keys" in cli(*command, stdin=log, status=2).stderr
    outputs = {
        cli(*command, option, stdin=log).stdout for option in ("--stored-keys", f"--key=k={tmp_path}/key")
    }
    assert len(outputs) == 2


@pytest.mark.slow
def test_a_killed_receiver_of_a_single_counter_delivers_nothing_twice(tmp_path, spawn, open_bus):
    path = write_vehicle(tmp_path, STATIC + "messages.Door = { data_id = 1 }")
    cli("provision", path)
    receiver = spawn("dump", path, "--node", "B").expect("Listening")
    sender, wire = open_bus("pt", path, "A"), open_bus("pt")
    for number in range(30):
        sender.send(frame(0x100, bytes([number] * 4)))
    receiver.expect(" 100#", 30).kill()
    again = open_bus("pt", path, "B")
    for recorded in drained(wire):
        wire.send(recorded)
    assert drained(again) == []


def test_a_lost_store_does_not_get_its_static_key_again(tmp_path):
    path = write_vehicle(tmp_path, STATIC + "messages.Door = { data_id = 1 }")
    cli("provision", path)
    shutil.rmtree(tmp_path / "keys" / "B")
    assert "new key" in cli("provision", path, status=1).stderr
