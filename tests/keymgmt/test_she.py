import json

import pytest

from dbc.errors import SecocError
from keymgmt import she
from keymgmt.she import Device, Flags, SlotContent
from tests.support import KEY, STATIC, cli, cli_json, write_vehicle

UID, NEW = (1).to_bytes(15), KEY[::-1]
PUBLISHED = {
    "m1": "00000000000000000000000000000141",
    "m2": "2b111e2d93f486566bcbba1d7f7a9797c94643b050fc5d4d7de14cff682203c3",
    "m3": "b9d745e5ace7d41860bc63c2b9f5bb46",
    "m4": "00000000000000000000000000000141b472e8d8727d70d57295e74849a27917",
    "m5": "820d8d95dc11b4668878160cb2a4e23e",
}
WHERE = ("--uid", UID.hex(), "--slot", 4, "--auth-slot", 1, "--counter", 1)


def test_the_published_example_from_files_and_from_a_store(tmp_path):
    auth, new = tmp_path / "auth", tmp_path / "new"
    auth.write_text(KEY.hex())
    new.write_text(NEW.hex())
    cli("keys", "import", path := write_vehicle(tmp_path, STATIC + "messages.Door.data_id = 1"), "k", new)
    for source in (("--new-key", new), ("--stored-key", path, "k")):
        assert cli_json("she", "update", *WHERE, "--auth-key", auth, *source) == PUBLISHED
    answer = ("she", "confirm", *WHERE, "--new-key", new, "--m4", PUBLISHED["m4"], "--m5")
    assert cli_json(*answer, PUBLISHED["m5"]) == {"uid": UID.hex()}
    assert "do not match" in cli(*answer, PUBLISHED["m3"], status=1).stderr
    locking = ("she", "update", *WHERE, "--auth-key", auth, "--new-key", new, "--write-protection")
    assert "M2" not in cli(*locking, stdin="n\n", status=1).stdout
    assert "M2" in cli(*locking, stdin="y\n").stdout


def test_corpus_vectors_in_both_directions(corpus):
    rows = json.loads((corpus / "vectors" / "she.json").read_text())["generated"]
    assert len(rows) == 20
    for row in rows:
        uid, auth, new, *messages = (
            bytes.fromhex(row[name]) for name in ("uid", "auth_key", "new_key", *PUBLISHED)
        )
        content = SlotContent(new, row["counter"], Flags(sum(Flags[name.upper()] for name in row["flags"])))
        assert list(she.update(uid, row["key_id"], row["auth_id"], auth, content)) == messages
        device = Device(uid, {row["auth_id"]: SlotContent(auth)})
        assert list(device.load_key(*messages[:3])) == messages[3:]
        assert device.slots[row["key_id"]] == content


def test_refusals_change_nothing():
    device = Device(UID, {1: SlotContent(KEY)})

    def load(counter, flags=0, uid=UID, m3=None):
        m1, m2, right, _, _ = she.update(uid, 4, 1, KEY, SlotContent(NEW, counter, Flags(flags)))
        return m1, SlotContent(NEW, counter), *device.load_key(m1, m2, m3 or right)

    assert she.confirm(*load(5, Flags.WILDCARD, she.WILDCARD_UID)) == UID
    for attempt, cause in (
        ({"counter": 5}, "stale"),
        ({"m3": bytes(16)}, "M3"),
        ({"uid": she.WILDCARD_UID}, "UID"),
        ({"uid": b"\2" * 15}, "UID"),
    ):
        with pytest.raises(SecocError, match=cause):
            load(**{"counter": 6} | attempt)
    assert device.slots[4].counter == 5
    load(6, Flags.WRITE_PROTECTION)
    with pytest.raises(SecocError, match="write-protected"):
        load(7)
