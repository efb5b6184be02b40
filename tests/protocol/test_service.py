"""What the service tells whom, and when."""

import math

import pytest
from msgspec.structs import replace

from dbc.errors import InputError, SecocError
from dbc.model import SERVICE
from keymgmt.events import Event
from keymgmt.session import agent, messages, pages
from keymgmt.session.derivation import owner_code, subject_code
from keymgmt.session.messages import Kind
from keymgmt.session.needs import needs_of
from keymgmt.session.reports import subject_of
from tests.protocol.key_parts import DBC, DOOR, INSTANT, LOCK, STORED, VOLATILE, is_destroyed, vehicle_of
from tests.protocol.switchboard import Switchboard

PLAIN, WITH_GCM = vehicle_of(), vehicle_of(STORED + VOLATILE)
ONLY_DOOR = vehicle_of("messages.Door.data_id = 1")
C_HEARS_DOOR = vehicle_of(STORED + 'messages.Door.receivers = ["B", "C"]')
C_UNFITTED = vehicle_of(top="nodes.C.fitted = false")
(SECRET,) = (need.subject for need in needs_of(WITH_GCM.roles["A"]) if need.volatile)


def settled(vehicle=PLAIN, running="ABC"):
    return Switchboard(vehicle, running).run(10).forget()


@pytest.fixture
def car():
    return settled()


def rotated(car, force=False, seconds=0):
    car.service.rotate(force=force)
    return car.run(seconds)


class TestJoining:
    def test_a_node_that_holds_what_it_should_needs_two_pages(self):
        car = Switchboard(PLAIN)
        assert car.told("A") == "CHALLENGE WELCOME KEYS"
        assert car.said() == ["joined: "] * 3
        assert (car.status("pending"), car.status("nodes")) == ([], dict.fromkeys("ABC", "joined"))
        assert (car.service.deadline, car.status("update"), car.status("rotating")) == (math.inf, None, False)

    def test_so_does_one_with_a_key_that_is_never_stored(self):
        assert "LIST" not in Switchboard(WITH_GCM).run(5).told("B")

    def test_any_other_lists_what_it_holds(self, car):
        held = car.stores["A"].holdings
        car.stores["A"].set_holdings(replace(held, keys={DOOR: held.keys[DOOR]}))
        car.start("A")
        assert car.told("A") == "CHALLENGE STOP WELCOME LIST LIST KEYS"
        assert car.stores["A"].holdings == held

    def test_a_list_ends_at_its_limit(self, car, monkeypatch):
        car.stores["C"].set_holdings(replace(car.stores["C"].holdings, keys={}))
        for limit, lists in [(4, 2), (3, 1)]:
            monkeypatch.setattr(pages, "_MAX_ITEMS", limit)
            car.stores["C"].set_holdings(replace(car.stores["C"].holdings, keys={}))
            car.run(1).start("C")
            assert car.told("C").count("LIST") == lists

    @pytest.mark.parametrize(("buffer_bytes", "count"), [(27 + 4 * 36, 1), (27 + 4 * 36 - 1, 2)])
    def test_keys_come_in_pages_that_fit_and_only_the_last_has_the_generation(
        self, car, monkeypatch, buffer_bytes, count
    ):
        monkeypatch.setattr(agent, "BUFFER_BYTES", buffer_bytes)
        car.stores["C"].set_holdings(replace(car.stores["C"].holdings, keys={}))
        generations = []
        monkeypatch.setattr(
            "keymgmt.session.wallet.Wallet.set_generation", lambda _, n: generations.append(n)
        )
        car.start("C")
        assert (car.told("C").count("KEYS"), generations, car.wallets["C"].lacking()) == (count, [1], [])

    @pytest.mark.parametrize(("vehicle", "state"), [(PLAIN, "not joined"), (C_UNFITTED, "not fitted")])
    def test_an_absent_node_is_prompted_while_the_vehicle_is_awake(self, vehicle, state):
        car = Switchboard(vehicle, "AB").run(1)
        assert car.told_when("C") == [(0, "PROMPT"), (0.5, "PROMPT")]
        assert (car.status("nodes")["C"], car.status("pending")) == (state, ["C"] * (vehicle is PLAIN))
        car.awake = False
        assert car.run(20).told("C") == ""

    def test_one_with_no_device_key_is_not(self):
        car = Switchboard(PLAIN, "")
        store = car.forget().stores[SERVICE]
        store.set_contents(
            replace(store.contents, devices={n: k for n, k in store.contents.devices.items() if n != "C"})
        )
        assert (car.run(5).told("C"), car.status("nodes")["C"]) == ("", "no device key")

    def test_one_that_knows_of_more_revocations_is_named_and_left_alone(self, car):
        car.stores["C"].set_holdings(replace(car.stores["C"].holdings, revocations=1))
        car.start_service()
        car.start("C")
        assert car.run(5).told("C") == "CHALLENGE REFUSAL"
        assert car.status("nodes")["C"] == "knows of more revocations than the service"
        assert car.service.testimonies() == {"C": (1, bytes(16))}

    @pytest.mark.parametrize(("node", "kind"), [("Z", Kind.HELLO), ("A", Kind.PAGE), ("A", Kind.REPLY)])
    def test_junk_is_of_no_use_and_wakes_nothing(self, car, node, kind):
        assert not car.service.receive(node, 0, messages.plain(kind, bytes(16)), car.now)
        assert car.service.deadline == math.inf

    def test_a_report_that_fails_makes_it_look_whether_the_node_is_still_there(self, car):
        forgery = subject_of(PLAIN.roles["B"], Event("rejected", bus="pt", message="Door", reason="bad_mac"))
        car.agents["B"].reporter.note(forgery, car.now)
        car.agents["B"].tick(car.now + 1)
        ((_, _, report),), car.up[:] = car.up, []
        for sent, used, told in [
            (report, True, "RECEIPT"),
            (report[:5], False, ""),
            (report[:-16] + bytes(16), False, "KEYS"),
        ]:
            assert car.service.receive("B", 0, sent, car.now) == used
            assert car.run(0).told("B") == told
        assert car.agents["B"].reporter.deadline == math.inf

    def test_a_node_that_refuses_its_keys_is_not_given_them_again_at_once(self, car):
        session = car.service.peers["C"].session
        session.refused = session.unstored = True
        assert rotated(car).told("C") == ""

    def test_after_closing_nodes_join_again(self, car):
        rotated(car, seconds=5).service.close()
        assert car.stores.hardware[SERVICE].open_keys == 0
        car.service.tick(car.forget().now, awake=True)
        assert car.run(0).told("A") == "PROMPT CHALLENGE WELCOME KEYS"


