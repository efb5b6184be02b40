"""The softcan hub: any number of named buses on one Unix socket.

A client sends one line of JSON, {"channel": NAME, "only": [ID, ...]}, and gets one byte back. From
then on both sides send `canfd_frame` structs, in which the FD flag tells the two formats apart. A
frame that no bus could carry ends the connection. With "timestamps": true in its line, a client is also
told when the hub took the frames that follow.
"""

import fcntl
import os
import select
import socket
import struct
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from dbc.frames import ERROR, check_fit
from keymgmt.forks import Descriptor, not_inherited

HUB_FRAME = struct.Struct("<IBBxx64s")  # little-endian, so that a program for an emulated CPU can join
OVERFLOW = ERROR | 0x0800_0000  # to a client that reads too slowly: its data counts the frames lost
TIMESTAMP = ERROR | 0x0400_0000  # its data is the wall time, in nanoseconds
MAX_CLIENTS = 1000
_MAX_GREETING_BYTES = 1 << 16
_MAX_BACKLOG_BYTES = 16_384 * HUB_FRAME.size


class Greeting(msgspec.Struct, omit_defaults=True):
    channel: Annotated[str, msgspec.Meta(max_length=1000)]
    only: frozenset[int] | None = None
    timestamps: bool = False


@dataclass(eq=False)
class Client:
    socket: socket.socket
    greeting: Greeting | None = None
    received: bytes = b""
    backlog: bytearray = field(default_factory=bytearray)
    lost: int = 0


class Hub:
    def __init__(self, path: Path, *, wait: bool = False) -> None:
        """Raises BlockingIOError if another hub serves the path, unless told to `wait` for its end."""
        self._lock = not_inherited(Descriptor(os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR, 0o600)))
        self._listener = not_inherited(socket.socket(socket.AF_UNIX))
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if path.is_socket():
                path.unlink()
            self._listener.bind(str(path))
            self._listener.listen(128)
        except OSError:
            self._listener.close()
            self._lock.close()
            raise
        self._clients: dict[int, Client] = {}
        self._channels: dict[str, list[Client]] = {}
        self._poll = select.poll()
        self._poll.register(self._listener, select.POLLIN)

    def serve(self) -> None:
        while True:
            for descriptor, events in self._poll.poll():
                if descriptor == self._listener.fileno():
                    with suppress(OSError):
                        self.adopt(self._listener.accept()[0])
                elif client := self._clients.get(descriptor):
                    if events & select.POLLOUT:
                        self._flush(client)
                    if events & ~select.POLLOUT:
                        self._read(client)

    def adopt(self, connection: socket.socket) -> Client | None:
        if len(self._clients) >= MAX_CLIENTS:
            connection.close()
            return None
        connection.setblocking(False)
        self._poll.register(connection, select.POLLIN)
        client = self._clients[connection.fileno()] = Client(not_inherited(connection))
        return client

    def take(self, client: Client, chunk: bytes) -> None:
        """An empty chunk is the end of the connection."""
        client.received += chunk
        try:
            if chunk and (client.greeting or self._greet(client)):
                self._relay(client)
        except (ValueError, msgspec.DecodeError, RecursionError):
            chunk = b""
        if not chunk:
            self._poll.unregister(client.socket)
            del self._clients[client.socket.fileno()]
            client.socket.close()
            if client.greeting:
                self._channels[client.greeting.channel].remove(client)
                if not self._channels[client.greeting.channel]:
                    del self._channels[client.greeting.channel]

    def _read(self, client: Client) -> None:
        try:
            self.take(client, client.socket.recv(256 * HUB_FRAME.size))
        except BlockingIOError:
            pass
        except OSError:
            self.take(client, b"")

    def _greet(self, client: Client) -> bool:
        line, complete, rest = client.received.partition(b"\n")
        if len(line) > _MAX_GREETING_BYTES:
            raise ValueError("the greeting is too long")
        if complete:
            client.greeting, client.received = msgspec.json.decode(line, type=Greeting), rest
            self._channels.setdefault(client.greeting.channel, []).append(client)
            self._send(client, b"+")
        return bool(complete)

    def _relay(self, sender: Client) -> None:
        assert sender.greeting
        size = HUB_FRAME.size
        whole = len(sender.received) // size * size
        records, sender.received = sender.received[:whole], sender.received[whole:]
        ids = []
        for can_id, length, flags, _ in HUB_FRAME.iter_unpack(records):
            if can_id == TIMESTAMP:
                raise ValueError("that id is the hub's own")
            check_fit(can_id, length, flags, fd_bus=True)
            ids.append(can_id)
        timestamp = _timestamp()  # once, so that all clients are told the same time
        for client in self._channels[sender.greeting.channel]:
            if client is not sender and client.greeting:
                only, wanted = client.greeting.only, records
                if only is not None:
                    wanted = b"".join(
                        records[n * size : (n + 1) * size] for n, i in enumerate(ids) if i in only
                    )
                if wanted:
                    self._send(client, wanted, timestamp if client.greeting.timestamps else b"")

    def _send(self, client: Client, records: bytes, timestamp: bytes = b"") -> None:
        if len(client.backlog) + len(records) > _MAX_BACKLOG_BYTES * (2 if timestamp else 1):
            client.lost += len(records) // HUB_FRAME.size
        elif client.backlog:
            client.backlog += _overflow(client) + timestamp + records
        else:
            client.backlog += timestamp + records
            self._flush(client)

    def _flush(self, client: Client) -> None:
        try:
            del client.backlog[: client.socket.send(client.backlog)]
        except BlockingIOError:
            pass
        except OSError:  # it is gone, which reading finds out
            client.backlog.clear()
        if not client.backlog:
            client.backlog += _overflow(client)
        self._poll.modify(client.socket, select.POLLIN | (select.POLLOUT if client.backlog else 0))


def _overflow(client: Client) -> bytes:
    """The record that marks a gap, if there has been one."""
    lost, client.lost = client.lost, 0
    return HUB_FRAME.pack(OVERFLOW, 8, 0, lost.to_bytes(8)) if lost else b""


def _timestamp() -> bytes:
    return HUB_FRAME.pack(TIMESTAMP, 8, 0, time.time_ns().to_bytes(8))
