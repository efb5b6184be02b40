"""A C node's store, and its side of the key protocol."""

import zlib

import pytest
from msgspec.structs import replace

from keymgmt.records import Holdings
from keymgmt.session import messages
from keymgmt.session.messages import Kind, Order
from keymgmt.storage.image import SEAL, pack_bank
from tests.c.binding import CEvent, Result, Status
from tests.c.host import segments
from tests.protocol.bench import TOML
from tests.protocol.test_joins import Joined
from tests.protocol.test_reports import forgery, listen

pytestmark = pytest.mark.c

ALL = "STUABC"
STEPS = range(1, 12)  # a change is an erase, up to eight rows, the seal and another erase


def damage(host, offset, value, *, sealed=False):
    bank = host.flash.banks[0]
    bank[offset : offset + len(value)] = value
    if sealed:
        rows = SEAL.unpack_from(bank.raw)[2]
        bank[60:64] = zlib.crc32(bank[:60] + bank[64 : 64 * rows]).to_bytes(4)


class TestStore:
    @pytest.mark.parametrize("seed", range(3))
    @pytest.mark.parametrize("step", STEPS)
    def test_a_cut_in_a_revocation_leaves_all_of_it_or_none(self, bench, step, seed):
        b = bench(ALL, seed=seed)
        flash, before = b["B"].flash, b["B"].flash.read()
        flash.cut_at = flash.operations + step
        b.revoke("A")
        while b["B"].machine and flash.read() == before:
            b.wait(0.0005)
        flash.cut_at = None
        b.stop("S")
        b.restart("B", seconds=0)
        _, revocations, _, keys = after = flash.read()
        assert after == before or (
            revocations == 1 and keys.get((1).to_bytes(6)) != before[3][(1).to_bytes(6)]
        )
        assert b["B"].result == Result.OK
        assert b"\xff" * 4096 in [bank.raw for bank in flash.banks]
        b.start("S", seconds=3)
        assert b.flows("Lock")
        assert not b.flows("Door")

    @pytest.mark.parametrize("trouble", ["cut_at", "fail_at", "lie_at"])
    @pytest.mark.parametrize("step", range(1, 24))
    def test_trouble_at_any_step_of_a_rotation_loses_no_key(self, bench, step, trouble):
        b = bench("STAB")
        flash, old = b["B"].flash, b.stored("B").keys["message/1"]
        setattr(flash, trouble, flash.operations + step)
        b.rotate()
        b.drive(1, "Door")
        b.stop("S")
        b.restart("TAB")
        assert b.flows()
        b.start("S")
        b.drive(6, "Door")
        assert b.flows()
        assert not set(b.stored("B").keys["message/1"]) & set(old)

    @pytest.mark.parametrize(
        ("offset", "value", "sealed"),
        [
            (0, b"X", True),
            (4, b"\0\3", True),
            (64 + 58, b"\0\x70", True),
            (6, b"\0\1", True),
            (6, b"\xff\xff", False),
            (12, b"\1", False),
            (200, b"\0\0\0\0", False),
        ],
    )
    def test_a_node_with_no_whole_store_is_stopped(self, bench, offset, value, sealed):
        b = bench()
        b.stop("B")
        b.frames.clear()
        damage(b["B"], offset, value, sealed=sealed)
        b.start("B")
        node = b["B"].machine
        assert b["B"].result == Result.NO_STORE
        assert node.has(Status.STOPPED)
        assert not node.ready
        node.wake()
        b.inject([(0x555, b"", 0)])
        assert not b.flows()
        assert node.send(1, b"lock") == Result.NO_KEY
        assert b["B"].plain == [(0x555, b"", 0)]
        assert b.time_ids["B"] not in [frame[0] for frame in b.frames]

    def test_nor_is_a_store_whole_if_a_row_faults(self, bench):
        b = bench("B")
        b["B"].without.remove("read")
        b.stop("B")
        b["B"].flash.faulting.add((0, 128))
        b.start("B", seconds=0)
        assert b["B"].result == Result.NO_STORE

    def test_or_if_ram_has_no_room_for_its_fixed_rows(self, bench):
        b = bench("B")
        b.stop("B")
        b["B"].flash.load(pack_bank("B", b.stored("B"), (bytes(16),) * 2, bytes(16), [b"row"] * 40))
        b.start("B", seconds=0)
        assert b["B"].result == Result.NO_STORE

    def test_a_row_with_no_key_is_no_key(self, bench):
        b = bench()
        b.stop("B")
        damage(b["B"], 128 + 8, bytes(4), sealed=True)
        b.start("B")
        assert (b.flows(), b.flows("Lock")) == (False, True)

    def test_a_key_that_does_not_unwrap_verifies_nothing(self, bench):
        b = bench()
        b.stop("B")
        damage(b["B"], 128 + 12, b"junk", sealed=True)
        b.start("B")
        assert (b.flows(), b.flows("Lock"), b["B"].events["rejected"]) == (False, True, 1)

    def test_while_its_flash_takes_no_erase_it_does_not_claim_to_be_storing(self, bench):
        b = bench("STAB")
        b["B"].may_write = lambda offset: offset is not None
        b.rotate()
        b.drive(3, "Door")
        assert b["B"].machine.has(Status.ERASE_WANTED) and not b["B"].machine.has(Status.STORING)

    def test_a_port_with_no_flash(self, bench):
        node = bench()["B"].machine
        node.port.bank_bytes, node.port.banks[:] = 0, [None, None]
        assert node.start() == Result.NO_STORE

    def test_another_nodes_store_is_named_and_left_alone(self, bench):
        b = bench()
        b.stop("B")
        b["B"].flash.banks[0].raw = b["B"].flash.banks[1].raw = b["A"].flash.banks[0].raw
        b.start("B")
        assert b["B"].result == Result.WRONG_STORE
        assert not b["B"].flash.operations

    @pytest.mark.parametrize("rotations", [1, 2])
    def test_of_two_whole_banks_the_newer_counts_even_if_the_other_cannot_be_erased(self, bench, rotations):
        b = bench("STAB")
        flash = b["A"].flash
        for _ in range(rotations):
            old = min(bank.raw for bank in flash.banks)
            b.rotate()
            b.drive(4, "Door")
        b.stop("SA")
        max(flash.banks, key=lambda bank: bank.raw).raw = old
        b["A"].hardware.disk_full = True
        b.start("A")
        assert b.flows()
        assert b["A"].machine.count(CEvent.STORE_FAILED)

    def test_a_full_store_is_named_by_the_service_and_wears_no_flash(self, bench):
        b = bench("TA")
        b["B"].hardware.keys.set_holdings(replace(b.stored("B"), keys={}))
        b["B"].flash = type(b["B"].flash)(None, 192)
        b.start("SB")
        b.drive(2, "Door")
        operations = b["B"].flash.operations
        b.drive(10, "Door")
        assert b.status("S")["cannot_start_alone"] == ["B"]
        assert b["B"].flash.operations == operations

    def test_a_revocation_holds_at_once_and_traffic_does_not_wait_for_the_flash(self, bench):
        b = bench(ALL)
        b["B"].hardware.disk_full = True
        b.revoke("A")
        b.drive(1, "Lock")
        assert (b.flows("Door"), b.flows("Lock")) == (False, True)
        assert (b.stored("B").revocations, b.status("S")["cannot_start_alone"]) == (0, ["B"])
        b["B"].hardware.disk_full = False
        b.drive(5, "Lock")
        assert (b.stored("B").revocations, b.status("S")["cannot_start_alone"]) == (1, [])


