"""ISO-TP (ISO 15765-2) by can-isotp's logic, on our clock and without its threads."""

import logging
import math
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any

import isotp

from dbc.message import BLOCK_FRAMES
from dbc.pacing import Pacing, separation_s, valid_stmin
from dbc.timings import ISOTP_PROBE_S, ISOTP_TIMEOUT_S, SEGMENT_POLL_S
from secoc.core.parcels import Parcel, ParcelQueue
from secoc.core.port import Port
from secoc.core.timers import Timers

FLOW_CONTROL = 3
_CONSECUTIVE, _GO_ON = 0x20, 0x30  # first bytes
_LOCAL_FLOW_CONTROL = bytes([_GO_ON, BLOCK_FRAMES, 0])
_NEVER_MS = 1 << 40  # the library reads the real clock, so its time-outs are set out of reach
_MAX_WAIT_FRAMES = 16

logging.getLogger(__name__).setLevel(logging.CRITICAL)  # it would log a line for every junk frame


class _Logic:
    """The library, fed and drained by hand. Ids are ours, so it is given fixed ones."""

    def __init__(self, fd: bool, **params: Any) -> None:
        self.sent: deque[bytes] = deque()
        self.failed = False
        self._incoming: list[isotp.CanMessage] = []
        self.layer = isotp.TransportLayerLogic(
            rxfn=lambda timeout: self._incoming.pop() if self._incoming else None,
            txfn=lambda message: self.sent.append(bytes(message.data)),
            address=isotp.Address(txid=1, rxid=2),
            error_handler=lambda error: setattr(self, "failed", True),
            params={
                "can_fd": fd,
                "tx_data_length": 64 if fd else 8,
                "tx_data_min_length": 8,
                "rx_flowcontrol_timeout": _NEVER_MS,
                "rx_consecutive_frame_timeout": _NEVER_MS,
                "override_receiver_stmin": 0,
                "wftmax": _MAX_WAIT_FRAMES,
                "logger_name": __name__,
                "wait_func": lambda seconds: None,  # it tries this out, for a millisecond, as it starts
                **params,
            },
        )

    def feed(self, data: bytes) -> None:
        self.failed = False
        self._incoming.append(isotp.CanMessage(2, len(data), data))
        self.layer.process()


