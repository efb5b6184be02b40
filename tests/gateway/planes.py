"""A gateway on each data plane, with the same few levers and an injected clock."""

import socket
from contextlib import suppress

from dbc.frames import fault
from gateway.routing.router import Router
from gateway.routing.table import build_table
from secoc.links.link import FD_FRAME
from secoc.native.choice import choose
from tests.ecu import Ecu


class Gateway(Ecu):
    def __init__(self, vehicle, routes=None, role=None):
        super().__init__(vehicle, "G", role=role)
        self.router = self._make_router()
        self.load(routes or vehicle.routes)

    def load(self, routes):
        self.router.load(build_table(routes), self.station)

    def deliver(self, *delivery):
        self.router.deliver(*delivery)

    def carry(self, *frames, source="a", target=None):
        self.hear(*frames, bus=source)
        return self.take(target)

    def sent_by_source(self, data=b"data", **options):
        return Ecu(self.vehicle, "Source").send(data, **options)

    def received_on(self, bus):
        return Ecu(self.vehicle, f"On_{bus}").hear(*self.take(bus))

    def tally(self, what):
        return [row[what] for row in self.router.status()]

    def lose_link(self, bus):
        self.drops |= dict.fromkeys(range(0x800), "link_down")

    def close(self):
        pass

    def _make_router(self):
        return Router(lambda: self.now)


class NativeGateway(Gateway):
    """The pump has no thread. Each of its links is a socket pair that speaks softcan's records."""

    def __init__(self, vehicle, routes=None, role=None):
        self.sockets, self._pumps_ends = {}, []
        self.link_counts, self.losses, self.error_frames = {}, [], []
        super().__init__(vehicle, routes, role)

    def hear(self, *frames, bus=None):
        for frame in frames:
            self.write(frame, bus=bus or next(iter(self.ports)))
            self.settle()

    def write(self, *frames, bus="a"):
        records = (FD_FRAME.pack(can_id, len(data), flags, data) for can_id, data, flags in frames)
        self.sockets[bus].sendall(b"".join(records))

    def settle(self):
        self.plane.commit()
        self.plane.pump.step(self.now)
        while not self.plane.serve():
            pass
        self.plane.collect()
        self.read()

    def read(self):
        for bus, far_end in self.sockets.items():
            with suppress(BlockingIOError):
                while record := far_end.recv(FD_FRAME.size):
                    can_id, length, flags, data = FD_FRAME.unpack(record)
                    assert fault(can_id, length, flags) is None
                    assert not any(data[length:])
                    self.wire.append((bus, (can_id, data[:length], flags)))

    def wait(self, seconds):
        self.now += seconds
        self.timers.run(self.now)
        self.settle()
        return self.take()

    def take(self, bus=None):
        self.read()
        return super().take(bus)

    def lose_link(self, bus):
        self.sockets.pop(bus).close()
        self.settle()

    def close(self):
        self.plane.pump.stop()
        for each in (*self.sockets.values(), *self._pumps_ends):
            each.close()

    def _make_plane(self, role):
        from secoc.native.plane import NativePlane

        carried = choose(self.vehicle, role, "native").carried
        return NativePlane(role, carried, self.timers, self.vehicle.gateway)

    def _make_router(self):
        from gateway.daemons.native_router import NativeRouter

        return NativeRouter(lambda: self.now)

    def _port(self, bus):
        from secoc.native.records import Outcome

        def count(column, frames):
            name = bus.name, Outcome(column).reason
            self.link_counts[name] = self.link_counts.get(name, 0) + frames

        pumps_end, self.sockets[bus.name] = socket.socketpair()
        self.sockets[bus.name].setblocking(False)
        self._pumps_ends.append(pumps_end)
        self.plane.pump.attach(self.plane.links[bus.name], pumps_end.fileno(), True)
        self.plane.accounts[self.plane.links[bus.name]] = count
        port = self.plane.port(
            bus,
            self.events.append,
            on_error_frame=lambda can_id, data: self.error_frames.append(can_id),
            on_loss=self.losses.append,
        )
        port.backlog = None  # as on the other plane's bench, the bus takes no time
        return port
