"""Check a recording: one station that receives everything and sends nothing."""

from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from dbc.errors import InputError
from dbc.frames import ERROR, padded
from dbc.message import Message, Secured
from dbc.model import Role, Vehicle
from dbc.timings import COMPANION_WAIT_S, ISOTP_TIMEOUT_S
from keymgmt.events import Event, Report
from secoc.core.carriers.transport import TransportReceiver
from secoc.core.counters import CounterStore
from secoc.core.plane import Plane
from secoc.core.port import Frame, Port
from secoc.core.session.recording import follow_recording, timekeepers_on
from secoc.core.station import Station
from secoc.core.status import MessageStatus
from secoc.core.verifier import Verified
from secoc_tools.recording.format_1.follower import OldFollower
from secoc_tools.recording.formats.records import Write
from secoc_tools.recording.logs import LogReader
from secoc_tools.recording.old_keys import OldKeys
from secoc_tools.recording.playback import PREVIEW_FRAMES, PREVIEW_PERIODS, LogKeys, LogTime
from secoc_tools.recording.static_syncs import follow_rotations, foresee_syncs
from secoc_tools.recording.transfers import LoggedTransfer

_EDGE_S = 0.025  # a payload and its companion lie closer together than this
_SAME_MOMENT_S = 0.05  # in which the beacons of two runs come


def listening_role(vehicle: Vehicle) -> Role:
    return Role("", tuple(vehicle.buses.values()), (), tuple(vehicle.secured))


