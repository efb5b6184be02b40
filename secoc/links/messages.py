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
    can_id: int, data: bytes, flags: int, timestamp: float = 0, channel: str | None = None
) -> can.Message:
    return can.Message(
        timestamp=timestamp,
        arbitration_id=can_id & ID_MASK,
        is_extended_id=bool(can_id & EXTENDED),
        is_remote_frame=bool(can_id & REMOTE),
        is_error_frame=bool(can_id & ERROR),
        channel=channel,
        dlc=len(data),
        data=data,
        is_fd=bool(flags & FD),
        bitrate_switch=bool(flags & BIT_RATE_SWITCH),
        error_state_indicator=bool(flags & ERROR_PASSIVE),
    )
