"""What a gateway carries between its buses: whole messages, single signals, and diagnostics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dbc.conversion import Span
from dbc.database import Signal
from dbc.message import Message

USUAL_TIMEOUT_MS = 1000  # of a signal whose message has neither a cycle time nor a `timeout_ms`


class SignalSource(NamedTuple):
    """A signal that the gateway reads."""

    message: Message
    signal: Signal

    @property
    def label(self) -> str:
        return f"{self.message.label}.{self.signal.name}"

    @property
    def timeout_s(self) -> float:
        """A multiplexed signal has to wait for its turn."""
        signals = self.message.definition.signals.values()
        turns = {n for each in signals if self.signal.selected_by for n in each.selected_by or ()}
        return (self.message.timeout_ms or USUAL_TIMEOUT_MS) / 1000 * max(len(turns), 1)


class MappedSignal(NamedTuple):
    far: Signal
    source: SignalSource
    labels: Mapping[int, float]  # the far raw value for each near one that has a label
    span: Span  # any other physical value is none
    substitute: float | None  # raw


class SignalMap(NamedTuple):
    """How a `map` route builds its message."""

    message: Message
    signals: tuple[MappedSignal, ...]
    constants: Mapping[str, float]  # raw, for all its other signals
    on_change: bool
    contradictions: tuple[str, ...]  # with any of these it sends nothing

    @property
    def sources(self) -> list[Message]:
        return list(dict.fromkeys(each.source.message for each in self.signals))


class UdsIds(NamedTuple):
    request: int
    answer: int


class Condition(NamedTuple):
    source: SignalSource
    raw: Span
    text: str  # as the file has it


class TesterRole(NamedTuple):
    """A list of identifiers or routines narrows the services that name one."""

    services: frozenset[int]
    identifiers: frozenset[int] | None
    routines: frozenset[int] | None
    only_while: tuple[Condition, ...]


class Diagnosis(NamedTuple):
    """What a `diagnose` route guards."""

    ecus: Mapping[str, UdsIds]
    functional_ids: Mapping[int, tuple[str, ...]]  # each with the ECUs that answer it
    login_ids: UdsIds | None  # the gateway's own
    roles: Mapping[str, TesterRole]

    @property
    def conditions(self) -> list[Condition]:
        return [condition for role in self.roles.values() for condition in role.only_while]


@dataclass(frozen=True)
class Route:
    source: str
    target: str
    action: str
    pairs: tuple[tuple[Message, Message], ...]
    pattern: tuple[int, int] | None = None  # id and mask, the extended flag in both
    max_rate_hz: float | None = None
    where: str = ""
    time_ids: tuple[tuple[int, int], ...] = ()  # the near and far ids of time frames that it relays
    # The far messages that it does not carry, each with the signals that would be misread
    misread: Mapping[Message, list[str]] = field(default_factory=dict, compare=False)
    accepts_weak_source: bool = False
    mapping: SignalMap | None = None
    diagnosis: Diagnosis | None = None

    @property
    def flows(self) -> list[tuple[Message, Message]]:
        """Each near message with the far one that it feeds, whole or by its signals."""
        if self.mapping:
            return [(near, self.mapping.message) for near in self.mapping.sources]
        return list(self.pairs)

    @property
    def far_messages(self) -> list[Message]:
        return [self.mapping.message] if self.mapping else [far for _, far in self.pairs]
