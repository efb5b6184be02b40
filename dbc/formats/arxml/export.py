"""The secured vehicle as an AUTOSAR system description, or as one ECU's extract of it."""

from collections.abc import Iterable
from dataclasses import replace
from xml.etree.ElementTree import Element

from dbc.container import Container, Slot
from dbc.database import Definition, Signal
from dbc.errors import InputError
from dbc.formats import own_settings
from dbc.formats.arxml.export_signals import byte_order, runs_of
from dbc.formats.arxml.export_system import System
from dbc.formats.arxml.pdus import HEADER_IDS, HEADER_TYPES
from dbc.formats.arxml.security import HEADERS, NUMBERS
from dbc.formats.arxml.tree import Named, add, refer, refer_if, short_name
from dbc.formats.drawing import Drawn, frames_of, payload_of
from dbc.frames import EXTENDED, ID_MASK
from dbc.message import Message, Secured
from dbc.model import Bus, Vehicle

_SAID = {  # by the standard's own elements
    *(key for key, _ in NUMBERS.values()),
    *("container", "companion_id", "flow_control_id", "header_bytes", "length_bytes"),
}
Contained = tuple[Container, Slot] | None


def export_arxml(vehicle: Vehicle, node: str | None = None) -> bytes:
    system = System(node)
    for bus in vehicle.buses.values():
        if node in (None, *bus.nodes, *bus.legacy_nodes):
            _Cluster(system, bus).write(frames_of(vehicle, bus))
    return system.finish(vehicle)


