"""The one place that decides to accept a PDU: rebuild freshness, check the MAC, and only then commit."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from dbc.errors import SecocError
from dbc.message import Secured
from dbc.timings import LEAST_GAP_S
from keymgmt.events import Report
from keymgmt.hsm import Key
from secoc.core.e2e import E2eReceiver
from secoc.core.freshness.periods import NO_PERIOD, PeriodCounter
from secoc.core.freshness.single_counter import SingleCounter
from secoc.core.pdu import Codec
from secoc.core.port import Frame
from secoc.core.reception import Reception
from secoc.core.status import MessageStatus

_REMEMBERED_PDUS = 128


class Verified(bytes):
    """A payload in the clear, with no header or trailer, that was authentic and fresh.

    Only `Verifier.verify` makes one. Any slice or sum of it is plain bytes again.
    """

    __slots__ = ()


class Rejected(NamedTuple):
    reason: str


Verdict = Verified | Rejected

_BAD_MAC, _REPLAY, _UNAVAILABLE = Rejected("bad_mac"), Rejected("replay"), Rejected("unavailable")
_REORDERED, _LATE, _RESYNC = Rejected("reordered"), Rejected("late"), Rejected("resync")
_NO_SYNC = Rejected("no_sync")


class Verifier(Reception):
    def __init__(
        self,
        message: Secured,
        clock: Callable[[], float],
        report: Report,
        on_failure: Callable[[SecocError], None],
    ) -> None:
        super().__init__(message, clock, report, on_failure)
        self.codec = Codec(message.layout)
        self.recent: deque[int] = deque(maxlen=_REMEMBERED_PDUS)  # only to name the reason
        self._e2e = E2eReceiver(message) if message.e2e else None

    def status(self) -> MessageStatus:
        status = super().status()
        if self._e2e:
            status["e2e"] = dict(self._e2e.results)
        return status

    def verify(self, payload: bytes, trailer: bytes, can_id: int, arrived: float) -> Verdict:
        """A verified PDU is now counted as used. A rejected one has changed nothing."""
        sent, keying = int.from_bytes(trailer) >> self.codec.sent_shift, self.keying
        is_broken = arrived - self.vitals.verified_at > keying.unbroken_s
        try:
            for key, freshness in keying.keys:
                if is_broken and arrived >= freshness.clock.trusted_until:
                    continue  # someone may have held it back, along with the syncs
                for value in freshness.candidates(sent):
                    clear = self.codec.open(key, payload, trailer, value, can_id)
                    if clear is not None:
                        freshness.accept(value)
                        self.recent.append(hash(payload + trailer))
                        self.verified += 1
                        self.vitals.note_verified(arrived, self._e2e is None or self._e2e.accepts(clear))
                        return Verified(clear)
        except SecocError as error:
            self._on_failure(error)
            return _UNAVAILABLE
        if not keying.keys:
            return Rejected(keying.lacking)
        if hash(payload + trailer) in self.recent:
            return _REPLAY
        freshness = keying.keys[0][1]
        if type(freshness) is PeriodCounter and freshness.clock.period == NO_PERIOD:
            return _NO_SYNC
        if keying.unbroken_s < math.inf and arrived >= freshness.clock.trusted_until:
            return _NO_SYNC
        return _BAD_MAC

    def give_up(
        self,
        verdict: Rejected,
        payload: bytes,
        trailer: bytes,
        now: float,
        can_id: int = 0,
        frame: Frame | None = None,
    ) -> None:
        """Count the rejection of a PDU that will not be tried again. A lost counter is searched for here."""
        try:
            if verdict is _BAD_MAC and self._was_overtaken(payload, trailer, can_id):
                verdict = _REORDERED
            elif verdict is _BAD_MAC and self._is_late(payload, trailer, can_id):
                verdict = _LATE
            elif verdict is _BAD_MAC and self._search(payload, trailer, can_id, now):
                verdict = _RESYNC
        except SecocError as error:
            self._on_failure(error)
        self.reject(verdict.reason, frame)

    def pin(self) -> None:
        for _, freshness in self.keying.keys:
            if isinstance(freshness, PeriodCounter):
                freshness.pin()

    def _was_overtaken(self, payload: bytes, trailer: bytes, can_id: int) -> bool:
        sent = self.codec.sent_freshness(trailer)
        return any(
            self.codec.open(key, payload, trailer, value, can_id) is not None
            for key, freshness in self.keying.keys
            if isinstance(freshness, PeriodCounter | SingleCounter)
            for value in freshness.overtaken(sent)
        )

    def _is_late(self, payload: bytes, trailer: bytes, can_id: int) -> bool:
        sent = self.codec.sent_freshness(trailer)
        return any(
            self.codec.open(key, payload, trailer, value, can_id) is not None
            for key, freshness in self.keying.keys
            if isinstance(freshness, PeriodCounter)
            for value in freshness.late(sent)
        )

    def _search(self, payload: bytes, trailer: bytes, can_id: int, now: float) -> bool:
        sent, may_have_missed = (
            self.codec.sent_freshness(trailer),
            now >= self.vitals.verified_at + LEAST_GAP_S,
        )

        def opens(key: Key, value: int) -> bool:
            return self.codec.open(key, payload, trailer, value, can_id) is not None

        return any(
            freshness.search(sent, partial(opens, key), now)
            for key, freshness in self.keying.keys
            if type(freshness) is SingleCounter or (isinstance(freshness, PeriodCounter) and may_have_missed)
        )
