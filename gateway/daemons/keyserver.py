"""The live key service. It has its own thread and links, so its slow calls never delay a route."""

import os
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from dbc.errors import InputError, SecocError
from dbc.model import SERVICE, Vehicle
from gateway.daemons.audit import AUDIT_FILE, AuditLog
from gateway.daemons.history import HistoryWriter
from gateway.daemons.operator import removable
from gateway.status import ServerStatus
from keymgmt.enrolment.exchange import Registrar, tls_context
from keymgmt.entropy.pool import KeyPool
from keymgmt.entropy.sources import Conditioner, open_sources
from keymgmt.events import Event, Report
from keymgmt.hsm.backends import CHIPS
from keymgmt.records import Testimony
from keymgmt.she_loading import record_load
from keymgmt.static_state import SheState
from keymgmt.storage.folder import open_store, store_folder
from keymgmt.storage.provision import key_new_device
from keymgmt.store import Identity, KeyStore
from secoc.core.session.service_station import ServiceStation
from secoc.runtime import clock
from secoc.runtime.attachment import Attachment
from secoc.runtime.event_log import EventLog
from secoc.runtime.loop import Loop
from secoc.runtime.outbox import Outbox

_QUEUED_FRAMES = 4096
_WATCH_S = 0.1
_ANYONE_CAN_CAUSE = {"bad_proof", "enrolment_closed", "rejoined"}  # so these must not push out older lines
_JUNK_SPACING_S = 3600
_NOT_AUDITED = {
    "key_message_rejected",
    "sync_rejected",
    "overflow",
    "asleep",
    "awake",
    "following",
    "reported",
}


def check_needed(vehicle: Vehicle) -> None:
    if not vehicle.has_key_service:
        raise InputError(f"{vehicle.path} uses no session keys, so it needs no key service")


