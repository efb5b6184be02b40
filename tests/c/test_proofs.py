"""CBMC on the parsers and on freshness. Each proof must also catch a planted bug."""

import subprocess

import pytest

from secoc_tools.firmware.folder import LIBRARY
from tests.c.build import HERE, fetched, planted
from tests.support import ROOT

pytestmark = pytest.mark.c

# The longest loop of each, and its bug.
PROOFS = {
    "bytes.c": (66, "while (left > 4U) {", "while (left > 8U) {"),
    "freshness.c": (3, "unused = low > window->last.low;", ""),
    "pdu.c": (9, "(length > layout->length)", "false"),
    "segments_in.c": (5, "length > node->tables->channels[channel].capacity", "false"),
    "store_change.c": (11, "if ((at > size) || (entries[at - 1U] > SECOC", "if ((entries[at - 1U] > SECOC"),
}


def prove(name, source):
    folders = [f"-I{each}" for each in (HERE / "everything", LIBRARY / "include", LIBRARY / "src")]
    proofs = ROOT / "proofs" / "c"
    files = [proofs / name, source, *([] if name == "bytes.c" else [proofs / "bytes_by_contract.c"])]
    command = [
        fetched("cbmc") / "cbmc",
        *folders,
        *files,
        "--unwind",
        str(PROOFS[name][0]),
        "--drop-unused-functions",
        "-D__CPROVER__",
    ]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    output = run.stdout
    assert "VERIFICATION" in output, output[-2000:] + run.stderr
    return [line for line in output.splitlines() if "FAIL" in line or "VERIFICATION" in line]


@pytest.mark.parametrize("name", PROOFS)
def test_it_holds(name):
    assert prove(name, LIBRARY / "src" / name) == ["VERIFICATION SUCCESSFUL"]


@pytest.mark.parametrize("name", PROOFS)
def test_it_catches_its_bug(tmp_path, name):
    assert prove(name, planted(tmp_path, name, *PROOFS[name][1:]))[-1] == "VERIFICATION FAILED"
