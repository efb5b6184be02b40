"""What every freshness scheme does, and how a car maker's own is plugged in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from dbc.errors import SecocError
from dbc.message import MAX_PLUGIN_CANDIDATES

OVERTAKEN_BY = 32  # frames; one that comes later still is not told from a forgery


class SendError(SecocError):
    """Nothing was sent. `reason` is the name under which that is counted."""

    def __init__(self, reason: str, text: str) -> None:
        super().__init__(text)
        self.reason = reason


@dataclass(frozen=True, kw_only=True)
class FreshnessContext:
    """What a plug-in's constructor is given."""

    data_id: int
    full_bits: int
    sent_bits: int
    options: Mapping[str, Any]  # `profile_options` in vehicle.toml
    clock: Callable[[], float]  # seconds since 1970; in `protect` and `verify`, the log's time
    load: Callable[[], int]  # what `save` stored last, also before a restart; 0 at first
    save: Callable[[int], None]  # on disk when it returns, so not for every frame


class Freshness(ABC):
    """The freshness of one message at one node, which either sends it or receives it."""

    @abstractmethod
    def next(self) -> int:
        """The full value for the next PDU. Raise SecocError to send nothing."""

    @abstractmethod
    def candidates(self, sent: int) -> Iterable[int]:
        """Unused full values that end in the bits `sent`, the likeliest first. Changes nothing."""

    @abstractmethod
    def accept(self, value: int) -> None:
        """A PDU has verified under `value`, which must never be a candidate again."""


class NoFreshness(Freshness):
    """AUTOSAR profile 2, which lets any replay through."""

    def next(self) -> int:
        return 0

    def candidates(self, sent: int) -> Iterable[int]:
        return (0,)

    def accept(self, value: int) -> None:
        pass


class Plugin(Freshness):
    """Holds a plug-in to the widths and to a bounded number of candidates."""

    def __init__(self, inner: Freshness, context: FreshnessContext) -> None:
        self._inner = inner
        self._end, self._mask = 1 << context.full_bits, (1 << context.sent_bits) - 1

    def next(self) -> int:
        value = self._inner.next()
        if not 0 <= value < self._end:
            raise SendError("counter_spent", "the freshness value does not fit freshness_full_bits")
        return value

    def candidates(self, sent: int) -> Iterable[int]:
        values = islice(self._inner.candidates(sent), MAX_PLUGIN_CANDIDATES)
        return [value for value in values if 0 <= value < self._end and (value & self._mask) == sent]

    def accept(self, value: int) -> None:
        self._inner.accept(value)
