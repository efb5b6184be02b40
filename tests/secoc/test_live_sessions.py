"""Key protocol 2 with real processes."""

import asyncio
import json
import shutil
import sys
import urllib.request
from contextlib import ExitStack, closing
from itertools import count

import can
import pytest

import secoc
from dbc.config.load import load_vehicle
from gateway.daemons.keyserver import KeyServer
from keymgmt.session.messages import Kind, kind_of
from keymgmt.session.peers import Peer
from tests.support import (
    PATIENCE_S,
    QUIET,
    ROOT,
    STATIC,
    arrives,
    cli,
    cli_json,
    frame,
    free_port,
    message,
    quiet,
    until,
    write_vehicle,
)

TRUCK = ROOT / "dbc" / "truck"


@pytest.fixture
def planned(tmp_path):
    """As the tutorial makes it."""
    cli("plan", TRUCK / "chassis.dbc", "-o", tmp_path)
    cli("provision", tmp_path)
    return tmp_path / "vehicle.toml"


def timekeepers(path):
    return cli_json("check", path)["buses"]["chassis"]["timekeepers"]


def stores(path):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in path.parent.glob("keys/*/*.json")}


def listen(spawn, path, node):
    return spawn("dump", path, "--node", node).expect("Listening")


FOREVER = ("-n", 99999, "--every", 0.01)
TINY = "BU_: A B T U\n" + message() + message("Lamp", 0x140, sender="T")


@pytest.fixture
def tiny(tmp_path):
    toml = 'timekeepers = ["T", "U"]\nmessages.Door = {}\nmessages.Lamp = {}'
    cli("provision", path := write_vehicle(tmp_path, toml, TINY, 'key_service.node = "S"'))
    return path


def marked(wire, receiver, mark):
    """What the receiver prints from now on."""
    wire.send(frame(0x555, bytes([mark])))
    receiver.expect(text := f"555#{mark:02X}")
    return lambda: receiver.out.partition(text)[2]


@pytest.mark.parametrize("victims", ["A", "B", "T", "ABT"])
@pytest.mark.slow
def test_after_kill_9_a_replay_of_the_whole_drive_delivers_nothing(tiny, open_bus, spawn, victims):
    before, wire = stores(tiny), open_bus("pt")
    running = {"T": listen(spawn, tiny, "T"), "B": listen(spawn, tiny, "B")}
    running["A"] = spawn("send", tiny, "--node", "A", "100#01010101", *FOREVER)
    running["B"].expect("100#01010101", 5)
    for name in {*victims, "A"}:
        running[name].kill()
    drive = list(iter(lambda: wire.recv(0.05), None))
    for name in "TBA":
        if name in victims:
            running[name] = listen(spawn, tiny, name)
    printed = marked(wire, running["B"], 1)
    for recorded in drive * 2:
        wire.send(recorded)
    running["A"].kill()
    spawn("send", tiny, "--node", "A", "100#02020202", *FOREVER)
    running["B"].expect("100#02020202")
    assert "100#01010101" not in printed()
    assert stores(tiny) == before


@pytest.mark.parametrize(("lost_pages", "timeout", "status"), [(2, PATIENCE_S, 0), (99, 2, 1)])
def test_send_waits_for_a_slow_service_until_its_timeout(tiny, monkeypatch, lost_pages, timeout, status):
    pages, send = count(), Peer.send

    def lose_pages(peer, route, sent):
        if kind_of(sent) != Kind.PAGE or next(pages) >= lost_pages:
            send(peer, route, sent)

    monkeypatch.setattr(Peer, "send", lose_pages)
    monkeypatch.setattr("secoc.core.session.membership.KEYS_WAIT_S", 0.1)
    monkeypatch.setattr("secoc.core.session.membership.SERVICE_WAIT_S", PATIENCE_S)
    with closing(KeyServer(load_vehicle(tiny), quiet)):
        said = cli("send", tiny, "--node", "A", "Door", "--timeout", timeout, status=status).stderr
    assert ("has not confirmed the keys of A" in said) == bool(status)


