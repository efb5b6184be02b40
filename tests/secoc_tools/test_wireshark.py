"""The dissector and the annotated pcapng, read by tshark."""

import subprocess
from collections import defaultdict

import pytest

from dbc.config.load import load_vehicle
from dbc.frames import frame_text
from secoc_tools.recording.formats import pcapng
from secoc_tools.simulation.wires import Controller
from secoc_tools.simulation.world import World
from tests.release.stored import unpacked
from tests.support import MIXED, STATIC, cli, flipped, message, write_truck, write_vehicle

pytestmark = pytest.mark.slow


@pytest.fixture
def tshark(program, tmp_path):
    def read(log, *fields, vehicle=None):
        """A dict for each frame, with the fields that it has."""
        command = [program("tshark"), "-n", "-r", log, "-T", "fields", "-E", "separator=|"]
        if vehicle:
            cli("export-wireshark", vehicle, "-o", tmp_path / "secoc.lua")
            command += ["-X", f"lua_script:{tmp_path / 'secoc.lua'}"]
        done = subprocess.run(
            [*command, *(f"-e{field}" for field in fields)], capture_output=True, text=True, check=True
        )
        assert "Lua" not in done.stderr, done.stderr
        rows = (zip(fields, line.split("|"), strict=True) for line in done.stdout.splitlines())
        return [{field.removeprefix("secoc."): value for field, value in row if value} for row in rows]

    return read


def record(path, log):
    """A start, traffic, an attack, a restart, a rotation and a revocation. Returns each frame with its bus."""
    world, frames = World(load_vehicle(path)), []
    for name, wire in world.wires.items():
        wire.on_frame = lambda frame, name=name: frames.append((world.schedule.now, name, frame))
    world.start()
    world.schedule.run(1.5)
    for each in world.sources():
        world.send(each)
        world.schedule.run(0.7 if each.by_transport else 0.02)
    target = world.vehicle.session_messages[0]
    forged = flipped([frame for _, bus, frame in frames if (bus, frame[0]) == (target.bus, target.id)][-1])
    Controller(world.wires[target.bus], "intruder", lambda *_: None, None).transmit(*forged)
    world.service.command(lambda station: station.rotate(force=False))
    world.schedule.run(2)
    world.service.hardware.keys.revoke(target.sender)
    world.service.command(lambda station: station.expel(target.sender))
    world.schedule.run(1)
    with log.open("wb") as file:
        writer = pcapng.PcapngWriter(file)
        for time, bus, frame in frames:
            writer.write(time, world.vehicle.buses[bus].channel, *frame, "-")
    return [(world.vehicle.buses[bus], frame) for _, bus, frame in frames]


FAULTS = {"_ws.lua.error", "short"}
FIELDS = [
    "_ws.lua.error",
    "secoc.short",
    *(
        f"secoc.{name}"
        for name in [
            "bus",
            "kind",
            "message",
            "node",
            "payload",
            "freshness",
            "mac",
            "period",
            "period_bits",
            "trip",
        ]
    ),
    *(
        f"secoc.{name}"
        for name in [
            "time.kind",
            "time.nonce",
            "time.run",
            "segment.kind",
            "key.type",
            "key.order",
            "key.tag",
        ]
    ),
    *("secoc.report.reason", "secoc.report.count"),
]


def test_every_kind_of_frame_in_the_truck_is_named(tmp_path, tshark):
    truck = write_truck(tmp_path)
    truck.write_text(
        truck.read_text()
        .replace("[key_service]", "[key_service]\nrotate_after_s = 2")
        .replace("rotate_after_s = 3600", "")
    )
    frames = record(truck, tmp_path / "truck.pcapng")
    rows, seen = tshark(tmp_path / "truck.pcapng", *FIELDS, vehicle=truck), defaultdict(set)
    for (bus, (can_id, _, _)), row in zip(frames, rows, strict=True):
        assert (
            row.get("bus") == (bus.name if bus.security_use(can_id) else None) and not row.keys() & FAULTS
        ), row
        for field, value in row.items():
            seen[field].add(value)
    assert seen["kind"] == {"pdu", "payload", "companion", "segment", "time", "key"}
    assert seen["time.kind"] == {str(kind) for kind in range(1, 11)}
    assert seen["key.type"] >= {"HELLO", "CHALLENGE", "PROOF", "PAGE", "REPLY", "PROMPT", "REPORT", "RECEIPT"}
    assert seen["key.order"] >= {"1", "3", "4", "6"}
    assert "12" in seen["report.reason"]
    with_mac = {row["message"] for row in rows if {"message", "mac", "freshness"} <= row.keys()}
    assert with_mac == {each.name for each in load_vehicle(truck).secured}


