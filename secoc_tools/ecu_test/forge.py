"""Right and wrong PDUs of one message, sent by the product's own carrier."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from dbc.frames import padded
from dbc.message import Secured
from keymgmt.hsm import KEY_BYTES, Key
from keymgmt.session.static_keys import in_software
from secoc.core.freshness import NoFreshness
from secoc.core.keying import Keying
from secoc.core.pdu import Codec
from secoc.core.plane import Plane
from secoc.core.port import Frame, Port, Transmit
from secoc.core.timers import Timers


class Trial(NamedTuple):
    what: str
    payload: bytes
    trailer: bytes
    cut_to: int | None = None  # bytes, of its last frame; at 0 a companion is left out
    frames: tuple[Frame, ...] = ()  # in place of the carrier's own


class Seal(NamedTuple):
    key: Key
    freshness: int


class _Rigged(Codec):
    pdu = Trial("", b"", b"")

    def seal(self, key: Key, payload: bytes, freshness: int, can_id: int = 0) -> tuple[bytes, bytes]:
        return self.pdu.payload, self.pdu.trailer


class Forge:
    """`port` serves a message in a container or in segments, and `transmit` any other."""

    def __init__(self, message: Secured, port: Port, timers: Timers, transmit: Transmit) -> None:
        self.message, self.codec = message, Codec(message.layout)
        self._clock, self._transmit = timers.clock, transmit
        self._is_framed = not (message.within or message.segmented)
        self._frames: list[Frame] = []
        own = Port(port.bus, lambda *frame: self._frames.append(frame), port.report)
        self._sender = Plane().sender(message, own if self._is_framed else port, timers, port.report, print)
        self._sender.codec = self._rigged = _Rigged(message.layout)
        self._sender.rekey(Keying(((in_software(bytes(KEY_BYTES)), NoFreshness()),)))

    def send(self, pdu: Trial) -> None:
        for frame in pdu.frames or self._carry(pdu):
            self._transmit(*frame)

    def _carry(self, pdu: Trial) -> list[Frame]:
        """Its frames, unless it is in a container or in segments, and so is sent here."""
        message = self.message
        if pdu.cut_to is not None and not self._is_framed:
            pdu = pdu._replace(trailer=pdu.trailer[: pdu.cut_to])
        self._rigged.pdu = pdu
        self._sender.carry_now(message.id, pdu.payload, message.flags, self._clock())
        frames, self._frames[:] = list(self._frames), []
        if pdu.cut_to is not None and frames:
            can_id, data, flags = frames.pop()
            frames += [(can_id, data[: pdu.cut_to], flags)] if pdu.cut_to or len(frames) == 0 else []
        return frames

    def genuine(self, seal: Seal, payload: bytes, what: str = "a genuine frame") -> Trial:
        return Trial(what, *self.codec.seal(seal.key, payload, seal.freshness, self.message.id))

    @property
    def payload_bits(self) -> range:
        """Those under the MAC, counted from the first byte's highest."""
        layout = self.message.layout
        return range(8 * layout.area_offset, 8 * (layout.area_offset + layout.area_bytes))

    @property
    def trailer_bits(self) -> range:
        return range(self.message.layout.freshness_bits + self.message.layout.mac_bits)

    def with_payload_bit_changed(self, pdu: Trial, bit: int) -> Trial:
        return Trial(f"a change in {_place(bit)} of the payload", flipped(pdu.payload, bit), pdu.trailer)

    def with_trailer_bit_changed(self, pdu: Trial, bit: int) -> Trial:
        field = "freshness" if bit < self.message.layout.freshness_bits else "MAC"
        return Trial(
            f"a change in {_place(bit)} of the trailer ({field})", pdu.payload, flipped(pdu.trailer, bit)
        )

    def with_changes_that_cancel(self, pdu: Trial) -> Iterator[Trial]:
        """For a comparison that adds up its differences."""
        first = self.message.layout.freshness_bits
        for apart in (each for each in (8, 16, 32) if each < self.message.layout.mac_bits):
            trailer = flipped(flipped(pdu.trailer, first), first + apart)
            yield Trial(f"a change in two bits of the MAC, {apart} apart", pdu.payload, trailer)

    def has_zero_in_mac(self, pdu: Trial) -> bool:
        return 0 in self.codec.read_trailer(pdu.trailer)[1][:-1]

    def with_payload_slipped_in(self, pdu: Trial, other: Trial) -> Iterator[Trial]:
        if self._has_two_frames:
            (payload, trailer), (intruder, _) = self._carry(pdu), self._carry(other)
            what = "a payload that came between another and its trailer"
            yield other._replace(what=what, frames=(payload, intruder, trailer))

    def under_other_data_ids(self, seal: Seal, payload: bytes, others: list[int]) -> Iterator[Trial]:
        layout = self.message.layout
        for data_id in dict.fromkeys((layout.data_id ^ 1, layout.data_id ^ 0x100, 0, *others)):
            other = replace(layout, data_id=data_id)
            if other.data_id_field != layout.data_id_field:
                sealed = Codec(other).seal(seal.key, payload, seal.freshness, self.message.id)
                yield Trial(f"a MAC for the data id {data_id}", *sealed)

    def cut_short(self, pdu: Trial) -> Iterator[Trial]:
        """With some of its trailer. Zeros are not cut off, since padding would put them back."""
        start = self._trailer_start
        used = len(pdu.trailer.rstrip(b"\0"))
        for length in range(start + 1, start + used):
            if padded(length) == length or not self._is_framed:
                what = f"a frame that ends after byte {length - start} of its trailer"
                yield pdu._replace(what=what, cut_to=length)

    def with_short_payload(self, pdu: Trial) -> Iterator[Trial]:
        """Its trailer is right for the payload that zeros would make of it."""
        if self._has_two_frames and pdu.payload.endswith(b"\0") and not self.message.layout.dynamic:
            (can_id, data, flags), trailer = self._carry(pdu)
            if len(data) <= 8:
                yield pdu._replace(what="a short payload", frames=((can_id, data[:-1], flags), trailer))

    def without_trailer(self, pdu: Trial) -> Iterator[Trial]:
        start, size = self._trailer_start, len(pdu.trailer)
        if padded(start) == start or not self._is_framed:
            yield pdu._replace(what="the payload alone", cut_to=start)
        else:
            bare = pdu._replace(trailer=bytes(size), cut_to=padded(start))
            yield bare._replace(what="the payload alone, with its padding")
        if self._has_two_frames:
            payload, (can_id, _, flags) = self._carry(pdu)
            yield pdu._replace(what="an empty companion", frames=(payload, (can_id, b"", flags)))
        spare = 8 * size - self.message.layout.freshness_bits
        head = int.from_bytes(pdu.trailer) >> spare << spare
        yield Trial("a trailer of zeros", pdu.payload, bytes(size))
        yield Trial("a MAC of zeros", pdu.payload, head.to_bytes(size))
        yield Trial("a MAC of ones", pdu.payload, (head | ((1 << spare) - 1)).to_bytes(size))

    @property
    def _has_two_frames(self) -> bool:
        return self._is_framed and self.message.carrier == "companion"

    @property
    def _trailer_start(self) -> int:
        """In the last frame."""
        layout = self.message.layout
        return (
            layout.header_bytes + layout.length
            if self._is_framed and self.message.carrier != "companion"
            else 0
        )


def flipped(data: bytes, bit: int) -> bytes:
    return (int.from_bytes(data) ^ (1 << (8 * len(data) - 1 - bit))).to_bytes(len(data))


def _place(bit: int) -> str:
    return f"byte {bit // 8}, bit {7 - bit % 8}"
