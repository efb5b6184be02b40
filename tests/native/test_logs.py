"""`verify` gives the same answers, at the same lines, on both planes."""

import gzip
import io
import random
from contextlib import suppress

import can
import pytest

from secoc_tools.recording.formats import asc, records
from secoc_tools.recording.formats.records import BadRecord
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "bad", ["(1.0) can0 100#123", "(1.0) can0 800#12", "(1.0) can0 555#" + "00" * 9, "junk"]
)
def test_a_bad_line_is_named(drive, bad):
    path, lines = drive
    assert "log.log:2001: " in on_both_planes(
        path, "\n".join([*lines[:2000], bad, *lines[2000:]]).encode(), 2
    )


def as_vector_log(path, lines, suffix, began_s=0):
    """By python-can, with every kind of frame and event between the secured ones."""
    (path.parent / "secured.log").write_text("\n".join(lines))
    others = [
        {"is_remote_frame": True, "dlc": 3},
        {"is_error_frame": True},
        {"is_fd": True, "data": bytes(range(20)), "bitrate_switch": True, "is_rx": False},
        {"is_fd": True, "data": b"ab", "error_state_indicator": True, "arbitration_id": 0xCF00400},
        {"data": b"", "arbitration_id": 0xA0, "is_extended_id": False, "channel": 11},
    ]
    with can.Logger(log := path.with_name(f"made{suffix}")) as writer:
        for number, each in enumerate(can.LogReader(path.parent / "secured.log")):
            each.timestamp += began_s + number * 1e-7
            writer(each)
            if number % 97 == 0:
                keys = {"arbitration_id": 0x555, "channel": 0} | others[number % len(others)]
                writer(can.Message(timestamp=each.timestamp, **keys))
                writer.log_event("a remark", each.timestamp)
    return log.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("began_s", [0, 1_790_000_000])
@pytest.mark.parametrize("suffix", [".asc", ".blf"])
def test_vectors_formats_with_a_forgery(drive, suffix, began_s, monkeypatch):
    path, lines = drive
    at = next(at for at in range(2000, 3000) if " 100#" in lines[at])
    lines.insert(at, lines[at][:-1] + ("0" if lines[at][-1] != "0" else "1"))
    content, in_python = as_vector_log(path, lines, suffix, began_s), []
    assert '"rejected": 1,' in on_both_planes(path, content, 1, f"log{suffix}")
    assert "cut off" in on_both_planes(path, content[: len(content) * 9 // 10], None, f"log{suffix}")
    checked = records.checked
    monkeypatch.setattr(records, "checked", lambda *record: in_python.append(record) or checked(*record))
    cli("verify", path, path.with_name(f"made{suffix}"), status=1)
    assert len(in_python) < len(lines) / 4


CANOE = """   9.000100 1  555             Rx   d 2 AB CD  Length = 130000 BitCount = 68 ID = 1365
   9.000200 1  Plain           Tx   d 4 01 02 03 04  Length = 130000 BitCount = 68 ID = 320
   9.000300 1  Plain           Rx   d 4 01 02 03 04
   9.000400 2  CF00400x        Rx   d F 01 02 03 04 05 06 07 08  Length = 1 BitCount = 2 ID = 217056256x
   9.000500 1  555             TxRq d 2 AB CD
   9.000600 CANFD   1 Rx        555  Named 1 0 9 12 00 01 02 03 04 05 06 07 08 09 0a 0b   102203  133   303000 e0006659 0 0
   9.000700 CANFD   1 Tx        555        0 0 2  2 ab cd   102203  133   200000 e0006659 0 0
   9.000800 CANFD   1 Rx        555        0 0 2  0   102203  133   10 e0006659 0 0
   9.000900 1  ErrorFrame Flags = 0xe CodeExt = 0x20a2 Code = 0x82 ID = 0 DLC = 0 Position = 5
   9.001000 1  Statistic: D 0 R 0 XD 0 XR 0 E 0 O 0 B 0.00%
""".splitlines()


@pytest.mark.parametrize("seed", range(3))
def test_damaged_lines_of_canoe_read_the_same(tmp_path, seed):
    cli("provision", path := write_vehicle(tmp_path, TOML, DBC, 'key_service.node = "S"'))
    rng, lines = random.Random(seed), CANOE * 2
    for _ in range(3000):
        line, at = (line := rng.choice(CANOE)), rng.randrange(len(line))
        line = line[:at] + rng.choice(["", "", *" 019Aax=.\t"]) + line[at + rng.randrange(2) :]
        with suppress(BadRecord):
            source = records.LogSource(None, lambda channel, name: 0x140 if name == "Plain" else None)
            list(asc.read(records.Lines(io.BytesIO(f"{line}\n".encode()), "utf-8"), source))
            lines.append(line)
    on_both_planes(path, "\r\n".join([*lines, ""]).encode(), 1, "log.asc")
