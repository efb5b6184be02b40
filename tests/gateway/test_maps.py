"""The `map` route, and whole messages under another name, id or transport."""

import random
import shutil

import pytest
from e2e.p11 import e2e_p11_check

from dbc.config.load import load_vehicle
from dbc.conversion import Bitfield, raw_span
from dbc.database import Definition, Signal
from dbc.errors import InputError
from dbc.frames import EXTENDED
from gateway.routing import signals
from gateway.routing.router import check_fit
from gateway.routing.table import build_table
from tests.ecu import Ecu
from tests.gateway.layouts import J1939, plain, route, routed, secured
from tests.support import MIXED, cli, cli_json, flipped, message


@pytest.fixture
def files(tmp_path):
    def copy(*edits):
        for path in MIXED.parent.glob("mapped*"):
            shutil.copy(path, tmp_path)
            for old, new in edits:
                (tmp_path / path.name).write_text((tmp_path / path.name).read_text().replace(old, new))
        return tmp_path / "mapped.toml"

    return copy


class Cabin:
    def __init__(self, path, open_gateway):
        self.vehicle = load_vehicle(path)
        self.gateway = open_gateway(self.vehicle)
        self.ecus = {name: Ecu(self.vehicle, name) for name in ("Sensor", "Probe", "Dashboard")}
        self.lamps = []

    def frames(self, name, **values):
        message = self.vehicle.buses["chassis"].messages[name]
        if name == "Switches":
            return [(message.id, message.encode(values), 0)]
        ecu = self.ecus[message.sender]
        return ecu.send(ecu.station.with_e2e(message, message.encode(values)), name)

    def send(self, name, **values):
        self.gateway.hear(*self.frames(name, **values), bus="chassis")

    def shown(self, seconds=0.02):
        """The signals of each Display that verifies meanwhile."""
        frames = self.gateway.take() + self.gateway.wait(seconds)
        self.lamps += [data[0] for can_id, data, _ in frames if can_id == 0x210]
        self.payloads = self.ecus["Dashboard"].hear(*frames)
        decoded = map(self.vehicle.buses["body"].messages["Display"].decode, self.payloads)
        return [{name: getattr(value, "name", value) for name, value in each.items()} for each in decoded]


@pytest.fixture
def cabin(files, open_gateway):
    return lambda *edits: Cabin(files(*edits), open_gateway)


def test_it_converts_and_fills_in_e2e_once_it_has_every_value(cabin):
    c = cabin()
    assert c.shown(1) == []
    c.send("Wheels", Speed=123.46, Gear="Drive")
    assert c.shown() == []
    c.send("Climate", Air=-12.4)
    wanted = {"Shown": pytest.approx(123.5), "Lever": "Drive", "Outside": -12.5, "Version": 3, "Spare": 9}
    for counter in range(3):
        assert c.shown() == [wanted]
        assert e2e_p11_check(bytearray(c.payloads[0]), 2)
        assert c.payloads[0][1] == counter
    assert c.ecus["Dashboard"].counts("Display")["state"] == "ok"


def test_a_stale_source_gives_its_substitute_or_stops_the_message(cabin):
    c, outside = cabin(), []
    c.send("Climate", Air=20)
    for _ in range(20):
        c.send("Wheels")
        outside += [each["Outside"] for each in c.shown()][-1:]
    assert set(outside[:14]) == {20}
    assert set(outside[15:]) == {"Unknown"}
    assert [len(c.shown()) for _ in range(6)][-2:] == [0, 0]
    c.send("Wheels")
    assert len(c.shown()) == 1


def test_a_source_that_is_off_from_the_start_gets_its_substitute(cabin):
    c = cabin()
    for _ in range(17):
        c.send("Wheels")
        shown = c.shown()
    assert [each["Outside"] for each in shown] == ["Unknown"]


def test_forged_repeated_and_impossible_values_feed_nothing(cabin):
    c = cabin(("[0|409.5]", "[0|300]"))
    c.send("Climate")
    c.send("Wheels", Speed=1)
    *payload, trailer = c.frames("Wheels", Speed=2)
    c.gateway.hear(*payload, flipped(trailer, 30), bus="chassis")
    c.gateway.hear(*c.ecus["Sensor"].send(b"\0\0\2\x99\0\0", "Wheels"), bus="chassis")
    assert {each["Shown"] for each in c.shown()} == {1}
    for values in ({"Speed": 300.1}, {"Gear": 3}):
        c.send("Wheels", **values)
        assert c.shown() == []


