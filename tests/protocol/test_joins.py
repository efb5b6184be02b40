"""Key messages that are forged, replayed, late or malformed."""

from random import Random
from types import SimpleNamespace

import pytest

from dbc.frames import FD_FLAGS
from keymgmt.session import messages
from keymgmt.session.admission import Admission
from keymgmt.session.derivation import name_code
from keymgmt.session.messages import Kind, Order
from keymgmt.session.peers import Peer
from keymgmt.session.time.frames import RunId
from secoc.core.key_channels import KeyChannels
from secoc.core.port import Port
from secoc.core.timers import Timers
from tests.rig import key
from tests.support import quiet


class Joined:
    """A has joined. `to_node` and `to_service` return whether the message was of any use."""

    def __init__(self, b):
        self.b, self.agent, self.service = b, b["A"].machine.membership.agent, b["S"].machine.service
        self.peer = self.service.peers["A"]

    def heard(self, kind):
        heard, port = [], Port(self.b.wire.bus, quiet, quiet)
        KeyChannels({"pt": port}, Timers(lambda: 0), "listener", ["A"], lambda *got: heard.append(got[2]))
        for frame in self.b.frames:
            port.receive(*frame, 0)
        return [message for message in heard if message[1] == kind]

    def to_node(self, message):
        return self.agent.receive(0, message, self.b.world.schedule.now)

    def to_service(self, message):
        return self.service.receive("A", 0, message, self.b.world.schedule.now)

    def page(self, order, body=b"", ahead=0):
        head = messages.PAGE.pack(self.peer.session.pages + ahead, 1, order)
        return messages.seal(self.peer.session.key, Kind.PAGE, head + body)


@pytest.fixture
def joined(bench):
    b = bench("STAB")
    b.wait(2)
    return Joined(b)


def flipped(message):
    return message[:-1] + bytes([message[-1] ^ 1])


@pytest.mark.python_only
class TestService:
    def test_a_replayed_proof_opens_no_session(self, joined):
        session = joined.peer.session
        assert not joined.to_service(joined.heard(Kind.PROOF)[-1])
        assert joined.peer.session is session

    def test_a_proof_under_another_device_key_is_refused(self, bench):
        b = bench("S")
        b["A"].hardware.keys.keep_device("A", bytes(16), bytes(16))
        b.start("A", seconds=1)
        assert b.status("S")["nodes"]["A"] == "not joined"
        assert b["S"].events["refused"] >= 1

    def test_a_node_with_no_device_key_at_the_service_is_refused(self, bench):
        b = bench("")
        del b["S"].hardware.keys.contents.devices["A"]
        b.start("SA", seconds=1)
        assert b.status("S")["nodes"]["A"] == "no device key"

    @pytest.mark.parametrize("kind", [Kind.HELLO, Kind.PROOF, Kind.REPLY])
    def test_a_short_message_is_of_no_use(self, joined, kind):
        assert not joined.to_service(messages.plain(kind, b"short"))

    def test_hellos_are_answered_at_a_bounded_rate(self, joined):
        hello = messages.plain(Kind.HELLO, bytes(16))
        assert [joined.to_service(hello) for _ in range(2)] == [True, False]

    def test_a_forged_or_replayed_reply_acknowledges_nothing(self, joined):
        joined.b.stop("B")
        joined.b.rotate()
        joined.b.wait(0.1)
        peer, now = joined.service.peers["B"], joined.b.world.schedule.now
        right, old = (
            messages.seal(peer.session.key, Kind.REPLY, messages.REPLY.pack(peer.session.pages - back, 0))
            for back in (0, 1)
        )
        used = [joined.service.receive("B", 0, reply, now) for reply in (flipped(right), old, right)]
        assert used == [False, False, True]

    def test_a_superseded_life_cannot_come_back(self, joined):
        b = joined.b
        b.deafen("A", b.wire.bus.key_ids["A"])
        b.clone("A").stop()
        b.deafen("A", [])
        b["A"].run(joined.agent.join_again)
        b["A"].run(joined.agent.tick, b.world.schedule.now)
        b.wait(1)
        assert "another run" in joined.agent.why_stopped
        assert b.stored("A").keys


