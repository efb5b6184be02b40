"""The latest values of the signals that the gateway reads, and the messages that it builds from them."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from dbc.conversion import Bitfield, is_enumeration, physical, raw_span
from dbc.message import Message
from dbc.routes import MappedSignal, SignalMap, SignalSource
from secoc.core.e2e import E2eReceiver
from secoc.core.timers import Timers

Send = Callable[[bytes, float], bool]  # a payload, and the time; has it left?


class Gauge:
    """One signal's raw value, for as long as it is fresh."""

    def __init__(self, source: SignalSource) -> None:
        self.message, self._timeout_s = source.message, source.timeout_s
        self._field, self._selectors = Bitfield(source.signal), _selectors_of(source)
        self._end = max(self._field.end, *(field.end for field, _ in self._selectors), 0)
        self._raw = 0.0
        self.fresh_until = -math.inf

    def take(self, data: bytes, arrived: float) -> None:
        if len(data) >= self._end:
            for field, values in self._selectors:
                if field.read(data) not in values:
                    return
            self._raw, self.fresh_until = self._field.read(data), arrived + self._timeout_s

    def at(self, now: float) -> float | None:
        return self._raw if now < self.fresh_until else None


def _selectors_of(source: SignalSource) -> list[tuple[Bitfield, list[int]]]:
    selectors, signal, signals = [], source.signal, source.message.definition.signals
    for _ in signals:  # a loose DBC may have selectors that select each other
        if not (signal.selected_by and (selector := signals.get(signal.selector or ""))):
            break
        selectors.append((Bitfield(selector), signal.selected_by))
        signal = selector
    return selectors


class Feed:
    """It gives one message's frames to its gauges, if they pass E2E."""

    def __init__(self, message: Message, gauges: list[Gauge]) -> None:
        self._gauges, self._header_bytes = gauges, message.payload_bytes.start
        self._e2e = E2eReceiver(message) if message.e2e else None

    @staticmethod
    def for_each_message(gauges: Iterable[Gauge]) -> dict[Message, Feed]:
        grouped = defaultdict(list)
        for gauge in gauges:
            grouped[gauge.message].append(gauge)
        return {message: Feed(message, own) for message, own in grouped.items()}

    def take(self, data: bytes, arrived: float, *, is_bare: bool) -> bool:
        """`data` is the bare payload, or else as programs see it."""
        if is_bare and self._header_bytes:
            data = bytes(self._header_bytes) + data
        if self._e2e and not self._e2e.accepts(data[self._header_bytes :]):
            return False
        for gauge in self._gauges:
            gauge.take(data, arrived)
        return True


class _Converter:
    def __init__(self, mapped: MappedSignal) -> None:
        near, far = mapped.source.signal, mapped.far
        self.gauge, self.field, self.substitute = Gauge(mapped.source), Bitfield(far), mapped.substitute
        self._near, self._far, self._labels, self._room = near, far, mapped.labels, raw_span(far)
        slack = 1e-9 if far.floating else abs(far.scale) / 2
        self._low, self._high = mapped.span.low - slack, mapped.span.high + slack
        self._is_a_table = is_enumeration(near) and is_enumeration(far) and _differ(mapped.labels)
        # A number must not turn into a label, unless labels are all that the far signal has.
        self._taboo = () if is_enumeration(far) and not near.choices else far.choices or ()

    def at(self, now: float) -> float | None:
        """None if it is stale, or means nothing on the far side. It is never cut to fit."""
        if (raw := self.gauge.at(now)) is None:
            return None
        if raw in self._labels:
            return self._labels[int(raw)]
        if self._is_a_table:
            return None
        value, far = physical(self._near, raw), self._far
        if not (self._low <= value <= self._high and far.scale):
            return None
        raw = (value - far.offset) / far.scale
        raw = raw if far.floating else round(raw)
        return raw if self._room.holds(raw) and raw not in self._taboo else None


