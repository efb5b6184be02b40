"""What `check` says of routes."""

import pytest

from dbc.errors import VehicleError
from dbc.frames import EXTENDED
from tests.gateway.layouts import INLINE, ISOTP, J1939, plain, route, routed, secured
from tests.support import cli, message, write_vehicle

SESSION = 'profile = "session"'
OBSERVE = 'mode = "observe"'
TORQUE = EXTENDED | 0x0C00FE0B


@pytest.fixture
def said(tmp_path):
    """The problems, each as `severity: text`, without those that a message has on its own."""

    def check(*layout, **top):
        try:
            problems = routed(tmp_path, *layout, **top).problems
        except VehicleError as error:
            problems = error.problems
        lines = (tmp_path / "vehicle.toml").read_text().splitlines()
        of_routes = [p for p in problems if lines[int(p.where.rpartition(":")[2]) - 1] == "[[routes]]"]
        return [f"{problem.severity}: {problem.text}" for problem in of_routes]

    return check


@pytest.fixture
def across(said):
    return lambda near, action, far, *keys: said([near, far], route("a", "b", action, *keys))


def test_routes_need_a_gateway(said):
    assert said([plain(), plain()], route("a", "b", "pass"), top="") == [
        "error: routes need a gateway; set `node` in [gateway]"
    ]


def test_a_vehicle_without_routes_needs_none(said):
    assert said([plain()], top="") == []


@pytest.mark.parametrize(
    ("near", "action", "far"),
    [
        (secured(), "resign", secured()),
        (secured(SESSION), "resign", secured(SESSION)),
        (secured(), "forward", secured()),
        (secured(), "strip", plain()),
        (plain(), "sign", secured()),
        (plain(), "pass", plain()),
        (secured(OBSERVE), "strip", plain()),
        (secured(OBSERVE), "forward", secured()),
        (secured(INLINE, length=8), "strip", plain()),
        (secured(INLINE, length=8), "strip", plain(length=8)),
        (secured(INLINE, length=8), "resign", secured()),
        (secured(), "resign", secured(INLINE, length=8)),
        (secured(), "resign", secured("dynamic_length = true")),
        (secured(INLINE, length=8), "forward", secured(length=8)),
        (secured(INLINE, length=11, fd=True), "forward", secured(length=11, fd=True)),
        (secured(), "forward", secured(fd=True)),
        (secured(ISOTP), "forward", secured()),
        (secured(ISOTP, length=99), "resign", secured(ISOTP, length=99, fd=True)),
        (plain(length=8), "pass", plain(length=8)),
        (plain(length=64, fd=True), "pass", plain(length=64, fd=True)),
    ],
)
def test_a_route_whose_ends_fit_has_no_problem(across, near, action, far):
    assert across(near, action, far) == []


@pytest.mark.parametrize(
    ("near", "action", "far", "text"),
    [
        (secured(), "pass", plain(), "it is secured on a and not secured on b; change that, or use strip"),
        (plain(), "resign", secured(), "it is not secured on a and secured on b; change that, or use sign"),
        (secured(), "strip", secured(), "it is secured on a and secured on b; change that, or use resign or forward"),
        (secured(OBSERVE), "resign", secured(), "resign from observe mode would sign forgeries; enforce it first"),
        (secured(sender="G"), "strip", plain(), "the gateway sends it, or hears it on another bus first; route it from there"),
        (secured(ISOTP, length=9), "strip", plain(length=9), "its 9 bytes do not fit one plain frame on b"),
        (plain(length=65, fd=True), "sign", secured(ISOTP, length=65), "its 65 bytes do not fit one plain frame on a"),
        (secured(), "resign", secured(length=3), "it has 4 bytes on a and 3 on b"),
        (secured(INLINE, length=8), "strip", plain(length=5), "it has 4 bytes on a and 5 on b"),
        (secured(ISOTP), "forward", secured(fd=True), "ISO-TP frames cannot be forwarded between classic CAN and CAN FD; use resign"),
    ],
)  # fmt: skip
def test_ends_that_do_not_fit_are_an_error(across, near, action, far, text):
    assert across(near, action, far) == [f"error: Door: {text}"]


@pytest.mark.parametrize(
    ("near", "action", "far", "text"),
    [
        (secured(length=8), "resign", secured(INLINE, length=8), "its payload has 8 bytes on a and 4 on b"),
        (plain(length=8), "sign", secured(INLINE, length=8), "its payload has 8 bytes on a and 4 on b"),
        (secured("dynamic_length = true", length=1), "resign", secured(length=1), "its payload has 0 to 1 bytes on a and 1 on b"),
        (secured("dynamic_length = true", "area_length_bytes = 4", length=8), "resign", secured(INLINE, length=8), "its payload has 4 to 8 bytes on a and 4 on b"),
        (secured(INLINE, "length_bytes = 2", length=8), "forward", secured(length=6), "its frame has 8 bytes on a and 6 on b"),
    ],
)  # fmt: skip
def test_a_route_that_would_lose_bytes_is_a_finding(across, near, action, far, text):
    assert across(near, action, far)[0].startswith(f"finding: Door: {text}; ")


