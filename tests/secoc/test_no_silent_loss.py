"""A program can believe `send`, and a frame's timestamp. These use only what a release has too."""

import os
import shutil
import signal
import sys
import time
import urllib.request

import can
import pytest

from tests.garage import REQUEST, drained
from tests.support import (
    PATIENCE_S,
    STATIC,
    arrives,
    cli,
    cli_json,
    frame,
    free_port,
    message,
    until,
    write_vehicle,
)

OPEN = "import can, os, sys, time\nbus = can.Bus('pt', 'secoc', vehicle=sys.argv[1], node=sys.argv[2])\n"
REQUEST_TEXT = "can.Message(arbitration_id=0x100, data=b'stop', is_extended_id=False)"


@pytest.fixture
def program(spawn):
    return lambda text, *arguments: spawn(*arguments, command=(sys.executable, "-uc", OPEN + text))


def ready(garage, node):
    bus = garage.start(node)
    until(lambda: bus.status()["ready"])
    return bus


@pytest.mark.slow
@pytest.mark.parametrize("timeout", [None, 0.1])
def test_a_send_on_a_sleeping_bus_has_left_when_it_returns(garage, program, timeout):
    brake = ready(garage, "Brake")
    text = f"bus.sleep()\nbus.send({REQUEST_TEXT}, {timeout})\nos._exit(0)"
    assert program(text, garage.vehicle, "Cruise").wait() == 0
    assert brake.recv(2).data == b"stop"


def test_with_no_timekeeper_it_raises(garage):
    ready(garage, "Brake")
    radio = ready(garage, "Radio")
    radio.sleep()
    garage.stop("Brake")
    with pytest.raises(can.CanOperationError, match="no timekeeper has answered"):
        radio.send(frame(0x200, b"loud"))


def test_an_isotp_receiver_that_was_off_gets_no_old_payloads(tmp_path, open_bus):
    cli(
        "provision", path := write_vehicle(tmp_path, STATIC + "messages.Door.data_id = 1", message(length=40))
    )
    sender, payload = open_bus("pt", path, "A"), frame(0x100, bytes(40))

    def stamp(sent):
        sent.data[:8] = time.monotonic_ns().to_bytes(8)

    task = sender.send_periodic(payload, 0.05, modifier_callback=stamp)
    until(lambda: sender.status()["messages"][0]["not_sent"].get("no_flow_control", 0) > 1)
    receiver, opened_ns = open_bus("pt", path, "B"), time.monotonic_ns()
    assert opened_ns - int.from_bytes(receiver.recv(PATIENCE_S).data[:8]) < 0.7e9
    task.stop()
    assert sender.status()["messages"][0]["not_sent"]["too_old"] > 10


@pytest.mark.slow
def test_the_timestamp_is_the_frames_arrival(garage, program):
    cruise = ready(garage, "Cruise")
    text = "print('open')\nwhile True:\n    got = bus.recv()\n    print(got.data.decode(), got.timestamp)"
    brake = program(text, garage.vehicle, "Brake").expect("open")
    brake.popen.send_signal(signal.SIGSTOP)
    cruise.send(REQUEST)
    sent_at = time.time()
    time.sleep(1)
    brake.popen.send_signal(signal.SIGCONT)
    assert float(brake.expect("stop 1").out.split()[-1]) == pytest.approx(sent_at, abs=0.4)


@pytest.mark.slow
def test_a_proxy_that_was_stopped_passes_on_nothing_stale(garage, spawn, open_bus, each_live_plane):
    cruise, plain, port = ready(garage, "Cruise"), open_bus("inside"), free_port()
    proxy = spawn("proxy", garage.vehicle, "--node", "Brake", "--plain", "inside", "--metrics", port)
    proxy.expect("started")
    arrives(cruise, plain, REQUEST)
    proxy.popen.send_signal(signal.SIGSTOP)
    os.waitpid(proxy.popen.pid, os.WUNTRACED)
    cruise.send(frame(0x100, b"old!"))
    time.sleep(1.2)
    proxy.popen.send_signal(signal.SIGCONT)
    cruise.send(frame(0x100, b"new!"))
    assert until(lambda: (got := plain.recv(0.1)) and got.data != b"stop" and got.data) == b"new!"
    page = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    assert 'message="BrakeRequest",reason="too_old",to="pt (plain)"} 1.0' in page
    assert 'secoc_message_state{bus="pt",message="BrakeRequest",state="ok"} 1.0' in page


