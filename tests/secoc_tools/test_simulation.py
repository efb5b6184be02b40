import math
import os
import subprocess
import sys
from contextlib import suppress
from random import Random

import pytest
from msgspec.structs import replace

from dbc.config.load import SAMPLE_TRUCK, load_vehicle
from dbc.errors import SecocError
from keymgmt.records import Ledger
from keymgmt.session.changes import Changes
from keymgmt.session.time import frames as time_frames
from keymgmt.session.time.sleep import Sleep
from keymgmt.session.time.timekeeper import Timekeeper
from secoc.core.carriers.ends import Sender
from secoc.core.freshness.periods import PeriodCounter
from secoc.core.single_counters import SingleCounters
from secoc.core.static_keys import StaticKeys
from secoc.core.verifier import Rejected, Verifier
from secoc_tools.simulation.campaign import simulate
from secoc_tools.simulation.wires import Controller
from secoc_tools.simulation.world import World
from tests.soak.restarts import Drive
from tests.support import MIXED, cli, cli_json


@pytest.mark.parametrize(("vehicle", "seeds"), [(MIXED, 8), (SAMPLE_TRUCK, 2)])
@pytest.mark.slow
def test_a_few_seeds_hold(vehicle, seeds):
    result = cli_json("simulate", vehicle, "--seed", 1, "--seeds", seeds)
    assert result["violations"] == []
    assert result["delivered"] > 1000
    assert result["restarts"] > 10


@pytest.mark.slow
def test_a_seed_replays_exactly_in_another_process():
    command = [sys.executable, "-m", "secoc_tools", "simulate", MIXED, "--seed", "5", "--json"]
    output = subprocess.run(
        command, env=os.environ | {"PYTHONHASHSEED": "7"}, capture_output=True, text=True, check=True
    )
    assert output.stdout == cli(*command[3:]).stdout


def no_replay_check(patch):
    patch.setattr(PeriodCounter, "accept", lambda self, value: None)


def state_moved_before_the_mac(patch):
    verify = Verifier.verify

    def eager(self, payload, trailer, can_id, arrived):
        ahead = [
            (fresh, fresh.candidates(self.codec.read_trailer(trailer)[0])) for _, fresh in self.keying.keys
        ]
        verdict = verify(self, payload, trailer, can_id, arrived)
        for freshness, values in ahead if isinstance(verdict, Rejected) else ():
            for value in values[:1]:
                with suppress(SecocError):  # a full disk
                    freshness.accept(value)
        return verdict

    patch.setattr(Verifier, "verify", eager)


def no_mac_check(patch):
    patch.setattr("secoc.core.pdu.compare_digest", lambda a, b: True)


def trip_filed_under_the_sync_alone(patch):
    subjects = StaticKeys._period_subjects
    patch.setattr(StaticKeys, "_period_subjects", lambda self, bus: subjects(self, bus)._replace(messages=[]))


def route_that_shifts_the_payload(patch):
    patch.setattr(
        Sender, "resign", lambda self, can_id, payload, *rest: self.send(can_id, b"\3" + payload[:-1], *rest)
    )


def never_asks_again(patch):
    patch.setattr("keymgmt.session.time.clock.SILENT_PERIODS", 1000)
    patch.setattr("keymgmt.session.time.clock.Clock.doubt", lambda *_: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "invariant"),
    [
        (no_mac_check, 1),
        (no_replay_check, 2),
        (state_moved_before_the_mac, 4),
        (never_asks_again, 9),
        (trip_filed_under_the_sync_alone, 3),
        (route_that_shifts_the_payload, 1),
    ],
)
def test_the_observer_catches_planted_bugs(monkeypatch, plant, invariant):
    plant(monkeypatch)
    results = (simulate(load_vehicle(MIXED), seed) for seed in range(40))
    caught = next(result for result in results if invariant in [v["invariant"] for v in result["violations"]])
    assert len(caught["trace"]) > 50


def same_floor_after_a_restart(patch):
    patch.setattr(Timekeeper, "_floor", lambda self, run, *_: run.period)


def answer_for_any_nonce(patch):
    answer = time_frames.answer_frame
    patch.setattr(time_frames, "answer_frame", lambda *fields: answer(*fields[:-1], b""))


def sender_switches_first(patch):
    patch.setattr("keymgmt.session.pages.keys_to_hold", lambda state, need: state.keys[-1:] if state else [])


def revocation_that_keeps_keys(patch):
    patch.setattr(Ledger, "revoking", lambda self, node: replace(self, chain=(*self.chain, bytes(16))))


