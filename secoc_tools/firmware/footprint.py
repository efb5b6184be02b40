"""A node's flash and RAM on a Cortex-M, worked out with no compiler. Tests compare it with one."""

from typing import NamedTuple

from keymgmt.session.needs import needs_of
from keymgmt.storage.image import default_bank_bytes
from secoc_tools.firmware.headers import memory_parts
from secoc_tools.firmware.source import arrays
from secoc_tools.firmware.tables import Tables

# With gcc 12 at -Os for a Cortex-M4, without AES and the port.
_CORE_CODE_BYTES = 10700
_SEGMENTS_CODE_BYTES = 1700
_FEATURE_CODE_BYTES = {
    "JOINING": 4330,
    "TIMEKEEPER": 1830,
    "ISOTP": 860,
    "COMPANION": 1100,
    "J1939": 260,
    "FORMER_IDS": 70,
    "MOVED_IDS": 220,
}

# With 32-bit pointers.
_SIZES = {
    "uint8_t": 1,
    "uint16_t": 2,
    "secoc_name": 8,
    "secoc_message": 60,
    "secoc_domain": 52,
    "secoc_channel": 20,
    "secoc_id": 8,
    "secoc_bus": 12,
    "secoc_subject": 10,
    "secoc_tables": 100,
    "secoc_time": 312,
    "secoc_stream": 100,
    "secoc_agent": 280,
    "secoc_transfer": 36,
    "secoc_keeper": 96,
    "secoc_peer": 26,
}
_NODE_BYTES = 288  # without its frame buffers
_WAITING_BYTES = 18  # without its data


class Footprint(NamedTuple):
    code_bytes: int
    table_bytes: int
    ram_bytes: int
    bank_bytes: int  # of each of the store's two


def footprint(tables: Tables) -> Footprint:
    features = tables.features
    code = _CORE_CODE_BYTES + sum(size for name, size in _FEATURE_CODE_BYTES.items() if features[name])
    if tables.channels:
        code += _SEGMENTS_CODE_BYTES
    constant = _SIZES["secoc_tables"] + sum(_SIZES[array.kind] * len(array.rows) for array in arrays(tables))
    waiting = _aligned(_WAITING_BYTES + tables.waiting_bytes, 4)
    ram = _aligned(_NODE_BYTES + tables.frame_bytes + waiting, 8) + waiting * tables.waiting_frames
    ram += sum(_SIZES[kind] * length for kind, _, length in memory_parts(tables))
    return Footprint(code, constant, _aligned(ram, 8), default_bank_bytes(len(needs_of(tables.role))))


def _aligned(size: int, boundary: int) -> int:
    return size + -size % boundary
