"""The tutorial and the how-to pages, followed as a reader would follow them."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual.pages import Terminals, blocks, shell
from tests.support import QUIET, ROOT, arrives, cli, cli_json, frame, until

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tutorial(tmp_path):
    """The folder as the tutorial's first two steps leave it."""
    cli("demo", "--copy-to", tmp_path / "sample")
    cli("plan", tmp_path / "sample" / "chassis.dbc", "-o", tmp_path / "vehicle")
    cli("provision", tmp_path / "vehicle")
    return tmp_path


def append(path, text):
    Path(path).write_text(f"{Path(path).read_text()}\n{text}")


def test_the_tutorial(spawn):
    page = Terminals("tutorial.md", spawn)
    page.run("demo", "plan", "check", "provision")
    service = page.start("keyserver").expect("started:")
    brake = page.start("dump")
    until(lambda: cli_json("keys", "status", "vehicle", status=None)["nodes"]["Brake"] == "joined")
    page.run("send")
    brake.expect("Deceleration").expect("verified")
    (program,) = blocks("tutorial.md", "python")
    subprocess.run([sys.executable, "-c", program], check=True)
    brake.expect("verified", count=2).expect("rejected")
    page.run("keys rotate", status=1)
    brake.stop()
    service.stop()

    page.run("plan", "provision")
    page.start("gateway").expect("started:")
    doors = page.start("dump")
    until(lambda: cli_json("keys", "status", "two-buses", status=None)["nodes"]["Doors"] == "joined")
    page.run("send")
    doors.expect("Speed").expect("verified", count=20)
    page.start("top").expect("VehicleSpeed")
    assert not page.left


def test_the_factory(tmp_path, spawn):
    cli("demo", "--copy-to", "vehicle")
    (tmp_path / "vins.txt").write_text("VIN1\nVIN2\n")
    page = Terminals("factory.md", spawn)
    page.run("provision", "provision")
    manifests = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("manifest.json")}
    assert manifests == {"stores", "line-7", "line-7/VIN1", "line-7/VIN2"}
    assert not page.left


def test_the_workshop(tmp_path, spawn):
    cli("demo", "--copy-to", "vehicle")
    cli("provision", "vehicle")
    (tmp_path / "phrase").write_text("correct horse")
    page = Terminals("workshop.md", spawn)
    gateway = spawn("gateway", "vehicle").expect("started:")
    page.run("keys replace", "keys backup")
    gateway.stop()
    page.run("keys restore")
    gateway = spawn("gateway", "vehicle").expect("started:")
    page.run("keys recover")
    gateway.stop()

    shutil.rmtree("vehicle/keys")
    page.run("keys restore", "keys replace")
    page.start("gateway").expect("started:")
    page.run("keys recover")
    until(lambda: cli_json("keys", "status", "vehicle", status=None)["nodes"]["Gateway"] == "joined")
    assert not page.left


def test_debugging(tutorial):
    record, verify, explain = blocks("debugging.md", "sh")
    shell(record)
    verify, explain = shell(verify, status=1), shell(explain, status=1)
    last_line = len((tutorial / "drive.log").read_text().splitlines())
    assert f"drive.log:{last_line}: rejected chassis/BrakeRequest: bad_mac" in verify.stderr
    assert "the frame was altered" in " ".join(explain.stdout.split())


def test_sleep(tutorial, spawn):
    spawn("keyserver", tutorial / "vehicle", *QUIET).expect("started:")
    (program,) = blocks("sleep.md", "python")
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert said.splitlines() == ["asleep: True", "asleep: False"]


def test_failures(tutorial, spawn):
    spawn("keyserver", tutorial / "vehicle", *QUIET).expect("started:")
    (program,) = blocks("failures.md", "python")
    assert "falling back" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_the_gateway_and_the_proxy(tutorial, spawn, open_bus):
    cli("plan", "sample/chassis.dbc", "sample/body.dbc", "-o", "two-buses")
    cli("provision", "two-buses")
    (route,) = blocks("gateway.md", "toml")
    append("two-buses/vehicle.toml", route)
    page = Terminals("gateway.md", spawn)
    page.run("check", "provision")
    page.start("gateway").expect("started:")
    dashboard = page.start("dump").expect("Listening")
    page.run("send")
    dashboard.expect("verified Pressure=12.5")
    page.start("proxy").expect("started:")
    assert arrives(open_bus("vcan0"), open_bus("body", "two-buses", "Doors"), frame(0xB0, b"ab"), 0x140)
    assert not page.left


