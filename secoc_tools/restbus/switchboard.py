"""Let many stations share one link to a bus."""

from collections import deque
from collections.abc import Callable

from dbc.model import Bus
from keymgmt.events import Report
from secoc.core.port import Frame, Handler, Port, ignore
from secoc.runtime.attachment import Attachment
from secoc.runtime.loop import Loop
from secoc.runtime.outbox import Outbox

_QUEUED_FRAMES = 4096
_LOCAL_FRAMES = 16_384


class Switchboard:
    """Its stations hear every frame of the bus. Of each other they hear only what they must answer or follow.

    `on_heard` is shown the frames of the bus first, and `on_sent` its own. While it `is_muted`, those that
    are not `forced` go nowhere. With no `link`, the bus exists only in here.
    """

    def __init__(self, loop: Loop, bus: Bus, report: Report, *, link: bool) -> None:
        self.bus, self.is_muted = bus, True
        self.on_heard: list[Handler] = []
        self.on_sent: list[Handler] = []
        self._loop, self._report = loop, report
        self._ports: list[Port] = []
        self._data_ids = {
            can_id
            for message in bus.messages.values()
            if not getattr(message, "segmented", False)
            for can_id in message.frame_ids
        }
        self._local: deque[tuple[Port, Frame]] = deque(maxlen=_LOCAL_FRAMES)
        self._timer = loop.timers.timer(self._switch)
        self._attachment = None
        if link:
            self._attachment = Attachment(loop, bus, Outbox(bus, _QUEUED_FRAMES), report, patient=False)
            self._attachment.port.fallback = self._hear
            self._attachment.port.on_gap = self._miss_frames

    def new_port(self, *, always: bool = False) -> Port:
        """One that sends `always` is never muted."""

        def transmit(can_id: int, data: bytes, flags: int) -> str | None:
            if self.is_muted and not always:
                return None
            if can_id not in self._data_ids:
                self._local.append((port, (can_id, data, flags)))
                self._timer.set(self._loop.timers.clock())
            return self.forced(can_id, data, flags)

        backlog: Callable[[int], int] | None = self._attachment.outbox.backlog if self._attachment else None
        port = Port(self.bus, transmit, self._report, backlog)
        self._ports.append(port)
        return port

    def forced(self, can_id: int, data: bytes, flags: int) -> str | None:
        """Send a frame to the bus alone."""
        for handler in self.on_sent:
            handler(can_id, data, flags, self._loop.timers.clock())
        return self._attachment.port.transmit(can_id, data, flags) if self._attachment else None

    def close(self) -> None:
        if self._attachment:
            self._attachment.close()

    def _hear(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        assert self._attachment
        for handler in self.on_heard:
            handler(can_id, data, flags, now)
        for port in self._ports:
            if (handler := port.handler(can_id)) is not ignore:
                port.replay(handler, (can_id, data, flags), now - self._attachment.port.lag_s, now)

    def _switch(self, now: float) -> None:
        for _ in range(len(self._local)):
            sender, frame = self._local.popleft()
            for port in self._ports:
                if port is not sender:
                    port.receive(*frame, now)

    def _miss_frames(self, now: float) -> None:
        for port in self._ports:
            port.on_gap(now)
