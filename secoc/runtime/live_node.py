"""A node that is live: its locked store, its links, its station and the thread that drives them."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import NamedTuple

from dbc.errors import SecocError
from dbc.message import Message, Secured
from dbc.model import Bus, Role, Vehicle
from keymgmt.events import Event, Report
from keymgmt.hsm import Key
from keymgmt.hsm.backends import CHIPS
from keymgmt.session.errands import AT_ONCE
from keymgmt.storage.folder import COUNTER_FILE, hsm_settings, open_store, store_folder
from keymgmt.store import KeyStore
from secoc.core.carriers import ends
from secoc.core.counters import CounterStore
from secoc.core.plane import Plane
from secoc.core.station import Station
from secoc.core.status import NodeStatus, without_session_keys
from secoc.core.verifier import Verified
from secoc.runtime.attachment import Attachment
from secoc.runtime.connection import Connection
from secoc.runtime.counter_file import CounterFile
from secoc.runtime.errands import BackgroundErrands
from secoc.runtime.loop import Loop
from secoc.runtime.outbox import Outbox
from secoc.runtime.sending import repeat, send_frame

Deliver = Callable[[str, Message | None, int, bytes, int, str], None]  # bus, message, id, data, flags, status

JOIN_TIMEOUT_S = 10.0
_POLL_S = 0.002
_DRAIN_S = 2.0


class Listener(NamedTuple):
    """Both are called on the driver's thread. A frame that no DBC defines has no message."""

    deliver: Deliver
    report: Report


class LiveNode:
    """One node from its start to its stop.

    A gateway or proxy gives `route`, which gets the deliveries in place of the listeners. Such a node
    waits for interfaces that are down, and has the gateway's short queues.
    """

    def __init__(
        self, vehicle: Vehicle, role: Role, listener: Listener, *, route: ends.Deliver | None = None
    ) -> None:
        self.vehicle, self.role = vehicle, role
        self.listeners: tuple[Listener, ...] = (listener,)
        self.attachments: dict[str, Connection] = {}
        with ExitStack() as cleanup:
            store, counters = None, CounterStore()
            if role.has_session_keys or role.static_keys:
                store = cleanup.enter_context(open_store(vehicle, role.name))
            self.vehicle_id = store.contents.vehicle if store else ""
            if role.static_keys:
                counters = CounterFile(store_folder(vehicle, role.name) / COUNTER_FILE, self.report)
            self.loop = Loop(role.name)
            cleanup.callback(self.loop.close)
            plane = self._make_plane()
            for bus in role.buses:
                self.attachments[bus.name] = self._attach(bus, routing=route is not None)
                cleanup.callback(self.attachments[bus.name].close)
            self.station = Station(
                vehicle,
                role,
                {name: attachment.port for name, attachment in self.attachments.items()},
                self.loop.timers,
                static_key=partial(_static, store),
                counters=counters,
                deliver=route or self._deliver,
                report=self.report,
                plane=plane,
                owners=store.holdings.owners if store else None,
            )
            errands = AT_ONCE
            if hsm_settings(vehicle, role.name).backend.lower() in CHIPS:
                errands = cleanup.enter_context(closing(BackgroundErrands(self.loop)))
            if store:
                self.station.join(store, os.urandom, errands)
            cleanup.callback(self._save_counters)
            self._cleanup = cleanup.pop_all()

    def start(self) -> None:
        self.loop.start()

    def wait_until_ready(self, timeout_s: float) -> None:
        deadline, membership = time.monotonic() + timeout_s, self.station.membership
        while membership and not self.loop.call(lambda: membership.settled).result():
            if time.monotonic() > deadline and self.loop.call(lambda: membership.ready).result():
                return
            if membership.stopped or time.monotonic() > deadline:
                cause = self.loop.call(self._cause).result()
                raise SecocError(f"{self.role.name} cannot join: {cause}")
            self.loop.call(membership.keep_asking)
            time.sleep(_POLL_S)

    def check(self) -> None:
        """Raises SecocError once it has ended for good."""
        if self.loop.ended.done():
            raise SecocError(f"the node has stopped: {self.loop.ended.exception() or 'it is closed'}")
        if self.station.membership and self.station.membership.stopped:
            raise SecocError(self.station.membership.cause)

    def sleep(self) -> None:
        """On the driver's thread, as is `wake`."""
        if self.station.membership:
            self.station.membership.sleep()

    def wake(self) -> None:
        if self.station.membership:
            self.station.membership.wake()

    def close(self) -> None:
        """What was handed over for sending goes out first."""
        deadline = time.monotonic() + _DRAIN_S
        with suppress(SecocError):
            while self.loop.running and self.loop.call(self._busy).result() and time.monotonic() < deadline:
                time.sleep(_POLL_S)
        self.loop.close()
        self._cleanup.close()

    def report(self, event: Event) -> None:
        event.time = time.time()
        for listener in self.listeners:
            listener.report(event)

    def send(self, bus: str, can_id: int, data: bytes, flags: int) -> None:
        """On the driver's thread. A secured id is secured, and any other goes out as it is."""
        send_frame(self.station, self.attachments[bus], can_id, data, flags)

    def repeat(self, period_s: float, work: Callable[[], bool]) -> None:
        repeat(self.loop, period_s, work, self.report)

    def status(self) -> NodeStatus:
        """On the driver's thread."""
        station, messages = self.station, self.station.counts()
        membership = station.membership
        return {
            "node": self.role.name,
            "vehicle": self.vehicle_id,
            "ready": station.ready,
            "cause": "" if station.ready else self._cause(),
            **(membership.status() if membership else without_session_keys()),
            "buses": {name: attachment.status() for name, attachment in self.attachments.items()},
            "messages": messages,
            "blocked": {message.label: why for message, why in station.blockade.items()},
            "not_received": [message.label for message in station.not_received],
            "unprotected": [f"{m['bus']}/{m['message']}" for m in messages if m.get("mode") == "observe"],
        }

    def _cause(self) -> str:
        """Why it is not ready. On a bus that is in trouble, the protocol's own guess would mislead."""
        membership = self.station.membership
        assert membership
        troubles = "; ".join(filter(None, (each.trouble for each in self.attachments.values())))
        return troubles if troubles and membership.working else membership.cause

    def _busy(self) -> bool:
        return self.station.busy or any(attachment.queued for attachment in self.attachments.values())

    def _save_counters(self) -> None:
        try:
            self.station.close()
        except SecocError as error:  # what was reserved before still holds
            self.report(Event("store_failed", str(error)))

    def _make_plane(self) -> Plane:
        return Plane()

    def _attach(self, bus: Bus, *, routing: bool) -> Connection:
        limits = self.vehicle.gateway
        outbox = Outbox(bus, limits.queue_frames, limits.max_age_ms / 1000) if routing else Outbox(bus)
        attachment = Attachment(self.loop, bus, outbox, self.report, patient=routing)
        attachment.port.fallback = partial(self._deliver_plain, bus)
        return attachment

    def _deliver(
        self, message: Secured, payload: Verified | None, can_id: int, data: bytes, flags: int, now: float
    ) -> None:
        status = "unverified" if payload is None else "verified"
        for listener in self.listeners:
            listener.deliver(message.bus, message, can_id, bytes(data), flags, status)

    def _deliver_plain(self, bus: Bus, can_id: int, data: bytes, flags: int, now: float) -> None:
        for listener in self.listeners:
            listener.deliver(bus.name, bus.message_at(can_id), can_id, data, flags, "unsecured")


def _static(store: KeyStore | None, name: str) -> Key:
    assert store
    return store.static(name)
