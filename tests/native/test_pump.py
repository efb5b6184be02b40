"""What only the native plane has to get right: it runs ahead of Python, and owns counters and queues."""

import errno
from contextlib import closing
from functools import partial

import pytest

from dbc.frames import ERROR
from keymgmt.hsm import Key
from secoc.core.keying import NO_KEYS
from secoc.links.link import FD_FRAME
from tests.ecu import Ecu
from tests.gateway.diagnosed import Workshop, write_diagnosed
from tests.gateway.layouts import COMPANION, ISOTP, plain, route, secured
from tests.gateway.planes import NativeGateway
from tests.support import flipped

ALL = ("id = 0x400", "mask = 0x400")
BACKLOG_ITEMS = 1024


@pytest.fixture
def g(pumped):
    return pumped([secured(), secured(can_id=0x140)], route("a", "b", "resign"))


@pytest.fixture
def source(g):
    return Ecu(g.vehicle, "Source")


def listen(g, handler, bus="a"):
    """Returns a time frame, which Python answers with `handler`."""
    can_id = g.vehicle.buses[bus].key_sync_id
    g.ports[bus].listen(can_id, lambda *frame: handler())
    g.load(g.vehicle.routes)
    return can_id, b"", 0


def run_without_python(g, *frames):
    for frame in frames:
        g.write(frame)
        g.plane.pump.step(g.now)
    return g.take()


def verifier_of(g):
    (receiver,) = g.station.receivers.values()
    return receiver.verifier


class TestAheadOfPython:
    def test_frames_cross_while_python_is_busy(self, g, source):
        sync = listen(g, lambda: None)
        assert len(run_without_python(g, sync, *source.send(), *source.send())) == 2

    def test_a_frame_behind_a_time_frame_is_judged_by_the_new_time_and_keeps_its_place(self, g, source):
        sync = listen(g, partial(setattr, g.clock, "period", 20))
        source.clock.period = 20
        assert run_without_python(g, sync, *source.send(b"1111"), *source.send(b"2222")) == []
        g.settle()
        far = Ecu(g.vehicle, "On_b")
        far.clock.period = 20
        assert far.hear(*g.take()) == [b"1111", b"2222"]
        assert g.counts()["not_sent"] == {} == verifier_of(g).rejected

    def test_what_such_a_frame_leaves_to_python_does_not_queue_a_second_time(self, pumped):
        g = pumped([secured(), secured(ISOTP)], route("a", "b", "resign"))
        (sender,), sent_by_then = g.station.senders.values(), []
        sync = listen(g, partial(setattr, g.clock, "period", 20))
        later = listen(g, lambda: sent_by_then.append(sender.sent), "b")
        source = Ecu(g.vehicle, "Source")
        source.clock.period = 20
        run_without_python(g, sync, *source.send())
        g.hear(later, bus="b")
        assert sent_by_then == [1]

    def test_a_forgery_that_has_waited_is_rejected_once(self, g, source):
        sync = listen(g, lambda: None)
        run_without_python(g, sync, flipped(*source.send()), *source.send())
        g.settle()
        assert len(g.take()) == 1
        assert verifier_of(g).rejected == {"bad_mac": 1}

    def test_a_key_is_gone_before_the_frame_that_says_so_leaves(self, g, source):
        verifier_of(g).rekey(NO_KEYS)
        g.ports["a"].transmit(0x7F1, b"ack", 0)
        assert run_without_python(g, *source.send()) == [(0x7F1, b"ack", 0)]

    def test_the_counts_include_what_python_has_not_seen(self, g, source):
        run_without_python(g, *source.send())
        assert g.counts()["sent"] == 1

    def test_observe_mode_ends_at_once(self, pumped):
        g = pumped([secured('mode = "observe"'), plain()], route("a", "b", "strip"))
        unsecured = (0x100, b"data", 0)
        assert g.carry(unsecured) == [unsecured]
        g.station.observe(())
        assert run_without_python(g, unsecured) == []

    def test_a_full_backlog_is_counted_and_stops_no_verified_frame(self, g, source):
        sync = listen(g, lambda: None)
        assert len(run_without_python(g, *[sync] * (BACKLOG_ITEMS + 5), *source.send())) == 1
        g.settle()
        assert g.link_counts["a", "overflows"] == 5

    def test_forgeries_do_not_fill_it_for_another_bus(self, g, source):
        heard = []
        far_sync = listen(g, partial(heard.append, 1), "b")
        sync = listen(g, lambda: None)
        run_without_python(g, sync, *[flipped(*source.send())] * (5 * BACKLOG_ITEMS))
        g.hear(far_sync, bus="b")
        assert len(heard) == 1

    def test_a_frame_that_finds_it_full_does_not_outdate_those_that_wait(self, g, source):
        sync = listen(g, lambda: None)
        forgery, genuine = flipped(*source.send()), [source.send()[0] for _ in range(11)]
        run_without_python(g, sync, forgery, *genuine[:10], *[forgery] * BACKLOG_ITEMS, genuine[10])
        g.settle()
        assert len(g.take()) == 10

    def test_a_trailer_that_came_first_is_tried_again_under_the_new_time(self, pumped):
        g = pumped([secured(COMPANION), plain()], route("a", "b", "strip"))
        sync = listen(g, partial(setattr, g.clock, "period", 20))
        source = Ecu(g.vehicle, "Source")
        source.clock.period = 20
        run_without_python(g, sync, *reversed(source.send()))
        assert g.wait(0) == [(0x100, b"data", 0)]

    def test_a_payload_does_not_expire_while_its_trailer_waits_for_python(self, pumped):
        g = pumped([secured(COMPANION), plain()], route("a", "b", "strip"))
        sync = listen(g, lambda: None)
        payload, trailer = g.sent_by_source()
        run_without_python(g, sync, payload, flipped(trailer, 20), trailer)
        assert g.wait(0.3) == [(0x100, b"data", 0)]

    def test_a_payload_does_not_expire_while_its_trailer_waits_in_the_socket(self, pumped):
        g = pumped([secured(COMPANION), plain()], route("a", "b", "strip"))
        payload, trailer = g.sent_by_source()
        run_without_python(g, payload)
        g.now += 0.3
        assert run_without_python(g, trailer) == [(0x100, b"data", 0)]

    def test_frames_that_were_held_go_before_later_ones(self, g, source):
        (receiver,), held = g.station.receivers.values(), []
        receiver.divert(lambda listener, *frame: held.append(partial(listener, *frame)))
        assert g.carry(*source.send(b"1111")) == []
        assert run_without_python(g, *source.send(b"2222")) == []
        held.pop()()
        receiver.divert(None)
        g.hear(*source.send(b"3333"))
        assert g.received_on("b") == [b"1111", b"2222", b"3333"]

    def test_a_diverted_sender_gives_its_payloads_to_python(self, g, source):
        held = []
        g.sender().divert(lambda *payload: held.append(payload))
        assert g.carry(*source.send()) == []
        g.sender().carry_now(*held.pop())
        assert g.received_on("b") == [b"data"]


