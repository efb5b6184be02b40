"""The manual's links, and the commands and programs on its pages."""

import re
import subprocess
import sys

import pytest

from tests.support import QUIET, ROOT, cli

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


def shell(script, folder):
    secoc = f'secoc() {{ "{sys.executable}" -m secoc_tools "$@"; }}\n'
    return subprocess.run(["bash", "-ec", secoc + script], cwd=folder, text=True, capture_output=True)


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
def test_debugging(tutorial):
    record, verify, explain = (shell(block, tutorial) for block in blocks("debugging.md", "sh"))
    last_line = len((tutorial / "drive.log").read_text().splitlines())
    assert [each.returncode for each in (record, verify, explain)] == [0, 1, 1]
    assert f"drive.log:{last_line}: rejected chassis/BrakeRequest: bad_mac" in verify.stderr
    assert "the frame was altered" in " ".join(explain.stdout.split())


@pytest.mark.slow
def test_sleep(tutorial, spawn):
    spawn("keyserver", tutorial / "vehicle", *QUIET).expect("started:")
    (program,) = blocks("sleep.md", "python")
    said = subprocess.check_output([sys.executable, "-c", program], cwd=tutorial, text=True)
    assert said.splitlines() == ["asleep: True", "asleep: False"]
