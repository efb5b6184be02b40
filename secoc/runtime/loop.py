"""The driver's thread. State machines run only here, so a slow HSM or disk never blocks a caller."""

import logging
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from dbc.errors import SecocError
from secoc.core.freshness import SendError
from secoc.core.timers import Timers
from secoc.runtime.mailbox import Waker

T = TypeVar("T")

_QUEUED_CALLS = 4096
_LONGEST_WAIT_S = 60.0
_CATCH_UP_READS = 2  # few, so that a flood cannot keep the timers waiting


class Loop:
    """`ended` completes when the thread does, with the exception if one ended it."""

    def __init__(self, name: str) -> None:
        self.timers = Timers(time.monotonic, time.time)
        self.ended: Future[None] = Future()
        self.before_waiting: Callable[[], None] = lambda: None
        self._poll = select.poll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._soon: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        self._open = True
        self._waker = Waker()
        self.watch(self._waker.fileno(), self._run_calls)
        self._thread = threading.Thread(target=self._run, name=f"secoc-{name}", daemon=True)

    def watch(self, descriptor: int, on_readable: Callable[[], object]) -> None:
        self._readers[descriptor] = on_readable
        self._poll.register(descriptor, select.POLLIN)

    def unwatch(self, descriptor: int) -> None:
        del self._readers[descriptor]
        self._poll.unregister(descriptor)

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def start(self) -> None:
        self._thread.start()

    def call(self, work: Callable[[], T]) -> Future[T]:
        """From any thread."""
        future: Future[T] = Future()
        if self.is_current:
            _complete(work, future)
            return future
        with self._lock:
            if not self._open:
                future.set_exception(self._closed())
            elif len(self._calls) >= _QUEUED_CALLS:
                future.set_exception(SendError("queue_full", "too many calls are waiting"))
            else:
                self._calls.append((work, future))
                self._waker.wake()
        return future

    def soon(self, work: Callable[[], object]) -> None:
        """From any thread, for callers that have one call under way at most. An exception ends the loop."""
        self._soon.append(work)
        self._waker.wake()

    def close(self) -> None:
        with self._lock:
            self._open = False
        self._waker.wake()
        if self._thread.is_alive():
            self._thread.join()
        self._refuse_calls()
        self._waker.close()

    def _run(self) -> None:
        try:
            while self._open:
                self.timers.run(time.monotonic())
                self.before_waiting()
                self._read(min(max(self.timers.next - time.monotonic(), 0.0), _LONGEST_WAIT_S))
                self._catch_up()
            self.ended.set_result(None)
        except BaseException as error:
            if not isinstance(error, SecocError):
                logging.getLogger("secoc").exception("the node has stopped")
            self.ended.set_exception(error)
        finally:
            with self._lock:
                self._open = False
            self._refuse_calls()

    def _read(self, wait_s: float) -> bool:
        ready = self._poll.poll(1000 * wait_s)  # which rounds up
        for descriptor, _ in ready:
            if reader := self._readers.get(descriptor):
                reader()
        return bool(ready)

    def _catch_up(self) -> None:
        """If the thread was held up, as by a disk, a timer must not give up on a frame that has come."""
        for _ in range(_CATCH_UP_READS):
            if self.timers.next > time.monotonic() or not self._read(0.0):
                return

    def _refuse_calls(self) -> None:
        while self._calls:
            _complete(partial(_raise, self._closed()), self._calls.popleft()[1])

    def _run_calls(self) -> None:
        self._waker.clear()
        while self._soon:
            self._soon.popleft()()
        for _ in range(len(self._calls)):
            _complete(*self._calls.popleft())

    def _closed(self) -> SecocError:
        cause = self.ended.exception() if self.ended.done() else None
        return SecocError(f"the node has stopped: {cause}" if cause else "the node is closed")


def _complete(work: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


def _raise(error: Exception) -> None:
    raise error
