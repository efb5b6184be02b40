"""A node for python-can programs."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count
from os import PathLike

import can
from can import broadcastmanager

from dbc import model
from dbc.errors import InputError, SecocError, spelled, suggest
from dbc.frames import EXTENDED, ID_MASK, fd_flags
from dbc.message import Message
from keymgmt.events import Event
from secoc.core.freshness import SendError
from secoc.core.status import MessageState, ProgramStatus
from secoc.links.link import Frame
from secoc.links.messages import to_frame, to_message
from secoc.runtime import clock
from secoc.runtime.callbacks import Callbacks
from secoc.runtime.event_log import ROUTINE, EventLog
from secoc.runtime.express import SENT
from secoc.runtime.inbox import Inbox
from secoc.runtime.live_node import JOIN_TIMEOUT_S, Listener
from secoc.runtime.sharing import leave_node, share_node
from secoc.runtime.watch import OnState, OnTimeout, Watch

_QUEUED_FRAMES = 16_384
_RETRY_S = 0.001
_FD_FLAGS = [[fd_flags(switched=brs, passive=esi) for esi in (True, False)] for brs in (True, False)]
_STATES = {"active": can.BusState.ACTIVE, "passive": can.BusState.PASSIVE}


class SecureBus(can.BusABC):
    """`can.Bus(interface="secoc", channel="chassis", vehicle="vehicle.toml", node="Brake")`.

    Programs send and receive plain frames. A secured one comes out only once it has verified, and
    others pass as they are. Events go to the `secoc` logger. Opening waits up to `timeout_s` for the
    node's keys, unless `wait` is false. The callbacks are those of `secoc.Node`, and share a thread.
    """

    def __init__(
        self,
        channel: str | int | None = None,
        *,
        vehicle: str | PathLike[str] | None = None,
        node: str | int | None = None,
        timeout_s: float = JOIN_TIMEOUT_S,
        wait: bool = True,
        on_event: Callable[[Event], object] | None = None,
        on_state: OnState | None = None,
        on_timeout: OnTimeout | None = None,
        can_filters: can.typechecking.CanFilters | None = None,
        receive_own_messages: bool = False,
        **_: object,  # python-can adds keywords from its own configuration; none may change security
    ) -> None:
        self._is_shutdown = True
        self._bus: str | None = None
        self._echo = receive_own_messages
        self._inbox = Inbox(_QUEUED_FRAMES)
        self._log = EventLog(_log_event)
        self._callbacks, self._on_event = Callbacks(), on_event
        self._listener = Listener(self._deliver, self._report)
        self._watch: Watch | None = None
        try:
            if vehicle is None or node is None:
                raise InputError('the secoc interface needs vehicle="vehicle.toml" and node="NAME"')
            self._live = share_node(
                vehicle,
                str(node),
                self._listener,
                timeout_s if wait else None,
                partial(self._choose, channel),
            )
        except SecocError as error:
            raise can.CanInitializationError(str(error)) from error
        self._express = self._live.express[self._bus or ""]
        self._live.loop.call(partial(self._inbox.connect, self._express))
        self._live.loop.ended.add_done_callback(lambda _: self._inbox.close())
        if on_event or on_state or on_timeout:
            soon = self._callbacks.soon
            self._watch = Watch(self._bus, partial(soon, on_state), partial(soon, on_timeout), self._report)
            self._live.loop.call(partial(self._watch.start, self._live.station, self._live.loop.timers))
            self._callbacks.start()
        super().__init__(channel or "", can_filters)

    @property
    def state(self) -> can.BusState:
        """ERROR while the controller is off the bus, or the interface is down."""
        assert self._bus
        return _STATES.get(self._live.attachments[self._bus].state, can.BusState.ERROR)

    @state.setter
    def state(self, new_state: can.BusState) -> None:
        raise NotImplementedError("the controller's state cannot be set")

    def send(self, msg: can.Message, timeout: float | None = None) -> None:
        """It returns once the interface has taken every frame, and raises if that will not happen.

        It waits for a busy bus for `timeout` and the queue's own 250 ms, or without limit if that is None.
        """
        try:
            can_id = msg.arbitration_id
            if msg.is_remote_frame or msg.is_error_frame or not 0 <= can_id <= ID_MASK:
                frame = _frame_of(msg)
            else:  # the usual kind, for which calls would cost as much as its MAC
                flags = _FD_FLAGS[not msg.bitrate_switch][not msg.error_state_indicator] if msg.is_fd else 0
                frame = can_id | EXTENDED if msg.is_extended_id else can_id, bytes(msg.data), flags
            sent = (
                None
                if self._is_shutdown
                else self._express.send(*frame, math.inf if timeout is None else timeout)
            )
            if sent is not SENT:
                self._finish_sending(frame, sent, timeout)
            if self._echo:
                self._inbox.put(to_message(*frame, time.time(), self._bus, False))
        except (SecocError, ValueError) as error:
            raise can.CanOperationError(str(error)) from error

    def recv(self, timeout: float | None = None) -> can.Message | None:
        """python-can's own counts the time-out in wall time, which jumps on an ECU."""
        if self._live.loop.is_forked:
            self._check_process()
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while (message := self._inbox.take(deadline)) is not None:
            if self._filters is None or self._matches_filters(message):
                return message
        if self._inbox.is_closed:
            raise can.CanOperationError("the bus is shut down")
        return None

    def message_state(self, name: str) -> MessageState:
        """Of a secured message that it receives: never, ok, failing or timed_out. See docs/failures.md."""
        return self._live.state_of(name, self._bus)

    def status(self) -> ProgramStatus:
        """Counters by message and reason, and the state of keys and buses. See docs/python.md."""
        return {**self._live.loop.call(self._live.status).result(), "unread_dropped": self._inbox.dropped}

    def sleep(self) -> None:
        """Send no key or time frames until `wake`, or until the program sends a secured message."""
        self._call(self._live.sleep)

    def wake(self) -> None:
        """Stay in step, and keep the bus's time running, until `sleep`."""
        self._call(self._live.wake)

    def shutdown(self) -> None:
        if not self._is_shutdown:
            super().shutdown()
            if self._live.loop.is_forked:
                return
            if self._watch:
                self._live.loop.call(self._watch.stop)
            self._live.loop.call(self._inbox.disconnect)
            self._callbacks.close()
            leave_node(self._live, self._listener)
            self._inbox.close()

    def _call(self, work: Callable[[], None]) -> None:
        try:
            self._live.loop.call(work).result()
        except SecocError as error:
            raise can.CanOperationError(str(error)) from error

    def _choose(self, channel: str | int | None, role: model.Role) -> None:
        buses = {bus.channel: bus for bus in role.buses} | {bus.name: bus for bus in role.buses}
        name = (
            role.buses[0].name if channel is None and len(role.buses) == 1 else spelled(str(channel), buses)
        )
        if name is None:
            raise InputError(f"{role.name} is not on the bus {channel!r}{suggest(str(channel), buses)}")
        self._bus = buses[name].name
        self.channel_info = f"secoc {self._bus} as {role.name}"
        self._can_protocol = can.CanProtocol.CAN_FD if buses[name].fd else can.CanProtocol.CAN_20

    def _finish_sending(self, frame: Frame, begun: Future[None] | None, timeout: float | None) -> None:
        if self._live.loop.is_current:  # a modifier_callback cannot wait for its own thread
            return self._live.send(self._open_bus(), *frame)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            try:
                patience_s = max(deadline - time.monotonic(), 0)
                return (begun or self._live.hand_over(self._open_bus(), frame, patience_s)).result()
            except SendError as error:
                if error.reason != "queue_full" or time.monotonic() > deadline:
                    raise
            begun = None
            time.sleep(_RETRY_S)

    def _send_at_once(self, message: can.Message) -> None:
        frame = _frame_of(message)
        self._live.send(self._open_bus(), *frame)
        if self._echo:
            self._inbox.put(to_message(*frame, time.time(), self._bus, False))

    def _open_bus(self) -> str:
        if self._is_shutdown or not self._bus:
            raise SecocError("the bus is shut down")
        return self._bus

    def _report(self, event: Event) -> None:
        self._log.report(event)
        self._callbacks.soon(self._on_event, event)

    def _deliver(
        self,
        bus: str,
        message: Message | None,
        can_id: int,
        data: bytes,
        flags: int,
        status: str,
        arrived: float,
    ) -> None:
        if bus == self._bus:
            if self._watch:
                self._watch.note_plain(message, data, arrived)
            if not (message and message.within):
                self._inbox.put(to_message(can_id, data, flags, clock.wall_time_of(arrived), self._bus))

    def _check_process(self) -> None:
        if self._live.loop.is_forked:
            self._call(lambda: None)

    def _recv_internal(self, timeout: float | None) -> tuple[can.Message | None, bool]:
        """Filters are applied here, so that None always means that nothing is waiting."""
        return self.recv(timeout), True

    def _send_periodic_internal(
        self,
        msgs: Sequence[can.Message] | can.Message,
        period: float,
        duration: float | None = None,
        autostart: bool = True,
        modifier_callback: Callable[[can.Message], None] | None = None,
    ) -> _Periodic:
        task = _Periodic(self, msgs, period, duration, modifier_callback)
        if autostart:
            task.start()
        return task


