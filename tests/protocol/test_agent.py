"""A node's side of the key protocol. The test plays the service."""

import math

import pytest
from msgspec.structs import replace
from pytest import approx

from dbc.errors import InputError
from keymgmt.events import Event
from keymgmt.hsm import Use
from keymgmt.session import messages
from keymgmt.session.agent import Agent, Step
from keymgmt.session.derivation import derive_join_key, name_code, subject_code
from keymgmt.session.messages import Kind, Order, Reason
from keymgmt.session.needs import needs_of
from keymgmt.session.reports import Reporter, subject_of
from keymgmt.session.wallet import Wallet
from tests.protocol.key_parts import DOOR, INSTANT, CountingHardware, Outbox, SlowDisk, Stores, vehicle_of
from tests.support import KEY

FORGERY = subject_of(vehicle_of().roles["B"], Event("rejected", bus="pt", message="Door", reason="bad_mac"))
EPOCH, HEAD = b"epoch 01", b"a new head......"


class Node(Agent):
    """It is its own owner. Its randomness is all 0x80 after the first bytes, so its jitter is 7/8."""

    version, labels, observing = "01020304", {1: "pt/Door"}, False

    def __init__(self):
        role, stores = vehicle_of().roles["A"], Stores(vehicle_of())
        self.hardware, self.store, self.hsm = stores.hardware["A"], stores["A"], CountingHardware("peer")
        self.wallet, self.outbox = Wallet(self.store, "A", needs_of(role)), Outbox()
        self.now, self.events, self.told = 0, [], []
        super().__init__(
            "A",
            self.store,
            self.wallet,
            self,
            channels=self.outbox,
            random=lambda size: stores.random(size) if size > 1 else b"\x80",
            report=self.events.append,
            reporter=Reporter(role),
        )
        self.tick(0)

    def converse(self, step):
        step()

    def keys_changed(self, now):
        self.told.append("keys")

    def drop_runs(self, now):
        self.told.append("drop")

    def last(self, kind):
        return next(message for _, _, message in reversed(self.outbox) if message[1] == kind)

    def gets(self, message, route=0):
        return self.receive(route, message, self.now)

    def wait(self):
        """Until its deadline. Returns how long that was."""
        sent, waited, self.now = len(self.outbox), self.deadline - self.now, self.deadline
        self.tick(self.now - INSTANT)
        assert len(self.outbox) == sent
        self.tick(self.now)
        assert [message[1] for _, _, message in self.outbox[sent:]] == [Kind.HELLO]
        return waited

    def challenged(self, epoch=EPOCH):
        nonce = self.last(Kind.HELLO)[2:]
        used = self.gets(messages.plain(Kind.CHALLENGE, nonce[:8] + epoch + bytes(8)))
        self.context = nonce + epoch + bytes(8)
        self.key = derive_join_key(self.hsm, self.store.device("A").mac, self.context)
        return used

    def page(self, number, order, body=b"", generation=0, route=0, key=None):
        head = messages.PAGE.pack(number, generation, order)
        return self.gets(messages.seal(key or self.key, Kind.PAGE, head + body), route)

    def welcomed(self, **changes):
        held = replace(self.wallet.holdings, **changes)
        return self.page(
            0, Order.WELCOME, messages.WELCOME.pack(held.storage_key, held.revocations, held.head)
        )

    def refused(self, reason, context=None):
        mac = self.store.device("A").mac
        return self.gets(messages.seal(mac, Kind.REFUSAL, bytes([reason]), context or self.context))

    def reply(self):
        body = messages.unseal(self.key, self.last(Kind.REPLY))
        return *messages.REPLY.unpack_from(body), body[messages.REPLY.size :]

    def prompted(self, route=0):
        return self.gets(messages.plain(Kind.PROMPT), route)

    def kinds(self):
        return [event.kind for event in self.events]


@pytest.fixture
def node():
    return Node()


@pytest.fixture
def proving(node):
    assert node.challenged()
    return node


@pytest.fixture
def joined(proving):
    assert proving.welcomed()
    proving.now = 10
    proving.told.clear()
    proving.events.clear()
    return proving


def test_it_needs_a_device_key():
    with pytest.raises(InputError, match="Z has no device key"):
        Agent("Z", Node().store, None, None, channels=None, random=None, report=None, reporter=None)


