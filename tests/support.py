"""Small vehicles and the command line. Nothing here looks inside secoc, so it can drive any release."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import can
from click.testing import CliRunner

from secoc_tools.cli import main

ROOT = Path(__file__).parent.parent
MIXED = ROOT / "tests" / "vehicles" / "mixed.toml"
FIRMWARE = MIXED.with_name("firmware.toml")
KEY = bytes(range(16))
RELEASE = "8b89b7d"
QUIET = ("--metrics", "off")
PATIENCE_S = 20 * float(os.environ.get("SECOC_TEST_SLOWDOWN", 1))
STATIC = 'profile = "autosar-1"\nkey = "k"\n'


def quiet(*_):
    pass


def message(name="Door", can_id=0x100, length=4, sender="A", receivers="B"):
    return f'BO_ {can_id} {name}: {length} {sender}\n SG_ Value : 0|8@1+ (1,0) [0|255] "" {receivers}\n'


def write_vehicle(folder, toml="", dbc=None, top="", format=3):
    """`toml` goes on from inside [buses.pt]."""
    (folder / "pt.dbc").write_text(message() if dbc is None else dbc, encoding="utf-8")
    path = folder / "vehicle.toml"
    path.write_text(f'format = {format}\n{top}\n[buses.pt]\ndbc = "pt.dbc"\n{toml}', encoding="utf-8")
    return path


def write_truck(folder):
    cli("demo", "--copy-to", folder)
    return folder / "vehicle.toml"


def cli(*arguments, status=0, stdin=None, color=False):
    """Without `color`, click strips some escape codes itself."""
    arguments = list(map(str, arguments))
    result = CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False, color=color)
    assert status in (None, result.exit_code), result.output
    return result


def cli_json(*arguments, status=0):
    return json.loads(cli(*arguments, "--json", status=status).stdout)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition):
    """For live tests: wait for what must happen, however slow the machine is."""
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.005)
    return result


class Process:
    """`secoc ARGUMENTS`, or another `command`, with its output in files."""

    def __init__(self, arguments, stem, command=(sys.executable, "-m", "secoc_tools"), env=None):
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self.popen = subprocess.Popen(
                [*command, *map(str, arguments)],
                stdout=out,
                stderr=err,
                stdin=subprocess.DEVNULL,
                env=os.environ | (env or {}),
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def expect(self, text, count=1):
        def seen():
            ended = self.popen.poll() is not None
            found = (self.out + self.err).count(text) >= count
            assert found or not ended, self.out + self.err
            return found

        until(seen)
        return self

    def wait(self):
        return self.popen.wait(PATIENCE_S)

    def stop(self):
        self.popen.send_signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        self.popen.kill()
        self.popen.wait()


def flipped(frame, bit=0):
    can_id, data, flags = frame
    return can_id, (int.from_bytes(data) ^ 1 << 8 * len(data) - 1 - bit).to_bytes(len(data)), flags


def frame(can_id, data, fd=False):
    return can.Message(arbitration_id=can_id, data=data, is_extended_id=can_id > 0x7FF, is_fd=fd)


def offer(sender, sent):
    """For a test that sends until it sees the frame. The sender may be between two runs."""
    with suppress(can.CanOperationError):
        sender.send(sent)


def arrives(sender, receiver, sent, can_id=None):
    """Send until it comes out at the other end."""

    def attempt():
        offer(sender, sent)
        while got := receiver.recv(0.05):
            if got.arbitration_id == (can_id or sent.arbitration_id) and got.data == sent.data:
                return True
        return False

    return until(attempt)
