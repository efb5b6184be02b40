"""A C node on the frames that EasyXMen, cantools and opendbc have made, both ways."""

import json
from collections import defaultdict
from itertools import repeat

import pytest

from dbc.frames import padded
from keymgmt.store import static_fingerprint
from tests.c.binding import CEvent, Result
from tests.c.flash import Flash
from tests.c.host import segments
from tests.support import message

pytestmark = pytest.mark.c


def is_long(row):
    return len(row.get("secured_pdu", "")) > 2 * 64


def settings_of(row):
    keys = {
        "profile": '"autosar-1"' if row["fv_bits"] else '"autosar-2"',
        "carrier": '"companion"' if "crypto_pdu" in row else '"isotp"' if is_long(row) else '"append"',
        "receivers": '["B", "C"]',  # so that nobody sends flow control
        "dynamic_length": "false",
        "data_id": row["data_id"],
        "mac_bits": row["mac_tx_bits"],
        "freshness_bits": row["fv_tx_bits"],
        "freshness_full_bits": row["fv_bits"],
        "header_bytes": row.get("header_bytes"),
        "area_offset_bytes": row.get("area_offset"),
        "area_length_bytes": row.get("area_length"),
        "link_position_bits": row.get("link_pos"),
        "link_bits": row.get("link_bits"),
    }
    return ", ".join(f"{name} = {value}" for name, value in keys.items() if value is not None)


def start_with(host, secrets, counters=()):
    for name, secret in secrets.items():
        host.hardware.keys.set_static(name, bytes.fromhex(secret))
    for name, counter, value in counters:
        host.hardware.counters.values[f"{static_fingerprint(host.hardware.keys.static(name))}/{counter}"] = (
            value
        )
    host.flash, host.delivered = Flash(None, 8192, 8192), []
    host.deliver = lambda secured, verified, can_id, data, flags: host.delivered.append(data)
    host.start()


@pytest.mark.parametrize("name", ["cantools-secoc.json", "easyxmen-secoc.json"])
def test_autosar_pdus(bench, corpus, name):
    rows = json.loads((corpus / "vectors" / name).read_text())["vectors"]
    dbc = "".join(message(f"M{n}", 0x100 + 2 * n, len(row["payload"]) // 2) for n, row in enumerate(rows))
    toml = "".join(f'messages.M{n} = {{ key = "k{n}", {settings_of(row)} }}\n' for n, row in enumerate(rows))
    b = bench("", toml=f"data_bitrate = 2_000_000\n{toml}", dbc=f"BU_: A B C\n{dbc}")
    counters = [
        (f"k{n}", f"{row['data_id']}/sent{suffix}", value)
        for n, row in enumerate(rows)
        for suffix, value in (("", int(row["freshness"], 16) - 1), ("_spare_bits", -row["fv_bits"] % 8))
        if row["fv_bits"]
    ]
    for host in (b["A"], b["B"]):
        start_with(host, {f"k{n}": row["key"] for n, row in enumerate(rows)}, counters)
    b.deafen("B", range(0x800))
    for number, row in enumerate(rows):
        secured, payload = b.wire.bus.messages[f"M{number}"], bytes.fromhex(row["payload"])
        parts = [row["secured_pdu"]] if "secured_pdu" in row else [row["authentic_pdu"], row["crypto_pdu"]]
        theirs = [bytes.fromhex(part).ljust(padded(len(part) // 2), b"\0") for part in parts]
        b["A"].send(secured, payload)
        ours, ids = [data for _, data, _ in b.wait(0.01)], secured.frame_ids
        if is_long(row):
            assert b"".join(data[1:] for data in ours)[1:].startswith(theirs[0])
            theirs, ids = segments(theirs[0]), repeat(secured.id)
        else:
            assert ours == theirs
        for can_id, data in zip(ids, theirs, strict=False):
            b["B"].run(b["B"].machine.receive, can_id, data, secured.flags)
        assert b["B"].delivered[number:] == [payload]
    assert len(rows) >= 45


class TestToyota:
    @pytest.fixture
    def scenarios(self, corpus):
        vectors, frames = json.loads((corpus / "vectors" / "toyota.json").read_text()), defaultdict(list)
        for frame in vectors["frames"]:
            frames[frame["scenario"]].append(frame)
        self.key, self.ids = vectors["key"], {frame["can_id"] for frame in vectors["frames"]} - {0xF}
        return frames

    def bus(self, bench, sync='sync.master = "M"'):
        dbc = "BU_: A B M\n" + "".join(message(f"M{can_id}", can_id, 8) for can_id in sorted(self.ids))
        return bench("", toml=f'profile = "toyota"\nkey = "k"\nsecured = true\n{sync}', dbc=dbc)

    def test_it_takes_every_frame_but_those_that_reuse_a_counter(self, bench, scenarios):
        refused = {}
        for name, frames in scenarios.items():
            host = self.bus(bench)["B"]
            start_with(host, {"k": self.key})
            for frame in frames:
                host.run(host.machine.receive, frame["can_id"], bytes.fromhex(frame["frame"]))
            data = [bytes.fromhex(frame["frame"]) for frame in frames if frame["kind"] == "data"]
            refused[name] = len(data) - len(host.delivered)
            assert host.delivered == data[: len(host.delivered)]
            assert not host.machine.count(CEvent.BAD_TIME_FRAME)
        assert refused == dict.fromkeys(scenarios, 0) | {"msg_counter_wrap": 4}

    @pytest.mark.parametrize(
        "name", ["spec_sender", "all_ids", "reset_carry_and_trip_wrap", "msg_counter_wrap"]
    )
    def test_it_makes_the_same_frames(self, bench, scenarios, name):
        b, frames = self.bus(bench), scenarios[name][:256]
        start_with(b["A"], {"k": self.key})
        for frame in frames:
            if frame["kind"] == "sync":
                b["A"].run(b["A"].machine.receive, 0xF, bytes.fromhex(frame["frame"]))
            else:
                b["A"].send(b.wire.bus.message_at(frame["can_id"]), bytes.fromhex(frame["payload"]))
                assert [data.hex() for _, data, _ in b.wait(0.001)] == [frame["frame"]]
        if name == "msg_counter_wrap":
            assert b["A"].machine.send_frame(frames[-1]["can_id"], bytes(4)) == Result.COUNTER_SPENT

    def test_as_the_master_it_makes_the_same_syncs(self, bench, scenarios):
        b = self.bus(bench, 'sync.master = "A"')
        start_with(b["A"], {"k": self.key})
        theirs = [frame["frame"] for frame in scenarios["spec_sender"] if frame["kind"] == "sync"]
        assert [data.hex() for _, data, _ in b.wait(len(theirs) - 0.5)] == theirs
