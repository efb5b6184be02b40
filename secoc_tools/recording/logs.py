"""Stream logs in and out: candump text here, for speed and line numbers, and the rest by python-can."""

import csv
import gzip
import io
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any, cast

from dbc.errors import InputError, suggest
from dbc.files import cannot, describe, replacing
from dbc.frames import FD_FLAGS, fault, frame_text, parse_frame
from dbc.limits import MAX_LOG_LINE_CHARS

Record = tuple[float, str, int, bytes, int]  # timestamp, channel, id, data, flags
Write = Callable[[float, str, int, bytes, int], object]

_CANDUMP = {"", ".log", ".txt", ".candump"}
_PYTHON_CAN_TEXT = {".asc", ".csv", ".trc"}
_PROGRESS_BYTES = 1 << 20


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


class _Lines(io.TextIOWrapper):
    """Counts lines, skips empty ones, and refuses endless ones."""

    number = 0
    last = "\n"

    def __next__(self) -> str:  # type: ignore[override]
        while line := self.readline(MAX_LOG_LINE_CHARS):
            self.number += 1
            if len(line) == MAX_LOG_LINE_CHARS:
                raise ValueError(f"the line is longer than {MAX_LOG_LINE_CHARS} characters")
            self.last = line
            if not line.isspace():
                return line
        raise StopIteration


class _TidyCsv(io.TextIOBase):
    """python-can's own CSV again, after a spreadsheet has saved it."""

    _COLUMNS = ("timestamp", "arbitration_id", "extended", "remote", "error", "dlc", "data")

    def __init__(self, lines: _Lines) -> None:
        self._rows = self._tidy(lines)

    def __next__(self) -> str:  # type: ignore[override]
        return next(self._rows)

    def _tidy(self, lines: _Lines) -> Iterator[str]:
        header = next(lines, "")
        rows = csv.reader(
            chain([header], lines), delimiter=max(",;\t", key=header.count), skipinitialspace=True
        )
        names = [name.strip().lower() for name in next(rows)]
        if not set(self._COLUMNS) <= set(names):
            raise ValueError(f"the first line must name the columns {', '.join(self._COLUMNS)}")
        yield header
        for row in filter(any, rows):
            if len(row) < len(names):
                raise ValueError(f"{len(row)} cells under {len(names)} headings")
            yield ",".join(row[names.index(name)].strip() for name in self._COLUMNS)


class LogReader:
    """A bad line raises InputError. Only a last line that a power cut has cut off is left in `cut_off`."""

    def __init__(self, path: Path, whole_pdus: Callable[[int], bool] | None = None) -> None:
        """A line of candump text may, if `whole_pdus` holds for its id, be longer than any frame."""
        self.path, self._whole_pdus = path, whole_pdus
        self.cut_off: InputError | None = None
        self._lines: _Lines | None = None
        self._count = 0

    @property
    def position(self) -> int:
        """The line of the latest record, or in a binary log its number."""
        return self._lines.number if self._lines else self._count

    @property
    def where(self) -> str:
        return f"{'<stdin>' if str(self.path) == '-' else self.path}:{self.position}"

    def __iter__(self) -> Iterator[Record]:
        empty = True
        with ExitStack() as cleanup:
            records = self._open(cleanup)
            try:
                for record in records:
                    empty = False
                    yield record
            except Exception as error:  # each of python-can's readers has errors of its own
                if not empty and (
                    isinstance(error, EOFError) or (self._lines and self._lines.last[-1] != "\n")
                ):
                    self.cut_off = InputError(
                        f"{self.where}: the log is cut off here; all before it was used"
                    )
                else:
                    raise InputError(f"{self.where}: {describe(error)}; correct or remove it") from None
        if empty:
            raise InputError(f"{self.path}: holds no CAN frame; check that its suffix names its format")

    def _open(self, cleanup: ExitStack) -> Iterator[Record]:
        suffix = _suffix(self.path)
        try:
            raw = (
                sys.stdin.buffer
                if str(self.path) == "-"
                else cleanup.enter_context(_open_with_progress(self.path))
            )
        except OSError as error:
            raise InputError(cannot("read", self.path, error)) from None
        if suffix not in _CANDUMP | _PYTHON_CAN_TEXT:
            return self._by_python_can(raw, suffix)
        if self.path.suffix.lower() == ".gz":
            raw = cast(IO[bytes], gzip.GzipFile(fileobj=raw))
        self._lines = _Lines(cast(Any, raw), encoding="utf-8-sig", errors="replace")
        return self._candump(self._lines) if suffix in _CANDUMP else self._by_python_can(self._lines, suffix)

    def _candump(self, lines: _Lines) -> Iterator[Record]:
        for line in lines:
            parts = line.split()
            if len(parts) == 4 and parts[3] in "RTrt":  # the direction, which `candump -x` adds
                parts.pop()
            try:
                stamp, channel, frame = parts
                timestamp = float(stamp[1:-1])
            except ValueError:
                timestamp = math.nan
            if not abs(timestamp) < 1e12 or stamp[0] != "(" or stamp[-1] != ")":
                raise ValueError("not `(TIME) CHANNEL ID#DATA`, as `candump -L` writes it")
            can_id, data, flags = parse_frame(frame, self._whole_pdus)
            yield timestamp, channel, can_id, data, flags

    def _by_python_can(self, file: Any, suffix: str) -> Iterator[Record]:
        import can

        from secoc.links.messages import to_frame

        streamed = suffix in _PYTHON_CAN_TEXT or self.path.suffix.lower() == ".blf"
        reader: Any = can.io.MESSAGE_READERS[suffix] if streamed else can.LogReader
        if suffix == ".csv":
            file = _TidyCsv(file)
        for message in reader(file if streamed else self.path):
            self._count += 1
            can_id, data, flags = to_frame(message)
            flags = flags or (FD_FLAGS if len(data) > 8 else 0)  # CSV forgets the frame format
            cut = len(data) < min(8, message.dlc) and not message.is_error_frame
            if why := "the data is shorter than its length says" if cut else fault(can_id, len(data), flags):
                raise ValueError(why)
            if not abs(message.timestamp) < 1e12:
                raise ValueError("the timestamp is no number")
            channel = message.channel
            if suffix == ".trc" and isinstance(channel, int):  # python-can counts these from 1
                channel -= 1
            yield (
                message.timestamp,
                f"can{channel or 0}" if not isinstance(channel, str) else channel,
                can_id,
                data,
                flags,
            )


