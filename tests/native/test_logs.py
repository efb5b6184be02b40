"""`verify` gives the same answers, at the same lines, on both planes."""

import gzip
import random

import pytest

from tests.support import cli, message, write_vehicle

pytestmark = pytest.mark.usefixtures("native")

DBC = (
    message("Appended", 0x100)
    + message("Paired", 0x110, 8)
    + message("Watched", 0x120, 8)
    + message("InPython", 0x130, 12)
    + message("Plain", 0x140)
)
TOML = """messages.Appended = { secured = true }
messages.Paired = { secured = true, carrier = "companion" }
messages.Watched = { secured = true, carrier = "companion", mode = "observe" }
messages.InPython = { secured = true, carrier = "isotp" }
"""
LENGTHS = {0x100: 4, 0x110: 8, 0x120: 8, 0x130: 12, 0x140: 4, 0x555: 2}
UNUSUAL = [
    "",
    "# a remark",
    "DROPCOUNT: dropped 3 CAN frames",
    "({time}) can0 20000004#0004000000000000",
    "({time}) can0 100#R",
    "({time}) can0 00000100#0102",
    "({time}) can0 555#ab.cd",
    "({time})  can0  555   [2]  AB CD",
    "({time}) vcan7 555#ABCD T",
    "({time}) can0 555##3ABCD R",
    "(1e1) can0 555#",
]


@pytest.fixture
def drive(tmp_path):
    """The vehicle, and the lines of a secured log."""
    cli("provision", path := write_vehicle(tmp_path, TOML, DBC, 'key_service.node = "S"'))
    rng = random.Random(1)
    frames = (
        f"{can_id:03X}#{rng.randbytes(LENGTHS[can_id]).hex()}" for can_id in rng.choices([*LENGTHS], k=2500)
    )
    (tmp_path / "plain.log").write_text(
        "".join(f"({1 + n / 300:.6f}) can0 {f}\n" for n, f in enumerate(frames))
    )
    cli("protect", path, tmp_path / "plain.log", "-o", tmp_path / "secured.log")
    return path, (tmp_path / "secured.log").read_text().splitlines()


def on_both_planes(path, content, status, name="log.log"):
    log, answers = path.with_name(name), []
    log.write_bytes(content)
    for plane in ("python", "native"):
        output = path.with_name(f"{plane}.log")
        verify = ("verify", path, log, "--json", "--data-plane", plane)
        said = [cli(*verify, *more, status=status).output for more in ((), ("-o", output))]
        answers.append((said, output.exists() and output.read_text()))
    assert answers[0] == answers[1]
    return answers[1][0][0]


def test_a_clean_log_however_it_was_saved(drive):
    path, lines = drive
    clean = on_both_planes(path, "\n".join([*lines, ""]).encode(), 0)
    assert '"rejected": 0' in clean
    assert on_both_planes(path, "\r\n".join(lines).lower().encode("utf-8-sig"), 0) == clean
    assert on_both_planes(path, gzip.compress("\r".join(lines).encode()), 0, "log.log.gz") == clean


def test_a_log_with_forgeries_gaps_and_unusual_lines(drive):
    path, lines = drive
    rng = random.Random(2)
    for at in sorted(rng.sample(range(200, len(lines)), 150), reverse=True):
        line, time = lines[at], lines[at].split()[0].strip("()")
        forged = line[:-1] + ("0" if line[-1] != "0" else "1")
        lines[at : at + 1] = rng.choice(
            [[], [line, line], [forged], [line, rng.choice(UNUSUAL).format(time=time)]]
        )
    said = on_both_planes(path, "\n".join(lines).encode(), 1)
    assert all(reason in said for reason in ("bad_mac", "replay", "no_trailer", "log.log:"))


@pytest.mark.parametrize(
    "bad", ["(1.0) can0 100#123", "(1.0) can0 800#12", "(1.0) can0 555#" + "00" * 9, "junk"]
)
def test_a_bad_line_is_named(drive, bad):
    path, lines = drive
    assert "log.log:2001: " in on_both_planes(
        path, "\n".join([*lines[:2000], bad, *lines[2000:]]).encode(), 2
    )
