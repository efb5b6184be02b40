"""J1939 as trucks use it: matching by PGN, other addresses, and long PGNs in the transport protocol."""

import re
from itertools import pairwise

import pytest

from dbc.config.load import load_vehicle
from dbc.errors import InputError, VehicleError
from dbc.frames import EXTENDED, frame_text, j1939_pgn, parse_frame
from gateway.routing.proxy import proxy_routes
from gateway.routing.router import Router
from gateway.routing.table import build_table
from secoc.core.freshness import SendError
from secoc_tools.simulation.campaign import simulate
from tests.ecu import Ecu
from tests.support import STATIC, cli, cli_json, message, write_vehicle

HEAD = 'BU_: A B C\nBA_ "ProtocolType" "J1939";\n'
ADDRESSES = (
    'BA_ "NmStationAddress" BU_ A 3;\nBA_ "NmStationAddress" BU_ B 33;\nBA_ "NmStationAddress" BU_ C 34;\n'
)
DBC = (
    HEAD
    + message("Speed", 0x8CF0_04FE, 8)
    + message("Faults", 0x98FE_CAFE, 18, receivers="B,C")
    + message("Order", 0x98EF_FEFE, 70, receivers="B,C")
    + ADDRESSES
)
MESSAGES = "messages.Speed = { data_id = 1, freshness_bits = 8 }\nmessages.Faults.data_id = 2\nmessages.Order.data_id = 3\n"
FAULTS, TO_B = bytes(range(18)), 0x98EF_2103


def texts(frames):
    return [frame_text(*frame) for frame in frames]


class Truck:
    def __init__(self, folder, keys=""):
        toml = f"{STATIC}mac_bits = 56\nfreshness_bits = 16\n{keys}\n{MESSAGES}"
        self.vehicle = load_vehicle(write_vehicle(folder, toml, DBC))
        self.a, self.b, self.c = self.ecus = [Ecu(self.vehicle, name) for name in "ABC"]
        self.log = []

    def run(self, frames, seconds=0.5, lose=lambda frame: False):
        """Carries what A has just sent, and all that follows. Returns what B and C deliver."""
        delivered, waiting = {"B": [], "C": []}, [(self.a, frame) for frame in frames]
        for _ in range(round(seconds * 100)):
            while waiting:
                sender, frame = waiting.pop(0)
                self.log.append((round(self.a.now, 3), frame))
                for ecu in (ecu for ecu in self.ecus if ecu is not sender and not lose(frame)):
                    delivered.get(ecu.station.role.name, []).extend(ecu.hear(frame))
                    waiting += [(ecu, answer) for answer in ecu.take()]
            waiting += [(ecu, frame) for ecu in self.ecus for frame in ecu.wait(0.01)]
        return delivered

    @property
    def frames(self):
        return [frame for _, frame in self.log]


@pytest.fixture
def truck(tmp_path):
    return Truck(tmp_path)


def test_addresses_come_from_the_dbc_and_any_priority_matches(truck):
    assert [m.id & 0xFF for m in truck.vehicle.secured] == [3, 3, 3]
    assert truck.run(truck.a.send(bytes(8), "Speed", can_id=0x98F0_0403))["B"] == [bytes(8)]


def test_an_unknown_address_fails_plan_and_check(tmp_path):
    (tmp_path / "t.dbc").write_text(
        HEAD + message("Speed", 0x8CF0_04FE, 8) + message("Known", 0x8CF0_0511, 8, "C")
    )
    report = cli_json("plan", tmp_path / "t.dbc", "-o", tmp_path, status=1)
    assert [p["text"].split(":")[0] for p in report["problems"] if p["severity"] == "finding"] == ["Speed"]
    assert "set source_address" in cli("check", tmp_path, status=1).stdout
    assert any("no J1939 address is known for A, B, KeyService" in remark for remark in report["remarks"])