class TestGreeting:
    def test_it_repeats_one_hello_ever_more_slowly_and_on_each_of_its_buses(self, node):
        assert [node.wait() * 8 / 7 for _ in range(6)] == approx([0.15, 0.3, 0.6, 1.2, 2, 2])
        assert [route for _, route, _ in node.outbox] == list(range(7))
        assert len({message for _, _, message in node.outbox}) == 1
        assert (node.service_heard, node.served, node.joined) == (False, False, False)

    def test_a_prompt_is_answered_on_its_bus_at_most_twice_a_second(self, joined):
        assert joined.prompted(route=3)
        assert joined.outbox[-1][:2] == ("A", 3)
        assert joined.challenged()  # the same epoch, so the prompt was forged
        assert (joined.step, joined.next_tick) == (Step.RESTING, math.inf)
        joined.now = 10.5 - INSTANT
        joined.prompted()
        assert (joined.step, joined.deadline) == (Step.RESTING, 10.5)
        joined.now = 10.5
        joined.prompted()
        assert joined.step is Step.GREETING
        joined.prompted()
        assert joined.deadline == approx(10.5 + 0.15 * 7 / 8)

    def test_a_prompt_does_not_disturb_a_proof(self, proving):
        proving.now = 0.9
        proving.prompted()
        assert proving.step is Step.PROVING

    @pytest.mark.parametrize(
        "change", [lambda m: m + b"\0", lambda m: m[:2] + bytes(24), lambda m: b"\1" + m[1:]]
    )
    def test_a_challenge_must_be_whole_and_echo_its_nonce(self, node, change):
        assert not node.gets(change(messages.plain(Kind.CHALLENGE, node.last(Kind.HELLO)[2:10] + bytes(16))))
        assert not node.service_heard


class TestProving:
    def test_its_proof_tells_what_it_knows(self, proving):
        body = messages.unseal(proving.store.device("A").mac, proving.last(Kind.PROOF))
        context, _, *rest = messages.PROOF.unpack(body)
        assert [context, *rest] == [proving.context, 4095, 0, bytes(16), bytes([1, 2, 3, 4])]
        assert proving.service_heard

    def test_a_nonce_is_answered_once(self, proving):
        assert not proving.challenged()

    def test_it_grows_patient_with_a_slow_service_and_keeps_one_attempt(self, node):
        def attempt():
            node.challenged(bytes([len(node.outbox)]) * 8)
            return node.wait()

        assert [attempt() for _ in range(6)] == approx([1, 2, 4, 8, 16, 16])
        assert node.hardware.open_keys == 1
        assert node.welcomed()  # a late answer still counts
        node.now += 1
        node.prompted()
        assert attempt() == approx(1)

    def test_a_second_attempt_in_one_epoch_is_made(self, joined):
        joined.prompted()
        joined.challenged(b"epoch 02")
        joined.wait()
        joined.challenged()
        assert joined.step is Step.PROVING

    @pytest.mark.parametrize(
        ("ours", "theirs", "said"), [("VIN1", "VIN2", 1), ("VIN1", "VIN1", 0), ("", "VIN2", 0)]
    )
    def test_it_says_once_that_it_is_in_another_vehicle(self, proving, ours, theirs, said):
        proving.store.label(ours)
        for _ in range(2):
            assert proving.gets(messages.plain(Kind.STRANGER, name_code(theirs)))
        assert (len(proving.events), bool(proving.misplaced)) == (said, bool(said))
        proving.welcomed()
        assert not proving.misplaced
        assert not proving.gets(messages.plain(Kind.STRANGER, name_code(theirs)))


class TestRefusals:
    @pytest.mark.parametrize(("forged", "heard"), [(3, True), (4, False)])
    def test_forged_ones_cost_at_most_four_uses_of_the_device_key(self, proving, forged, heard):
        assert not any(proving.refused(Reason.REVOKED, b"other") for _ in range(forged))
        assert proving.refused(Reason.REVOKED) == heard

    def test_an_unknown_reason_changes_nothing(self, proving):
        assert not proving.refused(99)
        assert proving.step is Step.PROVING

    def test_a_stale_service_is_tried_again_much_later(self, proving):
        assert proving.refused(Reason.STALE_SERVICE)
        assert (proving.events[0].reason, proving.hardware.open_keys) == ("stale_service", 0)
        assert not proving.welcomed()
        assert proving.wait() == 16

    @pytest.mark.parametrize(("reason", "stored"), [(Reason.REVOKED, False), (Reason.SUPERSEDED, True)])
    def test_it_stops_for_good_and_only_a_revocation_empties_its_store(self, proving, reason, stored):
        assert proving.refused(reason)
        assert (proving.told, proving.wallet.holdings.keys) == (["drop", "keys"], {})
        assert (bool(proving.store.holdings.keys), proving.hardware.open_keys) == (stored, 0)
        assert proving.events[0].reason == reason.name.lower()
        proving.join_again()
        assert not proving.prompted()
        assert (proving.step, proving.deadline) == (Step.STOPPED, math.inf)


