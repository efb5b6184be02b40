"""Small vehicles, stations on a bus that takes no time, and the command line."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

from click.testing import CliRunner

from dbc.frames import fault
from dbc.load import load_vehicle
from keymgmt.hsm import Use, open_hsm
from secoc.counters import CounterStore
from secoc.port import Port
from secoc.station import Station
from secoc.timers import Timers
from secoc_tools.cli import main

ROOT = Path(__file__).parent.parent
MIXED = ROOT / "tests" / "vehicles" / "mixed.toml"
KEY = bytes(range(16))
PATIENCE_S = 20 * float(os.environ.get("SECOC_TEST_SLOWDOWN", 1))
STATIC = 'profile = "autosar-1"\nkey = "k"\n'


def quiet(*_):
    pass


def key(material=KEY, use=Use.MAC | Use.AEAD):
    return open_hsm("cryptography").import_key(material, use)


def message(name="Door", can_id=0x100, length=4, sender="A", receivers="B"):
    return f'BO_ {can_id} {name}: {length} {sender}\n SG_ Value : 0|8@1+ (1,0) [0|255] "" {receivers}\n'


def write_vehicle(folder, toml="", dbc=None, top=""):
    """`toml` goes on from inside [buses.pt]."""
    (folder / "pt.dbc").write_text(message() if dbc is None else dbc, encoding="utf-8")
    path = folder / "vehicle.toml"
    path.write_text(f'format = 1\n{top}\n[buses.pt]\ndbc = "pt.dbc"\n{toml}', encoding="utf-8")
    return path


def cli(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def cli_json(*arguments, status=0):
    return json.loads(cli(*arguments, "--json", status=status).stdout)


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


class Rig:
    """Stations with static keys on the bus `pt`. Frames wait in `frames` until the test passes them on."""

    def __init__(self, folder, toml, dbc=None):
        self.vehicle = load_vehicle(write_vehicle(folder, toml, dbc))
        self.now = 0.0
        self.timers = Timers(lambda: self.now)
        self.frames, self.delivered, self.events, self.stations, self.stores = deque(), [], [], {}, {}
        self.key = key()
        for name in self.vehicle.roles:
            self.restart(name)

    def restart(self, name, store=None):
        """As after a power cut."""
        self.stores[name] = store or self.stores.get(name) or CounterStore()
        port = Port(self.vehicle.buses["pt"], self._transmit, self.events.append)
        role = self.vehicle.role(name)
        self.stations[name] = Station(
            self.vehicle,
            role,
            {"pt": port},
            self.timers,
            lambda _: self.key,
            self.stores[name],
            self._deliver,
            self.events.append,
        )

    def send(self, data, name="Door", node="A"):
        """Returns the frames, which nobody has heard yet."""
        secured = self.vehicle.buses["pt"].messages[name]
        self.stations[node].senders[secured].send(secured.id, data, secured.flags, self.now)
        return self.take()

    def take(self):
        frames, self.frames = list(self.frames), deque()
        return frames

    def hear(self, *frames):
        """Everyone hears these, and whatever is sent in answer. Returns the payloads delivered."""
        self.frames.extend(frames)
        start, self.heard = len(self.delivered), []
        while self.frames:
            self.heard.append(self.frames.popleft())
            for station in self.stations.values():
                station.ports["pt"].receive(*self.heard[-1], self.now)
        return [data for data, _ in self.delivered[start:]]

    def wait(self, seconds):
        self.now += seconds
        self.timers.run(self.now)

    def verifier(self, node="B"):
        return next(iter(self.stations[node].receivers.values())).verifier

    @property
    def rejected(self):
        return dict(self.verifier().rejected)

    def _transmit(self, can_id, data, flags):
        assert fault(can_id, len(data), flags) is None
        self.frames.append((can_id, data, flags))

    def _deliver(self, secured, verified, can_id, data, flags, now):
        self.delivered.append((data, verified))
        self.last = can_id, flags


def flipped(frame, bit=0):
    can_id, data, flags = frame
    return can_id, (int.from_bytes(data) ^ 1 << 8 * len(data) - 1 - bit).to_bytes(len(data)), flags
