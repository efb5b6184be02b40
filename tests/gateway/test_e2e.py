"""End-to-end protection, against the package autosar-e2e."""

import random

import pytest
from e2e import p01, p02, p04, p05, p11

from dbc.config.load import load_vehicle
from secoc.core.e2e import E2eReceiver, E2eSender
from tests.ecu import Ecu
from tests.gateway.layouts import plain, route, routed, secured
from tests.support import STATIC, cli, message, write_vehicle

IDS = bytes(range(0x40, 0x50))
P5 = "e2e = { profile = 5, data_id = 0x1234 }"
THEIRS = {
    "profile = 1, data_id = 0x1234": (p01, "01", 0x1234, {}),
    'profile = 1, data_id = 0x234, data_id_mode = "nibble"': (p01, "01", 0x234, {"data_id_mode": 3}),
    'profile = 1, data_id = 0x1234, data_id_mode = "alternating"': (p01, "01", 0x1234, {"data_id_mode": 1}),
    'profile = 1, data_id = 0x1234, data_id_mode = "low"': (p01, "01", 0x1234, {"data_id_mode": 2}),
    "profile = 11, data_id = 0x1234, offset_bytes = 3": (p11, "11", 0x1234, {"offset": 3}),
    'profile = 11, data_id = 0x234, data_id_mode = "nibble"': (p11, "11", 0x234, {"data_id_mode": 3}),
    f"profile = 2, data_ids = {list(IDS)}": (p02, "02", IDS, {}),
    f"profile = 22, data_ids = {list(IDS)}": (p02, "02", IDS, {}),
    "profile = 4, data_id = 0x0A0B0C0D": (p04, "04", 0x0A0B0C0D, {}),
    "profile = 4, data_id = 7, offset_bytes = 2": (p04, "04", 7, {"offset": 2}),
    "profile = 5, data_id = 0x1234": (p05, "05", 0x1234, {}),
    "profile = 5, data_id = 0x1234, offset_bytes = 8": (p05, "05", 0x1234, {"offset": 8}),
}


def door(folder, keys, length=16):
    toml = f"data_bitrate = 2_000_000\nmessages.Door = {{ secured = false, e2e = {{ {keys} }} }}"
    return (
        load_vehicle(write_vehicle(folder, toml, message(length=length), format=2))
        .buses["pt"]
        .messages["Door"]
    )


@pytest.mark.parametrize("keys", THEIRS)
def test_our_frames_pass_theirs_and_theirs_pass_ours(tmp_path, keys):
    (module, number, data_id, options), rng = THEIRS[keys], random.Random(1)
    protect, check = (getattr(module, f"e2e_p{number}_{verb}") for verb in ("protect", "check"))
    ours = door(tmp_path, keys)
    sender, receiver, own_receiver, theirs = (
        E2eSender(ours),
        E2eReceiver(ours),
        E2eReceiver(ours),
        bytearray(16),
    )
    for _ in range(300):
        sent = sender.protect(rng.randbytes(16))
        assert check(bytearray(sent), data_id, **options)
        assert own_receiver.accepts(sent)
        theirs[-2:] = rng.randbytes(2)
        protect(theirs, data_id, **options)
        assert receiver.accepts(bytes(theirs))
    assert receiver.results == own_receiver.results == {"ok": 300}
    for bit in range(128):
        assert not receiver.accepts((int.from_bytes(sent) ^ 1 << bit).to_bytes(16))
    assert not receiver.accepts(b"")
    assert receiver.results["bad_crc"] == 129


def test_profile_22_leaves_out_only_its_crc(tmp_path):
    from e2e.crc import calculate_crc8_h2f

    sent = E2eSender(door(tmp_path, f"profile = 22, offset_bytes = 4, data_ids = {list(IDS)}")).protect(
        b"\xff" * 16
    )
    assert (sent[5], sent[4]) == (0xF1, calculate_crc8_h2f(sent[:4] + sent[5:] + IDS[1:2]))


def test_an_area_and_a_counter_in_another_place(tmp_path):
    keys = "profile = 1, data_id = 9, area_offset_bytes = 8, area_length_bytes = 4, offset_bytes = 3, counter_offset_bits = 20"
    sender = E2eSender(door(tmp_path, keys))
    first, second = sender.protect(bytes(16)), sender.protect(b"\xff" * 8 + bytes(4) + b"\xff" * 4)
    assert (first[10], second[10], second[:8] + second[12:]) == (0x00, 0x10, b"\xff" * 12)


def test_the_result_is_part_of_the_state(tmp_path):
    toml = f"{STATIC}messages.Door = {{ data_id = 1, cycle_ms = 10, {P5} }}"
    vehicle = load_vehicle(write_vehicle(tmp_path, toml))
    a, b = Ecu(vehicle, "A"), Ecu(vehicle, "B")
    payloads = [a.station.with_e2e(a.sender().message, bytes(4)) for _ in range(12)]
    steps = [(0, "ok"), (1, "ok"), (1, "failing"), (4, "ok"), (8, "failing"), (9, "ok"), (None, "failing")]
    for number, state in steps:
        data = b"junk" if number is None else payloads[number]
        assert b.hear(*a.send(data)) == [data]
        assert b.counts()["state"] == state
    assert b.counts()["e2e"] == {"ok": 3, "repeated": 1, "some_lost": 1, "wrong_sequence": 1, "bad_crc": 1}


