"""Simulated time, and buses with arbitration, bit rates and faulty controllers."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable
from itertools import count
from random import Random
from typing import Any

from dbc.frames import frame_text, priority
from dbc.model import Bus
from dbc.planner.traffic import frame_seconds
from keymgmt.events import Report
from secoc.core.port import Port, ignore
from secoc.links.link import Frame
from secoc.runtime.outbox import Outbox

_TRACE_LINES = 200
LONGEST_DELAY_S = 1.5


class Schedule:
    def __init__(self, seed: int) -> None:
        self.now, self.random = 0.0, Random(seed)
        self.trace: deque[tuple[float, str, Any]] = deque(maxlen=_TRACE_LINES)
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = count()

    def at(self, when: float, action: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._events, (max(when, self.now), next(self._order), action, arguments))

    def run(self, seconds: float) -> None:
        until, events = self.now + seconds, self._events
        while events and events[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        self.now = until

    def note(self, who: str, what: object) -> None:
        self.trace.append((self.now, who, what))

    def trace_lines(self) -> list[str]:
        return [
            f"{when:10.6f} {who} {frame_text(*what) if isinstance(what, tuple) else what}"
            for when, who, what in self.trace
        ]


class Controller:
    """One party's connection to a bus. `hear` is given each frame and whether it was injected.

    Frames move from its outbox into its mailboxes, which leave by id, and those of one id in their order.
    """

    def __init__(
        self, wire: Wire, name: str, hear: Callable[[Controller, Frame, bool], None], report: Report
    ) -> None:
        self.wire, self.name, self.hear = wire, name, hear
        self.outbox = Outbox(wire.bus, capacity=4096)
        self.mailboxes = 0  # with none, the outbox's own order counts
        self.loaded: list[Frame] = []  # in its mailboxes
        self.port = Port(wire.bus, self.transmit, report, self.outbox.backlog)
        self.one_of_an_id = False  # in its mailboxes, as drivers do to keep frames in order
        self.hostile = self.removed = False
        self.off = False  # bus-off
        self.heal()
        wire.controllers.append(self)

    def recover(self) -> None:
        """From bus-off. What was queued before goes out now, unless it is too old."""
        self.off = False
        if self.outbox or self.loaded:
            self.wire.offer(self)

    def heal(self) -> None:
        self.recover()
        self.side = 0  # of a partition
        self.loss = self.delay = 0.0
        self.deaf_to: set[int] = set()

    def transmit(self, can_id: int, data: bytes, flags: int) -> None:
        if not (self.off or self.removed):
            self.outbox.put((can_id, data, flags), self.wire.schedule.now)
            self.next_frame(self.wire.schedule.now)  # a free mailbox takes it at once
            self.wire.offer(self)

    def next_frame(self, now: float) -> Frame | None:
        while len(self.loaded) < self.mailboxes and (frame := self.outbox.peek(now)):
            if self.one_of_an_id and any(each[0] == frame[0] for each in self.loaded):
                break
            self.loaded.append(frame)
            self.outbox.pop(now)
        return (
            min(self.loaded, key=lambda frame: priority(frame[0])) if self.loaded else self.outbox.peek(now)
        )

    def take(self, frame: Frame, now: float) -> None:
        """The next frame has won the bus."""
        if self.loaded:
            self.loaded.remove(frame)
        else:
            self.outbox.pop(now)

    def abort(self) -> None:
        """As a driver does at bus-off."""
        self.loaded.clear()

    def remove(self) -> None:
        self.removed = True
        self.wire.controllers = [other for other in self.wire.controllers if other is not self]


class Wire:
    def __init__(self, schedule: Schedule, bus: Bus) -> None:
        self.schedule, self.bus = schedule, bus
        self.controllers: list[Controller] = []
        self.repeat = 0.0  # the chance of a late error frame, after which CAN sends a frame again
        self.on_frame: Callable[[Frame], None] | None = None
        self._offers: dict[Controller, None] = {}
        self._busy = False
        self._seconds: dict[tuple[int, int, int], float] = {}

    def offer(self, controller: Controller) -> None:
        self._offers[controller] = None
        if not self._busy:
            self._busy = True
            self.schedule.at(self.schedule.now, self._arbitrate)

    def _arbitrate(self) -> None:
        now, winner = self.schedule.now, None
        for controller in list(self._offers):
            frame = None if controller.off or controller.removed else controller.next_frame(now)
            if frame is None:
                del self._offers[controller]
            elif winner is None or priority(frame[0]) < priority(winner[1][0]):
                winner = controller, frame
        self._busy = winner is not None
        if winner:
            controller, frame = winner
            shape = (frame[0], len(frame[1]), frame[2])
            if shape not in self._seconds:
                self._seconds[shape] = frame_seconds(self.bus, shape[0], shape[1], shape[2])
            if not (self.repeat and self.schedule.random.random() < self.repeat):
                controller.take(frame, now)
            self.schedule.at(now + self._seconds[shape], self._deliver, controller, frame)

    def _deliver(self, sender: Controller, frame: Frame) -> None:
        schedule, can_id = self.schedule, frame[0]
        schedule.trace.append((schedule.now, sender.name, frame))
        if self.on_frame:
            self.on_frame(frame)
        for other in self.controllers:
            if other is sender or other.port.handler(can_id) is ignore:
                continue
            if other.off or (other.side != sender.side and not sender.hostile) or can_id in other.deaf_to:
                continue
            if other.loss and schedule.random.random() < other.loss:
                continue
            if other.delay and schedule.random.random() < other.delay:  # and so, out of order
                wait = LONGEST_DELAY_S * schedule.random.random() ** 4
                schedule.at(schedule.now + wait, other.hear, other, frame, sender.hostile)
            else:
                other.hear(other, frame, sender.hostile)
        self._arbitrate()
