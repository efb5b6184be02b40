"""C nodes on the model of a real chip: a 10 ms task, three mailboxes, slow flash with ECC, and a slow HSM."""

from collections import Counter
from functools import partial

import pytest

from dbc.config.load import load_vehicle
from dbc.frames import priority
from keymgmt.session import messages
from keymgmt.session.messages import Order
from secoc_tools.simulation.world import World
from tests.c.binding import CEvent, Controller, Result, Status
from tests.c.chip import HSM_BLOCK_S, ChipHost
from tests.c.host import CHost
from tests.c.real_nodes import REAL_NODES, Drive, planned, revocation, rotation, timekeeper_reset
from tests.protocol.bench import DBC, TOML, Bench
from tests.protocol.test_joins import Joined
from tests.support import message

pytestmark = pytest.mark.c

MANY = [f"M{number}" for number in range(40)]
MANY_DBC = DBC + "".join(message(name, 0x200 + at) for at, name in enumerate(MANY))
MANY_TOML = TOML + "".join(f"messages.{name} = {{}}\n" for name in MANY)


@pytest.fixture
def chips(tmp_path):
    made = []

    def make(*arguments, chip=None, **options):
        made.append(Bench(tmp_path, *arguments, make_host=partial(ChipHost, **chip or {}), **options))
        return made[-1]

    yield make
    assert [violation for each in made for violation in each.world.observer.violations] == []


def erases(host):
    return [bank for bank, offset in host.flash.log if offset is None]


def seals(host):
    return [bank for bank, offset in host.flash.log if offset == 0]


@pytest.fixture(scope="module", params=REAL_NODES)
def drive(request, corpus, tmp_path_factory):
    return partial(Drive, planned(corpus, tmp_path_factory.mktemp("real"), request.param), request.param)


class TestRealNodes:
    def test_a_rotation_takes_three_writes_and_no_call_over_a_millisecond_and_loses_nothing(self, drive):
        drive = drive(erase_s=2, block_s=HSM_BLOCK_S)
        blocks, _ = rotation(drive)
        key_ids = [priority(can_id) for pair in drive.node.buses[0].key_ids.values() for can_id in pair]
        urgent = [message for message in drive.ends if priority(message.id) < min(key_ids)]
        assert blocks * HSM_BLOCK_S < 0.001
        assert [
            message.name for message in urgent if len(drive.arrivals[message]) != drive.offered[message]
        ] == []
        assert len(urgent) > 0.9 * len(drive.ends)
        assert (seals(drive.node), erases(drive.node)) == ([1, 0, 1], [0, 1, 0])

    def test_a_revocation_stops_traffic_for_less_than_an_erase(self, drive):
        assert revocation(drive(erase_s=0.5, aes_budget=100, only_timekeepers=True)) < 0.3

    def test_a_timekeepers_reset_costs_no_frame_and_little_time(self, drive):
        usual, longest, lost = timekeeper_reset(drive(block_s=HSM_BLOCK_S))
        assert lost == 0
        assert longest <= max(1.2 * usual, usual + 0.0015 / HSM_BLOCK_S)


