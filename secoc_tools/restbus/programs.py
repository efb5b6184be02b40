"""One message of a bench: its signals' values, and its cycle."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import cycle
from typing import Any

from dbc.database import Signal
from dbc.errors import InputError
from dbc.message import Message, Secured
from secoc.core.freshness import SendError
from secoc.core.station import Station

_LONGEST_LAG_S = 0.1  # it makes up for slots that it has missed by less


class Program:
    """A multiplexed message takes its selector's values in turn, until one is set."""

    def __init__(self, station: Station, message: Message) -> None:
        self.station, self.message, self.is_running = station, message, True
        self.values: dict[str, Any] = {}
        self._payloads: Iterator[bytes] = cycle(self.payloads({}))
        self._timer, self._due = station.timers.timer(self._fire), 0.0

    def start(self, first_at: float) -> None:
        if self.message.cycle_ms:
            self._due = first_at
            self._timer.set(first_at)

    def set(self, values: Mapping[str, Any]) -> None:
        """A message with no cycle time is sent once."""
        self._payloads = cycle(self.payloads(values))
        self.values |= values
        if not self.message.cycle_ms:
            self.send()

    def payloads(self, values: Mapping[str, Any]) -> list[bytes]:
        """Raises InputError if a value does not fit."""
        signals, given = self.message.definition.signals, {**self.values, **values}
        for name in values:
            selector = signals[name].selector if name in signals and signals[name].selected_by else None
            self.message.encode(
                {name: values[name]} | ({selector: _choices(signals[name])[0]} if selector else {})
            )
        selector = next((s.name for s in signals.values() if s.is_selector and not s.selected_by), None)
        choices = sorted({value for s in signals.values() if s.selector == selector for value in _choices(s)})
        turns = [{selector: value} for value in choices] if selector and selector not in given else []
        return [self._encode(given | turn) for turn in turns or [{}]]

    def send(self) -> None:
        station, message, now = self.station, self.message, self.station.timers.clock()
        data = station.with_e2e(message, next(self._payloads))
        if message.within:
            station.containers.send(message, data, now)
        elif isinstance(message, Secured):
            station.senders[message].send(message.id, data, message.flags, now)
        else:
            station.ports[message.bus].transmit(
                message.id, data.ljust(message.frames()[0][1], b"\0"), message.flags
            )

    def _encode(self, given: Mapping[str, Any]) -> bytes:
        message = self.message
        usable = (
            s for s in message.definition.signals.values() if s.byte_span.stop <= message.payload_bytes.stop
        )
        values = {}
        for signal in usable:
            is_selected = not signal.selected_by or given.get(signal.selector or "") in signal.selected_by
            if is_selected and signal.name not in message.overwritten_signals:
                if signal.name in given:
                    values[signal.name] = given[signal.name]
                elif signal.start_value and _fits(signal):
                    values[signal.name] = signal.start_value * signal.scale + signal.offset
        try:
            return message.encode(values)
        except InputError:
            if self.values or given.keys() - {
                s.name for s in message.definition.signals.values() if s.is_selector
            }:
                raise
            return bytes(message.length)  # a loose DBC, of which nothing has been asked

    def _fire(self, now: float) -> None:
        assert self.message.cycle_ms
        period_s = self.message.cycle_ms / 1000
        missed = math.floor((now - self._due) / period_s) if now > self._due + _LONGEST_LAG_S else 0
        self._due += (missed + 1) * period_s
        self._timer.set(self._due)
        if self.is_running:
            with suppress(SendError):  # reported and counted where it arose
                self.send()


def _choices(signal: Signal) -> list[int]:
    return signal.selected_by or []


def _fits(signal: Signal) -> bool:
    lowest = -(1 << (signal.length - 1)) if signal.signed else 0
    return bool(signal.scale) and (
        signal.floating or lowest <= signal.start_value < lowest + (1 << signal.length)
    )
