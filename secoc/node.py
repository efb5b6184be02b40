"""A node for asyncio programs."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from os import PathLike
from typing import Any, Literal, Self

from dbc.errors import InputError, SecocError
from dbc.frames import EXTENDED, ID_MASK
from dbc.message import Message as Planned
from dbc.message import Secured
from keymgmt.events import Event
from secoc.core.freshness import SendError
from secoc.core.status import MessageState, ProgramStatus
from secoc.runtime import clock
from secoc.runtime.express import SENT
from secoc.runtime.live_node import JOIN_TIMEOUT_S, Listener, LiveNode
from secoc.runtime.mailbox import Mailbox
from secoc.runtime.sending import not_its_sender
from secoc.runtime.sharing import leave_node, share_node
from secoc.runtime.watch import OnState, OnTimeout, Watch

Content = Mapping[str, Any] | bytes

_QUEUED_MESSAGES = 8192
_QUEUED_EVENTS = 1024
_SEND_PATIENCE_S = 1.0
_SENDS_A_TURN = 16


@dataclass(frozen=True)
class Message:
    """Only a message in observe mode can be `unverified`, and only one that is not secured `unsecured`.

    Its `timestamp` is its arrival, however late the program reads it.
    """

    name: str
    bus: str
    id: int
    extended: bool
    data: bytes
    status: Literal["verified", "unverified", "unsecured"]
    timestamp: float
    _planned: Planned = field(repr=False, compare=False)

    @cached_property
    def signals(self) -> dict[str, Any]:
        return self._planned.decode(self.data)


class Cyclic:
    """A message that goes out each period, with a new MAC each time."""

    def __init__(self, live: LiveNode, message: Planned, content: Content, period_s: float) -> None:
        self._live, self._message, self._running = live, message, True
        self.update(content)
        live.repeat(period_s, self._send)

    def update(self, content: Content) -> None:
        self._content = _encode(self._message, content), isinstance(content, Mapping)

    def stop(self) -> None:
        self._running = False

    def _send(self) -> bool:
        if self._running:
            message, (data, is_built) = self._message, self._content
            data = self._live.station.with_e2e(message, data) if is_built else data
            self._live.send(message.bus, message.id, data, message.flags, message.as_member)
        return self._running


class Node:
    """`async with Node("vehicle.toml", "Brake") as node`, then `send` and `async for`.

    Opening waits up to `timeout_s` for the node's keys, unless `wait` is false. Bad traffic is counted
    and goes to `on_event`; it is never raised. `on_state` is called with a secured message's name and its
    new state. `on_timeout` is called with the name of a cyclic message that has had no valid frame in time,
    once for each gap. All three run on the event loop.
    """

    def __init__(
        self,
        vehicle: str | PathLike[str],
        name: str,
        *,
        timeout_s: float = JOIN_TIMEOUT_S,
        wait: bool = True,
        on_event: Callable[[Event], object] | None = None,
        on_state: OnState | None = None,
        on_timeout: OnTimeout | None = None,
    ) -> None:
        self.name = name
        self._vehicle, self._timeout_s = vehicle, timeout_s if wait else None
        self._on_event, self._on_state, self._on_timeout = on_event, on_state, on_timeout
        self._opened: LiveNode | None = None
        self._cyclics: list[Cyclic] = []
        self._sends = count(1)

    async def __aenter__(self) -> Self:
        loop = asyncio.get_running_loop()

        def soon(callback: Callable[..., object] | None, *arguments: object) -> None:
            if callback:
                with suppress(RuntimeError):  # the event loop has closed
                    loop.call_soon_threadsafe(callback, *arguments)

        self._arrived = asyncio.Event()
        self._messages: Mailbox[Message] = Mailbox(_QUEUED_MESSAGES, partial(soon, self._arrived.set))
        self._events: Mailbox[Event] = Mailbox(_QUEUED_EVENTS, partial(soon, self._dispatch_events))
        self._listener = listener = Listener(self._deliver, self._events.put if self._on_event else _discard)
        self._watch = Watch(
            None, partial(soon, self._on_state), partial(soon, self._on_timeout), listener.report
        )
        opening = loop.run_in_executor(None, share_node, self._vehicle, self.name, listener, self._timeout_s)
        try:
            self._opened = live = await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(
                lambda done: None if done.exception() else leave_node(done.result(), listener)
            )
            raise
        live.loop.ended.add_done_callback(lambda _: soon(self._arrived.set))
        if self._on_event or self._on_state or self._on_timeout:
            live.loop.call(partial(self._watch.start, live.station, live.loop.timers))
        return self

    async def __aexit__(self, *_: object) -> None:
        live, self._opened = self._live, None
        for cyclic in self._cyclics:
            cyclic.stop()
        live.loop.call(self._watch.stop)
        self._arrived.set()
        await asyncio.to_thread(leave_node, live, self._listener)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        if self._messages:
            await asyncio.sleep(0)  # a reader that is always behind must not starve other tasks
        if self._opened and self._opened.loop.is_forked:
            self._opened.loop.check()
        while not (taken := self._messages.take(1)):
            if self._opened is None:
                raise StopAsyncIteration
            self._opened.loop.check()
            self._arrived.clear()
            await self._arrived.wait()
        return taken[0]

    async def receive(self) -> Message:
        """The next message that a DBC defines."""
        try:
            return await anext(self)
        except StopAsyncIteration:
            raise SecocError("the node is closed") from None

    async def send(self, name: str, content: Content, *, bus: str | None = None) -> None:
        """Send bytes as they are, or signals by name. Those left out are raw 0, and E2E is filled in.

        It returns once the interface has taken every frame, and raises SecocError if that will not happen.
        """
        live, message = self._live, self._live.role.message(name, bus)
        frame = message.id, _encode(message, content), message.flags
        built = message if isinstance(content, Mapping) else None
        is_usual = not (message.as_member or (built and built.e2e))
        begun = live.express[message.bus].send(*frame, 0.0) if is_usual else None
        if begun is SENT:
            if next(self._sends) % _SENDS_A_TURN == 0:
                await asyncio.sleep(0)  # nor must a sender that never waits
            return None
        deadline = time.monotonic() + _SEND_PATIENCE_S
        while True:
            try:
                return await asyncio.wrap_future(
                    begun or live.hand_over(message.bus, frame, member=message.as_member, built=built)
                )
            except SendError as error:
                if error.reason != "queue_full" or time.monotonic() > deadline:
                    raise
            begun = None
            await asyncio.sleep(0.002)

    def send_cyclic(
        self, name: str, content: Content, *, period_s: float | None = None, bus: str | None = None
    ) -> Cyclic:
        """Start sending, by default at the message's cycle time. A failure costs only that slot."""
        self._live.loop.check()
        message = self._live.role.message(name, bus)
        period_s = (message.cycle_ms or 0) / 1000 if period_s is None else period_s
        if not period_s >= 1e-4:
            raise InputError(f"{message.name} needs a period_s of 0.0001 or more, or a cycle time")
        if isinstance(message, Secured) and message not in self._live.role.sends:
            raise not_its_sender(message, self.name)
        self._cyclics = [cyclic for cyclic in self._cyclics if cyclic._running]
        self._cyclics.append(Cyclic(self._live, message, content, period_s))
        return self._cyclics[-1]

    def message_state(self, name: str, *, bus: str | None = None) -> MessageState:
        """Of a secured message that it receives: never, ok, failing or timed_out. See docs/failures.md."""
        return self._live.state_of(name, bus)

    async def sleep(self) -> None:
        """Send no key or time frames until `wake`, or until the program sends a secured message."""
        await asyncio.wrap_future(self._live.loop.call(self._live.sleep))

    async def wake(self) -> None:
        """Stay in step, and keep the buses' time running, until `sleep`."""
        await asyncio.wrap_future(self._live.loop.call(self._live.wake))

    async def status(self) -> ProgramStatus:
        """Counters by message and reason, and the state of keys and buses. See docs/python.md."""
        status = await asyncio.wrap_future(self._live.loop.call(self._live.status))
        return {**status, "unread_dropped": self._messages.dropped}

    @property
    def _live(self) -> LiveNode:
        if self._opened is None:
            raise SecocError("the node is not open; use it in `async with`")
        return self._opened

    def _deliver(
        self,
        bus: str,
        message: Planned | None,
        can_id: int,
        data: bytes,
        flags: int,
        status: Any,
        arrived: float,
    ) -> None:
        self._watch.note_plain(message, data, arrived)
        if message and not message.container:
            number, extended, timestamp = (
                can_id & ID_MASK,
                bool(can_id & EXTENDED),
                clock.wall_time_of(arrived),
            )
            self._messages.put(Message(message.name, bus, number, extended, data, status, timestamp, message))

    def _dispatch_events(self) -> None:
        for event in self._events.take(_QUEUED_EVENTS):
            if self._on_event:
                asyncio.get_running_loop().call_soon(self._on_event, event)


def _encode(message: Planned, content: Content) -> bytes:
    if isinstance(content, Mapping):
        return message.encode(content)
    try:
        return bytes(memoryview(content))
    except TypeError:
        raise InputError(f"give signals in a dict, or bytes, not a {type(content).__name__}") from None


def _discard(event: Event) -> None:
    pass
