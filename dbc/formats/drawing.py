"""Every frame of a secured bus as it is sent, for the exports."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from dbc.database import Definition, Signal
from dbc.frames import padded
from dbc.message import MULTIPLE, Message, Secured
from dbc.model import SERVICE, Bus, Vehicle


class Drawn(NamedTuple):
    frame: Definition
    message: Message | None = None  # whose payload it carries
    serves: Secured | None = None  # whose trailer or flow control it is


def frames_of(vehicle: Vehicle, bus: Bus) -> list[Drawn]:
    """A companion takes the place of a DBC's own drawing of it."""
    framed = [message for message in bus.messages.values() if not message.within]
    plain = (
        Drawn(_as_sent(message, message.id, message.length, message.definition.signals), message)
        for message in framed
        if not isinstance(message, Secured)
    )
    secured = (
        each for message in framed if isinstance(message, Secured) for each in _secured_frames(message)
    )
    every = (*plain, *secured, *map(Drawn, _own_frames(vehicle, bus)))
    return list({each.frame.id: each for each in every}.values())


def payload_of(message: Message) -> Definition:
    """Without any header or trailer."""
    start, length = 0, message.length
    if isinstance(message, Secured):
        start, length = message.layout.header_bytes * (message.carrier == "inline"), message.layout.length
    signals = {
        name: replace(signal, start=signal.start - 8 * start)
        for name, signal in message.definition.signals.items()
        if start <= signal.byte_span.start and signal.byte_span.stop <= start + length
    }
    return replace(_as_sent(message, message.id, length, signals), length=length)


def _own_frames(vehicle: Vehicle, bus: Bus) -> Iterator[Definition]:
    if (sync := bus.sync) and not any(message.id == sync.id for message in bus.messages.values()):
        fields = _fields(0, Trip=sync.trip_bits, Reset=sync.reset_bits, Authenticator=sync.mac_bits)
        frame = Definition("SecOC_Sync", sync.id, padded(sync.length), fd=sync.length > 8, signals=fields)
        users = {node for m in bus.secured if m.scheme == MULTIPLE for node in (*m.senders, *m.receivers)}
        frame.senders, frame.cycle_ms = (sync.master,) if sync.master else (), sync.period_ms
        frame.receivers = tuple(sorted(users - {sync.master}))
        for signal in fields.values():
            signal.receivers = frame.receivers
        yield frame
    service = (vehicle.key_service.node or "",)
    for (home, speaker), can_id in bus.time_ids.items():
        senders = service if speaker == SERVICE else (speaker,)
        yield Definition(
            f"SecOC_Time_{home}_{speaker}", can_id, 8, senders=senders, signals=_fields(0, Kind=4, Body=60)
        )
    if bus.key_sync_id is not None and not bus.time_ids:
        fields = _fields(0, Generation=4, Period=12, Authenticator=48)
        cycle_ms = vehicle.key_service.sync_period_ms
        yield Definition(
            "SecOC_KeySync", bus.key_sync_id, 8, senders=service, signals=fields, cycle_ms=cycle_ms
        )
    for node, (up, down) in bus.key_ids.items():
        for name, can_id, senders in ((f"KeysFrom_{node}", up, (node,)), (f"KeysTo_{node}", down, service)):
            yield Definition(
                f"SecOC_{name}", can_id, 64 if bus.fd else 8, fd=bus.fd, senders=senders, comment="ISO-TP"
            )


def _secured_frames(message: Secured) -> Iterator[Drawn]:
    layout, name = message.layout, message.name
    widths = {f"{name}_Freshness": layout.freshness_bits, f"{name}_Authenticator": layout.mac_bits}
    widths[f"{name}_MsgLink"] = layout.link_bits
    signals: dict[str, Signal] = {}
    if message.carrier != "isotp" and not layout.algorithm.encrypts:
        shift = 0 if message.carrier == "inline" else 8 * layout.header_bytes
        fitting = (s for s in message.definition.signals.values() if s.byte_span.stop <= message.length)
        signals = {signal.name: replace(signal, start=signal.start + shift) for signal in fitting}
    start = layout.header_bytes + layout.length
    drawn = any(signal.byte_span.stop > start for signal in signals.values())
    if message.carrier in ("inline", "append") and not (layout.dynamic or drawn):
        signals |= _fields(8 * start, **widths)
    if layout.header_bytes and message.carrier in ("append", "companion"):
        signals |= _fields(0, **{f"{name}_Length": 8 * layout.header_bytes})
    length = {"inline": message.length, "j1939": layout.pdu_bytes}.get(
        message.carrier, message.frames()[0][1]
    )
    frame = _as_sent(message, message.id, length, signals)
    frame.fd = bool(message.frames()[0][2])
    frame.comment = f"{frame.comment} Secured: {layout.algorithm}, {message.carrier}.".strip()
    yield Drawn(frame, message)
    if message.companion_id is not None:
        trailer = _as_sent(message, message.companion_id, layout.trailer_bytes, _fields(0, **widths))
        trailer = replace(trailer, name=f"{name}_Trailer", annotations=[], comment=f"The trailer of {name}.")
        yield Drawn(trailer, serves=message)
    if message.flow_control_id is not None:
        control = Definition(f"{name}_FlowControl", message.flow_control_id, 8, fd=message.bus_is_fd)
        yield Drawn(
            replace(control, senders=message.receivers[:1], receivers=message.senders), serves=message
        )


def _as_sent(message: Message, can_id: int, length: int, signals: dict[str, Signal]) -> Definition:
    """A signal keeps its own receivers, unless the vehicle's file has named others for the message."""
    as_drawn = set(message.receivers) == set(message.definition.receivers) - {message.sender}
    kept = message.definition.signals if as_drawn else {}
    signals = {n: s if n in kept else replace(s, receivers=message.receivers) for n, s in signals.items()}
    return replace(
        message.definition,
        id=can_id,
        length=length if message.by_transport else padded(length),
        fd=message.fd or (length > 8 and not message.by_transport),
        brs=message.brs,
        senders=message.senders,
        receivers=message.receivers,
        cycle_ms=message.cycle_ms,
        signals=signals,
        security={},
    )


def _fields(position: int, /, **widths: int) -> dict[str, Signal]:
    """Big-endian fields end to end. Most tools stop at 64 bits, so a longer one is split."""
    signals = {}
    for name, bits in widths.items():
        for part, done in enumerate(range(0, bits, 64)):
            label = f"{name}{part + 1}" if part else name
            signals[label] = Signal(label, (position + done) ^ 7, min(64, bits - done), big_endian=True)
        position += bits
    return signals
