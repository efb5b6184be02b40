"""Thin out events before they become log lines, so that a flood of junk cannot fill a disk."""

import threading
import time
from collections import Counter
from collections.abc import Callable

from keymgmt.events import Event, Report

_KEY_CHANGES = {"joined", "keys_received", "rotated", "rotation_started", "service_started", "reloaded"}
ROUTINE = _KEY_CHANGES | {
    "link_up",
    "bus_active",
    "asleep",
    "awake",
    "following",
    "keeping_time",
    "yielded_time",
}
# Only a key holder or an operator can cause these, and an audit needs every one.
_UNLIMITED = _KEY_CHANGES | {
    "revoked",
    "replaced",
    "enrolled",
    "enrolment_opened",
    "stopped",
    "logged_in",
    "logged_out",
}
_WINDOW_S = 10.0
_LINES_PER_SUBJECT = 3
_LINES_PER_KIND = 30


class EventLog:
    """In each window a few events per subject get through, and the rest are summed up afterwards."""

    def __init__(self, write: Report, clock: Callable[[], float] = time.monotonic) -> None:
        self._write, self._clock, self._lock = write, clock, threading.RLock()
        self._window_ends = clock() + _WINDOW_S
        self._written: Counter[object] = Counter()
        self._held_back: Counter[str] = Counter()

    def report(self, event: Event) -> None:
        with self._lock:
            self.flush()
            subject = (event.kind, event.node, event.bus, event.message, event.reason)
            if event.kind in _UNLIMITED:
                self._write(event)
            elif self._written[subject] < _LINES_PER_SUBJECT and self._written[event.kind] < _LINES_PER_KIND:
                self._written.update((subject, event.kind))
                self._write(event)
            else:
                self._held_back[event.kind] += 1

    def flush(self) -> None:
        with self._lock:
            now = self._clock()
            if now >= self._window_ends:
                held_back, self._held_back = self._held_back, Counter()
                self._window_ends, self._written = now + _WINDOW_S, Counter()
                for kind, count in held_back.items():
                    self._write(Event("suppressed", f"{count} more", reason=kind))
