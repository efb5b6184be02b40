"""The example firmware in QEMU, beside the truck's Python ECUs, and the Cortex-M port's counter of starts."""

import ctypes
import shutil
import struct
import sys
from itertools import count
from random import Random

import can
import pytest

from keymgmt.storage.image import SEAL
from secoc_tools.firmware.folder import LIBRARY
from tests.c.build import HERE, WARNINGS, fetched, run
from tests.support import QUIET, ROOT, cli, cli_json, frame, offer, until

pytestmark = pytest.mark.c

EXAMPLE = ROOT / "examples" / "firmware"
ENGINE_STATUS, TORQUE_REQUEST, RETARDER_STATUS = 0x0C10_0000, 0x0C11_0003, 0x1413_0010
TORQUES = count(1)


def exchanges(gearbox):
    """The gearbox asks for a new torque until the firmware's status has it."""
    torque = next(TORQUES).to_bytes(2, "little")

    def attempt():
        gearbox.send(frame(TORQUE_REQUEST, torque + b"\0"))
        heard = iter(lambda: gearbox.recv(0.05), None)
        return any(each.arbitration_id == ENGINE_STATUS and each.data[2:4] == torque for each in heard)

    return until(lambda: unless_out_of_step(attempt))


def unless_out_of_step(action):
    try:
        return action()
    except can.CanOperationError:
        return False


def stored_bank(image):
    return min(image.read_bytes()[:4096], image.read_bytes()[4096:8192])


def built(truck, board):
    node, elf, image = (truck.with_name(name) for name in ("engine", "engine.elf", "engine.img"))
    cli("generate", truck, "--node", "Engine", "-o", node)
    cli("keys", "export", truck, "Engine", "-o", image)
    settings = f"NODE={node}", f"MBEDTLS={fetched('mbedtls')}", f"BOARD={board}", f"OUTPUT={elf}"
    run("make", "-C", EXAMPLE, *settings, "CFLAGS=-Werror")
    return elf, image


def test_the_cortex_m4_passes_test_ecu(truck, spawn, open_bus, request):
    elf, image = built(truck, "mps2-an386")
    engine = spawn("mps2-an386", elf, image, command=(sys.executable, EXAMPLE / "run.py"))
    request.addfinalizer(engine.stop)
    engine.expect("keeping time")
    echo, cut = "TorqueRequest.TorqueLimit=EngineStatus.Torque", f"kill -USR1 {engine.popen.pid}"
    output = cli("test-ecu", truck, "--node", "Engine", "--echo", echo, "--power-cycle", cut).output
    assert "passed  After a power cut" in output


@pytest.mark.parametrize("board", ["microbit", "mps2-an386"])
def test_the_engine_on_a_board(truck, tmp_path, spawn, open_bus, request, board):
    elf, image = built(truck, board)
    flashed = stored_bank(image)

    def power_on():
        process = spawn(board, elf, image, command=(sys.executable, EXAMPLE / "run.py"))
        request.addfinalizer(process.stop)  # a kill would leave QEMU running
        return process.expect("keeping time")

    # With no key service, and with no other timekeeper at first.
    wire, engine = open_bus("powertrain"), power_on()
    retarder = open_bus("powertrain", truck, "Retarder")
    until(lambda: offer(retarder, frame(RETARDER_STATUS, b"ab")) or "verified RetarderStatus" in engine.out)
    retarder.shutdown()
    gearbox = open_bus("powertrain", truck, "Gearbox")
    assert exchanges(gearbox)

    # After a power cut, the recorded drive.
    gearbox.shutdown()
    engine.stop()
    drive, engine = list(iter(lambda: wire.recv(0), None)), power_on()
    for message in drive:
        wire.send(message)
    engine.expect("rejected RetarderStatus").expect("rejected TorqueRequest")
    assert "verified" not in engine.out

    # A rotation, and a revocation.
    old_stores = shutil.copytree(truck.parent / "keys", tmp_path / "old" / "keys")
    service, gearbox = spawn("keyserver", truck, *QUIET), open_bus("powertrain", truck, "Gearbox")
    engine.expect("joined")
    cli("keys", "rotate", truck, "--force", status=None)
    engine.expect("stored a change", 2)
    until(lambda: not cli_json("keys", "status", truck, status=None)["rotating"])
    assert exchanges(gearbox)
    cli("keys", "revoke", truck, "Retarder", status=None)
    until(lambda: not {"Engine", "Gearbox"} & set(cli_json("keys", "status", truck, status=None)["pending"]))
    assert exchanges(gearbox)

    # All of that is in its flash: it starts alone, and the revoked ECU is shut out.
    service.stop()
    gearbox.shutdown()
    engine.stop()
    bank, engine = stored_bank(image), power_on()
    assert SEAL.unpack_from(bank)[4] == 1
    assert flashed[128:192] not in bank
    shutil.copytree(old_stores / "Retarder", truck.parent / "keys" / "Retarder", dirs_exist_ok=True)
    with pytest.raises(can.CanInitializationError):
        can.Bus(interface="secoc", channel="powertrain", vehicle=truck, node="Retarder", timeout_s=1)
    assert exchanges(open_bus("powertrain", truck, "Gearbox"))


class Starts(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("part_bytes", ctypes.c_uint32))


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counter")
    cli("generate", ROOT / "dbc" / "truck", "--node", "Engine", "-o", folder)
    includes = [f"-I{folder / name}" for name in ("", "include", "ports", "ports/cortex_m")]
    sources = LIBRARY / "ports" / "cortex_m" / "start_counter.c", HERE / "torn_flash.c"
    run("gcc", *WARNINGS, "-shared", "-fPIC", *includes, *sources, "-o", folder / "counter.so")
    return ctypes.CDLL(str(folder / "counter.so"))


@pytest.mark.parametrize("has_ecc", [True, False])
def test_no_start_has_the_number_of_an_earlier_one_wherever_the_power_fails(counter, has_ecc):
    flash, random, numbers = ctypes.create_string_buffer(b"\xff" * 256, 256), Random(1), []
    ctypes.c_bool.in_dll(counter, "has_ecc").value = has_ecc
    for _ in range(20_000):
        cut_at = random.choice((0, 0, 1, 2))
        counter.plan_cut(cut_at, random.choice((0, -1, random.getrandbits(31), 1 << random.randrange(31))))
        number = counter.secoc_count_start(ctypes.byref(Starts(ctypes.addressof(flash), 128)))
        assert number or cut_at
        numbers += [number] if number else []
    assert numbers == sorted(set(numbers))
    assert len(numbers) > 10_000


def test_it_goes_on_from_the_records_of_8_bytes_that_earlier_firmware_has_left(counter):
    records = b"".join(struct.pack("=2i", number, ~number) for number in range(1, 7))
    flash = ctypes.create_string_buffer(records.ljust(256, b"\xff"), 256)
    counter.plan_cut(0, 0)
    assert counter.secoc_count_start(ctypes.byref(Starts(ctypes.addressof(flash), 128))) == 7


@pytest.mark.parametrize(
    ("first", "part_bytes"), [(b"", 0), (b"\xff" * 4 + bytes(4), 32)], ids=["no flash", "spent"]
)
def test_a_start_that_cannot_be_counted_has_no_number(counter, first, part_bytes):
    flash = ctypes.create_string_buffer(first.ljust(64, b"\xff"), 64)
    counter.plan_cut(0, 0)
    assert counter.secoc_count_start(ctypes.byref(Starts(ctypes.addressof(flash), part_bytes))) == 0
