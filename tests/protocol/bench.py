"""A small vehicle in the simulator. T and U keep time, and S is the key service."""

import re

from dbc.config.load import load_vehicle
from secoc_tools.simulation.hosts import NodeHost
from secoc_tools.simulation.wires import Controller
from secoc_tools.simulation.world import World
from tests.support import message, write_vehicle

DBC = (
    "BU_: A B C T U\n"
    + message("Door", 0x100, sender="A", receivers="B")
    + message("Lock", 0x110, sender="B", receivers="C")
    + message("Secret", 0x120, sender="A", receivers="B")
    + message("Long", 0x130, 100, sender="A", receivers="B")
    + message("Lamp", 0x140, sender="T", receivers="C")
)
TOML = """timekeepers = ["T", "U"]
data_bitrate = 2_000_000
mac_bits = 96
messages.Door = {}
messages.Lock = {}
messages.Secret = { algorithm = "gcm" }
messages.Long = { carrier = "isotp" }
messages.Lamp = {}
"""
ECUS = "TUABC"


class Bench:
    def __init__(self, folder, running=ECUS, top="", toml=TOML, seed=0, dbc=DBC, make_host=NodeHost):
        self.folder, self._has_gcm = folder, make_host is NodeHost
        self.world = World(self.files(top, toml, dbc), seed, make_host)
        self.wire, self.frames = self.world.wires["pt"], []
        self.wire.on_frame = self.frames.append
        self.time_ids = {speaker: can_id for (_, speaker), can_id in self.wire.bus.time_ids.items()}
        self.start(running, seconds=1)

    def files(self, top="", toml=TOML, dbc=DBC):
        toml = toml if self._has_gcm else re.sub('"gcm"|"gmac"', '"cmac"', toml)
        return load_vehicle(write_vehicle(self.folder, toml, dbc, f'key_service.node = "S"\n{top}'))

    def __getitem__(self, name):
        return self.world.service if name == "S" else self.world.nodes[name]

    def wait(self, seconds):
        """Returns the frames that went by."""
        start = len(self.frames)
        self.world.schedule.run(seconds)
        return self.frames[start:]

    def start(self, names, seconds=0.3):
        for name in names:
            self[name].start()
        return self.wait(seconds)

    def stop(self, names):
        for name in names:
            self[name].stop()

    def restart(self, names, seconds=0.3):
        self.stop(names)
        return self.start(names, seconds)

    def send(self, name="Door", seconds=0.02):
        self.world.send(self.wire.bus.messages[name])
        return self.wait(seconds)

    def flows(self, name="Door", seconds=0.02):
        before = self.world.observer.delivered
        self.send(name, seconds)
        return self.world.observer.delivered > before

    def drive(self, seconds, *names):
        """Returns how many frames were lost."""
        rounds = range(round(seconds / 0.1))
        return sum(not self.flows(name, 0.1 / len(names)) for _ in rounds for name in names)

    def inject(self, frames):
        """In their order. Returns whether anything was delivered."""
        before, intruder = self.world.observer.delivered, Controller(self.wire, "intruder", None, None)
        for frame in list(frames):
            intruder.transmit(*frame)
            self.wait(0.001)
        intruder.remove()
        return self.world.observer.delivered > before

    def deafen(self, name, ids):
        self[name].controllers["pt"].deaf_to = set(ids)

    def status(self, name):
        machine = self[name].machine
        return machine.status() if name == "S" else machine.membership.status()

    def time(self, name):
        return self.status(name)["time"]["pt"]

    def keeping(self):
        return "".join(name for name in "TUS" if self[name].machine and self.time(name)["keeping"])

    def stored(self, name):
        return self[name].hardware.keys.holdings

    def clone(self, name):
        """A second ECU starts with a copy of its store."""
        clone = self.world.make_host(self.world, self[name].role)
        clone.hardware.keys.contents = self[name].hardware.keys.contents
        clone.start()
        self.wait(2)
        return clone

    def rotate(self, force=False):
        self["S"].command(lambda station: station.rotate(force=force))

    def revoke(self, name):
        """The ECU does not hear of it, and goes on."""
        if self[name].machine:
            self.deafen(name, self.wire.bus.key_ids[name])
        self["S"].hardware.keys.revoke(name)
        self["S"].command(lambda station: station.expel(name))
