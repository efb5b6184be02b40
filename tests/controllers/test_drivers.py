"""Nodes on the kernel's drivers for SJA1000 and slcan."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import can
import pytest

from secoc.links.socketcan import SocketcanLink
from tests.controllers.hardware import interrupts_on_cpu, no_ack, shell
from tests.support import PATIENCE_S, STATIC, cli, cli_json, frame, message, until, write_vehicle

pytestmark = pytest.mark.controllers


def on(folder, channel, keys=STATIC + "messages.Door.data_id = 1", **options):
    path = write_vehicle(folder, f'interface = "socketcan"\nchannel = "{channel}"\n{keys}', **options)
    cli("provision", path)
    return path


def secure(path, node, **options):
    return can.Bus(interface="secoc", channel="pt", vehicle=path, node=node, **options)


def finding(path):
    findings = cli_json("doctor", path, status=None)["findings"]
    return next(each for each in reversed(findings) if each["subject"] == "bus pt")


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ("bitrate 125000", "runs at 125000 bit/s"),
        ("listen-only on", "only listens"),
        ("restart-ms 0", "would not come back"),
    ],
)
def test_the_doctor_finds_a_wrong_setting_and_its_command_mends_it(tmp_path, controllers, settings, text):
    path = on(tmp_path, "can0")
    shell(f"ip link set can0 down && ip link set can0 up type can {settings}")
    assert text in finding(path)["text"]
    shell(finding(path)["mend"])
    assert finding(path)["text"] == "can0 is up, MTU 16, 500000 bit/s"


def test_error_passive_bus_off_and_a_start_during_it(tmp_path, slcan):
    path = on(tmp_path, slcan.name)
    with secure(path, "A") as a:
        slcan.enter("passive")
        until(lambda: a.state == can.BusState.PASSIVE)
        assert "error-passive" in finding(path)["text"]
        slcan.enter("bus_off")
        until(lambda: a.state == can.BusState.ERROR)
    with secure(path, "A") as a:
        for _ in range(20):
            with pytest.raises(can.CanOperationError, match="off the bus"):
                a.send(frame(0x100, b"data"))
        status = a.status()
        assert not status["buses"]["pt"]["up"]
        assert status["messages"][0]["sent"] == 0
        assert "off the bus" in finding(path)["text"]
        shell(finding(path)["mend"])
        until(lambda: a.state == can.BusState.ACTIVE)
        a.send(frame(0x100, b"data"))
        until(lambda: b"t100864617461" in slcan.written)


def test_a_node_that_is_alone_names_the_missing_ack(tmp_path, controllers):
    path = on(tmp_path, "can0", "messages.Door = {}", top='key_service.node = "S"')
    with no_ack("can0"), pytest.raises(can.CanInitializationError, match="no other node acknowledges"):
        secure(path, "A", timeout_s=5)


def test_an_overrun_is_counted_as_one(tmp_path, controllers):
    shell("tc qdisc replace dev can1 root pfifo limit 1000")
    interrupts_on_cpu("can0", 1)
    with secure(on(tmp_path, "can0"), "B") as b:
        until(
            lambda: (
                shell("taskset 1 cangen can1 -g 0 -i -I 555 -L 8 -n 500")
                or b.status()["buses"]["pt"]["overflows"]
            )
        )
        assert b.status()["buses"]["pt"]["error_frames"] == 0


def test_the_separation_time_holds_after_a_stall(tmp_path, controllers):
    path = on(tmp_path, "can0", STATIC + "messages.Door.data_id = 1", dbc=message(length=420))
    with (
        secure(path, "A") as a,
        can.Bus("can1", "socketcan", can_filters=[{"can_id": 0x100, "can_mask": 0x7FF}]) as receiver,
        closing(SocketcanLink("can1", False)) as flow,
        ThreadPoolExecutor() as pool,
    ):
        # For 6 s, since the guest is slow to set up the stall.
        sending = pool.submit(a.send, frame(0x100, bytes(420)))
        receiver.recv(PATIENCE_S)
        flow.write(0x101, b"\x30\x00\x64", 0)
        times = [receiver.recv(PATIENCE_S).timestamp]
        with no_ack("can0"):
            time.sleep(0.4)
        while len(times) < 60:
            times.append(receiver.recv(PATIENCE_S).timestamp)
    sending.result()
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert min(gaps) >= 0.1
    assert max(gaps) >= 0.25
