import pytest

from tests.gateway.door_routes import routed_vehicle
from tests.support import QUIET, arrives, cli, cli_json, frame, until

HEADED = 'carrier = "inline", header_bytes = 1, mac_bits = 24, freshness_bits = 8'
BY_ID = "id = 0x100"


@pytest.fixture
def running(open_bus, spawn):
    def start(path):
        if cli_json("check", path)["secured"]:
            cli("provision", path)
        spawn("gateway", path, *QUIET).expect("started")
        return path

    return start


@pytest.mark.slow
@pytest.mark.parametrize(("action", "far"), [("resign", 'carrier = "append"'), ("strip", None)])
def test_an_inline_header_does_not_cross(tmp_path, open_bus, running, action, far):
    path = running(routed_vehicle(tmp_path, {"a": (8, HEADED), "b": (3, far)}, ("a", "b", action)))
    listener = open_bus("b", path, "On_b") if far else open_bus("b")
    assert arrives(open_bus("a", path, "Source"), listener, frame(0x100, b"\xaa\xbb\xcc"))


@pytest.mark.parametrize(
    ("action", "near", "far"),
    [
        ("resign", (8, ""), (8, 'carrier = "inline"')),
        ("sign", (8, None), (8, 'carrier = "inline"')),
        ("resign", (8, "header_bytes = 1"), (8, "")),
        ("forward", (8, 'carrier = "inline", length_bytes = 2'), (6, "")),
    ],
)
def test_check_refuses_a_route_that_would_lose_bytes(tmp_path, action, near, far):
    path = routed_vehicle(tmp_path, {"a": near, "b": far}, ("a", "b", action))
    assert "bytes on a and" in cli("check", path, status=1).stdout


@pytest.mark.slow
def test_a_gateway_that_runs_such_a_route_says_so_and_resigns_nothing_cut(tmp_path, open_bus, spawn):
    path = routed_vehicle(tmp_path, {"a": (8, ""), "b": (8, 'carrier = "inline"')}, ("a", "b", "resign"))
    cli("provision", path)
    gateway = spawn("gateway", path, *QUIET).expect("joined: ")
    open_bus("a", path, "Source").send(frame(0x100, b"12345678"))
    (route,) = cli_json("top", path)["routes"]
    assert route["forwarded"] == 0
    assert route["dropped"] == {"bad_length": 1}
    assert "route_unfit" in gateway.err


@pytest.mark.parametrize(
    ("keys", "first", "second"),
    [
        (("", "", ""), ["forward"], ["forward"]),
        (('carrier = "companion"', "", ""), ["forward"], ["resign"]),
        (("", 'carrier = "isotp"', ""), ["resign"], ["forward"]),
        ((None, None, None), ["pass"], ["pass"]),
        ((None, None, None), ["pass", BY_ID], ["pass", BY_ID]),
        (("", None, None), ["strip"], ["pass", BY_ID]),
        ((None, None, ""), ["pass", BY_ID], ["sign"]),
    ],
)
@pytest.mark.slow
def test_a_chain_of_routes(tmp_path, open_bus, running, keys, first, second):
    buses = {bus: (4, each) for bus, each in zip("abc", keys, strict=True)}
    path = running(routed_vehicle(tmp_path, buses, ("a", "b", *first), ("b", "c", *second)))
    source = open_bus("a") if keys[0] is None else open_bus("a", path, "Source")
    sink = open_bus("c") if keys[2] is None else open_bus("c", path, "On_c")
    assert arrives(source, sink, frame(0x100, b"data"))


@pytest.mark.slow
def test_a_route_to_a_bus_that_is_down_counts_drops(tmp_path, open_bus, spawn):
    path = routed_vehicle(tmp_path, {"a": (4, None), "b": (4, None)}, ("a", "b", "pass"))
    path.write_text(
        path.read_text().replace('"b.dbc"', '"b.dbc"\ninterface = "socketcan"\nchannel = "absent"')
    )
    spawn("gateway", path, *QUIET).expect("started")
    open_bus("a").send(frame(0x100, b"data"))
    status = until(lambda: (status := cli_json("top", path))["buses"]["a"]["received"] and status)
    assert status["routes"][0]["forwarded"] == 0
    assert status["routes"][0]["dropped"] == {"link_down": 1}


@pytest.mark.parametrize(
    ("near", "weakness"),
    [
        ('profile = "autosar-2", key = "k", data_id = 1', "replays"),
        ("area_length_bytes = 2", "outside its secured area"),
    ],
)
def test_check_says_of_every_far_side_what_its_source_lets_through(tmp_path, near, weakness):
    buses = {"a": (4, near), "b": (4, ""), "c": (4, "")}
    path = routed_vehicle(tmp_path, buses, ("a", "b", "resign"), ("b", "c", "forward"))
    texts = [problem["text"] for problem in cli_json("check", path, status=1)["problems"]]
    for bus in "bc":
        assert any(f"Door on {bus}" in text and weakness in text for text in texts)
