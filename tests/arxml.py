"""Small ARXML files, written by autosar-data and so not by the code that reads them."""

import autosar_data


def fill(element, **parts):
    """`A__B=1` is <A><B>1</B></A>, and an element as a value is a reference to it."""
    for route, values in parts.items():
        *wrappers, last = route.replace("__", "/").replace("_", "-").split("/")
        for value in values if isinstance(values, list) else [values] * (values is not None):
            part = element
            for tag in wrappers:
                part = part.get_or_create_sub_element(tag)
            part = part.create_sub_element(last)
            if isinstance(value, autosar_data.Element):
                part.reference_target = value
            else:
                part.character_data = str(value).lower() if isinstance(value, bool) else value
    return element


def named(parent, route, name, **parts):
    *wrappers, last = route.split("/")
    for tag in wrappers:
        parent = parent.get_or_create_sub_element(tag)
    return fill(parent.create_named_sub_element(last, name), **parts)


class Car:
    """One cluster, on which A sends to B unless a frame says otherwise. Each PDU is given by its triggering."""

    def __init__(self, little_endian=False):
        self.model = autosar_data.AutosarModel()
        self.file = self.model.create_file("car.arxml", autosar_data.AutosarVersion.AUTOSAR_00049)
        self._package = named(self.model.root_element, "AR-PACKAGES/AR-PACKAGE", "P")
        order = f"MOST-SIGNIFICANT-BYTE-{'LAST' if little_endian else 'FIRST'}"
        self.new("SYSTEM", "System", CONTAINER_I_PDU_HEADER_BYTE_ORDER=order)
        self._connectors = {}
        self.cluster("pt")

    def cluster(self, name):
        self._bus, cluster = name, self.new("CAN-CLUSTER", name)
        variant = cluster.create_sub_element("CAN-CLUSTER-VARIANTS").create_sub_element(
            "CAN-CLUSTER-CONDITIONAL"
        )
        fill(variant, BAUDRATE=500_000, CAN_FD_BAUDRATE=2_000_000)
        self.channel = named(variant, "PHYSICAL-CHANNELS/CAN-PHYSICAL-CHANNEL", "Channel")

    def new(self, tag, name, **parts):
        return named(self._package, f"ELEMENTS/{tag}", name, **parts)

    def trigger(self, pdu):
        return named(self.channel, "PDU-TRIGGERINGS/PDU-TRIGGERING", f"PT_{pdu.item_name}", I_PDU_REF=pdu)

    def pdu(self, name, length=4, cycle_s=0.01, start=0, **contained):
        system = self.new("SYSTEM-SIGNAL", f"{name}_System")
        signal = self.new("I-SIGNAL", f"{name}Value", LENGTH=8, SYSTEM_SIGNAL_REF=system)
        pdu = self.new("I-SIGNAL-I-PDU", name, LENGTH=length, **within(contained))
        mode = "I_PDU_TIMING_SPECIFICATIONS__I_PDU_TIMING__TRANSMISSION_MODE_DECLARATION"
        fill(pdu, **{f"{mode}__TRANSMISSION_MODE_TRUE_TIMING__CYCLIC_TIMING__TIME_PERIOD__VALUE": cycle_s})
        mapping = named(pdu, "I-SIGNAL-TO-PDU-MAPPINGS/I-SIGNAL-TO-I-PDU-MAPPING", name, I_SIGNAL_REF=signal)
        fill(mapping, PACKING_BYTE_ORDER="MOST-SIGNIFICANT-BYTE-LAST", START_POSITION=start)
        return self.trigger(pdu)

    def secured(self, name, payload, data_id, props=None, own=None, **contained):
        """With 8 bits of freshness and 24 of MAC."""
        both = self.new("SECURE-COMMUNICATION-PROPS-SET", f"{name}Props")
        mac = named(
            both,
            "AUTHENTICATION-PROPSS/SECURE-COMMUNICATION-AUTHENTICATION-PROPS",
            "Mac",
            AUTH_INFO_TX_LENGTH=24,
        )
        fresh = named(both, "FRESHNESS-PROPSS/SECURE-COMMUNICATION-FRESHNESS-PROPS", "Fresh")
        fill(fresh, FRESHNESS_VALUE_LENGTH=64, FRESHNESS_VALUE_TX_LENGTH=8)
        length = int(
            payload.get_sub_element("I-PDU-REF").reference_target.get_sub_element("LENGTH").character_data
        )
        pdu = self.new(
            "SECURED-I-PDU", name, LENGTH=length + 4, PAYLOAD_REF=payload, **within(contained), **(own or {})
        )
        fill(pdu, AUTHENTICATION_PROPS_REF=mac, FRESHNESS_PROPS_REF=fresh)
        fill(pdu.create_sub_element("SECURE-COMMUNICATION-PROPS"), DATA_ID=data_id, **(props or {}))
        return self.trigger(pdu)

    def container(self, name, header, members, length=32, **parts):
        pdu = self.new("CONTAINER-I-PDU", name, LENGTH=length, HEADER_TYPE=f"{header}-HEADER", **parts)
        return self.trigger(fill(pdu, CONTAINED_PDU_TRIGGERING_REFS__CONTAINED_PDU_TRIGGERING_REF=members))

    def frame(self, name, can_id, length, *pdus, sender="A", receivers="B"):
        """A PDU may come with its offset in bytes."""
        frame = self.new("CAN-FRAME", name, FRAME_LENGTH=length)
        for triggering, offset in (each if isinstance(each, tuple) else (each, 0) for each in pdus):
            pdu = triggering.get_sub_element("I-PDU-REF").reference_target
            mapping = named(frame, "PDU-TO-FRAME-MAPPINGS/PDU-TO-FRAME-MAPPING", pdu.item_name, PDU_REF=pdu)
            fill(mapping, PACKING_BYTE_ORDER="MOST-SIGNIFICANT-BYTE-LAST", START_POSITION=8 * offset)
        ports = [
            self._port(sender, name, "OUT"),
            *(self._port(node, name, "IN") for node in receivers.split()),
        ]
        triggering = named(self.channel, "FRAME-TRIGGERINGS/CAN-FRAME-TRIGGERING", name, FRAME_REF=frame)
        fill(
            triggering,
            FRAME_PORT_REFS__FRAME_PORT_REF=ports,
            IDENTIFIER=can_id,
            CAN_ADDRESSING_MODE="STANDARD",
        )
        return fill(triggering, CAN_FRAME_TX_BEHAVIOR="CAN-FD" if length > 8 else "CAN-20")

    def write(self, folder):
        (folder / "car.arxml").write_text(self.file.serialize())
        return folder / "car.arxml"

    def _port(self, node, name, way):
        if (node, self._bus) not in self._connectors:
            ecu = self.model.get_element_by_path(f"/P/{node}") or self.new("ECU-INSTANCE", node)
            self._connectors[node, self._bus] = named(
                ecu, "CONNECTORS/CAN-COMMUNICATION-CONNECTOR", self._bus
            )
        return named(
            self._connectors[node, self._bus],
            "ECU-COMM-PORT-INSTANCES/FRAME-PORT",
            name,
            COMMUNICATION_DIRECTION=way,
        )


