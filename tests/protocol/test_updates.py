"""Promises 8, 9 and 10: ECUs and the key service take the next version of the files one at a time."""

from itertools import count, permutations

import pytest

from dbc.errors import SecocError
from dbc.planner.difference import difference
from dbc.version import version_of
from tests.protocol.bench import Bench
from tests.support import message

PINNED = """timekeepers = ["T", "U"]
data_bitrate = 2_000_000
mac_bits = 96
key_sync_id = 9
time_ids = { T = 1, U = 2, A = 3, B = 4, C = 5, D = 6 }
key_ids = { T = [0x700, 0x701], U = [0x702, 0x703], A = [0x704, 0x705], B = [0x706, 0x707], C = [0x708, 0x709], D = [0x70A, 0x70B] }
messages.Same = { data_id = 1 }
messages.Wider = { data_id = 2 }
messages.Narrower = { data_id = 3 }
messages.Secret = { data_id = 4, algorithm = "gcm" }
"""
OLD_TOML = (
    PINNED
    + 'messages.Rescaled.data_id = 5\nmessages.Gone.data_id = 6\nmessages.Mute = { data_id = 7, algorithm = "gmac" }'
)
NEW_TOML = PINNED + "messages.Rescaled.data_id = 50\nmessages.New.data_id = 60"
COMMON = "BU_: A B C D T U\n" + message("Same", 0x100) + message("Rescaled", 0x110)
OLD_DBC = (
    COMMON
    + message("Wider", 0x120)
    + message("Narrower", 0x130, receivers="B,C,D")
    + message("Secret", 0x140, receivers="B,C")
    + message("Gone", 0x150, sender="B", receivers="C")
    + message("Mute", 0x160, sender="B", receivers="C")
)
NEW_DBC = (
    COMMON
    + message("Wider", 0x120, receivers="B,C")
    + message("Narrower", 0x130)
    + message("Secret", 0x140)
    + message("New", 0x170, sender="C", receivers="A")
)
ECUS = "TUABCD"
UNCHANGED = ["Same>B", "Wider>B", "Narrower>B"]
OLD_ONLY = ["Narrower>C", "Narrower>D", "Gone>C"]
NEW_ONLY = ["Wider>C", "New>A"]


class Road(Bench):
    """D is only in the old version."""

    def __init__(self, folder, core, running=ECUS + "S", top="", new=(NEW_TOML, NEW_DBC)):
        super().__init__(folder, "", top, OLD_TOML, dbc=OLD_DBC, make_host=core)
        self.world.next_version = self.files(top, *new)
        self.start(running, seconds=3)

    def update(self, names, updated=True, seconds=1):
        for name in names:
            running = self[name].machine is not None
            self.stop(name)
            self[name].install(updated=updated)
            self.start(name if running else "", seconds)

    def roll_back(self, names):
        self.update(names, updated=False)

    def heard(self, *paths):
        """Those of the paths, each written MESSAGE>RECEIVER, on which a frame arrives now."""
        return [path for path in paths if self._arrives(*path.split(">"))]

    def _arrives(self, name, receiver):
        versions = self.world.vehicle, self.world.next_version
        known = next(bus.messages[name] for each in versions if name in (bus := each.buses["pt"]).messages)
        sender, since = self[known.sender], self.world.schedule.now
        if name not in sender.files.buses["pt"].messages:
            return False
        self.world.send(sender.own(known))
        self.wait(0.02)
        return self.world.observer.heard[receiver, self[receiver].own(known)] >= since

    def finish(self, force=False):
        self["S"].run(lambda: self["S"].machine.finish_update(force=force))

    def power_cycle(self):
        """With no key service."""
        self.stop(ECUS + "S")
        self.start(ECUS, seconds=1)

    def key_ids(self, name, data_id):
        return {key.id for key in self.stored(name).keys.get(f"message/{data_id}", ())}

    @property
    def ledger(self):
        return self["S"].hardware.keys.ledger


