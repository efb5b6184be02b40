"""Check a log on the native plane. The pump reads its usual records, and Python the others."""

import re
from collections.abc import Collection
from functools import partial
from typing import Any

from dbc.message import Message
from dbc.model import Role, Vehicle
from keymgmt.events import Event, Report
from secoc.core.plane import Plane
from secoc.core.port import Handler, Port
from secoc.native.ends import NativeReceiver
from secoc.native.plane import NativePlane
from secoc.native.records import HopKind, PumpHop
from secoc.native.table import TableDraft
from secoc_tools.recording.formats.records import Form, Write
from secoc_tools.recording.logs import LogReader
from secoc_tools.recording.playback import LONGEST_GAP_S, LogKeys
from secoc_tools.recording.verify import Verification

# So many rejections are reported at their own lines. Later ones come in bunches, which is far quicker.
_PLACED_REJECTIONS = 1000
_LIKE_AN_ID = re.compile("[a-f][0-9a-f]?|[a-f][0-9a-f]{0,7}x", re.IGNORECASE)  # as a name in an ASC file


class NativeVerification(Verification):
    def __init__(
        self,
        vehicle: Vehicle,
        keys: LogKeys,
        write: Write | None,
        report: Report,
        carried: Collection[Message],
    ) -> None:
        self._carried, self._rejections = carried, 0
        names = (name for bus in vehicle.buses.values() for name in bus.messages)
        self._has_hex_names = any(map(_LIKE_AN_ID.fullmatch, names))
        super().__init__(vehicle, keys, write, partial(self._count_and_report, report))
        self._expiry = self.time.timers.timer(self._expire)
        self._load()

    def run(self, log: LogReader) -> dict[str, Any]:
        log.skimmer = self
        return super().run(log)

    def skim(self, chunk: bytes, offset: int, form: Form) -> tuple[int, int]:
        time, plane = self.time, self._plane
        assert time.latest is not None
        channels = [(channel, plane.links[bus]) for channel, bus in time.buses.items()]
        deliveries: list[tuple[int, int, bytes, int, float, str, str]] = []
        plane.commit()
        offset, lines, now, latest, last_channel, last_direction = plane.pump.scan(
            chunk,
            offset,
            (*form, self._has_hex_names),
            channels,
            time.now,
            time.latest,
            time.timers.next,
            LONGEST_GAP_S,
            deliveries,
        )
        for subject, can_id, data, flags, timestamp, channel, direction in deliveries:
            self._arrive(now, timestamp, channel, direction)
            plane.python_hops[subject](can_id, data, flags, now)
        if last_channel is not None:
            self._arrive(now, latest, last_channel, last_direction)
        return offset, lines

    def settle(self) -> None:
        while not self._plane.serve():
            pass
        if self._rejections < _PLACED_REJECTIONS:
            self._plane.pump.unmute()
        self._expiry.set(self._plane.pump.deadline())

    def _make_plane(self, vehicle: Vehicle, role: Role) -> tuple[Plane, dict[str, Port]]:
        self._plane = plane = NativePlane(role, self._carried, self.time.timers, vehicle.gateway)
        plane.accounts |= dict.fromkeys(plane.links.values(), lambda column, frames: None)
        return plane, {bus.name: plane.port(bus, self._report) for bus in role.buses}

    def _load(self) -> None:
        plane, draft = self._plane, TableDraft(self._plane, self.station)
        plane.accounts[plane.free_row] = self._count_unsecured
        for bus in self.ports:
            counted = PumpHop(HopKind.COUNT, plane.free_row)
            draft.add_bus(bus, {}, [self._hop_to(partial(self._pass, bus)) if self._write else counted])
        for message, receiver in self.station.receivers.items():
            if self._write and isinstance(receiver, NativeReceiver):
                draft.add_exits(receiver, [self._hop_to(partial(self._deliver, message, None))])
        draft.load(plane.free_row + 1)

    def _hop_to(self, handler: Handler) -> PumpHop:
        subject = len(self._plane.python_hops)
        self._plane.python_hops[subject] = handler
        return PumpHop(HopKind.PYTHON, self._plane.free_row, subject=subject)

    def _receive(self, bus: str, can_id: int, data: bytes, flags: int) -> None:
        super()._receive(bus, can_id, data, flags)
        self.settle()

    def _arrive(self, now: float, timestamp: float, channel: str, direction: str) -> None:
        self.time.arrive(now, timestamp, direction)
        self._channels[self.time.buses[channel]] = channel

    def _expire(self, now: float) -> None:
        """Halves of companion PDUs have waited long enough."""
        self._plane.pump.step(now)
        self.settle()

    def _count_unsecured(self, column: int, frames: int) -> None:
        self._unsecured += frames

    def _count_and_report(self, report: Report, event: Event) -> None:
        self._rejections += 1
        report(event)
