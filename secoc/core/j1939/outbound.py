"""Send J1939 transfers from one address to another, one after the other."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from dbc import transport
from dbc.frames import J1939_EVERYONE
from dbc.message import BLOCK_FRAMES
from dbc.timings import SEGMENT_POLL_S
from dbc.transport import Control
from secoc.core.port import Port
from secoc.core.timers import Timers

_QUEUED_PDUS = 16
_MAX_ANSWERS = 2 * 255  # so that forged ones cannot hold a line for ever
_TIMED_OUT = 3  # the reason in an abort


class Outgoing(NamedTuple):
    pgn: int
    make_pdu: Callable[[], bytes | None]  # called when its turn comes, so that its freshness is current
    on_abort: Callable[[], None]


class Line:
    def __init__(self, port: Port, timers: Timers, ends: tuple[int, int]) -> None:
        self._port, self._to_everyone = port, ends[1] == J1939_EVERYONE
        self._control_id = transport.frame_id(transport.CONTROL_PGN, *ends)
        self._data_id = transport.frame_id(transport.DATA_PGN, *ends)
        self._queue: deque[Outgoing] = deque()
        self._current: Outgoing | None = None
        self._pdu, self._answers = b"", 0
        self._due: deque[int] = deque()  # the packets that may go out
        self._next_at = -math.inf  # with packets due, for the next; else when waiting ends
        self._lent_packets = 0  # that are left of a transfer which the program sends itself
        self._timer = timers.timer(self._pump)

    @property
    def busy(self) -> bool:
        return bool(self._current or self._queue)

    def carries(self, pgn: int) -> bool:
        return any(each and each.pgn == pgn for each in (self._current, *self._queue))

    def send(self, outgoing: Outgoing, now: float) -> bool:
        """False if the queue is full."""
        if len(self._queue) >= _QUEUED_PDUS:
            return False
        self._queue.append(outgoing)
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
        if self._to_everyone or self._current is None or control.pgn != self._current.pgn:
            return
        self._answers += 1
        if control.kind == transport.END and not self._due:
            self._current, self._next_at = None, now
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
                self._begin(self._queue.popleft(), now)
            elif not self._due:
                self._port.transmit(self._control_id, Control.aborting(self._current.pgn, _TIMED_OUT).data, 0)
                self._give_up(now)
            elif self._port.backlog and self._port.backlog(self._data_id) + self._port.backlog(
                self._control_id
            ):
                self._next_at = now + SEGMENT_POLL_S
            else:
                self._send_packets(now)
        if self.busy:
            self._timer.set(self._next_at)

    def _begin(self, outgoing: Outgoing, now: float) -> None:
        if not (pdu := outgoing.make_pdu()):
            return
        self._current, self._pdu, self._answers, self._lent_packets = outgoing, pdu, 0, 0
        control = Control.about(transport.BAM if self._to_everyone else transport.RTS, outgoing.pgn, len(pdu))
        self._due = deque(range(1, control.packets + 1) if self._to_everyone else ())
        self._next_at = now + (transport.BAM_GAP_S if self._to_everyone else transport.TIMEOUT_S)
        self._port.transmit(self._control_id, control.data, 0)

    def _send_packets(self, now: float) -> None:
        burst = 1 if self._to_everyone else min(BLOCK_FRAMES, len(self._due))
        numbers = [self._due.popleft() for _ in range(burst)]
        if self._to_everyone:
            self._next_at = now + transport.BAM_GAP_S
            self._current = self._current if self._due else None
        else:
            self._next_at = now + (
                burst * self._port.full_frame_s(self._data_id) if self._due else transport.TIMEOUT_S
            )
        for number in numbers:
            self._port.transmit(self._data_id, transport.packet(self._pdu, number), 0)

    def _give_up(self, now: float) -> None:
        assert self._current
        on_abort, self._current, self._next_at = self._current.on_abort, None, now
        self._due.clear()
        on_abort()
