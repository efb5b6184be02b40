"""Use a slow device key on a thread of its own, while the loop goes on with frames."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from threading import Thread
from typing import Any, NamedTuple, TypeVar

from keymgmt.session.errands import Errands, UnderwayError
from secoc.runtime.loop import Loop

T = TypeVar("T")


class _Errand(NamedTuple):
    ticket: Hashable
    result: Future[Any]


class BackgroundErrands(Errands):
    """One at a time. A message that needs the key meanwhile is dropped, and the protocol repeats it."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._worker: Thread | None = None  # an executor would refuse work once the main thread has ended
        self._finished: _Errand | None = None

    def run(self, ticket: Hashable, work: Callable[[], T]) -> T:
        if self._finished and self._finished.ticket == ticket:
            result: T = self._finished.result.result()
            return result
        underway = UnderwayError()
        if not self._worker:
            errand = _Errand(ticket, Future())
            self._worker = Thread(
                target=self._do, args=(errand, work, underway), name="secoc-device-key", daemon=True
            )
            self._worker.start()
        raise underway

    def close(self) -> None:
        if worker := self._worker:
            worker.join()

    def _do(self, errand: _Errand, work: Callable[[], object], underway: UnderwayError) -> None:
        try:
            errand.result.set_result(work())
        except Exception as error:
            errand.result.set_exception(error)
        self._loop.soon(lambda: self._finish(errand, underway))

    def _finish(self, errand: _Errand, underway: UnderwayError) -> None:
        self._finished = errand
        try:
            underway.then()
        finally:
            self._worker = self._finished = None
