"""The promise: a store image that was once flashed must open in every release."""

import subprocess

import pytest

from tests.c.build import run
from tests.release.stored import unpacked
from tests.support import PATIENCE_S, cli

pytestmark = pytest.mark.c


def test_an_image_of_format_1_opens(tmp_path, open_bus):
    unpacked(tmp_path, "format-2")
    path = tmp_path / "vehicle.toml"
    path.write_text(path.read_text().partition("messages.Lock")[0])  # a C node has no gcm
    cli("generate", path, "--node", "A", "-o", tmp_path / "a")
    run("make", "-C", tmp_path / "a", "CFLAGS=-O0")
    with subprocess.Popen([tmp_path / "a" / "secoc-node", tmp_path / "A.img"], stdin=subprocess.PIPE) as node:
        receiver = open_bus("pt", path, "B")
        node.communicate(b"100#6f70656e\n", timeout=PATIENCE_S)
    assert receiver.recv(PATIENCE_S).data == b"open"


def test_one_with_a_revocation_and_two_buses_does_too(tmp_path, open_bus):
    path = unpacked(tmp_path, "drive-0.2")
    cli("generate", path, "--node", "Gateway", "-o", tmp_path / "c")
    run("make", "-C", tmp_path / "c", "CFLAGS=-O0")
    engine = open_bus("front", path, "Engine")
    with subprocess.Popen(
        [tmp_path / "c" / "secoc-node", path / "Gateway.img"], stdin=subprocess.PIPE
    ) as node:
        display = open_bus("rear", path, "Display")
        node.communicate(b"rear 100#6e6577\n", timeout=PATIENCE_S)
    assert display.recv(PATIENCE_S).data == b"new"
    assert engine.status()["ready"]
