"""`plan --from`, `diff`, and what `check` says of a DBC that has moved on."""

import difflib
import re
import shutil

import pytest

from dbc.config.load import SAMPLE_TRUCK, load_vehicle
from tests.hyundai import changed_in_five_ways
from tests.support import cli, cli_json, message, write_vehicle

DOOR = message("Door", 0x100, 8, "A", "B")
LOCK = message("Lock", 0x110, 2, "B", "A,C")
LAMP = message("Lamp", 0x120, 8, "D", "E")
NEW = message("Horn", 0x130, 8, "C", "A")
SPARE_BITS = ' SG_ Extra : 8|8@1+ (1,0) [0|255] "" B\n'


class Versions:
    """`old` is planned from `dbc`. `update` plans `new`, from a DBC that is replaced or overwritten."""

    def __init__(self, folder, in_place, dbc=DOOR + LOCK + LAMP):
        self.old, self.new, self.file = folder / "old", folder / "new", folder / "pt.dbc"
        self.next_file = self.file if in_place else folder / "pt_v2.dbc"
        self.file.write_text(dbc)
        cli("plan", self.file, "-o", self.old)
        self.before = load_vehicle(self.old).buses["pt"]

    def edit(self, old, new):
        path = self.old / "vehicle.toml"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def update(self, dbc, *options):
        self.next_file.write_text(dbc)
        self.remarks = cli_json("plan", self.next_file, "-o", self.new, "--from", self.old, *options)[
            "remarks"
        ]
        assert not any(
            p["severity"] != "warning" or "opted" in p["text"]
            for p in cli_json("check", self.new)["problems"]
        )
        return load_vehicle(self.new).buses["pt"]

    def changed_lines(self):
        old, new = ((each / "vehicle.toml").read_text().splitlines() for each in (self.old, self.new))
        return [line for line in difflib.ndiff(old, new) if line[0] in "+-" and "dbc = " not in line]


@pytest.fixture(params=[False, True], ids=["replaced", "overwritten"])
def versions(request, tmp_path):
    return Versions(tmp_path, request.param)


def data_id(bus, name):
    return bus.messages[name].layout.data_id


def test_an_unchanged_dbc_gives_the_same_file(versions):
    versions.edit("max_load_percent = 70", "max_load_percent = 65  # ours")
    versions.update(DOOR + LOCK + LAMP)
    assert versions.changed_lines() == []


def test_so_it_does_for_a_file_written_by_hand(tmp_path):
    shutil.copytree(SAMPLE_TRUCK, tmp_path / "truck")
    path = tmp_path / "truck" / "vehicle.toml"
    text = path.read_text()
    cli("plan", path.with_name("body.dbc"), "-o", path.parent, "--from", path)
    assert path.read_text() == text


def test_a_new_message_is_secured_and_no_line_is_lost(versions):
    versions.edit(
        "[buses.pt.messages.Lock]", '# Ask the body team\n[buses.pt.messages.Lock]\nmode = "observe"'
    )
    after = versions.update(NEW + DOOR + LOCK + LAMP)
    assert after.messages["Horn"].layout.mac_bits == 56
    assert after.messages["Lock"].observe
    assert all(line.startswith("+") for line in versions.changed_lines())
    assert versions.before.security_ids.items() <= after.security_ids.items()


def test_a_new_message_can_be_left_out_and_then_stays_so(versions, tmp_path):
    versions.update(DOOR + LOCK + LAMP + NEW, "--except", "Horn")
    cli("plan", versions.next_file, "-o", tmp_path / "third", "--from", versions.new)
    assert [m.name for m in load_vehicle(tmp_path / "third").secured] == ["Door", "Lock", "Lamp"]


def test_a_removed_message_goes_with_its_comment_and_its_data_id_is_retired(versions):
    after = versions.update(DOOR + LAMP)
    text = (versions.new / "vehicle.toml").read_text()
    assert "Lock" not in text
    assert "# 110," not in text
    assert "# 120, 8 bytes" in text
    assert f"retired_data_ids = [{data_id(versions.before, 'Lock')}]" in text
    assert after.messages["Lamp"] == versions.before.messages["Lamp"]
    (versions.new / "vehicle.toml").write_text(text.replace("data_id = 3", "data_id = 2"))
    assert "data_id 2 once meant something else" in cli("check", versions.new, status=1).stdout


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(1,0)", "(2,0)"),
        ("(1,0)", "(1,-40)"),
        ("0|8@1+", "0|8@1-"),
        ("0|8@1+", "0|9@1+"),
        ("0|8@1+", "1|8@1+"),
        ('""', '"mph"'),
        ("Value", "Other"),
        ("Door: 8", "Door: 7"),
        (' "" B\n', ' "" B\n' + SPARE_BITS.replace("8|8", "4|8")),
    ],
)
def test_a_change_of_meaning_takes_a_new_data_id(versions, old, new):
    after = versions.update(DOOR.replace(old, new) + LOCK + LAMP)
    assert data_id(after, "Door") not in (1, 2, 3)
    assert data_id(after, "Lock") == 2
    assert versions.remarks == ["changed, and given a new data id: pt/Door"]


