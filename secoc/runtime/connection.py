"""Keep one bus's link open, through errors and a lost interface. A subclass moves the frames."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from dbc.errors import SecocError
from dbc.files import describe
from keymgmt.events import Event, Report
from secoc.core.freshness import SendError
from secoc.core.port import Departures, Port
from secoc.core.status import BusStatus
from secoc.links import open_link
from secoc.links.link import Link, Reading
from secoc.runtime import clock
from secoc.runtime.health import OVERRUN, Health
from secoc.runtime.loop import Loop

_FIRST_REOPEN_S = 0.001
_REOPEN_S = 0.1
_OVERFLOW_POLL_S = 1.0
_DRIVER_POLL_S = 0.5


class Connection(ABC):
    """If the interface cannot be opened at the start, a `patient` one waits for it, and any other raises."""

    def __init__(
        self,
        loop: Loop,
        port: Port,
        dropped: Counter[str],
        report: Report,
        *,
        patient: bool,
        only: Collection[int] | None = None,
    ) -> None:
        self.port = port
        self.link: Link | None = None
        self._loop, self._dropped, self._report, self._only = loop, dropped, report, only
        self.health = Health(port.bus, report, lambda: port.on_gap(clock.now()))
        self._received = self._overflows = self._overflows_of_link = 0
        self._why_down = ""
        self._closed = threading.Event()
        self._audit = loop.timers.timer(self.audit_link)
        try:
            self._adopt(open_link(port.bus, only))
        except OSError as error:
            if not patient:
                raise SecocError(f"cannot open {self._cause(error)}; run `secoc doctor`") from None
            self._down(error)

    @property
    @abstractmethod
    def queued(self) -> int:
        """How many frames wait for the bus."""

    def check_room(self, can_id: int) -> None:
        """Raises SendError if a program's frame should not be taken now."""
        if self.link is None:
            self._dropped["link_down"] += 1
            raise SendError("link_down", f"the interface of {self.port.bus.name} is down; run `secoc doctor`")
        if self.health.state == "bus_off":
            self._dropped["bus_off"] += 1
            raise SendError("bus_off", self.trouble)

    @property
    def state(self) -> str:
        return self.health.state if self.link else "down"

    @property
    def trouble(self) -> str:
        """What is wrong with the bus, or an empty string."""
        trouble = self.health.trouble(clock.now())
        if self.link is None:
            return self._why_down
        return trouble and f"{self.port.bus.interface} {self.port.bus.channel}: {trouble}"

    def status(self) -> BusStatus:
        self.audit_link(clock.now())
        return {
            "up": self.state in ("active", "passive"),
            "state": self.state,
            "no_ack": self.health.no_ack and self.link is not None,
            "received": self._received,
            "error_frames": self.health.error_frames,
            "overflows": self._overflows,
            "queued": self.queued,
            "dropped": dict(self._dropped),
            "rejected": dict(self.port.rejected),
        }

    def audit_link(self, now: float) -> None:
        """Find out whether frames have been lost."""
        if self.link:
            self._audit.set(now + _OVERFLOW_POLL_S)
            if lost := self.link.overflows() - self._overflows_of_link:
                self._overflows_of_link += lost
                self._note_overflows(lost)

    def close(self) -> None:
        self._closed.set()
        if link := self._detach():
            link.close()

    @abstractmethod
    def _begin(self, link: Link) -> None:
        """Start to move frames on this link."""

    @abstractmethod
    def _end(self, link: Link) -> None:
        """Stop using the link, and drop what waits for it."""

    @abstractmethod
    def _follow_health(self) -> None:
        """At bus-off the kernel takes frames and throws them away, so they must be dropped here."""

    def _adopt(self, link: Link) -> None:
        self._begin(link)
        self.link, self.port.departures, self._overflows_of_link = link, link, 0
        self.health.start_over(link.first_reading)
        self.port.on_gap(clock.now())
        self._follow_health()
        self._audit.set(clock.now() + _OVERFLOW_POLL_S)
        if link.first_reading:
            threading.Thread(target=self._watch, args=(link,), name="secoc-controller", daemon=True).start()

    def _detach(self) -> Link | None:
        link, self.link, self.port.departures = self.link, None, Departures()
        if link:
            self._end(link)
        return link

    def _down(self, error: OSError) -> None:
        self._why_down = self._cause(error)
        self._report(Event("link_down", self._why_down, bus=self.port.bus.name))
        threading.Thread(
            target=self._reopen, args=(self._detach(),), name="secoc-reopen", daemon=True
        ).start()

    def _cause(self, error: OSError) -> str:
        return f"{self.port.bus.interface} {self.port.bus.channel}: {describe(error)}"

    def _reopen(self, lost: Link | None) -> None:
        """On a thread of its own: some adapters take seconds to open or close, and other buses must go on."""
        if lost:
            lost.close()
        wait_s = _FIRST_REOPEN_S
        while not self._closed.wait(wait_s):
            wait_s = _REOPEN_S
            with suppress(OSError):
                link = open_link(self.port.bus, self._only)
                if self._loop.call(partial(self._adopt, link)).exception() is None:
                    return self._report(Event("link_up", bus=self.port.bus.name))
                link.close()

    def _watch(self, link: Link) -> None:
        """On a thread of its own, since the kernel may make it wait."""
        while not self._closed.wait(_DRIVER_POLL_S) and self.link is link:
            with suppress(OSError):
                state_frames = self.health.state_frames
                self._loop.call(
                    partial(self._take_reading, link, link.ask_driver(), state_frames)
                ).exception()

    def _take_reading(self, link: Link, reading: Reading, state_frames: int) -> None:
        if self.health.state_frames != state_frames:  # an error frame is newer than the reading
            reading = reading._replace(state=self.health.state)
        if self.link is link:
            self.health.take_reading(reading)
            self._follow_health()

    def _note_error_frame(self, can_id: int, data: bytes) -> None:
        if self.health.take_error_frame(can_id, data):
            self._overflows += 1
            self.health.note_loss(OVERRUN, clock.now())
        self._follow_health()

    def _note_overflows(self, lost: int) -> None:
        self._overflows += lost
        self.health.note_loss(f"{lost} frames were not read in time", clock.now())
