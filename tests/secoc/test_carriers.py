import pytest

from dbc.errors import InputError
from dbc.frames import EXTENDED, FD_FLAGS, REMOTE
from keymgmt.hsm import HsmError
from secoc.core.freshness import SendError
from secoc.core.keying import NO_KEYS
from tests.rig import Rig
from tests.support import STATIC, flipped, message

FD = "data_bitrate = 2_000_000\n"
OBSERVE = 'mode = "observe"\n'


def rig_for(folder, carrier, length=4, bus="", keys="", **options):
    toml = f'{STATIC}{bus}[buses.pt.messages.Door]\ndata_id = 7\ncarrier = "{carrier}"\n{keys}'
    return Rig(folder, toml, message(length=length, **options))


@pytest.mark.parametrize("can_id", [0x100, EXTENDED | 0x100, EXTENDED | 0x18FEF100])
@pytest.mark.parametrize(
    ("carrier", "length", "bus", "sizes"),
    [
        ("append", 0, "", [4]),
        ("append", 4, "", [8]),
        ("append", 9, FD, [16]),
        ("append", 60, FD, [64]),
        ("companion", 8, "", [8, 4]),
        ("companion", 13, FD, [16, 4]),
        ("companion", 64, FD, [64, 4]),
        ("isotp", 3, "", [8]),
        ("isotp", 8, "", [8, 8, 8]),
        ("isotp", 9, "", [8, 8, 8]),
        ("isotp", 20, FD, [32]),
        ("isotp", 70, FD, [64, 8, 16]),
    ],
)
def test_round_trip(tmp_path, can_id, carrier, length, bus, sizes):
    rig, payload = rig_for(tmp_path, carrier, length, bus, can_id=can_id), bytes(range(length))
    assert rig.hear(*rig.send(payload)) == [payload]
    frames, planned = rig.heard, rig.vehicle.secured[0].frames()
    assert [len(data) for _, data, _ in frames] == sizes
    assert sorted((i, len(data), flags) for i, data, flags in frames) == sorted(planned)
    assert rig.last == (can_id, FD_FLAGS if length > 8 else 0)
    assert rig.delivered[0][1]
    assert rig.hear(*frames) == []
    rig.wait(2)
    assert rig.rejected == {"replay": 1}


@pytest.mark.parametrize("carrier", ["inline", "append", "companion", "isotp"])
def test_no_flipped_bit_is_delivered(tmp_path, carrier):
    rig = rig_for(tmp_path, carrier, {"inline": 8, "isotp": 3}.get(carrier, 4))
    frames = rig.send(b"dat" if carrier == "isotp" else b"data")
    for number, frame in enumerate(frames):
        for bit in range(8 * len(frame[1])):
            assert rig.hear(*frames[:number], flipped(frame, bit), *frames[number + 1 :]) == []
            rig.wait(2)
    assert sum(rig.rejected.values()) == 64
    assert rig.hear(*frames)


def test_a_frame_that_grew_to_fd_is_delivered_as_the_classic_one(tmp_path):
    rig = rig_for(tmp_path, "append", 8, FD)
    frames = rig.send(b"12345678")
    assert frames[0][2] == FD_FLAGS
    assert rig.hear(*frames) == [b"12345678"]
    assert rig.last[1] == 0


def test_inline_trailer_stays_in_place_and_bytes_past_it_are_zeroed(tmp_path):
    rig = rig_for(tmp_path, "inline", 8, keys="length_bytes = 2\nheader_bytes = 1\n")
    ((can_id, data, _),) = rig.send(b"?ab?????")
    assert data[:4] == b"\2ab\1"
    assert data[7:] == b"\0"
    assert rig.hear((can_id, data[:7] + b"X", FD_FLAGS)) == [data]
    assert rig.last == (can_id, FD_FLAGS)


def test_inline_in_a_longer_frame(tmp_path):
    rig = rig_for(tmp_path, "inline", 8, keys="length_bytes = 2\n")
    (frame,) = rig.send(b"ab")
    assert rig.hear((frame[0], frame[1][:6], 0), frame) == [frame[1]]
    assert rig.rejected == {"bad_length": 1}


