"""Small files of the kinds that were reported misread, each with the value that is right."""

import re
import shutil
from pathlib import Path

import can
import cantools
import pytest

from dbc.config.load import load_vehicle
from tests.support import ROOT, cli, cli_json


@pytest.fixture
def case(tmp_path, monkeypatch, request):
    """Goes into a copy of the folder in tests/cases that the test is named after."""
    name = request.node.originalname.removeprefix("test_").replace("_", "-")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "cases" / name, tmp_path / name))


pytestmark = pytest.mark.usefixtures("case")


def planned(*options):
    cli("plan", "bus.dbc", "-o", "v", *options)
    cli("provision", "v")


def round_trip(secured, *options):
    planned(*options)
    cli("protect", "v", "in.log", "-o", secured)
    cli("verify", "v", secured, "-o", "p.log")
    return Path("p.log").read_text()


def test_arxml_float_labels():
    cli("plan", "bus.arxml", "-o", "v")
    cli("export-dbc", "v", "-o", "x.dbc")
    signals = [signal for each in cantools.database.load_file("x.dbc").messages for signal in each.signals]
    assert [signal.choices for signal in signals if signal.choices] == [{254: "Fault", 255: "Unknown"}]


def test_arxml_several_clusters():
    cli("plan", "car.arxml", "-o", "v")
    cli("plan", "car.arxml", "-o", "w", "--from", "v")
    buses = load_vehicle("v").buses
    assert {name: list(bus.messages) for name, bus in buses.items()} == {
        "Drive": ["Motor"],
        "Cabin": ["Seat"],
    }
    assert Path("w/vehicle.toml").read_text() == Path("v/vehicle.toml").read_text()


def test_asc_frames_dropped():
    planned()
    report = cli_json("verify", "v", "in.asc", status=1)
    assert report["rejected"] == 1
    assert report["unsecured"] == 1


def test_asc_python_errors():
    planned()
    assert cli_json("protect", "v", "in.asc", "-o", "s.log")["protected"] == 1


def test_asc_relative_times():
    planned("--log", "in.asc")
    result = cli("protect", "v", "in.asc", "-o", "-")
    assert re.findall(r"\((.*)\) can0 120#", result.stdout) == [f"0.{n}00000" for n in range(1, 6)]
    assert load_vehicle("v").secured[0].cycle_ms == 100
    assert "2026-03-02 09:15" in result.stderr


def test_asc_times_shifted():
    planned()
    cli("protect", "v", "in.asc", "-o", "s.asc")
    cli("verify", "v", "s.asc", "-o", "p.asc")
    before, after = (
        [m.timestamp for m in can.ASCReader(f, relative_timestamp=False)] for f in ("in.asc", "p.asc")
    )
    assert after == before
    assert [each.timestamp for each in can.ASCReader("p.asc")] == [12.5, 12.6]


def test_asc_txrq_replay():
    planned()
    assert cli_json("protect", "v", "in.asc", "-o", "s.log")["protected"] == 1


def test_brs_off_ignored():
    (bus,) = cli_json("plan", "bus.dbc", "-o", "v", status=1)["buses"].values()
    (slow,) = cli_json("plan", "bus.dbc", "-o", "w", "--data-bitrate", 500_000, status=1)["buses"].values()
    assert bus["load_after_percent"] == slow["load_after_percent"] > 100


@pytest.mark.parametrize("options", [(), ("--encoding", "cp1252")])
def test_cp1252_text_lost(options):
    repairs = cli_json("plan", "bus.dbc", "-o", "v", *options)["repairs"]
    cli("export-dbc", "v", "-o", "x.dbc")
    signal = cantools.database.load_file("x.dbc").get_message_by_name("Temp").get_signal_by_name("TempValue")
    assert signal.unit == "°C"
    assert signal.choices == {255: "ungültig"}
    if options:
        assert load_vehicle("v").secured[0].encode({"TempValue": "ungültig"}) == b"\xff"
        assert not repairs
    else:
        assert all("`encoding`" in repair["text"] for repair in repairs)
        assert repairs


def test_direction_lost():
    assert round_trip("s.log") == Path("in.log").read_text()


def test_export_drops_signal_details():
    cli("plan", "bus.dbc", "-o", "v")
    cli("export-dbc", "v", "-o", "x.dbc")
    signal = cantools.database.load_file("x.dbc").get_message_by_name("Flow").get_signal_by_name("FlowValue")
    assert signal.comment == "Measured after the filter"
    assert signal.raw_initial == 255


def test_fd_flag_lost():
    assert round_trip("s.log", "--log", "in.log") == Path("in.log").read_text()


def test_file_bitrate_ignored():
    (bus,) = cli_json("plan", "bus.dbc", "-o", "v", status=1)["buses"].values()
    assert bus["load_after_percent"] > 100
    assert "bitrate = 125_000" in Path("v/vehicle.toml").read_text()


def test_j1939_destination():
    planned("--log", "in.log")
    assert cli_json("protect", "v", "in.log", "-o", "s.log")["protected"] == 5


def test_j1939_protocoltype():
    planned("--log", "in.log")
    assert cli_json("protect", "v", "in.log", "-o", "s.log")["protected"] == 5
    assert load_vehicle("v").secured[0].companion_id == 0x98FF_FF21


def test_reordered_is_bad_mac():
    planned("--fd")
    *rest, first, second = cli("protect", "v", "in.log", "-o", "-").stdout.splitlines(keepends=True)
    Path("r.log").write_text("".join([*rest, second, first]))
    assert cli_json("verify", "v", "r.log", status=1)["reasons"] == {"reordered": 1}


def test_top_id_stops_plan():
    assert "plan --except Debug" in cli("plan", "bus.dbc", "-o", "v", status=2).stderr
    cli("plan", "bus.dbc", "-o", "v", "--except", "Debug")


def test_trc_drops_remote():
    assert round_trip("s.trc") == Path("in.log").read_text()
