"""udsoncan flashes an ECU through the guard, from a fast bus to a slow one."""

import threading
import time

import can
import isotp
import pytest
from udsoncan.connections import IsoTPSocketConnection

from tests.controllers.hardware import shell
from tests.gateway.diagnosed import LOGIN, certified
from tests.gateway.flashing import Bootloader, flash_through_the_guard
from tests.support import PATIENCE_S, QUIET, cli_json, frame

pytestmark = pytest.mark.controllers

FRAME_BITS, FRAME_BYTES = 135, 16  # on the wire, and as the kernel's queue counts it
LOAD = 0.38  # of frames with a higher priority
LOADERS = 4  # the guest's timers are late by half a millisecond each time, which matters less in a long cycle


@pytest.fixture
def wires():
    """Each is a pair of interfaces, whose first end sends at the bit rate."""
    for first, second, bitrate, queue_frames in (
        ("tester", "fast", 500_000, 1000),
        ("slow", "ecu", 250_000, 16),
    ):
        shell(f"ip link add {first} up type vxcan peer name {second} && ip link set {second} up")
        rate = bitrate // FRAME_BITS * FRAME_BYTES
        shell(f"tc qdisc add dev {first} root tbf rate {rate}bps burst 64 limit {queue_frames * FRAME_BYTES}")
        for name in (first, second):  # frames that two CPUs take in can swap, which no bus does
            shell(f"echo 1 >/sys/class/net/{name}/queues/rx-0/rps_cpus")
    yield
    shell("ip link delete tester && ip link delete slow")


@pytest.mark.usefixtures("wires")
def test_256_kb_cross_from_500k_to_a_loaded_250k_bus(tmp_path, spawn, plane):
    obd, chassis = (
        f'interface = "socketcan"\nchannel = "{channel}"\nbitrate = {bitrate}'
        for channel, bitrate in (("fast", 500_000), ("slow", 250_000))
    )
    load = '[[routes]]\nfrom = "obd"\nto = "chassis"\naction = "pass"\nid = 0x300'
    path = certified(tmp_path, obd=obd, chassis=chassis, more=load)
    spawn("gateway", path, *QUIET).expect("started")
    far_end = path.with_name("sensor.toml")
    far_end.write_text(path.read_text().replace('"slow"', '"ecu"'))
    ecu = isotp.socket(timeout=PATIENCE_S)
    ecu.set_fc_opts(bs=0, stmin=0)  # no pause and no blocks, which is the hardest on a gateway
    ecu.bind("ecu", isotp.Address(txid=0x7E8, rxid=0x7E0))
    bootloader = Bootloader(ecu.recv, ecu.send)
    threading.Thread(target=bootloader.run, daemon=True).start()
    ends = (
        IsoTPSocketConnection("tester", isotp.Address(txid=tx, rxid=rx)) for tx, rx in (LOGIN, (0x7E0, 0x7E8))
    )
    with (
        can.Bus("chassis", "secoc", vehicle=far_end, node="Sensor", timeout_s=PATIENCE_S) as sensor,
        can.Bus("fast", "socketcan", can_filters=[{"can_id": 0, "can_mask": 0x7FF}]) as other_ecus,
    ):
        for _ in range(LOADERS):  # which the kernel times
            other_ecus.send_periodic(frame(0x300, bytes(8)), LOADERS * FRAME_BITS / 250_000 / LOAD)
        start, wheels = time.monotonic(), sensor.send_periodic(frame(0x100, bytes(4)), 0.1)
        seconds = flash_through_the_guard(path, *ends, wheels, bootloader, 256 * 1024)
        loaded_s = time.monotonic() - start
    ecu.close()
    status = cli_json("top", path)
    other_load = status["routes"][-1]["forwarded"] / loaded_s * FRAME_BITS / 250_000
    print(f"{plane}: {seconds:.1f} s at {other_load:.0%} load; {status['buses']}")
    assert other_load >= 0.3
    assert status["buses"]["chassis"]["dropped"] == {}