class TestRotation:
    def test_receivers_take_the_key_then_the_sender_and_a_second_later_the_old_one_goes(self, car):
        (old,) = car.ids("A", DOOR)
        rotated(car, seconds=1 - INSTANT)
        (new,) = car.ids("A", DOOR)
        assert (car.ids("B", DOOR), car.status("rotating")) == ([old, new], False)
        assert [node for _, node, _ in car.log[:2]] == ["A", "B"]
        assert car.run(INSTANT * 2).ids("B", DOOR) == [new]
        assert car.said() == ["rotation_started: generation 2", "rotated: generation 2"]
        ledger = car.stores.ledger
        assert ([key.id for key in ledger.retired[DOOR]], ledger.due, ledger.stale) == ([old], set(), set())
        assert (car.status("generation"), car.service.deadline) == (2, math.inf)

    def test_it_is_rotating_from_the_order_until_each_sender_has_switched(self, car):
        car.service.rotate()
        states = []
        while car.service.deadline <= car.now:
            states.append(car.service.rotating)
            car.service.tick(car.now, awake=True)
            car._deliver()
        assert states == [True, True, False]

    def test_an_absent_receiver_holds_up_its_own_message_and_is_named(self):
        car = settled(running="AB")
        before = car.ids("A", DOOR), car.ids("B", LOCK)
        rotated(car, seconds=20)
        assert (car.ids("A", DOOR) == before[0], car.ids("B", LOCK) == before[1]) == (False, True)
        assert (car.status("waiting_for"), car.status("rotating")) == ({"C": ["pt/Lock"]}, False)
        assert car.said()[-1] == "rotated: generation 2; some messages wait for C"

    def test_each_has_its_own_grace_and_retires_one_key(self, car):
        for count in (1, 2):
            assert len(rotated(car, seconds=0.9).ids("B", DOOR)) == 2
            assert len(car.stores.ledger.retired.get(DOOR, ())) == count - 1
            car.run(5)

    def test_of_two_senders_each_must_have_switched_before_the_old_key_goes(self):
        car = settled(
            vehicle_of(STORED + 'messages.Door.senders = ["A", "C"]\nmessages.Door.receivers = ["B", "C"]')
        )
        car.service.rotate()
        car.service.tick(car.now, awake=True)
        car._deliver()
        car.stop("C")
        assert (car.run(9).status("waiting_for")["C"], len(car.ids("B", DOOR))) == (["pt/Door"], 2)

    def test_a_second_one_waits_for_the_first(self):
        car = rotated(settled(running="AB"), seconds=5)
        following = car.stores.ledger.keys[LOCK].next
        rotated(car, seconds=5)
        assert (car.stores.ledger.keys[LOCK].next, car.stores.ledger.due) == (following, {LOCK})
        assert not car.status("rotating")
        car.start("C")
        assert len(car.run(5).stores.ledger.retired[LOCK]) == 2

    def test_it_goes_on_while_some_receiver_can_still_answer(self):
        car = settled(C_HEARS_DOOR, "AB")
        car.stop("B")
        assert rotated(car, seconds=1).status("rotating")
        assert not car.run(1).status("rotating")

    @pytest.mark.parametrize("running", ["AB", "ABC"])
    def test_a_node_that_is_not_fitted_is_waited_for_only_while_it_answers(self, running):
        car = settled(C_UNFITTED, running)
        car.agents.pop("C", None)
        assert rotated(car, seconds=1).status("waiting_for") == ({"C": ["pt/Lock"]} if "C" in running else {})

    def test_a_node_that_cannot_store_is_asked_again_every_four_seconds(self, car):
        car.stores.hardware["C"].disk_full = True
        rotated(car).forget().run(9)
        assert car.told_when("C") == [(15, "KEYS"), (19, "KEYS")]  # from the last step of Door
        assert (car.status("cannot_start_alone"), car.status("nodes")["C"]) == (["C"], "behind")
        car.stores.hardware["C"].disk_full, car.awake = False, False
        assert car.run(9).told("C") == ""
        car.awake = True
        car.service.tick(car.now, awake=True)
        assert (car.run(2).status("pending"), car.status("waiting_for")) == ([], {})

    def test_it_says_so_even_if_the_pool_is_empty_from_the_start(self, car):
        car.stores.keys_left = 0
        car.start_service(vehicle_of(STORED + "messages.Secret.data_id = 3"))
        assert "pool_empty" in [event.kind for event in car.run(0).events]

    def test_it_waits_for_the_pool_and_says_so_once_each_time(self, car):
        for _ in range(2):
            car.stores.keys_left = 0
            rotated(car, seconds=1)
            assert (car.status("rotating"), car.service.deadline < car.now + 0.11) == (True, True)
            car.stores.keys_left = 9
            assert not car.run(2).status("rotating")
            assert [event.split(":")[0] for event in car.said()] == [
                "rotation_started",
                "pool_empty",
                "rotated",
            ]

    def test_asleep_a_page_is_sent_once_unless_it_is_forced(self):
        for force, count in [(False, 1), (True, 5)]:
            car = settled()
            car.stop("C")
            car.awake = False
            assert rotated(car, force, 60).told("C").count("KEYS") == count