def within(props):
    return {f"CONTAINED_I_PDU_PROPS__{key}": value for key, value in props.items()}


def place(header, number, update_bits=True):
    """For the first, second or third PDU of a container, each of up to 8 bytes."""
    if header != "NO":
        return {f"HEADER_ID_{header}_HEADER": 0x10 + number}
    return {"OFFSET": 8 * number, "UPDATE_INDICATION_BIT_POSITION": 248 + number if update_bits else None}


def boxed(header, *, inner=True, outer=False, update_bits=True, little_endian=False, own=None, **parts):
    """The frame Multi, whose container holds Speed and Torque, secured if `inner`, and the plain Lamp."""
    car, members = Car(little_endian), []
    for number, name in enumerate(("Speed", "Torque")):
        where = place(header, number, update_bits)
        members.append(
            car.secured(name, car.pdu(f"{name}Pdu"), 0x21 + number, **where)
            if inner
            else car.pdu(name, **where)
        )
    members.append(car.pdu("Lamp", 2, 0.1, **place(header, 2, update_bits)))
    length = 32 if header == "NO" else 60 - bool(own) if outer else 64
    box = car.container("Box", header, members, length, **parts)
    car.frame(
        "Multi",
        0x90,
        (48 if outer else 32) if header == "NO" else 64,
        car.secured("SafeBox", box, 0x30, own=own) if outer else box,
    )
    return car