@pytest.mark.python_only
class TestAdmission:
    """With no bus: each call is one message."""

    @pytest.fixture(autouse=True)
    def office(self, bench):
        b, self.events, self.sent = bench(""), [], []
        self.store, self.key = b["S"].hardware.keys, b["A"].hardware.keys.device("A").mac
        self.peer = Peer(
            "A", [], SimpleNamespace(send=lambda node, route, message: self.sent.append(message))
        )
        self.admission = Admission(self.store, Random(1).randbytes, self.events.append)

    def proof(self, now, life=b"one", buffer=4095, key=None, nonce=bytes(16)):
        assert self.admission.challenge(self.peer, 0, nonce, now)
        fields = messages.PROOF.pack(nonce + self.sent[-1][10:], life, buffer, 0, bytes(16), b"v1.0")
        return messages.seal(key or self.key, Kind.PROOF, fields)

    def join(self, now, **options):
        return self.admission.examine(self.peer, 0, self.proof(now, **options), now)

    def test_the_log_tells_a_restart_from_a_second_join(self):
        assert self.join(0)
        assert self.join(1)
        assert self.join(2, life=b"two")
        told = [(event.kind, event.detail, event.reason) for event in self.events]
        assert told == [("joined", "", None), ("joined", "again", "rejoined"), ("joined", "restarted", None)]

    def test_a_life_that_was_superseded_is_refused(self):
        for now, life in enumerate((b"one", b"two", b"one")):
            assert self.admission.examine(self.peer, 0, self.proof(now, life), now)
        assert (self.events[-1].reason, self.peer.session.run.rstrip(b"\0")) == ("superseded", b"two")

    def test_each_answered_challenge_voids_the_others(self):
        withheld = self.proof(0, nonce=b"another nonce...")
        assert self.join(1)
        assert not self.admission.examine(self.peer, 0, withheld, 2)

    def test_after_a_bad_proof_the_device_key_rests(self):
        assert not self.join(0, key=key())
        assert self.events[0].reason == "bad_proof"
        assert not self.join(0.02)
        assert self.join(0.1)

    def test_a_bad_proof_is_answered_with_the_vehicles_code_if_it_has_one(self):
        assert not self.join(0, key=key())
        assert self.sent[-1][1] == Kind.CHALLENGE
        self.store.label("VIN1")
        assert not self.join(1, key=key())
        assert self.sent[-1] == messages.plain(Kind.STRANGER, name_code("VIN1"))

    def test_a_revoked_node_is_told_so_and_gets_no_session(self):
        self.store.revoke("A")
        assert self.join(0)
        assert self.peer.session is None
        assert self.sent[-1][:3] == b"\2\5\2"
        assert self.events[0].reason == "revoked"

    @pytest.mark.parametrize(("declared", "used"), [(200, 200), (1, 128)])
    def test_pages_fit_the_buffer_that_the_node_declares(self, declared, used):
        assert self.join(0, buffer=declared)
        assert self.peer.session.buffer_bytes == used


def test_a_node_is_found_again_after_a_clone_has_taken_its_session_and_died(bench):
    b = bench("STAB")
    b.deafen("B", b.wire.bus.key_ids["B"])
    b.restart("S", seconds=2)
    b.clone("B").stop()
    b.deafen("B", ())
    peer = b["S"].machine.service.peers["B"]
    clones_session = peer.session
    b.drive(10, "Door")
    assert peer.session is clones_session
    b.inject([(0x100, bytes(20), FD_FLAGS)])
    b.drive(15, "Door")
    assert peer.session.run != clones_session.run


@pytest.mark.python_only
def test_forged_reports_cost_one_page_in_ten_seconds_and_no_join(joined):
    session = joined.peer.session
    pages = session.pages
    for _ in range(15):
        assert not joined.to_service(messages.plain(Kind.REPORT, bytes(30)))
        joined.b.drive(1, "Door")
    assert joined.peer.session is session
    assert session.pages == pages + 2


