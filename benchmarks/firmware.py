"""The C node on a Cortex-M4 at -Os. Every figure is a count, and so is the same in each run."""

import os
import tempfile
from pathlib import Path

from dbc.config.load import load_vehicle
from secoc_tools.firmware import c_text
from secoc_tools.firmware.folder import write_folder
from secoc_tools.firmware.tables import Tables
from secoc_tools.simulation.hosts import NodeHost
from secoc_tools.simulation.world import World
from tests.c.build import mbedtls_aes, run
from tests.c.chip import HSM_BLOCK_S
from tests.c.cortex_m import GCC, measure
from tests.c.host import CHost
from tests.c.real_nodes import REAL_NODES, Drive, planned, revocation, rotation, timekeeper_reset
from tests.support import ROOT, message, write_vehicle

EXAMPLE = ROOT / "examples" / "firmware"
FRAMES = 100
TIMEKEEPER = 'timekeepers = ["T"]\nmin_mac_bits = 24\n'  # so that a short message fits one classic frame


def node(folder, dbc, toml, name="B", joining=True):
    path = write_vehicle(folder, TIMEKEEPER + toml, "BU_: A B T\n" + dbc, 'key_service.node = "S"')
    vehicle = load_vehicle(path)
    return Tables(vehicle, vehicle.role(name), joining=joining)


def many(count):
    dbc = "".join(message(f"M{number}", 0x100 + number, 3) for number in range(count))
    return dbc, "".join(f"messages.M{number} = {{}}\n" for number in range(count))


def sizes(folder, real):
    static = 'profile = "autosar-3"\nkey = "k"\nmessages.In.data_id = 1\nmessages.Out.data_id = 2'
    both_ways = message("In", 0x100) + message("Out", 0x200, sender="B", receivers="A")
    nodes = real | {
        "Session keys, 1 message": node(folder, *many(1)),
        "The same without joining": node(folder, *many(1), joining=False),
        "Only `autosar-3`, 2 messages": node(folder, both_ways, static),
        "The same as the master": node(folder, both_ways, f'sync.master = "B"\n{static}'),
        "Only `autosar-1`, 2 messages": node(folder, both_ways, static.replace("-3", "-1")),
    }
    print("| Node | Code | Tables | RAM | Stack |\n|---|---|---|---|---|")
    for number, (name, tables) in enumerate(nodes.items()):
        print(f"| {name} | {' | '.join(f'{size:,}' for size in measure(tables, folder / str(number)))} |")


def c_frames(name, frames):
    rows = (
        f"    {{(const uint8_t[]){c_text.value(data)}, {can_id}U, {len(data)}U, {flags}U, 0U}}"
        for can_id, data, flags in frames
    )
    return c_text.initialiser(f"static const secoc_frame {name}[]", rows)


def small_node(folder, length, keys):
    dbc = "BU_: A B T\n" + message("In", 0x100, length) + message("Out", 0x200, length, "B", "A")
    return node(folder, dbc, f"{keys}\nmessages.In = {{}}\nmessages.Out = {{}}")


def usual(tables, messages):
    """Of the commonest carrier, the one with the most senders."""
    return max(messages, key=lambda m: (sum(m.carrier == each.carrier for each in messages), len(m.senders)))


def trace(tables):
    """What the node hears in the simulator: its timekeeper's frames, and then PDUs from a message's last sender."""
    world = World(
        tables.vehicle, 0, lambda stage, role: (CHost if role.name == tables.node else NodeHost)(stage, role)
    )
    host, heard = world.nodes[tables.node], usual(tables, tables.role.receives)
    wire, frames = world.wires[heard.bus], []
    keeper = next(name for name in tables.role.domains[0].timekeepers if name != tables.node)
    sender = world.nodes[tables.heard_senders(heard)[-1]]
    for other in (world.nodes[keeper], sender):
        other.start()
    world.schedule.run(1)
    wire.on_frame, host.random = frames.append, lambda count: b"\7" * count
    host.start()
    world.schedule.run(0.3)
    time_frames = [frame for frame in frames if frame[0] == wire.bus.time_ids[heard.bus, keeper]]
    for _ in range(FRAMES):
        sender.send(heard, world.next_payload(heard))
        world.schedule.run(0.001)
    store = b"".join(bank.raw for bank in host.flash.banks)
    return store, time_frames, [frame for frame in frames if frame[0] in heard.frame_ids]


