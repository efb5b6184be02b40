"""Containers, from the outside: a maker's ARXML, logs, programs and routes."""

import asyncio
import subprocess
from contextlib import closing

import canmatrix.formats
import cantools
import pytest
from cryptography.hazmat.primitives.ciphers.algorithms import AES
from cryptography.hazmat.primitives.cmac import CMAC

import secoc
from dbc.config.load import load_vehicle
from gateway.daemons.forwarder import Forwarder, gateway_routes
from tests.arxml import Car, boxed
from tests.support import KEY, PATIENCE_S, QUIET, cli, cli_json, frame, quiet, until

HEADERS = ["SHORT", "LONG", "NO"]
WITH_KEY = ("--key", "vehicle=key.hex")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key.hex").write_text(KEY.hex())


@pytest.fixture
def plan(tmp_path):
    def run(car, *options, keyed=False):
        report = cli_json("plan", car.write(tmp_path), "-o", "v", *options)
        if keyed:
            cli("keys", "import", "v", "vehicle", "key.hex")
            cli("provision", "v")
        return report

    return run


def sealed(data_id, payload, counter):
    mac = CMAC(AES(KEY))
    mac.update(data_id.to_bytes(2) + payload + counter.to_bytes(8))
    return payload + bytes([counter]) + mac.finalize()[:3]


def packed(header, pdus, order="big", update_bits=True):
    """`pdus` are by their number."""
    if header == "NO":
        places = b"".join(pdus.get(number, b"").ljust(8, b"\0") for number in range(3))
        return places.ljust(31, b"\0") + bytes([sum(1 << number for number in pdus) * update_bits])
    id_bytes, length_bytes = (3, 1) if header == "SHORT" else (4, 4)
    return b"".join(
        (0x10 + n).to_bytes(id_bytes, order) + len(pdu).to_bytes(length_bytes, order) + pdu
        for n, pdu in pdus.items()
    )


def on_the_bus(data, pad=b"\0"):
    return data.ljust(
        next(size for size in (*range(9), 12, 16, 20, 24, 32, 48, 64) if size >= len(data)), pad
    )


def log(name, *frames):
    with open(name, "w") as file:
        file.writelines(
            f"({n / 100:.6f}) can0 090##1{on_the_bus(data).hex().upper()}\n" for n, data in enumerate(frames)
        )
    return name


def frames_in(name):
    with open(name) as file:
        return [bytes.fromhex(line.split("##1")[1]) for line in file if " 090#" in line]


def verify(*frames, status=None):
    report = cli_json("verify", "v", log("in.log", *frames), "-o", "out.log", *WITH_KEY, status=status)
    return report["verified"], report["reasons"], frames_in("out.log")


