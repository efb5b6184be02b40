"""What "secoc.h" promises of each call."""

from ctypes import c_size_t

import pytest
from msgspec.structs import replace

from dbc.frames import FD_FLAGS, REMOTE
from secoc_tools.firmware.tables import Tables
from tests.c.binding import FOREVER, CEvent, Controller, Result, Status
from tests.c.build import load
from tests.c.flash import Flash
from tests.c.node import CNode
from tests.protocol.bench import DBC, TOML
from tests.support import message

pytestmark = pytest.mark.c

DOOR, LOCK, SECRET, LONG = range(4)  # at B; A has no Lock
A_DOOR, A_LONG = 0, 2


def send(b, number, data, name="A", seconds=0.05):
    """Returns the result. The observer is told that the payload is genuine."""
    host, results = b[name], []
    b.world.observer.sealed(host.machine.tables.messages[number], None, data, 0, host.revoked_in)
    host.run(lambda: results.append(host.machine.send(number, data)))
    b.wait(seconds)
    return results[0]


def counts(host):
    return {event.name: count for event in list(CEvent)[:-1] if (count := host.machine.count(event))}


class TestSend:
    def test_by_its_constant(self, bench):
        b = bench()
        assert send(b, A_DOOR, b"open") == Result.OK
        assert counts(b["A"]) == {"SENT": 1}
        assert counts(b["B"]) == {"VERIFIED": 1}

    @pytest.mark.parametrize("length", [0, 3, 5, 64, 65, 70_000])
    def test_a_wrong_length(self, bench, length):
        b = bench()
        assert send(b, A_DOOR, bytes(length)) == send(b, A_LONG, bytes(length)) == Result.BAD_LENGTH
        assert counts(b["B"]) == {}

    def test_a_length_that_is_right_only_in_its_low_bits(self, bench):
        node = bench()["A"].machine
        assert node.call("secoc_send", A_DOOR, b"open", c_size_t(2**32 + 4)) == Result.BAD_LENGTH

    @pytest.mark.parametrize("carrier", ["append", "inline"])
    def test_in_observe_mode_with_no_time_it_goes_as_the_dbc_draws_it(self, bench, carrier):
        keys = f'mode = "observe", carrier = "{carrier}", mac_bits = 24, freshness_bits = 8'
        length = 8 if carrier == "inline" else 4
        dbc = DBC.replace("Door: 4", f"Door: {length}")
        b = bench("A", dbc=dbc, toml=TOML.replace("Door = {}", f"Door = {{ {keys} }}"))
        assert send(b, A_DOOR, b"open", seconds=0.3) == Result.OK
        assert [data for can_id, data, _ in b.frames if can_id == 0x100] == [b"open".ljust(length, b"\0")]
        b["A"].takes_frames = False
        assert send(b, A_DOOR, b"open") == Result.PORT_FAILED

    def test_a_payload_with_the_padding_of_can_fd(self, bench):
        b = bench(dbc=DBC.replace("Door: 4", "Door: 10"))
        b.world.observer.sealed(b.wire.bus.messages["Door"], None, b"ten bytes.", 0, 1)
        assert send(b, A_DOOR, b"ten bytes.\0\0") == Result.OK
        assert counts(b["B"]) == {"VERIFIED": 1}

    def test_what_is_not_its_to_send(self, bench):
        b = bench(toml=TOML.replace("Door = {}", 'Door = { carrier = "companion", companion_id = 0x101 }'))
        a, bus = b["A"].machine, b.wire.bus
        assert b["B"].machine.send(DOOR, b"open") == a.send(99, b"open") == Result.NOT_OURS
        ids = 0x101, 0x110, 0x100 | REMOTE, 0x8000_0100, b.time_ids["A"], *bus.key_ids["A"]
        assert {a.send_frame(can_id, b"open") for can_id in ids} == {Result.NOT_OURS}
        assert a.send_frame(0x555, b"open", bus=1) == Result.NOT_OURS

    def test_a_plain_frame_goes_as_it_is(self, bench):
        b = bench()
        assert b["A"].machine.send_frame(0x555, b"twelve bytes", FD_FLAGS) == Result.OK
        assert {b["A"].machine.send_frame(0x555, bytes(n), FD_FLAGS) for n in (9, 65)} == {Result.BAD_LENGTH}
        b.wait(0.01)
        assert b["B"].plain == [(0x555, b"twelve bytes", FD_FLAGS)]

    @pytest.mark.parametrize("carrier", ["append", "companion"])
    def test_a_full_controller(self, bench, carrier):
        b = bench(toml=TOML.replace("Door = {}", f'Door = {{ carrier = "{carrier}" }}'))
        b["A"].takes_frames = False
        assert send(b, A_DOOR, b"open") == b["A"].machine.send_frame(0x555, b"") == Result.PORT_FAILED
        b["A"].takes_frames = True
        assert counts(b["A"]) == {"NOT_SENT": 1}
        assert b.flows()

    @pytest.mark.parametrize(("number", "data"), [(A_DOOR, b"open"), (A_LONG, bytes(100))])
    def test_the_first_after_power_up_is_held(self, bench, number, data):
        b = bench("TB")
        b.start("A", seconds=0)
        assert send(b, number, data, seconds=0.2) == Result.OK
        assert counts(b["B"]) == {"VERIFIED": 1}

    def test_if_no_time_comes_of_that_the_next_is_refused(self, bench):
        b = bench("AB")
        assert [send(b, A_DOOR, b"open", seconds=0.3) for _ in range(2)] == [Result.OK, Result.NO_TIME]
        assert counts(b["A"]) == {"NOT_SENT": 2}
        assert not b["A"].machine.has(Status.SENDING)

    @pytest.mark.parametrize(("number", "data"), [(A_DOOR, b"open"), (A_LONG, bytes(100))])
    def test_after_sleep_it_is_held_for_a_quarter_of_a_second(self, bench, number, data):
        b = bench()
        b.wait(20)
        b.stop("TU")
        assert send(b, number, data, seconds=0.24) == Result.OK
        assert b["A"].machine.has(Status.SENDING)
        b.wait(0.02)
        assert counts(b["A"]) == {"NOT_SENT": 1}
        assert not b["A"].machine.has(Status.SENDING)

    def test_a_counter_never_wraps(self, bench):
        b = bench()
        assert b.flows()
        for name in "AB":
            b[name].machine.call("probe_set_counters", 2**30 - 2)
        last = b.send()
        assert counts(b["B"]) == {"VERIFIED": 2}
        assert send(b, A_DOOR, b"open") == Result.COUNTER_SPENT
        assert not b.inject(last)
        b.wait(1)
        assert b.flows()

    def test_sending_ends_an_order_to_sleep(self, bench):
        b = bench()
        b["A"].run(b["A"].machine.sleep)
        assert not b["A"].machine.has(Status.AWAKE)
        assert b.flows(seconds=0.3)


