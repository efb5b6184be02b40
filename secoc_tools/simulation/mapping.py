"""Payloads for the sources of `map` routes, and a check of what the gateway builds from them.

It decodes with cantools, so that it shares no arithmetic with the gateway.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from random import Random

from dbc.conversion import Bitfield, physical, raw_span, span_of
from dbc.message import Message, Secured
from dbc.routes import MappedSignal, Route
from secoc.core.e2e import E2eSender

_REMEMBERED_FRAMES = 256
_HELD_S = 1.1  # a gateway that waits for its time or keys may hold what it has built


class MapChecker:
    def __init__(self, routes: Sequence[Route], random: Random) -> None:
        self._random = random
        self.maps = {route.mapping.message: route.mapping for route in routes if route.mapping}
        self.sources = {near for mapping in self.maps.values() for near in mapping.sources}
        self._e2e = {near: E2eSender(near) for near in self.sources if near.e2e}
        self._verified: dict[Message, deque[tuple[float, bytes]]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_FRAMES)
        )

    def next_payload(self, message: Message) -> bytes:
        """With a value of its own range in each signal."""
        data = bytearray(message.length)
        signals = (each for each in message.definition.signals.values() if each.byte_span.stop <= len(data))
        for signal in sorted(signals, key=lambda signal: signal.is_selector):
            raw = (self._random.uniform(*span_of(signal)) - signal.offset) / (signal.scale or 1)
            Bitfield(signal).write(data, raw if signal.floating else round(min(raw, raw_span(signal).high)))
        whole = self._e2e[message].protect(bytes(data)) if message.e2e else bytes(data)
        return whole[message.payload_bytes.start : message.payload_bytes.stop]

    def note_verified(self, message: Message, payload: bytes, now: float) -> None:
        """By the gateway."""
        self._verified[message].append((now, payload))

    def faults(self, far: Message, payload: bytes, now: float) -> Iterator[str]:
        """Anyone can send a plain source, so only values of secured ones are checked."""
        built = _raw_values(far, payload)
        for mapped in self.maps[far].signals:
            near, raw = mapped.source.message, built[mapped.far.name]
            if isinstance(near, Secured) and not near.observe and raw != mapped.substitute:
                since = now - mapped.source.timeout_s - _HELD_S
                recent = (
                    _raw_values(near, each) for at, each in reversed(self._verified[near]) if at >= since
                )
                if not any(_means(mapped, each.get(mapped.source.signal.name), raw) for each in recent):
                    yield f"{far.name}.{mapped.far.name} was sent as {raw}, which no fresh source has said"


def _raw_values(message: Message, payload: bytes) -> dict[str, float]:
    data = (bytes(message.payload_bytes.start) + payload).ljust(message.length, b"\0")
    try:
        decoded = message.definition.codec.decode_simple(data, False, False, allow_truncated=True)
    except Exception:  # an undefined multiplexer value
        return {}
    return {name: raw for name, raw in decoded.items() if isinstance(raw, int | float)}


def _means(mapped: MappedSignal, near_raw: float | None, far_raw: float) -> bool:
    if near_raw is None or near_raw in mapped.labels:
        return near_raw is not None and mapped.labels[int(near_raw)] == far_raw
    said, sent = physical(mapped.source.signal, near_raw), physical(mapped.far, far_raw)
    return abs(said - sent) <= (1e-3 * abs(said) if mapped.far.floating else 0.5001 * abs(mapped.far.scale))
