"""`inline` and `append`: the whole PDU in one frame."""

from dbc.frames import ERROR_PASSIVE, FD_FLAGS, padded
from secoc.core.carriers.ends import Sender, VerifyingReceiver
from secoc.core.port import Port
from secoc.core.timers import Timers
from secoc.core.verifier import Verified


class FrameSender(Sender):
    def _attach(self, timers: Timers) -> None:
        self._frame_bytes = self.message.length if self.message.carrier == "inline" else 0

    def carry_now(self, can_id: int, payload: bytes, flags: int, now: float) -> str | None:
        payload, trailer = self._seal(payload, can_id)
        pdu = self.codec.header(payload) + payload + trailer
        dropped = self._transmit(can_id, pdu.ljust(self._frame_bytes, b"\0"), flags)
        return dropped and self._dropped(dropped)


class FrameReceiver(VerifyingReceiver):
    def _attach(self, port: Port, timers: Timers) -> None:
        self._inline = self.message.carrier == "inline"
        self._frame_bytes = self.message.length if self._inline else 0
        self._kept_flags = FD_FLAGS | ERROR_PASSIVE if self._inline or self.message.fd else 0

    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        parts = self._codec.split(data, self._codec.trailer_bytes, self._frame_bytes)
        if parts is None:
            self._refuse_length(can_id, data, flags, now)
            return
        payload, trailer = parts
        verdict = self.verifier.verify(payload, trailer, can_id)
        if isinstance(verdict, Verified):
            if self._inline:  # programs get the whole frame, but bytes past the trailer are not under the MAC
                data = (self._codec.header(verdict) + verdict + trailer).ljust(self._frame_bytes, b"\0")
            else:
                data = verdict
            self.deliver(self.message, verdict, can_id, data, flags & self._kept_flags, now)
            return
        self.verifier.give_up(verdict, payload, trailer, now, can_id, (can_id, data, flags))
        if self.verifier.observe:
            whole = self._inline or len(data) == padded(self.message.length)
            self._deliver_unverified(can_id, data if whole else payload, flags & self._kept_flags, now)

    def _refuse_length(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        plain_bytes = padded(self.message.length)
        self.verifier.reject(
            "no_trailer" if len(data) == plain_bytes else "bad_length", (can_id, data, flags)
        )
        if self.verifier.observe and len(data) <= plain_bytes:
            self._deliver_unverified(can_id, data, flags, now)
