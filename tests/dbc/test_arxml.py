"""Reading a maker's ARXML: what is not ours to judge never stops it, and no security is passed over."""

import re
import shutil
from pathlib import Path

import pytest

from dbc.config.load import load_vehicle
from dbc.database import Location
from dbc.errors import InputError
from dbc.formats.databases import read_database
from dbc.frames import padded
from tests.arxml import Car, boxed, fill, named
from tests.support import KEY, ROOT, cli, cli_json


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def braking(length=8, **settings):
    car = Car()
    car.frame("Brake", 0x80, length, car.secured("Safe", car.pdu("Pdu"), 0x21, **settings))
    car.frame("Door", 0x100, 4, car.pdu("DoorPdu"))
    return car


def planned(car, status=0):
    report = cli_json("plan", car.write(Path()), "-o", "v", status=status)
    return report, load_vehicle("v").buses["car"].messages


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<FRAME-LENGTH>", "<MAKERS-OWN><X>1</X></MAKERS-OWN><FRAME-LENGTH>"),
        ('encoding="utf-8"', "encoding='ISO-8859-1'"),
        ("<\\?xml.*?>", "\ufeff\r\n"),
        ('xsi:schemaLocation=".*?"', ""),
        ("STANDARD", "standard"),
        ("<IDENTIFIER>128", "<IDENTIFIER> 0x80 "),
        ("<IDENTIFIER>128", "<IDENTIFIER>0200"),
        ("<SHORT-NAME>Brake<", "<SHORT-NAME><![CDATA[Brake]]><"),
        ("<(/?)([A-Z])", r"<\1ar:\2"),
    ],
)
def test_what_a_strict_parser_would_refuse(old, new):
    text = re.sub(old, new, braking().write(Path()).read_text())
    Path("odd.arxml").write_text(text.replace("xmlns=", "xmlns:ar=") if "<ar:" in text else text)
    odd, clean = (
        read_database(Location(Path(name))).messages["Brake"] for name in ("odd.arxml", "car.arxml")
    )
    assert vars(odd) == vars(clean)


def test_relative_references():
    base = "<REFERENCE-BASES><REFERENCE-BASE><SHORT-LABEL>p</SHORT-LABEL><IS-DEFAULT>true</IS-DEFAULT>"
    base += '<PACKAGE-REF DEST="AR-PACKAGE">/P</PACKAGE-REF></REFERENCE-BASE></REFERENCE-BASES><ELEMENTS>'
    path = braking().write(Path())
    path.write_text(path.read_text().replace(">/P/", ">").replace("<ELEMENTS>", base))
    assert read_database(Location(path)).messages["Brake"].security["data_id"] == 0x21


def test_no_missing_or_spoiled_element_brings_an_error_of_pythons_or_drops_security_in_silence():
    lines = boxed("SHORT").write(Path()).read_text().split("\n")
    for number in (number for number, line in enumerate(lines) if re.fullmatch(r"\s*<.*>.+</.*>", line)):
        for spoiled in (
            "",
            re.sub(">.+<", ">-x<", lines[number]),
            re.sub(">.+<", ">99999999999<", lines[number]),
        ):
            Path("bad.arxml").write_text("\n".join([*lines[:number], spoiled, *lines[number + 1 :]]))
            try:
                database = read_database(Location(Path("bad.arxml")))
            except InputError as error:
                assert "bad.arxml" in str(error)
                continue
            secured = sum(bool(each.security) for each in database.messages.values())
            is_reported = any(repair.kind == "unread" and repair.line for repair in database.repairs)
            assert secured == 2 or is_reported, lines[number]


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        (
            {"props": {"SECURED_AREA_OFFSET": 1, "SECURED_AREA_LENGTH": 2}},
            {"area_offset": 1, "area_length": 2},
        ),
        (
            {"props": {"AUTH_ALGORITHM": "CMAC/AES-128", "FRESHNESS_VALUE_ID": 3}},
            {"length": 4, "dynamic": False},
        ),
        (
            {"length": 12, "own": {"USE_SECURED_PDU_HEADER": "SECURED-PDU-HEADER-16-BIT"}},
            {"header_bytes": 2, "dynamic": True},
        ),
        (
            {"length": 16, "own": {"USE_SECURED_PDU_HEADER": "SECURED-PDU-HEADER-08-BIT"}},
            {"header_bytes": 1, "dynamic": False},
        ),
    ],
)
def test_the_settings_of_a_secured_pdu(settings, layout):
    brake = planned(braking(**settings))[1]["Brake"]
    assert {key: getattr(brake.layout, key) for key in layout} == layout
    payload_at = brake.layout.header_bytes * (brake.carrier == "inline")
    assert brake.encode({"PduValue": 7})[payload_at] == 7


