"""The signals of a PDU, with their types, scales and labels."""

from collections.abc import Callable, Iterator
from typing import Any
from xml.etree.ElementTree import Element

from dbc.database import Signal
from dbc.formats.arxml.model import Model, Unreadable, number_in
from dbc.limits import MAX_PDU_BYTES

Note = Callable[[Element, str, str], None]  # where, the repair's kind, and its text

MAX_BIT = 8 * MAX_PDU_BYTES
BIG_ENDIAN = "MOST-SIGNIFICANT-BYTE-FIRST"
_MAPPINGS = "I-SIGNAL-TO-PDU-MAPPINGS|I-SIGNAL-TO-I-PDU-MAPPINGS|SIGNAL-TO-PDU-MAPPINGS/*"
_PROPS = "SW-DATA-DEF-PROPS-VARIANTS/*"


class Signals:
    def __init__(self, model: Model, note: Note) -> None:
        self._model, self._note = model, note
        self._conversions: dict[Element, dict[str, Any]] = {}

    def of(self, pdu: Element) -> Iterator[tuple[Element, Signal]]:
        """Each with its I-SIGNAL."""
        model = self._model
        for mapping in mappings_of(model, pdu):
            try:
                if (reference := model.first(mapping, "I-SIGNAL-REF|SIGNAL-REF")) is not None:
                    element = model.follow(reference)
                    system = model.target(element, "SYSTEM-SIGNAL-REF")
                    if system is None or system.tag == "SYSTEM-SIGNAL":  # AUTOSAR 3 maps groups so too
                        yield element, self._signal(mapping, element, system)
            except Unreadable as error:
                self._note(error.element, "left_out", f"left out the signal {model.name(mapping)}: {error}")

    def _signal(self, mapping: Element, element: Element, system: Element | None) -> Signal:
        model = self._model
        length = model.whole(element, "LENGTH", MAX_BIT) or model.whole(system, "LENGTH", MAX_BIT)
        if not length:
            raise Unreadable(element, "it has no LENGTH")
        on_the_wire = model.first(element, f"NETWORK-REPRESENTATION-PROPS/{_PROPS}")
        places = (
            model.first(system, f"PHYSICAL-PROPS/{_PROPS}"),
            model.first(model.target(system, "DATA-TYPE-REF"), "SW-DATA-DEF-PROPS"),
            on_the_wire,
        )
        method = next((each for at in places for each in model.targets(at, "COMPU-METHOD-REF")), None)
        unit = next((each for at in (*places, method) for each in model.targets(at, "UNIT-REF")), None)
        encoding = self._encoding(on_the_wire, model.name(element))
        return Signal(
            name=model.name(element),
            start=model.required(mapping, "START-POSITION", MAX_BIT),
            length=length,
            big_endian=model.word(mapping, "PACKING-BYTE-ORDER") == BIG_ENDIAN,
            signed=encoding in ("2C", "1C", "SM"),
            floating=encoding == "IEEE754",
            unit=model.text(unit, "DISPLAY-NAME").replace("NoUnit", ""),
            comment=model.description(system) or model.description(element),
            start_value=self._start_value(element, system),
            **({} if method is None else self._conversion(method)),
        )

    def _encoding(self, props: Element | None, name: str) -> str:
        try:
            types = map(self._model.follow, self._model.all(props, "BASE-TYPE-REF"))
            return self._model.word(next(types, None), "BASE-TYPE-ENCODING")
        except Unreadable as error:
            self._note(error.element, "signal", f"{name} is taken as unsigned, since {error}")
            return ""

    def _start_value(self, element: Element, system: Element | None) -> float:
        model, plain = self._model, "NUMERICAL-VALUE-SPECIFICATION/VALUE"
        constant = model.target(element, "INIT-VALUE/CONSTANT-REFERENCE/CONSTANT-REF")
        places = (
            (element, f"INIT-VALUE/{plain}"),
            (constant, f"VALUE-SPEC/{plain}"),
            (model.target(system, "INIT-VALUE-REF"), "VALUE"),
        )
        try:
            return next(filter(None, (model.number(*place) for place in places)), 0)
        except Unreadable:  # a text or an array, which no DBC could hold either
            return 0

    def _conversion(self, method: Element) -> dict[str, Any]:
        if method not in self._conversions:
            try:
                self._conversions[method] = self._read_conversion(method)
            except Unreadable as error:
                text = f"signals that use {self._model.name(method)} keep their raw values, since {error}"
                self._note(error.element, "signal", text)
                self._conversions[method] = {}
        return self._conversions[method]

    def _read_conversion(self, method: Element) -> dict[str, Any]:
        """As fields of a `Signal`."""
        model, choices, lines = self._model, dict[int, str](), []
        scales = model.all(method, "COMPU-INTERNAL-TO-PHYS/COMPU-SCALES/*")
        if any(model.text(scale, "MASK") for scale in scales):
            raise Unreadable(method, "its labels are for single bits")
        if not scales and model.all(method, "COMPU-PHYS-TO-INTERNAL/COMPU-SCALES/*"):
            raise Unreadable(method, "it converts only from physical values")
        for scale in scales:
            low, high = model.number(scale, "LOWER-LIMIT"), model.number(scale, "UPPER-LIMIT")
            if label := model.text(scale, "COMPU-CONST/VT"):
                choices |= dict.fromkeys(self._labelled(scale, label, low, high), label)
            else:
                lines.append((self._line(scale), low, high))
        if len({line for line, _, _ in lines}) > 1:
            raise Unreadable(method, "its scale has several segments")
        conversion: dict[str, Any] = {"choices": choices or None}
        if lines:
            (factor, offset), _, _ = lines[0]
            ends = [end * factor + offset for _, *pair in lines for end in pair if end is not None]
            conversion |= {"scale": factor, "offset": offset}
            conversion |= {"minimum": min(ends), "maximum": max(ends)} if len(ends) > 1 else {}
        return conversion

    def _labelled(self, scale: Element, label: str, low: float | None, high: float | None) -> range:
        ends = [end for end in (low, high) if end is not None]
        if len(set(ends)) == 1 and not ends[0] % 1:
            return range(int(ends[0]), int(ends[0]) + 1)
        self._note(scale, "left_out", f"left out the label {label[:40]!r}, which is not for one whole value")
        return range(0)

    def _line(self, scale: Element) -> tuple[float, float]:
        """Its factor and its offset."""
        if self._model.first(scale, "COMPU-CONST") is not None:
            raise Unreadable(scale, "it is a table of numbers")
        above, below = (
            [number_in(each) or 0 for each in self._model.all(scale, f"COMPU-RATIONAL-COEFFS/COMPU-{part}/V")]
            for part in ("NUMERATOR", "DENOMINATOR")
        )
        above, below = above or [0, 1], below or [1]
        if len(above) < 2 or not (above[1] and below[0]) or any(above[2:] + below[1:]):
            raise Unreadable(scale, "its scale is not linear")
        return above[1] / below[0], above[0] / below[0]


def mappings_of(model: Model, pdu: Element) -> list[Element]:
    return model.all(pdu, _MAPPINGS)
