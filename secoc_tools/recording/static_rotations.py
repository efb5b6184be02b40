"""Find from a recording's syncs which of the service's static keys were in use.

A rotation replaces them all, the sync's too. So a recording is read under those of its first sync, and
from there only under later ones.
"""

from functools import partial

from dbc.model import Bus
from secoc.core.freshness.static_sync import SyncClock
from secoc.core.port import each
from secoc.core.station import Station
from secoc_tools.recording.playback import LogKeys


def follow_rotations(station: Station, keys: LogKeys) -> None:
    for port in station.ports.values():
        sync = port.bus.sync
        if sync and sync.key in station.vehicle.pool_keys and len(keys.generations(sync.key)) > 1:
            port.listen(
                sync.id, each([partial(_take_keys_of, station, keys, port.bus), port.listeners[sync.id]])
            )


def _take_keys_of(
    station: Station, keys: LogKeys, bus: Bus, can_id: int, frame: bytes, flags: int, now: float
) -> None:
    assert bus.sync
    for age, key in enumerate(keys.generations(bus.sync.key)[: keys.ages.get(bus.sync.key)]):
        if SyncClock(bus.sync, key, 0, lambda period: None, lambda: None).follow(frame) is None:
            names = station.vehicle.pool_keys & {bus.sync.key, *(message.key for message in bus.secured)}
            keys.ages |= dict.fromkeys(names, age)
            return station.renew_static_keys(names)
