"""One CAN or J1939 cluster of a model, as a database of messages."""

from collections.abc import Iterator
from dataclasses import replace
from xml.etree.ElementTree import Element

from dbc.container import Slot
from dbc.database import Database, Definition, Repair
from dbc.e2e import moved
from dbc.errors import InputError, check_limit
from dbc.formats import own_settings
from dbc.formats.arxml.carriers import Frame, carriage, join_companions, join_long_pgns, join_segments
from dbc.formats.arxml.ends import Parties, Ports
from dbc.formats.arxml.model import Model, Unreadable
from dbc.formats.arxml.pdus import Content, Pdus, shifted
from dbc.formats.arxml.signals import MAX_BIT
from dbc.frames import EXTENDED, ID_MASK, J1939_NO_ADDRESS, MAX_STANDARD_ID, id_text
from dbc.limits import MAX_BITRATE, MAX_MESSAGES, MAX_NODES, MAX_PDU_BYTES, MAX_REPAIRS, MIN_BITRATE

CLUSTERS = ("CAN-CLUSTER", "J-1939-CLUSTER", "TTCAN-CLUSTER")
_MOST_RESERVED_IDS = 0x10000


def channels_of(model: Model, cluster: Element) -> list[Element]:
    return [each for at in _variants(model, cluster) for each in model.all(at, "PHYSICAL-CHANNELS/*")]


def frame_triggerings(model: Model, cluster: Element) -> list[Element]:
    route = "FRAME-TRIGGERINGS|FRAME-TRIGGERINGSS/*"
    return [
        each for channel in dict.fromkeys(channels_of(model, cluster)) for each in model.all(channel, route)
    ]


def _variants(model: Model, cluster: Element) -> list[Element]:
    """AUTOSAR 3 has none."""
    return model.all(cluster, f"{cluster.tag}-VARIANTS/*") or [cluster]


