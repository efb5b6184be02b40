"""What a PDU holds: signals, another PDU under a MAC, alternatives, or several PDUs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from xml.etree.ElementTree import Element

from dbc.config.schema import E2eTable
from dbc.container import LONG_HEADER, NO_HEADER, SHORT_HEADER, Container, Slot
from dbc.database import Signal
from dbc.e2e import moved
from dbc.formats.arxml.e2e import Protections
from dbc.formats.arxml.ends import Parties, Ports
from dbc.formats.arxml.model import Model, Unreadable
from dbc.formats.arxml.security import key_of, security_of
from dbc.formats.arxml.signals import BIG_ENDIAN, MAX_BIT, Note, Signals
from dbc.limits import MAX_NESTING, MAX_PDU_BYTES, MAX_SIGNALS
from dbc.services import DIAGNOSTICS, NETWORK_MANAGEMENT, XCP

HEADER_TYPES = {"NO-HEADER": NO_HEADER, "SHORT-HEADER": SHORT_HEADER, "LONG-HEADER": LONG_HEADER}
HEADER_IDS = {SHORT_HEADER: "HEADER-ID-SHORT-HEADER", LONG_HEADER: "HEADER-ID-LONG-HEADER"}
_MAY_HOLD_SECURED = ("SECURED-I-PDU", "CONTAINER-I-PDU", "MULTIPLEXED-I-PDU")
_SERVICES = {"NM-PDU": NETWORK_MANAGEMENT, "DCM-I-PDU": DIAGNOSTICS, "XCP-PDU": XCP}
_TIMINGS = (
    *(
        f"I-PDU-TIMING-SPECIFICATIONS/*/TRANSMISSION-MODE-DECLARATION/TRANSMISSION-MODE-{mode}-TIMING"
        "/CYCLIC-TIMING/TIME-PERIOD/VALUE"
        for mode in ("TRUE", "FALSE")
    ),
    "I-PDU-TIMING-SPECIFICATION/CYCLIC-TIMING/REPEATING-TIME/VALUE",
)


@dataclass
class Content:
    """Under a MAC, its `length` and its signals are those of the payload."""

    element: Element
    name: str
    length: int
    ends: Parties = field(default_factory=Parties)
    signals: list[Signal] = field(default_factory=list)
    cycle_ms: float | None = None
    service: str = ""
    security: dict[str, Any] = field(default_factory=dict)
    key: str = ""
    e2e: E2eTable | None = None
    payload: Element | None = None  # of a secured PDU
    varies: bool = False  # in length
    container: Container | None = None
    members: list["Content"] = field(default_factory=list)  # one for each of the container's slots
    unsupported: list[tuple[Element, str]] = field(default_factory=list)

    @property
    def is_secured(self) -> bool:
        """Or holds anything that is."""
        return bool(self.security or self.unsupported) or any(each.is_secured for each in self.members)

    def refuse(self, secured: "Content", why: object, where: Element | None = None) -> None:
        text = f"the secured PDU {secured.name} is not verified: {why}"
        self.unsupported.append((secured.element if where is None else where, text))

    @property
    def wire_bytes(self) -> int:
        bits = sum(self.security.get(key, 0) for key in ("freshness_bits", "mac_bits", "link_bits"))
        return int(self.security.get("header_bytes", 0) + self.length + (bits + 7) // 8)


class Pdus:
    """`met` has every PDU that has been read."""

    def __init__(self, model: Model, ports: Ports, note: Note) -> None:
        self._model, self._ports, self._note = model, ports, note
        self._signals, self._signals_left = Signals(model, note), MAX_SIGNALS
        self._protections = Protections(model)
        self.met: set[Element] = set()
        systems = model.of_kind("SYSTEM")
        orders = (model.word(system, "CONTAINER-I-PDU-HEADER-BYTE-ORDER") for system in systems)
        self._little_endian_headers = "MOST-SIGNIFICANT-BYTE-LAST" in orders

    def at(self, reference: Element, depth: int = 0) -> Content:
        """A reference may lead to a PDU, or to its triggering."""
        try:
            target = self._model.follow(reference)
            for reference in self._model.all(target, "I-PDU-REF"):
                target = self._model.follow(reference)
            if target.tag.endswith("PDU-TRIGGERING"):
                raise Unreadable(target, f"{self._model.name(target)} names no PDU")
        except Unreadable as error:
            content = Content(reference, (reference.text or "").rpartition("/")[2][:100], 0)
            if reference.get("DEST") in (*_MAY_HOLD_SECURED, "PDU-TRIGGERING"):
                content.unsupported.append((reference, f"a PDU that may be secured is not verified: {error}"))
            else:
                self._note(reference, "left_out", f"left out the signals of {content.name}, since {error}")
            return content
        return self.read(target, depth)

    def read(self, pdu: Element, depth: int = 0) -> Content:
        model = self._model
        content = Content(pdu, model.name(pdu), 0, self._ports.of_pdu(pdu))
        self.met.add(pdu)
        self._signals_left -= 1  # so that PDUs which hold each other come to an end too
        try:
            if depth > MAX_NESTING or self._signals_left < 0:
                raise Unreadable(pdu, f"it holds itself, or the bus has more than {MAX_SIGNALS:,} signals")
            content.length = self._length(pdu)
            match pdu.tag:
                case "SECURED-I-PDU":
                    return self._secured(content, depth + 1)
                case "CONTAINER-I-PDU":
                    return self._container(content, depth + 1)
                case "MULTIPLEXED-I-PDU":
                    return self._multiplexed(content, depth + 1)
            return self._plain(content)
        except Unreadable as error:
            if pdu.tag in _MAY_HOLD_SECURED:
                content.unsupported.append((error.element, f"{content.name} cannot be read, since {error}"))
            else:
                self._note(error.element, "left_out", f"left out the signals of {content.name}: {error}")
            return content

    def side_by_side(self, frame: Content, placed: Sequence[tuple[Slot, Content]]) -> Content:
        """A frame's several PDUs. If any is secured, the frame is a container with no headers."""
        if any(content.is_secured or content.container for _, content in placed):
            return self._filled(frame, Container(NO_HEADER, frame.length, ()), placed)
        for slot, content in placed:
            frame.signals += shifted(content.signals, slot.place)
            frame.service = frame.service or content.service
            if content.e2e and frame.e2e:
                text = f"left out the E2E protection of {content.name}: {frame.name} has another"
                self._note(content.element, "left_out", text)
            elif content.e2e:
                frame.e2e = moved(content.e2e, content.length, slot.place)
        return _holding(frame, [content for _, content in placed])

    def _length(self, pdu: Element) -> int:
        length = self._model.whole(pdu, "LENGTH", MAX_BIT) or 0
        in_bits = self._model.first(self._model.files[0].root, "TOP-LEVEL-PACKAGES") is not None  # AUTOSAR 3
        return min((length + 7) // 8 if in_bits else length, MAX_PDU_BYTES)

    def _plain(self, content: Content) -> Content:
        model, pdu = self._model, content.element
        for element, signal in self._signals.of(pdu):
            ends = self._ports.of_signal(element)
            content.signals.append(replace(signal, receivers=ends.receivers))
            content.ends = content.ends.or_else(ends).plus(Parties((), ends.receivers))
        self._signals_left -= len(content.signals)
        periods = [period for route in _TIMINGS if (period := model.number(pdu, route) or 0) > 0]
        content.cycle_ms = max(round(1000 * min(periods), 6), 0.01) if periods else None
        content.service = _SERVICES.get(pdu.tag) or (XCP if model.word(pdu, "CATEGORY") == "XCP" else "")
        content.varies = model.is_set(pdu, "HAS-DYNAMIC-LENGTH")
        try:
            content.e2e = self._protections.of(pdu, content.length)
        except Unreadable as error:
            self._note(error.element, "left_out", f"left out the E2E protection of {content.name}: {error}")
        return content

    def _secured(self, outer: Content, depth: int) -> Content:
        model, pdu = self._model, outer.element
        triggerings = self._ports.triggerings.get(pdu, [])
        if (reference := model.first(pdu, "PAYLOAD-REF")) is None:
            raise Unreadable(pdu, "it has no PAYLOAD-REF")
        inner = self.at(reference, depth)
        content = replace(inner, element=pdu, name=outer.name, payload=inner.element)
        content.ends = outer.ends.or_else(inner.ends).plus(Parties((), inner.ends.receivers))
        content.varies |= any(
            model.is_set(pdu, f) for f in ("HAS-DYNAMIC-LENGTH", "DYNAMIC-RUNTIME-LENGTH-HANDLING")
        )
        try:
            if inner.security:
                raise Unreadable(pdu, "its payload is secured already")
            if inner.element.tag.endswith("-REF"):
                raise Unreadable(reference, "its payload is in none of the files")
            content.security, content.key = security_of(model, pdu, triggerings), key_of(model, triggerings)
        except Unreadable as error:
            content.refuse(content, error, error.element)
            content.length = max(content.length, outer.length)
        return content

    def _multiplexed(self, content: Content, depth: int) -> Content:
        model, pdu = self._model, content.element
        statics = [*model.all(pdu, "STATIC-PARTS/*/I-PDU-REF"), *model.all(pdu, "STATIC-PART/I-PDU-REF")]
        dynamics = [*model.all(pdu, "DYNAMIC-PARTS/*"), *model.all(pdu, "DYNAMIC-PART")]
        choices = [each for part in dynamics for each in model.all(part, "DYNAMIC-PART-ALTERNATIVES/*")]
        parts = [(None, self.at(reference, depth)) for reference in statics]
        chosen = [(each, self.at(to, depth)) for each in choices for to in model.all(each, "I-PDU-REF")]
        for _, part in (*parts, *chosen):
            if part.is_secured:
                content.refuse(part, f"it is a part of the multiplexed {content.name}")
        try:
            content.signals = self._alternatives(content, chosen)
        except Unreadable as error:
            self._note(error.element, "left_out", f"left out the alternatives of {content.name}: {error}")
        content.signals += (signal for _, part in parts for signal in part.signals)
        return _holding(content, [part for _, part in (*parts, *chosen)])

    def _alternatives(self, content: Content, chosen: list[tuple[Element, Content]]) -> list[Signal]:
        model, pdu = self._model, content.element
        selector = Signal(
            f"{content.name}_selector",
            model.required(pdu, "SELECTOR-FIELD-START-POSITION", MAX_BIT),
            model.required(pdu, "SELECTOR-FIELD-LENGTH", 64),
            big_endian=model.word(pdu, "SELECTOR-FIELD-BYTE-ORDER") == BIG_ENDIAN,
            is_selector=True,
        )
        drawn: list[Signal] = []  # each alternative has the selector as a signal of its own
        signals: dict[tuple[str, int], Signal] = {}
        for choice, part in chosen:
            code = model.required(choice, "SELECTOR-FIELD-CODE", 1 << 64)
            selector.start_value = (
                code if model.is_set(choice, "INITIAL-DYNAMIC-PART") else selector.start_value
            )
            for signal in part.signals:
                if (signal.start, signal.length) == (selector.start, selector.length):
                    drawn.append(signal)
                elif signal.selector:
                    signals[f"{code} {signal.name}", signal.start] = signal
                else:
                    known = signals.setdefault((signal.name, signal.start), signal)
                    known.selected_by = [*(known.selected_by or ()), code]
        if len({signal.name for signal in drawn}) == 1:
            selector.name = drawn[0].name
        selector.choices = {n: text for each in drawn for n, text in (each.choices or {}).items()} or None
        return [
            selector,
            *(replace(each, selector=each.selector or selector.name) for each in signals.values()),
        ]

    def _container(self, content: Content, depth: int) -> Content:
        model, pdu = self._model, content.element
        if (header_bytes := HEADER_TYPES.get(model.word(pdu, "HEADER-TYPE"))) is None:
            raise Unreadable(pdu, "it has no HEADER-TYPE that secoc knows")
        container = Container(
            header_bytes,
            content.length,
            (),
            "little" if self._little_endian_headers else "big",
            model.whole(pdu, "THRESHOLD-SIZE", MAX_BIT),
            model.whole(pdu, "UNUSED-BIT-PATTERN", 0xFF) or 0,
        )
        listed = [(each, each) for each in model.all(pdu, "CONTAINED-PDU-TRIGGERING-REFS/*")]
        for props in model.all(pdu, "CONTAINED-I-PDU-TRIGGERING-PROPSS/*"):
            listed += [(each, props) for each in model.all(props, "CONTAINED-PDU-TRIGGERING-REF")]
        placed = []
        for reference, props in listed:
            member = self.at(reference, depth)
            try:
                own = model.first(member.element, "CONTAINED-I-PDU-PROPS") if props is reference else props
                placed.append((self._slot(pdu, header_bytes, member, own), member))
            except Unreadable as error:
                self._leave_out(content, member, error)
        content.varies = bool(header_bytes)
        return self._filled(content, container, placed)

    def _slot(self, pdu: Element, header_bytes: int, member: Content, props: Element | None) -> Slot:
        model, tag = self._model, HEADER_IDS.get(header_bytes, "OFFSET")
        if (place := model.whole(props, tag, 0xFFFF_FFFF)) is None:
            raise Unreadable(member.element, f"it has no {tag}")
        timeouts = (model.number(props, "TIMEOUT") or 0, model.number(pdu, "CONTAINER-TIMEOUT") or 0)
        wait_s = min((each for each in timeouts if each > 0), default=0)
        at_once = model.word(props, "TRIGGER") == "ALWAYS" or "FIRST" in model.word(pdu, "CONTAINER-TRIGGER")
        update_bit = None if header_bytes else model.whole(props, "UPDATE-INDICATION-BIT-POSITION", MAX_BIT)
        return Slot(member.name, member.wire_bytes, place, update_bit, 0 if at_once else 1000 * wait_s)

    def _filled(
        self, content: Content, container: Container, placed: Iterable[tuple[Slot, Content]]
    ) -> Content:
        for slot, member in placed:
            if why := "it is a container within a container" if member.container else container.misfit(slot):
                self._leave_out(content, member, Unreadable(member.element, why))
            else:
                container = replace(container, slots=(*container.slots, slot))
                content.members.append(member)
        content.container = container
        return _holding(content, content.members)

    def _leave_out(self, outer: Content, member: Content, error: Unreadable) -> None:
        if member.unsupported:
            outer.unsupported += member.unsupported
        elif member.is_secured:
            outer.refuse(member, f"in {outer.name}, {error}", error.element)
        else:
            self._note(error.element, "left_out", f"left out {member.name} of {outer.name}: {error}")


def shifted(signals: Iterable[Signal], offset_bytes: int) -> list[Signal]:
    return [replace(signal, start=signal.start + 8 * offset_bytes) for signal in signals]


def _holding(content: Content, parts: list[Content]) -> Content:
    content.cycle_ms = min((part.cycle_ms for part in parts if part.cycle_ms), default=None)
    inner = Parties()
    for part in parts:
        inner = inner.plus(part.ends)
    content.ends = content.ends.or_else(inner).plus(Parties((), inner.receivers))
    return content
