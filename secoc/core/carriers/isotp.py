"""`isotp`: the PDU in ISO-TP segments."""

from secoc.core.carriers.ends import VerifyingReceiver
from secoc.core.carriers.segments import Reassembler, Segmenter
from secoc.core.carriers.transfers import QUEUED_PDUS, TransferSender
from secoc.core.parcels import Parcel, ParcelQueue
from secoc.core.port import Port
from secoc.core.timers import Timers
from secoc.core.verifier import Verified


class SegmentedSender(TransferSender):
    def _attach(self, timers: Timers) -> None:
        flow_control_id = self.message.flow_control_id
        self._segmenter = Segmenter(
            self._port,
            timers,
            self.message.id,
            ParcelQueue(QUEUED_PDUS),
            flow=flow_control_id is not None,
            pacing=self.message.pacing,
            fd_flags=self.message.fd_flags,
        )
        if flow_control_id is not None:
            self._port.listen(flow_control_id, self._segmenter.flow_control)

    @property
    def busy(self) -> bool:
        return self._segmenter.busy

    def _queue(self, parcel: Parcel, now: float) -> bool:
        return self._segmenter.send(parcel, now)


class SegmentedReceiver(VerifyingReceiver):
    """`isotp`. Of the receivers, only one that `answers` sends flow control."""

    answers = True

    def _attach(self, port: Port, timers: Timers) -> None:
        self._reassembler = Reassembler(
            port,
            timers,
            lambda: self.verifier.reject("bad_transfer"),
            answer_id=self.message.flow_control_id if self.answers else None,
            pacing=self.message.pacing,
            max_bytes=max(self.message.layout.pdu_bytes, 8),
        )

    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        if Reassembler.starts(data):
            self.verifier.pin()
        pdu = self._reassembler.feed(data, now)
        if pdu is None:
            return
        parts = self._codec.split(pdu, self._codec.trailer_bytes)
        if parts is None:
            return self.verifier.reject("bad_length", (can_id, data, flags))
        arrived = now - self._port.lag_s
        verdict = self.verifier.verify(*parts, can_id, arrived)
        if not isinstance(verdict, Verified):
            return self.verifier.give_up(verdict, *parts, now, can_id, (can_id, data, flags))
        flags = self.message.fd_flags if len(verdict) > 8 else self.message.flags
        self.deliver(self.message, verdict, can_id, verdict, flags, arrived)


class SegmentListener(SegmentedReceiver):
    answers = False
