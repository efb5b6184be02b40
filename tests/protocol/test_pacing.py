"""ISO-TP for small receivers, and frames that a driver swaps or holds back."""

from itertools import pairwise

import pytest

from secoc_tools.simulation.wires import Controller
from tests.protocol.bench import TOML

CLASSIC = TOML.replace("data_bitrate = 2_000_000\nmac_bits = 96\n", "").replace('"gcm"', '"cmac"')
SMALL = "nodes.B = { isotp_block_frames = 2, isotp_separation_ms = 20 }"
LONG = 0x130


def watch(b, can_id):
    """The times at which its consecutive frames end."""
    times = []

    def note(frame):
        b.frames.append(frame)
        if frame[0] == can_id and frame[1][0] >> 4 == 2:
            times.append(b.world.schedule.now)

    b.wire.on_frame = note
    return times


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


def flow_controls(b, can_id):
    return {data[:3] for each, data, _ in b.frames if each == can_id and data[0] >> 4 == 3}


def test_a_small_receiver_gets_its_blocks_and_pauses(bench):
    b = bench(top=SMALL, toml=CLASSIC)
    times = watch(b, LONG)
    assert b.flows("Long", seconds=0.5)
    assert flow_controls(b, b.wire.bus.messages["Long"].flow_control_id) == {bytes([0x30, 2, 20])}
    assert min(gaps(times)) >= 0.02


def test_with_several_receivers_the_sender_keeps_to_the_slowest(bench):
    b = bench(top=SMALL, toml=CLASSIC.replace('"isotp"', '"isotp", receivers = ["B", "C"]'))
    times = watch(b, LONG)
    assert b.flows("Long", seconds=0.5)
    assert min(gaps(times)) >= 0.02


@pytest.mark.parametrize(("settings", "stmin"), [("= 0.25", 0xF3), ("= 20", 20), ("= 127", 127)])
def test_it_joins_and_takes_new_keys_at_its_own_pace(bench, settings, stmin):
    b = bench(top=f"nodes.B = {{ isotp_block_frames = 1, isotp_separation_ms {settings} }}", toml=CLASSIC)
    up, down = b.wire.bus.key_ids["B"]
    times = watch(b, down)
    b.start("S", seconds=8)
    b.rotate()
    b.wait(20)
    assert not b.status("S")["rotating"]
    assert b.flows()
    assert flow_controls(b, up) == {bytes([0x30, 1, stmin])}
    assert sorted(gaps(times))[len(times) // 4] >= float(settings[1:]) / 1000


def test_the_pause_starts_when_a_frame_has_left_the_driver(bench):
    b = bench(top=SMALL.replace("isotp_block_frames = 2, ", ""), toml=CLASSIC)
    times, controller, held = watch(b, LONG), b["A"].controllers["pt"], []
    b.send("Long", seconds=0.05)
    controller.port.departures.pending = lambda can_id: bool(held)
    controller.outbox.put, put = (lambda frame, now: held.append(frame)), controller.outbox.put
    b.wait(0.3)
    controller.outbox.put = put
    while held:
        controller.transmit(*held.pop(0))
    delivered = b.world.observer.delivered
    b.wait(0.5)
    assert b.world.observer.delivered == delivered + 1
    assert min(gaps(times)) >= 0.02


@pytest.mark.parametrize("direction", [0, 1], ids=["to the service", "to the node"])
@pytest.mark.parametrize("sequence", [1, 2, 5])
def test_a_swapped_pair_costs_a_join_nothing(bench, monkeypatch, direction, sequence):
    b = bench(toml=CLASSIC)
    can_id, transmit, held, swaps = b.wire.bus.key_ids["B"][direction], Controller.transmit, [], []

    def swapping(controller, *frame):
        first = frame[0] == can_id and frame[1][0] == 0x20 + sequence
        if first and 6 + 7 * sequence < lengths[-1]:
            return held.append(frame)
        if frame[0] == can_id and frame[1][0] >> 4 == 1:
            lengths.append(int.from_bytes(frame[1][:2]) & 0xFFF)
        transmit(controller, *frame)
        if held and frame[0] == can_id:
            swaps.append(transmit(controller, *held.pop()))

    lengths = []
    monkeypatch.setattr(Controller, "transmit", swapping)
    b.stop("B")
    b.start("S", seconds=1)
    b.start("B", seconds=0.1)
    assert swaps
    assert b["B"].machine.membership.agent.joined


def test_frames_that_a_queue_has_held_are_late_and_never_delivered(bench):
    b = bench()
    b.drive(0.2, "Door")
    b.deafen("B", [0x100, 0x101])
    start = len(b.frames)
    b.drive(1.5, "Door")
    held = [frame for frame in b.frames[start:] if frame[0] in (0x100, 0x101)]
    b.drive(4.5, "Lamp")
    b.deafen("B", [])
    events = []
    b.world.schedule.note = lambda name, event: events.append((event.kind, event.reason))
    assert not b.inject(held)
    assert [reason for kind, reason in events if kind == "rejected"] == ["late"] * 15


@pytest.mark.parametrize(("overtaken_by", "reason"), [(1, "reordered"), (33, "bad_mac")])
def test_a_frame_from_the_end_of_the_period_before_is_named_for_a_while(bench, overtaken_by, reason):
    b = bench()
    b.deafen("B", [0x100])
    held = [frame for frame in b.send() if frame[0] == 0x100]
    b.deafen("B", [])
    b.wait(0.2)
    assert all(b.flows(seconds=0.005) for _ in range(overtaken_by))
    reasons = []
    b.world.schedule.note = lambda name, event: reasons.append(event.reason)
    assert not b.inject(held)
    assert reason in reasons
