"""Between python-can's messages and our frames."""

import can

from dbc.frames import BIT_RATE_SWITCH, ERROR, ERROR_PASSIVE, EXTENDED, FD, ID_MASK, REMOTE, fd_flags, padded
from secoc.links.link import Frame


def to_frame(message: can.Message) -> Frame:
    """FD data is padded, as a controller would pad it."""
    if not 0 <= message.arbitration_id <= ID_MASK:
        raise ValueError(f"id {message.arbitration_id:#x} does not fit 29 bits")
    data = bytes(message.data)
    if message.is_error_frame:
        return message.arbitration_id | ERROR, data[:8], 0
    can_id = message.arbitration_id | (EXTENDED if message.is_extended_id else 0)
    if message.is_remote_frame:
        return can_id | REMOTE, bytes(min(message.dlc, 8)), 0
    if message.is_fd:
        flags = fd_flags(switched=message.bitrate_switch, passive=message.error_state_indicator)
        return can_id, data.ljust(padded(len(data)), b"\0"), flags
    return can_id, data, 0


def to_message(
    can_id: int, data: bytes, flags: int, timestamp: float = 0, channel: str | None = None, is_rx: bool = True
) -> can.Message:
    """Its arguments go by position, since keywords would double the cost."""
    is_extended, is_remote, is_error = can_id & EXTENDED != 0, can_id & REMOTE != 0, can_id & ERROR != 0
    is_fd, is_switched, is_passive = flags & FD != 0, flags & BIT_RATE_SWITCH != 0, flags & ERROR_PASSIVE != 0
    return can.Message(
        timestamp, can_id & ID_MASK, is_extended, is_remote, is_error, channel, len(data), data,
        is_fd, is_rx, is_switched, is_passive,
    )  # fmt: skip
