"""SPECIFICATION.md of a kit, from the node's description. Its fixed parts are in the folder `sections`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from string import Template
from typing import Any

from dbc.errors import printable
from dbc.layout import AUTOSAR
from dbc.message import MULTIPLE, NONE, SESSION, SINGLE

_SECTIONS = Path(__file__).with_name("sections")
_PURPOSES = {
    ".dbc": "The frames that the ECU sends or receives on this bus, with their signals.",
    ".arxml": "The ECU extract, with the secured PDUs and their settings.",
    "secoc.json": "The tables below, for a program to read.",
    "vectors.json": "Good and bad frames under the test keys.",
    "vehicle.toml": "A vehicle for the acceptance test.",
    "test-keys.bin": "A store image with the test keys, for the C node in the folder `c`.",
}


def specification(description: dict[str, Any], files: Sequence[str]) -> str:
    messages, she = description["messages"], description["she"]
    schemes = {message["freshness"] for message in messages}
    purposes = ((name, text) for name in files for ending, text in _PURPOSES.items() if name.endswith(ending))
    parts = [
        _section(
            "start",
            node=_text(description["node"]),
            version=description["version"],
            files=_table(("File", "Holds"), ((_text(name), text) for name, text in purposes)),
            buses="\n".join(map(_bus_line, description["buses"])),
            messages=_table(_MESSAGE_HEAD, map(_message_row, messages)),
            particulars="\n".join(line for message in messages for line in _particulars(message)),
        )
    ]
    parts += [_sync_section(bus) for bus in description["buses"] if bus["sync"]]
    parts += [
        _section(name)
        for name, scheme in (("trips", MULTIPLE), ("counter", SINGLE), ("no-freshness", NONE))
        if scheme in schemes
    ]
    if keys := description["keys"]:
        rows = ((_text(key["name"]), key["slot"] or "", f"`{key['test_key']}`") for key in keys)
        parts.append(_section("keys", keys=_table(("Key", "SHE slot", "Test key"), rows)))
    if she:
        uds = description["uds"]
        ids = (
            f"requests on {_id(uds['request'])}, and answers on {_id(uds['answer'])}"
            if uds
            else "ids to be agreed"
        )
        routine = she["routine"].to_bytes(2).hex(" ").upper()
        parts.append(_section("loading", ids=ids, routine=routine, master_key=she["test_master_key"]))
    else:
        parts.append(_section("secoc-node"))
    bench = "bench/vehicle.toml" if she else "VEHICLE"
    parts.append(_section("acceptance", bench=bench, node=re.sub(r"\W", "_", description["node"])))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(parts))


_MESSAGE_HEAD = (
    "Message",
    "The ECU",
    "Frames",
    "Carrier",
    "Payload bytes",
    "Data id",
    "Key",
    "Freshness",
    "Sent bits",
    "MAC bits",
)


def _message_row(message: dict[str, Any]) -> Sequence[object]:
    frames = ", ".join(f"{_id(f)} ({f['length_bytes']}{', FD' * f['fd']})" for f in message["frames"])
    freshness = {
        MULTIPLE: "trips",
        SINGLE: f"counter, {message['freshness_full_bits']} bits",
        SESSION: "session",
    }
    return (
        _text(message["name"]),
        f"{message['direction']}s" + (f" each {message['cycle_ms']:g} ms" if message["cycle_ms"] else ""),
        frames or f"in {_text(message['container'])}",
        message["carrier"],
        f"{'up to ' * message['dynamic_length']}{message['payload_bytes']}",
        f"0x{message['data_id']:04X}",
        _text(message["key"] or "session"),
        freshness.get(message["freshness"], _text(message["freshness"])),
        message["freshness_bits"],
        message["mac_bits"],
    )


def _particulars(message: dict[str, Any]) -> Iterator[str]:
    facts = []
    if message["header_bytes"]:
        facts.append(
            f"{message['header_bytes']} bytes before the payload give its length, and are not under the MAC"
        )
    if (start := message["area_offset_bytes"]) or message["area_length_bytes"] != message["payload_bytes"]:
        facts.append(
            f"only the {message['area_length_bytes']} payload bytes from byte {start} on are under the MAC"
        )
    if bits := message["link_bits"]:
        facts.append(
            f"the {bits} payload bits from bit {message['link_position_bits']} on follow the MAC, as its link"
        )
    if flow := message["flow_control"]:
        facts.append(f"its receiver sends flow control on {_id(flow)}")
    facts += [
        f"`{key}` is {value}" for key, value in message["dialect"].items() if value != getattr(AUTOSAR, key)
    ]
    if e2e := message["e2e"]:
        facts.append(
            "its payload has E2E, with " + ", ".join(_text(f"{key} {value}") for key, value in e2e.items())
        )
    yield from (f"- For {_text(message['name'])}, {fact}." for fact in facts)


def _sync_section(bus: dict[str, Any]) -> str:
    sync = bus["sync"]
    numbers = {key: value for key, value in sync.items() if isinstance(value, int | float)}
    window = sync["trip_wrap_window"]
    wraps = f"The trip may wrap once, from one of its last {window} values to one of its first {window}."
    return _section(
        "sync",
        **numbers
        | {
            "bus": _text(bus["name"]),
            "id": _id(sync),
            "kind": "CAN FD" if sync["fd"] else "classic",
            "key": _text(sync["key"]),
            "data_id": f"0x{sync['data_id']:04X}",
            "period_ms": f"{sync['period_ms']:g}",
            "remarks": "It falls silent when the bus does. " * sync["sleeps"]
            + (wraps if window else "The trip never wraps."),
        },
    )


def _bus_line(bus: dict[str, Any]) -> str:
    fd = f", and is CAN FD with {bus['data_bitrate']:,} bit/s for data" if bus["data_bitrate"] else ""
    return f"The bus {_text(bus['name'])} runs at {bus['bitrate']:,} bit/s{fd}."


def _section(name: str, /, **values: object) -> str:
    return Template((_SECTIONS / f"{name}.md").read_text()).substitute(values)


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows))


def _id(frame: dict[str, Any]) -> str:
    return f"0x{frame['id']:0{8 if frame['extended'] else 3}X}"


def _text(name: str) -> str:
    """A user's name stays text in Markdown. An underscore inside a word means nothing there."""
    return re.sub(
        r"([\\`*\[\]<>|&#~!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", printable(name).replace("\n", " ")
    )
