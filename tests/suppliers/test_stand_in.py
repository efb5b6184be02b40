"""The kit and the acceptance test, as a supplier meets them with an ECU that shares no code with secoc."""

import json
import sys
from xml.etree import ElementTree

import pytest

from tests.suppliers.mixed import DELIVERY_KEY, ECHO, plan_mixed
from tests.suppliers.stand_in import COUNTER_DID, give_test_keys
from tests.suppliers.stand_in_faults import FAULTS
from tests.suppliers.stand_in_she import MASTER_SLOT, Memory, She
from tests.suppliers.stand_in_stack import Stack
from tests.support import ROOT, cli

PLANS = {"classic": (), "fd": ("--fd",)}
each_plan = pytest.mark.parametrize("plan", PLANS)

# The test that must fail for each fault. Others may fail with it.
CAUGHT_BY = {
    "NoMacCheck": "refuses_changed_trailers",
    "MacFirstWordOnly": "refuses_changed_trailers",
    "MacOneBitIgnored": "refuses_changed_trailers",
    "MacComparedAsString": "refuses_changed_trailers",
    "MacLengthByStrlen": "refuses_missing_trailers",
    "MacDifferencesCancel": "refuses_changed_trailers",
    "MacEitherHalf": "refuses_changed_trailers",
    "MacOfOnesPasses": "refuses_missing_trailers",
    "UnusedByteIgnored": "refuses_changed_payloads",
    "SamePayloadNotVerified": "refuses_replays",
    "AnyKey": "refuses_wrong_keys",
    "EmptySlotKey": "refuses_wrong_keys",
    "AnyOwnDataId": "refuses_wrong_data_ids",
    "NoFreshnessCheck": "refuses_replays",
    "EqualCounter": "refuses_a_used_counter",
    "LateFrames": "refuses_older_frames",
    "EarlierPeriod": "refuses_earlier_periods",
    "OnlyTheLatestPeriod": "follows_syncs",
    "NoRollover": "takes_a_rollover",
    "SmallWindow": "takes_the_longest_loss",
    "WindowOneShort": "takes_the_longest_loss",
    "CounterOfOneByte": "takes_a_rollover",
    "FreshnessStoredFirst": "takes_frames_after_junk",
    "LocksUpAfterJunk": "takes_frames_after_junk",
    "OpensAfterJunk": "takes_frames_after_junk",
    "OpensAfter255Failures": "takes_frames_after_junk",
    "ForgetsCounterAfterJunk": "takes_frames_after_junk",
    "OpensAfterSilence": "refuses_forgeries_after_silence",
    "ForgetsCounterAfterSilence": "refuses_forgeries_after_silence",
    "OpenUntilSync": "survives_a_power_cut",
    "OpenUntilFirstFrame": "survives_a_power_cut",
    "OpenForFirstOfPeriod": "refuses_forgeries_after_a_sync",
    "ShortTrailer": "refuses_short_frames",
    "ShortPayload": "refuses_short_frames",
    "EmptyTrailer": "refuses_missing_trailers",
    "PayloadWithoutTrailer": "refuses_missing_trailers",
    "PayloadSwapped": "refuses_missing_trailers",
    "SyncUnauthenticated": "refuses_forged_syncs",
    "SyncMacFirstByteOnly": "refuses_forged_syncs",
    "SyncMacMiddleByteIgnored": "refuses_forged_syncs",
    "SyncUnderAnyKey": "refuses_forged_syncs",
    "SyncShort": "refuses_forged_syncs",
    "FirstSyncUnauthenticated": "survives_a_power_cut",
    "NewTripUnauthenticated": "refuses_forged_syncs",
    "TripStoredBeforeVerifying": "survives_a_power_cut",
    "OldSync": "refuses_old_syncs",
    "OldSyncOfThisTrip": "refuses_old_syncs",
    "RepeatedSyncResetsReceiver": "refuses_repeated_syncs",
    "RepeatedSyncResetsSender": "own_counters_never_repeat",
    "NewTripNeedsHigherReset": "follows_syncs",
    "MissedSyncsLockUp": "follows_syncs",
    "TripForgotten": "survives_a_power_cut",
    "TripStoredOnlyAtStart": "survives_a_power_cut",
    "KeysForgotten": "survives_a_power_cut",
    "SendsBeforeSync": "own_counters_never_repeat",
    "OwnCounterRepeats": "own_counters_never_repeat",
    "OwnCounterWraps": "own_counters_never_repeat",
    "OwnMacSometimesWrong": "own_frames_verify",
    "OwnTrailerSometimesMissing": "own_frames_verify",
}
# These depend on the carrier or on the widths of the fields.
ALSO_ON_FD = ["MacFirstWordOnly", "NoRollover", "WindowOneShort", "ShortTrailer", "EmptyTrailer"]
# An echo cannot show that a frame with an unchanged payload was taken.
NEED_A_COUNTER = ["SamePayloadNotVerified"]
BY_ECHO, BY_COUNTER = ("--echo", ECHO), ("--counter", f"Request={COUNTER_DID:#x}")


@pytest.fixture
def kit(tmp_path, plan):
    cli("kit", plan_mixed(tmp_path, *PLANS[plan]), "--node", "Brake", "-o", tmp_path / "kit")
    return tmp_path / "kit"


