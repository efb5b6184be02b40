"""How a node's store gets written, which a slow disk can take seconds over."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Disk:
    """Writes at once. A driver's subclass may write elsewhere, so that frames and the time need not wait."""

    busy = False  # until the latest write's `then` is called

    def write(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """A later write takes the place of one that has not begun."""
        then(work())

    def wait(self) -> None:
        """Until all is written."""


DIRECT = Disk()
