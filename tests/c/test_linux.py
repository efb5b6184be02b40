"""secoc-node beside Python nodes, on this machine and on two others that QEMU emulates."""

import re
import subprocess

import can
import pytest

from dbc.config.load import load_vehicle
from dbc.frames import ID_MASK
from tests.c.build import fetched, run
from tests.support import PATIENCE_S, QUIET, ROOT, cli, cli_json, frame, offer, until

pytestmark = pytest.mark.c

ENGINE_STATUS, TORQUE_REQUEST, SERVICE_RECORD = 0x0C10_0000, 0x0C11_0003, 0x1815_0000
STRICT = "CFLAGS=-O2 -Wall -Wextra -Wconversion -Werror"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The command that runs the truck's Engine on a machine. The tables do not depend on the keys."""
    commands = {}

    def build(machine="native"):
        if machine not in commands:
            folder = tmp_path_factory.mktemp(machine)
            cli("generate", ROOT / "dbc" / "truck", "--node", "Engine", "-o", folder)
            tools = f"{machine}-linux-gnu"
            cross = [f"CC={tools}-gcc", f"AR={tools}-ar", f"MBEDTLS={fetched('mbedtls')}"]
            run("make", "-C", folder, *([STRICT] if machine == "native" else cross))
            emulator = [] if machine == "native" else [f"qemu-{machine}", "-L", f"/usr/{tools}"]
            commands[machine] = [*emulator, folder / "secoc-node"]
        return commands[machine]

    return build


@pytest.fixture
def image(truck, tmp_path):
    cli("keys", "export", truck, "Engine", "-o", tmp_path / "engine.img")
    return tmp_path / "engine.img"


def feed(command, image, lines=b""):
    done = subprocess.run([*command, image], input=lines, capture_output=True, timeout=PATIENCE_S)
    return done.returncode, done.stderr.decode()


def heard(bus, count):
    return [(each.arbitration_id, bytes(each.data)) for each in (bus.recv(PATIENCE_S) for _ in range(count))]


@pytest.mark.parametrize("machine", ["native", "aarch64", "s390x"])
def test_both_ways_and_through_a_rotation(built, truck, image, spawn, open_bus, machine):
    command, flashed = built(machine), image.read_bytes()
    spawn("keyserver", truck, *QUIET)
    gearbox, gateway = open_bus("powertrain", truck, "Gearbox"), open_bus("powertrain", truck, "Gateway")
    node = spawn(image, command=command).expect("listening as Engine")
    until(lambda: cli_json("keys", "status", truck, status=None)["nodes"]["Engine"] == "joined")
    cli("keys", "rotate", truck, "--force", status=None)
    until(lambda: offer(gearbox, frame(TORQUE_REQUEST, b"abc")) or "0C110003#616263" in node.out)
    assert re.fullmatch(r"\(\d+\.\d{6}\) powertrain 0C110003#616263", node.out.splitlines()[0])
    assert node.stop() == 0
    assert image.read_bytes() != flashed
    assert feed(command, image, b"0C100000#0102030405060708\n18150000#" + b"5a" * 40)[0] == 0
    assert heard(gateway, 2) == [(ENGINE_STATUS, bytes(range(1, 9))), (SERVICE_RECORD, b"Z" * 40)]


def test_lines_as_people_type_them(built, truck, image, open_bus):
    gearbox = open_bus("powertrain", truck, "Gearbox")
    lines = b"\xef\xbb\xbf0c100000#aa.BB.cc.00.00.00.00.01\r\n\r\n  powertrain\t0C100000#aabbcc0000000002 \r\n555#"
    assert feed(built(), image, lines)[0] == 0
    first = b"\xaa\xbb\xcc\0\0\0\0"
    assert sorted(heard(gearbox, 3)) == [
        (0x555, b""),
        (ENGINE_STATUS, first + b"\1"),
        (ENGINE_STATUS, first + b"\2"),
    ]


def test_each_bad_line_is_named_and_the_rest_is_sent(built, truck, image, open_bus):
    gearbox = open_bus("powertrain", truck, "Gearbox")
    lines = b"hello\n0C100000#01\n0C110003#010203\n555#0\n0C100000#0000000000000000\n"
    status, errors = feed(built(), image, lines)
    assert status == 1
    assert re.findall(r"line (\d)", errors) == ["1", "2", "3", "4"]
    assert heard(gearbox, 1) == [(ENGINE_STATUS, bytes(8))]


def test_it_prints_no_forgery_and_says_why(built, truck, image, spawn, open_bus):
    node, wire = spawn(image, command=built()).expect("listening"), open_bus("powertrain")
    request = load_vehicle(truck).buses["powertrain"].messages["TorqueRequest"]
    wire.send(frame(TORQUE_REQUEST, bytes(request.length)))
    wire.send(frame(request.companion_id & ID_MASK, bytes(8)))
    wire.send(frame(0x555, b"plain"))
    node.expect("TorqueRequest: rejected: bad_mac").expect("555#")
    assert len(node.out.splitlines()) == 1


def test_it_waits_for_the_hub(built, truck, image, spawn):
    node = spawn(image, command=built()).expect("start `secoc bus`")
    spawn("bus").expect("listening")
    node.expect("powertrain is up")
    with can.Bus(interface="softcan", channel="powertrain") as wire:
        until(lambda: wire.send(frame(0x555, b"")) or "555#" in node.out)


def test_images_that_it_cannot_use(built, truck, image, spawn, tmp_path):
    cli("keys", "export", truck, "Gearbox", "-o", tmp_path / "other")
    cli("keys", "export", truck, "Engine", "-o", tmp_path / "a.hex")
    (tmp_path / "damaged").write_bytes(image.read_bytes().replace(b"SEKS\0\1\0", b"SEKS\0\1\1"))
    spawn(image, command=built()).expect("listening")
    causes = {
        "other": "another node's store",
        "a.hex": "no raw store image",
        "damaged": "damaged",
        "absent": "No such file",
        image.name: "another program runs this node",
    }
    for name, cause in causes.items():
        status, errors = feed(built(), tmp_path / name)
        assert status == 2
        assert cause in errors


def test_a_revoked_node_says_so_and_ends(built, truck, image, spawn, open_bus):
    cli("keys", "revoke", truck, "Engine")
    spawn("keyserver", truck, *QUIET)
    assert spawn(image, command=built()).expect("this node is revoked").wait() == 1
