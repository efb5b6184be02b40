"""A node that is live: its locked store, its links, its station and the thread that drives them."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from dbc.config.load import load_vehicle
from dbc.errors import InputError, SecocError
from dbc.frames import ERROR, EXTENDED, fault, id_text, padded, priority
from dbc.model import Message, Role, Secured, Vehicle
from keymgmt.events import Event, Report
from keymgmt.hsm import Key
from keymgmt.store import COUNTER_FILE, KeyStore, store_folder
from secoc.core.counters import CounterStore
from secoc.core.freshness import SendError
from secoc.core.station import Station
from secoc.runtime.attachment import Attachment
from secoc.runtime.counter_file import CounterFile
from secoc.runtime.loop import Loop
from secoc.runtime.outbox import Outbox

Deliver = Callable[[str, Message | None, int, bytes, int, str], None]  # bus, message, id, data, flags, status

JOIN_TIMEOUT_S = 10.0
_POLL_S = 0.002
_DRAIN_S = 2.0

_lock = threading.Lock()
_shared: dict[Path, Run] = {}


class Listener(NamedTuple):
    """Both are called on the driver's thread. A frame that no DBC defines has no message."""

    deliver: Deliver
    report: Report


class Run:
    """A `daemon` waits for interfaces that are down, and has the gateway's short queues."""

    def __init__(self, vehicle: Vehicle, role: Role, listener: Listener, *, daemon: bool = False) -> None:
        self.vehicle, self.role = vehicle, role
        self.listeners: tuple[Listener, ...] = (listener,)
        self.attachments: dict[str, Attachment] = {}
        self._known = {bus.name: {i: m for m in bus.messages.values() for i in m.ids} for bus in role.buses}
        with ExitStack() as cleanup:
            store, counters = None, CounterStore()
            if role.groups or role.static_keys:
                store = cleanup.enter_context(KeyStore.open(vehicle, role.name))
            if role.static_keys:
                counters = CounterFile(store_folder(vehicle, role.name) / COUNTER_FILE, self.report)
            self.loop = Loop(role.name)
            cleanup.callback(self.loop.close)
            for bus in role.buses:
                queue = vehicle.gateway
                outbox = Outbox(bus, queue.queue_frames, queue.max_age_ms / 1000) if daemon else Outbox(bus)
                attachment = self.attachments[bus.name] = Attachment(
                    self.loop, bus, outbox, self.report, patient=daemon
                )
                attachment.port.fallback = partial(self._deliver_plain, bus.name)
                cleanup.callback(attachment.close)
            ports = {name: attachment.port for name, attachment in self.attachments.items()}
            self.station = Station(
                vehicle,
                role,
                ports,
                self.loop.timers,
                lambda name: _static(store, name),
                counters,
                self._deliver,
                self.report,
            )
            if store:
                self.station.join(store, os.urandom)
            cleanup.callback(self._save_counters)
            self._cleanup = cleanup.pop_all()

    @classmethod
    def share(
        cls,
        path: str | PathLike[str],
        node: str,
        listener: Listener,
        timeout_s: float,
        prepare: Callable[[Role], None] = lambda role: None,
    ) -> Run:
        """Start the node's run, or join the one that this process has, and wait until it is keyed."""
        vehicle = load_vehicle(path)
        role = vehicle.role(node)
        prepare(role)
        with _lock:
            name = store_folder(vehicle, role.name).resolve()
            run = _shared.get(name)
            if run is None:
                run = _shared[name] = cls(vehicle, role, listener)
                run.loop.start()
            elif (run.role.sends, run.role.receives) != (role.sends, role.receives):
                raise SecocError(
                    f"this process is running as {role.name} under another configuration; close that first"
                )
            else:
                run.listeners += (listener,)
        try:
            run.wait_until_ready(timeout_s)
        except BaseException:
            run.leave(listener)
            raise
        return run

    def leave(self, listener: Listener) -> None:
        if self.loop.is_current:  # from a program's callback; a thread cannot wait for its own end
            return threading.Thread(target=self.leave, args=(listener,)).start()
        with _lock:
            self.listeners = tuple(other for other in self.listeners if other is not listener)
            if not self.listeners:
                del _shared[next(name for name, run in _shared.items() if run is self)]
                self.close()

    def wait_until_ready(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while (membership := self.station.membership) and not self.station.ready:
            agent = membership.agent
            if agent.stopped or agent.refused or self.loop.ended.done() or time.monotonic() > deadline:
                raise SecocError(f"{self.role.name} cannot join: {agent.cause}")
            time.sleep(_POLL_S)

    def check(self) -> None:
        """Raises SecocError once the run has ended for good."""
        if self.loop.ended.done():
            raise SecocError(f"the node has stopped: {self.loop.ended.exception() or 'it is closed'}")
        if self.station.membership and self.station.membership.agent.stopped:
            raise SecocError(self.station.membership.agent.cause)

    def close(self) -> None:
        """What was handed over for sending goes out first."""
        deadline = time.monotonic() + _DRAIN_S
        with suppress(SecocError):
            while self.loop.running and self.loop.call(self._busy).result() and time.monotonic() < deadline:
                time.sleep(_POLL_S)
        self.loop.close()
        self._cleanup.close()

    def report(self, event: Event) -> None:
        for listener in self.listeners:
            listener.report(event)

    def send(self, bus: str, can_id: int, data: bytes, flags: int) -> None:
        """On the driver's thread. A secured id is secured, and any other goes out as it is."""
        attachment, known = self.attachments[bus], self._known[bus]
        message = known.get(can_id)
        outbox = attachment.outbox
        if can_id & ERROR:
            raise InputError("only a controller sends error frames")
        if attachment.link is None:
            outbox.dropped["link_down"] += 1
            raise SendError("link_down", f"the interface of {bus} is down; run `secoc doctor`")
        if len(outbox.heap) > outbox.capacity // 2 and priority(can_id) >= outbox.heap[0][0]:
            outbox.dropped["refused"] += 1
            raise SendError(
                "queue_full",
                f"the transmit queue of {bus} is full; send less, or check that another node acknowledges",
            )
        segmented = isinstance(message, Secured) and message.carrier == "isotp"
        if flags and not (attachment.port.bus.fd or segmented):
            raise InputError(f"{bus} is no CAN FD bus; send a classic frame, or set data_bitrate")
        if isinstance(message, Secured):
            if message not in self.station.senders:
                raise InputError(
                    f"{message.name} is sent by {message.sender or 'nobody'}, not by {self.role.name}; "
                    "check its `sender`"
                )
            return self.station.senders[message].send(can_id, data, flags, time.monotonic())
        if user := attachment.port.bus.security_ids.get(can_id):
            raise InputError(f"id {id_text(can_id)} belongs to {user}; send on another")
        if message is None and isinstance(twin := known.get(can_id ^ EXTENDED), Secured):
            raise InputError(
                f"{twin.name} has the id {id_text(twin.id)}, not {id_text(can_id)}; check is_extended_id"
            )
        data = data.ljust(padded(len(data)), b"\0") if flags else data
        if why := fault(can_id, len(data), flags):
            raise InputError(why)
        attachment.port.transmit(can_id, data, flags)

    def repeat(self, period_s: float, work: Callable[[], bool]) -> None:
        """Call `work` on the driver's thread, now and each period, until it returns False.

        Missed slots are skipped, and an error costs one slot.
        """
        start = time.monotonic()

        def fire(now: float) -> None:
            again = True
            try:
                again = work()
            except SendError:
                pass  # reported and counted where it arose
            except Exception as error:
                self.report(Event("cyclic_failed", str(error)))
            if again:
                timer.set(start + (math.floor((now - start) / period_s + 1e-6) + 1) * period_s)

        timer = self.loop.timers.timer(fire)
        self.loop.call(lambda: timer.set(start))

    def status(self) -> dict[str, Any]:
        """On the driver's thread."""
        station, messages = self.station, self.station.counts()
        epoch = station.keyring.newest
        return {
            "node": self.role.name,
            "ready": station.ready,
            "cause": "" if station.ready or not station.membership else station.membership.agent.cause,
            "generation": epoch.active if epoch else 0,
            "period": epoch.period if epoch else 0,
            "buses": {name: attachment.status() for name, attachment in self.attachments.items()},
            "messages": messages,
            "unprotected": [f"{m['bus']}/{m['message']}" for m in messages if m.get("mode") == "observe"],
        }

    def _busy(self) -> bool:
        return self.station.busy or any(attachment.outbox.heap for attachment in self.attachments.values())

    def _save_counters(self) -> None:
        try:
            self.station.close()
        except SecocError as error:  # what was reserved before still holds
            self.report(Event("store_failed", str(error)))

    def _deliver(
        self, message: Secured, verified: bool, can_id: int, data: bytes, flags: int, now: float
    ) -> None:
        status = "verified" if verified else "unverified"
        for listener in self.listeners:
            listener.deliver(message.bus, message, can_id, data, flags, status)

    def _deliver_plain(self, bus: str, can_id: int, data: bytes, flags: int, now: float) -> None:
        for listener in self.listeners:
            listener.deliver(bus, self._known[bus].get(can_id), can_id, data, flags, "unsecured")


def _static(store: KeyStore | None, name: str) -> Key:
    assert store
    return store.static(name)
