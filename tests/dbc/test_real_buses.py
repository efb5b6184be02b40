"""The plan is about the user's real bus, and an export keeps what the source had."""

import can
import cantools
import pytest

from dbc.config.load import load_vehicle
from tests.support import QUIET, ROOT, arrives, cli, cli_json, frame, message, write_vehicle

CYCLIC = message() + 'BA_ "GenMsgCycleTime" BO_ 256 100;\n'


@pytest.fixture
def plan(tmp_path):
    def run(dbc, *options, name="pt.dbc"):
        (tmp_path / name).write_bytes(dbc if isinstance(dbc, bytes) else dbc.encode())
        report = cli_json("plan", tmp_path / name, "-o", tmp_path, "--fresh", *options)
        return next(iter(load_vehicle(tmp_path).buses.values())), report

    return run


@pytest.mark.parametrize(
    ("text", "options", "rates"),
    [
        ("", (), (500_000, None)),
        ('BA_DEF_DEF_ "Baudrate" 250000;', (), (250_000, None)),
        ('BA_DEF_DEF_ "Baudrate" 250000;\nBA_ "baudrate" 125;', (), (125_000, None)),
        ("BS_: 250 : 12,34", (), (250_000, None)),
        ('BA_ "Baudrate" 0;', (), (500_000, None)),
        ('BA_ "Baudrate" 125000;', ("--bitrate", 1_000_000), (1_000_000, None)),
        ('BA_ "BaudrateCANFD" 5000000;', (), (500_000, None)),
        ('BA_ "BusType" "CAN FD";\nBA_ "BaudrateCANFD" 5000000;', (), (500_000, 5_000_000)),
        (message("Long", 0x200, 16), (), (500_000, None)),
        (message("Long", 0x200, 16) + message("Odd", 0x300, 39), (), (500_000, None)),
        (message("Long", 0x200, 16) + message("Longer", 0x300, 64), (), (500_000, 2_000_000)),
    ],
)
def test_bit_rates(plan, text, options, rates):
    bus, _ = plan(CYCLIC + text + "\n", *options)
    assert (bus.bitrate, bus.data_bitrate) == rates


@pytest.mark.parametrize(
    ("format", "keys", "rate"), [(2, "", 125_000), (1, "", 500_000), (2, "bitrate = 250_000", 250_000)]
)
def test_check_says_where_the_file_and_the_dbc_differ(tmp_path, format, keys, rate):
    report = cli_json(
        "check", write_vehicle(tmp_path, keys, CYCLIC + 'BA_ "Baudrate" 125000;', format=format)
    )
    assert report["buses"]["pt"]["bitrate"] == rate
    assert any("says 125,000" in problem["text"] for problem in report["problems"]) == (rate != 125_000)


def test_an_arxml_file_gives_its_rate(plan):
    text = (ROOT / "tests" / "cases" / "arxml-several-clusters" / "car.arxml").read_text()
    bus, _ = plan(text.replace("500000", "250000", 1), name="car.arxml")
    assert bus.bitrate == 250_000


SERVICES = {
    "Anything": 0x7DF,
    "Diag_To_Brake": 0x730,
    "Body": 0x98DA_10F1,
    "Marked": 0x620,
}
BY_NAME = {
    "TesterPhysicalReq": 0x600,
    "STEER_TORQUE_NM": 0x500,
    "ABS_NetworkMgmt": 0x501,
    "CCP_Status": 0x610,
}
ORDINARY = {"Diagnose_01": 0x300, "Torque_Nm": 0x310, "Clock": 0x740, "Enmity": 0x320, "NMEA_Position": 0x330}
MANY = (
    "".join(message(name, can_id) for name, can_id in (SERVICES | BY_NAME | ORDINARY).items())
    + 'BA_ "NmAsrMessage" BO_ 1568 1;\n'
)


def test_diagnostics_network_management_and_xcp_stay_unsecured_and_it_says_so(plan):
    bus, report = plan(MANY)
    assert [message.name for message in bus.secured] == [*BY_NAME, *ORDINARY]
    assert all(any(name in remark for remark in report["remarks"]) for name in SERVICES)
    candidates = [remark.partition("--except ")[2] for remark in report["remarks"] if "--except" in remark]
    assert ",".join(candidates).split(",") == list(BY_NAME)
    assert [m.name for m in plan(MANY, "--secure", "A", "--secure", "Mark*")[0].secured] == [
        "Marked",
        *BY_NAME,
        *ORDINARY,
    ]


