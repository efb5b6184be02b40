"""The promise: a store image that was once flashed must open in every release."""

import shutil
import subprocess

import pytest

from tests.c.build import run
from tests.support import PATIENCE_S, ROOT, cli

pytestmark = pytest.mark.c


def test_an_image_of_format_1_opens(tmp_path, open_bus):
    shutil.copytree(ROOT / "tests" / "vehicles" / "format-2", tmp_path, dirs_exist_ok=True)
    (tmp_path / "stores").rename(tmp_path / "keys")
    for file in tmp_path.glob("keys/*/*"):
        file.chmod(0o600)
    path = tmp_path / "vehicle.toml"
    path.write_text(path.read_text().partition("messages.Lock")[0])  # a C node has no gcm
    cli("generate", path, "--node", "A", "-o", tmp_path / "a")
    run("make", "-C", tmp_path / "a", "CFLAGS=-O0")
    with subprocess.Popen([tmp_path / "a" / "secoc-node", tmp_path / "A.img"], stdin=subprocess.PIPE) as node:
        receiver = open_bus("pt", path, "B")
        node.communicate(b"100#6f70656e\n", timeout=PATIENCE_S)
    assert receiver.recv(PATIENCE_S).data == b"open"
