"""BLF, and whatever else python-can reads. A BLF's blocks are checked before python-can sees them."""

import io
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import can

from dbc.frames import ERROR, FD_FLAGS
from dbc.limits import MAX_LOG_BLOCK_BYTES
from secoc.links.messages import to_frame, to_message
from secoc_tools.recording.formats import records
from secoc_tools.recording.formats.records import SENT, BadRecord, CutOff, Form, LogSource, Record, Skimmed

_FILE_HEAD = struct.Struct("<4sL8xQ")  # signature, the header's size, the file's size
# The signature, the header's size and version, and the object's size and type
_OBJECT_HEAD = struct.Struct("<4sHHLL")
_BLOCK_HEAD = struct.Struct("<H6xL4x")  # compression, size without it
_OBJECT_TIME = struct.Struct("<16xL4xq")  # its unit, and its offset from the file's start
_TEN_MICROSECONDS = 1
_BLOCK, _STORED, _DEFLATED = 10, 0, 2
_LEAST_HEAD_BYTES, _LEAST_OBJECT_BYTES = 72, 32
# By type: how long its body is at least, and where that has the direction
_FRAME_OBJECTS = {1: (16, 2), 86: (16, 2), 100: (84, 2), 101: (40, 34), 73: (32, None)}
_REQUEST = 2
_SUFFIXES = ".log, .asc, .blf, .csv, .trc, .mf4 or .pcap"
_DAMAGED = "the file is damaged after this frame"


def read_blf(file: IO[bytes], skim: Callable[[bytes, int, Form], int] | None = None) -> Iterator[Record]:
    """`skim` takes the usual objects from an offset on, and returns where it has stopped."""
    head = file.read(_FILE_HEAD.size).ljust(_FILE_HEAD.size, b"\0")
    signature, head_bytes, file_bytes = _FILE_HEAD.unpack(head)
    if signature != b"LOGG" or not _LEAST_HEAD_BYTES <= head_bytes <= MAX_LOG_BLOCK_BYTES:
        raise BadRecord("it does not begin as a BLF file does")
    head += file.read(head_bytes - len(head))
    form: Form | None = None

    def skip(block: bytes, offset: int) -> int:
        return skim(block, offset, form) if skim and form else offset

    for entries in _frame_objects(_blocks(file, file_bytes - head_bytes), skip if skim else None):
        objects = b"".join(entries)
        size = _OBJECT_HEAD.size + _BLOCK_HEAD.size + len(objects)
        block = _OBJECT_HEAD.pack(b"LOBJ", _OBJECT_HEAD.size, 1, size, _BLOCK) + _BLOCK_HEAD.pack(
            _STORED, len(objects)
        )
        reader = can.BLFReader(io.BytesIO(head + block + objects))
        yield from _records(map(partial(_dated, reader.start_timestamp), reader, entries))
        form = form or (Form(Skimmed.BLF, reader.start_timestamp) if entries else None)


def _dated(began_s: float, message: can.Message, entry: bytes) -> can.Message:
    """python-can takes an offset as unsigned, but frames from before a trigger have negative ones."""
    unit, offset = _OBJECT_TIME.unpack_from(entry)
    message.timestamp = began_s + offset / (1e5 if unit == _TEN_MICROSECONDS else 1e9)
    return message


def _blocks(file: IO[bytes], promised_bytes: int) -> Iterator[bytes]:
    """A logger writes the file's size as it closes the file, so any other size means that it never did."""
    while head := file.read(_OBJECT_HEAD.size):
        if len(head) < _OBJECT_HEAD.size:
            raise CutOff
        signature, _, _, size, kind = _OBJECT_HEAD.unpack(head)
        if signature != b"LOBJ" or size < _LEAST_OBJECT_BYTES:
            raise BadRecord(_DAMAGED)
        _check_size(size)
        body = file.read(size - len(head))
        promised_bytes -= len(head) + len(body) + len(file.read(size % 4))
        if kind != _BLOCK:
            yield head + body + bytes(size % 4)
        elif len(body) >= _BLOCK_HEAD.size:
            yield _unpacked(body)
        if len(head) + len(body) < size:
            raise CutOff
    if promised_bytes:
        raise CutOff


