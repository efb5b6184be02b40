"""The one place that decides to accept a PDU: rebuild freshness, check the MAC, and only then commit."""

from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from dbc.errors import SecocError
from dbc.model import Secured
from keymgmt.events import Event, Report
from keymgmt.hsm import Key
from secoc.core.freshness import Freshness
from secoc.core.freshness.periods import NO_PERIOD, PeriodCounter
from secoc.core.freshness.single_counter import SingleCounter
from secoc.core.pdu import Codec

Lane = tuple[Key, Freshness]

_REMEMBERED_PDUS = 128
_as_number = int.from_bytes  # looking it up costs as much as calling it


class Verifier:
    def __init__(self, message: Secured, report: Report, on_failure: Callable[[SecocError], None]) -> None:
        self.message, self.codec = message, Codec(message.layout)
        self.lanes: list[Lane] = []
        self.observe = message.observe
        self.listening = True  # what passes by before a node's first keys is not a rejection
        self.verified = self.unverified = 0
        self.rejected: Counter[str] = Counter()
        self._report, self._on_failure = report, on_failure
        self.recent: deque[int] = deque(maxlen=_REMEMBERED_PDUS)  # only to name the reason
        self._failed = False

    def verify(self, payload: bytes, trailer: bytes) -> bytes | None:
        """The payload in the clear, now counted as used, or None with nothing changed."""
        sent = _as_number(trailer) >> self.codec.sent_shift
        try:
            for key, freshness in self.lanes:
                for value in freshness.candidates(sent):
                    clear = self.codec.open(key, payload, trailer, value)
                    if clear is not None:
                        freshness.accept(value)
                        self.recent.append(hash(payload + trailer))
                        self.verified += 1
                        return clear
        except SecocError as error:
            self._failed = True
            self._on_failure(error)
        return None

    def diagnose(self, payload: bytes, trailer: bytes, now: float) -> str:
        """Why `verify` has just failed. A single counter searches ahead here."""
        failed, self._failed = self._failed, False
        if failed or not self.lanes:
            return "unavailable" if failed else "no_key"
        if hash(payload + trailer) in self.recent:
            return "replay"
        key, freshness = self.lanes[0]
        if isinstance(freshness, PeriodCounter) and freshness.clock.period == NO_PERIOD:
            return "no_sync"
        if isinstance(freshness, SingleCounter):
            sent, _ = self.codec.read_trailer(trailer)
            opens = partial(self.codec.open, key, payload, trailer)
            try:
                if freshness.search(sent, lambda value: opens(value) is not None, now):
                    return "resync"
            except SecocError as error:
                self._on_failure(error)
        return "bad_mac"

    def reject(self, reason: str) -> None:
        if self.listening:
            self.rejected[reason] += 1
            kind = "unverified" if self.observe else "rejected"
            self._report(Event(kind, "", None, self.message.bus, self.message.name, reason))

    def counts(self) -> dict[str, object]:
        return {
            "mode": "observe" if self.observe else "enforce",
            "verified": self.verified,
            "unverified": self.unverified,
            "rejected": dict(self.rejected),
        }

    def pin(self) -> None:
        for _, freshness in self.lanes:
            if isinstance(freshness, PeriodCounter):
                freshness.pinned = freshness.clock.period
