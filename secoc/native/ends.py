"""Stand-ins for the senders and receivers that are in the pump.

A membership sets their keys as it does any other's. Each change is noted, for the plane to commit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

from dbc.errors import SecocError
from dbc.message import Secured
from keymgmt.events import Event, Report
from secoc.core.carriers.ends import Deliver, Receiver, Sender
from secoc.core.freshness import Freshness, SendError
from secoc.core.plane import OnFailure
from secoc.core.port import Frame, Handler, Port
from secoc.core.timers import Timers
from secoc.core.verifier import CountedKey, Verifier
from secoc.native.records import Outcome, Standing

_MOST_EVENTS = 1000  # of one kind at a time; the counts stay exact
_WHY_NOT_SENT = {
    Outcome.NO_KEY: "it had no key",
    Outcome.NO_SYNC: "the time was not known",
    Outcome.UNAVAILABLE: "its key could not be used",
    Outcome.COUNTER_SPENT: "the message counter is spent until the next sync; send less, or sync more often",
    Outcome.BAD_LENGTH: "its length is wrong; if the DBC is wrong, set length_bytes or dynamic_length",
}


class NativeCounter(Freshness):
    """A handle to a counter that only the pump can read or move, so that no copy of it can exist."""

    def __init__(self, handle: object) -> None:
        self.handle = handle

    def next(self) -> int:
        self._refuse()

    def candidates(self, sent: int) -> list[int]:
        self._refuse()

    def accept(self, value: int) -> None:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise SecocError("this counter belongs to the native data plane")


class Wanted(NamedTuple):
    """What the membership has set for an end."""

    keys: tuple[CountedKey, ...]
    lacking: str
    diverted: bool
    observe: bool = False
    listening: bool = True


class End:
    """One end's place in the pump."""

    def __init__(
        self,
        number: int,
        carry: Callable[[int, int, bytes, int, float], Outcome],
        on_change: Callable[["End"], None],
        suspect: Callable[[int, int], Frame | None],
    ) -> None:
        self._suspect = suspect
        self.number, self._carry, self._on_change = number, carry, on_change
        self.owner: NativeSender | NativeReceiver
        self._committed: Wanted | None = None

    def carry(self, can_id: int, data: bytes, flags: int, now: float) -> Outcome:
        return self._carry(self.number, can_id, data, flags, now)

    def suspect(self, outcome: Outcome) -> Frame | None:
        """The latest frame that it has refused, if that was for this reason."""
        return self._suspect(self.number, outcome)

    def note_change(self) -> None:
        self._on_change(self)

    def new_standing(self) -> Standing | None:
        """None if the pump has it already. An end whose keys cannot all be read gets none."""
        wanted = self.owner.wanted()
        if wanted == self._committed:
            return None
        self._committed = wanted
        standing = Standing(
            self.number,
            Outcome[wanted.lacking.upper()],
            observe=wanted.observe,
            listening=wanted.listening,
            diverted=wanted.diverted,
        )
        try:
            standing.keys = [key.export() for key, _ in wanted.keys]
            standing.counters = tuple(_handle(counter) for _, counter in wanted.keys)
        except SecocError as error:
            standing.lacking, self._committed = Outcome.UNAVAILABLE, None
            self.owner.fail(error)
        return standing


def _handle(counter: Freshness) -> object:
    assert isinstance(counter, NativeCounter)
    return counter.handle


class NativeSender(Sender):
    def __init__(
        self, end: End, message: Secured, port: Port, timers: Timers, report: Report, on_failure: OnFailure
    ) -> None:
        self.end, end.owner = end, self
        super().__init__(message, port, timers, report, on_failure)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in ("key", "lacking", "diverted"):
            self.end.note_change()

    def wanted(self) -> Wanted:
        reason, _ = self.lacking
        return Wanted((self.key,) if self.key else (), reason, self.diverted)

    def fail(self, error: SecocError) -> None:
        self._on_failure(error)

    def carry_now(self, can_id: int, payload: bytes, flags: int, now: float) -> str | None:
        """The pump counts it."""
        outcome = self.end.carry(can_id, payload, flags, now)
        if outcome in _WHY_NOT_SENT:
            raise SendError(outcome.reason, f"{self.message.name} was not sent: {self._why(outcome)}")
        return None if outcome is Outcome.CARRIED else outcome.reason

    def count(self, column: int, frames: int) -> None:
        outcome, message = Outcome(column), self.message
        if outcome is Outcome.CARRIED:
            self.sent += frames
            return
        if outcome is Outcome.OWN_ID:
            self.impersonated += frames
            return _report_each(self._report, self._impersonation(self.end.suspect(outcome)), frames)
        self.unsent[outcome.reason] += frames
        if outcome in _WHY_NOT_SENT:  # the link reports its own trouble
            text = self._why(outcome)
            event = Event("not_sent", text, bus=message.bus, message=message.name, reason=outcome.reason)
            _report_each(self._report, event, frames)

    def _why(self, outcome: Outcome) -> str:
        reason, cause = self.lacking
        return cause if outcome.reason == reason else _WHY_NOT_SENT[outcome]

    def _attach(self, timers: Timers) -> None:
        pass


class NativeVerifier(Verifier):
    def __init__(self, end: End, message: Secured, report: Report, on_failure: OnFailure) -> None:
        self.end = end
        super().__init__(message, report, on_failure)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in ("keys", "lacking", "observe", "listening"):
            self.end.note_change()

    def fail(self, error: SecocError) -> None:
        self._on_failure(error)

    def count(self, column: int, frames: int) -> None:
        outcome = Outcome(column)
        if outcome is Outcome.CARRIED:
            self.verified += frames
        elif outcome is Outcome.UNVERIFIED:
            self.unverified += frames
        else:
            self.rejected[outcome.reason] += frames
            _report_each(self._report, self._rejection(outcome.reason, self.end.suspect(outcome)), frames)


class NativeReceiver(Receiver):
    """Python sees its frames only while it is diverted. What it delivers stays in the pump's table."""

    verifier: NativeVerifier

    def __init__(self, verifier: NativeVerifier, port: Port, timers: Timers, deliver: Deliver) -> None:
        self.end, verifier.end.owner = verifier.end, self
        super().__init__(verifier, port, timers, deliver)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "diverted":
            self.end.note_change()

    def wanted(self) -> Wanted:
        verifier = self.verifier
        return Wanted(
            tuple(verifier.keys), verifier.lacking.reason, self.diverted, verifier.observe, verifier.listening
        )

    def fail(self, error: SecocError) -> None:
        self.verifier.fail(error)

    def refusing(self, reason: str) -> Handler:
        return Lookalike(self, reason)

    def _attach(self, port: Port, timers: Timers) -> None:
        if self.message.companion_id is not None:
            port.listen(self.message.companion_id, self._receive)

    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        self.end.carry(can_id, data, flags, now)


@dataclass(frozen=True)
class Lookalike:
    """The listener for another form of a secured id. The table has the pump count these itself."""

    receiver: NativeReceiver
    reason: str

    def __call__(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        self.receiver.verifier.reject(self.reason, (can_id, data, flags))


def _report_each(report: Report, event: Event, frames: int) -> None:
    """Only the last one has its frame."""
    without_frame = replace(event, frame=None)
    for _ in range(min(frames, _MOST_EVENTS) - 1):
        report(without_frame)
    report(event)
