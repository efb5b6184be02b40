"""Key messages over ISO-TP, between two ends and beside junk."""

import pytest

from dbc.config.load import load_vehicle
from keymgmt.session.channels import MAX_REQUEST_BYTES
from keymgmt.session.errands import UnderwayError
from secoc.core.key_channels import KeyChannels
from secoc.core.port import Port
from secoc.core.timers import Timers
from tests.support import quiet, write_vehicle

TWO_BUSES = 'messages.Door = {}\n[buses.body]\ndbc = "pt.dbc"\nmessages.Door = {}'
LONG = bytes(range(1, 21))
FIRST, SECOND, THIRD = b"\x10\x14" + LONG[:6], b"\x21" + LONG[6:13], b"\x22" + LONG[13:]
JUNK = b"\x1f\xff" + bytes(6)
GO_ON = b"\x30\x00\x00"


class End:
    def __init__(self, vehicle, side, **options):
        self.now, self.frames, self.messages, self.useful = 1.0, [], [], True
        self.underway = None
        self.timers = Timers(lambda: self.now)
        self.ports = {
            name: Port(bus, lambda *frame, name=name: self.frames.append((name, frame)), quiet)
            for name, bus in vehicle.buses.items()
        }
        self.up, self.down = vehicle.buses["pt"].key_ids["A"]
        self.channels = KeyChannels(self.ports, self.timers, side, ["A"], self._take, **options)

    def hear(self, can_id, *frames, gap_s=0):
        for data in frames:
            self.wait(gap_s)
            self.ports["pt"].receive(can_id, data, 0, self.now)

    def wait(self, seconds):
        self.now += seconds
        self.timers.run(self.now)

    def _take(self, node, route, message, now):
        if self.underway:
            raise self.underway
        self.messages.append((route, message))
        return self.useful


def talk(*ends):
    while any(end.frames for end in ends):
        for speaker in ends:
            frames, speaker.frames = speaker.frames, []
            for end in ends:
                for bus, frame in frames if end is not speaker else ():
                    end.ports[bus].receive(*frame, end.now)


@pytest.fixture(scope="module")
def vehicle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vehicle")
    return load_vehicle(write_vehicle(folder, TWO_BUSES, top='key_service.node = "S"'))


@pytest.fixture
def node(vehicle):
    return End(vehicle, "node")


@pytest.fixture
def service(vehicle):
    return End(vehicle, "service")


@pytest.mark.parametrize(("route", "arrives_on"), [(0, 0), (1, 1), (2, 0)])
def test_a_route_picks_a_bus_modulo_their_number(node, service, route, arrives_on):
    node.channels.send("A", route, LONG)
    talk(node, service)
    assert service.messages == [(arrives_on, LONG)]


def test_a_listener_hears_both_directions(vehicle, node, service):
    listener = End(vehicle, "listener")
    for end, message in ((node, b"up" * 9), (service, b"down" * 9)):
        end.channels.send("A", 0, message)
        talk(node, service, listener)
    assert listener.messages == [(0, b"up" * 9), (0, b"down" * 9)]


def test_a_listener_sends_nothing(vehicle):
    listener = End(vehicle, "listener")
    listener.hear(listener.up, FIRST, GO_ON)
    listener.hear(listener.down, FIRST, GO_ON)
    assert listener.frames == []


def test_neither_end_takes_what_comes_on_its_own_id(node, service):
    node.hear(node.up, b"\x02hi")
    service.hear(service.down, b"\x02hi")
    assert node.messages + service.messages == []


def test_only_an_answer_may_be_longer_than_a_request(node, service):
    for end in (node, service):
        end.channels.send("A", 0, bytes(MAX_REQUEST_BYTES + 1))
        talk(node, service)
    assert service.messages == []
    assert node.messages == [(0, bytes(MAX_REQUEST_BYTES + 1))]


@pytest.mark.parametrize(("useful", "rejected"), [(True, 0), (False, 1)])
def test_a_message_of_no_use_is_counted(service, useful, rejected):
    service.useful = useful
    service.hear(service.up, b"\x02hi")
    assert service.ports["pt"].rejected["key_message"] == rejected


@pytest.mark.parametrize("junk", [b"", SECOND])
def test_a_frame_outside_any_transfer_is_counted_once(service, junk):
    service.hear(service.up, junk)
    assert service.ports["pt"].rejected == {"key_message": 1}


class TestStalls:
    @pytest.fixture(autouse=True)
    def stalled(self, service):
        service.now = 0.0
        service.channels.send("A", 0, LONG)

    def test_a_transfer_counts_as_under_way_for_as_long_as_the_caller_is_patient(self, service):
        service.wait(2)
        assert service.channels.sending("A", 2.001)
        assert not service.channels.sending("A", 2)

    def test_a_finished_transfer_does_not(self, node, service):
        talk(node, service)
        assert not service.channels.sending("A")

    def test_a_new_message_waits_behind_one_that_has_only_just_stalled(self, node, service):
        service.wait(0.05)
        service.channels.send("A", 0, b"new")
        talk(node, service)
        assert node.messages == [(0, LONG), (0, b"new")]

    def test_later_it_takes_its_place(self, node, service):
        service.wait(0.051)
        service.channels.send("A", 0, b"new")
        talk(node, service)
        assert node.messages == [(0, b"new")]


