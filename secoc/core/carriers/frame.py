"""`inline` and `append`: the whole PDU in one frame."""

from dbc.frames import ERROR_PASSIVE, FD_FLAGS, padded
from secoc.core.carriers.ends import Receiver, Sender
from secoc.core.port import Port
from secoc.core.timers import Timers
from secoc.core.verifier import Verified


class FrameSender(Sender):
    def _attach(self, timers: Timers) -> None:
        message, layout = self.message, self.message.layout
        self._frame_bytes = message.length if message.carrier == "inline" else 0

        # Nearly every payload has one length, and its frame one shape.
        self._usual_bytes = -1 if layout.header_bytes else layout.length
        length = padded(max(layout.pdu_bytes, self._frame_bytes))
        self._padding, self._flags = bytes(length - layout.pdu_bytes), self._flags_for(length)

    def send(self, can_id: int, data: bytes, flags: int, now: float) -> str | None:
        if len(data) != self._usual_bytes or self.diverted:
            return super().send(can_id, data, flags, now)
        payload, trailer = self._seal(data, can_id)
        dropped = self._port.transmit(can_id, payload + trailer + self._padding, flags or self._flags)
        return dropped and self._dropped(dropped)

    def carry_now(self, can_id: int, payload: bytes, flags: int, now: float) -> str | None:
        payload, trailer = self._seal(payload, can_id)
        if len(payload) == self._usual_bytes:
            dropped = self._port.transmit(can_id, payload + trailer + self._padding, flags or self._flags)
        else:
            pdu = self.codec.header(payload) + payload + trailer
            dropped = self._transmit(can_id, pdu.ljust(self._frame_bytes, b"\0"), flags)
        return dropped and self._dropped(dropped)


class FrameReceiver(Receiver):
    def _attach(self, port: Port, timers: Timers) -> None:
        message, layout = self.message, self.message.layout
        self._inline = message.carrier == "inline"
        self._frame_bytes = message.length if self._inline else 0
        self._kept_flags = FD_FLAGS | ERROR_PASSIVE if self._inline or message.fd else 0

        # Nearly every frame has one fixed shape, and is cut without asking the codec.
        fixed = not (layout.header_bytes or layout.dynamic or self._frame_bytes > layout.pdu_bytes)
        self._usual_bytes = padded(layout.pdu_bytes) if fixed else -1
        self._payload, self._trailer = slice(layout.length), slice(layout.length, layout.pdu_bytes)

    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        if len(data) == self._usual_bytes:
            payload, trailer = data[self._payload], data[self._trailer]
        elif parts := self._codec.split(data, self._codec.trailer_bytes, self._frame_bytes):
            payload, trailer = parts
        else:
            plain = self.verifier.observe and len(data) <= padded(self.message.length)
            self.verifier.reject("no_trailer" if len(data) == padded(self.message.length) else "bad_length")
            if plain:
                self._deliver_unverified(can_id, data, flags, now)
            return
        verdict = self.verifier.verify(payload, trailer, can_id)
        if isinstance(verdict, Verified):
            if self._inline:  # programs get the whole frame, but bytes past the trailer are not under the MAC
                data = (self._codec.header(verdict) + verdict + trailer).ljust(self._frame_bytes, b"\0")
            else:
                data = verdict
            self.deliver(self.message, verdict, can_id, data, flags & self._kept_flags, now)
            return
        self.verifier.give_up(verdict, payload, trailer, now, can_id)
        if self.verifier.observe:
            whole = self._inline or len(data) == padded(self.message.length)
            self._deliver_unverified(can_id, data if whole else payload, flags & self._kept_flags, now)
