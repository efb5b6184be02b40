"""Vector's ASC. Its date has no time zone, so times stay offsets, and the date goes along beside them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import IO

from dbc.frames import (
    BIT_RATE_SWITCH,
    ERROR,
    ERROR_PASSIVE,
    EXTENDED,
    FD,
    FD_LENGTHS,
    ID_MASK,
    REMOTE,
    fd_flags,
)
from secoc_tools.recording.formats import records
from secoc_tools.recording.formats.records import BUS_ERROR, SENT, BadRecord, CutOff, Lines, LogSource, Record

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
_GERMAN = {"Mär": "Mar", "M\ufffdr": "Mar", "Mrz": "Mar", "Mai": "May", "Okt": "Oct", "Dez": "Dec"}
_DATE = re.compile(
    r"(\S{3})\S*\s+(\d\d?)\s+(\d\d?):(\d\d):(\d\d(?:\.\d{1,9})?)\s*([ap]m)?\s+(\d{4})\s*$", re.I
)
_IN_UTC = "// The date is in UTC."  # ours, where the times came as seconds since 1970
_NAMED_ID = re.compile(r"\bID = ([0-9]{1,10})(x?)", re.IGNORECASE)
_LIKE_A_FRAME = re.compile(r"\s[rt]x\s+[dr](?:\s|$)", re.IGNORECASE)
_REMOTE_BIT, _FD_BIT, _SWITCHED_BIT, _PASSIVE_BIT = 0x10, 0x1000, 0x2000, 0x4000


def read(lines: Lines, source: LogSource) -> Iterator[Record]:
    header, time = _Header(source), 0.0
    for line in lines:
        cells = line.split()
        if not records.is_decimal(cells[0]):
            header.take(line.strip())
            lines.skimmable = None
            continue
        time = records.decimal(cells[0]) + (time if header.relative else 0)
        if frame := _frame(cells[1:], line, header):
            if not (lines.skimmable or header.relative or header.base != 16):
                lines.skimmable = records.Form(records.Skimmed.ASC, header.shift_s)
            yield records.checked(records.to_microseconds(time + header.shift_s), *frame)
        elif lines.unfinished:
            raise CutOff
    if header.in_block:
        raise CutOff


class _Header:
    """What the lines without a time have said so far."""

    def __init__(self, source: LogSource) -> None:
        self.source, self.base, self.shift_s = source, 16, 0.0
        self.relative = self.in_block = self._had_block = self._in_utc = False

    def take(self, line: str) -> None:
        words = line.lower().split()
        if words[0] == "base":
            self.base = 10 if "dec" in words else 16
            self.relative = "relative" in words
        elif words[0] == "date" and not self._had_block:
            self._date(line)
        elif words[:2] == ["begin", "triggerblock"]:
            if not self._had_block:
                self._date(line)
            self.in_block = self._had_block = True
        elif words[:2] == ["end", "triggerblock"]:
            self.in_block = False
        elif line == _IN_UTC:
            self._in_utc = True
        elif not line.startswith("//") and _LIKE_A_FRAME.search(line):
            records.decimal(words[0])

    def _date(self, line: str) -> None:
        """One that cannot be read changes no offset, so it is left out."""
        if found := _DATE.search(line[-60:]):
            month, day, hour, minute, second, half, year = found.groups("")
            hours = int(hour) % 12 if half else int(hour)
            if half.lower() == "pm":
                hours += 12
            with suppress(ValueError):
                number = _MONTHS.index(_GERMAN.get(month.title(), month.title())) + 1
                date = datetime(int(year), number, int(day), hours, int(minute), tzinfo=UTC)
                began_s = date.timestamp() + float(second)
                self.shift_s, self.source.began_s = (began_s, 0) if self._in_utc else (0, began_s)


_Frame = tuple[str, int, bytes, int, str]  # a record without its time


def _frame(cells: list[str], line: str, header: _Header) -> _Frame | None:
    """None for an event. A TxRq line is one too: the frame comes on a Tx line once it has been sent."""
    words = [cell.lower() for cell in cells[:4]] + [""] * 4
    in_fd_form = words[0] == "canfd"
    number, name, direction = (1, 3, 2) if in_fd_form else (0, 1, 2)
    if not words[number].isdecimal():
        return None
    channel = records.channel_name(records.whole(words[number], "channel"))
    if words[name] == "errorframe" and (not in_fd_form or words[direction] in ("rx", "tx")):
        return channel, *BUS_ERROR, 0, ""
    if words[direction] not in ("rx", "tx"):
        if words[direction] not in ("txrq", "txerr") and not in_fd_form and words[3] in ("d", "r"):
            raise BadRecord(f"the direction {cells[direction][:40]!r} is neither Rx nor Tx")
        return None
    if len(cells) < 4:
        raise BadRecord("it ends before its data")
    can_id = _id(cells[name], line, channel, header)
    remote, data, flags = _fd_body(cells[4:], header.base) if in_fd_form else _body(cells[3:], header.base)
    if remote:
        can_id |= REMOTE
    return channel, can_id, data, flags, records.direction_of(words[direction])


def _id(text: str, line: str, channel: str, header: _Header) -> int:
    """A log may give a message's name, and then usually its id at the end of the line."""
    digits = text.lower().removesuffix("x")
    numeric = re.fullmatch("[0-9a-f]{1,8}" if header.base == 16 else "[0-9]{1,10}", digits)
    named = None if digits[:1].isdecimal() else _NAMED_ID.search(line)
    if named:
        return records.frame_id(int(named[1]), extended=bool(named[2]))
    if not digits[:1].isdecimal() and (can_id := header.source.id_named(channel, text)) is not None:
        return can_id
    if not numeric:
        raise BadRecord(f"{text[:40]!r} is no id, and no message of the DBC for {channel}")
    return records.frame_id(int(digits, header.base), extended=digits != text.lower())


