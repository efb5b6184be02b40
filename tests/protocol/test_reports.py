"""Nodes report what they reject to the key service."""

from collections import Counter

import pytest

from dbc.planner.traffic import frame_seconds
from secoc_tools.simulation.wires import Controller
from tests.protocol.test_pacing import CLASSIC
from tests.support import flipped


def listen(b):
    """The counts that the service takes in from now on."""
    reported = Counter()

    def note(name, event):
        if getattr(event, "kind", None) == "reported":
            reported[event.node, event.message, event.reason] += event.count

    b.world.schedule.note = note
    return reported


def forgery(b, name="Door"):
    return flipped([frame for frame in b.send(name) if frame[0] == b.wire.bus.messages[name].id][-1])


@pytest.fixture
def b(bench):
    return bench("TUABCS")


def test_the_receiver_and_the_true_sender_both_report_a_forgery(b):
    reported = listen(b)
    b.inject([forgery(b)] * 50)
    b.wait(0.2)
    assert reported == {("B", "Door", "bad_mac"): 50, ("A", "Door", "own_id"): 50}


def test_a_quiet_vehicle_reports_nothing(bench):
    b = bench("")
    reported = listen(b)
    b.start("TUABCS")
    b.drive(3, "Door", "Lock", "Lamp")
    b.restart("BS")
    b.rotate()
    b.drive(3, "Door")
    assert reported == {}


def test_counts_wait_for_a_service_that_boots_late(bench):
    b = bench()
    reported = listen(b)
    b.inject([forgery(b)] * 3)
    b.drive(2, "Lamp")
    b.start("S", seconds=1)
    assert reported["B", "Door", "bad_mac"] == 3


@pytest.mark.parametrize("deaf", ["S", "B"], ids=["report lost", "receipt lost"])
def test_each_frame_is_counted_once_whatever_is_lost(b, deaf):
    reported, frame = listen(b), forgery(b)
    b.deafen(deaf, b.wire.bus.key_ids["B"])
    for _ in range(5):
        b.inject([frame] * 2)
        b.drive(0.7, "Lamp")
    b.deafen(deaf, [])
    b.drive(4, "Lamp")
    assert reported["B", "Door", "bad_mac"] == 10


def test_a_report_cannot_be_replayed_or_altered(b):
    reported, start, (up, _) = listen(b), len(b.frames), b.wire.bus.key_ids["B"]
    b.inject([forgery(b)])
    b.drive(1, "Lamp")
    (report,) = (frame for frame in b.frames[start:] if frame[0] == up)
    b.inject([report, *(flipped(report, bit) for bit in range(16, 8 * 34, 7))])
    b.drive(1, "Lamp")
    assert reported["B", "Door", "bad_mac"] == 1
    assert len(reported) == 2


def test_a_forged_or_replayed_receipt_silences_nobody(b):
    reported, start, (up, down) = listen(b), len(b.frames), b.wire.bus.key_ids["B"]
    b.inject([frame := forgery(b)])
    b.drive(1, "Lamp")
    (receipt,) = (each for each in b.frames[start:] if each[0] == down)
    b.deafen("S", [up])
    b.inject([frame])
    b.drive(0.5, "Lamp")
    b.inject([receipt, flipped(receipt, 40)])
    b.deafen("S", [])
    b.drive(2, "Lamp")
    assert reported["B", "Door", "bad_mac"] == 2


def test_a_forged_sync_is_reported(b):
    reported = listen(b)
    b.inject([(b.time_ids["T"], b"\x90" + bytes(7), 0)])
    b.wait(0.2)
    assert reported["B", None, "bad_sync"] == 1


def test_what_finds_no_room_is_still_counted(bench):
    b = bench("TUABC", toml=CLASSIC)
    reported = listen(b)
    for can_id in (0x100, 0x110, 0x120, 0x130):
        b.inject([(can_id, b"?", 0), (can_id | 1 << 30, b"", 0), (can_id, bytes(8), 0)])
    b.start("S")
    b.drive(4, "Lamp")
    of_b = {subject: count for subject, count in reported.items() if subject[0] == "B"}
    assert len(of_b) == 7
    assert of_b["B", None, "other"] > 0


def test_messages_in_observe_mode_are_not_reported(bench):
    b = bench("TABS", toml='mode = "observe"\ntimekeepers = ["T"]\nmessages.Door = {}')
    reported = listen(b)
    b.world.observer.arrived = b.world.observer.received = lambda *_: None
    b.inject([forgery(b)])
    b.wait(0.2)
    assert list(reported) == [("A", "Door", "own_id")]


@pytest.mark.parametrize(
    ("toml", "junk_hz"), [("bitrate = 1_000_000\n" + CLASSIC, 8000), (CLASSIC, 3000)], ids=["1M", "500k"]
)
@pytest.mark.slow
def test_under_a_flood_reports_take_less_than_one_percent_of_the_bus(bench, toml, junk_hz):
    b = bench("TUABCS", toml=toml)
    reported, bus, seconds = listen(b), b.wire.bus, 12
    intruder, start = Controller(b.wire, "intruder", None, None), len(b.frames)
    junk = [
        (message.id | remote, bytes(size), 0)
        for message in bus.secured
        for size in (1, 4)
        for remote in (0, 1 << 30)
    ]
    for number in range(seconds * junk_hz):
        intruder.transmit(*junk[number % len(junk)])
        b.wait(1 / junk_hz)
        if number % (junk_hz // 10) == 0:
            b.world.send(bus.messages["Lamp"])
    key_ids = {can_id for ids in bus.key_ids.values() for can_id in ids}
    busy_s = sum(
        frame_seconds(bus, can_id, len(data), flags)
        for can_id, data, flags in b.frames[start:]
        if can_id in key_ids
    )
    print(f"reports take {busy_s / seconds:.2%}")
    assert busy_s / seconds < 0.01
    assert {node for node, _, _ in reported} == set("ABCT")
