"""The messages that live in one bus's time: their working keys, and what waits while that time is unknown."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from dbc.message import Secured
from dbc.timings import HOLD_S, UNBROKEN_PERIODS
from keymgmt.records import StoredKey
from keymgmt.session.derivation import message_subject
from keymgmt.session.keyring import Keyring
from keymgmt.session.time.member import Traffic
from keymgmt.session.time.runs import HeldRun, Runs
from secoc.core.carriers.ends import Done, Receiver, Sender, unheeded
from secoc.core.freshness import SendError
from secoc.core.freshness.periods import PeriodCounter
from secoc.core.keying import NO_KEYS, CountedKey, Keying
from secoc.core.port import Handler
from secoc.core.session.ends import Ends

_HELD_FRAMES = 1024


class _Held(NamedTuple):
    until: float
    release: Callable[[float], object]
    observed: bool


class WorkingKeys:
    """Between `hold` and `release`, frames and payloads wait, for `HOLD_S` at most.

    `on_held` is told of each, and whether it is one to send. A message in observe mode waits only while an
    answer is likely, and then goes on unprotected.
    """

    def __init__(
        self,
        node: str,
        home: str,
        ends: Ends,
        keyring: Keyring,
        *,
        period_s: float,
        on_held: Callable[[bool, float], None],
    ) -> None:
        self._senders = {
            m: sender for m, sender in ends.senders.items() if m.has_session_key and m.home == home
        }
        self._receivers = {
            m: receiver for m, receiver in ends.receivers.items() if m.has_session_key and m.home == home
        }
        self._node, self._ends, self._keyring, self._on_held = node, ends, keyring, on_held
        self._unbroken_s = UNBROKEN_PERIODS * period_s
        self._waiting: deque[_Held] = deque()
        self._hopeful = False  # it has had the time, and has not since waited for it in vain
        self._timer = ends.timers.timer(self._expire)

    @property
    def waiting(self) -> bool:
        return bool(self._waiting)

    def traffic(self) -> Traffic:
        self._ends.plane.collect()
        offered = sum(each.sent + each.sent_plain + each.unsent.total() for each in self._senders.values())
        return Traffic(offered, sum(receiver.verifier.verified for receiver in self._receivers.values()))

    def take_back(self) -> None:
        for sender in self._senders.values():
            sender.rekey(NO_KEYS)
        for receiver in self._receivers.values():
            receiver.verifier.rekey(NO_KEYS)

    def hand_out(self, runs: Runs) -> None:
        """If the HSM fails, whatever is left has no key."""
        self.take_back()
        accepted = runs.accepted
        for run in runs.held.values():
            if not run.confirmed:
                for counter in run.counters.values():
                    if isinstance(counter, PeriodCounter):
                        counter.unpin()  # or a transfer from before sleep could be finished after it
        for message, sender in self._senders.items():
            keying = self._keying(message, [self._node], [runs.sending] if runs.sending else [])
            sender.rekey(replace(keying, keys=keying.keys[:1]))
        for message, receiver in self._receivers.items():
            others = [node for node in message.senders if node != self._node]
            receiver.verifier.rekey(self._keying(message, others, accepted))

    def listen(self) -> None:
        """What passed by before a node's first keys was not a rejection."""
        for receiver in self._receivers.values():
            if receiver.verifier.keying.keys:
                receiver.verifier.listen()

    def lose_place(self, now: float, seconds: float) -> None:
        for receiver in self._receivers.values():
            receiver.verifier.lose_place(now, seconds)

    def hold(self, *, sending: bool) -> None:
        if sending:
            for sender in self._senders.values():
                sender.divert(partial(self._hold_payload, sender))
        for receiver in self._receivers.values():
            receiver.divert(partial(self._hold_frame, receiver))

    def release(self, now: float) -> None:
        """What has waited goes first. The native plane would otherwise let new frames overtake it."""
        self._hopeful = True
        while self._waiting:
            self._waiting.popleft().release(now)
        for sender in self._senders.values():
            sender.divert(None)
        for receiver in self._receivers.values():
            receiver.divert(None)

    def _keying(self, message: Secured, senders: list[str], runs: list[HeldRun]) -> Keying:
        keys = (counted for run in runs for node in senders for counted in self._counted(message, node, run))
        has_stored_keys = any(self._held(message, node) for node in senders)
        unbroken_s = message.timeout_ms / 1000 if message.timeout_ms else self._unbroken_s
        return Keying(tuple(keys), "no_sync" if has_stored_keys else "no_key", unbroken_s)

    def _held(self, message: Secured, sender: str) -> Sequence[StoredKey]:
        return self._keyring.held(message_subject(message, sender))

    def _counted(self, message: Secured, sender: str, run: HeldRun) -> list[CountedKey]:
        if (message, sender) not in run.counters:
            run.counters[message, sender] = self._ends.plane.session_counter(run, message)
        keys = (
            self._keyring.working_key(message, sender, key, run.id.code)
            for key in self._held(message, sender)
        )
        return [(key, run.counters[message, sender]) for key in keys]

    def _hold_frame(
        self, receiver: Receiver, listener: Handler, can_id: int, data: bytes, flags: int, now: float
    ) -> None:
        port, verifier = self._ends.ports[receiver.message.bus], receiver.verifier
        # What came while the node stood still is judged by the syncs that came along with it.
        if port.lag_s >= HOLD_S and verifier.keying.keys:
            listener(can_id, data, flags, now)
        else:
            replay = partial(port.replay, listener, (can_id, data, flags), now - port.lag_s)
            self._wait(_Held(now + HOLD_S, replay, verifier.observe), now)
        self._on_held(False, now)

    def _hold_payload(
        self, sender: Sender, can_id: int, payload: bytes, flags: int, now: float, done: Done = unheeded
    ) -> None:
        def send(now: float) -> None:
            try:
                sender.carry_now(can_id, payload, flags, now, done)
            except SendError as error:  # counted and reported where it arose
                done(error)

        self._wait(_Held(now + HOLD_S, send, sender.observe), now)
        self._on_held(True, now)

    def _wait(self, held: _Held, now: float) -> None:
        if held.observed and not self._hopeful:
            held.release(now)
            return
        if len(self._waiting) == _HELD_FRAMES:
            self._waiting.popleft().release(now)
        self._waiting.append(held)
        self._timer.set(held.until)

    def _expire(self, now: float) -> None:
        """With no keys handed out, these are counted as rejected or not sent."""
        if self._waiting and self._waiting[0].until <= now:
            self._hopeful = False
            over = [held for held in self._waiting if held.observed or held.until <= now]
            self._waiting = deque(held for held in self._waiting if not held.observed and held.until > now)
            for held in over:
                held.release(now)
        if self._waiting:
            self._timer.set(self._waiting[0].until)
