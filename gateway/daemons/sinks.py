"""Where the daemons write records. Each takes whole records, and raises OSError if it cannot."""

import os
import socket
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Protocol

from dbc.files import flush

_OLD_FILES = 3
_SYSLOG_HEAD = b"<36>secoc: "  # the facility for security, at the level of a warning


class Sink(Protocol):
    def write(self, records: Sequence[bytes]) -> None: ...


class DurableLog:
    """A bounded log of lines, each of which is on the disk when `write` returns."""

    def __init__(self, path: Path, file_bytes: int) -> None:
        self._path, self._file_bytes = path, file_bytes
        older = [Path(f"{path}.{number}") for number in range(_OLD_FILES, 0, -1)]
        self._paths = [*older, path]  # the oldest first

    def lines(self) -> Iterator[bytes]:
        for path in filter(Path.exists, self._paths):
            yield from path.read_bytes().splitlines()

    def write(self, records: Sequence[bytes]) -> None:
        if self._path.exists() and self._path.stat().st_size >= self._file_bytes:
            self._rotate()
        with open(self._path, "a+b", opener=_owner_only) as file:
            size = file.tell()
            if size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n":  # a power cut has torn a line
                file.write(b"\n")
            file.write(b"".join(records))
            file.flush()
            os.fsync(file.fileno())
        if not size:
            flush(self._path.parent)

    def _rotate(self) -> None:
        for older, newer in pairwise(self._paths):
            if newer.exists():
                newer.replace(older)


class FileOrPipe:
    """A file is opened for each write, for logrotate. A pipe stays open, and is never waited for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pipe: int | None = None

    def write(self, records: Sequence[bytes]) -> None:
        descriptor, self._pipe = self._pipe, None
        if descriptor is None:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        try:
            if self._path.is_fifo():
                self._pipe = descriptor
            for record in records:  # a pipe takes so short a record whole, or not at all
                os.write(descriptor, record)
        finally:
            if self._pipe is None:
                os.close(descriptor)

    def close(self) -> None:
        if self._pipe is not None:
            os.close(self._pipe)


class Syslog:
    def __init__(self, address: Path, *, as_hex: bool) -> None:
        self._address, self._as_hex = address, as_hex

    def write(self, records: Sequence[bytes]) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.settimeout(1)
            for record in records:
                text = b"idsm " + record.hex().encode() if self._as_hex else record.rstrip()
                connection.sendto(_SYSLOG_HEAD + text, str(self._address))


def _owner_only(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)