def test_key_and_time_frames_are_proprietary_pgns_from_their_senders_addresses(tmp_path):
    (tmp_path / "t.dbc").write_text(DBC + message("Own", 0x98FF_FF22, 8, "C", "A"))
    cli("plan", tmp_path / "t.dbc", "-o", tmp_path)
    bus = load_vehicle(tmp_path).buses["t"]
    ours = [*bus.time_ids.values(), *(can_id for ids in bus.key_ids.values() for can_id in ids)]
    ours += [message.companion_id for message in bus.secured if message.companion_id]
    assert not bus.fd
    assert all(can_id & EXTENDED and j1939_pgn(can_id) & 0xFF00 == 0xFF00 for can_id in ours)
    assert 0xFFFF not in map(j1939_pgn, ours)  # which the DBC uses
    assert len({can_id & 0x3FF_FFFF for can_id in ours}) == len(ours)
    for node, address in {"A": 3, "B": 33, "C": 34, "@service": 155}.items():
        assert bus.time_ids["t", node] & 0xFF == address
    assert [can_id & 0xFF for can_id in bus.key_ids["B"]] == [33, 155]


@pytest.mark.parametrize("frame", ["0CF00455#0000000000000000", "1CECFF55#20120003FFCAFE00"])
def test_a_secured_pgn_from_another_address_is_refused_unless_the_file_allows_it(tmp_path, frame):
    name = "Speed" if frame.startswith("0C") else "Faults"
    lenient, strict = Truck(tmp_path, 'other_sources = "deliver"'), Truck(tmp_path)
    for truck in (lenient, strict):
        truck.b.hear(parse_frame(frame), parse_frame("0CF00555#00"))
        assert truck.b.counts(name)["other_sources"] == 1
    assert len(lenient.b.plain) == 2
    assert lenient.b.counts(name)["rejected"] == {}
    assert len(strict.b.plain) == 1
    assert strict.b.counts(name)["rejected"] == {"other_source": 1}
    lenient.a.station.guards["pt"].check_own(*parse_frame(frame)[:2], 0)
    with pytest.raises(InputError, match="from address 0x03 only"):
        strict.a.station.guards["pt"].check_own(*parse_frame(frame)[:2], 0)


def test_a_broadcast_is_a_bam_with_50_ms_between_its_frames(truck):
    assert truck.run(truck.a.send(FAULTS, "Faults")) == {"B": [FAULTS], "C": [FAULTS]}
    assert texts(truck.frames)[:2] == ["1CECFF03#201B0004FFCAFE00", "1CEBFF03#0100010203040506"]
    times = [time for time, _ in truck.log]
    assert len(times) == 5
    assert all(0.05 <= round(b - a, 3) <= 0.06 for a, b in pairwise(times))
    assert truck.run(list(truck.frames)) == {"B": [], "C": []}
    assert truck.b.plain == []
    assert truck.b.counts("Faults")["rejected"] == {"replay": 1}


def test_only_the_destination_answers_an_rts(truck):
    assert truck.run(truck.a.send(bytes(70), "Order", can_id=TO_B))["B"] == [bytes(70)]
    assert [text for text in texts(truck.frames) if text.startswith("1CEC")] == [
        "1CEC2103#104F000CFF00EF00",
        "1CEC0321#110801FFFF00EF00",
        "1CEC0321#110409FFFF00EF00",
        "1CEC0321#134F000CFF00EF00",
    ]
    assert not truck.a.station.busy
    assert truck.a.plain == truck.c.plain == []


def test_a_transfer_that_nobody_takes_is_aborted_and_the_next_goes_on(truck):
    frames = truck.a.send(bytes(70), "Order", can_id=0x98EF_7703) + truck.a.send(
        b"x", "Order", can_id=0x98EF_7703
    )
    truck.run(frames, seconds=1.3)
    assert texts(truck.frames)[1:] == ["1CEC7703#FF03FFFFFF00EF00", "1CEC7703#100A0002FF00EF00"]
    assert truck.a.counts("Order")["not_sent"] == {"no_flow_control": 1}


def test_a_receiver_can_ask_again_make_it_wait_and_abort(truck):
    a, answer = truck.a, lambda data: truck.a.hear(parse_frame(f"1CEC0321#{data}00EF00"))
    a.send(bytes(70), "Order", can_id=TO_B)
    answer("1100FFFFFF")
    assert a.wait(1) == []
    for _ in range(2):
        answer("11030BFFFF")
        assert [data[0] for _, data, _ in a.take()] == [11, 12]
    answer("FF01FFFFFF")
    assert not a.station.busy
    assert a.counts("Order")["not_sent"] == {"no_flow_control": 1}


