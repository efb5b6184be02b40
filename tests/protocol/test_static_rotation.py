"""The key service's static keys, at secoc nodes beside a supplier's ECU. A is the master, and B is bought."""

import math

import pytest
from msgspec.structs import replace

from dbc.errors import SecocError
from keymgmt.session.static_keys import wanted_in_she
from keymgmt.session.time.sleep import SleepOrder
from keymgmt.static_state import STATIC
from tests.support import message

DBC = (
    "BU_: A B C T U\n"
    + message("Door", 0x100, sender="A", receivers="B")
    + message("Lock", 0x110, sender="B", receivers="C")
    + message("Lamp", 0x140, sender="T", receivers="C")
)
TOML = 'timekeepers = ["T", "U"]\ndata_bitrate = 2_000_000\nsync.master = "A"\nsecured = true\n'
TOP = 'nodes.B.stack = "autosar"'


@pytest.fixture
def b(bench):
    made = bench("STUABC", TOP, TOML, dbc=DBC)
    made.wait(2)
    assert flowing(made) == ["Door", "Lock", "Lamp"]
    return made


def flowing(b):
    return [name for name in ("Door", "Lock", "Lamp") if b.flows(name, 0.1)]


def rotate(b):
    b["S"].command(lambda station: station.rotate(force=False, static=True))
    b.drive(3, "Lamp")


def load(b):
    b.world.load_shes()
    b.drive(7, "Lamp")


def test_messages_pause_until_the_she_has_the_new_keys_and_old_frames_are_void(b):
    recorded = b.send("Door", 1.1)
    rotate(b)
    assert flowing(b) == ["Lamp"]
    load(b)
    assert not b.inject(recorded)
    assert flowing(b) == ["Door", "Lock", "Lamp"]


def test_a_node_that_was_off_gets_them_when_it_joins_and_then_starts_alone(b):
    b.stop("C")
    rotate(b)
    assert b.status("S")["cannot_start_alone"] == ["C"]
    b.start("C", 1)
    load(b)
    b.stop("S")
    b.restart("TUABC", 2)
    assert flowing(b) == ["Door", "Lock", "Lamp"]


def test_a_revoked_node_stops_using_them(b):
    b["S"].hardware.keys.revoke("C")
    b["S"].command(lambda station: station.expel("C"))
    b.drive(3, "Door")
    assert flowing(b) == ["Door"]


@pytest.mark.python_only
class TestInPython:
    def test_the_rotation_waits_for_the_pool(self, b):
        station, draw = b["S"].machine, b["S"].machine.service.issuer.new_key
        station.service.issuer.new_key = lambda subject: None
        rotate(b)
        assert (b.status("S")["rotating"], len(flowing(b))) == (True, 3)
        assert not station.service.changes.step(b.world.schedule.now)
        station.service.issuer.new_key = draw
        b.drive(2, "Lamp")
        assert (b.status("S")["rotating"], flowing(b)) == (False, ["Lamp"])

    def test_each_rotation_begins_at_once_and_has_a_generation_and_keys_of_its_own(self, b):
        service, store, seen = b["S"].machine.service, b["S"].hardware.keys, []
        b.stop("U")
        for generation in (store.ledger.generation + 1, store.ledger.generation + 2):
            service.changes.rotate_static()
            assert (service.changes.deadline, store.ledger.generation) == (-math.inf, generation)
            service.changes.step(b.world.schedule.now)
            seen += [state.current.id for name, state in store.ledger.keys.items() if name.startswith(STATIC)]
        assert (len(set(seen)), store.ledger.stale) == (len(seen), {"A", "C"})

    def test_keys_that_were_drawn_before_a_revocation_are_not_used(self, b):
        changes = b["S"].machine.service.changes
        changes._next_static["static/any"] = None
        b.revoke("C")
        assert changes._next_static == {}

    @pytest.mark.parametrize(
        ("loaded", "state"), [("nothing", "not loaded"), ("old", "not loaded"), ("all", "loaded")]
    )
    def test_a_she_is_loaded_once_it_has_the_keys_that_are_in_use(self, b, loaded, state):
        store = b["S"].hardware.keys
        wanted = wanted_in_she(b.world.vehicle, store.ledger, "B")
        slots = {"nothing": {}, "old": dict.fromkeys(wanted, 999), "all": wanted}[loaded]
        she = replace(store.ledger.static.she("B"), loaded=slots)
        store.set_static_state(replace(store.ledger.static, shes={"B": she}))
        assert b.status("S")["nodes"]["B"] == state

    def test_replacing_a_she_counts_as_a_revocation(self, b):
        store = b["S"].hardware.keys
        store.replace_she("B")
        assert store.contents.revocations == 1

    def test_a_revocation_marks_the_keys_and_the_rotation_clears_them(self, b):
        b.revoke("C")
        b.drive(2, "Door")
        assert b.status("S")["forgeable"] == ["pt/Lock", "the sync of pt"]
        assert b.status("S")["nodes"]["B"] == "not loaded"
        b.stop("C")
        b["S"].command(lambda station: station.rotate(force=False, static=True))
        b.wait(2)
        assert b["S"].hardware.keys.ledger.static.exposed == set()

    def test_only_the_master_files_its_period_under_the_keys_name_too(self, b):
        """So it counts on under the next value, whatever becomes of the messages."""
        name = f"@{b.wire.bus.sync.key}/0/period"
        assert [name in b[node].machine.static._store.values for node in "AC"] == [True, False]

    def test_a_master_that_is_told_to_sleep_sends_no_sync(self, b):
        sync_id = b.wire.bus.sync.id
        for order, syncs in ((SleepOrder.ASLEEP, 0), (SleepOrder.AWAKE, 3)):
            b["A"].run(lambda order=order: b["A"].machine.obey(order))
            assert [frame[0] for frame in b.wait(2.9)].count(sync_id) == syncs

    def test_keys_that_cannot_be_opened_are_tried_again(self, b):
        station = b["C"].machine
        open_key, failures = station._open_static_key, [SecocError("the HSM is busy")]

        def fail_once(name):
            if failures:
                raise failures.pop()
            return open_key(name)

        station._open_static_key = fail_once
        b["S"].command(lambda station: station.rotate(force=False, static=True))
        b.wait(3)
        load(b)
        assert (failures, len(flowing(b))) == ([], 3)
