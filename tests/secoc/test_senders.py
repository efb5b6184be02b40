"""What each carrier's sending end takes, refuses and counts."""

import pytest

from dbc.config.load import load_vehicle
from dbc.errors import InputError
from dbc.frames import FD, FD_FLAGS
from secoc.core.freshness import SendError
from tests.ecu import Ecu
from tests.support import STATIC, message, write_vehicle

CARRIERS = ("inline", "append", "companion", "isotp")
FD_BUS = "data_bitrate = 2_000_000\n"
GO_ON = (0x101, b"\x30\x00\x00", 0)


@pytest.fixture
def ecu(tmp_path):
    def make(carrier, length=None, keys="", bus=""):
        toml = f'{STATIC}{bus}[buses.pt.messages.Door]\ndata_id = 7\ncarrier = "{carrier}"\n{keys}'
        dbc = message(length=length or (8 if carrier == "inline" else 4))
        return Ecu(load_vehicle(write_vehicle(tmp_path, toml, dbc)), "A")

    return make


def outcome(a):
    return a.counts()["sent"], a.counts()["not_sent"]


@pytest.mark.parametrize("carrier", CARRIERS)
class TestEveryCarrier:
    def test_what_goes_out_is_counted_as_sent(self, ecu, carrier):
        a = ecu(carrier)
        assert a.sender().send(0x100, b"data", 0, 0) is None
        assert outcome(a) == (1, {})

    def test_what_the_port_drops_is_not(self, ecu, carrier):
        a = ecu(carrier)
        a.drops[0x100] = "link_down"
        assert a.sender().send(0x100, b"data", 0, 0) == "link_down"
        assert outcome(a) == (0, {"link_down": 1})

    def test_a_wrong_length_is_counted_and_reported(self, ecu, carrier):
        a = ecu(carrier)
        with pytest.raises(InputError, match="bytes, not 5"):
            a.send(b"12345")
        assert outcome(a) == (0, {"bad_length": 1})
        assert [(event.kind, event.reason) for event in a.events] == [("not_sent", "bad_length")]

    def test_nothing_goes_out_after_the_station_has_closed(self, ecu, carrier):
        a = ecu(carrier)
        a.station.close()
        with pytest.raises(SendError, match="has been stopped"):
            a.send()
        assert a.take() == []
        assert outcome(a) == (0, {"no_key": 1})

    def test_a_payload_that_fits_is_resigned_as_it_would_be_sent(self, ecu, carrier):
        a = ecu(carrier)
        a.sender().resign(0x100, b"data", 0, 0)
        assert a.take() == ecu(carrier).send()


def test_a_payload_is_not_cut_to_be_resigned(ecu):
    with pytest.raises(InputError, match="not 8"):
        ecu("inline").sender().resign(0x100, b"12345678", 0, 0)


def test_the_error_names_the_range_of_a_dynamic_length(ecu):
    with pytest.raises(InputError, match="takes 0 to 3 bytes, not 4"):
        ecu("append", 3, "header_bytes = 1").send(b"1234")


@pytest.mark.parametrize("keys", ["", "header_bytes = 1"])
def test_a_programs_fd_padding_is_not_part_of_the_payload(ecu, keys):
    padded, bare = (ecu("append", 10, keys, FD_BUS).send(data) for data in (b"0123456789??", b"0123456789"))
    assert padded == bare


def test_an_inline_frame_is_filled_up_to_the_dbcs_length(ecu):
    ((_, data, _),) = ecu("inline", 8, "length_bytes = 2").send(b"ab")
    assert data[6:] == bytes(2)


def test_a_one_byte_payload_keeps_its_header(ecu):
    ((_, data, _),) = ecu("append", 3, "header_bytes = 1").send(b"x")
    assert data[:2] == b"\1x"


@pytest.mark.parametrize("keys", ["", "header_bytes = 1"])
@pytest.mark.parametrize(("length", "given", "sent"), [(3, 0, 0), (3, FD, FD), (8, 0, FD_FLAGS), (8, FD, FD)])
def test_a_frame_has_the_programs_flags_or_those_that_its_length_needs(ecu, keys, length, given, sent):
    ((_, _, flags),) = ecu("append", length, keys, FD_BUS).send(bytes(length), flags=given)
    assert flags == sent


