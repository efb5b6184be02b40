"""The order in which a node's thread reads its links and runs its timers."""

import socket
from contextlib import closing
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from secoc.runtime.loop import Loop
from tests.support import PATIENCE_S


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("secoc.runtime.clock.now", lambda: clock.now)
    return clock


@pytest.fixture
def link():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        yield ours, theirs


@pytest.mark.parametrize("held_up_at", [b"payload", b"other"])
def test_a_frame_that_came_while_the_thread_was_held_up_goes_before_its_timeout(clock, link, held_up_at):
    (ours, theirs), seen = link, SimpleQueue()
    frames = [b"payload", b"other", b"trailer"]

    def read():
        seen.put(frame := ours.recv(16))
        if frame == held_up_at:
            clock.now += 1  # as a write to slow flash would

    with closing(Loop("test")) as loop:
        loop.watch(ours.fileno(), read)
        loop.timers.timer(lambda now: seen.put("timeout")).set(0.25)
        for frame in frames:
            theirs.send(frame)
        loop.start()
        assert [seen.get(timeout=PATIENCE_S) for _ in range(4)] == [*frames, "timeout"]


def test_a_link_that_is_never_empty_does_not_keep_a_timer_waiting(clock, link):
    (ours, theirs), fired = link, SimpleQueue()

    def leave_unread():
        clock.now += 1

    with closing(Loop("test")) as loop:
        loop.watch(ours.fileno(), leave_unread)
        loop.timers.timer(fired.put).set(0.25)
        theirs.send(b"junk")
        loop.start()
        assert fired.get(timeout=PATIENCE_S) <= 3


@pytest.mark.parametrize(("held_up_s", "stalls"), [(0, []), (1, [101])])
def test_a_timer_that_is_set_to_the_past_is_no_stall(clock, link, held_up_s, stalls):
    (ours, theirs), fired, seen = link, SimpleQueue(), []

    def read():
        ours.recv(16)
        loop.timers.timer(fired.put).set(0)
        clock.now += held_up_s

    with closing(Loop("test")) as loop:
        loop.on_stall = seen.append
        loop.watch(ours.fileno(), read)
        clock.now = 100
        theirs.send(b"frame")
        loop.start()
        fired.get(timeout=PATIENCE_S)
    assert seen == stalls
