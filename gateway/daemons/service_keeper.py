"""Keep a daemon's key service up. Routes need none, so in a gateway its failure stops nothing else."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from dbc.config.load import load_vehicle
from dbc.errors import SecocError
from dbc.model import Vehicle
from gateway.daemons.control import ControlServer, Request
from gateway.daemons.hosted_service import HostedService
from gateway.status import ServiceStatus
from keymgmt.events import Event, Report
from keymgmt.store import check_same_vehicle

Listen = Callable[[Callable[[Request, Path | None], Any]], ControlServer]

_RETRY_S = 10.0


class ServiceKeeper:
    """Where the service is `alone` in its daemon, a failure is raised. Otherwise each retry reports it.

    While it is down its store is free, so that `secoc keys restore` can mend it.
    """

    def __init__(self, vehicle: Vehicle, report: Report, *, alone: bool) -> None:
        self._vehicle, self._report, self._alone = vehicle, report, alone
        self._service: HostedService | None = None
        self._host = "", ""  # the vehicle id in the gateway's own store, and the gateway's name
        self._cleanup, self._closed, self._lock = ExitStack(), threading.Event(), threading.RLock()
        self.failure = ""

    def start(self, listen: Listen) -> None:
        self._listen = listen
        self._attempt(lambda: self._vehicle)
        threading.Thread(target=self._retry, name="secoc-service-retry", daemon=True).start()

    def check_host(self, vehicle_id: str, name: str) -> None:
        self._host = vehicle_id, f"the store of {name}"
        if self._service:
            check_same_vehicle(self._service.vehicle_id, *self._host)

    def ping(self) -> None:
        """Returns once its thread has answered, or it is down."""
        if service := self._service:
            try:
                service.ping()
            except SecocError as error:
                self._fail(error)

    def status(self) -> ServiceStatus | None:
        service = self._service
        return service.status() if service else None

    def collect(self, event: Event) -> bool:
        """False if it is down."""
        if service := self._service:
            service.collector.take(event)
        return service is not None

    def reload(self) -> None:
        if service := self._service:
            service.reload()

    def close(self) -> None:
        self._closed.set()
        self._stop()

    def _attempt(self, read_files: Callable[[], Vehicle]) -> None:
        with self._lock:
            try:
                service = self._cleanup.enter_context(closing(HostedService(read_files(), self._report)))
                check_same_vehicle(service.vehicle_id, *self._host)
                self._cleanup.callback(self._listen(service.command).close)
                self._service, self.failure = service, ""
            except SecocError as error:
                self._fail(error)

    def _retry(self) -> None:
        while not self._closed.wait(_RETRY_S):
            with self._lock:
                if self.failure and not self._closed.is_set():
                    self._attempt(lambda: load_vehicle(self._vehicle.path))

    def _fail(self, error: SecocError) -> None:
        if self._alone:
            raise error
        self._stop()
        self.failure = str(error)
        self._report(Event("service_failed", f"{error}. Routes go on, but no key can change or be revoked"))

    def _stop(self) -> None:
        with self._lock:
            self._service = None
            self._cleanup.close()
