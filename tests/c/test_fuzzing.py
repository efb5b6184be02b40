"""libFuzzer with the sanitizers. It is seeded and short, unless FUZZ_SECONDS is set."""

import os
import re

import pytest

from dbc.config.load import load_vehicle
from keymgmt.storage.image import fixed_rows, pack_bank
from secoc_tools.firmware import c_text
from secoc_tools.firmware.folder import write_folder
from secoc_tools.firmware.tables import Tables
from secoc_tools.simulation.world import World
from tests.c.build import HERE, run
from tests.c.test_same_traces import BUSES
from tests.support import message, write_vehicle

pytestmark = pytest.mark.c


def key_message(length, start):
    return bytes([4, length - 8, len(start)]) + start


def page(number, order, body_bytes, start=b""):
    return key_message(27 + body_bytes, b"\2\6" + number.to_bytes(4) + bytes(4) + bytes([order]) + start)


BEGIN_A_RUN = b"\5\6\5\7"
JOIN = key_message(26, b"\2\2") + page(0, 1, 44)
SEEDS = [
    BEGIN_A_RUN + b"".join(bytes([0, 0, listed, length, 0]) for listed in range(64) for length in (8, 16)),
    JOIN
    + page(1, 4, 36, bytes(5) + b"\1\1\0\0\0\7\x18")
    + BEGIN_A_RUN
    + page(2, 2, 4)
    + page(3, 4, 0)
    + page(4, 6, 1, b"\2"),
    JOIN + page(1, 3, 40, bytes(19) + b"\1"),
    b"\x09\x0e\x0e123##1aa.bb.cc",
]


@pytest.mark.parametrize("kind", BUSES)
def test_no_input_does_harm(tmp_path, kind):
    """B also keeps time and sends, so that one node has every part."""
    keys, attributes, messages = BUSES[kind]
    dbc = "BU_: A B T\n" + "".join(message(n, can_id, size) for n, (can_id, size, _) in messages.items())
    dbc += "".join(message(f"Own{size}", 0x300 + size, size, "B", "A") for size in (3, 8, 70))
    toml = "".join(f"messages.{name} = {{ {options} }}\n" for name, (*_, options) in messages.items())
    toml += 'messages.Own3 = {}\nmessages.Own8 = {}\nmessages.Own70.carrier = "isotp"'
    for number, profile in enumerate(("autosar-1", "autosar-2", "autosar-3") * 2):
        dbc += message(f"Static{number}", 0x400 + number, 4, *("AB", "BA")[number // 3])
        toml += (
            f'\nmessages.Static{number} = {{ profile = "{profile}", key = "k", data_id = {0x400 + number} }}'
        )
    top = 'key_service.node = "S"'
    vehicle = load_vehicle(
        write_vehicle(tmp_path, f'timekeepers = ["T", "B"]\n{keys}{toml}', dbc + attributes, top, 2)
    )
    write_folder(Tables(vehicle, vehicle.role("B")), node := tmp_path / "node")
    store = World(vehicle).nodes["B"].hardware.keys
    bank = pack_bank("B", store.holdings, None, bytes(16), fixed_rows(store, vehicle.role("B"), {}))
    (node / "store.h").write_text(f"static const uint8_t flashed[] = {c_text.value(bank)};\n")
    (tmp_path / "seeds").mkdir()
    for number, seed in enumerate(SEEDS):
        (tmp_path / "seeds" / str(number)).write_bytes(seed)
    sources = [HERE / "fuzz.c", "secoc_node.c", "ports/linux/frame_text.c", *node.glob("src/*.c")]
    options = "-g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -I. -Iinclude -Isrc -Iports/linux"
    run("clang", *options.split(), *sources, "-o", tmp_path / "fuzz", cwd=node)
    seconds = os.environ.get("FUZZ_SECONDS")
    extent = [f"-max_total_time={seconds}"] if seconds else ["-seed=1", "-runs=30000"]
    reached = run("./fuzz", *extent, "-max_len=1024", "-timeout=20", "seeds", cwd=tmp_path)
    assert min(map(int, re.findall(r"\d+", reached))) > 0, reached
