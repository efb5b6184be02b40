"""udsoncan flashes an ECU through the gateway, from a fast bus to a slow one."""

import random
import threading
import time

import can
import isotp
import pytest
import udsoncan
from udsoncan.client import Client
from udsoncan.connections import IsoTPSocketConnection

from tests.controllers.hardware import shell
from tests.gateway.layouts import plain, route, routed
from tests.support import PATIENCE_S, QUIET, cli_json, frame

pytestmark = pytest.mark.controllers

FRAME_BITS, FRAME_BYTES = 135, 16  # on the wire, and as the kernel's queue counts it
IMAGE = random.Random(1).randbytes(256 * 1024)
BLOCK_BYTES = 4093
LOAD = 0.35  # of frames with a higher priority; the guest's timers run a little slow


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


def bootloader(end, flash):
    """It asks for no pause and no blocks, which is the hardest on a gateway."""
    while True:
        request = end.recv()
        if request[0] == 0x34:
            end.send(b"\x74\x20" + (BLOCK_BYTES + 2).to_bytes(2))
        elif request[0] == 0x36:
            flash += request[2:]
            end.send(b"\x76" + request[1:2])
        else:
            return end.send(b"\x77")


@pytest.mark.usefixtures("wires")
def test_256_kb_cross_from_500k_to_a_loaded_250k_bus(tmp_path, spawn, plane):
    routes = (
        route("a", "b", "pass"),
        route("a", "b", "pass", "id = 0x7E0"),
        route("b", "a", "pass", "id = 0x7E8"),
    )
    path = routed(tmp_path, [plain(length=8), plain(length=8)], *routes).path
    text = path.read_text()
    for bus, channel, bitrate in (("a", "fast", 500_000), ("b", "slow", 250_000)):
        text = text.replace(
            f'"{bus}.dbc"',
            f'"{bus}.dbc"\ninterface = "socketcan"\nchannel = "{channel}"\nbitrate = {bitrate}',
        )
    path.write_text(text)
    spawn("gateway", path, *QUIET).expect("started")
    ecu, flash = isotp.socket(timeout=PATIENCE_S), bytearray()
    ecu.set_fc_opts(bs=0, stmin=0)
    ecu.bind("ecu", isotp.Address(txid=0x7E8, rxid=0x7E0))
    threading.Thread(target=bootloader, args=(ecu, flash), daemon=True).start()
    connection = IsoTPSocketConnection("tester", isotp.Address(txid=0x7E0, rxid=0x7E8))
    other_ecus = can.Bus("fast", "socketcan", can_filters=[{"can_id": 0, "can_mask": 0x7FF}])
    other_ecus.send_periodic(frame(0x100, bytes(8)), FRAME_BITS / 250_000 / LOAD)  # which the kernel times
    start = time.monotonic()
    with Client(connection, config={"request_timeout": 10, "p2_timeout": 10}) as client:
        client.request_download(udsoncan.MemoryLocation(0, len(IMAGE), 32, 32))
        for number, at in enumerate(range(0, len(IMAGE), BLOCK_BYTES), 1):
            client.transfer_data(number % 256, IMAGE[at : at + BLOCK_BYTES])
        client.request_transfer_exit()
    seconds = time.monotonic() - start
    other_ecus.shutdown()
    ecu.close()
    status = cli_json("top", path)
    other_load = status["routes"][0]["forwarded"] / seconds * FRAME_BITS / 250_000
    print(f"{plane}: {seconds:.1f} s at {other_load:.0%} load, dropped {status['buses']['b']['dropped']}")
    assert flash == IMAGE
    assert other_load >= 0.3
    assert status["buses"]["b"]["dropped"] == {}
