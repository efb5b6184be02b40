"""The driver's thread. State machines run here, so a slow HSM or disk never blocks a caller."""

import logging
import math
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar, TypeVarTuple
from weakref import WeakSet

from dbc.errors import SecocError
from dbc.timings import STALL_S
from secoc.core.freshness import SendError
from secoc.core.timers import Timers
from secoc.runtime import clock
from secoc.runtime.mailbox import Waker

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_QUEUED_CALLS = 4096
_READY_DESCRIPTORS = 64
_LONGEST_WAIT_S = 60.0
_CATCH_UP_READS = 2  # few, so that a flood cannot keep the timers waiting
_READS_AFTER_STALL, _LONGEST_CATCH_UP_S = 600, 1.0  # enough to empty any link's queue
_FORKED = "the node belongs to the process that opened it, and this is a forked child; send through that one"

# Of the threads that wait for a descriptor in this way, only the one that has registered first is woken.
_EPOLLEXCLUSIVE = 1 << 28  # a Python that was built for old systems, as conda's is, lacks the name
READABLE = select.EPOLLIN | _EPOLLEXCLUSIVE

Finish = Callable[[Exception | None], None]


class Loop:
    """`ended` completes when the thread does, with the exception if one ended it."""

    def __init__(self, name: str) -> None:
        self.timers = Timers(clock.now, time.time)
        self.ended: Future[None] = Future()
        self.before_waiting: Callable[[], None] = lambda: None
        self.on_stall: Callable[[float], None] = lambda now: None  # before any frame, timer or call
        self.is_forked = False
        _loops.add(self)
        self._poll = select.epoll()
        self._turn = threading.RLock()  # whoever holds it may touch the state machines
        self._has_turn: Callable[[], bool] = self._turn._is_owned  # type: ignore[attr-defined]
        self._sleeps_until = -math.inf
        self._looked_at = clock.now()  # for a stall
        self._readers: dict[int, Callable[[], object]] = {}
        self._calls: deque[tuple[Callable[[], None], Future[Any]]] = deque()
        self._unfinished: set[Future[None]] = set()
        self._soon: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        self._open = True
        self._waker = Waker()
        self.watch(self._waker.fileno(), self._waker.clear)
        self._thread = threading.Thread(target=self._run, name=f"secoc-{name}", daemon=True)

    def watch(self, descriptor: int, on_readable: Callable[[], object]) -> None:
        self._readers[descriptor] = on_readable
        self._poll.register(descriptor, READABLE)

    def unwatch(self, descriptor: int) -> None:
        del self._readers[descriptor]
        self._poll.unregister(descriptor)

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    @property
    def is_current(self) -> bool:
        """On its own thread, or on one that has stepped in."""
        return self._has_turn() or threading.current_thread() is self._thread

    def check(self) -> None:
        """Raises SecocError if its thread will do no more for this process."""
        if self.is_forked:
            raise SecocError(_FORKED)
        if self.ended.done():
            raise self._closed()

    def start(self) -> None:
        self._thread.start()

    def call(self, work: Callable[[], T]) -> Future[T]:
        """From any thread."""
        future: Future[T] = Future()
        return self._submit(lambda: future.set_result(work()), future)

    def step_in(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T | None:
        """Do quick work on the caller's thread, but only if the loop is asleep and nothing is due."""
        if self.is_forked or self._has_turn():
            return None
        try:
            if self._turn.acquire(False) and clock.now() < self._sleeps_until and not self._calls:
                return work(*arguments)
            return None
        finally:
            if self._has_turn():
                if self.timers.next < self._sleeps_until:
                    self._sleeps_until = self.timers.next
                    self._waker.wake()
                self._turn.release()

    def begin(self, work: Callable[[Finish], object]) -> Future[None]:
        """From any thread, for work that ends when it calls what it is given. Only the first call counts."""
        future: Future[None] = Future()

        def start() -> None:
            self._unfinished.add(future)
            try:
                work(partial(self._finish, future))
            except Exception as error:
                self._finish(future, error)

        return self._submit(start, future)

    def _finish(self, future: Future[None], error: Exception | None) -> None:
        try:
            self._unfinished.remove(future)
        except KeyError:
            return
        future.set_exception(error) if error else future.set_result(None)

    def _submit(self, work: Callable[[], None], future: Future[T]) -> Future[T]:
        if self.is_forked:  # its locks may have been taken at the fork
            future.set_exception(SecocError(_FORKED))
            return future
        if self.is_current:
            _attempt(work, future)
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
        self._turn.acquire()
        try:
            while self._open:
                self.timers.run(clock.now())
                self._run_calls()  # after the timers, which find out that time has passed
                self.before_waiting()
                self._wait()
            self.ended.set_result(None)
        except BaseException as error:
            if not isinstance(error, SecocError):
                logging.getLogger("secoc").exception("the node has stopped")
            self.ended.set_exception(error)
        finally:
            with self._lock:
                self._open = False
            self._refuse_calls()
            self._turn.release()

    def _wait(self) -> None:
        """If the thread was held up, as by a disk, a timer must not give up on a frame that has come."""
        has_work = self._calls or self._soon
        wait_s = 0.0 if has_work else min(max(self.timers.next - clock.now(), 0.0), _LONGEST_WAIT_S)
        self._sleeps_until = self.timers.next
        self._turn.release()
        try:
            ready = self._poll.poll(wait_s, _READY_DESCRIPTORS)  # which rounds up
        finally:
            self._sleeps_until = -math.inf  # so that a busy program cannot keep it from its turn
            self._turn.acquire()
            self._sleeps_until = -math.inf
        stalled = self._notice_stall()
        self._read(ready)
        if self.timers.next <= clock.now():
            self._catch_up(_READS_AFTER_STALL if stalled or self._notice_stall() else _CATCH_UP_READS)

    def _notice_stall(self) -> bool:
        """A timer that was set to a time long past has been late only since then."""
        now, due = clock.now(), max(self.timers.next, self._looked_at)
        self._looked_at = now
        if stalled := now > due + STALL_S:
            self.on_stall(now)
        return stalled

    def _catch_up(self, reads: int) -> None:
        until = clock.now() + _LONGEST_CATCH_UP_S
        for _ in range(reads):
            if clock.now() > until or not (ready := self._poll.poll(0, _READY_DESCRIPTORS)):
                return
            self._read(ready)

    def _read(self, ready: list[tuple[int, int]]) -> None:
        for descriptor, _ in ready:
            if reader := self._readers.get(descriptor):
                reader()

    def _refuse_calls(self) -> None:
        while self._calls:
            _attempt(partial(_raise, self._closed()), self._calls.popleft()[1])
        for future in list(self._unfinished):
            self._finish(future, self._closed())

    def _run_calls(self) -> None:
        while self._soon:
            self._soon.popleft()()
        for _ in range(len(self._calls)):
            _attempt(*self._calls.popleft())

    def _closed(self) -> SecocError:
        cause = self.ended.exception() if self.ended.done() else None
        return SecocError(f"the node has stopped: {cause}" if cause else "the node is closed")


def _note_fork() -> None:
    for loop in _loops:
        loop.is_forked = True


_loops: WeakSet[Loop] = WeakSet()
os.register_at_fork(after_in_child=_note_fork)


def _attempt(work: Callable[[], None], future: Future[Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            work()
        except Exception as error:
            future.set_exception(error)


def _raise(error: Exception) -> None:
    raise error
