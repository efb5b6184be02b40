import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import can
import pytest

from tests.conftest import missing
from tests.support import QUIET, STATIC, cli, cli_json, message, write_vehicle


@pytest.mark.slow
def test_a_passphrase_added_under_a_running_service_leaves_no_key_in_the_clear(truck, spawn):
    server = spawn("keyserver", truck, *QUIET).expect("service_started")
    truck.with_name("phrase").write_text("correct horse")
    truck.write_text(truck.read_text() + '\n[key_service.hsm]\npassphrase_file = "phrase"\n')
    assert "another process is running as @service" in cli("provision", truck, status=1).stderr
    cli("keys", "revoke", truck, "Doors")
    server.stop()
    cli("provision", truck)
    assert "devices" not in (truck.parent / "keys" / "@service" / "store.json").read_text()
    spawn("keyserver", truck, *QUIET).expect("service_started")
    assert cli_json("keys", "status", truck)["nodes"]["Doors"] == "revoked"


def test_a_store_that_another_process_has_written_is_not_overwritten(truck, spawn):
    spawn("keyserver", truck, *QUIET).expect("service_started")
    store = truck.parent / "keys" / "@service" / "store.json"
    store.write_text(edited := json.dumps(json.loads(store.read_text())))
    assert "another process has changed it" in cli("keys", "revoke", truck, "Doors", status=1).stderr
    assert store.read_text() == edited


def test_the_caller_gets_the_new_store_from_a_daemon_with_a_tmp_of_its_own(truck, spawn, tmp_path):
    private = ("unshare", "--user", "--map-root-user", "--mount")
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        missing("unshare, and user namespaces")
    (hidden := tmp_path / "tmp").mkdir()
    script = 'mount -t tmpfs none "$0" && exec "$@"'
    command = (*private, "sh", "-c", script, hidden, sys.executable, "-m", "secoc_tools")
    spawn("keyserver", truck, *QUIET, command=command).expect("service_started")
    cli("keys", "replace", truck, "Brake", "-o", hidden / "new")
    shutil.rmtree(truck.parent / "keys" / "Brake")
    shutil.move(hidden / "new", truck.parent / "keys" / "Brake")
    cli("send", truck, "--node", "Brake", "BrakeStatus")


@pytest.mark.parametrize("running", [True, False])
def test_nothing_is_revoked_if_the_new_store_cannot_be_written(truck, spawn, tmp_path, running):
    if running:
        spawn("keyserver", truck, *QUIET).expect("service_started")
    (tmp_path / "new" / ".new-store.json").mkdir(parents=True)  # permissions would not stop root
    store = truck.parent / "keys" / "@service" / "store.json"
    before = store.read_text()
    error = cli("keys", "replace", truck, "Brake", "-o", tmp_path / "new", status=1).stderr
    assert store.read_text() == before
    assert str(tmp_path / "new") in error


@pytest.mark.slow
def test_an_ecu_is_replaced_while_the_old_one_runs_from_the_same_folder(truck, spawn):
    service = spawn("keyserver", truck, *QUIET)
    old = spawn("dump", truck, "--node", "Brake").expect("Listening")
    service.expect("joined Brake")  # only then can it be told
    cli("keys", "replace", truck, "Brake")
    assert old.wait() == 1
    cli("send", truck, "--node", "Brake", "BrakeStatus")


@pytest.mark.slow
@pytest.mark.parametrize("change", ["the mode", "a message for others"])
def test_a_bus_never_shares_a_run_that_secures_less_than_its_own_file(tmp_path, open_bus, change):
    dbc = message() + message("Lock", 0x200, receivers="C")
    strict = STATIC + "messages.Door.data_id = 1\nmessages.Lock.data_id = 2\n"
    lax = (
        strict + 'mode = "observe"'
        if change == "the mode"
        else strict.replace("Lock.data_id = 2", "Lock.secured = false")
    )
    cli("provision", path := write_vehicle(tmp_path, lax, dbc))
    open_bus("pt", path, "B")
    write_vehicle(tmp_path, strict, dbc)
    with pytest.raises(can.CanInitializationError, match="another configuration or mode"):
        open_bus("pt", path, "B")


def test_only_the_key_service_s_socket_takes_a_revocation(truck, spawn):
    spawn("gateway", truck, "--no-key-service", *QUIET).expect("started")
    for path in Path(os.environ["SECOC_RUNTIME_DIR"]).glob("*.sock"):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(path))
            client.sendall(b'{"command": "revoke", "node": "Doors"}\n')
            answer = json.loads(client.makefile().readline())
    assert "only the key service" in answer.get("error", "")


@pytest.mark.slow
@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("command", ["revoke", "replace"])
def test_shutting_out_the_gateway_comes_with_a_warning(truck, spawn, command, running):
    if running:
        spawn("keyserver", truck, *QUIET).expect("service_started")
    assert "stops its 6 routes" in cli("keys", command, truck, "gateway").stderr
    assert "routes" not in cli("keys", command, truck, "Doors").stderr


@pytest.mark.slow
def test_a_broken_file_does_not_keep_an_operator_from_a_running_daemon(truck, spawn):
    gateway = spawn("gateway", truck, *QUIET).expect("joined: ")
    truck.write_text(truck.read_text() + "\n[oops")
    assert cli_json("keys", "revoke", truck.parent, "doors")["nodes"]["Doors"] == "revoked"
    assert cli_json("keys", "rotate", truck, status=1)["generation"] == 3  # since the ECUs are off
    cli("keys", "replace", truck, "Doors")
    assert cli_json("top", truck)["node"] == "Gateway"
    gateway.stop()
    assert "not valid TOML" in cli("keys", "status", truck, status=2).stderr
