from collections import defaultdict
from html.parser import HTMLParser

import cantools
import pytest

from dbc.config.load import SAMPLE_TRUCK, load_vehicle
from dbc.frames import EXTENDED, Bits, parse_frame, worst_case_bits
from dbc.model import Bus
from dbc.planner import cpu
from dbc.planner.response_time import response_times
from dbc.planner.traffic import Stream, frame_seconds, load_percent, streams
from secoc_tools.simulation.world import World
from tests.support import cli, cli_json, message


def cyclic_dbc(folder, count, cycle_ms=10, name="bus"):
    text = "".join(message(f"M{n}", 0x100 + 2 * n, 8, f"E{n % 3}", "R") for n in range(count))
    (folder / f"{name}.dbc").write_text(f'{text}BA_DEF_DEF_ "GenMsgCycleTime" {cycle_ms};\n')
    return folder / f"{name}.dbc"


def rows(report):
    return [row for bus in report["buses"].values() for row in bus["messages"] if row["secured"]]


def test_the_truck_studys_figures():
    loads = [
        4 * Bits(171).seconds(500_000),
        Bits(56, 340).seconds(500_000),
        Bits(56, 340).seconds(500_000, 1_000_000),
    ]
    assert [round(load_percent(seconds, 0.01), 2) for seconds in loads] == [13.68, 7.92, 4.52]
    software, hsm = (
        load_percent(2 * p.microseconds("gcm", 512) / 1e6, 0.01) for p in (cpu.AURIX, cpu.AURIX_HSM)
    )
    assert round(hsm, 2) == 1.03
    assert round(software, 1) == 16.4
    assert round(cpu.offload_percent(software, hsm), 1) == 93.7


def test_frame_lengths():
    assert [worst_case_bits(can_id, 8, False) for can_id in (1, EXTENDED)] == [Bits(135), Bits(160)]
    # 22 bits up to the data, a stuff bit after each 4, the CRC field with its fixed ones, and 13 more
    assert sum(worst_case_bits(1, 64, True)) == (22 + 512) + 133 + (4 + 21 + 7) + 13
    assert worst_case_bits(1, 13, True) == worst_case_bits(1, 16, True) == Bits(34, 193)


def test_the_example_that_refuted_the_original_analysis():
    """Davis et al.: three frames of 1 ms. The second instance of C takes 3.5 ms, not the 3 of the first."""
    bus = Bus("b", "", "", {}, 125_000, None, {}, frozenset())
    traffic = [
        Stream(name, ((n, 7, False),), ms / 1000)
        for n, (name, ms) in enumerate(zip("ABC", (2.5, 3.5, 3.5), strict=True))
    ]
    assert response_times(bus, traffic) == pytest.approx([0.002, 0.003, 0.0035])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("which", ["truck", "busy"])
def test_no_simulated_message_is_later_than_its_bound(tmp_path, seed, which):
    if which == "busy":
        cli("plan", cyclic_dbc(tmp_path, 14), "-o", tmp_path, "--min-mac-bits", 24)
    world = World(load_vehicle((SAMPLE_TRUCK if which == "truck" else tmp_path) / "vehicle.toml"), seed)
    world.start()
    world.schedule.run(1.5)
    worst = defaultdict(float)
    for host in world.nodes.values():
        for secured, receiver in host.machine.receivers.items():

            def deliver(*arguments, onward=receiver.deliver, name=host.name, secured=secured):
                onward(*arguments)
                worst[secured] = max(worst[secured], world.schedule.now - world.observer.heard[name, secured])

            receiver.deliver = deliver
    for source in world.sources():  # all at once, the worst case, and then at any phase
        world.send(source)
    world.schedule.run(0.1)
    world.start_traffic()
    world.schedule.run(2.1 if which == "truck" else 0.3)
    for bus in world.vehicle.buses.values():
        bounds = dict(
            zip(bus.messages.values(), response_times(bus, streams(world.vehicle, bus)), strict=False)
        )
        assert all(0 < worst[m] <= bounds[m] + 1e-9 for m in bus.secured if not m.forwarded)


