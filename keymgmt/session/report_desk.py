"""Where the service takes in nodes' reports: each is counted once, and always gets its receipt."""

import math
from collections import Counter
from typing import NamedTuple

from dbc.frames import id_text
from dbc.model import Vehicle
from dbc.timings import LEAST_REPORT_SPACING_S
from keymgmt.events import Event, Report
from keymgmt.session.peers import Peer
from keymgmt.session.reports import OTHERS, REASONS, Subject, read_report, receipt
from keymgmt.session.status import UnverifiedRow


class _Latest(NamedTuple):
    life: bytes = b""
    sequence: int = 0
    taken_at: float = -math.inf


class ReportDesk:
    def __init__(self, vehicle: Vehicle, report: Report) -> None:
        self._vehicle, self._report = vehicle, report
        self._latest: dict[str, _Latest] = {}
        self._unverified: Counter[tuple[str, str, str]] = Counter()

    def unverified(self) -> list[UnverifiedRow]:
        return [
            UnverifiedRow(node=node, bus=bus, message=message, count=count)
            for (node, bus, message), count in sorted(self._unverified.items())
        ]

    def receive(self, peer: Peer, route: int, message: bytes, now: float) -> bool:
        session = peer.session
        report = session and read_report(session.key, message)
        if not (session and report):
            return False
        (sequence, counts), latest = report, self._latest.get(peer.name, _Latest())
        if session.run != latest.life or sequence > latest.sequence:
            # An ECU that is taken over must not flood the log.
            if now < latest.taken_at + LEAST_REPORT_SPACING_S / 2:
                return True
            self._latest[peer.name] = _Latest(session.run, sequence, now)
            for subject, count in counts:
                self._take(self._event(peer.name, subject, count), count)
        peer.send(route, receipt(session.key, sequence))
        return True

    def _take(self, event: Event, count: int) -> None:
        """What fails in observe mode is expected, and no matter for the collector."""
        if event.reason != "unverified":
            self._report(event)
        elif event.bus and event.message in self._vehicle.buses[event.bus].messages:
            self._unverified[event.node or "", event.bus, event.message or ""] += count
        else:
            self._unverified[event.node or "", "", ""] += count

    def _event(self, node: str, subject: Subject, count: int) -> Event:
        """The node's files may be of another version, so whatever it names may be unknown here."""
        reason = REASONS[subject.reason] if subject.reason < len(REASONS) else "other"
        event = Event("reported", f"{count} frames", node, reason=reason, count=count)
        role = self._vehicle.roles.get(node)
        if subject != OTHERS and role and subject.bus < len(role.buses):
            bus = role.buses[subject.bus]
            message = bus.message_at(subject.can_id)
            event.bus = bus.name
            if reason not in ("bad_sync", "foreign_sync", *REASONS[REASONS.index("logged_in") :]):
                event.message = message.name if message else id_text(subject.can_id)
        return event
