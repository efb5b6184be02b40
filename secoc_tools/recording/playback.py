"""What `protect`, `verify` and `explain` share: a clock that follows the log, and the keys."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from dbc.errors import InputError
from dbc.frames import J1939_PRIORITY
from dbc.message import Secured
from dbc.model import SERVICE, Vehicle
from gateway.daemons.history import read_history
from keymgmt.hsm import Key
from keymgmt.hsm.backends import open_hsm
from keymgmt.session.owners import check_owners
from keymgmt.session.recorded_keys import KeySource, ServiceKeys
from keymgmt.session.static_keys import in_software, values_of
from keymgmt.storage.folder import contents_before_upgrade, has_store, open_store, store_folder
from keymgmt.store import KeyStore
from secoc.core.timers import Timers
from secoc_tools.recording.formats.records import LogSource
from secoc_tools.recording.logs import LogReader, bus_of, ids_by_name
from secoc_tools.recording.transfers import TransferReader

LONGEST_GAP_S = 60.0
PREVIEW_PERIODS = 2.2
PREVIEW_FRAMES = 1_000_000
_MOST_CHANNELS = 1000


def open_log(vehicle: Vehicle, path: Path, *, plain: bool = False) -> LogReader:
    vehicle.check_unblocked()
    channels = {name: bus.channel for name, bus in vehicle.buses.items()}
    named = ids_by_name(channels, {name: bus.messages for name, bus in vehicle.buses.items()})
    source = LogSource(vehicle.is_segmented if plain else None, named)

    def wanted(channel: str, can_id: int) -> int | None:
        message = vehicle.buses[bus_of(channel, channels, str(path))].message_at(can_id)
        if isinstance(message, Secured) and message.by_transport:
            return (can_id & ~J1939_PRIORITY) | (message.id & J1939_PRIORITY)
        return None

    if any(message.by_transport for message in vehicle.secured):
        return TransferReader(path, source, wanted, singles=plain)
    return LogReader(path, source)


class LogTime:
    """Monotonic whatever the log does. Time stands still where it jumps back, and a long gap is sleep."""

    def __init__(self, vehicle: Vehicle) -> None:
        self.now = self.timestamp = 0.0
        self.direction = ""  # of the latest frame
        self.latest: float | None = None  # its timestamp
        self.buses: dict[str, str] = {}  # by the channels that the log has named
        self.timers = Timers(lambda: self.now, lambda: self.timestamp)
        self._channels = {name: bus.channel for name, bus in vehicle.buses.items()}

    def play(self, log: LogReader) -> Iterator[tuple[str, str, int, bytes, int]]:
        """Each frame with its bus and channel, after the timers that were due before it."""
        for timestamp, channel, can_id, data, flags, direction in log:
            step = 0 if self.latest is None else timestamp - self.latest
            until = self.now + min(max(step, 0), LONGEST_GAP_S)
            self.run_until(until)
            self.arrive(until, timestamp, direction)
            if channel not in self.buses:
                if len(self.buses) == _MOST_CHANNELS:
                    self.buses.clear()
                self.buses[channel] = bus_of(channel, self._channels, log.where)
            yield self.buses[channel], channel, can_id, data, flags

    def arrive(self, now: float, timestamp: float, direction: str) -> None:
        self.now, self.timestamp, self.latest, self.direction = now, timestamp, timestamp, direction

    def run_until(self, until: float) -> None:
        while self.timers.next <= until:
            step = max(0, self.timers.next - self.now)
            self.now, self.timestamp = max(self.now, self.timers.next), self.timestamp + step
            self.timers.run(self.now)


class LogKeys:
    """Keys from `--key` files, or else from the stores, which are neither locked nor written."""

    def __init__(
        self,
        vehicle: Vehicle,
        given: Mapping[str, bytes],
        cleanup: ExitStack,
        session: KeySource | None = None,
    ) -> None:
        """`session` stands in for the service's store."""
        self.session_source = session
        self._vehicle, self._given, self._cleanup = vehicle, given, cleanup
        self._generations: dict[str, list[Key]] = {}
        self.ages: dict[str, int] = {}  # by key: how many rotations back `static` goes
        for name in given:
            vehicle.check_static_key(name)

    def static(self, name: str) -> Key:
        if name in self._given:
            return in_software(self._given[name])
        if name in self._vehicle.pool_keys:
            return self.generations(name)[: self.ages.get(name, 0) + 1][-1]
        for role in self._vehicle.roles.values():
            if name in role.static_keys and has_store(self._vehicle, role.name):
                return self._store(role.name).static(name)
        raise InputError(f"no store holds the key {name!r}; run `secoc provision`, or give --key {name}=FILE")

    def generations(self, name: str) -> list[Key]:
        """The newest first. Only a key of the service has several."""
        if name in self._given or name not in self._vehicle.pool_keys:
            return [self.static(name)]
        if name not in self._generations:
            self._generations[name] = list(map(in_software, values_of(self.service(), name)))
        return self._generations[name]

    def service(self) -> KeyStore:
        return self._store(SERVICE)

    def old_services(self) -> list[KeyStore]:
        """For format 1: the service's store, and the copy that `upgrade` has kept of it."""
        store = self.service()
        versions = store.contents, contents_before_upgrade(self._vehicle, SERVICE)
        return [KeyStore(each, store.hsm, open_hsm("cryptography")) for each in versions if each]

    def session(self) -> KeySource:
        self.session_source = self.session_source or self.from_service()
        return self.session_source

    def from_service(self) -> KeySource:
        store = self.service()
        check_owners(self._vehicle, store.ledger.all_owners)
        in_memory = KeyStore(store.contents, store.hsm, open_hsm("cryptography"))
        return ServiceKeys(self._vehicle, in_memory, read_history(store_folder(self._vehicle, SERVICE)))

    def _store(self, owner: str) -> KeyStore:
        return self._cleanup.enter_context(open_store(self._vehicle, owner, "read"))
