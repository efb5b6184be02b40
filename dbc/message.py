"""One message of the vehicle, plain or secured, and the frames that it takes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from dbc import transport
from dbc.config.schema import E2eTable
from dbc.container import Container
from dbc.database import Definition
from dbc.errors import InputError, folded, some
from dbc.frames import (
    FD,
    FD_FLAGS,
    J1939_PRIORITY,
    j1939_free_bits,
    padded,
    segments,
)
from dbc.layout import Layout
from dbc.pacing import UNPACED, Pacing
from dbc.trailer_signals import overwritten

# Freshness schemes. Any other name is a plug-in's.
SESSION, SINGLE, MULTIPLE, NONE = "session", "single", "multiple", "none"

BLOCK_FRAMES = 8  # ISO-TP block size for data; more overruns a kernel receiver's default buffer
KEY_BLOCK_FRAMES = 32
MAX_PLUGIN_CANDIDATES = 8  # each is one more chance for a forger
COMPANION_PAYLOADS = 32  # how many wait for their trailers; a controller's mailboxes let so many overtake
COMPANION_TRIES = 4  # against how many of them a trailer is tried


class Counters(NamedTuple):
    """The multiple-counter scheme's widths: period | message counter | low bits of the period."""

    period_bits: int
    counter_bits: int
    flag_bits: int


SESSION_COUNTERS = Counters(32, 30, 2)


@dataclass(frozen=True, kw_only=True)
class Message:
    bus: str
    name: str
    id: int
    length: int  # as programs see it: the payload, with an inline trailer
    fd: bool
    brs: bool = True  # in FD frames, it switches to the data bit rate
    senders: tuple[str, ...]
    receivers: tuple[str, ...]  # one of several senders may receive from the others
    cycle_ms: float | None = field(compare=False)
    timeout_ms: float | None = field(compare=False)
    by_pgn: bool  # J1939: it is matched at any priority, and to any destination
    definition: Definition = field(compare=False, repr=False)
    where: str = field(compare=False)
    blocked: str = field(default="", compare=False)  # why no node may send or deliver it
    e2e: E2eTable | None = None

    def __hash__(self) -> int:
        return hash((self.bus, self.name))

    @property
    def sender(self) -> str | None:
        """The first. Under a static key there is only one."""
        return next(iter(self.senders), None)

    @cached_property
    def flags(self) -> int:
        return self.fd_flags if self.fd else 0

    @cached_property
    def fd_flags(self) -> int:
        return FD_FLAGS if self.brs else FD

    @property
    def by_transport(self) -> bool:
        """Whether it travels in J1939's transport protocol."""
        return self.by_pgn and self.length > 8 and not self.fd

    @property
    def payload_bytes(self) -> range:
        """Where the payload lies in what programs see."""
        return range(self.length)

    @cached_property
    def container(self) -> Container | None:
        return self.definition.container

    @cached_property
    def within(self) -> str:
        """The name of its container, whose id it has. Empty if it has frames of its own."""
        return self.definition.within

    @property
    def as_member(self) -> Message | None:
        """Itself, if its id alone does not name it."""
        return self if self.within else None

    @cached_property
    def label(self) -> str:
        return f"{self.bus}/{self.name}"

    @property
    def free_bits(self) -> int:
        """The bits of its id that a sender may choose."""
        return j1939_free_bits(self.id) if self.by_pgn else 0

    @property
    def ids(self) -> list[int]:
        """The ids under which it is listed. `Bus.listed` maps other J1939 destinations to these."""
        if self.by_pgn:
            return [(self.id & ~J1939_PRIORITY) | (level << 26) for level in range(8)]
        return [] if self.within else [self.id]

    @property
    def frame_ids(self) -> list[int]:
        """Those under which its sender sends."""
        return self.ids

    def encode(self, signals: Mapping[str, Any]) -> bytes:
        if lost := [name for name in self.overwritten_signals if name in signals]:
            raise InputError(
                f"the inline trailer of {self.name} would overwrite {some(lost)}; run `secoc check`"
            )
        return self.definition.encode(signals)[: self.length].ljust(self.length, b"\0")

    def decode(self, data: bytes) -> dict[str, Any]:
        signals = self.definition.decode(data)
        for name in self.overwritten_signals:
            signals.pop(name, None)
        return signals

    @cached_property
    def overwritten_signals(self) -> list[str]:
        return []

    def frames(self) -> list[tuple[int, int, int]]:
        """The id, length and flags of each frame that one transmission takes."""
        if self.within:
            return []
        if self.by_pgn and self.length > 8 and not self.fd:
            return [(can_id, 8, 0) for can_id in transport.frame_ids(self.id, self.length)]
        if self.length > (64 if self.fd else 8):
            return [(self.id, size, self.flags) for size in segments(self.length, self.fd)]
        return [(self.id, padded(self.length), self.flags)]


