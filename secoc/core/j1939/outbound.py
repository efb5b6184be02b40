"""Send J1939 transfers from one address to another, one after the other."""

import math
from collections import deque

from dbc import transport
from dbc.frames import J1939_EVERYONE
from dbc.message import BLOCK_FRAMES
from dbc.timings import SEGMENT_POLL_S
from dbc.transport import Control
from secoc.core.carriers.transfers import QUEUED_PDUS
from secoc.core.parcels import Parcel, ParcelQueue
from secoc.core.port import Port
from secoc.core.timers import Timers

_MAX_ANSWERS = 2 * 255  # so that forged ones cannot hold a line for ever
_TIMED_OUT = 3  # the reason in an abort


class Line:
    """The subject of a parcel is its PGN."""

    def __init__(self, port: Port, timers: Timers, ends: tuple[int, int]) -> None:
        self._port, self._to_everyone = port, ends[1] == J1939_EVERYONE
        self._control_id = transport.frame_id(transport.CONTROL_PGN, *ends)
        self._data_id = transport.frame_id(transport.DATA_PGN, *ends)
        self._queue = ParcelQueue(QUEUED_PDUS)
        self._current: Parcel | None = None
        self._dropped: str | None = None  # why the port dropped one of its frames
        self._pdu, self._answers = b"", 0
        self._due: deque[int] = deque()  # the packets that may go out
        self._next_at = -math.inf  # with packets due, for the next; else when waiting ends
        self._lent_packets = 0  # that are left of a transfer which the program sends itself
        self._timer = timers.timer(self._pump)

    @property
    def busy(self) -> bool:
        return bool(self._current or self._queue)

    def carries(self, pgn: int) -> bool:
        return any(each and each.subject == pgn for each in (self._current, *self._queue))

    def send(self, parcel: Parcel, now: float) -> bool:
        """False if the queue is full."""
        if not self._queue.put(parcel):
            return False
        self._pump(now)
        return True

    def lend(self, packets: int, now: float) -> None:
        """The program begins a transfer of its own, and ours wait for that."""
        self._lent_packets, self._next_at = packets, now + transport.TIMEOUT_S

    def note_lent_packet(self, now: float) -> None:
        if self._lent_packets:
            self._lent_packets -= 1
            self._next_at = now + (transport.TIMEOUT_S if self._lent_packets else transport.BAM_GAP_S)
            self._timer.set(self._next_at)

    def hear_answer(self, control: Control, now: float) -> None:
        if self._to_everyone or self._current is None or control.pgn != self._current.subject:
            return
        self._answers += 1
        if control.kind == transport.END and not self._due:
            self._next_at = now
            self._end(None)
        elif control.kind == transport.ABORT or self._answers > _MAX_ANSWERS:
            self._give_up(now)
        elif control.kind == transport.CTS:
            last = transport.packets_for(len(self._pdu))
            self._due = deque(number for number in control.asked if 1 <= number <= last)
            self._next_at = now if self._due else now + transport.TIMEOUT_S  # none: it asks us to wait
        self._pump(now)

    def _pump(self, now: float) -> None:
        while now >= self._next_at and self.busy:
            if self._current is None:
                self._begin(self._queue.take(now), now)
            elif not self._due:
                self._port.transmit(
                    self._control_id, Control.aborting(self._current.subject, _TIMED_OUT).data, 0
                )
                self._give_up(now)
            elif self._port.backlog and self._port.backlog(self._data_id) + self._port.backlog(
                self._control_id
            ):
                self._next_at = now + SEGMENT_POLL_S
            else:
                self._send_packets(now)
        if self.busy:
            self._timer.set(self._next_at)

    def _begin(self, parcel: Parcel, now: float) -> None:
        if not (pdu := parcel.make_pdu()):
            return
        self._current, self._pdu, self._answers, self._lent_packets = parcel, pdu, 0, 0
        control = Control.about(
            transport.BAM if self._to_everyone else transport.RTS, parcel.subject, len(pdu)
        )
        self._due = deque(range(1, control.packets + 1) if self._to_everyone else ())
        self._next_at = now + (transport.BAM_GAP_S if self._to_everyone else transport.TIMEOUT_S)
        self._dropped = self._port.transmit(self._control_id, control.data, 0)

    def _send_packets(self, now: float) -> None:
        burst = 1 if self._to_everyone else min(BLOCK_FRAMES, len(self._due))
        numbers = [self._due.popleft() for _ in range(burst)]
        if self._to_everyone:
            self._next_at = now + transport.BAM_GAP_S
        else:
            self._next_at = now + (
                burst * self._port.full_frame_s(self._data_id) if self._due else transport.TIMEOUT_S
            )
        for number in numbers:
            dropped = self._port.transmit(self._data_id, transport.packet(self._pdu, number), 0)
            self._dropped = self._dropped or dropped
        if self._to_everyone and not self._due:
            self._end(self._dropped)

    def _give_up(self, now: float) -> None:
        self._next_at = now
        self._due.clear()
        self._end("no_flow_control")
        self._queue.drop_superseded(now)

    def _end(self, reason: str | None) -> None:
        parcel, self._current = self._current, None
        assert parcel
        parcel.on_end(reason)
