"""`test-ecu` on a Python node, and what it says where it cannot tell. test_stand_in.py plants faults."""

import threading
from contextlib import suppress
from xml.etree import ElementTree

import can
import pytest

from tests.suppliers.mixed import ECHO
from tests.support import cli, frame


def verdicts(junit):
    cases = ElementTree.parse(junit).iter("testcase")
    return [next((each.tag for each in case if each.tag != "system-out"), "passed") for case in cases]


@pytest.mark.slow
def test_a_python_node_passes_under_session_keys(workbench):
    dash, done, seen = workbench.start("Dash"), threading.Event(), [b"\0\0"]

    def echo():
        while not done.is_set():
            if (got := dash.recv(0.01)) and got.arbitration_id == 0x102:
                seen[0] = got.data
            with suppress(can.CanOperationError):
                dash.send(frame(0x103, seen[0]))

    (thread := threading.Thread(target=echo)).start()
    junit, page = workbench.folder / "dash.xml", workbench.folder / "dash.html"
    try:
        options = "--node", "Dash", "--echo", "Lamp.On=Seen.On", "--junit", junit, "--html", page
        cli("test-ecu", workbench.path, *options)
    finally:
        done.set()
        thread.join()
    assert verdicts(junit).count("passed") >= 15
    assert "102#" in page.read_text()


@pytest.mark.slow
def test_a_python_function_can_be_the_probe(workbench):
    workbench.fit()
    workbench.first_load()
    (workbench.folder / "probe.py").write_text("import builtins\ncount = builtins.taken.__len__\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("builtins.taken", workbench.taken["Brake"], raising=False)
        probe = f"Request={workbench.folder / 'probe.py'}:count"
        assert "0 failed" in cli("test-ecu", workbench.path, "--node", "Brake", "--probe", probe).output


@pytest.mark.slow
def test_an_ecu_that_is_off_fails_and_nothing_passes(workbench):
    junit = workbench.folder / "off.xml"
    options = "--node", "Brake", "--echo", ECHO, "--timeout", 0.3, "--junit", junit
    assert "has sent no Status" in cli("test-ecu", workbench.path, *options, status=1).output
    assert "passed" not in verdicts(junit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "text"),
    [
        ((), "give one of --echo"),
        (("--echo", "Lamp.On=Status.Pressure"), "no secured message that Brake receives"),
        (("--echo", "Request.Decl=Status.Pressure"), "did you mean 'Decel'"),
        (("--echo", "Request.Decel=Seen.On"), "not sent by Brake"),
        (("--counter", "Request=many"), "no data identifier"),
        (("--probe", "Request=nowhere.py:count"), "cannot load 'count'"),
    ],
)
def test_a_wrong_probe_is_named(workbench, options, text):
    assert text in cli("test-ecu", workbench.path, "--node", "Brake", *options, status=2).stderr