def test_with_no_cycle_time_it_sends_on_change(cabin):
    c = cabin()
    for left, gear in ((0, "Park"), (0, "Park"), (1, "Park"), (1, "Reverse")):
        c.send("Switches", Left=left)
        c.send("Wheels", Gear=gear)
        c.shown(0.05)
    c.shown(1)
    c.send("Switches", Left=1)
    c.send("Wheels", Gear="Reverse")
    c.shown(0)
    assert c.lamps == [0, 1, 5, 5]


def test_a_reload_keeps_the_values_and_the_counter(cabin):
    c = cabin()
    c.send("Climate")
    c.send("Wheels")
    c.shown()
    c.gateway.load(load_vehicle(c.vehicle.path).routes)
    assert len(c.shown()) == 1
    assert c.ecus["Dashboard"].counts("Display")["e2e"] == {"ok": 2}
    c.gateway.load(c.vehicle.routes[1:])
    assert c.shown() == []


def test_a_multiplexed_source_is_read_only_in_its_turn(cabin):
    c = cabin(
        (
            " SG_ Air :",
            ' SG_ Page M : 8|1@1+ (1,0) [0|1] "" Sensor\n SG_ Inside m0 : 7|12@0- (0.1,0) [0|0] "" Sensor\n SG_ Air m1 :',
        )
    )
    c.send("Climate", Page=1, Air=5)
    c.send("Climate", Page=0, Inside=22)
    c.send("Wheels")
    assert c.shown()[-1]["Outside"] == 5


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ('"kph"', '"mph"', "its unit is mph, and its source's km/h"),
        ("[0|300]", "[0|500]", "it takes 0 to 409.5, and its source 0 to 500"),
        ('2 "Reverse" 4', "4", "no value for Reverse"),
        ('"Wheels.Speed"', '"Wheels.Sped"', "did you mean 'Speed'"),
        ('"Wheels.Speed"', '"Speed"', "write MESSAGE.SIGNAL"),
        ("signals.Shown", "signals.Show", "did you mean 'Shown'"),
        ('substitute = "Unknown"', "substitute = 200", "does not fit"),
        ('substitute = "Unknown"', "stale = 1", "stale"),
        ("Version = 3", 'Version = "Switches.Left"', "anyone can forge chassis/Switches"),
        ("messages.Climate = {}", 'messages.Climate.mode = "observe"', "in observe mode"),
        ("messages.Climate = {}", "messages.Climate.area_length_bytes = 1", "outside its secured area"),
        ("data_id = 2 }", "data_id = 2, offset_bytes = 1 }", "Shown lies where E2E goes"),
        ('message = "Lamps"', 'message = "Lamps"\non_change = false', "would never be sent"),
        ('message = "Lamps"', "", "takes `message`"),
    ],
)
def test_check_fails_what_does_not_carry_over(files, old, new, text):
    assert text in cli("check", files((old, new)), status=1).output


def test_a_message_whose_unit_differs_is_not_sent(cabin):
    c = cabin(('"kph"', '"mph"'))
    c.send("Climate")
    c.send("Wheels")
    assert c.shown() == []


def test_a_route_may_state_labels_a_range_and_its_trust(cabin):
    rules = 'Lever = { from = "Wheels.Gear", values.Reverse = "Park" }\nsignals.Version = "Switches.Left"\naccept_weak_source = true\n#'
    c = cabin(
        ("[0|300]", "[0|500]"),
        ('Shown = "Wheels.Speed"', 'Shown = { from = "Wheels.Speed", range = [0, 250], substitute = 0 }'),
        ("signals.Version = 3", ""),
        ('signals.Lever = "Wheels.Gear"', f"signals.{rules}"),
    )
    report = cli_json("check", c.vehicle.path)
    assert "anyone on chassis" in report["buses"]["body"]["messages"][0]["forgers"]
    c.send("Climate")
    c.send("Switches", Left=1)
    c.send("Wheels", Speed=251, Gear="Reverse")
    assert [c.shown()[-1][name] for name in ("Shown", "Lever", "Version")] == [0, "park", 1]