class TestReceive:
    def test_each_rejection_has_its_reason(self, bench):
        b = bench()
        (genuine,) = [frame for frame in b.send() if frame[0] == 0x100]
        _, data, flags = genuine
        b.inject([genuine, (0x100, b"x" + data[1:], flags), (0x100, b"open", 0), (0x100, bytes(64), flags)])
        b.inject([(0x100, b"", 0), (0x100 | REMOTE, b"", 0), (0x8000_0100, data, flags)])
        reasons = {"REPLAY": 1, "BAD_MAC": 1, "NO_TRAILER": 1, "BAD_LENGTH": 2, "WRONG_FRAME_TYPE": 2}
        assert counts(b["B"]) == {"VERIFIED": 1} | reasons
        assert counts(b["C"]) == {}
        assert b["B"].plain == b["C"].plain == b["A"].plain == []

    def test_a_frame_of_an_earlier_period_is_a_replay_too(self, bench):
        b = bench()
        old = b.send()
        b.wait(1)
        b.send()
        b.inject(old)
        assert counts(b["B"]) == {"VERIFIED": 2, "REPLAY": 1}

    def test_with_no_timekeeper_after_sleep(self, bench):
        b = bench()
        old = b.send()
        b.wait(20)
        b.stop("TU")
        b.inject(old)
        b.wait(0.3)
        assert counts(b["B"]) == {"VERIFIED": 1, "NO_TIME": 1}

    def test_what_is_no_frame_is_not_plain(self, bench):
        node = bench()["B"].machine
        assert not node.receive(0x555, b"", bus=1)
        assert not node.receive(0x555, bytes(65))

    def test_a_remote_frame_on_a_time_id_is_nothing(self, bench):
        b = bench()
        b.inject([(b.time_ids["T"] | REMOTE, b"", 0)])
        assert counts(b["B"]) == {}
        assert b["B"].plain == []

    def test_observe_mode_needs_the_ports_consent(self, bench):
        b = bench("TA", toml=TOML.replace("Door = {}", 'Door = { mode = "observe" }'))
        b["B"].without |= {"deliver_unverified", "report"}
        b.start("B")
        b.inject([(0x100, b"open", 0)])
        assert counts(b["B"]) == {"NO_TRAILER": 1}
        assert b.flows()

    def test_in_observe_mode_a_plain_frame_that_looks_secured_comes_whole(self, bench):
        keys = 'mode = "observe", dynamic_length = true, mac_bits = 24, freshness_bits = 8'
        b, delivered = bench(toml=TOML.replace("Door = {}", f"Door = {{ {keys} }}")), []
        b["B"].deliver = lambda secured, *delivery: delivered.append(delivery)
        b.inject([(0x100, b"open", 0), (0x100, bytes(64), FD_FLAGS)])
        assert delivered == [(False, 0x100, b"open", 0)]

    def test_of_payloads_with_no_trailer_32_wait(self, bench):
        names = [f"Pair{number}" for number in range(20)]
        dbc = DBC + "".join(message(name, 0x200 + 2 * at, 8) for at, name in enumerate(names))
        b = bench(dbc=dbc, toml=TOML + "".join(f'messages.{name}.carrier = "companion"\n' for name in names))
        assert b.flows("Pair0")
        for number in range(35):
            b["B"].machine.receive(0x200, bytes([number]) * 8)
        assert counts(b["B"]) == {"VERIFIED": 1, "NO_TRAILER": 3}

    def test_a_trailer_with_a_wrong_link_verifies_nothing(self, bench):
        keys = (
            'carrier = "companion", link_position_bits = 0, link_bits = 8, mac_bits = 40, freshness_bits = 16'
        )
        b = bench(toml=TOML.replace("Door = {}", f"Door = {{ {keys} }}"))
        b.deafen("B", range(0x100, 0x110))
        payload, (can_id, trailer, flags) = [each for each in b.send() if each[0] in range(0x100, 0x110)]
        b.deafen("B", [])
        assert not b.inject([payload, (can_id, trailer[:-1] + bytes([trailer[-1] ^ 1]), flags)])
        assert counts(b["B"]) == {"BAD_LINK": 1}
        assert b.inject([(can_id, trailer, flags)])

    def test_in_observe_mode_held_sends_leave_before_a_new_one(self, bench):
        b, delivered = bench(toml=TOML.replace("Door = {}", 'Door = { mode = "observe" }')), []
        b["B"].deliver = lambda secured, verified, can_id, data, flags: delivered.append(data)
        b.wait(20)
        transmit = b["A"].transmit
        b["A"].transmit = lambda bus, can_id, *rest: can_id != 0x100 and transmit(bus, can_id, *rest)
        send(b, A_DOOR, b"1111", seconds=0.1)
        b["A"].transmit = transmit
        send(b, A_DOOR, b"2222")
        assert delivered == [b"1111", b"2222"]

    def test_a_node_that_stood_still_with_no_timekeeper_goes_on_as_before(self, bench):
        b = bench()
        b.stop("TU")
        assert b.drive(5, "Door") == 0
        now_ms = b["B"].now_ms
        b["B"].now_ms = lambda: now_ms() + 2000
        assert b.flows()

    def test_a_frame_too_long_to_be_held_is_rejected(self, bench):
        b = bench()
        b.wait(20)
        b.inject([(0x100, bytes(64), FD_FLAGS)])
        assert counts(b["B"]) == {"BAD_LENGTH": 1}

    def test_on_a_large_bus_too_it_knows_other_nodes_ids_and_lookalikes(self, bench):
        names = [f"Far{number}" for number in range(80)]
        dbc = DBC + "".join(message(name, 0x200 + at, receivers="C") for at, name in enumerate(names))
        toml = TOML + "".join(f"messages.{name} = {{}}\n" for name in [*names, "Twin"]) + "time_ids.T = 0x10"
        b = bench("TB", dbc=dbc + message("Twin", 0x8000_0010, receivers="C"), toml=toml)
        plain = [(0x555, b"open", 0), (0x8000_1200, b"open", 0)]
        b.inject([*plain, *((can_id, b"open", 0) for can_id in (0x200, 0x8000_0200, 0x8000_0100))])
        b.inject([(0x8000_0010, b"open", 0)])
        assert (b["B"].plain, counts(b["B"])) == (plain, {"WRONG_FRAME_TYPE": 1})

    def test_a_wake_loses_no_message(self, bench):
        names = [f"Pair{number}" for number in range(12)]
        dbc = DBC + "".join(message(name, 0x200 + 2 * at, 8) for at, name in enumerate(names))
        b = bench(dbc=dbc, toml=TOML + "".join(f'messages.{name}.carrier = "companion"\n' for name in names))
        b.wait(20)
        b.deafen("B", b.time_ids.values())
        for name in names:
            b.send(name, seconds=0)
        b.wait(0.1)
        b.deafen("B", [])
        b.wait(0.2)
        assert counts(b["B"]) == {"VERIFIED": 12}

    def test_a_flood_does_not_push_out_what_is_held_to_send(self, bench):
        b = bench()
        junk = [(0x100, bytes(20), FD_FLAGS)] * 20
        b.wait(20)
        b.deafen("B", b.time_ids.values())
        b.send("Lock", seconds=0)
        b.inject(junk)
        b.deafen("B", [])
        b.wait(0.2)
        assert counts(b["C"]) == {"VERIFIED": 1}

    def test_of_held_sends_the_newest_value_goes(self, bench):
        b, delivered = bench(), []
        b["B"].deliver = lambda secured, verified, can_id, data, flags: delivered.append(data)
        b.wait(20)
        for value in b"0123":
            send(b, A_DOOR, bytes([value]) * 4, seconds=0)
        b.wait(0.2)
        assert (delivered, counts(b["A"])) == ([b"3333"], {"SENT": 1, "NOT_SENT": 3})