def test_another_makers_ecu(tutorial, spawn, open_bus):
    (settings,) = blocks("dialects.md", "toml")
    Path("supplier").mkdir()
    Path("supplier/vehicle.toml").write_text(settings)
    good, bad, live = blocks("dialects.md", "sh")
    assert "verified" in shell(good).stdout
    assert 'data_id_byte_order = "little"' in shell(bad, status=1).stdout
    store, listen = live.splitlines()
    shell(store)
    brake = spawn(*listen.split()[1:]).expect("Listening")
    open_bus("chassis").send(frame(0x80, bytes.fromhex("C409010001622E70")))
    brake.expect("BrakeRequest verified Deceleration=2.5")


def test_a_suppliers_ecu(spawn, open_bus):
    page, path = Terminals("suppliers.md", spawn), Path("mixed/vehicle.toml")
    page.run("demo", "plan", "export-arxml", "plan")
    path.write_text(path.read_text().replace("[nodes.Brake]\n", blocks("suppliers.md", "toml")[0]))
    page.run("kit")
    (stand_in,) = (block.split() for block in blocks("suppliers.md", "sh") if block.startswith("python"))
    for wrong in (["mixed", "Brak", *stand_in[4:]], [*stand_in[2:5], "Brake.Request=BrakeStatus.Pressure"]):
        assert spawn(ROOT / stand_in[1], *wrong, command=(sys.executable,)).wait() == 2
    spawn(ROOT / stand_in[1], *stand_in[2:], command=(sys.executable,)).expect("running")
    page.run("provision", "keys load")
    assert page.start("test-ecu").popen.wait() == 0, Path("brake.html").read_text()
    Path("test_brake.py").write_text(blocks("suppliers.md", "python")[0])
    shell("python -m pytest -q test_brake.py")
    assert not page.left


def test_recordings(tutorial, spawn):
    Path("plain.log").write_text("(0.00) chassis 080#C4090100\n")
    cli("protect", "vehicle", "plain.log", "-o", "crash.log")
    page = Terminals("recordings.md", spawn)
    assert "1 verified" in page.run("verify").out
    assert "1 verified" in page.run("keys extract", "verify").out
    page.run("export-wireshark", "verify")
    assert b"verified" in Path("crash.pcapng").read_bytes()
    assert not page.left


def test_enrolment(tutorial, spawn):
    page = Terminals("keys.md", spawn)
    page.run("keys dev-ca")
    (files,) = (block for block in blocks("keys.md", "toml") if "enrolment" in block)
    append("vehicle/vehicle.toml", files)
    shutil.rmtree("vehicle/keys/Brake")
    spawn("keyserver", "vehicle", *QUIET).expect("started:")
    assert "Brake is enrolled" in page.run("keys admit", "enrol").out
    assert not page.left


def test_an_offline_board(tmp_path):
    """This machine stands in for the board."""
    subprocess.run(["git", "clone", "-q", ROOT, "."], check=True)
    collect, install, *_ = blocks("deployment.md", "sh")
    version = f"--python-version {sys.version_info.major}.{sys.version_info.minor}"
    collect = collect.replace("aarch64", platform.machine()).replace("--python-version 3.11", version)
    tools = f"PATH={os.path.dirname(sys.executable)}:$PATH\n"
    shell(tools + collect + install.replace("/opt/secoc", "board"))
    assert "rejected forged" in shell(f"cd / && {tmp_path}/board/bin/secoc demo").stdout


def test_flashing_an_ecu(spawn):
    cli("demo", "--copy-to", "sample")
    cli("plan", "sample/chassis.dbc", "sample/body.dbc", "-o", "two-buses")
    path, page = Path("two-buses/vehicle.toml"), Terminals("diagnostics.md", spawn)
    path.write_text(path.read_text().replace("[nodes.Gateway]\n", "") + blocks("diagnostics.md", "toml")[0])
    page.run("keys dev-ca", "provision")
    page.start("gateway").expect("started:")
    page.start("send")
    until(
        lambda: any(
            row.get("state") == "ok" and row["message"] == "VehicleSpeed"
            for row in cli_json("top", path)["messages"]
        )
    )
    _, script, *arguments, _ = blocks("diagnostics.md", "sh")[1].splitlines()[0].split()
    spawn(ROOT / script, *arguments, command=(sys.executable,)).expect("running")
    tester = spawn("-c", blocks("diagnostics.md", "python")[0], command=(sys.executable,))
    assert tester.wait() == 0, tester.err
    assert tester.out.split() == ["PositiveResponse", "AuthenticationRequired", "PositiveResponse"]