@pytest.mark.parametrize("header", HEADERS)
class TestSecuredPdusInside:
    @pytest.mark.parametrize("order", ["big", "little"])
    def test_protect_fills_in_each_trailer(self, plan, header, order):
        plan(boxed(header, little_endian=order == "little"))
        room = b"abcd" + bytes(4)
        cli(
            "protect",
            "v",
            log(
                "p.log", packed(header, {0: room, 2: b"on"}, order), packed(header, {1: room, 0: room}, order)
            ),
            "-o",
            "s.log",
            *WITH_KEY,
        )
        expected = [
            packed(header, {0: sealed(0x21, b"abcd", 1), 2: b"on"}, order),
            packed(header, {1: sealed(0x22, b"abcd", 1), 0: sealed(0x21, b"abcd", 2)}, order),
        ]
        assert frames_in("s.log") == list(map(on_the_bus, expected))
        assert verify(*expected, status=0) == (3, {}, frames_in("s.log"))

    def test_a_forged_or_replayed_pdu_is_taken_out(self, plan, header):
        plan(boxed(header))
        good, forged = sealed(0x21, b"abcd", 1), sealed(0x21, b"efgh", 1)
        first, second = packed(header, {0: good, 1: forged, 2: b"on"}), packed(header, {0: good})
        kept = [on_the_bus(packed(header, {0: good, 2: b"on"}))]
        assert verify(first, second, status=1) == (1, {"bad_mac": 1, "replay": 1}, kept)
        said = cli_json("explain", "v", f"090##1{on_the_bus(first).hex()}", *WITH_KEY, status=1)
        assert (
            said["pdus"] == {"Speed": "verified", "Torque": "bad_mac"} and "another data id" in said["cause"]
        )
        cli("verify", "v", "in.log", "-o", "noted.pcapng", *WITH_KEY, status=1)
        with open("noted.pcapng", "rb") as file:
            assert b"Speed verified; Torque rejected: bad_mac" in file.read()

    def test_one_that_overruns_its_frame_is_rejected(self, plan, header):
        plan(boxed(header, update_bits=False))
        cut = packed(header, {0: sealed(0x21, b"abcd", 1)})[: 4 if header == "NO" else 8]
        assert verify(cut) == (0, {"bad_length": 1}, [])

    def test_programs_use_the_pdus_names(self, plan, header, open_bus):
        plan(boxed(header, CONTAINER_TIMEOUT=0.05), keyed=True)
        raw = open_bus("car")

        async def talk():
            async with secoc.Node("v", "A") as a, secoc.Node("v", "B") as b:
                await asyncio.gather(a.send("SpeedPdu", {"SpeedPduValue": 7}), a.send("Lamp", b"on"))
                got = [await b.receive() for _ in range(2)]
                with pytest.raises(secoc.InputError, match="sent by A"):
                    await b.send("Torque", {})
                return [(each.name, each.status, each.signals) for each in got], b.message_state("Speed")

        got, state = asyncio.run(talk())
        assert got == [("Speed", "verified", {"SpeedPduValue": 7}), ("Lamp", "unsecured", {"LampValue": 111})]
        assert state in ("ok", "timed_out")
        assert raw.recv(0).data == on_the_bus(packed(header, {0: sealed(0x21, b"\7\0\0\0", 1), 2: b"on"}))

    def test_python_can_programs_use_its_frames(self, plan, header, open_bus):
        plan(boxed(header), keyed=True)
        raw, a, b = open_bus("car"), open_bus("car", "v", "A"), open_bus("car", "v", "B")
        raw.send(frame(0x90, on_the_bus(packed(header, {0: b"forgery!"})), fd=True))
        a.send(frame(0x90, packed(header, {1: b"abcd" + bytes(4), 2: b"on"}), fd=True))
        assert b.recv(PATIENCE_S).data == on_the_bus(packed(header, {1: sealed(0x22, b"abcd", 1), 2: b"on"}))
        until(lambda: a.status()["messages"][0]["own_id"] == 1)

    def test_they_keep_the_promises_in_the_simulator(self, plan, header):
        plan(boxed(header))
        assert cli_json("simulate", "v", "--seeds", 2, "--seconds", 1)["delivered"] > 10


def test_without_update_bits_a_repeated_pdu_is_no_attack_and_no_new_value(plan):
    plan(boxed("NO", update_bits=False))
    speed, torque, forged = sealed(0x21, b"abcd", 1), sealed(0x22, b"abcd", 1), b"forgery!"
    whole, unset, spoiled = (
        packed("NO", {0: speed, 1: each, 2: b"on"}, update_bits=False) for each in (torque, b"", forged)
    )
    assert verify(unset, whole, whole, spoiled) == (2, {"bad_mac": 1}, [whole, whole])
    assert verify(*[whole] * 20)[2] == [whole] * 10  # until it has timed out


