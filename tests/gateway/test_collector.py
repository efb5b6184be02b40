"""From a forged frame to the collector's log, outputs, metrics and `top`."""

import json
import os
import socket
import time
import urllib.request
from contextlib import closing
from dataclasses import replace

import pytest

from dbc.config.load import load_vehicle
from gateway.daemons.collector import Collector
from gateway.daemons.sinks import DurableLog
from keymgmt.events import Event
from tests.ecu import Ecu
from tests.gateway.layouts import COMPANION, route, routed, secured
from tests.support import (
    PATIENCE_S,
    arrives,
    cli,
    cli_json,
    flipped,
    frame,
    free_port,
    until,
    write_vehicle,
)

FORGED = Event("reported", "50 frames", "B", "pt", "Door", "bad_mac", time=1_800_000_000.25, count=50)


@pytest.fixture
def collect(tmp_path):
    def run(settings, *events):
        path = write_vehicle(
            tmp_path,
            f"messages.Door.data_id = 0x1234\n[collector]\n{settings}",
            top='key_service.node = "S"',
        )
        cli("provision", path)
        failures = []
        with closing(Collector(load_vehicle(path), "VIN1", failures.append)) as collector:
            for event in events:
                collector.take(event)
        return collector.status(), failures

    return run


def test_json_lines_go_to_the_log_and_to_a_file(collect, tmp_path):
    collect('json = "events.jsonl"', FORGED)
    line = (tmp_path / "events.jsonl").read_text()
    assert line == (tmp_path / "keys" / "@service" / "security.log").read_text()
    assert json.loads(line) == {
        "time": "2027-01-15T08:00:00.250+00:00",
        "vehicle": "VIN1",
        "kind": "reported",
        "detail": "50 frames",
        "node": "B",
        "bus": "pt",
        "message": "Door",
        "reason": "bad_mac",
        "count": 50,
    }


def test_idsm_messages_byte_by_byte(collect, tmp_path):
    events = [
        Event("reported", "", "A", "pt", message, reason, time=1.5, count=count)
        for message, reason, count in (("Door", "no_sync", 70_000), (None, "bad_sync", 1))
    ]
    collect('idsm = "events.bin"', FORGED, *events)
    assert (tmp_path / "events.bin").read_bytes() == bytes.fromhex(
        "23 0081 002c 0032 00  0ee6b280 6b49d200  0001 02 1234"
        "23 0041 002d ffff 00  1dcd6500 00000001  0001 02 1234"
        "23 0041 002d 1171 00  1dcd6500 00000001  0001 02 1234"
        "22 0041 800d 0001 00  1dcd6500 00000001"
    )


def test_syslog_gets_both(collect):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind(address := os.environ["SECOC_RUNTIME_DIR"] + "/log")
        collect(f'json = "syslog"\nidsm = "Syslog"\nsyslog_socket = "{address}"', FORGED)
        assert json.loads(syslog.recv(999).removeprefix(b"<36>secoc: "))["count"] == 50
        assert syslog.recv(999).startswith(b"<36>secoc: idsm 230081002c0032")


def test_a_pipe_gets_lines_and_one_without_a_reader_holds_nothing_up(collect, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    status, failures = collect('json = "pipe"', FORGED)
    assert status["reports_unwritten"] == 1
    assert [event.kind for event in failures] == ["collector_failed"]
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        collect('json = "pipe"', FORGED, FORGED)
        assert len(reader.read().splitlines()) == 2
    assert len((tmp_path / "keys" / "@service" / "security.log").read_text().splitlines()) == 3


def test_made_up_subjects_cannot_grow_the_table_without_end(collect):
    events = (Event("reported", "", "B", "pt", str(n), "bad_mac", time=1, count=1) for n in range(4200))
    rows = collect("", *events, replace(FORGED, node="A"))[0]["reports"]
    assert len(rows) == 258
    assert sum(row["count"] for row in rows) == 4250
    assert rows[0]["message"] == "Door"


def test_the_log_is_bounded_and_a_torn_line_spoils_no_other(tmp_path):
    log = DurableLog(tmp_path / "log", file_bytes=100)
    for number in range(200):
        log.write([b"%9d\n" % number])
    assert [int(line) for line in log.lines()] == list(range(160, 200))
    (tmp_path / "log").write_bytes(b"torn")
    log.write([b"whole\n"])
    assert list(log.lines())[-2:] == [b"torn", b"whole"]


@pytest.mark.parametrize(
    "keys", [(), (COMPANION,), ('algorithm = "gmac"',)], ids=["append", "companion", "gmac"]
)
def test_a_gateways_events_have_their_frames_and_its_own_frames_are_no_impersonation(
    tmp_path, open_gateway, keys
):
    sides = [secured(*keys, fd=True)] * 3
    g = open_gateway(
        routed(tmp_path, sides, route("a", "b", "resign"), route("b", "c", "forward"), session=True)
    )
    genuine, other = g.sent_by_source(), Ecu(g.vehicle, "Source").send(b"evil")
    assert g.carry(*genuine)
    assert g.events == []
    g.carry(flipped(other[0]), *other[1:])
    g.carry((0x100, b"\xab", 0), source="b")
    assert [(event.kind, event.bus, event.frame[:4]) for event in g.events] == [
        ("rejected", "a", "100#"),
        ("own_id", "b", "100#"),
    ]
    assert "E576696C" in g.events[0].frame
    assert g.events[1].frame == "100#AB"


@pytest.mark.slow
def test_forged_frames_show_at_the_gateway(truck, spawn, open_bus):
    port = free_port()
    spawn("gateway", truck, "--metrics", port).expect("joined: ")
    brake, cruise, wire = (
        open_bus("chassis", truck, "Brake"),
        open_bus("chassis", truck, "Cruise"),
        open_bus("chassis"),
    )
    until(lambda: brake.status()["joined"] and cruise.status()["joined"])
    arrives(cruise, brake, frame(0x80, b"stop"))
    genuine = until(lambda: (got := wire.recv(PATIENCE_S)).arbitration_id == 0x80 and got)
    genuine.data[0] ^= 1
    began = time.time()
    for _ in range(50):
        wire.send(genuine)
    metric = 'secoc_reported_total{bus="chassis",message="BrakeRequest",node="Brake",reason="bad_mac"} 50.0'
    until(lambda: metric in urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode())
    rows = cli_json("top", truck)["key_service"]["reports"]
    assert {(row["node"], row["reason"]) for row in rows} == {("Brake", "bad_mac"), ("Cruise", "own_id")}
    assert all(row["time"] > began for row in rows)
    assert "Reported by" in cli("top", truck).stdout
    assert "BrakeRequest" in (truck.parent / "keys" / "@service" / "security.log").read_text()