class TestWelcome:
    @pytest.mark.parametrize("change", [{"revocations": 1}, {"head": HEAD}])
    def test_it_must_name_the_chain_of_revocations_that_the_node_has(self, proving, change):
        assert not proving.welcomed(**change)
        assert not proving.joined

    def test_it_is_answered_with_a_digest_of_what_the_node_holds(self, proving):
        assert proving.welcomed()
        assert proving.reply() == (0, 8, messages.inventory_digest(proving.key, proving.wallet.inventory()))
        assert (proving.told, proving.kinds(), proving.deadline) == (["keys"], ["joined"], math.inf)

    def test_another_storage_key_voids_all_keys_and_runs(self, proving):
        wrapped = proving.store.device("A").wrap.wrap(proving.hardware.import_key(KEY, Use.WRAP))
        assert proving.welcomed(storage_key=wrapped)
        assert (proving.store.holdings.keys, proving.told) == ({}, ["drop", "keys"])

    def test_nothing_else_comes_first_and_it_comes_only_first(self, proving):
        assert not proving.page(0, Order.KEYS)
        proving.welcomed()
        held = proving.wallet.holdings
        assert not proving.page(1, Order.WELCOME, messages.WELCOME.pack(held.storage_key, 0, held.head))

    def test_the_old_session_lasts_until_the_new_one_is_welcomed(self, joined):
        old, before = joined.key, joined.hardware.open_keys
        joined.prompted()
        joined.challenged(b"epoch 02")
        assert joined.page(1, Order.DIFFERENCES, subject_code(DOOR), key=old)
        assert joined.welcomed()
        assert not joined.page(2, Order.KEYS, key=old)
        assert (joined.differences, joined.hardware.open_keys) == ([], before)

    def test_joining_again_ends_the_session_at_once(self, joined):
        joined.join_again()
        assert not joined.page(1, Order.KEYS)
        assert (joined.next_tick, joined.hardware.open_keys) == (-math.inf, 0)


@pytest.fixture
def slow_disk(joined):
    joined.wallet._disk = SlowDisk()
    return joined.wallet._disk


def door_key(key_id):
    return messages.pack_entry((subject_code(DOOR), [(key_id, b"wrapped")]))