def time_that_never_rests(patch):
    patch.setattr(Sleep, "timekeeper_rests_at", math.inf)


def update_that_forgets_the_earlier_files(patch):
    patch.setattr(Ledger, "taking", lambda self, version: replace(self, version=version))


def finish_that_changes_no_key(patch):
    patch.setattr(Changes, "_has_lost_a_holder", lambda self, subject: False)


def working_key_for_any_layout(patch):
    patch.setattr("keymgmt.session.derivation.layout_digest", lambda message: bytes(8))


@pytest.mark.parametrize(
    ("plant", "invariant"),
    [
        (same_floor_after_a_restart, 2),
        (answer_for_any_nonce, 2),
        (sender_switches_first, 8),
        (revocation_that_keeps_keys, 1),
        (time_that_never_rests, 11),
        (update_that_forgets_the_earlier_files, 9),
        (finish_that_changes_no_key, 9),
        (working_key_for_any_layout, 10),
    ],
)
@pytest.mark.slow
def test_the_observer_catches_bugs_planted_in_the_key_protocol(monkeypatch, plant, invariant):
    plant(monkeypatch)
    results = (simulate(load_vehicle(MIXED), seed) for seed in range(60))
    assert any(invariant in [each["invariant"] for each in result["violations"]] for result in results)


@pytest.mark.parametrize("plant", [None, same_floor_after_a_restart, answer_for_any_nonce])
def test_the_run_of_restarts_catches_replays(monkeypatch, plant):
    if plant:
        plant(monkeypatch)
    monkeypatch.setattr("tests.soak.restarts.ROUNDS", 100)
    violations = Drive(load_vehicle(MIXED), seed=1).run().observer.violations
    assert {violation["invariant"] for violation in violations} == ({2} if plant else set())


@pytest.mark.parametrize("planted", [True, False])
def test_the_observer_forgives_no_replay_of_what_came_after_a_failed_checkpoint(monkeypatch, planted):
    if planted:
        monkeypatch.setattr(SingleCounters, "_permit", lambda *_: None)
    world, recorded = World(load_vehicle(MIXED)), []
    brake, wire = world.nodes["Brake"], world.wires["front"]
    wire.on_frame = lambda frame: recorded.append(frame) if frame[0] == 0xC0 else None
    world.start()
    world.start_traffic(0.2)
    world.schedule.run(0.5)
    brake.hardware.disk_full = True
    world.schedule.run(3)
    world.nodes["Legacy"].stop()
    brake.stop()
    brake.start()
    brake.hardware.disk_full = False
    Controller(wire, "intruder", None, None).transmit(*recorded[-1])
    world.schedule.run(0.01)
    assert [violation["invariant"] for violation in world.observer.violations] == [2] * planted


def test_running_nodes_lose_nothing_through_rotations_and_a_service_restart():
    world = World(load_vehicle(SAMPLE_TRUCK))
    world.start()
    world.schedule.run(1.5)
    world.start_traffic(0.1)
    for step in ("rotate", "rotate", "stop", "", "", "", "start", "", "rotate"):
        world.service.command(lambda station: station.rotate()) if step == "rotate" else getattr(
            world.service, step, lambda: None
        )()
        world.schedule.run(1)
    assert world.service.hardware.keys.ledger.generation == 4
    assert world.observer.delivered > 3000
    assert not any(host.events["rejected"] or host.events["not_sent"] for host in world.nodes.values())


def test_a_flood_of_junk_changes_nothing():
    world, random = World(load_vehicle(SAMPLE_TRUCK)), Random(1)
    world.inspect_rejections = False
    world.start()
    world.schedule.run(1.5)
    world.start_traffic(0.05)
    bus, joins = world.vehicle.buses["chassis"], world.service.events["joined"]
    flooder = Controller(world.wires["chassis"], "flood", None, None)
    ids, genuine = list(bus.security_ids), []
    world.wires["chassis"].on_frame = lambda frame: (
        genuine.append(frame[0]) if world.schedule.trace[-1][1] != "flood" else flood()
    )

    def flood():
        flooder.transmit(random.choice(ids), random.randbytes(random.choice((8, 8, 12, 16))), 5)

    brake = world.nodes["Brake"].machine.receivers[bus.messages["BrakeRequest"]].verifier
    flood()
    world.schedule.run(2)
    assert brake.verified == genuine.count(0x80) > 30
    assert brake.rejected.total() > 200
    assert world.service.hardware.keys.ledger.generation == 1
    assert world.service.events["joined"] == joins
    assert world.observer.violations == []
