"""ECUs that know nothing of secoc."""

import tomllib

import pytest

from dbc.config.load import load_vehicle
from tests.support import cli, message, write_vehicle

DBC = (
    "BU_: A B Old Older\n"
    + message("Ours", 0x100, receivers="B")
    + message("Heard", 0x200, receivers="B,Old")
    + message("Theirs", 0x300, sender="Old", receivers="A")
    + message("Long", 0x400, 100, receivers="B,Older")
)
LEGACY = 'key_service.node = "A"\nnodes.old.stack = "legacy"'


@pytest.fixture
def plan(tmp_path):
    def run(*options, dbc=DBC, status=0):
        (tmp_path / "pt.dbc").write_text(dbc)
        result = cli("plan", tmp_path / "pt.dbc", "-o", tmp_path / "v", "--fd", *options, status=status)
        return result.output if status else load_vehicle(tmp_path / "v")

    return run


def carriers(vehicle):
    return {each.name: each.carrier for each in vehicle.secured}


def test_they_hear_companions_send_plain_and_have_no_ids(plan):
    vehicle = plan("--stack", "old*=Legacy")
    bus = vehicle.buses["pt"]
    assert carriers(vehicle) == {"Ours": "append", "Heard": "companion"}
    assert {*bus.key_ids, *(node for _, node in bus.time_ids)} == {"A", "B", "@service"}
    cli("provision", vehicle.path)
    assert {each.name for each in vehicle.resolve("keys").iterdir() if each.is_dir()} == {
        "A",
        "B",
        "@service",
    }
    assert "runs no secoc" in cli("dump", vehicle.path, "--node", "Old", status=2).stderr
    cli("simulate", vehicle.path, "--seeds", 1, "--seconds", 1)


def test_the_last_pattern_counts(plan):
    assert plan("--stack", "*=legacy", "--stack", "A,B=secoc").legacy_nodes == {"Old", "Older"}


@pytest.mark.parametrize(
    ("stack", "text"),
    [("Olf=legacy", "matches no node"), ("Old=new", "NODE=STACK"), ("legacy", "NODE=STACK")],
)
def test_a_slip_is_refused(plan, stack, text):
    assert text in plan("--stack", stack, status=2)


def test_a_vehicle_that_is_continued_follows_both_ways(plan):
    plan()
    vehicle = plan("--stack", "Old*=legacy")
    assert (carriers(vehicle), vehicle.domains[0].timekeepers) == (
        {"Ours": "append", "Heard": "companion"},
        ("A", "B", "@service"),
    )
    assert (
        carriers(
            plan(dbc=DBC + message("New", 0x500, receivers="Old") + message("Odd", 0x510, sender="Old"))
        )["New"]
        == "companion"
    )
    assert set(carriers(plan("--stack", "Old=secoc", "--secure", "Theirs"))) == {"Ours", "Heard", "Theirs"}


@pytest.mark.parametrize(
    ("toml", "text"),
    [
        ("messages.Theirs = {}", "Theirs is sent by the legacy node Old"),
        ('messages.Heard.carrier = "append"', "Old would hear a changed frame"),
        ('messages.Heard = { algorithm = "gcm" }', "Old would hear a changed frame"),
        ("messages.Heard.header_bytes = 1", "Old would hear a changed frame"),
        ('messages.Ours = {}\ntimekeepers = ["Old"]', 'Old has stack = "legacy"'),
        ('messages.Ours = {}\n[nodes.Olderr]\nstack = "legacy"', "did you mean 'Older'"),
    ],
)
def test_check_fails_what_would_disturb_one(tmp_path, toml, text):
    top = 'key_service.node = "A"' if "[nodes" in toml else LEGACY
    path = write_vehicle(tmp_path, f"data_bitrate = 2_000_000\n{toml}", DBC, top)
    assert text in cli("check", path, status=1).stdout


def test_a_bus_that_secures_everything_leaves_their_messages_plain(tmp_path):
    path = write_vehicle(tmp_path, "data_bitrate = 2_000_000\nsecured = true", DBC, LEGACY, format=2)
    assert carriers(load_vehicle(path)) == {"Ours": "append", "Heard": "companion", "Long": "isotp"}


class TestThePlainList:
    def plain(self, vehicle):
        return tomllib.loads(vehicle.path.read_text())["buses"]["pt"]["plain"]

    def test_it_follows_the_dbc_and_the_options(self, plan):
        assert self.plain(plan("--secure", "Ours")) == ["Heard", "Theirs", "Long"]
        vehicle = plan("--secure", "Heard", dbc=DBC.replace("Long", "Longer"))
        assert (self.plain(vehicle), set(carriers(vehicle))) == (["Theirs"], {"Ours", "Heard"})

    def test_a_message_that_joins_the_dbc_is_still_noticed(self, plan, tmp_path):
        vehicle = plan("--secure", "Ours")
        (tmp_path / "pt.dbc").write_text(DBC + message("New", 0x500))
        assert "New: it has joined the DBC" in cli("check", vehicle.path, status=1).stdout
