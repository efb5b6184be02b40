"""Join a port to a real link, and keep it joined through a full queue, errors and a lost interface."""

import time
from collections.abc import Collection
from typing import Any

from dbc.errors import SecocError
from dbc.files import describe
from dbc.frames import ERROR
from dbc.model import Bus
from keymgmt.events import Event, Report
from secoc.links import open_link
from secoc.links.link import Link
from secoc.loop import Loop
from secoc.outbox import Outbox
from secoc.port import Port

_WRITE_RETRY_S = 0.001  # the kernel gives no sign when ENOBUFS is over
_REOPEN_S = 0.1
_OVERFLOW_POLL_S = 1.0
_BUS_OFF = 0x40


class Attachment:
    """Unless it is `patient`, an interface that cannot be opened at the start is an error."""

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
        self.port = Port(bus, self._transmit, report, outbox.backlog)
        self.outbox = outbox
        self.link: Link | None = None
        self._loop, self._report, self._only = loop, report, only
        self._queued = outbox.heap
        self._received = self._error_frames = self._overflows = self._overflows_of_link = 0
        self._was_down, self._cause = False, ""
        self._retry = loop.timers.timer(self._flush)
        self._reopen = loop.timers.timer(self._open)
        self._audit = loop.timers.timer(self._count_overflows)
        self._open(time.monotonic())
        if not (self.link or patient):
            raise SecocError(f"cannot open {self._cause}; run `secoc doctor`")

    def status(self) -> dict[str, Any]:
        self._count_overflows(time.monotonic())
        return {
            "up": self.link is not None,
            "received": self._received,
            "error_frames": self._error_frames,
            "overflows": self._overflows,
            "queued": len(self._queued),
            "dropped": dict(self.outbox.dropped),
            "rejected": dict(self.port.rejected),
        }

    def close(self) -> None:
        link, self.link = self.link, None
        if link:
            self._loop.unwatch(link.fileno())
            link.close()

    def _open(self, now: float) -> None:
        bus = self.port.bus
        try:
            self.link = open_link(bus, self._only)
        except OSError as error:
            return self._down(error, now + _REOPEN_S)
        self._loop.watch(self.link.fileno(), self._read)
        self._overflows_of_link = 0
        self._audit.set(now + _OVERFLOW_POLL_S)
        if self._was_down:
            self._was_down = False
            self._report(Event("link_up", bus=bus.name))

    def _down(self, error: OSError, reopen_at: float) -> None:
        self.close()
        while self._queued:
            self.outbox.pop("link_down")
        self._reopen.set(reopen_at)
        bus = self.port.bus
        self._cause = f"{bus.interface} {bus.channel}: {describe(error)}"
        if not self._was_down:
            self._was_down = True
            self._report(Event("link_down", self._cause, bus=bus.name))

    def _read(self) -> None:
        assert self.link
        now = time.monotonic()
        try:
            frames = self.link.read()
        except OSError as error:
            return self._down(error, now + _WRITE_RETRY_S)
        self._received += len(frames)
        handler, fallback = self.port.handlers.get, self.port.fallback
        for can_id, data, flags in frames:
            if can_id & ERROR:
                self._error_frames += 1
                if can_id & _BUS_OFF:
                    self._report(Event("bus_off", bus=self.port.bus.name))
            else:
                handler(can_id, fallback)(can_id, data, flags, now)

    def _transmit(self, can_id: int, data: bytes, flags: int) -> None:
        if self._queued or not self._write(can_id, data, flags):
            now = time.monotonic()
            self.outbox.put((can_id, data, flags), now)
            self._retry.set(now + _WRITE_RETRY_S)

    def _write(self, can_id: int, data: bytes, flags: int) -> bool:
        """False if the frame is to be tried again."""
        try:
            if self.link:
                return self.link.write(can_id, data, flags)
        except OSError as error:
            self._down(error, time.monotonic() + _WRITE_RETRY_S)
        except ValueError as error:
            self.outbox.dropped["unfit"] += 1
            self._report(Event("not_sent", str(error), bus=self.port.bus.name, reason="unfit"))
            return True
        self.outbox.dropped["link_down"] += 1
        return True

    def _flush(self, now: float) -> None:
        while frame := self.outbox.peek(now):
            if not self._write(*frame):
                return self._retry.set(now + _WRITE_RETRY_S)
            if self._queued:  # a lost link has emptied the queue
                self.outbox.pop()

    def _count_overflows(self, now: float) -> None:
        if self.link:
            self._audit.set(now + _OVERFLOW_POLL_S)
            if lost := self.link.overflows() - self._overflows_of_link:
                self._overflows_of_link += lost
                self._overflows += lost
                self._report(
                    Event("overflow", f"{lost} frames were not read in time", bus=self.port.bus.name)
                )