class ClusterReader:
    def __init__(self, model: Model, cluster: Element) -> None:
        self._model, self._cluster = model, cluster
        self._repairs: dict[Repair, None] = {}
        self._unread: list[Repair] = []  # of those, the ones that no message stands for
        self._reserved: set[int] = set()
        self._ports = Ports(model, list(dict.fromkeys(channels_of(model, cluster))))
        self._pdus = Pdus(model, self._ports, self._note)
        self._frames: dict[int, Frame] = {}
        self._messages: dict[str, Definition] = {}
        self._keys: dict[Definition, str] = {}

    def read(self) -> Database:
        model, path = self._model, self._model.files[0].path
        triggerings = frame_triggerings(model, self._cluster)
        check_limit(path, len(triggerings), MAX_MESSAGES, "messages")
        for triggering in triggerings:
            self._take(triggering)
        join_companions(model, self._frames)
        join_segments(model, self._pdus, self._frames)
        join_long_pgns(model, self._pdus, self._frames)
        for frame in self._frames.values():
            self._define(frame)
        self._report_what_is_left()
        if not self._messages:
            why = "".join(f"; {repair}" for repair in list(self._repairs)[:3])
            raise InputError(f"{path}: no frame of {model.name(self._cluster)} can be read{why}")
        check_limit(path, len(self._messages), MAX_MESSAGES, "messages")
        if len(set(self._keys.values())) > 1:
            for definition, key in self._keys.items():
                definition.security.setdefault("key", key or "vehicle")
        used = {node for each in self._messages.values() for node in each.senders + each.receivers}
        alone = sum(1 for _ in model.of_kind(*CLUSTERS)) == 1 and not self._ports.connected
        nodes = [node for node in self._ports.nodes if alone or node in used or node in self._ports.connected]
        check_limit(path, len(nodes), MAX_NODES, "nodes")
        return Database(
            path,
            self._messages,
            tuple(dict.fromkeys(nodes)),
            bitrate=self._bitrate("BAUDRATE|SPEED"),
            data_bitrate=self._bitrate("CAN-FD-BAUDRATE"),
            addresses=dict(self._addresses()),
            sync=own_settings.read_sync(self._own(self._cluster), str(path)),
            reserved_ids=frozenset(self._reserved),
            other_files=tuple(file.path for file in model.files[1:]),
            repairs=tuple(sorted(self._repairs)),
            unread=tuple(self._unread),
        )

    def _take(self, triggering: Element) -> None:
        model = self._model
        try:
            if (reference := model.first(triggering, "FRAME-REF")) is None:
                raise Unreadable(triggering, "it has no FRAME-REF")
            element = model.follow(reference)
            content = self._content(element)
            extended = model.word(triggering, "CAN-ADDRESSING-MODE") == "EXTENDED"
            self._reserve(triggering, extended)
            if model.first(triggering, "RX-IDENTIFIER-RANGE") is not None and not (
                content.is_secured or model.text(triggering, "IDENTIFIER")
            ):
                text = f"left out {model.name(element)}, which has a range of ids and no single one"
                return self._note(triggering, "left_out", text)
            definition = self._frame(triggering, element, extended)
        except Unreadable as error:
            text = f"the frame of {model.name(triggering)} is left out, and so is not secured: {error}"
            return self._note_unread(error.element, text)
        content.ends = (
            self._ports.of_frame(triggering).or_else(content.ends).plus(Parties((), content.ends.receivers))
        )
        self._add(Frame(triggering, definition, content))

    def _frame(self, triggering: Element, element: Element, extended: bool) -> Definition:
        model, name = self._model, self._model.name(element)
        number = model.required(triggering, "IDENTIFIER", ID_MASK | EXTENDED) & ID_MASK
        if number > MAX_STANDARD_ID and not extended:
            self._note(triggering, "extended_id", f"{name}: read id {number:#x} as a 29-bit id")
        can_id = number | EXTENDED if extended or number > MAX_STANDARD_ID else number
        length = model.required(element, "FRAME-LENGTH", MAX_PDU_BYTES)
        behaviours = (model.word(triggering, f"CAN-FRAME-{way}-BEHAVIOR") for way in ("RX", "TX"))
        fd = "CAN-FD" in behaviours or model.is_set(triggering, "CAN-FD-FRAME-SUPPORT")
        j1939 = self._cluster.tag == "J-1939-CLUSTER" and bool(can_id & EXTENDED)
        definition = Definition(name, can_id, length, fd=fd or 8 < length <= 64, marked_fd=fd)
        definition.j1939 = definition.marked_j1939 = j1939
        definition.comment = model.description(element)
        return definition

    def _content(self, frame: Element) -> Content:
        model, placed = self._model, []
        for mapping in model.all(frame, "PDU-TO-FRAME-MAPPINGS/*"):
            for reference in model.all(mapping, "PDU-REF"):
                content = self._pdus.at(reference)
                offset = (model.whole(mapping, "START-POSITION", MAX_BIT) or 0) // 8
                update_bit = model.whole(mapping, "UPDATE-INDICATION-BIT-POSITION", MAX_BIT)
                placed.append((Slot(content.name, content.wire_bytes, offset, update_bit), content))
        if len(placed) == 1 and not placed[0][0].place:
            return placed[0][1]
        whole = Content(frame, model.name(frame), model.required(frame, "FRAME-LENGTH", MAX_PDU_BYTES))
        return self._pdus.side_by_side(whole, placed)

    def _add(self, frame: Frame) -> None:
        earlier = self._frames.setdefault(frame.definition.id, frame)
        if earlier is frame:
            return
        if earlier.content.element is frame.content.element:  # some tools write a triggering for each ECU
            earlier.content.ends = earlier.content.ends.plus(frame.content.ends)
            return
        text = f"{frame.definition.name} has the id of {earlier.definition.name} and replaces it"
        self._note(frame.triggering, "duplicate_id", text)
        if earlier.content.is_secured:
            frame.content.unsupported.append((frame.triggering, f"{text}, which is secured"))
        self._frames[frame.definition.id] = frame

    def _reserve(self, triggering: Element, extended: bool) -> None:
        """An ECU takes every frame in such a range for that one, as network management does."""
        low, high = (
            self._model.whole(triggering, f"RX-IDENTIFIER-RANGE/{end}-CAN-ID", ID_MASK)
            for end in ("LOWER", "UPPER")
        )
        if low is not None and high is not None:
            flag = EXTENDED if extended or high > MAX_STANDARD_ID else 0
            self._reserved.update(range(flag | low, (flag | high) + 1)[:_MOST_RESERVED_IDS])

    def _define(self, frame: Frame) -> None:
        definition, content = frame.definition, frame.content
        self._rename(definition, frame.triggering, id_text(definition.id))
        if not self._enter(definition, content, frame.triggering) or not (container := content.container):
            return
        slots = []
        for slot, member in zip(container.slots, content.members, strict=True):
            inner = Definition(member.name, definition.id, slot.length, within=definition.name)
            inner.fd, inner.marked_fd, inner.brs = definition.fd, definition.marked_fd, definition.brs
            inner.comment = self._model.description(member.element)
            inner.alias = self._model.text(member.payload, "SHORT-NAME")
            member.ends = member.ends.or_else(content.ends)
            self._rename(inner, member.element, definition.name)
            if self._enter(inner, member, member.element):
                slots.append(slot._replace(name=inner.name, cycle_ms=inner.cycle_ms))
        definition.container, definition.varies = (
            replace(container, slots=tuple(slots)),
            bool(container.header_bytes),
        )
        if content.is_secured and (
            container.length > 64 or content.security.get("carrier") in ("isotp", "j1939")
        ):
            self._refuse(definition, content.element, f"the container {content.name} is longer than a frame")

    def _enter(self, definition: Definition, content: Content, element: Element) -> bool:
        """False for a frame that only serves the security of an exported vehicle."""
        own, where = self._own(element), f"{self._model.files[0].path}: {definition.name}"
        self._fill(definition, content, own_settings.carrier_in(own))
        definitions = own_settings.restore(definition, own, where) if own else [definition]
        for each in definitions:
            if self._messages.setdefault(each.name, each) is not each:
                raise InputError(f"{where}: it holds a PDU with the name of {each.name}; export it again")
        return bool(definitions)

    def _fill(self, definition: Definition, content: Content, exported_carrier: str) -> None:
        definition.senders = content.ends.senders
        definition.receivers = tuple(sorted(content.ends.receivers))
        definition.cycle_ms, definition.service = content.cycle_ms, content.service
        signals, definition.e2e = content.signals, content.e2e
        if content.e2e and content.length != definition.length and not content.security:
            definition.e2e = moved(content.e2e, content.length, 0)
        if "secured" in content.security:
            definition.security = content.security | carriage(
                definition, content, inline=exported_carrier == "inline"
            )
            if definition.security["carrier"] == "inline":
                signals = shifted(signals, content.security.get("header_bytes", 0))
            self._keys[definition] = content.key
        for signal in signals:
            name = signal.name
            while name in definition.signals:
                name += f"_{signal.start}"
            definition.signals[name] = replace(
                signal, name=name, receivers=signal.receivers or definition.receivers
            )
        for element, text in content.unsupported:
            self._refuse(definition, element, text)

    def _refuse(self, definition: Definition, element: Element, text: str) -> None:
        self._note(element, "unread", text)
        definition.unsupported = definition.unsupported or text
        definition.security = {}

    def _rename(self, definition: Definition, element: Element, suffix: str) -> None:
        while definition.name in self._messages:
            definition.name += f"_{suffix}"
            self._note(element, "name", f"the name is taken; this one is {definition.name}")

    def _report_what_is_left(self) -> None:
        for pdu in self._ports.triggerings:
            if pdu.tag == "SECURED-I-PDU" and pdu not in self._pdus.met:
                text = "it is in no frame, container or ISO-TP connection that secoc can read"
                self._note_unread(pdu, f"the secured PDU {self._model.name(pdu)} is not verified: {text}")

    def _addresses(self) -> Iterator[tuple[str, int]]:
        model = self._model
        for management in model.of_kind("J-1939-NM-CLUSTER"):
            if model.target(management, "COMMUNICATION-CLUSTER-REF") is self._cluster:
                for member in model.all(management, "NM-NODES/*"):
                    address = model.text(member, "NM-NODE-ID")
                    for node in filter(None, map(self._ports.owner, model.all(member, "CONTROLLER-REF"))):
                        if address.isdecimal() and len(address) < 4 and int(address) < J1939_NO_ADDRESS:
                            yield node, int(address)

    def _bitrate(self, route: str) -> int | None:
        for variant in _variants(self._model, self._cluster):
            try:
                if rate := self._model.whole(variant, route, MAX_BITRATE):
                    return rate if rate >= MIN_BITRATE else None
            except Unreadable as error:
                self._note(error.element, "left_out", f"left out a bit rate of the cluster: {error}")
        return None

    def _own(self, element: Element) -> str:
        groups = (
            each for each in self._model.all(element, "ADMIN-DATA/SDGS/SDG") if each.get("GID") == "secoc"
        )
        return self._model.text(next(groups, None), "SD")

    def _note(self, element: Element, kind: str, text: str) -> None:
        self._repairs[Repair(*self._model.place(element), kind, text)] = None
        check_limit(self._model.files[0].path, len(self._repairs), MAX_REPAIRS, "faults", "export it again")

    def _note_unread(self, element: Element, text: str) -> None:
        self._note(element, "unread", text)
        self._unread.append(Repair(*self._model.place(element), "unread", text))