def _body(cells: list[str], base: int) -> tuple[bool, bytes, int]:
    kind, code = cells[0].lower(), "".join(cells[1:2])
    if kind == "r":
        return True, bytes(min(int(code, 16), 8) if re.fullmatch("[0-9a-fA-F]", code) else 0), 0
    if kind != "d":
        raise BadRecord(f"after its direction comes {cells[0][:40]!r}, and not d or r")
    return False, records.data_bytes(cells[2:], min(records.whole(code, "length", base), 8), base), 0


def _fd_body(cells: list[str], base: int) -> tuple[bool, bytes, int]:
    """Classic frames are logged in this form too, and only the flags after the data tell."""
    cells = cells if "".join(cells[:1]) in ("0", "1") else cells[1:]  # the message's name
    if len(cells) < 4:
        raise BadRecord("it ends before its data")
    code, length = records.whole(cells[2], "length code", 16), records.whole(cells[3], "length")
    data, rest = records.data_bytes(cells[4:], length, base), cells[4 + length :]
    bits = records.whole(rest[2], "field of flags", 16) if len(rest) > 2 else _FD_BIT
    if bits & _REMOTE_BIT and not bits & _FD_BIT:
        return True, bytes(min(code, 8)), 0
    fd = bits & _FD_BIT or length > 8 or cells[0] == "1"
    return False, data, fd_flags(switched=cells[0] == "1", passive=cells[1] == "1") if fd else 0


class AscWriter:
    def __init__(self, file: IO[str], source: LogSource) -> None:
        self._file, self._source = file, source
        self._channels, self._shift_s = records.ChannelNumbers(), -1.0

    def write(self, time: float, channel: str, can_id: int, data: bytes, flags: int, direction: str) -> None:
        if self._shift_s < 0:
            self._begin(time)
        number = self._channels.of(channel)
        way = "Tx" if direction == SENT else "Rx"
        name = f"{can_id & ID_MASK:X}x" if can_id & EXTENDED else f"{can_id & ID_MASK:X}"
        if can_id & ERROR:
            if (can_id, data) != BUS_ERROR or direction == SENT:
                raise records.Unwritable("lose what an error frame says")
            event = f"{number}  ErrorFrame"
        elif flags & FD:
            switched, passive = bool(flags & BIT_RATE_SWITCH), bool(flags & ERROR_PASSIVE)
            bits = _FD_BIT | (_SWITCHED_BIT if switched else 0) | (_PASSIVE_BIT if passive else 0)
            lengths = f"{FD_LENGTHS.index(len(data)):x} {len(data):2}"
            event = (
                f"CANFD {number:3} {way} {name:>9} {switched:d} {passive:d} {lengths} {data.hex(' ').upper()}"
            )
            event += f" 0 0 {bits:X} 0 0 0 0 0"
        else:
            body = f"r {len(data)}" if can_id & REMOTE else f"d {len(data)} {data.hex(' ').upper()}"
            event = f"{number}  {name:<15} {way}   {body}"
        self._file.write(f"{time - self._shift_s:11.6f} {event}\n")

    def close(self) -> None:
        if self._shift_s < 0:
            self._begin(0)
        self._file.write("End TriggerBlock\n")

    def _begin(self, time: float) -> None:
        dated = not self._source.began_s and records.FIRST_DATE_S <= time < records.LAST_DATE_S
        self._shift_s = time // 1 if dated else 0
        began = _EPOCH + timedelta(seconds=self._source.began_s + self._shift_s)
        clock = f"{began.time().isoformat('milliseconds')} {began.year}"
        date = f"{_DAYS[began.weekday()]} {_MONTHS[began.month - 1]} {began.day:02} {clock}"
        head = [f"date {date}", "base hex  timestamps absolute", "internal events logged"]
        if dated:
            head.append(_IN_UTC)
        self._file.write(
            "\n".join([*head, f"Begin Triggerblock {date}", "   0.000000 Start of measurement\n"])
        )
