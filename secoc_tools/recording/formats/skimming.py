"""Let something faster take the usual records of a log, before Python decodes them."""

import io
from collections.abc import Callable
from typing import IO, Any, Protocol, cast

from secoc_tools.recording.formats.records import Form, Lines

_CHUNK_BYTES = 1 << 16


class SkimmerError(Exception):
    """It holds an OSError that has nothing to do with reading the log, such as a full disk."""


class Skimmer(Protocol):
    def skim(self, chunk: bytes, offset: int, form: Form) -> tuple[int, int]:
        """Take whole records from `offset` on. Returns the new offset, and how many they were."""

    def settle(self) -> None:
        """Finish with those records, which have been counted by now."""


def skim(skimmer: Skimmer, chunk: bytes, offset: int, form: Form, count: Callable[[int], None]) -> int:
    """All that it will take. Returns the new offset."""
    try:
        while True:
            offset, taken = skimmer.skim(chunk, offset, form)
            if not taken:
                return offset
            count(taken)
            skimmer.settle()
    except OSError as error:
        raise SkimmerError(error) from None


def skimmed_lines(raw: IO[bytes], skimmer: Skimmer) -> Lines:
    rest = _Rest(raw, skimmer)
    rest.lines = Lines(cast(Any, rest), encoding="utf-8-sig", errors="replace")
    return rest.lines


class _Rest(io.BufferedIOBase):
    """What the skimmer leaves. It gives one line at a time, so its reader never gets ahead of the skimmer."""

    def __init__(self, raw: IO[bytes], skimmer: Skimmer) -> None:
        self.lines: Lines
        self._raw, self._skimmer = cast(io.BufferedIOBase, raw), skimmer
        self._chunk, self._offset = b"", 0
        self._between_lines = False

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1, /) -> bytes:
        if self._between_lines and (form := self.lines.skimmable):
            self._offset = skim(self._skimmer, self._chunk, self._offset, form, self._count)
        if self._offset == len(self._chunk):
            self._chunk, self._offset = self._raw.read1(_CHUNK_BYTES), 0
        end = self._chunk.find(b"\n", self._offset) + 1 or len(self._chunk)
        piece, self._offset = self._chunk[self._offset : end], end
        self._between_lines = piece.endswith(b"\n")
        return piece

    def _count(self, lines: int) -> None:
        self.lines.number += lines
