"""Write a node's store on a thread of its own, while the loop goes on with frames."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from threading import Lock, Thread
from typing import Any, NamedTuple, TypeVar

from keymgmt.session.disk import Disk
from secoc.runtime.loop import Loop

T = TypeVar("T")


class _Write(NamedTuple):
    work: Callable[[], Any]
    then: Callable[[Any], None]
    result: Future[Any]


class BackgroundDisk(Disk):
    """One write is under way, and at most one waits for it."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._lock = loop, Lock()
        self._latest: _Write | None = None
        self._waiting: _Write | None = None
        self._worker: Thread | None = None  # an executor would refuse work once the main thread has ended

    def write(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        self.busy = True
        with self._lock:
            self._latest = self._waiting = _Write(work, then, Future())
            if not self._worker:
                self._worker = Thread(target=self._work, name="secoc-store", daemon=True)
                self._worker.start()

    def wait(self) -> None:
        if worker := self._worker:
            worker.join()

    def _work(self) -> None:
        while write := self._take():
            try:
                write.result.set_result(write.work())
            except Exception as error:
                write.result.set_exception(error)
            self._loop.soon(partial(self._finish, write))

    def _take(self) -> _Write | None:
        with self._lock:
            write, self._waiting = self._waiting, None
            if not write:
                self._worker = None
            return write

    def _finish(self, write: _Write) -> None:
        if write is self._latest:
            self.busy, self._latest = False, None
        write.then(write.result.result())
