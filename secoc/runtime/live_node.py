"""A node that is live: its locked store, its links, its station and the thread that drives them."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import NamedTuple

from dbc.errors import InputError, SecocError, folded
from dbc.message import Message, Secured
from dbc.model import Bus, Role, Vehicle
from dbc.timings import KEYS_WAIT_S, SERVICE_WAIT_S
from keymgmt.events import Event, Report
from keymgmt.hsm.backends import CHIPS
from keymgmt.session.errands import AT_ONCE
from keymgmt.session.time.sleep import SleepOrder
from keymgmt.storage.folder import COUNTER_FILE, hsm_settings, open_store, store_folder
from keymgmt.store import KeyStore
from secoc.core.carriers import ends
from secoc.core.counters import CounterStore
from secoc.core.plane import Plane
from secoc.core.port import Frame, Port
from secoc.core.station import Station
from secoc.core.status import MessageState, NodeStatus, without_session_keys
from secoc.core.verifier import Verified
from secoc.runtime import clock
from secoc.runtime.attachment import Attachment
from secoc.runtime.connection import Connection
from secoc.runtime.counter_file import CounterFile
from secoc.runtime.disk import BackgroundDisk
from secoc.runtime.errands import BackgroundErrands
from secoc.runtime.express import Express
from secoc.runtime.loop import Finish, Loop
from secoc.runtime.outbox import Outbox
from secoc.runtime.sending import repeat, send_and_follow, send_frame

# The bus, the message, its id, data, flags and status, and when it arrived by `clock.now`. A container
# comes both as a frame and as its PDUs.
Deliver = Callable[[str, Message | None, int, bytes, int, str, float], None]

JOIN_TIMEOUT_S = 10.0
_POLL_S = 0.002
_DRAIN_S = 2.0
_SOFTWARE = {"cryptography", "pycryptodome"}


class Listener(NamedTuple):
    """Both are called on the driver's thread. A frame that no DBC defines has no message."""

    deliver: Deliver
    report: Report