class TestForce:
    def test_it_gives_a_node_five_seconds_from_the_services_start(self):
        car = Switchboard(PLAIN, "AB")
        before = car.ids("B", LOCK)
        assert rotated(car, True, 5 - INSTANT).ids("B", LOCK) == before
        assert (car.status("rotating"), car.service.changes.forcing) == (True, True)
        assert car.run(INSTANT * 2).ids("B", LOCK) != before
        assert (car.run(1).status("cannot_start_alone"), car.service.changes.forcing) == (["C"], False)
        car.start("C")
        assert car.status("cannot_start_alone") == []

    def test_it_passes_over_a_silent_node_once_that_is_gone(self, car):
        car.stop("C")
        before = car.ids("B", LOCK)
        assert rotated(car, True, 7.5).ids("B", LOCK) == before
        assert car.run(0.25).ids("B", LOCK) != before

    def test_and_at_once_over_one_that_cannot_store(self, car):
        car.stores.hardware["C"].disk_full, before = True, car.ids("B", LOCK)
        assert rotated(car, True).ids("B", LOCK) != before

    def test_it_lasts_for_a_rotation_that_had_to_wait_and_no_longer(self):
        car = rotated(settled(running="AB"), seconds=1)
        assert len(rotated(car, True, 5).stores.ledger.retired[LOCK]) == 2
        assert rotated(car, seconds=5).status("waiting_for") == {"C": ["pt/Lock"]}


