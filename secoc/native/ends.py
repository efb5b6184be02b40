"""The senders and receivers that are in the pump, as Python sees them.

They are told their keys as any other is, and note each change for the plane to commit.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from dbc.errors import SecocError
from dbc.message import Secured
from keymgmt.events import Event, Report
from secoc.core.carriers.ends import WHY_NO_KEY, Carry, Done, Hold, Receiver, Sender, not_taken, unheeded
from secoc.core.freshness import SendError
from secoc.core.keying import Keying
from secoc.core.plane import OnFailure
from secoc.core.port import Frame, Port
from secoc.core.reception import Reception
from secoc.core.timers import Timers
from secoc.native.records import Outcome, Standing

_MOST_EVENTS = 1000  # of one kind at a time; the counts stay exact
_WHY_NOT_SENT = {
    Outcome.NO_KEY: WHY_NO_KEY["no_key"],
    Outcome.NO_SYNC: WHY_NO_KEY["no_sync"],
    Outcome.UNAVAILABLE: "its key could not be used",
    Outcome.COUNTER_SPENT: "the message counter is spent until the next sync; send less, or sync more often",
    Outcome.BAD_LENGTH: "its length is wrong; if the DBC is wrong, set length_bytes or dynamic_length",
}


class Wanted(NamedTuple):
    """All that an end has been told."""

    keying: Keying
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
            Outcome[wanted.keying.lacking.upper()],
            wanted.keying.unbroken_s,
            observe=wanted.observe,
            listening=wanted.listening,
            diverted=wanted.diverted,
        )
        try:
            standing.keys = [key.export() for key, _ in wanted.keying.keys]
            standing.counters = tuple(counter for _, counter in wanted.keying.keys)
        except SecocError as error:
            standing.lacking, self._committed = Outcome.UNAVAILABLE, None
            self.owner.fail(error)
        return standing


class NativeSender(Sender):
    def __init__(
        self, end: End, message: Secured, port: Port, timers: Timers, report: Report, on_failure: OnFailure
    ) -> None:
        self.end, end.owner = end, self
        super().__init__(message, port, timers, report, on_failure)

    def rekey(self, keying: Keying) -> None:
        super().rekey(keying)
        self.end.note_change()

    def divert(self, carry: Carry | None) -> None:
        super().divert(carry)
        self.end.note_change()

    def set_mode(self, *, observe: bool) -> None:
        super().set_mode(observe=observe)
        self.end.note_change()

    def wanted(self) -> Wanted:
        return Wanted(self.keying, self.diverted, self.observe)

    def fail(self, error: SecocError) -> None:
        self._on_failure(error)

    def carry_now(
        self, can_id: int, payload: bytes, flags: int, now: float, done: Done = unheeded
    ) -> str | None:
        """The pump counts it."""
        outcome = self.end.carry(can_id, payload, flags, now)
        if outcome in _WHY_NOT_SENT:
            raise SendError(outcome.reason, f"{self.message.name} was not sent: {_WHY_NOT_SENT[outcome]}")
        dropped = None if outcome is Outcome.CARRIED else outcome.reason
        done(not_taken(self.message.name, dropped) if dropped else None)
        return dropped

    def count(self, column: int, frames: int) -> None:
        outcome, message = Outcome(column), self.message
        if outcome is Outcome.CARRIED:
            self.sent += frames
            return
        if outcome is Outcome.UNVERIFIED:
            self.sent_plain += frames
            return
        if outcome is Outcome.OWN_ID:
            self.impersonated += frames
            return _report_each(self._report, self._impersonation(self.end.suspect(outcome)), frames)
        self.unsent[outcome.reason] += frames
        if outcome in _WHY_NOT_SENT:  # the link reports its own trouble
            text = _WHY_NOT_SENT[outcome]
            event = Event("not_sent", text, bus=message.bus, message=message.name, reason=outcome.reason)
            _report_each(self._report, event, frames)


class NativeReception(Reception):
    def __init__(
        self, end: End, message: Secured, clock: Callable[[], float], report: Report, on_failure: OnFailure
    ) -> None:
        self.end = end
        super().__init__(message, clock, report, on_failure)

    def rekey(self, keying: Keying) -> None:
        super().rekey(keying)
        self.end.note_change()

    def set_mode(self, *, observe: bool) -> None:
        super().set_mode(observe=observe)
        self.end.note_change()

    def listen(self, listening: bool = True) -> None:
        super().listen(listening)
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
            reason = self._named(outcome.reason)
            self.rejected[reason] += frames
            _report_each(self._report, self._rejection(reason, self.end.suspect(outcome)), frames)


class NativeReceiver(Receiver):
    """Python sees its frames only while it is diverted. What it delivers stays in the pump's table."""

    verifier: NativeReception

    def __init__(self, verifier: NativeReception, port: Port) -> None:
        self.end, verifier.end.owner = verifier.end, self
        super().__init__(verifier, port)

    def divert(self, hold: Hold | None) -> None:
        super().divert(hold)
        self.end.note_change()

    def wanted(self) -> Wanted:
        return Wanted(self.verifier.keying, self.diverted, self.verifier.observe, self.verifier.listening)

    def fail(self, error: SecocError) -> None:
        self.verifier.fail(error)

    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        self.end.carry(can_id, data, flags, now - self._port.lag_s)


def _report_each(report: Report, event: Event, frames: int) -> None:
    """Only the last one has its frame."""
    without_frame = replace(event, frame=None)
    for _ in range(min(frames, _MOST_EVENTS) - 1):
        report(without_frame)
    report(event)
