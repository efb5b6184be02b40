"""The key service: rotation, revocation, and files that differ."""

import pytest

from keymgmt.records import Holdings
from tests.protocol.bench import DBC, TOML
from tests.support import message

ALL = "STUABC"


def key_ids(b, node, name):
    subject = f"message/{b.wire.bus.messages[name].layout.data_id}"
    return [key.id for key in b.stored(node).keys[subject]]


class TestRotation:
    def test_every_message_gets_a_new_key_and_loses_nothing(self, bench):
        b = bench(ALL)
        b.wait(2)
        old = key_ids(b, "B", "Door")
        b.rotate()
        assert b.drive(4, "Door", "Lock", "Secret", "Long") == 0
        assert key_ids(b, "A", "Door") == key_ids(b, "B", "Door") != old
        assert b.status("S")["pending"] == []

    @pytest.mark.parametrize("victim", "SAB")
    @pytest.mark.parametrize("after_the_write", [False, True])
    @pytest.mark.parametrize("write", range(3))
    def test_after_a_power_cut_in_any_write_the_vehicle_starts_alone(
        self, bench, victim, after_the_write, write
    ):
        b = bench(ALL)
        hardware, restarts = b[victim].hardware, b.world.restarts
        first = hardware.store_writes
        b.rotate()
        while b.world.restarts == restarts and b.world.schedule.now < 4:
            if hardware.store_writes == first + write:
                hardware.cut_in_write = 1 + after_the_write
            b.wait(0.001)
        b["S"].retired, hardware.cut_in_write = True, 0
        b.stop("S")
        b.restart("TUABC")
        assert b.flows()
        assert b.flows("Lock")
        assert b.flows("Lamp")

    def test_an_absent_holder_holds_up_only_its_own_messages(self, bench):
        b = bench("STAB")
        door, lock = key_ids(b, "A", "Door"), key_ids(b, "B", "Lock")
        b.rotate()
        b.drive(4, "Door")
        assert key_ids(b, "A", "Door") != door
        assert key_ids(b, "B", "Lock") == lock
        assert b.status("S")["waiting_for"] == {"C": ["pt/Lock", "pt/Lamp"]}
        assert not b.status("S")["rotating"]
        b.start("C")
        b.drive(4, "Lock")
        assert key_ids(b, "B", "Lock") != lock
        assert b.status("S")["waiting_for"] == {}

    def test_a_rotation_ends_only_when_those_that_run_have_their_keys(self, bench):
        dbc = "BU_: A B C T\n" + message("Door", receivers="B,C")
        b = bench("STAB", toml='timekeepers = ["T"]\nmessages.Door = {}', dbc=dbc)
        b.wait(1)
        b.rotate()
        for _ in range(2000):
            b.wait(0.0005)
            status = b.status("S")
            assert status["rotating"] or list(status["waiting_for"]) == ["C"]
        assert not status["rotating"]

    @pytest.mark.parametrize(("force", "top"), [(True, ""), (False, "nodes.C.fitted = false")])
    def test_nobody_waits_for_one_that_is_overridden_or_not_fitted(self, bench, force, top):
        b = bench("STUAB", top)
        lock = key_ids(b, "B", "Lock")
        b.rotate(force)
        b.drive(8, "Door")
        assert key_ids(b, "B", "Lock") != lock
        assert b.status("S")["cannot_start_alone"] == ["C"] * force
        b.start("C", seconds=1)
        assert b.flows("Lock")
        assert b.status("S")["cannot_start_alone"] == []

    def test_force_gives_up_on_a_node_that_has_gone_silent(self, bench):
        b = bench(ALL)
        lock = key_ids(b, "B", "Lock")
        b.stop("C")
        b.rotate(force=True)
        b.drive(5, "Door")
        assert key_ids(b, "B", "Lock") == lock
        b.drive(5, "Door")
        assert key_ids(b, "B", "Lock") != lock

    def test_a_node_that_cannot_store_is_named_and_waited_for(self, bench):
        b = bench(ALL)
        door, b["B"].hardware.disk_full = key_ids(b, "A", "Door"), True
        b.rotate()
        b.drive(3, "Door")
        assert b.status("S")["cannot_start_alone"] == ["B"]
        assert b["B"].events["store_failed"]
        assert key_ids(b, "A", "Door") == door
        assert not b.status("B")["can_start_alone"]
        b["B"].hardware.disk_full = False
        assert b.drive(8, "Door") == 0
        assert key_ids(b, "A", "Door") != door

    def test_it_waits_for_entropy(self, bench):
        b = bench(ALL)
        door, b["S"].keys_left = key_ids(b, "A", "Door"), 0
        b.rotate()
        b.drive(2, "Door")
        assert key_ids(b, "A", "Door") == door
        assert b["S"].events["pool_empty"] == 1
        b["S"].keys_left = 100
        assert b.drive(3, "Door") == 0
        assert key_ids(b, "A", "Door") != door

    @pytest.mark.parametrize("restarted", ["A", "B", "S", "SA", "TUABC"])
    def test_a_gcm_message_comes_back_after_any_restart(self, bench, restarted):
        b = bench(ALL)
        b.drive(2, "Secret")
        b.restart(restarted)
        b.drive(3, "Secret")
        assert b.flows("Secret")


