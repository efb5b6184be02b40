import pytest

from dbc.config.load import load_vehicle
from dbc.errors import VehicleError
from dbc.frames import EXTENDED, priority
from tests.support import STATIC, cli, cli_json, message, write_vehicle

SERVICE = '[key_service]\nnode = "Gw"\n'
DOOR = "[buses.pt.messages.Door]\n"
TWO = message() + message("Lock", 0x101)


def test_every_problem_at_once_with_its_line(tmp_path):
    toml = f'bitrat = 1\n{DOOR}carrier = "apend"\nmac_bits = 200\nreceivers = ["Brak"]\n[buses.pt.messages.Dor]\n'
    path = write_vehicle(tmp_path, toml, message(receivers="Brake"))
    problems = [
        (p["where"].rpartition(":")[2], p["text"])
        for p in cli_json("check", path, status=1)["problems"]
        if p["severity"] == "error"
    ]
    expected = [
        ("5", "did you mean 'bitrate'"),
        ("7", "did you mean 'append'"),
        ("8", "<= 128"),
        ("10", "'Door'"),
        ("9", "'Brake'"),
        ("", "key service"),
    ]
    for (line, text), (wanted_line, wanted) in zip(problems, expected, strict=True):
        assert wanted in text
        assert line.endswith(wanted_line)
    assert "vehicle.toml:5" in cli("provision", path, status=2).stderr


def test_case_spaces_crlf_and_bom_change_nothing(tmp_path):
    path = write_vehicle(tmp_path, DOOR + 'carrier = "append"\nsender = "A"\n', message(length=0), SERVICE)
    clean = load_vehicle(path).secured
    loose = (
        path.read_text().replace("Door", "DOOR").replace('"append"', '" Append "').replace("sender", "Sender")
    )
    path.write_bytes(b"\xef\xbb\xbf" + loose.replace('"A"', '"a "').replace("\n", "\r\n\r\n").encode())
    assert load_vehicle(path).secured == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        (b"", "empty"),
        (b"\0\xff", "binary"),
        (b"format = 4", "newer"),
        (b"x = 1", "not a vehicle"),
        (b"format = 1\n[", "TOML"),
        (b"a = " + b"[" * 9999, "nested"),
        (b"a." * 9999 + b"a = 1", "nested"),
        (b"#" * (5 << 20), "limit"),
    ],
    ids=range(9),
)
def test_unusable_file_gives_exit_2_and_its_name(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "v.toml").write_bytes(content)
    error = cli("check", tmp_path / "v.toml", status=2).stderr
    assert "v.toml" in error
    assert cause in error


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        (DOOR + 'carrier = "append"\nmac_bits = 64', "too long for this bus"),
        (DOOR + 'algorithm = "gmac"\nmac_bits = 64\ncarrier = "isotp"', "96 to 128"),
        (
            STATIC + DOOR + 'data_id = 1\nalgorithm = "gcm"\nmac_bits = 96\ncarrier = "isotp"',
            "needs session keys",
        ),
        ("data_bitrate = 2_000_000\n" + DOOR + 'algorithm = "gcm"\nmode = "observe"', "ciphertext"),
        (STATIC + DOOR, "needs a data_id"),
        ('profile = "toyota"\n' + DOOR, "needs a static key"),
        (DOOR + 'profile = "autosar-9"\nkey = "k"\ndata_id = 1', "unknown profile"),
        (DOOR + "data_id = 1\n[buses.pt.messages.Lock]\ndata_id = 1", "data_id 1 like Door"),
        (DOOR + 'carrier = "companion"\ncompanion_id = 0x101', "is both Lock and the companion"),
        (DOOR + 'carrier = "inline"\nmac_bits = 64', "cannot hold"),
        (DOOR + "area_offset_bytes = 3\narea_length_bytes = 2", "past the payload"),
        (DOOR + "length_bytes = 4090", "max_pdu_bytes"),
        (DOOR + "freshness_bits = 1", "2-bit flag"),
        ("data_bitrate = 2_000_000\n" + DOOR + "dynamic_length = true", "header_bytes"),
    ],
)
def test_rules(tmp_path, toml, cause):
    with pytest.raises(VehicleError, match=cause):
        load_vehicle(write_vehicle(tmp_path, toml, TWO, SERVICE))


