"""Choose who keeps each bus's time, and work out what a node stores and how soon it can start."""

from collections import Counter
from typing import Any

from dbc.config.schema import MAX_TIMEKEEPERS
from dbc.model import Bus, Role, TimeDomain, Vehicle
from dbc.planner.traffic import SYNC_BYTES, frame_seconds
from dbc.timings import KEEPER_PATIENCE_S

WHY = (
    "The timekeepers: this bus starts as soon as one of them is up. These send the most messages here, "
    "so they are likely to be on whenever it is in use. Better ones boot fastest, have a TRNG, are hard "
    "to reach from outside, and do not share a power supply."
)

# The key protocol's figures, which a test holds against the protocol itself
STORED_KEY_BYTES = 6 + 4 + 24  # its subject, its id, and its value when wrapped
STORE_HEAD_BYTES = 24 + 4 + 16  # the storage key, and the chain of revocations
_FRAMES_TO_START = 2 + 3  # a request and its answer


def choose_timekeepers(vehicle: Vehicle, bus: Bus) -> list[str]:
    """The gateway and the key service's node run Linux and start late, so they come after other ECUs."""
    own = [m for m in bus.secured if (m.has_session_key and not m.forwarded) or m.key in vehicle.pool_keys]
    # Of several senders, as for engine variants, a vehicle may have only one.
    sent = Counter(node for message in own for node in message.senders if len(message.senders) == 1)
    shared = {node for message in own for node in message.senders if len(message.senders) > 1}
    received = Counter(node for message in own for node in message.receivers)
    late = {vehicle.gateway.node, vehicle.key_service.node}
    ends = {*sent, *shared, *received, *vehicle.pool_key_users(bus.name)}
    nodes = sorted(ends.difference(vehicle.key_service.monitors, vehicle.shes))
    nodes.sort(
        key=lambda node: (
            not vehicle.fitted(node),
            node in late,
            node in shared,
            -sent[node],
            -received[node],
        )
    )
    return nodes[:MAX_TIMEKEEPERS]


def key_figures(vehicle: Vehicle, role: Role) -> dict[str, Any]:
    """For the report. While keys change, a receiver stores two for each message."""
    sends, receives = (
        sum(1 for m in side if m.has_session_key and not m.layout.algorithm.needs_nonce)
        for side in (role.sends, role.receives)
    )
    keys = sends + receives + sum(1 + len(domain.timekeepers) for domain in role.domains)
    keys += len(role.pool_keys)
    starts = [_start_s(vehicle, domain) for domain in role.domains]
    known = [seconds for seconds in starts if seconds is not None]
    return {
        "keys": keys,
        "store_bytes": STORE_HEAD_BYTES + STORED_KEY_BYTES * (keys + receives) if role.domains else 0,
        "start_ms": round(1000 * max(known, default=0), 1) if len(known) == len(starts) else None,
    }


def _start_s(vehicle: Vehicle, domain: TimeDomain) -> float | None:
    """From the last ECU's boot, if all ask at once. None if that takes the key service."""
    if len(domain.timekeepers) == 1:
        return None
    asking_s = sum(
        _FRAMES_TO_START
        * frame_seconds(vehicle.buses[bus], vehicle.buses[bus].time_ids[domain.bus, node], SYNC_BYTES, 0)
        for node, bus in domain.members.items()
    )
    return KEEPER_PATIENCE_S + asking_s
