"""The bytes of docs/protocol.md, built here from the `cryptography` library alone."""

import hashlib

import pytest
from cryptography.hazmat.primitives.ciphers.algorithms import AES
from cryptography.hazmat.primitives.cmac import CMAC
from cryptography.hazmat.primitives.kdf.kbkdf import KBKDFCMAC, CounterLocation, Mode
from cryptography.hazmat.primitives.keywrap import aes_key_unwrap

from dbc.planner import timekeepers as planned
from keymgmt.chain import HEAD_BYTES
from keymgmt.hsm import WRAPPED_BYTES
from keymgmt.session import derivation, messages
from keymgmt.session.time import frames
from keymgmt.session.time.frames import FIRST_FLOOR_BELOW
from secoc.core.key_channels import KeyChannels
from secoc.core.port import Port
from secoc.core.timers import Timers
from tests.rig import key
from tests.support import quiet

RUN = frames.RunId("pt", "T", bytes(range(8)))
BEACON = frames.Beacon(RUN, 5000, retiring=False)
NONCE = bytes(range(15))


def cmac(material, data):
    mac = CMAC(AES(material))
    mac.update(data)
    return mac.finalize()


def kdf(material, label, context):
    return KBKDFCMAC(
        AES, Mode.CounterMode, 16, 4, 4, CounterLocation.BeforeFixed, label, context, None
    ).derive(material)


def code(text):
    return hashlib.sha256(text.encode()).digest()[:8]


def body(frame):
    return int.from_bytes(frame) & (1 << 60) - 1


def device_key(b, node):
    return [half.export() for half in b[node].hardware.keys.device(node)]


def stored_key(b, node, subject):
    holdings = b.stored(node)
    storage_key = aes_key_unwrap(device_key(b, node)[1], holdings.storage_key)
    return aes_key_unwrap(storage_key, holdings.keys[subject][0].wrapped)


def time_frames(b, speaker, kind):
    return [data for can_id, data, _ in b.frames if can_id == b.time_ids[speaker] and data[0] >> 4 == kind]


def run_code(b):
    head, tail = time_frames(b, "T", 5)[0], time_frames(b, "T", 6)[0]
    return code("pt") + code("T") + (body(head) << 4 | tail[0] & 15).to_bytes(8)


def test_a_beacon_and_a_sync(bench):
    b = bench("T")
    sync_key, run = stored_key(b, "T", "sync/pt"), run_code(b)
    assert time_frames(b, "T", 6)[0][1:] == b"\0\0\0\1" + cmac(sync_key, b"\6" + run + b"\0\0\0\1")[:3]
    assert time_frames(b, "T", 9)[0] == b"\x90\1" + cmac(sync_key, b"\x09" + run + b"\0\0\0\1")[:6]
    assert time_frames(b, "T", 10)[0] == b"\xa0\2" + cmac(sync_key, b"\x0a" + run + b"\0\0\0\2")[:6]


@pytest.mark.parametrize("lives", [1, 2])
def test_an_answer_gives_the_current_period_first_and_then_the_next(bench, lives):
    b = bench("T")
    for _ in range(lives):
        b.restart("A", seconds=0.005)
    nonce = (body(time_frames(b, "A", 1)[-1]) << 60 | body(time_frames(b, "A", 3)[-1])).to_bytes(15)
    pair_key = kdf(stored_key(b, "T", "time/pt/T"), b"secoc pair", code("A"))
    answer = time_frames(b, "T", 8)[-1]
    before = b.frames[: b.frames.index((b.time_ids["T"], answer, 0))]
    tail = next(data for can_id, data, _ in before[::-1] if can_id == b.time_ids["T"] and data[0] >> 4 != 8)
    first = bytes([0x80 + lives - 1])
    assert pair_key == stored_key(b, "A", "pair/pt/T")
    assert answer == first + cmac(pair_key, first + b"\6" + run_code(b) + tail[1:5] + code("A") + nonce)[:7]


