"""Ask the kernel about a CAN interface, as `ip -details link` does. It takes no privilege."""

import os
import socket
import struct
from typing import NamedTuple

from secoc.links.link import State

_MESSAGE = struct.Struct("=IHHII")  # nlmsghdr: size, type, flags, sequence, port
_LINK = struct.Struct("=BxHiII")  # ifinfomsg: family, type, index, flags, change
_ATTRIBUTE = struct.Struct("=HH")  # size, type
_NLMSG_ERROR, _RTM_GETLINK, _NLM_F_REQUEST, _NLA_TYPE_MASK = 2, 18, 1, 0x3FFF
_IFNAME, _MTU, _TXQLEN, _LINKINFO, _STATS64 = 3, 4, 13, 18, 23
_KIND, _DATA = 1, 2
_BITTIMING, _STATE, _CTRLMODE, _RESTART_MS, _DATA_BITTIMING = 1, 4, 5, 6, 9
_IFF_UP, _LISTEN_ONLY = 1, 2
_TX_PACKETS = 1  # its place among the statistics
_STATES: dict[int, State] = {2: "passive", 3: "bus_off"}
_ANSWER_BYTES = 1 << 15


class Interface(NamedTuple):
    """A rate is 0 where the driver does not say."""

    virtual: bool
    up: bool
    mtu: int
    queue_frames: int
    sent_frames: int
    state: State
    bitrate: int
    data_bitrate: int
    restart_ms: int
    listens_only: bool


def read_interface(name: str) -> Interface:
    """It may wait for a lock that the kernel holds while any interface changes. Raises OSError."""
    answer = _ask(name.encode() + b"\0")
    link = _attributes(answer[_LINK.size :])
    info = _attributes(link.get(_LINKINFO, b""))
    can = _attributes(info.get(_DATA, b"")) if info.get(_KIND) == b"can\0" else {}
    return Interface(
        virtual=info.get(_KIND) in (b"vcan\0", b"vxcan\0"),
        up=bool(_LINK.unpack_from(answer)[3] & _IFF_UP),
        mtu=_word(link, _MTU),
        queue_frames=_word(link, _TXQLEN),
        sent_frames=struct.unpack_from("=2Q", link[_STATS64])[_TX_PACKETS],
        state=_STATES.get(_word(can, _STATE), "active"),
        bitrate=_word(can, _BITTIMING),
        data_bitrate=_word(can, _DATA_BITTIMING),
        restart_ms=_word(can, _RESTART_MS),
        listens_only=bool(_word(can, _CTRLMODE, place=1) & _LISTEN_ONLY),
    )


def _ask(name: bytes) -> bytes:
    body = _LINK.pack(0, 0, 0, 0, 0) + _ATTRIBUTE.pack(_ATTRIBUTE.size + len(name), _IFNAME) + name
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(_MESSAGE.pack(_MESSAGE.size + len(body), _RTM_GETLINK, _NLM_F_REQUEST, 0, 0) + body)
        answer = kernel.recv(_ANSWER_BYTES)
    if _MESSAGE.unpack_from(answer)[1] == _NLMSG_ERROR:
        code = -struct.unpack_from("=i", answer, _MESSAGE.size)[0]
        raise OSError(code, os.strerror(code))
    return answer[_MESSAGE.size :]


def _attributes(data: bytes) -> dict[int, bytes]:
    found, at = {}, 0
    while at + _ATTRIBUTE.size <= len(data):
        size, kind = _ATTRIBUTE.unpack_from(data, at)
        found[kind & _NLA_TYPE_MASK] = data[at + _ATTRIBUTE.size : at + size]
        at += max(size + -size % 4, _ATTRIBUTE.size)
    return found


def _word(attributes: dict[int, bytes], kind: int, place: int = 0) -> int:
    return int(struct.unpack_from("=I", attributes[kind], 4 * place)[0]) if kind in attributes else 0
