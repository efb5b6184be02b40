"""Recordings that begin anywhere, runs that are replayed into them, and an analyst's keys."""

import json
import random
import shutil
from contextlib import ExitStack, closing

import can
import pytest

from dbc.config.load import load_vehicle
from gateway.daemons.keyserver import KeyServer
from keymgmt.session.keyring import Keyring
from keymgmt.session.time.frames import Beacon, RunId, beacon_frames
from keymgmt.storage.folder import open_store
from tests.support import arrives, cli, cli_json, frame, message, quiet, until, write_vehicle

DBC = message(length=4) + 'BA_ "GenMsgCycleTime" BO_ 256 10;\n'


class Recorder:
    protect_options = ()

    def __init__(self, folder, top=""):
        self.folder = folder
        self.path = write_vehicle(
            folder, 'timekeepers = ["B"]\nmessages.Door = {}', DBC, f'key_service.node = "S"\n{top}', 2
        )
        cli("provision", self.path)

    def drive(self, seconds=6, start=0):
        """The lines of a new drive, with 100 frames a second."""
        lines = (f"({start + n / 100:.6f}) pt 100#{n:08X}\n" for n in range(100 * seconds))
        (self.folder / "plain.log").write_text("".join(lines))
        protected = cli("protect", self.path, self.folder / "plain.log", "-o", "-", *self.protect_options)
        return protected.stdout.splitlines()

    def log(self, lines, name="cut.log"):
        (self.folder / name).write_text("\n".join(lines) + "\n")
        return self.folder / name

    def verify(self, lines, *options):
        result = cli("verify", self.path, self.log(lines), "--json", *options, status=None)
        report = json.loads(result.stdout)
        assert result.exit_code == bool(
            report["rejected"] or report["replayed_runs"] or not report["verified"]
        )
        return report


class StaticRecorder(Recorder):
    protect_options = ("--stored-keys",)

    def __init__(self, folder, profile):
        toml = (
            'sync = { id = 0x00F, key = "k", master = "A", period_ms = 1000 }\n'
            f'messages.Door = {{ profile = "{profile}", key = "k", data_id = 0x100 }}'
        )
        self.folder, self.path = folder, write_vehicle(folder, toml, DBC, format=2)
        (folder / "k.hex").write_text(bytes(range(16)).hex())
        cli("provision", self.path)
        cli("keys", "import", self.path, "k", folder / "k.hex")


@pytest.fixture
def r(tmp_path):
    return Recorder(tmp_path)


def time_of(line):
    return float(line[1 : line.index(")")])


def between(lines, start, end=float("inf")):
    return [line for line in lines if start <= time_of(line) < end]


def moved(lines, seconds):
    return [f"({time_of(line) + seconds:.6f}){line.partition(')')[2]}" for line in lines]


def data_frames(lines):
    return sum(" 100#" in line for line in lines)


def counts(report):
    return report["verified"], report["rejected"], report["replayed_runs"]


@pytest.mark.parametrize("start", [0.5, 1.05, 1.7, 2.95])
def test_every_frame_verifies_wherever_the_log_begins(r, plane, start):
    cut = between(r.drive(), start)
    assert counts(r.verify(cut)) == (data_frames(cut), 0, 0)


def test_also_across_changes_of_run(tmp_path):
    r = Recorder(tmp_path, "key_service.rotate_after_s = 4")
    lines = r.drive(14)
    for start in (3.5, 4.5, 6.5, 8.1):
        cut = between(lines, start)
        assert counts(r.verify(cut)) == (data_frames(cut), 0, 0)


def test_also_from_a_pipe(r):
    cut = between(r.drive(), 1.7)
    assert (
        f"{data_frames(cut)} verified, 0 rejected" in cli("verify", r.path, "-", stdin="\n".join(cut)).stdout
    )


def test_also_with_keys_that_have_been_replaced_since(r):
    cut = between(r.drive(), 1.7)
    for _ in range(6):
        cli("keys", "replace", r.path, "A")
        cli("provision", r.path)
    assert counts(r.verify(cut)) == (data_frames(cut), 0, 0)


def test_a_forgery_or_a_replay_among_the_first_frames_is_found(r, plane):
    cut = between(r.drive(), 1.7)
    forged = cut[0].replace("100#0", "100#8")
    assert r.verify([forged, *cut[:5], cut[3], *cut[5:]])["reasons"] == {"bad_mac": 1, "replay": 1}


