"""`secoc_config.h`, which fits the library to a node, and `secoc_node.h`, which its program includes."""

from collections import Counter

from dbc.frames import id_text
from dbc.message import Secured
from secoc_tools.firmware import c_text
from secoc_tools.firmware.tables import Tables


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
#define SECOC_TRAILER_BYTES {tables.trailer_bytes}U

/* How many frames can wait at once for the time or for a companion frame. Beyond that, the oldest is lost. */
#ifndef SECOC_WAITING_FRAMES
#define SECOC_WAITING_FRAMES {tables.waiting_frames}U
#endif

#endif
"""


def memory_parts(tables: Tables) -> list[tuple[str, str, int]]:
    """The type, name and length of each array in `secoc_memory`, apart from the waiting frames."""
    domains = tables.role.domains
    kept = [domain for domain in domains if tables.keeps_time(domain)]
    parts = [
        ("secoc_time", "times", len(domains)),
        ("secoc_stream", "streams", len(tables.streams)),
        ("secoc_agent", "agent", int(tables.joining)),
        ("secoc_transfer", "transfers", len(tables.channels)),
        ("secoc_keeper", "keepers", len(kept)),
        ("uint16_t", "tails", sum(len(tables.speakers(domain)) for domain in domains)),
        ("secoc_peer", "peers", sum(len(tables.speakers(domain)) for domain in kept)),
        ("uint8_t", "buffers", sum(channel.capacity for channel in tables.channels)),
    ]
    return [(kind, name, length) for kind, name, length in parts if length]


def node_header(tables: Tables) -> str:
    buses = c_text.identifiers(bus.name for bus in tables.role.buses)
    bus_lines = "".join(f"#define SECOC_BUS_{name} {number}U\n" for number, name in enumerate(buses))
    constants = message_constants(tables)
    message_lines = "".join(
        _message_lines(tables, message, number, constants[message])
        for number, message in enumerate(tables.messages)
    )
    part_lines = "".join(f"    {kind} {name}[{length}];\n" for kind, name, length in memory_parts(tables))
    return f"""{banner(tables)}
#ifndef SECOC_NODE_H
#define SECOC_NODE_H

#include "secoc_tables.h"

#ifdef __cplusplus
extern "C" {{
#endif

#define SECOC_NODE_NAME {c_text.string(tables.node)}

#define SECOC_BUSES {len(buses)}U
{bus_lines}
#define SECOC_MESSAGES {len(tables.messages)}U
{message_lines}
/* For logs and for the Linux port. A NULL ends the names. They take no room unless the program uses them. */
extern const char *const secoc_message_names[SECOC_MESSAGES + 1U];
extern const char *const secoc_bus_interfaces[SECOC_BUSES];
extern const char *const secoc_bus_channels[SECOC_BUSES];

struct secoc_memory {{
    secoc_node node;
    secoc_waiting waiting[SECOC_WAITING_FRAMES];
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
