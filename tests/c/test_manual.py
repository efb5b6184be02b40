"""docs/microcontrollers.md, followed as a reader would follow it."""

import re
import sys
from pathlib import Path

import pytest

from tests.manual.pages import blocks, shell
from tests.support import ROOT

pytestmark = pytest.mark.c

PAGE = "microcontrollers.md"
GENERATE, LISTEN, SEND, OWN_PROGRAM, CORTEX_M, SHE = blocks(PAGE, "sh")


@pytest.fixture
def gearbox(tmp_path, monkeypatch, spawn):
    monkeypatch.chdir(tmp_path)
    shell(GENERATE)
    return spawn(*LISTEN.split()[1:]).expect("Listening")


def test_on_linux(gearbox):
    shell(SEND)
    gearbox.expect("0C100000#0102030405060708")

    Path("ecu.c").write_text(*blocks(PAGE, "c"))
    Path("CMakeLists.txt").write_text(*blocks(PAGE, "cmake"))
    shell(OWN_PROGRAM)
    gearbox.expect("0C100000#E02E")

    Path("master.hex").write_text("00" * 16)
    said = shell(SHE.replace("UID", "00" * 15).replace("VEHICLE", "truck")).stdout
    assert len(set(re.findall(r"M2 \w+", said))) == 2


def test_on_a_cortex_m(gearbox, spawn, request):
    for folder in ("examples", "tools"):
        Path(folder).symlink_to(ROOT / folder)
    build, run = CORTEX_M.splitlines()
    shell(build)
    board = spawn(*run.split()[1:], command=(sys.executable,))
    request.addfinalizer(board.stop)  # a kill would leave QEMU running
    gearbox.expect("0C100000#")
