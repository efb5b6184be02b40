"""CSV as python-can and SavvyCAN write it, also after a spreadsheet has saved it. We write python-can's."""

import base64
import binascii
import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO

from dbc.frames import ERROR, EXTENDED, FD_FLAGS, ID_MASK, REMOTE
from secoc_tools.recording.formats import records
from secoc_tools.recording.formats.records import SENT, BadRecord, Lines, LogSource, Record

_HEADINGS = "timestamp,arbitration_id,extended,remote,error,dlc,data"
_PYTHON_CAN = _HEADINGS.replace("_", "").split(",")
_SAVVYCAN = ("timestamp", "id", "extended", "bus", "len", "d1")
_ANSWERS = {"1": True, "true": True, "0": False, "false": False}
_TITLE_LINES = 20


def read(lines: Lines, source: LogSource) -> Iterator[Record]:
    delimiter, names = _headings(lines)
    python_can = set(_PYTHON_CAN) <= set(names)
    try:
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            cells = [cell.strip().removesuffix(".0") for cell in cells]  # as pandas writes whole numbers
            if not any(cells) or list(map(_heading, cells)) == names:
                continue
            row = dict(zip(names, cells, strict=False))
            if not row.keys() >= set(_PYTHON_CAN if python_can else _SAVVYCAN[:-1]):
                raise BadRecord(f"it has {len(cells)} cells under {len(names)} headings")
            yield _python_can(row) if python_can else _savvycan(row, cells[len(names) :])
    except csv.Error:
        raise BadRecord("a quotation mark is not closed") from None


def _headings(lines: Lines) -> tuple[str, list[str]]:
    for line in islice(lines, _TITLE_LINES):
        delimiter = max(",;\t", key=line.count)
        names = list(map(_heading, line.split(delimiter)))
        if set(_PYTHON_CAN) <= set(names) or set(_SAVVYCAN) <= set(names):
            return delimiter, names
    raise BadRecord(
        f"no line names python-can's columns ({_HEADINGS}) or SavvyCAN's ({', '.join(_SAVVYCAN)})"
    )


def _heading(cell: str) -> str:
    return re.sub(r'[\s"_]', "", cell).lower()


def _python_can(row: dict[str, str]) -> Record:
    remote, length = _answer(row, "remote"), records.whole(row["dlc"], "length")
    number = records.whole(row["arbitrationid"], "id", 16)
    can_id = records.frame_id(number, extended=_answer(row, "extended"), remote=remote)
    try:
        data = bytes(min(length, 8)) if remote else base64.b64decode(row["data"], validate=True)
    except (binascii.Error, ValueError):
        raise BadRecord(f"the data {row['data'][:40]!r} is not base64") from None
    if _answer(row, "error"):
        can_id = number | ERROR
    elif len(data) < min(length, 8):
        raise BadRecord(f"it has less data than its length of {length} bytes says")
    return records.checked(records.decimal(row["timestamp"]), "can0", can_id, data, _flags(data), "")


def _savvycan(row: dict[str, str], beyond: list[str]) -> Record:
    """An FD frame's row goes on `beyond` the last heading."""
    cells = [row[name] for number in range(1, 65) if (name := f"d{number}") in row] + beyond
    can_id = records.frame_id(records.whole(row["id"], "id", 16), extended=_answer(row, "extended"))
    # A spreadsheet drops a byte's leading zero.
    data = records.data_bytes(cells, records.whole(row["len"], "length"), digits=1)
    time, channel = records.decimal(row["timestamp"]) / 1e6, f"can{records.whole(row['bus'], 'bus')}"
    return records.checked(
        time, channel, can_id, data, _flags(data), records.direction_of(row.get("dir", ""))
    )


def _answer(row: dict[str, str], name: str) -> bool:
    if row[name].lower() not in _ANSWERS:
        raise BadRecord(f"{name} is {row[name][:40]!r}, and not 1, 0, true or false")
    return _ANSWERS[row[name].lower()]


def _flags(data: bytes) -> int:
    """Neither table has the frame format, so only the length tells."""
    return FD_FLAGS if len(data) > 8 else 0


class CsvWriter:
    def __init__(self, file: IO[str], source: LogSource) -> None:
        self._file, self._channel = file, ""
        file.write(_HEADINGS + "\n")

    def write(self, time: float, channel: str, can_id: int, data: bytes, flags: int, direction: str) -> None:
        self._channel = self._channel or channel
        if channel != self._channel:
            raise records.Unwritable(f"merge the channels {self._channel} and {channel}")
        if flags != _flags(data) or direction == SENT:
            raise records.Unwritable(
                "lose a frame's direction" if direction == SENT else "lose a frame's FD flags"
            )
        marks = ",".join(str(int(bool(can_id & mark))) for mark in (EXTENDED, REMOTE, ERROR))
        shown = "" if can_id & REMOTE else base64.b64encode(data).decode()
        self._file.write(f"{time:.6f},{can_id & ID_MASK:#x},{marks},{len(data)},{shown}\n")

    def close(self) -> None:
        pass
