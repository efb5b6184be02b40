"""Static keys' counters on disk."""

import threading
import time
from collections.abc import Mapping
from pathlib import Path

from dbc.errors import InputError, SecocError
from keymgmt.events import Event, Report
from keymgmt.storage import envelope
from secoc.core.counters import CounterStore

_LONGEST_WRITE_S = 2.0


class CounterFile(CounterStore):
    def __init__(self, path: Path, report: Report) -> None:
        if not path.exists():
            raise InputError(
                f"{path}: missing, and counting from zero would reuse values; "
                "restore it, or key this node anew (docs/keys.md)"
            )
        super().__init__(envelope.read(path, dict[str, int]))
        self._path, self._report = path, report
        self._writer: threading.Thread | None = None
        self._writing_since = 0.0
        self._stuck = f"{path}: a write has not finished in {_LONGEST_WRITE_S:g} s; check the disk"

    def save(self, values: Mapping[str, int]) -> None:
        if self._writer:  # its older values must not land after these
            self._writer.join(_LONGEST_WRITE_S)
            if self._writer.is_alive():
                self.trouble = self._stuck
                raise SecocError(self.trouble)
        self._write(values)

    def save_soon(self, values: Mapping[str, int]) -> None:
        if self._writer and self._writer.is_alive():
            if time.monotonic() > self._writing_since + _LONGEST_WRITE_S:
                self.trouble = self._stuck
        else:
            self._writing_since = time.monotonic()
            self._writer = threading.Thread(target=self._try_write, args=(values,), name="secoc-counters")
            self._writer.start()

    def _try_write(self, values: Mapping[str, int]) -> None:
        try:
            self._write(values)
            self.trouble = None
        except SecocError as error:
            self.trouble = str(error)
            self._report(Event("store_failed", str(error)))

    def _write(self, values: Mapping[str, int]) -> None:
        merged = self.values | dict(values)
        if merged != self.values:
            envelope.write(self._path, merged)
            self.values = merged
