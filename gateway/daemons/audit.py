"""Events as JSON lines, and the key service's audit log of them."""

import json
import logging.handlers
import os
import sys
import time
from dataclasses import fields
from datetime import UTC, datetime
from pathlib import Path

from keymgmt.events import Event

AUDIT_FILE = "audit.log"
_FILE_BYTES = 4 << 20
_OLD_FILES = 4
_FIELDS = [field.name for field in fields(Event) if field.name != "time"]


def event_json(event: Event, vehicle: str = "") -> str:
    given = {name: value for name in _FIELDS if (value := getattr(event, name))}
    stamp = datetime.fromtimestamp(event.time or time.time(), UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": stamp} | ({"vehicle": vehicle} if vehicle else {}) | given)


class AuditLog(logging.handlers.RotatingFileHandler):
    def __init__(self, path: Path, vehicle: str) -> None:
        super().__init__(path, maxBytes=_FILE_BYTES, backupCount=_OLD_FILES, encoding="utf-8", delay=True)
        self._vehicle, self._failing = vehicle, False

    def write(self, event: Event) -> None:
        self.handle(logging.makeLogRecord({"msg": event_json(event, self._vehicle)}))

    def flush(self) -> None:
        super().flush()
        if self.stream and not self.stream.closed:
            os.fchmod(self.stream.fileno(), 0o600)
            self._failing = False

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk must not stop the vehicle, and the same lines also go to the daemon's output."""
        if not self._failing:
            self._failing = True
            print(f"{self.baseFilename}: cannot write it: {sys.exception()}", file=sys.stderr)