@pytest.mark.slow
def test_send_waits_for_the_keys_of_a_rotation_that_it_has_missed(garage, tmp_path):
    old = garage.copy("before")
    garage.start_service()
    brake = ready(garage, "Brake")
    garage.run("rotate", "--force")
    garage.settle()
    until(lambda: not garage.status()["waiting_for"])
    time.sleep(1.2)  # until the receiver drops the old key
    cli("send", old, "--node", "Cruise", "100#73746F70", "--count", 6, "--every", 0.001)
    assert [got.data for got in drained(brake, 0.3)] == [b"stop"] * 6


def test_a_forked_child_gets_an_error_and_holds_nothing(garage, program):
    ready(garage, "Brake")
    text = f"""
if os.fork() == 0:
    for call in (lambda: bus.send({REQUEST_TEXT}, 0.1), lambda: bus.recv(0.1), bus.status):
        try:
            call()
        except Exception as error:
            print(error)
    bus.shutdown()
    print('idle', os.getpid())
    time.sleep(3)
    os._exit(0)
bus.send({REQUEST_TEXT})
bus.shutdown()
"""
    parent = program(text, garage.vehicle, "Cruise")
    assert parent.wait() == 0
    until(lambda: "idle" in parent.out)
    assert parent.out.count("this is a forked child") == 3
    assert arrives(garage.start("Cruise"), garage.running["Brake"], frame(0x100, b"next"))


@pytest.mark.slow
def test_a_gateway_routes_on_when_the_services_store_is_damaged(truck, spawn, open_bus, monkeypatch):
    store, port = truck.parent / "keys" / "@service" / "store.json", free_port()
    store.write_text("damaged")
    gateway = spawn("gateway", truck, "--metrics", port).expect("service_failed").expect("started")
    assert "store.json" in cli_json("top", truck)["service_failure"]
    assert (
        "secoc_key_service_failed 1.0"
        in urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    )
    assert gateway.stop() == 0


class TestObserveMode:
    @pytest.fixture
    def observed(self, garage):
        garage.edit('interface = "softcan"', 'interface = "softcan"\nmode = "observe"')
        return garage

    def test_it_flows_with_no_store_at_all(self, observed, open_bus):
        shutil.rmtree(observed.keys)
        brake, radio = (open_bus("pt", observed.vehicle, node) for node in ("Brake", "Radio"))
        radio.send(frame(0x200, b"loud"))
        assert brake.recv(PATIENCE_S).data == b"loud"
        status = radio.status()
        assert (status["ready"], "secoc provision" in status["cause"]) == (False, True)
        assert status["messages"][0]["sent_plain"] == 1

    def test_a_node_opens_with_no_timekeeper(self, observed, open_bus):
        wire = open_bus("pt")
        open_bus("pt", observed.vehicle, "Radio").send(frame(0x200, b"loud"))
        assert [got.data for got in drained(wire) if got.arbitration_id in (0x200, 0x201)] == [b"loud"]

    @pytest.mark.slow
    def test_status_top_diff_and_the_metrics_show_who_observes(self, garage, spawn, open_bus):
        later, port = garage.copy("later"), free_port()
        garage.edit(
            'interface = "softcan"', 'interface = "softcan"\nmode = "observe"', later / "vehicle.toml"
        )
        assert cli_json("diff", garage.vehicle, later)["observing"]["Cruise"] == ["pt/BrakeStatus"]
        spawn("keyserver", garage.vehicle, "--metrics", port).expect("started")
        garage.start("Cruise"), garage.start("Brake", later)
        until(lambda: garage.status()["observing"] == ["Brake"])
        open_bus("pt").send(frame(0x200, b"loud"))
        until(lambda: garage.status()["unverified"])
        assert (
            "Brake still observes, and has reported 1 unverified (1 Volume)"
            in cli("top", garage.vehicle).stdout
        )
        page = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        assert 'secoc_observing{node="Brake"} 1.0' in page
        assert 'secoc_reported_unverified_total{bus="pt",message="Volume",node="Brake"} 1.0' in page
