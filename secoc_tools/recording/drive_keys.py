"""The keys of one recording and no more: its runs' working keys, and which of its beacons are genuine."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import msgspec

from dbc.errors import InputError
from dbc.message import Secured
from dbc.model import Vehicle
from keymgmt.hsm import Key, Use
from keymgmt.hsm.backends import open_hsm
from keymgmt.session.recorded_keys import KeySource
from keymgmt.session.time import frames
from keymgmt.session.time.frames import Beacon, RunId
from keymgmt.session.time.runs import HeldRun
from keymgmt.storage import envelope
from secoc_tools.recording.live_runs import check_ended
from secoc_tools.recording.playback import LogKeys, open_log
from secoc_tools.recording.verify import Verification

_FORMAT = 2  # the protocol whose keys it has


class _Run(msgspec.Struct):
    bus: str
    timekeeper: str
    random: bytes
    beacon_tails: set[bytes]
    keys: dict[str, list[bytes]]  # by data id and sender

    def __repr__(self) -> str:
        return "<run>"


class _File(msgspec.Struct):
    runs: list[_Run]


def extract_keys(vehicle: Vehicle, log: Path, output: Path) -> list[RunId]:
    """Returns the runs whose keys it has written."""
    if not vehicle.domains:
        raise InputError(f"{vehicle.path} has no session keys, and only those belong to one drive")
    reader = open_log(vehicle, log)
    with ExitStack() as cleanup:
        extraction = _Extraction(LogKeys(vehicle, {}, cleanup).from_service())
        check = Verification(vehicle, LogKeys(vehicle, {}, cleanup, extraction), None, lambda event: None)
        check.run(reader)
    assert check.follower
    runs = extraction.needed(check.follower.runs)
    check_ended(vehicle, runs)
    envelope.write_file(output, envelope.encode(_File(list(runs.values())), number=_FORMAT))
    return list(runs)


class _Extraction(KeySource):
    """Stands between a follower and the service's keys, and notes what the recording needs."""

    def __init__(self, source: KeySource) -> None:
        self._source = source
        self._tails: dict[RunId, set[bytes]] = defaultdict(set)
        self._keys: dict[RunId, dict[str, list[bytes]]] = defaultdict(dict)

    def needed(self, runs: Iterable[HeldRun]) -> dict[RunId, _Run]:
        """Only for the messages of which a frame has verified, since anyone can replay a beacon."""
        written = {}
        for run in runs:
            used = [_stream(*stream) for stream, counter in run.counters.items() if counter.value >= 0]
            if used:
                keys = {stream: self._keys[run.id][stream] for stream in used}
                written[run.id] = _Run(*run.id, self._tails[run.id], keys)
        if not written:
            raise InputError("no frame of the log verifies under these stores; is it this vehicle's?")
        return written

    def read_beacon(self, bus: str, timekeeper: str, head: bytes, tail: bytes) -> Beacon | None:
        if beacon := self._source.read_beacon(bus, timekeeper, head, tail):
            self._tails[beacon.run].add(tail)
        return beacon

    def read_sync(self, run: RunId, known_period: int, frame: bytes) -> int | None:
        return self._source.read_sync(run, known_period, frame)

    def working_keys(self, message: Secured, sender: str, run: RunId) -> list[Key]:
        keys = self._source.working_keys(message, sender, run)
        noted = self._keys[run].setdefault(_stream(message, sender), [])
        noted += [value for value in (key.export() for key in keys) if value not in noted]
        return keys

    def hear_message(self, node: str, message: bytes, on_change: Callable[[str], None]) -> bool:
        return self._source.hear_message(node, message, on_change)

    def came_before(self, run: RunId, other: RunId) -> bool:
        return self._source.came_before(run, other)

    def forget(self, run: RunId) -> None:
        self._source.forget(run)


class DriveKeys(KeySource):
    """It has no key for time frames or key messages, since those would outlast the drive."""

    def __init__(self, path: Path) -> None:
        try:
            runs = envelope.read(path, _File).runs
        except envelope.DamagedError:
            raise InputError(f"{path}: damaged, or not from `secoc keys extract`") from None
        self._runs = {RunId(run.bus, run.timekeeper, run.random): run for run in runs}
        self._hsm = open_hsm("cryptography")

    def read_beacon(self, bus: str, timekeeper: str, head: bytes, tail: bytes) -> Beacon | None:
        beacon = frames.unchecked_beacon(bus, timekeeper, head, tail)
        return beacon if beacon.run in self._runs and tail in self._runs[beacon.run].beacon_tails else None

    def read_sync(self, run: RunId, known_period: int, frame: bytes) -> int | None:
        """A beacon has begun the same period."""
        return known_period

    def working_keys(self, message: Secured, sender: str, run: RunId) -> list[Key]:
        values = self._runs[run].keys.get(_stream(message, sender), [])
        return [self._hsm.import_key(value, Use.MAC | Use.AEAD) for value in values]

    def hear_message(self, node: str, message: bytes, on_change: Callable[[str], None]) -> bool:
        return True

    def came_before(self, run: RunId, other: RunId) -> bool:
        return False

    def forget(self, run: RunId) -> None:
        pass


def _stream(message: Secured, sender: str) -> str:
    return f"{message.layout.data_id}/{sender}"
