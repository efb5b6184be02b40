"""The secured PDU, bit for bit. It keeps no state.

PDU       = [length header] | payload | low bits of freshness | high bits of MAC | [link]
MAC input = data id | [J1939 destination] | secured area of the payload | full freshness, left-aligned
GCM nonce = data id | full freshness | 16 zero bits
"""

from hmac import compare_digest

from dbc.algorithms import Algorithm
from dbc.frames import J1939_DESTINATION, padded
from dbc.layout import AUTOSAR, Layout
from keymgmt.hsm import Key


class Codec:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.trailer_bytes = layout.trailer_bytes
        self._algorithm = layout.algorithm
        self._data_id = layout.data_id_field
        area_end = None if layout.area_length is None else layout.area_offset + layout.area_length
        self._area = slice(layout.area_offset, area_end)
        self._full_bytes = (layout.freshness_full_bits + 7) // 8
        self._full_shift = -layout.freshness_full_bits % 8 if layout.dialect.freshness_align == "left" else 0
        self._sent_mask = (1 << layout.freshness_bits) - 1
        self.sent_shift = 8 * self.trailer_bytes - layout.freshness_bits
        self._tag_bytes, self._tag_spare = (layout.mac_bits + 7) // 8, -layout.mac_bits % 8
        self._tag_shift = self.sent_shift - layout.mac_bits
        self._link_shift = self._tag_shift - layout.link_bits
        self.lengths = layout.lengths

        # The usual layout, CMAC over the whole payload with every field in whole bytes, needs only slices.
        # Without this shortcut, a frame from one SecureBus to another takes a tenth longer.
        sent_bytes, odd_bits = divmod(layout.freshness_bits, 8)
        self._usual = (layout.algorithm, self._area) == (Algorithm.CMAC, slice(0, None)) and not (
            odd_bits
            or self._full_shift
            or self._tag_spare
            or layout.link_bits
            or layout.addressed
            or layout.dialect != AUTOSAR
        )
        self._low_freshness = slice(self._full_bytes - sent_bytes, None)
        self._high_mac, self._mac_in_trailer = slice(self._tag_bytes), slice(sent_bytes, None)

    def mac_input(self, payload: bytes, freshness: int, can_id: int = 0) -> bytes:
        full = (freshness << self._full_shift).to_bytes(
            self._full_bytes, self.layout.dialect.freshness_byte_order
        )
        return self._data_id + self._destination(can_id) + payload[self._area] + full

    def seal(self, key: Key, payload: bytes, freshness: int, can_id: int = 0) -> tuple[bytes, bytes]:
        """The payload as it is sent, and its trailer."""
        if self._usual:
            full = freshness.to_bytes(self._full_bytes)
            mac = key.cmac(self._data_id + payload + full)
            return payload, full[self._low_freshness] + mac[self._high_mac]
        if self._algorithm.encrypts:
            sealed = key.encrypt(self._nonce(freshness), self._destination(can_id), payload)
            payload, mac = sealed[:-16], sealed[-16:]
        else:
            mac = self._mac(key, payload, freshness, can_id)
        trailer = (
            ((freshness & self._sent_mask) << self.sent_shift)
            | (self._truncated(mac) << self._tag_shift)
            | (self._link(payload) << self._link_shift)
        )
        return payload, trailer.to_bytes(self.trailer_bytes)

    def open(self, key: Key, payload: bytes, trailer: bytes, freshness: int, can_id: int = 0) -> bytes | None:
        """The payload in the clear, if the trailer's MAC is right for this freshness value."""
        if self._usual:
            mac = key.cmac(self._data_id + payload + freshness.to_bytes(self._full_bytes))
            return payload if compare_digest(mac[self._high_mac], trailer[self._mac_in_trailer]) else None
        _, tag = self.read_trailer(trailer)
        if self._algorithm.encrypts:
            return key.decrypt(self._nonce(freshness), self._destination(can_id), payload, tag)
        right = self._truncated(self._mac(key, payload, freshness, can_id)) << self._tag_spare
        return payload if compare_digest(right.to_bytes(self._tag_bytes), tag) else None

    def sent_freshness(self, trailer: bytes) -> int:
        return int.from_bytes(trailer) >> self.sent_shift

    def read_trailer(self, trailer: bytes) -> tuple[int, bytes]:
        """The freshness bits, and the MAC bits left-aligned. Spare bits are ignored."""
        bits = int.from_bytes(trailer)
        tag = _low_bits(bits >> self._tag_shift, self.layout.mac_bits) << self._tag_spare
        return bits >> self.sent_shift, tag.to_bytes(self._tag_bytes)

    def linked(self, payload: bytes, trailer: bytes) -> bool:
        """Whether a companion's message link fits this payload. With no link, every payload fits."""
        sent = _low_bits(int.from_bytes(trailer) >> self._link_shift, self.layout.link_bits)
        return sent == self._link(payload)

    def header(self, payload: bytes) -> bytes:
        return len(payload).to_bytes(self.layout.header_bytes) if self.layout.header_bytes else b""

    def split(self, data: bytes, trailer_bytes: int, frame_bytes: int = 0) -> tuple[bytes, bytes] | None:
        """Payload and trailer, counted from the front, since CAN FD pads at the back.

        `frame_bytes` is the frame's length where the DBC makes it longer than the PDU.
        """
        start = self.layout.header_bytes
        if start:
            length = int.from_bytes(data[:start])
        else:
            length = len(data) - trailer_bytes if self.layout.dynamic else self.layout.length
        end = start + length + trailer_bytes
        whole = max(end, frame_bytes)
        if length not in self.lengths or len(data) not in (whole, padded(whole)):
            return None
        return data[start : start + length], data[start + length : end]

    def _destination(self, can_id: int) -> bytes:
        return bytes([(can_id & J1939_DESTINATION) >> 8]) if self.layout.addressed else b""

    def _mac(self, key: Key, payload: bytes, freshness: int, can_id: int) -> bytes:
        data = self.mac_input(payload, freshness, can_id)
        if self._algorithm is Algorithm.CMAC:
            return key.cmac(data)
        assert self._algorithm is Algorithm.GMAC
        return key.encrypt(self._nonce(freshness), data, b"")

    def _truncated(self, mac: bytes) -> int:
        if self.layout.dialect.mac_truncation == "low":
            return _low_bits(int.from_bytes(mac), self.layout.mac_bits)
        return int.from_bytes(mac[self._high_mac]) >> self._tag_spare

    def _nonce(self, freshness: int) -> bytes:
        return self._data_id + freshness.to_bytes(8) + b"\0\0"

    def _link(self, payload: bytes) -> int:
        position, bits = self.layout.link_position, self.layout.link_bits
        if not bits:
            return 0
        bits_after = 8 * len(payload) - position - bits
        return _low_bits(int.from_bytes(payload) >> bits_after, bits)


def _low_bits(number: int, bits: int) -> int:
    return number & ((1 << bits) - 1)