@pytest.fixture
def road(tmp_path, core):
    made = []

    def make(*arguments, **options):
        made.append(Road(tmp_path, core, *arguments, **options))
        return made[-1]

    yield make
    assert [violation for each in made for violation in each.world.observer.violations] == []


@pytest.mark.parametrize("order", ["".join(each) for each in permutations("SAB")])
def test_in_any_order_only_what_has_changed_is_down(road, order):
    r = road()
    for name in order[:2] + "CT" + order[2]:
        r.update(name)
        assert r.heard(*UNCHANGED, "Secret>B") == [*UNCHANGED, "Secret>B"]
        agree = r["A"].updated == r["B"].updated and (r["S"].updated or not r["A"].updated)
        assert bool(r.heard("Rescaled>B")) == agree
    assert r.heard(*NEW_ONLY, "Gone>C", "Narrower>C") == NEW_ONLY


@pytest.mark.python_only
def test_with_the_service_dead_throughout_unchanged_messages_flow(road):
    r = road(ECUS)
    for name in "BTACU":
        r.update(name)
        assert r.heard(*UNCHANGED) == UNCHANGED
        assert r[name].machine.membership.is_settled()
    assert r.heard(*NEW_ONLY, "Rescaled>B") == []
    assert r.status("C")["lacking_keys"] == ["pt/Wider", "pt/New"]
    assert r["C"].machine.ready


def test_the_service_gives_the_new_keys_ahead_so_that_updates_then_need_no_service(road):
    r = road()
    r.update("S")
    r.stop("S")
    r.update("TUABC")
    r.power_cycle()
    assert r.heard(*NEW_ONLY, "Rescaled>B") == [*NEW_ONLY, "Rescaled>B"]


def test_running_ecus_lose_nothing_when_the_service_takes_new_files(road):
    r = road()
    r.update("S", seconds=0)
    assert r.drive(6, "Same", "Gone", "Rescaled", "Mute") == 0


def test_what_is_removed_is_served_until_the_update_is_finished(road):
    r = road()
    r.update("STU")
    r.rotate()
    r.wait(4)
    r.restart("S")
    r.restart("ABCD", seconds=3)
    assert r.heard(*OLD_ONLY, "Mute>C", "Secret>C") == [*OLD_ONLY, "Mute>C", "Secret>C"]


@pytest.mark.parametrize("event", ["nothing", "rotation", "revocation"])
def test_a_rollback_needs_no_service(road, event):
    r = road()
    r.update("STABC")
    if event == "rotation":
        r.rotate()
    elif event == "revocation":
        r.revoke("U")
    r.wait(5)
    r.stop("SU")
    r.roll_back("CBAT")
    assert r.heard(*UNCHANGED, *OLD_ONLY, "Rescaled>B") == [*UNCHANGED, *OLD_ONLY, "Rescaled>B"]


def test_finishing_takes_the_keys_from_removed_holders(road):
    r = road()
    r.update("STUABC")
    known = r.key_ids("C", 3)
    assert known == r.key_ids("A", 3)
    assert r.key_ids("C", 6)
    r.finish()
    assert r.drive(5, "Same", "Narrower") == 0
    assert r.key_ids("C", 3) == r.key_ids("C", 6) == r.key_ids("B", 5) == set() == known & r.key_ids("A", 3)
    assert r.stored("D").keys == {}
    assert r.heard("Narrower>D") == []
    assert "message/6" in r.ledger.retired.keys() - r.ledger.keys.keys()
    status = r.status("S")
    assert status["update"] is None
    assert status["pending"] == []
    assert status["cannot_start_alone"] == []
    assert status["nodes"]["D"] == "not in the files, but not revoked"
    assert r["S"].events["update_finished"] == 1


def test_a_removed_holder_that_keeps_its_keys_is_left_behind(road):
    r = road()
    r.update("STUAB")
    for name in "CD":
        r.deafen(name, r.wire.bus.key_ids[name])
    r.finish(force=True)
    r.wait(12)
    assert r.heard("Narrower>B", "Narrower>C", "Narrower>D", "Secret>B", "Secret>C") == [
        "Narrower>B",
        "Secret>B",
    ]