def test_a_call_from_inside_the_port_does_nothing(bench):
    b, results = bench(), []
    node = b["B"].machine

    def deliver(*_):
        node.sleep()
        node.allow_erases(False)
        node.call("secoc_note_controller", 0, Controller.BUS_OFF)
        results.extend(
            [node.send(LOCK, b"lock"), node.send_frame(0x555, b""), node.receive(0x555, b""), node.poll()]
        )

    b["B"].deliver = deliver
    b.send()
    assert results == [Result.BUSY, Result.BUSY, False, 0]
    assert node.has(Status.AWAKE) and b.flows("Lock")


def test_a_sleeping_node_needs_no_poll(bench):
    b = bench()
    assert b["A"].machine.poll() <= 1000
    b.wait(100)
    assert {b[name].machine.poll() for name in "UABC"} == {FOREVER}
    assert b["T"].machine.poll() > 3_000_000


def test_a_node_with_no_secured_message_needs_no_store(bench):
    b = bench(dbc=DBC + message("Plain", 0x555, sender="P"))
    tables = Tables(b.world.vehicle, b.world.vehicle.role("P"))
    node = CNode(load(tables), tables, Flash(None), b["A"])
    assert node.start() == Result.OK
    assert node.poll() == FOREVER
    assert [node.receive(can_id, b"open") for can_id in (0x555, 0x100)] == [True, False]


