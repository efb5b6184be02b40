from dataclasses import replace

import pytest

from dbc.bus import StaticSync
from dbc.errors import SecocError
from secoc.core.freshness import SendError
from secoc.core.freshness.static_sync import SyncClock
from tests.rig import Rig, key
from tests.support import flipped, message

TOYOTA = StaticSync(0xF, 0xF, "k", None, 1000, 16, 20, 8, 2, 28, 16, 4)
BUS = 'profile = "toyota"\nkey = "k"\nsync = { master = "M" }\n[buses.pt.messages.Door]\n'


def period(trip, reset):
    return trip << 20 | reset


class Clock(SyncClock):
    def __init__(self, stored=0, **changes):
        self.saved, self.wraps = [], []
        secret = key(bytes.fromhex("8d1f3c5a7e90b2d4c6e8fa0b1d2f4163"))
        super().__init__(
            replace(TOYOTA, **changes), secret, stored, self.saved.append, lambda: self.wraps.append(1)
        )

    def hear(self, trip, reset):
        return self.follow(self.frame(period(trip, reset)))


def test_frame_is_laid_out_as_toyota_does():
    assert Clock().advance().hex() == "0001000015e30aad"


def test_a_sync_of_whole_bytes():
    frame = SyncClock(replace(TOYOTA, reset_bits=16, mac_bits=32), key(), 0, None, None).frame(0x10002)
    assert frame == b"\0\1\0\2" + key().cmac(b"\0\x0f\0\1\0\2")[:4]


def test_spare_bits_and_padding_are_ignored_and_all_others_matter():
    clock = Clock(mac_bits=25)
    frame = clock.frame(period(3, 4))
    results = [Clock(mac_bits=25).follow(flipped((0, frame, 0), bit)[1]) for bit in range(64)]
    assert results == ["bad_mac"] * 61 + [None] * 3
    assert frame[-1] & 7 == 0
    assert clock.follow(frame[:7]) == "bad_length"
    assert clock.follow(frame + b"pad") is None
    assert clock.period == period(3, 4)


def test_follower_only_moves_forward():
    clock = Clock()
    assert [clock.hear(*each) for each in ((5, 9), (5, 9), (5, 8), (4, 99), (5, 10))] == [
        None,
        None,
        "replay",
        "replay",
        None,
    ]
    assert clock.period == period(5, 10)


def test_periods_are_reserved_in_blocks_within_a_trip():
    clock = Clock()
    for reset in range(1, 8):
        clock.hear(1, reset)
    clock.hear(1, 0xFFFFE)
    assert clock.saved == [period(1, 5), period(1, 10), period(1, 0xFFFFF)]
    assert clock.reached == period(1, 0xFFFFE)
    clock.reserve(period(1, 3))
    assert clock.reached == period(1, 0xFFFFE)


def test_after_a_restart_no_sync_up_to_the_stored_one_is_followed():
    clock = Clock(period(7, 20))
    heard = [clock.hear(7, reset) for reset in (15, 16, 20, 21, 20)]
    assert heard == ["replay", "resync", "resync", None, "replay"]
    assert clock.floor == period(7, 21)


@pytest.mark.parametrize(
    ("old", "new", "window", "wraps"),
    [
        (0xFFF0, 1, 16, True),
        (0xFFFF, 16, 16, True),
        (0xFFEF, 1, 16, False),
        (0xFFFF, 17, 16, False),
        (0xFFFF, 0, 16, False),
        (0xFFFF, 1, 0, False),
    ],
)
def test_trip_wrap_window(old, new, window, wraps):
    clock = Clock(period(old, 5), trip_wrap_window=window)
    assert (clock.hear(new, 2) is None) == bool(clock.wraps) == wraps
    if wraps:
        assert clock.period == clock.floor == clock.reached == period(new, 2)
        assert clock.saved == [clock.exact] == [1 << 36 | period(new, 2)]


def test_replays_cannot_wrap_the_trip_a_second_time():
    clock = Clock(period(0xFFFF, 5))
    assert [clock.hear(*each) for each in ((1, 1), (1, 2), (0xFFFF, 5), (1, 1))] == [
        None,
        None,
        None,
        "replay",
    ]
    assert clock.saved[1] == 1 << 36 | period(1, 6)
    restarted = Clock(clock.saved[-1])
    assert [restarted.hear(1, 1), restarted.hear(0xFFFF, 10)] == ["replay", None]


def test_master_begins_a_trip_at_each_start_and_when_resets_run_out():
    master = Clock(5 << 2 | 1, reset_bits=2, trip_bits=3, trip_wrap_window=0)
    periods = [divmod(master.period_in(master.advance()), 4) for _ in range(6)]
    assert periods == [(6, 1), (6, 2), (6, 3), (7, 1), (7, 2), (7, 3)]
    assert master.saved == [6 << 2 | 3, 7 << 2 | 3]
    with pytest.raises(SendError, match="spent"):
        master.advance()


def test_a_sync_that_cannot_be_stored_is_not_followed():
    def full(value):
        raise SecocError("the disk is full")

    clock = SyncClock(TOYOTA, key(), 0, full, None)
    with pytest.raises(SecocError):
        clock.follow(clock.frame(period(1, 1)))
    assert clock.period < 0


def test_vehicle_through_missed_forged_and_replayed_syncs_and_restarts(tmp_path):
    rig = Rig(tmp_path, BUS, message(length=8))

    def sync():
        rig.wait(1)
        return rig.take()

    def exchange():
        frames = rig.send(b"data")
        return frames if rig.hear(*frames) else None

    with pytest.raises(SendError, match="no sync"):
        rig.send(b"data")
    rig.hear((0x100, bytes(8), 0))
    assert rig.rejected == {"no_sync": 1}
    recorded = sync()
    rig.hear(*recorded)
    recorded += exchange()
    sync()  # missed by all
    rig.stations["A"].ports["pt"].receive(*sync()[0], rig.now)  # heard only by the sender
    recorded += exchange()
    rig.hear(flipped(sync()[0], 30), recorded[0])
    assert exchange()
    assert rig.stations["A"].ports["pt"].rejected["sync"] == 2
    rig.restart("B")
    assert rig.hear(*recorded) == []
    for _ in range(5):
        rig.hear(*sync())
    assert exchange()
    assert rig.hear(*recorded) == []
