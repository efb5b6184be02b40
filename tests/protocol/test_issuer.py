"""How the service makes keys, and gives them to nodes that are at hand."""

import math
from unittest.mock import Mock

import pytest
from msgspec import UNSET
from msgspec.structs import replace

from dbc.errors import InputError
from dbc.model import SERVICE
from keymgmt.records import KeyState
from keymgmt.session.countdown import Countdown
from keymgmt.session.issuer import keys_to_hold, start_ledger
from keymgmt.session.needs import Need
from tests.protocol.key_parts import DOOR, INSTANT, LOCK, STORED, CountingHardware, Stores, vehicle_of

ONLY_DOOR = vehicle_of("messages.Door.data_id = 1")
C_HEARS_DOOR = vehicle_of(STORED + 'messages.Door.receivers = ["B", "C"]')


@pytest.fixture
def stores():
    return Stores(vehicle_of())


def test_a_ledger_is_started_once_and_with_a_device_key(stores):
    store, ledger = CountingHardware(SERVICE).keys, stores.ledger
    assert store.contents.ledger is UNSET
    for each in (store, stores[SERVICE]):
        start_ledger(each, stores.draw)
    assert (bool(store.ledger.storage_key), stores.ledger) == (True, ledger)


def test_provisioning_leaves_no_key_open(stores):
    assert stores.hardware[SERVICE].open_keys == 0


@pytest.mark.parametrize(
    ("state", "sender", "receiver", "both"),
    [
        (None, "", "", ""),
        (KeyState("a"), "a", "a", "a"),
        (KeyState(None, "b"), "", "b", "b"),
        (KeyState("a", "b"), "a", "ab", "ab"),
        (KeyState("a", "b", switched=True), "b", "ab", "ba"),
    ],
)
def test_receivers_take_a_key_before_its_sender(state, sender, receiver, both):
    needs = (Need(DOOR, DOOR, "", *roles) for roles in [(True, False), (False, True), (True, True)])
    assert ["".join(keys_to_hold(state, need)) for need in needs] == [sender, receiver, both]


def test_a_key_records_its_holders_and_never_has_the_id_0(stores):
    stores[SERVICE].revoke("B")
    stores.random = bytes
    key = stores.issuer(vehicle_of()).new_key(DOOR)
    assert (key.id, key.holders, key.since) == (1, {"A"}, 1)


def test_a_new_holder_is_recorded_before_it_gets_the_key(stores):
    assert stores.issuer(vehicle_of()).is_complete()
    issuer = stores.issuer(C_HEARS_DOOR)
    assert not issuer.is_complete()
    changes, whole = issuer.complete()
    assert ([*changes], changes[DOOR].current.holders, whole) == ([DOOR], {*"ABC"}, True)


def test_a_revoked_node_gets_no_key_and_an_empty_pool_leaves_the_rest_for_later(stores):
    stores[SERVICE].revoke("C")
    issuer, stores.keys_left = stores.issuer(vehicle_of()), 1
    changes, whole = issuer.complete()
    assert (len(changes), whole, issuer.is_complete()) == (1, False, False)
    stores.keys_left = 100
    issuer.save(issuer.complete()[0])
    assert issuer.is_complete()
    assert "storage/C" not in stores.ledger.keys


def test_it_writes_only_what_has_changed(stores):
    writes = stores.hardware[SERVICE].store_writes
    stores.issuer(vehicle_of()).save({})
    assert stores.hardware[SERVICE].store_writes == writes


def test_it_refuses_files_that_move_a_data_id(stores):
    with pytest.raises(InputError, match="names the key of pt/Door"):
        stores.issuer(vehicle_of("messages.Lock.data_id = 1"))


def test_a_node_at_hand_gains_what_it_lacks_and_keeps_the_rest(stores):
    earlier = replace(stores["C"].holdings, keys={LOCK: ()}, generation=9)
    later = stores.issuer(C_HEARS_DOOR).holdings_for("C", earlier)
    assert (later.keys[LOCK], len(later.keys[DOOR]), later.generation) == ((), 1, 9)
    assert later.owners == {DOOR: "pt/Door", LOCK: "pt/Lock"}


def test_a_node_with_no_device_key_gets_none(stores):
    with pytest.raises(InputError, match="no device key of Z"):
        stores.issuer(vehicle_of()).storage_key_for("Z")


def test_finishing_an_update_retires_the_keys_of_removed_messages(stores):
    issuer, lock = stores.issuer(ONLY_DOOR), stores.ledger.keys[LOCK].current
    assert LOCK in issuer.needs.messages
    issuer.finish_update()
    assert (LOCK in issuer.needs.messages, LOCK in stores.ledger.keys, issuer.update) == (False, False, None)
    assert {subject: keys[0].id for subject, keys in stores.ledger.retired.items()} == {LOCK: lock.id}


def test_an_open_update_is_counted_down_in_steps_of_five_minutes(stores):
    idle = Countdown(stores.issuer(vehicle_of()), 400, 0)
    assert (idle.deadline, idle.left_s) == (math.inf, math.inf)
    issuer = stores.issuer(ONLY_DOOR)
    countdown = Countdown(issuer, 400, 10)
    steps = [(countdown.has_run_out(at), countdown.left_s) for at in (310 - INSTANT, 310, 410 - INSTANT, 410)]
    assert steps == [(False, 400), (False, 100), (False, 100), (True, 0)]
    assert (issuer.update.age_s, Countdown(issuer, 50, 0).left_s) == (400, 0)
    issuer.finish_update()
    assert not countdown.has_run_out(999)


def test_a_key_for_a_node_is_opened_so_that_a_token_will_wrap_it(stores):
    issuer = stores.issuer(vehicle_of())
    storage_key = issuer.keyring.storage_key
    storage_key.unwrap = Mock(wraps=storage_key.unwrap)
    issuer.storage_key_for("A")
    assert storage_key.unwrap.call_args.kwargs == {"exportable": True}