class TestVolatileKeys:
    @pytest.fixture
    def car(self):
        return settled(WITH_GCM)

    def test_they_are_in_no_store_and_only_the_history_is_told(self, car):
        assert car.ids("A", SECRET) == car.ids("B", SECRET) == [car.service.changes.volatile_keys()[0].key.id]
        ledger = rotated(car, seconds=5).stores.ledger
        assert SECRET not in {*ledger.keys, *ledger.retired, *ledger.due}

    def test_a_sender_is_given_one_only_once_and_a_receiver_again(self, car):
        before = car.ids("A", SECRET)
        car.start("B")
        assert car.ids("B", SECRET) == before
        seen = set(before)
        for seconds in (0.5, 0.5, 5, 5):
            car.start("A")
            (key_id,) = car.run(1).ids("A", SECRET)
            assert key_id not in seen
            assert key_id in car.ids("B", SECRET)
            seen.add(key_id)
            car.run(seconds - 0.5)

    def test_a_sender_that_asks_again_gets_nothing_while_the_pool_is_empty(self, car):
        rotated(car)
        car.stores.keys_left = 0
        car.start("A")
        assert car.run(5).ids("A", SECRET) == []
        assert len(car.ids("B", SECRET)) == 1

    def test_one_that_was_given_out_is_forgotten_once_it_is_dead(self, car):
        for _ in range(3):
            rotated(car, seconds=5)
        assert len(car.service.changes._given[SECRET]) == 2

    def test_a_new_holder_that_is_revoked_may_have_been_given_one(self, car):
        car.service.issuer.needs.holders[SECRET].add("C")
        before = car.ids("A", SECRET)
        assert car.revoke("C").run(5).ids("A", SECRET) not in ([], before)

    def test_a_sender_that_restarts_within_a_change_gets_a_third_key(self, car):
        given = set(car.ids("A", SECRET))
        for _ in range(3):
            car.run(0.1).start("A")
            given.update(car.ids("A", SECRET))
        assert len(given) == 4

    def test_a_receiver_keeps_no_key_that_the_service_has_dropped(self, car):
        assert rotated(car, seconds=5).ids("B", SECRET) == car.ids("A", SECRET)

    def test_nobody_absent_is_waited_for(self):
        car = settled(WITH_GCM, "AC")
        before = car.ids("A", SECRET)
        assert rotated(car).ids("A", SECRET) not in ([], before)
        assert car.run(5).stores.ledger.stale == set()

    def test_a_silent_receiver_is_waited_for_until_its_third_try(self, car):
        car.stop("B")
        before = car.ids("A", SECRET)
        assert rotated(car, seconds=1.5).ids("A", SECRET) == before
        assert car.run(0.25).ids("A", SECRET) != before

    def test_a_receiver_that_cannot_store_holds_nothing_up(self, car):
        car.stores.hardware["B"].disk_full, before = True, car.ids("A", SECRET)
        assert rotated(car).ids("A", SECRET) != before

    def test_after_the_services_restart_a_running_receiver_gets_two_seconds_to_join(self, car):
        before = car.ids("A", SECRET)
        car.stop("B")
        car.start_service()
        assert car.run(2 - INSTANT).ids("A", SECRET) == before
        assert car.run(2 * INSTANT).ids("A", SECRET) != before

    def test_but_not_if_the_sender_has_no_key_to_go_on_with(self):
        assert Switchboard(WITH_GCM, "A").ids("A", SECRET)

    def test_a_receiver_keeps_the_key_from_before_that_restart_until_the_sender_has_switched(self, car):
        before = car.ids("B", SECRET)
        car.stop("A")
        car.start_service()
        assert car.run(1).ids("B", SECRET)[:1] == before
        assert len(car.ids("B", SECRET)) == 2

    def test_a_node_whose_files_lack_the_message_gets_none_and_is_not_waited_for(self, car):
        car.start("B", PLAIN)
        before = car.ids("A", SECRET)
        assert rotated(car).ids("A", SECRET) != before
        assert subject_code(SECRET) not in car.wallets["B"].inventory()

    @pytest.mark.parametrize(("revoked", "kept"), [("C", True), ("B", False)])
    def test_a_revocation_voids_those_that_the_node_has_held(self, car, revoked, kept):
        before = car.ids("A", SECRET)
        assert car.revoke(revoked).run(5).ids("A", SECRET)
        assert (car.ids("A", SECRET) == before) == kept


