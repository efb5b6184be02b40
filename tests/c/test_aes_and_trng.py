"""A C node's keys in memory, and chips whose AES or TRNG is lacking or fails."""

import pytest

from keymgmt.session import messages
from keymgmt.session.messages import Kind, Order
from tests.c.binding import CEvent, Result, Status
from tests.c.node import Disowned
from tests.protocol.bench import TOML
from tests.protocol.test_bytes import stored_key
from tests.protocol.test_joins import Joined

pytestmark = pytest.mark.c

ALL = "STUABC"


class TestMemory:
    def clear_keys(self, host):
        """Those that it has used, and that are still in its RAM. The device key is there with the store."""
        return {each for each in host.keys_used - set(host._device_key()) if each in host.machine.memory.raw}

    def test_a_rotation_leaves_no_old_key(self, bench):
        b = bench(ALL)
        b.drive(1, "Door")
        stored, old = stored_key(b, "B", "message/1"), self.clear_keys(b["B"])
        working = old & self.clear_keys(b["A"]) - self.clear_keys(b["C"])
        b.rotate()
        b.drive(4, "Door")
        assert working
        assert not ({stored} | working) & self.clear_keys(b["B"])

    def test_a_revoked_node_keeps_none(self, bench):
        b = bench(ALL)
        b.drive(1, "Door")
        assert len(self.clear_keys(b["A"])) > 3
        b["S"].hardware.keys.revoke("A")
        b["S"].command(lambda station: station.expel("A"))
        b.wait(1)
        assert b["A"].machine.stopped
        assert self.clear_keys(b["A"]) == set()


class TestChips:
    def test_a_she_holds_the_device_key(self, bench):
        b = bench(ALL, chip={"has_she": True, "has_trng": False})
        b.rotate()
        halves = [bytes.fromhex(half) for half in b["A"].hardware.keys.contents.devices["A"]]
        everything = b"".join(each.raw for each in (b["A"].machine.memory, *b["A"].flash.banks))
        assert b.drive(4, "Door") == 0
        assert not any(half in everything for half in halves)

    def test_with_no_trng_no_nonce_or_run_comes_twice(self, bench):
        b = bench("TAB", chip={"has_trng": False})
        b.drive(0.3, "Door")
        drive = list(b.frames)
        for _ in range(5):
            b.restart("TAB", seconds=0)
            assert not b.inject(drive)
        heads = {data for can_id, data, _ in b.frames if can_id == b.time_ids["B"] and data[0] >> 4 == 1}
        assert len(heads) >= 6

    @pytest.mark.parametrize("starts", [0, 2**32 - 1])
    def test_with_neither_a_trng_nor_a_count_of_starts_it_does_not_start(self, bench, starts):
        b = bench("TAB", chip={"has_trng": False})
        b.drive(0.3, "Door")
        b.stop("B")
        b["B"].starts = starts - 1
        b.start("B", seconds=0)
        assert b["B"].result == Result.PORT_FAILED
        assert not b.inject(b.frames)
        assert not b.flows("Door")

    def test_with_a_dead_trng_a_node_asks_for_nothing(self, bench):
        b = bench("S")
        for name in "TA":
            b[name].random = lambda count: None
        b.stop("S")
        b.wait(0.1)
        assert b.start("TA", seconds=1) == []
        assert b["T"].events["crypto_failed"] < 20
        for name in "TA":
            b[name].random = b.world.schedule.random.randbytes
        b.start("SB", seconds=2)
        assert b.flows()
        assert b["A"].machine.has(Status.JOINED)

    def test_a_timekeeper_whose_trng_dies_goes_on_in_its_run(self, bench):
        b = bench(top="key_service.rotate_after_s = 3")
        b["T"].random = lambda count: None
        assert b.drive(15, "Door") == 0
        assert b["T"].events["crypto_failed"]

    @pytest.mark.parametrize("name", "TAB")
    @pytest.mark.parametrize("fails", ["use_key", "cipher"])
    def test_aes_may_fail_at_any_one_call(self, bench, name, fails):
        b = bench("STAB")
        host, works = b[name], getattr(b[name], fails)
        for call in range(0, 200, 1 if fails == "use_key" else 3):
            calls = iter(range(10**9))
            setattr(
                host, fails, lambda *given, n=call, made=calls: None if next(made) == n else works(*given)
            )
            b.restart(name, seconds=0.15)
            b.send()
            if next(calls) < call:
                break
            setattr(host, fails, works)
            b.drive(0.4, "Door")
            assert b.flows()
            assert host.machine.count(CEvent.CRYPTO_FAILED) <= 1
        assert call > 10

    def test_while_aes_fails_no_page_is_authentic(self, bench):
        """A failed CMAC leaves its input's blocks added up, which anyone can work out."""
        joined = Joined(bench("STAB"))
        joined.b["A"].hardware.hsm_failing = True
        page = messages.plain(Kind.PAGE, messages.PAGE.pack(joined.peer.session.pages, 0, Order.STOP) + b"\2")
        assert not joined.to_node(page + (page + b"\x80").ljust(16, b"\0"))
        assert not joined.agent.why_stopped

    def test_while_aes_fails_no_receipt_is_authentic(self, bench):
        joined = Joined(bench("STAB"))
        joined.b["A"].hardware.hsm_failing = True
        head = messages.plain(Kind.RECEIPT)
        assert not joined.to_node(head + (head + bytes(4))[:5])

    def test_a_right_block_is_not_believed_if_the_port_reports_a_failure(self, bench):
        b = bench("STAB")
        host, works = b["A"], b["A"].cipher
        for call in range(200):
            calls = iter(range(10**9))
            host.cipher = lambda block, n=call, made=calls: (Disowned if next(made) == n else bytes)(
                works(block)
            )
            b.restart("A", seconds=0.15)
            if next(calls) <= call:
                break
            assert host.machine.count(CEvent.CRYPTO_FAILED) == 1
        assert call > 10

    def test_nor_is_a_refusal_whose_last_block_is_such(self, bench):
        def revoked(failing):
            b, calls = bench("ST"), iter(range(10**9))
            b.revoke("A")
            works = b["A"].cipher
            b["A"].cipher = lambda block: (Disowned if next(calls) == failing else bytes)(works(block))
            b["A"].start()
            while not (b["A"].machine.stopped or b["A"].machine.count(CEvent.CRYPTO_FAILED)):
                b.wait(0.0001)
            return b["A"].machine.stopped, next(calls)

        _, blocks = revoked(None)
        assert revoked(blocks - 1) == (False, blocks)

    def test_while_aes_fails_no_tag_is_right_by_luck(self, bench):
        b = bench(toml=TOML.replace("Door = {}", "Door = { mac_bits = 4, freshness_bits = 4 }"))
        assert b.flows()
        b["B"].hardware.hsm_failing = True
        assert not b.inject((0x100, b"open" + bytes([trailer]), 0) for trailer in range(256))

    def test_no_half_made_proof_leaves(self, bench):
        b = bench("TB")
        b["A"].start()
        b.wait(0.1)
        b["A"].hardware.hsm_failing = True
        b.start("S", seconds=1)
        sent = [data for can_id, data, _ in b.frames if can_id == b.wire.bus.key_ids["A"][0]]
        assert {data[2:4] for data in sent if data[0] < 0x20} == {b"\2\1"}
        assert b["A"].events["crypto_failed"]
