"""Tell systemd that the daemon is ready, and then that it is alive."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from dbc.errors import SecocError

BEAT_S = 0.5


class _Part:
    """One of the daemon's loops. A thread keeps asking it, since the answer may never come."""

    def __init__(self, ping: Callable[[], object], patience_s: float, closed: threading.Event) -> None:
        self._ping, self._patience_s, self._closed = ping, patience_s, closed
        self._answered_at = time.monotonic()
        self.failure: SecocError | None = None
        threading.Thread(target=self._ask, name="secoc-ping", daemon=True).start()

    @property
    def alive(self) -> bool:
        return not self.failure and time.monotonic() < self._answered_at + self._patience_s

    def _ask(self) -> None:
        try:
            while not self._closed.wait(BEAT_S):
                self._ping()
                self._answered_at = time.monotonic()
        except SecocError as error:
            self.failure = error


class Watchdog:
    """It is fed from a thread of its own, so a slow reload or a blocked log does not starve it."""

    def __init__(self) -> None:
        self._parts: list[_Part] = []
        self._closed = threading.Event()
        self._feeder = threading.Thread(target=self._feed, name="secoc-watchdog", daemon=True)

    def watch(self, ping: Callable[[], None], patience_s: float) -> None:
        self._parts.append(_Part(ping, patience_s, self._closed))

    def start(self) -> None:
        _notify("READY=1")
        self._feeder.start()

    def check(self) -> bool:
        """Whether every loop answers. Raises SecocError if one has ended."""
        for part in self._parts:
            if part.failure:
                raise part.failure
        return all(part.alive for part in self._parts)

    def close(self) -> None:
        self._closed.set()
        self._feeder.join()
        _notify("STOPPING=1")

    def _feed(self) -> None:
        while not self._closed.is_set():
            if all(part.alive for part in self._parts):
                _notify("WATCHDOG=1")
            self._closed.wait(BEAT_S)


def _notify(state: str) -> None:
    """sd_notify(3)."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.sendto(
                state.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address
            )
