"""What `plan` and `check` must not let through with their default settings."""

import re
import tomllib

import pytest

from dbc.config.load import load_vehicle
from tests.support import cli, cli_json, message, write_vehicle

SERVICE = 'key_service.node = "S"'
DOOR, LOCK = message(), message("Lock", 0x110, sender="B", receivers="C")


def rows(report):
    return [row for bus in report["buses"].values() for row in bus["messages"] if row["secured"]]


def shortest(report):
    return min(row["mac_bits"] for row in rows(report))


def findings(report):
    return [problem["text"] for problem in report["problems"] if problem["severity"] == "finding"]


def cyclic(can_id, ms):
    return f'BA_ "GenMsgCycleTime" BO_ {can_id} {ms};\n'


@pytest.fixture
def plan(tmp_path):
    def run(*dbcs, options=(), status=0):
        for name, text in zip("ab", dbcs, strict=False):
            (tmp_path / f"{name}.dbc").write_text(text)
        files = [tmp_path / f"{name}.dbc" for name in "ab"[: len(dbcs)]]
        return cli_json("plan", *files, "-o", tmp_path / "v", *options, status=status)

    run.file = tmp_path / "v" / "vehicle.toml"
    run.bus = lambda name="a": load_vehicle(run.file).buses[name]
    return run


class TestMacLengths:
    @pytest.mark.slow
    @pytest.mark.parametrize("name", ["ford_lincoln_base_pt", "tesla_Model3CAN"])
    def test_a_real_bus_gets_56_bits_and_does_not_fit_until_the_advice_is_taken(self, corpus, tmp_path, name):
        command = "plan", corpus / "dbc" / f"{name}.dbc", "-o", tmp_path
        report = cli_json(*command, status=1)
        assert shortest(report) == 56
        assert "because of security" in findings(report)[0]
        faster, fewer = report["advice"]
        for options in (faster.partition(": ")[2].split(), ["--except", fewer.partition(" for ")[2]]):
            (bus,) = cli_json(*command, "--fresh", *options)["buses"].values()
            assert set(bus["late"]) <= set(bus["late_before"])

    @pytest.mark.parametrize("options", [(), ("--static",), ("--fd",)])
    def test_messages_with_no_known_rate_get_them_too(self, plan, options):
        report = plan(DOOR + message("Long", 0x200, 8) + message("Short", 0x300, 1), options=options)
        assert min(row["mac_bits"] for row in rows(report)) >= 56

    @pytest.mark.parametrize(("format", "bits", "status"), [(2, [24, 48], 1), (3, [56, 56], 0)])
    def test_a_file_that_leaves_them_open_keeps_those_of_its_format(self, tmp_path, format, bits, status):
        toml = "messages.Door = {}\nmessages.Long = {}"
        path = write_vehicle(tmp_path, toml, DOOR + message("Long", 0x200, 8), SERVICE, format)
        assert [row["mac_bits"] for row in rows(cli_json("check", path, status=status))] == bits
        cli("provision", path)

    @pytest.mark.parametrize(
        "keys",
        [
            "",
            'carrier = "append", mac_bits = 24',
            'carrier = "inline", length_bytes = 1, mac_bits = 24, freshness_bits = 8',
            'carrier = "isotp", mac_bits = 32',
            "dynamic_length = true, mac_bits = 24",
            'mode = "observe"',
        ],
    )
    def test_plan_from_lengthens_a_short_one(self, tmp_path, keys):
        dbc = message(length=5 if "inline" in keys else 4)
        path = write_vehicle(tmp_path, f"messages.Door = {{ {keys} }}", dbc, SERVICE, 2)
        assert "min_mac_bits" in findings(cli_json("check", path, status=1))[0]
        report = cli_json("plan", tmp_path / "pt.dbc", "-o", tmp_path / "next", "--from", path)
        assert rows(report)[0]["mac_bits"] >= 56

    def test_a_bus_can_accept_fewer(self, plan):
        busy = "".join(message(f"M{n}", 0x200 + n) + cyclic(0x200 + n, 10) for n in range(22))
        assert shortest(plan(busy, options=["--min-mac-bits", 24])) == 24
        assert tomllib.loads(plan.file.read_text())["buses"]["a"]["min_mac_bits"] == 24
        assert shortest(plan(busy + LOCK)) == 24
        assert shortest(plan(busy + LOCK, options=["--min-mac-bits", 56], status=1)) == 56


