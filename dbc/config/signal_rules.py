"""What must hold where secoc looks inside a payload: `map` routes, and end-to-end protection."""

from collections.abc import Container, Iterator

from dbc import e2e
from dbc.errors import Problem, some, suggest
from dbc.meaning import bits_of
from dbc.message import Message, Secured
from dbc.model import Vehicle
from dbc.routes import USUAL_TIMEOUT_MS, Route, SignalMap, SignalSource


def problems(vehicle: Vehicle) -> Iterator[Problem]:
    for bus in vehicle.buses.values():
        for message in (each for each in bus.messages.values() if each.e2e and not each.blocked):
            yield from _e2e_problems(message)
    sent = {far for route in vehicle.routes for far in route.far_messages}
    for route in vehicle.routes:
        yield from _broken_e2e(vehicle, route)
        if mapping := route.mapping:
            errors = [*_far_errors(vehicle, mapping), *_trust_errors(route, mapping)]
            yield from (Problem("error", route.where, f"{mapping.message.name}: {text}") for text in errors)
            for text in mapping.contradictions:
                yield Problem("finding", route.where, f"{mapping.message.name} is not sent. {text}")
            yield from source_problems([each.source for each in mapping.signals], sent, route.where)


def source_problems(sources: list[SignalSource], sent: Container[Message], where: str) -> Iterator[Problem]:
    """`sent` has the messages that the gateway sends."""
    for message in dict.fromkeys(source.message for source in sources):
        if message in sent:  # it never hears its own frames, so a replay of them would look new
            yield Problem("error", where, f"the gateway sends {message.label}; read it where it comes from")
        if not message.timeout_ms:
            text = f"{message.label} has no cycle time, so its values last {USUAL_TIMEOUT_MS} ms"
            yield Problem("warning", message.where, f"{text}; set its timeout_ms")
    for message, signal in sources:
        span, payload = signal.byte_span, message.payload_bytes
        covered = message.covered_bytes if isinstance(message, Secured) else payload
        if span.start < covered.start or span.stop > covered.stop:
            text = f"{message.name}.{signal.name} lies outside the payload, or outside its secured area"
            yield Problem("error", where, f"{text}; read another signal")


def _far_errors(vehicle: Vehicle, mapping: SignalMap) -> Iterator[str]:
    far, payload = mapping.message, mapping.message.payload_bytes
    if far.container:
        yield "it is a container; build the PDUs in it by their names"
    elif not isinstance(far, Secured) and far.length > (64 if vehicle.buses[far.bus].fd else 8):
        yield f"its {far.length} bytes do not fit one plain frame on {far.bus}"
    if not (mapping.on_change or far.cycle_ms):
        yield "it has no cycle time, so it would never be sent; set its cycle_ms, or on_change"
    filled_in = e2e.header_bits(far.e2e) << (8 * payload.start) if far.e2e else 0
    for signal in (each.far for each in mapping.signals):
        if signal.byte_span.start < payload.start or signal.byte_span.stop > payload.stop:
            yield f"{signal.name} lies outside its payload"
        elif bits_of(signal, far.length) & filled_in:
            yield f"{signal.name} lies where E2E goes; leave it out"
        elif signal.is_selector:
            yield f"{signal.name} selects other signals; give it a constant"
        elif signal.selected_by and mapping.constants.get(signal.selector or "") not in signal.selected_by:
            yield f"{signal.name} is sent only with {signal.selector} = {signal.selected_by[0]}; add that"


def _trust_errors(route: Route, mapping: SignalMap) -> Iterator[str]:
    if isinstance(mapping.message, Secured) and not route.accepts_weak_source:
        for near in mapping.sources:
            if not isinstance(near, Secured) or near.observe:
                how = "in observe mode" if isinstance(near, Secured) else "plain"
                text = f"it would look protected, though anyone can forge {near.label}, which is {how}"
                yield f"{text}; enforce that, or set accept_weak_source on the route to trust it"


def _e2e_problems(message: Message) -> Iterator[Problem]:
    assert message.e2e
    payload, where, name = message.payload_bytes, message.where, message.name
    errors = list(e2e.setting_errors(message.e2e, message.length))
    if isinstance(profile := message.e2e.profile, str):
        from importlib.metadata import entry_points

        if profile not in (known := entry_points(group="secoc.e2e").names):
            errors.append(
                f"unknown profile {profile!r}{suggest(profile, [*map(str, e2e.HEADER_BYTES), *known])}"
            )
    if message.container:
        errors.append("it belongs on the PDUs of a container")
    if not errors and next(e2e.setting_errors(message.e2e, len(payload)), None):
        errors.append('the inline trailer would overwrite it; use carrier = "companion"')
    yield from (Problem("error", where, f"{name}: E2E: {text}") for text in errors)
    if errors or not isinstance(message, Secured):
        return
    trailer = (each for each in message.definition.signals.values() if each.byte_span.start >= payload.stop)
    is_drawn = message.definition.security or any(
        each.name not in message.overwritten_signals for each in trailer
    )
    if len(payload) < message.length and message.e2e.area_length_bytes is None and not is_drawn:
        text = f"{name}: its inline trailer changes bytes that the E2E CRC covers"
        advice = f'use carrier = "companion", or give E2E area_length_bytes = {len(payload)} at every end'
        yield Problem("finding", where, f"{text}; {advice}")


def _broken_e2e(vehicle: Vehicle, route: Route) -> Iterator[Problem]:
    """A message that crosses whole takes its counter and its CRC along."""
    pairs = list(route.pairs)
    if route.pattern:
        (value, mask), far_bus = route.pattern, vehicle.buses[route.target]
        near_ones = (m for m in vehicle.buses[route.source].messages.values() if (m.id & mask) == value)
        pairs += [(near, far_bus.message_at(near.id) or near) for near in near_ones if not near.within]
    for near, far in pairs:
        drops = route.max_rate_hz and not (near.cycle_ms and near.cycle_ms * route.max_rate_hz >= 1000)
        if drops and (near.e2e or far.e2e):
            text = f"max_rate_hz would make the E2E counter of {near.name} jump; use a map route"
            yield Problem("finding", route.where, text)
        elif drops and (names := e2e.guessed_counters(near.definition)):
            text = f"max_rate_hz would make {some(names)} of {near.name} jump, if that is an alive counter"
            yield Problem("warning", route.where, f"{text}; then set `e2e`, and use a map route")
        if far.e2e and _as_sent(near, far) != _as_sent(far, far):
            text = f"{far.name} has other E2E settings or another length on {far.bus} than on {near.bus}"
            yield Problem("finding", route.where, f"{text}; make them agree, or use a map route")


def _as_sent(message: Message, far: Message) -> object:
    if not (settings := message.e2e):
        return None
    crosses_whole = isinstance(message, Secured) != isinstance(far, Secured) and message.length == far.length
    area = e2e.area_of(settings, len(message.payload_bytes))
    start = area.start + (message.payload_bytes.start if crosses_whole else 0)
    ids = settings.data_id, settings.data_ids, settings.data_id_mode, settings.options
    return settings.profile, ids, settings.offset_bytes, e2e.nibbles_of(settings), start, len(area)
