"""What leaves a gateway for each frame that reaches it."""

from functools import partial

import pytest

from dbc.config.load import load_vehicle
from dbc.errors import InputError
from dbc.frames import EXTENDED, FD, FD_FLAGS
from gateway.routing.proxy import proxy_routes
from gateway.routing.router import Router
from gateway.routing.table import build_table
from secoc.core.keying import NO_KEYS
from tests.ecu import Ecu
from tests.gateway.layouts import COMPANION, INLINE, ISOTP, J1939, plain, route, routed, secured
from tests.gateway.planes import Gateway
from tests.support import flipped, message, write_vehicle

HEADED = f"{INLINE}, header_bytes = 1"
OBSERVE = 'mode = "observe"'
DATA = (0x100, b"data", 0)
BLOCK = ("id = 0x200", "mask = 0x700")


@pytest.fixture(params=["static", "session"])
def session(request):
    """The pump leaves static keys to Python, so on the native plane their frames pass through both."""
    return request.param == "session"


@pytest.fixture
def vehicle_of(tmp_path, session):
    return partial(routed, tmp_path, session=session)


@pytest.fixture
def gateway(open_gateway, vehicle_of):
    return lambda *layout: open_gateway(vehicle_of(*layout))


@pytest.fixture
def across(gateway):
    return lambda near, action, far, *keys: gateway([near, far], route("a", "b", action, *keys))


class TestActions:
    def test_patterns_that_overlap_send_a_frame_once(self, gateway):
        g = gateway(
            [plain(), plain()], route("a", "b", "pass", *BLOCK), route("a", "b", "pass", "id = 0x210")
        )
        assert g.carry((0x210, b"x", 0)) == [(0x210, b"x", 0)]

    def test_resign_secures_the_payload_under_the_far_id(self, across):
        g = across(secured(), "resign", secured(can_id=0x140))
        g.hear(*g.sent_by_source())
        assert g.received_on("b") == [b"data"]

    @pytest.mark.parametrize(("action", "far"), [("resign", secured()), ("strip", plain())])
    def test_neither_a_forgery_nor_a_replay_crosses(self, across, action, far):
        g = across(secured(), action, far)
        (frame,) = g.sent_by_source()
        assert len(g.carry(flipped(frame), frame, frame)) == 1

    def test_a_forgery_is_not_resigned_even_in_observe_mode(self, across):
        g = across(secured(), "resign", secured())
        g.station.observe(g.vehicle.secured)
        assert g.carry(flipped(*g.sent_by_source()), DATA) == []

    def test_strip_in_observe_mode_lets_a_plain_frame_through(self, across):
        assert across(secured(OBSERVE), "strip", plain()).carry(DATA) == [DATA]

    def test_so_it_does_once_observe_mode_is_switched_on(self, across):
        g = across(secured(), "strip", plain())
        assert g.carry(DATA) == []
        g.station.observe(g.vehicle.secured)
        assert g.carry(DATA) == [DATA]

    def test_sign_secures_a_plain_frame(self, across):
        g = across(plain(), "sign", secured())
        g.hear(DATA)
        assert g.received_on("b") == [b"data"]

    def test_forward_changes_only_the_ids(self, across):
        g = across(secured(COMPANION), "forward", secured(can_id=0x140))
        (_, payload, _), (_, trailer, _) = frames = g.sent_by_source()
        assert g.carry(*frames) == [(0x140, payload, 0), (0x141, trailer, 0)]

    def test_of_all_standard_ids_a_pattern_takes_only_its_own(self, across):
        g = across(plain(), "pass", plain(), *BLOCK)
        crossed = g.carry(*((can_id, b"", 0) for can_id in (*range(0x800), EXTENDED | 0x200)))
        assert [can_id for can_id, _, _ in crossed] == list(range(0x200, 0x300))

    def test_nothing_crosses_against_a_route(self, across):
        assert across(plain(), "pass", plain()).carry(DATA, source="b") == []

    def test_a_pattern_does_not_take_another_form_of_a_secured_id(self, across):
        g = across(secured(), "pass", plain(), "id = 0x80000100")
        assert g.carry((EXTENDED | 0x100, b"data", 0)) == []


