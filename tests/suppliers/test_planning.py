"""What `plan` gives a vehicle with suppliers' ECUs."""

from itertools import combinations

import pytest

from dbc.config.load import load_vehicle
from tests.suppliers.mixed import DBC, plan_mixed
from tests.support import cli, cli_json, message


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def rows(path):
    return {row["name"]: row for row in cli_json("check", path, status=None)["buses"]["pt"]["messages"]}


def errors(path):
    problems = cli_json("check", path, status=None)["problems"]
    return " ".join(problem["text"] for problem in problems if problem["severity"] != "warning")


def test_only_messages_with_a_stock_end_get_static_keys(tmp_path):
    vehicle = load_vehicle(plan_mixed(tmp_path))
    bus = vehicle.buses["pt"]
    assert {m.name for m in bus.secured if m.key in vehicle.pool_keys} == {"Request", "Status"}
    assert {m.name for m in bus.secured if m.key is None} == {"Lamp", "Seen"}
    assert min(m.layout.mac_bits for m in bus.secured) >= 56
    assert bus.sync.master in ("Cruise", "Dash")


def test_the_report_names_who_could_forge_each_message(tmp_path):
    found = rows(plan_mixed(tmp_path))
    assert found["Request"]["forgers"] == ["Brake", "KeyService"]
    assert found["Status"]["forgers"] == ["Cruise", "KeyService"]


def crowded(peers):
    """The Brake hears each pair of so many ECUs' messages."""
    names = [f"N{n}" for n in range(peers)]
    pairs = enumerate(combinations(names, 2))
    lines = [message(f"M{n}", 0x100 + n, 2, a, f"{b},Brake") for n, (a, b) in pairs]
    return f"BU_: Brake {' '.join(names)}\n" + "".join(lines)


@pytest.mark.parametrize(("peers", "most_forgers"), [(4, 3), (6, 4)])
def test_keys_are_shared_only_as_far_as_the_slots_demand(tmp_path, peers, most_forgers):
    path = plan_mixed(tmp_path, dbc=crowded(peers))
    slots = load_vehicle(path).shes["Brake"].slots
    assert set(slots.values()) <= set(range(4, 14))
    assert len(slots) == min(10, peers * (peers - 1) // 2 + 1)
    assert max(len(row["forgers"]) for row in rows(path).values()) == most_forgers


def test_fewer_slots_fail_the_check_until_it_is_planned_again(tmp_path):
    path = plan_mixed(tmp_path, dbc=crowded(4))
    edit(path, 'stack = "autosar"', 'stack = "autosar"\nshe_slots = [7, 8, 9]')
    assert "slot" in errors(path)
    cli("plan", tmp_path / "pt.dbc", "-o", tmp_path)
    assert sorted(load_vehicle(path).shes["Brake"].slots.values()) == [7, 8, 9]


def test_a_new_message_moves_no_key_and_no_slot(tmp_path):
    path = plan_mixed(tmp_path)
    before = load_vehicle(path)
    (dbc := tmp_path / "next" / "pt.dbc").parent.mkdir()
    dbc.write_text(DBC.replace("BO_ 256", message("Hint", 0x90, 2, "Dash", "Brake") + "BO_ 256", 1))
    cli("plan", dbc, "-o", dbc.parent, "--from", path)
    after = load_vehicle(dbc.parent)
    assert before.shes["Brake"].slots.items() < after.shes["Brake"].slots.items()
    difference = cli_json("diff", path, tmp_path / "next", status=None)
    assert (difference["added"], difference["changed"]) == (["pt/Hint"], [])
    assert "Brake" in difference["nodes"]


def test_several_senders_share_a_static_key_only_if_one_is_fitted(tmp_path):
    (tmp_path / "pt.dbc").write_text(DBC.replace("BA_DEF_", "BO_TX_BU_ 256 : Cruise,Dash;\nBA_DEF_", 1))
    cli("plan", tmp_path / "pt.dbc", "-o", tmp_path, "--stack", "Brake=autosar", status=1)
    path = tmp_path / "vehicle.toml"
    assert "Cruise and Dash each send Request" in errors(path)
    path.write_text(path.read_text() + "\n[nodes.Dash]\nfitted = false\n")
    assert errors(path) == ""


def test_a_variant_without_the_master_and_the_timekeepers_gets_others(tmp_path):
    path = plan_mixed(
        tmp_path,
        dbc=DBC.replace('"m/s2" Brake', '"m/s2" Brake,Radar').replace("Dash\nBO_ 256", "Dash Radar\nBO_ 256"),
    )
    edit(path, "[buses.pt]", "[nodes.Cruise]\nfitted = false\n[nodes.Dash]\nfitted = false\n[buses.pt]")
    assert load_vehicle(path).buses["pt"].sync.master == "Radar"
    assert cli_json("plan", tmp_path / "pt.dbc", "-o", tmp_path)["buses"]["pt"]["timekeepers"] == ["Radar"]


def test_uds_ids_may_not_lie_on_a_key_channel_which_plan_then_moves(tmp_path):
    path = plan_mixed(tmp_path)
    channel = load_vehicle(path).buses["pt"].key_ids["Dash"]
    edit(path, "uds_ids = [2016, 2024]", f"uds_ids = {list(channel)}")
    assert "uds_ids of Brake, and serves the key channel of Dash" in errors(path)
    cli("plan", tmp_path / "pt.dbc", "-o", tmp_path)
    assert set(load_vehicle(path).buses["pt"].key_ids["Dash"]).isdisjoint(channel)


@pytest.mark.parametrize("seed", [1, 2])
def test_the_simulator_keeps_its_promises_in_a_mixed_vehicle(tmp_path, seed):
    result = cli_json("simulate", plan_mixed(tmp_path), "--seed", seed, "--seconds", 10)
    assert result["violations"] == []
    assert result["delivered"] > 100
