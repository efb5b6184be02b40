"""What all the clusters of an export share: the ECUs, the keys and the system itself."""

from collections import defaultdict
from xml.etree.ElementTree import Element

from dbc.formats.arxml.export_signals import SignalWriter, byte_order
from dbc.formats.arxml.tree import Named, new_file, refer, refer_if, text_of
from dbc.message import Secured
from dbc.model import Bus, Vehicle


class System:
    """What all clusters share."""

    def __init__(self, node: str | None) -> None:
        self.node, self.file = node, new_file()
        self.signals = SignalWriter(self.file)
        self.elements: list[Named] = []  # that the system lists
        self.groups: dict[tuple[str, str], list[Named]] = defaultdict(list)  # by node and direction
        self.ecus: dict[str, tuple[Named, Element, Element, Element]] = {}
        self._system = self.file.package("System").new("SYSTEM", node or "Vehicle")
        self._mappings = Element("MAPPINGS")
        self._mapping = self._system.named("SYSTEM-MAPPING", "Mapping", self._mappings)
        self._keys: dict[str, Named] = {}
        self._props: dict[tuple[int, int, int], tuple[Named, Named]] = {}
        self._primitive: Named | None = None

    def new(self, package: str, bus: str, tag: str, name: str) -> Named:
        self.elements.append(self.file.package(package).package(bus).new(tag, name))
        return self.elements[-1]

    def connector(self, node: str, bus: Bus) -> Named:
        if node not in self.ecus:
            ecu = self.file.package("Ecus").new("ECU-INSTANCE", node)
            parts = ("ASSOCIATED-COM-I-PDU-GROUP-REFS", "COMM-CONTROLLERS", "CONNECTORS")
            self.ecus[node] = (ecu, ecu.add(parts[0]), ecu.add(parts[1]), ecu.add(parts[2]))
            self.elements.append(ecu)
        ecu, _, controllers, connectors = self.ecus[node]
        controller = ecu.named("CAN-COMMUNICATION-CONTROLLER", f"{bus.name}_Controller", controllers)
        connector = ecu.named("CAN-COMMUNICATION-CONNECTOR", bus.name, connectors)
        connector.refer("COMM-CONTROLLER-REF", controller)
        return connector

    def props(self, message: Secured) -> tuple[Named, Named]:
        layout = message.layout
        widths = layout.mac_bits, layout.freshness_full_bits, layout.freshness_bits
        if widths not in self._props:
            name = "Mac{}_Freshness{}_Sent{}".format(*widths)
            both = self.file.package("Security").new("SECURE-COMMUNICATION-PROPS-SET", name)
            mac = both.named("AUTHENTICATION-PROPSS/SECURE-COMMUNICATION-AUTHENTICATION-PROPS", "Mac")
            mac.add("AUTH-INFO-TX-LENGTH", layout.mac_bits)
            freshness = both.named("FRESHNESS-PROPSS/SECURE-COMMUNICATION-FRESHNESS-PROPS", "Freshness")
            freshness.add("FRESHNESS-VALUE-LENGTH", layout.freshness_full_bits)
            freshness.add("FRESHNESS-VALUE-TX-LENGTH", layout.freshness_bits)
            self._props[widths] = mac, freshness
            self.elements.append(both)
        return self._props[widths]

    def key(self, name: str) -> Named:
        """Which key and which algorithm. The key's value is never exported."""
        if self._primitive is None:
            self._primitive = self.file.package("Security").new("CRYPTO-SERVICE-PRIMITIVE", "AesCmac")
            self._primitive.add("ALGORITHM-FAMILY", "AES")
            self._primitive.add("ALGORITHM-MODE", "CMAC")
        if name not in self._keys:
            key = self.file.package("Keys").new("CRYPTO-SERVICE-KEY", name)
            key.add("ALGORITHM-FAMILY", "AES")
            key.add("LENGTH", 128)
            self._keys[name] = self._mapping.named(
                "CRYPTO-SERVICE-MAPPINGS/SEC-OC-CRYPTO-SERVICE-MAPPING", name
            )
            self._keys[name].refer("AUTHENTICATION-REF", self._primitive)
            self._keys[name].refer("CRYPTO-SERVICE-KEY-REF", key)
        return self._keys[name]

    def finish(self, vehicle: Vehicle) -> bytes:
        for (node, way), pdus in self.groups.items():
            group = self.file.package("PduGroups").new("I-SIGNAL-I-PDU-GROUP", f"{node}_{way}")
            group.add("COMMUNICATION-DIRECTION", way)
            for pdu in pdus:
                refer_if(group.element, "I-SIGNAL-I-PDUS", "I-SIGNAL-I-PDU-REF", pdu)
            refer(self.ecus[node][1], "ASSOCIATED-COM-I-PDU-GROUP-REF", group)
            self.elements.append(group)
        containers = (each.container for bus in vehicle.buses.values() for each in bus.containers)
        is_little = any(each and each.header_bytes and each.byte_order == "little" for each in containers)
        self._system.add("CATEGORY", "ECU_EXTRACT" if self.node else "SYSTEM_DESCRIPTION")
        self._system.add("CONTAINER-I-PDU-HEADER-BYTE-ORDER", byte_order(big_endian=not is_little))
        for element in self.elements:
            refer_if(self._system.element, "FIBEX-ELEMENTS", "FIBEX-ELEMENT-REF", element)
        self._system.element.append(self._mappings)
        return text_of(self.file)
