"""Stations on a bus that takes no time."""

from collections import deque

from dbc.config.load import load_vehicle
from dbc.frames import fault
from keymgmt.hsm import Use
from keymgmt.hsm.backends import open_hsm
from secoc.core.counters import CounterStore
from secoc.core.port import Port
from secoc.core.station import Station
from secoc.core.timers import Timers
from tests.support import KEY, write_vehicle


def key(material=KEY, use=Use.MAC | Use.AEAD):
    return open_hsm("cryptography").import_key(material, use)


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
            static_key=lambda _: self.key,
            counters=self.stores[name],
            deliver=self._deliver,
            report=self.events.append,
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
                station.ports["pt"].take_up(*self.heard[-1], self.now)  # its sender hears it too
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

    def _deliver(self, secured, payload, can_id, data, flags, now):
        self.delivered.append((data, payload is not None))
        self.last = can_id, flags
