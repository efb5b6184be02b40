"""How a key store's contents change, and in which order the disk and the HSM learn of it."""

import hashlib

import pytest

from dbc.errors import InputError, SecocError
from keymgmt.chain import ChainLink
from keymgmt.hsm import HsmError, Use
from keymgmt.records import Holdings, Ledger
from keymgmt.records import Testimony as Chain
from keymgmt.store import BarredError, Contents, Identity, KeyStore, Pair, static_fingerprint
from tests.keymgmt.counting_hsm import Hsm, Key
from tests.rig import key

MAC, WRAP, OTHER = b"m" * 16, b"w" * 16, b"o" * 16
OLD, NEW = (
    Identity("old key", frozenset({"old certificate"})),
    Identity("new key", frozenset({"new certificate"})),
)


class Token(Hsm):
    """Like hardware, it knows what it has erased, and gives out an unwrapped key only if asked beforehand."""

    def __init__(self):
        super().__init__()
        self.erased, self.erase_fails = [], False

    def erase(self, record):
        if self.erase_fails:
            raise HsmError("gone")
        self.erased.append(bytes.fromhex(record))

    def load(self, record, use):
        return StoredKey(self, bytes.fromhex(record), use, stored=True)


class StoredKey(Key):
    def wrap(self, key):
        assert key.hsm is self.hsm
        return super().wrap(key)

    def unwrap(self, wrapped, use, *, exportable=False):
        key = super().unwrap(wrapped, use)
        if not exportable:
            key.export = keep_in
        return key


def keep_in():
    raise HsmError("this key stays inside")


class Store(KeyStore):
    def __init__(self, session_hsm=None, **contents):
        super().__init__(Contents("S", "", **contents), Token(), session_hsm, self._write_to_disk)
        self.on_disk, self.disk_full = None, False

    def _write_to_disk(self, contents):
        if self.disk_full:
            raise SecocError("the disk is full")
        self.on_disk = contents


@pytest.fixture
def store():
    store = Store()
    store.keep_device("A", MAC, WRAP, OLD)
    store.set_static("k", OTHER)
    return store


