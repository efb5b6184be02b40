"""Put the key service on the buses. On each it is also the last timekeeper in the list."""

from collections.abc import Callable, Mapping

from dbc.errors import SecocError
from dbc.model import SERVICE, Vehicle
from dbc.timings import FAILURE_RETRY_S
from keymgmt.events import Event, Report
from keymgmt.hsm import HsmError, KeyLostError
from keymgmt.session.channels import Enrol, is_enrolment
from keymgmt.session.derivation import moves_subject, sync_subject
from keymgmt.session.history import KeyMade, RunSeen
from keymgmt.session.issuer import Draw
from keymgmt.session.service import Service
from keymgmt.session.status import KeyStatus
from keymgmt.store import KeyStore
from secoc.core.key_channels import KeyChannels
from secoc.core.moves import Moves
from secoc.core.port import Port
from secoc.core.session.bus_time import BusTime
from secoc.core.status import TimeStatus
from secoc.core.timers import Timers


class StationStatus(KeyStatus):
    serving: bool
    period: int
    key_age_s: float
    time: dict[str, TimeStatus]


class ServiceStation:
    def __init__(
        self,
        vehicle: Vehicle,
        store: KeyStore,
        ports: Mapping[str, Port],
        timers: Timers,
        *,
        draw: Draw,
        random: Callable[[int], bytes],
        report: Report,
        enrol: Enrol | None = None,
    ) -> None:
        self._timers, self._report, self._enrol = timers, report, enrol
        nodes = sorted({node for port in ports.values() for node in port.bus.key_ids})
        self._moves_subject = moves_subject(vehicle)
        self._channels = KeyChannels(ports, timers, "service", nodes, self._receive, former=True)
        self.service = Service(
            vehicle,
            store,
            draw=draw,
            channels=self._channels,
            random=random,
            report=report,
            now=timers.clock(),
        )
        self._moves = Moves(ports.values(), timers, lambda: None)
        if self._is_moving:
            self._moves.begin(spared={can_id for port in ports.values() for can_id in port.listeners})
        else:
            self._channels.leave_former_ids()
        self._timer = timers.timer(self._tick)
        self._timer.set(timers.clock())
        self._announced = False
        self.times = {
            domain.bus: BusTime(
                vehicle,
                domain,
                SERVICE,
                self.service.issuer.keyring,
                ports[domain.bus],
                timers,
                moves=self._moves,
                random=random,
                report=report,
                on_failure=self._failed,
                on_change=self._timer.set,
                on_dropped=lambda runs: None,
            )
            for domain in vehicle.domains
        }

    def status(self) -> StationStatus:
        times = {bus: time.status() for bus, time in self.times.items()}
        return {
            **self.service.status(),
            "serving": True,
            "period": max(time["period"] for time in times.values()),
            "key_age_s": max(time["run_age_s"] for time in times.values()),
            "time": times,
        }

    def present(self) -> list[RunSeen | KeyMade]:
        """What its history must have of this moment."""
        runs = [RunSeen(*run) for time in self.times.values() for run in time.runs.held]
        return [*runs, *self.service.changes.volatile_keys()]

    def rotate(self, *, force: bool = False, static: bool = False) -> None:
        self.service.rotate(force=force, static=static)
        self._wake_buses()

    def finish_update(self, *, force: bool = False) -> None:
        self.service.finish_update(force=force)
        self._wake_buses()

    def expel(self, node: str) -> None:
        """The store has voided the sync key of each bus whose time the node has shared."""
        for bus, time in self.times.items():
            if not self.service.issuer.keyring.held(sync_subject(bus)):
                time.start_afresh(self._timers.clock())
        self.service.expel(node)
        self._wake_buses()

    @property
    def _is_moving(self) -> bool:
        return bool(self._moves_subject) and self._moves_subject not in self.service.issuer.cleared

    def _wake_buses(self) -> None:
        now = self._timers.clock()
        self._timer.set(now)
        for time in self.times.values():
            time.announce(now)

    def _tick(self, now: float) -> None:
        try:
            self.service.tick(now, awake=any(time.awake for time in self.times.values()))
        except SecocError as error:
            return self._failed(error)
        self._timer.set(self.service.deadline)
        if self._moves.speaking and not self._is_moving:
            self._moves.clear()
            self._channels.leave_former_ids()
        if self.service.changes.complete and not self._announced:
            self._announced = True
            self._report(Event("service_started", f"{len(self.service.issuer.needs.messages)} message keys"))

    def _receive(self, node: str, route: int, message: bytes, now: float) -> bool:
        try:
            if is_enrolment(message) and self._enrol:
                if answer := self._enrol(node, message, now):
                    self._channels.send(node, route, answer)
                return True
            return self.service.receive(node, route, message, now)
        except SecocError as error:
            self._failed(error)
            return True
        finally:
            self._timer.set(self.service.deadline)

    def _failed(self, error: SecocError) -> None:
        self._report(Event("hsm_failed" if isinstance(error, HsmError) else "store_failed", str(error)))
        if isinstance(error, KeyLostError):
            self._report(Event("keys_lost", "the service opens its keys again"))
            self.service.close()
        self.service.deadline = self.service.changes.deadline = self._timers.clock() + FAILURE_RETRY_S
        self._timer.set(self.service.deadline)
