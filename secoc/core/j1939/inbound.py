"""Receive one J1939 transfer of a secured PGN, and answer for it if it is addressed to this node."""

from dbc import transport
from dbc.message import BLOCK_FRAMES
from dbc.transport import Control
from secoc.core.carriers.transport import TransportReceiver
from secoc.core.port import Port


class Transfer:
    """With no `receiver`, it only keeps the packets from the node's program."""

    def __init__(
        self,
        port: Port,
        ends: tuple[int, int],
        control: Control,
        can_id: int,
        receiver: TransportReceiver | None,
        *,
        answers: bool,
        now: float,
    ) -> None:
        self._port, self._control, self._can_id, self._receiver = port, control, can_id, receiver
        self._answer_id = transport.frame_id(transport.CONTROL_PGN, *reversed(ends)) if answers else None
        self._packets: list[bytes] = []
        self._asked_until = 0
        self.until = now + transport.TIMEOUT_S
        if receiver:
            receiver.verifier.pin()
        self._ask()

    def feed(self, data: bytes, now: float) -> bool:
        """Returns whether the transfer is over. A packet out of turn is passed over, as a repeat may be."""
        if len(data) < 8 or data[0] != len(self._packets) + 1:
            return False
        self._packets.append(data[1:8])
        self.until, control = now + transport.TIMEOUT_S, self._control
        if len(self._packets) < control.packets:
            self._ask()
            return False
        self._answer(Control.about(transport.END, control.pgn, control.size))
        if self._receiver:
            self._receiver.take(b"".join(self._packets)[: control.size], self._can_id, now)
        return True

    def spoil(self) -> None:
        if self._receiver:
            self._receiver.verifier.reject("bad_transfer")

    def _ask(self) -> None:
        have = len(self._packets)
        if have == self._asked_until:
            count = min(BLOCK_FRAMES, self._control.window or BLOCK_FRAMES, self._control.packets - have)
            self._asked_until = have + count
            self._answer(Control.asking(self._control.pgn, count, have + 1))

    def _answer(self, control: Control) -> None:
        if self._answer_id is not None:
            self._port.transmit(self._answer_id, control.data, 0)