def test_explain_starts_anywhere_too(r):
    cut = between(r.drive(), 1.7)
    assert cli_json("explain", r.path, "--log", r.log(cut), "--line", 1)["verdict"] == "verified"


class TestUnderAStaticSync:
    @pytest.fixture(params=["autosar-3", "toyota"])
    def r(self, tmp_path, request):
        return StaticRecorder(tmp_path, request.param)

    @pytest.mark.parametrize("start", [0.5, 1.05, 1.7, 2.95])
    def test_every_frame_verifies_wherever_the_log_begins(self, r, start):
        cut = between(r.drive(), start)
        assert counts(r.verify(cut)) == (data_frames(cut), 0, 0)

    def test_also_from_a_pipe_and_for_explain(self, r):
        cut = between(r.drive(), 1.7)
        assert ", 0 rejected" in cli("verify", r.path, "-", stdin="\n".join(cut)).stdout
        assert cli_json("explain", r.path, "--log", r.log(cut), "--line", 1)["verdict"] == "verified"

    def test_a_forgery_a_replay_and_a_forged_sync_among_the_first_frames_are_found(self, r):
        cut = between(r.drive(), 1.7)
        sync = next(line for line in cut if " 00F#" in line).partition(")")[2]
        forged = [line[:-1] + f"{int(line[-1], 16) ^ 1:X}" for line in (cut[0], f"(1.700000){sync}")]
        report = r.verify([*forged, *cut[:5], cut[3], *cut[5:]])
        assert report["verified"] == data_frames(cut)
        assert (report["reasons"], report["control_rejected"]) == ({"bad_mac": 1, "replay": 1}, {"sync": 1})

    def test_the_end_of_an_earlier_trip_is_not_taken_for_a_forgery(self, r):
        lines = r.drive()
        assert r.verify(between(lines, 5.9) + moved(lines, 6))["reasons"] == {"no_sync": 10}


class TestReplayedRuns:
    def test_one_drive_after_another_is_none(self, r):
        assert counts(r.verify(r.drive() + between(r.drive(start=100), 104.5)))[2] == 0

    def test_the_middle_of_an_older_drive(self, r, plane):
        old, new = between(r.drive(), 3.9, 5.5), r.drive()
        assert counts(r.verify(sorted(new + old, key=time_of))) == (600, data_frames(old), 1)

    def test_its_start_is_found_out_within_a_period(self, r):
        old, new = moved(r.drive(3), 2.503), r.drive()
        verified, _, replayed = counts(r.verify(sorted(new + old, key=time_of)))
        assert replayed == 1
        assert 600 <= verified <= 700

    def test_the_rest_of_a_run_that_had_ended(self, r):
        first, second = r.drive(), r.drive(start=100)
        rest = moved(between(first, 3), 200)
        assert counts(r.verify(between(first, 0, 3) + second + rest)) == (900, data_frames(rest), 1)

    def test_one_from_before_a_revocation(self, r):
        old = r.drive(start=100)
        cli("keys", "replace", r.path, "A")
        cli("provision", r.path)
        assert counts(r.verify(r.drive() + old)) == (600, 600, 1)


class TestBeaconsOfAKeyHolder:
    def beacon(self, r, time, number, period):
        with open_store(vehicle := load_vehicle(r.path), "@service", "read") as store:
            key = store.ledger.keys["sync/pt"].current
            opened = Keyring(store, "@service", lambda: store.ledger.storage_key, None).opened("sync/pt", key)
            frames = beacon_frames(opened, Beacon(RunId("pt", "B", number.to_bytes(8)), period, False))
        return [
            f"({time}.0) pt {vehicle.buses['pt'].time_ids['pt', 'B']:03X}#{each.hex()}" for each in frames
        ]

    def test_period_0_is_no_trouble(self, r):
        head, tail = self.beacon(r, 0, 1, 0)
        assert r.verify([head.split("#")[0] + "#9FFF000000000000", head, tail])["control_rejected"] == {
            "sync": 1
        }

    def test_nor_a_run_that_is_back_after_hundreds(self, r):
        runs = [line for n in range(259) for line in self.beacon(r, 4 * n, n, 1)]
        assert r.verify(runs + self.beacon(r, 4 * 259, 0, 2))["verified"] == 0