@pytest.mark.parametrize(
    ("carrier", "keys"),
    [
        ("append", "header_bytes = 1\n"),
        ("companion", "header_bytes = 2\n"),
        ("isotp", "dynamic_length = true\n"),
    ],
)
def test_dynamic_length(tmp_path, carrier, keys):
    rig = rig_for(tmp_path, carrier, 27, FD, keys)
    for length in range(28):
        assert rig.hear(*rig.send(b"x" * length)) == [b"x" * length]


def test_wrong_lengths(tmp_path):
    rig = rig_for(tmp_path, "append")
    with pytest.raises(InputError, match="Door takes 4 bytes, not 5"):
        rig.send(b"12345")
    assert rig.hear((0x100, b"data", 0), (0x100, b"", 0), (0x100, b"1234567", 0)) == []
    assert rig.rejected == {"no_trailer": 1, "bad_length": 2}


def test_other_forms_of_a_secured_id_never_reach_programs(tmp_path):
    rig, plain = rig_for(tmp_path, "append", receivers="B\n" + message("Other", 0x101, sender="C")), []
    for station in rig.stations.values():
        station.ports["pt"].fallback = lambda *frame: plain.append(frame[0])
    rig.hear(*((can_id, b"data", 0) for can_id in (0x100, 0x100 | EXTENDED, 0x100 | REMOTE, 0x101)))
    assert set(plain) == {0x101}
    assert rig.rejected["wrong_frame_type"] == 2


def test_j1939_matches_any_priority_from_one_source(tmp_path):
    rig = rig_for(tmp_path, "append", keys="source_address = 3\n", can_id=EXTENDED | 0x18FEF1FE)
    ((can_id, data, _),) = rig.send(b"data")
    assert can_id == EXTENDED | 0x18FEF103
    assert rig.hear((EXTENDED | 0x18FEF104, data, 0), (EXTENDED | 0x0CFEF103, data, 0)) == [b"data"]
    assert rig.last[0] == EXTENDED | 0x0CFEF103


def test_failing_hsm_fails_closed_and_recovers(tmp_path, monkeypatch):
    rig, calls = rig_for(tmp_path, "append"), []
    frames = rig.send(b"data")

    def failing(data):
        calls.append(data)
        if len(calls) != 3:  # the third is a wrong MAC, after which the search fails too
            raise HsmError("gone")
        return bytes(16)

    with monkeypatch.context() as patch:
        patch.setattr(rig.key, "cmac", failing)
        with pytest.raises(SendError, match="gone"):
            rig.send(b"data")
        assert rig.hear(*frames, *frames) == []
    assert rig.rejected == {"unavailable": 1, "bad_mac": 1}
    assert sum(event.kind == "hsm_failed" for event in rig.events) == 3
    assert rig.hear(*frames) == [b"data"]


def test_before_a_nodes_first_keys_nothing_counts_and_later_it_is_no_key(tmp_path):
    rig = rig_for(tmp_path, "append")
    rig.verifier().rekey(NO_KEYS)
    for listening in (False, True):
        rig.verifier().listen(listening)
        assert rig.hear(*rig.send(b"data")) == []
    assert rig.rejected == {"no_key": 1}


