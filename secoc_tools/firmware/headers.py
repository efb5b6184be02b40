"""`secoc_config.h`, which fits the library to a node, and `secoc_node.h`, which its program includes."""

import re
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import secoc
from dbc.frames import id_text
from dbc.message import Secured
from dbc.version import version_of
from secoc_tools.firmware import c_text
from secoc_tools.firmware.bounds import FLASH_READS, bounds
from secoc_tools.firmware.drivers import TASK_MS, filters, receive_queue_frames, transmit_queue_frames
from secoc_tools.firmware.static_tables import FORMER_MARKS
from secoc_tools.firmware.tables import Tables

LIBRARY = Path(secoc.__file__).with_name("c")
_PUBLIC = "secoc_start", "secoc_message_names", "secoc_bus_interfaces", "secoc_bus_channels", "secoc_filters"


class MemoryPart(NamedTuple):
    kind: str
    name: str
    length: int
    macro: str = ""  # its length in C, if a build may change that


def banner(tables: Tables) -> str:
    return c_text.comment(
        f"Written by `secoc generate` for the node {tables.node}. Do not edit it; generate it again."
    )


def message_constants(tables: Tables) -> dict[Secured, str]:
    """The end of each message's constants. It has the bus in it only if two buses share the name."""
    uses = Counter(message.name for message in tables.messages)
    names = (m.name if uses[m.name] == 1 else f"{m.bus}_{m.name}" for m in tables.messages)
    return dict(zip(tables.messages, c_text.identifiers(names), strict=True))


def config_header(tables: Tables) -> str:
    features = "".join(
        f"#define SECOC_WITH_{name} {c_text.value(on)}\n" for name, on in tables.features.items()
    )
    return f"""{banner(tables)}
#ifndef SECOC_CONFIG_H
#define SECOC_CONFIG_H

/* The parts of the library that this node uses. The compiler and the linker leave out the others. */
{features}
#define SECOC_OBSERVING {c_text.value(tables.role.observes_any)}
#define SECOC_FRAME_BYTES {tables.frame_bytes}U
#define SECOC_WAITING_BYTES {tables.waiting_bytes}U
#define SECOC_MAC_INPUT_BYTES {tables.mac_input_bytes}U
{_renamings(tables.prefix)}
#endif
"""


def _renamings(prefix: str) -> str:
    """The library is compiled for its node, so two nodes in one program cannot share a function."""
    if not prefix:
        return ""
    sources = (*LIBRARY.glob("src/*.c"), LIBRARY / "ports" / "linux" / "secoc_linux.c")
    defined = re.compile(r"^(?!static|SECOC_QUICK)\w[\w ]*[ *](secoc_\w+)\(", re.MULTILINE)
    names = {*_PUBLIC, *(name for path in sources for name in defined.findall(path.read_text()))}
    return f"\n#define SECOC_PREFIX {prefix}\n" + "".join(
        f"#define {name} {prefix}_{name}\n" for name in sorted(names)
    )


def memory_parts(tables: Tables) -> list[MemoryPart]:
    """Each array in `secoc_memory`, those with the strictest alignment first."""
    domains, static, waiting = tables.role.domains, tables.static, tables.waiting_frames
    kept = [domain for domain in domains if tables.keeps_time(domain)]
    places = waiting and waiting + 1
    has_store = tables.role.has_session_keys or bool(static.keys)
    parts = [
        MemoryPart("secoc_counter", "counters", len(static.messages)),
        MemoryPart("secoc_mark", "marks", len(static.marks) and len(static.marks) + FORMER_MARKS),
        MemoryPart("secoc_sync_clock", "clocks", len(static.synced)),
        MemoryPart("secoc_vitals", "vitals", len(tables.messages)),
        MemoryPart("secoc_time", "times", len(domains)),
        MemoryPart("secoc_stream", "streams", len(tables.streams)),
        MemoryPart("secoc_key", "base_keys", len(tables.messages) if tables.streams else 0),
        MemoryPart("secoc_key", "static_keys", len(static.keys)),
        MemoryPart("secoc_waiting *", "waiting", places, "SECOC_WAITING_FRAMES + 1U"),
        MemoryPart("secoc_waiting", "places", places, "SECOC_WAITING_FRAMES + 1U"),
        MemoryPart("secoc_queued", "outbox", tables.outbox_frames),
        MemoryPart("secoc_agent", "agent", int(tables.joining)),
        MemoryPart("secoc_transfer", "transfers", len(tables.channels)),
        MemoryPart("secoc_keeper", "keepers", len(kept)),
        MemoryPart(
            "uint8_t", "store", 64 * tables.store_rows * has_store, "SECOC_STORE_ROWS * SECOC_ROW_BYTES"
        ),
        MemoryPart("uint16_t", "tails", sum(len(tables.speakers(domain)) for domain in domains)),
        MemoryPart("secoc_peer", "peers", sum(len(tables.speakers(domain)) for domain in kept)),
        MemoryPart("uint8_t", "buffers", sum(channel.capacity for channel in tables.channels)),
        MemoryPart("bool", "bus_off", len(tables.role.buses)),
    ]
    return [part for part in parts if part.length]