def test_straight_after_plan_and_provision_ecus_talk_with_no_service(planned, open_bus):
    before = stores(planned)
    with ExitStack() as stack:
        buses = {
            node: stack.enter_context(can.Bus("chassis", "secoc", vehicle=planned, node=node))
            for node in dict.fromkeys([timekeepers(planned)[0], "Cruise", "Brake"])
        }
        assert arrives(buses["Cruise"], buses["Brake"], frame(0x80, b"stop"))
    assert stores(planned) == before


@pytest.mark.slow
def test_a_bench_with_the_service_and_no_timekeeper(planned, open_bus, spawn):
    planned.write_text(
        planned.read_text().replace(json.dumps(timekeepers(planned)), '["Suspension", "Radar"]')
    )
    assert timekeepers(planned) == ["Suspension", "Radar"]
    cli("provision", planned)
    spawn("keyserver", planned, *QUIET)
    brake = listen(spawn, planned, "Brake")
    cli("send", planned, "--node", "Cruise", "BrakeRequest", "Deceleration=2.5")
    brake.expect(" 080#")
    until(lambda: cli_json("keys", "status", planned)["nodes"]["Brake"] == "joined")
    rotated = cli("keys", "rotate", planned, status=1).stdout.splitlines()[0]
    assert "wait for Cruise," in rotated
    assert "Steering" in rotated
    assert "Brake" not in rotated
    assert cli_json("keys", "status", planned)["time"]["chassis"]["keeping"]


@pytest.mark.slow
def test_the_released_examples_run_on_what_plan_now_writes(planned, open_bus, spawn):
    shutil.copy(TRUCK / "chassis.dbc", planned.parent)
    spawn("keyserver", planned, *QUIET)
    spawn(planned.parent, command=(sys.executable, ROOT / "examples" / "brake.py"))
    cruise = spawn(planned.parent, command=(sys.executable, ROOT / "examples" / "cruise.py"))
    assert cruise.wait() == 0
    assert cruise.out == "braking at 7.5 bar\n"


@pytest.mark.slow
@pytest.mark.usefixtures("each_live_plane")
def test_a_gateway_that_hosts_the_service_restarts_with_most_ecus_off(truck, open_bus, spawn):
    gateway = spawn("gateway", truck, *QUIET)
    brake, doors = open_bus("chassis", truck, "Brake"), open_bus("body", truck, "Doors")
    assert arrives(brake, doors, frame(0xB0, b"\1\2"), 0x140)
    gateway.kill()
    port = free_port()
    spawn("gateway", truck, "--metrics", port).expect("started:")
    assert arrives(brake, doors, frame(0xB0, b"\3\4"), 0x140)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    assert 'secoc_in_step{bus="body"} 1' in page
    assert "secoc_timekeeper{" in page


@pytest.mark.parametrize("revoked", "AT")
@pytest.mark.slow
def test_a_revoked_ecu_is_not_believed_after_all_restart_alone(tiny, open_bus, spawn, revoked):
    stolen = shutil.copytree(tiny.parent / "keys" / revoked, tiny.parent / "stolen")
    wire, service = open_bus("pt"), spawn("keyserver", tiny, *QUIET)
    others = [node for node in "TUAB" if node != revoked]
    running = [listen(spawn, tiny, node) for node in others]
    cli("keys", "revoke", tiny, revoked)
    until(lambda: cli_json("keys", "status", tiny)["pending"] == [])
    for process in (service, *running):
        process.kill()
    shutil.copytree(stolen, tiny.parent / "keys" / revoked, dirs_exist_ok=True)
    if revoked == "A":  # it needs a timekeeper that the revocation has not reached, and there is none
        listen(spawn, tiny, "T")
        assert "no answer" in cli("send", tiny, "--node", "A", "Door", "--timeout", 0.5, status=1).stderr
        return
    spawn("send", tiny, "--node", "T", "140#01010101", *FOREVER)
    until(lambda: (seen := wire.recv(PATIENCE_S)) and seen.arbitration_id == 0x140)
    listen(spawn, tiny, "U")
    receiver = listen(spawn, tiny, "B").expect("Lamp")
    assert " 140#" not in receiver.out
    assert "rejected" in receiver.err


def test_an_ecu_that_is_no_longer_in_the_files_can_be_revoked(tiny):
    tiny.write_text(tiny.read_text().replace(', "U"', ""))
    assert cli_json("keys", "revoke", tiny, "u") == {"revoked": "u", "forgeable": []}
    assert "no node 'U'" in cli("keys", "replace", tiny, "U", status=2).stderr