@pytest.mark.parametrize(("action", "problems"), [("forward", 1), ("resign", 0)])
def test_only_forward_takes_no_rate_limit(across, action, problems):
    assert len(across(secured(), action, secured(), "max_rate_hz = 10")) == problems


class TestPatterns:
    def test_only_pass_takes_one(self, across):
        assert across(plain(), "sign", plain(), "id = 0x200") == [
            "error: only pass selects frames by id; name the messages"
        ]

    @pytest.mark.parametrize(("near", "far", "bus"), [(secured(), plain(), "a"), (plain(), secured(), "b")])
    def test_it_may_not_cover_a_secured_id_on_either_bus(self, across, near, far, bus):
        assert across(near, "pass", far, "id = 0x180", "mask = 0x700") == [
            f"error: pass would carry the secured id 100 (Door) of {bus}; narrow it"
        ]

    @pytest.mark.parametrize("bus", "ab")
    def test_nor_another_destination_of_a_secured_pgn(self, across, bus):
        near, far = (secured(J1939, can_id=TORQUE) if side == bus else plain() for side in "ab")
        assert across(near, "pass", far, "id = 0x1800210B") == [
            f"finding: pass would carry the secured PGN of Door on {bus}; narrow it"
        ]

    @pytest.mark.parametrize("pattern", [["id = 0x1800210C"], ["id = 0x1801210B"], ["id = 0", "mask = 0"]])
    def test_it_may_cover_what_lies_beside_one(self, across, pattern):
        assert across(secured(J1939, can_id=TORQUE), "pass", plain(), *pattern) == []


class TestClashes:
    def test_two_routes_may_not_send_one_message(self, said):
        assert said([plain()] * 3, route("a", "c", "pass"), route("b", "c", "pass")) == [
            "error: Door: id clash, another route already sends it on c"
        ]

    def test_nor_may_a_pattern_carry_its_id(self, said):
        (text,) = said(
            [plain()] * 3, route("a", "c", "pass"), route("b", "c", "pass", "id = 0x180", "mask = 0x700")
        )
        assert text.startswith("error: Door: id clash, the route at ")

    @pytest.mark.parametrize(("target", "pattern"), [("c", "id = 0x101"), ("b", "id = 0x100")])
    def test_a_pattern_for_another_id_or_bus_may(self, said, target, pattern):
        assert said([plain()] * 3, route("a", "c", "pass"), route("a", target, "pass", pattern)) == []


class TestLoops:
    @pytest.mark.parametrize("there", [(), ("id = 0x100",), ("id = 0x100", "mask = 0x700")])
    @pytest.mark.parametrize("back", [(), ("id = 0x100",), ("id = 0x000", "mask = 0x600")])
    def test_one_is_found_by_name_and_by_pattern(self, said, there, back):
        (text,) = said([plain()] * 2, route("a", "b", "pass", *there), route("b", "a", "pass", *back))
        assert text.startswith("error: loop: ")

    @pytest.mark.parametrize(
        ("there", "back"),
        [
            ((), ("id = 0x101",)),
            ((), ("id = 0x200", "mask = 0x700")),
            (("id = 0x100", "mask = 0x700"), ("id = 0x200", "mask = 0x700")),
        ],
    )
    def test_other_ids_may_go_the_other_way(self, said, there, back):
        assert said([plain()] * 2, route("a", "b", "pass", *there), route("b", "a", "pass", *back)) == []

    def test_its_path_is_given_in_the_order_of_travel(self, said):
        routes = (
            route(*ends, "pass", f"id = 0x{digit}00", "mask = 0x0FF")
            for digit, ends in enumerate(("ab", "bc", "ca"))
        )
        assert said([plain()] * 3, *routes) == [
            "error: loop: id 000 would travel a -> b -> c -> a; remove one route"
        ]

    def test_one_of_secured_messages_ends_the_search_for_their_origin(self, said):
        texts = said([secured()] * 2, route("a", "b", "resign"), route("b", "a", "resign"))
        assert texts[-1] == "error: loop: Door would travel a -> b -> a; remove one route"


class TestLaundering:
    @pytest.mark.parametrize(
        ("keys", "weakness"),
        [
            ('profile = "autosar-2"', "autosar-2 lets replays through"),
            ("area_length_bytes = 3", "bytes outside its secured area can be changed"),
            ("mac_bits = 23", "its MAC has only 23 bits"),
        ],
    )
    def test_a_resigned_message_is_as_weak_as_its_source(self, across, keys, weakness):
        text = f"Door on b looks protected, but is resigned from a, where {weakness}"
        (refusal,) = across(secured(keys), "resign", secured())
        assert refusal.startswith(f"error: {text}")
        assert across(secured(keys), "resign", secured(), "accept_weak_source = true") == [f"warning: {text}"]

    @pytest.mark.parametrize(
        ("first", "second", "warned"),
        [("resign", "forward", "bc"), ("forward", "resign", "c"), ("forward", "forward", "")],
    )
    def test_so_it_is_on_every_bus_past_the_first_resign(self, said, first, second, warned):
        sides = [secured("mac_bits = 23"), secured(), secured()]
        texts = said(sides, route("a", "b", first), route("b", "c", second))
        assert [text.partition(", where")[0] for text in texts] == [
            f"error: Door on {bus} looks protected, but is resigned from a" for bus in warned
        ]