def test_a_lost_packet_spoils_only_its_own_transfer(truck):
    assert truck.run(truck.a.send(FAULTS, "Faults"), 2, lose=lambda frame: frame[1][0] == 2)["B"] == []
    assert truck.run(truck.a.send(b"\0\xff", "Faults"))["B"] == [b"\0\xff"]
    assert truck.b.counts("Faults")["rejected"] == {"bad_transfer": 1}


PACKETS = ["1CEBFF03#01FFFFFFFFFFFFFF", "1CEBFF03#02FFFFFFFFFFFFFF"]


@pytest.mark.parametrize(
    ("frames", "name", "reason"),
    [
        (["1CECFF03#20090002FF04F000", *PACKETS], "Speed", "wrong_frame_type"),
        (["1CECFF03#200E0002FFCAFE00", *PACKETS], "Faults", "bad_mac"),
        (["1CECFF03#200E0003FFCAFE00"], "Faults", "bad_transfer"),
        (["1CC82103#1400100000CAFE00"], "Faults", "bad_transfer"),
        (["18FECA03#00FF00000000FFFF"], "Faults", "no_trailer"),
    ],
)
def test_no_plain_form_of_a_secured_pgn_reaches_the_program(truck, frames, name, reason):
    assert truck.b.hear(*map(parse_frame, frames)) == truck.b.plain == []
    assert truck.b.counts(name)["rejected"] == {reason: 1}


def test_other_transfers_are_the_programs_and_take_turns_with_ours(truck):
    own = list(map(parse_frame, ["1CECFF03#200E0002FFE3FE00", *PACKETS]))
    truck.b.hear(*own)
    assert len(truck.b.plain) == 3
    check = truck.a.station.guards["pt"].check_own
    check(*own[0][:2], 0)
    check(*own[1][:2], 0)
    assert truck.a.send(FAULTS, "Faults") + truck.a.wait(0.2) == []
    check(*own[2][:2], 0.2)
    assert len(truck.a.wait(0.06)) == 1
    with pytest.raises(SendError, match="under way"):
        check(*own[0][:2], 0.3)
    with pytest.raises(InputError, match="send it whole"):
        check(*parse_frame("1CECFF03#200E0002FFCAFE00")[:2], 0.3)


def test_what_cannot_go_by_the_transport_protocol(tmp_path):
    for keys, text in {
        'messages.Faults = { data_id = 2, mode = "observe" }': "observe cannot",
        "messages.Faults = { data_id = 2, dynamic_length = true }": "9 to 1785 bytes",
    }.items():
        with pytest.raises(VehicleError, match=text):
            load_vehicle(write_vehicle(tmp_path, STATIC + keys, DBC))


def test_a_planned_truck_holds_under_faults(tmp_path):
    (tmp_path / "t.dbc").write_text(DBC.replace(str(0x98EF_FEFE), str(0x98EF_21FE)))
    cli("plan", tmp_path / "t.dbc", "-o", tmp_path)
    results = [simulate(load_vehicle(tmp_path), seed) for seed in range(2)]
    assert all(result["delivered"] and not result["violations"] for result in results)


CONVERSATION = """\
(1.000000) can0 1CEC2103#101400030200EF00
(1.001000) can0 1CEC0321#110201FFFF00EF00
(1.002000) can0 1CEB2103#0101020304050607
(1.003000) can0 1CEB2103#0208090A0B0C0D0E
(1.004000) can0 1CECFF03#20120003FFCAFE00
(1.005000) can0 1CEC0321#110103FFFF00EF00
(1.006000) can0 1CEB2103#030F1011121314FF
(1.007000) can0 1CEC0321#13140003FF00EF00
(1.050000) can0 1CEBFF03#0143FFD403097E90
(1.100000) can0 1CEBFF03#020C140261020901
(1.150000) can0 1CEBFF03#0361020C03FFFFFF
(2.000000) can0 18FECA03#00FF00000000FFFF
"""


@pytest.fixture
def logged(tmp_path):
    (tmp_path / "t.dbc").write_text(DBC)
    (tmp_path / "in.log").write_text(CONVERSATION)
    cli("plan", tmp_path / "t.dbc", "-o", tmp_path)
    cli("provision", tmp_path)
    assert cli_json("protect", tmp_path, tmp_path / "in.log", "-o", tmp_path / "s.log")["protected"] == 3
    return tmp_path / "s.log"


