"""How the bench sees whether an ECU has taken a frame."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence

from dbc.database import Signal
from dbc.errors import InputError, SecocError
from dbc.message import Message, Secured

Teach = Callable[
    [bytes, Callable[[], bool]], bool
]  # send this payload genuinely until that holds, if it does

_REMEMBERED_VALUES = 4096
_PALETTE = 3
_LESSONS = 5


class CannotTellError(SecocError):
    pass


class Probe(ABC):
    """The bench sends these `values` of its signal. `delay_s` is how long it may take to show one."""

    def __init__(self, message: Secured, signal: Signal | None, step: int = 1) -> None:
        self.message, self.signal = message, signal
        self.values = _palette(signal, step) if signal else []
        self.delay_s = 0.0

    @abstractmethod
    def learn(self, payloads: Sequence[bytes], teach: Teach) -> None:
        """Raises CannotTellError if genuine frames do not show."""

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def has_taken(self, payloads: Sequence[bytes]) -> bool:
        """Any of them, since `begin`."""

    def shows(self, payload: bytes, instead_of: bytes) -> bool:
        """Whether it could be seen that the ECU has taken this payload after that one."""
        return True

    def note_rest(self) -> None:  # noqa: B027
        """The message has been silent for longer than its time-out."""


class EchoProbe(Probe):
    """The ECU copies a signal into one that it sends. Give `hear` each payload of that one."""

    def __init__(self, message: Secured, signal: Signal, out: Message, copy: Signal) -> None:
        is_coarser = signal.scale and abs(copy.scale) > abs(signal.scale)
        super().__init__(message, signal, math.ceil(abs(copy.scale / signal.scale)) if is_coarser else 1)
        self.out, self._copy = out, copy.name
        self.delay_s = (out.cycle_ms or 0) / 1000
        self._seen: deque[object] = deque(maxlen=_REMEMBERED_VALUES)
        self._latest = self._before = self._at_rest = object()
        self._has_heard = False
        self._images: dict[object, object] = {}  # what it shows for each of `values`

    def hear(self, data: bytes) -> bool:
        """Returns whether the echo has changed."""
        before = self._latest
        if (value := self.out.decode(data).get(self._copy)) is not None:
            self._latest, self._has_heard = _plain(value), True
            self._seen.append(self._latest)
        return self._latest != before

    def learn(self, payloads: Sequence[bytes], teach: Teach) -> None:
        """The first round does not count, since it may show a value already. A hiccup costs another."""
        self._teach_each(payloads, teach)
        for _ in range(_LESSONS):
            changes = self._teach_each(payloads, teach)
            if all(changes) and len(set(self._images.values())) >= len(payloads):
                return
            if not any(changes):
                break
        if not self._has_heard:
            advice = "; check that it runs on this bus and has its keys"
            advice += "" if self.out.cycle_ms else ", and that it sends this cyclically, as a cycle_ms says"
            raise CannotTellError(f"the ECU has sent no {self.out.name} that the bench can read{advice}")
        assert self.signal
        raise CannotTellError(
            f"{self.out.name}.{self._copy} does not follow {self.message.name}.{self.signal.name}, so "
            "the ECU refuses genuine frames, or has other keys"
        )

    def begin(self) -> None:
        self._before = self._latest
        self._seen.clear()

    def has_taken(self, payloads: Sequence[bytes]) -> bool:
        news, values = set(self._seen.copy()) - {self._before}, set(map(self._value_in, payloads))
        if not values <= self._images.keys() and news - {self._at_rest}:
            return True
        return not news.isdisjoint(self._images[value] for value in values & self._images.keys())

    def shows(self, payload: bytes, instead_of: bytes) -> bool:
        return self._value_in(payload) not in (None, self._value_in(instead_of))

    def note_rest(self) -> None:
        self._at_rest = self._latest

    def _teach_each(self, payloads: Sequence[bytes], teach: Teach) -> list[bool]:
        """Returns whether each has changed the echo."""
        changes = []
        for payload in payloads:
            before, had_heard = self._latest, self._has_heard
            changes.append(teach(payload, lambda: self._latest != before) and had_heard)  # noqa: B023
            time.sleep(self.delay_s)
            self._images[self._value_in(payload)] = self._latest
        return changes

    def _value_in(self, payload: bytes) -> object:
        assert self.signal
        return _plain(
            self.message.decode(bytes(self.message.payload_bytes.start) + payload).get(self.signal.name)
        )


class CountProbe(Probe):
    """`read` gives how many frames of the message the ECU has taken."""

    def __init__(self, message: Secured, read: Callable[[], object]) -> None:
        usable = (each for each in message.definition.signals.values() if is_steerable(message, each))
        super().__init__(message, next(usable, None))
        self._read, self._before = read, object()

    def learn(self, payloads: Sequence[bytes], teach: Teach) -> None:
        self.begin()
        if not any(teach(payload, lambda: self.has_taken(payloads)) for payload in payloads):
            raise CannotTellError(
                "the count does not move, so the ECU refuses genuine frames, or has other keys"
            )

    def begin(self) -> None:
        self._before = self._count()

    def has_taken(self, payloads: Sequence[bytes]) -> bool:
        return self._count() != self._before

    def _count(self) -> object:
        try:
            return self._read()
        except Exception as error:  # it may be the user's own code
            raise CannotTellError(f"the probe has failed: {error}") from None


def is_steerable(message: Secured, signal: Signal) -> bool:
    span, covered = signal.byte_span, message.covered_bytes
    return (
        covered.start <= span.start
        and span.stop <= covered.stop
        and bool(signal.scale)
        and not signal.is_selector
    )


def _palette(signal: Signal, step: int) -> list[float]:
    """Small raw values within its range. If it can, it avoids 0 and the start value, which time-outs give."""
    most = (1 << (signal.length - signal.signed)) - 1
    limits = [(v - signal.offset) / signal.scale for v in (signal.minimum, signal.maximum) if v is not None]
    low, high = (min(limits), max(limits)) if len(set(limits)) == 2 else (0, most)
    first = max(math.ceil(low - 1e-9), 0)
    raws = [raw for raw in range(first, first + 6 * step, step) if raw <= min(high + 1e-9, most)]
    raws = raws if len(raws) > 1 else [0, -1 if signal.signed and not most else 1]
    if signal.floating:
        raws = list(range(first, first + 6 * step, step))
    plain = [raw for raw in raws if raw not in (0, signal.start_value)]
    chosen = (plain if len(plain) >= _PALETTE else raws)[:_PALETTE]
    if len(chosen) < 2:
        raise InputError(f"{signal.name} has no two values; name another signal")
    return [raw * signal.scale + signal.offset for raw in chosen]


def _plain(value: object) -> object:
    """A label of a value table cannot be put in a set."""
    return getattr(value, "value", value)