class TestDrivers:
    @pytest.mark.parametrize("seed", range(4))
    def test_three_mailboxes_and_no_queue_are_enough(self, chips, seed):
        b = chips("STUABC", chip={"transmit_queue": False}, seed=seed)
        b.rotate()
        assert b.drive(4, "Door", "Lamp") == 0
        assert len(b.keeping()) == 1
        assert b["B"].events["keys_stored"] == 3
        b.restart("TUABC", seconds=0.5)
        assert b.drive(1, "Door", "Lamp") == 0

    def test_a_program_that_keeps_them_full_does_not_shut_the_protocols_out(self, chips):
        b = chips("STB", chip={"transmit_queue": False})
        b["A"].start()
        for _ in range(60):
            for can_id in range(0x700, 0x703):
                b["A"].run(b["A"].machine.send_frame, can_id, b"filler")
            b.wait(0.01)
        assert b["A"].machine.ready and b["A"].machine.has(Status.JOINED)

    def test_a_trailer_that_finds_no_room_follows_its_payload(self, bench):
        b = bench(toml=TOML.replace("Door = {}", 'Door = { carrier = "companion", companion_id = 0x101 }'))
        transmit, refusals = b["A"].transmit, iter(range(3))
        b["A"].transmit = lambda bus, can_id, *rest: (
            (can_id != 0x101 or next(refusals, None) is None) and transmit(bus, can_id, *rest)
        )
        assert b.flows()

    def test_what_a_controller_never_takes_is_given_up(self, bench):
        b = bench(
            "TAB", toml=TOML.replace("Door = {}", 'Door = { carrier = "companion", companion_id = 0x101 }')
        )
        transmit = b["A"].transmit
        b["A"].transmit = lambda bus, can_id, *rest: can_id != 0x101 and transmit(bus, can_id, *rest)
        results = [b.send(seconds=0.001) is not None and b["A"].result for _ in range(12)]
        assert set(results) == {Result.OK, Result.PORT_FAILED}
        b.wait(1.1)
        b["A"].transmit = transmit
        assert 0x101 not in [frame[0] for frame in b.wait(0.1)]

    def test_a_small_fifo_gets_keys_if_they_come_in_small_blocks(self, chips):
        b = chips(
            "STABC",
            top="nodes.B.isotp_block_frames = 2",
            chip={"receive_queue": 6},
            toml=MANY_TOML,
            dbc=MANY_DBC,
        )
        b.rotate()
        assert b.drive(12, "Door") == 0
        assert b["B"].events["keys_stored"] == 3
        assert b.flows("M39")

    def test_held_sends_leave_a_few_at_a_time(self, bench):
        b, times = bench(toml=MANY_TOML, dbc=MANY_DBC), Counter()
        b.wait(20)
        transmit = b["A"].transmit
        b["A"].transmit = lambda bus, can_id, *rest: (
            times.update([b.world.schedule.now] * (can_id in range(0x200, 0x300)))
            or transmit(bus, can_id, *rest)
        )
        for name in MANY:
            b.send(name, seconds=0)
        b.wait(0.3)
        assert b["B"].machine.count(CEvent.VERIFIED) == times.total() == len(MANY)
        assert max(times.values()) <= 4

    def test_a_held_send_that_is_refused_is_offered_again_but_not_for_ever(self, bench):
        for seconds, sent in ((0.3, 1), (1.2, 0)):
            b = bench()
            b.wait(20)
            transmit = b["A"].transmit
            b["A"].transmit = lambda bus, can_id, *rest, works=transmit: (
                can_id != 0x100 and works(bus, can_id, *rest)
            )
            b.send(seconds=seconds)
            b["A"].transmit = transmit
            b.wait(0.1)
            assert [b["A"].machine.count(each) for each in (CEvent.SENT, CEvent.NOT_SENT)] == [sent, 1 - sent]

    def test_at_bus_off_nothing_is_sent_and_afterwards_it_asks_for_the_time(self, bench):
        b = bench()
        assert b.flows()
        note = partial(b["A"].run, b["A"].machine.call, "secoc_note_controller")
        note(0, Controller.BUS_OFF)
        note(0, Controller.BUS_OFF)
        note(1, Controller.ACTIVE)
        assert not b.flows() and b["A"].result == Result.PORT_FAILED
        for state in (Controller.ACTIVE, Controller.OVERRUN):
            note(0, state)
            assert b.time_ids["A"] in [frame[0] for frame in b.wait(0.01)]
            assert b.drive(0.5, "Door") == 0

    def test_what_was_refused_before_a_bus_off_is_not_sent_after_it(self, bench):
        b = bench(toml=TOML.replace("Door = {}", 'Door = { carrier = "companion", companion_id = 0x101 }'))
        transmit = b["A"].transmit
        b["A"].transmit = lambda bus, can_id, *rest: can_id != 0x101 and transmit(bus, can_id, *rest)
        b.send()
        for state in (Controller.BUS_OFF, Controller.ACTIVE):
            b["A"].run(b["A"].machine.call, "secoc_note_controller", 0, state)
            b.wait(0.02)
        b["A"].transmit = transmit
        assert 0x101 not in [frame[0] for frame in b.wait(0.1)]

    def test_a_request_that_has_not_left_is_not_made_again(self, bench):
        b, offered = bench("T"), []
        b["A"].transmit = lambda bus, can_id, data, flags: offered.append((can_id, data))
        b.start("A", seconds=0.5)
        assert len({data for can_id, data in offered if can_id == b.time_ids["A"]}) == 1

    def test_a_frame_that_one_bus_refuses_holds_up_none_on_another(self, tmp_path):
        (tmp_path / "a.dbc").write_text(message("Door", sender="A", receivers="B"))
        (tmp_path / "b.dbc").write_text(message("Door", sender="A", receivers="C"))
        buses = "".join(
            f'[buses.{n}]\ndbc = "{n}.dbc"\nmessages.Door = {{}}\ntime_ids.A = 0x20\n' for n in "ab"
        )
        (tmp_path / "vehicle.toml").write_text(f'format = 3\nkey_service.node = "S"\n{buses}')
        world = World(load_vehicle(tmp_path), make_host=CHost)
        transmit = world.nodes["A"].transmit
        world.nodes["A"].transmit = lambda bus, *rest: bus == 1 and transmit(bus, *rest)
        world.start()
        world.schedule.run(0.3)
        world.send(world.vehicle.buses["b"].messages["Door"])
        world.schedule.run(0.02)
        assert world.observer.delivered == 1

    def test_a_refused_segment_is_not_overtaken(self, bench):
        toml = TOML.replace("data_bitrate = 2_000_000", "")
        b = bench("ST", top="nodes.S.isotp_separation_ms = 2", toml=toml)
        transmit, refusals = b["A"].transmit, iter(range(8))
        b["A"].transmit = lambda bus, can_id, data, flags: (
            (data[0] != 0x21 or next(refusals, None) is None) and transmit(bus, can_id, data, flags)
        )
        b.start("A", seconds=0.5)
        assert b["A"].machine.has(Status.JOINED) and next(refusals, None) is None

    def test_of_several_senders_the_latest_is_tried_first(self, bench):
        b = bench(toml=TOML.replace("Door = {}", 'Door = { senders = ["A", "C", "T"] }'))
        door, costs = b.wire.bus.messages["Door"], []
        for _ in range(3):
            before = b["B"].blocks
            b["T"].send(door, b.world.next_payload(door))
            b.wait(0.001)
            costs.append(b["B"].blocks - before)
        assert costs == [9, 3, 3]


