import json
import re
from collections import defaultdict

import can
import cantools
import pytest

from dbc.config.load import load_vehicle
from dbc.frames import frame_text, padded, parse_frame
from dbc.layout import Layout
from secoc.core.pdu import Codec
from tests.rig import key
from tests.support import KEY, STATIC, cli, cli_json, message, write_vehicle

DOOR = STATIC + '[buses.pt.messages.Door]\ndata_id = 0x0107\ncarrier = "append"\n'
PLAIN = "(1.000000) can0 100#01020304\n(1.500000) can0 12345678#AA\n(2.000000) can0 100#05060708\n"


def lines(frames):
    return "".join(f"({1 + n / 100:.6f}) can0 {frame}\n" for n, frame in enumerate(frames))


def counts(report):
    return report["verified"], report["rejected"], report["unsecured"]


@pytest.fixture
def door(tmp_path):
    """Runs a command on a one-message vehicle, with its key from a file."""
    (tmp_path / "k.hex").write_text(KEY.hex())
    path = write_vehicle(tmp_path, DOOR)
    return lambda command, *rest, **options: cli(
        command, path, *rest, "--key", f"k={tmp_path / 'k.hex'}", **options
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [(), *(pytest.param((each,), marks=pytest.mark.slow) for each in ("--static", "--fd"))]
)
def test_the_rav4_drive(corpus, tmp_path, options):
    plain, secured = corpus / "logs" / "rav4-powertrain-60s.log", tmp_path / "secured.log"
    cli("plan", corpus / "dbc" / "toyota_new_mc_pt_generated.dbc", "--log", plain, "-o", tmp_path, *options)
    path = tmp_path / "vehicle.toml"
    path.write_text(path.read_text().replace("rotate_after_s = 3600", "rotate_after_s = 10"))
    cli("provision", path)
    stores = {file: file.read_bytes() for file in tmp_path.glob("keys/*/*")}
    cli("protect", path, plain, "-o", secured, "--stored-keys")
    assert counts(cli_json("verify", path, secured, "-o", tmp_path / "back.log")) == (38_983, 0, 14_817)
    assert (tmp_path / "back.log").read_text() == plain.read_text()
    assert stores == {file: file.read_bytes() for file in tmp_path.glob("keys/*/*")}
    text = secured.read_text()
    if options != ("--static",):
        runs = {line.split("#")[1] for line in text.splitlines() if " 010#5" in line}  # by their beacons
        assert len(runs) >= 6
    secured.write_text(text * 2)
    assert counts(cli_json("verify", path, secured, status=1)) == (38_983, 38_983, 2 * 14_817)
    rows = text.splitlines()
    targets = [n for n, row in enumerate(rows) if " 260#" in row][::100]
    for n in targets:
        rows[n] = rows[n][:-1] + f"{int(rows[n][-1], 16) ^ 1:X}"
    secured.write_text("\n".join(rows) + "\n")
    assert counts(cli_json("verify", path, secured, status=1)) == (
        38_983 - len(targets),
        len(targets),
        14_817,
    )


def test_the_j1939_log(corpus, tmp_path):
    plain = corpus / "logs" / "j1939-idle.log"
    cli("plan", corpus / "dbc" / "j1939-demo.dbc", "--log", plain, "-o", tmp_path)
    cli("provision", tmp_path)
    cli("protect", tmp_path, plain, "-o", tmp_path / "s.log")
    assert counts(cli_json("verify", tmp_path, tmp_path / "s.log", "-o", tmp_path / "p.log")) == (
        3868,
        0,
        11_132,
    )
    assert (tmp_path / "p.log").read_text() == plain.read_text()


def test_toyota_scenarios(corpus, tmp_path):
    vectors, scenarios = json.loads((corpus / "vectors" / "toyota.json").read_text()), defaultdict(list)
    for frame in vectors["frames"]:
        scenarios[frame["scenario"]].append(frame)
    names = "GAS_PEDAL STEERING_LTA_2 PCM_CRUISE_3 ACC_CONTROL_2 PCM_CRUISE_4 PRE_COLLISION STEERING_LKA PRE_COLLISION_2"
    toml = 'profile = "toyota"\nkey = "k"\n' + "".join(
        f"[buses.pt.messages.{name}]\n" for name in names.split()
    )
    path = write_vehicle(tmp_path, toml, (corpus / "dbc" / "toyota_secoc_pt.dbc").read_text())
    (tmp_path / "k").write_text(vectors["key"])
    assert len(scenarios) == 6
    for name, frames in scenarios.items():
        log = lines(f"{frame['can_id']:03X}#{frame['frame'].upper()}" for frame in frames)
        reused, data = 4 * (name == "msg_counter_wrap"), sum(frame["kind"] == "data" for frame in frames)
        result = cli(
            "verify", path, "-", "--json", "--key", f"k={tmp_path}/k", stdin=log, status=int(bool(reused))
        )
        assert counts(json.loads(result.stdout)) == (data - reused, reused, 0)
        if name in ("spec_sender", "all_ids"):
            blank = "".join(line[:-7] + "0000000\n" for line in log.splitlines())
            assert cli("protect", path, "-", "-o", "-", "--key", f"k={tmp_path}/k", stdin=blank).stdout == log
    alone = cli(
        "protect", path, "-", "-o", "-", "--key", f"k={tmp_path}/k", stdin=lines(["2E4#F17031E400000000"])
    )
    assert alone.stdout.split()[2::3] == ["00F#0001000015E30AAD", "2E4#F17031E4579C7C66"]


