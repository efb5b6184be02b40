"""`secoc_node.c`: a node's constant tables, and the `secoc_start` that ties them to its memory."""

import math
from collections.abc import Iterator
from itertools import accumulate, count
from typing import NamedTuple

from dbc.frames import padded
from dbc.layout import Layout
from dbc.message import BLOCK_FRAMES, MULTIPLE, SINGLE, Secured
from dbc.model import TimeDomain
from dbc.timings import HOLD_S, SILENT_PERIODS, TRAFFIC_POLL_S
from dbc.version import version_of
from keymgmt.session import derivation
from keymgmt.session.reports import MAX_ENTRIES, spacing_s
from keymgmt.storage.marks import single_mark
from secoc_tools.firmware import c_text
from secoc_tools.firmware.bounds import BUDGET
from secoc_tools.firmware.c_text import Value
from secoc_tools.firmware.drivers import filters
from secoc_tools.firmware.headers import banner, memory_parts
from secoc_tools.firmware.ids import IdUse, buckets_of, id_lists, set_barred_apart
from secoc_tools.firmware.static_tables import StaticTables, sync_flags, sync_layout
from secoc_tools.firmware.tables import Tables, input_bytes, mac_blocks

_LONGEST_TIMEOUT_MS = 0x7FFF_FFFF
_REACHED_BY_OTHERS = "shapes", "speakers", "starts", "barred"
_LONGEST_RUN_MS = 0xFFFF_FFFE  # 49 days; a longer run is ended then


class Array(NamedTuple):
    kind: str
    name: str
    rows: list[Value]


def arrays(tables: Tables) -> list[Array]:
    """Those that are not empty, since C has no empty arrays."""
    senders, static = sorted(set(tables.streams)), tables.static
    speakers = [name for domain in tables.role.domains for name in tables.named_speakers(domain)]
    shapes = {
        c_text.value(shape): shape for shape in (_shape(tables, message) for message in tables.messages)
    }
    static_subjects = (derivation.subject_code(derivation.static_subject(name)) for name in static.keys)
    every = [
        Array("secoc_shape", "shapes", list(shapes.values())),
        Array("secoc_message", "messages", list(_messages(tables, list(shapes)))),
        Array("secoc_name", "names", [derivation.name_code(name) for name in senders]),
        Array("uint8_t", "senders", [senders.index(name) for name in tables.streams]),
        Array("secoc_name", "speakers", [derivation.name_code(name) for name in speakers]),
        Array("secoc_domain", "domains", list(_domains(tables))),
        Array("secoc_channel", "channels", list(_channels(tables))),
        *_id_arrays(tables),
        Array("secoc_subject", "subjects", [[code, agreement] for code, agreement in tables.subjects]),
        Array("secoc_code", "static_keys", list(static_subjects)),
        Array("secoc_static_row", "static_rows", list(_static_rows(static))),
        Array("secoc_mark_name", "mark_names", list(_mark_names(static))),
        Array("secoc_sync", "syncs", list(_syncs(tables))),
    ]
    return [array for array in every if array.rows]


