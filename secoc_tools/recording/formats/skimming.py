"""Let something faster take the usual lines of a log, before Python decodes them."""

import io
from typing import IO, Any, Protocol, cast

from secoc_tools.recording.formats.records import Lines

_CHUNK_BYTES = 1 << 16


class SkimmerError(Exception):
    """It holds an OSError that has nothing to do with reading the log, such as a full disk."""


class Skimmer(Protocol):
    def skim(self, chunk: bytes, offset: int) -> tuple[int, int]:
        """Take whole lines from `offset` on. Returns the new offset, and how many they were."""

    def settle(self) -> None:
        """Finish with those lines, which have been counted by now."""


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
        if self._between_lines and self.lines.skimmable:
            try:
                self._skim()
            except OSError as error:
                raise SkimmerError(error) from None
        if self._offset == len(self._chunk):
            self._chunk, self._offset = self._raw.read1(_CHUNK_BYTES), 0
        end = self._chunk.find(b"\n", self._offset) + 1 or len(self._chunk)
        piece, self._offset = self._chunk[self._offset : end], end
        self._between_lines = piece.endswith(b"\n")
        return piece

    def _skim(self) -> None:
        while True:
            self._offset, taken = self._skimmer.skim(self._chunk, self._offset)
            if not taken:
                return
            self.lines.number += taken
            self._skimmer.settle()