class TestCounters:
    def test_a_reload_and_a_key_that_comes_back_reuse_none(self, g, source):
        (first,) = source.send()
        sent, keys, key = g.carry(first), verifier_of(g).keying, g.sender().keying
        g.load(g.vehicle.routes)
        sent += g.carry(first, *source.send())
        verifier_of(g).rekey(NO_KEYS)
        g.sender().rekey(NO_KEYS)
        g.settle()
        verifier_of(g).rekey(keys)
        g.sender().rekey(key)
        sent += g.carry(first, *source.send())
        assert len(sent) == len(set(sent)) == 3
        assert Ecu(g.vehicle, "On_b").hear(*sent) == [b"data"] * 3

    def test_a_floor_past_the_last_period_lets_nothing_in(self, g, source):
        g.clock.period = source.clock.period = 0xFFFF_FFFF
        assert len(g.carry(*source.send())) == 1
        g.clock.floor = 1 << 32
        assert g.carry(*source.send()) == []


class TestFailures:
    def test_a_key_that_cannot_be_read_fails_closed(self, g, source, monkeypatch):
        g.take_session_keys(2)
        monkeypatch.setattr(type(g.sender().keying.keys[0][0]), "export", Key.export)
        assert g.carry(*source.send()) == []
        assert verifier_of(g).rejected == {"unavailable": 1}
        assert "hsm_failed" in {event.kind for event in g.events}

    def test_a_stopped_pump_sends_nothing(self, g, source):
        g.plane.pump.stop()
        g.take_session_keys()
        assert g.carry(*source.send()) == []

    def test_a_lost_link_and_an_error_frame_reach_python(self, g):
        g.hear((ERROR | 0x40, bytes(8), 0))
        g.lose_link("b")
        assert g.error_frames == [ERROR | 0x40]
        assert g.plane.pump.link_state(0)[:2] == (0, True)
        assert [error.errno for error in g.losses] == [errno.ECONNRESET]

    def test_a_record_that_comes_in_pieces_is_one_frame(self, g, source):
        ((can_id, data, flags),) = source.send()
        for byte in FD_FRAME.pack(can_id, len(data), flags, data):
            g.sockets["a"].send(bytes([byte]))
            g.settle()
        assert g.received_on("b") == [b"data"]

    def test_a_standing_does_not_show_its_keys(self, g):
        g.take_session_keys(2)
        standing = g.sender().end.new_standing()
        assert standing.keys
        assert repr(standing.keys[0])[2:-1] not in repr(standing)