class TestService:
    def test_a_spare_with_only_a_device_key_gets_the_rest(self, bench):
        b = bench("TUA")
        b["B"].hardware.keys.set_holdings(Holdings())
        b.start("B")
        assert not b["B"].machine.ready
        b.start("S", seconds=1)
        b.stop("S")
        b.restart("TUAB")
        assert b.flows()

    def test_a_message_whose_key_is_missing(self, bench):
        b = bench("T")
        for name in "AB":
            keys = {subject: each for subject, each in b.stored(name).keys.items() if subject != "message/1"}
            b[name].hardware.keys.set_holdings(replace(b.stored(name), keys=keys))
        b.start("AB")
        b.send()
        b.inject([(0x100, bytes(20), 5)])
        assert b["A"].result == Result.NO_KEY
        assert b["B"].machine.count(CEvent.NO_KEY) == 1

    def test_a_revoked_node_erases_its_keys_and_stops(self, bench):
        b = bench(ALL)
        b.stop("A")
        b.revoke("A")
        b.start("A", seconds=1)
        assert b.stored("A").keys == {}
        assert b["A"].machine.stopped
        assert b["A"].events["revoked"] == 1

    def test_a_revoked_spare_has_nothing_to_erase(self, bench):
        b = bench("ST")
        b["A"].hardware.keys.set_holdings(Holdings())
        b.revoke("A")
        b.start("A", seconds=1)
        assert (b["A"].machine.stopped, b["A"].flash.log) == (True, [])

    def test_a_message_that_differs_is_reported_by_its_data_id(self, bench):
        b, told = bench("STA"), []
        b.world.next_version = b.files(toml=TOML.replace("Door = {}", "Door = { freshness_bits = 8 }"))
        b["B"].install(updated=True)
        b["B"].report = lambda *event: told.append(event)
        b.start("B", seconds=2)
        assert told == [(CEvent.MISMATCH, 1)]
        assert b.status("S")["differences"] == {"B": ["pt/Door"]}

    def test_a_node_that_is_ordered_to_sleep_answers_no_prompt(self, bench):
        b = bench("TA")
        b["A"].run(b["A"].machine.sleep)
        b.wait(0.01)
        assert b.wire.bus.key_ids["A"][0] not in [frame[0] for frame in b.start("S", seconds=1)]

    def test_a_node_without_joining_runs_on_the_keys_that_it_was_flashed_with(self, bench):
        b = bench(ALL, chip={"joining": False})
        assert b.flows()
        assert b.flows("Long")
        assert set(b.status("S")["nodes"].values()) == {"not joined"}

    @pytest.mark.parametrize(
        ("order", "body"),
        [
            (Order.LIST, b""),
            (Order.REVOKE, bytes(35)),
            (Order.REVOKE, bytes(37)),
            (Order.KEYS, bytes(6) + b"\3"),
            (Order.KEYS, bytes(6) + b"\1" + bytes(4)),
            (Order.KEYS, bytes(6) + b"\1" + bytes(4) + b"\5short"),
            (Order.KEYS, bytes(6) + b"\1" + bytes(4) + b"\x18short"),
        ],
    )
    def test_a_malformed_page_gets_no_reply(self, bench, order, body):
        joined = Joined(bench("STAB"))
        assert not joined.to_node(joined.page(order, body))
        assert not joined.b["A"].flash.operations

    @pytest.mark.parametrize("key_id", [0, 7])
    def test_a_key_with_no_id_or_no_value_is_not_stored(self, bench, key_id):
        joined = Joined(bench("STAB"))
        entry = messages.pack_entry((b"\xff" * 6, [(key_id, bytes(0 if key_id else 24))]))
        assert joined.to_node(joined.page(Order.KEYS, entry))
        assert not joined.b["A"].flash.operations

    @pytest.mark.parametrize(
        "junk",
        [
            b"\2",
            b"\1\x08",
            b"\2\2short",
            b"\2\5short",
            b"\2\5" + bytes(17),
            b"\2\6short",
            b"\2\x63",
            messages.plain(Kind.RECEIPT),
        ],
    )
    def test_junk_is_of_no_use(self, bench, junk):
        assert not Joined(bench("STAB")).to_node(junk)

    def test_a_key_that_it_is_wrongly_thought_to_hold_is_left_out(self, bench):
        joined = Joined(bench("STAB"))
        (held,) = joined.b.stored("A").keys["message/1"]
        entry = messages.pack_entry(((1).to_bytes(6), [(7, b""), (held.id, b"")]))
        assert joined.to_node(joined.page(Order.KEYS, entry))
        assert not joined.b["A"].flash.operations

    def test_a_forged_flow_control_only_delays_a_join(self, bench):
        b = bench("TA", toml='timekeepers = ["T"]\nmessages.Door = {}\n')
        b.inject([(b.wire.bus.key_ids["A"][1], b"\x32\0\0", 0)])
        b.start("S", seconds=2)
        assert b["A"].machine.has(Status.JOINED)
        assert not b["A"].machine.count(CEvent.NOT_SENT)

    @pytest.mark.parametrize(
        ("number", "body"),
        [(0, bytes(43)), (0, bytes(24) + b"\1" + bytes(19)), (0xFFFF_FFFF, bytes(44))],
        ids=["short", "other chain", "as if repeated"],
    )
    def test_a_welcome_must_come_first_and_know_the_nodes_revocations(self, bench, number, body):
        b = bench("STB")
        b["A"].start()
        peer = b["S"].machine.service.peers["A"]
        while not peer.session:
            b.wait(0.0001)
        b.deafen("A", b.wire.bus.key_ids["A"])
        page = messages.seal(peer.session.key, Kind.PAGE, messages.PAGE.pack(number, 0, Order.WELCOME) + body)
        assert not Joined(b).to_node(page)
        assert not b["A"].machine.has(Status.JOINED)