def multiplexed(*parts):
    car = Car()
    pdu = car.new(
        "MULTIPLEXED-I-PDU", "Pages", LENGTH=8, SELECTOR_FIELD_LENGTH=8, SELECTOR_FIELD_START_POSITION=0
    )
    choices = (
        pdu.create_sub_element("DYNAMIC-PARTS")
        .create_sub_element("DYNAMIC-PART")
        .create_sub_element("DYNAMIC-PART-ALTERNATIVES")
    )
    for code, part in enumerate(parts):
        target = part(car).get_sub_element("I-PDU-REF").reference_target
        choice = choices.create_sub_element("DYNAMIC-PART-ALTERNATIVE")
        fill(choice, I_PDU_REF=target.path, SELECTOR_FIELD_CODE=code)
    car.frame("Brake", 0x80, 8, car.trigger(pdu))
    return car


def test_a_multiplexed_pdu():
    _, messages = planned(
        multiplexed(lambda car: car.pdu("One", start=8), lambda car: car.pdu("Two", start=8))
    )
    assert messages["Brake"].decode(b"\1\7" + bytes(6)) == {"Pages_selector": 1, "TwoValue": 7}


def only_a_trailer():
    return braking(own={"USE_AS_CRYPTOGRAPHIC_I_PDU": True})


@pytest.mark.parametrize(
    ("car", "why"),
    [
        (lambda: braking(props={"AUTH_DATA_FRESHNESS_LENGTH": 4}), "AUTH-DATA-FRESHNESS-LENGTH"),
        (lambda: braking(props={"AUTH_ALGORITHM": "SipHash"}), "SipHash"),
        (lambda: braking(props={"AUTH_ALGORITHM": "CMAC/AES-256"}), "AES-256"),
        (lambda: braking(props={"USE_FRESHNESS_TIMESTAMP": True}), "USE-FRESHNESS-TIMESTAMP"),
        (lambda: multiplexed(lambda car: car.secured("Safe", car.pdu("One"), 1)), "multiplexed Pages"),
        (only_a_trailer, "no frame to itself"),
    ],
)
def test_what_is_not_supported_fails_check_by_name_and_is_blocked(car, why):
    _, messages = planned(car(), status=1)
    said = " ".join(cli("check", "v", status=1).stdout.split())
    assert "the secured PDU Safe is not verified" in said and why in said and messages["Brake"].blocked
    cli("plan", "car.arxml", "-o", "v", status=1)
    cli("plan", "car.arxml", "-o", "v", "--except", "Brake")


def test_a_secured_pdu_in_no_frame_fails_check():
    car = braking()
    car.secured("Lost", car.pdu("Other"), 0x22)
    report, _ = planned(car, status=1)
    assert any(
        re.fullmatch(r".*car.arxml:\d+", p["where"]) and "Lost" in p["text"] for p in report["problems"]
    )


def test_pdus_under_different_keys_get_different_names():
    car = Car()
    mapping = named(car.model.get_element_by_path("/P/System"), "MAPPINGS/SYSTEM-MAPPING", "Mapping")
    for number, name in enumerate(("Chassis", "Body")):
        triggering = car.secured(f"Safe{name}", car.pdu(f"Pdu{name}"), 0x21)
        key = named(
            mapping,
            "CRYPTO-SERVICE-MAPPINGS/SEC-OC-CRYPTO-SERVICE-MAPPING",
            name,
            CRYPTO_SERVICE_KEY_REF=car.new("CRYPTO-SERVICE-KEY", name),
        )
        car.frame(f"Frame{name}", 0x80 + number, 8, fill(triggering, SEC_OC_CRYPTO_MAPPING_REF=key))
    assert [(m.key, m.layout.data_id) for m in planned(car)[1].values()] == [
        ("Chassis", 0x21),
        ("Body", 0x21),
    ]


