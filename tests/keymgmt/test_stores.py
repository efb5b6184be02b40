import json
import os
import re
import shutil
from itertools import count
from pathlib import Path

import pytest

from dbc.config.load import load_stored_vehicle, load_vehicle
from dbc.errors import InputError, SecocError
from dbc.model import SERVICE
from keymgmt.storage.folder import open_store
from keymgmt.storage.provision import provision
from secoc.runtime.counter_file import CounterFile
from tests.release.stored import unpacked
from tests.support import KEY, STATIC, cli, message, write_vehicle

DOOR = STATIC + "[buses.pt.messages.Door]\ndata_id = 7\n"


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.json")}


def device(vehicle, owner, node):
    with open_store(vehicle, owner) as store:
        return store.device(node).mac.cmac(b"")


@pytest.fixture
def static(tmp_path):
    cli("provision", path := write_vehicle(tmp_path, DOOR))
    return path


def test_stores_are_owner_only_and_never_overwritten(truck):
    folder, vehicle = truck.parent / "keys", load_vehicle(truck)
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*")))
    before = files(folder)
    shutil.rmtree(folder / "Brake")
    with open_store(vehicle, "Cruise"):  # a running node is not in the way
        assert [owner for owner, gained in provision(vehicle).items() if gained] == ["Brake"]
    assert files(folder) == before
    assert (
        device(vehicle, "Brake", "Brake")
        == device(vehicle, SERVICE, "Brake")
        != device(vehicle, "Radar", "Radar")
    )


def test_a_lost_service_store_is_not_made_up(truck):
    shutil.rmtree(truck.parent / "keys" / SERVICE)
    assert "restore the service's store" in cli("provision", truck, status=1).stderr


def test_import_and_a_locked_store(static, tmp_path):
    (tmp_path / "k").write_text(KEY.hex())
    cli("keys", "import", static, "k", tmp_path / "k")
    with open_store(load_vehicle(static), "B") as store:
        assert store.static("k").export() == KEY
        assert KEY.hex() not in f"{store.contents} {store.static('k')}"
        assert (
            "another process is running as B"
            in cli("keys", "import", static, "k", tmp_path / "k", status=1).stderr
        )


@pytest.mark.parametrize("name", ["store.json", "counters.json"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "no readable key store|missing"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(bytes(99)), "binary"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (
            lambda path: path.write_text(
                path.read_text().replace('"content": {', '"content": {"x": 1,').replace(",}", "}")
            ),
            "damaged",
        ),
        (lambda path: path.write_text(path.read_text().replace('"format": 1', '"format": 3')), "upgrade"),
        (lambda path: path.chmod(0o640), "chmod 600"),
    ],
)
def test_a_damaged_file_is_refused_by_name(static, name, damage, cause):
    damage(static.parent / "keys" / "A" / name)
    assert re.search(
        f"A/{name}: .*({cause})", cli("send", static, "--node", "A", "100#01020304", status=2).stderr
    )


def test_provision_does_not_restart_lost_counters(static):
    (static.parent / "keys" / "A" / "counters.json").unlink()
    cli("provision", static)
    assert "counting from zero" in cli("send", static, "--node", "A", "100#01020304", status=2).stderr


def test_encryption_at_rest(static, tmp_path):
    with open_store(load_vehicle(static), "A") as store:
        material = store.static("k").export()
    (tmp_path / "phrase").write_text("correct horse\n")
    vehicle = load_vehicle(write_vehicle(tmp_path, DOOR, top='hsm.passphrase_file = "phrase"'))
    with pytest.raises(InputError, match="not encrypted yet"):
        open_store(vehicle, "A")
    provision(vehicle)
    assert material.hex() not in (tmp_path / "keys" / "A" / "store.json").read_text()
    with open_store(vehicle, "A") as store:
        assert store.static("k").export() == material
    (tmp_path / "phrase").write_text("wrong")
    with pytest.raises(InputError, match="passphrase is wrong"):
        open_store(vehicle, "A")


def test_files_of_format_1_open(tmp_path):
    """The promise: these bytes must open in every release."""
    vehicle = load_stored_vehicle(unpacked(tmp_path, "format-1"))
    assert device(vehicle, "A", "A") == device(vehicle, SERVICE, "A")
    with open_store(vehicle, "B") as encrypted, open_store(vehicle, SERVICE) as service:
        assert encrypted.static("k").export() == KEY
        assert service.contents.revoked == {"B"}
    assert list(CounterFile(tmp_path / "keys" / "A" / "counters.json", None).values.values()) == [3]


class PowerCut(BaseException):
    pass


def failing_at(monkeypatch, step, error):
    """Fail the `step`th open, sync or rename. A power cut tears the draft and gets no clean-up."""
    steps = count()

    def guard(name, real):
        def call(*arguments, **options):
            if next(steps) == step:
                if error is PowerCut:
                    monkeypatch.setattr(Path, "unlink", lambda path, **_: path.write_bytes(b'{"for'))
                raise error
            return real(*arguments, **options)

        monkeypatch.setattr(os, name, call)

    for name in ("open", "fsync", "replace"):
        guard(name, getattr(os, name))


@pytest.mark.slow
@pytest.mark.parametrize("error", [PowerCut, OSError(28, "No space left on device")])
def test_provisioning_survives_a_failure_at_every_step(tmp_path, monkeypatch, error):
    toml = 'messages.Door = {}\nmessages.Lock = { key = "k", data_id = 9 }'
    vehicle = load_vehicle(
        write_vehicle(tmp_path, toml, message() + message("Lock", 5), '[key_service]\nnode = "S"')
    )
    for step in count():
        shutil.rmtree(tmp_path / "keys", ignore_errors=True)
        with monkeypatch.context() as patch:
            failing_at(patch, step, error)
            try:
                provision(vehicle)
                break
            except (PowerCut, SecocError):
                pass
        provision(vehicle)
        assert all(device(vehicle, node, node) == device(vehicle, SERVICE, node) for node in "AB")
        static = [
            json.loads((tmp_path / "keys" / node / "store.json").read_text())["content"]["static"]
            for node in "AB"
        ]
        assert static[0] == static[1]
    assert step > 40


@pytest.mark.parametrize("error", [PowerCut, OSError(5, "I/O error")])
@pytest.mark.parametrize("step", range(6))
def test_counters_are_old_or_new_after_a_failure_at_every_step(static, monkeypatch, error, step):
    counters = CounterFile(path := static.parent / "keys" / "A" / "counters.json", None)
    counters.save({"n": 1})
    with monkeypatch.context() as patch, pytest.raises((PowerCut, SecocError)):
        failing_at(patch, step, error)
        counters.save({"n": 2})
    assert counters.values == {"n": 1}
    assert CounterFile(path, None).values == {"n": 1 if step < 4 else 2}
