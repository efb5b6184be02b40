"""The vehicle: validated, immutable, and the same for every command and every node."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from dbc.config import schema
from dbc.database import Annotation, Repair
from dbc.errors import InputError, Problem, spelled, suggest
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
    MULTIPLE,
    Counters,
    Message,
    Secured,
)
from dbc.pacing import UNPACED, Pacing
from dbc.routes import Route, UdsIds

SERVICE = "@service"  # stands for a node's name; no node's folder can have it
PLACEHOLDERS = {"sender": "UnknownSender", "receivers": "UnknownReceiver"}  # where the DBC names no node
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


class TimeDomain(NamedTuple):
    """All who share one bus's time. They include the far receivers of what is forwarded from it."""

    bus: str
    timekeepers: tuple[str, ...]  # the key service comes last
    members: Mapping[str, str]  # each node, and the bus on which it takes part


class Role(NamedTuple):
    """What one node does."""

    name: str
    buses: tuple[Bus, ...]
    sends: tuple[Secured, ...]
    receives: tuple[Secured, ...]
    domains: tuple[TimeDomain, ...] = ()

    @property
    def has_session_keys(self) -> bool:
        return bool(self.domains) or any(message.has_session_key for message in self.sends + self.receives)

    @property
    def static_keys(self) -> set[str]:
        syncs = {bus.sync.key for bus in self.buses if bus.sync and self.follows(bus)}
        return {message.key for message in self.sends + self.receives if message.key} | syncs

    @property
    def observed(self) -> frozenset[Secured]:
        """What it sends or receives in observe mode."""
        return frozenset(message for message in (*self.sends, *self.receives) if message.observe)

    @property
    def observes_any(self) -> bool:
        """Whether it delivers frames that have not verified."""
        return any(message.observe for message in self.receives)

    @property
    def only_observes(self) -> bool:
        """Whether all its messages flow without keys or time."""
        return bool(self.observed) and self.observed.issuperset((*self.sends, *self.receives))

    def message(self, name: str, bus: str | None = None) -> Message:
        """By name. Where several of its buses have one, the one that it sends."""
        if not isinstance(name, str):
            raise InputError(f"give a message's name, not a {type(name).__name__}")
        buses = [each for each in self.buses if bus in (None, each.name)]
        if not buses:
            hint = suggest(bus or "", (each.name for each in self.buses))
            raise InputError(f"{self.name} is not on the bus {bus!r}{hint}")
        found = [each.messages[name] for each in buses if name in each.messages]
        if not found:
            messages = [message for each in buses for message in each.messages.values()]
            names = {m.definition.alias: m.name for m in messages if m.definition.alias}
            names |= {message.name: message.name for message in messages}
            if (known := spelled(name, names)) is None:
                raise InputError(f"{self.name} knows no message {name!r}{suggest(name, names)}")
            return self.message(names[known], bus)
        found = [message for message in found if self.name in message.senders] or found
        if len(found) > 1:
            raise InputError(f"{name} is on {' and '.join(message.bus for message in found)}; name the bus")
        return found[0]

    def follows(self, bus: Bus) -> bool:
        """Whether it takes part in the bus's static sync."""
        if bus.sync and bus.sync.master == self.name:
            return True
        return any(m.scheme == MULTIPLE and m.bus == bus.name for m in self.sends + self.receives)


@dataclass(frozen=True)
class Vehicle:
    path: Path
    buses: Mapping[str, Bus]
    routes: tuple[Route, ...]
    key_service: schema.KeyServiceTable
    gateway: schema.GatewayTable
    stores: schema.StoresTable
    hsm: schema.HsmTable
    node_settings: Mapping[str, schema.NodeTable]
    repairs: tuple[Repair, ...]
    problems: tuple[Problem, ...] = ()
    format: int = schema.FORMAT
    domains: tuple[TimeDomain, ...] = ()
    time_routes: tuple[Route, ...] = ()
    collector: schema.CollectorTable = field(default_factory=schema.CollectorTable)
    diagnostics: schema.DiagnosticsTable = field(default_factory=schema.DiagnosticsTable)
    uds_ids: Mapping[str, UdsIds] = field(default_factory=dict)  # by node

    @cached_property
    def secured(self) -> list[Secured]:
        return [message for bus in self.buses.values() for message in bus.secured]

    @cached_property
    def legacy_nodes(self) -> frozenset[str]:
        return frozenset().union(*(bus.legacy_nodes for bus in self.buses.values()))

    def is_segmented(self, can_id: int) -> bool:
        messages = (bus.message_at(can_id) for bus in self.buses.values())
        return any(isinstance(message, Secured) and message.segmented for message in messages)

    @property
    def needs_upgrade(self) -> bool:
        """Format 1 has session keys with no time to use them in."""
        return bool(self.session_messages) and not self.domains

    def check_unblocked(self) -> None:
        """For a command whose output would outlast the correction of the files."""
        messages = (message for bus in self.buses.values() for message in bus.messages.values())
        if blocked := next((message for message in messages if message.blocked), None):
            raise InputError(f"{blocked.where}: {blocked.name} is blocked: {blocked.blocked}")

    @property
    def static_keys(self) -> set[str]:
        syncs = {bus.sync.key for bus in self.buses.values() if bus.sync}
        return {message.key for message in self.secured if message.key} | syncs

    def check_static_key(self, name: str) -> None:
        if name not in self.static_keys:
            raise InputError(f"{self.path} names no static key {name!r}{suggest(name, self.static_keys)}")

    @cached_property
    def roles(self) -> Mapping[str, Role]:
        nodes = sorted({node for bus in self.buses.values() for node in bus.nodes})
        sends: dict[str, list[Secured]] = {node: [] for node in nodes}
        receives: dict[str, dict[tuple[str, str], Secured]] = {node: {} for node in nodes}
        for message in sorted(self.secured, key=lambda message: message.forwarded):
            if not message.forwarded:
                for node in message.senders:
                    sends[node].append(message)
            for node in message.receivers:
                # A node that could hear a forwarded PDU on two buses takes it from one.
                receives[node].setdefault(message.origin, message)
        return {
            node: Role(
                node,
                tuple(bus for bus in self.buses.values() if node in bus.nodes),
                tuple(sends[node]),
                tuple(receives[node].values()),
                tuple(domain for domain in self.domains if node in domain.members),
            )
            for node in nodes
        }

    @cached_property
    def session_roles(self) -> list[Role]:
        return [role for role in self.roles.values() if role.has_session_keys]

    @cached_property
    def session_messages(self) -> list[Secured]:
        """Each one once, on its sender's bus."""
        return [message for message in self.secured if message.has_session_key and not message.forwarded]

    def fitted(self, node: str) -> bool:
        return node not in self.node_settings or self.node_settings[node].fitted

    def role(self, node: str) -> Role:
        if name := spelled(node, self.roles):
            return self.roles[name]
        if name := spelled(node, self.legacy_nodes):
            raise InputError(
                f'{name} has stack = "legacy" in {self.path}, so it runs no secoc and has no keys'
            )
        hint = suggest(node, self.roles) or "; name senders and receivers there"
        raise InputError(f"{self.path} has no node {node!r}{hint}")

    def resolve(self, file: str) -> Path:
        return beside(self.path, file)

    def with_bus(self, bus: Bus) -> Vehicle:
        return replace(self, buses={**self.buses, bus.name: bus})


def beside(path: Path, file: str) -> Path:
    return path.parent / file.strip().replace("\\", "/")
