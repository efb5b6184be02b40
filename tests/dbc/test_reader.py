from pathlib import Path

import cantools
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbc.config.load import SAMPLE_TRUCK
from dbc.database import Location
from dbc.errors import InputError, VehicleError
from dbc.formats.databases import read_database
from dbc.formats.reader import parse_dbc
from dbc.frames import EXTENDED
from tests.support import message

CLEAN = message() + 'VAL_ 256 Value 0 "Zu" 1 "Geöffnet";\nCM_ BO_ 256 "Tür";\n'
DEFINITIONS = 'BA_DEF_ BO_ "SC_Message" ENUM "No","Yes";\nBA_DEF_ BO_ "SCP_DataID" INT 0 65535;\n'


def parse(text):
    return parse_dbc(Path("x.dbc"), text)


def meaning(database):
    return [
        (m.name, m.id, m.length, m.senders, m.receivers, m.signals, m.comment)
        for m in database.messages.values()
    ]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", " \n\n"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace("BO_", "bo_").replace("SG_", "sg_"),
        CLEAN.replace("256", "0x100").replace("Door:", "Door :"),
        CLEAN.replace(";\n", "; ").strip(),
        "// made by hand\n" + CLEAN,
    ],
)
def test_files_as_people_save_them(tmp_path, saved):
    (tmp_path / "x.dbc").write_bytes(saved.encode())
    assert meaning(read_database(Location(tmp_path / "x.dbc"))) == meaning(parse(CLEAN))


@pytest.mark.parametrize(
    ("slip", "kind"),
    [
        ('CM_ BO_ 256 "no semicolon"', "semicolon"),
        ('CM_ BO_ 256 "never closed;', "left_out"),
        ('CM_ 256 Value "no kind";', "left_out"),
        ('CM_ SG_ 256 Value "a "quoted" word";', "left_out"),
        ('VAL_ 256 Nothing 0 "x";', "left_out"),
        ('VAL_ 999 Value 0 "x";', "left_out"),
        ('VAL_ 256 Value 0 "x" 1;', "left_out"),
        ('VAL_ 256 Value 0 "x"', "semicolon"),
        ('BA_ "GenMsgCycleTime" BO_ 256 soon;', "left_out"),
        ('BA_ "Colour" BO_ 999 1;', "left_out"),
        ("stray words", "left_out"),
        (' SG_ 2ND : 8|1@1+ (1,0) [0|1] "" B', "name"),
        (' SG_ Half : 8|1@1+ (.5,0) [0|1] "" B', "number"),
        (' SG_ Lonely : 8|1@1+ (1,0) [0|1] ""', "signal"),
        (' SG_ Beyond : 60|8@1+ (1,0) [0|1] "" B', "signal"),
        ("BO_ 3221225472 VECTOR__INDEPENDENT_SIG_MSG: 0 Vector__XXX", "placeholder"),
    ],
)
def test_a_slip_is_repaired_with_its_line_and_costs_no_message(slip, kind):
    database = parse(f"{message()}{slip}\n{message('Next', 0x200)}" + 'CM_ BO_ 512 "fine";\n')
    assert [(r.line, r.kind) for r in database.repairs] == [(3, kind)]
    assert list(database.messages) == ["Door", "Next"]
    assert database.messages["Next"].comment == "fine"
    assert database.messages["Door"].decode(b"\7\0\0\0")["Value"] == 7


def test_ids_names_and_nodes():
    text = (
        message("A", 0x100, 12, "XXX", "Vector__XXX")
        + message("A", EXTENDED | 0x100)
        + message("2017_5", 0x12345)
    )
    database = parse(text + 'BA_ "GenMsgCycleTime" BO_ 74565 20;\n' + message("Old", 5) + message("New", 5))
    found = {m.name: (m.id, m.fd, m.senders, m.receivers, m.cycle_ms) for m in database.messages.values()}
    assert found == {
        "A": (0x100, True, (), (), None),
        "A_00000100": (EXTENDED | 0x100, False, ("A",), ("B",), None),
        "2017_5": (EXTENDED | 0x12345, False, ("A",), ("B",), 20),
        "New": (5, False, ("A",), ("B",), None),
    }
    assert [r.kind for r in database.repairs] == ["name", "extended_id", "name", "duplicate_id"]


def test_a_comment_may_span_lines_and_quote_a_message():
    database = parse(message() + 'CM_ BO_ 256 "see\nBO_ 1 Other: 8 A\nfor more";\n')
    assert list(database.messages) == ["Door"]
    assert database.repairs == ()


