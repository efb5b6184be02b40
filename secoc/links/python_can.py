"""Any python-can interface, behind a thread that reads and one that writes.

Many adapters can be opened only once. So the links of one process share a bus and hear each other,
as sockets on SocketCAN do, which lets a gateway host the key service.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import can

from dbc.frames import check_fit, fault
from dbc.model import Bus
from secoc.links.bit_timing import rate_options
from secoc.links.link import READ_BATCH, Arrival, Frame, Link
from secoc.links.messages import to_frame, to_message
from secoc.runtime.mailbox import Mailbox, Waker

_QUEUED_FRAMES = 16_384
_UNSENT_FRAMES = 16  # as short as a kernel's queue should be, since it knows no priority
_LONGEST_FULL_S = 2.0
_RETRY_S = 0.001
_lock = threading.RLock()
_adapters: dict[tuple[str, str], _Adapter] = {}
os.register_at_fork(after_in_child=_adapters.clear)  # their threads stay with the parent


class _Adapter:
    def __init__(self, bus: Bus) -> None:
        try:
            options = rate_options(bus) | dict(bus.options)
            self.bus = can.Bus(bus.channel, bus.interface, ignore_config=True, **options)
        except Exception as error:  # each driver has errors of its own
            raise OSError(str(error)) from None
        self.links: tuple[PythonCanLink, ...] = ()
        self.failure: str | None = None
        self.unsent: deque[tuple[Frame, PythonCanLink]] = deque()  # the first is being written
        self.written = 0
        self.followers: deque[tuple[int, Callable[[str | None], None]]] = deque()  # each waits for so many
        self.changed = threading.Condition()
        self._threads = [
            threading.Thread(target=work, name=f"secoc-{bus.interface}", daemon=True)
            for work in (self._read, self._write)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Call it once it has no links. What they have written goes out first."""
        with self.changed:
            self.changed.notify()
        for thread in self._threads:
            thread.join(_LONGEST_FULL_S)
        with suppress(Exception):  # an unplugged adapter fails at this too
            self.bus.shutdown()

    def _read(self) -> None:
        try:
            while self.links:
                message = self.bus.recv(0.05)
                if message and message.is_rx:  # some drivers echo what we send
                    self.hand_out(message)
        except Exception as error:
            self._fail(error)

    def _write(self) -> None:
        """A serial adapter blocks whatever the time-out, so only this thread may wait for it."""
        try:
            while self._wait_for_frame():
                frame, sender = self.unsent[0]
                self._send(message := to_message(*frame))
                self.hand_out(message, sender)
                with self.changed:
                    self.unsent.popleft()
                    self.written += 1
                    while self.followers and self.followers[0][0] <= self.written:
                        self.followers.popleft()[1](None)
        except Exception as error:
            self._fail(error)

    def _wait_for_frame(self) -> bool:
        with self.changed:
            self.changed.wait_for(lambda: self.unsent or not self.links)
            return bool(self.unsent)

    def _send(self, message: can.Message) -> None:
        deadline = time.monotonic() + _LONGEST_FULL_S
        while True:
            try:
                return self.bus.send(message, timeout=_LONGEST_FULL_S)
            except can.CanError:  # drivers do not agree on how to say that their queue is full
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_RETRY_S)

    def _fail(self, error: Exception) -> None:
        with self.changed:
            self.failure = str(error) or type(error).__name__
            while self.followers:
                self.followers.popleft()[1]("link_down")
        for link in self.links:
            link.waker.wake()

    def hand_out(self, message: can.Message, sender: PythonCanLink | None = None) -> None:
        try:
            frame = to_frame(message)
        except ValueError:
            return
        if not fault(frame[0], len(frame[1]), frame[2]):  # a virtual bus carries anything
            for link in self.links:
                if link is not sender:
                    link.frames.put((*frame, time.time()))  # an adapter's own clock may count from anywhere


class PythonCanLink(Link):
    def __init__(self, bus: Bus) -> None:
        self._name, self._fd = (bus.interface, bus.channel), bus.fd
        with _lock:
            shared = _adapters.get(self._name)
            self._adapter = _adapters[self._name] = shared if shared and not shared.failure else _Adapter(bus)
            self.waker = Waker()
            self.frames: Mailbox[Arrival] = Mailbox(_QUEUED_FRAMES, self.waker.wake)
            self._adapter.links += (self,)
            if self._adapter is not shared:
                self._adapter.start()

    def fileno(self) -> int:
        return self.waker.fileno()

    def read(self) -> list[Arrival]:
        self.waker.clear()
        if self._adapter.failure:
            raise OSError(self._adapter.failure)
        return [frame for frame in self.frames.take(READ_BATCH) if self._fd or not frame[2]]

    def write(self, can_id: int, data: bytes, flags: int) -> bool:
        check_fit(can_id, len(data), flags, fd_bus=self._fd)
        adapter = self._adapter
        if adapter.failure:
            raise OSError(adapter.failure)
        with adapter.changed:
            if len(adapter.unsent) >= _UNSENT_FRAMES:
                return False
            adapter.unsent.append(((can_id, data, flags), self))
            adapter.changed.notify()
        return True

    def after_writes(self, on_end: Callable[[str | None], None]) -> None:
        adapter = self._adapter
        with adapter.changed:
            if adapter.unsent and not adapter.failure:
                adapter.followers.append((adapter.written + len(adapter.unsent), on_end))
            else:
                on_end("link_down" if adapter.unsent else None)

    def unsent(self) -> int:
        with self._adapter.changed:
            return sum(sender is self for _, sender in self._adapter.unsent)

    def pending(self, can_id: int) -> bool:
        with self._adapter.changed:
            return any(frame[0] == can_id for frame, _ in self._adapter.unsent)

    def overflows(self) -> int:
        return self.frames.dropped

    def close(self) -> None:
        adapter = self._adapter
        with _lock:
            adapter.links = tuple(link for link in adapter.links if link is not self)
            last = not adapter.links
            if last and _adapters.get(self._name) is adapter:
                del _adapters[self._name]
        if last:
            adapter.close()
        self.waker.close()
