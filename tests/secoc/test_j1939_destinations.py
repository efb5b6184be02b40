"""Below PDU format 240, an id's second byte is a destination, and no part of the PGN."""

import pytest

from tests.support import (
    PATIENCE_S,
    QUIET,
    STATIC,
    arrives,
    cli,
    cli_json,
    frame,
    message,
    until,
    write_vehicle,
)

EXTENDED = 0x8000_0000
TORQUE = message("Torque", EXTENDED | 0x0C00FEFE)
SECURED = "[buses.pt.messages.Torque]\nsource_address = 0x0B\ndata_id = 1\n"


def provisioned(folder, toml, dbc=TORQUE):
    cli("provision", path := write_vehicle(folder, STATIC + toml, dbc))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("carrier", ["append", "companion", "isotp"])
def test_the_pgn_is_secured_to_every_destination_and_priority(tmp_path, open_bus, carrier):
    path = provisioned(
        tmp_path, f'{SECURED}carrier = "{carrier}"\nmac_bits = {64 if carrier == "isotp" else 24}'
    )
    a, b, wire = open_bus("pt", path, "A"), open_bus("pt", path, "B"), open_bus("pt")
    for can_id in (0x0C00000B, 0x1800FF0B, 0x0C00FE0B):
        received = b.status()["buses"]["pt"]["received"]
        wire.send(frame(can_id, b"evil"))
        until(lambda: b.status()["buses"]["pt"]["received"] > received)  # noqa: B023
        a.send(frame(can_id, b"true"))
        delivered = b.recv(PATIENCE_S)
        assert delivered.arbitration_id == can_id
        assert delivered.data == b"true"
    assert b.status()["messages"][0]["verified"] == 3


def test_logs_and_the_planner_match_any_destination(tmp_path):
    (tmp_path / "pt.dbc").write_text(TORQUE + 'BA_DEF_DEF_ "VFrameFormat" "J1939PG";\n')
    (log := tmp_path / "in.log").write_text(
        "(1.000000) can0 0C002103#01020304\n(2.000000) can0 1800FF03#05060708\n"
    )
    cli("plan", tmp_path / "pt.dbc", "--log", log, "-o", tmp_path)
    cli("provision", tmp_path)
    assert cli_json("protect", tmp_path, log, "-o", tmp_path / "out.log")["protected"] == 2
    assert cli("verify", tmp_path, tmp_path / "out.log", "-o", "-").stdout == log.read_text()
    lines = len((tmp_path / "out.log").read_text().splitlines())
    assert (
        cli_json("explain", tmp_path, "--log", tmp_path / "out.log", "--line", lines)["verdict"] == "verified"
    )


def test_a_destination_with_a_message_of_its_own_keeps_it(tmp_path):
    dbc = TORQUE + message("ToRetarder", EXTENDED | 0x0C000FFE) + message("ToDisplay", EXTENDED | 0x0C00280B)
    path = provisioned(tmp_path, SECURED + SECURED.replace("Torque", "ToRetarder").replace("= 1", "= 2"), dbc)
    (log := tmp_path / "in.log").write_text(
        "".join(f"(1.0) can0 0C00{to}0B#01020304\n" for to in ("0F", "00", "01", "28"))
    )
    cli("protect", path, log, "--stored-keys", "-o", tmp_path / "out.log")
    rows = cli_json("verify", path, tmp_path / "out.log")["messages"]
    assert {row["message"]: row["verified"] for row in rows} == {"Torque": 2, "ToRetarder": 1}
    assert "ToDisplay has the PGN and source of" in cli("check", path).stdout


@pytest.mark.slow
def test_the_proxy_signs_and_strips_any_destination(tmp_path, open_bus, spawn):
    path = provisioned(tmp_path, SECURED)
    for node in "AB":
        spawn("proxy", path, "--node", node, "--plain", node, *QUIET).expect("started")
    assert arrives(open_bus("A"), open_bus("B"), frame(0x1800210B, b"true"))


def test_check_refuses_a_pass_route_over_another_destination(tmp_path):
    far = (
        '[buses.far]\ndbc = "pt.dbc"\n[[routes]]\nfrom = "pt"\nto = "far"\naction = "pass"\nid = 0x0C00000B\n'
    )
    path = write_vehicle(tmp_path, STATIC + SECURED + far, TORQUE, top='gateway.node = "G"')
    assert "the secured PGN of Torque" in cli("check", path, status=1).stdout
