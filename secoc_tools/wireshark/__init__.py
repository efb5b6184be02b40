"""A Lua dissector for one vehicle: a table of its ids, and then `dissector.lua`, which reads that table."""

from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any

from dbc.frames import j1939_pgn
from dbc.message import MULTIPLE, SESSION, SESSION_COUNTERS, Message, Secured
from dbc.model import Bus, Vehicle
from keymgmt.session.reports import REASONS

Value = int | str | Mapping[Any, Any]


def dissector(vehicle: Vehicle) -> str:
    buses = "".join(f"  {_lua(_bus(vehicle, bus))},\n" for bus in vehicle.buses.values())
    return (
        "-- Written by `secoc export-wireshark`. It holds no key.\n"
        f"local reasons = {_lua(dict(enumerate(REASONS)))}\n"
        f"local buses = {{\n{buses}}}\n\n"
    ) + (files(__name__) / "dissector.lua").read_text()


def _bus(vehicle: Vehicle, bus: Bus) -> Value:
    any_destination = {
        key: _message(bus, message) | {"kind": _first_kind(message)}
        for key, message in bus.for_any_destination.items()
        if isinstance(message, Secured)
    }
    transfers = {
        (j1939_pgn(message.id) << 8) | (message.id & 0xFF): _message(bus, message)
        for message in bus.secured
        if message.by_transport
    }
    return {
        "name": bus.name,
        "channel": bus.channel,
        "ids": dict(_ids(vehicle, bus)),
        "any_destination": any_destination,
        "transfers": transfers,
    }


def _ids(vehicle: Vehicle, bus: Bus) -> Iterator[tuple[int, Value]]:
    for message in bus.secured:
        facts = _message(bus, message)
        yield from ((can_id, facts | {"kind": _first_kind(message)}) for can_id in message.ids)
        if message.companion_id is not None:
            yield message.companion_id, facts | {"kind": "companion"}
        if message.flow_control_id is not None:
            yield message.flow_control_id, facts | {"kind": "segment"}
    for container in (each for each in bus.containers if not isinstance(each, Secured)):
        facts = {"kind": "container", "message": container.name, "holds": _held(bus, container)}
        yield from ((can_id, facts) for can_id in container.ids)
    if sync := bus.sync:
        widths = {"trip_bits": sync.trip_bits, "reset_bits": sync.reset_bits, "mac_bits": sync.mac_bits}
        yield sync.id, {"kind": "static sync", **widths}
    if vehicle.format == 1 and bus.key_sync_id is not None:
        yield bus.key_sync_id, {"kind": "key sync"}
    for (home, speaker), can_id in bus.time_ids.items():
        yield can_id, {"kind": "time", "home": home, "node": speaker}
    for node, ids in bus.key_ids.items():
        for can_id, direction in zip(ids, ("to the service", "to the node"), strict=True):
            yield can_id, {"kind": "key", "node": node, "direction": direction}


def _held(bus: Bus, message: Message) -> Value:
    assert message.container
    container = message.container
    slots = {
        number: (_message(bus, member) if isinstance(member, Secured) else {"message": member.name})
        | {"place": slot.place, "room": slot.length}
        | ({} if slot.update_bit is None else {"update_bit": slot.update_bit})
        for number, (slot, member) in enumerate(zip(container.slots, bus.containers[message], strict=True), 1)
    }
    return {"header_bytes": container.header_bytes, "byte_order": container.byte_order, "slots": slots}


def _first_kind(message: Secured) -> str:
    return {"companion": "payload", "isotp": "segment"}.get(message.carrier, "pdu")


def _message(bus: Bus, message: Secured) -> dict[str, Value]:
    layout = message.layout
    flag_bits = {SESSION: SESSION_COUNTERS.flag_bits, MULTIPLE: bus.sync.flag_bits if bus.sync else 0}
    return {
        "message": message.name,
        "data_id": layout.data_id,
        "algorithm": layout.algorithm,
        "header_bytes": layout.header_bytes,
        "length": layout.length,
        "trailer_bytes": layout.trailer_bytes,
        "freshness_bits": layout.freshness_bits,
        "flag_bits": flag_bits.get(message.scheme, 0),
        "mac_bits": layout.mac_bits,
        "link_bits": layout.link_bits,
        "dynamic": int(layout.dynamic),
        **({"holds": _held(bus, message)} if message.container else {}),
    }


def _lua(value: Value) -> str:
    if isinstance(value, int):
        return str(value)
    if isinstance(value, str):
        return '"' + "".join(map(_escaped, value.encode(errors="replace"))) + '"'
    return "{" + ", ".join(f"[{_lua(key)}] = {_lua(each)}" for key, each in value.items()) + "}"


def _escaped(byte: int) -> str:
    return chr(byte) if 0x20 <= byte < 0x7F and chr(byte) not in '"\\' else f"\\{byte:03}"
