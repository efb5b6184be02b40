"""Each format of logs: what goes in comes out, and no frame is dropped, doubled or shifted in silence."""

import gzip
import struct
import sys
import zlib

import can
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dbc.errors import InputError
from dbc.frames import ERROR, EXTENDED, FD_LENGTHS, REMOTE, frame_text
from secoc.links.messages import to_frame
from secoc_tools.recording.formats.records import BUS_ERROR, LogSource
from secoc_tools.recording.logs import LogReader, log_writer
from tests.support import STATIC, cli, cli_json, write_vehicle

ids = st.integers(0, 0x7FF) | st.integers(EXTENDED, EXTENDED | 0x1FFF_FFFF)
fd_data = st.sampled_from(FD_LENGTHS).flatmap(lambda size: st.binary(min_size=size, max_size=size))
KINDS = {
    "classic": st.tuples(ids, st.binary(max_size=8), st.just(0)),
    "remote": st.tuples(ids.map(lambda can_id: can_id | REMOTE), st.integers(0, 8).map(bytes), st.just(0)),
    "fd": st.tuples(ids, fd_data, st.integers(4, 7)),
    "bus error": st.just((*BUS_ERROR, 0)),
    "error": st.tuples(st.integers(ERROR | 1, ERROR | 0x7F), st.binary(min_size=8, max_size=8), st.just(0)),
}
HOLDS = {
    ".log": set(KINDS),
    ".log.gz": set(KINDS),
    ".blf": set(KINDS),
    ".asc": KINDS.keys() - {"error"},
    ".trc": {"classic", "remote", "fd"},
    ".csv": KINDS.keys() - {"fd"},
}


@st.composite
def logs(draw, kinds, *, simple=False):
    microseconds, records = draw(st.sampled_from([0, 12_500_000, 1_772_442_900_123_456])), []
    for frame in draw(st.lists(st.one_of([KINDS[kind] for kind in sorted(kinds)]), min_size=1, max_size=12)):
        microseconds += draw(st.integers(0, 5_000_000))
        channel = "can0" if simple else draw(st.sampled_from(["can0", "can1", "can11"]))
        direction = "" if simple or frame[0] & ERROR else draw(st.sampled_from(["", "T"]))
        records.append((microseconds / 1e6, channel, *frame, direction))
    return records


def write(path, records):
    with log_writer(path, LogReader(path.with_name("source.log"))) as put:
        for record in records:
            put(*record)
    return path


def shown(records):
    return [
        f"{time:.6f} {channel} {frame_text(*frame)} {way}".strip() for time, channel, *frame, way in records
    ]


def read(folder, name, content, **source):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    reader = LogReader(folder / name, LogSource(**source))
    return shown(reader) + ["cut off"] * bool(reader.cut_off)


shares_a_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.parametrize("suffix", HOLDS)
@shares_a_folder
@given(st.data())
def test_random_frames_of_every_kind_that_it_holds_come_back(tmp_path, suffix, data):
    records = data.draw(logs(HOLDS[suffix], simple=suffix == ".csv"))
    reader = LogReader(write(tmp_path / f"x{suffix}", records))
    assert shown(reader) == shown(records)
    assert not reader.cut_off


@pytest.mark.parametrize("suffix", HOLDS)
@shares_a_folder
@given(records=logs(KINDS))
def test_any_others_come_back_too_or_are_refused_by_name(tmp_path, suffix, records):
    if suffix == ".csv":  # which has no channel
        records = [(time, "can0", *rest) for time, _, *rest in records]
    try:
        assert shown(LogReader(write(tmp_path / f"x{suffix}", records))) == shown(records)
    except InputError as error:
        assert f"x{suffix}: this format would " in str(error)


@pytest.mark.parametrize("suffix", [".log", ".asc", ".blf", ".trc", ".csv"])
@shares_a_folder
@given(records=logs({"classic"}, simple=True))
def test_python_can_reads_the_same(tmp_path, suffix, records):
    messages = list(can.LogReader(write(tmp_path / f"x{suffix}", records)))
    assert [to_frame(message) for message in messages] == [record[2:5] for record in records]
    gaps = [message.timestamp - messages[0].timestamp for message in messages]
    assert gaps == pytest.approx([record[0] - records[0][0] for record in records], abs=2e-6)