class Verification:
    """`write` gets what receivers would deliver, and the unsecured frames."""

    def __init__(self, vehicle: Vehicle, keys: LogKeys, write: Write | None, report: Report) -> None:
        self.time = LogTime(vehicle)
        self._write, self._report, self._unsecured = write, report, 0
        self._excused: Counter[tuple[str | None, ...]] = Counter()
        self._past_end, self._replayed_runs = False, 0
        self._channels = {name: bus.channel for name, bus in vehicle.buses.items()}
        role = listening_role(vehicle)
        plane, self.ports = self._make_plane(vehicle, role)
        self.station = Station(
            vehicle,
            role,
            self.ports,
            self.time.timers,
            static_key=keys.static,
            counters=CounterStore(),
            deliver=self._deliver,
            report=self._judge,
            passive=True,
            plane=plane,
        )
        self.follower = None
        if vehicle.needs_upgrade:
            OldFollower(vehicle, keys.old_services(), self.station.ends)
        elif vehicle.domains:
            self.follower = follow_recording(vehicle, keys.session(), self.station.ends, self._judge)
        self._keys, self._old_keys = keys, OldKeys(self.station)
        follow_rotations(self.station, keys)
        for name, port in self.ports.items():
            port.fallback, port.on_unpacked = partial(self._pass, name), self._pass_unpacked

    def look_ahead(self, log: LogReader) -> None:
        """Read the first syncs and beacons early, so that the frames before them can be checked too."""
        foresee_syncs(self.station, self._keys, log)
        if self.follower is None:
            return
        vehicle, time = self.station.vehicle, LogTime(self.station.vehicle)
        speakers = {bus: timekeepers_on(vehicle, bus) for bus in vehicle.buses}
        unheard = {domain.bus for domain in vehicle.domains}
        until = PREVIEW_PERIODS * vehicle.key_service.sync_period_ms / 1000
        with suppress(InputError):  # the reading proper meets it again, and names it
            for bus, _, can_id, data, _ in islice(time.play(log.preview()), PREVIEW_FRAMES):
                if time.now > until:
                    return
                if (speaker := speakers[bus].get(can_id)) and self.follower.foresee(*speaker, data):
                    unheard.discard(speaker[0])
                    until = until if unheard else min(until, time.now + _SAME_MOMENT_S)

    def run(self, log: LogReader) -> dict[str, Any]:
        time, ports = self.time, self.ports
        self.look_ahead(log)
        for bus, channel, can_id, data, flags in time.play(log):
            self._channels[bus] = channel
            if log.transfer:
                self._retell(bus, log.transfer, (can_id, data, flags))
            else:
                self._receive(bus, can_id, data, flags)
        time.run_until(time.now + COMPANION_WAIT_S - _EDGE_S)
        self.station.plane.collect()
        self._past_end = True
        time.run_until(time.now + ISOTP_TIMEOUT_S)
        rows, source = self._rows(), self._keys.session_source
        outdated = self._old_keys.relabel(rows, saw_newer_keys=source.saw_newer_keys) if source else []
        reasons = sum((Counter(row["rejected"]) for row in rows), Counter[str]())
        return {
            "verified": sum(row["verified"] for row in rows),
            "rejected": reasons.total(),
            "unsecured": self._unsecured,
            "other_sources": sum(row.get("other_sources", 0) for row in rows),
            "unfinished": self._excused.total(),
            "only_bare": self._only_bare(rows),
            "unknown_keys": [message.label for message in outdated],
            "replayed_runs": self._replayed_runs,
            "reasons": dict(reasons),
            "control_rejected": dict(sum((port.rejected for port in ports.values()), Counter[str]())),
            "messages": rows,
        }

    def _make_plane(self, vehicle: Vehicle, role: Role) -> tuple[Plane, dict[str, Port]]:
        return Plane(), {bus.name: Port(bus, lambda *_: None, self._report) for bus in role.buses}

    def _receive(self, bus: str, can_id: int, data: bytes, flags: int) -> None:
        self.ports[bus].receive(can_id, data, flags, self.time.now)

    def _deliver(
        self, message: Secured, payload: Verified | None, can_id: int, data: bytes, flags: int, now: float
    ) -> None:
        if self._write and not message.within:
            if len(data) > 8 and not (message.layout.dynamic and not message.container):
                data = data.ljust(padded(len(data)), b"\0")
            self._record(message.bus, can_id, data, flags)

    def _retell(self, bus: str, transfer: LoggedTransfer, frame: Frame) -> None:
        """The plain transfer takes the secured one's times."""
        if not transfer.retold:
            message = self.ports[bus].bus.message_at(transfer.can_id)
            assert isinstance(message, Secured)
            receiver, pdu = self.station.receivers[message], transfer.pdu
            assert isinstance(receiver, TransportReceiver)
            transfer.retell(pdu and receiver.open(pdu, transfer.can_id, self.time.now))
            if pdu is None and transfer.at_the_end:
                self._excused[bus, message.name, None] += 1
            elif pdu is None:
                receiver.verifier.reject("bad_transfer")
        for can_id, data in transfer.retold.popleft():
            self._record(bus, can_id, data, 0)

    def _pass(self, bus: str, can_id: int, data: bytes, flags: int, now: float) -> None:
        self._unsecured += not can_id & ERROR
        self._record(bus, can_id, data, flags)

    def _pass_unpacked(self, message: Message, data: bytes, flags: int, verdict: str, arrived: float) -> None:
        if message.container:
            self._record(message.bus, message.id, data, flags)
        elif verdict == "unsecured" and self.ports[message.bus].bus.security_use(message.id):
            self._unsecured += 1  # in any other container, its whole frame counts

    def _record(self, bus: str, can_id: int, data: bytes, flags: int) -> None:
        if self._write:
            self._write(self.time.timestamp, self._channels[bus], can_id, data, flags, self.time.direction)

    def _judge(self, event: Event) -> None:
        """Half of a PDU at either end of the log is no forgery."""
        event.time = self.time.timestamp
        self._replayed_runs += event.kind == "replayed_run"
        at_start = event.reason == "no_payload" and self.time.now <= COMPANION_WAIT_S + _EDGE_S
        if event.kind == "other_source":  # the summary has their number
            return
        if event.kind in ("rejected", "unverified") and (
            self._past_end or (at_start and self._is_first(event))
        ):
            self._excused[event.bus, event.message, event.reason] += 1
        else:
            self._old_keys.note(event)
            self._report(event)

    def _only_bare(self, rows: list[MessageStatus]) -> list[str]:
        """The end of the log excuses a missing trailer only where the message has otherwise had one."""
        verified = {(row["bus"], row["message"]) for row in rows if row["verified"]}
        bare = (subject for subject, count in self._excused.items() if count and subject[2] == "no_trailer")
        return [f"{bus}/{name}" for bus, name, _ in bare if (bus, name) not in verified]

    def _is_first(self, event: Event) -> bool:
        return not self._excused[event.bus, event.message, event.reason]

    def _rows(self) -> list[MessageStatus]:
        rows = self.station.counts()
        for row in rows:
            excused = {
                reason: self._excused[row["bus"], row["message"], reason] for reason in row["rejected"]
            }
            row["rejected"] = dict(Counter(row["rejected"]) - Counter(excused))
        return [row for row in rows if row["verified"] or row["rejected"] or row.get("other_sources")]