def test_transfers_in_a_log_come_back_frame_for_frame(logged):
    assert cli("verify", logged.parent, logged, "-o", "-").stdout == CONVERSATION


def test_a_transfer_that_is_changed_or_cut_off_in_a_log(logged):
    text = logged.read_text()
    logged.write_text(text.replace("#0143FF", "#0142FF").rstrip().rpartition("\n")[0] + "\n")
    result = cli("verify", logged.parent, logged, "--json", status=1)
    assert '"unfinished": 1' in result.stdout
    assert '"bad_mac": 1' in result.stdout
    line = re.search(r"s.log:(\d+): rejected", result.stderr)[1]
    assert "Faults" in cli("explain", logged.parent, "--log", logged, "--line", line, status=1).stdout


def test_the_corpus_log_round_trips_with_its_long_pgns_secured(corpus, tmp_path):
    plain, dbc = corpus / "logs" / "j1939-idle.log", tmp_path / "truck.dbc"
    long = message("DM1", 0x98FE_CAFE, 8, "Engine", "Cab") + message("EC1", 0x98FE_E3FE, 39, "Engine", "Cab")
    dbc.write_text((corpus / "dbc" / "j1939-demo.dbc").read_text().replace("\nCM_ ", f"\n{long}CM_ ", 1))
    cli("plan", dbc, "--log", plain, "-o", tmp_path)
    cli("provision", tmp_path)
    assert not load_vehicle(tmp_path).buses["truck"].fd
    cli("protect", tmp_path, plain, "-o", tmp_path / "s.log")
    report = cli_json("verify", tmp_path, tmp_path / "s.log", "-o", tmp_path / "p.log")
    assert {row["message"]: row["verified"] for row in report["messages"]} == {
        "EEC1": 3516,
        "CCVS1": 352,
        "DM1": 35,
        "EC1": 7,
    }
    assert (tmp_path / "p.log").read_text() == plain.read_text()


def test_a_short_announcement_is_dropped(truck):
    truck.b.hear(parse_frame("1CECFF03#20120003FFCAFE"))
    assert truck.b.plain == []


def test_a_message_goes_to_one_destination_at_a_time(truck):
    frames = truck.a.send(bytes(70), "Order", can_id=TO_B)
    with pytest.raises(SendError, match="under way"):
        truck.a.send(b"short", "Order", can_id=0x98EF_2203)
    assert truck.run(frames)["B"] == [bytes(70)]
    assert truck.run(truck.a.send(b"short", "Order", can_id=0x98EF_2203))["C"] == [b"short"]


def test_a_route_for_the_transport_frames_carries_no_transfer_of_a_secured_pgn(tmp_path):
    dbc = DBC + message("Control", 0x9CEC_FFFE, 8) + message("Packet", 0x9CEB_FFFE, 8)
    vehicle = load_vehicle(write_vehicle(tmp_path, STATIC + MESSAGES, dbc))
    role, routes = proxy_routes(vehicle, vehicle.role("B"), {"pt": "inner"}, None)
    proxy = Ecu(vehicle, "B", role=role)
    Router(lambda: 0).load(build_table(routes), proxy.station)
    for pgn, passed in (("CAFE", 0), ("E3FE", 3)):
        proxy.hear(*map(parse_frame, [f"1CECFF03#200E0002FF{pgn}00", *PACKETS]), bus="pt")
        assert len(proxy.take("pt (plain)")) == passed
    with pytest.raises(VehicleError, match="secure those PGNs instead"):
        load_vehicle(write_vehicle(tmp_path, STATIC + "messages.Control.data_id = 9", dbc))


def test_a_forged_packet_before_the_genuine_one_spoils_a_logged_transfer_too(logged):
    genuine = "(1.050000) can0 1CEBFF03#0143FFD403097E90\n"
    logged.write_text(logged.read_text().replace(genuine, genuine.replace("43FF", "0000") + genuine))
    assert cli_json("verify", logged.parent, logged, status=1)["reasons"] == {"bad_mac": 1}
