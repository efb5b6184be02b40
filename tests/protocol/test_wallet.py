"""Which keys a node needs, holds and opens."""

from hashlib import sha256
from itertools import count
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from dbc.errors import InputError
from keymgmt.hsm import Use
from keymgmt.records import StoredKey
from keymgmt.session.derivation import clearance_prefix, clearance_subject, owner_code, subject_code
from keymgmt.session.messages import NO_AGREEMENT, Item, kind_of, pack_items, unpack_items
from keymgmt.session.needs import Files, Need, _grants, _one_for_each_subject, needs_of
from keymgmt.session.owners import check_owners, usurpation
from keymgmt.session.wallet import Wallet
from tests.protocol.key_parts import (
    DBC,
    DOOR,
    LOCK,
    STORED,
    VOLATILE,
    SlowDisk,
    Stores,
    is_destroyed,
    vehicle_of,
)
from tests.support import KEY, quiet

VEHICLE = vehicle_of(STORED + VOLATILE)
MESSAGES = VEHICLE.buses["pt"].messages
(SECRET,) = (need.subject for need in needs_of(VEHICLE.roles["A"]) if need.volatile)
UNKNOWN = "message/9"


@pytest.fixture
def stores():
    return Stores(VEHICLE)


def wallet_of(stores, node="A"):
    return Wallet(stores[node], node, needs_of(VEHICLE.roles[node]))


@pytest.fixture
def wallet(stores):
    return wallet_of(stores)


def give(wallet, subject, *ids, then=()):
    """A negative id comes without its key."""
    wrapped = wallet.keyring.storage_key.wrap(wallet._store.hsm.import_key(KEY, Use.MAC))
    wallet.take([(subject_code(subject), [(abs(each), wrapped * (each > 0)) for each in ids]), *then])


def ids(wallet, subject):
    return [key.id for key in wallet.held(subject)]


class TestNeeds:
    def test_time_comes_first_and_only_a_timekeeper_has_a_time_key(self):
        a, b = ([(n.subject, n.sends, n.receives) for n in needs_of(VEHICLE.roles[node])] for node in "AB")
        assert [need[0] for need in a[:3]] == ["sync/pt", "time/pt/A", "pair/pt/@service"]
        assert [need[0] for need in b[:3]] == ["sync/pt", "pair/pt/A", "pair/pt/@service"]
        assert b[3:] == [(DOOR, False, True), (LOCK, True, False), (SECRET, False, True)]

    def test_a_static_key_is_none_of_them(self):
        vehicle = vehicle_of('messages.Door.data_id = 1\nmessages.Lock = { key = "k", data_id = 2 }')
        assert [need.subject for need in needs_of(vehicle.roles["B"]) if need.label] == [DOOR]

    @pytest.mark.parametrize("order", [1, -1])
    def test_two_for_one_subject_become_one(self, order):
        both = [Need(DOOR, DOOR, sends=True, receives=False), Need(DOOR, DOOR)][::order]
        assert _one_for_each_subject(both) == [Need(DOOR, DOOR, sends=True, receives=True)]

    def test_a_forwarded_message_is_known_by_its_senders_bus(self):
        by_node = {"Far": [Need(DOOR, DOOR, "body/Door")], "A": [Need(DOOR, DOOR, "pt/Door", sends=True)]}
        assert _grants(by_node)[DOOR].label == "pt/Door"

    def test_only_nodes_with_session_keys_get_a_clearance(self):
        files = Files(vehicle_of("messages.Door = {}\nformer_ids = [0x110]"))
        assert list(files.clearances.values()) == [["A", "B"]]

    def test_a_version_records_who_holds_what(self):
        grants = Files(VEHICLE).version.grants
        assert (grants[DOOR].senders, grants[DOOR].receivers, grants[DOOR].label) == ({"A"}, {"B"}, "pt/Door")
        assert (grants[DOOR].source, grants["pair/pt/A"].source) == ("", "time/pt/A")


