"""How a C node files the counters of static keys, and how those of a Python node go along in its image."""

import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dbc.message import MULTIPLE, SINGLE, Secured
from dbc.model import Bus, Role
from keymgmt.hsm import Key
from keymgmt.session.derivation import name_code
from keymgmt.store import static_fingerprint

MARKS_IN_ROW = 5
_ENTRY = struct.Struct(">IQ")
_LEAST_TAG = 1 << 31
_PERIOD_BITS = 63  # of a mark, whose top bit says that the trip counter has wrapped


class MarkName(NamedTuple):
    """A counter's tag is its key's fingerprint XOR the salt."""

    key: str
    salt: int
    is_held: bool = True  # a master also files by name, since it must carry on for keys that it does not hold


def single_mark(message: Secured) -> MarkName:
    assert message.key
    return MarkName(message.key, message.layout.data_id + 1)


def period_marks(role: Role, bus: Bus) -> list[MarkName]:
    """The period is filed under every key that depends on it, so it starts afresh only when all are new."""
    assert bus.sync
    used = {message.key for message in bus.secured if message.key and message.scheme == MULTIPLE}
    held = sorted((used | {bus.sync.key}) & role.static_keys)
    named = sorted(used) if bus.sync.master == role.name else []
    return [MarkName(key, 0) for key in held] + [
        MarkName(key, int.from_bytes(name_code(key)[:4]) | _LEAST_TAG, is_held=False) for key in named
    ]


def marks_of(role: Role) -> list[MarkName]:
    singles = (single_mark(message) for message in (*role.sends, *role.receives) if message.scheme == SINGLE)
    periods = (mark for bus in role.buses if role.follows(bus) for mark in period_marks(role, bus))
    return list(dict.fromkeys((*periods, *singles)))


def seed_rows(
    role: Role, keys: Mapping[str, Key], counters: Mapping[str, int], revocations: int
) -> list[bytes]:
    """How far the node has got as a Python program, so that its C program takes none of that again."""
    entries, counters = [], {**counters, **dict(_leaps(role, revocations))}
    for mark in (each for each in marks_of(role) if each.key in keys or not each.is_held):
        key = keys[mark.key] if mark.is_held else None
        prefix = f"{static_fingerprint(key)}/" if key else f"@{mark.key}/"
        fingerprint = int.from_bytes(key.cmac(b"\0")[:4]) | _LEAST_TAG if key else 0
        is_single = mark.is_held and mark.salt
        values = _singles(f"{prefix}{mark.salt - 1}", counters) if is_single else _periods(prefix, counters)
        if value := max(values, default=0):
            entries.append(_ENTRY.pack(fingerprint ^ mark.salt, min(value, 2**64 - 1)))
    bodies = (
        b"".join(entries[at : at + MARKS_IN_ROW]).ljust(MARKS_IN_ROW * _ENTRY.size, b"\0")
        for at in range(0, len(entries), MARKS_IN_ROW)
    )
    return [body + zlib.crc32(body).to_bytes(4) for body in bodies]


def _leaps(role: Role, revocations: int) -> Iterator[tuple[str, int]]:
    """Where the master of a pool key's sync goes on at the least, as if it had stored that."""
    for bus in role.buses:
        if (sync := bus.sync) and sync.master == role.name and sync.key in role.all_pool_keys:
            for mark in (each for each in period_marks(role, bus) if not each.is_held):
                yield f"@{mark.key}/leap/period", sync.period_after(revocations)
                yield f"@{mark.key}/leap/period_bits", sync.counters.period_bits


def _singles(subject: str, counters: Mapping[str, int]) -> Iterator[int]:
    for name in (f"{subject}/sent", f"{subject}/received"):
        yield counters.get(name, 0) << counters.get(f"{name}_spare_bits", 0)


def _periods(prefix: str, counters: Mapping[str, int]) -> Iterator[int]:
    for name, stored in counters.items():
        if name.startswith(prefix) and name.endswith("/period") and stored:
            bits = counters.get(f"{name}_bits", stored.bit_length())
            yield (((stored + 1) << _PERIOD_BITS) >> bits) - 1
