"""One ECU's security settings as data: secoc.json of its kit, from which the specification is written too."""

from dataclasses import asdict
from typing import Any

import msgspec

from dbc.frames import EXTENDED, ID_MASK, padded
from dbc.message import Secured
from dbc.model import Bus, Role, Vehicle
from dbc.version import version_of
from secoc_tools.suppliers.known_keys import known_key, known_static_key

FORMAT = 1


def describe(vehicle: Vehicle, role: Role) -> dict[str, Any]:
    she, ids = vehicle.shes.get(role.name), vehicle.uds_ids.get(role.name)
    messages = [(message, "send") for message in role.sends] + [
        (message, "receive") for message in role.receives
    ]
    return {
        "format": FORMAT,
        "node": role.name,
        "stack": "autosar" if she else "secoc",
        "version": version_of(vehicle),
        "buses": [_bus(role, bus) for bus in role.buses],
        "messages": [_message(message, direction) for message, direction in messages],
        "keys": [
            {
                "name": name,
                "slot": she.slots.get(name) if she else None,
                "test_key": known_static_key(name).hex(),
            }
            for name in sorted(role.static_keys, key=lambda name: (len(name), name))
        ],
        "uds": ids and {"request": _id(ids.request), "answer": _id(ids.answer)},
        "she": she and {"routine": she.routine, "test_master_key": known_master_key().hex()},
    }


def known_master_key() -> bytes:
    return known_key("master")


def _id(can_id: int) -> dict[str, Any]:
    return {"id": can_id & ID_MASK, "extended": bool(can_id & EXTENDED)}


def _bus(role: Role, bus: Bus) -> dict[str, Any]:
    described: dict[str, Any] = {
        "name": bus.name,
        "bitrate": bus.bitrate,
        "data_bitrate": bus.data_bitrate,
        "sync": None,
    }
    if (sync := bus.sync) and role.follows(bus):
        left_out = ("id", "master", "reserve_resets")
        described["sync"] = _id(sync.id) | {"length_bytes": padded(sync.length), "fd": sync.length > 8}
        described["sync"] |= {key: value for key, value in asdict(sync).items() if key not in left_out}
    return described


def _message(message: Secured, direction: str) -> dict[str, Any]:
    layout = message.layout
    frames = [
        _id(can_id) | {"length_bytes": size, "fd": bool(flags)} for can_id, size, flags in message.frames()
    ]
    return {
        "name": message.name,
        "bus": message.bus,
        "direction": direction,
        "cycle_ms": message.cycle_ms,
        "carrier": message.carrier,
        "container": message.within or None,
        "frames": frames[:1] if message.segmented else frames,
        "flow_control": None if message.flow_control_id is None else _id(message.flow_control_id),
        "key": message.key,
        "freshness": message.scheme,
        "algorithm": str(layout.algorithm),
        "data_id": layout.data_id,
        "header_bytes": layout.header_bytes,
        "payload_bytes": layout.length,
        "dynamic_length": layout.dynamic,
        "area_offset_bytes": layout.area_offset,
        "area_length_bytes": layout.area_bytes,
        "freshness_full_bits": layout.freshness_full_bits,
        "freshness_bits": layout.freshness_bits,
        "mac_bits": layout.mac_bits,
        "link_position_bits": layout.link_position,
        "link_bits": layout.link_bits,
        "dialect": layout.dialect._asdict(),
        "e2e": message.e2e and msgspec.to_builtins(message.e2e),
    }
