"""`inline` and `append`: the whole PDU in one frame."""

from itertools import accumulate

from dbc.frames import ERROR_PASSIVE, FD_FLAGS, padded
from secoc.core.carriers.ends import Done, Sender, VerifyingReceiver, unheeded
from secoc.core.port import Port
from secoc.core.timers import Timers
from secoc.core.verifier import Rejected, Verified


class FrameSender(Sender):
    def _attach(self, timers: Timers) -> None:
        layout = self.message.layout
        self._frame_bytes = self.message.length if self.message.carrier == "inline" else 0
        # With a fixed length and no header, every frame has the same shape.
        length = padded(max(layout.pdu_bytes, self._frame_bytes))
        self._is_fixed = not (layout.dynamic or layout.header_bytes or self.message.within)
        self._padding, self._usual_flags = bytes(length - layout.pdu_bytes), self._flags_for(length)

    def carry_now(
        self, can_id: int, payload: bytes, flags: int, now: float, done: Done = unheeded
    ) -> str | None:
        if not (sealed := self._seal(payload, can_id, now)):
            return self._send_plain(can_id, payload, flags, done)
        payload, trailer = sealed
        if self._is_fixed:
            dropped = self._port.transmit(
                can_id, payload + trailer + self._padding, flags or self._usual_flags
            )
        else:
            pdu = self.codec.header(payload) + payload + trailer
            dropped = self._transmit(can_id, pdu.ljust(self._frame_bytes, b"\0"), flags)
        return self._handed_over(dropped, done) if dropped or done is not unheeded else None


class FrameReceiver(VerifyingReceiver):
    def _attach(self, port: Port, timers: Timers) -> None:
        self._inline = self.message.carrier == "inline"
        self._frame_bytes = self.message.length if self._inline else 0
        self._kept_flags = FD_FLAGS | ERROR_PASSIVE if self._inline or self.message.fd else 0
        layout = self.message.layout
        is_fixed = not (layout.dynamic or layout.header_bytes)
        self._usual_bytes = padded(max(layout.pdu_bytes, self._frame_bytes)) if is_fixed else None
        self._payload, self._trailer = slice(layout.length), slice(layout.length, layout.pdu_bytes)

    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        if len(data) == self._usual_bytes:
            return self._judge((data[self._payload], data[self._trailer]), can_id, data, flags, now)
        parts = self._codec.split(data, self._codec.trailer_bytes, self._frame_bytes)
        self._judge(parts, can_id, data, flags, now)

    def _judge(
        self, parts: tuple[bytes, bytes] | None, can_id: int, data: bytes, flags: int, now: float
    ) -> None:
        arrived = now - self._port.lag_s
        if parts is None:
            self._refuse_length(can_id, data, flags, arrived)
            return
        payload, trailer = parts
        verdict = self.verifier.verify(payload, trailer, can_id, arrived)
        if type(verdict) is Verified:
            if self._inline:  # programs get the whole frame, but bytes past the trailer are not under the MAC
                data = (self._codec.header(verdict) + verdict + trailer).ljust(self._frame_bytes, b"\0")
            else:
                data = verdict
            self.deliver(self.message, verdict, can_id, data, flags & self._kept_flags, arrived)
            return
        assert isinstance(verdict, Rejected)
        self.verifier.give_up(verdict, payload, trailer, now, can_id, (can_id, data, flags))
        if self.verifier.observe:
            whole = self._inline or len(data) == padded(self.message.length)
            self._deliver_unverified(can_id, data if whole else payload, flags & self._kept_flags, arrived)

    def _refuse_length(self, can_id: int, data: bytes, flags: int, arrived: float) -> None:
        plain_bytes = padded(self.message.length)
        self.verifier.reject(
            "no_trailer" if len(data) == plain_bytes else "bad_length", (can_id, data, flags)
        )
        if self.verifier.observe and len(data) <= plain_bytes:
            self._deliver_unverified(can_id, data, flags, arrived)


class ContainerReceiver(FrameReceiver):
    """For a container with no length header, whose trailer is followed by CAN FD's padding.

    Its PDUs' own headers show where they end. But a sender may also fill it up with zeros before the trailer.
    """

    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        container, size = self.message.container, self._codec.trailer_bytes
        assert container
        longest = max(len(data) - size, 0)
        ends = accumulate(container.size_of([piece]) for piece in container.split(data[:longest]))
        padded_ones = (n for n in ends if padded(n + size) == len(data) and len(set(data[n + size :])) == 1)
        end = next(padded_ones, longest)
        if end < longest and not any(data[end:longest]):  # it could be either
            arrived = now - self._port.lag_s
            verdict = self.verifier.verify(data[:longest], data[longest:], can_id, arrived)
            if isinstance(verdict, Verified):
                self.deliver(self.message, verdict, can_id, verdict, flags & self._kept_flags, arrived)
                return
        fits = end in self._codec.lengths and len(data) >= size
        self._judge((data[:end], data[end : end + size]) if fits else None, can_id, data, flags, now)
