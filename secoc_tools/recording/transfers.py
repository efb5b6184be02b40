"""J1939 transfers in a log. Each is known whole at its first frame, and can be retold with another PDU."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dbc import transport
from dbc.frames import J1939_EVERYONE, j1939_pgn
from dbc.transport import Control
from secoc_tools.recording.formats.records import LogSource, Record
from secoc_tools.recording.logs import LogReader

Frame = tuple[int, bytes]
Line = tuple[str, int, int]  # channel, source, destination

_HELD_RECORDS = 200_000
_MAX_FRAMES = 2000  # of one transfer, with its repeats


@dataclass(eq=False)
class LoggedTransfer:
    can_id: int  # as its PGN would have it in a single frame
    control: Control | None  # None: a payload that came in one frame, or on one line
    frames: list[Frame]
    heard_at: float
    packets: dict[int, bytes] = field(default_factory=dict)
    over: bool = False
    at_the_end: bool = False  # of the log
    retold: deque[list[Frame]] = field(default_factory=deque)

    @property
    def pdu(self) -> bytes | None:
        """None if packets are missing."""
        if self.control is None:
            return self.frames[0][1]
        if len(self.packets) < self.control.packets:
            return None
        return b"".join(self.packets.values())[: self.control.size]

    def retell(self, pdu: bytes | None) -> None:
        """Fill `retold` with what stands in each frame's place. With None, nothing does."""
        self.retold = deque([] for _ in self.frames)
        if pdu is not None and len(pdu) < transport.MIN_BYTES:
            self.retold[0] = [(self.can_id, pdu)]
        elif pdu is not None and self.control is None:
            self.retold[0] = self._whole_conversation(pdu)
        elif pdu is not None:
            self.retold = deque(self._with_pdu(frame, pdu) for frame in self.frames)
            last = max(
                n for n, (can_id, _) in enumerate(self.frames) if j1939_pgn(can_id) == transport.DATA_PGN
            )
            self.retold[last] += self._packets_from(len(self.packets) + 1, pdu)

    @property
    def _ends(self) -> tuple[int, int]:
        return transport.ends_of(self.frames[0][0])

    def _with_pdu(self, frame: Frame, pdu: bytes) -> list[Frame]:
        (can_id, data), packets = frame, transport.packets_for(len(pdu))
        if j1939_pgn(can_id) == transport.DATA_PGN:
            return [(can_id, transport.packet(pdu, data[0]))] if data[0] <= packets else []
        control = Control.read(data)
        assert control
        if control.kind == transport.CTS and control.asked:
            count = min(len(control.asked), packets + 1 - control.asked.start)
            return (
                [(can_id, Control.asking(control.pgn, count, control.asked.start).data)] if count > 0 else []
            )
        if control.kind in (transport.CTS, transport.ABORT):
            return [frame]
        return [(can_id, control._replace(size=len(pdu), packets=packets).data)]

    def _packets_from(self, first: int, pdu: bytes) -> list[Frame]:
        source, destination = self._ends
        data_id, frames = transport.frame_id(transport.DATA_PGN, source, destination), []
        window = (self.control and self.control.window) or 0xFF
        numbers = range(first, transport.packets_for(len(pdu)) + 1)
        for start in range(0, len(numbers), window):
            block = numbers[start : start + window]
            if destination != J1939_EVERYONE:
                frames.append(self._answer(Control.asking(j1939_pgn(self.can_id), len(block), block[0])))
            frames += [(data_id, transport.packet(pdu, number)) for number in block]
        return frames

    def _whole_conversation(self, pdu: bytes) -> list[Frame]:
        pgn, to_everyone = j1939_pgn(self.can_id), self._ends[1] == J1939_EVERYONE
        opening = Control.about(transport.BAM if to_everyone else transport.RTS, pgn, len(pdu))
        frames = [
            (transport.frame_id(transport.CONTROL_PGN, *self._ends), opening.data),
            *self._packets_from(1, pdu),
        ]
        return frames if to_everyone else [*frames, self._answer(Control.about(transport.END, pgn, len(pdu)))]

    def _answer(self, control: Control) -> Frame:
        return transport.frame_id(transport.CONTROL_PGN, *reversed(self._ends)), control.data


