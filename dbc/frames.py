"""Frame arithmetic. Ids and flags are the kernel's, so an id alone says whether it is extended."""

import math
from collections.abc import Callable
from typing import NamedTuple

EXTENDED = 0x8000_0000
REMOTE = 0x4000_0000
ERROR = 0x2000_0000
ID_MASK = 0x1FFF_FFFF
MAX_STANDARD_ID = 0x7FF
J1939_PRIORITY = 0x1C00_0000
J1939_DESTINATION = 0x0000_FF00
J1939_NO_ADDRESS = 254  # DBCs write it for an address that they do not know
J1939_EVERYONE = 255
_J1939_FIRST_BROADCAST = 240  # from this PDU format on, the destination's byte is part of the PGN

BIT_RATE_SWITCH = 0x01
ERROR_PASSIVE = 0x02  # the error state indicator
FD = 0x04
FD_FLAGS = FD | BIT_RATE_SWITCH

FD_LENGTHS = (*range(9), 12, 16, 20, 24, 32, 48, 64)
_PADDED = [min(size for size in FD_LENGTHS if size >= length) for length in range(65)]


class Bits(NamedTuple):
    """A frame's length, at the nominal rate and in the data phase."""

    nominal: int
    data: int = 0

    def seconds(self, bitrate: int, data_bitrate: int | None = None) -> float:
        return self.nominal / bitrate + self.data / (data_bitrate or bitrate)


def worst_case_bits(can_id: int, length: int, fd: bool) -> Bits:
    """ISO 11898-1, with every possible stuff bit and the inter-frame space."""
    extended = bool(can_id & EXTENDED)
    if not fd:
        return Bits((80 if extended else 55) + 10 * length)
    arbitration = 36 if extended else 17  # start of frame up to the bit-rate switch
    stuffed = arbitration + 5 + 8 * padded(length)  # and ESI, DLC, data
    stuff, early_stuff = (stuffed - 1) // 4, (arbitration - 1) // 4
    checksum = 27 if length <= 16 else 32  # stuff count, CRC and their fixed stuff bits
    tail = 13  # CRC delimiter, acknowledgement, end of frame, inter-frame space
    return Bits(arbitration + early_stuff + tail, stuffed - arbitration + stuff - early_stuff + checksum)


def padded(length: int) -> int:
    """The shortest frame that holds `length` bytes."""
    return _PADDED[length] if length <= 64 else length


def segments(length: int, fd: bool) -> list[int]:
    """The lengths of the ISO-TP frames for one PDU, padded to 8 bytes at least."""
    room = 64 if fd else 8
    if length <= max(7, room - 2):
        return [8 if length <= 7 else padded(length + 2)]
    rest = length - (room - (2 if length <= 4095 else 6))
    count = math.ceil(rest / (room - 1))
    return [room] * count + [max(8, padded(rest - (count - 1) * (room - 1) + 1))]


def priority(can_id: int) -> int:
    """Lower wins arbitration: the 11 base bits first, then standard before extended."""
    if can_id & EXTENDED:
        base, extension = divmod(can_id & ID_MASK, 1 << 18)
        return (base << 19) | (1 << 18) | extension
    return (can_id & MAX_STANDARD_ID) << 19


def j1939_free_bits(can_id: int) -> int:
    """The bits of a J1939 id that are neither its PGN nor its source address."""
    pdu_format = (can_id >> 16) & 0xFF
    return J1939_PRIORITY | J1939_DESTINATION if pdu_format < _J1939_FIRST_BROADCAST else J1939_PRIORITY


def j1939_pgn(can_id: int) -> int:
    return (can_id & ID_MASK & ~j1939_free_bits(can_id)) >> 8


def with_flag(number: int) -> int:
    """An id as a user writes it: whatever does not fit 11 bits is extended."""
    return number | EXTENDED if number > MAX_STANDARD_ID else number


def fd_flags(*, switched: bool, passive: bool) -> int:
    return FD | (BIT_RATE_SWITCH if switched else 0) | (ERROR_PASSIVE if passive else 0)


def check_fit(can_id: int, length: int, flags: int, *, fd_bus: bool) -> None:
    """Raises ValueError if a bus could not carry this frame."""
    if flags and not fd_bus:
        raise ValueError("this is no CAN FD bus")
    if why := fault(can_id, length, flags):
        raise ValueError(why)


def fault(can_id: int, length: int, flags: int) -> str | None:
    """Why a real bus could not carry this frame."""
    if not can_id & (EXTENDED | ERROR) and (can_id & ID_MASK) > MAX_STANDARD_ID:
        return f"id {can_id & ID_MASK:#x} does not fit 11 bits"
    if not flags & FD:
        return f"a classic frame cannot hold {length} bytes" if length > 8 else None
    if can_id & REMOTE:
        return "CAN FD has no remote frames"
    return None if length in FD_LENGTHS else f"no CAN FD frame is {length} bytes long"


def id_text(can_id: int) -> str:
    if can_id & ERROR:
        return f"{(can_id & ID_MASK) | ERROR:08X}"
    return f"{can_id & ID_MASK:08X}" if can_id & EXTENDED else f"{can_id & ID_MASK:03X}"


def frame_text(can_id: int, data: bytes, flags: int) -> str:
    """As can-utils writes a frame. A remote frame's data is as many zeros as it asks for."""
    if can_id & REMOTE:
        return f"{id_text(can_id)}#R{len(data) or ''}"
    fd_flags = f"#{flags & ~FD:X}" if flags & FD else ""
    return f"{id_text(can_id)}#{fd_flags}{data.hex().upper()}"


def parse_frame(text: str, any_length: Callable[[int], bool] | None = None) -> tuple[int, bytes, int]:
    """The reverse of `frame_text`. Raises ValueError with the cause."""
    name, mark, rest = text.partition("#")
    if not mark or len(name) not in (3, 8) or not name.isalnum():
        raise ValueError("a frame is ID#DATA or ID##FLAGSDATA, with 3 or 8 hex digits of id")
    flags = 0
    try:
        can_id = int(name, 16)
        if len(name) == 8:
            can_id = (can_id & ID_MASK) | (ERROR if can_id & ERROR else EXTENDED)
        if rest[:1] == "#":
            flags, rest = int(rest[1:2], 16) | FD, rest[2:]
        if rest[:1] in ("R", "r"):
            can_id, data = can_id | REMOTE, bytes(int(rest[1:2] or "0"))
        else:
            data = bytes.fromhex(rest.partition("_")[0].replace(".", ""))
    except ValueError:
        raise ValueError("the id and the data must be hex, the data in whole bytes") from None
    if (why := fault(can_id, len(data), flags)) and not (any_length and any_length(can_id)):
        raise ValueError(why)
    return can_id, data, flags
