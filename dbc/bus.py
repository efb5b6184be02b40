"""One bus of the vehicle: its messages, and the ids that security uses on it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from dbc.config import schema
from dbc.database import Annotation
from dbc.frames import (
    FD,
    FD_FLAGS,
    J1939_DESTINATION,
    J1939_PRIORITY,
    REMOTE,
)
from dbc.limits import SAFE_MAC_BITS
from dbc.message import (
    KEY_BLOCK_FRAMES,
    Counters,
    Message,
    Secured,
)
from dbc.pacing import UNPACED, Pacing

SERVICE = "@service"  # stands for a node's name; no node's folder can have it
_MOST_LEAPS = 250  # of 256, so that the last master still has trips
_BENCH_INTERFACES = ("softcan", "virtual")


@dataclass(frozen=True)
class StaticSync:
    """The sync frame of the multiple-counter scheme: trip | reset | MAC."""

    id: int
    data_id: int
    key: str
    master: str | None
    period_ms: float
    trip_bits: int
    reset_bits: int
    counter_bits: int
    flag_bits: int
    mac_bits: int
    trip_wrap_window: int
    reserve_resets: int
    sleeps: bool = False  # the master falls silent with the bus

    @property
    def counters(self) -> Counters:
        return Counters(self.trip_bits + self.reset_bits, self.counter_bits, self.flag_bits)

    def period_after(self, revocations: int) -> int:
        """Where a master goes on at the least. A replacement has no counters, and must outrun the old one."""
        trip = min(revocations, _MOST_LEAPS) << max(0, self.trip_bits - 8)
        return min(trip, (1 << self.trip_bits) - 2) << self.reset_bits

    @property
    def length(self) -> int:
        return (self.trip_bits + self.reset_bits + self.mac_bits + 7) // 8


@dataclass(frozen=True)
class Bus:
    name: str
    interface: str
    channel: str
    options: Mapping[str, Any]
    bitrate: int
    data_bitrate: int | None
    messages: Mapping[str, Message]
    nodes: frozenset[str]
    files: tuple[Path, ...] = field(default=(), compare=False)  # that describe it
    where: str = field(default="", compare=False)
    sync: StaticSync | None = None
    key_sync_id: int | None = None
    key_ids: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # to the service, to the node
    time_ids: Mapping[tuple[str, str], int] = field(default_factory=dict)  # by whose time, and who speaks
    other_traffic: tuple[schema.OtherTraffic, ...] = ()
    diagnostic_ids: frozenset[int] = frozenset()  # beyond the usual ones
    pacings: Mapping[str, Pacing] = field(default_factory=dict)  # by node, and for the service
    max_load_percent: float = 70
    min_mac_bits: int = SAFE_MAC_BITS
    max_pdu_bytes: int = 4095
    id_ranges: tuple[range, ...] = ()  # where our own ids may lie
    reserved_ids: frozenset[int] = frozenset()  # for network management
    former_ids: frozenset[int] = frozenset()  # which security used in an earlier version
    # Those of the version before, which serve until the update is finished
    former_key_ids: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    former_time_ids: Mapping[tuple[str, str], int] = field(default_factory=dict)
    legacy_nodes: frozenset[str] = frozenset()  # which `nodes` leaves out
    brs: bool = True  # for our own FD frames
    addresses: Mapping[str, int] = field(default_factory=dict)  # J1939, by node
    encoding: str | None = field(default=None, compare=False)
    annotations: tuple[Annotation, ...] = field(default=(), compare=False, repr=False)

    @property
    def fd(self) -> bool:
        return self.data_bitrate is not None

    @property
    def is_real(self) -> bool:
        return self.interface not in _BENCH_INTERFACES

    @property
    def fd_flags(self) -> int:
        """Of FD frames that are no message's."""
        return FD_FLAGS if self.brs else FD

    @cached_property
    def secured(self) -> list[Secured]:
        return [message for message in self.messages.values() if isinstance(message, Secured)]

    @cached_property
    def containers(self) -> dict[Message, list[Message]]:
        """Each with the PDUs that it holds."""
        return {
            message: [self.messages[slot.name] for slot in message.container.slots]
            for message in self.messages.values()
            if message.container
        }

    @cached_property
    def guarded(self) -> frozenset[Message]:
        """The containers that no program may get as they come, since they hold secured or blocked PDUs."""
        return frozenset(
            container
            for container, members in self.containers.items()
            if any(isinstance(member, Secured) or member.blocked for member in members)
        )

    def in_place_of(self, message: Message) -> Message | None:
        """What this bus has where another version of it has that message."""
        return self.messages.get(message.name) if message.within else self.message_at(message.id)

    @cached_property
    def on_former_ids(self) -> list[Message]:
        """The plain messages under whose ids an ECU with earlier files may still send trailers or keys."""
        plain = (message for message in self.messages.values() if not isinstance(message, Secured))
        return [message for message in plain if not self.former_ids.isdisjoint(message.ids)]

    @cached_property
    def former_id_of(self) -> dict[int, int]:
        """For each time id that has moved."""
        return {self.time_ids[speaker]: can_id for speaker, can_id in self.former_time_ids.items()}

    @cached_property
    def moved_ids(self) -> frozenset[int]:
        return frozenset(chain(self.former_time_ids.values(), *self.former_key_ids.values()))

    @cached_property
    def on_moved_ids(self) -> list[Message]:
        return [message for message in self.messages.values() if not self.moved_ids.isdisjoint(message.ids)]

    @cached_property
    def security_ids(self) -> dict[int, str]:
        """Every id that security depends on, with what it is for."""
        return dict(self.security_uses())

    @property
    def own_ids(self) -> set[int]:
        """Those that session keys add to the bus. Under a static key, another maker may have fixed them."""
        second_ids = (
            each for m in self.secured if m.has_session_key for each in (m.companion_id, m.flow_control_id)
        )
        key_ids = (each for pair in self.key_ids.values() for each in pair)
        ids = self.key_sync_id, *second_ids, *key_ids, *self.time_ids.values()
        return {can_id for can_id in ids if can_id is not None}

    def key_pacing(self, receiver: str) -> Pacing:
        pacing = self.pacings.get(receiver, UNPACED)
        return pacing._replace(block_frames=pacing.block_frames or KEY_BLOCK_FRAMES)

    def listed(self, can_id: int) -> int:
        """The id under which tables list this one. They differ only for a J1939 destination."""
        pgn_and_source = can_id & ~(REMOTE | J1939_PRIORITY | J1939_DESTINATION)
        message = self.for_any_destination.get(pgn_and_source)
        if message is None or can_id & ~REMOTE in self._by_id or can_id & ~REMOTE in self.security_ids:
            return can_id
        return (can_id & ~J1939_DESTINATION) | (message.id & J1939_DESTINATION)

    def message_at(self, can_id: int) -> Message | None:
        return self._by_id.get(can_id) or self._by_id.get(self.listed(can_id))

    def security_use(self, can_id: int) -> str | None:
        return self.security_ids.get(self.listed(can_id))

    @cached_property
    def _by_id(self) -> dict[int, Message]:
        return {
            can_id: message
            for message in self.messages.values()
            for can_id in message.ids
            if isinstance(message, Secured)
            or message.container
            or not (message.blocked and can_id in self.security_ids)
        }

    @cached_property
    def for_any_destination(self) -> dict[int, Message]:
        """For each PGN and source, the message that takes the destinations which no message names.

        A secured one comes before a plain one, and then the highest destination: 254 and 255 stand for any.
        """
        addressed = [message for message in self.messages.values() if message.free_bits & J1939_DESTINATION]
        addressed.sort(key=lambda message: (isinstance(message, Secured), message.id & J1939_DESTINATION))
        return {message.id & ~message.free_bits: message for message in addressed}

    def security_uses(self) -> Iterator[tuple[int, str]]:
        """Each of `security_ids` with its use. An id that has two uses comes twice."""
        for message in self.secured:
            yield from ((can_id, message.name) for can_id in message.ids)
            if message.companion_id is not None:
                yield message.companion_id, f"the companion of {message.name}"
            if message.flow_control_id is not None:
                yield message.flow_control_id, f"the flow control of {message.name}"
        for container in (each for each in self.guarded if not isinstance(each, Secured)):
            yield from ((can_id, container.name) for can_id in container.ids)
        if self.sync:
            yield self.sync.id, "the sync"
        if self.key_sync_id is not None:
            yield self.key_sync_id, "the key service's sync"
        for (home, speaker), can_id in self.time_ids.items():
            if can_id != self.key_sync_id or speaker != SERVICE:
                yield can_id, f"the time frames of {speaker} for {home}"
        for node, ids in self.key_ids.items():
            yield from ((can_id, f"the key channel of {node}") for can_id in ids)
