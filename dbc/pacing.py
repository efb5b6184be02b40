"""How fast a node can take ISO-TP segments, which it says in its flow control."""

import math
from collections.abc import Iterable
from typing import NamedTuple

_MICROSECONDS = range(0xF1, 0xFA)
_LONGEST = 0x7F


class Pacing(NamedTuple):
    block_frames: int | None = None  # None leaves it to the kind of transfer
    separation_ms: float = 0

    @property
    def stmin(self) -> int:
        """The separation as the byte of ISO 15765-2, rounded up."""
        tenths = math.ceil(round(10 * self.separation_ms, 6))
        return 0xF0 + tenths if 0xF0 + tenths in _MICROSECONDS else math.ceil(self.separation_ms)


UNPACED = Pacing()


def slowest(pacings: Iterable[Pacing]) -> Pacing:
    pacings = list(pacings)
    return Pacing(
        min(filter(None, (each.block_frames for each in pacings)), default=None),
        max((each.separation_ms for each in pacings), default=0),
    )


def valid_stmin(byte: int) -> int:
    """ISO 15765-2 reads a reserved value as the longest."""
    return byte if byte in _MICROSECONDS else min(byte, _LONGEST)


def separation_s(stmin: int) -> float:
    return (stmin & 0xF) / 1e4 if stmin in _MICROSECONDS else valid_stmin(stmin) / 1e3
