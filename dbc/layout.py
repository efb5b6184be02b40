"""How a secured PDU is laid out, and what goes under its MAC."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from dbc.algorithms import Algorithm

ByteOrder = Literal["big", "little"]


class Dialect(NamedTuple):
    """Where another maker's ECU departs from AUTOSAR. The fields are keys of vehicle.toml."""

    data_id_bytes: int = 2
    data_id_byte_order: ByteOrder = "big"
    freshness_align: Literal["left", "right"] = "left"
    freshness_byte_order: ByteOrder = "big"
    mac_truncation: Literal["high", "low"] = "high"


AUTOSAR = Dialect()


@dataclass(frozen=True)
class Layout:
    """A secured PDU: [length header] | payload | low freshness bits | high MAC bits | [link]."""

    data_id: int
    length: int  # of the payload; the greatest, if `dynamic`
    mac_bits: int
    freshness_bits: int
    freshness_full_bits: int = 64
    algorithm: Algorithm = Algorithm.CMAC
    header_bytes: int = 0
    dynamic: bool = False
    area_offset: int = 0
    area_length: int | None = None
    link_position: int = 0
    link_bits: int = 0
    addressed: bool = False  # the J1939 destination is under the MAC
    dialect: Dialect = AUTOSAR

    @property
    def data_id_field(self) -> bytes:
        """The data id as it goes under the MAC."""
        size = self.dialect.data_id_bytes
        return (self.data_id % (1 << (8 * size))).to_bytes(size, self.dialect.data_id_byte_order)

    @property
    def trailer_bytes(self) -> int:
        return (self.freshness_bits + self.mac_bits + self.link_bits + 7) // 8

    @property
    def area_bytes(self) -> int:
        return self.length - self.area_offset if self.area_length is None else self.area_length

    @property
    def lengths(self) -> range:
        """Every length that a payload may have."""
        if not self.dynamic:
            return range(self.length, self.length + 1)
        area_end = self.area_offset + (self.area_length or 0)
        link_end = (self.link_position + self.link_bits + 7) // 8
        return range(max(area_end, link_end), self.length + 1)

    @property
    def pdu_bytes(self) -> int:
        return self.header_bytes + self.length + self.trailer_bytes

    @cached_property
    def text(self) -> str:
        """All that decides how a PDU is read, as docs/protocol.md spells it for the layout digest."""
        numbers = (
            *(self.data_id, self.length, self.dynamic, self.header_bytes),
            *(self.mac_bits, self.freshness_bits, self.link_position, self.link_bits),
            *(self.area_offset, self.area_bytes, self.addressed),
        )
        return " ".join((self.algorithm, *(str(int(number)) for number in numbers)))
