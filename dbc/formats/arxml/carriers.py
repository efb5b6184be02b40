"""How a secured PDU travels: in its frame, beside it, or in the frames of a transport protocol."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from xml.etree.ElementTree import Element

from dbc import transport
from dbc.database import Definition
from dbc.formats.arxml.model import Model, Unreadable
from dbc.formats.arxml.pdus import Content, Pdus
from dbc.frames import J1939_PRIORITY, padded

_CRYPTOGRAPHIC = "USE-AS-CRYPTOGRAPHIC-I-PDU"
_J1939_USUAL_PRIORITY = 6 << 26


@dataclass
class Frame:
    """Under one id, while its cluster is read."""

    triggering: Element
    definition: Definition
    content: Content


def join_companions(model: Model, frames: dict[int, Frame]) -> None:
    """A cryptographic PDU has only the trailer, and its payload has a frame of its own."""
    by_pdu: dict[Element | None, list[Frame]] = defaultdict(list)
    for frame in frames.values():
        by_pdu[frame.content.element].append(frame)
        for member in (each for each in frame.content.members if model.is_set(each.element, _CRYPTOGRAPHIC)):
            member.refuse(member, "it is only a trailer, in a container")
    for frame in [each for each in frames.values() if model.is_set(each.content.element, _CRYPTOGRAPHIC)]:
        content, payloads = frame.content, by_pdu[frame.content.payload]
        if len(payloads) != 1 or len(by_pdu[content.element]) != 1:
            content.refuse(content, "its payload has no frame to itself")
            continue
        size = content.wire_bytes - content.length - content.security.get("header_bytes", 0)
        if content.security and frame.definition.length not in (size, padded(size)):
            content.refuse(content, f"its frame has {frame.definition.length} bytes, and its trailer {size}")
        content.ends = payloads[0].content.ends.plus(content.ends)
        content.security |= {"carrier": "companion", "companion_id": frame.definition.id}
        payloads[0].content = content
        del frames[frame.definition.id]


def join_segments(model: Model, pdus: Pdus, frames: dict[int, Frame]) -> None:
    """The frames of an ISO-TP connection carry a PDU that no frame names."""
    by_pdu = _by_pdu(frames)
    for connection, data in _connections(model, "CAN-TP-CONFIG", by_pdu):
        control = by_pdu.get(model.target(connection, "FLOW-CONTROL-PDU-REF"))
        for content in map(pdus.at, model.all(connection, "TP-SDU-REF")):
            if not content.is_secured:
                for frame in filter(None, (data, control)):
                    frame.content.service = content.service or frame.content.service
                continue
            if model.word(connection, "ADDRESSING-FORMAT") not in ("", "STANDARD", "NORMALFIXED"):
                content.refuse(content, "its segments begin with an address", connection)
            content.ends = data.content.ends.plus(content.ends)
            content.security |= {"carrier": "isotp"}
            if control and frames.pop(control.definition.id, None):
                content.security["flow_control_id"] = control.definition.id
            data.content, data.definition.length = content, content.length


def join_long_pgns(model: Model, pdus: Pdus, frames: dict[int, Frame]) -> None:
    """A J1939 connection carries PGNs from its own source address, which need have no frame."""
    by_pdu = _by_pdu(frames)
    for connection, data in _connections(model, "J-1939-TP-CONFIG", by_pdu):
        for group in model.all(connection, "TP-PGS/*"):
            for content in map(
                pdus.at, (*model.all(group, "SDU-REFS/*"), *model.all(group, "TP-SDU-REF"))[:1]
            ):
                frame = by_pdu.get(model.target(group, "DIRECT-PDU-REF"))
                with suppress(Unreadable):
                    pgn = model.required(group, "PGN", 0x3FFFF)
                    can_id = transport.frame_id(pgn, *transport.ends_of(data.definition.id))
                    can_id = (can_id & ~J1939_PRIORITY) | _J1939_USUAL_PRIORITY
                    new = Frame(
                        group, replace(data.definition, name=content.name, id=can_id, signals={}), content
                    )
                    frame = frame or frames.setdefault(can_id, new)
                if frame is None:
                    data.content.refuse(content, "it has no PGN", group)
                    continue
                content.ends = content.ends.or_else(data.content.ends)
                if content.security and content.wire_bytes > 8:
                    content.security |= {"carrier": "j1939"}
                frame.content = content
                frame.definition.length = content.length if content.wire_bytes > 8 else content.wire_bytes


def carriage(definition: Definition, content: Content, *, inline: bool) -> dict[str, Any]:
    """The keys for how it lies in its frame. Where its length varies, programs see only its payload."""
    keys, header_bytes = content.security, content.security.get("header_bytes", 0)
    varies = {"dynamic_length": True} if content.varies else {}
    if keys.get("carrier") == "companion":
        has_spare_bytes = definition.length > padded(header_bytes + content.length)
        definition.length = definition.length - header_bytes if has_spare_bytes else content.length
        area = {
            "area_length_bytes": keys.get(
                "area_length_bytes", content.length - keys.get("area_offset_bytes", 0)
            )
        }
        return area if has_spare_bytes else varies
    if "carrier" in keys:
        return varies
    fills_it = definition.length in (content.wire_bytes, padded(content.wire_bytes))
    if inline or not (content.container or content.varies or (header_bytes and fills_it)):
        return {"carrier": "inline", "length_bytes": content.length}
    if not (fills_it or content.varies):
        content.refuse(content, "its frame is longer than it is")
    definition.length = content.length
    return {"carrier": "append"} | varies


def _by_pdu(frames: dict[int, Frame]) -> dict[Element | None, Frame]:
    return {frame.content.element: frame for frame in frames.values()}


def _connections(
    model: Model, kind: str, by_pdu: dict[Element | None, Frame]
) -> Iterator[tuple[Element, Frame]]:
    """Each on this cluster, with the frame of its segments."""
    for connection in (
        each for config in model.of_kind(kind) for each in model.all(config, "TP-CONNECTIONS/*")
    ):
        if data := by_pdu.get(model.target(connection, "DATA-PDU-REF")):
            yield connection, data