def test_so_is_every_kind_with_static_keys(tmp_path, tshark):
    frames = record(MIXED, tmp_path / "mixed.pcapng")
    rows = tshark(tmp_path / "mixed.pcapng", *FIELDS, vehicle=MIXED)
    assert [bool(bus.security_use(frame[0])) for bus, frame in frames] == ["kind" in row for row in rows]
    assert "static sync" in {row.get("kind") for row in rows}
    assert not any(row.keys() & FAULTS for row in rows)


def test_so_is_a_recording_of_version_0_1(tmp_path, tshark):
    old = unpacked(tmp_path / "old", "drive-0.1")
    cli("verify", old, old / "drive.log.gz", "-o", tmp_path / "old.pcapng")
    rows = tshark(tmp_path / "old.pcapng", *FIELDS, vehicle=old)
    assert "key sync" in {row.get("kind") for row in rows}
    assert {"GRANT", "ACK"} <= {row.get("key.type") for row in rows}
    assert not any(row.keys() & FAULTS for row in rows)


def test_fields_have_their_values_in_a_candump_log_and_names_stay_text(tmp_path, tshark):
    name = 'pt\\"]] os.exit(3) --é'
    path = write_vehicle(
        tmp_path, STATIC + "messages.Door = { data_id = 7, mac_bits = 28, freshness_bits = 4 }"
    )
    path.write_text(path.read_text().replace("[buses.pt]", f"[buses.'{name}']"))
    (tmp_path / "a.log").write_text(
        "(1.0) can0 100#01020304A1234567\n(2.0) can0 100#0102\n(3.0) can0 555#01\n"
    )
    whole, short, plain = tshark(tmp_path / "a.log", *FIELDS, vehicle=path)
    assert whole["payload"] == "01020304"
    assert whole["freshness"] == "10"
    assert whole["mac"] == "1234567"
    assert whole["bus"].endswith('"]] os.exit(3) --é')
    assert "short" in short
    assert plain == {}


def test_a_j1939_transfer_is_put_together_and_has_one_verdict(tmp_path, tshark):
    dbc = message("Long", 0x98FECA03, 18) + 'BA_ "ProtocolType" "J1939";\n'
    path = write_vehicle(tmp_path, STATIC + "messages.Long = { data_id = 7, mac_bits = 64 }", dbc)
    (tmp_path / "a.log").write_text(f"(1.0) pt 18FECA03#{bytes(range(18)).hex()}\n")
    cli("provision", path)
    cli("protect", path, tmp_path / "a.log", "-o", tmp_path / "b.log", "--stored-keys")
    cli("verify", path, tmp_path / "b.log", "-o", tmp_path / "c.pcapng")
    rows = tshark(tmp_path / "c.pcapng", "frame.comment", *FIELDS, vehicle=path)
    assert {(row["message"], row["frame.comment"]) for row in rows} == {("Long", "verified")}
    assert rows[-1]["payload"] == bytes(range(18)).hex()


@pytest.mark.parametrize(("carrier", "length"), [("append", 4), ("companion", 8), ("isotp", 20)])
def test_each_frames_comment_is_its_pdus_verdict(tmp_path, tshark, carrier, length):
    toml = f'timekeepers = ["B"]\nmin_mac_bits = 24\nmessages.Door.carrier = "{carrier}"'
    path = write_vehicle(tmp_path, toml, message(length=length), top='key_service.node = "S"')
    plain = [f"({n}.0) pt {frame_text(0x100, bytes([0xA0 + n]) * length, 0)}" for n in (1, 2, 3)]
    (tmp_path / "a.log").write_text("\n".join([*plain, "(4.0) pt 555#01"]))
    cli("provision", path)
    cli("protect", path, tmp_path / "a.log", "-o", tmp_path / "b.log")
    lines = (tmp_path / "b.log").read_text().replace("A2A2A2", "A2FFA2", 1).splitlines()
    (tmp_path / "b.log").write_text("\n".join(lines))
    cli("verify", path, tmp_path / "b.log", "-o", tmp_path / "c.pcapng", status=1)
    rows = tshark(
        tmp_path / "c.pcapng", "frame.comment", "can.id", "frame.interface_name", "frame.time_epoch"
    )
    assert [float(row["frame.time_epoch"]) for row in rows] == [
        float(line[1 : line.index(")")]) for line in lines
    ]
    verdicts = defaultdict(set)
    for row in rows:
        verdicts[int(row["can.id"]), round(float(row["frame.time_epoch"]))].add(row["frame.comment"])
    assert [verdicts[0x100, second] for second in (1, 2, 3)] == [
        {"verified"},
        {"rejected: bad_mac"},
        {"verified"},
    ]
    assert verdicts[0x555, 4] == {"unsecured"}
    assert {row["frame.interface_name"] for row in rows} == {"pt"}
    if carrier == "companion":
        assert all(verdicts[0x101, second] == verdicts[0x100, second] for second in (1, 2, 3))