def test_a_bus_that_is_late_anyway_does_not_excuse_what_security_makes_late(plan):
    hopeless = message("Hopeless", 0x700, 8) + cyclic(0x700, 1)
    busy = "".join(message(f"M{n}", 0x100 + 2 * n, 8) + cyclic(0x100 + 2 * n, 100) for n in range(12))
    report = plan(
        busy + message("Speed", 0x200, 8) + cyclic(0x200, 6) + hopeless,
        options=["--except", "Hope*"],
        status=1,
    )
    assert findings(report) == ["on a, 1 can miss their cycle time because of security: Speed"]
    assert any("--except" in line for line in report["advice"])


class TestRoutes:
    NEAR = 'BO_ 256 Speed: 4 Brake\n SG_ Kmh : 0|16@1+ (0.1,0) [0|300] "km/h" Gateway\n'
    FAR = NEAR.replace("Gateway", "Dash").replace("Brake", "Gateway")

    @pytest.mark.parametrize(
        ("old", "new"),
        [
            ("0|16", "16|16"),
            ("0|16", "0|12"),
            ("0.1,0", "1,0"),
            ("@1+", "@1-"),
            ("km/h", "mph"),
            ("Kmh", "Rpm"),
        ],
    )
    def test_a_message_with_other_signals_does_not_cross_whole(self, plan, old, new):
        report = plan(self.NEAR, self.FAR.replace(old, new))
        actions = [route.action for route in load_vehicle(plan.file).routes]
        assert actions == ["map"] * (new not in ("mph", "Rpm"))
        assert actions or any("Speed is not routed from a to b" in remark for remark in report["remarks"])
        route = '[[routes]]\nfrom = "a"\nto = "b"\nmessages = ["Speed"]\naction = "resign"\n'
        plan.file.write_text(plan.file.read_text().partition("[[routes]]")[0] + route)
        assert "b would misread" in findings(cli_json("check", plan.file, status=1))[0]

    @pytest.mark.parametrize(("old", "new"), [("[0|300]", "[0|250]"), ('"km/h"', '""'), ("Kmh", "KMH")])
    def test_one_that_reads_the_same_is_routed_and_announced(self, plan, old, new):
        report = plan(self.NEAR + ' SG_ More : 16|8@1+ (1,0) [0|1] "" Gateway\n', self.FAR.replace(old, new))
        assert "routes Speed from a to b (resign)" in report["remarks"]

    def test_a_pattern_does_not_get_round_it(self, plan):
        plan(
            self.NEAR + LOCK,
            self.FAR.replace("Speed", "Other").replace("Kmh", "Rpm"),
            options=["--secure", "Lock"],
        )
        route = '[[routes]]\nfrom = "a"\nto = "b"\nid = 0x100\naction = "pass"\n'
        plan.file.write_text(plan.file.read_text() + route)
        assert "b would misread Rpm" in findings(cli_json("check", plan.file, status=1))[0]


class TestInline:
    def check(self, tmp_path, signals, status):
        lines = "".join(f' SG_ {name} : {bits} (1,0) [0|1] "" B\n' for name, bits in signals.items())
        toml = 'messages.Door = { carrier = "inline", key = "k", data_id = 1 }'
        return findings(
            cli_json(
                "check", write_vehicle(tmp_path, toml, message(length=8) + lines, format=2), status=status
            )
        )

    @pytest.mark.parametrize(
        "signal",
        [{"Torque": "48|16@1+"}, {"Torque": "24|9@1+"}, {"Torque": "47|24@0+"}, {"AliveCounter": "56|4@1+"}],
    )
    def test_signals_under_the_trailer_fail(self, tmp_path, signal):
        assert f"overwrites {next(iter(signal))};" in self.check(tmp_path, signal, 1)[0]

    def test_the_trailers_own_do_not(self, tmp_path):
        assert (
            self.check(tmp_path, {"Door_Freshness": "39|8@0+", "DoorMAC": "40|24@1+", "Last": "31|1@1+"}, 0)
            == []
        )

    def test_nor_do_toyotas(self, corpus, tmp_path):
        toml = 'profile = "toyota"\nkey = "k"\nmessages = { STEERING_LKA = {}, PRE_COLLISION_2 = {} }'
        dbc = (corpus / "dbc" / "toyota_secoc_pt.dbc").read_text()
        cli("check", write_vehicle(tmp_path, toml, dbc, format=2))


@pytest.mark.parametrize(
    ("name", "can_id"), [("STEER_TORQUE_NM", 0x100), ("CCP_Status", 0x100), ("Diag_Resp", 0x7E8)]
)
def test_a_cyclic_message_is_secured_whatever_its_name(plan, name, can_id):
    report = plan(message(name, can_id) + cyclic(can_id, 10))
    assert [row["name"] for row in rows(report)] == [name]
    assert any(remark.endswith(f"--except {name}") for remark in report["remarks"])


