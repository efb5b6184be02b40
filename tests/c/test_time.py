"""The corners of time that the tests of both cores do not reach."""

from itertools import count

import pytest
from msgspec.structs import replace

from keymgmt.session.time import frames
from keymgmt.session.time.frames import LAST_PERIOD, Beacon, RunId, TimeKind, kind_of
from tests.c.binding import Status
from tests.protocol.bench import TOML
from tests.protocol.test_bytes import stored_key
from tests.rig import key

pytestmark = pytest.mark.c

RUN = RunId("pt", "T", bytes(8))


def latest(b, name, *kinds):
    """Its last frame of each kind."""
    own = [frame for frame in b.frames if frame[0] == b.time_ids[name]]
    return [[frame for frame in own if kind_of(frame[1]) == kind][-1] for kind in kinds]


def as_timekeeper(b, *datas):
    b.inject((b.time_ids["T"], data, 0) for data in datas)


def answer_in(b, period):
    """The test holds B's keys, and so can play T."""
    head, tail = (frame[1] for frame in latest(b, "B", TimeKind.REQUEST_HEAD, TimeKind.WAKING_TAIL))
    beacon, pair_key = Beacon(RUN, period, retiring=False), key(stored_key(b, "B", "pair/pt/T"))
    as_timekeeper(b, *frames.beacon_frames(key(stored_key(b, "B", "sync/pt")), beacon))
    as_timekeeper(b, frames.answer_frame(pair_key, beacon, period, "B", frames.read_request(head, tail)))


def test_a_run_with_no_next_period_is_not_taken(bench):
    b = bench("B")
    answer_in(b, LAST_PERIOD)
    assert not b["B"].machine.ready


def test_a_period_does_not_wrap(bench):
    b = bench("B")
    answer_in(b, LAST_PERIOD - 1)
    before = b["B"].machine.state()
    as_timekeeper(b, frames.sync_frame(key(stored_key(b, "B", "sync/pt")), RUN, 1, switched=True))
    assert b["B"].machine.ready
    assert b["B"].machine.state() == before


@pytest.mark.parametrize("working_calls", range(12))
def test_a_node_that_is_ahead_echoes_a_valid_sync_or_none(bench, working_calls):
    b = bench("B")
    answer_in(b, 7)
    sync_key, works, calls = key(stored_key(b, "B", "sync/pt")), b["B"].cipher, count()
    b["B"].cipher = lambda *given: works(*given) if next(calls) < working_calls else None
    as_timekeeper(b, *frames.beacon_frames(sync_key, Beacon(RUN, 6, retiring=False)))
    own = (data for can_id, data, _ in b.frames if can_id == b.time_ids["B"])
    echoes = [data for data in own if kind_of(data) == TimeKind.SYNC]
    assert echoes == [frames.sync_frame(sync_key, RUN, 7, switched=False)] * (next(calls) <= working_calls)


def test_dropping_a_run_voids_the_open_nonce(bench):
    b = bench("TB")
    b["B"].run(b["B"].machine.wake)
    old_beacon = latest(b, "T", TimeKind.BEACON_HEAD, TimeKind.BEACON_TAIL)
    b.restart("T", seconds=1)
    b.stop("T")
    b.inject(old_beacon)
    b.wait(0.1)
    before = latest(b, "B", TimeKind.REQUEST_HEAD)
    b.wait(1)
    assert latest(b, "B", TimeKind.REQUEST_HEAD) == before
    b.wait(2.5)
    assert latest(b, "B", TimeKind.REQUEST_HEAD) != before


def test_a_sync_that_an_insider_forges_is_reported_and_outlived(bench):
    b = bench()
    sync_key = key(stored_key(b, "C", "sync/pt"))
    head, tail = (frame[1] for frame in latest(b, "T", TimeKind.BEACON_HEAD, TimeKind.BEACON_TAIL))
    run = frames.read_beacon(sync_key, "pt", "T", head, tail).run
    as_timekeeper(b, frames.sync_frame(sync_key, run, 4000, switched=True))
    b.drive(2.5, "Lamp")
    assert b["T"].events["foreign_sync"] == 1
    assert b.flows("Lamp")


def test_a_timekeeper_answers_a_node_that_only_earlier_files_have(bench):
    b = bench("")
    ids = "".join(f"time_ids.{name} = {b.time_ids[name]}\n" for name in "TUABC")
    ids += "".join(f"key_ids.{name} = {list(pair)}\n" for name, pair in b.wire.bus.key_ids.items())
    b.world.next_version = b.files(toml=TOML.replace("= {}\n", '= { receivers = ["A", "B"] }\n') + ids)
    b["T"].install(updated=True)
    b.start("TC")
    assert "C" not in b["T"].role.domains[0].members
    assert b["C"].machine.ready


def test_a_timekeeper_without_its_time_key_leaves_it_to_the_next(bench):
    b = bench("")
    keys = {subject: each for subject, each in b.stored("T").keys.items() if subject != "time/pt/T"}
    b["T"].hardware.keys.set_holdings(replace(b.stored("T"), keys=keys))
    b.start("TUC")
    assert b.keeping() == "U"
    assert b.flows("Lamp")


def test_a_timekeeper_that_begins_before_it_has_a_nonce_still_gets_the_time(bench):
    b = bench("C")
    random = b["T"].random
    b["T"].random = lambda count: None
    b.start("T", seconds=0.025)
    b["T"].random = random
    b.wait(0.3)
    assert b.flows("Lamp")


def test_a_timekeeper_that_is_ordered_to_sleep_answers_nobody(bench):
    b = bench("T")
    b["T"].run(b["T"].machine.sleep)
    assert b.time_ids["T"] not in [frame[0] for frame in b.start("A", seconds=1)]


def test_a_timekeeper_that_slept_in_a_handover_and_has_no_randomness_is_replaced(bench):
    b = bench(top="key_service.rotate_after_s = 4.5")
    b.wait(100)
    b["T"].random = lambda count: None
    assert b.flows(seconds=0.3)
    assert b.keeping() == "U"


def test_a_node_can_sleep_before_its_first_poll(bench):
    b = bench("A")
    node = b["A"].machine
    node.start()
    node.sleep()
    b["A"].wake()
    assert not node.has(Status.AWAKE)
    assert b.wait(2) == []
