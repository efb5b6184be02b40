"""The plane that gives messages to the pump. Down go keys, periods and modes; up come counts and frames."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from dbc.config.schema import GatewayTable
from dbc.frames import ERROR
from dbc.message import SESSION_COUNTERS, Message, Secured
from dbc.model import Bus, Role
from keymgmt.events import Report
from secoc.core.carriers.ends import Deliver, Receiver, Sender
from secoc.core.freshness import SendError
from secoc.core.freshness.periods import Gap, PeriodClock
from secoc.core.plane import OnFailure, Plane
from secoc.core.port import Frame, Handler, Port
from secoc.core.timers import Timers
from secoc.native import _pump
from secoc.native.choice import CARRIERS
from secoc.native.ends import End, NativeReceiver, NativeReception, NativeSender
from secoc.native.records import BacklogItem, Outcome, Shape

Account = Callable[[int, int], None]  # a column, and the number to add to it
_Call = Callable[[int, int, bytes, int, float], int]

_ITEMS_A_TURN = 64  # so that a flood cannot hold up timers
_NEWS_S = 0.01
_LAST_PERIOD = (1 << SESSION_COUNTERS.period_bits) - 1


class _Link(NamedTuple):
    port: Port
    on_error_frame: Callable[[int, bytes], None]
    on_loss: Callable[[OSError], None]


class _ClockCopy:
    """The pump's copy of a run's period and floor."""

    def __init__(self) -> None:
        self.handle = _pump.new_clock()
        self.time: tuple[int, int, float] | None = None


class NativePlane(Plane):
    """Messages that are not `carried` stay in Python, and their frames pass through the pump's links.

    Links have the first rows of counts, and ends the next. Whoever loads a table uses those from `free_row`.
    """

    def __init__(
        self, role: Role, carried: Collection[Message], timers: Timers, limits: GatewayTable
    ) -> None:
        self._carried, self._timers = frozenset(carried), timers
        self.links = {bus.name: number for number, bus in enumerate(role.buses)}
        self.most_ends = sum(message in self._carried for message in (*role.sends, *role.receives))
        self.free_row = len(self.links) + self.most_ends
        self.pump = _pump.Pump(len(self.links), self.most_ends)
        for number, bus in enumerate(role.buses):
            self.pump.describe_link(number, bus.fd, limits.queue_frames, limits.max_age_ms / 1000)
        self.ends: list[End] = []
        self.accounts: dict[int, Account] = {}  # by row
        self.python_hops: dict[int, Handler] = {}  # by subject
        self._links: dict[int, _Link] = {}
        self._changed: set[End] = set()
        self._receptions: dict[int, NativeReception] = {}  # by row
        self._clocks: WeakKeyDictionary[PeriodClock, _ClockCopy] = WeakKeyDictionary()
        self._unmute = timers.timer(lambda now: self.pump.unmute())

    def port(
        self,
        bus: Bus,
        report: Report,
        *,
        on_error_frame: Callable[[int, bytes], None] = lambda can_id, data: None,
        on_loss: Callable[[OSError], None] = lambda error: None,
    ) -> Port:
        link = self.links[bus.name]
        port = Port(bus, partial(self._transmit, link), report, partial(self.pump.waiting, link))
        port.fallback = partial(self._call, self.pump.pass_on, link)
        self._links[link] = _Link(port, on_error_frame, on_loss)
        return port

    def sender(
        self, message: Secured, port: Port, timers: Timers, report: Report, on_failure: OnFailure
    ) -> Sender:
        if message not in self._carried:
            return super().sender(message, port, timers, report, on_failure)
        sender = NativeSender(
            self._new_end(message, self.pump.send), message, port, timers, report, on_failure
        )
        self.accounts[self.row_of(sender.end)] = sender.count
        return sender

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
        if message not in self._carried:
            return super().receiver(
                message, port, timers, report, on_failure, deliver=deliver, passive=passive
            )
        end = self._new_end(message, self.pump.receive)
        reception = NativeReception(end, message, timers.clock, report, on_failure)
        self.accounts[self.row_of(end)], self._receptions[self.row_of(end)] = reception.count, reception
        return NativeReceiver(reception, port)

    def session_counter(self, clock: PeriodClock, message: Secured, gap: Gap | None = None) -> object:
        """Only the pump can read or move one of its own, so no copy of it can exist."""
        if message not in self._carried:
            return super().session_counter(clock, message, gap)
        if clock not in self._clocks:
            self._clocks[clock] = _ClockCopy()
        return _pump.new_counter(self._clocks[clock].handle, *(gap or Gap(0, 0)))

    def row_of(self, end: End) -> int:
        return len(self.links) + end.number

    def commit(self) -> None:
        """It comes before every frame that Python sends, so a revocation is in force before its ACK."""
        standings = {}
        while self._changed:  # a failure may change other ends
            end = self._changed.pop()
            if standing := end.new_standing():
                standings[end] = standing
        times = []
        for clock, copy in self._clocks.items():
            if (time := _time_of(clock)) != copy.time:
                copy.time = time
                times.append((copy.handle, *time))
        if times or standings:
            self.pump.update(times, list(standings.values()))

    def collect(self) -> None:
        counts = self.pump.collect()
        for row, column, number in counts:
            self.accounts[row](column, number)
        # Afterwards, since a failure is named by what had verified before it.
        for row in self._receptions.keys() & {row for row, _, _ in counts}:
            reception = self._receptions[row]
            reception.vitals.verified_at, reception.vitals.failed_at = self.pump.vitals(reception.end.number)

    def serve(self) -> bool:
        """Do what the pump has left for Python. Returns whether that was all."""
        for _ in range(_ITEMS_A_TURN):
            self.commit()
            now = self._timers.clock()
            item = self.pump.take(now)
            if item is None:
                return True
            kind, subject, can_id, data, flags, arrived = item
            match kind:
                case BacklogItem.FRAME if can_id & ERROR:
                    self._links[subject].on_error_frame(can_id, data)
                case BacklogItem.FRAME:
                    port = self._links[subject].port
                    port.replay(port.receive, (can_id, data, flags), arrived, now)
                case BacklogItem.HOP if subject in self.python_hops:
                    self.python_hops[subject](can_id, data, flags, arrived)
                case BacklogItem.RECEIVE | BacklogItem.SEND:
                    self._hold(self.ends[subject], (can_id, data, flags), arrived, now)
                case BacklogItem.NEWS:
                    self._unmute.set(now + _NEWS_S)
                    self.collect()
                case BacklogItem.LOST:
                    self._links[subject].on_loss(OSError(can_id, os.strerror(can_id)))
        return False

    def _hold(self, end: End, frame: Frame, arrived: float, now: float) -> None:
        if isinstance(end.owner, NativeSender):
            with suppress(SendError):  # counted and reported where it arose
                end.owner.carry(*frame, now)
        else:
            port = self._links[self.links[end.owner.message.bus]].port
            port.replay(port.receive, frame, arrived, now)

    def _new_end(self, message: Secured, call: _Call) -> End:
        end = End(len(self.ends), partial(self._call, call), self._changed.add, self.pump.suspect)
        self.pump.describe_end(end.number, _shape(message, self.links[message.bus]))
        self.ends.append(end)
        self._changed.add(end)
        return end

    def _transmit(self, link: int, can_id: int, data: bytes, flags: int) -> str | None:
        outcome = self._call(self.pump.transmit, link, can_id, data, flags, self._timers.clock())
        return None if outcome is Outcome.CARRIED else outcome.reason

    def _call(self, call: _Call, subject: int, can_id: int, data: bytes, flags: int, now: float) -> Outcome:
        self.commit()
        return Outcome(call(subject, can_id, data, flags, now))


def _time_of(clock: PeriodClock) -> tuple[int, int, float]:
    if clock.floor > _LAST_PERIOD:  # it would wrap to 0; this pair lets nothing in either
        return 0, _LAST_PERIOD, clock.trusted_until
    return clock.period, clock.floor, clock.trusted_until


def _shape(message: Secured, link: int) -> Shape:
    layout = message.layout
    return Shape(
        link=link,
        carrier=CARRIERS.index(message.carrier),
        companion_id=message.companion_id,
        dbc_length=message.length,
        flags=message.flags,
        fd_flags=message.fd_flags,
        data_id=layout.data_id,
        length=layout.length,
        least_length=layout.lengths.start,
        area_offset=layout.area_offset,
        area_length=layout.area_length,
        link_bits=layout.link_bits,
        link_position=layout.link_position,
        mac_bits=layout.mac_bits,
        freshness_bits=layout.freshness_bits,
        header_bytes=layout.header_bytes,
        dynamic=layout.dynamic,
        addressed=layout.addressed,
    )
