"""ISO-TP transfers through the gateway, each judged by its first frame.

Frames are relayed as they come, so that a tester's time-outs hold as on one bus. Only a first frame or a
single frame can begin a request at an ECU, and each of those is judged. So is every later segment.
"""

from collections.abc import Callable
from typing import NamedTuple

from dbc.frames import FD_FLAGS
from secoc.core.carriers.segments import FLOW_CONTROL
from secoc.core.port import Port
from secoc.core.timers import Timers
from secoc.core.uds import MAX_PDU_BYTES, Code, IsoTpEnd

_SINGLE, _FIRST, _CONSECUTIVE = 0, 1, 2
_LONGEST_SHORT_LENGTH = 0xFFF
_PATIENCE_S = 5.0  # between two frames of a transfer; its ends give up sooner


class Refusal(NamedTuple):
    code: Code
    reason: str  # under which it is counted
    detail: str


class Opening(NamedTuple):
    """What a single frame or a first frame says of its transfer."""

    length: int
    head: bytes  # without any padding

    @property
    def is_whole(self) -> bool:
        return self.length == len(self.head)


Judge = Callable[[Opening, bool, float], Refusal | None]  # a transfer, whether it only begins, and the time


def opening_of(data: bytes) -> Opening | None:
    """None for any other frame, and for one that two stacks might read differently."""
    if len(data) < 2:
        return None
    kind, short = divmod(data[0], 16)
    if kind == _SINGLE and (len(data) > 8) == (short == 0):
        length, rest = (short, data[1:]) if short else (data[1], data[2:])
        return Opening(length, rest[:length]) if 0 < length <= len(rest) else None
    if kind == _FIRST and len(data) >= 8:
        if length := (short << 8) | data[1]:
            return Opening(length, data[2:]) if length > max(len(data) - 2, 7) else None
        length = int.from_bytes(data[2:6])
        return Opening(length, data[6:]) if _LONGEST_SHORT_LENGTH < length <= MAX_PDU_BYTES else None
    return None


def ages(data: bytes) -> bool:
    """A later segment does not. A slow gateway may fall far behind a block, and judges each as it leaves."""
    return not data or data[0] >> 4 != _CONSECUTIVE


def relay(port: Port, can_id: int, data: bytes, flags: int) -> str | None:
    if len(data) > 8 and not port.bus.fd:
        return "unfit"
    drawn = port.bus.message_at(can_id)
    return port.transmit(
        can_id, data, ((flags & FD_FLAGS) or (drawn.flags if drawn else 0)) if port.bus.fd else 0
    )


class Passage:
    """The two ends that the gateway has for one ECU. Each call returns the reason, if the frame stays."""

    def __init__(
        self,
        tester: tuple[Port, int],
        ecu: tuple[Port, int],
        timers: Timers,
        judge: Judge,
        on_refusal: Callable[[bytes, Refusal], None],
    ) -> None:
        """Each bus comes with the id that the gateway sends there."""
        self._requests = _Direction(judge, on_refusal)
        self._answers = _Direction(lambda *_: None, on_refusal)
        self.tester_end = IsoTpEnd(tester[0], timers, tester[1], self._requests.take_whole)
        ecu_end = IsoTpEnd(ecu[0], timers, ecu[1], self._answers.take_whole)
        self._requests.connect(self.tester_end, ecu_end)
        self._answers.connect(ecu_end, self.tester_end)

    def from_tester(self, can_id: int, data: bytes, flags: int, now: float) -> str | None:
        return _take(self._requests, self._answers, data, flags, now)

    def from_ecu(self, can_id: int, data: bytes, flags: int, now: float) -> str | None:
        return _take(self._answers, self._requests, data, flags, now)

    def abandon(self) -> None:
        """Nothing more crosses of the transfers that are under way."""
        self._requests.abandon()
        self._answers.abandon()


class _Direction:
    """It takes a transfer in whole if that is refused and needs an answer, or if its frames are too long."""

    def __init__(self, judge: Judge, on_refusal: Callable[[bytes, Refusal], None]) -> None:
        self._judge, self._on_refusal = judge, on_refusal
        self._opening = Opening(0, b"")
        self._refusal: Refusal | None = None
        self._is_taking = False
        self._bytes_left = self._sequence = 0
        self._until = 0.0

    def connect(self, near: IsoTpEnd, far: IsoTpEnd) -> None:
        self._near, self._far = near, far

    def begin(self, data: bytes, flags: int, now: float) -> str | None:
        self._is_taking, self._bytes_left = False, 0
        if (opening := opening_of(data)) is None:
            return "malformed"
        self._opening = opening
        self._refusal = self._judged(now, begins=True)
        self._near.follow_format(flags)
        if self._refusal or (len(data) > 8 and not self._far.port.bus.fd):
            self._is_taking = True
            return self._take_in(data, flags, now)
        self._far.stop_sending()
        self._bytes_left, self._sequence = opening.length - len(opening.head), 1
        return self._relay(data, flags, now)

    def go_on(self, data: bytes, flags: int, now: float) -> str | None:
        if self._is_taking:
            return self._take_in(data, flags, now)
        is_due = self._is_relaying(now) and data[0] % 16 == self._sequence % 16
        bytes_left, self._bytes_left = self._bytes_left, 0
        if not is_due:
            return "stray"
        if reason := self._stopped(now):
            return reason
        self._bytes_left, self._sequence = bytes_left - (len(data) - 1), self._sequence + 1
        return self._relay(data, flags, now)

    def control_flow(self, data: bytes, flags: int, now: float) -> str | None:
        """It comes from the far end."""
        if self._far.is_sending:
            if reason := self._stopped(now):
                return reason
            self._far.hear(0, data, flags, now)
            return None
        if not self._is_relaying(now):
            return "stray"
        self._until = now + _PATIENCE_S
        return relay(self._near.port, self._near.own_id, data[:8], flags)

    def take_whole(self, pdu: bytes, now: float) -> None:
        self._is_taking, self._opening = False, Opening(len(pdu), pdu)
        if refusal := self._refusal or self._judged(now):
            self._near.send(refusal.code.answer_to(pdu), now)
        else:
            self._far.stop_sending()
            self._far.send(pdu, now)

    def abandon(self) -> None:
        self._bytes_left = 0
        self._far.stop_sending()

    def _stopped(self, now: float) -> str | None:
        """It is judged again as it goes on, or it could be held open into a drive."""
        if refusal := self._judged(now):
            self.abandon()
            self._near.send(refusal.code.answer_to(self._opening.head), now)
        return refusal.reason if refusal else None

    def _judged(self, now: float, *, begins: bool = False) -> Refusal | None:
        if refusal := self._judge(self._opening, begins, now):
            self._on_refusal(self._opening.head, refusal)
        return refusal

    def _take_in(self, data: bytes, flags: int, now: float) -> str | None:
        self._near.hear(0, data, flags, now)
        return self._refusal.reason if self._refusal else None

    def _is_relaying(self, now: float) -> bool:
        return self._bytes_left > 0 and now < self._until

    def _relay(self, data: bytes, flags: int, now: float) -> str | None:
        self._until = now + _PATIENCE_S
        if dropped := relay(self._far.port, self._far.own_id, data, flags):
            self._bytes_left = 0
        return dropped


def _take(own: _Direction, opposite: _Direction, data: bytes, flags: int, now: float) -> str | None:
    kind = data[0] >> 4 if data else None
    if kind == FLOW_CONTROL:
        return opposite.control_flow(data, flags, now)
    return own.go_on(data, flags, now) if kind == _CONSECUTIVE else own.begin(data, flags, now)