@dataclass(frozen=True, kw_only=True)
class Secured(Message):
    layout: Layout
    carrier: str
    bus_is_fd: bool
    scheme: str
    options: Mapping[str, Any]
    key: str | None  # a static key's name
    audience: tuple[str, ...]  # under a session key: its receivers, also on buses that it is forwarded to
    companion_id: int | None
    flow_control_id: int | None  # None: segments go out with no flow control
    home: str  # the bus of its sender
    observe: bool = field(compare=False)
    by_whole_id: bool = field(default=False, compare=False)  # J1939: the files say so
    refuses_other_sources: bool = False  # J1939: of its PGN
    reserve_frames: int | None = None  # how far a single counter is stored ahead
    pacing: Pacing = UNPACED  # of its slowest receiver
    legacy_receivers: tuple[str, ...] = ()  # which hear its payload's frame, and know nothing of the trailer

    __hash__ = Message.__hash__

    @property
    def has_session_key(self) -> bool:
        return self.key is None

    @property
    def origin(self) -> tuple[str, str]:
        """The same for all forwarded copies of one message."""
        return self.home, folded(self.name)

    @property
    def forwarded(self) -> bool:
        """Whether this is the copy on a forward route's far bus."""
        return self.home != self.bus

    @property
    def by_transport(self) -> bool:
        return self.carrier == "j1939"

    @cached_property
    def payload_bytes(self) -> range:
        start = self.layout.header_bytes
        return range(start, start + self.layout.length) if self.carrier == "inline" else range(self.length)

    @property
    def covered_bytes(self) -> range:
        """Those of them that are under the MAC."""
        return self.payload_bytes[self.layout.area_offset :][: self.layout.area_length]

    @cached_property
    def overwritten_signals(self) -> list[str]:
        return overwritten(self.definition, self.layout) if self.carrier == "inline" else []

    @property
    def guards_its_pgn(self) -> bool:
        """J1939: whether its PGN is watched under every id, and in transfers."""
        return self.by_pgn or self.refuses_other_sources

    @property
    def segmented(self) -> bool:
        return self.carrier in ("isotp", "j1939")

    @property
    def frame_ids(self) -> list[int]:
        return self.ids if self.companion_id is None else [*self.ids, self.companion_id]

    @cached_property
    def hides_its_length(self) -> bool:
        """Whether its length varies, and CAN FD's padding would pass for a part of it."""
        layout = self.layout
        first = layout.length if self.carrier == "companion" else layout.pdu_bytes
        return layout.dynamic and not (layout.header_bytes or self.within or self.segmented) and first > 8

    @property
    def block_frames(self) -> int:
        return self.pacing.block_frames or BLOCK_FRAMES

    def frames(self) -> list[tuple[int, int, int]]:
        layout = self.layout
        if self.within:
            return []
        if self.by_transport:
            return [(can_id, 8, 0) for can_id in transport.frame_ids(self.id, layout.pdu_bytes)]
        if self.carrier == "isotp":
            sizes = segments(layout.pdu_bytes, self.bus_is_fd)
            flags = self.fd_flags if self.bus_is_fd else 0
            frames = [(self.id, size, flags) for size in sizes]
            if self.flow_control_id is not None:
                frames += [(self.flow_control_id, 8, flags)] * blocks(len(sizes), self.block_frames)
            return frames
        parts = [(self.id, layout.pdu_bytes)]
        if self.companion_id is not None:
            parts = [
                (self.id, layout.header_bytes + layout.length),
                (self.companion_id, layout.trailer_bytes),
            ]
        return [(can_id, padded(size), self.fd_flags if self.fd or size > 8 else 0) for can_id, size in parts]


def blocks(frames: int, block_frames: int) -> int:
    """How many flow-control frames a transfer of so many frames draws."""
    return math.ceil((frames - 1) / block_frames)