def truck_log(truck):
    messages = [m for bus in load_vehicle(truck).buses.values() for m in bus.messages.values()] * 3
    rows = (
        (m.bus, m.id, bytes((n + i) % 3 for i in range(padded(m.length))), 5 * (m.length > 8))
        for n, m in enumerate(messages)
    )
    rows = [(bus, i, data[:40].ljust(len(data), b"\0"), flags) for bus, i, data, flags in rows]
    return "".join(f"({1 + n / 10:.6f}) {bus} {frame_text(*frame)}\n" for n, (bus, *frame) in enumerate(rows))


def test_the_truck_round_trips_and_its_exported_dbcs_decode_it(truck):
    plain, vehicle = truck_log(truck), load_vehicle(truck)
    secured = cli("protect", truck, "-", "-o", "-", stdin=plain).stdout
    back = cli("verify", truck, "-", "-o", "-", stdin=secured).stdout
    assert back.splitlines() == plain.splitlines()
    cli("export-dbc", truck, "-o", truck.parent / "exported")
    exported = {
        name: cantools.database.load_file(truck.parent / "exported" / f"{name}.dbc", strict=True)
        for name in vehicle.buses
    }
    originals = {tuple(row.split()[:2]): parse_frame(row.split()[2]) for row in plain.splitlines()}
    compared = 0
    for stamp, bus, text in map(str.split, secured.splitlines()):
        can_id, data, _ = parse_frame(text)
        found = exported[bus].get_message_by_frame_id(can_id & 0x1FFFFFFF)
        source = vehicle.buses[bus].messages.get(found.name)
        if source and getattr(source, "carrier", "") != "isotp":
            compared += 1
            assert source.definition.decode(originals[stamp, bus][1]).items() <= found.decode(data).items()
    assert compared == 3 * 20
    assert "source DBC" in cli("export-dbc", truck, "-o", truck.parent, status=2).stderr


def test_a_recording_is_read_from_its_middle_and_explained(truck):
    drive = "".join(f"({1 + n / 10}) chassis 080#0{n % 10}020304\n" for n in range(40))
    secured = cli("protect", truck, "-", "-o", "-", stdin=drive).stdout.splitlines(keepends=True)
    (log := truck.with_name("s.log")).write_text("".join(row for row in secured if row >= "(2.5"))
    assert cli_json("verify", truck, log)["verified"] == 25
    line = max(n for n, row in enumerate(log.read_text().splitlines(), 1) if " 080#" in row)
    assert cli_json("explain", truck, "--log", log, "--line", line)["candidates"][0]["period"] > 3


def test_replayed_beacons_neither_end_a_recordings_run_nor_reopen_it(truck):
    drive = "".join(f"({1 + n}) chassis 080#0{n}020304\n" for n in range(4))
    *old, live = (cli("protect", truck, "-", "-o", "-", stdin=drive).stdout.splitlines() for _ in range(5))
    beacons = [row for rows in old for row in rows if "chassis 010#5" in row or "chassis 010#6" in row]
    middle = [n for n, row in enumerate(live) if " 080#" in row][1] + 1
    rows = [*live[:middle], *beacons, *live[middle:], live[middle - 1]]
    truck.with_name("s.log").write_text("\n".join(rows) + "\n")
    report = cli_json("verify", truck, truck.with_name("s.log"), status=1)
    assert report["verified"] == 4
    assert report["rejected"] == 1


