"""Stream logs in and out, in the format that each one's suffix names."""

import gzip
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, cast

from dbc.errors import InputError, printable, spelled, suggest
from dbc.files import cannot, replacing
from dbc.frames import ERROR_PASSIVE, FD_FLAGS, fault
from dbc.limits import MAX_MESSAGES
from secoc_tools.recording.formats import asc, candump, captures, mf4, tables, trc
from secoc_tools.recording.formats.records import (
    BadRecord,
    CutOff,
    Lines,
    LogSource,
    Record,
    Unwritable,
    Write,
)
from secoc_tools.recording.formats.rewinding import Rewindable
from secoc_tools.recording.formats.skimming import Skimmer, SkimmerError, skim, skimmed_lines

_CANDUMP = ("", ".log", ".txt", ".candump")
_READERS = {**dict.fromkeys(_CANDUMP, candump.read), ".asc": asc.read, ".csv": tables.read, ".trc": trc.read}
_BINARY_READERS = {".mf4": mf4.read, **dict.fromkeys((".pcap", ".pcapng", ".cap"), captures.read)}
_WRITERS: dict[str, Callable[[IO[str], LogSource], asc.AscWriter | tables.CsvWriter | trc.TrcWriter]] = {
    ".asc": asc.AscWriter,
    ".csv": tables.CsvWriter,
    ".trc": trc.TrcWriter,
}
# As in drive.log.1, drive.log-20260302 and tcpdump's drive.pcap1
_ROTATED = re.compile(r"(?:\.[0-9]+|-[0-9-]{8,}|(?<=\.pcap)[0-9]+)+$")
_PROGRESS_BYTES = 1 << 20


def _suffix(path: Path) -> str:
    return Path(_ROTATED.sub("", path.name.lower().removesuffix(".gz"))).suffix


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


class LogReader:
    """A bad line raises InputError. That a power cut has cut the log off is only left in `cut_off`."""

    def __init__(self, path: Path, source: LogSource | None = None) -> None:
        self.path, self.source = path, source or LogSource()
        self.cut_off: InputError | None = None
        self._count = 0
        self.transfer: Any = None  # see TransferReader
        self.skimmer: Skimmer | None = None  # if it `can_be_skimmed`, this gets most records instead
        self._lines: Lines | None = None
        self._stream: IO[bytes] | None = None  # in place of the path

    def preview(self) -> "LogReader":
        """Another reader, for a look at the start. Use it first."""
        ahead = LogReader(self.path, LogSource(None, self.source.id_named))
        if str(self.path) == "-" or self.path.is_fifo():
            pipe = Rewindable(
                self._stream or (sys.stdin.buffer if str(self.path) == "-" else self.path.open("rb"))
            )
            ahead._stream, self._stream = pipe.preview(), pipe.whole()
        return ahead

    def take_over(self, other: "LogReader") -> None:
        """From one that has only been previewed, since a pipe cannot be opened twice."""
        self._stream = other._stream

    @property
    def can_be_skimmed(self) -> bool:
        return type(self) is LogReader and _suffix(self.path) in (*_CANDUMP, ".asc", ".blf")

    @property
    def position(self) -> int:
        """The line of the latest record, or in a binary log its number."""
        return self._lines.number if self._lines else self._count

    @property
    def where(self) -> str:
        return f"{'<stdin>' if str(self.path) == '-' else self.path}:{self.position}"

    def __iter__(self) -> Iterator[Record]:
        with ExitStack() as cleanup:
            records = self._open(cleanup)
            try:
                for record in records:
                    self._count += 1
                    yield record
            except (BadRecord, CutOff, EOFError, zlib.error, gzip.BadGzipFile) as error:
                self._stop(error, after_a_frame=self._count > 0)
            except SkimmerError as error:
                raise error.args[0] from None
            except OSError as error:
                raise InputError(cannot("read", self.path, error)) from None
        if not self._count:
            raise InputError(f"{self.path}: holds no CAN frame; check that its suffix names its format")

    def _stop(self, error: Exception, *, after_a_frame: bool) -> None:
        cut = isinstance(error, CutOff | EOFError)
        if after_a_frame and (cut or (self._lines and self._lines.unfinished)):
            self.cut_off = InputError(f"{self.where}: the log is cut off here; all before it was used")
        elif cut:
            raise InputError(f"{self.where}: the log is cut off before its first frame") from None
        elif isinstance(error, BadRecord):
            advice = "; correct or remove it" if self._lines and ";" not in str(error) else ""
            raise InputError(f"{self.where}: {error}{advice}") from None
        else:
            raise InputError(f"{self.where}: it is damaged, or not gzipped as its suffix says") from None

    def _open(self, cleanup: ExitStack) -> Iterator[Record]:
        suffix = _suffix(self.path)
        try:
            piped = str(self.path) == "-"
            raw = self._stream or (
                sys.stdin.buffer if piped else cleanup.enter_context(_open_with_progress(self.path))
            )
        except OSError as error:
            raise InputError(cannot("read", self.path, error)) from None
        if _is_gzipped(self.path):
            raw = cast(IO[bytes], gzip.GzipFile(fileobj=raw))
        if self.skimmer and suffix in _READERS:
            self._lines = skimmed_lines(raw, self.skimmer)
            return _READERS[suffix](self._lines, self.source)
        if suffix in _READERS:
            self._lines = Lines(cast(Any, raw), encoding="utf-8-sig", errors="replace")
            return _READERS[suffix](self._lines, self.source)
        if suffix in _BINARY_READERS:
            return _BINARY_READERS[suffix](raw)
        from secoc_tools.recording.formats import binary  # only here, since it loads python-can

        if suffix != ".blf":
            return binary.read_other(self.path, suffix)
        skip = partial(skim, self.skimmer, count=self._count_skimmed) if self.skimmer else None
        return binary.read_blf(raw, skip)

    def _count_skimmed(self, records: int) -> None:
        self._count += records