class TestRevocation:
    @pytest.mark.parametrize(("revoked", "its_message"), [("A", "Door"), ("A", "Secret"), ("T", "Lamp")])
    def test_it_is_believed_no_more_and_the_others_go_on(self, bench, revoked, its_message):
        b = bench(ALL)
        b.wait(2)
        b.revoke(revoked)
        b.drive(1, "Lock")
        assert not b.flows(its_message)
        assert b.flows("Lock")
        assert b.status("S")["nodes"][revoked] == "revoked"

    @pytest.mark.parametrize(("revoked", "its_message"), [("A", "Door"), ("T", "Lamp")])
    def test_nor_after_all_restart_with_no_service(self, bench, revoked, its_message):
        b = bench(ALL)
        b.revoke(revoked)
        b.wait(1)
        before = list(b.frames)
        b.stop("S")
        b.restart("TUABC", seconds=1)
        assert not b.flows(its_message)
        assert b.flows("Lock")
        assert not b.inject(before)
        assert b.time("C")["timekeeper"] != revoked

    def test_a_node_that_was_off_needs_the_service_once(self, bench):
        b = bench("STUAB")
        b.revoke("A")
        b.wait(1)
        assert b.status("S")["cannot_start_alone"] == ["C"]
        b.stop("SA")
        b.start("C")
        assert not b["C"].machine.ready
        b.start("S", seconds=2)
        assert b.flows("Lock")
        assert b.stored("C").revocations == 1

    @pytest.mark.parametrize("trouble", ["no entropy", "a full disk", "an HSM reset"])
    def test_it_reaches_the_nodes_whatever_ails_the_service(self, bench, trouble):
        b = bench(ALL)
        if trouble == "an HSM reset":
            b["S"].hardware.hsm_resets += 1
            b.drive(2, "Door")
        b["S"].keys_left = 0 if trouble == "no entropy" else 100
        b.revoke("A")
        b["S"].hardware.disk_full = trouble == "a full disk"
        b.wait(1)
        assert b.stored("B").revocations == 1
        assert not b.flows()

    @pytest.mark.python_only
    def test_a_revoked_node_that_hears_of_it_erases_its_keys_and_stops(self, bench):
        b = bench(ALL)
        b.stop("A")
        b.revoke("A")
        b.start("A", seconds=1)
        assert b.stored("A").keys == {}
        assert "revoked" in b["A"].machine.membership.cause

    def test_it_does_not_wait_for_keys_that_a_node_cannot_store(self, bench):
        b = bench(ALL)
        b["B"].hardware.disk_full = True
        b.rotate()
        b.drive(1, "Door")
        b.revoke("A")
        b.wait(0.2)
        assert not b.flows()

    def test_a_service_from_a_stale_backup_is_refused(self, bench):
        b = bench(ALL)
        backup = b["S"].hardware.keys.contents
        b.revoke("A")
        b.wait(1)
        b.stop("S")
        b["S"].hardware.keys.contents = backup
        b.start("S", seconds=2)
        assert b.status("S")["nodes"]["B"] == "knows of more revocations than the service"
        assert b.stored("B").revocations == 1
        assert not b.flows()

    def test_nor_can_it_pass_by_revoking_another(self, bench):
        b = bench(ALL)
        backup = b["S"].hardware.keys.contents
        b.revoke("A")
        b.wait(1)
        b.stop("S")
        b["S"].hardware.keys.contents = backup
        b.revoke("U")
        b.start("S", seconds=2)
        assert b.status("S")["nodes"]["B"] == "knows of more revocations than the service"
        assert not b.flows()

    def test_a_clone_is_stopped_by_the_service(self, bench):
        b = bench(ALL)
        first = b["A"].machine
        clone = b.clone("A")
        assert first.membership.stopped != clone.machine.membership.stopped

    @pytest.mark.python_only
    def test_a_node_that_missed_being_superseded_learns_of_it_at_the_next_change(self, bench):
        b = bench(ALL)
        b.deafen("A", b.wire.bus.key_ids["A"])
        b.clone("A").stop()
        b.deafen("A", [])
        b.rotate()
        b.drive(15, "Lock")
        assert "another run of this node" in b["A"].machine.membership.cause