def test_bitfields_agree_with_cantools():
    rng = random.Random(1)
    for _ in range(500):
        floating = rng.random() < 0.1
        length = 32 if floating else rng.randint(1, 40)
        signal = Signal(
            "S", rng.randrange(64), length, rng.random() < 0.5, rng.random() < 0.5, floating=floating
        )
        definition, data = Definition("M", 1, 16, signals={"S": signal}), bytearray(16)
        raw = rng.randint(-99, 99) / 4 if floating else rng.randint(*raw_span(signal))
        Bitfield(signal).write(data, raw)
        assert (data, Bitfield(signal).read(data)) == (definition.encode({"S": raw}), raw)


def test_the_simulator_checks_mapped_values_under_its_faults(files, monkeypatch):
    path = files()
    cli("simulate", path, "--seeds", 2, "--seconds", 6)
    monkeypatch.setattr(signals, "physical", lambda signal, raw: raw * signal.scale / 2)
    assert (
        "which no fresh source has said"
        in cli("simulate", path, "--seeds", 1, "--seconds", 2, status=1).output
    )


def test_plan_proposes_a_map_where_layouts_differ(tmp_path):
    def dbc(name, sender, layout, unit):
        speed = f'BO_ 256 Wheels: 2 {sender}\n SG_ Speed : {layout} [0|250] "km/h" On{name}\n'
        air = f'BO_ 257 Air: 1 {sender}\n SG_ Heat : 0|8@1+ (1,0) [0|255] "{unit}" On{name}\n'
        (tmp_path / f"{name}.dbc").write_text(speed + air + 'BA_ "GenMsgCycleTime" BO_ 256 20;\n')
        return tmp_path / f"{name}.dbc"

    near, far = dbc("a", "Brake", "0|16@1+ (0.01,0)", "degC"), dbc("b", "Gateway", "7|12@0+ (0.1,0)", "degF")
    assert "Heat do not carry over" in cli("plan", near, far, "-o", tmp_path / "v").output
    assert [each["carries"] for each in cli_json("check", tmp_path / "v")["routes"]] == [
        ["a/Wheels.Speed as Wheels.Speed"]
    ]
    cli("plan", near, far, "-o", tmp_path / "v")


class TestWholeMessages:
    def test_under_another_name(self, tmp_path, open_gateway):
        far = secured(
            "data_id = 9", dbc='BO_ 800 Hatch: 4 G\n SG_ Value : 0|8@1+ (1,0) [0|255] "" On_b\n', can_id=0x700
        )
        path = routed(
            tmp_path,
            [secured(), far],
            route("a", "b", "resign", 'far_names.door = "Hatch"'),
        )
        gateway = open_gateway(path)
        frames = gateway.carry(*gateway.sent_by_source())
        assert (frames[0][0], Ecu(path, "On_b").hear(*frames)) == (800, [b"data"])

    def test_under_a_name_and_an_id_that_the_far_dbc_lacks(self, tmp_path, open_gateway):
        keys = 'far_names.Door = "Hatch"', "far_ids.Door = 0x1234"
        gateway = open_gateway(routed(tmp_path, [plain(), plain()], route("a", "b", "pass", *keys)))
        assert gateway.carry((0x100, b"data", 0)) == [(EXTENDED | 0x1234, b"data", 0)]

    @pytest.mark.parametrize(
        ("action", "keys", "text"),
        [
            ("resign", "far_ids.Door = 5", "gives Door the id 100"),
            ("resign", 'far_names.Dor = "X"', "not among the route's"),
            ("forward", 'far_names.Door = "X"\nfar_ids.Door = 5', "keeps its name"),
        ],
    )
    def test_what_is_refused(self, tmp_path, action, keys, text):
        with pytest.raises(ValueError, match=text):
            routed(tmp_path, [secured(), secured()], route("a", "b", action, keys), session=True)

    def test_the_usual_pair_of_29_bit_uds_routes_is_no_loop(self, tmp_path, open_gateway):
        out = route("a", "b", "pass", "id = 0x18DA00F1", "mask = 0x1FFF00FF")
        back = route("b", "a", "pass", "id = 0x18DAF100", "mask = 0x1FFFFF00")
        gateway = open_gateway(routed(tmp_path, [plain(), plain()], out, back))
        for can_id, bus in ((0x18DA10F1, "a"), (0x18DAF110, "b"), (0x18DAF1F1, "a")):
            assert len(gateway.carry((EXTENDED | can_id, b"\1\x3e", 0), source=bus)) == 1


