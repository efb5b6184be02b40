"""Static keys: neither an edit nor a failing disk makes an old frame fresh again."""

import hashlib
import json
import time

import can
import pytest

from tests.support import PATIENCE_S, STATIC, cli, frame, message, until, write_vehicle

TRIPPED = 'profile = "autosar-3"\nkey = "k"\nmessages.Door.data_id = 7\nsync.period_ms = 20\n'


def secure(path, node):
    return can.Bus("pt", "secoc", vehicle=path, node=node)


def exchange(path, wire, payload, before=()):
    """One drive. `before` is replayed first. Returns what B delivered, and all that was on the wire."""
    with secure(path, "B") as b:
        b.set_filters([{"can_id": 0x100, "can_mask": 0x7FF}])
        for recorded in before:
            wire.send(recorded)
        with secure(path, "M"), secure(path, "A") as a:
            a.send_periodic(frame(0x100, payload), 0.005)
            delivered = [bytes(b.recv(PATIENCE_S).data)]
            while delivered.count(payload) < 10:
                delivered.append(bytes(b.recv(PATIENCE_S).data))
    return set(delivered), list(iter(lambda: wire.recv(0.05), None))


def add_a_message_on_the_syncs_id(path):
    path.with_name("pt.dbc").write_text(message() + message("New", 0x010, sender="C", receivers="D"))


def replace_the_sync_key(path):
    path.with_name("new.hex").write_text("5a" * 16)
    cli("keys", "import", path, "s", path.with_name("new.hex"))


def change_the_widths(path):
    path.write_text(path.read_text() + "sync.reset_bits = 20\nsync.counter_bits = 18\nsync.mac_bits = 20\n")


def as_version_0_1_filed_them(path):
    for file in path.parent.glob("keys/*/counters.json"):
        content = {
            name: value
            for name, value in json.loads(file.read_text())["content"].items()
            if name.endswith("/16/period")
        }
        digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
        file.write_text(json.dumps({"format": 1, "content": content, "sha256": digest}))


@pytest.mark.parametrize(
    "edits",
    [
        [add_a_message_on_the_syncs_id],
        [replace_the_sync_key],
        [change_the_widths],
        [as_version_0_1_filed_them, add_a_message_on_the_syncs_id],
        [as_version_0_1_filed_them, replace_the_sync_key],
    ],
    ids=lambda edits: "+".join(edit.__name__ for edit in edits),
)
@pytest.mark.slow
def test_the_trip_carries_over_an_edit(tmp_path, open_bus, edits):
    path, wire = write_vehicle(tmp_path, TRIPPED + 'sync.master = "M"\nsync.key = "s"\n'), open_bus("pt")
    cli("provision", path)
    _, first_drive = exchange(path, wire, b"old!")
    for edit in edits:
        edit(path)
    _, second_drive = exchange(path, wire, b"new!")
    periods = [
        [bytes(each.data[:3]) for each in drive if each.arbitration_id < 0x100]
        for drive in (first_drive, second_drive)
    ]
    assert min(periods[1]) > max(periods[0])
    assert exchange(path, wire, b"last", before=first_drive)[0] == {b"last"}


def test_a_sender_and_its_receiver_may_swap(tmp_path, open_bus):
    cli("provision", path := write_vehicle(tmp_path, STATIC + "messages.Door.data_id = 7"))
    wire = open_bus("pt")
    with secure(path, "B") as b, secure(path, "A") as a:
        a.send(frame(0x100, b"old!"))
        assert b.recv(PATIENCE_S)
    write_vehicle(tmp_path, STATIC + "messages.Door.data_id = 7", message(sender="B", receivers="A"))
    with secure(path, "A") as a, secure(path, "B") as b:
        wire.send(wire.recv(PATIENCE_S))
        until(lambda: a.status()["buses"]["pt"]["received"])
        b.send(frame(0x100, b"new!"))
        assert a.recv(PATIENCE_S).data == b"new!"


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_receiver_that_cannot_store_its_counter_fails_closed_until_it_can(
    tmp_path, open_bus, from_the_start
):
    path = write_vehicle(tmp_path, STATIC + "messages.Door.data_id = 7", top="stores.checkpoint_ms = 100")
    cli("provision", path)
    obstacle = tmp_path / "keys" / "B" / ".new-counters.json"  # permissions would not stop root
    a, b = open_bus("pt", path, "A"), open_bus("pt", path, "B")

    def counts_after_one_more():
        a.send(frame(0x100, b"data"))
        time.sleep(0.01)
        return b.status()["messages"][0]

    if not from_the_start:
        until(lambda: counts_after_one_more()["verified"])
    until(lambda: not obstacle.exists() and obstacle.mkdir() is None)
    delivered = until(lambda: (counts := counts_after_one_more())["rejected"] and counts)["verified"]
    assert (
        until(lambda: (counts := counts_after_one_more())["rejected"]["unavailable"] > 20 and counts)[
            "verified"
        ]
        == delivered
    )
    assert bool(delivered) != from_the_start
    obstacle.rmdir()
    assert until(lambda: counts_after_one_more()["verified"] > delivered)
