"""The rules that keep a frame from being misread: J1939 addresses, inline trailers and former ids."""

import pytest

from dbc.config.load import load_vehicle
from dbc.config.schema import BusTable, MessageTable
from dbc.frames import EXTENDED
from dbc.layout import Layout
from dbc.planner.former_ids import given_up
from dbc.trailer_signals import overwritten
from tests.support import message, write_vehicle

J1939 = 'BA_ "ProtocolType" "J1939";\n'


@pytest.fixture
def bus(tmp_path):
    return lambda toml, dbc=None: load_vehicle(
        write_vehicle(tmp_path, toml, dbc, 'key_service.node = "S"')
    ).buses["pt"]


class TestAddresses:
    def matched(self, bus, toml, *messages):
        """Each message's address, or None if its whole id is matched."""
        dbc = "".join(
            message(f"M{n}", EXTENDED | can_id, 8, sender) for n, (can_id, sender) in enumerate(messages)
        )
        return [each.id & 0xFF if each.by_pgn else None for each in bus(toml, dbc + J1939).messages.values()]

    @pytest.mark.parametrize(
        ("toml", "messages", "addresses"),
        [
            ("", [(0x18FEF0FD, "A"), (0x18FEF1FE, "A"), (0x18FEF221, "A")], [0xFD, 0xFD, 0x21]),
            ("", [(0x18FEF1FE, "A"), (0x18FEF021, "A")], [0x21, 0x21]),
            ("", [(0x18FEF021, "Vector__XXX"), (0x18FEF1FE, "Vector__XXX")], [0x21, 0xFE]),
            (
                "messages.M0 = { source_address = 5, secured = false }",
                [(0x18FEF021, "A"), (0x18FEF1FE, "A")],
                [5, 5],
            ),
            ('match = "id"', [(0x18FEF021, "A")], [None]),
            ("", [(0x18FEF021, "A"), (0x0CFEF021, "A")], [None, None]),
            ("", [(0x18FEF021, "A"), (0x18FEF022, "C"), (0x18FEF121, "A")], [0x21, 0x22, 0x21]),
            ("", [(0x18FEF021, "A"), (0x18FEF0FE, "A")], [None, None]),
        ],
    )
    def test_a_message_is_matched_by_its_pgn_from_its_senders_address(self, bus, toml, messages, addresses):
        assert self.matched(bus, toml, *messages) == addresses

    def test_a_standard_id_has_no_address(self, bus):
        door = bus("source_address = 5", message()).messages["Door"]
        assert (door.id, door.by_pgn) == (0x100, False)

    def test_off_j1939_an_id_says_nothing_of_an_address(self, bus):
        assert bus("", message(can_id=EXTENDED | 0x18FEF021)).addresses == {}


@pytest.mark.parametrize(
    ("name", "place", "is_overwritten"),
    [
        ("Speed", "8|16@1", False),
        ("Speed", "15|16@0", False),
        ("Speed", "7|9@0", True),
        ("Speed", "15|17@0", True),
        ("Speed", "8|17@1", True),
        ("Speed", "7|2@1", True),
        ("Speed", "64|8@1", False),  # it is in no frame
        ("Length", "7|8@0", False),
        ("Length", "24|8@1", True),
        ("FreshnessValue", "31|4@0", False),
        ("FreshnessValue", "31|5@0", True),
        ("AUTH_INFO", "27|36@0", False),
        ("AUTH_INFO", "28|4@0", True),
        ("AUTH_INFO", "27|37@0", True),
        ("SecOC_Data", "24|41@1", True),
        ("SecOC_Data", "24|40@1", False),
        ("SecOC_Data", "16|16@1", True),
    ],
)
def test_a_signal_outside_the_payload_must_be_what_is_really_there(bus, name, place, is_overwritten):
    dbc = f'BO_ 256 Door: 8 A\n SG_ {name} : {place}+ (1,0) [0|1] "" B\n'
    layout = Layout(1, 2, 36, 4, header_bytes=1)
    assert overwritten(bus("", dbc).messages["Door"].definition, layout) == [name] * is_overwritten


class TestFormerIds:
    PLAIN = "messages.Door.secured = false"

    def test_all_that_the_file_has_written_down_count_unless_they_are_still_in_use(self, bus):
        written = BusTable(
            dbc="pt.dbc",
            key_sync_id=1,
            key_ids={"A": (2, 3)},
            time_ids={"A": 0x10000},
            messages={"Door": MessageTable(companion_id=5), "Long": MessageTable(flow_control_id=0x100)},
        )
        assert given_up(written, None, bus("messages.Door.key = 'k'\nmessages.Door.data_id = 1")) == {
            1,
            2,
            3,
            5,
            EXTENDED | 0x10000,
        }

    @pytest.mark.parametrize(
        ("keys", "later_dbc", "is_given_up"),
        [
            ("", message(), False),
            ("", message(can_id=0x180), True),
            ("", message("Other"), True),
            ('carrier = "isotp"', message(), True),
            ("header_bytes = 1", message(), True),
            ('algorithm = "gcm"', message(), True),
        ],
    )
    def test_a_messages_own_id_counts_unless_its_old_frames_read_as_plain_ones(
        self, bus, keys, later_dbc, is_given_up
    ):
        before = bus(f"data_bitrate = 2_000_000\nmessages.Door = {{ {keys} }}")
        ids = given_up(None, before, bus("", later_dbc))
        assert (0x100 in ids, before.key_sync_id in ids) == (is_given_up, True)


@pytest.mark.parametrize(
    ("name", "declared"), [("B", ""), ("S", ""), ("Clock", "[nodes.Clock]"), ("Gone", None)]
)
def test_a_timekeeper_that_no_file_has_is_named(tmp_path, name, declared):
    toml, top = f'timekeepers = ["{name}"]\nmessages.Door = {{}}', f'key_service.node = "S"\n{declared or ""}'
    problems = load_vehicle(write_vehicle(tmp_path, toml, message("Door"), top)).problems
    assert any("no DBC has the timekeeper" in problem.text for problem in problems) == (declared is None)
