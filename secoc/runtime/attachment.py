"""Move frames between one port and its link in Python, through a queue when the bus is busy."""

import select
import time
from collections import deque
from collections.abc import Callable, Collection, Container
from functools import partial

from dbc.frames import ERROR
from dbc.model import Bus
from keymgmt.events import Event, Report
from secoc.core.freshness import SendError
from secoc.core.port import Handler, Port
from secoc.links.link import Arrival, Link
from secoc.runtime import clock
from secoc.runtime.connection import Connection
from secoc.runtime.loop import READABLE, Loop
from secoc.runtime.outbox import Outbox

_WRITE_RETRY_S = 0.001  # the kernel gives no sign when ENOBUFS is over
_BEHIND_S = 0.01  # only frames that have waited can follow an overflow


class Attachment(Connection):
    def __init__(
        self,
        loop: Loop,
        bus: Bus,
        outbox: Outbox,
        report: Report,
        *,
        patient: bool,
        only: Collection[int] | None = None,
    ) -> None:
        self.outbox = outbox
        self._retry = loop.timers.timer(self._flush)
        port = Port(bus, self._transmit, report, outbox.backlog)
        self._offered = 0
        self._unread: deque[Arrival] = deque()  # one read's worth
        self._doorsteps: list[select.epoll] = []
        port.count_frames = lambda: self._received + self._offered
        super().__init__(loop, port, outbox.dropped, report, patient=patient, only=only)

    @property
    def queued(self) -> int:
        return len(self.outbox)

    def share(self, doorstep: select.epoll, *, wanted: bool) -> None:
        """A thread that waits there is woken in place of the loop's, and must then call `read_some`."""
        if self.link:
            self._unwatch(self.link)
        (self._doorsteps.append if wanted else self._doorsteps.remove)(doorstep)
        if self.link:
            self._begin(self.link)

    def read_some(self, handlers: Container[Handler]) -> bool:
        """As far as the frames are for these handlers. If it returns False, the loop must `take_over`."""
        link, unread, port = self.link, self._unread, self.port
        if link is None or unread or self.health.state == "bus_off":
            return False
        try:
            unread += link.read()
        except OSError as error:
            self._loop.soon(partial(self._lose, link, error))
        self._received += len(unread)
        now, wall_time = clock.now(), time.time()
        try:
            while unread:
                can_id, data, flags, timestamp = unread[0]
                handler, lag_s = port.handlers.get(can_id) or port.handler(can_id), wall_time - timestamp
                if handler not in handlers or can_id & ERROR or lag_s > _BEHIND_S:
                    return False
                unread.popleft()
                port.lag_s = lag_s if lag_s > 0 else 0.0
                handler(can_id, data, flags, now)
        finally:
            port.lag_s = 0.0
        return not link.has_more

    def take_over(self) -> None:
        if self._unread:
            self._read()
        if self.link:
            self._read()
        if self.link and self.link.has_more:  # the kernel looks again for a new watcher
            self._loop.unwatch(self.link.fileno())
            self._loop.watch(self.link.fileno(), self._read)

    def check_room(self, can_id: int) -> None:
        super().check_room(can_id)
        if self.outbox.is_crowded_for(can_id):
            self.outbox.dropped["refused"] += 1
            raise SendError(
                "queue_full",
                f"the transmit queue of {self.port.bus.name} is full; "
                "send less, or check that another node acknowledges",
            )

    def follow(self, mark: int, on_end: Callable[[str | None], None], patience_s: float) -> None:
        """Tell `on_end`, on any thread, once the interface has what was sent since the outbox's mark."""

        def follow_link(dropped_as: str | None) -> None:
            if dropped_as or self.link is None:
                on_end(dropped_as or "link_down")
            else:
                self.link.after_writes(on_end)

        if self.outbox:
            self.outbox.follow(mark, follow_link, patience_s)
        else:
            follow_link(None)

    def _begin(self, link: Link) -> None:
        for doorstep in self._doorsteps:
            doorstep.register(link.fileno(), READABLE)
        self._loop.watch(link.fileno(), self._read)

    def _unwatch(self, link: Link) -> None:
        for doorstep in self._doorsteps:
            doorstep.unregister(link.fileno())
        self._loop.unwatch(link.fileno())

    def _lose(self, link: Link, error: OSError) -> None:
        if self.link is link:
            self._down(error)

    def _end(self, link: Link) -> None:
        self._unwatch(link)
        self.outbox.clear("link_down")
        if unsent := link.unsent():
            self.outbox.dropped["link_down"] += unsent

    def _follow_health(self) -> None:
        if self.health.state == "bus_off":
            self.outbox.clear("bus_off")

    def _read(self) -> None:
        if self._unread:
            frames = list(self._unread)
            self._unread.clear()
        else:
            assert self.link
            try:
                frames = self.link.read()
            except OSError as error:
                return self._down(error)
            self._received += len(frames)
        health, port, now, wall_time = self.health, self.port, clock.now(), time.time()
        if frames and wall_time - frames[0][3] > _BEHIND_S:
            self.audit_link(now)
        for can_id, data, flags, timestamp in frames:
            if can_id & ERROR:
                self._note_error_frame(can_id, data)
                continue
            if health.state == "bus_off" and not health.asks_driver:
                health.enter("active")
            port.lag_s = max(wall_time - timestamp, 0.0)
            port.receive(can_id, data, flags, now)
        port.lag_s = 0.0

    def _transmit(self, can_id: int, data: bytes, flags: int) -> str | None:
        self._offered += 1
        if self.link is None or self.health.state == "bus_off":
            reason = "bus_off" if self.link else "link_down"
            self.outbox.dropped[reason] += 1
            return reason
        try:
            if self.outbox.ids or not self.link.write(can_id, data, flags):
                now = clock.now()
                self.outbox.put((can_id, data, flags), now)
                if now >= self._retry.when:  # timers wait for the end of a long batch, and the bus would idle
                    self._retry.cancel()
                    self._flush(now)
                else:
                    self._retry.set(now + _WRITE_RETRY_S)
        except (OSError, ValueError) as error:
            self.outbox.dropped[_reason_for(error)] += 1
            self._note_failure(error)
            return _reason_for(error)
        return None

    def _flush(self, now: float) -> None:
        while self.link and (frame := self.outbox.peek(now)):
            try:
                if not self.link.write(*frame):
                    return self._retry.set(now + _WRITE_RETRY_S)
                self.outbox.pop(now)
            except (OSError, ValueError) as error:
                self.outbox.pop(now, _reason_for(error))
                self._note_failure(error)

    def _note_failure(self, error: OSError | ValueError) -> None:
        if isinstance(error, OSError):
            self._down(error)
        else:
            self._report(Event("not_sent", str(error), bus=self.port.bus.name, reason="unfit"))


def _reason_for(error: OSError | ValueError) -> str:
    return "link_down" if isinstance(error, OSError) else "unfit"