class _Cluster:
    def __init__(self, system: System, bus: Bus) -> None:
        self._system, self._bus = system, bus
        is_j1939 = any(message.definition.j1939 for message in bus.messages.values())
        kind = "J-1939-CLUSTER" if is_j1939 else "CAN-CLUSTER"
        self._cluster = cluster = system.file.package("Clusters").new(kind, bus.name)
        system.elements.append(cluster)
        cluster.keep(own_settings.sync_text(bus.sync, short_name) if bus.sync else "")
        variant = cluster.add(f"{kind}-VARIANTS/{kind}-CONDITIONAL")
        add(variant, "BAUDRATE", bus.bitrate)
        self._channel = cluster.named("PHYSICAL-CHANNELS/CAN-PHYSICAL-CHANNEL", "Channel", variant)
        if bus.data_bitrate:
            add(variant, "CAN-FD-BAUDRATE", bus.data_bitrate)
        tags = ("COMM-CONNECTORS", "FRAME-TRIGGERINGS", "I-SIGNAL-TRIGGERINGS", "PDU-TRIGGERINGS")
        self._lists = {tag: self._channel.add(tag) for tag in tags}
        self._connectors: dict[str, Named] = {}
        self._triggerings: dict[Named, Named] = {}  # by PDU
        self._pdus: dict[int, Named] = {}  # by the frame's id
        self._transport: Named | None = None

    def write(self, frames: list[Drawn]) -> None:
        for drawn in frames:
            frame, message = drawn.frame, drawn.message or drawn.serves
            members = self._bus.containers.get(message, []) if message else []
            if self._concerns(frame, *filter(None, (message, *members))):
                self._frame(drawn, self._pdu_of(drawn))

    def _concerns(self, *ends: Definition | Message) -> bool:
        nodes = {node for each in ends for node in (*each.senders, *each.receivers)}
        nodes.update(node for each in ends if isinstance(each, Secured) for node in each.legacy_receivers)
        return self._system.node in (None, *nodes)

    def _pdu_of(self, drawn: Drawn) -> Named:
        """Session keys have no form in the standard, so such a message is only its frames."""
        frame, message = drawn.frame, drawn.message or drawn.serves
        if message is None or (isinstance(message, Secured) and message.has_session_key):
            return self._signal_pdu(frame, None)
        if not isinstance(message, Secured) or message.carrier not in ("companion", "isotp"):
            return self._pdu(message, None)
        if message.carrier == "companion":
            if drawn.message:
                self._pdus[frame.id] = self._payload(message, f"{message.name}_Payload", None)
                return self._pdus[frame.id]
            return self._secured(message, self._pdus[message.id], None)
        self._pdus[frame.id] = segments = self._system.new(
            "Pdus", self._bus.name, "N-PDU", f"{frame.name}_Segments"
        )
        segments.add("LENGTH", frame.length)
        self._trigger(segments, frame)
        if drawn.serves or message.flow_control_id is None:
            self._connect(message)
        return segments

    def _frame(self, drawn: Drawn, pdu: Named) -> None:
        definition, message = drawn.frame, drawn.message
        frame = self._system.new("Frames", self._bus.name, "CAN-FRAME", definition.name)
        frame.describe(definition.comment)
        frame.add("FRAME-LENGTH", definition.length)
        mapping = frame.named("PDU-TO-FRAME-MAPPINGS/PDU-TO-FRAME-MAPPING", pdu.name)
        mapping.add("PACKING-BYTE-ORDER", byte_order(big_endian=False))
        mapping.refer("PDU-REF", pdu)
        mapping.add("START-POSITION", 0)
        triggering = self._channel.named("CAN-FRAME-TRIGGERING", frame.name, self._lists["FRAME-TRIGGERINGS"])
        triggering.keep(self._own_settings(message) if message else own_settings.OWN_FRAME)
        self._ports(triggering, "FRAME-PORT", definition.senders, self._hearers(definition, message))
        triggering.refer("FRAME-REF", frame)
        refer_if(triggering.element, "PDU-TRIGGERINGS", "PDU-TRIGGERING-REF", self._triggerings[pdu])
        triggering.add("CAN-ADDRESSING-MODE", "EXTENDED" if definition.id & EXTENDED else "STANDARD")
        for way in ("RX", "TX"):
            triggering.add(f"CAN-FRAME-{way}-BEHAVIOR", "CAN-FD" if definition.fd else "CAN-20")
        triggering.add("IDENTIFIER", definition.id & ID_MASK)

    def _hearers(self, frame: Definition, message: Message | None) -> tuple[str, ...]:
        return frame.receivers + (message.legacy_receivers if isinstance(message, Secured) else ())

    def _own_settings(self, message: Message) -> str:
        is_drawn = not (isinstance(message, Secured) and message.has_session_key)
        return own_settings.text_for(self._bus, message, _SAID if is_drawn else (), short_name)

    def _pdu(self, message: Message, contained: Contained) -> Named:
        if isinstance(message, Secured):
            name = message.definition.alias or f"{message.name}_Payload"
            return self._secured(message, self._payload(message, name, None), contained)
        return self._payload(message, message.name, contained)

    def _payload(self, message: Message, name: str, contained: Contained) -> Named:
        definition = replace(payload_of(message), name=name)
        if not (container := message.container):
            return self._signal_pdu(definition, contained, message)
        members = zip(container.slots, self._bus.containers[message], strict=True)
        held = [self._triggerings[self._pdu(member, (container, slot))] for slot, member in members]
        pdu = self._begin("CONTAINER-I-PDU", name, container.length, None)
        for triggering in held:
            pdu.refer("CONTAINED-PDU-TRIGGERING-REFS/CONTAINED-PDU-TRIGGERING-REF", triggering)
        pdu.add("CONTAINER-TRIGGER", "DEFAULT-TRIGGER")
        pdu.add(
            "HEADER-TYPE", next(kind for kind, size in HEADER_TYPES.items() if size == container.header_bytes)
        )
        pdu.add("RX-ACCEPT-CONTAINED-I-PDU", "ACCEPT-CONFIGURED")
        if container.threshold is not None:
            pdu.add("THRESHOLD-SIZE", container.threshold)
        pdu.add("UNUSED-BIT-PATTERN", container.fill)
        self._trigger(pdu, definition)
        return pdu

    def _begin(
        self, tag: str, name: str, length: int, contained: Contained, *, varies: bool = False
    ) -> Named:
        pdu = self._system.new("Pdus", self._bus.name, tag, name)
        if contained:
            pdu.keep(self._own_settings(self._bus.messages[contained[1].name]))
        if varies:
            pdu.add("HAS-DYNAMIC-LENGTH", True)
        pdu.add("LENGTH", length)
        if contained:
            (container, slot), props = contained, pdu.add("CONTAINED-I-PDU-PROPS")
            add(props, "COLLECTION-SEMANTICS", "QUEUED" if container.header_bytes else "LAST-IS-BEST")
            add(props, HEADER_IDS.get(container.header_bytes, "OFFSET"), slot.place)
            if slot.wait_ms:
                add(props, "TIMEOUT", slot.wait_ms / 1000)
            add(props, "TRIGGER", "NEVER" if slot.wait_ms else "ALWAYS")
            if slot.update_bit is not None:
                add(props, "UPDATE-INDICATION-BIT-POSITION", slot.update_bit)
        return pdu

    def _secured(self, message: Secured, payload: Named, contained: Contained) -> Named:
        layout, apart = message.layout, message.carrier == "companion"
        length = layout.trailer_bytes if apart else layout.pdu_bytes
        pdu = self._begin("SECURED-I-PDU", message.name, length, contained, varies=layout.dynamic)
        for tag, props in zip(("AUTHENTICATION", "FRESHNESS"), self._system.props(message), strict=True):
            pdu.refer(f"{tag}-PROPS-REF", props)
        pdu.refer("PAYLOAD-REF", self._triggerings[payload])
        numbers = {"DATA-ID": layout.data_id, "FRESHNESS-VALUE-ID": layout.data_id}
        if layout.link_bits:
            numbers |= {
                "MESSAGE-LINK-LENGTH": layout.link_bits,
                "MESSAGE-LINK-POSITION": layout.link_position,
            }
        if layout.area_bytes != layout.length:
            numbers |= {"SECURED-AREA-LENGTH": layout.area_bytes, "SECURED-AREA-OFFSET": layout.area_offset}
        for tag, number in numbers.items():
            pdu.add(f"SECURE-COMMUNICATION-PROPS/{tag}", number)
        pdu.add("USE-AS-CRYPTOGRAPHIC-I-PDU", apart)
        if header := next((kind for kind, size in HEADERS.items() if size == layout.header_bytes), None):
            pdu.add("USE-SECURED-PDU-HEADER", header)
        else:
            raise InputError(
                f"{message.where}: {message.name}: AUTOSAR has no header of {layout.header_bytes} bytes"
            )
        self._trigger(pdu, message).refer(
            "SEC-OC-CRYPTO-MAPPING-REF", self._system.key(message.key or "session")
        )
        return pdu

    def _connect(self, message: Secured) -> None:
        carried = self._pdu(message, None)
        if self._transport is None:
            self._transport = self._system.new("Transport", self._bus.name, "CAN-TP-CONFIG", "IsoTp")
            self._transport.refer("COMMUNICATION-CLUSTER-REF", self._cluster)
        connection = self._transport.add("TP-CONNECTIONS/CAN-TP-CONNECTION")
        add(connection, "ADDRESSING-FORMAT", "STANDARD")
        refer(connection, "DATA-PDU-REF", self._pdus[message.id])
        if message.flow_control_id is not None:
            refer(connection, "FLOW-CONTROL-PDU-REF", self._pdus[message.flow_control_id])
        add(connection, "PADDING-ACTIVATION", True)
        refer(connection, "TP-SDU-REF", carried)

    def _signal_pdu(
        self, definition: Definition, contained: Contained, message: Message | None = None
    ) -> Named:
        """A PDU has one selector at most, so signals that depend on a second one are left out."""
        fitting = [each for each in definition.signals.values() if each.byte_span.stop <= definition.length]
        definition = replace(definition, receivers=self._hearers(definition, message))
        selector = next((each for each in fitting if each.is_selector and not each.selected_by), None)
        chosen = [
            each for each in fitting if selector and each.selected_by and each.selector == selector.name
        ]
        always = [each for each in fitting if not each.selected_by and not (chosen and each is selector)]
        used = [*always, *chosen, selector] if selector and chosen else always
        written = {each.name: self._signal(definition, each) for each in used}
        if not (selector and chosen):
            return self._mapped(definition, definition.name, contained, always, written)
        codes = sorted({code for each in chosen for code in each.selected_by or ()})
        parts = {
            code: self._mapped(
                definition,
                f"{definition.name}_{code}",
                None,
                [selector, *(each for each in chosen if code in (each.selected_by or ()))],
                written,
            )
            for code in codes
        }
        static = (
            self._mapped(definition, f"{definition.name}_Static", None, always, written) if always else None
        )
        pdu = self._begin("MULTIPLEXED-I-PDU", definition.name, definition.length, contained)
        dynamic = _part(pdu, "DYNAMIC", [selector, *chosen], definition.length)
        for code, part in parts.items():
            alternative = add(dynamic, "DYNAMIC-PART-ALTERNATIVES/DYNAMIC-PART-ALTERNATIVE")
            refer(alternative, "I-PDU-REF", part)
            add(
                alternative,
                "INITIAL-DYNAMIC-PART",
                code == (selector.start_value if selector.start_value in parts else codes[0]),
            )
            add(alternative, "SELECTOR-FIELD-CODE", code)
        pdu.add("SELECTOR-FIELD-BYTE-ORDER", byte_order(big_endian=selector.big_endian))
        pdu.add("SELECTOR-FIELD-LENGTH", selector.length)
        pdu.add("SELECTOR-FIELD-START-POSITION", selector.start)
        if static:
            refer(_part(pdu, "STATIC", always, definition.length), "I-PDU-REF", static)
        self._trigger(pdu, definition)
        return pdu

    def _signal(self, definition: Definition, signal: Signal) -> tuple[Named, Named]:
        """With its triggering."""
        written = self._system.signals.write(self._bus.name, definition.name, signal)
        self._system.elements.append(written)
        name, listed = f"{definition.name}_{signal.name}", self._lists["I-SIGNAL-TRIGGERINGS"]
        triggering = self._channel.named("I-SIGNAL-TRIGGERING", name, listed)
        receivers = (node for node in signal.receivers if node in definition.receivers)
        self._ports(triggering, "I-SIGNAL-PORT", definition.senders, receivers)
        triggering.refer("I-SIGNAL-REF", written)
        return written, triggering

    def _mapped(
        self,
        definition: Definition,
        name: str,
        contained: Contained,
        signals: list[Signal],
        written: dict[str, tuple[Named, Named]],
    ) -> Named:
        pdu = self._begin("I-SIGNAL-I-PDU", name, definition.length, contained)
        if definition.cycle_ms:
            timing = pdu.add("I-PDU-TIMING-SPECIFICATIONS/I-PDU-TIMING/TRANSMISSION-MODE-DECLARATION")
            add(
                timing,
                "TRANSMISSION-MODE-TRUE-TIMING/CYCLIC-TIMING/TIME-PERIOD/VALUE",
                definition.cycle_ms / 1000,
            )
        for signal in signals:
            mapping = pdu.named("I-SIGNAL-TO-PDU-MAPPINGS/I-SIGNAL-TO-I-PDU-MAPPING", signal.name)
            mapping.refer("I-SIGNAL-REF", written[signal.name][0])
            mapping.add("PACKING-BYTE-ORDER", byte_order(big_endian=signal.big_endian))
            mapping.add("START-POSITION", signal.start)
        triggering = self._trigger(pdu, definition)
        for signal in signals:
            refer_if(
                triggering.element, "I-SIGNAL-TRIGGERINGS", "I-SIGNAL-TRIGGERING-REF", written[signal.name][1]
            )
        for way, nodes in (("OUT", definition.senders), ("IN", definition.receivers)):
            for node in (each for each in nodes if self._system.node in (None, each)):
                self._system.groups[node, way].append(pdu)
        return pdu

    def _trigger(self, pdu: Named, ends: Definition | Message) -> Named:
        triggering = self._channel.named("PDU-TRIGGERING", f"{pdu.name}_Pdu", self._lists["PDU-TRIGGERINGS"])
        self._ports(triggering, "I-PDU-PORT", ends.senders, ends.receivers)
        triggering.refer("I-PDU-REF", pdu)
        self._triggerings[pdu] = triggering
        return triggering

    def _ports(self, triggering: Named, tag: str, senders: Iterable[str], receivers: Iterable[str]) -> None:
        for way, nodes in (("OUT", senders), ("IN", receivers)):
            for node in (each for each in nodes if self._system.node in (None, each)):
                if node not in self._connectors:
                    self._connectors[node] = self._system.connector(node, self._bus)
                    wrapped = add(self._lists["COMM-CONNECTORS"], "COMMUNICATION-CONNECTOR-REF-CONDITIONAL")
                    refer(wrapped, "COMMUNICATION-CONNECTOR-REF", self._connectors[node])
                port = self._connectors[node].named(
                    f"ECU-COMM-PORT-INSTANCES/{tag}", f"{triggering.name}_{way}"
                )
                port.add("COMMUNICATION-DIRECTION", way)
                triggering.refer(f"{tag}-REFS/{tag}-REF", port)


def _part(pdu: Named, kind: str, signals: list[Signal], length: int) -> Element:
    part = pdu.add(f"{kind}-PARTS/{kind}-PART")
    for first, bits in runs_of(signals, length):
        segment = add(part, "SEGMENT-POSITIONS/SEGMENT-POSITION")
        add(segment, "SEGMENT-BYTE-ORDER", byte_order(big_endian=False))
        add(segment, "SEGMENT-LENGTH", bits)
        add(segment, "SEGMENT-POSITION", first)
    return part
