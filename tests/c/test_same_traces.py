"""One node runs in Python and in C at once. Given the same frames, both must do the same."""

from collections import Counter, defaultdict
from random import Random

import pytest

from dbc.frames import EXTENDED, REMOTE, padded
from keymgmt.session.time.frames import TimeKind, kind_of
from secoc_tools.simulation.hosts import NodeHost
from tests.c.host import CHost
from tests.protocol.bench import Bench
from tests.support import message

pytestmark = pytest.mark.c

TIMEKEEPER = 'timekeepers = ["T"]\n'
CLASSIC = {
    "Append": (0x100, 3, ""),
    "Inline": (0x110, 8, 'carrier = "inline", freshness_bits = 5, mac_bits = 27'),
    "Companion": (0x120, 8, ""),
    "Extended": (0x8000_0130, 2, "freshness_bits = 12, mac_bits = 36"),
    "Linked": (0x140, 8, 'carrier = "companion", link_position_bits = 3, link_bits = 9, mac_bits = 40'),
    "Short": (0x150, 1, 'carrier = "isotp", mac_bits = 32'),
    "Long": (0x160, 30, 'carrier = "isotp", mac_bits = 128, freshness_bits = 64'),
    "Broadcast": (
        0x170,
        20,
        'carrier = "isotp", receivers = ["B", "T"], header_bytes = 2, dynamic_length = true',
    ),
    "Watched": (0x180, 3, 'mode = "observe"'),
    "WatchedPair": (0x190, 8, 'mode = "observe"'),
    "WatchedInline": (0x1A0, 8, 'mode = "observe", carrier = "inline", mac_bits = 28'),
    "Varying": (0x1B0, 3, "dynamic_length = true, mac_bits = 32"),
    "Shared": (0x1C0, 2, 'senders = ["A", "T"], mac_bits = 40'),
    "Empty": (0x1D0, 0, 'receivers = ["B"]'),
}
FD = {
    "Append": (0x100, 8, "mac_bits = 64"),
    "Padded": (0x110, 20, "mac_bits = 72, freshness_bits = 33"),
    "Inline": (0x120, 32, 'carrier = "inline", header_bytes = 1, mac_bits = 64'),
    "Companion": (0x130, 48, 'carrier = "companion", mac_bits = 96'),
    "Part": (0x140, 12, "area_offset_bytes = 2, area_length_bytes = 6, mac_bits = 40"),
    "Tail": (0x150, 12, "area_offset_bytes = 1, mac_bits = 40, brs = false"),
    "Varying": (0x160, 16, "dynamic_length = true, header_bytes = 1, mac_bits = 48"),
    "Long": (0x170, 200, 'carrier = "isotp"'),
    "Single": (0x180, 24, 'carrier = "isotp"'),
    "Small": (0x190, 2, "mac_bits = 32, fd = false"),
}
J1939 = {
    "Speed": (0x8CF0_0403, 8, "source_address = 3"),
    "Order": (0x8C00_FE03, 3, 'source_address = 3, carrier = "append", mac_bits = 32'),
    "Unheard": (0x98FE_F103, 3, 'source_address = 3, receivers = ["T"]'),
}
BUSES = {
    "classic": ("", "", CLASSIC),
    "fd": ("data_bitrate = 2_000_000\n", "", FD),
    "j1939": ("", 'BA_ "ProtocolType" "J1939";\n', J1939),
}
REPLAYED_WITHIN_S = 0.9  # Python names a replay among 128 PDUs, and C among those of two periods


def same_bytes(count):
    return bytes(range(7, 7 + count))


class Record:
    """Where one core counts a spoiled ISO-TP transfer once, the other may count it twice."""

    def __init__(self):
        self.delivered, self.rejected = defaultdict(list), defaultdict(Counter)
        self.sent, self.plain = [], []

    def note_event(self, event):
        if event.message and event.kind in ("rejected", "unverified", "other_source"):
            self.rejected[event.message][event.reason or event.kind] += 1


class RecordedPython(NodeHost):
    def _deliver(self, secured, payload, can_id, data, flags, now):
        self.record.delivered[secured.name].append((payload is not None, can_id, data, flags))

    def _transmit(self, controller, *frame):
        self.record.sent.append(frame)
        super()._transmit(controller, *frame)

    def _report(self, event):
        self.record.note_event(event)


class RecordedC(CHost):
    """Its frames go nowhere."""

    def deliver(self, secured, *delivery):
        self.record.delivered[secured.name].append(delivery)

    def _transmit(self, controller, *frame):
        self.record.sent.append(frame)

    def _report(self, event):
        self.record.note_event(event)


