"""Work that can take a second: on the device key in a secure element or a TPM, or on the disk."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class UnderwayError(Exception):
    """The message must wait. Whoever gave it to the agent sets `then`, which should give it again."""

    def __init__(self) -> None:
        self.then: Callable[[], object] = lambda: None


class Errands:
    """Does the work at once. A driver's subclass may do it elsewhere, so that frames need not wait."""

    def run(self, ticket: object, work: Callable[[], T]) -> T:
        """`ticket` names the work. After an UnderwayError, all before this call is done again."""
        return work()

    def wait(self) -> None:
        """Until no work is under way."""


AT_ONCE = Errands()