class TestRevocation:
    def test_nodes_record_it_before_they_get_new_keys(self, car):
        door, lock = car.ids("B", DOOR), car.ids("B", LOCK)
        opened = car.service.issuer.keyring.first("sync/pt")
        car.revoke("C")
        assert (car.told("B"), car.run(20).told("C")) == ("REVOKE KEYS", "STOP")
        assert (car.ids("B", DOOR) == door, car.ids("B", LOCK) in ([], lock)) == (True, False)
        assert (car.status("nodes")["C"], car.status("pending"), is_destroyed(opened)) == (
            "revoked",
            [],
            True,
        )
        assert (car.stores["B"].holdings.revocations, car.status("cannot_start_alone")) == (1, [])

    def test_with_no_new_keys_it_still_goes_out_and_nobody_is_up_to_date(self, car):
        car.stores.keys_left = 0
        assert car.revoke("C").run(1).told("B") == "REVOKE"
        assert (car.status("pending"), car.said()[0].split(":")[0]) == (["A", "B"], "pool_empty")
        car.stores.keys_left = 99
        assert car.run(0.2).status("pending") == []

    def test_a_replaced_node_is_welcomed_once_it_has_a_storage_key(self, car):
        car.stores.keys_left = 0
        car.stop("C")
        car.stores[SERVICE].set_device("C", car.stores["C"].contents.devices["C"])
        car.service.expel("C")
        car.forget().start("C")
        assert "WELCOME" not in car.run(1).told("C")
        car.stores.keys_left = 99
        assert car.run(1).wallets["C"].lacking() == []

    def test_it_voids_the_open_challenge_and_forgets_earlier_lives(self, car):
        car.start("C")
        peer = car.service.peers["C"]
        answered = peer.answered
        car.revoke("C")
        assert (peer.answered > answered, list(peer.superseded)) == (True, [])

    def test_it_vouches_for_as_many_keys_as_fit_a_page_and_sends_the_rest_again(self, monkeypatch):
        monkeypatch.setattr(agent, "BUFFER_BYTES", 128)
        dbc = DBC + "".join(f"BO_ {512 + n} M{n}: 1 A\n" for n in range(20))
        car = settled(
            vehicle_of(STORED + "".join(f"messages.M{n}.data_id = {10 + n}\n" for n in range(20)), dbc=dbc)
        )
        car.stores.keys_left = 0
        assert len(car.revoke("C").stores["A"].holdings.keys) == (128 - 27 - 36) // 4
        car.stores.keys_left = 99
        assert car.run(1).wallets["A"].lacking() == []

    def test_a_node_that_the_files_lack_can_be_revoked(self, car):
        car.start_service(ONLY_DOOR)
        car.service.finish_update(force=True)
        car.start_service(ONLY_DOOR)
        assert car.status("nodes")["C"] == "not in the files, but not revoked"
        assert "C" not in car.revoke("C").status("nodes")