class TestSwappedSegments:
    def takes(self, b, arrange):
        """Whether a page of 10 segments counts, which shows in the next one being of use."""
        joined, entry = Joined(b), messages.pack_entry((b"\xff" * 6, [(0, bytes(24))]))
        for data in arrange(segments(joined.page(Order.KEYS, entry))):
            b["A"].run(b["A"].machine.receive, b.wire.bus.key_ids["A"][1], data)
        return joined.to_node(joined.page(Order.KEYS, entry, ahead=1))

    @pytest.mark.parametrize(
        ("order", "taken"), [("0213456789", True), ("0123456798", True), ("02213456789", False)]
    )
    def test_one_may_be_early(self, bench, order, taken):
        assert self.takes(bench("STAB"), lambda frames: [frames[int(at)] for at in order]) == taken

    def test_but_not_from_the_next_block(self, bench):
        b = bench("STAB", top="nodes.A.isotp_block_frames = 1")
        assert not self.takes(b, lambda frames: [frames[0], frames[2], frames[1], *frames[3:]])

    def test_nor_from_past_the_end(self, bench):
        assert not self.takes(bench("STAB"), lambda frames: [*frames[:9], b"\x2a" + bytes(7), frames[9]])

    def test_the_late_one_cannot_be_longer_than_its_gap(self, bench):
        def arrange(frames):
            return [*frames[:8], frames[9], (frames[8] + frames[9][1:]).ljust(16, b"\0")]

        assert not self.takes(bench("STAB"), arrange)


def test_a_count_of_rejections_stops_at_its_highest(bench):
    b = bench()
    reported, frame = listen(b), forgery(b)
    b.inject([frame])
    b["B"].machine.call("probe_set_tallies", -2)
    b.inject([frame] * 3)
    b.start("S", seconds=1)
    assert reported["B", "Door", "bad_mac"] == 0xFFFF_FFFF