def test_a_short_mac_loads_but_fails_check_and_profile_2_only_warns(tmp_path):
    path = write_vehicle(tmp_path, STATIC + DOOR + "data_id = 1\nmac_bits = 16")
    assert load_vehicle(path).secured
    assert "below the floor of 24" in cli("check", path, status=1).stdout
    path = write_vehicle(tmp_path, STATIC.replace("-1", "-2") + DOOR + "data_id = 1")
    assert "no replay protection" in cli("check", path).stdout


def test_ids_left_open_are_free_and_companions_rank_lower(tmp_path):
    dbc = (
        message(length=8)
        + message("Lock", 0x101)
        + message("Last", 0x7FF, 8)
        + message("Wide", EXTENDED | 0x5000, 8)
    )
    (bus,) = load_vehicle(write_vehicle(tmp_path, "secured = true", dbc, SERVICE)).buses.values()
    ids = [can_id for can_id, _ in bus.security_uses()]
    assert len(set(ids)) == len(ids) == 4 + 4 + 3 + 4  # messages, companions, time and key ids
    assert all(priority(m.companion_id) > priority(m.id) for m in bus.secured if m.companion_id)


def test_scp_attributes_need_only_a_key(tmp_path):
    attributes = {
        "SC_Message": 1,
        "SCP_DataId": 9,
        "SCP_AuthInfoTxLength": 28,
        "SCP_FreshnessValueTxLength": 4,
        "SCP_FreshnessValueLength": 48,
    }
    dbc = message(length=8) + "".join(
        f'BA_ "{name}" BO_ 256 {value};\n' for name, value in attributes.items()
    )
    (door,) = load_vehicle(write_vehicle(tmp_path, 'key = "k"', dbc)).secured
    layout = door.layout
    assert door.carrier == "inline"
    assert layout.length == 4
    assert layout.data_id == 9
    assert layout.mac_bits == 28
    assert layout.freshness_full_bits == 48


def test_corpus_arxml_files(corpus, tmp_path):
    path = tmp_path / "vehicle.toml"
    path.write_text(f'format = 1\n[buses.pt]\ndbc = "{corpus}/arxml/system-4.2.arxml"\nkey = "k"\n')
    (secured,) = load_vehicle(path).secured
    assert secured.name == "Message3"
    assert secured.layout.data_id == 1337
    assert secured.layout.freshness_bits == 6
    assert "MAC of 10 bits" in cli("check", path, status=1).stdout
    path.write_text(path.read_text().replace("system-4.2", "ARXMLSecuredPDUTest"))
    assert "secPdu is not verified: it has no DATA-ID" in " ".join(
        cli("check", path, status=1).stdout.split()
    )


def route(source, target, action, what):
    return f'\n[[routes]]\nfrom = "{source}"\nto = "{target}"\naction = "{action}"\n{what}\n'


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (route("powertrain", "body", "pass", "id = 0x7E0"), "loop: id 7E0"),
        (route("body", "chassis", "pass", "id = 0x200\nmask = 0x700"), "would carry the secured id 210"),
        (route("trailer", "body", "pass", "id = 0x140"), "would carry the secured id 140"),
        (route("chassis", "trailer", "pass", "id = 0x110"), "TrailerLights: id clash"),
        (route("body", "trailer", "strip", 'messages = ["TrailerLights"]'), "another route already sends it"),
        (route("chassis", "trailer", "pass", 'messages = ["BrakeStatus"]'), "use strip"),
        (route("trailer", "body", "resign", 'messages = ["TrailerLoad"]'), "not secured on trailer"),
        (route("body", "chassis", "resign", 'messages = ["VehicleSpeed"]'), "loop: VehicleSpeed"),
        (route("chassis", "body", "forward", 'messages = ["RadarTargets"]'), "too long for this bus"),
        (
            route("body", "chassis", "forward", 'messages = ["DoorStatus"]\nmax_rate_hz = 5'),
            "max_rate_hz with forward",
        ),
        (route("body", "chasis", "pass", "id = 1"), "did you mean 'chassis'"),
    ],
)
def test_route_rules(truck, extra, cause):
    truck.write_text(truck.read_text() + extra)
    assert cause in cli("check", truck, status=1).stdout