class TestQueue:
    @pytest.fixture
    def g(self, pumped):
        """Its far link takes no more, and one frame is queued."""
        top = 'gateway = { node = "G", queue_frames = 4, max_age_ms = 100 }'
        g = pumped([plain(), plain()], route("a", "b", "pass", *ALL), top=top)
        while not g.plane.pump.link_state(1)[0]:
            self.offer(g, (0x6FF, b"", 0))
        return g

    def offer(self, g, *frames):
        g.write(*frames)
        g.plane.pump.step(g.now)

    def test_the_most_urgent_goes_first_and_the_least_urgent_gives_way(self, g):
        self.offer(g, (0x500, b"1", 0), (0x450, b"", 0), (0x500, b"2", 0), (0x400, b"", 0))
        assert g.plane.pump.waiting(1, 0x500) == 2
        g.take()
        assert g.wait(0.01) == [(0x400, b"", 0), (0x450, b"", 0), (0x500, b"1", 0), (0x500, b"2", 0)]
        assert g.link_counts["b", "queue_full"] == 1

    def test_a_stale_frame_is_dropped(self, g):
        g.take()
        assert g.wait(0.11) == []
        assert g.link_counts["b", "too_old"] == 1

    @pytest.mark.parametrize("offered", [586, 2500])
    def test_segments_have_room_of_their_own_and_wait_while_others_leave(self, g, offered):
        segments = [(0x7E8, n.to_bytes(2), 0) for n in range(offered)]
        for segment in segments:
            self.offer(g, segment)
        self.offer(g, (0x400, b"", 0))
        g.take()
        left = g.wait(0.05)
        while more := g.wait(0.9):
            left += more
        assert left == [(0x400, b"", 0), (0x6FF, b"", 0), *segments[:2400]]

    def test_segments_are_dropped_once_none_has_left_for_a_second(self, g):
        self.offer(g, (0x7E8, b"", 0))
        g.take()
        assert g.wait(1.01) == []
        assert g.link_counts["b", "too_old"] == 2

    def test_what_waits_at_bus_off_is_counted(self, g):
        g.hear((ERROR | 0x40, bytes(8), 0), bus="b")
        assert g.link_counts["b", "bus_off"] == 1

    def test_what_waits_for_a_lost_link_is_counted(self, g):
        g.lose_link("b")
        assert g.link_counts["b", "link_down"] == 1


def test_a_lower_rate_after_a_reload_owes_no_more_than_its_own_burst(pumped):
    fast, slow = (
        pumped([plain(), plain()], route("a", "b", "pass", *ALL, f"max_rate_hz = {rate}"))
        for rate in (1000, 1)
    )
    assert len(fast.carry(*[(0x400, b"", 0)] * 150)) == 100
    fast.load(slow.vehicle.routes)
    fast.wait(1)
    assert len(fast.carry(*[(0x400, b"", 0)] * 3)) == 1


def test_reloads_that_change_the_routes_do_not_grow_the_table(pumped):
    g, other = (pumped([plain(), plain()], route("a", "b", "pass", f"id = {n}")) for n in (0x400, 0x401))
    for _ in range(20):
        for vehicle in (other.vehicle, g.vehicle):
            g.load(vehicle.routes)
            g.carry((0x400, b"", 0), (0x401, b"", 0))
            assert g.tally("forwarded") == [1]
    assert max(g.plane.accounts) <= g.plane.free_row + 1


def test_a_request_that_waits_for_python_is_judged_by_a_speed_that_came_after_it(native, tmp_path):
    w = Workshop(write_diagnosed(tmp_path), NativeGateway)
    with closing(w.gateway) as g:
        w.drive(speed=0)
        w.log_in()
        for bus, frames in (
            ("obd", [(0x7E0, b"\2\x11\1", 0)]),
            ("chassis", w.sensor.send(b"\1\0\0\0", "Wheels")),
        ):
            g.write(*frames, bus=bus)
            g.plane.pump.step(g.now)
        g.settle()
        assert [(can_id, data[:4]) for can_id, data, _ in g.take()] == [(0x7E8, b"\3\x7f\x11\x22")]
