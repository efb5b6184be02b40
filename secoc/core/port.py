"""Where a state machine meets one bus. Drivers, log tools and the simulator all plug in here."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from dbc.frames import EXTENDED, ID_MASK, frame_text, j1939_pgn, worst_case_bits
from dbc.message import Message
from dbc.model import Bus
from keymgmt.events import Event, Report

Frame = tuple[int, bytes, int]  # id, data, flags
Handler = Callable[[int, bytes, int, float], object]  # id, data, flags, now
Transmit = Callable[[int, bytes, int], str | None]  # id, data, flags; the reason, if it is dropped at once
Verdict = Literal["verified", "unverified", "unsecured"]
# A container's PDU that has no MAC of its own, or the container with only the PDUs that a program may use;
# its data, flags and verdict; and when it arrived
OnUnpacked = Callable[[Message, bytes, int, Verdict, float], None]


def ignore(can_id: int, data: bytes, flags: int, now: float) -> None:
    pass


def each(handlers: Sequence[Handler]) -> Handler:
    """One handler that calls them all."""
    handlers = [handler for handler in handlers if handler is not ignore]
    if len(handlers) < 2:
        return handlers[0] if handlers else ignore

    def call_each(can_id: int, data: bytes, flags: int, now: float) -> None:
        for handler in handlers:
            handler(can_id, data, flags, now)

    return call_each


class Departures:
    """Tells when a frame has left the driver's own queue too. This one takes it to leave at once."""

    def expect(self, can_id: int) -> None:
        """Call it before the frame is sent."""

    def pending(self, can_id: int) -> bool:
        return False


class Port:
    """A driver gives each frame to `receive`.

    `backlog` says how many frames of an id still wait to go out. Without it the bus takes no time.
    A driver that knows how long the frame in hand has waited to be read keeps that in `lag_s`.
    """

    def __init__(
        self, bus: Bus, transmit: Transmit, report: Report, backlog: Callable[[int], int] | None = None
    ) -> None:
        self.bus, self.transmit, self.backlog = bus, transmit, backlog
        self.fd_flags = bus.fd_flags
        self.hears_itself = False
        self.lag_s = 0.0
        self.count_frames: Callable[[], int] | None = None  # that a driver has received or sent so far
        self.on_gap: Callable[[float], None] = lambda now: None  # a driver calls it when frames were missed
        self.departures = Departures()
        self.handlers: dict[int, Handler] = {}
        self.fallback: Handler = ignore  # for the ids that security has no use for
        self.on_unpacked: OnUnpacked = lambda *_: None
        self.by_pgn: dict[int, Handler] = {}  # J1939: these come before taps and the fallback
        self.rejected: Counter[str] = Counter()  # sync and key traffic
        self.listeners: dict[int, Handler] = {}
        self.lent: Mapping[int, Handler] = {}
        self._taps: Mapping[int, Handler] = {}
        self._to_bus, self.report = transmit, report

    def listen(self, can_id: int, handler: Handler) -> None:
        """Take an id for the station, in place of any earlier listener."""
        self.listeners[can_id] = handler
        handler = self.lent.get(can_id, handler)
        self.handlers[can_id] = each([self._taps[can_id], handler]) if can_id in self._taps else handler

    def lend(self, handlers: Mapping[int, Handler]) -> None:
        """These come before any listener, in place of those that were lent earlier."""
        returned, self.lent = self.lent, handlers
        for can_id in (*returned, *handlers):
            self.listen(can_id, self.listeners.get(can_id, ignore))

    def forget(self, can_id: int) -> None:
        """Give an id back to plain traffic. A router must then `tap` again."""
        del self.listeners[can_id], self.handlers[can_id]

    def tap(
        self,
        taps: Mapping[int, Handler],
        fallback: Handler,
        on_sent: Callable[[int, bytes, int], None] | None,
    ) -> None:
        """Show frames to a router as well, in place of any earlier taps. `on_sent` is shown our own."""
        self._taps, self.fallback = taps, fallback
        self.handlers.clear()
        self.handlers |= {**self.listeners, **self.lent}
        for can_id, handler in taps.items():
            if can_id in self.listeners or not self.guard_of(can_id):
                self.handlers[can_id] = each([handler, self.handlers.get(can_id, fallback)])

        def transmit_and_show(can_id: int, data: bytes, flags: int) -> str | None:
            assert on_sent
            dropped = self._to_bus(can_id, data, flags)
            on_sent(can_id, data, flags)
            return dropped

        self.transmit = transmit_and_show if on_sent else self._to_bus

    def handler(self, can_id: int) -> Handler:
        handler = self.handlers.get(can_id) or self.handlers.get(self.bus.listed(can_id))
        return handler or self.guard_of(can_id) or self.fallback

    def pass_on(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        """A frame that a handler in `by_pgn` has let through."""
        self._taps.get(self.bus.listed(can_id), ignore)(can_id, data, flags, now)
        self.fallback(can_id, data, flags, now)

    def guard_of(self, can_id: int) -> Handler | None:
        return self.by_pgn.get(j1939_pgn(can_id)) if self.by_pgn and (can_id & ~ID_MASK) == EXTENDED else None

    def receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        self.handler(can_id)(can_id, data, flags, now)

    def replay(self, handler: Handler, frame: Frame, arrived: float, now: float) -> None:
        """Give a handler a frame that has been held since it arrived."""
        lag_s, self.lag_s = self.lag_s, now - arrived
        try:
            handler(*frame, now)
        finally:
            self.lag_s = lag_s

    def take_up(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        """A frame that this node has sent, for the routes that go on from this bus."""
        self.hears_itself = True
        try:
            self.receive(can_id, data, flags, now)
        finally:
            self.hears_itself = False

    def flags_for(self, length: int) -> int:
        return self.fd_flags if length > 8 else 0

    def full_frame_s(self, can_id: int) -> float:
        bits = worst_case_bits(can_id, 64 if self.bus.fd else 8, self.bus.fd)
        return bits.seconds(self.bus.bitrate, self.bus.data_bitrate if self.bus.brs else None)

    def reject(self, what: str, reason: str, frame: Frame | None = None) -> None:
        self.rejected[what] += 1
        self.report(
            Event(f"{what}_rejected", bus=self.bus.name, reason=reason, frame=frame and frame_text(*frame))
        )
