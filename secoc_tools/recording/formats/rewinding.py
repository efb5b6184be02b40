"""Read the start of a pipe twice."""

import io
from typing import IO, Any

_MOST_BYTES = 64 << 20


class Rewindable:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream: Any = stream
        self._start = bytearray()

    def preview(self) -> IO[bytes]:
        def read(size: int) -> bytes:
            chunk: bytes = self._stream.read1(size) if len(self._start) < _MOST_BYTES else b""
            self._start += chunk
            return chunk

        return io.BufferedReader(_Reader(read))

    def whole(self) -> IO[bytes]:
        def read(size: int) -> bytes:
            chunk = bytes(self._start[:size])
            del self._start[:size]
            return chunk or self._stream.read1(size)

        return io.BufferedReader(_Reader(read))


class _Reader(io.RawIOBase):
    def __init__(self, read: Any) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)
