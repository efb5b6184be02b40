"""Python is the reference. Given the same frames, the pump must send the same and count the same."""

import random
from collections import Counter
from contextlib import closing, suppress

import pytest

from dbc.frames import EXTENDED, FD_FLAGS, REMOTE, padded
from secoc.core.freshness import SendError
from tests.ecu import Ecu
from tests.gateway.layouts import COMPANION, INLINE, J1939, plain, route, routed, secured
from tests.gateway.planes import Gateway, NativeGateway
from tests.support import flipped, message

pytestmark = pytest.mark.usefixtures("native")

ODD = "mac_bits = 27, freshness_bits = 5"
TO_ANYONE = EXTENDED | 0x0CEFFF0B
NEIGHBOURS = message("Named", EXTENDED | 0x0CEF210B) + message("Broadcast", EXTENDED | 0x18FEF10B)
LAYOUTS = {
    "append": ([secured(), secured(can_id=0x140)], route("a", "b", "resign")),
    "odd bits": ([secured(ODD), secured(COMPANION)], route("a", "b", "resign")),
    "inline": ([secured(INLINE, length=8), secured(fd=True)], route("a", "b", "resign", "max_rate_hz = 20")),
    "header": (
        [secured(INLINE, "header_bytes = 1", length=8), plain(length=3)],
        route("a", "b", "strip"),
    ),
    "dynamic": (
        [secured("dynamic_length = true", "header_bytes = 1", length=20, fd=True), plain(length=20, fd=True)],
        route("a", "b", "strip"),
    ),
    "companion": ([secured(COMPANION, length=8), secured(length=8, fd=True)], route("a", "b", "resign")),
    "linked": (
        [secured(COMPANION, "link_bits = 8", "link_position_bits = 4", length=8), plain(length=8)],
        route("a", "b", "strip"),
    ),
    "area": ([secured("area_offset_bytes = 1", "area_length_bytes = 2"), plain()], route("a", "b", "strip")),
    "gmac beyond": (
        [secured(fd=True), secured('algorithm = "gmac"', fd=True)],
        route("a", "b", "resign"),
    ),
    "chain": (
        [secured(COMPANION), secured(), secured()],
        route("a", "b", "forward") + route("b", "c", "resign"),
    ),
    "j1939": (
        [secured(J1939, can_id=TO_ANYONE, dbc=NEIGHBOURS), secured(J1939, can_id=TO_ANYONE, dbc=NEIGHBOURS)],
        route("a", "b", "resign")
        + route("a", "b", "pass", 'messages = ["Named", "Broadcast"]')
        + route("a", "b", "pass", "id = 0x8000000C", "mask = 0xFF"),
    ),
}


class Pair:
    """One gateway on each plane."""

    def __init__(self, vehicle):
        self.both = Gateway(vehicle), NativeGateway(vehicle)

    def hear(self, frame):
        reference, pump = (gateway.carry(frame) for gateway in self.both)
        assert pump == reference, frame
        return reference

    def wait(self, seconds):
        reference, pump = (gateway.wait(seconds) for gateway in self.both)
        assert pump == reference

    def check_counts(self):
        reference, pump = self.both
        assert pump.station.counts() == reference.station.counts()
        for column in ("forwarded", "dropped"):
            assert pump.tally(column) == reference.tally(column)
        events = [Counter((e.kind, e.message, e.reason) for e in gateway.events) for gateway in self.both]
        assert events[0] == events[1]

    def close(self):
        self.both[1].close()


def damaged(rng, frame):
    can_id, data, flags = frame
    length = padded(rng.randrange(65)) if flags else rng.randrange(9)
    return rng.choice(
        [
            flipped(frame, rng.randrange(8 * len(data))) if data else frame,
            (can_id, data.ljust(length, b"\xaa")[:length], flags),
            (can_id | REMOTE, bytes(4), 0),
            (can_id ^ 1, data, flags),
            (can_id | EXTENDED, data, flags),
        ]
    )