class TransferReader(LogReader):
    """Gives the same records, and sets `transfer` while it gives a frame of one that is wanted.

    `wanted` is given a channel and an id, and returns that id at its message's priority, or None. With
    `singles`, a wanted PGN in a single frame counts as a transfer, and waits until its line is free.
    """

    def __init__(
        self, path: Path, source: LogSource, wanted: Callable[[str, int], int | None], *, singles: bool
    ) -> None:
        super().__init__(path, source)
        self._wanted, self._singles = wanted, singles
        self._held: deque[tuple[Record, int, LoggedTransfer | None]] = deque()
        self._under_way: dict[Line, tuple[LoggedTransfer, bool]] = {}  # and whether it is wanted
        self._parked: dict[Line, list[tuple[Record, int, LoggedTransfer | None]]] = {}
        self._parked_count = 0
        self._given_at: int | None = None  # the position of the record that is being given

    @property
    def position(self) -> int:
        return super().position if self._given_at is None else self._given_at

    def __iter__(self) -> Iterator[Record]:
        for record in super().__iter__():
            self._take(record)
            yield from self._release()
        for line, (transfer, _) in list(self._under_way.items()):
            transfer.at_the_end = True
            self._close(line)
        yield from self._release()

    def _release(self) -> Iterator[Record]:
        while self._held and ((transfer := self._held[0][2]) is None or transfer.over):
            record, self._given_at, self.transfer = self._held.popleft()
            yield record
        self._given_at = None

    def _take(self, record: Record) -> None:
        time, channel, can_id, data, _, _ = record
        crowded = len(self._held) + self._parked_count > _HELD_RECORDS
        for line, (transfer, _) in list(self._under_way.items()):
            if crowded or abs(time - transfer.heard_at) > transport.TIMEOUT_S:
                self._close(line)
        line = channel, *transport.ends_of(can_id)
        if transport.is_transport(can_id) and len(data) == 8:
            self._take_transport(record, line)
        elif self._singles and self._wanted(channel, can_id) is not None:
            single = record, self.position, LoggedTransfer(can_id, None, [(can_id, data)], time, over=True)
            if line in self._under_way:
                self._parked_count += 1
                self._parked.setdefault(line, []).append(single)
            else:
                self._held.append(single)
        else:
            self._held.append((record, self.position, None))

    def _take_transport(self, record: Record, line: Line) -> None:
        time, channel, can_id, data, _, _ = record
        control = Control.read(data) if j1939_pgn(can_id) == transport.CONTROL_PGN else None
        if control and control.begins:
            self._close(line)
            if control.is_sound and control.pgn >> 18 == 0:
                plain_id = transport.frame_id(control.pgn, *line[1:])
                wanted = self._wanted(channel, plain_id)
                self._under_way[line] = (
                    LoggedTransfer(wanted or plain_id, control, [], time),
                    wanted is not None,
                )
        elif control and (control.kind != transport.ABORT or line not in self._under_way):
            line = channel, line[2], line[1]  # an answer
        transfer, wanted_too = self._under_way.get(line, (None, False))
        if transfer is None or not transfer.control or not _belongs(control, data, transfer.control):
            return self._held.append((record, self.position, None))
        self._held.append((record, self.position, transfer if wanted_too else None))
        transfer.frames.append((can_id, data))
        transfer.heard_at = time
        if control is None and data[0] == len(transfer.packets) + 1:  # as a node takes them
            transfer.packets[data[0]] = data[1:]
        whole = line[2] == J1939_EVERYONE and len(transfer.packets) == transfer.control.packets
        if (
            whole
            or (control and control.kind in (transport.END, transport.ABORT))
            or len(transfer.frames) > _MAX_FRAMES
        ):
            self._close(line)

    def _close(self, line: Line) -> None:
        if line in self._under_way:
            self._under_way.pop(line)[0].over = True
        parked = self._parked.pop(line, [])
        self._parked_count -= len(parked)
        self._held += parked


def _belongs(control: Control | None, data: bytes, opening: Control) -> bool:
    if control is None:
        return 1 <= data[0] <= opening.packets
    known = control.begins or control.kind in (transport.CTS, transport.END, transport.ABORT)
    return known and control.pgn == opening.pgn