@pytest.mark.python_only
def test_a_pdu_is_under_the_working_key(bench):
    b = bench()
    layout, period = b.wire.bus.messages["Door"].layout, b.time("A")["period"]
    (pdu,) = [data for can_id, data, _ in b.send(seconds=0.001) if can_id == 0x100]
    digest = code(f"cmac {layout.data_id} 4 0 0 96 {layout.freshness_bits} 0 0 0 4 0 door")
    base_key = stored_key(b, "B", f"message/{layout.data_id}")
    working_key = kdf(base_key, b"secoc work", run_code(b) + code("A") + digest)
    freshness = (period << 32 | 1 << 2 | period & 3).to_bytes(8)
    mac = cmac(working_key, layout.data_id.to_bytes(2) + pdu[:4] + freshness)
    assert pdu[4 + layout.freshness_bits // 8 :][:12] == mac[:12]


@pytest.mark.python_only
def test_a_join(bench):
    b, heard = bench("SA"), []
    port = Port(b.wire.bus, quiet, quiet)
    KeyChannels({"pt": port}, Timers(lambda: 0), "listener", ["A"], lambda *got: heard.append(got[2]))
    for frame in b.frames:
        port.receive(*frame, 0)
    hello, challenge, proof, welcome, reply = (next(m for m in heard if m[1] == k) for k in (1, 2, 3, 6, 7))
    mac_key, context = device_key(b, "A")[0], hello[2:] + challenge[10:]
    join_key = kdf(mac_key, b"secoc join", context)
    assert challenge[:10] == b"\2\2" + hello[2:10]
    version = bytes.fromhex(b.status("A")["version"])
    assert proof[:34] == b"\2\3" + context
    assert proof[44:] == bytes(20) + version + cmac(mac_key, proof[:-16])
    page = b"\2\6" + bytes(8) + b"\1" + b.stored("A").storage_key + bytes(20)
    assert welcome == page + cmac(join_key, page)
    assert reply[:7] == b"\2\7" + bytes(4) + b"\x08"
    assert reply[15:] == cmac(join_key, reply[:15])


def flips(frame):
    return [(int.from_bytes(frame) ^ 1 << bit).to_bytes(8) for bit in range(64)]


def test_no_bit_of_an_answer_can_change():
    answer = frames.answer_frame(key(), BEACON, 5001, "A", NONCE)
    assert frames.read_answer(key(), BEACON, "A", NONCE, answer) == 5001
    assert {frames.read_answer(key(), BEACON, "A", NONCE, each) for each in flips(answer)} == {None}


def test_no_bit_of_a_sync_can_change():
    sync = frames.sync_frame(key(), RUN, 5001, switched=False)
    assert frames.read_sync(key(), RUN, 5000, sync) == 5001
    assert {frames.read_sync(key(), RUN, 5000, each) for each in flips(sync)} == {None}


@pytest.mark.parametrize(
    ("known", "period", "read"),
    [
        (905, 5000, 5000),
        (904, 5000, None),
        (5000, 5000, 5000),
        (5001, 5000, None),
        (2**32 - 1, 0, None),
        (2**32 - 2, 2**32 - 1, 2**32 - 1),
    ],
)
def test_a_sync_is_read_up_to_4095_periods_ahead(known, period, read):
    assert frames.read_sync(key(), RUN, known, frames.sync_frame(key(), RUN, period, switched=True)) == read


def test_a_beacon_is_read_back_whole():
    beacon = BEACON._replace(period=0xFFFF_FF00, retiring=True)
    assert frames.read_beacon(key(), "pt", "T", *frames.beacon_frames(key(), beacon)) == beacon


def test_only_awake_is_shorter_than_eight_bytes():
    assert [frames.kind_of(frame) for frame in (b"\x40", b"\x90", b"", bytes(12))] == [4, None, None, None]


def test_the_planner_has_the_protocols_figures():
    assert derivation.CODE_BYTES + messages.KEY_ID.size + WRAPPED_BYTES == planned.STORED_KEY_BYTES
    assert planned.STORE_HEAD_BYTES == WRAPPED_BYTES + 4 + HEAD_BYTES


def test_the_master_key_of_a_she():
    """A change here would lock every keyed ECU out."""
    assert derivation.she_master_key(key(b"m" * 16), "Brake", 7) == kdf(
        b"m" * 16, b"secoc she", code("Brake") + b"\0\0\0\7"
    )


@pytest.mark.parametrize(
    ("frame", "is_ours"),
    [(frames.AWAKE, True), (b"\x90" + bytes(7), True), (b"\x40" + bytes(7), False), (bytes(8), False)],
)
def test_a_time_frame_is_told_from_another_devices_by_its_form(frame, is_ours):
    assert frames.is_well_formed(frame) is is_ours


def test_a_floor_is_never_below_the_first_period():
    pair_key, early = key(b"p" * 16), frames.Beacon(RUN, 0, retiring=False)
    answer = frames.answer_frame(pair_key, early, -FIRST_FLOOR_BELOW, "A", NONCE)
    assert frames.read_answer(pair_key, early, "A", NONCE, answer) == 0
