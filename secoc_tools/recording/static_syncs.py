"""What a recording's static syncs tell: where it begins, and which of the service's keys were in use.

A rotation replaces all those keys, the sync's too. So a recording is read under the keys of its first sync,
and from there only under later ones.
"""

from contextlib import suppress
from functools import partial
from itertools import islice

from dbc.bus import StaticSync
from dbc.errors import InputError
from dbc.message import MULTIPLE
from dbc.model import Bus
from keymgmt.hsm import Key
from secoc.core.freshness.periods import RecordedCounter
from secoc.core.freshness.static_sync import SyncClock
from secoc.core.keying import Keying
from secoc.core.port import each
from secoc.core.session.recording import gap_before
from secoc.core.station import Station
from secoc_tools.recording.logs import LogReader
from secoc_tools.recording.playback import PREVIEW_FRAMES, PREVIEW_PERIODS, LogKeys, LogTime


def follow_rotations(station: Station, keys: LogKeys) -> None:
    for port in station.ports.values():
        sync = port.bus.sync
        if sync and sync.key in station.vehicle.pool_keys and len(keys.generations(sync.key)) > 1:
            port.listen(
                sync.id, each([partial(_take_keys_of, station, keys, port.bus), port.listeners[sync.id]])
            )


def foresee_syncs(station: Station, keys: LogKeys, log: LogReader) -> None:
    """Follow each bus's first genuine sync early, unless it begins a trip."""
    unheard = {bus: clock.sync for bus, clock in station.static.clocks.items()}
    if not unheard:
        return
    generations = {bus: keys.generations(sync.key) for bus, sync in unheard.items()}
    time = LogTime(station.vehicle)
    until = PREVIEW_PERIODS * max(sync.period_ms for sync in unheard.values()) / 1000
    with suppress(InputError):  # the reading proper meets it again, and names it
        for bus, _, can_id, data, flags in islice(time.play(log.preview()), PREVIEW_FRAMES):
            if time.now > until or not unheard:
                return
            if (sync := unheard.get(bus)) and can_id == sync.id:
                period = max(_period_of(sync, key, data) for key in generations[bus])
                if period:
                    del unheard[bus]
                if period % 2**sync.reset_bits > 1:
                    station.ports[bus].listeners[can_id](can_id, data, flags, 0)
                    _count_from_anywhere(station, bus)


def _count_from_anywhere(station: Station, bus: str) -> None:
    clock = station.static.clocks[bus]
    for message, receiver in station.receivers.items():
        if message.bus == bus and not message.has_session_key and message.scheme == MULTIPLE:
            widths, verifier = clock.sync.counters, receiver.verifier
            if gap := gap_before(clock.period, message, clock.sync.period_ms, widths):
                counter = RecordedCounter(clock, widths, message.layout.freshness_bits, gap)
                verifier.rekey(Keying(tuple((key, counter) for key, _ in verifier.keying.keys)))


def _take_keys_of(
    station: Station, keys: LogKeys, bus: Bus, can_id: int, frame: bytes, flags: int, now: float
) -> None:
    assert bus.sync
    for age, key in enumerate(keys.generations(bus.sync.key)[: keys.ages.get(bus.sync.key)]):
        if _period_of(bus.sync, key, frame):
            names = station.vehicle.pool_keys & {bus.sync.key, *(message.key for message in bus.secured)}
            keys.ages |= dict.fromkeys(names, age)
            return station.renew_static_keys(names)


def _period_of(sync: StaticSync, key: Key, frame: bytes) -> int:
    """Or 0, if the frame is not genuine under that key."""
    clock = SyncClock(sync, key, 0, lambda period: None, lambda: None)
    return 0 if clock.follow(frame) else clock.period