@pytest.mark.parametrize(
    "lines",
    [
        'BA_ "SC_Message" BO_ 256 1;\nBA_ "SCP_DataID" BO_ 256 7;',
        'BA_ "sc_message" BO_ 256 "yes";\nBA_ "SCP_DATAID" BO_ 256 7',
        'BA_DEF_DEF_ "SC_Message" "Yes";\nBA_DEF_DEF_ "SCP_DataId" 7;',
    ],
)
def test_security_attributes_in_any_spelling(lines):
    security = parse(message() + DEFINITIONS + lines).messages["Door"].security
    assert security == {"secured": True, "carrier": "inline", "data_id": 7}


def test_only_nodes_that_verify_are_receivers():
    lines = 'BA_ "SC_Message" BO_ 256 1;\nBA_REL_ "SC_Verification" BU_SG_REL_ C SG_ 256 Value 1;'
    assert parse(message(receivers="B,C") + lines).messages["Door"].receivers == ("C",)


@pytest.mark.parametrize(
    "line",
    [
        'BA_ "SC_Message" BO_ 257 1;',
        'BA_ "SC_Message" BO_ 256;',
        'BA_ "SC_Message" BO_ 256 2;',
        'BA_ "SC_Message" 1;',
        'BA_ "SC_Mesage" BO_ 256 1;',
        "BA_ SC_Message BO_ 256 1;",
        'BA_ "SCP_DataID" BO_ 256 70000;',
        'BA_ "SC_Message" BO_ 256 1; BA_ "SC_Message" BO_ 256 0;',
        "BO_ Broken: 8 A",
        "x BO_ 5 Hidden: 8 A",
    ],
)
def test_what_would_lose_a_message_or_its_security_is_an_error(line):
    with pytest.raises(VehicleError, match=r"^x\.dbc:5: "):
        parse(message() + DEFINITIONS + line)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\0\1", "binary"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (b"hello", "no message"),
        (b" " * (17 << 20), "limit"),
    ],
    ids=range(5),
)
def test_unusable_files_are_named(tmp_path, content, cause):
    (tmp_path / "x.dbc").write_bytes(content)
    with pytest.raises(InputError, match=f"x.dbc: .*{cause}"):
        read_database(Location(tmp_path / "x.dbc"))


def test_too_many_arxml_tags(tmp_path):
    (tmp_path / "x.arxml").write_text("<a/>" * 3_000_001)
    with pytest.raises(InputError, match="3,000,000 tags"):
        read_database(Location(tmp_path / "x.arxml"))


def test_too_many_messages():
    with pytest.raises(InputError, match="10,000 messages"):
        parse("".join(f"BO_ {EXTENDED | n} M{n}: 8 A\n" for n in range(10_001)))


def test_signals_encode_by_value_or_label_and_must_fit():
    door = parse(CLEAN).messages["Door"]
    assert door.encode({"Value": "Geöffnet"}) == b"\1\0\0\0"
    assert door.encode({}) == bytes(4)
    for values, cause in (
        ({"Valeu": 1}, "did you mean 'Value'"),
        ({"Value": 256}, "8 bits"),
        ({"Value": "Auf"}, "no value"),
    ):
        with pytest.raises(InputError, match=cause):
            door.encode(values)


@given(st.data())
def test_mangled_text_gives_a_database_or_a_message(data):
    text = (SAMPLE_TRUCK / "trailer.dbc").read_text()
    for _ in range(3):
        at = data.draw(st.integers(0, len(text)))
        text = (
            text[:at]
            + data.draw(st.text('"\\;:\n 0.-_eBO', max_size=3))
            + text[at + data.draw(st.integers(0, 9)) :]
        )
    try:
        assert all(m.decode(bytes(8)) is not None for m in parse(text).messages.values())
    except InputError as error:
        assert str(error).startswith("x.dbc")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["hyundai_2015_ccan", "tesla_Model3CAN", "New_Eagle_DBW_3.4", "ford_lincoln_base_pt"]
)
def test_we_read_what_cantools_reads(corpus, name):
    path = corpus / "dbc" / f"{name}.dbc"
    ours, compared = read_database(Location(path)).messages, 0
    for theirs in cantools.database.load_file(path, strict=False).messages:
        mine, data = ours[theirs.name], bytes(1) + bytes(range(101, 100 + theirs.length))
        assert mine.id & ~EXTENDED == theirs.frame_id
        assert mine.length == theirs.length
        assert mine.cycle_ms == theirs.cycle_time
        assert list(mine.senders) == [node for node in theirs.senders if node != "Vector__XXX"]
        assert set(mine.receivers) == theirs.receivers - {"Vector__XXX", "XXX"}
        try:
            expected = theirs.decode(data)
        except (cantools.database.DecodeError, ValueError):
            continue
        compared += 1
        decoded = mine.decode(data)
        if any(
            signal.is_multiplexer and len(signal.name) > 32 for signal in theirs.signals
        ):  # cantools loses the signals behind a selector that has a long name
            assert expected.items() <= decoded.items()
        else:
            assert decoded == expected
    assert compared > 0.9 * len(ours)
