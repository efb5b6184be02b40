"""What a DBC or ARXML file says, whichever it came from."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dbc.config.schema import E2eTable
from dbc.container import Container
from dbc.errors import InputError, readable, suggest
from dbc.frames import EXTENDED, ID_MASK

if TYPE_CHECKING:
    from cantools.database import can as cantools

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def words_of(name: str) -> list[str]:
    """In lower case, from a name in snake case or camel case."""
    return [word.lower() for word in _WORD.findall(name)]


class Repair(NamedTuple):
    file: str
    line: int
    kind: str
    text: str

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def __str__(self) -> str:
        return f"{self.where}: {self.text}"


@dataclass(slots=True)
class Signal:
    name: str
    start: int
    length: int
    big_endian: bool
    signed: bool = False
    scale: float = 1
    offset: float = 0
    minimum: float | None = None
    maximum: float | None = None
    unit: str = ""
    receivers: tuple[str, ...] = ()
    floating: bool = False
    choices: dict[int, str] | None = None
    is_selector: bool = False
    selector: str | None = None
    selected_by: list[int] | None = None
    comment: str = ""
    start_value: float = 0  # raw

    @property
    def byte_span(self) -> range:
        first = self.start ^ 7 if self.big_endian else self.start
        return range(first // 8, (first + self.length - 1) // 8 + 1)

    def to_cantools(self) -> cantools.Signal:
        from cantools.database import Signal
        from cantools.database.conversion import BaseConversion
        from cantools.database.namedsignalvalue import NamedSignalValue

        choices: Any = self.choices and {
            n: NamedSignalValue(n, readable(text)) for n, text in self.choices.items()
        }
        return Signal(
            self.name,
            self.start,
            self.length,
            "big_endian" if self.big_endian else "little_endian",
            self.signed,
            conversion=BaseConversion.factory(self.scale, self.offset, choices or None, self.floating),
            minimum=self.minimum,
            maximum=self.maximum,
            unit=readable(self.unit) or None,
            receivers=list(self.receivers),
            is_multiplexer=self.is_selector,
            multiplexer_ids=self.selected_by,
            multiplexer_signal=self.selector,
        )


class Annotation(NamedTuple):
    """A statement that secoc only carries into an export, cut at the names that may be spelled anew there."""

    head: str
    tail: str
    attribute: str = ""
    node: str = ""
    signals: tuple[Signal, ...] = ()


@dataclass(eq=False)
class Definition:
    """One message. `security` holds what the file says of it, under vehicle.toml's keys."""

    name: str
    id: int
    length: int
    line: int = 0
    fd: bool = False  # the file says so, or its length does
    marked_fd: bool = False  # the file says so
    brs: bool = True  # as an FD frame, it switches to the data bit rate
    j1939: bool = False
    marked_j1939: bool = False  # by its own frame format
    service: str = ""  # diagnostics, network management or XCP, where the file marks it as one
    senders: tuple[str, ...] = ()
    receivers: tuple[str, ...] = ()
    cycle_ms: float | None = None
    comment: str = ""
    signals: dict[str, Signal] = field(default_factory=dict)
    security: dict[str, Any] = field(default_factory=dict)
    annotations: list[Annotation] = field(default_factory=list)
    container: Container | None = None
    varies: bool = False  # it is a container that is as long as what it holds each time
    within: str = ""  # the container that holds it
    alias: str = ""  # there, the name of its payload's PDU
    e2e: E2eTable | None = None
    unsupported: str = ""  # what the file says of its security, and secoc cannot do

    @property
    def is_marked(self) -> bool:
        """Whether its file secures it."""
        return bool(self.security.get("secured") or self.unsupported)

    @cached_property
    def codec(self) -> cantools.Message:
        """Made on first use, so that a gateway, which reads no signal, never loads cantools."""
        from cantools.database import Message

        signals = [s.to_cantools() for s in self.signals.values() if s.byte_span.stop <= self.length]
        extended = bool(self.id & EXTENDED)
        return Message(
            self.id & ID_MASK, self.name, self.length, signals, is_extended_frame=extended, strict=False
        )

    def decode(self, data: bytes) -> dict[str, Any]:
        """Empty if the bytes make no sense to the DBC, as under an undefined multiplexer value."""
        try:
            return dict(self.codec.decode_simple(data, allow_truncated=True))
        except Exception:  # cantools and bitstruct raise many kinds on a loose DBC
            return {}

    def encode(self, values: Mapping[str, Any]) -> bytes:
        """Signals left out are sent as raw 0."""
        if unknown := values.keys() - self.signals.keys():
            name = next(iter(unknown))
            raise InputError(f"{self.name} has no signal {name!r}{suggest(name, self.signals)}")
        try:
            raw = {signal.name: 0 for signal in self.codec.signals} | {
                name: self._raw(name, value) for name, value in values.items()
            }
            for name in values:
                self._check_selected(self.signals[name], raw)
            return self.codec.encode(raw, scaling=False, strict=False)
        except Exception as error:
            raise InputError(f"cannot encode {self.name}: {error}") from None

    def _check_selected(self, wanted: Signal, raw: Mapping[str, Any]) -> None:
        signal = wanted
        for _ in self.signals:  # a loose DBC may have selectors that select each other
            if not (signal.selected_by and (selector := self.signals.get(signal.selector or ""))):
                return
            if (value := raw.get(selector.name)) not in signal.selected_by:
                right = " or ".join(map(str, signal.selected_by[:5]))
                raise ValueError(f"{selector.name}={value} does not carry {wanted.name}; that takes {right}")
            signal = selector

    def _raw(self, name: str, value: Any) -> Any:
        signal = self.signals[name]
        if signal.byte_span.stop > self.length:
            raise ValueError(f"{name} lies beyond the message's {self.length} bytes; correct the DBC")
        if not isinstance(value, int | float):
            labels = {readable(text): number for number, text in (signal.choices or {}).items()}
            if str(value) not in labels:
                raise ValueError(f"{name} has no value {value!r}{suggest(str(value), labels)}")
            return labels[str(value)]
        raw = (value - signal.offset) / signal.scale if (signal.scale, signal.offset) != (1, 0) else value
        if signal.floating:
            return raw
        # The DBC's own [min|max] is too often wrong to enforce; the bits are not.
        lowest = -(1 << (signal.length - 1)) if signal.signed else 0
        if not lowest <= round(raw) < lowest + (1 << signal.length):
            raise ValueError(
                f"{name}={value} does not fit its {signal.length} bits; check its scale and unit"
            )
        return round(raw)


@dataclass(frozen=True)
class Database:
    path: Path
    messages: dict[str, Definition]
    nodes: tuple[str, ...]
    repairs: tuple[Repair, ...]
    bitrate: int | None = None
    data_bitrate: int | None = None
    marked_fd: bool = False
    addresses: Mapping[str, int] = field(default_factory=dict)  # J1939, by node
    annotations: tuple[Annotation, ...] = ()
    sync: Mapping[str, Any] = field(default_factory=dict)  # under the keys of a bus's `sync` table
    reserved_ids: frozenset[int] = frozenset()  # for network management
    other_files: tuple[Path, ...] = ()
    unread: tuple[Repair, ...] = ()  # what bears on security, and belongs to none of its messages

    @cached_property
    def j1939(self) -> bool:
        return any(message.j1939 for message in self.messages.values())


class Location(NamedTuple):
    path: Path
    cluster: str | None = None  # in an ARXML file
    encoding: str | None = None  # of a DBC
    others: tuple[Path, ...] = ()  # the further files of an ARXML model
    as_before_format_3: bool = False