@pytest.mark.parametrize("suffix", [".log", ".asc", ".blf", ".trc", ".csv"])
@shares_a_folder
@given(records=logs({"classic"}, simple=True))
def test_what_python_can_writes_is_read(tmp_path, suffix, records):
    with can.Logger(path := tmp_path / f"x{suffix}") as logger:
        for time, _, can_id, data, _, _ in records:
            extended = bool(can_id & EXTENDED)
            logger(can.Message(time, can_id & ~EXTENDED, extended, data=data, channel=0))
    assert [record[2:5] for record in LogReader(path)] == [record[2:5] for record in records]


SCREENS = {
    " (1772442900.100000)  can0  123   [2]  01 02": "1772442900.100000 can0 123#0102",
    " (2026-03-02 09:15:00.100000)  can0  00000123   [0] ": "1772442900.100000 can0 00000123#",
    "  can0  123   [2]  41 42                     'AB'": "0.000000 can0 123#4142",
    "  can0  123   [3]  remote request": "0.000000 can0 123#R3",
    "  can0  123  [02]  01 02": "0.000000 can0 123##10102",
    "  can0  TX - E  123  [01]  01": "0.000000 can0 123##201 T",
    "  can0  RX - -  123   {C}  01 02 03 04 05 06 07 08": "0.000000 can0 123#0102030405060708 R",
    "  can0  20000004   [8]  00 04 00 00 00 00 00 00   ERRORFRAME\n\tcontroller-problem{rx-error-warning}": "0.000000 can0 20000004#0004000000000000",
    "  \x1b[31mcan0\x1b[0m  123   [1]  01": "0.000000 can0 123#01",
}


@pytest.mark.parametrize(("line", "record"), SCREENS.items())
def test_candumps_screen(tmp_path, line, record):
    assert read(tmp_path, "x.txt", line + "\n") == [record]


@pytest.mark.parametrize("name", ["drive.log.1", "drive.log.2.gz", "DRIVE.LOG-20260302", "drive.1"])
def test_rotated_names(tmp_path, name):
    text = b"(1.0) can0 123#01\n"
    assert read(tmp_path, name, gzip.compress(text) if name.endswith("gz") else text) == [
        "1.000000 can0 123#01"
    ]


ASC = {
    "-0.5 1 123 Rx d 1 01": "-0.500000 can0 123#01",
    "0,5 2 123x TX D 1 01  Length = 0 BitCount = 0 ID = 291x": "0.500000 can1 00000123#01 T",
    "1.0 1 Door Rx d 1 01": "1.000000 can0 100#01",
    "1.0 1 EEC1 Rx d 0": "1.000000 can0 200#",
    "1.0 1 A1 Rx d 0": "1.000000 can0 0A1#",
    "1.0 1 FACE Rx d 1 01 Length = 1 ID = 7": "1.000000 can0 007#01",
    "1.0 1 123 Rx r": "1.000000 can0 123#R",
    "1.0 1 123 Rx d F 01 02 03 04 05 06 07 08": "1.000000 can0 123#0102030405060708",
    "1.0 1 ErrorFrame ECC: 10100010": "1.000000 can0 20000080#0000000000000000",
    "base dec\n1.0 1 291 Rx d 2 1 255": "1.000000 can0 123#01FF",
    "1.0 CANFD 1 Rx 123 Door 1 0 1 1 01 0 0 3000 0 0 0 0 0": "1.000000 can0 123##101",
    "1.0 CANFD 1 Rx 123 0 0 1 1 01 0 0 200000 0 0 0 0 0": "1.000000 can0 123#01",
    "1.0 CANFD 1 Rx 123 0 0 2 0 0 0 10 0 0 0 0 0": "1.000000 can0 123#R2",
    "1.0 CANFD 1 Rx 123 0 0 0 0 0 0 1000 0 0 0 0 0": "1.000000 can0 123##0",
    "1.0 CANFD 1 TxRq 123 0 0 0 0\n2.0 CANFD 1 Tx 123 0 0 0 0": "2.000000 can0 123##0 T",
    "base hex timestamps relative\n1.0 1 Statistic: D 0 R 0\n0.5 1 123 Rx d 0": "1.500000 can0 123#",
    "0.1 CAN 1 Status:chip status error active\n0.2 SV: 1 0 1 ::x = 1\n1.0 1 123 Rx d 0": "1.000000 can0 123#",
}


@pytest.mark.parametrize(("lines", "record"), ASC.items())
def test_asc(tmp_path, lines, record):
    assert read(
        tmp_path, "x.asc", lines + "\n", id_named=lambda _, name: {"Door": 0x100, "EEC1": 0x200}.get(name)
    ) == [record]


