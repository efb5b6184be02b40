"""A frame that holds several PDUs, as AUTOSAR's containers do. It keeps no state.

With headers, each PDU follows its id and its length, and the id 0 ends the list. Without them, each PDU has
a fixed place, and may have an update bit that says whether it is there.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dbc.layout import ByteOrder

NO_HEADER, SHORT_HEADER, LONG_HEADER = 0, 4, 8  # in bytes
_ID_BYTES = {SHORT_HEADER: 3, LONG_HEADER: 4}


class Slot(NamedTuple):
    """Where one PDU may lie."""

    name: str
    length: int
    place: int  # its header's id, or with no headers its offset in bytes
    update_bit: int | None = None
    wait_ms: float = 0  # how long it may wait for others
    cycle_ms: float | None = None


Piece = tuple[int, bytes]  # a place, and what lies there


@dataclass(frozen=True)
class Container:
    header_bytes: int
    length: int  # the greatest, if it has headers
    slots: tuple[Slot, ...]
    byte_order: ByteOrder = "big"
    threshold: int | None = None  # it leaves once it holds more bytes than this
    fill: int = 0  # of a place that holds nothing

    @cached_property
    def slot_at(self) -> dict[int, Slot]:
        return {slot.place: slot for slot in self.slots}

    @cached_property
    def slot_of(self) -> dict[str, Slot]:
        return {slot.name: slot for slot in self.slots}

    def misfit(self, slot: Slot) -> str:
        """Why it could not have this slot too."""
        if slot.place in self.slot_at:
            what = "header id" if self.header_bytes else "place"
            return f"it has the {what} of {self.slot_at[slot.place].name}"
        if self.header_bytes:
            if not 0 < slot.place < 1 << (8 * _ID_BYTES[self.header_bytes]):
                return "its header id is 0, or too large"
            return (
                ""
                if 0 <= slot.length <= self.length - self.header_bytes
                else "it is longer than its container"
            )
        end = slot.place + slot.length
        if not (0 <= slot.place <= end <= self.length and 0 <= (slot.update_bit or 0) < 8 * self.length):
            return "it reaches past the end"
        others = (each for each in self.slots if each.place < end and slot.place < each.place + each.length)
        return next((f"it overlaps {other.name}" for other in others), "")

    def size_of(self, pieces: Iterable[Piece]) -> int:
        return sum(self.header_bytes + len(pdu) for _, pdu in pieces)

    def split(self, data: bytes) -> list[Piece]:
        """Also those under ids that it does not know. A PDU that overruns the frame is cut short."""
        if self.header_bytes:
            return list(self._listed(data))
        present = (slot for slot in self.slots if _is_updated(data, slot) and slot.place < len(data))
        return [(slot.place, data[slot.place : slot.place + slot.length]) for slot in present]

    def is_whole(self, data: bytes) -> bool:
        """Whether no PDU overruns it."""
        if self.header_bytes:
            pieces = self.split(data)
            return data.startswith(self.join(pieces))
        return all(len(pdu) == self.slot_at[place].length for place, pdu in self.split(data))

    def join(self, pieces: Iterable[Piece]) -> bytes:
        if self.header_bytes:
            return b"".join(self._header(place, len(pdu)) + pdu for place, pdu in pieces)
        data, places = bytearray([self.fill]) * self.length, set()
        for place, pdu in pieces:
            data[place : place + len(pdu)] = pdu
            places.add(place)
        for slot in self.slots:
            if slot.update_bit is not None:
                byte, bit = divmod(slot.update_bit, 8)
                data[byte] = (data[byte] & ~(1 << bit)) | ((slot.place in places) << bit)
        return bytes(data)

    @cached_property
    def frames_per_s(self) -> float:
        """At most, for the PDUs that have a cycle time."""
        rates = [(slot, 1000 / slot.cycle_ms) for slot in self.slots if slot.cycle_ms]
        at_once = sum(rate for slot, rate in rates if not slot.wait_ms)
        waiting = [(slot, rate) for slot, rate in rates if slot.wait_ms]
        if not waiting:
            return at_once
        timed_out = max(max(rate, 1000 / slot.wait_ms) for slot, rate in waiting)
        bytes_per_s = sum(rate * (self.header_bytes + slot.length) for slot, rate in waiting)
        filled = bytes_per_s / max(self.threshold or self.length, 1)
        return at_once + min(sum(rate for _, rate in waiting), timed_out + filled)

    def _header(self, place: int, length: int) -> bytes:
        id_bytes = _ID_BYTES[self.header_bytes]
        return place.to_bytes(id_bytes, self.byte_order) + length.to_bytes(
            self.header_bytes - id_bytes, self.byte_order
        )

    def _listed(self, data: bytes) -> Iterator[Piece]:
        at, id_bytes = 0, _ID_BYTES[self.header_bytes]
        while (start := at + self.header_bytes) <= len(data):
            place = int.from_bytes(data[at : at + id_bytes], self.byte_order)
            at = start + int.from_bytes(data[at + id_bytes : start], self.byte_order)
            if not place or (at > len(data) and place not in self.slot_at):  # the end, or padding
                return
            yield place, data[start:at]


def _is_updated(data: bytes, slot: Slot) -> bool:
    if slot.update_bit is None:
        return True
    byte, bit = divmod(slot.update_bit, 8)
    return byte < len(data) and bool(data[byte] >> bit & 1)