def test_tags_shrink_to_fit_but_never_below_the_floor(tmp_path):
    bits = []
    for count in (5, 14, 15):
        options = "--max-load", 72, "--min-mac-bits", 24, "--fresh"
        report = cli_json("plan", cyclic_dbc(tmp_path, count), "-o", tmp_path, *options)
        assert report["buses"]["bus"]["load_after_percent"] <= 72
        bits.append(sorted({row["mac_bits"] for row in rows(report)}))
    assert bits == [[56], [40, 48], [24, 32]]
    report = cli_json("plan", tmp_path / "bus.dbc", "-o", tmp_path, "--min-mac-bits", 48, status=1)
    assert {row["mac_bits"] for row in rows(report)} == {48}
    report = cli_json("plan", tmp_path / "bus.dbc", "-o", tmp_path, "--fresh", status=1)
    assert {row["mac_bits"] for row in rows(report)} == {56}


def test_what_does_not_fit_is_written_with_advice_that_works(tmp_path):
    dbc = cyclic_dbc(tmp_path, 20)
    with_fd, leaving_out = cli_json("plan", dbc, "-o", tmp_path, status=1)["advice"]
    assert "above max_load_percent" in cli("check", tmp_path, status=1).stdout
    for options in (with_fd.partition(": ")[2].split(), ["--except", leaving_out.partition(" for ")[2]]):
        cli("plan", dbc, "-o", tmp_path, "--fresh", status=1)
        cli("plan", dbc, "-o", tmp_path, *options)
        cli("plan", dbc, "-o", tmp_path, "--fresh", *options)


def test_a_deadline_that_security_would_break_fails(tmp_path):
    dbc = cyclic_dbc(tmp_path, 20, 100)
    dbc.write_text(dbc.read_text() + 'BA_ "GenMsgCycleTime" BO_ 294 7;\n')
    bus = cli_json("plan", dbc, "-o", tmp_path, status=1)["buses"]["bus"]
    assert (bus["late_before"], bus["late"]) == ([], ["M19"])
    assert bus["load_after_percent"] < 20


def test_selection_by_name_pattern_or_sender(tmp_path):
    options = ("--secure", "e0", "--secure", "M1?,M2", "--except", "M3")
    report = cli_json("plan", cyclic_dbc(tmp_path, 11), "-o", tmp_path, *options)
    assert [row["name"] for row in rows(report)] == ["M0", "M2", "M6", "M9", "M10"]
    assert (
        "matches no message"
        in cli("plan", tmp_path / "bus.dbc", "-o", tmp_path, "--except", "X", status=2).stderr
    )


def test_strength(tmp_path):
    (row,) = rows(cli_json("plan", cyclic_dbc(tmp_path, 1), "-o", tmp_path))
    assert row["rides_out_frames"] == 63
    assert row["forgers"] == ["KeyService", "R"]
    assert row["forgery_s"] == pytest.approx(2**56 / 8 * 135 / 500_000)


def test_shared_messages_become_routes(tmp_path):
    cli("plan", *sorted(SAMPLE_TRUCK.glob("*.dbc")), "-o", tmp_path)
    routes = {
        (r.source, r.target, r.action, r.pairs[0][0].name)
        for r in load_vehicle(tmp_path / "vehicle.toml").routes
    }
    assert ("chassis", "body", "resign", "VehicleSpeed") in routes
    assert len(routes) == 4


def test_a_logs_channels_are_mapped_to_several_dbcs(tmp_path):
    first, second = (cyclic_dbc(tmp_path, 1, name=name) for name in "ab")
    (log := tmp_path / "x.log").write_text("(1.0) can0 100#0000000000000000\n(3.0) can1 555#\n")
    assert "can0=FILE.dbc" in cli("plan", first, second, "--log", log, "-o", tmp_path, status=2).stderr
    cli("plan", f"can0={first}", f"can1={second}", "--log", log, "-o", tmp_path)
    a, b = load_vehicle(tmp_path).buses.values()
    assert a.channel == "can0"
    assert a.messages["M0"].cycle_ms == 2000
    assert b.other_traffic[0].id == 0x555