@pytest.mark.slow
def test_the_bus_falls_silent_and_the_first_frame_after_that_is_delivered(tiny, open_bus, spawn):
    wire = open_bus("pt")
    spawn("keyserver", tiny, *QUIET)
    listen(spawn, tiny, "T")
    a, b = open_bus("pt", tiny, "A"), open_bus("pt", tiny, "B")
    assert arrives(a, b, frame(0x100, b"last"))
    heard = list(iter(lambda: wire.recv(5), None))
    last_message = max(seen.timestamp for seen in heard if seen.arbitration_id == 0x100)
    print(f"silent after {heard[-1].timestamp - last_message:.1f} s")
    assert a.status()["time"]["pt"]["asleep"]
    a.send(frame(0x100, b"next"))
    assert b.recv(PATIENCE_S).data == b"next"


def test_sleep_and_wake_on_a_bus(tiny, open_bus):
    t, a, b = (open_bus("pt", tiny, node) for node in "TAB")
    for bus in (a, b, t):
        bus.sleep()
    assert [bus.status()["time"]["pt"]["asleep"] for bus in (t, a, b)] == [True] * 3
    for bus in (t, a, b):
        bus.wake()
    assert arrives(a, b, frame(0x100, b"morn"))


def test_without_waiting_static_and_plain_messages_flow_at_once(tmp_path, open_bus):
    dbc = message() + message("Lock", 0x110) + message("Open", 0x120)
    toml = f"messages.Door = {{}}\n[buses.pt.messages.Lock]\n{STATIC}data_id = 9"
    cli("provision", path := write_vehicle(tmp_path, toml, dbc, 'key_service.node = "S"'))
    options = {"interface": "secoc", "vehicle": path, "wait": False}
    with can.Bus("pt", node="A", **options) as a, can.Bus("pt", node="B", **options) as b:
        assert arrives(a, b, frame(0x110, b"lock"))
        assert arrives(a, b, frame(0x120, b"open"))
        assert not a.status()["ready"]
        with pytest.raises(can.CanOperationError):
            a.send(frame(0x100, b"door"))


def test_a_j1939_destination_is_under_the_mac(tmp_path, open_bus):
    toml = 'timekeepers = ["A"]\nmessages.Torque.source_address = 0x0B'
    dbc = message("Torque", 0x8C00FEFE)
    cli("provision", path := write_vehicle(tmp_path, toml, dbc, 'key_service.node = "S"'))
    (tmp_path / "in.log").write_text("(1.0) pt 0C00210B#01020304\n(1.1) pt 0C00220B#01020304\n")
    secured = cli("protect", path, tmp_path / "in.log", "-o", "-").stdout
    (tmp_path / "out.log").write_text(
        secured.replace("0C00220B#", "0C00230B#").replace("0C00210B", "1800210B")
    )
    report = cli_json("verify", path, tmp_path / "out.log", status=1)
    assert report["verified"] == 1
    assert report["reasons"] == {"bad_mac": 1}


def test_an_hsm_plugin_written_for_the_release_keeps_time_and_talks(tmp_path, plugins):
    (tmp_path / "fuses").write_text("board 1")
    top = 'key_service.node = "S"\nhsm = { backend = "sealed", options = { board_secret = "fuses" } }'
    path = write_vehicle(tmp_path, 'timekeepers = ["A"]\nmessages.Door = {}', top=top)
    cli("provision", path)
    with (
        can.Bus("pt", "secoc", vehicle=path, node="A") as a,
        can.Bus("pt", "secoc", vehicle=path, node="B") as b,
    ):
        assert arrives(a, b, frame(0x100, b"open"))


def test_sleep_and_wake_on_a_node(tiny):
    async def main():
        async with secoc.Node(tiny, "T") as t, secoc.Node(tiny, "B") as b:
            await b.sleep()
            assert (await b.status())["time"]["pt"]["asleep"]
            await b.wake()
            t.send_cyclic("Lamp", {"Value": 7}, period_s=0.01)
            return await b.receive()

    assert asyncio.run(asyncio.wait_for(main(), PATIENCE_S)).status == "verified"
