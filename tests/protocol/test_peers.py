"""The service's conversation with one node. The test plays the node."""

import math
import struct

import pytest
from pytest import approx

from keymgmt.hsm import Use
from keymgmt.records import Testimony as Chain
from keymgmt.session import messages
from keymgmt.session.messages import Kind, Order, Reason, ReplyFlags
from keymgmt.session.peers import Page, Peer, Session
from tests.protocol.key_parts import INSTANT, CountingHardware, Outbox, is_destroyed
from tests.support import KEY, quiet


class Talk(Peer):
    def __init__(self):
        self.outbox, self.replies = Outbox(), []
        super().__init__("A", [], self.outbox)

    def join(self, run=b"run 1", route=0):
        key = CountingHardware("A").import_key(KEY, Use.MAC)
        self.begin(Session(run, key, 128, Chain(0, b""), ""), route)
        return self.session

    def ask(self, on_reply=None):
        self.start_page(Page(Order.LIST, b"body", 7, on_reply or self.replies.append), 0)

    def reply(self, number=0, flags=0, body=b"", route=0):
        sealed = messages.seal(self.session.key, Kind.REPLY, messages.REPLY.pack(number, flags) + body)
        return self.hear_reply(route, sealed)

    def tries_in_vain(self, count):
        """Each as its time, route and kind."""
        now, tries = 0, []
        for _ in range(count):
            later = self.repeat(now)
            assert self.repeat(later - INSTANT) == later
            ((_, route, message),), self.outbox[:] = self.outbox, []
            tries.append((now, route, Kind(message[1]).name))
            now = later
        return tries


@pytest.fixture
def talk():
    return Talk()


@pytest.fixture
def asked(talk):
    talk.join(route=5)
    talk.ask()
    return talk


def test_a_node_that_has_not_joined_is_prompted_on_each_bus_in_turn(talk):
    assert talk.tries_in_vain(6) == [(at, n, "PROMPT") for n, at in enumerate((0, 0.5, 1.5, 3.5, 7.5, 11.5))]
    assert (talk.epoch, talk.responsive, talk.can_store, talk.gone) == (0, False, False, False)


def test_a_page_goes_twice_on_each_bus_and_then_by_turns_with_a_prompt(asked):
    assert [each[1:] for each in asked.tries_in_vain(8)] == [
        *[(5, "PAGE"), (5, "PAGE"), (6, "PAGE"), (6, "PAGE")],
        *[(7, "PAGE"), (7, "PROMPT"), (8, "PAGE"), (8, "PROMPT")],
    ]
    assert asked.epoch == 2


@pytest.mark.parametrize(
    ("tries", "responsive", "gone"),
    [(2, True, False), (3, False, False), (4, False, False), (5, False, True)],
)
def test_a_silent_node_counts_as_unresponsive_and_then_as_gone(asked, tries, responsive, gone):
    asked.tries_in_vain(tries)
    assert (asked.responsive, asked.can_store, asked.gone) == (responsive, responsive, gone)
    assert asked.reply()
    assert (asked.responsive, asked.gone) == (True, False)
    asked.ask()
    assert (asked.tries, asked.send_at) == (0, 0)


def test_only_a_first_try_interrupts_a_transfer(talk):
    talk.outbox.busy = True
    assert (talk.repeat(0), talk.outbox, talk.outbox.patience_s) == (0.1, [], 16)
    talk.join()
    talk.ask()
    assert (talk.repeat(0), talk.repeat(0.5), len(talk.outbox)) == (0.5, approx(0.6), 1)


def test_it_grows_patient_with_a_node_that_never_gets_as_far_as_a_reply(talk):
    def patience_s():
        talk.join()
        talk.ask()
        talk.tries_in_vain(2)
        return talk.outbox.patience_s

    assert [patience_s() for _ in range(6)] == [1, 2, 4, 8, 16, 16]
    talk.reply()
    assert patience_s() == 1


class TestReplies:
    def test_one_completes_its_page_once(self, asked):
        assert not asked.reply(number=1)
        assert asked.reply(body=b"items", route=3)
        assert not asked.reply(number=1)
        assert (asked.replies, asked.route, asked.session.pages, asked.session.generation) == (
            [b"items"],
            3,
            1,
            7,
        )

    def test_it_must_be_whole_and_authentic(self, asked):
        assert not Talk().hear_reply(0, bytes(40))
        assert not asked.hear_reply(0, bytes(40))
        assert not asked.hear_reply(0, messages.seal(asked.session.key, Kind.REPLY, bytes(4)))
        asked.ask(lambda body: struct.unpack("B", body))
        assert not asked.reply()

    @pytest.mark.parametrize(
        ("flags", "taken", "unstored"),
        [(0, 1, False), (ReplyFlags.UNSTORED, 1, True), (ReplyFlags.REFUSED, 0, True)],
    )
    def test_its_flags(self, asked, flags, taken, unstored):
        assert asked.reply(flags=flags)
        assert (len(asked.replies), asked.session.unstored, asked.can_store) == (
            taken,
            unstored,
            not unstored,
        )


class TestSessions:
    @pytest.mark.parametrize(("run", "stopped"), [(b"run 1", False), (b"run 2", True)])
    def test_only_another_life_is_told_to_stop(self, asked, run, stopped):
        old, asked.reviewed = asked.session, True
        asked.tries_in_vain(2)
        asked.join(run)
        stop = messages.PAGE.pack(0, 0, Order.STOP) + bytes([Reason.SUPERSEDED])
        assert [(route, sent[2:-16]) for _, route, sent in asked.outbox] == [(5, stop)] * stopped
        assert (list(asked.superseded), is_destroyed(old.key)) == ([b"run 1"] * stopped, True)
        assert (asked.reviewed, asked.tries, asked.send_at) == (False, 0, -math.inf)

    def test_an_idle_one_is_probed_once_in_ten_seconds(self, talk):
        def probed(now):
            talk.probe(now)
            return talk.reply(talk.session.pages)

        talk.probe(0)
        talk.join()
        assert [probed(now) for now in (0, 10 - INSTANT, 10)] == [True, False, True]
        talk.session.unstored = True
        assert not probed(20)
        talk.session.unstored = False
        talk.ask(quiet)
        talk.probe(20)
        assert talk.session.page.order == Order.LIST


@pytest.mark.parametrize(
    ("flags", "observing"), [(0, None), (ReplyFlags.OBSERVING, True), (ReplyFlags.ENFORCING, False)]
)
def test_a_reply_may_tell_the_nodes_mode(asked, flags, observing):
    asked.reply(flags=flags)
    assert asked.observing is observing


@pytest.mark.parametrize(("flags", "storing"), [(0, True), (ReplyFlags.REFUSED, False)])
def test_a_node_that_refuses_a_page_is_not_storing_it(asked, flags, storing):
    asked.reply(flags=flags | ReplyFlags.STORING | ReplyFlags.UNSTORED)
    assert (asked.session.storing, asked.session.unstored) == (storing, not storing)