class _Periodic(
    broadcastmanager.LimitedDurationCyclicSendTaskABC,
    broadcastmanager.ModifiableCyclicTaskABC,
    broadcastmanager.RestartableCyclicTaskABC,
):
    """python-can's own task dies of one failed send, and makes up for a stall in a burst."""

    def __init__(
        self,
        bus: SecureBus,
        messages: Sequence[can.Message] | can.Message,
        period: float,
        duration: float | None,
        modify: Callable[[can.Message], None] | None,
    ) -> None:
        if not period >= 1e-4:
            raise ValueError("the period must be 0.0001 s or more")
        super().__init__(messages, period, duration)
        self._bus, self._modify = bus, modify
        self._started: object | None = None

    def start(self) -> None:
        self._bus._check_process()
        self._started = started = object()
        until = time.monotonic() + (self.duration or float("inf"))
        turns = count()

        def send() -> bool:
            if self._started is not started or time.monotonic() >= until:
                return False
            message = self.messages[next(turns) % len(self.messages)]
            if self._modify:
                self._modify(message)
            self._bus._send_at_once(message)
            return True

        self._bus._live.repeat(self.period, send)

    def stop(self) -> None:
        self._started = None


def _frame_of(message: can.Message) -> Frame:
    """Not padded, since a secured payload may have any length."""
    can_id, data, flags = to_frame(message)
    return can_id, data if message.is_remote_frame else bytes(message.data), flags


def _log_event(event: Event) -> None:
    logging.getLogger("secoc").log(logging.INFO if event.kind in ROUTINE else logging.WARNING, "%s", event)
