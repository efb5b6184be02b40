"""The vehicle: validated, immutable, and the same for every command and every node."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from dbc.bus import SERVICE as SERVICE
from dbc.bus import Bus as Bus
from dbc.config import schema
from dbc.database import Repair
from dbc.errors import InputError, Problem, spelled, suggest
from dbc.message import (
    MULTIPLE,
    Message,
    Secured,
)
from dbc.routes import Route, UdsIds

PLACEHOLDERS = {"sender": "UnknownSender", "receivers": "UnknownReceiver"}  # where the DBC names no node


class TimeDomain(NamedTuple):
    """All who share one bus's time. They include the far receivers of what is forwarded from it."""

    bus: str
    timekeepers: tuple[str, ...]  # the key service comes last
    members: Mapping[str, str]  # each node, and the bus on which it takes part


class She(NamedTuple):
    """The key storage of an ECU with a stock AUTOSAR stack."""

    routine: int  # of UDS, which takes M1 to M3
    slots: Mapping[str, int]  # by key


class Role(NamedTuple):
    """What one node does."""

    name: str
    buses: tuple[Bus, ...]
    sends: tuple[Secured, ...]
    receives: tuple[Secured, ...]
    domains: tuple[TimeDomain, ...] = ()
    all_pool_keys: frozenset[str] = frozenset()

    @property
    def pool_keys(self) -> set[str]:
        """Those of its static keys that the key service makes."""
        return self.static_keys & self.all_pool_keys

    @property
    def imported_keys(self) -> set[str]:
        """The others, which lie in its store for good."""
        return self.static_keys - self.all_pool_keys

    @property
    def has_session_keys(self) -> bool:
        return bool(self.domains) or any(message.has_session_key for message in self.sends + self.receives)

    @property
    def has_store(self) -> bool:
        return self.has_session_keys or bool(self.imported_keys)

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
    shes: Mapping[str, She] = field(default_factory=dict)  # of each node whose stack is `autosar`
    pool_keys: frozenset[str] = frozenset()  # the static keys that the key service makes

    @property
    def has_key_service(self) -> bool:
        return bool(self.session_messages or self.pool_keys)

    @property
    def loadable(self) -> list[str]:
        """The ECUs whose SHEs the key service looks after."""
        return [node for node, she in self.shes.items() if she.slots and self.has_key_service]

    def pool_key_users(self, bus: str) -> set[str]:
        """The secoc nodes that need one there. They share the bus's time, which keeps them within reach."""
        on_it = self.buses[bus]
        messages = (message for message in on_it.secured if message.key in self.pool_keys)
        users = {node for m in messages for node in (*m.receivers, *(() if m.forwarded else m.senders))}
        if on_it.sync and on_it.sync.master and on_it.sync.key in self.pool_keys:
            users.add(on_it.sync.master)
        return users - self.shes.keys()

    def chooses_mac_of(self, message: Secured) -> bool:
        """Whether no maker's file and no imported key has a say in it."""
        return message.has_session_key or (message.key in self.pool_keys and not message.definition.is_marked)

    def under_key(self, name: str) -> list[Secured]:
        """The messages that stop without it. For a sync's key, those are all that follow the sync."""
        synced = {bus.name for bus in self.buses.values() if bus.sync and bus.sync.key == name}
        return [m for m in self.secured if m.key == name or (m.bus in synced and m.scheme == MULTIPLE)]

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
                self.pool_keys,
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

    def sender_of(self, message: Message) -> str | None:
        """The first of its senders that the vehicle has."""
        return next(filter(self.fitted, message.senders), message.sender)

    def role(self, node: str) -> Role:
        if name := spelled(node, self.roles):
            return self.roles[name]
        if name := spelled(node, self.legacy_nodes):
            raise InputError(
                f'{name} has stack = "legacy" in {self.path}, so it runs no secoc and has no keys; '
                "to play it, open the plain bus with python-can"
            )
        hint = suggest(node, self.roles) or "; name senders and receivers there"
        raise InputError(f"{self.path} has no node {node!r}{hint}")

    def resolve(self, file: str) -> Path:
        return beside(self.path, file)

    def with_bus(self, bus: Bus) -> Vehicle:
        return replace(self, buses={**self.buses, bus.name: bus})


def beside(path: Path, file: str) -> Path:
    return path.parent / file.strip().replace("\\", "/")
