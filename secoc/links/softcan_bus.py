"""softcan as a python-can interface, for plain programs and tools."""

import select
import threading
from collections import deque
from typing import Any

import can

from secoc.links.link import Arrival, Frame
from secoc.links.messages import to_frame, to_message
from secoc.links.softcan import SoftcanLink


class SoftcanBus(can.BusABC):
    """`can.Bus(interface="softcan", channel="chassis")`. With `fd=False` it is a classic controller."""

    def __init__(self, channel: str | int, fd: bool = True, **kwargs: Any) -> None:
        self._is_shutdown = True
        if kwargs.get("receive_own_messages"):
            raise can.CanInitializationError("softcan has no receive_own_messages; open a second bus")
        self._channel, self._fd = str(channel), fd
        self._frames: deque[Arrival] = deque()  # one read's worth
        self._lock = threading.RLock()
        try:
            self._link = SoftcanLink(self._channel, fd, inherited=True)
        except OSError as error:
            raise can.CanInitializationError(
                f"cannot reach the softcan hub: {error}; check SECOC_SOFTCAN, or run `secoc bus`"
            ) from None
        self.channel_info = f"softcan {channel}"
        self._can_protocol = can.CanProtocol.CAN_FD if fd else can.CanProtocol.CAN_20
        super().__init__(channel, **kwargs)

    def send(self, msg: can.Message, timeout: float | None = None) -> None:
        with self._lock:
            try:
                try:
                    self._write(to_frame(msg), timeout)
                except OSError as error:
                    self._reconnect(error)
                    self._write(to_frame(msg), timeout)
            except (ValueError, OSError) as error:
                raise can.CanOperationError(str(error)) from None

    def shutdown(self) -> None:
        if not self._is_shutdown:
            super().shutdown()
            self._link.close()

    def _write(self, frame: Frame, timeout: float | None) -> None:
        while not self._link.write(*frame):
            if not self._wait(select.POLLOUT, timeout):
                raise can.CanOperationError("the transmit queue is full")

    def _recv_internal(self, timeout: float | None) -> tuple[can.Message | None, bool]:
        link = self._link
        try:
            if not self._frames and self._wait(select.POLLIN, timeout):
                self._frames += link.read()
        except (OSError, ValueError) as error:
            if link is self._link:
                self._reconnect(error)
        if not self._frames:
            return None, False
        return to_message(*self._frames.popleft(), self._channel), False

    def _reconnect(self, error: Exception) -> None:
        """The hub may have ended with the program that it ran in."""
        with self._lock:
            if self._is_shutdown:
                raise can.CanOperationError("the bus is shut down")
            self._link.close()
            try:
                self._link = SoftcanLink(self._channel, self._fd, inherited=True)
            except OSError:
                raise can.CanOperationError(str(error)) from None

    def _wait(self, event: int, timeout: float | None) -> bool:
        poll = select.poll()
        poll.register(self._link.fileno(), event)
        return bool(poll.poll(None if timeout is None else 1000 * max(timeout, 0)))
