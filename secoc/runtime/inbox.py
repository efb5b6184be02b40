"""The frames that wait for a program, and the place where its threads wait for more."""

import os
import select
import time
from collections import deque
from contextlib import suppress

import can

from secoc.runtime.express import Express

_LONGEST_WAIT_S = 3600.0
_GIVEN_BACK_S = 0.005  # in which the node's thread reads what this one could not


class Inbox:
    """When full it drops its oldest frame. A thread that waits in `take` reads the bus itself."""

    def __init__(self, capacity: int) -> None:
        self.dropped, self.is_closed = 0, False
        self._frames: deque[can.Message] = deque(maxlen=capacity)
        self._waiters: list[None] = []
        self._express: Express | None = None
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._poll, self._bell_alone = select.epoll(), select.epoll()
        for poll in (self._poll, self._bell_alone):
            poll.register(self._bell, select.EPOLLIN)

    def connect(self, express: Express) -> None:
        """On the node's thread, as is `disconnect`."""
        if express.reads:
            self._express = express
            express.attachment.share(self._poll, wanted=True)

    def disconnect(self) -> None:
        if self._express:
            self._express.attachment.share(self._poll, wanted=False)

    def put(self, message: can.Message) -> None:
        self.dropped += len(self._frames) == self._frames.maxlen
        self._frames.append(message)
        if self._waiters:
            os.eventfd_write(self._bell, 1)

    def take(self, deadline: float) -> can.Message | None:
        """None once `time.monotonic` has reached the deadline, or it is closed and empty."""
        frames, is_late = self._frames, False
        while True:
            if frames:
                try:
                    message = frames.popleft()
                except IndexError:  # another thread was quicker
                    continue
                if frames and self._waiters:
                    os.eventfd_write(self._bell, 1)
                return message
            if is_late or self.is_closed:
                return None
            is_late = (wait_s := deadline - time.monotonic()) <= 0
            if not is_late:
                self._wait(self._poll, wait_s if wait_s < _LONGEST_WAIT_S else _LONGEST_WAIT_S)

    def close(self) -> None:
        self.is_closed = True
        os.eventfd_write(self._bell, 1)

    def __del__(self) -> None:
        """Not in `close`, since another thread may be waiting still."""
        os.close(self._bell)

    def _wait(self, poll: select.epoll, seconds: float) -> None:
        express, waiters = self._express, self._waiters
        try:
            waiters.append(None)  # before the last look, so that no frame can come unannounced
            try:
                ready = () if self._frames else poll.poll(seconds, 2)
            finally:
                waiters.pop()
            for descriptor, _ in ready:
                if descriptor == self._bell:
                    self._silence_bell()
                elif express and not express.read():
                    express.give_back()
                    self._wait(self._bell_alone, min(seconds, _GIVEN_BACK_S))
        except BaseException:  # such as Ctrl-C
            if express:
                express.give_back()
            raise

    def _silence_bell(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._bell)
        if self.is_closed:
            self.close()  # for the next thread that waits
