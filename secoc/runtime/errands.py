"""Use a slow device key on a thread of its own, while the loop goes on with frames."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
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
        self._worker = ThreadPoolExecutor(1, "secoc-device-key")
        self._busy = False
        self._finished: _Errand | None = None

    def run(self, ticket: Hashable, work: Callable[[], T]) -> T:
        if self._finished and self._finished.ticket == ticket:
            result: T = self._finished.result.result()
            return result
        underway = UnderwayError()
        if not self._busy:
            self._busy = True
            errand = _Errand(ticket, self._worker.submit(work))
            errand.result.add_done_callback(lambda _: self._loop.soon(lambda: self._finish(errand, underway)))
        raise underway

    def close(self) -> None:
        self._worker.shutdown()

    def _finish(self, errand: _Errand, underway: UnderwayError) -> None:
        self._finished = errand
        try:
            underway.then()
        finally:
            self._busy, self._finished = False, None
