import json
import signal
import socket
import subprocess
import urllib.request
from contextlib import ExitStack, closing
from types import SimpleNamespace

import can
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from dbc.config.load import load_vehicle
from dbc.model import SERVICE
from gateway.daemons.audit import event_json
from gateway.daemons.control import socket_path
from gateway.daemons.keyserver import KeyServer
from keymgmt.events import Event
from secoc.runtime.clock import now
from tests.support import (
    PATIENCE_S,
    QUIET,
    ROOT,
    arrives,
    cli,
    cli_json,
    frame,
    free_port,
    quiet,
)


@pytest.fixture
def bus(truck, spawn):
    spawn("bus").expect("listening")
    with ExitStack() as stack:

        def open_bus(channel, node=None):
            options = (
                {"interface": "secoc", "vehicle": truck, "node": node} if node else {"interface": "softcan"}
            )
            return stack.enter_context(can.Bus(channel=channel, **options))

        yield open_bus


@pytest.mark.slow
@pytest.mark.usefixtures("each_live_plane")
def test_gateway_with_metrics_logs_systemd_and_reload(truck, bus, spawn, tmp_path):
    port = free_port()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := str(socket_path(load_vehicle(truck), "notify")))
        systemd.settimeout(PATIENCE_S)
        gateway = spawn("gateway", truck, "--metrics", port, "--json", env={"NOTIFY_SOCKET": address})
        assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
    brake, doors, wire, trailer = (
        bus("chassis", "Brake"),
        bus("body", "Doors"),
        bus("chassis"),
        bus("trailer"),
    )
    assert arrives(brake, doors, frame(0xB0, b"\1\2"), 0x140)
    wire.send(frame(0xB0, b"\1\2"))
    gateway.expect("no_trailer")
    assert all(json.loads(line)["kind"] for line in gateway.err.splitlines())
    text = (
        urllib.request.build_opener(urllib.request.ProxyHandler({}))
        .open(f"http://127.0.0.1:{port}/metrics")
        .read()
        .decode()
    )
    samples = {
        (s.name, *sorted(s.labels.values())): s.value
        for family in text_string_to_metric_families(text)
        for s in family.samples
    }
    assert samples["secoc_rejected_total", "VehicleSpeed", "chassis", "no_trailer"] == 1
    assert samples["secoc_forwarding_seconds_count", "VehicleSpeed", "body", "chassis", "resign"] >= 1
    assert samples["secoc_queue_depth", "body"] == 0 < samples["secoc_pool_keys",]
    assert ("secoc_key_age_seconds",) in samples

    def reload(text, outcome, count=1):
        truck.write_text(text)
        gateway.popen.send_signal(signal.SIGHUP)
        gateway.expect(outcome, count)

    original = truck.read_text()
    reload(original + "\n[[routes]]\noops", "reload_failed")
    assert arrives(brake, doors, frame(0xB0, b"\3\4"), 0x140)
    reload(original.replace("[buses.body]", "[buses.body]\nkey_sync_id = 5"), "new secured ids")
    added = '\n[[routes]]\nfrom = "trailer"\nto = "body"\nid = 0x555\naction = "pass"\n'
    reload(
        original.replace("data_id = 0x34", 'data_id = 0x34, mode = "observe"') + added, "body/TrailerLights"
    )
    assert arrives(trailer, doors, frame(0x555, b"new"))
    assert arrives(bus("body"), trailer, frame(0x240, b"\2"), 0x110)
    assert "Not protected yet (observe): body/TrailerLights" in cli("top", truck).stdout
    reload(original, '"reloaded"', 2)
    assert "other changes" not in gateway.err
    reload(
        original.replace("[key_service]", "[key_service]\nrotate_after_s = 9"), "other changes take a restart"
    )
    assert gateway.stop() == 0


@pytest.mark.slow
@pytest.mark.usefixtures("each_live_plane")
def test_proxy_secures_unchanged_programs(truck, bus, spawn):
    spawn("keyserver", truck, *QUIET)
    spawn("proxy", truck, "--node", "Brake", "--plain", "local", *QUIET).expect("joined")
    program, cruise, wire = bus("local"), bus("chassis", "Cruise"), bus("chassis")
    assert arrives(program, cruise, frame(0x90, b"good"))
    wire.send(frame(0x80, b"evil"))
    cruise.send(frame(0x80, b"true"))
    assert program.recv(PATIENCE_S).data == b"true"


