"""MDF 4 with ASAM's groups for bus logging, through asammdf. Loggers differ in which channels they write."""

import heapq
import io
import re
from collections.abc import Iterator
from importlib import import_module
from typing import IO, Any

from dbc.frames import EXTENDED, FD_LENGTHS, ID_MASK, MAX_STANDARD_ID, REMOTE, fd_flags
from secoc_tools.recording.formats import records
from secoc_tools.recording.formats.records import BUS_ERROR, SENT, BadRecord, Record

_DATA, _REMOTE, _ERROR = "CAN_DataFrame", "CAN_RemoteFrame", "CAN_ErrorFrame"
_FIELDS = ("BusChannel", "ID", "IDE", "DLC", "DataLength", "DataBytes", "Dir", "EDL", "BRS", "ESI")
_CHUNK_FRAMES = 50_000
_REQUEST = 2  # a direction: the frame follows once it has been sent


def read(file: IO[bytes]) -> Iterator[Record]:
    try:
        asammdf = import_module("asammdf")
    except ModuleNotFoundError:
        raise BadRecord("reading MF4 takes an extra; install secoc with `pip install '.[mf4]'`") from None
    content = io.BytesIO(file.read())
    try:
        with asammdf.MDF(content) as log:
            groups = [group for number in range(len(log.groups)) if (group := _Group(log, number)).kind]
            first = 0 if any(group.counts_from_zero for group in groups) else 1
            yield from heapq.merge(*(group.frames(first) for group in groups), key=lambda record: record[0])
    except BadRecord:
        raise
    except Exception:  # asammdf raises many kinds, and none that a user could act on
        raise BadRecord("it is damaged, or no MF4 file of CAN frames") from None


class _Group:
    def __init__(self, log: Any, number: int) -> None:
        self._log, self._number, self._group = log, number, log.groups[number].channel_group
        names = [channel.name.split(".") for channel in log.groups[number].channels]
        self.kind = next(
            (kind for kind in (_DATA, _REMOTE, _ERROR) for name in names if name[-1] == kind), ""
        )
        wanted = ("BusChannel",) if self.kind == _ERROR else _FIELDS
        self._places = {name[-1]: place for place, name in enumerate(names) if name[-1] in wanted}
        self._places["time"] = log.masters_db.get(number, 0)
        source = self._group.acq_source
        self._source = f"{source.path} {source.name}".strip() if source else ""

    @property
    def counts_from_zero(self) -> bool:
        """ASAM counts channels from 1. python-can does not, and names no source."""
        if "BusChannel" not in self._places or not self._group.cycles_nr:
            return False
        by_python_can = self._group.acq_name == "CAN" and not self._source
        return by_python_can or bool(0 in self._column("BusChannel"))

    def frames(self, first_channel: int) -> Iterator[Record]:
        began_s = self._log.header.start_time.timestamp()
        named = re.search(r"[0-9]{1,3}", self._source)
        usual_channel = int(named[0]) if named else first_channel
        for start in range(0, self._group.cycles_nr, _CHUNK_FRAMES):
            columns = (self._column(name, start, _CHUNK_FRAMES).tolist() for name in self._places)
            for values in zip(*columns, strict=True):
                row = dict(zip(self._places, values, strict=True))
                channel = f"can{max(row.get('BusChannel', usual_channel) - first_channel, 0)}"
                if row.get("Dir") != _REQUEST:
                    frame = (
                        (*BUS_ERROR, 0) if self.kind == _ERROR else _frame(row, remote=self.kind == _REMOTE)
                    )
                    direction = SENT if row.get("Dir") else ""
                    yield records.checked(round(began_s + row["time"], 6), channel, *frame, direction)

    def _column(self, name: str, start: int = 0, count: int | None = None) -> Any:
        where = {
            "group": self._number,
            "index": self._places[name],
            "record_offset": start,
            "record_count": count,
        }
        return self._log.get(**where, raw=name != "time", ignore_invalidation_bits=True).samples


def _frame(row: dict[str, Any], *, remote: bool) -> tuple[int, bytes, int]:
    """Some loggers mark a 29-bit id only by the top bit of the id's own channel."""
    number = row["ID"] & ID_MASK
    is_extended = row.get("IDE") or row["ID"] & EXTENDED or number > MAX_STANDARD_ID
    can_id = number | (EXTENDED if is_extended else 0)
    if remote:
        return can_id | REMOTE, bytes(min(row.get("DLC", 0), 8)), 0
    length = (
        row["DataLength"]
        if "DataLength" in row
        else FD_LENGTHS[row["DLC"] if row.get("EDL") else min(row["DLC"], 8)]
    )
    held = row["DataBytes"]
    if isinstance(held, int):
        held = (held % (1 << 64)).to_bytes(8, "little")
    elif isinstance(held, bytes):  # numpy drops the zeros at the end
        held = held.ljust(length, b"\0")
    if len(data := bytes(held[:length])) < length:
        raise BadRecord(f"it has less data than its length of {length} bytes says")
    is_fd = row.get("EDL") or length > 8
    return (
        can_id,
        data,
        fd_flags(switched=bool(row.get("BRS", 1)), passive=bool(row.get("ESI"))) if is_fd else 0,
    )