@pytest.mark.parametrize("dbc", [message(receivers="Vector__XXX"), message(sender="Vector__XXX")])
def test_a_placeholder_will_do_only_on_a_bench(plan, dbc):
    plan(dbc)
    said = findings(plan(dbc, options=["--interface", "socketcan"], status=1))
    assert re.search("placeholder Unknown.* holds the key of Door", said[0])
    assert "keeps the time of a" in said[1]


class TestIdRanges:
    def own_ids(self, plan):
        return set(plan.bus().security_ids) - {each.id for each in plan.bus().messages.values()}

    @pytest.mark.parametrize("ranges", [["0x600-0x61F"], ["16-20", "0x6F0-0x6FF"], ["0x18FF0000-0x18FF00FF"]])
    @pytest.mark.parametrize("planned_before", [False, True])
    def test_every_id_of_ours_lies_in_them(self, plan, ranges, planned_before):
        if planned_before:
            plan(DOOR + LOCK)
        options = [part for each in ranges for part in ("--id-range", each)]
        plan(DOOR + LOCK, options=options)
        plan(DOOR + LOCK + message("Long", 0x120, 30, "C", "D"))
        bounds = [[int(number, 0) for number in each.split("-")] for each in ranges]
        assert len(self.own_ids(plan)) > 12
        assert all(
            any(low <= each & 0x1FFFFFFF <= high for low, high in bounds) for each in self.own_ids(plan)
        )

    @pytest.mark.parametrize(
        ("text", "cause"), [("0x600-0x602", "widen"), ("9-1", "must rise"), ("0x600", "two ids")]
    )
    def test_one_that_will_not_do_is_named(self, tmp_path, text, cause):
        (tmp_path / "a.dbc").write_text(DOOR)
        assert cause in cli("plan", tmp_path / "a.dbc", "-o", tmp_path, "--id-range", text, status=2).stderr


class TestPlanningIntoAVehicle:
    def data_ids(self, plan):
        return {each.name: each.layout.data_id for each in plan.bus().secured}

    def test_the_data_ids_stay(self, plan):
        plan(DOOR + LOCK)
        before = self.data_ids(plan)
        plan(message("First", 0x50) + DOOR + LOCK)
        assert before.items() < self.data_ids(plan).items()

    def test_a_second_time_changes_nothing(self, plan):
        plan(DOOR + LOCK, options=["--except", "Lock", "--fd"])
        text = plan.file.read_text()
        plan(DOOR + LOCK, options=["--except", "Lock", "--fd"])
        assert plan.file.read_text() == text

    def test_options_take_effect(self, plan):
        plan(DOOR + LOCK, options=["--except", "Door"])
        plan(
            DOOR + LOCK,
            options=["--fd", "--bitrate", 250_000, "--max-load", 50, "--secure", "Door", "--except", "Lock"],
        )
        bus = plan.bus()
        assert (bus.bitrate, bus.data_bitrate, bus.max_load_percent) == (250_000, 2_000_000, 50)
        assert [(each.name, each.carrier) for each in bus.secured] == [("Door", "append")]

    def test_secure_takes_no_protection_away(self, plan):
        plan(DOOR + LOCK)
        assert "stay secured" in plan(DOOR + LOCK, options=["--secure", "Door"])["remarks"][0]
        assert len(plan.bus().secured) == 2

    def test_a_route_follows_what_is_left_out(self, plan):
        dbcs = TestRoutes.NEAR + LOCK, TestRoutes.FAR
        plan(*dbcs)
        plan(*dbcs, options=["--except", "Speed"])
        assert [route.action for route in load_vehicle(plan.file).routes] == ["pass"]

    def test_a_log_gives_rates_and_strangers(self, plan, tmp_path):
        plan(DOOR + LOCK)
        companion = plan.bus().messages["Door"].companion_id
        lines = (f"({n / 50}) a 100#00000000\n({n / 50}) a {companion:03X}#00\n" for n in range(20))
        (tmp_path / "drive.log").write_text("".join(lines))
        plan(DOOR + LOCK, options=["--log", tmp_path / "drive.log"])
        assert plan.bus().messages["Door"].cycle_ms == 20
        assert companion not in plan.bus().security_ids

    def test_what_it_cannot_continue_names_fresh(self, plan, tmp_path):
        plan(DOOR)
        command = "plan", tmp_path / "a.dbc", "-o", plan.file.parent
        assert "--fresh" in cli(*command, "--static", status=2).stderr
        plan.file.write_text("format = ")
        assert "--fresh" in cli(*command, status=2).stderr
        cli(*command, "--fresh")
