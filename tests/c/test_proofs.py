"""CBMC on the parsers and on freshness. Each proof must also catch a planted bug."""

import subprocess

import pytest

from secoc_tools.firmware.folder import LIBRARY
from tests.c.build import HERE, fetched, planted
from tests.support import ROOT

pytestmark = pytest.mark.c

# The longest loop of each, and its bug.
PROOFS = {
    "freshness.c": (3, "unused = low > window->last.low;", ""),
    "pdu.c": (9, "(length > layout->length)", "false"),
    "segments_in.c": (65, "length > node->tables->channels[channel].capacity", "false"),
    "store_change.c": (11, "if ((at > size) || (entries[at - 1U] > SECOC", "if ((entries[at - 1U] > SECOC"),
}


def prove(name, source):
    folders = [f"-I{each}" for each in (HERE / "everything", LIBRARY / "include", LIBRARY / "src")]
    files = ROOT / "proofs" / "c" / name, source, LIBRARY / "src" / "bytes.c"
    command = [
        fetched("cbmc") / "cbmc",
        *folders,
        *files,
        "--unwind",
        str(PROOFS[name][0]),
        "--drop-unused-functions",
    ]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    return [line for line in output.splitlines() if "FAIL" in line or "VERIFICATION" in line]


@pytest.mark.parametrize("name", PROOFS)
def test_it_holds(name):
    assert prove(name, LIBRARY / "src" / name) == ["VERIFICATION SUCCESSFUL"]


@pytest.mark.parametrize("name", PROOFS)
def test_it_catches_its_bug(tmp_path, name):
    assert prove(name, planted(tmp_path, name, *PROOFS[name][1:]))[-1] == "VERIFICATION FAILED"
