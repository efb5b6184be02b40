"""A forked child has none of a node's threads, so it must not keep the node's locks and sockets either."""

import os
from typing import Protocol, TypeVar
from weakref import WeakSet


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


T = TypeVar("T", bound=_HasDescriptor)

_private: WeakSet[_HasDescriptor] = WeakSet()


def not_inherited(file: T) -> T:
    """In a child its descriptor leads nowhere. It stays open, so that closing it later is harmless."""
    _private.add(file)
    return file


def _let_go() -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (file.fileno() for file in _private):
        if descriptor >= 0:
            os.dup2(nowhere, descriptor, inheritable=False)
    os.close(nowhere)
    _private.clear()


class Descriptor:
    """For what Python has no file object for, such as a folder."""

    def __init__(self, number: int) -> None:
        self._number = number

    def fileno(self) -> int:
        return self._number

    def close(self) -> None:
        number, self._number = self._number, -1
        os.close(number)


os.register_at_fork(after_in_child=_let_go)
