"""Watch the other ways in which a secured PGN can come: from another address, and in a transfer."""

from collections import Counter
from collections.abc import Mapping

from dbc import transport
from dbc.errors import InputError
from dbc.frames import J1939_EVERYONE, J1939_PRIORITY, j1939_pgn
from dbc.message import Message, Secured
from dbc.transport import Control
from keymgmt.events import Event, Report
from secoc.core.carriers.ends import Receiver
from secoc.core.carriers.transport import TransportReceiver
from secoc.core.freshness import SendError
from secoc.core.j1939.inbound import Transfer
from secoc.core.j1939.outbound import Line
from secoc.core.port import Port
from secoc.core.timers import Timers

_EXTENDED_RTS = 0x14
_PGN_BITS = 0x3FFFF


class Guard:
    """What concerns no secured PGN is passed on. With no `node`, it never answers."""

    def __init__(
        self,
        port: Port,
        timers: Timers,
        receivers: Mapping[Secured, Receiver],
        node: str | None,
        report: Report,
    ) -> None:
        self._port, self._timers, self._receivers, self._report = port, timers, receivers, report
        self._node, self._bus = node, port.bus
        by_pgn = (message for message in port.bus.secured if message.guards_its_pgn)
        strictest_last = sorted(
            by_pgn, key=lambda message: (message.refuses_other_sources, message in receivers)
        )
        self._secured = {j1939_pgn(message.id): message for message in strictest_last}
        self._lines: dict[tuple[int, int], Line] = {}
        self._arriving: dict[tuple[int, int], Transfer] = {}
        self._timer = timers.timer(self._expire)
        self.other_sources: Counter[Secured] = Counter()
        port.by_pgn |= dict.fromkeys(self._secured, self._hear_frame)
        port.by_pgn |= dict.fromkeys(
            (transport.CONTROL_PGN, transport.EXTENDED_CONTROL_PGN), self._hear_control
        )
        port.by_pgn[transport.DATA_PGN] = self._hear_packet

    def line(self, ends: tuple[int, int]) -> Line:
        if ends not in self._lines:
            self._lines[ends] = Line(self._port, self._timers, ends)
        return self._lines[ends]

    def check_own(self, can_id: int, data: bytes, now: float) -> None:
        """A program sends this frame as it is. Raises if that gets round security or spoils a transfer."""
        ends, pgn = transport.ends_of(can_id), j1939_pgn(can_id)
        control = Control.read(data[:8].ljust(8, b"\0"))
        if pgn == transport.DATA_PGN and ends in self._lines:
            self._lines[ends].note_lent_packet(now)
        if pgn == transport.CONTROL_PGN and control and control.begins:
            can_id = transport.frame_id(control.pgn & _PGN_BITS, *ends)
            if isinstance(message := self._bus.message_at(can_id), Secured):
                raise InputError(f"{message.name} is secured; send it whole, as one long frame")
            if self.line(ends).busy:
                raise SendError("queue_full", "a secured transfer from this address is under way")
            self.line(ends).lend(control.packets, now)
        if (secured := self._from_other_source(can_id)) and secured.refuses_other_sources:
            raise InputError(
                f"the PGN of {secured.name} is secured from address {secured.id & 0xFF:#04x} only"
            )

    def _from_other_source(self, can_id: int) -> Secured | None:
        return None if self._bus.message_at(can_id) else self._secured.get(j1939_pgn(can_id))

    def _admits(self, can_id: int) -> bool:
        """Count a secured PGN from an address that the files do not list."""
        message = self._from_other_source(can_id)
        if message is None:
            return True
        self.other_sources[message] += 1
        if not message.refuses_other_sources:
            text = f"unsecured, from address {can_id & 0xFF:#04x}"
            self._report(Event("other_source", text, bus=message.bus, message=message.name))
        elif receiver := self._receivers.get(message):
            receiver.verifier.reject("other_source")
        return not message.refuses_other_sources

    def _hear_frame(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        if self._admits(can_id):
            self._port.pass_on(can_id, data, flags, now)

    def _hear_control(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        control, ends = Control.read(data[:8]), transport.ends_of(can_id)
        if control is None:  # too short, and a stack might read a secured PGN into it
            passes = False
        elif j1939_pgn(can_id) == transport.EXTENDED_CONTROL_PGN:
            passes = control.kind != _EXTENDED_RTS or self._announced(control, ends, now, ours=False)
        elif control.begins:
            if earlier := self._arriving.pop(ends, None):
                earlier.spoil()
            passes = self._announced(control, ends, now, ours=True)
        else:
            passes = self._answered(control, ends, now)
        if passes:
            self._port.pass_on(can_id, data, flags, now)

    def _announced(self, control: Control, ends: tuple[int, int], now: float, *, ours: bool) -> bool:
        """Returns whether the transfer is the program's affair. `ours` is whether we speak its protocol."""
        can_id = transport.frame_id(control.pgn & _PGN_BITS, *ends)
        message = self._bus.message_at(can_id)
        if not isinstance(message, Secured):
            return not (message and message.blocked) and self._admits(can_id)
        receiver = self._receivers.get(message)
        sound = ours and control.is_sound
        taker = receiver if sound and isinstance(receiver, TransportReceiver) else None
        if receiver and not taker:
            receiver.verifier.reject("bad_transfer" if message.by_transport else "wrong_frame_type")
        if sound:
            can_id = (can_id & ~J1939_PRIORITY) | (message.id & J1939_PRIORITY)
            answers = bool(taker) and control.kind == transport.RTS and self._is_ours(ends[1], message)
            self._arriving[ends] = Transfer(
                self._port, ends, control, can_id, taker, answers=answers, now=now
            )
            self._timer.set(now + transport.TIMEOUT_S)
        return False

    def _is_ours(self, address: int, message: Message) -> bool:
        """A lone receiver whose address the files do not give takes any that is nobody else's."""
        if self._node is None or address == J1939_EVERYONE:
            return False
        if self._node in self._bus.addresses:
            return address == self._bus.addresses[self._node]
        return message.receivers == (self._node,) and address not in self._bus.addresses.values()

    def _answered(self, control: Control, ends: tuple[int, int], now: float) -> bool:
        """Returns whether the frame is the program's affair. An abort may come from either end."""
        back = ends[1], ends[0]
        if back in self._lines:
            self._lines[back].hear_answer(control, now)
        ways = (back, ends) if control.kind == transport.ABORT else (back,)
        messages = (self._bus.message_at(transport.frame_id(control.pgn & _PGN_BITS, *way)) for way in ways)
        return not any(isinstance(message, Secured) for message in messages)

    def _hear_packet(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        ends = transport.ends_of(can_id)
        if ends not in self._arriving:
            self._port.pass_on(can_id, data, flags, now)
        elif self._arriving[ends].feed(data, now):
            self._arriving.pop(ends, None)

    def _expire(self, now: float) -> None:
        for ends, transfer in list(self._arriving.items()):
            if now >= transfer.until:
                self._arriving.pop(ends).spoil()
            else:
                self._timer.set(transfer.until)
