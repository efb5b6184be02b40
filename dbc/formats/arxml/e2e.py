"""A PDU's end-to-end protection, from a protection set or from a transformer of one of its signal groups."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

import msgspec

from dbc.config.schema import E2eTable
from dbc.e2e import setting_errors
from dbc.formats.arxml.model import Model, Unreadable, number_in
from dbc.formats.arxml.signals import MAX_BIT, mappings_of

_PROTECTED_PDUS = "END-TO-END-PROTECTION-I-SIGNAL-I-PDUS/*"
_TRANSFORMED = "TRANSFORMATION-I-SIGNAL-PROPSS/END-TO-END-TRANSFORMATION-I-SIGNAL-PROPS/*/*"
_ID_MODES = {
    **dict.fromkeys(("", "0", "ALL-16-BIT"), "both"),
    **dict.fromkeys(("1", "ALTERNATING-8-BIT"), "alternating"),
    **dict.fromkeys(("2", "LOWER-8-BIT"), "low"),
    **dict.fromkeys(("3", "LOWER-12-BIT"), "nibble"),
}


class Protections:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._in_sets: dict[Element | None, list[tuple[Element, Element]]] = defaultdict(list)
        for protection in model.of_kind("END-TO-END-PROTECTION"):
            for use in model.all(protection, _PROTECTED_PDUS):
                for profile in model.all(protection, "END-TO-END-PROFILE"):
                    self._in_sets[model.target(use, "I-SIGNAL-I-PDU-REF")].append((profile, use))

    def of(self, pdu: Element, length: int) -> E2eTable | None:
        """Raises Unreadable if it has one that secoc cannot fill in."""
        found = list(self._settings(pdu))
        if len(found) > 1:
            raise Unreadable(pdu, "it has several protected groups")
        for keys in found:
            if (keys["area_offset_bytes"], keys.get("area_length_bytes")) == (0, length):
                del keys["area_length_bytes"]
            try:
                table = msgspec.convert(keys, E2eTable)
            except msgspec.ValidationError as error:
                raise Unreadable(pdu, f"secoc does not have that setting ({error})") from None
            if why := next(setting_errors(table, length), ""):
                raise Unreadable(pdu, why)
            return table
        return None

    def _settings(self, pdu: Element) -> Iterator[dict[str, Any]]:
        model = self._model
        for profile, use in self._in_sets.get(pdu, ()):
            start = self._bytes(use, "DATA-OFFSET")
            yield self._keys(model.text(profile, "CATEGORY"), profile, profile, start)
        if self._in_sets.get(pdu):
            return
        for mapping in mappings_of(model, pdu):
            for group in model.targets(mapping, "I-SIGNAL-GROUP-REF|I-SIGNAL-REF"):
                for props in model.all(group, _TRANSFORMED):
                    transformer = model.target(props, "TRANSFORMER-REF")
                    described = model.first(transformer, "TRANSFORMATION-DESCRIPTIONS/*")
                    if described is None:
                        raise Unreadable(props, "its transformer is in none of the files")
                    # Without a length it is the whole PDU, as cantools takes it too.
                    start = self._first_byte(pdu, group) if model.text(props, "DATA-LENGTH") else 0
                    yield self._keys(model.text(described, "PROFILE-NAME"), described, props, start)

    def _keys(self, name: str, described: Element, props: Element, start: int) -> dict[str, Any]:
        model = self._model
        number = re.fullmatch(r"(?:PROFILE|P)?[-_ ]?0*(\d{1,2})[A-C]?", name.upper())
        if not number:
            raise Unreadable(described, f"secoc does not have the profile {name[:40]!r}")
        profile = int(number[1])
        data_ids = [int(number_in(each) or 0) for each in model.all(props, "DATA-IDS/*")]
        keys: dict[str, Any] = {"profile": profile, "area_offset_bytes": start}
        keys |= {"data_ids": data_ids} if profile in (2, 22) else {"data_id": next(iter(data_ids), None)}
        if length := self._bytes(props, "DATA-LENGTH"):
            keys["area_length_bytes"] = length
        if step := model.whole(described, "MAX-DELTA-COUNTER", 0xFFFF):
            keys["max_counter_step"] = step
        elif (step := model.whole(described, "MAX-DELTA-COUNTER-INIT", 0xFFFF)) is not None:
            keys["max_counter_step"] = step + 1  # the library adds one before each check
        if profile not in (1, 11):
            return keys | {"offset_bytes": self._bytes(described, "OFFSET")}
        mode = model.word(described, "DATA-ID-MODE")
        return keys | {
            "offset_bytes": self._bytes(described, "CRC-OFFSET"),
            "data_id_mode": _ID_MODES.get(mode, mode),
            "counter_offset_bits": model.whole(described, "COUNTER-OFFSET", MAX_BIT),
            "data_id_offset_bits": model.whole(described, "DATA-ID-NIBBLE-OFFSET", MAX_BIT),
        }

    def _bytes(self, element: Element, tag: str) -> int:
        bits = self._model.whole(element, tag, MAX_BIT) or 0
        if bits % 8:
            raise Unreadable(element, f"its {tag} is not in whole bytes")
        return bits // 8

    def _first_byte(self, pdu: Element, group: Element) -> int:
        model = self._model
        members = {group, *model.targets(group, "I-SIGNAL-REFS/*")}
        mappings = (each for each in mappings_of(model, pdu) if model.target(each, "I-SIGNAL-REF") in members)
        return min((model.required(each, "START-POSITION", MAX_BIT) // 8 for each in mappings), default=0)