class TestLengths:
    @pytest.mark.parametrize(
        ("near", "far"),
        [
            (secured(INLINE, length=8), secured()),
            (secured(HEADED, length=8), secured(length=3)),
            (secured(), secured(INLINE, length=8)),
            (secured(INLINE, length=8), secured(INLINE, length=8)),
            (secured(INLINE, length=8), secured("header_bytes = 1", length=8, fd=True)),
        ],
    )
    def test_resign_carries_the_bare_payload(self, across, near, far):
        g, payload = across(near, "resign", far), b"dat" if "header" in near.keys else b"data"
        g.hear(*g.sent_by_source(payload))
        (received,) = g.received_on("b")
        assert (received[:4] if far.keys == INLINE else received) == payload

    def test_where_both_dbcs_draw_one_frame_the_place_of_the_trailer_stays_empty(self, across):
        g = across(secured(INLINE, length=8), "resign", secured(length=8, fd=True))
        g.hear(*g.sent_by_source())
        assert g.received_on("b") == [b"data" + bytes(4)]

    @pytest.mark.parametrize(
        ("near", "far", "payload"),
        [
            (secured(length=8, fd=True), secured(INLINE, length=8), b"12345678"),
            (secured(HEADED, length=8), secured(length=8, fd=True), b"dat"),
            (secured("header_bytes = 1", length=3), secured(length=3), b"d"),
            (secured("dynamic_length = true"), secured(), b"d"),
            (secured(INLINE, "length_bytes = 2", length=8), secured(INLINE, length=8), b"da"),
        ],
    )
    def test_a_payload_is_neither_cut_nor_filled_to_be_resigned(self, across, near, far, payload):
        g = across(near, "resign", far)
        assert g.carry(*g.sent_by_source(payload)) == []
        assert g.tally("dropped") == [{"bad_length": 1}]

    @pytest.mark.parametrize(("keys", "payload"), [(INLINE, b"data"), (HEADED, b"dat")])
    def test_strip_to_a_shorter_frame_leaves_header_and_trailer_behind(self, across, keys, payload):
        g = across(secured(keys, length=8), "strip", plain(length=len(payload)))
        assert g.carry(*g.sent_by_source(payload)) == [(0x100, payload, 0)]

    def test_strip_to_a_frame_of_the_same_length_keeps_the_inline_form(self, across):
        g = across(secured(HEADED, length=8), "strip", plain(length=8))
        frames = g.sent_by_source(b"dat")
        assert g.carry(*frames) == frames

    def test_sign_to_an_inline_frame_takes_only_the_plain_frames_length(self, across):
        g = across(plain(), "sign", secured(INLINE, length=8))
        g.hear((0x100, b"12345678", 0), (0x100, b"123", 0), DATA)
        assert [data[:4] for data in g.received_on("b")] == [b"data"]
        assert g.tally("dropped") == [{"bad_length": 2}]

    @pytest.mark.parametrize(
        ("near", "data"),
        [
            (plain(length=10, fd=True), b"0123456789??"),
            (plain("length_bytes = 10", length=16, fd=True), b"0123456789??????"),
        ],
    )
    def test_sign_to_an_inline_frame_leaves_padding_and_unused_bytes_behind(self, across, near, data):
        g = across(near, "sign", secured(INLINE, length=14, fd=True))
        g.hear((0x100, data, FD_FLAGS))
        assert [data[:10] for data in g.received_on("b")] == [b"0123456789"]

    def test_sign_leaves_fd_padding_behind(self, across):
        g = across(plain(length=10, fd=True), "sign", secured(length=10, fd=True))
        g.hear((0x100, b"0123456789??", FD_FLAGS))
        assert g.received_on("b") == [b"0123456789"]

    def test_forward_cuts_nothing(self, across):
        g = across(secured(INLINE, "length_bytes = 2", length=8), "forward", secured(length=6))
        frames = g.sent_by_source(b"da")
        assert g.carry(*frames) == frames


