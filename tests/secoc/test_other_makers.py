"""ECUs that are not ours: their MAC inputs, their receivers, and frames that overtake each other."""

from itertools import permutations
from types import SimpleNamespace

import pytest
from Crypto.Cipher import AES
from Crypto.Hash import CMAC

from dbc.config.load import load_vehicle
from dbc.errors import InputError, VehicleError
from dbc.message import SESSION_COUNTERS
from secoc.core.freshness.periods import PeriodCounter
from secoc.core.freshness.single_counter import SingleCounter
from tests.ecu import Disk, Ecu
from tests.protocol.bench import Bench
from tests.support import STATIC, cli, message, write_vehicle

KEY = b"k".ljust(16)
DOOR = 'carrier = "append"\n[buses.pt.messages.Door]\n'


@pytest.fixture
def vehicle(tmp_path):
    return lambda keys="data_id = 1", dbc=None: load_vehicle(
        write_vehicle(tmp_path, STATIC + DOOR + keys, dbc)
    )


def cmac(text):
    return CMAC.new(KEY, bytes.fromhex(text), ciphermod=AES).digest()


ONE = "0000000000000001"
DIALECTS = {
    "data_id_bytes = 0": cmac(f"64617461 {ONE}")[:3],
    "data_id_bytes = 1": cmac(f"07 64617461 {ONE}")[:3],
    "data_id_bytes = 4": cmac(f"00000107 64617461 {ONE}")[:3],
    'data_id_byte_order = "little"': cmac(f"0701 64617461 {ONE}")[:3],
    'freshness_byte_order = "little"': cmac("0107 64617461 0100000000000000")[:3],
    'mac_truncation = "low"': cmac(f"0107 64617461 {ONE}")[-3:],
    'freshness_align = "right"': cmac("0107 64617461 000000000001")[:3],
}


@pytest.mark.parametrize(("setting", "mac"), DIALECTS.items(), ids=list(DIALECTS))
def test_what_explain_diagnoses_a_setting_adopts(vehicle, tmp_path, setting, mac):
    keys = "data_id = 0x107\n" + "freshness_full_bits = 46\n" * ("align" in setting)
    (tmp_path / "k").write_text(KEY.hex())
    frame = b"data\x01" + mac
    said = cli(
        "explain", vehicle(keys).path, f"100#{frame.hex()}", "--key", f"k={tmp_path}/k", status=1
    ).stdout
    assert setting in said
    adopted = vehicle(keys + setting)
    assert Ecu(adopted, "A").send() == [(0x100, frame, 0)]
    assert Ecu(adopted, "B").hear((0x100, frame, 0)) == [b"data"]


def test_settings_that_would_let_one_frame_pass_for_another_are_refused(vehicle, tmp_path):
    two = message() + message("Lock", 0x200)
    with pytest.raises(VehicleError, match="a key of its own"):
        vehicle("data_id_bytes = 0\n[buses.pt.messages.Lock]\ndata_id_bytes = 0", two)
    with pytest.raises(VehicleError, match="under the same key"):
        vehicle(
            'data_id = 0x102\n[buses.pt.messages.Lock]\ndata_id = 0x201\ndata_id_byte_order = "little"', two
        )
    with pytest.raises(VehicleError, match="only a static key"):
        load_vehicle(write_vehicle(tmp_path, "messages.Door.data_id_bytes = 0", top='key_service.node = "S"'))
    with pytest.raises(VehicleError, match="of another width"):
        vehicle("data_id = 1\ndata_id_bytes = 1\n[buses.pt.messages.Lock]\ndata_id = 0x102", two)


FORMS = [
    "",
    'freshness_align = "right"',
    'freshness_byte_order = "little"',
    'freshness_align = "right"\nfreshness_byte_order = "little"',
    "data_id_bytes = 0",
]


@pytest.mark.parametrize(("before", "after"), list(permutations(FORMS, 2)))
def test_a_dialect_can_be_changed_only_until_a_frame_has_been_accepted(vehicle, before, after):
    old, new = (vehicle(f"data_id = 1\nfreshness_full_bits = 46\n{keys}") for keys in (before, after))
    disk, other_key = Disk(), Disk()
    Ecu(new, "B", disk).station.close()
    for each in (disk, other_key):
        assert Ecu(old, "B", each).hear(*Ecu(old, "A").send())
    with pytest.raises(InputError, match="old frames could pass"):
        Ecu(new, "B", disk)
    assert Ecu(new, "B", other_key, keys={"k": "new"}).hear(*Ecu(new, "A", keys={"k": "new"}).send())
    assert Ecu(old, "B", disk).hear(*Ecu(old, "A").send()) == []


