"""`generate`, `keys export` and a device key for a SHE. These need no compiler."""

import json
import os
import subprocess
import sys

import pytest
from intelhex import IntelHex

from dbc.config.load import load_vehicle
from keymgmt.storage import image
from keymgmt.storage.folder import open_store
from tests.c.flash import Flash
from tests.support import cli, cli_json

SERVICE = 'key_service.node = "S"'


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def secrets_of(path, node):
    with open_store(load_vehicle(path), node, "read") as store:
        return image.device_key(store), store.holdings


class TestGenerate:
    def test_it_is_the_same_in_another_process_and_with_no_keys(self, truck, tmp_path):
        cli("generate", truck, "--node", "Engine", "-o", tmp_path / "one")
        (tmp_path / "keys").rename(tmp_path / "elsewhere")
        command = [
            sys.executable,
            "-m",
            "secoc_tools",
            "generate",
            truck,
            "--node",
            "engine",
            "-o",
            tmp_path / "two",
        ]
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "7"}, check=True, capture_output=True)
        assert files_in(tmp_path / "one") == files_in(tmp_path / "two")

    def test_it_prints_flash_and_ram(self, truck, tmp_path):
        arguments = "generate", truck, "--node", "Retarder", "-o", tmp_path / "node"
        size, text = cli_json(*arguments), cli(*arguments).stdout
        assert all(
            f"{size[name]:,}" in text for name in ("code_bytes", "table_bytes", "ram_bytes", "bank_bytes")
        )
        assert cli_json(*arguments, "--without-joining")["code_bytes"] < size["code_bytes"]

    def test_a_second_run_touches_only_what_has_changed(self, truck, tmp_path):
        cli("generate", truck, "--node", "Engine", "-o", node := tmp_path / "node")
        (node / "mine.c").write_text("int mine;")
        before = {path: path.stat().st_ino for path in node.rglob("*")}
        cli("generate", truck, "--node", "Engine", "-o", node, "--without-joining")
        changed = {path.name for path, inode in before.items() if path.stat().st_ino != inode}
        assert changed == {"secoc_config.h", "secoc_node.c", "secoc_node.h"}

    def test_it_overwrites_nobodys_makefile(self, truck, tmp_path):
        (tmp_path / "Makefile").write_text("mine")
        assert (
            "has its own Makefile"
            in cli("generate", truck, "--node", "Engine", "-o", tmp_path, status=2).stderr
        )
        assert (tmp_path / "Makefile").read_text() == "mine"
        assert not (tmp_path / "src").exists()

    def test_it_names_each_message_that_it_cannot_do(self, truck, tmp_path):
        error = cli("generate", truck, "--node", "Tester", "-o", tmp_path / "node", status=2).stderr
        assert "chassis/RadarTargets: a C node has no gmac" in error
        assert "body/Position: a C node has no gcm" in error
        assert "vehicle.toml:" in error
        assert not (tmp_path / "node").exists()


class TestExport:
    def test_the_image_holds_the_store_and_is_private(self, truck, tmp_path):
        cli("keys", "export", truck, "Engine", "-o", path := tmp_path / "engine.img")
        (mac, wrap), holdings = secrets_of(truck, "Engine")
        flash, banks = Flash(None), path.read_bytes()
        flash.load(banks[:4096])
        storage_key, _, _, rows = flash.read()
        assert storage_key == holdings.storage_key
        assert banks[64:96] == mac + wrap
        assert banks[4096:] == b"\xff" * 4096
        assert sorted(rows.values()) == sorted(
            [(key.id, key.wrapped) for key in keys] for keys in holdings.keys.values()
        )
        assert path.stat().st_mode & 0o777 == 0o600

    def test_each_image_has_a_seed_of_its_own(self, truck, tmp_path):
        for name in "ab":
            cli("keys", "export", truck, "Engine", "-o", tmp_path / name)
        assert (tmp_path / "a").read_bytes()[96:112] != (tmp_path / "b").read_bytes()[96:112]

    def test_intel_hex_without_the_device_key(self, truck, tmp_path):
        options = "--address", "0x0803E000", "--bank-bytes", 2048, "--without-device-key"
        cli("keys", "export", truck, "Engine", "-o", path := tmp_path / "ENGINE.HEX", *options)
        records = IntelHex(str(path))
        assert records.segments() == [(0x0803E000, 0x0803F000)]
        assert records.tobinstr().startswith(b"SEKS")
        assert not any(half in records.tobinstr() for half in secrets_of(truck, "Engine")[0])

    @pytest.mark.parametrize(
        ("options", "text"),
        [
            (("--bank-bytes", 128), "a bank for Engine has from"),
            (("--bank-bytes", 4100), "in rows of 64"),
            (("--bank-bytes", "many"), "--bank-bytes"),
            (("--address", "0xFFFFFF00"), "does not fit 32-bit addresses"),
        ],
    )
    def test_what_cannot_be_written(self, truck, tmp_path, options, text):
        assert (
            text
            in cli("keys", "export", truck, "Engine", "-o", tmp_path / "a.hex", *options, status=2).stderr
        )
        assert not (tmp_path / "a.hex").exists()

    def test_a_spare_has_room_for_the_keys_that_it_has_yet_to_get(self, truck, tmp_path):
        cli("keys", "replace", truck, "Engine")
        assert (
            "has from"
            in cli(
                "keys", "export", truck, "Engine", "-o", tmp_path / "a", "--bank-bytes", 256, status=2
            ).stderr
        )

    def test_a_she_is_loaded_with_each_half_of_the_device_key(self, truck, tmp_path):
        (tmp_path / "master").write_text("00" * 16)
        slot = "she", "update", "--uid", "00" * 15, "--slot", 4, "--counter", 1
        slot += "--auth-slot", 1, "--auth-key", tmp_path / "master"
        for name, half in zip(("mac", "WRAP"), secrets_of(truck, "Engine")[0], strict=True):
            (tmp_path / "half").write_text(half.hex())
            update = cli_json(*slot, "--device-key", truck, "Engine", name)
            assert update == cli_json(*slot, "--new-key", tmp_path / "half")
            assert half.hex() not in json.dumps(update)