class TestCompanion:
    @pytest.fixture
    def rig(self, tmp_path):
        return rig_for(tmp_path, "companion")

    def test_trailers_may_lag_behind_32_payloads(self, rig):
        sent = [b"%4d" % n for n in range(33)]
        payloads, trailers = zip(*map(rig.send, sent), strict=True)
        assert rig.hear(*payloads, *trailers[1:]) == sent[1:]
        assert rig.rejected == {"no_trailer": 1}

    def test_a_trailer_is_tried_against_the_oldest_payload_and_the_three_newest(self, rig):
        payloads, trailers = zip(*(rig.send(b"pdu%d" % n) for n in range(6)), strict=True)
        assert rig.hear(*payloads, trailers[1], trailers[2], trailers[3]) == [b"pdu3"]

    def test_but_not_against_one_that_a_match_has_passed(self, rig):
        payloads, trailers = zip(*(rig.send(b"pdu%d" % n) for n in range(8)), strict=True)
        assert rig.hear(*payloads[:2], trailers[1], *payloads[2:], *trailers[2:]) == [
            b"pdu%d" % n for n in range(1, 8)
        ]

    def test_a_match_consumes_one_of_equal_payloads(self, rig):
        (a, _), (b, second), (c, third) = (rig.send(b"same") for _ in range(3))
        assert rig.hear(a, b, c, second, third) == [b"same"] * 2
        rig.wait(0.24)
        assert rig.rejected == {}
        rig.wait(0.01)
        assert rig.rejected == {"no_trailer": 1}

    def test_failed_trailer_and_its_payload_are_one_rejection(self, rig):
        payload, trailer = rig.send(b"data")
        assert rig.hear(payload, flipped(trailer, 20), *rig.send(b"data")) == [b"data"]
        rig.wait(1)
        assert rig.rejected == {"bad_mac": 1}

    def test_junk_trailers_evict_nothing(self, rig):
        payload, trailer = rig.send(b"data")
        assert rig.hear(payload, *[flipped(trailer, 20)] * 9, trailer) == [b"data"]
        rig.wait(1)
        assert rig.rejected == {"bad_mac": 1, "no_payload": 8}

    def test_trailer_may_come_first(self, rig):
        payload, trailer = rig.send(b"data")
        assert rig.hear(trailer, payload) == [b"data"]
        rig.wait(1)
        assert rig.rejected == {}

    def test_each_part_expires_in_its_own_time(self, rig):
        (first, _), (second, trailer) = rig.send(b"1st "), rig.send(b"2nd ")
        rig.hear(trailer)
        for frame in (first, flipped(first)):
            rig.wait(0.0625)
            rig.hear(frame)
        expected = [
            {},
            {"no_payload": 1},
            {"no_payload": 1, "no_trailer": 1},
            {"no_payload": 1, "no_trailer": 2},
        ]
        assert [rig.wait(0.0625) or rig.rejected for _ in expected] == expected
        assert rig.hear(second) == []

    def test_wrong_lengths(self, rig):
        payload, trailer = rig.send(b"data")
        assert rig.hear((payload[0], b"data+", 0), payload, (trailer[0], trailer[1] + b"+", 0)) == []
        assert rig.rejected == {"bad_length": 2}

    def test_long_trailer_is_padded(self, tmp_path):
        rig = rig_for(tmp_path, "companion", bus=FD, keys="mac_bits = 96\n")
        payload, trailer = rig.send(b"data")
        assert len(trailer[1]) == 16
        assert rig.hear(payload, trailer) == [b"data"]

    def test_message_link_must_fit(self, tmp_path):
        rig = rig_for(tmp_path, "companion", keys="link_bits = 8\n")
        payload, trailer = rig.send(b"data")
        assert rig.hear(payload, flipped(trailer, 39)) == []
        assert rig.rejected == {"bad_link": 1}
        assert rig.hear(trailer) == [b"data"]


class TestObserve:
    def test_append_takes_both_forms_and_counts(self, tmp_path):
        rig = rig_for(tmp_path, "append", keys=OBSERVE)
        (frame,) = rig.send(b"good")
        rig.hear((0x100, b"bare", 0), flipped(frame, 63), frame, (0x100, b"12345", 0))
        assert rig.delivered == [(b"bare", False), (b"good", False), (b"good", True)]
        assert {event.kind for event in rig.events} == {"unverified"}
        assert rig.verifier().unverified == 2
        assert rig.rejected == {"no_trailer": 1, "bad_mac": 1, "bad_length": 1}

    def test_a_failed_fd_frame_is_delivered_as_the_classic_one(self, tmp_path):
        rig = rig_for(tmp_path, "append", 8, FD, OBSERVE)
        assert rig.hear(flipped(*rig.send(b"12345678"), 95)) == [b"12345678"]
        assert rig.last[1] == 0

    def test_a_plain_frame_that_is_as_long_as_a_secured_one_keeps_its_padding(self, tmp_path):
        assert rig_for(tmp_path, "append", 26, FD, OBSERVE).hear((0x100, b"x" * 32, FD_FLAGS)) == [b"x" * 32]

    def test_inline_delivers_the_whole_frame(self, tmp_path):
        assert rig_for(tmp_path, "inline", 8, keys=OBSERVE).hear((0x100, b"12345678", 0)) == [b"12345678"]

    def test_companion_waits_only_while_trailers_come(self, tmp_path):
        rig = rig_for(tmp_path, "companion", keys=OBSERVE)
        bare = (0x100, b"bare", 0)
        assert rig.hear(bare, (0x100, b"odd", 0)) == [b"bare", b"odd"]
        rig.wait(1)
        rig.hear(*rig.send(b"1st "), *rig.send(b"2nd "))
        payload, trailer = rig.send(b"3rd ")
        rig.hear(payload, flipped(trailer, 20))
        assert rig.delivered[2:] == [(b"1st ", False), (b"2nd ", True), (b"3rd ", False)]
        rig.wait(0.125)
        assert rig.hear(bare) == []
        rig.wait(0.125)
        assert rig.delivered[5:] == [(b"bare", False)]
        assert rig.hear(bare) == [b"bare"]