def _is_in_software(vehicle: Vehicle, role: Role) -> bool:
    settings = hsm_settings(vehicle, role.name)
    return {settings.backend.lower(), (settings.session_backend or settings.backend).lower()} <= _SOFTWARE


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
            store, counters, self._why_keyless = None, CounterStore(), ""
            try:
                store, counters = self._open_keys(cleanup)
            except InputError as error:
                if not role.only_observes:
                    raise
                self._why_keyless = str(error)
                self.report(Event("store_failed", f"{error}; meanwhile its messages flow unprotected"))
            self.vehicle_id = store.contents.vehicle if store else ""
            self.loop = Loop(role.name)
            self.loop.on_stall = self._resume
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
                static_key=store.static if store else None,
                counters=counters,
                deliver=route or self._deliver,
                report=self.report,
                plane=plane,
                owners=store.holdings.owners if store else None,
            )
            errands, disk = AT_ONCE, BackgroundDisk(self.loop)
            if hsm_settings(vehicle, role.name).backend.lower() in CHIPS:
                errands = cleanup.enter_context(closing(BackgroundErrands(self.loop)))
            cleanup.callback(disk.wait)
            if store:
                self.station.join(store, os.urandom, errands, disk)
            self.express = {
                name: Express(self.loop, self.station, each, in_software=_is_in_software(vehicle, role))
                for name, each in self.attachments.items()
                if isinstance(each, Attachment) and not route
            }
            cleanup.callback(self._save_counters)
            self._cleanup = cleanup.pop_all()

    def start(self) -> None:
        self.loop.start()

    def wait_until_ready(self, timeout_s: float, *, wary: bool = False) -> None:
        """A node with messages in observe mode soon opens in any case, since those need no time or key."""
        membership, role = self.station.membership, self.role
        if role.observed:
            timeout_s = min(timeout_s, SERVICE_WAIT_S if role.only_observes else KEYS_WAIT_S)
        deadline = clock.now() + timeout_s
        while membership and not self.loop.call(partial(membership.is_settled, wary=wary)).result():
            if clock.now() > deadline and (
                role.observed or self.loop.call(lambda: membership.ready).result()
            ):
                return
            if (membership.stopped and not role.observed) or clock.now() > deadline:
                cause = self.loop.call(self._cause).result()
                raise SecocError(f"{self.role.name} cannot join: {cause}")
            self.loop.call(membership.keep_asking)
            time.sleep(_POLL_S)

    def check(self) -> None:
        """Raises SecocError once it has ended for good."""
        self.loop.check()
        if self.station.membership and self.station.membership.stopped and not self.role.observed:
            raise SecocError(self.station.membership.cause)

    def sleep(self) -> None:
        """On the driver's thread, as is `wake`."""
        self.station.obey(SleepOrder.ASLEEP)

    def wake(self) -> None:
        self.station.obey(SleepOrder.AWAKE)

    def close(self) -> None:
        """What was handed over for sending goes out first."""
        deadline = clock.now() + _DRAIN_S
        with suppress(SecocError):
            while self.loop.running and self.loop.call(self._busy).result() and clock.now() < deadline:
                time.sleep(_POLL_S)
        self.loop.close()
        self._cleanup.close()

    def report(self, event: Event) -> None:
        event.time = time.time()
        for listener in self.listeners:
            listener.report(event)

    def send(self, bus: str, can_id: int, data: bytes, flags: int, member: Message | None = None) -> None:
        """On the driver's thread. A secured id is secured, and any other goes out as it is."""
        send_frame(self.station, self.attachments[bus], (can_id, data, flags), member)

    def hand_over(
        self,
        bus: str,
        frame: Frame,
        patience_s: float = 0.0,
        member: Message | None = None,
        built: Message | None = None,
    ) -> Future[None]:
        """From any thread. It is done once the frame has left. `patience_s` is for a busy bus.

        `built` is the message, if secoc has built its payload from signals.
        """
        attachment = self.attachments[bus]
        assert isinstance(attachment, Attachment)  # only a gateway or a proxy has another kind

        def send(finish: Finish) -> None:
            can_id, data, flags = frame
            if built and built.e2e:
                attachment.check_room(can_id)  # or a retry would take another value of the counter
                data = self.station.with_e2e(built, data)
            send_and_follow(
                self.station, attachment, (can_id, data, flags), member, finish, patience_s=patience_s
            )

        return self.loop.begin(send)

    def state_of(self, name: str, bus: str | None) -> MessageState:
        """From any thread."""
        self.loop.check()
        received = [bus] if bus else [m.bus for m in self.role.receives if folded(m.name) == folded(name)]
        message = self.role.message(name, received[0] if len(received) == 1 else None)
        if not isinstance(message, Secured) or message not in self.role.receives:
            raise InputError(f"{message.name} has no state, since {self.role.name} does not verify it")
        receiver = self.station.receivers.get(message)
        return receiver.verifier.vitals.state(clock.now()) if receiver else "never"

    def repeat(self, period_s: float, work: Callable[[], bool]) -> None:
        repeat(self.loop, period_s, work, self.report)

    def status(self) -> NodeStatus:
        """On the driver's thread."""
        station, messages = self.station, self.station.counts()
        membership = station.membership
        return {
            "node": self.role.name,
            "vehicle": self.vehicle_id,
            "ready": station.ready and not self._why_keyless,
            "cause": self._why_keyless if station.ready else self._cause(),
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

    def _open_keys(self, cleanup: ExitStack) -> tuple[KeyStore | None, CounterStore]:
        role = self.role
        if not (role.has_session_keys or role.static_keys):
            return None, CounterStore()
        if role.pool_keys and role.name in self.vehicle.shes:
            raise InputError(
                f'{role.name} has stack = "autosar", so its SHE has its keys; use `secoc restbus`'
            )
        store = cleanup.enter_context(open_store(self.vehicle, role.name))
        if not role.static_keys:
            return store, CounterStore()
        for name in role.imported_keys - store.contents.static.keys():
            store.static(name)  # which says what to do
        return store, CounterFile(store_folder(self.vehicle, role.name) / COUNTER_FILE, self.report)

    def _resume(self, now: float) -> None:
        self.station.resume(now)
        for attachment in self.attachments.values():
            attachment.audit_link(now)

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
        attachment.port.fallback = partial(self._deliver_plain, attachment.port)
        attachment.port.on_unpacked = self._deliver_unpacked
        return attachment

    def _deliver(
        self, message: Secured, payload: Verified | None, can_id: int, data: bytes, flags: int, arrived: float
    ) -> None:
        status = "unverified" if payload is None else "verified"
        for listener in self.listeners:
            listener.deliver(message.bus, message, can_id, bytes(data), flags, status, arrived)

    def _deliver_unpacked(
        self, message: Message, data: bytes, flags: int, status: str, arrived: float
    ) -> None:
        for listener in self.listeners:
            listener.deliver(message.bus, message, message.id, data, flags, status, arrived)

    def _deliver_plain(self, port: Port, can_id: int, data: bytes, flags: int, now: float) -> None:
        bus, arrived = port.bus, now - port.lag_s
        for listener in self.listeners:
            listener.deliver(bus.name, bus.message_at(can_id), can_id, data, flags, "unsecured", arrived)