class Twins:
    def __init__(self, folder, kind, name):
        keys, attributes, messages = BUSES[kind]
        dbc = "BU_: A B T\n" + "".join(message(n, can_id, size) for n, (can_id, size, _) in messages.items())
        toml = "".join(f"messages.{n} = {{ {options} }}\n" for n, (*_, options) in messages.items())
        self.b = b = Bench(folder, "", toml=TIMEKEEPER + keys + toml, dbc=dbc + attributes)
        self.messages = list(b.wire.bus.secured)
        self.ids = {can_id for secured in self.messages for can_id, _, _ in secured.frames()}
        self.both = self.python, self.c = [
            kind(b.world, b[name].role) for kind in (RecordedPython, RecordedC)
        ]
        for host in self.both:
            host.hardware.keys.contents = b[name].hardware.keys.contents
            host.random, host.record = same_bytes, Record()
            host.start()
        b.world.nodes[name], self.c.record.plain = self.python, self.c.plain
        for host in self.both:
            host.controllers["pt"].port.fallback = self._hear_plain(host)
        self.c.controllers["pt"].side = 1
        controller = self.python.controllers["pt"]
        controller.hear = lambda _, frame, injected: self.hear(frame)
        b.start("TAB", seconds=0.5)

    def _hear_plain(self, host):
        if host is self.c:
            return host.controllers["pt"].port.fallback
        return lambda *frame: host.record.plain.append(frame[:3])

    def hear(self, frame):
        for host in self.both:
            host.run(host.controllers["pt"].port.receive, *frame, self.b.world.schedule.now)


def payload_for(secured, random):
    return random.randbytes(random.choice([*secured.layout.lengths, secured.length]))


def spoiled(frame, random, recorded):
    can_id, data, flags = frame
    bit = (1 << random.randrange(8 * len(data) or 1)) if data else 0
    size = padded(random.randrange(65 if flags else 9))
    j1939 = [can_id ^ 1 << 27, can_id ^ 1 << 9, can_id ^ 1] if can_id >> 16 & 0x1FFF else []
    return random.choice(
        [
            [],
            [frame, frame],
            [random.choice(recorded), frame],
            [(can_id, (int.from_bytes(data) ^ bit).to_bytes(len(data)), flags)],
            [(can_id, random.randbytes(len(data)), flags), frame],
            [(can_id, data[:size].ljust(size, b"\0"), flags)],
            [(can_id | REMOTE, b"", 0), frame],
            [(can_id ^ EXTENDED if not j1939 else random.choice(j1939), data, flags), frame],
            [(0x555, data, flags), frame],
        ]
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", BUSES)
def test_receivers_give_the_same_verdicts(tmp_path, kind, seed):
    twins, random, recorded = Twins(tmp_path, kind, "B"), Random(seed), []
    b, ids = twins.b, twins.ids
    held_back = []

    def hear(controller, frame, injected):
        if frame[0] not in ids:
            return twins.hear(frame)
        recorded.append(frame)
        b.world.schedule.at(b.world.schedule.now + REPLAYED_WITHIN_S, recorded.pop, 0)
        chance = random.random()
        if chance < 0.04:
            return held_back.append(frame)
        for each in [*(spoiled(frame, random, recorded) if chance < 0.25 else [frame]), *held_back]:
            twins.hear(each)
        held_back.clear()

    twins.python.controllers["pt"].hear = hear
    for _ in range(900):
        secured = random.choice(twins.messages)
        b[random.choice(secured.senders)].send(secured, payload_for(secured, random))
        b.wait(0.0173)
    b.wait(2)
    python, c = twins.python.record, twins.c.record
    assert c.plain == python.plain != []
    for secured in (each for each in twins.messages if "B" in each.receivers):
        name = secured.name
        assert c.delivered[name] == python.delivered[name] != [] and c.rejected[name], name
        assert c.rejected[name] == python.rejected[name] or secured.segmented, name
    assert {"bad_mac", "replay"} <= sum(c.rejected.values(), Counter()).keys()


@pytest.mark.parametrize("kind", BUSES)
def test_senders_make_the_same_frames(tmp_path, kind):
    twins, random = Twins(tmp_path, kind, "A"), Random(1)
    for _ in range(400):
        secured = random.choice(twins.messages)
        payload = payload_for(secured, random)
        for host in twins.both:
            host.send(secured, payload)
        twins.b.wait(0.0173)
    python, c = ([frame for frame in host.record.sent if frame[0] in twins.ids] for host in twins.both)
    assert c == python
    assert len(c) >= 400


def test_timekeepers_make_the_same_frames(tmp_path):
    twins = Twins(tmp_path, "classic", "T")
    b, nonces = twins.b, Random(1)
    for name in "ABBAB":
        b[name].random = nonces.randbytes
        b.restart(name)
        b.drive(2, "Append")
    b.wait(20)
    b.drive(2, "Append")
    own_id, requests = b.time_ids["T"], (TimeKind.REQUEST_HEAD, TimeKind.REQUEST_TAIL, TimeKind.WAKING_TAIL)
    python, c = (
        [data for can_id, data, _ in host.record.sent if can_id == own_id and kind_of(data) not in requests]
        for host in twins.both
    )
    assert c == python
    assert len(c) > 80
