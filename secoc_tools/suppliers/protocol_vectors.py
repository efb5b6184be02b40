"""Vectors of the key protocol for one node, under the test keys."""

import random
from collections import deque
from functools import partial
from typing import Any

from dbc.frames import frame_text
from dbc.message import Secured
from dbc.model import SERVICE, Role, Vehicle
from keymgmt.hsm import KEY_BYTES, POOL_USE, Key, Use
from keymgmt.hsm.backends import open_hsm
from keymgmt.session import derivation
from keymgmt.session.needs import needs_of
from secoc.core.counters import CounterStore
from secoc.core.pdu import Codec
from secoc.core.port import Frame, Port
from secoc.core.session.service_station import ServiceStation
from secoc.core.station import Station
from secoc.core.timers import Timers
from secoc_tools.suppliers.known_keys import known_key, known_stores

_JOIN_S = 1.5
_RUN = bytes(range(24))
_FIRST_VALUE = (1 << 32) | (1 << 2) | 1  # period 1, counter 1


def key_protocol_vectors(vehicle: Vehicle, role: Role) -> dict[str, Any]:
    stored = [need for need in needs_of(role) if not need.volatile]
    ends = [(m, sender) for m in (*role.sends, *role.receives) if m.has_session_key for sender in m.senders]
    return {
        "name_code": derivation.name_code(role.name).hex(),
        "device_key": {half: known_key(f"device/{role.name}/{half}").hex() for half in ("mac", "wrap")},
        "storage_key": known_key(derivation.storage_subject(role.name)).hex(),
        "subjects": [
            {
                "subject": need.subject,
                "code": derivation.subject_code(need.subject).hex(),
                "key": _held(role, need.subject, need.source).hex(),
            }
            for need in stored
        ],
        "working_keys": [
            _working_key(message, sender) for message, sender in ends if not derivation.is_volatile(message)
        ],
        "join": _join(vehicle, role),
    }


def _imported(subject: str) -> Key:
    return open_hsm("cryptography").import_key(known_key(subject), Use.MAC)


def _held(role: Role, subject: str, source: str) -> bytes:
    if subject == source:
        return known_key(subject)
    return derivation.derive_pair_key(open_hsm("cryptography"), _imported(source), role.name).export()


def _working_key(message: Secured, sender: str) -> dict[str, Any]:
    base = _imported(derivation.message_subject(message, sender))
    key = derivation.derive_working_key(open_hsm("cryptography"), base, _RUN, message, sender)
    payload = bytes(at % 256 for at in range(message.layout.length))
    return {
        "message": message.name,
        "sender": sender,
        "layout_text": message.layout.text,
        "layout_digest": derivation.layout_digest(message).hex(),
        "run_code": _RUN.hex(),
        "working_key": key.export().hex(),
        "freshness": f"{_FIRST_VALUE:x}",
        "payload": payload.hex(),
        "trailer": Codec(message.layout).seal(key, payload, _FIRST_VALUE, message.id)[1].hex(),
    }


def _join(vehicle: Vehicle, role: Role) -> list[dict[str, Any]]:
    """All that the node and the service send and draw at random, from their power-up on."""
    stores, chance, now = known_stores(vehicle), random.Random(0), [0.0]
    timers, steps = Timers(lambda: now[0]), list[dict[str, Any]]()
    in_flight: deque[tuple[str, str, Frame]] = deque()
    own_ids = {
        (bus.name, can_id)
        for bus in role.buses
        for can_id in (*bus.key_ids.get(role.name, ()), *bus.time_ids.values())
    }

    def send(sender: str, bus: str, *frame: Any) -> None:
        if (bus, frame[0]) in own_ids:
            steps.append(
                {"ms": round(1000 * now[0]), "from": sender, "bus": bus, "frame": frame_text(*frame)}
            )
            in_flight.append((sender, bus, frame))

    def draw(drawer: str, size: int) -> bytes:
        steps.append(
            {"ms": round(1000 * now[0]), "from": drawer, "random": (drawn := chance.randbytes(size)).hex()}
        )
        return drawn

    ports = {
        sender: {bus.name: Port(bus, partial(send, sender, bus.name), _drop) for bus in buses}
        for sender, buses in ((SERVICE, vehicle.buses.values()), (role.name, role.buses))
    }
    service, own = stores[SERVICE], stores[role.name]
    ServiceStation(
        vehicle,
        service,
        ports[SERVICE],
        timers,
        draw=lambda count: [service.hsm.import_key(draw(SERVICE, KEY_BYTES), POOL_USE) for _ in range(count)],
        random=partial(draw, SERVICE),
        report=_drop,
    )
    Station(
        vehicle,
        role,
        ports[role.name],
        timers,
        static_key=own.static,
        counters=CounterStore(),
        deliver=_drop,
        report=_drop,
    ).join(own, partial(draw, role.name))
    while in_flight or timers.next <= _JOIN_S:
        if in_flight:
            sender, bus, frame = in_flight.popleft()
            ports[role.name if sender == SERVICE else SERVICE][bus].receive(*frame, now[0])
        else:
            now[0] = max(now[0], timers.next)
            timers.run(now[0])
    return steps


def _drop(*_: object) -> None:
    pass
