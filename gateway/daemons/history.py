"""The service's history on disk, which lets a recording be read without its start."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from dbc.files import describe
from gateway.daemons.sinks import DurableLog
from keymgmt.events import Event, Report
from keymgmt.session.history import History, KeyMade, RunSeen

HISTORY_FILE = "history.log"

_FORMAT = 1
_FILE_BYTES = 256 << 10


class _Line(msgspec.Struct):
    format: int
    entry: RunSeen | KeyMade


class HistoryWriter:
    def __init__(self, folder: Path, report: Report) -> None:
        self._log, self._report = DurableLog(folder / HISTORY_FILE, _FILE_BYTES), report
        self._known: set[RunSeen | KeyMade] = set()

    def keep(self, present: Iterable[RunSeen | KeyMade]) -> None:
        """Write down what was not there at the last call."""
        present = list(present)
        new, self._known = [entry for entry in present if entry not in self._known], set(present)
        try:
            if new:
                self._log.write([msgspec.json.encode(_Line(_FORMAT, entry)) + b"\n" for entry in new])
        except OSError as error:
            self._report(Event("history_failed", f"cannot write {HISTORY_FILE}: {describe(error)}"))


def read_history(folder: Path) -> History:
    return History(_entries(DurableLog(folder / HISTORY_FILE, _FILE_BYTES)))


def _entries(log: DurableLog) -> Iterator[RunSeen | KeyMade]:
    for line in log.lines():
        with suppress(msgspec.DecodeError):  # a power cut has torn it
            yield msgspec.json.decode(line, type=_Line).entry
