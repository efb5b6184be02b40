"""udsoncan at a real gateway."""

import json
import signal
import threading
import urllib.request
from contextlib import ExitStack, closing

import isotp
import pytest
from udsoncan.connections import PythonIsoTpConnection

from tests.gateway.diagnosed import LOGIN, certified
from tests.gateway.flashing import Bootloader, flash_through_the_guard, log_in, refusal_of, uds_client
from tests.support import cli, cli_json, frame, free_port, until


@pytest.fixture
def connect(open_bus):
    with ExitStack() as cleanup:

        def make(channel, txid, rxid):
            stack = isotp.CanStack(
                open_bus(channel), address=isotp.Address(txid=txid, rxid=rxid), params={"blocksize": 0}
            )
            return cleanup.enter_context(closing(PythonIsoTpConnection(stack)))

        yield make


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.mark.slow
def test_it_reads_is_refused_logs_in_and_flashes_at_a_standstill(tmp_path, spawn, open_bus, connect, plane):
    path, port = certified(tmp_path), free_port()
    spawn("gateway", path, "--metrics", f"127.0.0.1:{port}").expect("started")
    wheels = open_bus("chassis", path, "Sensor").send_periodic(frame(0x100, bytes(4)), 0.01)
    ecu = connect("chassis", 0x7E8, 0x7E0).open()
    bootloader = Bootloader(ecu.wait_frame, ecu.send)
    threading.Thread(target=bootloader.run, daemon=True).start()
    flash_through_the_guard(
        path, connect("obd", *LOGIN), connect("obd", 0x7E0, 0x7E8), wheels, bootloader, 32 * 1024
    )
    (row,) = cli_json("top", path)["diagnostics"]
    assert (row["logins"], set(row["requests_refused"])) == (1, {"no_login", "vehicle_state"})
    assert (
        'secoc_logins_total{bus="obd"} 1'
        in urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    )
    assert "1 log-ins" in cli("top", path, "--once").output

    def told(log, key):
        return {each[key] for each in lines(tmp_path / "keys" / log)}

    until(lambda: "request_refused" in told("G/refusals.log", "kind"))
    until(lambda: {"logged_in", "request_refused"} <= told("@service/security.log", "reason"))
    assert {"logged_in"} <= told("G/audit.log", "kind") <= {"logged_in", "logged_out"}


@pytest.mark.slow
def test_a_barred_certificate_is_out_after_a_reload_and_a_collector_elsewhere_hears_it(
    tmp_path, spawn, connect
):
    path = certified(tmp_path)
    path.write_text(path.read_text().replace('key_service.node = "G"', 'key_service.node = "S"'))
    spawn("keyserver", path, "--metrics", "off").expect("started")
    gateway = spawn("gateway", path, "--metrics", "off").expect("joined")
    with uds_client(connect("obd", *LOGIN)) as client:
        log_in(client, path)
        serial = until(lambda: lines(tmp_path / "keys/G/audit.log"))[0]["detail"].split()[-1]
        path.write_text(path.read_text().replace("0B:AD", serial))
        gateway.popen.send_signal(signal.SIGHUP)
        gateway.expect("logged_out")
        assert refusal_of(log_in, client, path) == 0x57
    reasons = {"logged_in", "logged_out", "login_refused"}
    until(
        lambda: {row["reason"] for row in cli_json("keys", "status", path, status=None)["reports"]} == reasons
    )


def test_a_gateway_does_not_start_without_its_ca(tmp_path, open_bus):
    path = certified(tmp_path)
    (tmp_path / "certificates" / "ca.pem").write_text("not a certificate")
    assert "holds no certificate" in cli("gateway", path, "--metrics", "off", status=2).output
    assert (
        "has no role 'owner'"
        in cli("keys", "dev-ca", path, "-o", tmp_path / "c", "--tester", "owner", status=2).output
    )
