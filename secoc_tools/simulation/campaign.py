"""One seed: a stretch of faults, and then a calm in which everyone must find each other again.

The faults update and roll back ECUs, so the calm has two versions of the files. In every other seed that
update is then finished, and in the rest frames are held back from one ECU. The vehicle loses all power during
a rotation, starts with no key service, and sleeps.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from dbc.errors import some
from dbc.frames import id_text
from dbc.message import Message, Secured
from dbc.model import Bus, Vehicle
from dbc.planner.traffic import message_stream
from dbc.timings import QUIET_S
from keymgmt.session.needs import needs_of
from keymgmt.session.time.frames import AWAKE
from secoc.links.link import Frame
from secoc_tools.simulation.faults import Faults
from secoc_tools.simulation.hosts import NodeHost
from secoc_tools.simulation.revision import revised
from secoc_tools.simulation.world import MakeHost, World

FAULT_SECONDS = 8.0
_CYCLE_S = 0.2
_RECOVERY_PERIODS = 8
_RECOVERY_S = 12.0
_ROTATION_S = 3.0
_BOOT_SPREAD_S = 0.15
_START_S = 1.0
_SILENT_AFTER_S = 10.0
_LISTEN_S = 5.0
_FINISH_ROUNDS = 30
_HELD_PERIODS = 9


def simulate(
    vehicle: Vehicle, seed: int, seconds: float = FAULT_SECONDS, make_host: MakeHost = NodeHost
) -> dict[str, Any]:
    world = World(vehicle, seed, make_host)
    if vehicle.domains:
        world.next_version = revised(world.vehicle, world.schedule.random)
    schedule, faults = world.schedule, Faults(world, seconds)
    world.start()
    cycle_s = world.start_traffic(_CYCLE_S)
    schedule.run(seconds)
    faults.end()
    settled = _recover(world, cycle_s)
    if vehicle.domains and settled is not None:
        if seed % 2:
            _finish_update(world, cycle_s)
        else:
            _hold_back(world)
            _recover(world, cycle_s)
        _start_alone(world, cycle_s)
        _sleep_and_wake(world)
    return {
        "seed": seed,
        "delivered": world.observer.delivered,
        "faults": faults.counts.total(),
        "faults_by_kind": dict(sorted(faults.counts.items())),
        "restarts": world.restarts,
        "recovery_s": settled and round(settled, 3),
        "violations": world.observer.violations,
        "trace": world.observer.trace,
    }


def _recover(world: World, cycle_s: float) -> float | None:
    """Promises 6 and 9. Returns how long it took until every message flowed."""
    schedule, vehicle, began = world.schedule, world.vehicle, world.schedule.now
    periods = [vehicle.key_service.sync_period_ms / 1000 * _RECOVERY_PERIODS]
    periods += [
        b.sync.period_ms / 1000 * (b.sync.reserve_resets + 4) for b in vehicle.buses.values() if b.sync
    ]
    bound_s = _RECOVERY_S + max(periods) + 40 * cycle_s
    while schedule.now < began + bound_s:
        since = schedule.now
        schedule.run(3 * cycle_s)
        if not (silent := _silent(world, since) + _unkeyed(world)):
            return since - began
    promise = 9 if len({host.updated for host in world.hosts}) > 1 else 6
    world.observer.violated(promise, f"{bound_s:.0f} s after the last fault: {', '.join(silent[:5])}")
    return None


def _finish_update(world: World, cycle_s: float) -> None:
    """Once all run one version and the update is finished, no key that a removed holder had is in use."""
    for host in world.nodes.values():
        if host.updated != world.service.updated:
            world.update(host, updated=world.service.updated)
    world.schedule.run(_START_S)
    _recover(world, cycle_s)
    exposed = {key_id for host in world.nodes.values() for key_id in _key_ids(host, needed=False)}
    world.finish_update(force=False)
    for _ in range(_FINISH_ROUNDS):
        _recover(world, cycle_s)
        users = [name for name, host in world.nodes.items() if exposed & _key_ids(host, needed=True)]
        if not users:
            return
    world.observer.violated(9, f"after the update, a removed holder knows a key of {some(users)}")


def _hold_back(world: World) -> None:
    """Promise 12. One ECU is cut off and kept awake, and is then given the first frames that it missed."""
    schedule = world.schedule
    victims = [host for host in world.nodes.values() if host.role.receives and host.role.domains]
    if not victims:
        return
    host = schedule.random.choice(victims)
    wire = world.wires[schedule.random.choice(host.role.receives).bus]
    controller, bus = host.controllers[wire.bus.name], wire.bus
    missed: list[Frame] = []
    controller.loss, wire.on_frame = 1.0, missed.append
    schedule.run(1.0)
    wire.on_frame, world.quiet = None, True
    for _ in range(math.ceil(_HELD_PERIODS * world.vehicle.key_service.sync_period_ms / 1000)):
        for can_id in bus.time_ids.values():
            controller.hear(controller, (can_id, AWAKE, 0), False)
        schedule.run(1.0)
    for frame in (each for each in missed if each[0] not in bus.time_ids.values()):
        controller.hear(controller, frame, False)
    controller.heal()
    world.quiet = False


def _key_ids(host: NodeHost, *, needed: bool) -> set[int]:
    subjects = {need.subject for need in needs_of(host.role)}
    held = host.hardware.keys.holdings.keys
    return {key.id for subject, keys in held.items() if (subject in subjects) == needed for key in keys}


def _start_alone(world: World, cycle_s: float) -> None:
    """Promises 7 and 8."""
    schedule, random = world.schedule, world.schedule.random
    world.service.command(lambda station: station.rotate())
    random.choice(world.hosts).hardware.steps_to_live = random.randint(1, 60)
    schedule.run(_ROTATION_S * random.random() ** 3)
    world.service.retired = True
    for host in world.hosts:
        host.stop()
    writes = sum(host.hardware.store_writes for host in world.hosts)
    for host in world.nodes.values():
        schedule.at(schedule.now + _BOOT_SPREAD_S * random.random(), host.start)
    schedule.run(_START_S)
    since = schedule.now
    schedule.run(3 * cycle_s)
    if silent := _silent(world, since, partial(_starts_alone, world.vehicle)):
        world.observer.violated(8, f"after a power cut, with no key service: {some(silent)}")
    if sum(host.hardware.store_writes for host in world.hosts) != writes:
        world.observer.violated(7, "a store was written at a start")


def _sleep_and_wake(world: World) -> None:
    """Promise 11, and that the first frame after it counts."""
    schedule, vehicle = world.schedule, world.vehicle
    heard: list[str] = []
    world.quiet = True
    syncs = (bus.sync for bus in vehicle.buses.values() if bus.sync and bus.sync.sleeps)
    silent_after_s = _SILENT_AFTER_S + max((QUIET_S + 2 * sync.period_ms / 1000 for sync in syncs), default=0)
    schedule.run(silent_after_s)
    for wire in world.wires.values():
        wire.on_frame = partial(_note_frame, heard, wire.bus)
    schedule.run(_LISTEN_S)
    if heard:
        world.observer.violated(11, f"{silent_after_s:g} s after the last message: {some(heard)}")
    sources = [
        message
        for message in world.sources()
        if _starts_alone(vehicle, message) and message.receivers and _has_one_sender(world, message)
    ]
    if sources:
        first, since = schedule.random.choice(sources), schedule.now
        world.send(first)
        stream = message_stream(first)
        schedule.run(_START_S + stream.seconds(vehicle.buses[first.bus]) + stream.pauses_s)
        if silent := _silent(world, since, partial(_starts_alone, vehicle), [first]):
            world.observer.violated(11, f"the first frame after sleep is lost: {some(silent)}")


def _has_one_sender(world: World, message: Message) -> bool:
    later = world.next_version.buses[message.bus].in_place_of(message) or message
    return len({*message.senders, *later.senders}) == 1


def _note_frame(heard: list[str], bus: Bus, frame: Frame) -> None:
    if not (bus.sync and frame[0] == bus.sync.id and not bus.sync.sleeps):  # another maker's sync goes on
        heard.append(f"{id_text(frame[0])} on {bus.name}")


def _starts_alone(vehicle: Vehicle, message: Message) -> bool:
    if not isinstance(message, Secured):
        return True
    has_timekeeper = any(each.bus == message.home and len(each.timekeepers) > 1 for each in vehicle.domains)
    return has_timekeeper and message.has_session_key and not message.layout.algorithm.needs_nonce


def _silent(
    world: World,
    since: float,
    expected: Callable[[Message], bool] = lambda message: True,
    sources: Iterable[Message] | None = None,
) -> list[str]:
    """Who has heard nothing that was sent since then."""
    routes = world.vehicle.routes
    flowing = set(filter(expected, sources or world.sources()))
    for _ in world.vehicle.buses:
        flowing |= {far for route in routes for near, far in route.pairs if near in flowing and expected(far)}
        maps = (route.mapping for route in routes if route.mapping and not route.mapping.contradictions)
        flowing |= {
            each.message for each in maps if flowing.issuperset(each.sources) and expected(each.message)
        }
    slow = {far for route in routes if route.max_rate_hz for _, far in route.pairs}

    ids = {(message.bus, message.id) for message in flowing}  # these are the same in both versions

    def quiet(name: str, message: Message) -> bool:
        due = (message.bus, message.id) in ids and _agreed(world, name, message)
        return due and world.observer.heard[name, message] < (0 if message in slow else since)

    silent = [
        f"{n} hears no {m.name}" for n, host in world.nodes.items() for m in host.role.receives if quiet(n, m)
    ]
    plain_ends = [far for route in routes for far in route.far_messages if not isinstance(far, Secured)]
    gateway = world.vehicle.gateway.node or ""
    return silent + [f"no {far.name} reaches {far.bus}" for far in plain_ends if quiet(gateway, far)]


def _agreed(world: World, receiver: str, message: Message) -> bool:
    """Whether a message is the same at its sender, and the key service knows it with this receiver."""
    if not (isinstance(message, Secured) and message.has_session_key and message.sender):
        return True

    def has_it(other: Message | None) -> bool:
        return isinstance(other, Secured) and other.layout == message.layout

    versions = [world.service.files, *([world.vehicle] if world.first_version_kept else [])]
    known = (version.buses[message.bus].in_place_of(message) for version in versions)
    at_service = any(other and has_it(other) and receiver in other.receivers for other in known)
    return at_service and has_it(world.nodes[message.sender].own(message))


def _unkeyed(world: World) -> list[str]:
    if not world.vehicle.has_key_service:
        return []
    service = world.service.machine and world.service.machine.service
    if not service:
        return ["no key service"]
    return [f"{node} has no keys" for node in service.pending()]
