"""Time ids that an update has moved. ECUs with the earlier files know only the former ones.

Until the update is finished, everyone speaks on the former ids and listens on both. The service then gives
out a clearance. A node that has it speaks on the new ids, but it listens a little longer, since others may
get theirs later.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import partial

from dbc.model import Bus
from dbc.routes import Route
from dbc.timings import MOVE_GRACE_S
from secoc.core.port import Port, ignore
from secoc.core.timers import Timers


class Moves:
    """`on_change` is called when it has stopped speaking on the former ids, and when listening."""

    def __init__(self, ports: Iterable[Port], timers: Timers, on_change: Callable[[], None]) -> None:
        self._ports = {port.bus.name: port for port in ports}
        self._timers, self._on_change = timers, on_change
        self.speaking = self.listening = False

    def begin(self, spared: Container[int] = ()) -> None:
        """At a start without the clearance. Frames on the other former ids are ignored, unless `spared`."""
        self.speaking = self.listening = True
        for port in self._ports.values():
            times = {
                former: partial(_hear_as, port, now_at) for now_at, former in port.bus.former_id_of.items()
            }
            port.lend({can_id: ignore for can_id in port.bus.moved_ids if can_id not in spared} | times)
        self._on_change()

    def clear(self) -> None:
        """For good, though a revocation may take the clearance away for a moment."""
        if self.speaking:
            self.speaking = False
            self._timers.timer(self._end).set(self._timers.clock() + MOVE_GRACE_S)
            self._on_change()

    def spoken_on(self, bus: Bus, can_id: int) -> int:
        return bus.former_id_of.get(can_id, can_id) if self.speaking else can_id

    def relayed(self, route: Route) -> Route:
        """A route for time frames, as it has to run at present."""
        if not (route.time_ids and self.listening):
            return route
        near, far = self._ports[route.source].bus, self._ports[route.target].bus
        pairs = (
            (heard, self.spoken_on(far, far_id))
            for near_id, far_id in route.time_ids
            for heard in {near_id, near.former_id_of.get(near_id, near_id)}
        )
        return replace(route, time_ids=tuple(pairs))

    def _end(self, now: float) -> None:
        self.listening = False
        for port in self._ports.values():
            port.lend({})
        self._on_change()


def _hear_as(port: Port, new_id: int, can_id: int, data: bytes, flags: int, now: float) -> None:
    port.listeners.get(new_id, ignore)(can_id, data, flags, now)