def test_finishing_a_rollback_takes_the_keys_that_the_update_gave(road):
    r = road()
    r.update("S")
    given = r.key_ids("C", 2)
    r.roll_back("S")
    assert r.status("S")["update"]["earlier"] == [version_of(r.world.next_version)]
    assert r.key_ids("C", 2) == given
    r.finish()
    r.wait(4)
    assert given
    assert r.key_ids("C", 2) == r.key_ids("C", 60) == set() == given & r.key_ids("A", 2)


def test_an_update_is_not_finished_while_an_ecu_may_need_the_old_keys(road):
    r = road()
    with pytest.raises(SecocError, match="no update is open"):
        r.finish(force=True)
    r.stop("U")
    r.update("SA")
    with pytest.raises(SecocError, match="new files: B, C, U; update"):
        r.finish()
    r.update("BC")
    r.start("U", seconds=2)
    r.finish()  # nothing has changed for T and U
    assert r.ledger.update is None


def test_an_update_finishes_by_itself_after_so_much_running_time(road, monkeypatch):
    monkeypatch.setattr("keymgmt.session.countdown.UPDATE_STEP_S", 2)
    r = road(top="key_service.finish_update_after_s = 7")
    r.update("S", seconds=0)
    r.drive(5, "Same")
    assert r.status("S")["update"]["finishes_in_s"] == 3
    r.restart("S", seconds=0)
    r.drive(2.9, "Same")
    assert r.ledger.update
    r.drive(0.2, "Same")
    assert r.ledger.update is None


def test_a_sleeping_vehicle_is_not_woken_to_finish(road):
    r = road(top="key_service.finish_update_after_s = 20")
    r.update("S")
    r.wait(10)
    assert r.wait(30) == []
    assert r.ledger.update
    r.drive(1, "Same")
    assert r.ledger.update is None


@pytest.mark.python_only
def test_both_ends_name_each_message_that_differs_and_the_service_each_version(road):
    r = road()
    r.update("SA")
    old, new = map(version_of, (r.world.vehicle, r.world.next_version))
    status = r.status("S")
    assert status["version"] == new
    assert status["update"]["earlier"] == [old]
    assert r["S"].events["update_opened"] == 1
    assert status["versions"] == dict.fromkeys(ECUS, old) | {"A": new}
    assert {node: sorted(names) for node, names in status["differences"].items()} == {
        "B": ["pt/Gone", "pt/Mute", "pt/Rescaled"],
        "C": ["pt/Gone", "pt/Mute", "pt/Narrower", "pt/New", "pt/Secret", "pt/Wider"],
        "D": ["pt/Narrower"],
    }
    assert sorted(r.status("B")["differences"]) == ["data id 50", "pt/Gone", "pt/Mute", "pt/Rescaled"]
    assert "pt/Wider" in r.status("C")["differences"]  # which it does not receive yet
    assert r.status("A")["version"] == new
    assert r.status("A")["differences"] == []


@pytest.mark.python_only
def test_a_service_with_the_old_files_says_so_and_is_not_waited_for(road):
    r = road()
    r.update("C", seconds=0.25)
    assert r["C"].machine.membership.is_settled()
    assert {"pt/Wider", "pt/New"} < set(r.status("C")["differences"])
    assert {"pt/Wider", "data id 60"} < set(r.status("S")["differences"]["C"])


@pytest.mark.parametrize(
    "edit",
    [
        "messages.Same = { data_id = 1, mac_bits = 95 }",
        'messages.Same = { data_id = 1, algorithm = "gmac" }',
        "messages.Same = { data_id = 1, area_length_bytes = 3 }",
    ],
)
@pytest.mark.python_only
def test_a_pdu_verifies_only_under_its_own_layout(road, edit):
    r = road(new=(OLD_TOML.replace("messages.Same = { data_id = 1 }", edit), OLD_DBC))
    r.update("SA")
    assert r.heard("Same>B", "Wider>B") == ["Wider>B"]
    r.update("B", seconds=3)
    assert r.heard("Same>B")
    r.roll_back("A")
    assert not r.heard("Same>B")


