"""A node for python-can programs."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from os import PathLike

import can
from can import broadcastmanager

from dbc import model
from dbc.errors import InputError, SecocError, spelled, suggest
from keymgmt.events import Event
from secoc.core.freshness import SendError
from secoc.core.status import ProgramStatus
from secoc.links.link import Frame
from secoc.links.messages import to_frame, to_message
from secoc.runtime.attachment import Attachment
from secoc.runtime.event_log import ROUTINE, EventLog
from secoc.runtime.live_node import JOIN_TIMEOUT_S, Listener
from secoc.runtime.mailbox import Mailbox
from secoc.runtime.sharing import leave_node, share_node

_QUEUED_FRAMES = 16_384
_RETRY_S = 0.001
_STATES = {"active": can.BusState.ACTIVE, "passive": can.BusState.PASSIVE}


class SecureBus(can.BusABC):
    """`can.Bus(interface="secoc", channel="chassis", vehicle="vehicle.toml", node="Brake")`.

    Programs send and receive plain frames. A secured one comes out only once it has verified, and
    others pass as they are. Events go to the `secoc` logger. Opening waits up to `timeout_s` for the
    node's keys, unless `wait` is false.
    """

    def __init__(
        self,
        channel: str | int | None = None,
        *,
        vehicle: str | PathLike[str] | None = None,
        node: str | int | None = None,
        timeout_s: float = JOIN_TIMEOUT_S,
        wait: bool = True,
        can_filters: can.typechecking.CanFilters | None = None,
        receive_own_messages: bool = False,
        **_: object,  # python-can adds keywords from its own configuration; none may change security
    ) -> None:
        self._is_shutdown = True
        self._bus: str | None = None
        self._echo = receive_own_messages
        self._arrived = threading.Event()
        self._frames: Mailbox[tuple[Frame, float, bool]] = Mailbox(_QUEUED_FRAMES, self._arrived.set)
        self._log = EventLog(_log_event)
        self._listener = Listener(self._deliver, self._log.report)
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
        self._live.loop.ended.add_done_callback(lambda _: self._arrived.set())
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
        """With no time-out, it waits until the interface has taken the frame. With one, only for room."""
        loop = self._live.loop
        timeout = 0 if loop.is_current else timeout  # a modifier_callback must not wait for its own thread
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        try:
            while True:
                try:
                    waiting = loop.call(partial(self._send, msg, keep=timeout is None)).result()
                    break
                except SendError as error:
                    if error.reason != "queue_full" or time.monotonic() > deadline:
                        raise
                time.sleep(_RETRY_S)
            while waiting:
                time.sleep(_RETRY_S)
                waiting = loop.call(partial(self._is_waiting, to_frame(msg)[0])).result()
        except (SecocError, ValueError) as error:
            raise can.CanOperationError(str(error)) from error

    def recv(self, timeout: float | None = None) -> can.Message | None:
        """python-can's own counts the time-out in wall time, which jumps on an ECU."""
        return self._recv_internal(timeout)[0]

    def status(self) -> ProgramStatus:
        """Counters by message and reason, and the state of keys and buses. See docs/python.md."""
        return {**self._live.loop.call(self._live.status).result(), "unread_dropped": self._frames.dropped}

    def sleep(self) -> None:
        """Send no key or time frames until `wake`, or until the program sends a secured message."""
        self._call(self._live.sleep)

    def wake(self) -> None:
        """Stay in step, and keep the bus's time running, until `sleep`."""
        self._call(self._live.wake)

    def shutdown(self) -> None:
        if not self._is_shutdown:
            super().shutdown()
            leave_node(self._live, self._listener)
            self._arrived.set()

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

    def _send(self, message: can.Message, *, keep: bool = False) -> bool:
        """Returns whether the frame is waiting for the bus, if it is to `keep` doing so."""
        attachment = self._attachment()
        can_id, data, flags = to_frame(message)
        data = data if message.is_remote_frame else bytes(message.data)
        self._live.send(attachment.port.bus.name, can_id, data, flags)
        if self._echo:
            self._frames.put(((can_id, data, flags), time.time(), False))
        return keep and attachment.outbox.keep(can_id)

    def _is_waiting(self, can_id: int) -> bool:
        attachment = self._attachment()
        if attachment.state in ("down", "bus_off"):
            raise SecocError(attachment.trouble)
        return attachment.outbox.keeps(can_id)

    def _attachment(self) -> Attachment:
        if self._is_shutdown or not self._bus:
            raise SecocError("the bus is shut down")
        attachment = self._live.attachments[self._bus]
        assert isinstance(attachment, Attachment)  # only a gateway or a proxy has another kind
        return attachment

    def _deliver(self, bus: str, message: object, can_id: int, data: bytes, flags: int, status: str) -> None:
        if bus == self._bus:
            self._frames.put(((can_id, data, flags), time.time(), True))

    def _recv_internal(self, timeout: float | None) -> tuple[can.Message | None, bool]:
        """Filters are applied here, so that None always means that nothing is waiting."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            self._arrived.clear()
            for frame, timestamp, received in self._frames.take(1):
                message = to_message(*frame, timestamp, self._bus)
                message.is_rx = received
                if self._matches_filters(message):
                    return message, True
            if self._is_shutdown or self._live.loop.ended.done():
                raise can.CanOperationError("the bus is shut down")
            if not self._arrived.wait(None if deadline is None else max(0, deadline - time.monotonic())):
                return None, True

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
        self._started = started = object()
        until = time.monotonic() + (self.duration or float("inf"))
        turns = count()

        def send() -> bool:
            if self._started is not started or time.monotonic() >= until:
                return False
            message = self.messages[next(turns) % len(self.messages)]
            if self._modify:
                self._modify(message)
            self._bus._send(message)
            return True

        self._bus._live.repeat(self.period, send)

    def stop(self) -> None:
        self._started = None


def _log_event(event: Event) -> None:
    logging.getLogger("secoc").log(logging.INFO if event.kind in ROUTINE else logging.WARNING, "%s", event)
