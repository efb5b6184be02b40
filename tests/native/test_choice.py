"""Which plane runs, and what the user is told."""

import sys

import pytest

from dbc.config.load import load_vehicle
from dbc.errors import SecocError
from secoc.native import choice
from tests.gateway.layouts import ISOTP, route, routed, secured
from tests.support import cli


def chosen(tmp_path, far=None, setting=None, top="", **options):
    sides, top = [secured(fd=True), far or secured(fd=True)], f'gateway.node = "G"\n{top}'
    vehicle = routed(tmp_path, sides, route("a", "b", "resign"), top=top, **{"session": True} | options)
    return choice.choose(vehicle, vehicle.role("G"), setting)


@pytest.fixture
def no_extension(monkeypatch):
    monkeypatch.delenv(choice.SWITCH, raising=False)
    monkeypatch.setitem(sys.modules, "secoc.native._pump", None)


@pytest.mark.parametrize(
    ("options", "near", "far"),
    [
        ({}, "", ""),
        ({"far": secured('algorithm = "gcm"', fd=True)}, "", "algorithm is gcm"),
        ({"far": secured(ISOTP)}, "", "carrier is isotp"),
        ({"session": False}, "static key", "static key"),
        ({"top": 'hsm.backend = "pycryptodome"'}, "pycryptodome back end", "pycryptodome back end"),
        ({"top": 'hsm = { backend = "pkcs11", session_backend = "cryptography" }'}, "", ""),
    ],
)
def test_each_message_has_its_cause(native, tmp_path, options, near, far):
    causes = {message.bus: cause for message, cause in chosen(tmp_path, **options).causes.items()}
    assert bool(causes["a"]) == bool(near)
    assert bool(causes["b"]) == bool(far)
    assert near in causes["a"]
    assert far in causes["b"]


def test_the_flag_comes_before_the_variable(native, tmp_path, monkeypatch):
    monkeypatch.setenv(choice.SWITCH, " Python ")
    assert chosen(tmp_path).plane_of()[0] == "python"
    assert chosen(tmp_path, setting="auto").plane_of() == ("native", "")


def test_a_mistyped_variable_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv(choice.SWITCH, "pyton")
    with pytest.raises(SecocError, match="SECOC_DATA_PLANE is 'pyton'"):
        chosen(tmp_path)


def test_without_the_extension_python_runs_unless_native_is_demanded(no_extension, tmp_path):
    assert "was not built" in chosen(tmp_path).cause
    assert "was not built" in cli("doctor").output
    with pytest.raises(SecocError, match="cannot run: the extension was not built"):
        chosen(tmp_path, setting="native")


def test_a_bus_that_only_python_can_opens_takes_the_whole_run(native, tmp_path):
    chosen(tmp_path)
    path = tmp_path / "vehicle.toml"
    path.write_text(path.read_text().replace("[buses.b]", '[buses.b]\ninterface = "virtual"'))
    vehicle = load_vehicle(path)
    assert choice.choose(vehicle, vehicle.role("G"), "auto").cause == "b is on python-can's virtual"


def test_the_doctor_names_the_messages_that_stay_in_python(native, tmp_path):
    chosen(tmp_path, secured(ISOTP))
    cli("provision", tmp_path)
    text = " ".join(cli("doctor", tmp_path, status=None).output.split())
    assert "with OpenSSL" in text
    assert "Python for b/Door, since its carrier is isotp" in text
