"""The manual's links, and the commands and programs on its pages."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support import QUIET, ROOT, cli, cli_json, until

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / target).resolve() if target else page, anchor


def shell(script):
    secoc = f'secoc() {{ "{sys.executable}" -m secoc_tools "$@"; }}\n'
    return subprocess.run(["bash", "-ec", secoc + script], text=True, capture_output=True)


class Terminals:
    """Takes a page's `secoc` commands in their order, so that none goes untested."""

    def __init__(self, page, spawn):
        lines = (line for block in blocks(page, "sh") for line in block.splitlines())
        commands = (shlex.split(line.removesuffix("&"), comments=True) for line in lines)
        self.left, self._spawn = [words[1:] for words in commands if words[:1] == ["secoc"]], spawn

    def start(self, command):
        arguments = self.left.pop(0)
        assert " ".join(arguments).startswith(command)
        return self._spawn(*arguments)

    def run(self, *commands):
        for command in commands:
            process = self.start(command)
            assert process.wait() == 0, process.err
        return process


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path)


def test_the_readme_leads_to_every_page():
    assert set((ROOT / "docs").glob("*.md")) <= {path for path, _ in links(ROOT / "README.md")}


@pytest.mark.slow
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
    page.run("keys rotate")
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


@pytest.mark.slow
def test_the_factory(tmp_path, spawn):
    cli("demo", "--copy-to", "vehicle")
    (tmp_path / "vins.txt").write_text("VIN1\nVIN2\n")
    page = Terminals("factory.md", spawn)
    page.run("provision", "provision")
    manifests = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("manifest.json")}
    assert manifests == {"stores", "line-7", "line-7/VIN1", "line-7/VIN2"}
    assert not page.left


@pytest.mark.slow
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


@pytest.mark.slow
def test_debugging(tutorial):
    record, verify, explain = (shell(block) for block in blocks("debugging.md", "sh"))
    last_line = len((tutorial / "drive.log").read_text().splitlines())
    assert [each.returncode for each in (record, verify, explain)] == [0, 1, 1]
    assert f"drive.log:{last_line}: rejected chassis/BrakeRequest: bad_mac" in verify.stderr
    assert "the frame was altered" in " ".join(explain.stdout.split())


@pytest.mark.slow
def test_sleep(tutorial, spawn):
    spawn("keyserver", tutorial / "vehicle", *QUIET).expect("started:")
    (program,) = blocks("sleep.md", "python")
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert said.splitlines() == ["asleep: True", "asleep: False"]