class TestPages:
    def test_each_is_carried_out_once_and_the_latest_is_acknowledged_again(self, joined):
        assert [joined.page(number, Order.KEYS, route=5) for number in (2, 1, 1, 0)] == [
            False,
            True,
            True,
            False,
        ]
        assert (joined.told, joined.reply(), joined.outbox[-1][1]) == (["keys"], (1, 8, b""), 5)
        joined.join_again()
        joined.tick(10)
        assert joined.outbox[-1][1] == 5

    def test_a_generation_says_that_the_node_is_served(self, joined):
        joined.page(1, Order.KEYS, generation=7)
        assert (joined.served, joined.wallet.holdings.generation) == (True, 7)
        joined.page(2, Order.KEYS)
        assert (joined.served, joined.wallet.holdings.generation) == (False, 7)

    @pytest.mark.parametrize("disk_full", [False, True])
    def test_keys_are_stored_before_they_are_acknowledged(self, joined, disk_full):
        joined.hardware.disk_full = disk_full
        assert joined.page(1, Order.KEYS, door_key(5))
        assert joined.reply() == (1, 8 | disk_full, b"")
        assert joined.kinds() == ["keys_received"] + ["store_failed"] * disk_full
        assert (joined.store.holdings.keys[DOOR][0].id == 5) != disk_full

    def test_the_reply_waits_for_a_slow_disk(self, joined, slow_disk):
        sent = len(joined.outbox)
        assert joined.page(1, Order.KEYS, door_key(5))
        assert len(joined.outbox) == sent
        slow_disk.wait()
        assert (len(joined.outbox), joined.reply()) == (sent + 1, (1, 8, b""))

    def test_but_a_revocation_does_not(self, joined, slow_disk):
        joined.page(1, Order.KEYS, door_key(5))
        assert joined.page(1, Order.KEYS, door_key(5))
        assert (joined.reply(), len(slow_disk.writes)) == ((1, 9, b""), 1)
        assert joined.page(2, Order.REVOKE, messages.REVOKE.pack(bytes(16), 1, HEAD))
        assert (joined.reply(), joined.wallet.held(DOOR)) == ((2, 9, b""), ())
        sent = len(joined.outbox)
        slow_disk.wait()
        assert (len(joined.outbox), joined.store.holdings.revocations) == (sent, 1)
        joined.page(3, Order.KEYS)
        assert joined.reply() == (3, 8, b"")

    @pytest.mark.parametrize(("reason", "kept"), [(Reason.REVOKED, False), (Reason.SUPERSEDED, True)])
    def test_a_stop_during_a_write_is_not_answered(self, joined, slow_disk, reason, kept):
        joined.page(1, Order.KEYS, door_key(5))
        sent = len(joined.outbox)
        assert joined.page(1, Order.STOP, bytes([reason]))
        assert slow_disk.busy == kept
        slow_disk.wait()
        assert (len(joined.outbox), DOOR in joined.store.holdings.keys) == (sent, kept)

    def test_an_entry_with_no_new_key_is_no_news(self, joined):
        joined.page(1, Order.KEYS, messages.pack_entry((subject_code(DOOR), [(5, b"")])))
        assert joined.events == []

    def test_a_long_list_comes_in_parts(self, joined):
        joined.wallet.take([(subject_code(f"message/{n}"), [(1, b"x")]) for n in range(10, 310)])
        items = messages.pack_items(joined.wallet.inventory())
        for number, skip in [(1, 0), (2, 226)]:
            joined.page(number, Order.LIST, messages.LIST.pack(skip))
            assert joined.reply()[2] == b"".join(items[skip : skip + 226])

    def test_a_revocation_must_continue_its_chain(self, joined):
        kept = messages.pack_ids([joined.wallet.held(DOOR)[0].id])
        for old_head, count, taken in [(HEAD, 1, False), (bytes(16), 0, False), (bytes(16), 1, True)]:
            assert joined.page(1, Order.REVOKE, messages.REVOKE.pack(old_head, count, HEAD) + kept) == taken
        held = joined.store.holdings
        assert ([*held.keys], held.revocations, held.head, joined.told) == ([DOOR], 1, HEAD, ["drop", "keys"])

    def test_differences_are_named(self, joined):
        assert joined.page(
            1, Order.DIFFERENCES, b"".join(subject_code(f"message/{n}") for n in (1, *range(1, 23)))
        )
        assert joined.differences[:2] == ["pt/Door", "data id 2"]
        assert "data id 20 and 2 more" in joined.events[0].detail

    @pytest.mark.parametrize(
        ("order", "body", "stops"),
        [(Order.STOP, b"\3\0", True), (Order.STOP, b"", False), (99, b"\3", False)],
    )
    def test_an_order_to_stop_needs_a_reason(self, joined, order, body, stops):
        sent = len(joined.outbox)
        assert joined.page(1, order, body) == (joined.step is Step.STOPPED) == stops
        assert len(joined.outbox) == sent

    def test_one_that_is_cut_short_is_of_no_use(self, joined):
        assert not joined.page(1, Order.LIST, b"\0")
        assert not joined.gets(messages.seal(joined.key, Kind.PAGE, bytes(8)))

    def test_its_earlier_lifes_order_to_stop_is_no_alarm_while_it_joins(self, proving):
        def foreign(order):
            return proving.page(4, order, b"\3", key=proving.hsm.import_key(KEY, Use.MAC))

        assert (foreign(Order.STOP), foreign(Order.KEYS)) == (True, False)
        proving.welcomed()
        assert not foreign(Order.STOP)

    def test_one_that_makes_it_join_again_is_not_acknowledged(self, joined):
        joined.keys_changed, sent = lambda now: joined.join_again(), len(joined.outbox)
        assert joined.page(1, Order.KEYS)
        assert len(joined.outbox) == sent


class TestReports:
    def test_they_wait_for_a_join(self, node):
        node.reporter.note(FORGERY, 0)
        assert node.next_tick == node.deadline
        node.tick(0.125)
        assert not node.gets(messages.plain(Kind.RECEIPT, bytes(20)))

    @pytest.mark.parametrize("busy", [False, True])
    def test_one_goes_out_when_it_is_due_and_the_channel_is_free(self, joined, busy):
        joined.reporter.note(FORGERY, 10)
        joined.outbox.busy, due = busy, joined.next_tick
        for at, sent in [(due - INSTANT, False), (due, not busy)]:
            joined.tick(at)
            assert (joined.outbox[-1][2][1] == Kind.REPORT) == sent
        assert joined.next_tick > due
