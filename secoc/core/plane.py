"""Who carries a station's messages. This plane does it in Python, and `secoc.native` has the other."""

from collections.abc import Callable
from typing import Any

from dbc.errors import SecocError
from dbc.message import SESSION_COUNTERS, Secured
from keymgmt.events import Report
from secoc.core.carriers import SENDERS, make_receiver
from secoc.core.carriers.ends import Deliver, Receiver, Sender
from secoc.core.freshness.periods import Gap, PeriodClock, PeriodCounter, RecordedCounter
from secoc.core.port import Port
from secoc.core.timers import Timers
from secoc.core.verifier import Verifier

OnFailure = Callable[[SecocError], None]


class Plane:
    def sender(
        self, message: Secured, port: Port, timers: Timers, report: Report, on_failure: OnFailure
    ) -> Sender:
        return SENDERS[message.carrier](message, port, timers, report, on_failure)

    def receiver(
        self,
        message: Secured,
        port: Port,
        timers: Timers,
        report: Report,
        on_failure: OnFailure,
        *,
        deliver: Deliver,
        passive: bool,
    ) -> Receiver:
        verifier = Verifier(message, timers.clock, report, on_failure)
        return make_receiver(verifier, port, timers, deliver, passive=passive)

    def session_counter(self, clock: PeriodClock, message: Secured, gap: Gap | None = None) -> Any:
        """The plane that makes a counter is the only one that ever moves it."""
        if gap:
            return RecordedCounter(clock, SESSION_COUNTERS, message.layout.freshness_bits, gap)
        return PeriodCounter(clock, SESSION_COUNTERS, message.layout.freshness_bits)

    def commit(self) -> None:
        """Put changed keys, periods and modes into force. In Python they are, at once."""

    def collect(self) -> None:
        """Bring the counts of senders and verifiers up to date. In Python they always are."""