@pytest.mark.parametrize(
    "door", [DOOR + SPARE_BITS, DOOR.replace("[0|255]", "[0|99]"), DOOR.replace('"" B', '"" B,F')]
)
def test_a_signal_in_unused_bits_a_range_or_a_receiver_does_not(versions, door):
    assert data_id(versions.update(door + LOCK + LAMP), "Door") == 1


def test_two_updates_from_one_version_do_not_share_a_data_id(versions):
    ids = {
        data_id(versions.update(DOOR.replace("(1,0)", scale) + LOCK + LAMP), "Door")
        for scale in ("(2,0)", "(4,0)")
    }
    assert len(ids) == 2


def test_a_message_that_outgrows_its_frame_gets_another_carrier(versions):
    after = versions.update(DOOR + LOCK.replace("Lock: 2", "Lock: 20") + LAMP)
    assert versions.before.messages["Lock"].carrier == "companion"
    assert after.messages["Lock"].carrier == "isotp"


@pytest.mark.parametrize("can_id", [0x101, 0x010, 0x6FF])
def test_an_id_of_ours_makes_way_for_a_new_message_and_the_others_stay(versions, can_id):
    after = versions.update(DOOR + LOCK + LAMP + message("Horn", can_id, 1, "C", "A"))
    moved = versions.before.security_ids.items() - after.security_ids.items()
    assert can_id in dict(moved)
    assert len({use for _, use in moved}) == 1


def test_a_hand_written_file_keeps_the_ids_that_it_never_wrote_down(tmp_path):
    shutil.copytree(SAMPLE_TRUCK, old := tmp_path / "old")
    text = (old / "chassis.dbc").read_text()
    gone = text[text.index("BO_ 176 VehicleSpeed") :].partition("\n\n")[0]
    (tmp_path / "chassis.dbc").write_text(text.replace(gone, message("Horn", 0x130, 8, "Axle", "Brake")))
    cli("plan", tmp_path / "chassis.dbc", "-o", tmp_path / "new", "--from", old)
    result, new = cli_json("diff", old, tmp_path / "new"), load_vehicle(tmp_path / "new")
    assert result["added"] == ["chassis/Horn"]
    assert result["removed"] == ["chassis/VehicleSpeed"]
    assert load_vehicle(old).buses["chassis"].time_ids.items() <= new.buses["chassis"].time_ids.items()
    assert len(new.routes) == 5
    assert "# Diagnostics" in new.path.read_text()


def test_a_signal_that_changes_on_only_one_side_of_a_route_is_pointed_out(tmp_path):
    shutil.copytree(SAMPLE_TRUCK, old := tmp_path / "old")
    head, name, rest = (old / "chassis.dbc").read_text().partition("BO_ 176 VehicleSpeed")
    (tmp_path / "chassis.dbc").write_text(head + name + re.sub(r"\(.*?,", "(7,", rest, count=1))
    result = cli("plan", tmp_path / "chassis.dbc", "-o", tmp_path / "new", "--from", old, status=1)
    assert "VehicleSpeed is not routed, since body would misread" in result.stdout


@pytest.mark.parametrize("actions", [["resign"], ["sign"], ["pass", "sign"]], ids="-".join)
@pytest.mark.parametrize(("scale", "changes"), [("(1,0)", False), ("(2,0)", True)])
def test_a_routed_message_changes_its_data_id_on_a_bus_whose_dbc_lacks_it(versions, actions, scale, changes):
    path, plain_at_source = versions.old / "vehicle.toml", actions != ["resign"]
    text = path.read_text() + '[gateway]\nnode = "G"\n'
    if plain_at_source:
        text = re.sub(r"(\[buses.pt.messages.Door\]\n)(.+\n)*", r"\1secured = false\n", text)
    for near, far, action in zip(("pt", "cab"), ("cab", "roof"), actions, strict=False):
        (versions.old / f"{far}.dbc").write_text(message(f"On_{far}", 0x300, 8, "G", f"X_{far}"))
        text += f'[[routes]]\nfrom = "{near}"\nto = "{far}"\naction = "{action}"\nmessages = ["Door"]\n'
        text += f'[buses.{far}]\ndbc = "{far}.dbc"\n[buses.{far}.messages.On_{far}]\nsecured = false\n'
    path.write_text(text + f'[buses.{far}.messages.Door]\nreceivers = ["X_{far}"]\ndata_id = 100\n')
    versions.update(DOOR.replace("(1,0)", scale) + LOCK + LAMP + NEW)
    if plain_at_source and versions.next_file == versions.file:  # nothing records what it meant
        assert f"no `meaning` for {far}/Door" in versions.remarks[-1]
    else:
        assert (data_id(load_vehicle(versions.new).buses[far], "Door") != 100) == changes


def test_a_new_dbc_becomes_a_new_bus_with_a_route(tmp_path):
    versions = Versions(tmp_path, in_place=True)
    (tmp_path / "cab.dbc").write_text(
        message("Door", 0x300, 8, "Gateway", "X") + message("Seat", 0x310, 1, "X", "Y")
    )
    cli("plan", tmp_path / "cab.dbc", "-o", versions.new, "--from", versions.old)
    new = load_vehicle(versions.new)
    assert [(route.source, route.target, route.action) for route in new.routes] == [("pt", "cab", "resign")]
    assert versions.before.security_ids.items() <= new.buses["pt"].security_ids.items()


