"""Run a program's callbacks in their order, on a thread of their own, so that none can hold up the node."""

import logging
import threading
from collections.abc import Callable
from functools import partial

from secoc.runtime.mailbox import Mailbox

_QUEUED_CALLS = 16_384


class Callbacks:
    def __init__(self) -> None:
        self._arrived, self._open = threading.Event(), True
        self._calls: Mailbox[Callable[[], object]] = Mailbox(_QUEUED_CALLS, self._arrived.set)

    def start(self) -> None:
        threading.Thread(target=self._run, name="secoc-callbacks", daemon=True).start()

    def soon(self, callback: Callable[..., object] | None, *arguments: object) -> None:
        if callback:
            self._calls.put(partial(callback, *arguments))

    def close(self) -> None:
        self._open = False
        self._arrived.set()

    def _run(self) -> None:
        while self._arrived.wait() and self._open:
            self._arrived.clear()
            for call in self._calls.take(_QUEUED_CALLS):
                try:
                    call()
                except Exception:
                    logging.getLogger("secoc").exception("a callback has failed")
