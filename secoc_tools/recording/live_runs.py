"""Find out whether the vehicle still uses a recording's runs, in which their working keys could forge."""

import time
from collections.abc import Collection
from contextlib import closing

from dbc.errors import SecocError
from dbc.model import SERVICE, Bus, TimeDomain, Vehicle
from dbc.timings import SILENT_PERIODS
from gateway.daemons.history import read_history
from keymgmt.session.time import frames
from keymgmt.session.time.frames import RunId, TimeKind
from keymgmt.storage.folder import store_folder
from secoc.links import open_link

_REQUEST_SPACING_S = 1.1  # a node with no timekeeper asks at least once a second
_POLL_S = 0.01


def check_ended(vehicle: Vehicle, runs: Collection[RunId]) -> None:
    """Raises SecocError unless each bus is silent or has moved on. A bus that sleeps is woken."""
    for domain in vehicle.domains:
        own = [run for run in runs if run.bus == domain.bus]
        if not own:
            continue
        try:
            in_use = _is_in_use(vehicle, domain, own)
        except OSError as error:
            _check_history(vehicle, own, error)
            continue
        if in_use:
            raise SecocError(
                f"the vehicle still uses the log's run on {domain.bus}, so its keys could forge frames; "
                "switch it off, or restart that bus's timekeepers together, and then extract them"
            )


def _is_in_use(vehicle: Vehicle, domain: TimeDomain, runs: Collection[RunId]) -> bool:
    """Nodes go on accepting a run until another has been served for a while."""
    bus, period_s = vehicle.buses[domain.bus], vehicle.key_service.sync_period_ms / 1000
    speakers = {can_id: speaker for (home, speaker), can_id in bus.time_ids.items() if home == domain.bus}
    heads: dict[int, bytes] = {}
    someone_asks = has_successor = False
    with closing(open_link(bus)) as link:
        deadline = time.monotonic() + max(period_s, _REQUEST_SPACING_S) + _REQUEST_SPACING_S / 4
        for can_id in _ids_to_wake(bus, domain):
            link.write(can_id, frames.AWAKE, 0)
        while time.monotonic() < deadline:
            time.sleep(_POLL_S)
            for can_id, data, *_ in (frame for frame in link.read() if frame[0] in speakers):
                kind = frames.kind_of(data)
                someone_asks |= kind == TimeKind.REQUEST_HEAD
                if kind == TimeKind.BEACON_HEAD:
                    heads[can_id] = data
                elif kind in frames.BEACON_TAILS and can_id in heads:
                    if frames.unchecked_beacon(domain.bus, speakers[can_id], heads[can_id], data).run in runs:
                        return True
                    if not has_successor:
                        has_successor, deadline = True, time.monotonic() + SILENT_PERIODS * period_s
    return someone_asks and not has_successor


def _ids_to_wake(bus: Bus, domain: TimeDomain) -> list[int]:
    """Two, since nobody listens on their own."""
    return [bus.time_ids[domain.bus, speaker] for speaker in (SERVICE, min(domain.members))]


def _check_history(vehicle: Vehicle, runs: Collection[RunId], error: OSError) -> None:
    """Away from the vehicle, only the key service's records can tell."""
    history = read_history(store_folder(vehicle, SERVICE))
    if live := next((run for run in runs if not history.has_successor(run)), None):
        raise SecocError(
            f"cannot open {live.bus} to see whether the log's run has ended ({error.strerror or error}), and "
            "the key service has recorded no later one; extract on the vehicle, or from a newer store"
        )
