"""Small files as car makers and their loggers write them, each with the value that is right."""

import re
import shutil
from pathlib import Path

import cantools
import pytest

from dbc.config.load import load_vehicle
from tests.secoc_tools.test_cases import case  # noqa: F401
from tests.support import cli, cli_json

pytestmark = pytest.mark.usefixtures("case")


def plan(*files, status=0):
    """Its report, and the messages of all its buses."""
    shutil.rmtree("v", ignore_errors=True)
    report = cli_json("plan", *(files or ["car.arxml"]), "-o", "v", status=status)
    return report, {m.name: m for bus in load_vehicle("v").buses.values() for m in bus.messages.values()}


def secured():
    return {message.name for message in load_vehicle("v").secured}


def repairs(report, kind):
    return " ".join(each["text"] for each in report["repairs"] if each["kind"] == kind and each["line"])


def verified_from_the_ecu():
    cli("provision", "v")
    return cli_json("verify", "v", "ecu.log", "--key", "vehicle=key.hex")["verified"]


def exported_signal(name):
    cli("export-dbc", "v", "-o", "x.dbc")
    (signal,) = (
        s for m in cantools.database.load_file("x.dbc").messages for s in m.signals if s.name == name
    )
    return signal


def counts(log, status=0):
    report = cli_json("verify", ".", log, "--key", "k=key.hex", status=status)
    return report["verified"], report["rejected"]


def test_arxml_absent_element():
    report, _ = plan()
    assert "has no HEADER-ID-SHORT-HEADER" in repairs(report, "left_out") and len(secured()) == 2
    report, _ = plan("car2.arxml")
    assert "NmRx, which has a range of ids" in repairs(report, "left_out") and secured() == {"Door"}
    assert load_vehicle("v").buses["car2"].reserved_ids == set(range(0x500, 0x540))


def test_arxml_container_length():
    plan()
    cli("provision", "v")
    assert cli_json("protect", "v", "plain.log", "-o", "s.log")["protected"] == 2
    assert cli_json("verify", "v", "s.log", "-o", "back.log")["verified"] == 2
    assert Path("back.log").read_text() == Path("plain.log").read_text()


def test_arxml_cryptographic_pdu():
    _, messages = plan()
    assert (messages["Brake"].carrier, messages["Brake"].companion_id) == ("companion", 0x81)
    assert verified_from_the_ecu() == 3


def test_arxml_cycle_times():
    report, messages = plan(status=None)
    assert [messages[name].cycle_ms for name in ("Fast", "Faster", "Idle")] == [2.5, 0.5, 10]
    assert report["buses"]["car"]["unknown_rate"] == []


def test_arxml_fd_support_flag():
    report, messages = plan()
    assert report["buses"]["car"]["fd"] and {each.carrier for each in messages.values()} == {"append"}


def test_arxml_frame_name_twice():
    report, messages = plan()
    assert {name: messages[name].id for name in secured()} == {"Door": 0x120, "Door_121": 0x121}
    assert "Door_121" in repairs(report, "name")


def test_arxml_j1939_cluster():
    report, messages = plan()
    assert list(report["buses"]) == ["Body", "Truck"] and secured() == {"Door", "Speed"}
    assert messages["Speed"].id == 0x8CF00400 and messages["Speed"].by_pgn


@pytest.mark.parametrize("name", ["arxml-missing-type-file", "arxml-ports-ignored"])
def test_arxml_missing_type_file(name):
    _, messages = plan(Path(__file__).parents[1] / "cases" / name / "car.arxml")
    door = messages["Door"]
    assert (door.id, door.senders, door.receivers, secured()) == (0x120, ("Bcm",), ("Dash", "Lock"), {"Door"})


def test_arxml_pdu_offset():
    plan()
    assert exported_signal("AValue").start == 32


def test_arxml_scale_ignored():
    plan()
    signal = exported_signal("LevelPduValue")
    assert (signal.scale, signal.offset) == (0.5, -40)


def test_arxml_scaling_stops_plan():
    report, _ = plan()
    assert secured() == {"Door", "Level"} and "the label 'On'" in repairs(report, "left_out")
    plan("car2.arxml")  # the second term of its denominator is 0
    assert secured() == {"Door", "Level"} and exported_signal("LevelPduValue").scale == 0.5
    Path("car2.arxml").write_text(re.sub(r"0(</V>\s*</COMPU-DENOM)", r"3\1", Path("car2.arxml").read_text()))
    assert "not linear" in repairs(plan("car2.arxml")[0], "signal")