def test_a_dropped_trailer_counts_as_a_dropped_message(ecu):
    a = ecu("companion")
    a.drops[0x101] = "queue_full"
    a.send()
    assert outcome(a) == (0, {"queue_full": 1})


class TestSegmented:
    @pytest.fixture
    def a(self, ecu):
        return ecu("isotp", 8)

    def test_the_station_is_busy_until_the_last_segment(self, a):
        a.send(bytes(8))
        assert a.station.busy
        a.hear(GO_ON)
        assert not a.station.busy

    def test_a_station_of_single_frames_is_never_busy(self, ecu):
        a = ecu("append")
        a.send()
        assert not a.station.busy

    def test_sixteen_wait_behind_a_transfer(self, a):
        for _ in range(17):
            a.send(bytes(8))
        with pytest.raises(SendError, match="still under way"):
            a.send(bytes(8))
        assert a.counts()["not_sent"] == {"queue_full": 1}

    def test_a_transfer_ends_with_the_first_frame_that_the_port_drops(self, a):
        a.drops[0x100], ends = "link_down", []
        assert a.sender().send(0x100, bytes(8), 0, 0, ends.append) == "link_down"
        assert ([error.reason for error in ends], a.sender().busy) == (["link_down"], False)

    def test_a_payload_that_loses_its_key_while_it_waits_is_counted_and_not_sent(self, a):
        a.send(bytes(8))
        a.send(bytes(8))
        a.station.close()
        a.hear(GO_ON)
        assert [data[0] for _, data, _ in a.take()] == [0x21]
        assert outcome(a) == (1, {"no_key": 1})

    def test_an_earlier_failure_is_not_raised_again(self, a):
        a.disk.full = True
        with pytest.raises(SendError, match="disk is full"):
            a.send(bytes(8))
        a.disk.full = False
        assert a.send(bytes(8))

    @pytest.mark.parametrize(("passive", "answers"), [(False, 1), (True, 0)])
    def test_only_an_active_receiver_sends_flow_control(self, a, passive, answers):
        b = Ecu(a.vehicle, "B", passive=passive)
        b.hear(*a.send(bytes(8)))
        assert len(b.take()) == answers


def test_while_it_is_diverted_nothing_reaches_the_bus(ecu):
    a, held = ecu("append"), []
    a.sender().divert(lambda can_id, payload, flags, now, done: held.append(payload))
    assert a.send() == []
    assert held == [b"data"]
    a.sender().divert(None)
    assert len(a.send()) == 1


@pytest.mark.parametrize("carrier", CARRIERS)
class TestAnotherSender:
    def test_its_frame_is_counted_and_reported(self, ecu, carrier):
        a = ecu(carrier)
        a.hear((0x100, b"data", 0))
        assert a.counts()["own_id"] == 1
        assert [(event.kind, event.frame) for event in a.events] == [("own_id", "100#64617461")]

    def test_nobody_is_blamed_where_a_link_gives_frames_back(self, ecu, carrier):
        a = ecu(carrier)
        a.ports["pt"].hears_itself = True
        a.hear((0x100, b"data", 0))
        assert a.counts()["own_id"] == 0


def test_a_sender_says_whether_it_is_diverted(ecu):
    sender = ecu("append").sender()
    assert not sender.diverted
    sender.divert(print)
    assert sender.diverted
    sender.divert(None)
    assert not sender.diverted


@pytest.mark.parametrize("carrier", ["append", "companion"])
def test_a_diverted_receiver_verifies_its_frames_only_when_they_are_given_back(ecu, carrier):
    a, held = ecu(carrier), []
    b = Ecu(a.vehicle, "B")
    (receiver,) = b.station.receivers.values()
    receiver.divert(lambda *call: held.append(call))
    assert b.hear(*a.send(b"held")) == []
    for listener, *frame in held:
        listener(*frame)
    assert b.delivered == [b"held"]
    receiver.divert(None)
    assert b.hear(*a.send(b"live")) == [b"live"]


def test_a_new_sender_has_no_key(ecu):
    a = ecu("append")
    sender = a.plane.sender(a.sender().message, a.ports["pt"], a.timers, a.events.append, pytest.fail)
    assert sender.keying.keys == ()
