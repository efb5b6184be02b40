"""What the gateway, the proxy and the key server share: signals, logs, control, metrics and systemd."""

import gc
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from select import select
from typing import Any

from dbc.errors import InputError, SecocError
from dbc.files import describe
from dbc.model import SERVICE, Vehicle
from gateway.daemons.audit import event_json
from gateway.daemons.control import GATEWAY, ControlServer, Request, alias_path, socket_path
from gateway.daemons.forwarder import Arrange, Forwarder
from gateway.daemons.service_keeper import ServiceKeeper
from gateway.daemons.watchdog import BEAT_S, Watchdog
from gateway.status import ForwarderStatus
from keymgmt.events import Event
from secoc.runtime.event_log import EventLog
from secoc.runtime.mailbox import Mailbox, Waker

DEFAULT_METRICS = ("127.0.0.1", 9464)
_FORWARDER_PATIENCE_S = 2.0
_SERVICE_PATIENCE_S = 120.0  # a slow token may hold it up, and a restart would stop the routes too
_SWITCH_S = 50e-6  # by default a busy thread may keep the forwarding one waiting for 5 ms
_QUEUED_LINES = 4096
_REMINDER_S = 600


@dataclass(frozen=True)
class Options:
    metrics: tuple[str, int] | None = DEFAULT_METRICS
    json: bool = False
    heartbeat: Path | None = None
    data_plane: str | None = None


class Daemon:
    """Its own thread only writes logs and watches the others, so a blocked stderr delays no frame."""

    def __init__(
        self, vehicle: Vehicle, options: Options, arrange: Arrange | None, *, key_service: bool
    ) -> None:
        self._vehicle, self._options = vehicle, options
        self._arrange, self._hosts_service = arrange, key_service
        self._waker = Waker()
        self._lines: Mailbox[Event] = Mailbox(_QUEUED_LINES, self._waker.wake)
        self._log = EventLog(self._lines.put)
        self._forwarder: Forwarder | None = None
        self._server: ServiceKeeper | None = None
        self._signals: set[int] = set()
        self._watchdog = Watchdog()

    def run(self) -> None:
        """Until SIGTERM or SIGINT. Raises SecocError if it has to stop."""
        sys.setswitchinterval(_SWITCH_S)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._note_signal)
        with ExitStack() as cleanup:
            cleanup.callback(self._write_lines)
            self._start(cleanup)
            gc.freeze()  # a collection stops Python's threads, and need not walk what is here to stay
            if self._forwarder:
                self._watchdog.watch(self._forwarder.ping, _FORWARDER_PATIENCE_S)
            if self._server:
                self._watchdog.watch(self._server.ping, _SERVICE_PATIENCE_S)
            self._watchdog.start()
            cleanup.callback(self._watchdog.close)
            self._lines.put(Event("started", str(self._vehicle.path)))
            self._supervise()

    def _start(self, cleanup: ExitStack) -> None:
        if self._hosts_service:
            self._server = ServiceKeeper(self._vehicle, self._report_for_service, alone=not self._arrange)
            cleanup.callback(self._server.close)
            self._server.start(partial(self._listen, SERVICE))
        if self._arrange:
            collect = self._server.collect if self._server else lambda event: False
            self._forwarder = Forwarder(
                self._vehicle, self._arrange, self._log.report, self._options.data_plane, collect
            )
            cleanup.callback(self._forwarder.close)
            if self._server:
                self._server.check_host(self._forwarder.live.vehicle_id, self._forwarder.live.role.name)
                self._forwarder.note_service(self._server.failure)
            cleanup.callback(self._listen(self._forwarder.live.role.name, self._command_forwarder).close)
        if address := self._options.metrics:
            from gateway.daemons.metrics import StatusMetrics, serve_metrics

            metrics = StatusMetrics(self._forwarder, self._server.status if self._server else lambda: None)
            try:
                cleanup.callback(serve_metrics(*address, metrics))
            except OSError as error:
                text = f"cannot serve metrics on {address[0]}:{address[1]}: {describe(error)}; set --metrics"
                if address is not DEFAULT_METRICS:
                    raise SecocError(text) from None
                self._lines.put(Event("metrics_off", text))

    def _report_for_service(self, event: Event) -> None:
        """A gateway and its key service each watch the buses, so the log says which of them speaks."""
        if self._arrange and event.bus and not event.node:
            event = replace(event, node=SERVICE)
        self._log.report(event)

    def _listen(self, owner: str, handle: Callable[[Request, Path | None], Any]) -> ControlServer:
        names = [owner, GATEWAY] if owner == self._vehicle.gateway.node else [owner]
        aliases = [alias_path(self._vehicle.path, name) for name in names]
        return ControlServer(socket_path(self._vehicle, owner), aliases, handle)

    def _supervise(self) -> None:
        beat_at = remind_at = 0.0
        while not self._signals & {signal.SIGTERM, signal.SIGINT}:
            if signal.SIGHUP in self._signals:
                self._signals.discard(signal.SIGHUP)
                self._reload()
                gc.collect()  # or the vehicles of many reloads would pile up first
                remind_at = 0
            if (now := time.monotonic()) >= beat_at:
                beat_at = now + BEAT_S
                self._beat()
            if now >= remind_at and self._forwarder:
                remind_at = now + _REMINDER_S
                if names := self._forwarder.status()["unprotected"]:
                    self._lines.put(Event("unprotected", f"in observe mode: {', '.join(names)}"))
            self._log.flush()
            self._write_lines()
            select([self._waker], [], [], BEAT_S)

    def _beat(self) -> None:
        alive = self._watchdog.check()
        if self._forwarder and self._server:  # a key service carries on, to be told what to do
            self._forwarder.note_service(self._server.failure)
            alive = alive and not self._server.failure
        elif self._forwarder:
            self._forwarder.live.check()
        if alive and self._options.heartbeat and (self._forwarder is None or self._forwarder.ready):
            with suppress(OSError):  # then the health check fails, which says enough
                self._options.heartbeat.touch()

    def _reload(self) -> None:
        try:
            if self._server:
                self._server.reload()
        except SecocError as error:
            self._lines.put(Event("reload_failed", f"the key service keeps the old files: {error}"))
        try:
            if self._forwarder:
                self._forwarder.reload()
        except InputError as error:
            self._lines.put(Event("reload_failed", f"the old routes stay: {error}"))

    def _command_forwarder(self, request: Request, opened: Path | None) -> ForwarderStatus:
        if request.command != "status":
            raise InputError(f"this is a node's socket; only the key service's takes `{request.command}`")
        assert self._forwarder
        return self._forwarder.status()

    def _note_signal(self, number: int, _: object) -> None:
        self._signals.add(number)
        self._waker.wake()

    def _write_lines(self) -> None:
        self._waker.clear()
        for event in self._lines.take(_QUEUED_LINES):
            line = event_json(event) if self._options.json else f"{time.strftime('%H:%M:%S')} {event}"
            with suppress(OSError):  # nobody is reading, and the vehicle still needs its gateway
                print(line, file=sys.stderr, flush=True)