TRC = {
    "1) 1500 0123 1 01\n2) 1600 FFFFFFFF 4 00 00 00 08": "1.500000 can0 123#01",
    ";$FILEVERSION=1.1\n1) 1500.0 Tx 0123 2 RTR\n2) 1600.0 Warng FFFFFFFF 4 00 00 00 04": "1.500000 can0 123#R2 T",
    ";$FILEVERSION=1.2\n;$STARTTIME=25570,5\n1) 1500.0 2 Rx 00000123 1 01": "129601.500000 can1 00000123#01",
    ";$FILEVERSION=1.3\n1) 1500.0 1 Rx 0123 - 1 01": "1.500000 can0 123#01",
    ";$FILEVERSION=2.0\n;$COLUMNS=N,O,T,I,d,l,D\n1 1500 FE 0123 Rx 1 01\n2 1600 ST Rx 00 00 00 08": "1.500000 can0 123##201",
    ";$FILEVERSION=2.1\n;$COLUMNS=N,O,T,B,I,d,R,L,D\n1 1500 ER 1 - Rx - 5 04 00 02 00 00": "1.500000 can0 20000080#0000000000000000",
}


@pytest.mark.parametrize(("lines", "record"), TRC.items())
def test_trc(tmp_path, lines, record):
    assert read(tmp_path, "x.trc", lines + "\n") == [record]


@pytest.mark.parametrize(
    "text",
    [
        "Time Stamp,ID,Extended,Dir,Bus,LEN,D1,D2,D3,D4,D5,D6,D7,D8\n1500000,00000123,false,Rx,0,2,01,0A,\n",
        "My drive\n\nTime Stamp;ID;Extended;Bus;LEN;D1;D2\n1500000;123;FALSE;0;2;1;0A\n;;;\n",
        "D2,D1,LEN,Bus,Extended,ID,Time Stamp\n0A,01,2.0,0,false,123,1500000\n",
        "sep=;\ntimestamp;arbitration_id;extended;remote;error;dlc;data\n1,5;0x123;0;0;0;2;AQo=\n",
    ],
)
def test_tables(tmp_path, text):
    assert read(tmp_path, "x.csv", text) == ["1.500000 can0 123#010A"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("x.log", "can0 123 [2] 01\n", "x.log:1: it has less data than its length"),
        ("x.log", "can0 123 [1] 01 02\n", "more data"),
        ("x.log", "(000.2) can0 123 [0]\n(000.1) can0 123 [0]\n", "x.log:2: its time goes back.*-td"),
        ("x.log", "(soon) can0 123#\n", "the time 'soon' is no number"),
        ("x.log.gz", "plain\n", "not gzipped"),
        ("x.asc", "1.0 1 Nobody Rx d 0\n", "'Nobody' is no id"),
        ("x.asc", "1.0 1 123 Rx d 2 01 ZZ\n", "the data byte 'ZZ' is no hex number"),
        ("x.asc", "1.0 1 123 Zx d 0\n", "neither Rx nor Tx"),
        ("x.asc", "1.O 1 123 Rx d 0\n", "the time '1.o' is no number"),
        ("x.asc", "1.0 1 900 Rx d 0\n", "does not fit 11 bits"),
        ("x.trc", "1) 1.0 0123 2 01\n2) 2.0 0123 0\n", "x.trc:1: it has less data"),
        ("x.trc", ";$FILEVERSION=2.1\n1 1.0 DT 1 0123 Rx - 0\n", "COLUMNS"),
        ("x.trc", ";$COLUMNS=N,O,D,I,L\n1 1.0 00\n", "COLUMNS"),
        ("x.trc", "1) 1.0 0123 9 01 02 03 04 05 06 07 08 09\n", "more data"),
        ("x.csv", "a,b\n1,2\n", "SavvyCAN"),
        ("x.csv", "Time Stamp;ID;Extended;Bus;LEN;D1\n1;1,00E+05;false;0;0\n", "x.csv:2: the id '1,00E"),
        ("x.blf", "junk\n", "does not begin as a BLF"),
        ("x.xyz", "junk\n", "names no format"),
    ],
)
def test_an_error_names_its_cause(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, text)


DRIVE = [(n / 10, "can0", 0x123, n.to_bytes(8), 0, "") for n in range(6)]


