"""The state of one bus's controller, from its error frames and from asking its driver."""

import math
from collections.abc import Callable

from dbc.model import Bus
from keymgmt.events import Event, Report
from secoc.links.link import Reading, State

# linux/can/error.h: the classes in an error frame's id, and the controller's bits in its second byte
_CONTROLLER, _BUS_OFF, _RESTARTED = 0x04, 0x40, 0x100
_OVERRUN, _WARNING, _PASSIVE, _ACTIVE = 0x01, 0x0C, 0x30, 0x40

_LOSS_MATTERS_S = 30.0
_EVENTS = {"active": "bus_active", "passive": "error_passive", "bus_off": "bus_off"}
_TROUBLES = {
    "active": "",
    "passive": "the controller is error-passive; check the bit rate, the wiring and the termination",
    "bus_off": "the controller is off the bus; check the bit rate, the wiring and the termination",
}
_NO_ACK = (
    "frames do not leave, so no other node acknowledges them; "
    "check that one is powered and connected, at the same bit rate"
)
OVERRUN = "the controller's receive buffer has overrun; give its interrupt a CPU that answers sooner"


class Health:
    """`on_gap` is called when frames have been missed."""

    def __init__(self, bus: Bus, report: Report, on_gap: Callable[[], None]) -> None:
        self._bus, self._report, self._on_gap = bus, report, on_gap
        self.state: State = "active"
        self.no_ack = False
        self.error_frames = 0
        self.state_frames = 0  # the error frames that named a state
        self._reading: Reading | None = None
        self._loss, self._lost_at = "", -math.inf

    @property
    def asks_driver(self) -> bool:
        """Where there is no driver to ask, any frame shows that a controller is back on the bus."""
        return self._reading is not None

    def start_over(self, reading: Reading | None) -> None:
        """On a link that has just been opened."""
        self.state, self.no_ack, self._reading = "active", False, None
        if reading:
            self.take_reading(reading)

    def take_reading(self, reading: Reading) -> None:
        before, self._reading = self._reading, reading
        self.enter(reading.state)
        unmoved = before is not None and before.waiting and before.sent_frames == reading.sent_frames
        no_ack = unmoved and reading.waiting
        if no_ack and not self.no_ack:
            self._report(Event("no_ack", _NO_ACK, bus=self._bus.name))
        elif self.no_ack and not no_ack and self.state == "active":
            self._report(Event("bus_active", "frames leave again", bus=self._bus.name))
        self.no_ack = no_ack

    def take_error_frame(self, can_id: int, data: bytes) -> bool:
        """Returns whether it tells of an overrun, which is no error on the bus."""
        controller = data[1] if can_id & _CONTROLLER and len(data) > 1 else 0
        if state := _state_in(can_id, controller):
            self.state_frames += 1
            self.enter(state)
        self.error_frames += controller != _OVERRUN
        return bool(controller & _OVERRUN)

    def enter(self, state: State) -> None:
        if state != self.state:
            was_off, self.state = self.state == "bus_off", state
            self._report(Event(_EVENTS[state], _TROUBLES[state], bus=self._bus.name))
            if was_off:
                self._on_gap()

    def note_loss(self, text: str, now: float) -> None:
        self._loss, self._lost_at = text, now
        self._report(Event("overflow", text, bus=self._bus.name))
        self._on_gap()

    def trouble(self, now: float) -> str:
        """What would keep a node on this bus from joining, or an empty string."""
        if self._reading and differs(self._reading.bitrate, self._bus.bitrate):
            return f"it runs at {self._reading.bitrate} bit/s, and the vehicle has {self._bus.bitrate}"
        if self.no_ack:
            return _NO_ACK
        return _TROUBLES[self.state] or (self._loss if now < self._lost_at + _LOSS_MATTERS_S else "")


def _state_in(can_id: int, controller: int) -> State | None:
    if can_id & _BUS_OFF:
        return "bus_off"
    if controller & _PASSIVE:
        return "passive"
    return "active" if can_id & _RESTARTED or controller & (_ACTIVE | _WARNING) else None


def differs(actual_rate: int, wanted_rate: int) -> bool:
    """A controller's clock seldom divides exactly, and nodes tolerate half a percent."""
    return actual_rate != 0 and not math.isclose(actual_rate, wanted_rate, rel_tol=0.005)
