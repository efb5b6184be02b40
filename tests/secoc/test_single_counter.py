import pytest

from dbc.errors import SecocError
from secoc.core.counters import CounterStore
from secoc.core.freshness import SendError
from secoc.core.freshness.single_counter import BLOCK, SEARCH_PER_FRAME, SingleCounter
from tests.rig import Rig
from tests.support import STATIC, flipped, message

DOOR = STATIC + '[buses.pt.messages.Door]\ndata_id = 7\ncarrier = "append"\n'


class Disk(CounterStore):
    writes, full = 0, False

    def save(self, values):
        if self.full:
            raise SecocError("the disk is full")
        self.writes += 1
        super().save(values)


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, DOOR)


def sender_counter(rig):
    return next(iter(rig.stations["A"].senders.values())).keying.keys[0][1]


def frames_until_heard(rig, most):
    for count in range(1, most + 1):
        rig.wait(0.01)
        if rig.hear(*rig.send(b"data")):
            return count
    return None


def test_counts_from_one_and_rides_out_255_lost_frames(rig):
    assert rig.send(b"data")[0][1][4] == 1
    for _ in range(254):
        rig.send(b"lost")
    assert rig.hear(*rig.send(b"data")) == [b"data"]


def test_replay_and_forgery_are_named(rig):
    (frame,) = rig.send(b"data")
    assert rig.hear(flipped(frame), frame, frame) == [b"data"]
    assert rig.rejected == {"bad_mac": 1, "replay": 1}
    assert rig.verifier().verified == 1
    assert [(e.kind, e.bus, e.message, e.reason) for e in rig.events][0] == (
        "rejected",
        "pt",
        "Door",
        "bad_mac",
    )


def test_one_write_per_block_for_all_messages(tmp_path):
    rig = Rig(tmp_path, DOOR + "[buses.pt.messages.Lock]\ndata_id = 8\n", message() + message("Lock", 0x200))
    rig.restart("A", disk := Disk())
    for _ in range(128):
        rig.send(b"data")
        rig.send(b"data", "Lock")
    assert disk.writes == 2
    assert list(disk.values.values()) == [129, 128]
    for _ in range(128):
        rig.send(b"data")
        rig.send(b"data", "Lock")
    assert disk.writes == 3


def test_power_cut_of_the_sender_reuses_nothing_and_a_long_skip_costs_one_frame(tmp_path):
    rig = Rig(tmp_path, f"{DOOR}reserve_frames = {BLOCK}\n")
    rig.hear(*rig.send(b"data"))
    rig.restart("A")
    assert sender_counter(rig).value == BLOCK
    (first,), (second,) = rig.send(b"1st "), rig.send(b"2nd ")
    assert rig.hear(first, first, second, first) == [b"2nd "]
    assert rig.rejected["resync"] >= 1


def test_orderly_stop_skips_nothing(rig):
    (frame,) = rig.send(b"data")
    rig.hear(frame)
    for name in "AB":
        rig.stations[name].close()
        rig.restart(name)
    assert rig.hear(frame, *rig.send(b"next")) == [b"next"]


def test_a_receiver_that_restarts_delivers_nothing_again(rig):
    old = rig.send(b"old ")
    rig.hear(*old)
    rig.wait(1)
    new = rig.send(b"new ")
    rig.hear(*new)
    rig.restart("B")
    assert rig.hear(*old, *new) == []


def test_full_disk_stops_the_sender(rig):
    rig.restart("A", disk := Disk())
    disk.full = True
    with pytest.raises(SendError, match="disk is full"):
        rig.send(b"data")
    disk.full = False
    assert rig.hear(*rig.send(b"data")) == [b"data"]


@pytest.mark.parametrize(
    ("gap", "most"), [(256, 2), (BLOCK, 2), (17 * 256, 2), (100_000, 70), (2_000_000, 1200)]
)
def test_finds_a_sender_after_a_long_gap(rig, gap, most):
    sender_counter(rig).value = gap
    assert frames_until_heard(rig, most)
    sender_counter(rig).value += 17 * 256
    assert frames_until_heard(rig, 2) == 2


def test_search_is_bounded_under_a_flood():
    counter, tried = SingleCounter(0, 64, 8, None), []
    for tick in range(1000):
        assert not counter.search(5, tried.append, 100 + tick / 1000)
    assert len(tried) == 3200 + 3 * SEARCH_PER_FRAME
    assert tried[:SEARCH_PER_FRAME] == [5 + 256 * step for step in range(1, SEARCH_PER_FRAME + 1)]


def test_a_lucky_search_gives_one_more_candidate_for_a_few_frames():
    counter = SingleCounter(0, 64, 8, None)
    assert counter.candidates(6) == [6]
    assert counter.search(5, lambda value: value == 517, 0)
    lives = 0
    while counter.candidates(6) == [6, 518]:
        counter.search(6, lambda value: False, 0)
        lives += 1
    assert lives == 8
    assert counter.value == 0
    assert counter.candidates(6) == [6]
    counter.search(5, lambda value: True, 1)
    counter.accept(1)
    assert counter.candidates(6) == [6]


def test_junk_does_not_leave_the_search_far_out(rig):
    for _ in range(200):
        rig.wait(0.01)
        rig.hear(flipped(*rig.send(b"junk")))
    assert frames_until_heard(rig, 1)
    sender_counter(rig).value += 20 * 256
    assert frames_until_heard(rig, 2)


def test_narrow_counter_stops_at_its_end(tmp_path):
    rig = Rig(tmp_path, DOOR + "freshness_full_bits = 9\nfreshness_bits = 4\nmac_bits = 28\n")
    frames = [rig.send(b"data")[0] for _ in range(1)]
    assert next(iter(rig.stores["A"].values.values())) == 7
    frames += [rig.send(b"data")[0] for _ in range(510)]
    assert len(rig.hear(*frames, *frames[-20:])) == 511
    assert next(iter(rig.stores["A"].values.values())) == 511
    with pytest.raises(SendError, match="spent"):
        rig.send(b"data")


def test_search_reaches_the_last_value_and_a_tiny_counter_still_reserves():
    assert SingleCounter(0, 9, 8, None).search(255, lambda value: value == 511, 0)
    assert SingleCounter(0, 4, 4, None).wanted == 1


def test_the_sweep_starts_again_when_it_has_reached_its_limit(monkeypatch):
    monkeypatch.setattr("secoc.core.freshness.single_counter._FARTHEST_STEP", 128)
    counter, tried = SingleCounter(0, 64, 0, None), []
    for second in range(11):
        counter.search(0, tried.append, second)
    assert [value - 1 for value in tried[16::32]] == [17, 33, 49, 17, 33, 49, 65, 81, 97, 113, 17]


def test_profile_2_lets_replays_through(tmp_path):
    rig = Rig(tmp_path, DOOR.replace("autosar-1", "autosar-2"))
    (frame,) = rig.send(b"data")
    assert rig.hear(frame, frame, flipped(frame)) == [b"data", b"data"]


def test_a_receiver_that_has_stored_ahead_recognises_even_its_senders_first_value():
    assert SingleCounter(100, 64, 8, None).search(1, (1).__eq__, 0)
