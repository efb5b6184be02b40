"""The frames of J1939's transport protocol (SAE J1939-21), which carries a PGN of 9 to 1,785 bytes.

A transfer to everyone is announced by a BAM. One to a single address begins with an RTS, and its receiver
asks for packets with CTS. Every PGN from one address shares the same two ids.
"""

import math
from typing import NamedTuple

from dbc.frames import (
    EXTENDED,
    J1939_DESTINATION,
    J1939_EVERYONE,
    J1939_NO_ADDRESS,
    j1939_free_bits,
    j1939_pgn,
)

CONTROL_PGN, DATA_PGN = 0xEC00, 0xEB00
EXTENDED_CONTROL_PGN = 0xC800  # of ISO 11783's protocol for still longer PGNs
RTS, CTS, END, BAM, ABORT = 0x10, 0x11, 0x13, 0x20, 0xFF
MIN_BYTES, MAX_BYTES, PACKET_BYTES = 9, 1785, 7
BAM_GAP_S = 0.05
TIMEOUT_S = 1.25  # the longest of the standard's
_PRIORITY = 7


class Control(NamedTuple):
    """A frame that manages a transfer. In a CTS, `size` holds the count and the first packet."""

    kind: int
    size: int
    packets: int
    window: int  # in an RTS, the most packets for one CTS
    pgn: int

    @classmethod
    def read(cls, data: bytes) -> "Control | None":
        if len(data) != 8:
            return None
        return cls(
            data[0], int.from_bytes(data[1:3], "little"), data[3], data[4], int.from_bytes(data[5:], "little")
        )

    @classmethod
    def about(cls, kind: int, pgn: int, size: int, window: int = 0xFF) -> "Control":
        return cls(kind, size, packets_for(size), window, pgn)

    @classmethod
    def asking(cls, pgn: int, count: int, first: int) -> "Control":
        return cls(CTS, count | (first << 8), 0xFF, 0xFF, pgn)

    @classmethod
    def aborting(cls, pgn: int, reason: int) -> "Control":
        return cls(ABORT, 0xFF00 | reason, 0xFF, 0xFF, pgn)

    @property
    def begins(self) -> bool:
        return self.kind in (RTS, BAM)

    @property
    def is_sound(self) -> bool:
        return MIN_BYTES <= self.size <= MAX_BYTES and self.packets == packets_for(self.size)

    @property
    def asked(self) -> range:
        """The packets that a CTS asks for."""
        first, count = divmod(self.size, 0x100)
        return range(first, first + count)

    @property
    def data(self) -> bytes:
        middle = self.size.to_bytes(2, "little") + bytes([self.packets, self.window])
        return bytes([self.kind]) + middle + self.pgn.to_bytes(3, "little")


def packets_for(size: int) -> int:
    return math.ceil(size / PACKET_BYTES)


def packet(pdu: bytes, number: int) -> bytes:
    """They are numbered from 1."""
    return bytes([number]) + pdu[(number - 1) * PACKET_BYTES :][:PACKET_BYTES].ljust(PACKET_BYTES, b"\xff")


def frame_id(pgn: int, source: int, destination: int, priority: int = _PRIORITY) -> int:
    can_id = EXTENDED | (priority << 26) | (pgn << 8) | source
    return (
        (can_id & ~J1939_DESTINATION) | (destination << 8)
        if j1939_free_bits(can_id) & J1939_DESTINATION
        else can_id
    )


def ends_of(can_id: int) -> tuple[int, int]:
    """The source and the destination. A DBC's 254 for the destination stands for everyone."""
    destination = (can_id & J1939_DESTINATION) >> 8
    addressed = j1939_free_bits(can_id) & J1939_DESTINATION and destination != J1939_NO_ADDRESS
    return can_id & 0xFF, destination if addressed else J1939_EVERYONE


def is_transport(can_id: int) -> bool:
    return (can_id & ~0x1FFF_FFFF) == EXTENDED and j1939_pgn(can_id) in (CONTROL_PGN, DATA_PGN)


def frame_ids(can_id: int, size: int) -> list[int]:
    """Of one transfer, with its receiver's answers if it has a single one."""
    source, destination = ends_of(can_id)
    ids = [
        frame_id(CONTROL_PGN, source, destination),
        *[frame_id(DATA_PGN, source, destination)] * packets_for(size),
    ]
    return ids if destination == J1939_EVERYONE else ids + [frame_id(CONTROL_PGN, destination, source)] * 2
