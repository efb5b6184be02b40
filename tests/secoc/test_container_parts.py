"""Containers at one station, which is handed each frame."""

import pytest

from dbc.config.load import load_vehicle
from dbc.errors import InputError
from secoc.core.containers import _all_of
from secoc.core.freshness import SendError
from secoc.core.ids import Purpose
from secoc.core.keying import NO_KEYS
from tests.arxml import boxed
from tests.ecu import Ecu
from tests.support import cli

LAMP = b"\0\0\x12\x02on"


@pytest.fixture
def ends(tmp_path):
    def make(header, *options, **parts):
        cli("plan", boxed(header, **parts).write(tmp_path), "-o", tmp_path / "v", *options)
        return (Ecu(load_vehicle(tmp_path / "v"), name) for name in "AB")

    return make


def put(ecu, name, data, told=None):
    message = ecu.vehicle.buses["car"].messages[name]
    ecu.station.containers.send(message, data, ecu.now, (told if told is not None else []).append)


def unpacked_at(ecu):
    """Fills with the name, the data, the verdict and the arrival of what a program would get."""
    got = []
    ecu.ports["car"].on_unpacked = lambda message, data, flags, *rest: got.append((message.name, data, *rest))
    return got


def sealed(ecu, content):
    return ecu.sender("Multi").sealed_pdu(content, 0)


@pytest.mark.parametrize("header", ["SHORT", "NO"])
def test_a_plain_pdu_of_the_wrong_length_is_refused(ends, header):
    sender, _ = ends(header)
    with pytest.raises(InputError, match="Lamp takes 2 bytes, not 3"):
        put(sender, "Lamp", b"abc")
    assert sender.wait(1) == []


def test_a_second_value_goes_in_a_second_frame(ends):
    sender, receiver = ends("NO")
    for value in (b"abcd", b"efgh"):
        put(sender, "Speed", value)
    assert [data[:4] for data in receiver.hear(*sender.wait(1))] == [b"abcd", b"efgh"]


def test_a_frame_must_hold_known_and_whole_pdus(ends):
    sender, _ = ends("SHORT")
    for data, text in ((b"\0\0\x77\x01a", "header id 0x77"), (b"\0\0\x12\x02a", "ends in the middle")):
        with pytest.raises(InputError, match=text):
            put(sender, "Multi", data)


def test_a_pdu_with_no_key_leaves_no_frame(ends):
    sender, _ = ends("SHORT")
    sender.sender("Speed").rekey(NO_KEYS)
    with pytest.raises(SendError):
        put(sender, "Speed", b"abcd")
    sender.station.containers.packers[sender.vehicle.buses["car"].messages["Multi"]].flush(0)
    assert sender.wait(1) == []


def test_those_who_wait_hear_that_the_container_could_not_be_secured(ends):
    (sender, receiver), told = ends("SHORT", inner=False, outer=True), []
    sender.sender("Multi").rekey(NO_KEYS)
    put(sender, "Lamp", b"ab", told)
    assert (sender.wait(1), [error.reason for error in told]) == ([], ["no_key"])
    with pytest.raises(InputError, match="Multi is sent by A"):
        put(receiver, "Lamp", b"ab")
    lamp = receiver.vehicle.buses["car"].messages["Lamp"]
    receiver.station.port_of(lamp).transmit(lamp.id, b"ab", 0)
    assert receiver.wait(1) == []


def test_a_blocked_pdu_is_not_sent(ends):
    sender, _ = ends("SHORT")
    object.__setattr__(sender.vehicle.buses["car"].messages["Lamp"], "blocked", "its signals have changed")
    with pytest.raises(SendError, match="Lamp is blocked"):
        put(sender, "Lamp", b"ab")


def test_a_plain_pdu_that_its_frame_cuts_short_is_not_delivered(ends):
    _, receiver = ends("SHORT")
    unpacked = []
    receiver.ports["car"].on_unpacked = lambda message, *_: unpacked.append(message.name)
    receiver.hear((0x90, b"\0\0\x12\x02a", 5))
    assert unpacked == []