class TestFormats:
    @pytest.mark.parametrize("selection", [(), ("id = 0x100",)], ids=["by name", "by id"])
    @pytest.mark.parametrize(
        ("far_is_fd", "length", "flags", "leaves_with"),
        [(True, 8, 0, 0), (True, 8, FD, FD), (True, 12, FD, FD), (False, 8, FD_FLAGS, 0)],
    )
    def test_pass_keeps_the_flags_that_the_far_bus_can_carry(
        self, across, selection, far_is_fd, length, flags, leaves_with
    ):
        g = across(plain(fd=True), "pass", plain(fd=far_is_fd), *selection)
        assert g.carry((0x100, bytes(length), flags)) == [(0x100, bytes(length), leaves_with)]

    def test_a_long_frame_does_not_fit_a_classic_bus(self, across):
        g = across(plain(fd=True), "pass", plain())
        assert g.carry((0x100, bytes(12), FD_FLAGS)) == []
        assert g.tally("dropped") == [{"unfit": 1}]

    def test_strip_takes_the_format_from_the_far_dbc(self, across):
        g = across(secured(INLINE, length=8, fd=True), "strip", plain(fd=True))
        assert g.carry(*g.sent_by_source(flags=FD_FLAGS)) == [DATA]

    def test_a_stripped_payload_is_padded_to_an_fd_frame(self, across):
        g = across(secured(length=9, fd=True), "strip", plain(length=9, fd=True))
        assert g.carry(*g.sent_by_source(b"123456789")) == [(0x100, b"123456789\0\0\0", FD_FLAGS)]

    def test_a_short_frame_of_an_fd_message_leaves_as_fd(self, across):
        g = across(plain(length=12, fd=True), "pass", plain(length=12, fd=True))
        assert g.carry(DATA) == [(0x100, b"data", FD_FLAGS)]


def j1939(side, number):
    return side(J1939, can_id=EXTENDED | number)


class TestJ1939:
    def test_a_kept_destination_does_not_turn_it_into_another_message(self, across):
        other = message("Other", EXTENDED | 0x0C00210B, sender="C")
        g = across(j1939(plain, 0x0C00FE0B), "pass", plain(J1939, can_id=EXTENDED | 0x0C00FE0B, dbc=other))
        assert g.carry((EXTENDED | 0x0C00210B, b"data", 0)) == []
        assert g.tally("dropped") == [{"other_message": 1}]

    @pytest.mark.parametrize(("action", "far"), [("strip", plain), ("resign", secured)])
    def test_a_pattern_cannot_bring_in_what_another_route_vouches_for(self, gateway, action, far):
        g = gateway(
            [j1939(secured, 0x0C00FE0B), j1939(far, 0x0C00FE0B), plain()],
            route("a", "b", action),
            route("c", "b", "pass", "id = 0x1800210A", "mask = 0x1FFFFFFE"),
        )
        lookalike, harmless = ((EXTENDED | can_id, b"data", 0) for can_id in (0x1800210B, 0x1800210A))
        assert g.carry(lookalike, harmless, source="c") == [harmless]

    @pytest.mark.parametrize(
        ("far", "leaves_as"),
        [
            (j1939(plain, 0x0C00FE0B), 0x1800210B),
            (j1939(plain, 0x0C01FE0B), 0x0C01210B),
            (plain(can_id=EXTENDED | 0x0C00FE0B), 0x1800210B),
        ],
    )
    def test_pass_keeps_the_destination_and_under_one_id_the_priority(self, across, far, leaves_as):
        g = across(j1939(plain, 0x0C00FE0B), "pass", far)
        assert g.carry((EXTENDED | 0x1800210B, b"data", 0)) == [(EXTENDED | leaves_as, b"data", 0)]

    @pytest.mark.parametrize(
        ("action", "far", "leaves_as"),
        [
            ("forward", j1939(secured, 0x0C00FE0B), 0x1800210B),
            ("forward", j1939(secured, 0x0C01FE0B), 0x0C01210B),
            ("resign", j1939(secured, 0x0C01FE0B), 0x1801210B),
            ("strip", j1939(plain, 0x0C01FE0B), 0x1801210B),
        ],
    )
    def test_a_secured_message_keeps_what_the_far_id_leaves_open(self, across, action, far, leaves_as):
        g = across(j1939(secured, 0x0C00FE0B), action, far)
        ((can_id, _, _),) = g.carry(*g.sent_by_source(can_id=EXTENDED | 0x1800210B))
        assert can_id == EXTENDED | leaves_as

    @pytest.mark.parametrize(
        ("far", "leaves_as"),
        [
            (plain(), 0x100),
            (j1939(plain, 0x0C00330B), EXTENDED | 0x1800330B),
            (plain(can_id=EXTENDED | 0x0C00210B), EXTENDED | 0x0C00210B),
        ],
    )
    def test_where_the_far_id_cannot_name_other_destinations_they_stay_behind(self, across, far, leaves_as):
        g = across(j1939(secured, 0x0C00210B), "strip", far)
        source = Ecu(g.vehicle, "Source")
        frames = source.send(b"else", can_id=EXTENDED | 0x1800220B) + source.send(
            can_id=EXTENDED | 0x1800210B
        )
        assert g.carry(*frames) == [(leaves_as, b"data", 0)]
        assert g.tally("dropped") == [{"other_destination": 1}]


