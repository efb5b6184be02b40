"""What an export says in an attribute of our own, so that reading it back gives the same wire.

The text is vehicle.toml's keys as in a URL's query. `own=true` marks a frame that only serves security.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

import msgspec

from dbc.bus import StaticSync
from dbc.config import schema
from dbc.container import Container, Slot
from dbc.database import Definition
from dbc.errors import InputError
from dbc.frames import EXTENDED
from dbc.layout import AUTOSAR, ByteOrder
from dbc.message import MULTIPLE, NONE, SINGLE, Message, Secured
from dbc.model import Bus

OWN_FRAME = "own=true"
_PROFILES = {SINGLE: "autosar-1", NONE: "autosar-2", MULTIPLE: "autosar-3"}


class _Settings(schema.MessageKeys, frozen=True, kw_only=True, forbid_unknown_fields=True):
    own: bool = False
    container: str = ""
    e2e: str = ""
    j1939: bool | None = None


class _Member(msgspec.Struct, array_like=True):
    slot: Slot
    senders: tuple[schema.Name, ...]
    receivers: tuple[schema.Name, ...]
    settings: str


class _Held(msgspec.Struct, array_like=True):
    """A container, where the file has no way to draw one. Its PDUs lose their signals."""

    header_bytes: Annotated[int, msgspec.Meta(ge=0, le=8, multiple_of=4)]
    length: schema.Length
    byte_order: ByteOrder
    threshold: int | None
    fill: Annotated[int, msgspec.Meta(ge=0, le=255)]
    members: list[_Member]


def text_for(bus: Bus, message: Message, said: Collection[str], word: Callable[[str], str]) -> str:
    """`said` has the keys that the file gives in its own way, and `word` spells a node's name there."""
    keys = {key: value for key, value in _settings_of(message).items() if key not in said}
    if (container := message.container) and "container" not in said:
        members = [
            _Member(
                slot, tuple(map(word, m.senders)), tuple(map(word, m.receivers)), text_for(bus, m, (), word)
            )
            for slot, m in zip(container.slots, bus.containers[message], strict=True)
        ]
        shape = (
            container.header_bytes,
            container.length,
            container.byte_order,
            container.threshold,
            container.fill,
        )
        keys["container"] = msgspec.json.encode(_Held(*shape, members)).decode()
    return _text_of(keys)


def _settings_of(message: Message) -> dict[str, Any]:
    """Of a message under session keys, only what it takes to find its payload again."""
    keys: dict[str, Any] = {"brs": False} if not message.brs else {}
    if message.e2e:
        keys["e2e"] = msgspec.json.encode(message.e2e).decode()
    if message.id & EXTENDED and not message.within:
        keys["j1939"] = message.definition.j1939
        keys |= {"match": "id"} if message.definition.j1939 and not message.by_pgn else {}
    if not isinstance(message, Secured):
        return keys | {"secured": False}
    layout = message.layout
    keys |= {"carrier": message.carrier, "fd": message.fd, "length_bytes": layout.length}
    keys |= {"header_bytes": layout.header_bytes} if layout.header_bytes else {}
    if message.has_session_key:
        return keys
    keys |= {
        "secured": True,
        "profile": _PROFILES.get(message.scheme, message.scheme),
        "key": message.key,
        "data_id": layout.data_id,
        "mac_bits": layout.mac_bits,
        "freshness_bits": layout.freshness_bits,
        "freshness_full_bits": layout.freshness_full_bits,
        "dynamic_length": layout.dynamic,
    }
    if_any = {
        "area_offset_bytes": layout.area_offset or None,
        "area_length_bytes": layout.area_length,
        "link_position_bits": layout.link_position or None,
        "link_bits": layout.link_bits or None,
        "companion_id": message.companion_id,
        "flow_control_id": message.flow_control_id,
    }
    dialect = {
        key: value for key, value in layout.dialect._asdict().items() if value != getattr(AUTOSAR, key)
    }
    return keys | {key: value for key, value in if_any.items() if value is not None} | dialect


def sync_text(sync: StaticSync, word: Callable[[str], str]) -> str:
    keys = asdict(sync) | {"master": sync.master and word(sync.master)}
    return _text_of({key: value for key, value in keys.items() if value is not None})


def _text_of(keys: Mapping[str, Any]) -> str:
    return urlencode(
        {key: str(value).lower() if isinstance(value, bool) else value for key, value in keys.items()}
    )


def read_sync(text: str, where: str) -> dict[str, Any]:
    return schema.given(_converted(text, schema.SyncTable, where), schema.SyncTable)


def carrier_in(text: str) -> str:
    return dict(parse_qsl(text)).get("carrier", "")


def restore(definition: Definition, text: str, where: str) -> list[Definition]:
    """The message that a frame of an export was, if any, and then the PDUs that it holds."""
    settings = _converted(text, _Settings, where)
    was_bare = definition.security.get("carrier") in ("append", "companion", "isotp")
    keys = definition.security | schema.given(settings, schema.MessageKeys)
    if settings.e2e:
        definition.e2e = _decoded(settings.e2e, schema.E2eTable, where)
    if settings.j1939 is not None:
        definition.j1939 = definition.marked_j1939 = settings.j1939
    definition.brs, definition.fd = keys.pop("brs", definition.brs), keys.pop("fd", definition.fd)
    if settings.carrier not in (None, "inline") and "length_bytes" in keys:
        _cut_to_payload(definition, 0 if was_bare else keys.get("header_bytes", 0), keys.pop("length_bytes"))
    is_planned_anew = settings.secured is None
    definition.security = {key: keys[key] for key in keys.keys() & {"match"}} if is_planned_anew else keys
    members = _members(definition, settings.container, where) if settings.container else []
    return [] if settings.own else [definition, *members]


def _members(definition: Definition, text: str, where: str) -> list[Definition]:
    held = _decoded(text, _Held, where)
    container = Container(held.header_bytes, held.length, (), held.byte_order, held.threshold, held.fill)
    members = []
    for slot, senders, receivers, settings in map(msgspec.structs.astuple, held.members):
        if why := container.misfit(slot):
            raise _wrong(where, f"{slot.name}: {why}")
        container = replace(container, slots=(*container.slots, slot))
        member = Definition(
            slot.name, definition.id, slot.length, within=definition.name, cycle_ms=slot.cycle_ms
        )
        member.senders, member.receivers, member.fd = senders, receivers, definition.fd
        members += restore(member, settings, where)[:1]
    if len(members) != len(container.slots) or any(member.container for member in members):
        raise _wrong(where, "a PDU of its container is no message")
    definition.container, definition.varies = container, bool(held.header_bytes)
    return members


def _cut_to_payload(definition: Definition, header_bytes: int, length: int) -> None:
    payload = range(header_bytes, header_bytes + length)
    kept = [each for each in definition.signals.values() if each.byte_span.start in payload]
    for signal in kept:  # in place, since annotations point at them
        signal.start -= 8 * header_bytes
    definition.length, definition.signals = length, {signal.name: signal for signal in kept}


def _decoded(text: str, kind: Any, where: str) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise _wrong(where, error) from None


def _converted(text: str, kind: Any, where: str) -> Any:
    try:
        return msgspec.convert(dict(parse_qsl(text)), kind, strict=False)
    except msgspec.ValidationError as error:
        raise _wrong(where, error) from None


def _wrong(where: str, why: object) -> InputError:
    return InputError(f"{where}: secoc's own attribute is wrong ({why}); export it again")