class TestASecuredContainer:
    @pytest.mark.parametrize("pad", [b"\0", b"\xcc"])
    @pytest.mark.parametrize("header", HEADERS[:2])
    def test_it_may_be_short_padded_or_filled(self, plan, header, pad):
        plan(boxed(header, inner=False, outer=True))
        contents = [
            packed(header, pdus)
            for pdus in ({0: b"abcd"}, {2: b"on"}, {0: b"abcd", 2: b"on"}, {0: b"a", 1: b"bc"}, {1: b"abc"})
        ]
        contents += [each.ljust(size, b"\0") for each in contents[:3] for size in (28, 60)]
        frames = [on_the_bus(sealed(0x30, each, n + 1), pad) for n, each in enumerate(contents)]
        assert verify(*frames, status=0) == (len(frames), {}, list(map(on_the_bus, contents)))

    def test_a_zero_after_its_pdus_may_be_filling_or_the_start_of_the_trailer(self, plan):
        plan(boxed("SHORT", inner=False, outer=True))
        content, mac = packed("SHORT", {1: b"abc"}), CMAC(AES(KEY))
        mac.update(b"\0\x30" + content + (256).to_bytes(8))
        frames = sealed(0x30, content + b"\0", 1), content + b"\0" + mac.finalize()[:3] + b"\0"
        assert verify(*frames, status=0)[:2] == (2, {})

    @pytest.mark.parametrize("own", [None, {"USE_SECURED_PDU_HEADER": "SECURED-PDU-HEADER-08-BIT"}])
    @pytest.mark.parametrize("inner", [False, True])
    @pytest.mark.parametrize("header", HEADERS)
    def test_its_pdus_arrive_verified(self, plan, header, inner, own):
        plan(boxed(header, inner=inner, outer=True, own=own), keyed=True)

        async def talk():
            async with secoc.Node("v", "A") as a, secoc.Node("v", "B") as b:
                await a.send("Speed", b"abcd")
                await a.send("Lamp", b"on")
                return [await b.receive() for _ in range(2)]

        got = [(each.name, each.status, each.data[:4]) for each in asyncio.run(talk())]
        assert got == [("Speed", "verified", b"abcd"), ("Lamp", "verified", b"on")]

    @pytest.mark.parametrize("header", HEADERS)
    def test_plan_secures_a_plain_one_whole(self, plan, header):
        assert plan(boxed(header, inner=False))["secured"] == 1
        cli("provision", "v")
        log("p.log", packed(header, {0: b"abcd"}), packed(header, {0: b"abcd", 2: b"on"}))
        cli("protect", "v", "p.log", "-o", "s.log")
        assert cli_json("verify", "v", "s.log", "-o", "out.log")["verified"] == 2
        assert frames_in("out.log") == frames_in("p.log")
        cli("simulate", "v", "--seeds", 1, "--seconds", 1)


def test_a_frame_with_several_pdus_is_a_container_once_one_is_secured(plan):
    car = Car()
    car.frame("Multi", 0x90, 12, car.pdu("Lamp", 2), (car.secured("Speed", car.pdu("SpeedPdu"), 0x21), 4))
    plan(car)
    good = b"on\0\0" + sealed(0x21, b"abcd", 1)
    assert verify(good, b"on\0\0forgery!") == (1, {"bad_mac": 1}, [good])


def test_the_load_counts_a_frame_for_each_pdu_unless_they_may_wait(plan):
    def load(**parts):
        return plan(boxed("SHORT", **parts), "--fresh")["buses"]["car"]["load_after_percent"]

    frame_percent_per_hz = 100 * (34 / 500e3 + 678 / 2e6)
    assert load() == pytest.approx(210 * frame_percent_per_hz, rel=0.01)
    assert 100 * frame_percent_per_hz < load(CONTAINER_TIMEOUT=0.02) < 150 * frame_percent_per_hz