def _open_with_progress(path: Path) -> Any:
    if sys.stderr.isatty() and path.stat().st_size > _PROGRESS_BYTES:
        import rich.console
        import rich.progress

        console = rich.console.Console(stderr=True)
        return rich.progress.open(path, "rb", description="Reading", console=console, transient=True)
    return path.open("rb")


@contextmanager
def log_writer(path: Path, source: Path) -> Iterator[Write]:
    """A file takes its place only when it is whole."""
    if path.is_file() and source.is_file() and path.samefile(source):
        raise InputError(f"{path}: the output would replace the input; name another file")
    with ExitStack() as cleanup:
        draft = path if str(path) == "-" else cleanup.enter_context(replacing(path))
        if _suffix(path) in _CANDUMP:
            opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
            put = (
                sys.stdout
                if str(path) == "-"
                else cleanup.enter_context(opener(draft, "wt", encoding="utf-8"))
            ).write
            yield lambda time, channel, can_id, data, flags: put(
                f"({time:.6f}) {channel} {frame_text(can_id, data, flags)}\n"
            )
            return
        yield _python_can_writer(path, draft, cleanup)


def _python_can_writer(path: Path, draft: Path, cleanup: ExitStack) -> Write:
    import can

    from secoc.links.messages import to_message

    try:
        logger = cleanup.enter_context(can.Logger(draft))
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"{path}: {error}; use .log, .asc, .blf, .csv or .trc") from None
    suffix = _suffix(path)
    channels: dict[int, str] = {}

    def write(time: float, channel: str, can_id: int, data: bytes, flags: int) -> None:
        other = channels.setdefault(0 if suffix == ".csv" else can.util.channel2int(channel) or 0, channel)
        if other != channel:
            raise InputError(f"{path}: this format would merge the channels {other} and {channel}; use .log")
        if len(data) > 64 or (flags and suffix == ".trc"):
            raise InputError(f"{path}: this format would lose an FD frame or a long PDU; use .log")
        logger(to_message(can_id, data, flags, time, channel))

    return write


def bus_of(channel: str, channels: Mapping[str, str], where: str) -> str:
    """`channels` gives each bus's channel. With one bus, every channel is that bus."""
    if len(channels) == 1:
        return next(iter(channels))
    names = {name.casefold(): name for name in channels} | {
        c.casefold(): name for name, c in channels.items()
    }
    name = names.get(channel.casefold()) or names.get(f"v{channel}") or names.get(channel.removeprefix("can"))
    if name is None:
        raise InputError(
            f"{where}: no bus has the channel or name {channel!r}{suggest(channel, names)}. "
            f"Set a bus's `channel` to it; for `plan`, write {channel}=FILE.dbc"
        )
    return name
