"""Read pcap and pcapng, as tcpdump and Wireshark record them on SocketCAN interfaces or on `any`."""

import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

from dbc.frames import ERROR, ERROR_PASSIVE, FD, FD_FLAGS, ID_MASK, REMOTE
from dbc.limits import MAX_LOG_BLOCK_BYTES
from secoc_tools.recording.formats import pcapng, records
from secoc_tools.recording.formats.records import SENT, BadRecord, CutOff, Record

_PCAP_TICKS = {0xA1B2C3D4: 10**6, 0xA1B23C4D: 10**9}  # in a second, by the file's first four bytes
_SIMPLE_PACKET, _OLD_PACKET = 3, 2
_RESOLUTION, _TIME_OFFSET = 9, 14
_COOKED, _COOKED_2 = 113, 276
_ETHERTYPE_CAN, _ETHERTYPE_CAN_FD, _OUTGOING = 0x0C, 0x0D, 4
_FD_FRAME_BYTES, _XL = 72, 0x80
_DAMAGED = "the file is damaged after this frame"


class _Interface(NamedTuple):
    link_type: int
    name: str
    order: str  # the recording host's, as `struct` writes it
    ticks_per_s: int
    offset_s: int = 0


def read(file: IO[bytes]) -> Iterator[Record]:
    magic, sent = file.read(4), None
    packets = _of_pcapng(file, magic) if int.from_bytes(magic) == pcapng.SECTION else _of_pcap(file, magic)
    try:
        for interface, ticks, packet in packets:
            if record := _record(interface, ticks / interface.ticks_per_s + interface.offset_s, packet):
                if record[1:5] != sent or record[5] == SENT:  # older libpcaps record its echo too
                    yield record
                sent = record[1:5] if record[5] == SENT else None
    except (struct.error, IndexError):
        raise BadRecord(_DAMAGED) from None


def _of_pcap(file: IO[bytes], magic: bytes) -> Iterator[tuple[_Interface, int, bytes]]:
    order = ">" if int.from_bytes(magic) in _PCAP_TICKS else "<"
    if (ticks_per_s := _PCAP_TICKS.get(int.from_bytes(magic, "big" if order == ">" else "little"))) is None:
        raise BadRecord("it does not begin as a pcap or pcapng file does")
    (link_type,) = struct.unpack(f"{order}16xI", _exactly(file, 20))
    interface = _Interface(link_type & 0xFFFF, "can0", order, ticks_per_s)
    while head := file.read(1):
        seconds, ticks, size, _ = struct.unpack(f"{order}4I", head + _exactly(file, 15))
        yield interface, seconds * ticks_per_s + ticks, _exactly(file, size)


def _of_pcapng(file: IO[bytes], head: bytes) -> Iterator[tuple[_Interface, int, bytes]]:
    order, interfaces = "<", list[_Interface]()
    while head:
        head += _exactly(file, 12 - len(head))
        if int.from_bytes(head[:4]) == pcapng.SECTION:
            order, interfaces = ">" if int.from_bytes(head[8:]) == pcapng.BYTE_ORDER_MARK else "<", []
        kind, size = struct.unpack_from(f"{order}II", head)
        body = (head[8:] + _exactly(file, size - len(head)))[:-4]
        if kind == pcapng.INTERFACE:
            interfaces.append(_interface(body, order, len(interfaces)))
        elif kind in (pcapng.PACKET, _OLD_PACKET):
            layout = f"{order}4I" if kind == pcapng.PACKET else f"{order}Hxx3I"
            number, high, low, length = struct.unpack_from(layout, body)
            yield interfaces[number], (high << 32) | low, body[20 : 20 + length]
        elif kind == _SIMPLE_PACKET:
            raise BadRecord("its packets have no times; record it again")
        head = file.read(1)


def _interface(body: bytes, order: str, number: int) -> _Interface:
    options, at = {}, 8
    while at < len(body):
        code, size = struct.unpack_from(f"{order}HH", body, at)
        options[code], at = body[at + 4 : at + 4 + size], at + 4 + size + -size % 4
    (resolution,) = struct.unpack("B", options.get(_RESOLUTION, b"\6"))
    return _Interface(
        struct.unpack_from(f"{order}H", body)[0],
        options.get(pcapng.INTERFACE_NAME, b"").decode(errors="replace").strip("\0") or f"can{number}",
        order,
        2 ** (resolution & 0x7F) if resolution & 0x80 else 10**resolution,
        struct.unpack(f"{order}q", options.get(_TIME_OFFSET, bytes(8)))[0],
    )


def _record(interface: _Interface, time: float, packet: bytes) -> Record | None:
    """None for a packet that is not CAN's."""
    channel, order, protocol, way = interface.name, interface.order, 0, 0
    if interface.link_type == _COOKED:
        (way, protocol), packet = struct.unpack_from(">H12xH", packet), packet[16:]
    elif interface.link_type == _COOKED_2:
        (protocol, index, way), packet = struct.unpack_from(">HxxIxxB", packet), packet[20:]
        channel = f"if{index}" if channel in ("any", "can0") else channel
    elif interface.link_type == pcapng.LINKTYPE_CAN_SOCKETCAN:
        order, protocol = ">", _ETHERTYPE_CAN_FD if len(packet) == _FD_FRAME_BYTES else _ETHERTYPE_CAN
    if protocol not in (_ETHERTYPE_CAN, _ETHERTYPE_CAN_FD):
        return None
    can_id, length, flags = struct.unpack_from(f"{order}IBB", packet)
    if length & _XL:
        return None
    data = bytes(length) if can_id & REMOTE else packet[8 : 8 + length]
    if len(data) < length:
        raise BadRecord(f"it has less data than its length of {length} bytes says; record whole packets")
    is_fd = protocol == _ETHERTYPE_CAN_FD or length > 8 or (flags & FD and flags <= FD_FLAGS | ERROR_PASSIVE)
    flags = FD | (flags & (FD_FLAGS | ERROR_PASSIVE)) if is_fd else 0
    can_id = can_id & (ERROR | ID_MASK) if can_id & ERROR else can_id
    return records.checked(round(time, 6), channel, can_id, data, flags, SENT if way == _OUTGOING else "")


def _exactly(file: IO[bytes], size: int) -> bytes:
    if not 0 <= size <= MAX_LOG_BLOCK_BYTES:
        raise BadRecord(_DAMAGED)
    if len(data := file.read(size)) < size:
        raise CutOff
    return data
