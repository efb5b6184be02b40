"""`restbus`, and its fixture."""

import subprocess
import sys
from collections import Counter

import pytest

from dbc.errors import InputError, SecocError
from tests.suppliers.mixed import ECHO
from tests.support import cli, frame, until


def on_socketcan(path):
    path.write_text(path.read_text().replace('interface = "softcan"', 'interface = "socketcan"'))
    return path


@pytest.mark.slow
def test_a_bench_takes_a_few_lines(workbench, restbus):
    workbench.fit()
    workbench.first_load()
    bench = restbus(workbench.path, "Brake")
    bench.set("Request", Decel=3.5)
    assert bench.wait_for("Status", Pressure=3.5)


def test_a_secoc_node_gets_start_values_and_joins_the_service(workbench, restbus, open_bus):
    restbus(workbench.path, "Dash").set("Lamp", On=3)
    dash = workbench.start("Dash")
    assert until(lambda: (got := dash.recv(0.1)) and got.arbitration_id == 0x102 and got.data[0] == 3)
    assert until(lambda: workbench.status()["nodes"]["Dash"] == "joined")
    wire = open_bus("pt")
    request = until(lambda: (got := wire.recv(0.1)) and got.arbitration_id == 0x100 and got)
    assert request.data[:3] == b"\0\0\x02"


def test_a_stopped_message_stays_away_until_it_is_resumed(workbench, restbus, open_bus):
    bench = restbus(workbench.path, "Dash")
    bench.stop("Lamp")
    bench.set("Request", Decel=0)  # which waits for the bench's thread
    wire = open_bus("pt")
    assert Counter(wire.recv(1).arbitration_id for _ in range(40))[0x102] <= 1
    bench.resume("Lamp")
    assert until(lambda: wire.recv(1).arbitration_id == 0x102)


def test_mistakes_are_named(workbench, restbus):
    bench = restbus(workbench.path, "Brake")
    for name, signals, text in [
        ("Requst", {}, "did you mean 'Request'"),
        ("Request", {"Decl": 1}, "Decl"),
        ("Request", {"Decel": 1e6}, "Decel"),
        ("Status", {}, "does not send Status"),
    ]:
        with pytest.raises(InputError, match=text):
            bench.set(name, signals)


@pytest.mark.slow
def test_it_stops_when_it_hears_an_id_that_it_would_send(workbench, spawn, open_bus):
    process = spawn("restbus", workbench.path, "--except", "Brake").expect("Running 3 messages")
    open_bus("pt").send(frame(0x102, b"ab"))
    assert process.wait() == 1
    assert "another node on pt sends 102 (Lamp)" in process.err.replace("0x", "")


def test_it_sends_nothing_onto_a_vehicle_that_is_running(workbench, restbus, open_bus):
    wire = open_bus("pt")
    task = open_bus("pt").send_periodic(frame(0x102, b"ab"), 0.02)
    with pytest.raises(SecocError, match="take the bench off the vehicle"):
        restbus(workbench.path, "Brake")
    task.stop()
    assert {each.arbitration_id for each in iter(lambda: wire.recv(0.05), None)} == {0x102}


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [("restbus", "--except", "Brake"), ("test-ecu", "--node", "Brake", "--echo", ECHO)]
)
def test_off_softcan_it_wants_to_be_told_which_keys(workbench, command):
    error = cli(command[0], on_socketcan(workbench.path), *command[1:], status=2).stderr
    assert "--test-keys" in error
    assert "--stored-keys" in error


@pytest.mark.slow
def test_lines_of_its_input_set_signals(workbench, open_bus):
    wire, command = open_bus("pt"), [sys.executable, "-m", "secoc_tools", "restbus", workbench.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdin.write("\ufeffLamp Off=1\r\n# a comment\r\nlamp On=3\r\n".encode())
            process.stdin.close()
            assert until(lambda: (got := wire.recv(0.1)) and got.arbitration_id == 0x102 and got.data[0] == 3)
        finally:
            process.terminate()
        assert "line 1 of the input" in process.stderr.read().decode()
    assert process.returncode == 0
