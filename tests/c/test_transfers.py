"""ISO-TP, against a partner that the test plays."""

import pytest

from dbc.frames import FD_FLAGS
from tests.c.binding import CEvent, Result, Status
from tests.c.host import segments
from tests.protocol.bench import DBC, TOML

pytestmark = pytest.mark.c

CLASSIC = 'timekeepers = ["T"]\nmessages.Long = { carrier = "isotp", flow_control_id = 0x131 }\n'
DATA, FLOW = 0x130, 0x131


@pytest.fixture
def b(bench):
    return bench("TA", toml=CLASSIC)


def answer(b, flow, seconds=0.05):
    """Returns how many segments follow."""
    start = len(b.frames)
    b.inject([(FLOW, bytes.fromhex(flow), 0)])
    b.wait(seconds)
    return sum(can_id == DATA for can_id, _, _ in b.frames[start:])


class TestSending:
    def test_it_keeps_to_the_block_size(self, b):
        b.send("Long")
        assert [answer(b, "300300") for _ in range(6)] == [3, 3, 3, 3, 3, 0]

    @pytest.mark.parametrize(("separation", "least_ms"), [("0a", 10), ("f5", 1), ("80", 127), ("fa", 127)])
    @pytest.mark.parametrize("without", [(), ("pending",)], ids=["whole port", "no pending"])
    def test_it_keeps_to_the_separation(self, b, separation, least_ms, without):
        times = []
        b["A"].without.update(without)
        b.restart("A")
        b.send("Long")
        b.wire.on_frame = lambda frame: frame[0] == DATA and times.append(b.world.schedule.now)
        answer(b, f"3003{separation}", seconds=0.5)
        assert len(times) == 3
        assert least_ms <= 1000 * (times[2] - times[1]) + 1e-6 <= least_ms + 1.01

    def test_one_at_a_time(self, b):
        b.send("Long")
        b.send("Long")
        assert b["A"].result == Result.BUSY
        assert b["A"].machine.has(Status.SENDING)

    @pytest.mark.parametrize("answers", [[], ["320000"], ["3f0000"], ["310000"] * 17, ["30", "210000"]])
    def test_it_gives_up(self, b, answers):
        b.send("Long")
        assert not any(answer(b, flow, seconds=0) for flow in answers)
        b.wait(1.1)
        assert b["A"].machine.count(CEvent.NOT_SENT) == 1
        assert not b["A"].machine.has(Status.SENDING)

    def test_it_waits_when_it_is_told_to(self, b):
        b.send("Long")
        assert [answer(b, flow, seconds=0.9) for flow in ("310000", "310000", "300000")] == [0, 0, 15]

    def test_a_full_controller_only_delays_it(self, b):
        b.start("B")
        b["A"].takes_frames = False
        b.send("Long")
        b["A"].takes_frames = True
        b.wait(0.1)
        assert b["B"].machine.count(CEvent.VERIFIED) == 1

    @pytest.mark.parametrize("toml", [CLASSIC, TOML], ids=["classic", "fd"])
    def test_more_than_4095_bytes(self, bench, toml):
        b = bench("TAB", toml="max_pdu_bytes = 6000\n" + toml, dbc=DBC.replace(": 100", ": 5000"))
        assert b.flows("Long", seconds=1)

    def test_a_node_that_both_sends_and_receives_it(self, bench):
        keys = 'carrier = "isotp", senders = ["A", "B"], receivers = ["A", "B"]'
        b = bench("TAB", toml=f'timekeepers = ["T"]\nmessages.Long = {{ {keys} }}\n')
        assert b.flows("Long", seconds=0.1)
        assert b.flows("Long", seconds=0.1)
        assert [b[name].machine.count(CEvent.VERIFIED) for name in "AB"] == [1, 1]


class TestReceiving:
    @pytest.mark.parametrize(
        "frames",
        [
            [""],
            ["01"],
            ["0000"],
            ["07aabb"],
            ["1010aabb"],
            ["1003aabbccddeeff"],
            ["100000000000aabb"],
            ["21aabbccddeeff00", "22aabbccddeeff00"],
            ["40aabbccddeeff00"],
            ["1020aabbccddeeff"],
            ["1020aabbccddeeff", "22aabbccddeeff00", "23aabbccddeeff00"],
        ],
    )
    def test_a_spoiled_transfer_is_counted_once(self, b, frames):
        b.start("B")
        b.inject((DATA, bytes.fromhex(frame), 0) for frame in frames)
        b.wait(1.1)
        assert b["B"].machine.count(CEvent.BAD_TRANSFER) == 1
        assert b.flows("Long", seconds=0.1)

    def test_one_that_is_too_long_is_refused_at_once(self, b):
        b.start("B")
        b.inject([(DATA, bytes.fromhex("1fffaabbccddeeff"), 0)])
        b.wait(0.01)
        assert [data[0] for can_id, data, _ in b.frames if can_id == FLOW] == [0x32]

    def test_a_single_frame_that_is_too_long(self, bench):
        b = bench("TAB", dbc=DBC.replace(": 100", ": 4"))
        b.inject([(DATA, b"\0\x3e" + bytes(62), FD_FLAGS)])
        assert b["B"].machine.count(CEvent.BAD_TRANSFER) == 1

    def test_a_whole_pdu_of_the_wrong_length(self, b):
        b.start("B")
        b.inject((DATA, data, 0) for data in segments(bytes(50)))
        assert b["B"].machine.count(CEvent.BAD_LENGTH) == 1

    def test_a_transfer_that_outlasts_three_periods(self, b):
        b.start("B")
        b.deafen("B", [DATA])
        b.send("Long")
        answer(b, "300000")
        b.deafen("B", [])
        for frame in [frame for frame in b.frames if frame[0] == DATA]:
            b.inject([frame])
            b.wait(0.24)
        assert b["B"].machine.count(CEvent.VERIFIED) == 1