def _version_lines(tables: Tables) -> str:
    release = version("secoc")
    numbers = zip(("MAJOR", "MINOR", "PATCH"), re.findall(r"\d+", release), strict=False)
    return f"""#define SECOC_VERSION {c_text.string(release)}
{"".join(f"#define SECOC_VERSION_{name} {number}{chr(10)}" for name, number in numbers)}\
#define SECOC_FILES_VERSION "{version_of(tables.vehicle)}" /* as `secoc diff` and `keys status` print it */
"""


def _bus_lines(tables: Tables) -> str:
    lines, count = "", 0
    names = c_text.identifiers(bus.name for bus in tables.role.buses)
    for number, (name, bus) in enumerate(zip(names, tables.role.buses, strict=True)):
        passing = filters(tables, bus, tables.most_filters)
        count += len(passing)
        lines += f"""#define SECOC_BUS_{name} {number}U
#define SECOC_RECEIVE_QUEUE_{name} {receive_queue_frames(tables, bus, passing)}U
#define SECOC_TRANSMIT_QUEUE_{name} {transmit_queue_frames(tables, bus)}U
"""
    return f"""/* The queues are in frames, for a driver that the node's task serves every {TASK_MS} ms. */
#define SECOC_BUSES {len(names)}U
{lines}
/* Zeros end the filters. */
#define SECOC_FILTERS {count}U
extern const secoc_filter secoc_filters[SECOC_FILTERS + 1U];
"""


def _limit_lines(tables: Tables) -> str:
    most = bounds(tables)
    return f"""/*
 * The most AES blocks that a call takes, with two for loading a key, and with the least `aes_budget`.
 * Only a poll uses the flash: it reads up to {FLASH_READS} rows, and begins one write or erase at most.
 */
#define SECOC_MOST_BLOCKS_TO_SEND {most.send}U
#define SECOC_MOST_BLOCKS_TO_RECEIVE {most.receive}U
#define SECOC_MOST_BLOCKS_TO_POLL {most.poll}U

/* How many frames can wait at once for the time or for a companion frame. Beyond that, the oldest is lost. */
#ifndef SECOC_WAITING_FRAMES
#define SECOC_WAITING_FRAMES {tables.waiting_frames}U
#endif

/* The rows of the store that RAM has room for. An update that brings many new messages may need more. */
#ifndef SECOC_STORE_ROWS
#define SECOC_STORE_ROWS {tables.store_rows}U
#endif
"""


def node_header(tables: Tables) -> str:
    keys = c_text.identifiers(tables.static.keys)
    key_lines = "".join(f"#define SECOC_STATIC_KEY_{name} {number}U\n" for number, name in enumerate(keys))
    constants = message_constants(tables)
    message_lines = "".join(
        _message_lines(tables, message, number, constants[message])
        for number, message in enumerate(tables.messages)
    )
    part_lines = "".join(
        f"    {part.kind} {part.name}[{part.macro or part.length}];\n" for part in memory_parts(tables)
    )
    return f"""{banner(tables)}
#ifndef SECOC_NODE_H
#define SECOC_NODE_H

#include "secoc_state.h"

#ifdef __cplusplus
extern "C" {{
#endif

#define SECOC_NODE_NAME {c_text.string(tables.node)}
{_version_lines(tables)}
{_bus_lines(tables)}
{_limit_lines(tables)}
#define SECOC_STATIC_KEYS {len(keys)}U
{key_lines}
#define SECOC_MESSAGES {len(tables.messages)}U
{message_lines}
/* For logs and for the Linux port. A NULL ends the names. They take no room unless the program uses them. */
extern const char *const secoc_message_names[SECOC_MESSAGES + 1U];
extern const char *const secoc_bus_interfaces[SECOC_BUSES];
extern const char *const secoc_bus_channels[SECOC_BUSES];

struct secoc_memory {{
    secoc_node node;
{part_lines}}};

#ifdef __cplusplus
}}
#endif

#endif
"""


def _message_lines(tables: Tables, message: Secured, number: int, name: str) -> str:
    ways = ["sent"] if tables.sends(message) else []
    if senders := tables.heard_senders(message):
        ways.append(f"received from {', '.join(senders)}")
    about = f"{message.label}, id {id_text(message.id)}, {message.carrier}: {' and '.join(ways) or 'unused'}."
    return f"""
{c_text.comment(f"{about} {message.definition.comment}")}
#define SECOC_MESSAGE_{name} {number}U
#define SECOC_CAN_ID_{name} {c_text.can_id(message.id)}
#define SECOC_LENGTH_{name} {message.length}U
"""
