"""Who sends and who receives on one cluster. Files say so by ports, by groups of PDUs, or by both."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

from dbc.formats.arxml.model import Model

Directed = tuple[str, str]  # IN or OUT, and a node


class Parties(NamedTuple):
    senders: tuple[str, ...] = ()
    receivers: tuple[str, ...] = ()

    @classmethod
    def of(cls, found: Iterable[Directed]) -> "Parties":
        found = dict.fromkeys(found)
        return cls(*(tuple(node for way, node in found if way == wanted) for wanted in ("OUT", "IN")))

    def or_else(self, other: "Parties") -> "Parties":
        return Parties(self.senders or other.senders, self.receivers or other.receivers)

    def plus(self, other: "Parties") -> "Parties":
        return Parties(
            *(tuple(dict.fromkeys(ours + theirs)) for ours, theirs in zip(self, other, strict=True))
        )


class Ports:
    def __init__(self, model: Model, channels: list[Element]) -> None:
        self._model = model
        self._ecus = {model.path(ecu): model.name(ecu) for ecu in model.of_kind("ECU-INSTANCE")}
        connectors = (each for at in channels for each in model.all(at, "COMM-CONNECTORS/*/*"))
        self.connected = list(dict.fromkeys(filter(None, map(self.owner, connectors))))
        self.triggerings: dict[Element, list[Element]] = defaultdict(list)  # by PDU
        self._of_signals: dict[Element, list[Directed]] = defaultdict(list)
        for channel in channels:
            for triggering in model.all(channel, "PDU-TRIGGERINGS|I-PDU-TRIGGERINGS/*"):
                for pdu in model.targets(triggering, "I-PDU-REF"):
                    self.triggerings[pdu].append(triggering)
            for triggering in model.all(channel, "I-SIGNAL-TRIGGERINGS/*"):
                for signal in model.targets(triggering, "I-SIGNAL-REF|SIGNAL-REF"):
                    self._of_signals[signal] += self._directed(triggering, "I-SIGNAL-PORT-REFS/*")
        self._grouped: dict[Element, list[Directed]] = defaultdict(list)
        for pdu, way, node in (*self._groups(), *self._network_management()):
            if node in self.connected or not self.connected:  # a group does not say on which bus
                self._grouped[pdu].append((way, node))

    @property
    def nodes(self) -> list[str]:
        return list(self._ecus.values())

    def owner(self, reference: Element) -> str | None:
        """The ECU in which its target lies."""
        path = reference.text or ""
        while path and path not in self._ecus:
            path = path.rpartition("/")[0]
        return self._ecus.get(path)

    def of_frame(self, triggering: Element) -> Parties:
        return Parties.of(self._directed(triggering, "FRAME-PORT-REFS/*"))

    def of_pdu(self, pdu: Element) -> Parties:
        triggerings = self.triggerings.get(pdu, ())
        ported = Parties.of(each for at in triggerings for each in self._directed(at, "I-PDU-PORT-REFS/*"))
        grouped = Parties.of(self._grouped.get(pdu, ()))
        return ported.or_else(grouped).plus(Parties((), grouped.receivers))

    def of_signal(self, signal: Element) -> Parties:
        return Parties.of(self._of_signals.get(signal, ()))

    def _directed(self, element: Element, route: str) -> Iterator[Directed]:
        for reference in self._model.all(element, route):
            if node := self.owner(reference):
                port = self._model.at(reference.text or "")
                yield self._model.word(port, "COMMUNICATION-DIRECTION"), node

    def _groups(self) -> Iterator[tuple[Element, str, str]]:
        model = self._model
        for ecu in model.of_kind("ECU-INSTANCE"):
            groups = model.targets(ecu, "ASSOCIATED-COM-I-PDU-GROUP-REFS|ASSOCIATED-I-PDU-GROUP-REFS/*")
            for group in groups:
                way, node = model.word(group, "COMMUNICATION-DIRECTION"), model.name(ecu)
                pdus = (*model.targets(group, "I-SIGNAL-I-PDUS/*/*"), *model.targets(group, "I-PDU-REFS/*"))
                yield from ((pdu, way, node) for pdu in pdus)

    def _network_management(self) -> Iterator[tuple[Element, str, str]]:
        model = self._model
        for member in model.of_kind("CAN-NM-NODE"):
            for node in filter(None, map(self.owner, model.all(member, "CONTROLLER-REF"))):
                for way, route in (("IN", "RX-NM-PDU-REFS/*"), ("OUT", "TX-NM-PDU-REFS/*")):
                    yield from ((pdu, way, node) for pdu in model.targets(member, route))