class TestSegmented:
    def test_longest_default_pdu(self, tmp_path):
        rig = rig_for(tmp_path, "isotp", 4091)
        assert rig.hear(*rig.send(b"x" * 4091)) == [b"x" * 4091]

    def test_several_receivers_use_no_flow_control(self, tmp_path):
        rig = rig_for(tmp_path, "isotp", 200, receivers="B,C")
        frames = rig.send(b"x" * 200)
        assert rig.hear(*frames) == [b"x" * 200] * 2
        assert rig.heard == frames

    def test_dead_receiver_times_out_on_our_clock(self, tmp_path):
        rig = rig_for(tmp_path, "isotp", 20)
        assert len(rig.send(b"1" * 20) + rig.send(b"2" * 20)) == 1
        rig.wait(1)
        assert rig.events[-1].reason == "no_flow_control"
        assert rig.hear() == [b"2" * 20]

    def test_queue_is_bounded(self, tmp_path):
        rig = rig_for(tmp_path, "isotp", 20)
        with pytest.raises(SendError, match="still under way"):
            for _ in range(20):
                rig.send(bytes(20))

    def test_separation_time_is_kept(self, tmp_path):
        rig = rig_for(tmp_path, "isotp", 20)
        rig.send(bytes(20))
        rig.stations["A"].ports["pt"].receive(0x101, b"\x30\x00\x05", 0, rig.now)
        assert [len(rig.take()), rig.wait(0.004) or len(rig.take()), rig.wait(0.002) or len(rig.take())] == [
            1,
            0,
            1,
        ]

    def test_reassembly_is_bounded_in_size_and_time(self, tmp_path):
        rig = rig_for(tmp_path, "isotp", 20)
        rig.hear((0x100, bytes.fromhex("1000ffffffff0000"), 0), (0x100, b"\x21" + bytes(7), 0))
        assert rig.rejected == {"bad_transfer": 1}
        assert rig.heard[-1][1][0] == 0x32
        rig.hear((0x100, bytes.fromhex("1018000000000000"), 0))
        rig.wait(1)
        rig.hear((0x100, b"\x03abc", 0))
        assert rig.rejected == {"bad_transfer": 2, "bad_length": 1}

    def test_freshness_is_rebuilt_against_the_period_at_the_first_frame(self, tmp_path):
        toml = 'profile = "autosar-3"\nkey = "k"\nsync = { master = "A" }\n[buses.pt.messages.Door]\ndata_id = 7\n'
        rig = Rig(tmp_path, toml + 'carrier = "isotp"\n', message(length=20, receivers="B,C"))
        rig.wait(0)
        rig.hear()
        first, *rest = rig.send(b"x" * 20)
        clock = rig.stations["A"].static.clocks["pt"]
        syncs = [(clock.sync.id, clock.advance(), 0) for _ in range(5)]
        assert rig.hear(first, *syncs, *rest) == [b"x" * 20] * 2


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_counts_of_both_ends(tmp_path, mode):
    rig = Rig(tmp_path, f'{STATIC}messages.Door = {{ data_id = 1, mode = "{mode}" }}')
    (frame,) = rig.send(b"data")
    rig.hear(frame, frame)
    name, unverified = {"bus": "pt", "message": "Door"}, int(mode == "observe")
    assert rig.stations["A"].counts() == [name | {"sent": 1, "not_sent": {}, "sent_plain": 0, "own_id": 0}]
    assert rig.stations["B"].counts() == [
        name
        | {"state": "ok", "mode": mode, "verified": 1, "unverified": unverified, "rejected": {"replay": 1}}
    ]
