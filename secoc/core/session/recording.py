"""Put a recording's follower on the buses."""

import math
from functools import partial
from typing import Any

from dbc.message import SESSION_COUNTERS, Counters, Secured
from dbc.model import Vehicle
from keymgmt.events import Report
from keymgmt.session.follower import Followed, Follower
from keymgmt.session.recorded_keys import KeySource
from keymgmt.session.time.frames import is_well_formed
from secoc.core.freshness.periods import Gap
from secoc.core.key_channels import KeyChannels
from secoc.core.keying import Keying
from secoc.core.port import Port, each
from secoc.core.session.ends import Ends

_MOST_WRAPS = 64  # each is one more chance for a forger, until the message's first frame has verified
_SHORTEST_CYCLE_MS = 1


def follow_recording(vehicle: Vehicle, source: KeySource, ends: Ends, report: Report) -> Follower:
    def counter_of(followed: Followed, message: Secured, sender: str) -> Any:
        run = followed.run
        if (message, sender) not in run.counters:
            period_ms = vehicle.key_service.sync_period_ms
            gap = gap_before(followed.first_period, message, period_ms, SESSION_COUNTERS)
            run.counters[message, sender] = ends.plane.session_counter(run, message, gap)
        return run.counters[message, sender]

    def hand_out(home: str) -> None:
        for message, receiver in ends.receivers.items():
            if message.has_session_key and message.home == home:
                keys = tuple(
                    (key, counter_of(followed, message, sender))
                    for sender in message.senders
                    for key, followed in follower.keys_for(message, sender)
                )
                receiver.verifier.rekey(Keying(keys))

    def hear(
        port: Port, home: str, timekeeper: str, can_id: int, data: bytes, flags: int, now: float
    ) -> None:
        # A relayed sync comes a second time, and may by then be behind.
        if not follower.hear_time(home, timekeeper, data, now) and home == port.bus.name:
            port.reject("sync", "bad_mac", (can_id, data, flags))

    def overhear(home: str, timekeeper: str, can_id: int, data: bytes, flags: int, now: float) -> None:
        follower.hear_time(home, timekeeper, data, now)

    follower = Follower(vehicle, source, hand_out, report)
    nodes = [role.name for role in vehicle.session_roles]
    KeyChannels(
        ends.ports,
        ends.timers,
        "listener",
        nodes,
        lambda node, _, message, now: source.hear_message(node, message, hand_out),
    )
    for port in ends.ports.values():
        for can_id in port.bus.time_ids.values():
            port.listen(can_id, partial(_hear_request, port))
        for can_id, speaker in timekeepers_on(vehicle, port.bus.name).items():
            port.listen(can_id, partial(hear, port, *speaker))
            if (former := port.bus.former_id_of.get(can_id)) is not None:  # a message may have it by now
                port.listen(former, each([partial(overhear, *speaker), port.handler(former)]))
    return follower


def _hear_request(port: Port, can_id: int, data: bytes, flags: int, now: float) -> None:
    if not is_well_formed(data):  # another device uses the id
        port.reject("sync", "bad_mac", (can_id, data, flags))


def timekeepers_on(vehicle: Vehicle, bus: str) -> dict[int, tuple[str, str]]:
    """For each id on which a timekeeper speaks there: whose time it keeps, and its name."""
    timekeepers = {(domain.bus, name) for domain in vehicle.domains for name in domain.timekeepers}
    return {
        can_id: speaker for speaker, can_id in vehicle.buses[bus].time_ids.items() if speaker in timekeepers
    }


def gap_before(first_period: int, message: Secured, period_ms: float, widths: Counters) -> Gap | None:
    """How far its counter may have got before the recording began, at twice its usual rate."""
    frames = 2 * period_ms / (message.cycle_ms or _SHORTEST_CYCLE_MS)
    window = 2 ** (message.layout.freshness_bits - widths.flag_bits)
    wraps = min(math.floor(frames / window), _MOST_WRAPS)
    return Gap(first_period, wraps) if first_period > 1 and wraps else None