def test_a_pdu_that_has_waited_for_the_time_comes_in_a_frame_of_its_own(ends):
    sender, receiver = ends("SHORT")
    held, frames = [], []
    receiver.ports["car"].on_unpacked = lambda message, data, *_: frames.append((message.name, data[4:8]))
    receiver.station.receivers[receiver.station.role.message("Speed")].divert(
        lambda *frame: held.append(frame)
    )
    put(sender, "Speed", b"abcd")
    assert (receiver.hear(*sender.wait(1)), frames) == ([], [])
    ((listener, *frame),) = held
    listener(*frame)
    assert frames == [("Multi", b"abcd")]


def test_a_plain_container_reaches_a_program_whole(ends):
    _, receiver = ends("SHORT", "--except", "Multi", inner=False)
    receiver.hear((0x90, b"\0\0\x12\x02ab", 5))
    assert receiver.plain == [0x90]


class TestCollecting:
    def test_a_frame_leaves_once_the_next_pdu_has_no_room(self, ends):
        sender, _ = ends("SHORT", CONTAINER_TIMEOUT=1)
        for name in (*["Speed"] * 4, "Lamp", "Lamp"):
            put(sender, name, b"abcd" if name == "Speed" else b"on")
        put(sender, "Lamp", b"")
        assert sender.take() == []
        put(sender, "Lamp", b"on")
        assert [len(data) for _, data, _ in sender.take()] == [64]

    def test_or_it_holds_more_than_its_threshold(self, ends):
        sender, _ = ends("SHORT", CONTAINER_TIMEOUT=1, THRESHOLD_SIZE=6)
        for frames in ([], [LAMP * 2]):
            put(sender, "Lamp", b"on")
            assert [data for _, data, _ in sender.wait(0)] == frames

    def test_or_its_first_pdu_has_waited_long_enough(self, ends):
        (sender, _), told = ends("SHORT", CONTAINER_TIMEOUT=1), []
        put(sender, "Lamp", b"on", told)
        assert (sender.wait(0.9995), told) == ([], [])
        assert (len(sender.wait(0.001)), told) == (1, [None])

    def test_a_whole_frame_waits_for_nothing(self, ends):
        (sender, _), told = ends("SHORT", CONTAINER_TIMEOUT=1), []
        put(sender, "Multi", LAMP * 2, told)
        assert ([data for _, data, _ in sender.take()], told) == ([LAMP * 2], [None])

    def test_a_failure_is_told_at_once_though_others_wait(self, ends):
        (sender, _), told = ends("SHORT", CONTAINER_TIMEOUT=1), []
        put(sender, "Lamp", b"on")
        packer = sender.station.containers.packers[sender.vehicle.buses["car"].messages["Multi"]]
        packer.after_leaving(told.append)(error := SendError("no_sync", ""))
        assert told == [error]

    def test_a_whole_frame_fails_with_the_first_of_its_pdus_that_does(self):
        told, error = [], SendError("no_sync", "")
        one_done = _all_of(2, told.append)
        for end in (error, None):
            one_done(end)
        assert told == [error]

    def test_a_frame_that_the_bus_drops_is_told_once(self, ends):
        (sender, _), told = ends("SHORT"), []
        sender.drops[0x90] = "bus_off"
        put(sender, "Multi", LAMP * 3, told)
        assert [error.reason for error in told] == ["bus_off"]

    @pytest.mark.parametrize(("update_bits", "kept"), [(False, b"on"), (True, b"\0\0")])
    def test_only_a_place_with_no_update_bit_keeps_its_last_value(self, ends, update_bits, kept):
        sender, _ = ends("NO", update_bits=update_bits)
        put(sender, "Lamp", b"on")
        sender.wait(1)
        put(sender, "Speed", b"abcd")
        assert [data[16:18] for _, data, _ in sender.wait(1)] == [kept]


