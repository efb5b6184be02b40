"""The messages that live in one bus's time: their working keys, and what waits while that time is unknown."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from dbc.message import Secured
from dbc.timings import HOLD_S
from keymgmt.records import StoredKey
from keymgmt.session.derivation import message_subject
from keymgmt.session.keyring import Keyring
from keymgmt.session.time.member import Traffic
from keymgmt.session.time.runs import HeldRun, Runs
from secoc.core.carriers.ends import Sender
from secoc.core.freshness import SendError
from secoc.core.freshness.periods import PeriodCounter
from secoc.core.keying import NO_KEYS, CountedKey, Keying
from secoc.core.port import Handler
from secoc.core.session.ends import Ends

_HELD_FRAMES = 1024


class _Held(NamedTuple):
    until: float
    release: Callable[[float], object]


class WorkingKeys:
    """Between `hold` and `release`, frames and payloads wait, for `HOLD_S` at most.

    `on_held` is told of each, and whether it is one to send.
    """

    def __init__(
        self, node: str, home: str, ends: Ends, keyring: Keyring, on_held: Callable[[bool, float], None]
    ) -> None:
        self._senders = {
            m: sender for m, sender in ends.senders.items() if m.has_session_key and m.home == home
        }
        self._receivers = {
            m: receiver for m, receiver in ends.receivers.items() if m.has_session_key and m.home == home
        }
        self._node, self._ends, self._keyring, self._on_held = node, ends, keyring, on_held
        self._waiting: deque[_Held] = deque()
        self._timer = ends.timers.timer(self._expire)

    @property
    def waiting(self) -> bool:
        return bool(self._waiting)

    def traffic(self) -> Traffic:
        self._ends.plane.collect()
        offered = sum(sender.sent + sender.unsent.total() for sender in self._senders.values())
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
            sender.rekey(Keying(keying.keys[:1], keying.lacking))
        for message, receiver in self._receivers.items():
            others = [node for node in message.senders if node != self._node]
            receiver.verifier.rekey(self._keying(message, others, accepted))

    def listen(self) -> None:
        """What passed by before a node's first keys was not a rejection."""
        for receiver in self._receivers.values():
            if receiver.verifier.keying.keys:
                receiver.verifier.listen()

    def hold(self, *, sending: bool) -> None:
        if sending:
            for sender in self._senders.values():
                sender.divert(partial(self._hold_payload, sender))
        for receiver in self._receivers.values():
            receiver.divert(self._hold_frame)

    def release(self, now: float) -> None:
        """What has waited goes first. The native plane would otherwise let new frames overtake it."""
        while self._waiting:
            self._waiting.popleft().release(now)
        for sender in self._senders.values():
            sender.divert(None)
        for receiver in self._receivers.values():
            receiver.divert(None)

    def _keying(self, message: Secured, senders: list[str], runs: list[HeldRun]) -> Keying:
        keys = (counted for run in runs for node in senders for counted in self._counted(message, node, run))
        has_stored_keys = any(self._held(message, node) for node in senders)
        return Keying(tuple(keys), "no_sync" if has_stored_keys else "no_key")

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

    def _hold_frame(self, listener: Handler, can_id: int, data: bytes, flags: int, now: float) -> None:
        self._wait(partial(listener, can_id, data, flags), now)
        self._on_held(False, now)

    def _hold_payload(self, sender: Sender, can_id: int, payload: bytes, flags: int, now: float) -> None:
        def send(now: float) -> None:
            with suppress(SendError):  # counted and reported where it arose
                sender.carry_now(can_id, payload, flags, now)

        self._wait(send, now)
        self._on_held(True, now)

    def _wait(self, release: Callable[[float], object], now: float) -> None:
        if len(self._waiting) == _HELD_FRAMES:
            self._waiting.popleft().release(now)
        self._waiting.append(_Held(now + HOLD_S, release))
        self._timer.set(now + HOLD_S)

    def _expire(self, now: float) -> None:
        """With no keys handed out, these are counted as rejected or not sent."""
        while self._waiting and self._waiting[0].until <= now:
            self._waiting.popleft().release(now)
        if self._waiting:
            self._timer.set(self._waiting[0].until)