def genuine(rng, source):
    message = source.sender().message
    can_id = message.id ^ (rng.getrandbits(29) & message.free_bits)
    with suppress(SendError):
        return source.send(
            rng.randbytes(rng.choice(message.layout.lengths)), can_id=can_id, flags=message.flags
        )
    return []


def disturb(rng, source, pair):
    """Time, keys and modes change, but not everywhere at once."""
    match rng.randrange(8):
        case 0 | 1:
            pair.wait(rng.choice([0.01, 0.1, 0.3]))
        case 2:
            source.clock.period += 1
        case 3 | 4:
            for gateway in pair.both:
                gateway.clock.period = source.clock.period
        case 5:
            for gateway in pair.both:
                gateway.clock.floor = gateway.clock.period
        case 6:
            observed = source.vehicle.secured if rng.random() < 0.4 else ()
            for gateway in pair.both:
                gateway.station.observe(observed)
        case 7:
            generation = rng.randrange(10, 1000)
            source.take_session_keys(generation)
            generations = rng.sample([generation, generation + 1000], 2)
            for gateway in pair.both:
                gateway.take_session_keys(*generations)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_through_forgeries_replays_delays_and_changes(tmp_path, layout):
    vehicle = routed(tmp_path, *LAYOUTS[layout], session=True)
    rng, source, sent, delayed, crossed = random.Random(layout), Ecu(vehicle, "Source"), [], [], 0
    with closing(Pair(vehicle)) as pair:
        for _ in range(1500):
            for frame in genuine(rng, source):
                sent.append(frame)
                if rng.random() < 0.1:
                    delayed.append(frame)
                else:
                    crossed += len(pair.hear(frame))
            chance = rng.random()
            if chance < 0.2:
                pair.hear(damaged(rng, rng.choice(sent[-3:])))
            elif chance < 0.3:
                pair.hear(rng.choice(sent[-200:]))
            elif chance < 0.45 and delayed:
                pair.hear(delayed.pop(0))
            elif chance < 0.6:
                disturb(rng, source, pair)
        pair.wait(1)
        pair.check_counts()
        assert pair.both[1].plane.ends
        assert crossed > 50


def test_every_standard_id_in_each_of_its_forms(tmp_path):
    sides = [secured(COMPANION, fd=True), secured(can_id=0x140, fd=True)]
    everything = [route("a", "b", "pass", f"id = {value}", "mask = 0x600") for value in (0x200, 0x80000000)]
    with closing(Pair(routed(tmp_path, sides, route("a", "b", "resign"), *everything, session=True))) as pair:
        forms = [(0, 0), (0, FD_FLAGS), (REMOTE, 0), (EXTENDED, 0)]
        crossed = [
            pair.hear((can_id | bits, bytes(8), flags)) for can_id in range(0x800) for bits, flags in forms
        ]
        pair.wait(1)
        pair.check_counts()
    assert 0 < sum(map(len, crossed)) < len(crossed)


def test_every_j1939_destination_and_priority(tmp_path):
    with closing(Pair(routed(tmp_path, *LAYOUTS["j1939"], session=True))) as pair:
        crossed = [
            pair.hear(
                (EXTENDED | remote | priority << 26 | pgn << 16 | destination << 8 | address, bytes(8), 0)
            )
            for remote in (0, REMOTE)
            for priority in (0, 3, 7)
            for pgn in (0xEF, 0xFE)
            for destination in range(256)
            for address in (0x0B, 0x0C)
        ]
        pair.check_counts()
    assert 0 < sum(map(len, crossed)) < len(crossed)


def test_frames_from_every_earlier_period(tmp_path):
    vehicle = routed(tmp_path, *LAYOUTS["append"], session=True)
    source, held = Ecu(vehicle, "Source"), []
    with closing(Pair(vehicle)) as pair:
        pair.hear(*source.send())
        for _ in range(20):
            held += source.send()
            for each in (source, *pair.both):
                each.clock.period += 1
        for frame in held[:-2]:
            pair.hear(frame)
        pair.check_counts()
        assert pair.both[1].station.counts()[-1]["rejected"] == {"late": 8, "bad_mac": 10}
