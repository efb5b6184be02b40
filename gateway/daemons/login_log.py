"""The audit of testers: who has logged in and out, and what was refused."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dbc.errors import SecocError
from dbc.files import cannot
from gateway.daemons.audit import AUDIT_FILE, event_json
from gateway.daemons.sinks import DurableLog
from keymgmt.events import Event, Report
from keymgmt.storage.folder import make_folder
from secoc.runtime.mailbox import Mailbox

REFUSALS_FILE = "refusals.log"

_FILE_BYTES = 4 << 20
_QUEUED_EVENTS = 256
_REFUSALS_A_TURN = 8  # in full; further ones are only counted
_TURN_S = 1.0

_Refused = tuple[str, str | None, str | None, str]  # kind, bus, reason, detail


class LoginLog:
    """It writes on a thread of its own. Anyone can cause refusals, so they are summed each second, and
    have a file of their own, from which they cannot push the log-ins.

    `publish` gets each line too, and `each_turn` is called on that thread.
    """

    def __init__(
        self, folder: Path, vehicle_id: str, publish: Report, each_turn: Callable[[], object]
    ) -> None:
        self._folder, self._vehicle_id, self._publish, self._each_turn = (
            folder,
            vehicle_id,
            publish,
            each_turn,
        )
        self._files = {name: DurableLog(folder / name, _FILE_BYTES) for name in (AUDIT_FILE, REFUSALS_FILE)}
        self._due, self._closing, self._lock = threading.Event(), False, threading.Lock()
        self._logins: Mailbox[Event] = Mailbox(_QUEUED_EVENTS, self._due.set)
        self._refused: Counter[_Refused] = Counter()
        self._writer = threading.Thread(target=self._run, name="secoc-login-log", daemon=True)
        self._writer.start()

    def take(self, event: Event) -> None:
        if not event.kind.endswith("_refused"):
            return self._logins.put(replace(event, time=time.time()))
        subject = event.kind, event.bus, event.reason, event.detail
        with self._lock:
            has_room = subject in self._refused or len(self._refused) < _REFUSALS_A_TURN
            self._refused[subject if has_room else (*subject[:3], "")] += 1

    def close(self) -> None:
        self._closing = True
        self._due.set()
        self._writer.join()

    def _run(self) -> None:
        closing = False
        while not closing:
            self._each_turn()
            self._due.wait(_TURN_S)
            self._due.clear()
            closing = self._closing
            with self._lock:
                refused, self._refused = self._refused, Counter()
            sums = [
                Event(kind, detail, bus=bus, reason=reason, count=count, time=time.time())
                for (kind, bus, reason, detail), count in refused.items()
            ]
            for name, events in (
                (REFUSALS_FILE, sums),
                (AUDIT_FILE, list(self._logins.take(_QUEUED_EVENTS))),
            ):
                if events:
                    self._write(name, events)

    def _write(self, name: str, events: list[Event]) -> None:
        try:
            make_folder(self._folder)
            self._files[name].write([f"{event_json(event, self._vehicle_id)}\n".encode() for event in events])
        except (OSError, SecocError) as error:
            events.append(Event("store_failed", cannot("write", self._folder / name, error)))
        for event in events:
            self._publish(event)
