"""One suite for every link."""

import select
import socket
from contextlib import ExitStack, closing
from dataclasses import replace
from unittest.mock import Mock

import can
import pytest

from dbc.config.load import load_vehicle
from dbc.frames import EXTENDED, FD, FD_FLAGS, REMOTE
from dbc.model import Bus
from secoc.core.timers import Timers
from secoc.links import open_link
from secoc.links.hub import HUB_FRAME
from secoc.runtime.attachment import Attachment
from secoc.runtime.loop import Loop
from secoc.runtime.outbox import Outbox
from secoc.runtime.paths import hub_path, runtime_folder
from tests.rig import Rig
from tests.support import PATIENCE_S, STATIC, message, quiet, until, write_vehicle


def bus(interface, channel="vcan0", fd=True):
    return Bus("pt", interface, channel, {}, 500_000, 2_000_000 if fd else None, {}, frozenset())


@pytest.fixture(params=["softcan", "virtual", pytest.param("socketcan", marks=pytest.mark.vcan)])
def link(request):
    with ExitStack() as stack:
        yield lambda only=None, **options: stack.enter_context(
            closing(open_link(bus(request.param, **options), only))
        )


def read(link, count):
    frames = []
    while len(frames) < count:
        assert select.select([link], [], [], PATIENCE_S)[0]
        frames += [arrival[:3] for arrival in link.read()]
    return frames


def test_every_kind_of_frame_reaches_the_others_on_its_channel_in_order(link):
    sender, first, second, elsewhere = link(), link(), link(), link(channel="vcan1")
    frames = [
        (0x7FF, b"", 0),
        (1 | EXTENDED, b"12345678", 0),
        (2, b"1", FD),
        (3, bytes(range(64)), FD_FLAGS),
        (4 | REMOTE, bytes(2), 0),
    ]
    assert all(sender.write(*frame) for frame in frames)
    assert read(first, 5) == read(second, 5) == frames
    assert sender.read() == elsewhere.read() == []


def test_a_classic_link_neither_sends_nor_hears_fd(link):
    classic, modern = link(fd=False), link()
    with pytest.raises(ValueError, match="FD"):
        classic.write(1, bytes(12), FD)
    modern.write(1, bytes(12), FD)
    modern.write(2, b"", 0)
    assert read(classic, 1) == [(2, b"", 0)]


def test_a_filter_keeps_what_was_asked_for(link):
    sender, picky = link(), link(only={5})
    sender.write(5, b"", 0)
    assert read(picky, 1) == [(5, b"", 0)]


@pytest.mark.slow
def test_frames_not_read_in_time_are_counted(link):
    sender, sleeper, sent = link(), link(), 0
    while sent < 40_000:
        sent += sender.write(1, b"", 0)
    received = []
    until(
        lambda: (
            [received.extend(sleeper.read()) for _ in range(99)]
            and len(received) + sleeper.overflows() == sent
        )
    )
    assert sleeper.overflows() > 0


def test_softcan_is_as_strict_as_a_real_bus():
    with can.Bus("x", "softcan") as sender, can.Bus("x", "softcan") as receiver:
        for bad in ({"arbitration_id": 0x900}, {"data": bytes(13)}, {"data": bytes(70), "is_fd": True}):
            with pytest.raises(can.CanOperationError):
                sender.send(can.Message(is_extended_id=False, **bad))
        with socket.socket(socket.AF_UNIX) as rogue:
            rogue.connect(str(hub_path()))
            rogue.sendall(b'{"channel": "x"}\n' + HUB_FRAME.pack(1, 13, FD, b""))
            assert rogue.makefile("rb").read() == b"+"
        sender.send(can.Message(data=b"x" * 13, is_fd=True))
        assert receiver.recv(PATIENCE_S).data == b"x" * 13 + bytes(3)


def test_another_program_takes_over_when_the_hub_ends(spawn):
    hub = spawn("bus").expect("listening")
    with can.Bus("x", "softcan") as sender, can.Bus("x", "softcan") as receiver:
        hub.kill()
        assert until(lambda: sender.send(can.Message(data=b"x")) or receiver.recv(0.01)).data == b"x"


def test_outbox_sends_by_priority_and_drops_by_age_and_rank():
    outbox = Outbox(bus("softcan"), capacity=3, max_age_s=0.1)
    for can_id, data in ((0x300, b"old"), (0x300, b"new"), (0x100 << 18 | EXTENDED, b"ext"), (0x100, b"std")):
        outbox.put((can_id, data, 0), 0)
    order = [(outbox.peek(0.1)[1], outbox.pop(0.1))[0] for _ in range(2)]
    assert order == [b"std", b"ext"]
    assert outbox.peek(0.1)[1] == b"new"
    assert outbox.peek(0.11) is None
    assert outbox.dropped == {"queue_full": 1, "too_old": 1}