@pytest.mark.slow
@pytest.mark.usefixtures("each_live_plane")
def test_status_rotate_revoke_replace_and_the_audit_log(truck, bus, spawn):
    assert "not running" in cli("keys", "status", truck, status=1).stderr
    server = spawn("keyserver", truck, *QUIET)
    brake, cruise = bus("chassis", "Brake"), spawn("dump", truck, "--node", "Cruise").expect("Listening")
    assert socket_path(load_vehicle(truck), SERVICE).stat().st_mode & 0o777 == 0o600
    others_are_awaited = load_vehicle(truck).format > 1
    assert cli_json("keys", "rotate", truck, status=int(others_are_awaited))["generation"] == 2
    assert cli_json("keys", "revoke", truck, "cruise")["nodes"]["Cruise"] == "revoked"
    assert cruise.wait() == 1
    assert "revoked" in cruise.err
    server.kill()
    spawn("keyserver", truck, *QUIET).expect("joined Brake")
    assert "revoked" in cli("send", truck, "--node", "Cruise", "BrakeRequest", status=1).stderr
    cli("keys", "replace", truck, "Cruise")
    assert arrives(bus("chassis", "Cruise"), brake, frame(0x80, b"back"))
    assert "kernel getrandom" in cli("keys", "status", truck).stdout
    audit = (truck.parent / "keys" / SERVICE / "audit.log").read_text()
    assert {json.loads(line)["kind"] for line in audit.splitlines()} >= {
        "joined",
        "rotated",
        "revoked",
        "refused",
        "replaced",
    }
    assert "did you mean 'Cruise'" in cli("keys", "revoke", truck, "Crusie", status=2).stderr


def test_junk_takes_one_line_an_hour_in_the_audit_log(truck, monkeypatch):
    clock = SimpleNamespace(now=now)
    monkeypatch.setattr("gateway.daemons.keyserver.clock", clock)
    with closing(KeyServer(load_vehicle(truck), quiet)) as server:
        began = now()
        for seconds in (0, 11, 3599, 3601):
            clock.now = lambda seconds=seconds: began + seconds
            server._report(Event("refused", str(seconds), "Brake", reason="bad_proof"))
    audit = map(json.loads, (truck.parent / "keys" / SERVICE / "audit.log").read_text().splitlines())
    assert [line["detail"] for line in audit if line["kind"] == "refused"] == ["0", "3601"]


def test_control_socket_refuses_junk_and_carries_on(truck, spawn):
    spawn("keyserver", truck, *QUIET).expect("service_started")
    for junk in (b"\xff\n", b"[" * 5000 + b"\n", b'{"command": "erase"}\n', b"x" * 9000):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(socket_path(load_vehicle(truck), SERVICE)))
            client.sendall(junk)
            assert json.loads(client.makefile().readline())["input"]
    assert cli_json("keys", "status", truck)["serving"]


@pytest.mark.parametrize("victim", ["sender", "receiver", "service"])
@pytest.mark.usefixtures("each_live_plane")
@pytest.mark.slow
def test_after_kill_9_nothing_recorded_is_delivered(truck, bus, spawn, victim):
    commands = {
        "service": ("keyserver", truck, *QUIET),
        "receiver": ("dump", truck, "--node", "Cruise"),
        "sender": ("send", truck, "--node", "Radar", "RadarTargets", "Range1=1", "-n", 9999, "--every", 0.01),
    }
    wire, running = bus("chassis"), {"service": spawn(*commands["service"]).expect("service_started")}
    running |= {name: spawn(*commands[name]) for name in ("receiver", "sender")}
    running["receiver"].expect(" 120#", 5)
    running[victim].kill()
    if victim != "sender":
        running["sender"].kill()
    recorded = [seen for seen in iter(lambda: wire.recv(0.05), None) if seen.arbitration_id in (0x120, 0x010)]
    if victim != "sender":
        running[victim] = spawn(*commands[victim]).expect(
            "Listening" if victim == "receiver" else "joined Cruise"
        )
    receiver = running["receiver"]
    wire.send(frame(0x555, b"1"))
    receiver.expect("555#31")
    for seen in recorded:
        wire.send(seen)
    cli("send", truck, "--node", "Radar", "RadarTargets", "Range1=2")
    assert receiver.expect("120##1C800").out.partition("555#31")[2].count(" 120#") == 1


def test_systemd_units_verify(program, tmp_path):
    for unit in (ROOT / "deploy").glob("*.service"):
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/secoc/bin/secoc", "/bin/true"))
    names = [str(unit).replace("@.", "@Brake.") for unit in tmp_path.glob("*.service")]
    result = subprocess.run([program("systemd-analyze"), "verify", *names], capture_output=True, text=True)
    assert len(names) == 3
    assert result.returncode == 0
    assert [line for line in result.stderr.splitlines() if "secoc" in line] == []


def test_compose_file_gives_each_ecu_its_own_store_and_no_privilege(truck):
    compose = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
    for node, role in load_vehicle(truck).roles.items():
        service = compose["services"][node.lower()]
        mounts = [volume.split(":") for volume in service["volumes"]]
        assert [m[1] for m in mounts if m[1].startswith("/keys/") and "@" not in m[1]] == [
            f"/keys/{node}"
        ] * bool(role.domains)
        assert not any(m[1].startswith("/keys/") and m[2:] for m in mounts)  # new keys must be stored
        assert {mount[0] for mount in mounts} <= compose["volumes"].keys()
        assert service["read_only"]
        assert service["cap_drop"] == ["ALL"]
        assert "cap_add" not in service
        assert "user" not in service


def test_an_event_s_time_is_iso_8601_in_utc():
    assert json.loads(event_json(Event("joined", time=86_400.0079))) == {
        "time": "1970-01-02T00:00:00.007+00:00",
        "kind": "joined",
    }
