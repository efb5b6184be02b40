"""The short way for the usual frame must do just what the long one does, also when something fails."""

import pytest

from tests.c.binding import CEvent, Controller, Result
from tests.protocol.bench import DBC, TOML

pytestmark = pytest.mark.c

DOOR = 0


def warmed(b):
    """The first frame of a period takes the long way."""
    assert b.flows(seconds=0.001)
    return b


def send(b):
    """By the message's number. Returns the result, and the frames."""
    host, door = b["A"], b.wire.bus.messages["Door"]
    payload = b.world.next_payload(door)
    b.world.observer.sealed(door, None, payload, 0, host.revoked_in)
    return host.machine.send(DOOR, payload), b.wait(0.001)


@pytest.mark.parametrize("length", [4, 5, 8, 19, 48])
@pytest.mark.parametrize("mac_bits", [24, 56, 96])
def test_both_ways_make_the_same_frames(bench, length, mac_bits):
    files = {
        "dbc": DBC.replace("Door: 4", f"Door: {length}"),
        "toml": TOML.replace("Door = {}", f"Door = {{ mac_bits = {mac_bits}, freshness_bits = 8 }}"),
        "top": "",
    }
    short, long = warmed(bench(**files)), warmed(bench(**files))
    door = long.wire.bus.messages["Door"]
    for _ in range(3):
        payload = long.world.next_payload(door)
        long.world.observer.sealed(door, None, payload, 0, 1)
        assert send(short) == (long["A"].machine.send_frame(door.id, payload, door.flags), long.wait(0.001))
    assert short["B"].machine.count(CEvent.VERIFIED) == 4


def test_a_port_need_not_take_reports_or_states(bench):
    b = bench("T")
    for name in "AB":
        b[name].without |= {"report", "state_changed"}
    b.start("AB")
    assert [send(warmed(b))[0] for _ in range(2)] == [Result.OK] * 2
    assert (b["A"].machine.count(CEvent.SENT), b["B"].machine.count(CEvent.VERIFIED)) == (4, 4)
    assert [b["B"].machine.message_state(number) for number in (DOOR, 99)] == ["ok", "never"]


def test_a_refused_frame_uses_no_counter(bench):
    b = warmed(bench())
    b["A"].takes_frames = False
    assert {send(b)[0] for _ in range(300)} == {Result.PORT_FAILED}
    b["A"].takes_frames = True
    assert b.flows(seconds=0.001)


def test_at_bus_off_nothing_is_offered(bench):
    b = warmed(bench())
    b["A"].machine.call("secoc_note_controller", 0, Controller.BUS_OFF)
    assert send(b) == (Result.PORT_FAILED, [])


@pytest.mark.parametrize("fails", ["use_key", "cipher"])
def test_when_aes_fails_nothing_leaves_and_nothing_is_delivered(bench, fails):
    b = warmed(bench())
    for name in "BA":
        setattr(b[name], fails, lambda *_: None)
        result, frames = send(b)
        assert b[name].machine.count(CEvent.CRYPTO_FAILED)
    assert (result, frames, b["B"].machine.count(CEvent.VERIFIED)) == (Result.PORT_FAILED, [], 1)