@pytest.mark.parametrize("suffix", [".asc", ".blf", ".trc", ".log.gz"])
def test_a_log_that_is_cut_anywhere_says_so_and_gives_only_whole_frames(tmp_path, suffix):
    whole = write(tmp_path / f"whole{suffix}", DRIVE).read_bytes()
    for size in range(len(whole.rstrip(b"\0\r\n")) - 8):
        try:
            *frames, last = read(tmp_path, f"x{suffix}", whole[:size])
        except InputError:
            continue
        at_a_lines_end = suffix == ".trc" and whole[:size].strip().splitlines()[-1] in whole.splitlines()
        assert frames == shown(DRIVE)[: len(frames)]
        assert last == "cut off" or at_a_lines_end


def test_a_blf_that_was_never_closed_is_cut_off(tmp_path):
    whole = write(tmp_path / "whole.blf", DRIVE).read_bytes()
    assert read(tmp_path, "x.blf", whole[:16] + struct.pack("<Q", 144) + whole[24:]) == [
        *shown(DRIVE),
        "cut off",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(bytes(20 << 20), "larger than the limit"), (b"LOBJ" + struct.pack("<HHLL", 32, 1, 0, 1), "damaged")],
    ids=["bomb", "endless object"],
)
def test_a_blf_block_is_bounded(tmp_path, content, cause):
    packed = zlib.compress(content)
    block = b"LOBJ" + struct.pack("<HHLLH6xL4x", 16, 1, 32 + len(packed), 10, 2, 1) + packed
    with pytest.raises(InputError, match=cause):
        read(tmp_path, "x.blf", write(tmp_path / "whole.blf", DRIVE).read_bytes()[:144] + block)


def test_a_request_in_a_blf_is_no_frame(tmp_path):
    with can.BLFWriter(tmp_path / "plain.blf", compression_level=0) as logger:
        for data in (b"request", b"sent"):
            logger(can.Message(arbitration_id=0x123, is_extended_id=False, data=data, channel=0, is_rx=False))
    content = bytearray((tmp_path / "plain.blf").read_bytes())
    content[content.index(b"request") - 6] = 2
    assert read(tmp_path, "x.blf", bytes(content)) == ["0.000000 can0 123#73656E74 T"]


def test_a_long_blf_reaches_across_its_blocks(tmp_path):
    records = [(n / 10, "can0", n % 0x7FF, bytes(n % 9), 0, "") for n in range(6000)]
    assert list(LogReader(write(tmp_path / "x.blf", records))) == records


@pytest.fixture
def secured(tmp_path):
    """A vehicle whose Door has a companion, and three PDUs of it."""
    path = write_vehicle(tmp_path, STATIC + 'messages.Door = { data_id = 1, carrier = "companion" }')
    cli("provision", path)
    plain = "".join(f"({n}.0) can0 100#0{n}020304\n" for n in range(3))
    return path, cli("protect", path, "--stored-keys", "-", "-o", "-", stdin=plain).stdout.splitlines(
        keepends=True
    )


def verified(path, lines, status=0):
    path.with_name("s.log").write_text("".join(lines))
    report = cli_json("verify", path, path.with_name("s.log"), status=status)
    return report["verified"], report["rejected"], report["unfinished"]


def test_a_log_that_is_cut_between_a_payload_and_its_companion_is_no_forgery(secured):
    path, lines = secured
    assert verified(path, lines[:-1]) == verified(path, lines[1:]) == (2, 0, 1)
    assert verified(path, [*lines[:-1], "(2.1) can0 555#\n"], status=1) == (2, 1, 0)


def test_frames_that_the_logger_has_dropped_are_mentioned(secured):
    path, lines = secured
    lines.insert(2, "DROPCOUNT: dropped 3 CAN frames on 'can0' socket (total drops 3)\n")
    assert "has dropped 3 frames" in cli("verify", path, "-", stdin="".join(lines)).stderr


MF4 = """
import can, sys
with can.Logger(sys.argv[2]) as logger:
    for message in can.LogReader(sys.argv[1]):
        logger(message)
"""


@pytest.mark.slow
def test_mf4_with_its_extra(secured, tmp_path, spawn, monkeypatch):
    path, lines = secured
    (tmp_path / "s.log").write_text("".join(lines))
    assert spawn(tmp_path / "s.log", tmp_path / "s.mf4", command=(sys.executable, "-c", MF4)).wait() == 0
    assert (
        "3 verified, 0 rejected" in cli("verify", path, tmp_path / "s.mf4", "-o", tmp_path / "p.log").stdout
    )
    assert (tmp_path / "p.log").read_text().count(" can0 ") == 3
    monkeypatch.setitem(sys.modules, "asammdf", None)
    assert "[mf4]" in cli("verify", path, tmp_path / "s.mf4", status=2).stderr
