"""No output destroys a file that matters, exit 0 means that it worked, and a file's text stays text."""

import shutil
import subprocess
import sys

import can
import pytest

from tests.garage import DBC, REQUEST, Garage, drained
from tests.support import arrives, cli, cli_json

WRITERS = {
    "keys export": ["keys", "export", "vehicle", "Brake", "-o"],
    "keys backup": ["keys", "backup", "vehicle", "--passphrase-file", "phrase", "-o"],
    "keys extract": ["keys", "extract", "vehicle", "drive.log", "-o"],
    "check": ["check", "vehicle", "--html"],
    "export-wireshark": ["export-wireshark", "vehicle", "-o"],
    "protect": ["protect", "vehicle", "drive.log", "-o"],
    "verify": ["verify", "vehicle", "drive.log", "-o"],
    "bench": ["bench", "vehicle", "--seconds", "0.001", "-o"],
}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    garage = Garage(tmp_path)
    (tmp_path / "plain.log").write_text("".join(f"({n / 10}) pt 100#{n:08X}\n" for n in range(30)))
    cli("protect", "vehicle", "plain.log", "-o", "drive.log")
    return garage


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", WRITERS)
def test_no_output_replaces_what_matters(here, name):
    other = here.copy("other")
    here.run("export", "Cruise", "-o", "cruise.img")
    here.run("dev-ca", "-o", "ca")
    (here.folder / "link.log").symlink_to(here.keys / "Brake" / "store.json")
    shutil.copy(here.keys / "Brake" / "store.json", "copy.log")
    targets = [
        here.file,
        here.dbc,
        other / "vehicle.toml",
        other / "pt.dbc",
        "link.log",
        "copy.log",
        "cruise.img",
        "ca/ca.key",
    ]
    targets += [here.keys / "@service" / "store.json", here.keys / "Brake" / "counters.json"]
    targets += [each for each in ("drive.log", "phrase") if each in WRITERS[name]]
    before = contents(here.folder)
    for target in targets:
        cli(*WRITERS[name], target, status=2)
    assert contents(here.folder) == before


def test_a_backup_replaces_only_an_earlier_one_of_its_own_store(here):
    here.with_phrase("backup", "-o", "own")
    here.with_phrase("backup", "-o", "own")
    assert "a backup" in cli(*WRITERS["check"], "own", status=2).stderr
    shutil.rmtree(here.keys)
    cli("provision", "vehicle")
    assert "another vehicle's" in here.with_phrase("backup", "-o", "own", status=2).stderr


@pytest.mark.parametrize("name", ["keys export", "keys backup", "check", "export-wireshark", "verify"])
def test_an_output_follows_a_link(here, name):
    (here.folder / "link.log").symlink_to("target")
    cli(*WRITERS[name], "link.log")
    assert (here.folder / "link.log").is_symlink()
    assert (here.folder / "target").stat().st_size


class TestExitStatus:
    @pytest.mark.parametrize("frames", [["555#00"], ["100#00000000"], ["555#00", "100#00000000"]])
    def test_verify_fails_when_nothing_has_verified(self, here, frames):
        cli("verify", "vehicle", "-", stdin="".join(f"(1) pt {each}\n" for each in frames), status=1)

    def test_or_when_a_message_came_only_bare(self, here):
        log = (here.folder / "drive.log").read_text() + "(2.9) pt 200#00000000\n"
        assert cli_json_of(log)["only_bare"] == ["pt/Volume"]

    @pytest.mark.slow
    @pytest.mark.parametrize("output", [[], ["-o", "-"], ["--json"]])
    def test_or_for_a_forged_log_whose_reader_has_left(self, here, output):
        here.edit("100#0000001D", "100#0000001E", here.folder / "drive.log")
        command = [sys.executable, "-m", "secoc_tools", "verify", "vehicle", "drive.log", *output]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as verify:
            verify.stdout.close()
            assert verify.wait() != 0

    def test_protect_fails_when_it_has_protected_nothing(self, here):
        cli("protect", "vehicle", "-", "-o", "-", stdin="(1) pt 555#00\n", status=1)

    def test_rotate_fails_while_a_message_keeps_its_key(self, garage):
        garage.start_service()
        for node in ("Brake", "Cruise"):
            garage.start(node)
        garage.settle()
        assert "wait for Radio" in garage.run("rotate", status=1).stdout
        garage.start("Radio")
        garage.settle()
        garage.run("rotate")


def cli_json_of(log):
    with open("edited.log", "w") as file:
        file.write(log)
    return cli_json("verify", "vehicle", "edited.log", status=1)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["rotate", "revoke"])
@pytest.mark.parametrize("log_has_the_change", [False, True])
def test_keys_that_are_older_than_the_log_are_no_attack(garage, open_bus, change, log_has_the_change):
    old, wire = garage.copy("old"), open_bus("pt")
    garage.start_service()
    brake, cruise, _ = map(garage.start, ("Brake", "Cruise", "Radio"))
    garage.settle()
    assert arrives(cruise, brake, REQUEST)
    garage.run(*{"rotate": ["rotate"], "revoke": ["revoke", "Radio"]}[change])
    if change == "revoke":
        garage.stop("Radio")
    garage.settle()
    if not log_has_the_change:
        drained(wire, 0.02)
    assert arrives(garage.start("Cruise"), brake, REQUEST)
    with can.Logger(garage.folder / "drive.log") as log:
        for each in drained(wire, 0.02):
            log(each)
    result = cli("verify", old, garage.folder / "drive.log", status=1)
    assert "older than the log" in result.output
    assert "bad_mac" not in result.output
    cli("verify", garage.vehicle, garage.folder / "drive.log")


def test_a_forgery_among_genuine_frames_is_not_blamed_on_the_keys(here):
    result = cli_json_of((here.folder / "drive.log").read_text().replace("100#0000001D", "100#0000001E"))
    assert (result["reasons"], result["unknown_keys"]) == ({"bad_mac": 1}, [])


@pytest.mark.parametrize("code", ["\x1b]0;owned\x07", "\x9b2J", "\u202e"])
@pytest.mark.parametrize(
    "dbc",
    [
        DBC + 'BA_ "SC_{}" BO_ 256 1;\n',
        DBC + 'BA_DEF_ BO_ "SC_{}" INT 0 1;\nBA_ "SC_{}" BO_ 256 1;\n',
        DBC.replace("Volume", "Vol{}ume"),
        DBC.replace("Radio", "Ra{}dio"),
        DBC.replace("Value : 0|8", "Va{}lue : 99|8"),
        DBC + "{} nonsense\n",
    ],
)
def test_a_files_text_never_reaches_the_terminal_as_codes(tmp_path, monkeypatch, dbc, code):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.dbc").write_text(dbc.replace("{}", code))
    for command in (["plan", "a.dbc", "-o", "v"], ["check", "v"], ["provision", "v"], ["doctor", "v"]):
        assert code[0] not in cli(*command, status=None, color=True).output


def test_nor_does_a_logs(here):
    log = (here.folder / "drive.log").read_text().replace(" pt ", " \x1b[2J ")
    assert "\x1b" not in cli("verify", "vehicle", "-", "-o", "-", stdin=log, status=None, color=True).output
