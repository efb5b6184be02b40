"""Each received message's state, on every plane, and what programs are told of it."""

import asyncio
import math
import queue

import can
import pytest

import secoc
from secoc.core.vitals import Vitals
from tests.support import PATIENCE_S, STATIC, cli, cli_json, flipped, frame, message, until, write_vehicle

DBC = message() + message("Lamp", 0x200) + message("Lock", 0x300)
TOML = STATIC + "messages.Door = { data_id = 1, timeout_ms = 300 }\nmessages.Lock.data_id = 2\n"
TOML += "messages.Lamp = { secured = false, timeout_ms = 300 }\n"

# What has happened at which second, and the state at second 10
STORIES = [
    (1000, [], "never"),
    (1000, [("failed", 9.5)], "failing"),
    (1000, [("failed", 9)], "never"),
    (1000, [("verified", 9.5)], "ok"),
    (1000, [("verified", 9)], "timed_out"),
    (1000, [("verified", 9.5), ("failed", 9.9)], "ok"),
    (1000, [("verified", 9), ("failed", 9.9)], "failing"),
    (1000, [("verified", 8), ("failed", 9)], "timed_out"),
    (None, [], "never"),
    (None, [("verified", 1)], "ok"),
    (None, [("verified", 1), ("failed", 1)], "ok"),
    (None, [("verified", 1), ("failed", 2)], "failing"),
    (None, [("failed", 1), ("verified", 2)], "ok"),
]


@pytest.mark.parametrize(("timeout_ms", "story", "state"), STORIES)
def test_the_state_follows_from_the_latest_frames(timeout_ms, story, state):
    vitals = Vitals(timeout_ms)
    for what, when in story:
        getattr(vitals, f"note_{what}")(when)
    assert vitals.state(10) == state


def test_it_is_looked_at_again_when_a_time_out_ends():
    vitals = Vitals(1000)
    vitals.note_verified(1)
    vitals.note_failed(1.5)
    assert [vitals.next_change(now) for now in (1.9, 2, 2.5)] == [2, 2.5, math.inf]


@pytest.fixture
def vehicle(tmp_path, open_bus):
    cli("provision", path := write_vehicle(tmp_path, TOML, DBC))
    return path


def test_a_secure_bus_is_told_of_each_change(vehicle, open_bus):
    states, timeouts, wire = queue.SimpleQueue(), [], open_bus("pt")
    callbacks = {"on_state": lambda *change: states.put(change), "on_timeout": timeouts.append}
    with can.Bus("pt", "secoc", vehicle=vehicle, node="B", **callbacks) as b:
        until(lambda: sorted(timeouts) == ["Door", "Lamp"])
        assert b.message_state("door") == "never"
        sender = open_bus("pt", vehicle, "A")
        sender.send(frame(0x100, b"data"))
        sender.send(frame(0x200, b"data"))
        assert [states.get(timeout=PATIENCE_S) for _ in range(2)] == [("Door", "ok"), ("Door", "timed_out")]
        wire.send(frame(0x100, flipped((0, bytes(wire.recv(0).data), 0))[1]))
        assert [states.get(timeout=PATIENCE_S) for _ in range(2)] == [
            ("Door", "failing"),
            ("Door", "timed_out"),
        ]
        assert sorted(timeouts) == ["Door", "Door", "Lamp", "Lamp"]
        assert [row["state"] for row in b.status()["messages"]] == ["timed_out", "never"]
        with pytest.raises(secoc.InputError, match="Lamp has no state"):
            b.message_state("Lamp")


def test_a_callback_may_send_and_may_fail(vehicle, open_bus, caplog):
    def answer(name, state):
        b.send(frame(0x555, state.encode()))
        raise ValueError

    with can.Bus("pt", "secoc", vehicle=vehicle, node="B", on_state=answer) as b:
        sender = open_bus("pt", vehicle, "A")
        sender.send(frame(0x300, b"data"))
        assert sender.recv(PATIENCE_S).data == b"ok"
        until(lambda: "a callback has failed" in caplog.text)


def test_a_node_is_told_too_and_an_unverified_frame_is_not_ok(vehicle, open_bus):
    vehicle.write_text(vehicle.read_text() + 'messages.Lock.mode = "observe"')

    async def run():
        states = asyncio.Queue()
        async with secoc.Node(vehicle, "B", on_state=lambda *change: states.put_nowait(change)) as node:
            open_bus("pt").send(frame(0x300, b"data"))
            assert ((await node.receive()).status, await states.get()) == ("unverified", ("Lock", "failing"))
            assert node.message_state("Lock") == "failing"

    asyncio.run(asyncio.wait_for(run(), PATIENCE_S))


def test_check_names_those_that_never_time_out(vehicle):
    assert cli_json("check", vehicle)["buses"]["pt"]["no_timeout"] == ["Lock"]
    assert "1 never time out, for want of a cycle time or timeout_ms: Lock" in cli("check", vehicle).stdout
