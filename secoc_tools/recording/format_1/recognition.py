"""Notice that a log is from before its vehicle was upgraded, and find the files of that time."""

import math
from contextlib import suppress
from itertools import islice
from pathlib import Path

from dbc.config.load import load_stored_vehicle
from dbc.errors import InputError
from dbc.model import Vehicle
from keymgmt.storage.folder import BACKUP_SUFFIX
from secoc_tools.recording.format_1.messages import VERSION, OldKind
from secoc_tools.recording.logs import LogReader
from secoc_tools.recording.playback import PREVIEW_FRAMES, PREVIEW_PERIODS, LogTime, open_log

_HELLO = bytes([18, VERSION, OldKind.HELLO])  # ISO-TP has its length in the second byte, on CAN FD too


def open_as_recorded(vehicle: Vehicle, path: Path) -> tuple[Vehicle, LogReader]:
    """The vehicle as it was when the log was recorded, and the log."""
    log, backup = open_log(vehicle, path), vehicle.path.with_name(vehicle.path.name + BACKUP_SUFFIX)
    earlier = None
    with suppress(InputError):  # it matters only to an old log, which meets the error below
        earlier = load_stored_vehicle(backup)
    if not (vehicle.domains and _is_of_format_1(vehicle, earlier, log)):
        return vehicle, log
    if not backup.exists():
        raise InputError(f"{path} is from before `secoc upgrade`, so it needs {backup}; put that back")
    earlier = earlier or load_stored_vehicle(backup)
    old_log = open_log(earlier, path)
    old_log.take_over(log)
    return earlier, old_log


def _is_of_format_1(vehicle: Vehicle, earlier: Vehicle | None, log: LogReader) -> bool:
    """It has a join of protocol 1 and no time frames. Anyone can send a HELLO, so that alone is no proof."""
    time, window_s = LogTime(vehicle), PREVIEW_PERIODS * vehicle.key_service.sync_period_ms / 1000
    old_buses = (earlier or vehicle).buses.values()
    to_service = {(bus.name, up) for bus in old_buses for up, _ in bus.key_ids.values()}
    time_ids = {(bus.name, can_id) for bus in vehicle.buses.values() for can_id in bus.time_ids.values()}
    time_ids -= {(bus.name, bus.key_sync_id) for bus in old_buses}
    has_joined, until = False, math.inf if earlier else window_s
    with suppress(InputError):  # the reading proper meets it again, and names it
        for bus, _, can_id, data, _ in islice(time.play(log.preview()), PREVIEW_FRAMES):
            if (bus, can_id) in time_ids:
                return False
            if time.now > until:
                break
            if not has_joined and (bus, can_id) in to_service and data[1:].startswith(_HELLO):
                has_joined, until = True, time.now + window_s
    return has_joined