def node_source(tables: Tables) -> str:
    constant, buses = arrays(tables), tables.role.buses
    passing: list[Value] = [
        [c_text.can_id(each.id), c_text.can_id(each.mask), number]
        for number, bus in enumerate(buses)
        for each in filters(tables, bus, tables.most_filters)
    ]
    public: dict[str, list[Value]] = {
        "char *const secoc_message_names[SECOC_MESSAGES + 1U]": [
            *(c_text.string(m.name) for m in tables.messages),
            "NULL",
        ],
        "char *const secoc_bus_interfaces[SECOC_BUSES]": [c_text.string(bus.interface) for bus in buses],
        "char *const secoc_bus_channels[SECOC_BUSES]": [c_text.string(bus.channel) for bus in buses],
        "secoc_filter secoc_filters[SECOC_FILTERS + 1U]": [*passing, [0, 0, 0]],
    }
    fields = {array.name: array.name for array in constant if array.name not in _REACHED_BY_OTHERS}
    parts = [
        f'{banner(tables)}\n#include "secoc_node.h"\n',
        *(c_text.initialiser(f"const {name}", map(c_text.row, rows)) for name, rows in public.items()),
        *(c_text.array(f"static const {kind} {name}[]", rows) for kind, name, rows in constant),
        c_text.initialiser(
            "static const secoc_tables tables",
            (f"    .{name} = {c_text.value(item)}" for name, item in (fields | _settings(tables)).items()),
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
        "trust_ms": round(SILENT_PERIODS * service.sync_period_ms + 1000 * HOLD_S),
        "checkpoint_ms": tables.static.checkpoint_ms,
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
        "outbox_capacity": tables.outbox_frames,
        "store_capacity": "SECOC_STORE_ROWS",
        "static_count": len(tables.static.messages),
        "mark_count": len(tables.static.marks),
        "static_key_count": len(tables.static.keys),
        "sync_count": len(tables.static.synced),
        "domain_count": len(tables.role.domains),
        "bus_count": "SECOC_BUSES",
        "key_channel_count": len(tables.key_channels),
    }


def _bus_number(tables: Tables, name: str) -> int:
    return [bus.name for bus in tables.role.buses].index(name)


def _messages(tables: Tables, shapes: list[str]) -> Iterator[Value]:
    stream, static_rows = 0, count()
    for message in tables.messages:
        is_segmented = message.carrier == "isotp"
        yield {
            "shape": f"&shapes[{shapes.index(c_text.value(_shape(tables, message)))}]",
            "id": c_text.can_id(message.id),
            "second": c_text.index(tables.first_channel(message))
            if is_segmented
            else c_text.can_id(message.companion_id),
            "timeout_ms": min(math.ceil(message.timeout_ms or 0), _LONGEST_TIMEOUT_MS),
            "data_id": message.layout.data_id,
            "digest": derivation.layout_digest(message) if message.has_session_key else bytes(1),
            "stream": stream + tables.sends(message) if message.has_session_key else next(static_rows),
        }
        stream += len(tables.stream_senders(message))


def _shape(tables: Tables, message: Secured) -> Value:
    clock, layout = 0, message.layout
    if message.has_session_key:
        clock = [domain.bus for domain in tables.role.domains].index(message.home)
    elif message.scheme == MULTIPLE:
        clock = list(tables.static.synced).index(message.bus)
    frame_bytes = {"append": layout.pdu_bytes, "inline": message.length}.get(message.carrier, 0)
    return {
        "layout": _layout(layout),
        "dbc_length": message.length,
        "carrier": f"SECOC_{message.carrier.upper()}",
        "scheme": f"SECOC_{message.scheme.upper()}",
        "bus": _bus_number(tables, message.bus),
        "clock": clock,
        "senders": len(tables.heard_senders(message)),
        "frame_bytes": padded(frame_bytes),
        "flags": message.flags,
        "fd_flags": message.fd_flags,
        "mac_cost": min(mac_blocks(layout), BUDGET),
        **(_quick_fields(tables, message) if tables.is_quick(message) else {}),
        "sends": tables.sends(message),
        "sends_alone": tables.sends(message) and len(message.senders) == 1,
        "observe": message.observe,
    }


def _quick_fields(tables: Tables, message: Secured) -> dict[str, Value]:
    return {
        "quick_bytes": message.layout.length * tables.sends(message),
        "frame_flags": message.frames()[0][2],
        "last_word": 4 * ((input_bytes(message.layout) - 1) // 16),
        "sent_bytes": message.layout.freshness_bits // 8,
    }


def _layout(layout: Layout) -> Value:
    return {
        "least_length": layout.lengths.start,
        "length": layout.length,
        "area_offset": layout.area_offset,
        "area_length": "SECOC_TO_THE_END" if layout.area_length is None else layout.area_length,
        "link_position": layout.link_position,
        "link_bits": layout.link_bits,
        "mac_bits": layout.mac_bits,
        "freshness_bits": layout.freshness_bits,
        "full_bits": layout.freshness_full_bits,
        "header_bytes": layout.header_bytes,
        "trailer_bytes": layout.trailer_bytes,
        "dynamic": layout.dynamic,
        "addressed": layout.addressed,
    }


def _static_rows(static: StaticTables) -> Iterator[Value]:
    for message in static.messages:
        is_single = message.scheme == SINGLE
        yield {
            "block": static.block(message) if is_single else 0,
            "mark": static.marks.index(single_mark(message)) if is_single else 0,
            "key": static.keys.index(message.key or ""),
        }


def _mark_names(static: StaticTables) -> Iterator[Value]:
    for mark in static.marks:
        yield [mark.salt, static.keys.index(mark.key) if mark.is_held else "SECOC_NO_STATIC_KEY"]


def _syncs(tables: Tables) -> Iterator[Value]:
    static = tables.static
    for name, sync in static.synced.items():
        marks = static.period_marks[name]
        yield {
            "layout": _layout(sync_layout(sync)),
            "id": c_text.can_id(sync.id),
            "period_ms": round(sync.period_ms),
            "data_id": sync.data_id,
            "reserve_resets": max(1, sync.reserve_resets),
            "wrap_window": sync.trip_wrap_window,
            "first_mark": static.marks.index(marks[0]),
            "mark_count": len(marks),
            "key": static.keys.index(sync.key),
            "bus": _bus_number(tables, name),
            "flags": sync_flags(tables.vehicle.buses[name]),
            "reset_bits": sync.reset_bits,
            "low_bits": sync.counter_bits + sync.flag_bits,
            "flag_mask": (1 << sync.flag_bits) - 1,
            "master": static.is_master(sync),
            "sleeps": sync.sleeps,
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


def _id_arrays(tables: Tables) -> list[Array]:
    ids: list[Value] = []
    starts: list[Value] = [0, 0]  # of every empty list
    barred: list[Value] = []
    buses: list[Value] = []
    for bus in tables.role.buses:
        whole_ids, *others = id_lists(tables, bus)
        listed, bits = set_barred_apart(whole_ids)
        lists: list[Value] = []
        for uses in (listed, *others):
            if not uses:
                lists.append(["starts", 0])
                continue
            buckets = buckets_of(uses)
            lists.append([f"&starts[{len(starts)}]", len(buckets) - 1])
            for bucket in buckets:
                starts.append(len(ids))
                ids += (_id_row(can_id, uses[can_id]) for can_id in bucket)
            starts.append(len(ids))
        buses.append({"lists": lists, "barred": f"&barred[{len(barred)}]" if bits else "NULL"})
        barred += bits
    return [
        Array("secoc_id", "ids", ids or [_id_row(0, IdUse("PLAIN"))]),
        Array("uint16_t", "starts", starts),
        Array("uint8_t", "barred", barred),
        Array("secoc_bus", "buses", buses),
    ]


def _id_row(can_id: int, use: IdUse) -> Value:
    return [c_text.can_id(can_id), c_text.index(use.number), f"SECOC_ID_{use.name}", use.speaker]


def _start_function(tables: Tables) -> str:
    lines = ["secoc_wipe(memory, sizeof *memory);", "memory->node.tables = &tables;"]
    lines += [
        f"memory->node.{part.name} = memory->{part.name};"
        for part in memory_parts(tables)
        if part.name not in ("keepers", "tails", "peers", "places")
    ]
    tails = keepers = peers = 0
    for number, domain in enumerate(tables.role.domains):
        lines.append(f"memory->times[{number}].tails = &memory->tails[{tails}];")
        tails += len(tables.speakers(domain))
        if tables.keeps_time(domain):
            lines.append(f"memory->times[{number}].keeper = &memory->keepers[{keepers}];")
            lines.append(f"memory->keepers[{keepers}].peers = &memory->peers[{peers}];")
            keepers, peers = keepers + 1, peers + len(tables.speakers(domain))
    places = "memory->places" if tables.waiting_frames else "NULL"
    body = "".join(
        f"    {line}\n" for line in [*lines, f"return secoc_begin(&memory->node, port, {places});"]
    )
    return f"secoc_result secoc_start(secoc_memory *memory, const secoc_port *port)\n{{\n{body}}}\n"
