"""`secoc_node.c`: a node's constant tables, and the `secoc_start` that ties them to its memory."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from dbc.layout import Layout
from dbc.message import BLOCK_FRAMES
from dbc.model import TimeDomain
from dbc.timings import TRAFFIC_POLL_S
from dbc.version import version_of
from keymgmt.session import derivation
from keymgmt.session.reports import MAX_ENTRIES, spacing_s
from secoc_tools.firmware import c_text
from secoc_tools.firmware.c_text import Value
from secoc_tools.firmware.headers import banner, memory_parts, message_constants
from secoc_tools.firmware.ids import id_lists
from secoc_tools.firmware.tables import Tables

_LONGEST_TIMEOUT_MS = 0x7FFF_FFFF
_LONGEST_RUN_MS = 0xFFFF_FFFE  # 49 days; a longer run is ended then


class Array(NamedTuple):
    kind: str
    name: str
    rows: list[Value]


def arrays(tables: Tables) -> list[Array]:
    """Those that are not empty, since C has no empty arrays."""
    senders = sorted(set(tables.streams))
    speakers = [name for domain in tables.role.domains for name in tables.named_speakers(domain)]
    ids, buses = _ids_and_buses(tables)
    every = [
        Array("secoc_message", "messages", list(_messages(tables))),
        Array("secoc_name", "names", [derivation.name_code(name) for name in senders]),
        Array("uint8_t", "senders", [senders.index(name) for name in tables.streams]),
        Array("secoc_name", "speakers", [derivation.name_code(name) for name in speakers]),
        Array("secoc_domain", "domains", list(_domains(tables))),
        Array("secoc_channel", "channels", list(_channels(tables))),
        Array("secoc_id", "ids", ids),
        Array("secoc_bus", "buses", buses),
        Array("secoc_subject", "subjects", [[code, agreement] for code, agreement in tables.subjects]),
    ]
    return [array for array in every if array.rows]


def node_source(tables: Tables) -> str:
    constant = arrays(tables)
    texts = {
        "secoc_message_names[SECOC_MESSAGES + 1U]": [
            *(c_text.string(m.name) for m in tables.messages),
            "NULL",
        ],
        "secoc_bus_interfaces[SECOC_BUSES]": [c_text.string(bus.interface) for bus in tables.role.buses],
        "secoc_bus_channels[SECOC_BUSES]": [c_text.string(bus.channel) for bus in tables.role.buses],
    }
    fields = {array.name: array.name for array in constant if array.name != "speakers"} | _settings(tables)
    parts = [
        f'{banner(tables)}\n#include "secoc_node.h"\n',
        *(
            c_text.initialiser(f"const char *const {name}", map(c_text.row, rows))
            for name, rows in texts.items()
        ),
        *(
            c_text.initialiser(f"static const {kind} {name}[]", map(c_text.row, rows))
            for kind, name, rows in constant
        ),
        c_text.initialiser(
            "static const secoc_tables tables",
            (f"    .{name} = {c_text.value(item)}" for name, item in fields.items()),
        ),
        _start_function(tables),
    ]
    return "\n".join(parts)


def _report_pauses_ms(tables: Tables) -> list[int]:
    if not tables.key_channels:
        return [0]
    return [round(1000 * spacing_s(tables.role, entries)) for entries in range(1, MAX_ENTRIES + 1)]


def _settings(tables: Tables) -> dict[str, Value]:
    service = tables.vehicle.key_service
    return {
        "period_ms": round(service.sync_period_ms),
        "run_ms": min(round(1000 * service.rotate_after_s), _LONGEST_RUN_MS),
        "report_ms": "{" + ", ".join(f"{ms}U" for ms in _report_pauses_ms(tables)) + "}",
        "code": derivation.name_code(tables.node),
        "version": bytes.fromhex(version_of(tables.vehicle)),
        "moves_subject": derivation.subject_code(derivation.moves_subject(tables.vehicle)),
        "message_count": "SECOC_MESSAGES",
        "stream_count": len(tables.streams),
        "channel_count": len(tables.channels),
        "subject_count": len(tables.subjects),
        "waiting_capacity": "SECOC_WAITING_FRAMES",
        "domain_count": len(tables.role.domains),
        "bus_count": "SECOC_BUSES",
        "key_channel_count": len(tables.key_channels),
    }


def _bus_number(tables: Tables, name: str) -> int:
    return [bus.name for bus in tables.role.buses].index(name)


def _messages(tables: Tables) -> Iterator[Value]:
    homes, stream = [domain.bus for domain in tables.role.domains], 0
    for message, name in message_constants(tables).items():
        yield {
            "number": f"SECOC_MESSAGE_{name}",
            "id": c_text.can_id(message.id),
            "companion_id": c_text.can_id(message.companion_id),
            "timeout_ms": min(math.ceil(message.timeout_ms or 0), _LONGEST_TIMEOUT_MS),
            "carrier": f"SECOC_{message.carrier.upper()}",
            "dbc_length": message.length,
            "layout": _layout(message.layout),
            "digest": derivation.layout_digest(message),
            "stream": stream + tables.sends(message),
            "channel": c_text.index(tables.first_channel(message)),
            "senders": len(tables.heard_senders(message)),
            "bus": _bus_number(tables, message.bus),
            "domain": homes.index(message.home),
            "flags": message.flags,
            "fd_flags": message.fd_flags,
            "sends": tables.sends(message),
            "sends_alone": tables.sends(message) and len(message.senders) == 1,
            "observe": message.observe,
        }
        stream += len(tables.stream_senders(message))


def _layout(layout: Layout) -> Value:
    return {
        "data_id": layout.data_id,
        "least_length": layout.lengths.start,
        "length": layout.length,
        "area_offset": layout.area_offset,
        "area_length": "SECOC_TO_THE_END" if layout.area_length is None else layout.area_length,
        "link_position": layout.link_position,
        "link_bits": layout.link_bits,
        "mac_bits": layout.mac_bits,
        "freshness_bits": layout.freshness_bits,
        "header_bytes": layout.header_bytes,
        "trailer_bytes": layout.trailer_bytes,
        "dynamic": layout.dynamic,
        "addressed": layout.addressed,
    }


def _domains(tables: Tables) -> Iterator[Value]:
    first_name = 0
    for domain in tables.role.domains:
        bus, speakers = tables.vehicle.buses[domain.members[tables.node]], tables.speakers(domain)
        # Or nodes that woke together would all say at once that they are awake.
        stagger_ms = sum(other < tables.node for other in domain.members)
        own_id = bus.time_ids[domain.bus, tables.node]
        yield {
            "speakers": f"&speakers[{first_name}]",
            "own_id": c_text.can_id(own_id),
            "former_id": c_text.can_id(bus.former_id_of.get(own_id, own_id)),
            "code": derivation.name_code(domain.bus),
            "sync_subject": derivation.subject_code(derivation.sync_subject(domain.bus)),
            "pair_subjects": [_pair_subject(tables, domain, timekeeper) for timekeeper in domain.timekeepers],
            "review_ms": round(1000 * TRAFFIC_POLL_S) - stagger_ms,
            "speaker_count": len(speakers),
            "timekeeper_count": len(domain.timekeepers),
            "own_place": speakers.index(tables.node),
            "bus": _bus_number(tables, bus.name),
        }
        first_name += len(tables.named_speakers(domain))


def _pair_subject(tables: Tables, domain: TimeDomain, timekeeper: str) -> bytes:
    subject = derivation.time_subject if timekeeper == tables.node else derivation.pair_subject
    return derivation.subject_code(subject(domain.bus, timekeeper))


def _channels(tables: Tables) -> Iterator[Value]:
    offsets = accumulate((channel.capacity for channel in tables.channels), initial=0)
    for channel, offset in zip(tables.channels, offsets, strict=False):
        bus, message = channel.bus, channel.message
        fd_flags = message.fd_flags if message and channel.sends else bus.fd_flags
        yield {
            "id": c_text.can_id(channel.id),
            "buffer": offset,
            "capacity": channel.capacity,
            "message": c_text.index(tables.messages.index(message) if message else None),
            "burst_ms": channel.burst_ms,
            "block_frames": channel.pacing(tables.node).block_frames or BLOCK_FRAMES,
            "separation": channel.pacing(tables.node).stmin,
            "bus": _bus_number(tables, bus.name),
            "flags": fd_flags if bus.fd else 0,
            "sends": channel.sends,
            "flow_control": channel.flow_control,
        }


def _ids_and_buses(tables: Tables) -> tuple[list[Value], list[Value]]:
    ids: list[Value] = []
    buses: list[Value] = []
    for bus in tables.role.buses:
        starts: list[Value] = [len(ids)]
        for uses in id_lists(tables, bus):
            for can_id, use in sorted(uses.items()):
                ids.append(
                    [c_text.can_id(can_id), c_text.index(use.number), f"SECOC_ID_{use.name}", use.speaker]
                )
            starts.append(len(ids))
        buses.append({"starts": starts})
    return ids, buses


def _start_function(tables: Tables) -> str:
    lines = ["secoc_wipe(memory, sizeof *memory);", "memory->node.tables = &tables;"]
    names = ["waiting", *(name for _, name, _ in memory_parts(tables))]
    lines += [
        f"memory->node.{name} = memory->{name};"
        for name in names
        if name not in ("keepers", "tails", "peers")
    ]
    tails = keepers = peers = 0
    for number, domain in enumerate(tables.role.domains):
        lines.append(f"memory->times[{number}].tails = &memory->tails[{tails}];")
        tails += len(tables.speakers(domain))
        if tables.keeps_time(domain):
            lines.append(f"memory->times[{number}].keeper = &memory->keepers[{keepers}];")
            lines.append(f"memory->keepers[{keepers}].peers = &memory->peers[{peers}];")
            keepers, peers = keepers + 1, peers + len(tables.speakers(domain))
    body = "".join(f"    {line}\n" for line in [*lines, "return secoc_begin(&memory->node, port);"])
    return f"secoc_result secoc_start(secoc_memory *memory, const secoc_port *port)\n{{\n{body}}}\n"
