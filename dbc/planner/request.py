"""What `plan` is asked for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from dbc.database import Database, Definition, Location
from dbc.errors import InputError, suggest
from dbc.planner.observed import Observed
from dbc.planner.toml_text import Hex


@dataclass(frozen=True)
class PlanRequest:
    """An option that is None was not given."""

    path: Path
    databases: Mapping[str, Database]
    channels: Mapping[str, str]
    observed: Mapping[str, Observed] = field(default_factory=dict)
    locations: Mapping[str, Location] = field(default_factory=dict)
    static: bool = False
    fd: bool = False
    bitrate: int | None = None
    data_bitrate: int | None = None
    interface: str | None = None
    max_load_percent: float | None = None
    min_mac_bits: int | None = None
    id_ranges: Sequence[tuple[int, int]] = ()
    secure: Sequence[str] = ()
    leave_out: Sequence[str] = ()
    stacks: Sequence[tuple[str, str]] = ()  # a pattern and a stack; the last that matches a node counts
    used_data_ids: frozenset[int] = frozenset()  # which name keys in the folder's stores

    def __post_init__(self) -> None:
        names = [name for definition in self.definitions for name in _names_of(definition)]
        for pattern in _split((*self.secure, *self.leave_out)):
            if not any(fnmatchcase(name.lower(), pattern.lower()) for name in names):
                raise InputError(f"{pattern!r} matches no message and no sender{suggest(pattern, names)}")

    @cached_property
    def stack_of(self) -> dict[str, str]:
        """For each node that a pattern matches."""
        nodes = sorted({node for database in self.databases.values() for node in database.nodes})
        stacks: dict[str, str] = {}
        for patterns, stack in self.stacks:
            for pattern in _split([patterns]):
                if not (matched := [node for node in nodes if _matches([node], [pattern])]):
                    raise InputError(f"{pattern!r} matches no node{suggest(pattern, nodes)}")
                stacks |= dict.fromkeys(matched, stack)
        return stacks

    def legacy_among(self, nodes: Iterable[str]) -> list[str]:
        return [node for node in nodes if self.stack_of.get(node) == "legacy"]

    def has_autosar_end(self, definition: Definition) -> bool:
        return any(
            self.stack_of.get(node) == "autosar" for node in (*definition.senders, *definition.receivers)
        )

    @property
    def definitions(self) -> list[Definition]:
        return [each for database in self.databases.values() for each in database.messages.values()]

    @property
    def bus_keys(self) -> dict[str, Any]:
        """The options that each bus takes as they are."""
        keys = {
            "interface": self.interface,
            "bitrate": self.bitrate,
            "max_load_percent": self.max_load_percent,
            "min_mac_bits": self.min_mac_bits,
            "id_ranges": [list(map(Hex, each)) for each in self.id_ranges] or None,
        }
        return {key: value for key, value in keys.items() if value is not None}

    def asks_for(self, definition: Definition) -> bool:
        return _matches(_names_of(definition), self.secure)

    def names(self, definition: Definition) -> bool:
        """Whether it asks for the message itself, and not only for its sender."""
        return _matches([definition.name], self.secure)

    def leaves_out(self, definition: Definition) -> bool:
        return _matches(_names_of(definition), self.leave_out)


def _names_of(definition: Definition) -> tuple[str, ...]:
    return definition.name, *definition.senders[:1]


def _split(patterns: Iterable[str]) -> list[str]:
    return [part.strip() for each in patterns for part in each.split(",")]


def _matches(names: Sequence[str], patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in _split(patterns) for name in names)
