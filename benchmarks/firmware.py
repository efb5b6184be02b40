"""The C node on a Cortex-M4 at -Os. Every figure is a count, and so is the same in each run."""

import tempfile
from pathlib import Path

from dbc.config.load import load_vehicle
from secoc_tools.firmware import c_text
from secoc_tools.firmware.folder import write_folder
from secoc_tools.firmware.tables import Tables
from tests.c.build import mbedtls_aes, run
from tests.c.cortex_m import GCC, measure
from tests.c.host import CHost
from tests.protocol.bench import Bench
from tests.support import ROOT, message, write_vehicle

EXAMPLE = ROOT / "examples" / "firmware"
FRAMES = 100
TIMEKEEPER = 'timekeepers = ["T"]\nmin_mac_bits = 24\n'  # so that a short message fits one classic frame
IN = message("In", 0x8CF0_0403, 3)


def node(folder, dbc, toml, name="B", joining=True):
    path = write_vehicle(folder, TIMEKEEPER + toml, "BU_: A B T\n" + dbc, 'key_service.node = "S"')
    vehicle = load_vehicle(path)
    return Tables(vehicle, vehicle.role(name), joining=joining)


def many(count):
    dbc = "".join(message(f"M{number}", 0x100 + number, 3) for number in range(count))
    return dbc, "".join(f"messages.M{number} = {{}}\n" for number in range(count))


def sizes(folder):
    long, paired = message("Long", 0x200, 40, receivers="B,T"), message("Paired", 0x210, 8, receivers="B,T")
    everything = 'messages.In.source_address = 3\nmessages.Long.carrier = "isotp"\nmessages.Paired = {}'
    everything += "\nmessages.Late.secured = false\nformer_ids = [0x220]"
    nodes = {
        "Everything": node(folder, IN + long + paired + message("Late", 0x220), everything, "T"),
        "Joining and ISO-TP": node(folder, long, 'messages.Long.carrier = "isotp"'),
        "Joining, 1 message": node(folder, *many(1)),
        "Joining, 30 messages": node(folder, *many(30)),
        "No joining or ISO-TP, 1 message": node(folder, *many(1), joining=False),
        "No joining or ISO-TP, 30 messages": node(folder, *many(30), joining=False),
    }
    assert all(nodes["Everything"].features.values())
    print("| Node | Code | Tables | RAM | Stack |\n|---|---|---|---|---|")
    for number, (name, tables) in enumerate(nodes.items()):
        print(f"| {name} | {' | '.join(f'{size:,}' for size in measure(tables, folder / str(number)))} |")


def c_frames(name, frames):
    rows = (
        f"    {{(const uint8_t[]){c_text.value(data)}, {can_id}U, {len(data)}U, {flags}U, 0U}}"
        for can_id, data, flags in frames
    )
    return c_text.initialiser(f"static const secoc_frame {name}[]", rows)


def instructions(folder, what, length, keys, *options):
    dbc = "BU_: A B T\n" + message("In", 0x100, length) + message("Out", 0x200, length, "B", "A")
    toml = f"{TIMEKEEPER}{keys}\nmessages.In = {{}}\nmessages.Out = {{}}"
    b = Bench(folder, "TA", toml=toml, dbc=dbc, make_host=CHost)
    b["B"].random = lambda count: b"\7" * count
    time_frames = [frame for frame in b.start("B") if frame[0] == b.time_ids["T"]]
    ids = [can_id for can_id, _, _ in b.wire.bus.messages["In"].frames()]
    data_frames = [frame for _ in range(FRAMES) for frame in b.send("In", 0.001) if frame[0] in ids]
    write_folder(b["B"].machine.tables, folder)
    (folder / "trace.h").write_text(
        f"#define FRAMES {FRAMES}U\n#define FRAMES_A_PDU {len(ids)}U\n"
        f"static const uint8_t store[] = {c_text.value(b''.join(bank.raw for bank in b['B'].flash.banks))};\n"
        + c_frames("time_frames", time_frames)
        + c_frames("data_frames", data_frames)
    )
    includes = [f"-I{path}" for path in (folder, folder / "include", folder / "ports" / "cortex_m", EXAMPLE)]
    sources = [Path(__file__).with_suffix(".c"), EXAMPLE / "startup.c", EXAMPLE / "mps2-an386.c"]
    sources += [folder / "secoc_node.c", *folder.glob("src/*.c"), *mbedtls_aes(folder)]
    linking = "-Wl,--gc-sections", "--specs=nano.specs", "-nostartfiles", "-T", EXAMPLE / "memory.ld"
    run(*GCC, *options, "-ffreestanding", *includes, *sources, *linking, "-o", folder / "bench.elf")
    qemu = (
        "qemu-system-arm -M mps2-an386 -icount shift=0 -display none -monitor none -serial stdio -no-reboot"
    )
    counts = list(map(int, run(*qemu.split(), "-kernel", folder / "bench.elf", input="", timeout=60).split()))
    (send_all, send, sent), (verify_all, verify, verified), (_, poll, _) = counts[:3], counts[3:6], counts[6:]
    assert sent == verified == FRAMES
    print(f"| {what} | {send:,} | {verify:,} | {send_all:,} | {verify_all:,} | {poll} |")


def aes_blocks(folder, what, name, reset, **chip):
    """The nodes in `reset` restart while A sends each of 30 messages every 30 ms."""
    dbc, toml = many(30)
    dbc = "BU_: A B T\n" + dbc.replace('"" B', '"" B,T')
    b = Bench(folder, "TAB", toml=TIMEKEEPER + toml, dbc=dbc, make_host=lambda *given: CHost(*given, **chip))
    host, blocks, verified_at = b[name], [], []
    cipher, deliver = host.cipher, host.deliver
    host.cipher = lambda block: blocks.append(block) or cipher(block)
    host.deliver = lambda *delivery: verified_at.append(len(blocks)) or deliver(*delivery)
    b.restart(reset, seconds=0)
    while len(verified_at) < 30:
        for number in range(30):
            b.send(f"M{number}", 0.001)
    print(f"| {what} | {verified_at[0]} | {verified_at[29]} |")


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    sizes(folder)
    print(
        "\n| Instructions | Send | Verify | Send with AES | Verify with AES | Idle poll |\n|---|---|---|---|---|---|"
    )
    append = 'carrier = "append"\nfreshness_bits = 8\nmac_bits = 24'
    instructions(folder, "4 bytes, `append`", 4, append)
    instructions(folder, "The same at `-O2 -flto`", 4, append, "-O2", "-flto")
    instructions(folder, "8 bytes, `companion`", 8, "")
    instructions(folder, "8 bytes, CAN FD", 8, "data_bitrate = 2_000_000\nfreshness_bits = 16\nmac_bits = 48")
    print("\n| AES blocks from a reset | First verified frame | 30 verified frames |\n|---|---|---|")
    aes_blocks(folder, "A node with a TRNG", "B", "B")
    aes_blocks(folder, "A node with none", "B", "B", has_trng=False)
    aes_blocks(folder, "The timekeeper, as all three nodes start", "T", "TAB")
    aes_blocks(folder, "The timekeeper, as the others run on", "T", "T")
