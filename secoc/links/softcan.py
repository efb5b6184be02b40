"""A link to the softcan hub. Where none runs, the first program to open a link becomes the hub."""

import socket
import threading
import time
from collections.abc import Collection
from contextlib import suppress

import msgspec

from dbc.frames import FD, check_fit
from keymgmt.forks import not_inherited
from secoc.links.hub import HUB_FRAME, OVERFLOW, TIMESTAMP, Greeting, Hub
from secoc.links.link import READ_BATCH, Arrival, Link
from secoc.runtime.paths import hub_path

_PATIENCE_S = 10.0
_FRAME_BYTES = HUB_FRAME.size


class SoftcanLink(Link):
    """If it is `inherited`, a forked child can use it, as it could a plain SocketCAN socket."""

    def __init__(
        self, channel: str, fd: bool, only: Collection[int] | None = None, *, inherited: bool = False
    ) -> None:
        self._fd, self._lost, self._hub_time = fd, 0, time.time()
        # One buffer for good: a new one for each read would fragment the heap.
        self._buffer = self._room = memoryview(bytearray(READ_BATCH * _FRAME_BYTES))
        self._kept, self._unsent = 0, b""
        self._socket = _connect() if inherited else not_inherited(_connect())
        try:
            greeting = Greeting(channel, None if only is None else frozenset(only), timestamps=True)
            self._socket.sendall(msgspec.json.encode(greeting) + b"\n")
            if not self._socket.recv(1):
                raise ConnectionResetError("the softcan hub refused the connection")
        except OSError:
            self._socket.close()
            raise
        self._socket.setblocking(False)

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> list[Arrival]:
        try:
            size = self._socket.recv_into(self._room)
        except BlockingIOError:
            self.has_more = False
            return []
        if not size:
            raise ConnectionResetError("the softcan hub has stopped")
        size += self._kept
        self.has_more = size == len(self._buffer)
        frames, rest = [], size % _FRAME_BYTES
        for can_id, length, flags, data in HUB_FRAME.iter_unpack(self._buffer[: size - rest]):
            if can_id == TIMESTAMP:
                self._hub_time = int.from_bytes(data[:8]) / 1e9
            elif can_id == OVERFLOW:
                self._lost += int.from_bytes(data[:8])
            elif not flags & FD:
                frames.append((can_id, data[:length], 0, self._hub_time))
            elif self._fd:
                frames.append((can_id, data[:length], flags, self._hub_time))
        if rest or self._kept:  # a stream may cut a frame in two
            self._buffer[:rest] = self._buffer[size - rest : size]
            self._kept, self._room = rest, self._buffer[rest:]
        return frames

    def write(self, can_id: int, data: bytes, flags: int) -> bool:
        check_fit(can_id, len(data), flags, fd_bus=self._fd)
        try:
            if self._unsent:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
                if self._unsent:
                    return False
            record = HUB_FRAME.pack(can_id, len(data), flags, data)
            if (sent := self._socket.send(record)) < _FRAME_BYTES:
                self._unsent = record[sent:]
        except BlockingIOError:
            return False
        return True

    def overflows(self) -> int:
        return self._lost

    def close(self) -> None:
        """Waits until the hub has passed on what was sent, since the hub may end with this process."""
        with self._socket, suppress(OSError):
            self._socket.settimeout(_PATIENCE_S)
            self._socket.sendall(self._unsent)
            self._socket.shutdown(socket.SHUT_WR)
            while self._socket.recv(1 << 16):
                pass


def _connect() -> socket.socket:
    path, deadline = hub_path(), time.monotonic() + _PATIENCE_S
    while True:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(_PATIENCE_S)
        try:
            connection.connect(str(path))
            return connection
        except OSError as error:
            connection.close()
            no_hub = isinstance(error, FileNotFoundError | ConnectionRefusedError | BlockingIOError)
            if not no_hub or time.monotonic() > deadline:
                raise
        try:
            threading.Thread(target=Hub(path).serve, name="softcan-hub", daemon=True).start()
        except BlockingIOError:  # another program is just becoming the hub
            time.sleep(0.005)