def test_hostile_names_stay_text_in_toml_html_and_dbc(tmp_path):
    name, comment = "<img/src=x>[red]'a.b'", "</td><script>alert(1)</script> $body"
    (tmp_path / "a b.dbc").write_text(
        message(name, sender="../<i>", receivers="#]") + f'CM_ BO_ 256 "{comment}\\" ;\n";'
    )
    assert name in cli("plan", tmp_path / "a b.dbc", "-o", tmp_path / "out").stdout
    assert load_vehicle(tmp_path / "out" / "vehicle.toml").secured[0].name == name
    page, tags, texts = HTMLParser(), [], []
    page.handle_starttag, page.handle_data = lambda tag, _: tags.append(tag), texts.append
    page.feed((tmp_path / "out" / "report.html").read_text())
    assert "img" not in tags
    assert tags.count("script") == 1
    assert name in texts
    assert any(comment in text for text in texts)
    assert (
        cantools.database.load_string(cli("export-dbc", tmp_path / "out").stdout).messages[0].frame_id == 256
    )
    cli("provision", tmp_path / "out")
    assert len(list((tmp_path / "out" / "keys").iterdir())) == 3


def test_lengths_seen_in_the_log_overrule_the_dbc(tmp_path):
    (tmp_path / "pt.dbc").write_text(message(length=8) + message("Varies", 0x200, 8))
    (log := tmp_path / "in.log").write_text(
        "(1.000000) can0 100#0102\n(2.000000) can0 200#01\n(3.000000) can0 200#010203\n"
    )
    cli("plan", tmp_path / "pt.dbc", "--log", log, "-o", tmp_path)
    cli("provision", tmp_path)
    secured = cli("protect", tmp_path, log, "-o", "-").stdout
    assert cli("verify", tmp_path, "-", "-o", "-", stdin=secured).stdout == log.read_text()


def test_a_measured_profile_feeds_the_planner(tmp_path):
    results = cli_json("bench", "--seconds", 0.001, "-o", tmp_path / "host.json")["results"]
    assert {row["bytes"] for row in results["pycryptodome"] if row["operation"] == "gcm"} >= {16, 1024}
    report = cli_json("check", SAMPLE_TRUCK, "--cpu", tmp_path / "host.json")
    measured = [name for name, origin in report["cpu_profiles"].items() if origin == "measured"]
    assert len(measured) == 2
    assert all(report["nodes"]["Brake"]["cpu_percent"][name] > 0 for name in measured)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("hyundai_2015_ccan", 113),
        ("toyota_new_mc_pt_generated", 58),
        ("vw_mqbevo", 136),
        ("toyota_secoc_pt", 16),
        ("ford_lincoln_base_pt", 331),
        ("tesla_Model3CAN", 148),
        ("New_Eagle_DBW_3.4", 36),
        ("j1939-demo", 2),
    ],
)
@pytest.mark.slow
def test_every_corpus_dbc_plans_checks_and_exports(corpus, tmp_path, name, count):
    # Security makes messages late on two buses, and one DBC gives no J1939 addresses.
    status = int(name in ("ford_lincoln_base_pt", "tesla_Model3CAN", "j1939-demo"))
    report = cli_json("plan", corpus / "dbc" / f"{name}.dbc", "-o", tmp_path, status=status)
    diagnostics = 39 * (name == "ford_lincoln_base_pt")
    assert (report["messages"], report["secured"]) == (count, count - diagnostics)
    cli("check", tmp_path, status=status)
    assert any("already draw" in remark for remark in report["remarks"]) == (name == "toyota_secoc_pt")
    assert (
        len(cantools.database.load_string(cli("export-dbc", tmp_path).stdout, strict=False).messages) > count
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--fd",)])
def test_predicted_load_is_that_of_the_protected_drive(corpus, tmp_path, options):
    log = corpus / "logs" / "rav4-powertrain-60s.log"
    report = cli_json(
        "plan", corpus / "dbc" / "toyota_new_mc_pt_generated.dbc", "--log", log, "-o", tmp_path, *options
    )
    cli("provision", tmp_path)
    (bus,) = load_vehicle(tmp_path / "vehicle.toml").buses.values()
    frames = (
        parse_frame(line.split()[2]) for line in cli("protect", tmp_path, log, "-o", "-").stdout.splitlines()
    )
    counted = load_percent(sum(frame_seconds(bus, i, len(data), flags) for i, data, flags in frames), 60)
    assert report["buses"][bus.name]["load_after_percent"] == pytest.approx(counted, rel=0.02)
