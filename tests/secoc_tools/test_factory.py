"""Provisioning many vehicles, and telling their stores apart."""

import json
import shutil
from contextlib import closing
from itertools import chain

import can
import pytest

from dbc.config.load import load_vehicle
from gateway.daemons.keyserver import KeyServer
from tests.support import QUIET, cli, cli_json, message, quiet, until, write_truck, write_vehicle

DBC = message() + message("Lock", 0x110, sender="B", receivers="A")
TOML = 'messages.Door = {}\nmessages.Lock = { data_id = 9, profile = "autosar-1", key = "k" }\n'


@pytest.fixture
def path(tmp_path):
    return write_vehicle(tmp_path, TOML, DBC, top='key_service.node = "S"')


def fleet(path, ids, status=0):
    path.with_name("ids").write_bytes(ids if isinstance(ids, bytes) else ids.encode())
    return cli("provision", path, "--ids", path.with_name("ids"), "-o", path.with_name("out"), status=status)


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())["vehicles"]


def stores(folder):
    return {file: file.read_bytes() for file in folder.rglob("store.json")}


def secrets(folder):
    contents = [json.loads(text)["content"] for text in stores(folder).values()]
    return {key for each in contents for key in (*each["static"].values(), *chain(*each["devices"].values()))}


def test_each_vehicle_has_its_own_keys_and_the_manifest_has_none(path):
    fleet(path, "one\ntwo\nthree\n")
    out = path.with_name("out")
    vehicles = manifest(out)
    prints = [each for vehicle in vehicles for each in vehicle["fingerprints"].values()]
    assert [vehicle["id"] for vehicle in vehicles] == ["one", "two", "three"]
    assert {"device/A", "static/k", "sync/pt"} <= vehicles[0]["fingerprints"].keys()
    assert len(set(prints)) == len(prints)
    assert len(secrets(out)) == 3 * len(secrets(out / "one"))
    assert not any(key in (out / "manifest.json").read_text() for key in secrets(out))


def test_a_second_run_replaces_nothing(path):
    fleet(path, "one")
    before = stores(path.with_name("out"))
    assert "2 vehicles are ready" in (said := fleet(path, "one\ntwo").stdout)
    assert "1 got keys" in said
    assert before.items() < stores(path.with_name("out")).items()


def test_ids_as_people_save_them_stay_text(path):
    ids = ["../up", "@service", "manifest.json", 'a "b" $(c)', "Škoda 1"]
    fleet(path, "\ufeff" + "\r\n\r\n".join(f" {each}\t" for each in ids).replace("Š", "S\u030c"))
    vehicles = manifest(path.with_name("out"))
    assert [vehicle["id"] for vehicle in vehicles] == ids
    assert all((path.with_name("out") / each["folder"] / "A").is_dir() for each in vehicles)
    assert not path.with_name("up").exists()


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ("vin1\n\nVIN1", "ids:3: VIN1 is on line 1 too"),
        ("a\nb\x1b[0m", "ids:2: an id is printable"),
        (b"caf\xe9", "ids:1: an id is printable UTF-8"),
        ("x" * 65, "ids:1: an id has 64 letters at most"),
        ("a\nb".encode("utf-16"), "UTF-16"),
        ("\n \n", "empty"),
    ],
)
def test_a_bad_list_is_named_before_any_key_is_made(path, ids, cause):
    assert cause in fleet(path, ids, status=2).stderr
    assert not path.with_name("out").exists()


def test_it_warns_unless_the_stores_are_encrypted(path):
    assert "unencrypted" in cli("provision", path, "--id", "one", "-o", path.with_name("one")).stderr
    path.with_name("phrase").write_text("correct horse")
    path.write_text(path.read_text() + '[hsm]\npassphrase_file = "phrase"\n')
    assert fleet(path, "two").stderr == ""
    assert not any(b"devices" in text for text in stores(path.with_name("out")).values())


def test_a_fleet_is_not_keyed_into_one_chip(path):
    path.write_text(path.read_text() + '[nodes.A.hsm]\nbackend = "tpm"\n')
    assert "belongs to one vehicle" in fleet(path, "one", status=2).stderr


class TestAnotherVehiclesStore:
    @pytest.fixture(autouse=True)
    def mixed_up(self, path):
        cli("provision", path, "--id", "ours")
        cli("provision", path, "--id", "theirs", "-o", path.with_name("other"))
        shutil.rmtree(path.with_name("keys") / "A")
        shutil.copytree(path.with_name("other") / "A", path.with_name("keys") / "A")

    @pytest.mark.parametrize(
        "command", [("provision", "{}"), ("doctor", "{}"), ("keys", "replace", "{}", "A")]
    )
    def test_commands_name_it(self, path, command):
        result = cli(*(word.format(path) for word in command), status=None)
        assert result.exit_code
        assert "another vehicle" in " ".join(result.output.split())

    def test_so_does_another_id(self, path):
        result = cli("provision", path, "--id", "ours", "-o", path.with_name("other"), status=2)
        assert "another vehicle: 'theirs'" in result.stderr

    def test_so_does_the_ecu_and_the_audit_log_has_the_id(self, path):
        server = KeyServer(load_vehicle(path), quiet)
        with closing(server), can.Bus("pt", "secoc", vehicle=path, node="A", wait=False) as a:
            until(lambda: "'theirs', and the key service to another vehicle" in a.status()["cause"])
            assert a.status()["vehicle"] == "theirs"
            assert server.status()["vehicle"] == "ours"
        lines = (path.with_name("keys") / "@service" / "audit.log").read_text().splitlines()
        assert {json.loads(line)["vehicle"] for line in lines} == {"ours"}


@pytest.mark.slow
def test_a_gateway_does_not_start_with_another_vehicles_store(tmp_path, spawn):
    truck = write_truck(tmp_path)
    cli("provision", truck, "--id", "ours")
    cli("provision", truck, "--id", "theirs", "-o", tmp_path / "other")
    shutil.copy(tmp_path / "other" / "Gateway" / "store.json", tmp_path / "keys" / "Gateway")
    assert spawn("gateway", truck, *QUIET).expect("another vehicle: 'theirs'").wait() == 2


@pytest.mark.slow
def test_a_run_that_is_killed_half_way_is_finished_by_the_next(tmp_path, spawn):
    truck, out = write_truck(tmp_path), tmp_path / "out"
    (tmp_path / "ids").write_text("".join(f"VIN{number}\n" for number in range(40)))
    first = spawn("provision", truck, "--ids", tmp_path / "ids", "-o", out)
    until((out / "VIN20" / "Gateway" / "store.json").exists)
    first.kill()
    until(lambda: cli("provision", truck, "--id", "VIN20", "-o", out / "VIN20", status=None).exit_code == 0)
    before = secrets(out)
    assert cli_json("provision", truck, "--ids", tmp_path / "ids", "-o", out)["changed"] in range(1, 21)
    prints = [each for vehicle in manifest(out) for each in vehicle["fingerprints"].values()]
    assert before < secrets(out)
    assert len(set(prints)) == len(prints) == 40 * len(manifest(out)[0]["fingerprints"])
