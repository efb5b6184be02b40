"""Write signals, with their types, scales and units."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from xml.etree.ElementTree import Element

from dbc.database import Signal
from dbc.formats.arxml.tree import Named, add, refer
from dbc.meaning import bits_of

_PROPS = "SW-DATA-DEF-PROPS-VARIANTS/SW-DATA-DEF-PROPS-CONDITIONAL"


def byte_order(*, big_endian: bool) -> str:
    return f"MOST-SIGNIFICANT-BYTE-{'FIRST' if big_endian else 'LAST'}"


def runs_of(signals: Iterable[Signal], length: int) -> Iterator[tuple[int, int]]:
    """The first bit and the length of each stretch that these signals use."""
    used = 0
    for signal in signals:
        used |= bits_of(signal, length)
    for is_used, run in groupby(range(8 * length), key=lambda bit: used >> bit & 1):
        if is_used:
            bits = list(run)
            yield bits[0], len(bits)


class SignalWriter:
    def __init__(self, file: Named) -> None:
        self._file = file
        self._shared: dict[object, Named] = {}

    def write(self, bus: str, message: str, signal: Signal) -> Named:
        """In packages of its message, since two messages may have signals of one name."""
        own, system = (
            self._file.package(kind).package(bus).package(message).new(tag, signal.name)
            for kind, tag in (("Signals", "I-SIGNAL"), ("SystemSignals", "SYSTEM-SIGNAL"))
        )
        system.describe(signal.comment)
        system.add("DYNAMIC-LENGTH", False)
        refer(system.add(f"PHYSICAL-PROPS/{_PROPS}"), "COMPU-METHOD-REF", self._method(signal))
        own.add("DATA-TYPE-POLICY", "LEGACY")
        own.add("INIT-VALUE/NUMERICAL-VALUE-SPECIFICATION/VALUE", _number(signal.start_value))
        own.add("LENGTH", signal.length)
        refer(own.add(f"NETWORK-REPRESENTATION-PROPS/{_PROPS}"), "BASE-TYPE-REF", self._type(signal))
        own.refer("SYSTEM-SIGNAL-REF", system)
        return own

    def _type(self, signal: Signal) -> Named:
        size = next((size for size in (8, 16, 32, 64) if size >= signal.length), signal.length)
        name, encoding = (
            ("float", "IEEE754") if signal.floating else ("sint", "2C") if signal.signed else ("uint", "NONE")
        )
        if (name, size) not in self._shared:
            self._shared[name, size] = kind = self._file.package("BaseTypes").new(
                "SW-BASE-TYPE", f"{name}{size}"
            )
            kind.add("CATEGORY", "FIXED_LENGTH")
            kind.add("BASE-TYPE-SIZE", size)
            kind.add("BASE-TYPE-ENCODING", encoding)
        return self._shared[name, size]

    def _unit(self, text: str) -> Named:
        if text not in self._shared:
            self._shared[text] = self._file.package("Units").new("UNIT", text)
            self._shared[text].add("DISPLAY-NAME", text)
        return self._shared[text]

    def _method(self, signal: Signal) -> Named:
        labels = tuple((n, text) for n, text in (signal.choices or {}).items() if text.strip())
        key = signal.scale, signal.offset, signal.minimum, signal.maximum, signal.unit, labels
        if key in self._shared:
            return self._shared[key]
        self._shared[key] = method = self._file.package("CompuMethods").new("COMPU-METHOD", signal.name)
        is_linear = (signal.scale, signal.offset) != (1, 0) or signal.minimum is not None or not labels
        kinds = {
            (True, True): "SCALE_LINEAR_AND_TEXTTABLE",
            (True, False): "LINEAR",
            (False, True): "TEXTTABLE",
        }
        method.add("CATEGORY", kinds[is_linear, bool(labels)])
        if signal.unit.strip():
            method.refer("UNIT-REF", self._unit(signal.unit))
        scales = method.add("COMPU-INTERNAL-TO-PHYS/COMPU-SCALES")
        if is_linear:
            ends = [end for end in (signal.minimum, signal.maximum) if end is not None and signal.scale]
            coefficients = add(
                _scale(scales, sorted((end - signal.offset) / signal.scale for end in ends)),
                "COMPU-RATIONAL-COEFFS",
            )
            for part, number in (
                ("NUMERATOR", signal.offset),
                ("NUMERATOR", signal.scale),
                ("DENOMINATOR", 1),
            ):
                add(coefficients, f"COMPU-{part}/V", _number(number))
        for number, text in labels:
            add(_scale(scales, [number, number]), "COMPU-CONST/VT", text)
        return method


def _scale(scales: Element, limits: list[float]) -> Element:
    scale = add(scales, "COMPU-SCALE")
    for end, limit in zip(("LOWER", "UPPER"), limits, strict=False):
        add(scale, f"{end}-LIMIT", _number(round(limit, 6))).set("INTERVAL-TYPE", "CLOSED")
    return scale


def _number(number: float) -> float:
    return int(number) if abs(number) < 1 << 65 and not number % 1 else number