def test_without_its_time_a_log_gives_no_key_and_explain_says_so(truck):
    secured = cli("protect", truck, "-", "-o", "-", stdin=truck_log(truck)).stdout.splitlines(keepends=True)
    (log := truck.with_name("s.log")).write_text("".join(secured))
    line = next(n for n, row in enumerate(secured, 1) if " 080#" in row)
    assert cli_json("explain", truck, "--log", log, "--line", line)["candidates"][0]["counter"] == 1
    log.write_text("".join(row for row in secured if not row.startswith("(0.")))
    assert list(cli_json("verify", truck, log, status=1)["reasons"]) == ["no_key"]
    assert "run; give a --log" in cli("explain", truck, secured[line - 1].split()[2], status=1).stdout


@pytest.mark.parametrize("suffix", [".log", ".log.gz", ".asc", ".blf", ".csv", ".trc"])
def test_log_formats(door, tmp_path, suffix):
    door("protect", "-", "-o", tmp_path / f"s{suffix}", stdin=PLAIN)
    assert [m.data[:4].hex() for m in can.LogReader(tmp_path / f"s{suffix}")] == [
        "01020304",
        "aa",
        "05060708",
    ]
    assert door("verify", tmp_path / f"s{suffix}", "-o", "-").stdout.split()[2::3] == PLAIN.split()[2::3]


def test_csv_as_a_spreadsheet_saves_it(door, tmp_path):
    door("protect", "-", "-o", path := tmp_path / "s.csv", stdin=PLAIN)
    rows = [[*reversed(line.split(",")), "note"] for line in path.read_text().splitlines()]
    path.write_text("\ufeff" + "".join("; ".join(f'"{cell}"' for cell in row) + "\r\n;;\r\n" for row in rows))
    assert door("verify", path, "-o", "-").stdout == PLAIN


def test_logs_and_keys_as_people_save_them(door, tmp_path):
    clean = door("protect", "-", "-o", "-", stdin=PLAIN).stdout
    (tmp_path / "k.hex").write_bytes(b"\xef\xbb\xbf 0x" + KEY.hex(" ").upper().encode() + b"\r\n\r\n")
    loose = "\ufeff" + PLAIN.lower().replace("\n", " R \r\n\r\n").replace(" can0", "\t can0")
    assert door("protect", "-", "-o", "-", stdin=loose.encode()).stdout == clean.replace("\n", " R\n")


@pytest.mark.parametrize(
    "bad",
    [
        "(2.0) can0 100#012",
        "(2.0) can0 100#01",
        "(nan) can0 100#01",
        "can0 100 [1] 01",
        "(2) can0 900#",
        "(2) c 100#" + "00" * 9,
        "x" * 200_000,
    ],
    ids=range(7),
)
def test_a_bad_line_is_named_and_the_old_output_kept(door, tmp_path, bad):
    (tmp_path / "in.log").write_text(f"{PLAIN}\n{bad}\n{PLAIN}")
    (tmp_path / "out.log").write_text("precious")
    assert "in.log:5: " in door("protect", tmp_path / "in.log", "-o", tmp_path / "out.log", status=2).stderr
    assert (tmp_path / "out.log").read_text() == "precious"
    assert not list(tmp_path.glob(".new*"))


def test_a_cut_off_log_is_used_up_to_the_cut(door, tmp_path):
    result = door("protect", "-", "-o", "-", stdin=PLAIN + "(3.000000) can0 100#010", status=2)
    assert "<stdin>:4: the log is cut off" in result.stderr
    assert len(result.stdout.splitlines()) == 3


def test_unusable_logs_and_keys(door, tmp_path):
    for name, content in (
        ("empty.log", b""),
        ("binary.log", bytes(range(256))),
        ("x.blf", b"junk"),
        ("x.asc", b"junk\n"),
        ("x.xyz", b"?"),
    ):
        (tmp_path / name).write_bytes(content)
        assert name in door("verify", tmp_path / name, status=2).stderr
    assert "missing.log" in door("verify", tmp_path / "missing.log", status=2).stderr
    assert KEY.hex() not in door("verify", "-", "--key", f"k={KEY.hex()}", status=2).output
    (tmp_path / "k.hex").write_text(KEY.hex()[:-1])
    error = door("verify", "-", status=2).stderr
    assert "31 hex digits" in error
    assert KEY.hex()[:8] not in error


def test_a_pdu_longer_than_any_frame(tmp_path):
    path = write_vehicle(tmp_path, DOOR.replace("append", "isotp"), message(length=300))
    cli("provision", path)
    plain = lines(["100##1" + "AB" * 300])
    assert (
        cli(
            "verify",
            path,
            "-",
            "-o",
            "-",
            stdin=cli("protect", path, "--stored-keys", "-", "-o", "-", stdin=plain).stdout,
        ).stdout
        == plain
    )