def test_there_is_no_count_of_an_unknown_event(bench):
    assert bench()["A"].machine.count(200) == 0


def test_a_plain_message_on_a_former_id_is_blocked_until_the_service_clears_it(bench):
    toml = TOML + "messages.Horn.secured = false\nformer_ids = [0x150]\n"
    b = bench("TAB", toml=toml, dbc=DBC + message("Horn", 0x150))
    horn, store = (0x150, b"beep", 0), b["B"].hardware.keys
    b.stop("B")
    keys = {subject: held for subject, held in store.holdings.keys.items() if not subject.startswith("code/")}
    store.set_holdings(replace(store.holdings, keys=keys))
    b.start("B")
    b.inject([horn])
    assert (b["B"].plain, b["B"].machine.send_frame(*horn)) == ([], Result.NOT_OURS)
    b.start("S", seconds=2)
    b.inject([horn])
    assert (b["B"].plain, b["B"].machine.send_frame(*horn)) == ([horn], Result.OK)
    b.stop("B")
    b["B"].flash.load(b"")
    b.start("B")
    assert b["B"].machine.send_frame(*horn) == Result.NOT_OURS


class TestJ1939:
    DBC = (
        'BU_: A B C T U\nBA_ "ProtocolType" "J1939";\n'
        + message("Door", 0x8CF0_0403, 3)
        + message("Lock", 0x8C00_FE03, 3)
    )
    TOML = 'timekeepers = ["T"]\nsource_address = 3\nmessages.Door.other_sources = "deliver"\nmessages.Lock = {}\n'

    @pytest.fixture
    def b(self, bench):
        return bench("TAB", dbc=self.DBC, toml=self.TOML)

    @pytest.mark.parametrize("control", [0x10, 0x14, 0x20])
    @pytest.mark.parametrize("pgn", [0xF004, 0x0000])
    def test_a_transfer_of_a_secured_pgn_neither_leaves_nor_arrives(self, b, control, pgn):
        announcement = 0x9CEC_2103, bytes([control, 9, 0, 2, 255]) + pgn.to_bytes(3, "little"), 0
        b.inject([announcement])
        assert b["A"].machine.send_frame(*announcement) == Result.NOT_OURS
        assert b["B"].plain == []
        assert counts(b["B"]) == {"WRONG_FRAME_TYPE": 1}

    def test_other_transfers_are_the_programs_affair(self, b):
        frames = [
            (0x9CEC_2103, bytes.fromhex(data), 0) for data in ("200900 02ff cafe00", "110101 ffff 04f000")
        ]
        b.inject([*frames, (0x9CEC_2103, b"\x20", 0)])
        assert b["B"].plain == frames
        assert b["A"].machine.send_frame(*frames[0]) == Result.OK

    def test_another_source_may_be_sent_from_only_if_it_is_not_refused(self, b):
        results = [b["A"].machine.send_frame(can_id, b"abc") for can_id in (0x8CF0_0404, 0x8C00_2104)]
        assert results == [Result.OK, Result.NOT_OURS]

    def test_and_only_then_is_it_delivered(self, b):
        frames = [(can_id, b"abc", 0) for can_id in (0x8CF0_0404, 0x8C00_2104)]
        b.inject(frames)
        assert b["B"].plain == frames[:1]

    def test_sends_to_two_destinations_are_both_held(self, b):
        b.wait(20)
        ids = [0x9800_2103, 0x9800_2203]
        b["B"].deliver = lambda *_: None
        for can_id in ids:
            b["A"].run(b["A"].machine.send_frame, can_id, b"abc")
        assert sorted(can_id for can_id, *_ in b.wait(0.2) if can_id in ids) == ids

    def test_the_destination_is_under_the_mac(self, b):
        b.deafen("B", [0x9800_2103])
        b.world.observer.sealed(b.wire.bus.messages["Lock"], None, b"abc", 0, 1)
        assert b["A"].machine.send_frame(0x9800_2103, b"abc") == Result.OK
        (data,) = [data for can_id, data, _ in b.wait(0.01) if can_id == 0x9800_2103]
        assert not b.inject([(0x9800_2203, data, 0)])
        assert b.inject([(0x8C00_2103, data, 0)])
