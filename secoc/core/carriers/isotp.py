"""`isotp`: the PDU in ISO-TP segments."""

from dbc.frames import FD_FLAGS
from dbc.model import BLOCK_FRAMES
from secoc.core.carriers.ends import Receiver, Sender
from secoc.core.carriers.segments import Reassembler, Segmenter
from secoc.core.freshness import SendError
from secoc.core.port import Port
from secoc.core.timers import Timers

_QUEUED_PDUS = 16


class SegmentedSender(Sender):
    def _attach(self, timers: Timers) -> None:
        flow_control_id = self.message.flow_control_id
        self._error: SendError | None = None
        self._segmenter = Segmenter(
            self._port, timers, self.message.id, _QUEUED_PDUS, self._aborted, flow=flow_control_id is not None
        )
        if flow_control_id is not None:
            self._port.handlers[flow_control_id] = self._segmenter.flow_control

    @property
    def busy(self) -> bool:
        return self._segmenter.busy

    def send(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        payload = self._payload_in(data)
        idle, self._error = not self.busy, None
        if not self._segmenter.send(lambda: self._pdu(payload), now):
            raise self._refusal("queue_full", "earlier transfers are still under way; send less often")
        if idle and self._error:
            raise self._error

    def _pdu(self, payload: bytes) -> bytes | None:
        try:
            return self.codec.header(payload) + b"".join(self._seal(payload))
        except SendError as error:
            self._error = error
            return None

    def _aborted(self) -> None:
        self._refusal("no_flow_control", "the receiver did not take the transfer; is it running?")


class SegmentedReceiver(Receiver):
    """`isotp`. Of the receivers, only one that `answers` sends flow control."""

    answers = True

    def _attach(self, port: Port, timers: Timers) -> None:
        self._reassembler = Reassembler(
            port,
            timers,
            self.message.flow_control_id if self.answers else None,
            BLOCK_FRAMES,
            max(self.message.layout.pdu_bytes, 8),
            lambda: self.verifier.reject("bad_transfer"),
        )

    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        if Reassembler.starts(data):
            self.verifier.pin()
        pdu = self._reassembler.feed(data, now)
        if pdu is None:
            return
        parts = self._codec.split(pdu, self._codec.trailer_bytes)
        if parts is None:
            return self.verifier.reject("bad_length")
        clear = self.verifier.verify(*parts)
        if clear is None:
            return self.verifier.reject(self.verifier.diagnose(*parts, now))
        self.on_verified(can_id, clear, FD_FLAGS if len(clear) > 8 else self.message.flags, now)


class SegmentListener(SegmentedReceiver):
    answers = False
