"""One node's part in one bus's time: its clock, its sleep and, if it is a timekeeper, when it serves.

- Whoever keeps time carries on. A timekeeper begins a run only when its own request goes unanswered.
- If an earlier one in the list starts meanwhile, it gives that one time to begin first.
- It also asks when it hears another node repeat a request.
- Of two that serve, the later in the list yields once the earlier has answered it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from dbc.model import TimeDomain
from dbc.timings import (
    KEEPER_LAG_FOR_S,
    KEEPER_PATIENCE_S,
    KEEPER_PATIENCE_STEP_S,
    KEEPER_UNABLE_WAIT_S,
    LONGEST_KEEPER_LAG_S,
    REQUEST_REMEMBERED_S,
    REQUEST_RETRY_S,
    TRAFFIC_POLL_S,
    TRAFFIC_POLL_STAGGER_S,
)
from keymgmt.session.keyring import Keyring
from keymgmt.session.time import frames
from keymgmt.session.time.clock import Clock, TimeRequest
from keymgmt.session.time.frames import RunId, TimeKind
from keymgmt.session.time.sleep import Sleep, SleepOrder
from keymgmt.session.time.timekeeper import Timekeeper


class Traffic(NamedTuple):
    """Counts that only have to change."""

    offered: int = 0
    verified: int = 0


class Member:
    """Call `tick` at `deadline`. It is `awake` while the bus has secured traffic, or a program says so."""

    def __init__(
        self,
        domain: TimeDomain,
        node: str,
        keyring: Keyring,
        *,
        period_s: float,
        lifetime_s: float,
        transmit: Callable[[bytes], object],
        queued: Callable[[], bool],
        traffic: Callable[[], Traffic],
        random: Callable[[int], bytes],
        on_dropped: Callable[[list[RunId]], None],
        now: float,
    ) -> None:
        self.domain, self._node = domain, node
        self._transmit, self._queued, self._traffic = transmit, queued, traffic
        self.clock = Clock(
            domain,
            node,
            keyring,
            period_s=period_s,
            send=self._send_request,
            echo=transmit,
            random=random,
            on_dropped=on_dropped,
        )
        self.sleep = Sleep(now)
        self.awake = True
        self.timekeeper: Timekeeper | None = None
        self._now = self._poll_at = now
        self._poll_s = TRAFFIC_POLL_S - TRAFFIC_POLL_STAGGER_S * sum(other < node for other in domain.members)
        self._counted = Traffic()
        self._heads: dict[str, bytes] = {}
        self._requests: dict[str, tuple[bytes, float]] = {}  # each other node's latest nonce, and when
        self._answered_at: dict[str, float] = {}
        self._self_answered: TimeRequest | None = None
        self._lag_s, self._yielded_at = 0.0, -math.inf
        self._before_it: tuple[str, ...] = ()  # the timekeepers that are earlier in the list
        if node in domain.timekeepers:
            self._before_it = domain.timekeepers[: domain.timekeepers.index(node)]
            self.timekeeper = Timekeeper(
                domain.bus,
                node,
                keyring,
                period_s=period_s,
                lifetime_s=lifetime_s,
                send=self._broadcast,
                whisper=self._hear_self,
                random=random,
            )
        self.clock.ask(now, waking=True)

    @property
    def deadline(self) -> float:
        deadlines = [math.inf]
        if self.awake:
            deadlines += [self.clock.deadline, self._poll_at, self.sleep.node_rests_at, self._begins_at]
        if self.timekeeper and self.timekeeper.serving and not self.timekeeper.paused:
            deadlines += [self.timekeeper.deadline, self.sleep.timekeeper_rests_at]
        return min(deadlines)

    def tick(self, now: float) -> None:
        self._reach(now)
        if self.awake and now >= min(self._poll_at, self.sleep.node_rests_at):
            self._poll(now)
        was_awake, self.awake = self.awake, now < self.sleep.node_rests_at
        if self.awake:
            self.clock.tick(now)
        elif was_awake:
            self.clock.sleep(now)
        if self.timekeeper:
            self._keep_time(self.timekeeper, now)

    def hear(self, speaker: str, frame: bytes, now: float, waited_s: float = 0.0) -> bool:
        """Returns False for a frame that is of no use. Call `tick` afterwards."""
        self._reach(now)
        kind = frames.kind_of(frame)
        if kind == TimeKind.AWAKE:
            self.sleep.hear_awake(now)
        elif kind == TimeKind.REQUEST_HEAD:
            self._heads[speaker] = frame
        elif kind in (TimeKind.REQUEST_TAIL, TimeKind.WAKING_TAIL):
            self._request(speaker, frame, now, waited_s)
        elif kind is None or speaker not in self.domain.timekeepers:
            return False
        else:
            is_of_use = self.clock.hear(speaker, frame, now)
            self._yield_if_answered(now)  # at once, or its next request would wipe out the answer
            return is_of_use or not self.awake
        return True

    def overhear(self, frame: bytes, now: float) -> bool:
        """Show it every time frame first. Returns whether its timekeeper has ended a run over this one."""
        self._now = now
        return self.timekeeper is not None and self.timekeeper.overhear(frame, now)

    def rouse(self, now: float) -> None:
        """The node has something to send, so the whole bus must wake."""
        self.sleep.hear_awake(now)
        self.clock.ask(now, waking=True)

    def announce(self, now: float) -> None:
        """Keep the bus awake, or wake it."""
        self.sleep.hear_awake(now)
        self._transmit(frames.AWAKE)

    def start_afresh(self, now: float) -> None:
        """Drop every run, as after a revocation."""
        self.clock.clear(now)
        if self.timekeeper:
            self.timekeeper.stop()

    @property
    def _begins_at(self) -> float:
        request = self.clock.unanswered
        if request and self.timekeeper and not self.timekeeper.serving:
            return (
                request.made_at
                + KEEPER_PATIENCE_S
                + len(self._before_it) * KEEPER_PATIENCE_STEP_S
                + self._lag_s
            )
        return math.inf

    def _reach(self, now: float) -> None:
        self._now = now
        if self.timekeeper:
            self.timekeeper.stop_if_lapsed(now)

    def _poll(self, now: float) -> None:
        counted, self._counted = self._counted, self._traffic()
        self._poll_at = now + self._poll_s
        if now > self._yielded_at + KEEPER_LAG_FOR_S:
            self._lag_s = 0.0
        if self._counted.verified != counted.verified:
            self.sleep.need(now)
        sending = self._counted.offered != counted.offered or self.sleep.order is SleepOrder.AWAKE
        if sending and self.sleep.order is not SleepOrder.ASLEEP and self.sleep.should_announce(now):
            self.announce(now)

    def _yield_if_answered(self, now: float) -> None:
        timekeeper, request = self.timekeeper, self.clock.request
        is_outranked = request and request.best and request.best.place < len(self._before_it)
        if timekeeper and timekeeper.serving and request and is_outranked:
            timekeeper.stop()
            # The other may only have been slow.
            self._lag_s, self._yielded_at = min(2 * (now - request.made_at), LONGEST_KEEPER_LAG_S), now

    def _keep_time(self, timekeeper: Timekeeper, now: float) -> None:
        request = self.clock.request
        if self.awake and now >= self._begins_at:
            self._begin(timekeeper, now)
        if not timekeeper.has_keys:
            timekeeper.stop()
        if not timekeeper.serving:
            return
        if now >= self.sleep.timekeeper_rests_at:
            timekeeper.paused = True
            return
        if request and request is not self._self_answered:
            timekeeper.answer({self._node: request.nonce}, now)
            self._self_answered = request
        timekeeper.tick(now)

    def _begin(self, timekeeper: Timekeeper, now: float) -> None:
        request = self.clock.unanswered
        assert request
        if not timekeeper.has_keys:
            request.made_at = now + KEEPER_UNABLE_WAIT_S
            return
        timekeeper.begin(now)
        recent = [
            node for node, (_, heard_at) in self._requests.items() if now < heard_at + REQUEST_REMEMBERED_S
        ]
        recent.sort(key=lambda node: node not in self.domain.timekeepers)  # lest they begin runs of their own
        if recent:
            timekeeper.answer({node: self._requests[node][0] for node in recent}, now)

    def _request(self, speaker: str, tail: bytes, now: float, waited_s: float) -> None:
        if speaker not in self._heads:
            return
        nonce = frames.read_request(self._heads[speaker], tail)
        repeated = speaker in self._requests and self._requests[speaker][0] == nonce
        # Retries do not count, or two nodes that nobody answers would keep each other awake.
        if frames.kind_of(tail) == TimeKind.WAKING_TAIL and not repeated:
            self.sleep.hear_awake(now)
        self._requests[speaker] = nonce, now
        timekeeper = self.timekeeper
        if timekeeper and timekeeper.serving:
            # A slow timekeeper reads a node's retries all at once, and one answer does for them all.
            answered_at = self._answered_at.get(speaker, -math.inf)
            just_answered = repeated and now - waited_s < answered_at + REQUEST_RETRY_S / 2
            if self.sleep.order is not SleepOrder.ASLEEP and timekeeper.has_keys and not just_answered:
                timekeeper.answer({speaker: nonce}, now, waited_s)
                self._answered_at[speaker] = now
        elif timekeeper and repeated and self.awake:
            self.clock.doubt(now)
        elif speaker in self.domain.timekeepers and not repeated and (request := self.clock.unanswered):
            self.clock.ask(now)  # a timekeeper has come up, and will remember this when it begins
            if speaker in self._before_it and speaker not in request.deferred_to:
                request.deferred_to.add(speaker)  # only once, since anyone could have sent that
                request.made_at = now

    def _send_request(self, request: tuple[bytes, bytes]) -> None:
        serving = self.timekeeper and self.timekeeper.serving
        if serving or not self._queued():  # on a busy bus, the last try may not even have left
            for frame in request:
                self._transmit(frame)

    def _broadcast(self, frame: bytes) -> None:
        self._transmit(frame)
        self._hear_self(frame)

    def _hear_self(self, frame: bytes) -> None:
        self.clock.hear(self._node, frame, self._now)