class TestRateLimit:
    @pytest.mark.parametrize(("rate_hz", "burst"), [(1, 2), (50, 5)])
    def test_a_tenth_of_a_second_passes_at_once_and_two_frames_at_least(self, across, rate_hz, burst):
        g = across(plain(), "pass", plain(), f"max_rate_hz = {rate_hz}")
        assert len(g.carry(*[DATA] * 10)) == burst
        assert g.tally("dropped") == [{"rate_limit": 10 - burst}]

    def test_then_frames_pass_at_the_rate(self, across):
        g = across(plain(), "pass", plain(), "max_rate_hz = 4")
        g.wait(100)
        g.carry(DATA, DATA)
        assert [len(g.wait(0.125) + g.carry(DATA)) for _ in range(4)] == [0, 1, 0, 1]

    def test_a_dropped_frame_uses_none_of_it(self, across):
        g = across(plain(fd=True), "pass", plain(), "max_rate_hz = 1")
        assert g.carry(*[(0x100, bytes(12), FD)] * 5, DATA) == [DATA]

    def test_a_reload_does_not_refill_it(self, across):
        g = across(plain(), "pass", plain(), "max_rate_hz = 1")
        g.carry(DATA, DATA)
        g.load(g.vehicle.routes)
        assert g.carry(DATA) == []


class TestCounts:
    def test_a_route_counts_its_frames_and_how_long_they_took(self, across):
        g = across(plain(), "pass", plain(), *BLOCK)
        g.wait(1 + 1 / 1024)
        for _ in range(2):
            g.ports["a"].receive(0x200, b"", 0, 1)
        assert g.router.status() == [
            {"from": "a", "to": "b", "action": "pass", "message": "200/700", "forwarded": 2, "dropped": {}}
            | {"latency_counts": [0, 0, 0, 0, 0, 2, 0, 0, 0, 0], "latency_sum_s": pytest.approx(2 / 1024)}
        ]

    def test_what_the_far_port_drops_is_not_forwarded(self, across):
        g = across(plain(), "pass", plain())
        g.lose_link("b")
        g.carry(DATA)
        assert g.tally("forwarded") == [0]
        assert g.tally("dropped") == [{"link_down": 1}]

    def test_what_cannot_be_signed_is_dropped(self, across, session):
        g = across(plain(), "sign", secured())
        g.disk.full = True
        if session:
            g.sender().rekey(NO_KEYS)
        assert g.carry(DATA) == []
        assert g.tally("dropped") == [{"no_key" if session else "unavailable": 1}]


class TestReload:
    def test_a_route_that_is_gone_carries_nothing(self, across):
        g = across(secured(), "strip", plain())
        g.load([])
        assert g.carry(*g.sent_by_source()) == []

    @pytest.mark.parametrize(
        ("sides", "new", "lacking"),
        [
            ([secured(), plain()], route("a", "b", "strip"), "Door"),
            ([plain(), secured()], route("a", "b", "sign"), "Door"),
            ([plain(), plain(), plain()], route("a", "c", "pass"), "c"),
            ([plain(), plain(), plain()], route("c", "b", "pass"), "c"),
        ],
    )
    def test_one_that_needs_a_new_key_or_link_is_refused_and_the_old_routes_stay(
        self, vehicle_of, across, sides, new, lacking
    ):
        g = across(plain(), "pass", plain())
        with pytest.raises(InputError, match=f"no key or link for {lacking};"):
            g.load(vehicle_of(sides, new).routes)
        assert g.carry(DATA) == [DATA]


BY_ID = "id = 0x100"


