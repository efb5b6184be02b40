"""A gateway or proxy on the native plane: the pump's thread has the links, and the loop the rest."""

from collections import Counter
from collections.abc import Collection
from functools import partial

from dbc.message import Message
from dbc.model import Bus, Role, Vehicle
from keymgmt.events import Event, Report
from secoc.core.carriers.ends import Deliver
from secoc.links.link import Link
from secoc.native.plane import NativePlane
from secoc.native.records import Outcome
from secoc.runtime.connection import Connection
from secoc.runtime.live_node import Listener, LiveNode
from secoc.runtime.loop import Loop


class PumpedNode(LiveNode):
    """`carried` names the messages that the pump secures and verifies."""

    def __init__(
        self, vehicle: Vehicle, role: Role, listener: Listener, route: Deliver, carried: Collection[Message]
    ) -> None:
        self._carried = carried
        super().__init__(vehicle, role, listener, route=route)

    def start(self) -> None:
        """Call it once the pump has a table."""
        pump = self.plane.pump
        self.loop.watch(pump.bell(), self.plane.serve)
        self.loop.before_waiting = self.plane.commit
        # Without the loop it would not hear of a revocation.
        self.loop.ended.add_done_callback(lambda _: pump.stop())
        pump.start()
        super().start()

    def _make_plane(self) -> NativePlane:
        self.plane = NativePlane(self.role, self._carried, self.loop.timers, self.vehicle.gateway)
        return self.plane

    def _attach(self, bus: Bus, *, routing: bool) -> Connection:
        return _PumpedConnection(self.loop, bus, self.plane, self.report)


class _PumpedConnection(Connection):
    def __init__(self, loop: Loop, bus: Bus, plane: NativePlane, report: Report) -> None:
        self._pump, self._number = plane.pump, plane.links[bus.name]
        port = plane.port(bus, report, on_error_frame=self._note_error_frame, on_loss=self._down)
        plane.accounts[self._number] = self._count
        super().__init__(loop, port, Counter(), report, patient=True)
        port.count_frames = partial(self._count_frames, plane)

    def _count_frames(self, plane: NativePlane) -> int:
        plane.collect()
        return self._received + self._pump.link_state(self._number)[2]

    @property
    def queued(self) -> int:
        queued, _, _ = self._pump.link_state(self._number)
        return queued

    def _begin(self, link: Link) -> None:
        self._pump.attach(self._number, link.fileno(), self.port.bus.interface == "softcan")

    def _end(self, link: Link) -> None:
        self._pump.detach(self._number)

    def _follow_health(self) -> None:
        if self.health.asks_driver:  # or else the pump knows as much, and sooner
            self._pump.set_bus_off(self._number, self.health.state == "bus_off")

    def audit_link(self, now: float) -> None:
        super().audit_link(now)
        _, bus_off, _ = self._pump.link_state(self._number)
        if self.health.state == "bus_off" and not bus_off:  # the pump has heard a frame since
            self.health.enter("active")

    def _count(self, column: int, frames: int) -> None:
        outcome = Outcome(column)
        if outcome is Outcome.CARRIED:
            self._received += frames
        elif outcome is Outcome.OVERFLOWS:
            self._note_overflows(frames)
        else:
            self._dropped[outcome.reason] += frames
        if outcome is Outcome.UNFIT:
            text = "the interface does not take such a frame"
            self._report(Event("not_sent", text, bus=self.port.bus.name, reason=outcome.reason))