class TestTransfers:
    DM1 = EXTENDED | 0x18FECA0B

    def side(self, kind=plain, address=0x0B, length=8):
        return kind(f"source_address = {address}", can_id=self.DM1, length=length)

    def frames(self, source=0x0B, destination=0xFF, pgn=b"\xca\xfe\0"):
        ends = EXTENDED | destination << 8 | source
        control = bytes([0x20 if destination == 0xFF else 0x10, 10, 0, 2, 0xFF]) + pgn
        return [
            (0x1CEC0000 | ends, control, 0),
            *((0x1CEB0000 | ends, each, 0) for each in (b"\1abcdefg", b"\2hij....")),
        ]

    @pytest.mark.parametrize("selection", ['messages = ["Door"]', "id = 0x18FECA0B"])
    @pytest.mark.parametrize("length", [8, 1785])
    def test_a_routed_pgn_crosses_in_a_bam_and_no_other_does(self, tmp_path, open_gateway, selection, length):
        gateway = open_gateway(
            routed(tmp_path, [self.side(length=length)] * 2, route("a", "b", "pass", selection))
        )
        assert gateway.carry(*self.frames()) == self.frames()
        assert (
            gateway.carry(*self.frames(pgn=b"\xcb\xfe\0"), *self.frames(source=3), *self.frames()[1:]) == []
        )
        assert gateway.tally("forwarded") == [1]

    def test_it_leaves_from_the_far_address_and_its_answers_come_back(self, tmp_path, open_gateway):
        gateway = open_gateway(
            routed(tmp_path, [self.side(), self.side(address=0x21)], route("a", "b", "pass"))
        )
        request, *packets = self.frames(destination=0xF9)
        clear = b"\x11\2\1\xff\xff\xca\xfe\0"
        assert gateway.carry((EXTENDED | 0x1CEC21F9, clear, 0), source="b") == []
        assert gateway.carry(request) == self.frames(0x21, 0xF9)[:1]
        assert gateway.carry((EXTENDED | 0x1CEC21F9, clear, 0), source="b") == [
            (EXTENDED | 0x1CEC0BF9, clear, 0)
        ]
        assert gateway.carry(*packets) == self.frames(0x21, 0xF9)[1:]

    def test_what_cannot_be_signed_is_counted(self, tmp_path, open_gateway):
        far = secured(J1939, can_id=self.DM1, length=8)
        gateway = open_gateway(routed(tmp_path, [self.side(), far], route("a", "b", "sign")))
        assert gateway.carry(*self.frames(), *self.frames(destination=0xF9)) == []
        assert gateway.tally("dropped") == [{"bad_length": 1, "in_transfer": 1}]

    def test_a_pattern_that_carries_the_protocol_itself_gets_no_copies(self, tmp_path, open_gateway):
        routes = (
            route("a", "b", "pass"),
            *(route("a", "b", "pass", f"id = {n}") for n in (0x1CECFF0B, 0x1CEBFF0B)),
        )
        assert (
            open_gateway(routed(tmp_path, [self.side()] * 2, *routes)).carry(*self.frames()) == self.frames()
        )


def test_a_reload_cannot_add_a_map_whose_key_or_link_the_run_lacks(files):
    vehicle = load_vehicle(files())
    role, table = vehicle.role(vehicle.gateway.node), build_table(vehicle.routes)
    far_buses = tuple(bus for bus in role.buses if bus.name != "chassis")
    for lesser in (role._replace(sends=()), role._replace(buses=far_buses, receives=())):
        with pytest.raises(InputError, match="this run has no key or link"):
            check_fit(table, Ecu(vehicle, "", role=lesser).station)


def test_a_new_far_message_is_blocked_until_plan_has_secured_it_though_its_route_came_first(tmp_path):
    near, far, path = tmp_path / "a.dbc", tmp_path / "b.dbc", tmp_path / "v" / "vehicle.toml"
    near.write_text(message())
    far.write_text(message("Lamp", sender="C", receivers="D"))
    cli("plan", near, far, "-o", path.parent)
    far.write_text(far.read_text() + message("Shown", 0x300, sender="Gateway", receivers="D"))
    way = (
        '[[routes]]\nfrom = "a"\nto = "b"\naction = "map"\nmessage = "Shown"\nsignals.Value = "Door.Value"\n'
    )
    path.write_text(path.read_text() + way)
    assert "Shown: it has joined the DBC" in cli("check", path, status=1).output
    assert cli_json("plan", near, far, "-o", path.parent)["secured"] == 3