def _differ(labels: Mapping[int, float]) -> bool:
    """Whether two tables number their labels differently, so that a bare number means nothing."""
    return any(near != far for near, far in labels.items())


class Mapper:
    """It builds one far message, once it is connected."""

    def __init__(self, mapping: SignalMap, timers: Timers) -> None:
        self.mapping, far = mapping, mapping.message
        self._converters = list(map(_Converter, mapping.signals))
        self.feeds = Feed.for_each_message(converter.gauge for converter in self._converters)
        self._blank = _with_constants(mapping)
        self._longest_timeout_s = max(each.source.timeout_s for each in mapping.signals)
        self._period_s = (far.cycle_ms or math.inf) / 1000
        self._clock, self._cycle, self._expiry = (
            timers.clock,
            timers.timer(self._tick),
            timers.timer(self._review),
        )
        self._first_heard_at = self._next_at = math.inf
        self._sent: bytes | None = None
        self._send: Send = lambda data, now: False
        self._dropped: Counter[str] = Counter()

    def is_for(self, mapping: SignalMap) -> bool:
        return (self.mapping, _timing_of(self.mapping)) == (mapping, _timing_of(mapping))

    def connect(self, send: Send, dropped: Counter[str]) -> None:
        self._send, self._dropped = send, dropped

    def stop(self) -> None:
        """Until it is connected, and takes a frame again."""
        self._send, self._first_heard_at = lambda data, now: False, math.inf
        self._cycle.cancel()
        self._expiry.cancel()

    def take(
        self, message: Message, is_bare: bool, can_id: int, data: bytes, flags: int, arrived: float
    ) -> None:
        if not self.feeds[message].take(data, arrived, is_bare=is_bare):
            self._dropped["e2e"] += 1
            return
        if self._first_heard_at == math.inf:
            self._first_heard_at = self._next_at = arrived
            self._tick(self._clock())
        if self.mapping.on_change:
            self._review(self._clock())

    def _tick(self, now: float) -> None:
        """Missed slots are skipped."""
        if self._period_s < math.inf:
            self._next_at += self._period_s * (
                math.floor(max(now - self._next_at, 0) / self._period_s + 1e-6) + 1
            )
            self._cycle.set(self._next_at)
            self._offer(self._built(now), now)

    def _review(self, now: float) -> None:
        """Sends it if it has changed, by a new value or because one has gone stale."""
        if (data := self._built(now)) != self._sent:
            self._offer(data, now)
        ends = (converter.gauge.fresh_until for converter in self._converters)
        later = (end for end in (*ends, self._first_heard_at + self._longest_timeout_s) if end > now)
        self._expiry.set(min(later, default=math.inf))

    def _built(self, now: float) -> bytes | None:
        data = bytearray(self._blank)
        for converter in self._converters:
            if (raw := converter.at(now)) is None:
                may_still_come = converter.gauge.fresh_until == -math.inf and (
                    now < self._first_heard_at + self._longest_timeout_s
                )
                if may_still_come or (raw := converter.substitute) is None:
                    return None
            converter.field.write(data, raw)
        return bytes(data)

    def _offer(self, data: bytes | None, now: float) -> None:
        if data is None:
            self._dropped["no_value"] += 1
        has_left = data is not None and self._send(data, now)
        self._sent = data if has_left else None


def _timing_of(mapping: SignalMap) -> object:
    return mapping.message.cycle_ms, [each.source.timeout_s for each in mapping.signals]


def _with_constants(mapping: SignalMap) -> bytes:
    far = mapping.message
    data, constants = bytearray(far.length), mapping.constants
    for signal in (far.definition.signals[name] for name in constants):
        is_selected = not signal.selected_by or constants.get(signal.selector or "") in signal.selected_by
        if is_selected and signal.byte_span.stop <= far.payload_bytes.stop:
            Bitfield(signal).write(data, constants[signal.name])
    return bytes(data)