def test_plain_plan_over_an_edited_file_keeps_the_edit(versions):
    versions.edit("max_load_percent = 70", "max_load_percent = 65")
    assert cli_json("plan", versions.file, "-o", versions.old)["buses"]["pt"]["max_load_percent"] == 65


def test_format_1_is_sent_to_upgrade(tmp_path):
    path = write_vehicle(tmp_path, format=1)
    assert (
        "secoc upgrade"
        in cli("plan", tmp_path / "pt.dbc", "-o", tmp_path / "new", "--from", path, status=2).stderr
    )


def test_check_notices_a_dbc_that_was_overwritten_and_not_planned(versions):
    versions.file.write_text(DOOR.replace("(1,0)", "(2,0)") + LOCK + LAMP + NEW)
    said = cli("check", versions.old, status=1).stdout
    assert "Door: its signals have changed" in said
    assert "Horn: it has joined the DBC since" in said


class TestDiff:
    def diff(self, tmp_path, dbc):
        versions = Versions(tmp_path, in_place=False)
        versions.update(dbc)
        self.text = cli("diff", versions.old, versions.new).stdout
        return cli_json("diff", versions.old, versions.new)

    def test_of_the_same_vehicle(self, tmp_path):
        result = self.diff(tmp_path, DOOR + LOCK + LAMP)
        old, new = result.pop("versions")
        assert old == new
        assert not any(result.values())
        assert self.text == f"From version {old} to {new}\nNo ECU needs the new files.\n"

    def test_it_warns_of_new_signals_under_an_old_data_id(self, tmp_path):
        versions = Versions(tmp_path, in_place=False)
        after = versions.update(DOOR.replace("(1,0)", "(2,0)") + LOCK + LAMP)
        assert cli_json("diff", versions.old, versions.new)["misread"] == []
        path = versions.new / "vehicle.toml"
        text = path.read_text().replace("retired_data_ids = [1]", "")
        path.write_text(text.replace(f"data_id = {data_id(after, 'Door'):_}", "data_id = 1"))
        assert cli_json("diff", versions.old, versions.new)["misread"] == ["pt/Door"]
        assert "warning: pt/Door has other signals" in cli("diff", versions.old, versions.new).stdout

    def test_the_timekeepers_come_before_a_new_ecu(self, tmp_path):
        result = self.diff(tmp_path, DOOR + LOCK + LAMP.replace('"" E', '"" E,Aux'))
        assert result["order"] == ["KeyService", "A", "B", "Aux"]
        assert len(set(result["versions"])) == 2

    def test_a_backup_sender_takes_nothing_down(self, tmp_path):
        result = self.diff(tmp_path, DOOR + LOCK + LAMP + "BO_TX_BU_ 288 : D,C;\n")
        assert result["changed"] == ["pt/Lamp"]
        assert result["nodes"] == ["C", "D", "E", "KeyService"]
        assert result["down"] == []

    def test_a_new_receiver_concerns_only_itself_and_the_service(self, tmp_path):
        result = self.diff(tmp_path, DOOR.replace('"" B', '"" B,C') + LOCK + LAMP)
        assert result["changed"] == ["pt/Door"]
        assert result["order"] == ["KeyService", "C"]
        assert result["down"] == []

    def test_each_pair_that_must_agree_is_updated_back_to_back(self, tmp_path):
        door, lamp = (each.replace("(1,0)", "(2,0)") for each in (message("Door", 0x100, 8, "A", "B"), LAMP))
        result = self.diff(tmp_path, door + LOCK + lamp + NEW)
        assert result["added"] == ["pt/Horn"]
        assert result["order"] == ["KeyService", "A", "B", "D", "E", "C"]
        assert result["down"][0] == {"message": "pt/Door", "receiver": "B", "from": "A", "until": "B"}
        assert "pt/Lamp is down at E from the update of D until that of E" in self.text


@pytest.mark.slow
def test_the_hyundai_changes_in_five_ways(corpus, tmp_path):
    dbc = corpus / "dbc" / "hyundai_2015_ccan.dbc"
    cli("plan", dbc, "-o", old := tmp_path / "old")
    cli("plan", dbc, "-o", tmp_path / "same", "--from", old)
    assert (old / "vehicle.toml").read_text() == (tmp_path / "same" / "vehicle.toml").read_text()
    (tmp_path / "next.dbc").write_text(changed_in_five_ways(dbc))
    cli("plan", tmp_path / "next.dbc", "-o", tmp_path / "new", "--from", old)
    result = cli_json("diff", old, tmp_path / "new")
    names = {
        what: [label.split("/")[1] for label in result[what]] for what in ("added", "removed", "changed")
    }
    assert names == {"added": ["Horn"], "removed": ["ODS13"], "changed": ["EMS12", "EMS15", "SAS11"]}
    assert {outage["message"].split("/")[1] for outage in result["down"]} == {"SAS11"}
