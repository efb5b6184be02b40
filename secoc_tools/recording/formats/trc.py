"""PEAK's TRC, in its versions from 1.0. We write 2.1."""

from collections.abc import Iterator
from typing import IO

from dbc.frames import BIT_RATE_SWITCH, ERROR, ERROR_PASSIVE, EXTENDED, FD, FD_LENGTHS, ID_MASK, REMOTE
from secoc_tools.recording.formats import records
from secoc_tools.recording.formats.records import BUS_ERROR, SENT, BadRecord, Lines, LogSource, Record

# Number, offset, type, bus, id, direction, reserved, length code (l: length) and data
_COLUMNS = {"1.0": "NOILD", "1.1": "NOdILD", "1.2": "NOBdILD", "1.3": "NOBdIRLD", "2.0": "NOTIdlD"}
_FLAGS = {
    "DT": 0,
    "FD": FD,
    "FB": FD | BIT_RATE_SWITCH,
    "FE": FD | ERROR_PASSIVE,
    "BI": FD | BIT_RATE_SWITCH | ERROR_PASSIVE,
}
_TYPES = {flags: kind for kind, flags in _FLAGS.items()}
_EVENTS = {"ST", "EC", "EV", "WARNG"}
_DAYS_BEFORE_1970, _DAY_S = 25_569, 86_400


def read(lines: Lines, source: LogSource) -> Iterator[Record]:
    columns, began_s = _COLUMNS["1.0"], 0.0
    for line in lines:
        name, _, value = (part.strip() for part in line.partition("="))
        if name.upper() == ";$FILEVERSION":
            columns = _COLUMNS.get(value, "")
        elif name.upper() == ";$STARTTIME":
            began_s = (records.decimal(value) - _DAYS_BEFORE_1970) * _DAY_S
        elif name.upper() == ";$COLUMNS":
            columns = "".join(value.replace(",", " ").split())
        elif not name.startswith(";") and (record := _record(line.split(), columns, began_s)):
            yield record


def _record(cells: list[str], columns: str, began_s: float) -> Record | None:
    if not (set("OI") <= set(columns) and columns.find("D") == len(columns) - 1 and set("Ll") & set(columns)):
        raise BadRecord("the header before it has no usable $COLUMNS line")
    row = dict(zip(columns, (cell.upper() for cell in cells), strict=False))
    kind = row.get("T") or row.get("d", "")
    if kind in _EVENTS or row.get("I") == "FFFFFFFF":
        return None
    time = round(began_s + records.decimal(row.get("O", "")) / 1000, 6)
    channel, rest = records.channel_name(records.whole(row.get("B", "1"), "bus")), cells[columns.index("D") :]
    if kind in ("ER", "ERROR") or row.get("D") == "ERROR":
        return records.checked(time, channel, *BUS_ERROR, 0, "")
    if len(cells) < columns.index("D"):
        raise BadRecord("it ends before its data")
    remote = kind == "RR" or row.get("D") == "RTR"
    if kind not in (*_FLAGS, "RR", "RX", "TX", ""):
        raise BadRecord(f"the type {kind[:40]!r} is no frame of CAN or CAN FD, and no event")
    flags, length = _FLAGS.get(kind, 0), records.whole(row.get("l") or row["L"], "length")
    if "l" not in row and length < len(FD_LENGTHS):
        length = FD_LENGTHS[length] if flags else min(length, 8)
    can_id = records.frame_id(records.whole(row["I"], "id", 16), extended=len(row["I"]) > 4, remote=remote)
    if len(rest) > length and not remote:
        raise BadRecord(f"it has more data than a frame of its length holds, which is {length} bytes")
    data = bytes(min(length, 8)) if remote else records.data_bytes(rest, length)
    return records.checked(time, channel, can_id, data, flags, records.direction_of(row.get("d", "")))


class TrcWriter:
    """Its start is a midnight, since a fraction of a day would round the times."""

    def __init__(self, file: IO[str], source: LogSource) -> None:
        self._file, self._source = file, source
        self._channels, self._count, self._days = records.ChannelNumbers(), 0, 0

    def write(self, time: float, channel: str, can_id: int, data: bytes, flags: int, direction: str) -> None:
        if can_id & ERROR:
            raise records.Unwritable("lose an error frame")
        if not self._count:
            self._begin(max(0, time + self._source.began_s))
        self._count += 1
        offset_ms = 1000 * round(self._source.began_s - self._days * _DAY_S + time, 6)
        kind, shown = ("RR", b"") if can_id & REMOTE else (_TYPES[flags], data)
        name = f"{can_id & ID_MASK:0{8 if can_id & EXTENDED else 4}X}"
        self._file.write(
            f"{self._count:7} {offset_ms:13.3f} {kind} {self._channels.of(channel):2} {name:>8} "
            f"{'Tx' if direction == SENT else 'Rx'} -  {FD_LENGTHS.index(len(data)):<4} "
            f"{shown.hex(' ').upper()}\r\n"
        )

    def close(self) -> None:
        if not self._count:
            self._begin(0)

    def _begin(self, time: float) -> None:
        self._days = int(time // _DAY_S)
        head = "FILEVERSION=2.1", f"STARTTIME={_DAYS_BEFORE_1970 + self._days}.0", "COLUMNS=N,O,T,B,I,d,R,L,D"
        self._file.writelines(f";${line}\r\n" for line in head)
