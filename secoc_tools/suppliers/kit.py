"""All that a supplier needs for one ECU. Its keys are test keys, so none of it is secret."""

import json
from pathlib import Path
from typing import Any

from dbc.config import schema
from dbc.config.drafts import PROFILES
from dbc.errors import InputError, SecocError, some
from dbc.files import cannot, write_bytes
from dbc.formats.arxml.export import export_arxml
from dbc.formats.arxml.tree import short_name
from dbc.formats.export import export_dbc
from dbc.message import Secured
from dbc.model import Role, Vehicle
from dbc.planner.toml_text import Hex, toml_text
from keymgmt.storage import image
from keymgmt.storage.folder import folder_name
from secoc_tools.firmware.folder import write_folder
from secoc_tools.firmware.tables import Tables
from secoc_tools.suppliers.description import describe
from secoc_tools.suppliers.known_keys import known_stores
from secoc_tools.suppliers.protocol_vectors import key_protocol_vectors
from secoc_tools.suppliers.specification import specification
from secoc_tools.suppliers.vectors import she_vectors, static_vectors

MARK = "SPECIFICATION.md"


def write_kit(vehicle: Vehicle, role: Role, folder: Path) -> None:
    vehicle.check_unblocked()
    if not (role.sends or role.receives or role.static_keys):
        raise InputError(f"{role.name} has no secured messages, so it needs no kit")
    stem, is_stock = folder_name(role.name), role.name in vehicle.shes
    description, vectors = describe(vehicle, role), static_vectors(vehicle, role)
    files = {f"{folder_name(bus.name)}.dbc": export_dbc(vehicle, bus, role.name) for bus in role.buses}
    files[f"{stem}.arxml"] = export_arxml(vehicle, role.name)
    tables = None
    if is_stock:
        vectors["she"] = she_vectors(vehicle.shes[role.name])
        files["bench/vehicle.toml"] = _bench(vehicle, role, f"../{stem}.arxml").encode()
    else:
        tables = Tables(vehicle, role)
        vectors |= key_protocol_vectors(vehicle, role) if role.has_session_keys else {}
        store = known_stores(vehicle)[role.name]
        files["test-keys.bin"] = image.export(store, role, {}, None, with_device_key=True)
    files |= {"secoc.json": _as_json(description), "vectors.json": _as_json(vectors)}
    files = {MARK: specification(description, list(files)).encode(), **files}
    _check_place(vehicle, folder, list(files))
    for name, content in files.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SecocError(cannot("make", folder, error)) from None
        write_bytes(folder / name, content)
    if tables:
        write_folder(tables, folder / "c")


def _check_place(vehicle: Vehicle, folder: Path, names: list[str]) -> None:
    """The whole folder is sent away, so it must hold nothing but this node's kit."""
    present = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    ours = {name.partition("/")[0] for name in (*names, "c")} if MARK in present else set()
    if others := [name for name in present if name not in ours]:
        raise InputError(f"{folder} has {some(others)}, which would go along; name a folder of its own")
    sources = {file.resolve() for bus in vehicle.buses.values() for file in (*bus.files, vehicle.path)}
    if any((folder / name).resolve() in sources for name in names):
        raise InputError(f"{folder} has the vehicle's own files; name another folder")


def _as_json(content: object) -> bytes:
    return json.dumps(content, indent=1).encode() + b"\n"


def _bench(vehicle: Vehicle, role: Role, arxml: str) -> str:
    """A vehicle of the ECU and one other node, which stands for all."""
    node, other = short_name(role.name), "RestOfVehicle"
    own: dict[str, Any] = {"stack": "autosar"}
    if ids := vehicle.uds_ids.get(role.name):
        own["uds_ids"] = list(map(Hex.of_frame, ids))
    buses = {}
    for bus in role.buses:
        ends = dict.fromkeys(role.sends, (node, other)) | dict.fromkeys(role.receives, (other, node))
        table: dict[str, Any] = {"dbc": arxml, "cluster": short_name(bus.name), "interface": "softcan"}
        table |= {"channel": bus.channel if bus.interface == "softcan" else bus.name, "bitrate": bus.bitrate}
        table |= {"data_bitrate": bus.data_bitrate} if bus.data_bitrate else {}
        table |= {"sync": {"master": other}} if role.follows(bus) else {}
        table["messages"] = {
            short_name(message.name): _bench_message(message, sender, receiver)
            for message, (sender, receiver) in ends.items()
            if message.bus == bus.name
        }
        buses[bus.name] = table
    notes = {
        (): ["For `secoc test-ecu` and `secoc restbus`, with --test-keys. Set each interface and channel."]
    }
    return toml_text({"format": schema.FORMAT, "nodes": {node: own}, "buses": buses}, notes)  # type: ignore[arg-type]


def _bench_message(message: Secured, sender: str, receiver: str) -> dict[str, Any]:
    profile = next(
        (name for name, keys in PROFILES.items() if keys["scheme"] == message.scheme), message.scheme
    )
    return {"sender": sender, "receivers": [receiver], "profile": profile, "key": message.key}