class TestOtherTools:
    @pytest.fixture
    def ours(self, plan, header):
        plan(boxed(header))
        cli(
            "protect",
            "v",
            log("p.log", packed(header, {0: b"\7" + bytes(7), 2: b"\11\0"})),
            "-o",
            "s.log",
            *WITH_KEY,
        )
        return frames_in("s.log")[0]

    @pytest.mark.parametrize("header", ["SHORT"])
    def test_cantools(self, ours):
        (speed, one), (lamp, other), *_ = cantools.database.load_file("car.arxml").decode_message(
            "Multi", ours, decode_containers=True
        )
        assert (speed.name, one["SpeedPduValue"], one["Speed_Freshness"]) == ("Speed", 7, 1)
        assert (lamp.name, other) == ("Lamp", {"LampValue": 9})

    @pytest.mark.parametrize("header", HEADERS[:2])
    def test_canmatrix(self, ours):
        (matrix,) = canmatrix.formats.loadp("car.arxml").values()
        decoded = matrix.frames[0].unpack(ours, allow_truncated=True)["pdus"]
        values = [
            signal.raw_value
            for pdu in filter(None, decoded)
            for each in pdu.values()
            for signal in each.values()
        ]
        assert 7 in values and 9 in values

    @pytest.mark.slow
    @pytest.mark.parametrize("header", HEADERS)
    def test_our_dissector(self, ours, program):
        cli("export-wireshark", "v", "-o", "car.lua")
        fields = ["-Tfields", "-esecoc.message", "-esecoc.payload", "-esecoc.mac"]
        shown = subprocess.check_output(
            [program("tshark"), "-Xlua_script:car.lua", "-rs.log", *fields], text=True
        )
        assert shown.split() == ["Multi,Speed,Lamp", "07000000,0900", sealed(0x21, b"\7\0\0\0", 1)[5:].hex()]


@pytest.mark.usefixtures("plane")
def test_pdus_are_routed_by_their_names(tmp_path, open_bus):
    boxed("SHORT").write(tmp_path).rename("near.arxml")
    far = boxed("LONG").write(tmp_path).read_text().replace("<DATA-ID>34", "<DATA-ID>66")
    (tmp_path / "far.arxml").write_text(
        far.replace(">A<", ">Gateway<")
        .replace("/A/", "/Gateway/")
        .replace(">B<", ">C<")
        .replace("/B/", "/C/")
    )
    cli("plan", "near=near.arxml", "far=far.arxml", "-o", "v")
    vehicle = load_vehicle("v")
    assert {near.name: route.action for route in vehicle.routes for near, _ in route.pairs} == {
        "Speed": "forward",
        "Torque": "resign",
        "Lamp": "pass",
    }
    cli("keys", "import", "v", "vehicle", "key.hex")
    near, far = open_bus("near"), open_bus("far")
    with closing(Forwarder(vehicle, gateway_routes, quiet)):
        near.send(frame(0x90, on_the_bus(packed("SHORT", {1: b"forgery!"})), fd=True))
        pdus = {0: sealed(0x21, b"abcd", 1), 1: sealed(0x22, b"efgh", 1), 2: b"on"}
        near.send(frame(0x90, on_the_bus(packed("SHORT", pdus)), fd=True))
        assert far.recv(PATIENCE_S).data == on_the_bus(packed("LONG", pdus | {1: sealed(66, b"efgh", 1)}))
    cli("simulate", "v", "--seeds", 1, "--seconds", 1)
    with open("v/vehicle.toml", "a") as file:
        file.write('[[routes]]\nfrom = "near"\nto = "far"\naction = "pass"\nmessages = ["Multi"]')
    assert "route those by their names" in cli("check", "v", status=1).stdout


@pytest.mark.slow
def test_the_proxy_and_the_commands(plan, spawn, open_bus):
    plan(boxed("SHORT"), keyed=True)
    plain = open_bus("plain")
    proxy = spawn("proxy", "v", "--node", "B", "--plain", "plain", *QUIET).expect("started:")
    cli("send", "v", "--node", "A", "Speed", "SpeedPduValue=7")
    assert plain.recv(PATIENCE_S).data == packed("SHORT", {0: sealed(0x21, b"\7\0\0\0", 1)})
    proxy.stop()
    dump = spawn("dump", "v", "--node", "B", "--signals").expect("Listening")
    cli("send", "v", "--node", "A", "Torque", "TorquePduValue=8")
    dump.expect("Torque verified TorquePduValue=8")
