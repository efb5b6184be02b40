"""A bench on which the tests, and not the cycle time, decide each frame of one message."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from typing import NamedTuple, TypeVar

from dbc.errors import SecocError
from dbc.frames import frame_text, padded
from dbc.message import MULTIPLE, NONE
from dbc.timings import COMPANION_WAIT_S
from keymgmt.hsm import KEY_BYTES, Key, Use
from keymgmt.hsm.backends import open_hsm
from keymgmt.session.time.sleep import SleepOrder
from secoc.core.freshness import SendError
from secoc.core.freshness.periods import NO_PERIOD, PeriodCounter
from secoc.core.freshness.static_sync import SyncClock
from secoc.core.port import Frame
from secoc_tools.ecu_test.forge import Forge, Seal, Trial, flipped
from secoc_tools.ecu_test.probes import CannotTellError, Probe
from secoc_tools.restbus import Restbus

T = TypeVar("T")

_KEPT_FRAMES = 3000  # of one test
_POLL_S = 0.001
_SLOWEST_PACE_S = 0.05
_LEAST_WAIT_S, _PATIENCE_S = 0.02, 1.0
_E2E_TRIES = 3  # E2E refuses the first frame after a jump of its counter


class FailedError(SecocError):
    pass


class NotApplicableError(Exception):
    pass


class Noted(NamedTuple):
    seconds: float
    sender: str
    frame: str
    remark: str


def _taken(pdus: Sequence[Trial]) -> FailedError:
    kinds = list(dict.fromkeys(pdu.what for pdu in pdus))
    return FailedError(f"it has taken {'one of these: ' * (len(kinds) > 1)}{'; '.join(kinds)}")


class Rig:
    """Its methods are for one thread other than the bench's."""

    def __init__(self, bench: Restbus, probe: Probe, timeout_s: float) -> None:
        self.bench, self.probe, self.message, self.timeout_s = bench, probe, probe.message, timeout_s
        message, self._program = self.message, bench.program_of(probe.message.label)
        self._program.is_running = False
        self.board, self._station = bench.boards[message.bus], self._program.station
        self.pace_s = min((message.cycle_ms or 10) / 1000, _SLOWEST_PACE_S)
        self.lines: deque[Noted] = deque(maxlen=_KEPT_FRAMES)
        self.shown = b""  # the payload that the ECU has taken last
        self.on_sync: list[Callable[[], None]] = []
        self._wait_s, self._remark, self._turn = _LEAST_WAIT_S, "", 0
        self._began = self._half_sent_at = time.monotonic()
        port = self._station.port_of(message)
        self.forge = self.on_loop(lambda: Forge(message, port, bench.loop.timers, self.board.forced))
        signal = probe.signal
        selection = (
            {signal.selector: signal.selected_by[0]}
            if signal and signal.selector and signal.selected_by
            else {}
        )
        choices = [{signal.name: value} | selection for value in probe.values] if signal else [{}]
        self.palette = [
            self._bare(self._program.payloads(values)[0]) for values in choices
        ]  # its payloads, before E2E
        sync = self.board.bus.sync
        self._own_ids = {message.id, *message.frame_ids, *([sync.id] if sync else [])}
        self.board.on_sent.append(self._note_sent)

    def on_loop(self, work: Callable[[], T]) -> T:
        self.bench.check()
        return self.bench.loop.call(work).result()

    def note(self, sender: str, frame: Frame, remark: str = "", at: float | None = None) -> None:
        self.lines.append(Noted((at or time.monotonic()) - self._began, sender, frame_text(*frame), remark))

    def payload(self, *avoided: bytes) -> bytes:
        """One that shows after the latest, and if the signal has enough values, after these too."""
        self._turn += 1
        plain = self.palette
        order = [(self._turn + step) % len(plain) for step in range(len(plain))]
        scores = [
            (
                self.probe.shows(plain[at], self.shown),
                all(self.probe.shows(plain[at], each) for each in avoided),
            )
            for at in order
        ]
        return self.again(plain[order[scores.index(max(scores))]])

    def again(self, payload: bytes) -> bytes:
        """The same signals, with the next E2E counter."""
        return self._with_e2e(
            (bytes(self.message.payload_bytes.start) + payload).ljust(self.message.length, b"\0")
        )

    def seal(self, lost: int = 0) -> Seal:
        """The sender's key and its next freshness value, after so many others."""

        def take() -> Seal:
            keys = self._station.senders[self.message].keying.keys
            if not keys:
                raise SendError("no_key", "the bench has no key or no time; is the ECU its timekeeper?")
            key, freshness = keys[0]
            return Seal(key, [freshness.next() for _ in range(lost + 1)][-1])

        try:
            return self.on_loop(take)
        except SendError as error:
            raise CannotTellError(str(error)) from None

    def other_keys(self, right: str | None) -> dict[str, Key]:
        """By a description of each."""
        values = {"a random key": os.urandom(KEY_BYTES), "a key of zeros": bytes(KEY_BYTES)}
        values["a key of ones"] = b"\xff" * KEY_BYTES
        hsm = open_hsm("cryptography")
        keys = {what: hsm.import_key(value, Use.MAC | Use.AEAD) for what, value in values.items()}
        (node,) = self.bench.left_out
        for name in sorted(self.bench.vehicle.roles[node].static_keys - {right}):
            holders = (each for each in self.bench.stations.values() if name in each.role.static_keys)
            if key := next((self.on_loop(partial(each.static.key, name)) for each in holders), None):
                keys[f"its key {name}"] = key
        return keys

    def fresh(self, what: str = "a genuine frame") -> Trial:
        return self.forge.genuine(self.seal(), self.payload(), what)

    def send(self, pdu: Trial) -> None:
        def send() -> None:
            self._remark = pdu.what
            self.forge.send(pdu)
            self._remark = ""

        self.on_loop(send)

    def takes(self, pdu: Trial) -> bool:
        """With E2E, the frames that follow it count too."""
        self.probe.begin()
        self.send(pdu)
        for tries_left in reversed(range(_E2E_TRIES if self.message.e2e else 1)):
            if self._await(
                lambda: self.probe.has_taken([pdu.payload]), self._wait_s if tries_left else _PATIENCE_S
            ):
                self.shown = pdu.payload
                return True
            if tries_left:
                self.send(self.forge.genuine(self.seal(), self.again(pdu.payload)))
        return False

    def expect_taken(self, pdu: Trial) -> Trial:
        if not self.takes(pdu):
            raise FailedError(f"it has refused {pdu.what}")
        return pdu

    def expect_refused(self, pdus: Sequence[Trial], pace_s: float | None = None) -> None:
        """Then a genuine frame must still get through, or else the refusal has shown nothing."""
        if self.takes_any(pdus, pace_s):
            raise _taken(pdus)
        self.confirm(pdus)

    def takes_any(self, pdus: Sequence[Trial], pace_s: float | None = None) -> bool:
        if self.message.carrier == "companion":  # or a half that still waits could find its other half
            time.sleep(max(0.0, self._half_sent_at + COMPANION_WAIT_S - time.monotonic()))
        self.probe.begin()
        for pdu in pdus:
            self.send(pdu)
            time.sleep(self.pace_s if pace_s is None else pace_s)
        self._half_sent_at = time.monotonic()
        return self._await(lambda: self.probe.has_taken([pdu.payload for pdu in pdus]), self._wait_s)

    def confirm(self, refused: Sequence[Trial]) -> None:
        payloads = [pdu.payload for pdu in refused]
        if self.probe.has_taken(payloads):  # late
            raise _taken(refused)
        if not self.takes(self.forge.genuine(self.seal(), self.payload(*payloads))):
            raise CannotTellError(f"after {refused[-1].what} it has refused a genuine frame too")

    def learn(self) -> None:
        """Wait for the ECU, and find out how it shows a frame."""
        delays: list[float] = []
        patience_s = self.timeout_s / len(self.palette)

        def teach(payload: bytes, shows: Callable[[], bool]) -> bool:
            is_first = len(delays) < len(self.palette) and not any(delays)
            began = time.monotonic()
            taken = self._send_until(payload, shows, patience_s if is_first else _PATIENCE_S)
            delays.append(time.monotonic() - began if taken else 0)
            self.shown = payload if taken else self.shown
            return taken

        self.probe.learn(self.palette, teach)
        self._wait_s = _LEAST_WAIT_S + 2 * max(self.probe.delay_s, min(delays[-2:]), self.pace_s)

    def recover(self, patience_s: float) -> bool:
        """Whether genuine frames get through again within that time."""
        deadline = time.monotonic() + patience_s
        while time.monotonic() < deadline:
            payload = self.payload()
            self.probe.begin()
            if self._send_until(payload, partial(self.probe.has_taken, [payload]), 4 * self._wait_s):
                self.shown = payload
                time.sleep(self._wait_s)  # for those that are under way
                return True
            self.shown = payload  # it may be showing just that
        return False

    def need_freshness(self) -> None:
        if self.message.scheme == NONE:
            raise NotApplicableError(f"{self.message.name} has no freshness")

    @property
    def masters_sync(self) -> bool:
        sync = self.board.bus.sync
        return self.message.scheme == MULTIPLE and sync is not None and sync.master in self.bench.stations

    @property
    def clock(self) -> SyncClock:
        sync = self.board.bus.sync
        if not (self.masters_sync and sync and sync.master):
            raise NotApplicableError("the bench sends no static sync that this message follows")
        return self.bench.stations[sync.master].static.clocks[self.board.bus.name]

    @contextmanager
    def holding_sync(self) -> Iterator[None]:
        """Meanwhile only `sync` sends one."""
        sync = self.board.bus.sync
        masters = self.bench.stations[sync.master or ""].static.masters if sync and self.masters_sync else {}
        master = masters.get(self.board.bus.name)
        if master:
            self.on_loop(lambda: master.obey(SleepOrder.ASLEEP))
            time.sleep(2 * self.pace_s)
        try:
            yield
        finally:
            if master:
                self.on_loop(lambda: master.obey(SleepOrder.AWAKE))

    def lose_sync(self) -> None:
        """The bench goes on to the next period, and the ECU does not hear of it."""
        self.on_loop(self.clock.advance)

    def in_period(self, period: int, payload: bytes) -> Trial:
        """The first frame of a period that the bench has not announced."""
        clock = copy(self.clock)
        clock.period = period
        counter = PeriodCounter(clock, clock.sync.counters, self.message.layout.freshness_bits)
        return self.forge.genuine(Seal(self.seal().key, counter.next()), payload)

    def forged_sync(self, period: int) -> Frame:
        right = self.on_loop(partial(self.clock.frame, period))
        return self.sync_frame(flipped(right, self.clock.sync.counters.period_bits))

    def sync(self, *, new_trip: bool = False) -> None:
        clock, port = self.clock, self.bench.stations[self.clock.sync.master or ""].ports[self.board.bus.name]

        def announce() -> None:
            clock.period = NO_PERIOD if new_trip else clock.period
            port.transmit(*self.sync_frame(clock.advance()))

        for callback in self.on_sync:
            callback()
        self.on_loop(announce)
        time.sleep(2 * self.pace_s + self._wait_s)

    def sync_frame(self, data: bytes) -> Frame:
        return (
            self.clock.sync.id,
            data.ljust(padded(len(data)), b"\0"),
            self.board.bus.fd_flags * (self.clock.sync.length > 8),
        )

    def send_raw(self, frame: Frame, what: str) -> None:
        def send() -> None:
            self._remark = what
            self.board.forced(*frame)
            self._remark = ""

        self.on_loop(send)

    def _send_until(self, payload: bytes, shows: Callable[[], bool], patience_s: float) -> bool:
        deadline = time.monotonic() + patience_s
        while time.monotonic() < deadline:
            with suppress(CannotTellError):  # the ECU may be the one that the bench has its time from
                self.send(self.forge.genuine(self.seal(), self.again(payload)))
            if self._await(shows, self.pace_s):
                return True
        return False

    def _await(self, happened: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not happened():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_S)
        return True

    def _with_e2e(self, data: bytes) -> bytes:
        return self._bare(self.on_loop(lambda: self._station.with_e2e(self.message, data)))

    def _bare(self, data: bytes) -> bytes:
        span = self.message.payload_bytes
        return data[span.start : span.stop]

    def _note_sent(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        if can_id in self._own_ids or self._remark:
            self.note("bench", (can_id, data, flags), self._remark)
