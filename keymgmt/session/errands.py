"""Work on the device key, which takes a secure element or a TPM up to a second."""

from collections.abc import Callable, Hashable
from typing import TypeVar

T = TypeVar("T")


class UnderwayError(Exception):
    """The message must wait. Whoever gave it to the agent sets `then`, which should give it again."""

    def __init__(self) -> None:
        self.then: Callable[[], object] = lambda: None


class Errands:
    """Does the work at once. A driver's subclass may do it elsewhere, so that frames need not wait."""

    def run(self, ticket: Hashable, work: Callable[[], T]) -> T:
        """`ticket` names the work. Call this before changing anything, since it may raise UnderwayError."""
        return work()


AT_ONCE = Errands()