CHANGES = {
    "static": lambda store: store.set_static("k", MAC),
    "device": lambda store: store.keep_device("A", OTHER, OTHER, NEW),
    "revocation": lambda store: store.revoke("A"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
class TestEveryChange:
    def test_it_reaches_the_disk(self, store, change):
        before = store.contents
        change(store)
        assert store.on_disk == store.contents != before

    def test_if_it_cannot_nothing_changes_and_no_key_is_erased(self, store, change):
        before, store.disk_full = store.contents, True
        with pytest.raises(SecocError, match="disk is full"):
            change(store)
        assert store.contents == before
        assert store.hsm.erased == []


@pytest.mark.parametrize(
    ("change", "erased"), [("static", [OTHER]), ("device", [MAC, WRAP]), ("revocation", [])]
)
def test_only_a_replaced_key_is_erased(store, change, erased):
    CHANGES[change](store)
    assert store.hsm.erased == erased


def test_a_key_is_replaced_even_if_the_old_one_cannot_be_erased(store):
    store.hsm.erase_fails = True
    store.set_static("k", MAC)
    assert store.static("k").export() == MAC


def test_a_change_keeps_the_other_keys(store):
    store.set_static("second", MAC)
    store.keep_device("B", OTHER, OTHER)
    assert store.static("k").export() == OTHER
    assert [key.export() for key in store.device("A")] == [MAC, WRAP]


def test_a_missing_static_key_is_named(store):
    with pytest.raises(InputError, match="the store of S lacks the key 'other'"):
        store.static("other")


def test_an_unknown_node_has_no_device_key(store):
    assert store.device("B") is None


def test_the_contents_never_print(store):
    assert repr(store.contents) == "<Contents of S>"


class TestRevocation:
    def test_a_first_device_key_is_no_revocation(self, store):
        assert store.contents.revocations == 0

    @pytest.mark.parametrize("change", ["device", "revocation"])
    def test_it_is_counted_and_bars_the_old_device(self, store, change):
        CHANGES[change](store)
        assert store.contents.revocations == 1
        with pytest.raises(BarredError):
            store.keep_device("A", MAC, WRAP, Identity("old key", frozenset({"another certificate"})))

    def test_a_new_device_takes_the_name_of_a_revoked_one(self, store):
        store.revoke("A")
        store.revoke("B")
        store.keep_device("A", OTHER, OTHER, NEW)
        assert store.contents.revoked == {"B"}
        assert store.contents.barred == {"old key"}

    def test_a_device_may_enrol_again_and_again(self, store):
        for _ in range(2):
            store.keep_device("A", OTHER, OTHER, OLD)
        assert store.contents.barred == set()

    def test_revoking_a_provisioned_device_bars_no_other(self, store):
        store.keep_device("B", MAC, WRAP)
        store.revoke("B")
        assert store.contents.barred == set()

    def test_a_certificate_that_version_0_1_barred_stays_barred(self):
        with pytest.raises(BarredError):
            Store(barred=frozenset({"old certificate"})).keep_device("A", MAC, WRAP, OLD)


class TestTiers:
    @pytest.fixture(params=["one back end", "two"])
    def tiered(self, request):
        store = Store(Token() if request.param == "two" else None)
        store.keep_device("A", MAC, WRAP)
        return store

    def there_and_back(self, store):
        device, key = store.device("A"), store.session_hsm.import_key(OTHER, Use.WRAP)
        return key, store.unwrap_from(device, store.wrap_for(device, key))

    def test_a_wrapped_key_comes_back_in_the_session_tier(self, tiered):
        key, back = self.there_and_back(tiered)
        assert back.cmac(b"") == key.cmac(b"")
        assert back.hsm is tiered.session_hsm

    def test_no_copy_is_left_behind(self, tiered):
        keys = self.there_and_back(tiered)
        assert tiered.hsm.alive | tiered.session_hsm.alive == set(keys)

    def test_within_one_back_end_a_key_is_wrapped_without_a_copy(self, store):
        key = store.hsm.import_key(OTHER, Use.WRAP)
        store.hsm.import_key = None
        assert len(store.wrap_for(store.device("A"), key)) == 24

    def test_within_one_back_end_an_unwrapped_key_stays_inside(self, store):
        with pytest.raises(HsmError, match="stays inside"):
            self.there_and_back(store)[1].export()


def test_both_halves_of_a_pair_are_destroyed(store):
    pair = Pair(*(store.hsm.import_key(MAC, use) for use in (Use.MAC, Use.WRAP)))
    pair.destroy()
    assert store.hsm.alive == set()


def test_a_copy_in_memory_writes_nothing():
    written = []
    store = KeyStore(Contents("S", ""), Hsm(), write=written.append)
    (copy := store.in_memory()).revoke("A")
    assert copy.contents.revoked == {"A"}
    assert store.contents.revoked == set()
    assert written == []


def test_a_service_of_format_1_is_told_to_provision_its_ledger():
    with pytest.raises(InputError, match="no session keys; run `secoc provision`"):
        _ = KeyStore(Contents("S", ""), Hsm()).ledger


def test_a_device_key_of_its_own_leaves_no_spare_copy_in_the_hsm():
    store = KeyStore(Contents("S", ""), token := Token())
    records = iter([("01", "02"), ("03", "03")])
    token.store_shared = lambda other, use: next(records)
    store.make_device("S")
    assert store.contents.devices["S"] == ("01", "03")
    assert token.erased == [b"\2"]


@pytest.mark.parametrize(("before", "after"), [(1, 3), (5, 5)])
def test_without_a_ledger_a_recovery_counts_on_from_the_last_lost_revocation(before, after):
    store = Store(revocations=before)
    store.adopt([], [ChainLink(3, b"ab")], all_named=False)
    assert store.on_disk.revocations == after


@pytest.mark.parametrize(("before", "after"), [(1, 4), (5, 5)])
def test_with_one_it_counts_on_from_a_chain_longer_than_any_nodes(before, after):
    store = Store(revocations=before, ledger=Ledger(storage_key=""))
    store.adopt([Chain(3, bytes(16))], [], all_named=True)
    assert store.on_disk.revocations == after
    assert len(store.ledger.chain) == 4
    assert store.ledger.all_named


def test_a_store_has_format_2_only_once_it_has_session_keys():
    store = KeyStore(Contents("A", ""), Hsm())
    store.keep_device("A", MAC, WRAP)
    assert store.contents.format == 1
    store.set_holdings(Holdings(generation=7))
    store.keep_device("A", OTHER, WRAP)
    assert (store.contents.format, store.holdings) == (2, Holdings())


def test_a_fingerprint_is_as_long_as_the_stored_ones():
    assert static_fingerprint(key()) == hashlib.sha256(key().cmac(b"")).hexdigest()[:16]