class KeyServer:
    """Serves keys until it is closed, and waits for interfaces that are down.

    Commands take a node's name exactly as the vehicle has it. A `store` that is given stays open.
    """

    def __init__(self, vehicle: Vehicle, report: Report, *, store: KeyStore | None = None) -> None:
        check_needed(vehicle)
        self._vehicle, self._outer_report = vehicle, report
        self._audit_after: dict[object, float] = {}
        settings = vehicle.key_service
        with ExitStack() as cleanup:
            self._store = store = store or cleanup.enter_context(open_store(vehicle, SERVICE))
            audit = AuditLog(store_folder(vehicle, SERVICE) / AUDIT_FILE, store.contents.vehicle)
            cleanup.callback(audit.close)
            self._audit = EventLog(audit.write)
            self._history = HistoryWriter(store_folder(vehicle, SERVICE), self._report)
            # Enough for everything to start at once, and then for one rotation.
            keys = len(vehicle.session_messages) + len(vehicle.pool_keys)
            needed = 1 + keys + 2 * len(vehicle.session_roles)
            low = max(settings.pool_low_keys or needed + keys, keys + 3)
            sources = open_sources(settings.entropy, store.hsm, vehicle.path.parent)
            conditioner = Conditioner(
                sources, settings.entropy_bits_per_byte, settings.entropy_stall_s, self._report
            )
            high, stop = max(low, settings.pool_high_keys or 2 * low), settings.on_entropy_failure == "stop"
            self.pool = KeyPool(store.session_hsm, conditioner, low, high, self._report, stop_on_failure=stop)
            cleanup.callback(self.pool.close)
            self.loop = Loop("key-service")
            self._attachments = {}
            for bus in (bus for bus in vehicle.buses.values() if bus.key_ids):
                only = {up for up, _ in bus.key_ids.values()} | {*bus.time_ids.values(), *bus.moved_ids}
                attachment = Attachment(
                    self.loop, bus, Outbox(bus, _QUEUED_FRAMES), self._report, patient=True, only=only
                )
                self._attachments[bus.name] = attachment
                cleanup.callback(attachment.close)
            ports = {name: attachment.port for name, attachment in self._attachments.items()}
            self._registrar = Registrar(self._tls, self._install, self._report)
            self._station = ServiceStation(
                vehicle,
                store,
                ports,
                self.loop.timers,
                draw=self.pool.take,
                random=os.urandom,
                report=self._report,
                enrol=self._registrar.receive,
            )
            cleanup.callback(_destroy_handles, self._station)
            self._watchman = self.loop.timers.timer(self._watch)
            self._watchman.set(clock.now())
            cleanup.callback(self.loop.close)
            self._cleanup = cleanup.pop_all()
        self.loop.start()

    @property
    def removable(self) -> list[str]:
        return removable(self._store)

    def status(self) -> ServerStatus:
        def read() -> ServerStatus:
            now, pool = clock.now(), self.pool
            return {
                **self._station.status(),
                "vehicle": self._store.contents.vehicle,
                "pool": {"keys": len(pool), "low": pool.low, "high": pool.high},
                "entropy": {"sources": pool.sources, "failed": pool.failures},
                "enrolment_open": self._registrar.open_for(now),
                "buses": {name: attachment.status() for name, attachment in self._attachments.items()},
            }

        return self.loop.call(read).result()

    def rotate(self, *, force: bool = False, static: bool = False) -> None:
        self.loop.call(lambda: self._station.rotate(force=force, static=static)).result()

    def note_load(self, node: str, state: SheState) -> None:
        self.loop.call(partial(record_load, self._vehicle, self._store, node, state)).result()
        if state.loaded:
            self._report(Event("she_loaded", f"UID {state.uid.hex()}", node))

    def finish_update(self, *, force: bool = False) -> None:
        self.loop.call(lambda: self._station.finish_update(force=force)).result()

    def testimonies(self) -> dict[str, Testimony]:
        return self.loop.call(self._station.service.testimonies).result()

    def revoke(self, node: str) -> None:
        def revoke() -> None:
            self._registrar.close(node)
            self._store.revoke(node)
            self._expel(node, "revoked")

        self.loop.call(revoke).result()

    def replace(self, node: str, folder: Path | None) -> None:
        make_key = partial(key_new_device, self._vehicle, self._store, node, folder)
        if node in self._vehicle.shes:
            records = None
        elif self._store.contents.backend in CHIPS:  # that may take seconds, in which the service must go on
            records = make_key()
        else:
            records = self.loop.call(make_key).result()

        def replace() -> None:
            self._store.set_device(node, records) if records else self._store.replace_she(node)
            self._expel(node, "replaced")

        self.loop.call(replace).result()

    def admit(self, node: str, seconds: float) -> None:
        self.loop.call(lambda: self._registrar.open(node, clock.now() + seconds)).result()
        self._report(Event("enrolment_opened", f"for {seconds:g} s", node))

    def close(self) -> None:
        self._cleanup.close()

    def _expel(self, node: str, why: str) -> None:
        self._report(Event(why, node=node))
        self._station.expel(node)

    def _tls(self) -> Any:
        files = self._vehicle.key_service.enrolment
        if files is None:
            raise InputError(
                "set ca, certificate and private_key in [key_service.enrolment], then restart the service"
            )
        return tls_context(
            *map(self._vehicle.resolve, (files.ca, files.certificate, files.private_key)), service=True
        )

    def _install(self, node: str, mac: bytes, wrap: bytes, identity: Identity) -> None:
        self._store.keep_device(node, mac, wrap, identity)
        self._expel(node, "enrolled")

    def _watch(self, now: float) -> None:
        self._watchman.set(now + _WATCH_S)
        self._audit.flush()
        self._history.keep(self._station.present())
        if self.pool.stopped:
            causes = "; ".join(f"{name}: {why}" for name, why in self.pool.failures.items())
            raise SecocError(
                f'an entropy source failed ({causes}); mend it, or set on_entropy_failure = "continue"'
            )

    def _report(self, event: Event) -> None:
        event.time = time.time()
        if event.kind == "keys_lost":
            self.pool.discard()
        elif event.kind == "joined" and event.node:
            self._registrar.close(event.node, only_if_keyed=True)
        subject, now = (event.node, event.reason), clock.now()
        if event.kind not in _NOT_AUDITED and now >= self._audit_after.get(subject, 0):
            self._audit.report(event)
            if event.reason in _ANYONE_CAN_CAUSE:
                self._audit_after[subject] = now + _JUNK_SPACING_S
        self._outer_report(event)


def _destroy_handles(station: ServiceStation) -> None:
    with suppress(SecocError):  # a token that is gone has lost them anyway
        station.service.close()
