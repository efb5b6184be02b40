"""What all formats share."""

import io
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from dbc.frames import ERROR, EXTENDED, ID_MASK, REMOTE, fault
from dbc.limits import MAX_LOG_LINE_CHARS

SENT = "T"  # a direction, as candump marks it; the others are "R" and, for no mark, ""
BUS_ERROR = ERROR | 0x80, bytes(8)  # an error frame of which no more is known, as can-utils gives it
FIRST_DATE_S = 631_152_000  # 1990; a smaller time counts from a logger's start
LAST_DATE_S = 1e10

Record = tuple[float, str, int, bytes, int, str]  # timestamp, channel, id, data, flags, direction
Write = Callable[[float, str, int, bytes, int, str], object]

_NUMBER = re.compile(r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:e[-+]?[0-9]{1,3})?", re.IGNORECASE)
_LATEST_S = 1e12


class BadRecord(Exception):
    """Its text names the cause in the user's words."""


class CutOff(Exception):
    """The log ends too early, and all before was whole."""


class Unwritable(Exception):
    """Its text says what the format would lose."""


@dataclass
class LogSource:
    """What a reader is told of the vehicle, and what it finds besides frames."""

    is_whole_pdu: Callable[[int], bool] | None = None  # then a line of candump text may outgrow a frame
    id_named: Callable[[str, str], int | None] = field(default=lambda channel, name: None)
    began_s: float = 0  # the date from which an ASC file's times count, read as UTC
    dropped: int = 0  # frames that the logger says it has lost


class Skimmed(IntEnum):
    """The formats whose usual records the pump can read, by its numbers."""

    CANDUMP = 0
    ASC = 1
    BLF = 2


class Form(NamedTuple):
    kind: Skimmed
    began_s: float = 0.0  # which is added to each time


class Lines(io.TextIOWrapper):
    """Counts lines, skips empty ones, and refuses endless ones."""

    number = 0
    last = "\n"
    skimmable: Form | None = None  # set while its reader could do without the usual lines that come next

    def __next__(self) -> str:  # type: ignore[override]
        while line := self.readline(MAX_LOG_LINE_CHARS):
            self.number += 1
            if len(line) == MAX_LOG_LINE_CHARS:
                raise BadRecord(f"the line is longer than {MAX_LOG_LINE_CHARS} characters")
            self.last = line
            if not line.isspace():
                return line
        raise StopIteration

    @property
    def unfinished(self) -> bool:
        return not self.last.endswith("\n")


def is_decimal(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def decimal(text: str) -> float:
    """A time, with a decimal point or a decimal comma."""
    if not is_decimal(text) or abs(number := float(text.replace(",", "."))) > _LATEST_S * 1e6:
        raise BadRecord(f"the time {text[:40]!r} is no number")
    return number


def to_microseconds(seconds: float) -> float:
    return math.floor(seconds * 1e6 + 0.5) / 1e6


def whole(text: str, what: str, base: int = 10) -> int:
    digits = text.lower().removeprefix("0x") if base == 16 else text
    if not re.fullmatch("[0-9a-f]{1,16}" if base == 16 else "[0-9]{1,16}", digits):
        raise BadRecord(f"the {what} {text[:40]!r} is no {'hex' if base == 16 else 'whole'} number")
    return int(digits, base)


def data_bytes(cells: list[str], length: int, base: int = 16, *, digits: int = 2) -> bytes:
    """The first `length` cells. A line may be cut inside its last byte, so that needs all its digits."""
    if len(cells) < length or (length and base == 16 and len(cells[length - 1]) < digits):
        raise BadRecord(f"it has less data than its length of {length} bytes says")
    values = [whole(cell, "data byte", base) for cell in cells[:length]]
    if max(values, default=0) > 0xFF:
        raise BadRecord("a data byte is above 255")
    return bytes(values)


def frame_id(number: int, *, extended: bool, remote: bool = False) -> int:
    if number > ID_MASK:
        raise BadRecord(f"id {number:#x} does not fit 29 bits")
    return number | (EXTENDED if extended else 0) | (REMOTE if remote else 0)


def checked(time: float, channel: str, can_id: int, data: bytes, flags: int, direction: str) -> Record:
    if why := fault(can_id, len(data), flags):
        raise BadRecord(why)
    if not abs(time) < _LATEST_S:
        raise BadRecord("the time is no number of seconds")
    return time, channel, can_id, data, flags, direction


def direction_of(word: str) -> str:
    """These formats mark every frame, so one that was received stays without a mark."""
    return SENT if word.lower() == "tx" else ""


class ChannelNumbers:
    """For a format that numbers its channels from 1, where can0 is the first."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def of(self, channel: str) -> int:
        digits = re.search("[0-9]{1,4}$", channel)
        number = int(digits[0]) + 1 if digits else 1
        if (other := self._names.setdefault(number, channel)) != channel:
            raise Unwritable(f"merge the channels {other} and {channel}")
        return number


def channel_name(number: int) -> str:
    return f"can{max(number - 1, 0)}"