@pytest.mark.slow
def test_diagnostics_pass_a_proxy_both_ways_but_no_secured_id_does(plan, tmp_path, open_bus, spawn):
    plan(message("Clock", 0x740, 8) + message("Anything", 0x7E8, 8, sender="A"), "--static")
    cli("provision", tmp_path)
    spawn("proxy", tmp_path, "--node", "B", "--plain", "inner", *QUIET)
    outside, inside = open_bus("pt"), open_bus("inner")
    assert arrives(outside, inside, frame(0x7DF, b"ask"))
    assert arrives(outside, inside, frame(0x18DB33F1, b"ask"))
    inside.send(frame(0x740, b"forged.."))
    inside.send(frame(0x741, b"forged.."))
    inside.send(frame(0x7E8, b"answer.."))
    inside.send(frame(0x18DAF110, b"answer"))
    assert [outside.recv(5).arbitration_id for _ in range(2)] == [0x7E8, 0x18DAF110]
    assert not outside.recv(0.1)


def test_with_no_rates_nothing_is_said_to_fit_or_to_cost_nothing(plan, tmp_path):
    _, report = plan(message())
    page = (tmp_path / "report.html").read_text()
    assert not report["buses"]["pt"]["load_known"]
    assert "load of pt is unknown" in page
    assert 'class="good"' not in page
    assert "0.00" not in page.partition("CPU load by processor")[2]
    plan(CYCLIC)
    assert 'class="good"' in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("brs", [True, False])
def test_a_frame_goes_out_as_it_was_planned(plan, tmp_path, open_bus, brs):
    marks = f'BA_DEF_DEF_ "VFrameFormat" "StandardCAN_FD";\nBA_DEF_DEF_ "CANFD_BRS" "{brs:d}";\n'
    plan(message() + message("Plain", 0x200) + marks, "--static", "--except", "Plain")
    cli("provision", tmp_path)
    wire, sender = open_bus("pt"), open_bus("pt", tmp_path, "A")
    for can_id, fd in ((0x100, True), (0x100, False), (0x200, True)):
        sender.send(can.Message(0, can_id, False, data=b"data", is_fd=fd, bitrate_switch=fd and not brs))
        got = wire.recv(5)
        assert got.arbitration_id == can_id
        assert got.is_fd
        assert got.bitrate_switch == brs


SOURCE = """BU_: A B C
VAL_TABLE_ OnOff 1 "on" 0 "off" ;
BO_ 256 Door: 4 A
 SG_ Heat : 0|8@1+ (1,0) [0|255] "°C" B
 SG_ Short : 8|8@1+ (1,0) [0|255] "" C
CM_ "The bus";
CM_ BU_ A "A node";
CM_ BO_ 256 "Two
lines, \\"quoted\\", C:\\\\dir";
CM_ SG_ 256 Short "Of a signal";
BA_DEF_ "Maker" STRING ;
BA_DEF_ BU_ "Layer" INT 0 9;
BA_DEF_ BO_ "GenMsgSendType" ENUM "Cyclic","Event";
BA_DEF_ SG_ "GenSigStartValue" INT 0 255;
BA_DEF_ SG_ "SystemSignalLongSymbol" STRING ;
BA_DEF_REL_ BU_SG_REL_ "GenSigTimeoutTime" INT 0 999;
BA_DEF_DEF_ "GenMsgSendType" "Cyclic";
BA_DEF_DEF_REL_ "GenSigTimeoutTime" 0;
BA_ "Maker" "Müller";
BA_ "Layer" BU_ A 3;
BA_ "GenMsgSendType" BO_ 256 1;
BA_ "GenSigStartValue" SG_ 256 Short 7;
BA_ "SystemSignalLongSymbol" SG_ 256 Short "ShortNoLonger";
BA_REL_ "GenSigTimeoutTime" BU_SG_REL_ B SG_ 256 Heat 50;
SIG_GROUP_ 256 Both 1 : Heat Short;
"""


def described(database):
    """All that cantools reads of a DBC besides bits, and besides what securing changes."""

    def values(owner):
        attributes = owner.dbc.attributes if owner.dbc else {}
        ours = (
            "VFrameFormat",
            "GenMsgCycleTime",
            "CANFD_BRS",
            "SC_Message",
            "SCP_",
            "SecOC_",
            "System",
            "Baudrate",
        )
        return {name: each.value for name, each in attributes.items() if not name.startswith(ours)}

    facts = {("bus", *item) for item in values(database).items()}
    facts |= {(node.name, node.comment, *values(node).items()) for node in database.nodes}
    for each in database.messages:
        comment = (each.comment or "").partition("Secured: ")[0].strip()
        facts.add((each.name, comment, *sorted(values(each).items())))
        facts |= {(each.name, group.name, *group.signal_names) for group in each.signal_groups or ()}
        for s in each.signals:
            labels = sorted((n, str(text)) for n, text in (s.choices or {}).items())
            facts.add(
                (
                    each.name,
                    s.name,
                    s.comment or None,
                    s.unit,
                    s.raw_initial,
                    *labels,
                    *sorted(values(s).items()),
                )
            )
    return facts