class TestUpdates:
    def updated(self, vehicle, car=None):
        car = car or settled()
        car.start_service(vehicle)
        return car.run(1)

    def test_none_is_open_at_first(self, car):
        with pytest.raises(InputError, match="no update is open"):
            car.service.finish_update()

    def test_differences_are_told_once_and_block_the_finish(self):
        car = self.updated(vehicle_of(STORED + "messages.Door.mac_bits = 96"))
        assert car.said()[0].startswith("update_opened")
        assert (car.told("A").count("DIFFERENCES"), car.told("C").count("DIFFERENCES")) == (1, 0)
        assert car.status("differences") == dict.fromkeys("AB", ["pt/Door"])  # noqa: RUF024
        assert car.status("update")["outdated"] == ["A", "B"]
        with pytest.raises(SecocError, match="new files: A, B;"):
            car.service.finish_update()

    def test_as_many_differences_as_fit_a_page_are_told_and_twenty_are_logged(self, monkeypatch):
        monkeypatch.setattr(agent, "BUFFER_BYTES", 128)
        dbc = DBC + "".join(f"BO_ {512 + n} M{n}: 1 A\n" for n in range(23))
        car = self.updated(
            vehicle_of(STORED + "".join(f"messages.M{n}.data_id = {10 + n}\n" for n in range(23)), dbc=dbc)
        )
        assert len(car.agents["A"].differences) == (128 - 27) // 6
        assert any(text.endswith("pt/M19 and 3 more") for text in car.said())

    @pytest.mark.parametrize(
        ("vehicle", "revoked", "outdated"), [(PLAIN, "", ["C"]), (PLAIN, "C", []), (C_UNFITTED, "", [])]
    )
    def test_an_absent_node_counts_as_outdated_if_it_is_expected(self, vehicle, revoked, outdated):
        car = self.updated(vehicle, settled(C_HEARS_DOOR, "AB"))
        for node in revoked:
            car.revoke(node)
        assert car.status("update")["outdated"] == outdated

    def test_a_key_that_comes_ahead_of_the_files_comes_with_its_owner(self):
        car = self.updated(C_HEARS_DOOR)
        assert car.stores["C"].holdings.owners[DOOR] == "#" + owner_code("pt/Door", 1).hex()
        assert car.ids("C", DOOR) == car.ids("A", DOOR)

    def test_a_new_holder_that_is_off_cannot_start_alone(self):
        assert self.updated(C_HEARS_DOOR, settled(running="AB")).status("cannot_start_alone") == ["C"]

    def test_the_finish_takes_a_key_from_a_removed_holder_and_changes_it(self):
        car = self.updated(PLAIN, settled(C_HEARS_DOOR))
        before = car.ids("C", DOOR)
        assert (car.status("removed_holders"), car.ids("A", DOOR)) == ({}, before)
        car.forget().service.finish_update(force=True)
        assert car.status("removed_holders") == {"C": ["pt/Door"]}
        assert (car.run(2).ids("C", DOOR), car.status("removed_holders")) == ([], {})
        assert car.ids("A", DOOR) not in ([], before)
        assert car.said()[0].startswith("update_finished")

    def test_it_forgets_removed_messages_in_the_middle_of_a_rotation(self):
        car = self.updated(ONLY_DOOR, settled(WITH_GCM))
        car.service.rotate()
        car.service.finish_update(force=True)
        assert (car.run(5).ids("B", LOCK), car.service.changes.volatile_keys()) == ([], [])

    def test_it_comes_by_itself_but_not_while_the_vehicle_sleeps(self):
        car = self.updated(vehicle_of("messages.Door.data_id = 1", "key_service.finish_update_after_s = 7"))
        car.awake = False
        assert car.run(60).status("update")["finishes_in_s"] == 7
        car.service.tick(car.now, awake=True)
        assert car.status("update") is None

    def test_an_id_that_security_has_left_is_cleared_at_the_finish(self):
        later = vehicle_of(STORED + "former_ids = [0x120]\nmessages.Secret.secured = false")
        car = self.updated(later)
        (clearance,) = car.service.issuer.needs.files.clearances
        car.start("A", later)
        assert car.ids("A", clearance) == []
        car.service.finish_update(force=True)
        assert car.run(0).ids("A", clearance)


def test_a_new_receiver_leaves_the_other_holders_able_to_start_alone():
    car = settled(running="")
    car.start_service(C_HEARS_DOOR)
    assert car.run(1).status("cannot_start_alone") == ["C"]


def test_what_a_node_says_of_its_mode_counts_for_more_than_the_files():
    car = Switchboard(vehicle_of(STORED + 'mode = "observe"'), "")
    assert car.status("observing") == ["B", "C"]
    car.service.peers["A"].observing, car.service.peers["B"].observing = True, False
    assert car.status("observing") == ["A", "C"]


class TestStepsTogether:
    """So that a node writes its store once for each step, and not once for each key."""

    def is_switched(self, car, subject):
        state = car.service.changes.state(subject)
        return state.switched or state.next is None

    def test_stored_keys_wait_for_a_node_that_is_still_answering_and_others_do_not(self):
        car = settled(WITH_GCM)
        car.stop("C")
        rotated(car)
        assert [self.is_switched(car, subject) for subject in (DOOR, LOCK, SECRET)] == [False, False, True]

    def test_a_key_that_is_never_stored_holds_up_no_other(self):
        car = settled(
            vehicle_of(f"messages.Door.data_id = 1\n{VOLATILE}".replace('"gcm"', '"gcm", receivers = ["C"]'))
        )
        car.stop("C")
        assert self.is_switched(rotated(car), DOOR)