@pytest.mark.parametrize("name", ["Same", "Secret"])
def test_a_sender_and_a_receiver_change_places_in_the_middle_of_a_rotation(road, name):
    swapped = OLD_TOML.replace(
        f"messages.{name} = {{", f'messages.{name} = {{ sender = "B", receivers = ["A"],'
    )
    r = road(new=(swapped, OLD_DBC))
    r.update("S")
    r.stop("C")
    r.rotate()
    r.update("AB", seconds=0.05)
    r.start("C", seconds=6)
    swapped = r.world.next_version.buses["pt"].messages[name]
    r["B"].send(swapped, b"back")
    r.wait(0.02)
    assert r.world.observer.heard["A", swapped] > 0


@pytest.mark.parametrize("victim", "SAC")
@pytest.mark.python_only
def test_power_is_cut_at_every_write_of_an_update(road, victim):
    def steps(r):
        yield from (r.update(name, seconds=0.5) for name in "SCABT")
        r["S"].command(lambda station: station.finish_update(force=True))
        yield from (r.wait(0.25) for _ in range(8))

    for cut in count(1):
        r, writes = road(), count(1)
        hardware, write = r[victim].hardware, r[victim].hardware.keys._write

        def cut_all(contents, r=r, cut=cut, write=write, writes=writes):
            write(contents)
            if next(writes) == cut:
                r.dark = True
                r.stop(ECUS + "S")

        r.dark, hardware.keys._write = False, cut_all
        if not any(r.dark for _ in steps(r)):
            break
        r.power_cycle()
        assert r.heard(*UNCHANGED) == UNCHANGED
    assert cut > 2


def test_a_data_id_that_an_edit_has_moved_lets_no_message_pass_for_another(road):
    moved = OLD_TOML.replace("Same = { data_id = 1", "Same = { data_id = 2").replace(
        "Wider = { data_id = 2", "Wider = { data_id = 1"
    )
    r = road(new=(moved, OLD_DBC))
    r.update("SB")
    (same,) = (frame for frame in r.send("Same") if frame[0] == 0x100)
    assert not r.inject([(0x120, *same[1:])])
    assert difference(r.world.vehicle, r.world.next_version)["reused_data_ids"] == ["pt/Same", "pt/Wider"]


@pytest.mark.python_only
def test_a_removed_holder_is_named_until_its_key_is_out_of_use(road):
    r = road()
    r.update("STUAC")
    r.stop("B")
    r.finish(force=True)
    r.wait(12)
    assert r.status("S")["removed_holders"] == {"C": ["pt/Narrower"], "D": ["pt/Narrower"]}
    r.rotate(force=True)
    r.wait(12)
    assert r.status("S")["removed_holders"] == {}


@pytest.mark.python_only
def test_new_timekeepers_get_their_keys_ahead_and_the_old_ones_keep_theirs(road):
    r = road(new=(OLD_TOML.replace('["T", "U"]', '["C"]'), OLD_DBC))
    r.update("S")
    with pytest.raises(SecocError, match="A, B, C, D"):
        r.finish()
    r.stop(ECUS + "S")
    r.update("ABCD")
    writes = r["A"].hardware.store_writes
    r.start("ABCD", seconds=1)
    assert r.heard(*UNCHANGED) == UNCHANGED
    assert r["A"].hardware.store_writes == writes
    r.start("S", seconds=2)
    r.finish()
    r.wait(1)
    r.revoke("D")
    r.wait(3)
    r.stop("SD")
    r.restart("ABC", seconds=1)
    assert r.heard(*UNCHANGED) == UNCHANGED
    assert len(r.stored("B").keys) == 3 + 5


def test_a_rotation_that_has_yet_to_begin_outlasts_the_service(road):
    r = road()
    r.stop("B")
    r.rotate()
    r.wait(1)
    first = r.ledger.keys["message/1"].next.id
    r.rotate()
    r.restart("S")
    r.start("B", seconds=8)
    assert len(r.key_ids("A", 1) - {first}) == 1
    assert not r.ledger.due