class TestFiles:
    def give(self, b, name, vehicle):
        """The node's next start is with other files."""
        usual, b.world.vehicle = b.world.vehicle, vehicle
        if name != "S":
            b[name].role = vehicle.roles[name]
            b[name].buses = b[name].role.buses
        b.restart(name, seconds=0)
        b.world.vehicle = usual
        b.wait(3)

    @pytest.mark.python_only
    def test_a_spare_with_only_a_device_key_gets_the_rest_from_the_service(self, bench):
        b = bench("TUA")
        b["B"].hardware.keys.set_holdings(Holdings())
        b.start("B")
        assert "lacks the keys of the time, pt/Door" in b["B"].machine.membership.cause
        b.start("S", seconds=1)
        b.stop("S")
        b.restart("TUAB")
        assert b.flows()

    @pytest.mark.python_only
    def test_a_message_that_differs_is_named_at_both_ends_and_the_rest_flows(self, bench):
        b = bench(ALL)
        self.give(b, "B", b.files(toml=TOML.replace("Door = {}", "Door = { freshness_bits = 8 }")))
        assert b.status("B")["differences"] == ["pt/Door"] == b.status("S")["differences"]["B"]
        assert not b.flows()
        assert b.flows("Lock")

    @pytest.mark.python_only
    def test_a_node_gets_no_key_by_naming_itself_a_receiver(self, bench):
        b = bench(ALL)
        self.give(b, "C", b.files(toml=TOML.replace("Door = {}", 'Door = { receivers = ["B", "C"] }')))
        assert b.status("C")["lacking_keys"] == ["pt/Door"]

    def test_an_ecu_that_is_taken_out_of_the_files_can_still_be_revoked(self, bench):
        b = bench(ALL)
        ids = "".join(
            f"key_ids.{node} = {list(pair)}\n" for node, pair in b.wire.bus.key_ids.items() if node != "C"
        )
        ids += "".join(f"time_ids.{node} = {b.time_ids[node]}\n" for node in "TUAB")
        self.give(b, "S", b.files(toml=TOML + ids, dbc=DBC.replace(" C", " A")))
        assert b.status("S")["nodes"]["C"] == "not in the files, but not revoked"
        sync_key = b.stored("B").keys["sync/pt"]
        b.revoke("C")
        b.wait(2)
        assert b.stored("B").keys["sync/pt"] != sync_key
        assert "C" not in b.status("S")["nodes"]