class TestCodes:
    def test_an_owners_code_ends_in_the_data_id(self):
        assert owner_code("pt/Door", 0x102) == sha256(b"owner pt/door").digest()[:4] + b"\1\2"

    def test_a_clearance_names_its_bus_and_id_at_any_j1939_priority(self):
        torque = SimpleNamespace(bus="pt", id=0x8C00_FE21, by_pgn=True)
        assert clearance_subject(torque) == f"code/{sha256(b'pt').hexdigest()[:4]}8000fe21"

    def test_no_clearance_looks_like_a_message(self):
        name = next(name for name in map(str, count()) if sha256(name.encode()).digest()[:2] == bytes(2))
        assert clearance_prefix(name) == 1

    def test_an_inventory_is_padded_with_ids_that_no_key_has(self):
        inventory = {bytes([count]) * 6: Item(b"same", (7, 8)[:count]) for count in range(3)}
        assert unpack_items(b"".join(pack_items(inventory))) == inventory

    def test_a_message_of_the_key_channel_has_our_version_and_a_kind(self):
        assert [kind_of(message) for message in (b"\2\10", b"\2", b"\1\10")] == [8, None, None]


class TestOwners:
    @pytest.mark.parametrize(
        ("owner", "whose"),
        [
            ("pt/DOOR", None),
            ("renamed/Door", None),
            ("#" + owner_code("pt/Door", 1).hex(), None),
            ("pt/Lock", "pt/Lock"),
            ("pt/In/Door", None),
            ("body/Door", "body/Door"),
            ("#" + owner_code("pt/Lock", 1).hex(), "another message"),
        ],
    )
    def test_a_key_serves_only_its_own_message(self, owner, whose):
        why = usurpation(MESSAGES["Door"], {DOOR: owner}, {"pt", "body"})
        assert f"names the key of {whose};" in why if whose else why == ""

    def test_the_service_names_twenty_that_do_not(self):
        dbc = DBC + "".join(f"BO_ {512 + n} M{n}: 1 A\n" for n in range(21))
        vehicle = vehicle_of("".join(f"messages.M{n}.data_id = {n}\n" for n in range(21)), dbc=dbc)
        with pytest.raises(InputError, match="plan --fresh") as refusal:
            check_owners(vehicle, {f"message/{n}": "pt/Other" for n in range(21)})
        assert str(refusal.value).count("pt/Other") == 20


class TestWallet:
    def test_an_entry_lists_all_that_a_subject_is_to_have(self, wallet):
        for given, held in [((1, 2, 3), [1, 2]), ((-2, -7, 4), [2, 4]), ((), [])]:
            give(wallet, DOOR, *given)
            assert ids(wallet, DOOR) == held
        assert DOOR not in wallet.holdings.keys
        assert [need.subject for need in wallet.lacking()] == [DOOR, SECRET]

    def test_only_a_change_of_stored_keys_is_written(self, stores, wallet):
        writes = stores.hardware["A"].store_writes
        wallet.set_generation(9)
        give(wallet, SECRET, 1)
        wallet.save(pytest.fail)
        assert (wallet.holdings.generation, stores.hardware["A"].store_writes) == (9, writes)
        give(wallet, DOOR, 1)
        wallet.save(quiet)
        assert (ids(wallet_of(stores), DOOR), ids(wallet_of(stores), SECRET)) == ([1], [])

    def test_a_failed_write_is_reported_and_the_keys_work(self, stores, wallet):
        stores.hardware["A"].disk_full, failures = True, []
        give(wallet, DOOR, 1)
        wallet.save(failures.append)
        assert (len(failures), wallet.unstored, ids(wallet, DOOR)) == (1, True, [1])

    def test_a_change_that_is_undone_during_its_write_is_written_too(self, stores, wallet):
        wallet._disk = SlowDisk()
        give(wallet, DOOR, 1)
        wallet.save(quiet)
        wallet.erase_all()
        assert wallet.unstored
        wallet.save_last()
        assert ids(wallet_of(stores), DOOR) == []

    def test_its_inventory_has_what_it_holds_or_needs(self, wallet):
        give(wallet, UNKNOWN, 1)
        inventory = wallet.inventory()
        assert inventory[subject_code(UNKNOWN)] == (NO_AGREEMENT, (1,))
        assert inventory[subject_code(SECRET)] == (wallet.needs[SECRET].agreement, ())
        give(wallet, UNKNOWN)
        assert subject_code(UNKNOWN) not in wallet.inventory()

    @pytest.mark.parametrize(
        ("given", "following", "owner"),
        [
            ([1], (b"owner!", []), "#" + b"owner!".hex()),
            ([1], (b"owner!", [(2, b"x")]), None),
            ([1], (subject_code(DOOR), []), None),
            ([], (b"owner!", []), None),
        ],
    )
    def test_an_empty_entry_behind_a_key_names_its_owner(self, wallet, given, following, owner):
        give(wallet, UNKNOWN, *given, then=[following])
        assert wallet.holdings.owners.get(UNKNOWN) == owner

    def test_its_files_name_the_owners_of_the_keys_that_it_stores(self, stores):
        stores["A"].set_holdings(replace(stores["A"].holdings, owners={}))
        give(wallet := wallet_of(stores), SECRET, 1)
        assert wallet.holdings.owners == {DOOR: "pt/Door"}

    def test_a_revocation_leaves_only_the_keys_that_it_names(self, wallet):
        give(wallet, DOOR, 1, 2)
        give(wallet, SECRET, 3, 4)
        opened = wallet.keyring.first(DOOR)
        wallet.revoke(1, b"head", {2, 4})
        assert (wallet.holdings.revocations, wallet.holdings.head, [*wallet.holdings.keys]) == (
            1,
            b"head",
            [DOOR],
        )
        assert (ids(wallet, DOOR), ids(wallet, SECRET), is_destroyed(opened)) == ([2], [4], True)
        wallet.erase_all()
        assert len(wallet.lacking()) == len(wallet.needs)

    def test_every_key_goes_with_the_storage_key(self, stores, wallet):
        give(wallet, SECRET, 1)
        old, new = wallet.keyring.first(SECRET), stores["A"].hsm.import_key(KEY, Use.WRAP)
        wallet.replace_storage_key(b"wrapped", new)
        assert (wallet.keyring.storage_key, is_destroyed(old)) == (new, True)
        assert len(wallet.lacking()) == len(wallet.needs)

    @pytest.mark.parametrize(("node", "erased"), [("A", True), ("B", False)])
    def test_only_a_senders_volatile_key_is_erased_on_its_own(self, stores, node, erased):
        give(wallet := wallet_of(stores, node), SECRET, 1)
        opened = wallet.keyring.first(SECRET)
        assert wallet.erase_volatile_sending_keys() == is_destroyed(opened) == erased
        give(wallet, SECRET)
        assert not wallet.erase_volatile_sending_keys()