class Segmenter:
    """Sends PDUs one after another. With no flow control, it waits for no receiver, and keeps to `pacing`.

    Once its receiver has let a transfer time out, it waits only `probe_s`, until it hears from it again.
    """

    def __init__(
        self,
        port: Port,
        timers: Timers,
        can_id: int,
        queue: ParcelQueue,
        *,
        flow: bool,
        pacing: Pacing,
        timeout_s: float = ISOTP_TIMEOUT_S,
        probe_s: float = ISOTP_PROBE_S,
        fd_flags: int = 0,
        short_frames: bool = False,
    ) -> None:
        self._fills_fd_frames = port.bus.fd and not short_frames
        self._port, self._id, self._flow = port, can_id, flow
        self._patience_s, self._timeout_s, self._probe_s = timeout_s, timeout_s, probe_s
        self.flags = (fd_flags or port.fd_flags) if port.bus.fd else 0
        self._frame_s = port.full_frame_s(can_id) if port.backlog else 0
        self._queue = queue
        self._current: Parcel | None = None
        self._timer = timers.timer(self._pump)
        self._separation_s = self._least_separation_s = separation_s(pacing.stmin)
        self._send_after = -math.inf
        self._handed_over_at: float | None = None  # of a frame whose separation starts when it has left
        self.waiting_since: float | None = None  # for flow control
        self._dropped: str | None = None  # why the port dropped one of this transfer's frames
        self.busy = False

    @cached_property
    def _logic(self) -> _Logic:
        return _Logic(self._fills_fd_frames)

    def send(self, parcel: Parcel, now: float) -> bool:
        """Its subject is its id. False if the queue is full."""
        if not self._queue.put(parcel):
            return False
        self._pump(now)
        return True

    def flow_control(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        if len(data) < 3 or data[0] >> 4 != FLOW_CONTROL:
            return
        self._patience_s, wanted_s = self._timeout_s, max(separation_s(data[2]), self._least_separation_s)
        if self.waiting_since is None:
            if data[0] == _GO_ON:  # so that a forged one which came first cannot hold up the transfer
                self._separation_s = min(self._separation_s, wanted_s)
            return
        self._logic.feed(data[:2] + bytes([valid_stmin(data[2])]))
        if self._logic.failed and not self._logic.layer.transmitting():
            self.abort()
        elif not self._logic.failed:
            self._separation_s = wanted_s
            self.waiting_since = None
        self._pump(now)

    def stalled_s(self, now: float) -> float:
        """How long it has been waiting for flow control."""
        return 0.0 if self.waiting_since is None else now - self.waiting_since

    def abort(self) -> None:
        self._logic.layer.stop_sending()
        self._logic.sent.clear()
        self.waiting_since = self._handed_over_at = None
        self._end("no_flow_control")
        self._queue.drop_superseded(math.inf)

    def _end(self, reason: str | None) -> None:
        parcel, self._current = self._current, None
        if parcel:
            parcel.on_end(reason)

    def _pump(self, now: float) -> None:
        self.busy = True
        frames = self._logic.sent
        while frames or self._refill(now):
            if now < self._send_after:
                return self._timer.set(self._send_after)
            if self._port.backlog and self._port.backlog(self._id):
                return self._timer.set(now + SEGMENT_POLL_S)
            if self._handed_over_at is not None:
                self._await_departure(self._handed_over_at, now)
            elif self._separation_s and (frames[0][0] & 0xF0) == _CONSECUTIVE:
                self._port.departures.expect(self._id)
                self._send_burst(1, now)
                self._handed_over_at = None if self._dropped else now
            else:
                self._send_burst(min(BLOCK_FRAMES, len(frames)), now)
            if self._dropped:  # the rest would be of no use
                self._logic.layer.stop_sending()
                frames.clear()

    def _send_burst(self, count: int, now: float) -> None:
        for _ in range(count):
            dropped = self._port.transmit(self._id, self._logic.sent.popleft(), self.flags)
            self._dropped = self._dropped or dropped
        self._send_after = now + count * self._frame_s

    def _await_departure(self, handed_over_at: float, now: float) -> None:
        if not self._port.departures.pending(self._id):
            self._handed_over_at, self._send_after = None, now + self._separation_s
        elif now < handed_over_at + ISOTP_TIMEOUT_S:
            self._send_after = now + SEGMENT_POLL_S
        else:
            self.abort()

    def _refill(self, now: float) -> bool:
        layer = self._logic.layer
        if layer.transmitting() and not self._flow:
            self._logic.feed(_LOCAL_FLOW_CONTROL)
            return True
        if layer.transmitting():
            if self.waiting_since is None:
                self.waiting_since = now
            if now < self.waiting_since + self._patience_s:
                self._timer.set(self.waiting_since + self._patience_s)
                return False
            self._patience_s = self._probe_s
            self.abort()
        self._end(self._dropped)
        while self._queue:
            parcel = self._queue.take(now)
            self._id, self._dropped, self._handed_over_at = parcel.subject, None, None
            if pdu := parcel.make_pdu():
                self._current = parcel
                layer.send(pdu)
                layer.process()
                return True
        self.busy = False
        return False


class Reassembler:
    """Takes one transfer at a time, of `max_bytes` at most. `answer_id` is None to only listen."""

    def __init__(
        self,
        port: Port,
        timers: Timers,
        on_spoiled: Callable[[], None],
        *,
        answer_id: int | None,
        pacing: Pacing,
        max_bytes: int,
        timeout_s: float = ISOTP_TIMEOUT_S,
    ) -> None:
        self._timeout_s, self.flags = timeout_s, port.fd_flags if port.bus.fd else 0
        self._port, self._answer_id, self._on_spoiled = port, answer_id, on_spoiled
        self._params = {
            "blocksize": pacing.block_frames or BLOCK_FRAMES,
            "stmin": pacing.stmin,
            "max_frame_size": max_bytes,
            "listen_mode": answer_id is None,
        }
        self._timer = timers.timer(self._expire)
        self.heard_at = 0.0
        self.frames = 0  # of the transfer that is under way
        self._quiet_until = -math.inf  # the rest of a spoiled transfer is not counted again
        self.busy = False

    @cached_property
    def _logic(self) -> _Logic:
        return _Logic(self._port.bus.fd, **self._params)

    @staticmethod
    def starts(data: bytes) -> bool:
        return data[:1] < b"\x20"

    def is_one_early(self, data: bytes) -> bool:
        """Whether this is the frame after the one that is due."""
        return self.busy and data[:1] == bytes([_CONSECUTIVE | ((self.frames + 1) % 16)])

    def feed(self, data: bytes, now: float) -> bytes | None:
        """The PDU that this frame completes."""
        logic = self._logic
        logic.feed(data)
        self.busy = logic.layer.is_rx_active()
        if self.starts(data):
            self._quiet_until, self.frames = -math.inf, 0
        self.frames = self.frames + 1 if self.busy else 0
        if logic.failed and now >= self._quiet_until:
            self._quiet_until = now if self.busy else now + ISOTP_TIMEOUT_S
            self._on_spoiled()
        while logic.sent:
            assert self._answer_id is not None
            self._port.transmit(self._answer_id, logic.sent.popleft(), self.flags)
        if self.busy:
            self.heard_at = now
            self._timer.set(now + self._timeout_s)
        pdu = logic.layer.recv()
        return None if pdu is None else bytes(pdu)

    def _expire(self, now: float) -> None:
        if self.busy and now < self.heard_at + self._timeout_s:
            self._timer.set(self.heard_at + self._timeout_s)
        elif self.busy:
            self._logic.layer.stop_receiving()
            self.busy, self.frames = False, 0
            self._quiet_until = now + ISOTP_TIMEOUT_S
            self._on_spoiled()