def _unpacked(block: bytes) -> bytes:
    (method, _), packed = _BLOCK_HEAD.unpack_from(block), block[_BLOCK_HEAD.size :]
    if method not in (_STORED, _DEFLATED):
        raise BadRecord(f"a block is compressed by the unknown method {method}")
    try:
        data = (
            packed if method == _STORED else zlib.decompressobj().decompress(packed, MAX_LOG_BLOCK_BYTES + 1)
        )
    except zlib.error:
        raise BadRecord(_DAMAGED) from None
    _check_size(len(data))
    return data


def _frame_objects(
    blocks: Iterable[bytes], skip: Callable[[bytes, int], int] | None
) -> Iterator[list[bytes]]:
    """An object may reach from one block into the next, and up to three zeros follow it."""
    rest = b""
    for block in blocks:
        rest, end, objects = rest + block, 0, []
        while True:
            end = skip(rest, end) if skip else end
            if (start := rest.find(b"LOBJ", end, end + 8)) < 0 or start + _OBJECT_HEAD.size > len(rest):
                break
            _, _, version, size, kind = _OBJECT_HEAD.unpack_from(rest, start)
            if size < _OBJECT_HEAD.size or version not in (1, 2):
                raise BadRecord(_DAMAGED)
            _check_size(size)
            if start + size > len(rest):
                break
            end = start + size
            if kind in _FRAME_OBJECTS and not _is_request(rest[start:end]):
                objects.append(rest[start:end])
            if skip and objects:  # each in its turn
                yield [objects.pop()]
        yield objects
        rest = rest[end:]
        if start < 0 and len(rest) >= 8:
            raise BadRecord(_DAMAGED)
    if rest.strip(b"\0"):
        raise CutOff


def _is_request(entry: bytes) -> bool:
    """A request to the controller, which the frame follows once it has been sent."""
    _, head_bytes, _, size, kind = _OBJECT_HEAD.unpack_from(entry)
    least_bytes, direction_at = _FRAME_OBJECTS.get(kind, (0, None))
    if least_bytes and size < max(head_bytes, _LEAST_OBJECT_BYTES) + least_bytes:
        raise BadRecord(_DAMAGED)
    return direction_at is not None and (entry[head_bytes + direction_at] & 0x0F) == _REQUEST


def _check_size(size: int) -> None:
    if size > MAX_LOG_BLOCK_BYTES:
        raise BadRecord(f"a block is larger than the limit of {MAX_LOG_BLOCK_BYTES:,} bytes")


def read_other(path: Path, suffix: str) -> Iterator[Record]:
    try:
        yield from _records(can.LogReader(path))
    except BadRecord:
        raise
    except Exception:  # each reader has errors of its own, and none that a user could act on
        raise BadRecord(f"it is damaged, or {suffix} names no format of logs; use {_SUFFIXES}") from None


def _records(messages: Iterable[can.Message]) -> Iterator[Record]:
    for message in messages:
        try:
            can_id, data, flags = to_frame(message)
        except ValueError as error:
            raise BadRecord(error) from None
        channel = message.channel if isinstance(message.channel, str) else f"can{message.channel or 0}"
        direction = "" if message.is_rx or can_id & ERROR else SENT
        flags = flags or (FD_FLAGS if len(data) > 8 else 0)
        yield records.checked(
            records.to_microseconds(message.timestamp), channel, can_id, data, flags, direction
        )


class BlfWriter:
    def __init__(self, file: IO[bytes], source: LogSource) -> None:
        self._logger, self._source = can.BLFWriter(cast(Any, file)), source
        self._channels = records.ChannelNumbers()

    def write(self, time: float, channel: str, can_id: int, data: bytes, flags: int, direction: str) -> None:
        time, logger = time + self._source.began_s, self._logger
        if logger.start_timestamp is None:  # python-can would store no start before 1990, and so shift all
            logger.start_timestamp = time // 1 if time >= records.FIRST_DATE_S else 0
        if not logger.start_timestamp <= time < records.LAST_DATE_S:
            raise records.Unwritable("lose a time that lies before the log's start")
        if can_id & ERROR and direction == SENT:
            raise records.Unwritable("lose an error frame's direction")
        message = to_message(can_id, data, flags, time, f"can{self._channels.of(channel) - 1}")
        message.is_rx = direction != SENT
        logger(message)

    def close(self) -> None:
        self._logger.stop()
