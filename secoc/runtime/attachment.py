"""Join a port to a real link, and keep it joined through a full queue, errors and a lost interface."""

import threading
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from dbc.errors import SecocError
from dbc.files import describe
from dbc.frames import ERROR
from dbc.model import Bus
from keymgmt.events import Event, Report
from secoc.core.port import Port
from secoc.links import open_link
from secoc.links.link import Link
from secoc.runtime.loop import Loop
from secoc.runtime.outbox import Outbox

_WRITE_RETRY_S = 0.001  # the kernel gives no sign when ENOBUFS is over
_REOPEN_S = 0.1
_OVERFLOW_POLL_S = 1.0
_BUS_OFF = 0x40


class Attachment:
    """Moves frames between one port and its link.

    If the interface cannot be opened at the start, a `patient` one waits for it, and any other raises.
    """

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
        self._bus_off, self._closed = False, threading.Event()
        self._retry = loop.timers.timer(self._flush)
        self._audit = loop.timers.timer(self._count_overflows)
        try:
            self._adopt(open_link(bus, only))
        except OSError as error:
            if not patient:
                raise SecocError(f"cannot open {self._cause(error)}; run `secoc doctor`") from None
            self._down(error)

    def status(self) -> dict[str, Any]:
        self._count_overflows(time.monotonic())
        return {
            "up": self.link is not None and not self._bus_off,
            "received": self._received,
            "error_frames": self._error_frames,
            "overflows": self._overflows,
            "queued": len(self._queued),
            "dropped": dict(self.outbox.dropped),
            "rejected": dict(self.port.rejected),
        }

    def close(self) -> None:
        self._closed.set()
        if link := self._detach():
            link.close()

    def _adopt(self, link: Link) -> None:
        self.link, self._overflows_of_link, self._bus_off = link, 0, False
        self._loop.watch(link.fileno(), self._read)
        self._audit.set(time.monotonic() + _OVERFLOW_POLL_S)

    def _detach(self) -> Link | None:
        link, self.link = self.link, None
        if link:
            self._loop.unwatch(link.fileno())
        return link

    def _down(self, error: OSError) -> None:
        while self._queued:
            self.outbox.pop("link_down")
        self._report(Event("link_down", self._cause(error), bus=self.port.bus.name))
        threading.Thread(
            target=self._reopen, args=(self._detach(),), name="secoc-reopen", daemon=True
        ).start()

    def _cause(self, error: OSError) -> str:
        return f"{self.port.bus.interface} {self.port.bus.channel}: {describe(error)}"

    def _reopen(self, lost: Link | None) -> None:
        """On a thread of its own: some adapters take seconds to open or close, and other buses must go on."""
        if lost:
            lost.close()
        wait_s = _WRITE_RETRY_S
        while not self._closed.wait(wait_s):
            wait_s = _REOPEN_S
            with suppress(OSError):
                link = open_link(self.port.bus, self._only)
                if self._loop.call(partial(self._adopt, link)).exception() is None:
                    return self._report(Event("link_up", bus=self.port.bus.name))
                link.close()

    def _read(self) -> None:
        assert self.link
        now = time.monotonic()
        try:
            frames = self.link.read()
        except OSError as error:
            return self._down(error)
        self._received += len(frames)
        if frames:
            self._bus_off = False
        handlers = self.port.handlers
        for can_id, data, flags in frames:
            if can_id in handlers:
                handlers[can_id](can_id, data, flags, now)
            elif can_id & ERROR:
                self._note_error_frame(can_id)
            else:
                self.port.receive(can_id, data, flags, now)

    def _note_error_frame(self, can_id: int) -> None:
        self._error_frames += 1
        self._bus_off = bool(can_id & _BUS_OFF)  # a controller that is off says nothing more
        if self._bus_off:
            self._report(Event("bus_off", bus=self.port.bus.name))

    def _transmit(self, can_id: int, data: bytes, flags: int) -> str | None:
        if self.link is None:
            self.outbox.dropped["link_down"] += 1
            return "link_down"
        try:
            if self._queued or not self.link.write(can_id, data, flags):
                now = time.monotonic()
                self.outbox.put((can_id, data, flags), now)
                self._retry.set(now + _WRITE_RETRY_S)
        except (OSError, ValueError) as error:
            return self._not_written(error)
        return None

    def _flush(self, now: float) -> None:
        while self.link and (frame := self.outbox.peek(now)):
            try:
                if not self.link.write(*frame):
                    return self._retry.set(now + _WRITE_RETRY_S)
                self.outbox.pop()
            except (OSError, ValueError) as error:
                self.outbox.pop()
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

    def _count_overflows(self, now: float) -> None:
        if self.link:
            self._audit.set(now + _OVERFLOW_POLL_S)
            if lost := self.link.overflows() - self._overflows_of_link:
                self._overflows_of_link += lost
                self._overflows += lost
                self._report(
                    Event("overflow", f"{lost} frames were not read in time", bus=self.port.bus.name)
                )