class TestUnpacking:
    def test_each_pdu_counts_from_the_frames_arrival_and_the_frame_is_as_weak_as_its_weakest(self, ends):
        sender, receiver = ends("SHORT")
        got, port = unpacked_at(receiver), receiver.ports["car"]
        put(sender, "Speed", b"abcd")
        put(sender, "Lamp", b"on")
        receiver.now = 5
        port.replay(port.receive, *sender.wait(1), 3, 5)
        assert [(name, *rest) for name, _, *rest in got] == [
            ("Lamp", "unsecured", 3),
            ("Multi", "unsecured", 3),
        ]

    def test_a_pdu_under_an_unknown_id_stays_in_the_frame(self, ends):
        _, receiver = ends("SHORT")
        got = unpacked_at(receiver)
        receiver.hear((0x90, b"\0\0\x77\x02hi", 5))
        assert got == [("Multi", b"\0\0\x77\x02hi", "unsecured", 0)]

    def test_a_whole_pdu_is_delivered_though_the_next_is_cut_short(self, ends):
        _, receiver = ends("SHORT")
        got = unpacked_at(receiver)
        receiver.hear((0x90, LAMP + b"\0\0\x10\x08ab", 5))
        assert got[0][:2] == ("Lamp", b"on")

    def test_a_secured_pdu_that_is_not_for_this_node_is_not_taken_for_plain(self, ends):
        sender, receiver = ends("SHORT")
        bystander = Ecu(receiver.vehicle, "B", role=receiver.station.role._replace(receives=()))
        got = unpacked_at(bystander)
        put(sender, "Speed", b"abcd")
        bystander.hear(*sender.wait(1))
        assert got == []

    def test_a_repeated_pdu_stands_until_its_time_out_and_no_longer(self, ends):
        sender, receiver = ends("NO", update_bits=False)
        for name in ("Speed", "Torque"):
            put(sender, name, b"abcd")
        (frame,), got = sender.wait(1), unpacked_at(receiver)
        for receiver.now in (0.1, 0.19995, 0.2):
            receiver.hear(frame)
        assert [arrived for name, *_, arrived in got if name == "Multi"] == [0.1, 0.19995]

    def test_a_frame_with_nothing_but_old_pdus_is_a_replay(self, ends):
        sender, receiver = ends("NO", update_bits=False)
        put(sender, "Speed", b"abcd")
        ((can_id, data, flags),) = sender.wait(1)
        receiver.hear(*[(can_id, data[:8], flags)] * 2)
        assert receiver.counts("Speed")["rejected"] == {"replay": 1}


class TestASecuredContainer:
    @pytest.fixture
    def pair(self, ends):
        return tuple(ends("SHORT", inner=False, outer=True))

    def test_its_id_stays_its_senders_own(self, pair):
        assert pair[0].station.ids["car"][0x90].purpose is Purpose.OWN

    def test_a_programs_padding_is_left_behind(self, pair):
        sender, receiver = pair
        assert receiver.hear(*sender.send((LAMP * 3).ljust(32, b"\0"), "Multi")) == [LAMP * 3]

    @pytest.mark.parametrize("content", [b"", b"\0\0\x11\x03abc\0", LAMP * 3 + b"\1\2"])
    def test_it_may_be_empty_or_filled_up(self, pair, content):
        sender, receiver = pair
        port = receiver.ports["car"]
        port.replay(port.receive, (0x90, sealed(sender, content), 5), -2, 0)
        (verifier,) = (each.verifier for each in receiver.station.receivers.values())
        assert (receiver.delivered, verifier.vitals.verified_at) == ([content], -2)

    def test_only_zeros_give_a_frame_a_second_try(self, pair):
        sender, receiver = pair
        assert receiver.hear((0x90, sealed(sender, b"\0\0\x11\x03abc\xff"), 5)) == []

    def test_a_frame_that_is_shorter_than_the_trailer_has_the_wrong_length(self, pair):
        pair[1].hear((0x90, b"abc", 5))
        assert pair[1].counts("Multi")["rejected"] == {"bad_length": 1}