class TestNode:
    def test_old_pages_undo_no_rotation(self, joined):
        for _ in range(2):
            joined.b.rotate(force=True)
            joined.b.drive(4, "Door")
        stored = joined.b.stored("A")
        used = [joined.to_node(page) for page in joined.heard(Kind.PAGE)]
        assert used == [False] * (len(used) - 1) + [True]
        assert joined.b.stored("A") == stored

    def test_a_whole_recorded_join_is_of_no_use_to_the_next_life(self, joined):
        recorded = joined.heard(Kind.CHALLENGE) + joined.heard(Kind.PAGE)
        joined.b["S"].retired = True
        joined.b.stop("S")
        joined.b.restart("A")
        agent = joined.b["A"].machine.membership.agent
        assert not any(agent.receive(0, message, 9) for message in recorded)
        assert not agent.joined

    def test_a_restart_raises_no_alarm(self, joined):
        joined.b.restart("A", seconds=2)
        assert joined.b.status("S")["nodes"]["A"] == "joined"
        assert joined.b["A"].events["key_message_rejected"] == 0

    def test_a_forged_order_to_stop_is_refused(self, joined):
        assert not joined.to_node(flipped(joined.page(Order.STOP, b"\2")))
        assert joined.b.flows()

    def test_it_stops_though_the_service_has_missed_its_last_reply(self, joined):
        assert joined.to_node(joined.page(Order.KEYS))
        assert joined.to_node(joined.page(Order.STOP, b"\2"))
        assert not joined.b.flows()

    def test_a_page_must_be_authentic_and_in_its_turn(self, joined):
        pages = flipped(joined.page(Order.KEYS)), joined.page(Order.KEYS, ahead=1), joined.page(Order.KEYS)
        assert [joined.to_node(page) for page in pages] == [False, False, True]

    @pytest.mark.parametrize(
        ("order", "body"),
        [
            (Order.WELCOME, bytes(messages.WELCOME.size)),
            (Order.KEYS, b"short"),
            (Order.STOP, b""),
            (Order.STOP, b"\x63"),
            (99, b"\2"),
            (Order.REVOKE, messages.REVOKE.pack(b"another head....", 1, bytes(16))),
            (Order.REVOKE, messages.REVOKE.pack(bytes(16), 0, b"a new head......")),
        ],
    )
    def test_a_page_that_makes_no_sense_changes_nothing(self, joined, order, body):
        stored = joined.b.stored("A")
        assert not joined.to_node(joined.page(order, body))
        assert joined.b.stored("A") == stored
        assert joined.b.flows()

    def test_a_forged_prompt_makes_it_join_no_second_time(self, joined):
        session = joined.peer.session
        assert joined.to_node(messages.plain(Kind.PROMPT))
        joined.b.wait(1)
        assert joined.peer.session is session
        assert len(joined.heard(Kind.HELLO)) > 1

    def test_a_forged_refusal_does_not_stop_it(self, joined):
        challenge = joined.heard(Kind.CHALLENGE)[-1]
        joined.b["S"].retired = True
        joined.b.stop("S")
        joined.to_node(messages.plain(Kind.PROMPT))
        joined.b.wait(0.01)
        assert joined.to_node(challenge[:2] + joined.heard(Kind.HELLO)[-1][2:10] + bytes(16))
        forged = messages.plain(Kind.REFUSAL, b"\2" + bytes(16))
        assert not any(joined.to_node(forged) for _ in range(9))
        assert not joined.agent.why_stopped


@pytest.mark.python_only
class TestGcm:
    def working_key(self, b):
        return b["A"].machine.senders[b.wire.bus.messages["Secret"]].keying.keys[0][0].export()

    def test_a_sender_that_restarts_is_never_given_the_same_key(self, joined):
        before = self.working_key(joined.b)
        joined.b.restart("A", seconds=1)
        assert self.working_key(joined.b) != before
        assert joined.b.flows("Secret")

    def test_a_sender_that_is_answered_in_a_run_that_it_dropped_takes_a_new_key(self, joined):
        b, before = joined.b, self.working_key(joined.b)
        b.send("Secret")
        b["A"].run(b["A"].machine.membership.domains["pt"].time.start_afresh, b.world.schedule.now)
        b.wait(2)
        assert self.working_key(b) != before
        assert b.flows("Secret")

    @pytest.mark.parametrize(("runs", "kept"), [(256, True), (257, False)])
    def test_it_gives_up_its_key_once_it_cannot_remember_each_dropped_run(self, joined, runs, kept):
        b, before = joined.b, self.working_key(joined.b)
        membership = b["A"].machine.membership
        for number in range(runs):
            b["A"].run(membership._forget, "pt", [RunId("pt", "T", number.to_bytes(8))])
        assert bool(membership.status()["lacking_keys"]) != kept
        b.wait(1)
        assert (self.working_key(b) == before) == kept


@pytest.mark.python_only
def test_dropping_a_run_voids_the_open_nonce(bench):
    b = bench("TA")
    b.start("B", seconds=0.01)
    b.send()
    recorded = list(b.frames)
    b.stop("T")
    b["B"].run(b["B"].machine.membership.domains["pt"].time.start_afresh, b.world.schedule.now)
    assert not b.inject(recorded)
    assert not b["B"].machine.ready


@pytest.mark.parametrize("fault", ["hsm_failing", "hsm_resets"])
def test_a_node_fails_closed_with_its_hsm_and_keeps_its_counters(bench, fault):
    b = bench()
    drive = b.send()
    setattr(b["B"].hardware, fault, 1)
    assert not b.flows()
    b["B"].hardware.hsm_failing = False
    b.wait(0.3)
    assert not b.inject(drive)
    assert b.flows()


def test_a_prompt_that_comes_too_soon_is_answered_later(bench):
    b = bench("SA")
    b.restart("A", seconds=0.1)
    b.restart("S", seconds=0.1)
    b["S"].machine.service.peers["A"].send_at = 1000  # as when an earlier run of A has answered
    b.wait(0.5)
    assert b.status("S")["nodes"]["A"] == "joined"
