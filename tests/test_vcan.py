"""On a real kernel, with can-utils and the kernel's ISO-TP as the other side."""

import errno
import os
import random
import re
import socket
import subprocess
import time
from contextlib import closing
from pathlib import Path

import can
import isotp
import pytest

from dbc.config.load import load_vehicle
from dbc.frames import EXTENDED, FD_FLAGS, worst_case_bits
from dbc.layout import Layout
from dbc.transport import frame_id
from gateway.daemons.keyserver import KeyServer
from secoc.core.pdu import Codec
from secoc.links.socketcan import SocketcanLink
from tests.gateway.diagnosed import Workshop, write_diagnosed
from tests.gateway.hostile import hostile_frames, is_open
from tests.gateway.planes import Gateway
from tests.rig import key
from tests.support import (
    KEY,
    PATIENCE_S,
    STATIC,
    arrives,
    cli,
    cli_json,
    message,
    until,
    write_vehicle,
)

pytestmark = pytest.mark.vcan

VCAN = 'interface = "socketcan"\nchannel = "vcan0"\n'
BUSES = ("powertrain", "chassis", "body", "trailer")


def shell(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


def secure(path, node, channel="pt"):
    return can.Bus(interface="secoc", channel=channel, vehicle=path, node=node, timeout_s=PATIENCE_S)


def frame(can_id, data):
    return can.Message(arbitration_id=can_id & ~EXTENDED, data=data, is_extended_id=can_id > 0x7FF)


def kernel_isotp(channel, txid, rxid):
    connection = isotp.socket(timeout=PATIENCE_S)
    connection.set_fc_opts(bs=8)
    connection.bind(channel, isotp.Address(txid=txid, rxid=rxid))
    return closing(connection)


@pytest.fixture
def candump(spawn):
    def start(channel):
        process = spawn("-L", channel, command=("candump",))
        with closing(SocketcanLink(channel.replace("any", "vcan0"), False)) as link:
            until(lambda: link.write(EXTENDED | 0x1FFFFFFF, b"", 0) and process.out)
        return process

    return start


@pytest.fixture
def wired(truck):
    text = (
        truck.read_text().replace("max_rate_hz = 50", "").replace("[gateway]", "[gateway]\nmax_age_ms = 1000")
    )
    for number, bus in enumerate(BUSES):
        text = text.replace(f'"{bus}.dbc"', f'"{bus}.dbc"\ninterface = "socketcan"\nchannel = "vcan{number}"')
    truck.write_text(text)
    return truck


def test_two_processes_exchange_each_carrier_and_a_recorded_frame_is_rejected(tmp_path, spawn, candump):
    shapes = {
        "inline": (0x100, 8),
        "append": (0x200, 12),
        "companion": (EXTENDED | 0x300, 8),
        "isotp": (0x400, 64),
    }
    dbc = "".join(message(name, *shape) for name, shape in shapes.items())
    toml = "".join(
        f'messages.{name} = {{ carrier = "{name}", data_id = {n} }}\n' for n, name in enumerate(shapes)
    )
    cli("provision", path := write_vehicle(tmp_path, f"{VCAN}{STATIC}data_bitrate = 2_000_000\n{toml}", dbc))
    wire, dump = candump("vcan0"), spawn("dump", path, "--node", "B", "--signals").expect("Listening")
    for name in shapes:
        cli("send", path, "--node", "A", name, "Value=42")
        dump.expect(f"{name} verified Value=42")
    recorded = [
        line.split()[2] for line in wire.expect(" 400#", 2).out.splitlines() if "1FFFFFFF" not in line
    ]
    assert [text.split("#")[0] for text in recorded] == [
        "100",
        "200",
        "00000300",
        "00000301",
        "400",
        "401",
        "400",
    ]
    for text in recorded[:4]:
        shell(f"cansend vcan0 {text}")
    assert dump.expect("replay", 3).stop() == 0
    assert "4 verified, 3 rejected" in dump.err


def test_our_isotp_talks_with_the_kernels(tmp_path):
    path = write_vehicle(tmp_path, f"{VCAN}{STATIC}messages.Door.data_id = 7", message(length=500))
    (tmp_path / "k").write_text(KEY.hex())
    cli("keys", "import", path, "k", tmp_path / "k")
    payload = os.urandom(500)
    pdu = b"".join(Codec(Layout(7, 500, 24, 8)).seal(key(), payload, 1))
    with secure(path, "A") as ours, kernel_isotp("vcan0", 0x101, 0x100) as theirs:
        ours.send(frame(0x100, payload))
        assert theirs.recv() == pdu
    with secure(path, "B") as ours, kernel_isotp("vcan0", 0x100, 0x101) as theirs:
        theirs.send(pdu)
        assert ours.recv(PATIENCE_S).data == payload


def test_time_and_routes_across_the_gateway(wired, spawn):
    """The guest answers too slowly for a starting timekeeper's patience, which can cost the first frames."""
    spawn("gateway", wired, "--metrics", "off").expect("joined: ")
    with secure(wired, "Dashboard", "body") as dashboard:
        with secure(wired, "Brake", "chassis") as brake:
            assert arrives(brake, dashboard, frame(0xB0, b"\1\2"), 0x140)  # resign
        with secure(wired, "Engine", "powertrain") as engine:
            forwarded = load_vehicle(wired).buses["body"].messages["FuelStatus"].id & ~EXTENDED
            assert arrives(engine, dashboard, frame(0x18140000, b"\3\4\5"), forwarded)


@pytest.mark.usefixtures("plane")
def test_the_gateway_between_unchanged_programs(wired, spawn, candump):
    gateway = spawn("gateway", wired, "--metrics", "off").expect("joined: ")
    with secure(wired, "Brake", "chassis") as brake, secure(wired, "Dashboard", "body") as dashboard:
        dashboard.set_filters([{"can_id": 0x140, "can_mask": 0x5FF, "extended": False}])
        trailer = candump("vcan3")
        brake.send(frame(0xB0, b"\1\2"))
        assert dashboard.recv(PATIENCE_S).data == b"\1\2"  # resign
        cli("send", wired, "--node", "Engine", "18140000#030405", "--timeout", PATIENCE_S)
        assert dashboard.recv(PATIENCE_S).data == b"\3\4\5"  # forward
        cli("send", wired, "--node", "Lights", "240#02", "--timeout", PATIENCE_S)
        trailer.expect("110#02\n")  # strip
        shell("cansend vcan3 100#0607")
        until(lambda: (got := brake.recv(PATIENCE_S)).arbitration_id == 0x300 and got.data == b"\6\7")  # sign

        with kernel_isotp("vcan2", 0x7E0, 0x7E8) as tester, kernel_isotp("vcan0", 0x7E8, 0x7E0) as engine:
            tester.send(b"\x22\xf1\x90")
            assert engine.recv() == b"\x22\xf1\x90"
            engine.send(reply := b"\x62\xf1\x90" + os.urandom(400))
            assert tester.recv() == reply

        def nothing_lost(count=100):
            for number in range(count):
                brake.send(frame(0xB0, number.to_bytes(2)))
            return [int.from_bytes(dashboard.recv(PATIENCE_S).data) for _ in range(count)] == list(
                range(count)
            )

        flood = spawn("vcan3", "-g", 0, "-i", "-I", "555", command=("cangen",))
        trailer.kill()
        assert nothing_lost()
        flood.kill()
        shell("ip link set vcan0 down")
        try:
            gateway.expect("link_down powertrain")
            shell("cansend vcan2 7E0#DEAD")
            assert nothing_lost()
        finally:
            shell("ip link set vcan0 up")
        powertrain = candump("vcan0")
        until(lambda: shell("cansend vcan2 7E0#BEEF") or "7E0#BEEF" in powertrain.out)
        assert "7E0#DEAD" not in powertrain.out

    everywhere = candump("any")
    shell("cangen vcan2 -g 1 -I i -L 2 -D ABCD -n 2048")
    shell("cangen vcan2 -g 1 -e -L 2 -D ABCD -n 200")
    shell("cansend vcan2 000007E0#ABCD")
    shell("cansend vcan2 7E7#EE")
    lines = everywhere.expect("vcan0 7E7#EE").out
    assert len(set(re.findall(r"vcan2 (...)#ABCD", lines))) == 2048
    # A node that receives a forwarded message asks for the time of its source's bus.
    (back,) = (route for route in load_vehicle(wired).time_routes if route.source == "body")
    routed = [*sorted(far for _, far in back.time_ids), *range(0x7E0, 0x7E8)]
    assert re.findall(r"(vcan[013]) (\w+)##?.?ABCD", lines) == [("vcan0", f"{n:03X}") for n in routed]


@pytest.mark.usefixtures("plane")
def test_the_proxy_with_can_utils(wired, spawn, candump):
    shell("ip link add dev local0 mtu 72 up type vcan")
    try:
        with (
            closing(KeyServer(load_vehicle(wired), lambda event: None)),
            secure(wired, "Cruise", "chassis") as cruise,
        ):
            spawn("proxy", wired, "--node", "Brake", "--plain", "local0", "--metrics", "off").expect("joined")
            local = candump("local0")
            shell("cansend local0 090#01020304")
            assert cruise.recv(PATIENCE_S).data == b"\1\2\3\4"
            cruise.send(frame(0x80, b"\5\6\7\x08"))
            local.expect("080#05060708\n")
    finally:
        shell("ip link delete local0")


def test_hwrng_feeds_the_pool_and_the_doctor_reads_the_interfaces(wired):
    wired.write_text(
        wired.read_text().replace(
            "[key_service]", '[key_service]\nentropy = ["/dev/hwrng"]\nentropy_stall_s = 60'
        )
    )
    with closing(KeyServer(load_vehicle(wired), lambda event: None)) as server:
        entropy = until(lambda: (status := server.status())["serving"] and status["entropy"])
    assert entropy["sources"][0] == "/dev/hwrng"
    assert entropy["failed"] == {}
    shell("ip link set vcan1 down")
    shell("ip link set vcan1 mtu 16")
    (mend,) = [f["mend"] for f in cli_json("doctor", wired, status=1)["findings"] if f["level"] == "problem"]
    subprocess.run(mend.replace("sudo ", ""), shell=True, check=True)
    assert cli_json("doctor", wired)["ok"]


@pytest.mark.parametrize(("can_id", "length"), [(0x123, 0), (0x123, 8), (EXTENDED | 0x123, 3)])
def test_frame_lengths_are_those_of_canbusload(spawn, can_id, length):
    meter = spawn("-oL", "canbusload", "vcan3@500000", command=("stdbuf",)).expect("vcan3")
    with closing(SocketcanLink("vcan3", False)) as link:
        link.write(can_id, bytes(length), 0)
    bits = until(lambda: re.search(r"vcan3@\S+ +1 +(\d+)", meter.out))[1]
    assert int(bits) == worst_case_bits(can_id, length, False).nominal


def kernel_j1939(address):
    subprocess.run(["modprobe", "can-j1939"], check=False)
    end = socket.socket(socket.AF_CAN, socket.SOCK_DGRAM, socket.CAN_J1939)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    end.settimeout(PATIENCE_S)
    end.bind(("vcan0", socket.J1939_NO_NAME, socket.J1939_NO_PGN, address))
    return end


@pytest.mark.parametrize(
    ("pgn", "destination", "length"), [(0xFECA, 0xFF, 18), (0xEF00, 0x21, 300)], ids=["BAM", "RTS"]
)
def test_j1939_transfers_to_and_from_the_kernel(tmp_path, pgn, destination, length):
    can_id, payload = frame_id(pgn, 3, destination, priority=6), bytes(n % 251 for n in range(length))
    dbc = message("Long", can_id, length) + 'BA_ "ProtocolType" "J1939";\nBA_ "NmStationAddress" BU_ B 33;\n'
    keys = "messages.Long = { data_id = 7, mac_bits = 64, freshness_bits = 8 }"
    path = write_vehicle(tmp_path, VCAN + STATIC + keys, dbc)
    (tmp_path / "k").write_text(KEY.hex())
    cli("keys", "import", path, "k", tmp_path / "k")
    pdu = b"".join(Codec(Layout(7, length, 64, 8)).seal(key(), payload, 1))
    with kernel_j1939(0x21) as kernel, secure(path, "A") as ours:
        ours.send(frame(can_id, payload))
        data, (_, _, got_pgn, source) = kernel.recvfrom(2000)
        assert data == pdu
        assert got_pgn == pgn
        assert source == 3
    with kernel_j1939(3) as kernel, secure(path, "B") as ours:
        kernel.sendto(pdu, ("vcan0", socket.J1939_NO_NAME, pgn, destination))
        got = ours.recv(PATIENCE_S)
        assert got.arbitration_id == can_id & ~EXTENDED
        assert bytes(got.data) == payload


@pytest.mark.usefixtures("plane")
def test_waiting_for_a_deleted_interface_does_not_make_the_kernel_look_for_a_module(wired, spawn):
    """It would run modprobe at each try, while Python holds all of the gateway's threads."""
    wired.write_text(wired.read_text().replace("vcan3", "gone0"))
    shell("ip link add dev gone0 up type vcan")
    gateway = spawn("gateway", wired, "--metrics", "off").expect("joined: ")
    started = processes_started()
    shell("ip link delete gone0")
    gateway.expect("link_down trailer")
    time.sleep(3)
    shell("ip link add dev gone0 up type vcan")
    gateway.expect("link_up trailer")
    assert processes_started() - started < 15  # it has tried about 30 times
    shell("ip link delete gone0")


def processes_started():
    return int(re.search(r"processes (\d+)", Path("/proc/stat").read_text())[1])


@pytest.mark.parametrize("fd", [False, True])
def test_no_hostile_sequence_gets_a_forbidden_request_into_the_kernels_isotp(tmp_path, fd):
    """The guard is stepped here, and what it lets through goes on a real interface."""
    rate = "data_bitrate = 2_000_000" * fd
    shop, arrived = Workshop(write_diagnosed(tmp_path, obd=rate, chassis=rate), Gateway), []
    ecu = isotp.socket(timeout=0.3)
    ecu.set_ll_opts(mtu=72 if fd else 16, tx_dl=64 if fd else 8)
    ecu.bind("vcan0", isotp.Address(txid=0x7E8, rxid=0x7E0))
    with closing(ecu), closing(SocketcanLink("vcan0", fd, ())) as link:
        for seed in range(3):
            for data in hostile_frames(random.Random(seed), 500, fd):
                shop.raw(data)
            for can_id, data, _ in shop.on_chassis:
                link.write(can_id, data, FD_FLAGS * fd)
            shop.on_chassis.clear()
            while True:
                try:
                    arrived.append(ecu.recv())
                except OSError as error:
                    if error.errno is None:  # Python's own time-out, so all has been read
                        break
                    # The kernel's words for segments out of order, and for a transfer left unfinished.
                    assert error.errno in (errno.EILSEQ, errno.ETIMEDOUT)
    assert len(arrived) > 30
    assert all(map(is_open, arrived))
