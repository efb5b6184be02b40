"""Where a state machine meets one bus. Drivers, log tools and the simulator all plug in here."""

from collections import Counter
from collections.abc import Callable

from dbc.frames import FD_FLAGS, worst_case_bits
from dbc.model import Bus
from keymgmt.events import Event, Report

Handler = Callable[[int, bytes, int, float], None]  # id, data, flags, now
Transmit = Callable[[int, bytes, int], None]  # id, data, flags


def ignore(can_id: int, data: bytes, flags: int, now: float) -> None:
    pass


class Port:
    """A driver gives each frame to `handlers.get(id, fallback)`.

    `backlog` says how many frames of an id still wait to go out. Without it the bus takes no time.
    """

    def __init__(
        self, bus: Bus, transmit: Transmit, report: Report, backlog: Callable[[int], int] | None = None
    ) -> None:
        self.bus, self.transmit, self.backlog = bus, transmit, backlog
        self.handlers: dict[int, Handler] = {}
        self.fallback: Handler = ignore
        self.rejected: Counter[str] = Counter()  # sync and key traffic
        self._report = report

    def receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        self.handlers.get(can_id, self.fallback)(can_id, data, flags, now)

    def flags_for(self, length: int) -> int:
        return FD_FLAGS if length > 8 else 0

    def full_frame_s(self, can_id: int) -> float:
        bits = worst_case_bits(can_id, 64 if self.bus.fd else 8, self.bus.fd)
        return bits.seconds(self.bus.bitrate, self.bus.data_bitrate)

    def reject(self, what: str, reason: str) -> None:
        self.rejected[what] += 1
        self._report(Event(f"{what}_rejected", bus=self.bus.name, reason=reason))
