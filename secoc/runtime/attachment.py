"""Move frames between one port and its link in Python, through a queue when the bus is busy."""

import time
from collections.abc import Collection

from dbc.frames import ERROR
from dbc.model import Bus
from keymgmt.events import Event, Report
from secoc.core.freshness import SendError
from secoc.core.port import Port
from secoc.links.link import Link
from secoc.runtime.connection import Connection
from secoc.runtime.loop import Loop
from secoc.runtime.outbox import Outbox

_WRITE_RETRY_S = 0.001  # the kernel gives no sign when ENOBUFS is over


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
        super().__init__(loop, port, outbox.dropped, report, patient=patient, only=only)

    @property
    def queued(self) -> int:
        return len(self.outbox)

    def check_room(self, can_id: int) -> None:
        super().check_room(can_id)
        if self.outbox.is_crowded_for(can_id):
            self.outbox.dropped["refused"] += 1
            raise SendError(
                "queue_full",
                f"the transmit queue of {self.port.bus.name} is full; "
                "send less, or check that another node acknowledges",
            )

    def _begin(self, link: Link) -> None:
        self._loop.watch(link.fileno(), self._read)

    def _end(self, link: Link) -> None:
        self._loop.unwatch(link.fileno())
        self.outbox.clear("link_down")
        if unsent := link.unsent():
            self.outbox.dropped["link_down"] += unsent

    def _follow_health(self) -> None:
        if self.health.state == "bus_off":
            self.outbox.clear("bus_off")

    def _read(self) -> None:
        assert self.link
        now = time.monotonic()
        try:
            frames = self.link.read()
        except OSError as error:
            return self._down(error)
        self._received += len(frames)
        health = self.health
        for can_id, data, flags in frames:
            if can_id & ERROR:
                self._note_error_frame(can_id, data)
                continue
            if health.state == "bus_off" and not health.asks_driver:
                health.enter("active")
            self.port.receive(can_id, data, flags, now)

    def _transmit(self, can_id: int, data: bytes, flags: int) -> str | None:
        if self.link is None or self.health.state == "bus_off":
            reason = "bus_off" if self.link else "link_down"
            self.outbox.dropped[reason] += 1
            return reason
        try:
            if self.queued or not self.link.write(can_id, data, flags):
                now = time.monotonic()
                self.outbox.put((can_id, data, flags), now)
                if now >= self._retry.when:  # timers wait for the end of a long batch, and the bus would idle
                    self._retry.cancel()
                    self._flush(now)
                else:
                    self._retry.set(now + _WRITE_RETRY_S)
        except (OSError, ValueError) as error:
            return self._not_written(error)
        return None

    def _flush(self, now: float) -> None:
        while self.link and (frame := self.outbox.peek(now)):
            try:
                if not self.link.write(*frame):
                    return self._retry.set(now + _WRITE_RETRY_S)
                self.outbox.pop(now)
            except (OSError, ValueError) as error:
                self.outbox.pop(now)
                self._not_written(error)

    def _not_written(self, error: OSError | ValueError) -> str:
        if isinstance(error, OSError):
            reason = "link_down"
            self._down(error)
        else:
            reason = "unfit"
            self._report(Event("not_sent", str(error), bus=self.port.bus.name, reason=reason))
        self.outbox.dropped[reason] += 1
        return reason