def instructions(folder, what, tables, *options):
    store, time_frames, data_frames = trace(tables)
    sent = usual(tables, tables.role.sends)
    write_folder(tables, folder)
    (folder / "trace.h").write_text(
        f"#define FRAMES {FRAMES}U\n#define FRAMES_A_PDU {len(data_frames) // FRAMES}U\n"
        f"#define SENT_MESSAGE {tables.messages.index(sent)}U\n#define SENT_BYTES {sent.length}U\n"
        f"static const uint8_t store[] = {c_text.value(store)};\n"
        + c_frames("time_frames", time_frames)
        + c_frames("data_frames", data_frames)
    )
    (folder / "memory.ld").write_text(
        (EXAMPLE / "memory.ld").read_text().replace("LENGTH = 16K", "LENGTH = 256K")
    )
    includes = [f"-I{path}" for path in (folder, folder / "include", folder / "ports" / "cortex_m", EXAMPLE)]
    sources = [Path(__file__).with_suffix(".c"), EXAMPLE / "startup.c", EXAMPLE / "mps2-an386.c"]
    sources += [folder / "secoc_node.c", *folder.glob("src/*.c"), *mbedtls_aes(folder)]
    linking = "-Wl,--gc-sections", "--specs=nano.specs", "-nostartfiles", "-T", folder / "memory.ld"
    run(*GCC, *options, "-ffreestanding", *includes, *sources, *linking, "-o", folder / "bench.elf")
    qemu = (
        "qemu-system-arm -M mps2-an386 -icount shift=0 -display none -monitor none -serial stdio -no-reboot"
    )
    counts = list(map(int, run(*qemu.split(), "-kernel", folder / "bench.elf", input="", timeout=60).split()))
    (send_all, send, sent), (verify_all, verify, verified), (_, poll, _) = counts[:3], counts[3:6], counts[6:]
    assert sent == verified == FRAMES, (sent, verified)
    print(f"| {what} | {send:,} | {verify:,} | {send_all:,} | {verify_all:,} | {poll} |")


def on_the_model(vehicle, name):
    slow = {"block_s": HSM_BLOCK_S}
    call, lost = rotation(Drive(vehicle, name, erase_s=2, **slow))
    chips = {"aes_budget": 100, "only_timekeepers": True}, {"aes_budget": 100}, slow
    outages = " | ".join(f"{revocation(Drive(vehicle, name, erase_s=0.5, **chip)):.2f} s" for chip in chips)
    usual_task, longest_task, lost_in_reset = timekeeper_reset(Drive(vehicle, name, **slow))
    ms = 1000 * HSM_BLOCK_S
    print(
        f"| {name} | {call * ms:.2f} ms, {lost} lost | {outages} "
        f"| {usual_task * ms:.1f} to {longest_task * ms:.1f} ms, {lost_in_reset} lost |"
    )


def main(folder):
    """Set SECOC_CORPUS for the real nodes."""
    corpus, real = os.environ.get("SECOC_CORPUS"), {}
    for name in REAL_NODES if corpus else ():
        vehicle = planned(Path(corpus), folder / name, name)
        real[name] = Tables(vehicle, vehicle.role(name))
    sizes(folder, real)
    print(
        "\n| Instructions | Send | Verify | Send with AES | Verify with AES | Idle poll |\n|---|---|---|---|---|---|"
    )
    append = 'carrier = "append"\nfreshness_bits = 8\nmac_bits = 24'
    instructions(folder, "4 bytes, `append`", small_node(folder, 4, append))
    instructions(folder, "The same at `-O2 -flto`", small_node(folder, 4, append), "-O2", "-flto")
    for name, tables in real.items():
        instructions(folder, f"{name}, `{usual(tables, tables.role.receives).carrier}`", tables)
    print("\n| On the model | Rotation | Revocation, 3 ECUs | All | With the HSM | Reset |\n|" + "---|" * 6)
    for name, tables in real.items():
        on_the_model(tables.vehicle, name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
