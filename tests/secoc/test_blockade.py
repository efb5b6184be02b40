"""Which ids a node claims, and which messages it blocks."""

import pytest

from dbc.config.load import load_vehicle
from dbc.frames import EXTENDED, REMOTE
from dbc.timings import MOVE_GRACE_S
from secoc.core.ids import Purpose, id_table
from tests.ecu import Ecu
from tests.support import message, write_vehicle

DBC = (
    "BU_: A B C D\n" + message() + message("Lamp", 0x200) + message("Other", 0x300, sender="C", receivers="D")
)
FORMER = "former_ids = [0x200]\nmessages.Door = {}\nmessages.Lamp.secured = false\n"
MOVED = FORMER.replace("former_ids = [0x200]", "former_time_ids.A = 0x200")
CHANGED = 'meaning = "00:00000000"'
LAMP = (0x200, b"lamp", 0)


@pytest.fixture
def vehicle(tmp_path):
    return lambda toml, dbc=DBC, top="": load_vehicle(
        write_vehicle(tmp_path, toml, dbc, f'key_service.node = "S"\n{top}')
    )


def blocked(ecu):
    return [each.name for each in ecu.station.blockade]


class TestAFormerId:
    def test_its_message_is_blocked_until_the_service_has_cleared_it(self, vehicle):
        b, changes = Ecu(vehicle(FORMER), "B"), []
        b.station.watch_ids(lambda: changes.append(blocked(b)))
        for cleared in (False, False, True, True):
            b.station.blockade.review(lambda subject, cleared=cleared: cleared)
            b.hear(LAMP, (0x200 | REMOTE, b"", 0))
        assert changes == [["Lamp"], []]
        assert b.plain == [0x200, 0x200 | REMOTE] * 2
        assert [(event.kind, "keys finish" in event.detail) for event in b.events] == [
            ("blocked", True),
            ("unblocked", False),
        ]

    def test_a_node_that_never_meets_the_service_waits_for_an_edit(self, vehicle):
        c = Ecu(vehicle(FORMER), "C")
        assert len(c.station.blockade) == 1
        assert "remove the id from `former_ids`" in next(iter(c.station.blockade.values()))


def test_a_message_on_a_moved_id_is_blocked_for_as_long_as_that_serves(vehicle):
    b, changes = Ecu(vehicle(MOVED), "B"), []
    b.station.watch_ids(lambda: changes.append(blocked(b)))
    b.station.moves.begin()
    assert b.station.ids["pt"][0x200].purpose is Purpose.TIME
    b.station.moves.clear()
    b.wait(MOVE_GRACE_S)
    assert changes == [["Lamp"], ["Lamp"], []]
    assert [event.kind for event in b.events] == ["blocked", "unblocked"]


def test_a_changed_message_is_blocked_at_its_own_nodes(vehicle):
    changed = vehicle(f"messages.Door.{CHANGED}\nmessages.Other = {{}}\nmessages.Lamp.secured = false")
    assert [blocked(Ecu(changed, node)) for node in "ABC"] == [["Door"], ["Door"], []]
    a, b = Ecu(changed, "A"), Ecu(changed, "B")
    b.hear((0x100, b"data", 0))
    assert (a.station.senders, b.station.receivers, b.plain) == ({}, {}, [])


def test_so_is_one_that_has_taken_anothers_key(vehicle):
    b = Ecu(vehicle("messages.Door.data_id = 1"), "B", owners={"message/1": "pt/Lamp"})
    assert (blocked(b), b.station.receivers) == (["Door"], {})


def test_a_message_with_no_real_receiver_is_named_once_by_other_ecus(vehicle):
    unclaimed = vehicle(
        "messages.Door = {}\nmessages.Other = {}",
        message(receivers="Vector__XXX") + DBC.split("\n", 1)[1].replace(message(), ""),
    )
    for node, named in [("C", 1), ("A", 0), ("G", 0)]:
        ecu = Ecu(unclaimed, node, role=unclaimed.role("A")._replace(name=node, sends=(), domains=()))
        ecu.hear(*[(0x100, b"data", 0)] * 2, (0x300, b"data", 0))
        assert [event.kind for event in ecu.events].count("not_received") == named


class TestTheTable:
    def purposes(self, vehicle, role):
        bus = vehicle.buses["pt"]
        return bus, {can_id: meaning.purpose for can_id, meaning in id_table(vehicle, role, bus).items()}

    def test_a_node_takes_the_time_and_its_own_key_channel(self, vehicle):
        ours = vehicle("messages.Door = {}")
        bus, purposes = self.purposes(ours, ours.role("A"))
        assert {purposes[can_id] for can_id in bus.time_ids.values()} == {Purpose.TIME}
        assert [can_id for can_id in purposes if purposes[can_id] is Purpose.KEYS] == [bus.key_ids["A"][1]]
        assert purposes[0x100 | EXTENDED] is Purpose.LOOKALIKE

    def test_flow_control_is_for_the_sender_and_a_static_sync_for_its_followers(self, vehicle):
        toml = 'messages.Door = { carrier = "isotp", key = "k", data_id = 1, profile = "autosar-3" }'
        ours = vehicle(f'sync.master = "A"\n{toml}\nmessages.Other = {{}}')
        bus = ours.buses["pt"]
        ids = bus.messages["Door"].flow_control_id, bus.sync.id
        tables = [self.purposes(ours, ours.role(node))[1] for node in "ABC"]
        assert [[table[can_id].name for can_id in ids] for table in tables] == [
            ["FLOW_CONTROL", "STATIC_SYNC"],
            ["FOREIGN", "STATIC_SYNC"],
            ["FOREIGN", "FOREIGN"],
        ]
        assert not any(None in table for table in tables)

    def test_a_recording_takes_them_all(self, vehicle):
        ours = vehicle("messages.Door = {}")
        bus, purposes = self.purposes(ours, ours.role("B")._replace(name="", domains=()))
        assert {purposes[can_id] for can_id in bus.time_ids.values()} == {Purpose.TIME}
        assert {purposes[can_id] for pair in bus.key_ids.values() for can_id in pair} == {Purpose.KEYS}

    @pytest.mark.parametrize(("senders", "purpose"), [('["A"]', Purpose.OWN), ('["A", "C"]', Purpose.SHARED)])
    def test_only_a_sole_sender_owns_its_id(self, vehicle, senders, purpose):
        ours = vehicle(f"messages.Door.senders = {senders}")
        assert self.purposes(ours, ours.role("A"))[1][0x100] is purpose
