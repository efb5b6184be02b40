"""Any python-can interface, behind a reader thread.

Many adapters can be opened only once. So the links of one process share a bus and hear each other,
as sockets on SocketCAN do, which lets a gateway host the key service.
"""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Any

import can

from dbc.frames import fault
from dbc.model import Bus
from secoc.links.link import READ_BATCH, Frame, Link
from secoc.links.messages import to_frame, to_message
from secoc.runtime.mailbox import Mailbox, Waker

_QUEUED_FRAMES = 16_384
_LONGEST_FULL_S = 2.0
_lock = threading.RLock()
_adapters: dict[tuple[str, str], _Adapter] = {}


class _Adapter:
    def __init__(self, bus: Bus) -> None:
        options: dict[str, Any] = {"bitrate": bus.bitrate}
        if bus.fd:
            options |= {"fd": True, "data_bitrate": bus.data_bitrate}
        try:
            self.bus = can.Bus(bus.channel, bus.interface, ignore_config=True, **options | dict(bus.options))
        except Exception as error:  # each driver has errors of its own
            raise OSError(str(error)) from None
        self.links: tuple[PythonCanLink, ...] = ()
        self.failure: str | None = None
        self.sending = threading.Lock()
        self.reader = threading.Thread(target=self._read, name=f"secoc-{bus.interface}", daemon=True)

    def _read(self) -> None:
        while self.links:
            try:
                message = self.bus.recv(0.05)
            except Exception as error:
                self.failure = str(error) or type(error).__name__
                for link in self.links:
                    link.waker.wake()
                return
            if message and message.is_rx:  # some drivers echo what we send
                self.hand_out(message)

    def hand_out(self, message: can.Message, sender: PythonCanLink | None = None) -> None:
        try:
            frame = to_frame(message)
        except ValueError:
            return
        if not fault(frame[0], len(frame[1]), frame[2]):  # a virtual bus carries anything
            for link in self.links:
                if link is not sender:
                    link.frames.put(frame)


class PythonCanLink(Link):
    def __init__(self, bus: Bus) -> None:
        self._name, self._fd = (bus.interface, bus.channel), bus.fd
        self._refused_since = 0.0
        with _lock:
            shared = _adapters.get(self._name)
            self._adapter = _adapters[self._name] = shared if shared and not shared.failure else _Adapter(bus)
            self.waker = Waker()
            self.frames: Mailbox[Frame] = Mailbox(_QUEUED_FRAMES, self.waker.wake)
            self._adapter.links += (self,)
            if self._adapter is not shared:
                self._adapter.reader.start()

    def fileno(self) -> int:
        return self.waker.fileno()

    def read(self) -> list[Frame]:
        self.waker.clear()
        if self._adapter.failure:
            raise OSError(self._adapter.failure)
        return [frame for frame in self.frames.take(READ_BATCH) if self._fd or not frame[2]]

    def write(self, can_id: int, data: bytes, flags: int) -> bool:
        if why := "this is no CAN FD bus" if flags and not self._fd else fault(can_id, len(data), flags):
            raise ValueError(why)
        message = to_message(can_id, data, flags)
        with self._adapter.sending:
            try:
                self._adapter.bus.send(message, timeout=0)
            except Exception as error:  # drivers do not agree on how to say that their queue is full
                self._refused_since = self._refused_since or time.monotonic()
                if (
                    isinstance(error, can.CanError)
                    and time.monotonic() < self._refused_since + _LONGEST_FULL_S
                ):
                    return False
                self._adapter.failure = str(error) or type(error).__name__
                raise OSError(self._adapter.failure) from None
            self._refused_since = 0
            self._adapter.hand_out(message, self)
        return True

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
            adapter.reader.join()
            with suppress(Exception):  # an unplugged adapter fails at this too
                adapter.bus.shutdown()
        self.waker.close()