def test_a_makers_own_sum_is_a_plug_in(tmp_path, plugins):
    ours = door(tmp_path, 'profile = "sum8"', length=4)
    sender = E2eSender(ours)
    frames = [sender.protect(b"\1\2\xf0\0") for _ in range(2)]
    assert frames == [b"\1\2\xf0\xf8", b"\1\2\xf1\xf9"]
    assert list(map(E2eReceiver(ours).accepts, [*frames, b"\1\2\xf2\xf9", b"\1"])) == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ("e2e.profile = 5", "takes one `data_id`"),
        ("e2e = { profile = 2, data_ids = [1] }", "takes 16 `data_ids`"),
        ("e2e = { profile = 4, data_id = 1 }", "does not fit the 8 bytes"),
        ("e2e = { profile = 7, data_id = 1 }", "is not known"),
        ('e2e.profile = "honda"', "unknown profile 'honda'"),
        ("e2e = { profile = 5, data_id = 0x10000 }", "does not fit 16 bits"),
        ("e2e = { profile = 1, data_id = 1, counter_offset_bits = 4 }", "overlap"),
        ('carrier = "inline", e2e = { profile = 5, data_id = 1, offset_bytes = 4 }', "would overwrite it"),
        (f'carrier = "inline", {P5}', "changes bytes that the E2E CRC covers"),
    ],
)
def test_check_names_what_is_wrong(tmp_path, keys, text):
    path = write_vehicle(tmp_path, f"{STATIC}messages.Door = {{ data_id = 1, {keys} }}", message(length=8))
    assert text in cli("check", path, status=1).output


@pytest.mark.parametrize(
    ("near", "far", "rate", "text"),
    [
        (P5, P5, "", ""),
        (P5, "", "max_rate_hz = 100", ""),
        (P5, "", "max_rate_hz = 20", "counter of Door jump"),
        ("", P5, "", "other E2E settings"),
        (P5, P5.replace("4", "5"), "", "other E2E settings"),
    ],
)
def test_check_fails_a_route_that_would_break_it(tmp_path, near, far, rate, text):
    sides = [secured(*filter(None, ("cycle_ms = 10", near))), plain(*filter(None, [far]))]
    path = routed(tmp_path, sides, route("a", "b", "strip", rate)).path
    assert text in cli("check", path, status=int(bool(text))).output


@pytest.mark.parametrize("kind", ["arxml", "dbc"])
def test_it_is_read_from_arxml_and_survives_an_export(corpus, tmp_path, kind):
    def settings(folder):
        messages = (m for bus in load_vehicle(folder).buses.values() for m in bus.messages.values())
        return {m.name: (m.e2e.profile, m.e2e.data_id, m.e2e.data_ids[:1]) for m in messages if m.e2e}

    cli("plan", corpus / "arxml" / "system-4.2.arxml", "--static", "-o", tmp_path / "a", status=None)
    found = settings(tmp_path / "a")
    assert {(2, None, (123,)), (5, 321, ())} == set(found.values())
    cli(f"export-{kind}", tmp_path / "a", "-o", tmp_path / f"out.{kind}")
    cli("plan", tmp_path / f"out.{kind}", "--static", "-o", tmp_path / "b", status=None)
    assert settings(tmp_path / "b") == found


def test_a_protection_set_is_read(corpus, tmp_path):
    protection = """<END-TO-END-PROTECTION-SET><SHORT-NAME>S</SHORT-NAME><END-TO-END-PROTECTIONS>
<END-TO-END-PROTECTION><SHORT-NAME>P</SHORT-NAME><END-TO-END-PROFILE><CATEGORY>PROFILE_01</CATEGORY>
<COUNTER-OFFSET>8</COUNTER-OFFSET><CRC-OFFSET>0</CRC-OFFSET><DATA-ID-MODE>3</DATA-ID-MODE>
<DATA-IDS><DATA-ID>0x123</DATA-ID></DATA-IDS><DATA-LENGTH>24</DATA-LENGTH>
<MAX-DELTA-COUNTER-INIT>1</MAX-DELTA-COUNTER-INIT></END-TO-END-PROFILE>
<END-TO-END-PROTECTION-I-SIGNAL-I-PDUS><END-TO-END-PROTECTION-I-SIGNAL-I-PDU><DATA-OFFSET>16</DATA-OFFSET>
<I-SIGNAL-I-PDU-REF>/ISignalIPdu/message2</I-SIGNAL-I-PDU-REF></END-TO-END-PROTECTION-I-SIGNAL-I-PDU>
</END-TO-END-PROTECTION-I-SIGNAL-I-PDUS></END-TO-END-PROTECTION></END-TO-END-PROTECTIONS></END-TO-END-PROTECTION-SET>"""
    text = (
        (corpus / "arxml" / "system-4.2.arxml")
        .read_text()
        .replace("</ELEMENTS>", f"{protection}</ELEMENTS>", 1)
    )
    (tmp_path / "pt.arxml").write_text(text)
    cli("plan", tmp_path / "pt.arxml", "-o", tmp_path, status=None)
    e2e = load_vehicle(tmp_path).buses["pt"].messages["Message2"].e2e
    found = e2e.profile, e2e.data_id, e2e.data_id_mode, e2e.area_offset_bytes, e2e.area_length_bytes
    assert (*found, e2e.max_counter_step) == (1, 0x123, "nibble", 2, 3, 2)
