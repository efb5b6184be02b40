"""The routing table alone, and the hops that need containers or several buses."""

import pytest

from dbc.config.load import load_vehicle
from dbc.errors import InputError, VehicleError
from dbc.frames import EXTENDED
from gateway.routing.router import check_fit
from gateway.routing.table import build_table
from tests.arxml import boxed
from tests.ecu import Ecu
from tests.gateway.diagnosed import Workshop, write_diagnosed
from tests.gateway.layouts import J1939, plain, route, routed, secured
from tests.gateway.planes import Gateway
from tests.support import message

MAP = 'message = "Door"', 'signals.Value = "Door.Value"'


def mapping(source, target, *keys):
    return "\n".join(("[[routes]]", f'from = "{source}"', f'to = "{target}"', 'action = "map"', *keys, ""))


def test_an_ecus_answers_arrive_on_its_own_bus(tmp_path):
    table = build_table(load_vehicle(write_diagnosed(tmp_path)).routes)
    buses = {hop.label: hop.arrives_on for hop in table.hops}
    assert (buses["to Brake"], buses["from Brake"]) == ("obd", "chassis")


def test_so_do_the_answers_to_a_transfer(tmp_path):
    side = plain(J1939, can_id=EXTENDED | 0x18FECA0B)
    table = build_table(routed(tmp_path, [side, side], route("a", "b", "pass")).routes)
    assert {bus: {hop.arrives_on for hop in hops} for bus, hops in table.patterns.items()} == {
        "a": {"a"},
        "b": {"b"},
    }


@pytest.mark.parametrize(("can_id", "is_a_pgn"), [(0x200, False), (0x18DA10F1, False), (0x18FECA0B, True)])
def test_only_a_pattern_for_pgns_follows_transfers(tmp_path, can_id, is_a_pgn):
    (hop,) = build_table(
        routed(tmp_path, [plain()] * 2, route("a", "b", "pass", f"id = {can_id}")).routes
    ).hops
    assert hop.takes_transfers is is_a_pgn


@pytest.mark.parametrize(
    ("far", "trust", "verified_only"),
    [(secured(), "", True), (secured(), "accept_weak_source = true", False), (plain(), "", False)],
)
def test_a_map_takes_unverified_values_only_where_it_secures_nothing_or_is_told_to(
    tmp_path, far, trust, verified_only
):
    (hop,) = build_table(routed(tmp_path, [secured(), far], mapping("a", "b", *MAP, trust)).routes).hops
    assert hop.resigns is verified_only


def test_a_blocked_message_feeds_no_map(tmp_path):
    vehicle = routed(tmp_path, [plain()] * 2, mapping("a", "b", *MAP))
    assert build_table(vehicle.routes, [vehicle.buses["a"].messages["Door"]]).hops == []


def test_a_reload_cannot_add_a_map_from_a_third_bus_that_the_run_lacks(tmp_path):
    vehicle = routed(tmp_path, [plain()] * 3, mapping("a", "b", MAP[0], 'signals.Value = "c/Door.Value"'))
    role = vehicle.role("G")
    lesser = role._replace(buses=tuple(bus for bus in role.buses if bus.name != "c"))
    with pytest.raises(InputError, match="no key or link for c"):
        check_fit(build_table(vehicle.routes), Ecu(vehicle, "G", role=lesser).station)


def test_a_frame_that_has_waited_for_a_second_does_not_cross(tmp_path):
    gateway = Gateway(routed(tmp_path, [plain()] * 2, route("a", "b", "pass")))
    port = gateway.ports["a"]
    port.replay(port.receive, (0x100, b"data", 0), -2, 0)
    assert (gateway.take(), gateway.tally("dropped")) == ([], [{"too_old": 1}])


class TestContainers:
    @pytest.fixture
    def vehicle(self, tmp_path):
        def make(*routes):
            boxed("SHORT").write(tmp_path)
            far = message("Door", length=1, sender="G", receivers="C")
            (tmp_path / "far.dbc").write_text(far)
            (tmp_path / "vehicle.toml").write_text(
                'format = 3\ngateway.node = "G"\n[buses.car]\ndbc = "car.arxml"\nkey = "k"\n'
                f'data_bitrate = 2_000_000\n[buses.far]\ndbc = "far.dbc"\n{"".join(routes)}'
            )
            return load_vehicle(tmp_path)

        return make

    @pytest.mark.parametrize(
        ("way", "leaves_as"),
        [
            (route("car", "far", "pass", 'messages = ["Lamp"]', "far_ids.Lamp = 0x200"), (0x200, b"on", 0)),
            (mapping("car", "far", MAP[0], 'signals.Value = "Lamp.LampValue"'), (0x100, b"o", 0)),
        ],
        ids=["pass", "map"],
    )
    def test_a_plain_pdu_is_routed_out_of_its_container(self, vehicle, open_gateway, way, leaves_as):
        gateway = open_gateway(vehicle(way))
        assert gateway.carry((0x90, b"\0\0\x12\x02on", 5), source="car") + gateway.wait(0) == [leaves_as]

    def test_one_with_secured_pdus_is_not_routed_whole(self, vehicle):
        with pytest.raises(VehicleError, match="route those by their names"):
            vehicle(route("car", "far", "pass", 'messages = ["Multi"]'))


def test_a_slow_gateway_drops_an_old_request_but_finishes_a_transfer(tmp_path):
    gateway = Workshop(write_diagnosed(tmp_path), Gateway).gateway
    port, first, later = gateway.ports["obd"], b"\x10\x09\x22abcde", b"\x21fgh"
    for data, arrived in ((b"\2\x3e\0", -2), (first, 0), (later, -2)):
        port.replay(port.receive, (0x7E0, data, 0), arrived, 0)
    assert [data for _, data, _ in gateway.take("chassis")] == [first, later]
