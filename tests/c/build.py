"""Compile the C library with a node's tables, and load it.

With SECOC_C_COVERAGE set to a folder, clang compiles it, and each process leaves its branch counts there.
"""

import atexit
import ctypes
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from secoc_tools.firmware.folder import LIBRARY, node_files

HERE = Path(__file__).parent
SOURCES = sorted((LIBRARY / "src").glob("*.c"))
WARNINGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Werror"]

COVERAGE = os.environ.get("SECOC_C_COVERAGE")
# With this and %c, the counts are mapped to their file. xdist kills a worker that takes 10 s to exit.
_COUNTING = ["-fprofile-instr-generate", "-fcoverage-mapping", "-mllvm", "-runtime-counter-relocation"]
COMPILER = ["clang", *_COUNTING] if COVERAGE else ["gcc"]
COMPILER += [*WARNINGS, "-fPIC", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]


def run(*command, **options):
    """Returns what it printed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


@cache
def fetched(name):
    return Path(run(HERE.parent.parent / "tools" / "fetch", name).strip())


def planted(folder, name, right, wrong):
    """A copy of one of the library's files, with a bug."""
    text = (LIBRARY / "src" / name).read_text()
    assert text.count(right) == 1
    (folder / name).write_text(text.replace(right, wrong))
    return folder / name


def mbedtls_aes(generated):
    """A compiler's arguments for its AES and the port's use of it."""
    sources = [fetched("mbedtls") / "library" / name for name in ("aes.c", "platform_util.c")]
    options = (
        "-DSECOC_MBEDTLS",
        '-DMBEDTLS_CONFIG_FILE="mbedtls_aes_only.h"',
        f"-I{fetched('mbedtls')}/include",
    )
    return [*options, f"-I{generated}/ports", generated / "ports" / "aes_mbedtls.c", *sources]


def load(tables, plant=None):
    """`plant` is a bug: a file's name, a text in it, and what replaces that."""
    return _load(tuple(node_files(tables).items()), plant)


@cache
def _load(files, plant):
    folder = _folder_with(files)
    objects = _objects(dict(files)["secoc_config.h"].partition("*/")[2])  # past the node's name
    sources = [folder / "secoc_node.c", HERE / "probe.c"]
    if plant:
        wrong = planted(folder, *plant)
        objects = [each for each in objects if each.stem != wrong.stem]
        sources += [wrong, "-w", "-I", LIBRARY / "src"]
    if COVERAGE:
        sources.append(
            f"-fprofile-instr-generate={os.devnull if plant else f'{COVERAGE}/{folder.name}%c.profraw'}"
        )
    run(
        *COMPILER,
        "-shared",
        "-I",
        folder,
        "-I",
        LIBRARY / "include",
        *sources,
        *objects,
        "-o",
        folder / "node.so",
    )
    return ctypes.CDLL(str(folder / "node.so"))


@cache
def _objects(config):
    folder = _folder_with([("secoc_config.h", config)])
    run(*COMPILER, "-c", "-I.", "-I", LIBRARY / "include", *SOURCES, cwd=folder)
    return sorted(folder.glob("*.o"))


def _folder_with(files):
    folder = Path(tempfile.mkdtemp(prefix="secoc-c-"))
    atexit.register(shutil.rmtree, folder)
    for name, text in files:
        (folder / name).write_text(text)
    return folder
