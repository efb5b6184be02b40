"""The last step of a hop: fit a frame or a payload to the far bus, and send it."""

from dbc.frames import J1939_DESTINATION, padded
from dbc.model import Bus
from gateway.routing.table import Hop
from gateway.routing.tally import Emit, Tally
from secoc.core.port import Port
from secoc.core.station import Station


def emitter(hop: Hop, station: Station) -> Emit:
    """Give data the id, length and frame format that the far DBC has for it, and send it."""
    port, far = station.ports[hop.route.target], hop.far
    send: Emit = (
        _into(station.port_of(far), far.length)
        if far and far.within
        else relay_on(port, far.flags if far else 0)
    )
    if hop.route.pattern:
        return _under_own_name(hop, port.bus, send)
    if hop.secures:
        sender = station.senders[hop.secures]
        send = sender.resign if hop.resigns and not hop.pad_to else sender.send
    if hop.pad_to or hop.lengths:
        send = _resized(hop, send)
    send = _under_own_name(hop, port.bus, send)
    far_id, kept_bits, far_flags = hop.far_id, hop.kept_bits, far.flags if far else 0
    if hop.keeps_flags:
        return lambda can_id, data, flags, now: send(far_id | (can_id & kept_bits), data, flags, now)
    return lambda can_id, data, flags, now: send(far_id | (can_id & kept_bits), data, far_flags, now)


def _under_own_name(hop: Hop, bus: Bus, send: Emit) -> Emit:
    """A J1939 frame keeps its priority and destination, which must not make it another message."""

    def checked(can_id: int, data: bytes, flags: int, now: float) -> str | None:
        message = bus.message_at(can_id)
        if hop.far:
            foreign = message not in (None, hop.far)
        else:
            foreign = bus.security_use(can_id) is not None or message in hop.taken
        return "other_message" if foreign else send(can_id, data, flags, now)

    return checked if hop.could_be_misread_on(bus) else send


def _into(port: Port, length: int) -> Emit:
    """A PDU in a container has none of the padding that it had in a frame."""

    def pack(can_id: int, data: bytes, flags: int, now: float) -> str | None:
        return port.transmit(can_id, data[:length] if len(data) == padded(length) else data, flags)

    return pack


def relay_on(port: Port, far_flags: int) -> Emit:
    fd = port.bus.fd

    def relay(can_id: int, data: bytes, flags: int, now: float) -> str | None:
        if len(data) > 8:
            if not fd:
                return "unfit"
            data, flags = data.ljust(padded(len(data)), b"\0"), flags or far_flags or port.fd_flags
        return port.transmit(can_id, data, (flags or far_flags) if fd else 0)

    return relay


def _resized(hop: Hop, send: Emit) -> Emit:
    def resize(can_id: int, data: bytes, flags: int, now: float) -> str | None:
        if hop.lengths is None:
            return send(can_id, data.ljust(hop.pad_to, b"\0"), flags, now)
        if len(data) not in hop.lengths:
            return "bad_length"
        return send(can_id, data[slice(*hop.payload)], flags, now)

    return resize


def addressed_to(destination: int, emit: Emit) -> Emit:
    def addressed(can_id: int, data: bytes, flags: int, now: float) -> str | None:
        return (
            emit(can_id, data, flags, now)
            if (can_id & J1939_DESTINATION) == destination
            else "other_destination"
        )

    return addressed


def limited(hop: Hop, tally: Tally, emit: Emit) -> Emit:
    if not (rate_hz := hop.route.max_rate_hz):
        return emit
    burst = hop.burst

    def within_rate(can_id: int, data: bytes, flags: int, now: float) -> str | None:
        tally.tokens = min(burst, tally.tokens + (now - tally.tokens_at) * rate_hz)
        tally.tokens_at = now
        if tally.tokens < 1:
            return "rate_limit"
        dropped = emit(can_id, data, flags, now)
        if not dropped:
            tally.tokens -= 1
        return dropped

    return within_rate