class TestAnAnalyst:
    @pytest.fixture
    def given(self, r):
        def extract(lines):
            cli("keys", "extract", r.path, r.log(lines), "-o", r.folder / "drive.keys")
            shutil.rmtree(r.folder / "keys")
            return "--drive-keys", r.folder / "drive.keys"

        return extract

    @pytest.mark.slow
    def test_verifies_and_explains_that_drive_with_no_store(self, r, given, plane):
        cut = between(r.drive(), 1.7)
        keys = given(cut)
        assert counts(r.verify(cut, *keys)) == (data_frames(cut), 0, 0)
        assert counts(r.verify([cut[0].replace("100#0", "100#8"), *cut[1:]], *keys))[1] == 1
        cli("explain", r.path, "--log", r.log(cut), "--line", 1, *keys)

    def test_and_no_other(self, r, given):
        other, keys = r.drive(), given(r.drive())
        assert r.verify(other, *keys)["verified"] == 0

    def test_nor_the_drive_of_a_beacon_that_was_replayed_unnoticed(self, r, given):
        other = r.drive()
        keys = given([line for line in between(other, 2, 3) if " 100#" not in line] + r.drive(start=100))
        assert r.verify(other, *keys)["verified"] == 0

    def test_gets_no_key_of_a_run_that_was_replayed(self, r, given):
        old = r.drive()
        keys = given(sorted(r.drive() + moved(between(old, 0, 2), 2.503), key=time_of))
        assert r.verify(old, *keys)["verified"] == 0


@pytest.mark.slow
def test_the_services_history_has_gcm_keys_and_the_order_of_drives(tmp_path):
    toml = 'data_bitrate = 2_000_000\nmessages.Door.algorithm = "gcm"'
    path = write_vehicle(tmp_path, toml, top='key_service = { node = "S", sync_period_ms = 100 }')
    cli("provision", path)

    def drive(name):
        with ExitStack() as stack:
            stack.enter_context(closing(KeyServer(load_vehicle(path), quiet)))
            a, b = (stack.enter_context(can.Bus("pt", "secoc", vehicle=path, node=node)) for node in "AB")
            arrives(a, b, frame(0x100, b"warm"))
            wire, log = (
                stack.enter_context(can.Bus("pt", "softcan")),
                stack.enter_context(can.Logger(tmp_path / name)),
            )
            last = a.status()["period"] + 3
            until(lambda: arrives(a, b, frame(0x100, b"data")) and a.status()["period"] > last)
            while got := wire.recv(0):
                log(got)
        return (tmp_path / name).read_text().splitlines()

    first, second = drive("first.log"), drive("second.log")
    assert cli_json("verify", path, tmp_path / "first.log")["verified"] == data_frames(first)
    (tmp_path / "both.log").write_text("\n".join(second + moved(first, 60)))
    assert counts(cli_json("verify", path, tmp_path / "both.log", status=1)) == (
        data_frames(second),
        data_frames(first),
        1,
    )


@pytest.mark.slow
def test_the_rav4_drive_cut_at_100_places(corpus, tmp_path):
    plain, secured, cut = (
        corpus / "logs" / "rav4-powertrain-60s.log",
        tmp_path / "secured.log",
        tmp_path / "cut.log",
    )
    cli("plan", corpus / "dbc" / "toyota_new_mc_pt_generated.dbc", "--log", plain, "-o", tmp_path)
    cli("provision", tmp_path)
    cli("protect", tmp_path, plain, "-o", secured)
    lines, rng, worst = secured.read_text().splitlines(), random.Random(21), 0
    last_beacon = max(n for n, line in enumerate(lines) if " 010#5" in line)
    for start in rng.sample(range(last_beacon), 100):
        rest = lines[start:]
        target = rng.choice([n for n, line in enumerate(rest) if " 260#" in line])
        cut.write_text("\n".join(rest) + "\n")
        clean = cli_json("verify", tmp_path, cut, status=None)
        worst = max(
            worst, (clean["rejected"] + clean["unfinished"]) / (clean["verified"] + clean["rejected"])
        )
        rest[target] = rest[target][:-1] + f"{int(rest[target][-1], 16) ^ 1:X}"
        cut.write_text("\n".join(rest) + "\n")
        forged = cli_json("verify", tmp_path, cut, status=1)
        assert forged["reasons"]["bad_mac"] == clean["reasons"].get("bad_mac", 0) + 1
    print(f"at worst {worst:.3%} lost")
    assert worst <= 0.03
