"""SocketCAN, straight from a raw socket."""

import errno
import socket
import struct
from collections.abc import Collection
from contextlib import suppress

from dbc.frames import EXTENDED, FD, ID_MASK, REMOTE
from keymgmt.forks import not_inherited
from secoc.links.link import CLASSIC_FRAME, FD_FRAME, READ_BATCH, Arrival, Link, Reading
from secoc.links.netlink import Interface, read_interface

_CAN_RAW_ERR_FILTER = 2
_SO_TIMESTAMP, _TIMEVAL = 29, struct.Struct("@ll")  # the old form, whose fields are longs on every machine
_SO_RCVBUFFORCE = 33
_SO_MEMINFO = 55
_MEMORY_INFO, _WMEM_ALLOC, _DROPS = struct.Struct("=9I"), 2, 8
_MAX_FILTERS = 512
_ECHO_FRAMES = 1024  # more than a socket's usual buffer holds
_FD_BYTES = FD_FRAME.size
_RECEIVE_BUFFER_BYTES = 4 << 20


class SocketcanLink(Link):
    def __init__(self, channel: str, fd: bool, only: Collection[int] | None = None) -> None:
        if not hasattr(socket, "AF_CAN"):
            raise OSError(errno.EAFNOSUPPORT, "this system has no SocketCAN")
        self._channel = channel
        interface = _look_up(channel)
        self._socket = _open(channel, fd, only)
        self._echoes: dict[int, socket.socket] = {}  # by id
        self._expected: set[int] = set()
        if interface and not interface.virtual:
            self.first_reading = self._reading(interface)

    def ask_driver(self) -> Reading:
        return self._reading(read_interface(self._channel))

    def expect(self, can_id: int) -> None:
        """A driver shows a frame to the host's other sockets once it is on the bus."""
        with suppress(OSError):  # the interface is lost, which reading finds out
            if can_id not in self._echoes:
                self._echoes[can_id] = _open(self._channel, True, [can_id], for_echoes=True)
            _drain(self._echoes[can_id])
            self._expected.add(can_id)

    def pending(self, can_id: int) -> bool:
        if can_id in self._expected and _drain(self._echoes[can_id]):
            self._expected.remove(can_id)
        return can_id in self._expected

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> list[Arrival]:
        frames = []
        receive, room = self._socket.recvmsg, socket.CMSG_SPACE(_TIMEVAL.size)
        try:
            for _ in range(READ_BATCH):
                raw, ((_, _, stamp),), _, _ = receive(_FD_BYTES, room)
                seconds, microseconds = _TIMEVAL.unpack(stamp)
                if len(raw) < _FD_BYTES:
                    can_id, length, _, data = CLASSIC_FRAME.unpack(raw)
                    frames.append((can_id, data[:length], 0, seconds + microseconds / 1e6))
                else:
                    can_id, length, flags, data = FD_FRAME.unpack(raw)
                    frames.append((can_id, data[:length], flags | FD, seconds + microseconds / 1e6))
        except BlockingIOError:
            pass
        self.has_more = len(frames) == READ_BATCH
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
        return self._memory_info(_DROPS)

    def close(self) -> None:
        for each in (self._socket, *self._echoes.values()):
            each.close()

    def _reading(self, interface: Interface) -> Reading:
        waiting = self._memory_info(_WMEM_ALLOC) > 0
        return Reading(interface.state, interface.bitrate, interface.sent_frames, waiting)

    def _memory_info(self, place: int) -> int:
        with suppress(OSError):  # Linux before 4.12 does not say
            info = self._socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMORY_INFO.size)
            return int(_MEMORY_INFO.unpack(info)[place])
        return 0


def _look_up(channel: str) -> Interface | None:
    """None where netlink is forbidden.

    `bind` must not be given a missing name: the kernel would run modprobe, while Python holds all threads.
    """
    try:
        return read_interface(channel)
    except OSError as error:
        if error.errno == errno.ENODEV:
            raise
        return None


def _open(channel: str, fd: bool, only: Collection[int] | None, *, for_echoes: bool = False) -> socket.socket:
    raw = not_inherited(socket.socket(socket.AF_CAN, socket.SOCK_RAW, socket.CAN_RAW))
    try:
        raw.setsockopt(socket.SOL_CAN_RAW, socket.CAN_RAW_FD_FRAMES, fd)
        if only is not None and len(only) <= _MAX_FILTERS:
            filters = b"".join(struct.pack("=II", can_id, EXTENDED | REMOTE | ID_MASK) for can_id in only)
            raw.setsockopt(socket.SOL_CAN_RAW, socket.CAN_RAW_FILTER, filters)
        if not for_echoes:
            raw.setsockopt(socket.SOL_CAN_RAW, _CAN_RAW_ERR_FILTER, ID_MASK)
            raw.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, True)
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
    return raw


def _drain(raw: socket.socket) -> bool:
    """Returns whether any frame was waiting."""
    frames = 0
    with suppress(OSError):
        while frames < _ECHO_FRAMES and raw.recv(_FD_BYTES):
            frames += 1
    return frames > 0
