"""Check a recording: one station that receives everything and sends nothing."""

from collections import Counter
from functools import partial
from typing import Any

from dbc.frames import ERROR, padded
from dbc.model import Role, Secured, Vehicle
from keymgmt.events import Report
from secoc.core.carriers.segments import TIMEOUT_S
from secoc.core.counters import CounterStore
from secoc.core.port import Port
from secoc.core.station import Station
from secoc.core.verifier import Verified
from secoc_tools.recording.logs import LogReader, Write
from secoc_tools.recording.playback import LogKeys, LogTime


class Verification:
    """`write` gets what receivers would deliver, and the unsecured frames."""

    def __init__(self, vehicle: Vehicle, keys: LogKeys, write: Write | None, report: Report) -> None:
        self.time = LogTime(vehicle)
        self.ports = {name: Port(bus, lambda *_: None, report) for name, bus in vehicle.buses.items()}
        self._write, self._unsecured = write, 0
        self._channels = {name: bus.channel for name, bus in vehicle.buses.items()}
        role = Role("", tuple(vehicle.buses.values()), (), tuple(vehicle.secured))
        timers = self.time.timers
        self.station = Station(
            vehicle,
            role,
            self.ports,
            timers,
            static_key=keys.static,
            counters=CounterStore(),
            deliver=self._deliver,
            report=report,
            passive=True,
        )
        if vehicle.groups:
            self.station.follow_recording(keys.service())
        for name, port in self.ports.items():
            port.fallback = partial(self._pass, name)

    def run(self, log: LogReader) -> dict[str, Any]:
        time, ports, channels = self.time, self.ports, self._channels
        for bus, channel, can_id, data, flags in time.play(log):
            channels[bus], port = channel, ports[bus]
            port.handlers.get(can_id, port.receive)(can_id, data, flags, time.now)
        time.run_until(time.now + TIMEOUT_S)  # whatever still waits for a frame is now a rejection
        rows = [row for row in self.station.counts() if row["verified"] or row["rejected"]]
        reasons = sum((Counter(row["rejected"]) for row in rows), Counter[str]())
        return {
            "verified": sum(row["verified"] for row in rows),
            "rejected": reasons.total(),
            "unsecured": self._unsecured,
            "reasons": dict(reasons),
            "control_rejected": dict(sum((port.rejected for port in ports.values()), Counter[str]())),
            "messages": rows,
        }

    def _deliver(
        self, message: Secured, payload: Verified | None, can_id: int, data: bytes, flags: int, now: float
    ) -> None:
        if self._write:
            if len(data) > 8 and not message.layout.dynamic:
                data = data.ljust(padded(len(data)), b"\0")
            self._write(self.time.timestamp, self._channels[message.bus], can_id, data, flags)

    def _pass(self, bus: str, can_id: int, data: bytes, flags: int, now: float) -> None:
        self._unsecured += not can_id & ERROR
        if self._write:
            self._write(self.time.timestamp, self._channels[bus], can_id, data, flags)