@pytest.mark.parametrize(
    ("saved_as", "options"), [("cp1252", ()), ("cp1252", ("--encoding", "Windows-1252")), ("utf-8", ())]
)
def test_an_export_keeps_all_that_the_source_had(plan, tmp_path, saved_as, options):
    plan(SOURCE.encode(saved_as), *options)
    exported = cli("export-dbc", tmp_path).stdout_bytes.decode("cp1252")
    source, ours = (cantools.database.load_string(text, "dbc") for text in (SOURCE, exported))
    assert described(source) <= described(ours)
    assert ours.get_message_by_name("Door").get_signal_by_name("Heat").receivers == ["B"]
    assert all(line in exported for line in SOURCE.splitlines() if line.startswith(("BA_REL_", 'CM_ "')))
    assert 'VAL_TABLE_ OnOff 1 "on" 0 "off"' in exported


@pytest.mark.parametrize(
    ("saved_as", "options"), [("utf-8", ()), ("euc-kr", ()), ("euc-kr", ("--encoding", "euc-kr"))]
)
def test_text_beyond_windows_1252_goes_back_out_as_it_came(plan, tmp_path, saved_as, options):
    comment = 'CM_ SG_ 256 Value "문 열림";'.encode(saved_as)
    plan(message().encode() + comment + b"\n" + comment.replace(b"SG_ 256 Value", b"BO_ 256"), *options)
    assert comment in cli("export-dbc", tmp_path).stdout_bytes


@pytest.mark.parametrize("name", ["klingon", "hex", "utf-16"])
def test_an_encoding_that_does_not_fit_is_named(tmp_path, name):
    path = write_vehicle(tmp_path, f'encoding = "{name}"')
    assert name in cli("check", path, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["ford_lincoln_base_pt", "hyundai_2015_ccan", "tesla_Model3CAN", "New_Eagle_DBW_3.4", "j1939-demo"],
)
def test_so_does_an_export_of_the_corpus(corpus, tmp_path, name):
    cli("plan", dbc := corpus / "dbc" / f"{name}.dbc", "-o", tmp_path, status=None)
    cli("export-dbc", tmp_path, "-o", tmp_path / "x.dbc")
    source = described(cantools.database.load_file(dbc, encoding="utf-8", strict=False))
    text = (tmp_path / "x.dbc").read_bytes()
    ours = described(
        cantools.database.load_string(
            text.decode("utf-8" if b"\xe2\x80" in text else "cp1252"), "dbc", strict=False
        )
    )
    segmented = {
        m.name for m in load_vehicle(tmp_path).secured if m.carrier == "isotp"
    }  # these have no signals
    repaired = " ".join(repair.text for repair in load_vehicle(tmp_path).repairs)
    lost = {fact for fact in source - ours if fact[0] not in segmented | {"XXX", "Vector__XXX"}}
    assert {fact for fact in lost if f"{fact[1]} reaches past" not in repaired} == set()


LOOSE = {
    'BA_DEF_ "P" STRING;\nBA_DEF_DEF_ "P" "C:\\dir\\";\nBA_DEF_ ";BO_ 9 Evil: 8 A //" INT 0 1;': 'BA_DEF_DEF_ "P" "C:\\dir\\ ";',
    'BA_DEF_ "P" STRING;\nBA_ "P" "a \\"b\\"";': 'BA_ "P" "a \\"b\\"";',
    'ba_ "P" CAN\nba_def_ "P" string': 'BA_ "P" "CAN";',
    'BA_DEF_ BO_ "E" ENUM "a","b";\nBA_ "E" BO_ 256 "b";': 'BA_ "E" BO_ 256 1;',
    'BA_DEF_ BO_ "E" ENUM "a","b";\nBA_DEF_DEF_ "E" 1;\nBA_ "E" BO_ 256 7;': 'BA_DEF_DEF_ "E" "b";',
    'BA_DEF_ BO_ "H" HEX 0 0xFF;\nBA_DEF_DEF_ "H" "";\nBA_ "H" BO_ 256 0x10;': 'BA_ "H" BO_ 256 16;',
    'VAL_TABLE_ T 1 "on" 0 // a note': 'VAL_TABLE_ T 1 "on" ;',
    'EV_ Short: 0;\nEV_ Whole: 0 [0|1] "" 0 1 DUMMY_NODE_VECTOR0 Vector__XXX;': "EV_ Whole: 0",
}


@pytest.mark.parametrize(("text", "exported"), LOOSE.items(), ids=range(len(LOOSE)))
def test_loose_statements_are_exported_strictly_and_text_stays_text(tmp_path, text, exported):
    result = cli("export-dbc", write_vehicle(tmp_path, dbc=f"{message()}{text}\n")).stdout
    assert exported in result
    assert [each.name for each in cantools.database.load_string(result, "dbc").messages] == ["Door"]
