"""One message that several nodes may send."""

from itertools import count

import cantools
import pytest

from dbc.config.load import load_vehicle
from secoc_tools.simulation.world import World
from tests.protocol.bench import DBC, ECUS, TOML
from tests.support import cli, cli_json, message, write_vehicle

SHARED = DBC + "BO_TX_BU_ 256 : A,C;\nBO_TX_BU_ 288 : A,C;\nBO_TX_BU_ 304 : A,C;\n"
SERIALS = count()
KINDS = ["Door", "Secret", "Long"]


@pytest.fixture
def shared(bench):
    b = bench(ECUS + "S", dbc=SHARED)
    b.wait(2)
    return b


def sent_by(b, sender, name):
    """The frames of one PDU, and who has delivered it."""
    secured = b.wire.bus.messages[name]
    before = {node: b[node].ledger.counts.total() for node in ECUS}
    b[sender].send(secured, next(SERIALS).to_bytes(4).ljust(secured.layout.length))
    frames = [frame for frame in b.wait(0.03) if frame[0] == secured.id]
    return frames, "".join(node for node in ECUS if b[node].ledger.counts.total() > before[node])


@pytest.mark.parametrize("name", KINDS)
def test_each_sender_has_its_own_counters(shared, name):
    recorded = []
    for sender in "AAACACCCCA":
        frames, receivers = sent_by(shared, sender, name)
        assert receivers == "B"
        recorded += frames
    assert not shared.inject(recorded)


@pytest.mark.parametrize("name", KINDS)
def test_one_sender_restarts_and_the_other_loses_nothing(shared, name):
    recorded = sent_by(shared, "C", name)[0]
    shared.restart("C", seconds=0)
    assert {sent_by(shared, "A", name)[1] for _ in range(60)} == {"B"}
    assert sent_by(shared, "C", name)[1] == "B"
    assert not shared.inject(recorded)


def test_a_backup_listens_to_the_other_sender_and_never_to_itself(bench):
    b = bench(
        ECUS + "S", toml=TOML.replace("Door = {}", 'Door = { senders = ["A", "C"], receivers = ["B", "C"] }')
    )
    assert sent_by(b, "A", "Door")[1] == "BC"
    b.stop("B")
    assert not b.inject(sent_by(b, "C", "Door")[0])
    b.start("B")
    b.rotate()
    heard = {(sender, sent_by(b, sender, "Door")[1]) for _ in range(60) for sender in "AC"}
    assert heard == {("A", "BC"), ("C", "B")}
    assert not b.status("S")["waiting_for"]
    assert len(b.stored("C").keys["message/1"]) == 1


def test_the_old_key_stays_until_every_sender_has_switched(shared):
    shared.stop("C")
    shared.rotate()
    shared.wait(4)
    assert "pt/Door" in shared.status("S")["waiting_for"]["C"]
    shared.stop("S")
    shared.start("C")
    assert [sent_by(shared, sender, "Door")[1] for sender in "AC"] == ["B", "B"]


def test_a_revoked_sender_is_shut_out_and_the_other_goes_on(shared):
    shared.revoke("C")
    shared.wait(3)
    assert [sent_by(shared, sender, "Door")[1] for sender in "AC"] == ["B", ""]


TWO = "BU_: A B C\n" + message() + "BO_TX_BU_ 256 : A,C;\n"
SERVICE = 'key_service.node = "S"'


@pytest.mark.parametrize(
    ("keys", "senders"),
    [
        ("", ["A", "C"]),
        ('sender = "c"', ["C"]),
        ('senders = ["c ", "A", "C"]', ["C", "A"]),
        ('key = "k", data_id = 1', ["A"]),
    ],
)
def test_who_sends(tmp_path, keys, senders):
    path = write_vehicle(tmp_path, f"min_mac_bits = 24\nmessages.Door = {{ {keys} }}", TWO, SERVICE)
    assert cli_json("check", path)["buses"]["pt"]["messages"][0]["senders"] == senders


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ('sender = "A", senders = ["A"]', "both `sender` and `senders`"),
        ('senders = ["A", "C"], key = "k", data_id = 1', "under a static key"),
        ("senders = []", "senders"),
    ],
)
def test_what_cannot_be_shared(tmp_path, keys, text):
    path = write_vehicle(tmp_path, f"min_mac_bits = 24\nmessages.Door = {{ {keys} }}", TWO, SERVICE)
    result = cli("check", path, status=None)
    assert result.exit_code
    assert text in result.output
    assert "vehicle.toml:6" in result.output


def test_each_sender_is_another_chance_for_a_forger(tmp_path):
    def row(keys):
        path = write_vehicle(tmp_path, f"min_mac_bits = 24\nmessages.Door = {{ {keys} }}", TWO, SERVICE, 2)
        return cli_json("check", path)["buses"]["pt"]["messages"][0]

    one, two = row('sender = "A"'), row("")
    assert one["forgery_s"] == 2 * two["forgery_s"]
    assert one["forgers"] == ["B", "S"]
    assert two["forgers"] == ["A", "B", "C", "S"]


def test_the_exported_dbc_names_them_all(tmp_path):
    cli("export-dbc", write_vehicle(tmp_path, "messages.Door = {}", TWO, SERVICE, 2), "-o", tmp_path / "out")
    (file,) = (tmp_path / "out").glob("*.dbc")
    assert cantools.database.load_file(file).get_message_by_name("Door").senders == ["A", "C"]


def test_all_37_of_fords_verify_from_each_of_their_senders(corpus, tmp_path):
    with_services = ("--secure", "*")
    cli("plan", corpus / "dbc" / "ford_lincoln_base_pt.dbc", "-o", tmp_path, *with_services, status=None)
    world = World(load_vehicle(tmp_path))
    messages = [message for message in world.vehicle.secured if len(message.senders) > 1]
    for host in world.nodes.values():
        host.start()
    world.schedule.run(1)
    for secured in messages:
        for sender in secured.senders:
            since = world.schedule.now
            world.nodes[sender].send(secured, sender.encode().ljust(secured.length)[: secured.length])
            world.schedule.run(0.01)
            hearing = {node for node in world.nodes if world.observer.heard[node, secured] >= since}
            assert hearing == set(secured.receivers) - {sender} != set()
    assert len(messages) == 37
    assert not world.observer.violations
