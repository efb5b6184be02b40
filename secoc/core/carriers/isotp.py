"""`isotp`: the PDU in ISO-TP segments."""

from secoc.core.carriers.ends import Sender, VerifyingReceiver
from secoc.core.carriers.segments import Reassembler, Segmenter
from secoc.core.freshness import SendError
from secoc.core.port import Port
from secoc.core.timers import Timers
from secoc.core.verifier import Verified

_QUEUED_PDUS = 16


class SegmentedSender(Sender):
    def _attach(self, timers: Timers) -> None:
        flow_control_id = self.message.flow_control_id
        self._error: SendError | None = None
        self._segmenter = Segmenter(
            self._port,
            timers,
            self.message.id,
            _QUEUED_PDUS,
            self._aborted,
            flow=flow_control_id is not None,
            pacing=self.message.pacing,
            fd_flags=self.message.fd_flags,
        )
        if flow_control_id is not None:
            self._port.listen(flow_control_id, self._segmenter.flow_control)

    @property
    def busy(self) -> bool:
        return self._segmenter.busy

    def carry_now(self, can_id: int, payload: bytes, flags: int, now: float) -> str | None:
        idle, self._error = not self.busy, None
        if not self._segmenter.send(can_id, lambda: self._pdu(payload, can_id), now):
            raise self._refusal("queue_full", "earlier transfers are still under way; send less often")
        if idle and self._error:
            raise self._error
        dropped = self._segmenter.dropped if idle else None
        return dropped and self._dropped(dropped)

    def _pdu(self, payload: bytes, can_id: int) -> bytes | None:
        try:
            return self.codec.header(payload) + b"".join(self._seal(payload, can_id))
        except SendError as error:
            self._error = error
            return None

    def _aborted(self) -> None:
        self._refusal("no_flow_control", "the receiver did not take the transfer; is it running?")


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
        verdict = self.verifier.verify(*parts, can_id)
        if not isinstance(verdict, Verified):
            return self.verifier.give_up(verdict, *parts, now, can_id, (can_id, data, flags))
        flags = self.message.fd_flags if len(verdict) > 8 else self.message.flags
        self.deliver(self.message, verdict, can_id, verdict, flags, now)


class SegmentListener(SegmentedReceiver):
    answers = False
