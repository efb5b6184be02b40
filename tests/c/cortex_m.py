"""What a node takes on a Cortex-M4, by gcc at -Os: code, tables, RAM and stack."""

import re
from functools import cache
from typing import NamedTuple

from secoc_tools.firmware.folder import write_folder
from tests.c.build import WARNINGS, run

GCC = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-Os", "-ffunction-sections", "-fdata-sections"]
CALLS = [
    "start",
    "poll",
    "receive",
    "send",
    "send_frame",
    "sleep",
    "wake",
    "status",
    "count",
    "message_state",
]
CALLS += ["allow_erases", "note_controller"]


class Size(NamedTuple):
    code_bytes: int  # with what it takes from the compiler's and the C library
    table_bytes: int
    ram_bytes: int
    stack_bytes: int  # on the deepest path, without the port's functions


def measure(tables, folder):
    write_folder(tables, folder)
    (folder / "memory.c").write_text('#include "secoc_node.h"\nsecoc_memory memory;\n')
    sources = [*sorted(folder.glob("src/*.c")), "secoc_node.c", "memory.c"]
    run(
        *GCC,
        *WARNINGS,
        "-ffreestanding",
        "-fcallgraph-info=su",
        "-I.",
        "-Iinclude",
        "-c",
        *sources,
        cwd=folder,
    )
    kept = [f"-Wl,-u,{name}" for name in ("memory", *(f"secoc_{call}" for call in CALLS))]
    linking = "-Wl,--gc-sections,-e,secoc_start", "--specs=nano.specs", "-nostartfiles"
    run(*GCC, *linking, *kept, *sorted(folder.glob("*.o")), "-o", folder / "node.elf")
    flash, data = map(int, run("arm-none-eabi-size", folder / "node.elf").splitlines()[1].split()[:2])
    # The summary would count the linker's padding too.
    ram = int(re.search(r"^\.bss +(\d+)", run("arm-none-eabi-size", "-A", folder / "node.elf"), re.M)[1])
    assert data == 0
    sections = re.findall(
        r"^\.rodata\.(\w+) +(\d+)", run("arm-none-eabi-size", "-A", folder / "secoc_node.o"), re.M
    )
    table_bytes = sum(int(size) for name, size in sections if not name.startswith("secoc_"))
    return Size(flash - table_bytes, table_bytes, ram, deepest(folder)[0])


def deepest(folder):
    """The bytes and the functions. Recursion would make this fail."""
    graph = "".join(path.read_text() for path in folder.glob("*.ci"))
    frames = re.findall(r'title: "([^"]+)" label: "[^"]*?(\d+) bytes \((\w+)', graph)
    assert {kind for *_, kind in frames} == {"static"}
    sizes = {name: int(size) for name, size, _ in frames}
    calls = re.findall(r'sourcename: "([^"]+)" targetname: "([^"]+)"', graph)

    @cache
    def below(function):
        size, path = max((below(callee) for caller, callee in calls if caller == function), default=(0, ()))
        return size + sizes.get(function, 0), (function, *path)

    return max(below(f"secoc_{call}") for call in CALLS)