@pytest.fixture
def start(kit, spawn, tmp_path):
    spawn("bus").expect("listening")
    command = (sys.executable, "-m", "tests.suppliers.stand_in")
    return lambda *options: spawn(
        kit, tmp_path / "memory.json", *options, command=command, env={"PYTHONPATH": str(ROOT)}
    ).expect("running")


@pytest.fixture
def accept(spawn, tmp_path):
    """Runs `test-ecu`, and gives the names of the tests that did not pass, with what they said."""

    def run(ecu, vehicle, *options, status=0):
        junit = tmp_path / "junit.xml"
        cut = f"kill -HUP {ecu.popen.pid}"
        bench = spawn(
            "test-ecu", vehicle, "--node", "Brake", "--power-cycle", cut, "--junit", junit, *options
        )
        ended = bench.popen.wait()
        assert ecu.popen.poll() is None, ecu.err
        assert ended == status and "Traceback" not in bench.err, bench.out + bench.err
        cases = list(ElementTree.parse(junit).iter("testcase"))
        assert set(CAUGHT_BY.values()) <= {case.get("name") for case in cases}
        return {
            kind: {case.get("name"): found.get("message") for case in cases for found in case.iter(kind)}
            for kind in ("failure", "error", "skipped")
        }

    return run


ALL_PASSED = {"failure": {}, "error": {}, "skipped": {}}


def read(kit, name):
    return json.loads((kit / name).read_text())


def frames_of(step):
    return [(int(can_id, 16), bytes.fromhex(data)) for can_id, data in map(split, step["frames"])]


def split(text):
    can_id, _, data = text.partition("#")
    return can_id, data[2:] if data.startswith("#") else data


@each_plan
@pytest.mark.parametrize("name", ["Request", "Status"])
def test_the_stand_in_agrees_with_the_message_vectors(kit, tmp_path, name):
    tables, she = read(kit, "secoc.json"), She(Memory(tmp_path / "memory.json"))
    give_test_keys(she, tables)
    stack = Stack(tables, she, receives=name, sends=name)
    (steps,) = [entry["steps"] for entry in read(kit, "vectors.json")["messages"] if entry["name"] == name]
    assert {step["accept"] for step in steps} == {True, False}
    for step in steps:
        taken = [stack.on_frame(*frame) for frame in frames_of(step)]
        assert any(taken) == step["accept"], step["what"]
        if step["accept"] and not step.get("sync"):
            assert stack.payload.hex() == step["payload"]
            assert int.from_bytes(stack.freshness(*stack.last)) == int(step["freshness"], 16)
            assert stack.secure(stack.payload, *stack.last) == frames_of(step)


@each_plan
def test_the_stand_in_agrees_with_the_she_vectors(kit, tmp_path):
    tables, she = read(kit, "secoc.json"), She(Memory(tmp_path / "memory.json"))
    she.put(MASTER_SLOT, bytes(16))
    for vector in read(kit, "vectors.json")["she"]:
        update = [bytes.fromhex(vector[part]) for part in ("m1", "m2", "m3")]
        assert she.update(*update).hex() == vector["m4"] + vector["m5"]
        assert she.update(*update) is None
    assert she.slot(MASTER_SLOT)["key"] == tables["she"]["test_master_key"]
    assert all(she.mac_key(key["slot"]).hex() == key["test_key"] for key in tables["keys"])


@pytest.mark.slow
@each_plan
def test_it_passes_with_the_keys_that_the_maker_loads(start, accept, tmp_path):
    vehicle = tmp_path / "vehicle.toml"
    ecu = start("--master-key", DELIVERY_KEY.hex())
    cli("provision", vehicle)
    cli("keys", "load", vehicle, "Brake", "--auth-key", tmp_path / "delivery.hex")
    assert accept(ecu, vehicle, *BY_ECHO) == ALL_PASSED


@pytest.mark.slow
@each_plan
def test_it_passes_on_the_bench_of_the_kit_and_does_so_again(kit, start, accept):
    ecu = start("--test-keys")
    for _ in range(2):
        assert accept(ecu, kit / "bench" / "vehicle.toml", "--test-keys", *BY_ECHO) == ALL_PASSED


@pytest.mark.slow
@each_plan
def test_it_passes_with_a_counter_in_place_of_the_echo(kit, start, accept):
    ecu = start("--test-keys")
    assert accept(ecu, kit / "bench" / "vehicle.toml", "--test-keys", *BY_COUNTER) == ALL_PASSED


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["classic"])
def test_a_second_run_replaces_the_results_of_the_first(kit, spawn, tmp_path):
    spawn("bus").expect("listening")
    options = ("--node", "Brake", "--test-keys", *BY_ECHO, "--timeout", 1, "--junit", tmp_path / "junit.xml")
    for _ in range(2):
        bench = spawn("test-ecu", kit / "bench" / "vehicle.toml", *options)
        assert bench.wait() == 1, bench.err  # no ECU is running


def test_every_fault_is_in_the_table():
    assert CAUGHT_BY.keys() == FAULTS.keys()


@pytest.mark.faults
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("plan", "fault"), [("classic", fault) for fault in CAUGHT_BY] + [("fd", fault) for fault in ALSO_ON_FD]
)
def test_a_planted_fault_fails_the_right_test(kit, start, accept, fault):
    ecu = start("--test-keys", "--fault", fault)
    witness = BY_COUNTER if fault in NEED_A_COUNTER else BY_ECHO
    results = accept(ecu, kit / "bench" / "vehicle.toml", "--test-keys", *witness, status=1)
    assert CAUGHT_BY[fault] in results["failure"], results
