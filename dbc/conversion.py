"""Read and write one signal's bits, and judge whether its values carry over into another signal."""

import math
import struct
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from dbc.database import Signal
from dbc.errors import folded, readable, some, suggest

Value = float | str  # a physical value, or a label

_FLOATS = {16: struct.Struct(">e"), 32: struct.Struct(">f"), 64: struct.Struct(">d")}
_SAME_UNITS = {
    "kph": "km/h",
    "kmh": "km/h",
    "1/min": "rpm",
    "degc": "°c",
    "deg": "°",
    "percent": "%",
    "-": "",
}


class Span(NamedTuple):
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}"

    def holds(self, value: float, slack: float = 0) -> bool:
        return self.low - slack <= value <= self.high + slack


class Bitfield:
    """Where a signal lies. It takes a fraction of cantools' time, and a gateway need not load that."""

    def __init__(self, signal: Signal) -> None:
        self.start, self.end = signal.byte_span.start, signal.byte_span.stop
        self._order: Literal["big", "little"] = "big" if signal.big_endian else "little"
        self._shift = (
            8 * self.end - (signal.start ^ 7) - signal.length if signal.big_endian else signal.start % 8
        )
        self._mask = (1 << signal.length) - 1
        self._sign = 1 << (signal.length - 1) if signal.signed and not signal.floating else 0
        self._float = _FLOATS.get(signal.length) if signal.floating else None

    def read(self, data: bytes) -> float:
        bits = (int.from_bytes(data[self.start : self.end], self._order) >> self._shift) & self._mask
        if self._float:
            return float(self._float.unpack(bits.to_bytes(self._float.size))[0])
        return (bits ^ self._sign) - self._sign

    def write(self, data: bytearray, raw: float) -> None:
        bits = int.from_bytes(self._float.pack(raw)) if self._float else int(raw) & self._mask
        others = int.from_bytes(data[self.start : self.end], self._order) & ~(self._mask << self._shift)
        data[self.start : self.end] = (others | (bits << self._shift)).to_bytes(
            self.end - self.start, self._order
        )


def raw_span(signal: Signal) -> Span:
    if signal.floating:
        largest = {16: 65504.0, 32: 3.4e38}.get(signal.length, 1.7e308)
        return Span(-largest, largest)
    lowest = -(1 << (signal.length - 1)) if signal.signed else 0
    return Span(lowest, lowest + (1 << signal.length) - 1)


def span_of(signal: Signal) -> Span:
    """The physical values that its bits and its stated range allow, without the labels at their ends."""
    low, high = raw_span(signal)
    labels = () if is_enumeration(signal) else signal.choices or ()
    while high in labels and high > low:
        high -= 1
    while low in labels and low < high:
        low += 1
    low, high = sorted(physical(signal, raw) for raw in (low, high))
    if signal.minimum is not None and signal.maximum is not None and signal.minimum < signal.maximum:
        low, high = max(low, signal.minimum), min(high, signal.maximum)
    return Span(low, high)


def physical(signal: Signal, raw: float) -> float:
    return raw * signal.scale + signal.offset


def raw_of(signal: Signal, value: Value) -> float:
    """Raises ValueError if it has no such value."""
    if isinstance(value, str):
        labels = {readable(text): raw for raw, text in (signal.choices or {}).items()}
        if (found := _by_label(signal).get(folded(value))) is None:
            raise ValueError(f"{signal.name} has no value {value!r}{suggest(value, labels)}")
        return found
    raw = (value - signal.offset) / signal.scale if signal.scale else math.inf
    if not (math.isfinite(raw) and raw_span(signal).holds(raw if signal.floating else round(raw))):
        raise ValueError(f"{value:g} does not fit the {signal.length} bits of {signal.name}")
    return raw if signal.floating else round(raw)


def is_enumeration(signal: Signal) -> bool:
    """Whether its labels are all that it means, and not a few special values of a quantity."""
    has_no_measure = not _unit(signal) and (signal.scale, signal.offset) == (1, 0)
    labelled = sorted(signal.choices or ())
    return has_no_measure and bool(labelled) and (signal.length <= 4 or (labelled[0] <= 1 < len(labelled)))


def translation(near: Signal, far: Signal, given: Mapping[str, Value]) -> dict[int, float]:
    """The far raw value for each near label that has one. `given` comes before equal labels."""
    for label in given:
        raw_of(near, label)
    known, stated = _by_label(far), {folded(label): raw_of(far, value) for label, value in given.items()}
    table: dict[int, float] = {}
    for raw, text in (near.choices or {}).items():
        label = folded(readable(text))
        if label in stated:
            table[raw] = stated[label]
        elif folded((far.choices or {}).get(raw, "")) == folded(text):  # several values may share a label
            table[raw] = raw
        elif label in known:
            table[raw] = known[label]
    return table


def contradictions(near: Signal, far: Signal, table: Mapping[int, float]) -> Iterator[str]:
    """Why the far signal would mean something else than the near one."""
    if _unit(near) and _unit(far) and _unit(near) != _unit(far):
        yield f"its unit is {readable(far.unit)}, and its source's {readable(near.unit)}; make the DBCs agree"
    if lost := [readable(text) for raw, text in (near.choices or {}).items() if raw not in table]:
        yield f"it has no value for {some(lost)}; give each one under `values`"
    elif is_enumeration(far) and _unit(near):
        yield "it is a table of labels, and its source a quantity"


def overflow(near: Signal, far: Signal, stated: Span | None) -> str:
    """Why some values of the near signal would not fit the far one."""
    if is_enumeration(near):
        return ""
    taken, room = stated or span_of(near), span_of(far)
    if all(room.holds(end, abs(far.scale) / 2) for end in taken):
        return ""
    return f"it takes {room}, and its source {taken}; widen it, or say under `range` what can occur"


def _by_label(signal: Signal) -> dict[str, int]:
    return {folded(readable(text)): raw for raw, text in sorted((signal.choices or {}).items(), reverse=True)}


def _unit(signal: Signal) -> str:
    """Letter case tells milli from mega, but DBCs differ in it far more often than in that."""
    unit = folded(signal.unit).replace(" ", "")
    return _SAME_UNITS.get(unit, unit)
