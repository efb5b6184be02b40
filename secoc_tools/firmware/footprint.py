"""A node's flash and RAM on a Cortex-M, worked out with no compiler. Tests compare it with one."""

from typing import NamedTuple

from keymgmt.session.needs import needs_of
from keymgmt.storage.image import default_bank_bytes
from secoc_tools.firmware.headers import memory_parts
from secoc_tools.firmware.source import arrays
from secoc_tools.firmware.tables import Tables

# With gcc 12 at -Os for a Cortex-M4, without AES and the port. Code is linked if any of its features is.
_CORE_CODE_BYTES = 3240
_FEATURE_CODE_BYTES = {
    ("SESSION",): 8830,
    ("QUICK",): 1480,
    ("DOMAINS",): 160,
    ("JOINING",): 5610,
    ("TIMEKEEPER",): 2060,
    ("STATIC",): 880,
    ("SINGLE",): 1640,
    ("MULTIPLE",): 1590,
    ("MASTER",): 640,
    ("WRAP",): 250,
    ("RARE_LAYOUTS",): 390,
    ("ODD_BITS",): 20,
    ("OBSERVE",): 590,
    ("INLINE",): 90,
    ("ISOTP",): 1090,
    ("COMPANION",): 1040,
    ("J1939",): 300,
    ("FORMER_IDS",): 130,
    ("MOVED_IDS",): 170,
    ("ISOTP", "JOINING"): 1610,  # segments
    ("SINGLE", "MULTIPLE"): 1570,  # the journal of counters
    ("JOINING", "SINGLE", "MULTIPLE"): 470,  # flash
    ("SESSION", "SINGLE", "COMPANION"): 800,  # frames that wait
    ("SESSION", "SINGLE"): 640,  # held sends
    ("SESSION", "MASTER", "COMPANION", "ISOTP"): 390,  # the outbox
}

# With 32-bit pointers.
_SIZES = {
    "bool": 1,
    "uint8_t": 1,
    "uint16_t": 2,
    "secoc_agent": 244,
    "secoc_bus": 44,
    "secoc_channel": 20,
    "secoc_code": 6,
    "secoc_counter": 40,
    "secoc_domain": 52,
    "secoc_id": 8,
    "secoc_keeper": 96,
    "secoc_key": 40,
    "secoc_mark": 24,
    "secoc_mark_name": 8,
    "secoc_message": 28,
    "secoc_name": 8,
    "secoc_peer": 27,
    "secoc_shape": 38,
    "secoc_static_row": 8,
    "secoc_stream": 124,
    "secoc_subject": 10,
    "secoc_sync": 48,
    "secoc_sync_clock": 40,
    "secoc_tables": 136,
    "secoc_time": 480,
    "secoc_transfer": 36,
    "secoc_vitals": 24,
    "secoc_waiting *": 4,
}
# These three are without their buffers.
_NODE_BYTES = 608
_QUEUED_BYTES = 16
_WAITING_BYTES = 18


class Footprint(NamedTuple):
    code_bytes: int
    table_bytes: int
    ram_bytes: int
    bank_bytes: int  # of each of the store's two


def footprint(tables: Tables) -> Footprint:
    used = {name for name, is_on in tables.features.items() if is_on}
    code = _CORE_CODE_BYTES + sum(
        size for names, size in _FEATURE_CODE_BYTES.items() if used.intersection(names)
    )
    constant = _SIZES["secoc_tables"] + sum(_SIZES[array.kind] * len(array.rows) for array in arrays(tables))
    return Footprint(code, constant, _ram_bytes(tables), default_bank_bytes(len(needs_of(tables.role))))


def _ram_bytes(tables: Tables) -> int:
    sizes = _SIZES | {
        "secoc_queued": _QUEUED_BYTES + tables.frame_bytes,
        "secoc_waiting": _aligned(_WAITING_BYTES + tables.waiting_bytes, 4),
    }
    trailer = tables.frame_bytes if tables.features["COMPANION"] else 4
    node = _aligned(_NODE_BYTES + tables.frame_bytes + trailer + tables.mac_input_bytes, 8)
    return _aligned(node + sum(sizes[part.kind] * part.length for part in memory_parts(tables)), 8)


def _aligned(size: int, boundary: int) -> int:
    return size + -size % boundary
