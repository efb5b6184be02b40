"""Hand things from one thread to another, within bounds."""

import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from keymgmt.forks import not_inherited

T = TypeVar("T")


class Mailbox(Generic[T]):
    """When full it drops its oldest item. `wake` is called once for each `take` that is needed."""

    def __init__(self, capacity: int, wake: Callable[[], object]) -> None:
        self.dropped = 0
        self._items: deque[T] = deque(maxlen=capacity)
        self._wake = wake
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._items)

    def put(self, item: T) -> None:
        with self._lock:
            first = not self._items
            self.dropped += len(self._items) == self._items.maxlen
            self._items.append(item)
        if first:
            self._wake()

    def take(self, most: int) -> list[T]:
        with self._lock:
            items = [self._items.popleft() for _ in range(min(most, len(self._items)))]
            more = bool(self._items)
        if more:
            self._wake()
        return items


class Waker:
    """A descriptor that another thread can make readable."""

    def __init__(self) -> None:
        self._reading, self._writing = map(not_inherited, socket.socketpair())
        self._reading.setblocking(False)
        self._writing.setblocking(False)

    def fileno(self) -> int:
        return self._reading.fileno()

    def wake(self) -> None:
        with suppress(OSError):  # it is readable already, or closed
            self._writing.send(b"!")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self._reading.recv(4096)

    def close(self) -> None:
        self._reading.close()
        self._writing.close()