class TestChains:
    @pytest.mark.parametrize(
        ("sides", "first", "second"),
        [
            ([secured(), secured(), secured()], ["forward"], ["forward"]),
            ([secured(COMPANION), secured(), secured()], ["forward"], ["resign"]),
            ([secured(), secured(ISOTP), secured()], ["resign"], ["forward"]),
            ([plain(), plain(), secured()], ["pass", BY_ID], ["sign"]),
        ],
    )
    def test_a_payload_is_secured_at_the_end_of_one(self, gateway, sides, first, second):
        g = gateway(sides, route("a", "b", *first), route("b", "c", *second))
        g.hear(*(g.sent_by_source() if sides[0].secured else [DATA]))
        assert g.received_on("c") == [b"data"]

    @pytest.mark.parametrize("first", [(), (BY_ID,), ("id = 0x180", "mask = 0x700")])
    @pytest.mark.parametrize("second", [(), (BY_ID,), ("id = 0x000", "mask = 0x0FF")])
    def test_each_plain_frame_reaches_the_end_of_one(self, gateway, first, second):
        g = gateway([plain()] * 3, route("a", "b", "pass", *first), route("b", "c", "pass", *second))
        assert g.carry(DATA, DATA, target="c") == [DATA, DATA]

    @pytest.mark.parametrize(("first", "second"), [((), ("id = 0x1800210B",)), (("id = 0x1800210B",), ())])
    def test_a_pattern_meets_a_j1939_message_at_any_priority_and_destination(self, gateway, first, second):
        sides = [j1939(plain, 0x0C00FE0B)] * 3
        g = gateway(sides, route("a", "b", "pass", *first), route("b", "c", "pass", *second))
        frame = (EXTENDED | 0x1800210B, b"data", 0)
        assert g.carry(frame, target="c") == [frame]

    def test_one_of_three_routes(self, gateway):
        g = gateway([plain()] * 4, *(route(*ends, "pass", BY_ID) for ends in ("ab", "bc", "cd")))
        assert g.carry(DATA) == [DATA] * 3

    def test_segments_that_leave_later_follow_it_too(self, gateway):
        sides = [plain(length=8), secured(ISOTP, length=8), secured(length=8)]
        g = gateway(sides, route("a", "b", "sign"), route("b", "c", "forward"))
        g.ports["b"].backlog = lambda can_id: g.now == 0
        assert g.carry((0x100, b"12345678", 0)) == []
        g.now = 1
        g.timers.run(g.now)
        assert g.received_on("c") == [b"12345678"]

    def test_patterns_that_meet_take_a_frame_to_each_bus_once(self, gateway):
        g = gateway([plain()] * 3, *(route(*ends, "pass", BY_ID) for ends in ("ab", "ac", "bc")))
        assert g.carry(DATA, target="c") == [DATA]

    def test_so_they_do_on_the_last_bus_of_two_chains(self, gateway):
        g = gateway([plain()] * 4, *(route(*ends, "pass", BY_ID) for ends in ("ab", "ac", "bd", "cd")))
        assert g.carry(DATA, target="d") == [DATA]

    def test_and_where_a_named_route_branches_off_on_the_way(self, gateway):
        patterns = (route(*ends, "pass", BY_ID) for ends in ("ab", "ac", "bc"))
        g = gateway([plain()] * 4, *patterns, route("b", "d", "pass"))
        assert g.carry(DATA, target="c") == [DATA]

    def test_a_pattern_does_not_repeat_what_a_named_route_has_carried(self, tmp_path, gateway):
        g = gateway([plain()] * 4, route("a", "b", "pass"), route("b", "c", "pass"), route("c", "d", "pass"))
        back = routed(tmp_path, [plain()] * 4, route("d", "c", "pass", BY_ID))  # `check` would refuse both
        g.load(g.vehicle.routes + back.routes)
        assert g.carry(DATA, target="c") == [DATA]

    def test_latency_counts_from_the_frames_first_arrival(self, gateway):
        g = gateway([plain()] * 3, route("a", "b", "pass"), route("b", "c", "pass"))
        g.wait(0.25)
        g.ports["a"].receive(*DATA, 0)
        assert g.tally("latency_sum_s") == [0.25, 0.25]

    def test_a_pattern_alone_takes_the_same_id_again(self, across):
        assert across(plain(), "pass", plain(), BY_ID).carry(DATA, DATA) == [DATA, DATA]

    @pytest.mark.parametrize(
        ("first", "second"),
        [
            ((BY_ID,), ("id = 0x101",)),
            ((), ("id = 0x101",)),
            (("id = 0x101",), ()),
            ((), ('messages = ["Lamp"]',)),
        ],
    )
    def test_routes_that_share_no_id_form_none(self, tmp_path, first, second):
        vehicle = routed(
            tmp_path,
            [plain(dbc=message("Lamp", 0x300))] * 3,
            route("a", "b", "pass", *first),
            route("b", "c", "pass", *second),
        )
        assert build_table(vehicle.routes).middles == set()

    def test_a_proxys_patterns_put_nothing_under_a_secured_id(self, vehicle_of, open_gateway):
        vehicle = vehicle_of([secured(can_id=0x7E0)])
        role, routes = proxy_routes(vehicle, vehicle.role("On_a"), {"a": "local"}, None)
        crossed = open_gateway(vehicle, routes, role).carry(
            (0x7E0, b"data", 0), (0x7E1, b"data", 0), source="a (plain)"
        )
        assert crossed == [(0x7E1, b"data", 0)]

    def test_a_proxy_does_not_send_a_frame_back(self, tmp_path, open_gateway):
        vehicle = routed(tmp_path, [plain(dbc=message("Any", 0x200, sender="Vector__XXX"))])
        role, routes = proxy_routes(vehicle, vehicle.role("On_a"), {"a": "local"}, None)
        assert open_gateway(vehicle, routes, role).carry((0x200, b"data", 0)) == [(0x200, b"data", 0)]


