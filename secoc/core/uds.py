"""UDS (ISO 14229) over ISO-TP, as far as a gateway, a key loader and a tester of ECUs need it."""

from collections.abc import Callable
from enum import IntEnum

from dbc.frames import FD_FLAGS
from dbc.pacing import UNPACED
from secoc.core.carriers.segments import FLOW_CONTROL, Reassembler, Segmenter
from secoc.core.parcels import Parcel, ParcelQueue
from secoc.core.port import Port
from secoc.core.timers import Timers

SESSION_CONTROL, READ_BY_IDENTIFIER, AUTHENTICATION, ROUTINE_CONTROL, TESTER_PRESENT = (
    0x10,
    0x22,
    0x29,
    0x31,
    0x3E,
)
NEGATIVE = 0x7F
POSITIVE = 0x40  # added to the service
NO_ANSWER_WANTED = 0x80  # in a sub-function

MAX_PDU_BYTES = 0xFFFF
_QUEUED_PDUS = 4


class Code(IntEnum):
    """Why a request is refused."""

    GENERAL_REJECT = 0x10
    SERVICE_NOT_SUPPORTED = 0x11
    SUB_FUNCTION_NOT_SUPPORTED = 0x12
    WRONG_LENGTH = 0x13
    BUSY = 0x21
    CONDITIONS_NOT_CORRECT = 0x22
    WRONG_SEQUENCE = 0x24
    OUT_OF_RANGE = 0x31
    SECURITY_ACCESS_DENIED = 0x33
    AUTHENTICATION_REQUIRED = 0x34
    TOO_SOON = 0x37
    CERTIFICATE_PERIOD = 0x50
    CERTIFICATE_SIGNATURE = 0x51
    CERTIFICATE_CHAIN = 0x52
    CERTIFICATE_TYPE = 0x53
    CERTIFICATE_FORMAT = 0x54
    CERTIFICATE_CONTENT = 0x55
    CERTIFICATE_SCOPE = 0x56
    CERTIFICATE_BARRED = 0x57
    BAD_PROOF = 0x58
    WAIT = 0x78
    NOT_IN_THIS_SESSION = 0x7F

    def answer_to(self, request: bytes) -> bytes:
        return bytes([NEGATIVE, request[0], self])


class IsoTpEnd:
    """One end of a connection, which sends under `own_id`. Give `hear` the frames of the other end.

    Its frames have 8 bytes, which suits every peer, and are classic or FD as the latest that it has heard.
    """

    def __init__(
        self, port: Port, timers: Timers, own_id: int, on_pdu: Callable[[bytes, float], object]
    ) -> None:
        self.port, self.own_id, self._on_pdu = port, own_id, on_pdu
        queue = ParcelQueue(_QUEUED_PDUS, perishable=False)
        self._outgoing = Segmenter(port, timers, own_id, queue, flow=True, pacing=UNPACED, short_frames=True)
        self._incoming = Reassembler(
            port, timers, lambda: None, answer_id=own_id, pacing=UNPACED, max_bytes=MAX_PDU_BYTES
        )
        drawn = port.bus.message_at(own_id)
        self.drawn_flags = drawn.flags if drawn else 0
        self.follow_format(0)

    @property
    def is_sending(self) -> bool:
        return self._outgoing.busy

    def follow_format(self, flags: int) -> None:
        self._outgoing.flags = self._incoming.flags = (flags & FD_FLAGS) or self.drawn_flags

    def hear(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        if data and data[0] >> 4 == FLOW_CONTROL:
            return self._outgoing.flow_control(can_id, data, flags, now)
        self.follow_format(flags)
        if pdu := self._incoming.feed(data, now):
            self._on_pdu(pdu, now)

    def send(self, pdu: bytes, now: float) -> None:
        """A peer asks again for what does not arrive."""
        self._outgoing.send(Parcel(self.own_id, lambda: pdu, lambda reason: None, now), now)

    def stop_sending(self) -> None:
        if self.is_sending:
            self._outgoing.abort()