def _open_with_progress(path: Path) -> Any:
    if sys.stderr.isatty() and path.stat().st_size > _PROGRESS_BYTES:
        import rich.console
        import rich.progress

        console = rich.console.Console(stderr=True)
        return rich.progress.open(path, "rb", description="Reading", console=console, transient=True)
    return path.open("rb")


def keeps_date(path: Path) -> bool:
    """Whether the format has a place for an ASC file's date."""
    return _suffix(path) in (".asc", ".blf", ".trc")


@contextmanager
def log_writer(path: Path, log: LogReader) -> Iterator[Write]:
    """A file takes its place only when it is whole. What its format would lose raises InputError."""
    suffix = _suffix(path)
    if suffix not in _READERS and (suffix != ".blf" or _is_gzipped(path)):
        raise InputError(f"{path}: secoc does not write this format; use .log, .asc, .blf, .csv or .trc")
    if str(path) == "-":
        write = candump.writer(sys.stdout, log.source)
        yield lambda time, channel, *rest: write(time, printable(channel), *rest)
        return
    with ExitStack() as cleanup:
        draft = cleanup.enter_context(replacing(path))
        if suffix == ".blf":
            from secoc_tools.recording.formats.binary import BlfWriter

            writer: Any = BlfWriter(cleanup.enter_context(draft.open("wb")), log.source)
        else:
            opener: Any = gzip.open if _is_gzipped(path) else open
            file = cleanup.enter_context(opener(draft, "wt", encoding="utf-8", newline=""))
            if suffix in _CANDUMP:
                yield candump.writer(file, log.source)
                return
            writer = _WRITERS[suffix](file, log.source)
        yield _refusing_losses(path, writer.write)
        writer.close()


def _refusing_losses(path: Path, write: Write) -> Write:
    def checked(time: float, channel: str, can_id: int, data: bytes, flags: int, direction: str) -> None:
        try:
            if fault(can_id, len(data), flags) or flags & ~(FD_FLAGS | ERROR_PASSIVE):
                raise Unwritable("lose a PDU that is no CAN frame")
            write(time, channel, can_id, data, flags, direction)
        except Unwritable as loss:
            raise InputError(f"{path}: this format would {loss}; use .log") from None

    return checked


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


def ids_by_name(
    channels: Mapping[str, str], messages: Mapping[str, Mapping[str, Any]]
) -> Callable[[str, str], int | None]:
    """For a log that gives names. `messages` has each bus's."""

    @lru_cache(maxsize=MAX_MESSAGES)
    def id_named(channel: str, name: str) -> int | None:
        known = messages[bus_of(channel, channels, "the log")]
        found = spelled(name, known) if name not in known else name
        return int(known[found].id) if found else None

    return id_named
