"""SocketCAN, straight from a raw socket."""

import errno
import socket
import struct
from collections.abc import Collection
from contextlib import suppress

from dbc.frames import EXTENDED, FD, ID_MASK, REMOTE
from secoc.links.link import CLASSIC_FRAME, FD_FRAME, READ_BATCH, Frame, Link

_CAN_RAW_ERR_FILTER = 2
_SO_RCVBUFFORCE = 33
_SO_MEMINFO = 55
_MAX_FILTERS = 512
_FD_BYTES = FD_FRAME.size
_RECEIVE_BUFFER_BYTES = 4 << 20


class SocketcanLink(Link):
    def __init__(self, channel: str, fd: bool, only: Collection[int] | None = None) -> None:
        if not hasattr(socket, "AF_CAN"):
            raise OSError(errno.EAFNOSUPPORT, "this system has no SocketCAN")
        self._socket = raw = socket.socket(socket.AF_CAN, socket.SOCK_RAW, socket.CAN_RAW)
        try:
            raw.setsockopt(socket.SOL_CAN_RAW, socket.CAN_RAW_FD_FRAMES, fd)
            raw.setsockopt(socket.SOL_CAN_RAW, _CAN_RAW_ERR_FILTER, ID_MASK)
            if only is not None and len(only) <= _MAX_FILTERS:
                filters = b"".join(struct.pack("=II", can_id, EXTENDED | REMOTE | ID_MASK) for can_id in only)
                raw.setsockopt(socket.SOL_CAN_RAW, socket.CAN_RAW_FILTER, filters)
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
            with suppress(PermissionError):  # past net.core.rmem_max, which takes CAP_NET_ADMIN
                raw.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _RECEIVE_BUFFER_BYTES)
            raw.bind((channel,))
            if code := raw.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):  # bind succeeds while it is down
                raise OSError(code, "the interface is down")
            raw.setblocking(False)
        except OSError:
            raw.close()
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> list[Frame]:
        frames = []
        receive = self._socket.recv
        try:
            for _ in range(READ_BATCH):
                raw = receive(_FD_BYTES)
                if len(raw) < _FD_BYTES:
                    can_id, length, _, data = CLASSIC_FRAME.unpack(raw)
                    frames.append((can_id, data[:length], 0))
                else:
                    can_id, length, flags, data = FD_FRAME.unpack(raw)
                    frames.append((can_id, data[:length], flags | FD))
        except BlockingIOError:
            pass
        return frames

    def write(self, can_id: int, data: bytes, flags: int) -> bool:
        try:
            self._socket.send((FD_FRAME if flags else CLASSIC_FRAME).pack(can_id, len(data), flags, data))
        except OSError as error:
            if error.errno in (errno.ENOBUFS, errno.EAGAIN):
                return False
            if error.errno == errno.EINVAL:
                raise ValueError("the interface takes no CAN FD frames; run `secoc doctor`") from None
            raise
        return True

    def overflows(self) -> int:
        with suppress(OSError):  # Linux before 4.12 does not say
            return int(struct.unpack("=9I", self._socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 36))[8])
        return 0

    def close(self) -> None:
        self._socket.close()
