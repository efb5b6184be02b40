"""An ECU that keeps no time and is taken over. With its sync key it tries to get a PDU delivered twice."""

from collections import deque

from dbc.model import SERVICE, TimeDomain
from keymgmt.hsm import Key
from keymgmt.hsm.backends import open_hsm
from keymgmt.session.derivation import sync_subject
from keymgmt.session.keyring import Keyring
from keymgmt.session.time import frames
from keymgmt.session.time.frames import Beacon
from keymgmt.store import KeyStore
from secoc.links.link import Frame
from secoc_tools.simulation.hosts import Host
from secoc_tools.simulation.wires import Controller
from secoc_tools.simulation.world import World

_RECORDED_FRAMES = 60
_RECORDING_S = 0.25
_BOOT_S = 0.15


class Insider:
    def __init__(self, world: World, domain: TimeDomain) -> None:
        self._world, self._domain = world, domain
        bus = world.vehicle.buses[domain.bus]
        self._ids = {name: bus.time_ids[domain.bus, name] for name in domain.timekeepers}
        self._timekeepers = {can_id: name for name, can_id in self._ids.items()}
        self._pdu_ids = {
            can_id
            for message in bus.secured
            if message.has_session_key
            for can_id in (message.id, message.companion_id)
        }
        self._heads: dict[int, bytes] = {}
        self._beacon: Beacon | None = None
        self._pdus: deque[Frame] = deque(maxlen=_RECORDED_FRAMES)
        self._ear = Controller(world.wires[domain.bus], "insider", self._hear, lambda event: None)
        self._ear.port.fallback = lambda *frame: None  # a wire passes over a port that ignores an id

    def attack(self, victim: Host, periods: int, *, timekeeper_hears: bool) -> None:
        """Push the bus ahead, record what is then sent, restart the victim, and play both again."""
        beacon, sync_key, schedule = self._beacon, self._sync_key(), self._world.schedule
        if beacon is None or sync_key is None:
            return
        sync = frames.sync_frame(sync_key, beacon.run, beacon.period + periods, switched=True)
        forged = self._ids[beacon.run.timekeeper], sync, 0
        hosts = [*self._world.hosts, *self._world.twins]
        if any(host.asleep for host in hosts if host.name == beacon.run.timekeeper):
            return  # a process that is stopped would miss it
        hearers = [host for host in hosts if timekeeper_hears or host.name != beacon.run.timekeeper]
        self._show(hearers, forged)
        self._pdus.clear()

        def restart() -> None:
            victim.stop()
            victim.start()
            schedule.at(schedule.now + _BOOT_S, self._show, [victim], forged, *self._pdus)

        schedule.at(schedule.now + _RECORDING_S, restart)

    def _show(self, hosts: list[Host], *shown: Frame) -> None:
        """Past the wire, whose faults would decide who hears them."""
        for host in hosts:
            if controller := host.controllers.get(self._domain.bus):
                for frame in shown:
                    if host.controllers[self._domain.bus] is controller:  # unless it has lost power meanwhile
                        host.run(controller.port.receive, *frame, self._world.schedule.now)

    def _hear(self, controller: Controller, frame: Frame, injected: bool) -> None:
        can_id, data, _ = frame
        if can_id in self._pdu_ids:
            self._pdus.append(frame)
        elif can_id in self._timekeepers and not injected:
            if frames.kind_of(data) == frames.TimeKind.BEACON_HEAD:
                self._heads[can_id] = data
            elif frames.kind_of(data) == frames.TimeKind.BEACON_TAIL and can_id in self._heads:
                timekeeper = self._timekeepers[can_id]
                self._beacon = frames.unchecked_beacon(
                    self._domain.bus, timekeeper, self._heads[can_id], data
                )

    def _sync_key(self) -> Key | None:
        store = KeyStore(self._world.service.hardware.keys.contents, open_hsm("cryptography"))
        subject = sync_subject(self._domain.bus)
        state = store.ledger.keys.get(subject)
        keyring = Keyring(
            store, SERVICE, lambda: store.ledger.storage_key, lambda _: state.keys if state else ()
        )
        return keyring.first(subject)