def test_a_long_pgn_needs_no_frame():
    car = Car()
    segments = car.trigger(car.new("N-PDU", "Segments", LENGTH=8))
    car.frame("Data", 0x1CEBFF00, 8, segments)
    connection = (
        car.new("J-1939-TP-CONFIG", "Tp")
        .create_sub_element("TP-CONNECTIONS")
        .create_sub_element("J-1939-TP-CONNECTION")
    )
    fill(connection, DATA_PDU_REF=car.model.get_element_by_path("/P/Segments"))
    car.secured("Faults", car.pdu("Long", 20, 1.0), 0x21)
    fill(
        connection,
        TP_PGS__J_1939_TP_PG__PGN=0xFECA,
        TP_PGS__J_1939_TP_PG__SDU_REFS__SDU_REF=car.model.get_element_by_path("/P/Faults"),
    )
    path = car.write(Path())
    path.write_text(path.read_text().replace("CAN-CLUSTER", "J-1939-CLUSTER").replace("STANDARD", "EXTENDED"))
    cli("plan", path, "-o", "v")
    (faults,) = load_vehicle("v").secured
    assert (faults.id, faults.carrier, faults.layout.length, faults.senders) == (
        0x98FECA00,
        "j1939",
        20,
        ("A",),
    )


def test_two_whole_files_stay_two_buses_though_they_use_the_same_paths():
    braking().write(Path()).rename("one.arxml")
    car = Car()
    car.frame("Seat", 0x200, 4, car.pdu("Pdu"))
    assert list(cli_json("plan", "one.arxml", car.write(Path()), "-o", "v")["buses"]) == ["one", "car"]


def test_two_extracts_of_one_bus_are_one_bus():
    for name, receiver in (("b", "B"), ("c", "C")):
        car = Car()
        car.frame("Door", 0x100, 4, car.pdu("Pdu"), receivers=receiver)
        car.frame(f"For{receiver}", ord(name), 4, car.pdu(f"Pdu{receiver}"), receivers=receiver)
        car.write(Path()).rename(f"{name}.arxml")
    cli("plan", "b.arxml", "c.arxml", "-o", "v")
    assert {m.name: m.receivers for m in load_vehicle("v").secured} == {
        "Door": ("B", "C"),
        "ForB": ("B",),
        "ForC": ("C",),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "frame-name-twice",
        "pdu-offset",
        "scale-ignored",
        "j1939-cluster",
        "container-length",
        "ports-ignored",
        "corpus",
    ],
)
def test_a_vehicle_of_the_release_keeps_its_wire_until_it_is_planned_again(name, released, spawn, corpus):
    source = (
        corpus / "arxml" / "system-4.2.arxml"
        if name == "corpus"
        else ROOT / "tests" / "cases" / f"arxml-{name}" / "car.arxml"
    )
    shutil.copy(source, "car.arxml")
    Path("key.hex").write_text(KEY.hex())
    assert spawn("plan", "car.arxml", "-o", "v", **released).wait() in (0, 1)
    assert spawn("provision", "v", **released).wait() == 0
    vehicle = load_vehicle("v")
    keys = [f"--key={key}=key.hex" for key in vehicle.static_keys]
    frames = [
        f"{m.id & 0x1FFFFFFF:0{8 if m.id >> 31 else 3}X}{'##1' if m.fd or m.length > 8 else '#'}{'5A' * padded(m.length)}"
        for m in vehicle.secured
    ]
    Path("p.log").write_text("".join(f"({n}.0) can0 {each}\n" for n, each in enumerate(frames)))
    protect = spawn("protect", "v", "p.log", "-o", "s.log", *keys, **released)
    assert protect.wait() == 0, protect.err
    assert cli_json("verify", "v", "s.log", *keys)["verified"] == len(frames)
    if name == "frame-name-twice":
        assert "the frame Door (120) is not read" in " ".join(cli("check", "v", status=1).stdout.split())
    cli("plan", "car.arxml", "-o", "v", status=None)
    cli("plan", "car.arxml", "-o", "fresh", status=None)
    again, fresh = (load_vehicle(each) for each in ("v", "fresh"))
    assert again.format == 3 and {(m.name, m.id) for m in again.secured} >= {
        (m.name, m.id) for m in fresh.secured
    }
    assert not any(m.blocked for bus in again.buses.values() for m in bus.messages.values())
