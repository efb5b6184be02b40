"""What candump writes: its log format, and what it shows on the screen."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import IO

from dbc.frames import ERROR, fd_flags, frame_text, parse_frame
from secoc_tools.recording.formats import records
from secoc_tools.recording.formats.records import BadRecord, Lines, LogSource, Record, Write

_USUAL = records.Form(records.Skimmed.CANDUMP)
_DIRECTIONS = {"R": "R", "T": "T", "r": "R", "t": "T"}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_DROPS = re.compile(r"\s*DROPCOUNT: dropped ([0-9]{1,18})", re.IGNORECASE)
_SCREEN = re.compile(
    r"\s*+(?:\((?P<time>[^()]{1,40})\)\s*+)?(?P<channel>\S++)\s++"
    r"(?:(?P<direction>[RT])X\s++(?P<switched>[B-])\s++(?P<passive>[E-])\s++)?"
    r"(?P<id>[0-9A-F]{3}|[0-9A-F]{8})\s++(?:\[(?P<length>[0-9]{1,2})\]|\{(?P<code>[0-9A-F])\})(?P<data>.*+)\s*+",
    re.IGNORECASE,
)
_NEITHER = "it is neither `(TIME) CHANNEL ID#DATA` nor a line of candump's screen"


def read(lines: Lines, source: LogSource) -> Iterator[Record]:
    screen, can_id, logged = _Screen(), 0, False
    for line in lines:
        parts, direction = line.split(), ""
        if len(parts) == 4 and parts[3] in _DIRECTIONS:  # which `candump -x` adds
            direction = _DIRECTIONS[parts.pop()]
        if len(parts) == 3 and parts[0][0] == "(" and parts[0][-1] == ")":
            stamp, channel, frame = parts
            try:
                time = float(stamp[1:-1])
            except ValueError:
                time = records.decimal(stamp[1:-1])
            if not abs(time) < 1e12:
                raise BadRecord(f"the time {stamp[:40]} is no number of seconds")
            try:
                can_id, data, flags = parse_frame(frame, source.is_whole_pdu)
            except ValueError as error:
                raise BadRecord(error) from None
            logged, lines.skimmable = True, None if can_id & ERROR else _USUAL
            yield time, channel, can_id, data, flags, direction
        elif drops := _DROPS.match(line):
            source.dropped += int(drops[1])
        elif not (parts[0][0] == "#" or (can_id & ERROR and line[0] == "\t")):  # -e explains an error so
            record = screen.read(_COLOUR.sub("", line), timed=logged)
            can_id, lines.skimmable = record[2], None
            yield record


class _Screen:
    """With no -t it shows no times, and without -x no bit rate switch, which is then taken as set."""

    def __init__(self) -> None:
        self._time: float | None = None

    def read(self, line: str, *, timed: bool) -> Record:
        found = _SCREEN.fullmatch(line)
        if found is None:
            raise BadRecord(_NEITHER)
        if not found["time"] and (timed or self._time is not None):
            raise BadRecord("it has no time, unlike the lines before")
        time = self._seconds(found["time"]) if found["time"] else 0
        length = int(found["length"]) if found["length"] else min(int(found["code"], 16), 8)
        cells, flags = found["data"].split(), 0
        if len(found["length"] or "") == 2:
            flags = fd_flags(switched=found["switched"] != "-", passive=found["passive"] in ("E", "e"))
        remote = "".join(cells[:1]).lower() == "remote"
        data = bytes(length) if remote else records.data_bytes(cells, length)
        if any(re.fullmatch("[0-9a-fA-F]{2}", cell) for cell in cells[length:][:1]):
            raise BadRecord(f"it has more data than its length of {length} bytes says")
        number = int(found["id"], 16)
        can_id = (
            number
            if number & ERROR
            else records.frame_id(number, extended=len(found["id"]) == 8, remote=remote)
        )
        return records.checked(
            time, found["channel"], can_id, data, flags, (found["direction"] or "").upper()
        )

    def _seconds(self, text: str) -> float:
        if ":" in text:  # -tA, in a time zone that it does not name
            try:
                self._time = datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()
            except ValueError:
                raise BadRecord(f"the date {text!r} is not YEAR-MONTH-DAY HOUR:MINUTE:SECOND") from None
            return self._time
        earlier, self._time = self._time, records.decimal(text)
        if earlier is not None and self._time < earlier < 1000:
            raise BadRecord("its time goes back, as the gaps from `candump -td` do; record with -L or -ta")
        return self._time


def writer(file: IO[str], source: LogSource) -> Write:
    put, marks = file.write, {"": "", "R": " R", "T": " T"}
    return lambda time, channel, can_id, data, flags, direction: put(
        f"({time:.6f}) {channel} {frame_text(can_id, data, flags)}{marks[direction]}\n"
    )