def test_observe_is_no_source_for_resign(truck):
    truck.write_text(truck.read_text().replace("data_id = 0x23", 'data_id = 0x23, mode = "observe"'))
    assert "would sign forgeries" in cli("check", truck, status=1).stdout


def test_a_forwarded_message_keeps_its_key_and_format_and_the_gateway_needs_none(truck):
    truck.write_text(truck.read_text() + route("body", "chassis", "forward", 'messages = ["DoorStatus"]'))
    vehicle = load_vehicle(truck)
    near, far = (vehicle.buses[bus].messages["DoorStatus"] for bus in ("body", "chassis"))
    assert far.id == near.id
    assert far.layout == near.layout
    assert far.has_session_key == near.has_session_key
    assert "Gateway" not in near.audience


def test_two_buses_cannot_share_a_sync_key_and_data_id(tmp_path):
    keys = 'profile = "autosar-3"\nkey = "k"\nmessages.Door.data_id = '
    path = write_vehicle(tmp_path, f'{keys}1\n[buses.body]\ndbc = "pt.dbc"\n{keys}2\n')
    with pytest.raises(VehicleError, match="replayed as the other"):
        load_vehicle(path)
    path.write_text(path.read_text() + "sync.data_id = 99\n")
    assert len(load_vehicle(path).secured) == 2


def test_a_slip_in_a_route_is_the_only_error(tmp_path):
    (tmp_path / "far.dbc").write_text(message("Other", 0x200))
    far = '[buses.far]\ndbc = "far.dbc"\nmessages.Door.receivers = ["B"]\n'
    route = '[[routes]]\nfrom = "pt"\nto = "far"\nmessages = ["Door"]\naction = "re-sign"\n'
    path = write_vehicle(tmp_path, DOOR + far + route, top='gateway.node = "G"\n' + SERVICE)
    (problem,) = cli_json("check", path, status=1)["problems"]
    assert "did you mean 'resign'" in problem["text"]
    assert "`secoc plan`" in cli("check", tmp_path / "far.dbc", status=2).stderr


def routed(folder, action, far="", top='gateway.node = "G"'):
    """Door comes every 20 ms, and the far DBC lacks it."""
    (folder / "far.dbc").write_text(message("Other", 0x200))
    toml = (
        f'{DOOR}cycle_ms = 20\n[buses.far]\ndbc = "far.dbc"\nmessages.Other.secured = false\n{far}'
        + route("pt", "far", action, 'messages = ["Door"]')
    )
    return write_vehicle(folder, toml, top=f"{top}\n{SERVICE}")


def test_routes_with_no_gateway_are_one_error(tmp_path):
    path = routed(tmp_path, "resign", 'messages.Door = { sender = "G", receivers = ["B"] }', top="")
    (error,) = (each for each in cli_json("check", path, status=1)["problems"] if each["severity"] == "error")
    assert "routes need a gateway" in error["text"]


def test_forwarding_to_nobody_is_a_warning(tmp_path):
    def keyless(*far):
        problems = load_vehicle(routed(tmp_path, "forward", *far)).problems
        return [problem.severity for problem in problems if "nobody on far has its key" in problem.text]

    assert keyless() == ["warning"]
    assert keyless('messages.Door.receivers = ["C"]') == []


@pytest.mark.parametrize(
    ("far", "limit", "cycle_ms"),
    [
        ("", "", 20),
        ("", "max_rate_hz = 10", 100),
        ("", "max_rate_hz = 99", 20),
        ("messages.Door.cycle_ms = 7", "", 7),
    ],
)
def test_a_routed_message_with_no_rate_takes_its_source_s(tmp_path, far, limit, cycle_ms):
    path = routed(tmp_path, "resign", far)
    path.write_text(path.read_text() + limit)
    assert load_vehicle(path).buses["far"].messages["Door"].cycle_ms == cycle_ms


def test_an_accent_matches_however_it_is_encoded(tmp_path):
    toml = 'messages."T\u00fcr".receivers = ["\u00c4"]'
    path = write_vehicle(tmp_path, toml, message("Tu\u0308r", sender="B", receivers="A\u0308"), SERVICE)
    assert [(m.name, m.receivers) for m in load_vehicle(path).secured] == [("Tu\u0308r", ("A\u0308",))]