def test_queued_companions_stay_in_pairs(tmp_path):
    rig = Rig(tmp_path, STATIC + "messages.Door.data_id = 1", message(length=8))
    outbox = Outbox(rig.vehicle.buses["pt"])
    for frame in (frame for n in range(20) for frame in rig.send(bytes([n]) * 8)):
        outbox.put(frame, 0)
    assert len(rig.hear(*((outbox.peek(0), outbox.pop(0))[0] for _ in range(40)))) == 20


def test_a_runtime_folder_that_others_control_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SECOC_RUNTIME_DIR", str(tmp_path / "run"))
    assert runtime_folder().stat().st_mode & 0o777 == 0o700
    (tmp_path / "run").chmod(0o770)
    with pytest.raises(PermissionError, match="others can write"):
        runtime_folder()
    (tmp_path / "run").chmod(0o700)
    monkeypatch.setattr("os.getuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(PermissionError, match="others can write"):
        runtime_folder()


def test_frames_that_wait_for_a_lost_link_are_each_dropped_once(monkeypatch):
    writes = Mock(side_effect=[False, OSError("gone")])
    monkeypatch.setattr("secoc.links.softcan.SoftcanLink.write", writes)
    model = bus("softcan")
    with (
        closing(Loop("test")) as loop,
        closing(Attachment(loop, model, Outbox(model), quiet, patient=False)) as attachment,
    ):
        attachment.port.transmit(1, b"", 0)
        attachment.port.transmit(2, b"", 0)
        loop.timers.run(loop.timers.next)
        assert attachment.status()["dropped"] == {"link_down": 2}
        assert attachment.link is None


@pytest.mark.parametrize("piece", [1, 50, 72, 100, 5000])
def test_softcan_puts_together_frames_that_the_stream_has_cut(monkeypatch, piece):
    frames, got = [(n, bytes([n] * 8), 0) for n in range(100)], []
    stream = b"".join(HUB_FRAME.pack(can_id, 8, 0, data) for can_id, data, _ in frames)
    ours, hub = socket.socketpair()
    monkeypatch.setattr("secoc.links.softcan._connect", lambda: ours)
    hub.send(b"+")
    with closing(open_link(bus("softcan"))) as link, hub:
        for at in range(0, len(stream), piece):
            hub.send(stream[at : at + piece])
            got += [arrival[:3] for arrival in link.read() + link.read()]
    assert got == frames


class TestSegments:
    def drain(self, outbox, now, frame_s):
        left = []
        while frame := outbox.peek(now):
            left.append(frame)
            outbox.pop(now)
            now += frame_s
        return left

    @pytest.mark.parametrize("can_id", [0x7E8, EXTENDED | 0x18DAF110, EXTENDED | 0x1CEB2103, 0x612])
    def test_a_whole_transfer_waits_for_a_slow_bus_behind_more_urgent_frames(self, can_id):
        outbox = Outbox(replace(bus("softcan"), diagnostic_ids={0x612}), capacity=4, max_age_s=0.1)
        frames = [(can_id, n.to_bytes(2), 0) for n in range(586)]
        for frame in (*frames, (0x100, b"", 0)):
            outbox.put(frame, 0)
        assert self.drain(outbox, 0, frame_s=0.005) == [(0x100, b"", 0), *frames]

    def test_they_are_dropped_once_none_has_left_for_a_second(self):
        outbox = Outbox(bus("softcan"))
        outbox.put((0x7E8, b"", 0), 0)
        assert outbox.peek(1.01) is None
        assert outbox.dropped == {"too_old": 1}

    def test_a_flood_of_them_is_bounded_and_pushes_nothing_else_out(self):
        outbox = Outbox(bus("softcan"), capacity=4)
        for can_id in (EXTENDED | 0x1FFFFFFF, *[0x700] * 3000):
            outbox.put((can_id, b"", 0), 0)
        assert len(outbox) == 2401
        assert outbox.dropped == {"queue_full": 600}


def test_a_queue_keeps_the_bus_fed_in_the_middle_of_a_long_batch(tmp_path, monkeypatch):
    model, now = load_vehicle(write_vehicle(tmp_path)).buses["pt"], [0]
    monkeypatch.setattr("secoc.runtime.clock.now", lambda: now[0])
    attachment = Attachment.__new__(Attachment)
    attachment.outbox, attachment._retry = Outbox(model), Timers(lambda: now[0]).timer(quiet)
    attachment.link, attachment.health, attachment._offered = Mock(), Mock(state="active"), 0
    for now[0], has_room, queued in [(0, False, 1), (0.0005, True, 2), (0.001, True, 0)]:
        attachment.link.write.return_value = has_room
        attachment._transmit(0x100, b"data", 0)
        assert attachment.queued == queued