@pytest.mark.parametrize(
    ("revoked", "refused"), [("A", {"Door", "Long"}), ("B", {"Long"}), ("C", {"Horn"}), ("D", set())]
)
def test_a_revoked_node_stops_only_the_messages_that_need_it(tmp_path, revoked, refused):
    dbc = message(receivers="B,D") + message("Horn", 0x101, 4, "C", "B,D") + message("Long", 0x102, 8)
    toml = 'secured = true\n[buses.pt.messages.Long]\ncarrier = "isotp"\n'
    path, secured = write_vehicle(tmp_path, toml, dbc, 'key_service.node = "D"'), tmp_path / "secured.log"
    cli("provision", path)
    cli("keys", "revoke", path, revoked)
    cli("provision", path)
    for name, sent in {"Door": "100#01020304", "Horn": "101#01020304", "Long": "102#" + "11" * 8}.items():
        status = 2 if name in refused else 0
        result = cli("protect", path, "-", "-o", secured, stdin=lines([sent, sent]), status=status)
        if name in refused:
            assert f":1: {name} needs {revoked}, which is revoked" in result.output
        else:
            assert counts(cli_json("verify", path, secured)) == (2, 0, 0)


def test_a_plugged_in_timestamp_scheme(door, tmp_path, plugins):
    write_vehicle(tmp_path, DOOR.replace("autosar-1", "timestamp"))
    secured = door("protect", "-", "-o", "-", stdin=PLAIN).stdout
    assert door("verify", "-", "-o", "-", stdin=secured).stdout == PLAIN
    first = secured.splitlines(keepends=True)[0]
    for log, expected in ((first * 2, (1, 1, 0)), (first.replace("(1.0", "(1.2"), (0, 1, 0))):
        assert counts(json.loads(door("verify", "-", "--json", stdin=log, status=1).stdout)) == expected


@pytest.mark.parametrize(
    ("data_id", "full_bits", "counter", "cause"),
    [
        (0x100, 64, 5, "CAN id as data id"),
        (0x0701, 64, 5, "byte order"),
        (0x0042, 64, 5, "data_id = 66"),
        (0x0107, 32, 5, "width of 32 bits"),
        (0x0107, 64, 1_000_005, "at 1000005 .*far ahead"),
    ],
)
def test_explain_names_the_mistake(door, data_id, full_bits, counter, cause):
    frame = b"".join(Codec(Layout(data_id, 4, 24, 8, full_bits)).seal(key(), b"data", counter))
    result = door("explain", f"100#{frame.hex()}", status=1).stdout
    assert re.search(cause, result)
    assert f"MAC input  0107{b'data'.hex()}00000000000000" in result
    assert KEY.hex() not in result


def test_explain_alignment_a_good_frame_and_a_wrong_key(door, tmp_path):
    frame = "100#" + b"".join(Codec(Layout(0x107, 4, 24, 8, 48)).seal(key(), b"data", 5)).hex()
    write_vehicle(tmp_path, DOOR + "freshness_full_bits = 46")
    assert "right-aligned" in door("explain", frame, status=1).stdout
    write_vehicle(tmp_path, DOOR + "freshness_full_bits = 48")
    assert "verified" in door("explain", frame).stdout
    assert "a replay" in door("explain", frame, "--last", 9, status=1).stdout
    assert "the key differs" in door("explain", frame[:-2] + "00", status=1).stdout


def test_explain_refuses_a_last_value_that_no_sender_makes(door, tmp_path):
    write_vehicle(tmp_path, DOOR.replace("autosar-1", "autosar-3"))
    assert "flag" in door("explain", "100#" + "00" * 8, "--last", 0x1000004, status=2).stderr
    assert "no_sync" in door("explain", "100#" + "00" * 8, "--last", 0x1000005, status=1).stdout


def test_explain_a_sync_and_the_frames_behind_a_failed_one(door, tmp_path):
    write_vehicle(tmp_path, DOOR.replace("autosar-1", "autosar-3"))
    (tmp_path / "plain.log").write_text(PLAIN)
    sync, frame = (
        line.split()[2] for line in door("protect", tmp_path / "plain.log", "-o", "-").stdout.splitlines()[:2]
    )
    assert "verified" in door("explain", sync).stdout
    assert "a sync has 8 bytes" in door("explain", sync[:-2], status=1).stdout
    assert "looks unsecured: it must have 8 bytes on 100" in door("explain", "100#01020304", status=1).stdout
    assert "give its sync frame first" in door("explain", frame, status=1).stdout
    (tmp_path / "k.hex").write_text(KEY[::-1].hex())
    for frames in ([sync], [sync, frame]):
        assert "the sync does not verify: the key differs" in door("explain", *frames, status=1).stdout
