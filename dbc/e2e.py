"""Where a message's alive counter and CRC lie. `secoc.core.e2e` computes them."""

from collections.abc import Iterator

from msgspec import structs

from dbc.config.schema import E2eTable
from dbc.database import Definition, words_of

HEADER_BYTES = {1: 1, 2: 2, 4: 12, 5: 3, 11: 1, 22: 2}  # profiles 1 and 11 place their counter apart
_ID_MODES = {1: ("both", "alternating", "low", "nibble"), 11: ("both", "nibble")}
_COUNTER_WORDS = {"alive", "counter", "cnt", "ctr", "cntr", "rolling", "bz"}
_SUM_WORDS = {"crc", "checksum", "chksum", "chksm", "cksum", "cs"}


def area_of(e2e: E2eTable, length: int) -> range:
    """The bytes of a payload that the CRC covers. Every other offset counts from the first of them."""
    end = length if e2e.area_length_bytes is None else e2e.area_offset_bytes + e2e.area_length_bytes
    return range(e2e.area_offset_bytes, end)


def moved(e2e: E2eTable, length: int, offset_bytes: int) -> E2eTable:
    """For a payload of this length, once it lies so far into a longer one."""
    area = area_of(e2e, length)
    return structs.replace(e2e, area_offset_bytes=area.start + offset_bytes, area_length_bytes=len(area))


def nibbles_of(e2e: E2eTable) -> tuple[int, int]:
    """Profiles 1 and 11: the lowest bit of the counter, and of the part of the data id that may be sent."""
    counter = 8 * e2e.offset_bytes + 8 if e2e.counter_offset_bits is None else e2e.counter_offset_bits
    return counter, counter ^ 4 if e2e.data_id_offset_bits is None else e2e.data_id_offset_bits


def header_bits(e2e: E2eTable) -> int:
    """As a mask of the payload, in the DBC's numbering. A plug-in's are unknown."""
    if isinstance(e2e.profile, str):
        return 0
    size = 12 if e2e.profile in (2, 22) else 8 * HEADER_BYTES[e2e.profile]
    bits = ((1 << size) - 1) << (8 * e2e.offset_bytes)
    if e2e.profile in _ID_MODES:
        counter, data_id = nibbles_of(e2e)
        bits |= 0xF << counter | (0xF << data_id if e2e.data_id_mode == "nibble" else 0)
    return bits << (8 * e2e.area_offset_bytes)


def setting_errors(e2e: E2eTable, length: int) -> Iterator[str]:
    """`length` is that of the payload."""
    area, profile = area_of(e2e, length), e2e.profile
    if area.stop > length or header_bits(e2e) >> (8 * area.stop):
        yield f"it does not fit the {length} bytes of the payload"
    if isinstance(profile, str):
        return
    if profile in (2, 22):
        if len(e2e.data_ids) != 16 or e2e.data_id is not None:
            yield f"profile {profile} takes 16 `data_ids`, and no `data_id`"
    elif e2e.data_id is None or e2e.data_ids:
        yield f"profile {profile} takes one `data_id`, and no `data_ids`"
    elif e2e.data_id >> (bits := 32 if profile == 4 else 12 if e2e.data_id_mode == "nibble" else 16):
        yield f"its data_id does not fit {bits} bits"
    if e2e.data_id_mode not in _ID_MODES.get(profile, ("both",)):
        yield f"profile {profile} has no data_id_mode {e2e.data_id_mode!r}"
    if profile in _ID_MODES:
        wanted = 16 if e2e.data_id_mode == "nibble" else 12
        if header_bits(e2e).bit_count() < wanted:
            yield "its CRC, its counter and its data id overlap"
    elif (e2e.counter_offset_bits, e2e.data_id_offset_bits) != (None, None):
        yield f"in profile {profile} the counter follows the CRC; set only offset_bytes"
    if e2e.options:
        yield "only a plug-in takes `options`"


def guessed_counters(definition: Definition) -> list[str]:
    """The signals whose names suggest an alive counter."""
    return _named(definition, _COUNTER_WORDS, most_bits=8)


def guessed_sums(definition: Definition) -> list[str]:
    return _named(definition, _SUM_WORDS, most_bits=64)


def _named(definition: Definition, words: set[str], most_bits: int) -> list[str]:
    signals = (each for each in definition.signals.values() if each.length <= most_bits and not each.unit)
    return [signal.name for signal in signals if words.intersection(words_of(signal.name))]