def test_arxml_secured_pdu_4_2():
    layout = plan()[1]["Brake"].layout
    assert (layout.mac_bits, layout.freshness_bits, layout.freshness_full_bits) == (24, 8, 64)
    assert verified_from_the_ecu() == 3


def test_arxml_secured_pdu_no_freshness():
    plan()
    assert 'profile = "autosar-2"' in Path("v/vehicle.toml").read_text() and verified_from_the_ecu() == 2


def test_arxml_several_pdus():
    _, messages = plan()
    assert secured() == {"Door", "Pair"} and len(messages["Pair"].definition.signals) == 2


@pytest.mark.parametrize("files", [("topology.arxml", "frames.arxml"), ("frames.arxml", "topology.arxml")])
def test_arxml_split_files(files):
    report, _ = plan(*files)
    assert list(report["buses"]) == ["topology"] and secured() == {"Door"}
    before = Path("v/vehicle.toml").read_text()
    cli("plan", *files, "-o", "v")
    assert Path("v/vehicle.toml").read_text() == before
    assert "would replace" in cli("export-arxml", "v", "-o", "frames.arxml", status=2).stderr
    assert "/Frames/Door is in none of the files" in cli("plan", "topology.arxml", "-o", "w", status=2).stderr


def test_arxml_static_container_unreported():
    report, messages = plan(status=1)
    assert "the secured PDU ASec is not verified" in repairs(report, "unread")
    assert "ASec" in messages["Multi"].blocked and "ASec" in cli("check", "v", status=1).stdout
    cli("plan", "car.arxml", "-o", "v", "--except", "Multi")


def test_blf_time_before_start():
    lines = cli("verify", ".", "drive.blf", "--key", "k=key.hex", "-o", "-").stdout.splitlines()
    assert [float(line.split()[0].strip("()")) for line in lines] == [
        1777890598.0,
        1777890599.0,
        1777890600.5,
    ]


def test_dbc_unused_attribute_misspelt():
    report, messages = plan("bus.dbc")
    assert "SCP_FreshnesValueId" in repairs(report, "attribute")
    assert (messages["Torque"].carrier, messages["Torque"].layout.data_id) == ("inline", 17)


def test_empty_name_shows_regex():
    said = cli("check", ".", status=1).stdout
    assert "key: the name is empty" in said and "regex" not in said


def test_frames_on_time_id_vanish():
    cli("provision", ".")
    assert cli_json("verify", ".", "drive.log", "-o", "p.log", status=None)["control_rejected"] == {"sync": 3}


def test_ids_in_nm_range():
    plan("bus.dbc")
    bus = load_vehicle("v").buses["bus"]
    assert 0x580 in bus.own_ids and bus.own_ids.isdisjoint(range(0x500, 0x580))
    path = Path("v/vehicle.toml")
    path.write_text(path.read_text().replace("0x580", "0x57F"))
    assert "network management: 57F" in cli("check", "v", status=1).stdout
    cli("plan", "bus.dbc", "-o", "v")


def test_ids_list_from_spreadsheet():
    assert (
        "vins.csv:1: this line has 2 columns"
        in cli("provision", ".", "--ids", "vins.csv", "-o", "line", status=2).stderr
    )
    Path("vins.csv").write_text('VIN;\r\n"V1";\r\nV2;\r\n')
    cli("provision", ".", "--ids", "vins.csv", "-o", "line")
    assert {each.name for each in Path("line").iterdir() if each.is_dir()} == {"V1", "V2"}


def test_pcap_not_read():
    assert counts("drive.pcap") == (3, 0)
    cli("verify", ".", "drive.pcap", "--key", "k=key.hex", "-o", "noted.pcapng")
    assert counts("noted.pcapng") == (3, 0)


def test_pgn_dbc_without_attributes():
    report, _ = plan("boat.dbc", "--log", "trip.log", status=None)
    assert any("from other addresses" in each and "not marked as J1939" in each for each in report["remarks"])


def test_send_unselected_signal():
    plan("bus.dbc", "--static")
    said = cli("send", "v", "--node", "Pump", "Report", "Page=3", "Temp=20", status=2).stderr
    assert "Page=3 does not carry Temp" in said


def test_workbook_advice():
    assert "reads DBC and ARXML files" in cli("plan", "matrix.xlsx", "-o", "v", status=2).stderr


@pytest.mark.slow
class TestMf4:
    def test_mf4_channel_shift(self):
        assert counts("drive.mf4", status=1) == (2, 1)

    def test_mf4_error_frame(self):
        assert counts("drive.mf4") == (3, 0)

    def test_mf4_no_ide_channel(self):
        assert counts("drive.mf4") == (3, 0)

    def test_mf4_numbered(self):
        assert counts("drive.mf4.1") == (3, 0)
