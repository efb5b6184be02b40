"""A plain PGN may outgrow its frame, as DM1 does with a second fault. It then comes in a J1939 transfer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from dbc import transport
from dbc.frames import J1939_EVERYONE, j1939_pgn
from dbc.transport import Control
from secoc.core.port import Handler, Port

_PGN_BITS = 0x3FFFF

Ends = tuple[int, int]  # the source and the destination


class Wish(NamedTuple):
    """What one route wants of a transfer."""

    far_id: int | None  # as which it is relayed; None if `take` is to get its payload
    admit: Callable[[int, bytes, int, float], bool]  # sends the announcement, and counts it
    take: Handler
    refuse: Callable[[str], None]  # counts it as dropped


@dataclass
class _Passing:
    control: Control
    can_id: int  # which the PGN would have in a frame
    until: float
    takers: list[Wish]
    far_pgn: int = 0
    far_ends: Ends | None = None  # if it is relayed
    packets: list[bytes] = field(default_factory=list)


class TransferRelay:
    """From one bus to another. `wishes` is asked with the id that the PGN would have in a frame."""

    def __init__(self, near: Port, far: Port, wishes: Callable[[int], list[Wish]]) -> None:
        self._near, self._far, self._wishes = near, far, wishes
        self._passing: dict[Ends, _Passing] = {}

    def hear(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        ends, control = transport.ends_of(can_id), Control.read(data)
        is_control = j1939_pgn(can_id) == transport.CONTROL_PGN
        if is_control and control and control.begins:
            self._end(ends)
            if control.is_sound:
                self._begin(can_id, control, ends, now)
        elif passing := self._open(ends, now):
            if not is_control and len(data) == 8:
                self._take_packet(can_id, data, ends, passing, now)
            elif is_control and control and control.kind == transport.ABORT:
                if passing.far_ends:
                    self._far.transmit(
                        _between(can_id, passing.far_ends), control._replace(pgn=passing.far_pgn).data, 0
                    )
                self._end(ends)

    def hear_answer(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        """From the far bus: a receiver asks for packets, confirms them, or gives up."""
        control = Control.read(data)
        if not control or control.begins:
            return
        for ends, passing in list(self._passing.items()):
            is_its_answer = passing.far_ends == transport.ends_of(can_id)[::-1]
            if is_its_answer and passing.control.kind == transport.RTS and self._open(ends, now):
                passing.until = now + transport.TIMEOUT_S
                self._near.transmit(
                    _between(can_id, ends[::-1]), control._replace(pgn=passing.control.pgn).data, 0
                )

    def _begin(self, can_id: int, control: Control, ends: Ends, now: float) -> None:
        own_id = transport.frame_id(control.pgn & _PGN_BITS, *ends)
        passing = _Passing(control, own_id, now + transport.TIMEOUT_S, [])
        for wish in self._wishes(own_id):
            if wish.far_id is None and control.kind == transport.BAM:
                passing.takers.append(wish)
            elif wish.far_id is None or passing.far_ends:
                wish.refuse("in_transfer")
            else:
                source, destination = transport.ends_of(wish.far_id)
                is_readdressed = destination != J1939_EVERYONE and control.kind == transport.RTS
                far_pgn, far_ends = (
                    j1939_pgn(wish.far_id),
                    (source, destination if is_readdressed else ends[1]),
                )
                if wish.admit(_between(can_id, far_ends), control._replace(pgn=far_pgn).data, 0, now):
                    passing.far_pgn, passing.far_ends = far_pgn, far_ends
        if passing.takers or passing.far_ends:
            self._passing[ends] = passing

    def _take_packet(self, can_id: int, data: bytes, ends: Ends, passing: _Passing, now: float) -> None:
        passing.until = now + transport.TIMEOUT_S
        if passing.far_ends:
            self._far.transmit(_between(can_id, passing.far_ends), data, 0)
        if passing.control.kind == transport.BAM and data[0] == len(passing.packets) + 1:
            passing.packets.append(data[1:])
            if len(passing.packets) == passing.control.packets:
                del self._passing[ends]
                for wish in passing.takers:
                    wish.take(passing.can_id, b"".join(passing.packets)[: passing.control.size], 0, now)

    def _open(self, ends: Ends, now: float) -> _Passing | None:
        if ends in self._passing and now > self._passing[ends].until:
            self._end(ends)
        return self._passing.get(ends)

    def _end(self, ends: Ends) -> None:
        if passing := self._passing.pop(ends, None):
            for wish in passing.takers:
                wish.refuse("bad_transfer")


def _between(can_id: int, ends: Ends) -> int:
    """A frame of the transport protocol, for other addresses."""
    return (can_id & ~0xFFFF) | (ends[1] << 8) | ends[0]