class TestTimeFrames:
    @pytest.fixture
    def g(self, tmp_path, open_gateway):
        sides = [secured('profile = "session"'), secured('profile = "session"')]
        vehicle = routed(tmp_path, sides, route("a", "b", "forward"))
        return open_gateway(vehicle, vehicle.routes + vehicle.time_routes)

    def test_they_cross_both_ways_for_the_far_receiver_of_a_forwarded_message(self, g):
        a, b = (g.vehicle.buses[name].time_ids for name in "ab")
        assert g.carry((a["a", "@service"], b"sync", 0)) == [(b["a", "@service"], b"sync", 0)]
        assert g.carry((b["a", "On_b"], b"ask", 0), source="b") == [(a["a", "On_b"], b"ask", 0)]
        assert g.carry((a["a", "On_a"], b"ask", 0)) == []

    def test_requests_cross_at_a_bounded_rate(self, g):
        request = g.vehicle.buses["b"].time_ids["a", "On_b"], b"ask", 0
        assert len(g.carry(*[request] * 100, source="b")) == 4


@pytest.mark.parametrize(
    "far", [plain('meaning = "00:00000000"'), plain(dbc=' SG_ Extra : 8|8@1+ (1,0) [0|255] "" On_b\n')]
)
def test_a_message_that_is_blocked_or_would_be_misread_does_not_cross(tmp_path, far):
    vehicle = routed(tmp_path, [plain(), far], route("a", "b", "pass"))
    assert Gateway(vehicle).carry((0x100, b"data", 0)) == []


def test_a_route_follows_its_messages_block_and_clearance(tmp_path):
    vehicle = routed(tmp_path, [secured(), plain()], route("a", "b", "strip"), session=True)
    vehicle.path.write_text(vehicle.path.read_text().replace("[buses.b]", "[buses.b]\nformer_ids = [0x100]"))
    g = Gateway(load_vehicle(vehicle.path))
    source, crossed = Ecu(g.vehicle, "Source"), []
    for cleared in (False, True):
        g.station.blockade.review(lambda subject, cleared=cleared: cleared)
        crossed.append(len(g.carry(*source.send())))
    assert crossed == [0, 1]


def test_a_message_whose_key_is_anothers_does_not_keep_the_gateway_from_starting(tmp_path):
    vehicle = routed(tmp_path, [secured("data_id = 1"), plain()], route("a", "b", "strip"), session=True)
    g = Ecu(vehicle, "G", owners={"message/1": "a/Other"})
    Router(lambda: 0).load(build_table(vehicle.routes), g.station)
    g.hear(*Ecu(vehicle, "Source").send())
    assert g.take() == []


def test_a_gateway_with_no_ids_of_its_own_takes_no_log_in(tmp_path):
    (tmp_path / "obd.dbc").write_text(message("Ping", 0x300, sender="Tester", receivers="G"))
    toml = '[buses.obd]\ndbc = "obd.dbc"\n[[routes]]\nfrom = "obd"\nto = "pt"\naction = "diagnose"\nnodes = ["B"]'
    path = write_vehicle(tmp_path, toml, top='gateway.node = "G"\nnodes.B.uds_ids = [0x7E0, 0x7E8]')
    labels = [hop.label for hop in build_table(load_vehicle(path).routes).hops]
    assert sorted(labels) == ["from B", "functional", "to B"]
