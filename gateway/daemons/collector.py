"""Collect what the vehicle's nodes have reported: count it, keep it, and pass it on."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from dbc.files import describe
from dbc.model import SERVICE, Vehicle
from gateway.daemons.audit import event_json
from gateway.daemons.idsm import idsm_messages
from gateway.daemons.sinks import DurableLog, FileOrPipe, Sink, Syslog
from gateway.status import CollectorStatus, ReportRow
from keymgmt.events import Event, Report
from keymgmt.storage.folder import store_folder
from secoc.runtime.mailbox import Mailbox

LOG_FILE = "security.log"

_FILE_BYTES = 4 << 20
_QUEUED_EVENTS = 4096
_MOST_SUBJECTS = 256  # for each node, since one that is taken over could make up ids without end
_CLOSING_S = 5.0


class _Subject(NamedTuple):
    node: str
    bus: str = ""
    message: str = ""
    reason: str = "other"


@dataclass
class _Output:
    name: str
    sink: Sink
    encode: Callable[[Event], Iterable[bytes]]
    failing: bool = False


class Collector:
    """It writes on a thread of its own, so a slow disk or reader holds up no key. Any thread may call it."""

    def __init__(self, vehicle: Vehicle, vehicle_id: str, report: Report) -> None:
        self.vehicle, self._vehicle_id, self._report = vehicle, vehicle_id, report
        self._lock = threading.Lock()
        self._totals: dict[_Subject, tuple[int, float]] = {}  # the count, and the time of the latest
        self._subjects: Counter[str] = Counter()
        self._unwritten = 0
        log = DurableLog(store_folder(vehicle, SERVICE) / LOG_FILE, _FILE_BYTES)
        self._outputs = [_Output(LOG_FILE, log, self._json)]
        for target, encode in ((vehicle.collector.json, self._json), (vehicle.collector.idsm, self._idsm)):
            if target:
                self._outputs.append(_Output(target, self._sink(target, as_hex=encode == self._idsm), encode))
        self._arrived, self._closing = threading.Event(), False
        self._events: Mailbox[Event] = Mailbox(_QUEUED_EVENTS, self._arrived.set)
        self._writer = threading.Thread(target=self._write, name="secoc-collector", daemon=True)
        self._writer.start()

    def take(self, event: Event) -> None:
        assert event.node and event.reason and event.time is not None
        subject = _Subject(event.node, event.bus or "", event.message or "", event.reason)
        with self._lock:
            if subject not in self._totals:
                self._subjects[event.node] += 1
                subject = subject if self._subjects[event.node] <= _MOST_SUBJECTS else _Subject(event.node)
            count, _ = self._totals.get(subject, (0, 0))
            self._totals[subject] = count + (event.count or 0), event.time
        self._events.put(event)

    def status(self) -> CollectorStatus:
        with self._lock:
            totals = sorted(self._totals.items())
        rows = [
            ReportRow(node=node, bus=bus, message=message, reason=reason, count=count, time=time)
            for (node, bus, message, reason), (count, time) in totals
        ]
        return {"reports": rows, "reports_unwritten": self._unwritten + self._events.dropped}

    def close(self) -> None:
        self._closing = True
        self._arrived.set()
        self._writer.join(_CLOSING_S)

    def _sink(self, target: str, *, as_hex: bool) -> Sink:
        if target.strip().lower() == "syslog":
            return Syslog(self.vehicle.resolve(self.vehicle.collector.syslog_socket), as_hex=as_hex)
        return FileOrPipe(self.vehicle.resolve(target))

    def _json(self, event: Event) -> list[bytes]:
        return [f"{event_json(event, self._vehicle_id)}\n".encode()]

    def _idsm(self, event: Event) -> Iterable[bytes]:
        return idsm_messages(self.vehicle, event)

    def _write(self) -> None:
        closing = False
        while not closing:
            self._arrived.wait()
            self._arrived.clear()
            closing = self._closing
            if events := self._events.take(_QUEUED_EVENTS):
                for output in self._outputs:
                    self._write_to(output, events)
        for output in self._outputs:
            if isinstance(output.sink, FileOrPipe):
                output.sink.close()

    def _write_to(self, output: _Output, events: list[Event]) -> None:
        try:
            output.sink.write([record for event in events for record in output.encode(event)])
            output.failing = False
        except OSError as error:
            self._unwritten += len(events)
            if not output.failing:
                self._report(Event("collector_failed", f"cannot write to {output.name}: {describe(error)}"))
            output.failing = True