class PlainReceiver:
    """As AUTOSAR describes it: the next value that ends in the bits sent, and no search."""

    def __init__(self, data_id):
        self.data_id, self.last = data_id, 0

    def accepts(self, frame):
        data = frame[1]
        value = self.last + 1 + (data[4] - self.last - 1) % 256
        good = cmac(f"{self.data_id:04x}{data[:4].hex()}{value:016x}")[:3] == data[5:]
        self.last = value if good else self.last
        return good


def test_a_receiver_that_never_searches_follows_every_power_cut(vehicle):
    both = vehicle("data_id = 1\n[buses.pt.messages.Rare]\ndata_id = 2", message() + message("Rare", 0x200))
    disk, door, rare = Disk(), PlainReceiver(1), PlainReceiver(2)
    for life, frames in enumerate([1, 300, 1, 1, 128, 129, 5, 1500]):
        sender = Ecu(both, "A", disk)
        assert all(door.accepts(*sender.send()) for _ in range(frames))
        assert life % 7 or rare.accepts(*sender.send(name="Rare"))


@pytest.mark.parametrize(
    ("keys", "writes"), [("", 8), ("reserve_frames = 500", 3), ("freshness_bits = 16\nmac_bits = 16", 1)]
)
def test_what_that_costs_in_writes(vehicle, keys, writes):
    sender = Ecu(vehicle(f"data_id = 1\n{keys}"), "A")
    for _ in range(1024):
        sender.send()
    assert sender.disk.writes == writes


def test_an_overtaken_frame_has_its_own_reason_and_is_not_delivered(vehicle):
    sender, receiver = Ecu(vehicle(), "A"), Ecu(vehicle(), "B")
    frames = [sender.send()[0] for _ in range(40)]
    assert len(receiver.hear(frames[39], frames[38], frames[8], frames[7], frames[39])) == 1
    assert receiver.counts()["rejected"] == {"reordered": 2, "bad_mac": 1, "replay": 1}
    receiver.station.close()
    restarted = Ecu(vehicle(), "B", receiver.disk)
    assert restarted.hear(frames[38]) == []
    assert restarted.counts()["rejected"] == {"resync": 1}  # it cannot tell that its stop was orderly


@pytest.mark.parametrize("gap_s", [0.02, 1], ids=["in one period", "across periods"])
def test_so_it_is_under_session_keys(tmp_path, gap_s):
    b = Bench(tmp_path)
    b.send()
    b.deafen("B", [0x100])
    late = [frame for frame in b.send(seconds=gap_s) if frame[0] == 0x100]
    b.deafen("B", [])
    assert b.flows()
    assert not b.inject(late)
    assert next(row for row in b["B"].machine.counts() if row["message"] == "Door")["rejected"] == {
        "reordered": 1
    }


def value(period, counter):
    return period << 32 | counter << 2 | period % 4


@pytest.mark.parametrize(
    ("accepted", "floor", "late", "told"),
    [
        ([], 0, (3, 5), False),
        ([(5, 40)], 0, (5, 8), True),
        ([(5, 40)], 0, (5, 7), False),
        ([(5, 40)], 0, (5, 40), False),
        ([(5, 1)], 0, (4, 0), True),
        ([(5, 1)], 5, (4, 1), False),
        ([(4, 900), (5, 31)], 4, (4, 901), True),
        ([(4, 900), (5, 32)], 4, (4, 901), True),
        ([(4, 900), (5, 33)], 4, (4, 901), False),
    ],
)
def test_how_far_behind_an_overtaken_frame_is_looked_for(accepted, floor, late, told):
    counter = PeriodCounter(SimpleNamespace(period=5, floor=floor), SESSION_COUNTERS, 10)
    for each in accepted:
        counter.accept(value(*each))
    assert counter.overtaken(value(*late) % 1024) == [value(*late)] * told


def test_no_frame_has_overtaken_itself():
    counter = SingleCounter(0, 64, 4, lambda: None)
    counter.accept(5)
    assert counter.overtaken(4) == [4]
    assert counter.overtaken(5) == []