class TestKeyring:
    def working(self, wallet, run=b"run"):
        return wallet.keyring.working_key(MESSAGES["Door"], "A", wallet.held(DOOR)[0], run)

    def test_a_key_is_opened_once_and_destroyed_when_it_goes(self, wallet):
        opened, staying = wallet.keyring.first(DOOR), wallet.keyring.first("sync/pt")
        assert wallet.keyring.first(DOOR) is opened
        give(wallet, DOOR, 1)
        assert (is_destroyed(opened), is_destroyed(staying)) == (True, False)
        assert wallet.keyring.first(SECRET) is None

    def test_a_timekeeper_derives_the_pair_key_that_a_node_stores(self, stores):
        derived, stored = (wallet_of(stores, node).keyring.pair_key("pt", "A", "B") for node in "AB")
        assert derived.export() == stored.export()

    def test_a_working_key_is_derived_on_first_use_and_goes_with_its_run(self, stores, wallet):
        unused, used, other = (self.working(wallet, run) for run in (b"1", b"2", b"3"))
        assert stores.hardware["A"].open_keys == 0
        assert used.cmac(b"") != other.cmac(b"")
        wallet.keyring.forget_runs([b"1", b"2"])
        assert list(map(is_destroyed, (unused, used, other))) == [True, True, False]

    def test_it_is_a_whole_key(self, stores, wallet):
        working = self.working(wallet)
        assert working.unwrap(working.wrap(stores["A"].hsm.import_key(KEY, Use.MAC)), Use.MAC).export() == KEY

    def test_closing_destroys_every_handle_and_they_are_made_again(self, stores, wallet):
        tag = self.working(wallet).cmac(b"")
        wallet.keyring.close()
        assert stores.hardware["A"].open_keys == 0
        assert self.working(wallet).cmac(b"") == tag

    def test_a_key_that_came_ahead_of_its_files_is_found_by_its_code(self, stores):
        keys = dict(stores["A"].holdings.keys)
        keys["code/" + subject_code("sync/pt").hex()] = (StoredKey(7, keys.pop("sync/pt")[0].wrapped),)
        stores["A"].set_holdings(replace(stores["A"].holdings, keys=keys))
        assert ids(wallet_of(stores), "sync/pt") == [7]