class TestForgedFirstFrames:
    def test_three_do_not_end_a_transfer(self, service):
        service.hear(service.up, FIRST, JUNK, JUNK, JUNK, SECOND, THIRD)
        assert service.messages == [(0, LONG)]

    def test_any_number_do_not_end_one_that_has_got_further(self, service):
        service.hear(service.up, FIRST, SECOND, *[JUNK] * 9, THIRD, gap_s=0.001)
        assert service.messages == [(0, LONG)]

    def test_of_equals_the_oldest_gives_way(self, service):
        service.hear(service.up, *[JUNK] * 4, FIRST, *[JUNK] * 3, SECOND, THIRD, gap_s=0.001)
        assert service.messages == [(0, LONG)]

    def test_a_single_frame_gets_through_in_the_middle_of_a_transfer(self, service):
        service.hear(service.up, FIRST, b"\x02hi", SECOND, THIRD)
        assert service.messages == [(0, b"hi"), (0, LONG)]


class TestSeparation:
    def frames_after(self, service, *flow_controls):
        """How many have left after 1, 50, 100 and 150 ms."""
        service.channels.send("A", 0, bytes(100))
        service.hear(service.up, *flow_controls)
        return [[service.wait(0.001) for _ in range(ms)] and len(service.frames) for ms in (1, 49, 50, 50)]

    def test_a_long_one_is_honoured(self, service):
        assert self.frames_after(service, b"\x30\x00\x3c") == [2, 2, 3, 4]

    @pytest.mark.parametrize("order", [1, -1])
    def test_one_forged_flow_control_holds_up_one_frame_at_most(self, service, order):
        assert self.frames_after(service, *[b"\x30\x00\x7f", GO_ON][::order])[-1] == 15


class TestSwaps:
    def test_a_swapped_pair_spoils_nothing(self, service):
        service.hear(service.up, FIRST, THIRD, SECOND)
        assert service.messages == [(0, LONG)]
        assert service.ports["pt"].rejected == {}

    def test_a_frame_whose_forerunner_was_lost_goes_into_no_later_transfer(self, service):
        service.hear(service.up, *[FIRST, b"\x22" + bytes(7)] * 4, FIRST, SECOND, THIRD, gap_s=0.001)
        assert (0, LONG) in service.messages


def test_a_message_that_waits_for_a_token_is_given_again(node, service):
    node.underway = underway = UnderwayError()
    service.channels.send("A", 1, LONG)
    talk(node, service)
    assert not node.messages
    assert not node.ports["body"].rejected
    node.underway = None
    underway.then()
    assert node.messages == [(1, LONG)]


def test_the_service_may_leave_former_ids_twice(tmp_path):
    toml = "messages.Door = {}\nformer_key_ids.A = [0x500, 0x501]"
    service = End(load_vehicle(write_vehicle(tmp_path, toml, top='key_service.node = "S"')), "service")
    for _ in range(2):
        service.channels.leave_former_ids()
    service.hear(0x500, b"\x01a")
    service.hear(service.up, b"\x01b")
    assert [message for _, message in service.messages] == [b"b"]


def test_moved_ids_are_a_further_route_until_the_service_leaves_them(tmp_path):
    toml = f"former_key_ids.A = [0x500, 0x501]\n{TWO_BUSES}"
    moved = load_vehicle(write_vehicle(tmp_path, toml, top='key_service.node = "S"'))
    service, unaware = End(moved, "service", former=True), End(moved, "service")
    for _ in range(3):
        for end in (service, unaware):
            end.hear(0x500, b"\x02hi")
        service.channels.send("A", 2, b"ho")
        service.channels.leave_former_ids()
    assert (service.messages, unaware.messages) == ([(2, b"hi")], [])
    assert [can_id for _, (can_id, *_) in service.frames] == [0x501, service.down, service.down]


def test_a_message_that_waits_behind_a_slow_transfer_does_not_go_stale(node, service):
    for message in (bytes(300), b"second"):
        service.channels.send("A", 0, message)
    node.hear(node.down, service.frames.pop()[1][1])
    node.frames.clear()
    service.hear(service.up, b"\x30\x00\x28")
    for _ in range(30):
        service.wait(0.041)
    service.channels.send("A", 0, b"third")
    for _ in range(30):
        service.wait(0.041)
    talk(node, service)
    assert [message for _, message in node.messages] == [bytes(300), b"second", b"third"]
