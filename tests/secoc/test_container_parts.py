"""Containers at one station, which is handed each frame."""

import pytest

from dbc.config.load import load_vehicle
from dbc.container import NO_HEADER, SHORT_HEADER, Container, Slot
from dbc.errors import InputError
from secoc.core.freshness import SendError
from secoc.core.keying import NO_KEYS
from tests.arxml import boxed
from tests.ecu import Ecu
from tests.support import cli


@pytest.fixture
def ends(tmp_path):
    def make(header, *options, **parts):
        cli("plan", boxed(header, **parts).write(tmp_path), "-o", tmp_path / "v", *options)
        return (Ecu(load_vehicle(tmp_path / "v"), name) for name in "AB")

    return make


def put(ecu, name, data, told=None):
    message = ecu.vehicle.buses["car"].messages[name]
    ecu.station.containers.send(message, data, ecu.now, (told if told is not None else []).append)


@pytest.mark.parametrize(
    ("header", "slot", "why"),
    [
        (SHORT_HEADER, Slot("B", 2, 1), "it has the header id of A"),
        (SHORT_HEADER, Slot("B", 2, 0), "its header id is 0, or too large"),
        (NO_HEADER, Slot("B", 2, 1), "it has the place of A"),
        (NO_HEADER, Slot("B", 2, 7), "it reaches past the end"),
    ],
)
def test_a_slot_that_does_not_fit_is_explained(header, slot, why):
    assert Container(header, 8, (Slot("A", 2, 1),)).misfit(slot) == why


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
