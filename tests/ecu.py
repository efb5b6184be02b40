"""One station on ports that only record, for tests that hand it each frame themselves."""

import math
from dataclasses import dataclass

from dbc.errors import SecocError
from dbc.frames import fault
from secoc.core.counters import CounterStore
from secoc.core.keying import Keying
from secoc.core.plane import Plane
from secoc.core.port import Port
from secoc.core.station import Station
from secoc.core.timers import Timers
from tests.rig import key


class Disk(CounterStore):
    """While it is `full`, a checkpoint fails in the background, as `CounterFile`'s does."""

    writes, full = 0, False

    def save(self, values):
        if self.full:
            raise SecocError("the disk is full")
        self.writes += 1
        super().save(values)

    def save_soon(self, values):
        self.trouble = "the disk is full" if self.full else None
        if not self.full:
            self.save(values)


@dataclass(eq=False)
class Clock:
    period: int = 5
    floor: int = 0
    trusted_until: float = math.inf


class Ecu:
    """A static key's value is made from its name, or from what `keys` gives in place of the name."""

    def __init__(self, vehicle, name, disk=None, keys=None, role=None, **options):
        self.vehicle, self.disk, self.now = vehicle, disk or Disk(), 0.0
        self.timers = Timers(lambda: self.now, lambda: 1000 + self.now)
        self.events, self.delivered, self.plain, self.wire = [], [], [], []
        self.drops = {}  # id: why the port drops its frames
        role = role or vehicle.role(name)
        self.plane = self._make_plane(role)
        self.ports = {bus.name: self._port(bus) for bus in role.buses}
        self.station = Station(
            vehicle,
            role,
            self.ports,
            self.timers,
            static_key=lambda name: key((keys or {}).get(name, name).encode().ljust(16)),
            counters=self.disk,
            deliver=self.deliver,
            report=self.events.append,
            plane=self.plane,
            **options,
        )
        self.clock = Clock()
        self.take_session_keys()

    def take_session_keys(self, *generations):
        """As a membership would, with fresh counters. It sends under the first."""

        def keys_of(message):
            return tuple(
                (key(f"{generation}/{message.layout.data_id}".encode().ljust(16)), counter)
                for generation in generations or [1]
                for counter in [self.plane.session_counter(self.clock, message)]
            )

        for message, sender in self.station.senders.items():
            if message.has_session_key:
                sender.rekey(Keying(keys_of(message)[:1]))
        for message, receiver in self.station.receivers.items():
            if message.has_session_key:
                receiver.verifier.rekey(Keying(keys_of(message)))

    def sender(self, name="Door"):
        return self.station.senders[self.station.role.message(name)]

    def send(self, data=b"data", name="Door", can_id=None, flags=0):
        sender = self.sender(name)
        sender.send(can_id or sender.message.id, data, flags, self.now)
        return self.take()

    def hear(self, *frames, bus=None):
        """Returns what programs are given."""
        self.delivered.clear()
        for frame in frames:
            self.ports[bus or next(iter(self.ports))].receive(*frame, self.now)
        return list(self.delivered)

    def wait(self, seconds):
        """Returns the frames that it has sent."""
        self.now += seconds
        self.timers.run(self.now)
        return self.take()

    def take(self, bus=None):
        frames = [frame for name, frame in self.wire if bus in (None, name)]
        self.wire = [(name, frame) for name, frame in self.wire if bus not in (None, name)]
        return frames

    def counts(self, name="Door"):
        return next(row for row in self.station.counts() if row["message"] == name)

    def deliver(self, message, payload, can_id, data, flags, now):
        self.delivered.append(data)

    def _make_plane(self, role):
        return Plane()

    def _port(self, bus):
        def transmit(can_id, data, flags):
            assert fault(can_id, len(data), flags) is None
            if can_id not in self.drops:
                self.wire.append((bus.name, (can_id, data, flags)))
            return self.drops.get(can_id)

        port = Port(bus, transmit, self.events.append)
        port.fallback = lambda can_id, data, flags, now: self.plain.append(can_id)
        return port