class TestDeadEnds:
    NOBODY = secured(SESSION, "receivers = []")

    def test_a_forwarded_message_needs_a_receiver_on_the_far_bus(self, across):
        assert across(secured(SESSION), "forward", self.NOBODY) == [
            "warning: Door: nobody on b has its key; set `receivers` in [buses.b.messages.Door]"
        ]

    def test_unless_it_goes_on_from_there(self, said):
        sides = [secured(SESSION), self.NOBODY, secured(SESSION)]
        assert said(sides, route("a", "b", "forward"), route("b", "c", "forward")) == []

    def test_a_message_that_has_no_receiver_anywhere_is_not_blamed_on_its_route(self, across):
        assert across(secured(SESSION), "resign", self.NOBODY) == []


@pytest.mark.parametrize(("far_id", "refused"), [(TORQUE, False), (TORQUE ^ 0x100, True)])
def test_in_format_2_forward_cannot_readdress_a_message(said, far_id, refused):
    sides = [secured(SESSION, J1939, can_id=TORQUE), secured(SESSION, J1939, can_id=far_id)]
    problems = said(sides, route("a", "b", "forward"), format=2)
    assert any("destination is under the MAC" in problem for problem in problems) == refused


@pytest.mark.parametrize(("format", "severity"), [(1, "warning"), (2, "error")])
def test_only_format_1_accepts_a_weak_source_unasked(said, format, severity):
    sides = [secured('profile = "autosar-2"'), secured()]
    (problem,) = said(sides, route("a", "b", "resign"), format=format)
    assert problem.startswith(f"{severity}: Door on b looks protected")


def test_a_j1939_transfer_is_resigned_and_never_relayed(said):
    side = secured(J1939, 'carrier = "j1939"', "mac_bits = 64", can_id=TORQUE, length=20)
    assert said([side, side], route("a", "b", "resign")) == []
    assert any("cannot be forwarded" in text for text in said([side, side], route("a", "b", "forward")))


def test_a_blocked_message_is_not_held_against_its_route(across):
    assert across(secured('meaning = "00:00000000"'), "pass", plain()) == []


def test_a_message_that_would_be_misread_is_a_finding(said):
    (finding,) = said(
        [plain(), plain(dbc=' SG_ Extra : 8|8@1+ (1,0) [0|255] "" On_b\n')], route("a", "b", "pass")
    )
    assert finding.startswith("finding: Door is not routed, since b would misread Extra")


def test_a_forwarded_inline_frame_must_keep_its_length(across):
    near = secured(INLINE, "length_bytes = 4", "mac_bits = 56", "freshness_bits = 8", length=12, fd=True)
    (problem,) = across(near, "forward", secured(length=16, fd=True))
    assert problem.endswith("its frame has 12 bytes on a and 16 on b; use resign")


def test_a_forwarded_message_keeps_its_name(tmp_path):
    (tmp_path / "far.dbc").write_text(message("Gate", sender="G", receivers="C"))
    toml = 'secured = true\n[buses.far]\ndbc = "far.dbc"\n[[routes]]\nfrom = "pt"\nto = "far"\n'
    toml += 'action = "forward"\nmessages = ["Door"]\nfar_names.Door = "Gate"\n'
    path = write_vehicle(tmp_path, toml, top='key_service.node = "G"\ngateway.node = "G"')
    assert "a forwarded message keeps its name" in cli("check", path, status=None).output


@pytest.mark.parametrize(
    ("action", "far", "too_long_on"),
    [
        ("pass", plain(J1939, can_id=TORQUE, length=20), ""),
        ("pass", plain(length=20), "b"),
        ("sign", secured(ISOTP, length=20), ""),
    ],
)
def test_a_long_plain_pgn_crosses_only_to_a_side_that_can_carry_it(across, action, far, too_long_on):
    said = across(plain(J1939, can_id=TORQUE, length=20), action, far)
    assert "".join(text[-1] for text in said if "do not fit one plain frame" in text) == too_long_on


def test_patterns_that_only_overlap_are_no_loop(said):
    out = route("a", "b", "pass", "id = 0x18DA00F1", "mask = 0x1FFF00FF")
    back = route("b", "a", "pass", "id = 0x18DAF100", "mask = 0x1FFFFF00")
    assert not any("loop" in text for text in said([plain(), plain()], out, back))


def test_but_one_inside_another_is(said):
    out = route("a", "b", "pass", "id = 0x200", "mask = 0x700")
    assert any(
        "loop" in text for text in said([plain(), plain()], out, route("b", "a", "pass", "id = 0x210"))
    )
