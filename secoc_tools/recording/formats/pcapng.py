"""Write pcapng with a comment on each frame, for Wireshark."""

import struct
from typing import IO

from dbc.frames import FD

SECTION, INTERFACE, PACKET = 0x0A0D0D0A, 1, 6
_COMMENT, INTERFACE_NAME = 1, 2
BYTE_ORDER_MARK, LINKTYPE_CAN_SOCKETCAN = 0x1A2B3C4D, 227


class PcapngWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._interfaces: dict[str, int] = {}
        self._block(SECTION, struct.pack("<IHHq", BYTE_ORDER_MARK, 1, 0, -1))

    def write(self, time: float, interface: str, can_id: int, data: bytes, flags: int, comment: str) -> None:
        if interface not in self._interfaces:
            self._interfaces[interface] = len(self._interfaces)
            head = struct.pack("<HxxI", LINKTYPE_CAN_SOCKETCAN, 0)
            self._block(INTERFACE, head + _option(INTERFACE_NAME, interface))
        packet = struct.pack(">IBBxx", can_id, len(data), flags) + data.ljust(64 if flags & FD else 8, b"\0")
        high, low = divmod(max(round(time * 1e6), 0) % (1 << 64), 1 << 32)
        head = struct.pack("<5I", self._interfaces[interface], high, low, len(packet), len(packet))
        self._block(PACKET, head + _padded(packet) + _option(_COMMENT, comment))

    def _block(self, kind: int, body: bytes) -> None:
        size = struct.pack("<I", len(body) + 12)
        self._file.write(struct.pack("<I", kind) + size + body + size)


def _option(code: int, text: str) -> bytes:
    """With the mark that ends the options."""
    value = text.encode()
    return struct.pack("<HH", code, len(value)) + _padded(value) + bytes(4)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
