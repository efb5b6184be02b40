"""Tell a log whose keys are newer than ours from one that has forgeries in it. Either fails."""

from collections.abc import Iterable, Mapping
from typing import Any

from dbc.message import Secured
from keymgmt.events import Event
from secoc.core.station import Station
from secoc.core.status import MessageStatus

UNKNOWN_KEY = "unknown_key"
_SYMPTOMS = ("bad_mac", "no_key")


class OldKeys:
    """A message whose key has changed never verifies again, whereas a forgery lies between genuine frames."""

    def __init__(self, station: Station) -> None:
        self._station = station
        self._receivers = {
            (m.bus, m.name): receiver for m, receiver in station.receivers.items() if m.has_session_key
        }
        self._verified_before: dict[tuple[str | None, str | None], int] = {}  # its first failure

    def note(self, event: Event) -> None:
        subject = event.bus or "", event.message or ""
        if event.reason in _SYMPTOMS and subject in self._receivers and subject not in self._verified_before:
            self._station.plane.collect()
            self._verified_before[subject] = self._receivers[subject].verifier.verified

    def relabel(self, rows: Iterable[MessageStatus], *, saw_newer_keys: bool) -> list[Secured]:
        """Return the messages whose key is unknown, and give their failures a reason of their own."""
        verified: Mapping[Any, int] = {key: each.verifier.verified for key, each in self._receivers.items()}
        if any(verified.values()) and not saw_newer_keys:
            return []
        lost = {subject for subject, count in self._verified_before.items() if verified[subject] == count}
        for row in (row for row in rows if (row["bus"], row["message"]) in lost):
            row["rejected"][UNKNOWN_KEY] = sum(row["rejected"].pop(reason, 0) for reason in _SYMPTOMS)
        return [receiver.message for subject, receiver in self._receivers.items() if subject in lost]