class TestStore:
    @pytest.mark.parametrize("seed", range(2))
    def test_no_cut_in_a_rotation_stops_a_start_or_loses_a_key(self, chips, seed):
        for step in range(1, 26):
            b = chips("STAB", seed=100 * seed + step)
            flash = b["A"].flash
            flash.cut_at = step
            b.rotate()
            b.drive(3, "Door")
            recorded = list(b.frames)
            b.stop("S")
            b.restart("TAB")
            assert b["A"].result != Result.NO_STORE and b.flows(seconds=0.05)
            assert not b.inject(frame for frame in recorded if frame[0] == 0x100)
        assert flash.operations < step

    def test_while_erases_are_forbidden_a_rotation_waits_after_one_write(self, chips):
        b = chips("STUABC")
        for _ in range(2):
            b["B"].machine.allow_erases(False)
        b.rotate()
        assert b.drive(6, "Door", "Lock") == 0
        assert (len(seals(b["B"])), erases(b["B"])) == (1, [])
        assert b["B"].machine.has(Status.ERASE_WANTED) and not b["B"].machine.has(Status.STORING)
        assert list(b.status("S")["waiting_for"]) == ["B"]
        b["B"].machine.allow_erases(True)
        assert b.drive(8, "Door", "Lock") == 0
        assert b.status("S")["waiting_for"] == {}

    def test_a_change_in_the_middle_of_a_write_begins_it_anew(self, chips):
        b = chips("STUABC")
        b.rotate()
        while len(b["B"].flash.log) < 3:
            b.wait(0.005)
        b.revoke("A")
        b.drive(5, "Lock")
        assert b.stored("B").revocations == 1
        b.stop("S")
        b.restart("TUBC")
        assert b.flows("Lock", 0.05)

    def test_a_change_is_stored_even_if_the_service_says_no_more(self, bench):
        joined = Joined(bench("STAB"))
        joined.b.deafen("A", joined.b.wire.bus.key_ids["A"])
        assert joined.to_node(joined.page(Order.KEYS, messages.pack_entry((b"\xff" * 6, [(7, bytes(24))]))))
        assert joined.b["A"].machine.has(Status.STORING)
        joined.b.wait(5.1)
        assert b"\xff" * 6 in joined.b["A"].flash.read()[3]

    def test_keys_that_ram_has_no_room_for_are_refused(self, bench):
        joined = Joined(bench("STAB"))
        for page in range(6):
            entries = b"".join(
                messages.pack_entry((bytes([255, page, n] * 2), [(7, bytes(24))])) for n in range(3)
            )
            assert joined.to_node(joined.page(Order.KEYS, entries, ahead=page))
        assert joined.b["A"].machine.count(CEvent.STORE_FAILED) == 1

    def test_a_page_that_erases_one_key_twice_makes_no_more_room(self, bench):
        joined = Joined(bench("STAB"))
        node, rows = joined.b["A"].machine, []
        for page in range(20):
            added = [(bytes([255, page, n] * 2), [(7, bytes(24))]) for n in range(2)]
            erased = [(bytes([255, page - 1, 0] * 2), [])] * 2 if page else []
            assert joined.to_node(
                joined.page(Order.KEYS, b"".join(map(messages.pack_entry, erased + added)), ahead=page)
            )
            rows.append(node.call("probe_free_rows"))
        assert min(rows) == rows[-1] == 0

    def test_an_image_with_more_keys_than_that_opens_without_those_of_other_messages(self, bench):
        b = bench("T", toml=MANY_TOML, dbc=MANY_DBC)
        b.world.next_version = b.files(
            toml=TOML + "\n".join(f"time_ids.{n} = {b.time_ids[n]}" for n in "TUABC")
        )
        for name in "AB":
            b[name].install(updated=True)
        b.start("AB")
        assert b["A"].result == Result.OK
        b["A"].send(b["A"].own(b.wire.bus.messages["Door"]), b"open")
        b.wait(0.01)
        assert b["B"].machine.count(CEvent.VERIFIED) == 1

    def test_a_key_that_does_not_unwrap_costs_only_its_own_message(self, bench):
        joined = Joined(bench("STAB"))
        b = joined.b
        b.deafen("A", b.wire.bus.key_ids["A"])
        assert joined.to_node(
            joined.page(Order.KEYS, messages.pack_entry(((1).to_bytes(6), [(7, bytes(24))])))
        )
        b.restart("T", seconds=4)
        assert (b.flows("Door"), b.flows("Secret")) == (False, True)
        assert b["A"].machine.count(CEvent.CRYPTO_FAILED) == 1
