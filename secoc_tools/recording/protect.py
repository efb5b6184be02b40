"""Secure a recording: every sender, and the key service, on buses that take no time."""

import math
import os
from collections import defaultdict, deque
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from dbc.errors import InputError, SecocError
from dbc.frames import ERROR, id_text, padded
from dbc.message import Message, Secured
from dbc.model import Role, Vehicle
from keymgmt.records import Holdings
from keymgmt.session.issuer import Issuer
from keymgmt.session.needs import Files
from keymgmt.storage.first_keys import draw_directly
from keymgmt.store import KeyStore
from secoc.core.carriers.ends import Sender
from secoc.core.carriers.transport import TransportSender
from secoc.core.counters import CounterStore
from secoc.core.freshness.periods import NO_PERIOD
from secoc.core.port import Port, ignore
from secoc.core.session.service_station import ServiceStation
from secoc.core.station import Station
from secoc_tools.recording.formats.records import Write
from secoc_tools.recording.logs import LogReader
from secoc_tools.recording.playback import LogKeys, LogTime
from secoc_tools.recording.transfers import LoggedTransfer

_JOIN_S = 0.25  # the joins are dated so long before the first frame


class Protection:
    def __init__(self, vehicle: Vehicle, keys: LogKeys, write: Write) -> None:
        for bus in vehicle.buses.values():  # the log's own syncs lead, or else `_lead` does
            if bus.sync:
                vehicle = vehicle.with_bus(replace(bus, sync=replace(bus.sync, master=None)))
        self._vehicle, self._keys, self._write = vehicle, keys, write
        self._time = LogTime(vehicle)
        self._channels = {name: bus.channel for name, bus in vehicle.buses.items()}
        self._listeners: dict[tuple[str, int], list[Port]] = defaultdict(list)
        self._in_flight: deque[tuple[Port, int, bytes, int]] = deque()
        self._senders: dict[Secured, Sender] = {}
        self._lacking: dict[Secured, str] = {}  # the revoked node without which a message cannot be sent
        self._forwarding: tuple[Secured, Secured, int] | None = None
        self._counts = {"protected": 0, "unsecured": 0, "frames": 0}
        self._earliest = -math.inf
        self._pump = self._time.timers.timer(self._dispatch)
        self._leaders = {name: self._time.timers.timer(partial(self._lead, name)) for name in vehicle.buses}
        static = tuple(m for m in vehicle.secured if m.key and not m.forwarded)
        buses = tuple(vehicle.buses.values())
        self._static = self._station(Role("", buses, static, ()))
        flow_controlled = tuple(m for m in static if m.flow_control_id is not None)
        self._station(Role("", buses, (), flow_controlled))  # it answers their first frames

    def run(self, log: LogReader) -> dict[str, Any]:
        time, vehicle = self._time, self._vehicle
        started = False
        for bus, channel, can_id, data, flags in time.play(log):
            self._channels[bus] = channel
            if not started:
                started = True
                self._join()
            try:
                if log.transfer:
                    self._retell(bus, log.transfer)
                elif (message := vehicle.buses[bus].message_at(can_id)) and message in vehicle.buses[
                    bus
                ].guarded:
                    self._send_container(message, data)
                elif isinstance(message, Secured):
                    self._send(message, can_id, data, flags)
                elif (sync := vehicle.buses[bus].sync) and can_id == sync.id:
                    self._adopt_sync(bus, data)
                elif user := vehicle.buses[bus].security_ids.get(can_id):
                    raise InputError(f"id {id_text(can_id)} is in the log, but is {user}; plan with --log")
                else:
                    self._counts["unsecured"] += not can_id & ERROR
                    self._record(bus, can_id, data, flags)
            except SecocError as error:
                kind = InputError if isinstance(error, InputError) else SecocError
                raise kind(f"{log.where}: {error}") from None
        return self._counts

    def _station(self, role: Role, store: KeyStore | None = None) -> Station:
        ports = self._ports(role)
        station = Station(
            self._vehicle,
            role,
            ports,
            self._time.timers,
            static_key=self._keys.static,
            counters=CounterStore(),
            deliver=_drop,
            report=_drop,
        )
        if store:
            station.join(store, os.urandom)
        self._senders |= station.senders
        self._listen(ports)
        return station

    def _ports(self, role: Role) -> dict[str, Port]:
        ports = {bus.name: Port(bus, _drop, _drop) for bus in role.buses}
        for port in ports.values():
            port.transmit = partial(self._transmit, port)
        return ports

    def _listen(self, ports: dict[str, Port]) -> None:
        """Stations hear only what they must answer or follow."""
        for name, port in ports.items():
            unheard = {each.id for each in port.bus.containers} | {
                i for m in port.bus.secured if m.flow_control_id is None for i in (*m.ids, m.companion_id)
            }
            for can_id, handler in port.handlers.items():
                if handler is not ignore and can_id not in unheard:
                    self._listeners[name, can_id].append(port)

    def _join(self) -> None:
        vehicle, time = self._vehicle, self._time
        if not vehicle.has_key_service:
            return
        store = self._keys.service()
        stores = self._stores(store)
        first, time.timestamp = time.timestamp, time.timestamp - _JOIN_S
        self._earliest = min(first, 0)  # not every format has times below zero
        ports = self._ports(Role("", tuple(vehicle.buses.values()), (), ()))
        ServiceStation(
            vehicle,
            store.in_memory(),
            ports,
            time.timers,
            draw=draw_directly(store),
            random=os.urandom,
            report=_drop,
        )
        self._listen(ports)
        roles, revoked = list(map(_session_part, vehicle.session_roles)), store.contents.revoked
        stations = [self._station(role, stores[role.name]) for role in roles if role.name not in revoked]
        for role in (role for role in roles if role.name in revoked):
            unsent = [m for m in role.sends if m not in self._senders]
            unanswered = [m for m in role.receives if m.flow_control_id is not None]
            self._lacking |= dict.fromkeys(unsent + unanswered, role.name)
        self._relay_time()
        for station in stations:  # a pause in the log must not hold up the frame after it
            assert station.membership
            station.membership.wake()
        time.run_until(time.now + _JOIN_S)
        time.timestamp, self._earliest = first, -math.inf
        for station in stations:
            if station.membership and not station.ready:
                raise SecocError(f"{station.role.name} cannot join: {station.membership.cause}")

    def _stores(self, service: KeyStore) -> dict[str, KeyStore]:
        """What each node would hold after `provision`."""
        stores = {role.name: service.in_memory() for role in self._vehicle.session_roles}
        with closing(Issuer(service, Files(self._vehicle), draw_directly(service), os.urandom)) as issuer:
            if not issuer.is_complete():
                raise InputError("the key service's store lacks keys; run `secoc provision`")
            for node in stores.keys() - service.contents.revoked:
                stores[node].set_holdings(issuer.holdings_for(node, Holdings()))
        return stores

    def _relay_time(self) -> None:
        """As the gateway does for the far receivers of a forwarded message."""
        for route in self._vehicle.time_routes:
            near, far = (
                self._ports(Role("", (self._vehicle.buses[bus],), (), ()))[bus]
                for bus in (route.source, route.target)
            )
            for near_id, far_id in route.time_ids:
                near.listen(near_id, partial(_relay, far, far_id))
            self._listen({route.source: near})

    def _sender_of(self, message: Secured) -> Sender:
        """A forwarded message is secured by its origin's sender."""
        if message.forwarded:
            message = next(m for m in (*self._senders, *self._lacking) if m.origin == message.origin)
        if node := self._lacking.get(message):
            raise InputError(f"{message.name} needs {node}, which is revoked; run `secoc keys replace`")
        return self._senders[message]

    def _send(self, message: Secured, can_id: int, data: bytes, flags: int) -> None:
        self._start_sync(message.bus)
        sender = self._sender_of(message)
        if message.forwarded:  # it is recorded on this bus
            origin = sender.message
            if origin.within:
                pdu = sender.sealed_pdu(data, self._time.now)
                self._counts["protected"] += 1
                return self._record(message.bus, can_id, pdu.ljust(padded(len(pdu)), b"\0"), message.flags)
            self._forwarding, can_id = (origin, message, can_id), origin.id
        sender.send(can_id, data, flags, self._time.now)
        self._forwarding = None
        self._counts["protected"] += 1
        self._dispatch(self._time.now)

    def _send_container(self, message: Message, data: bytes) -> None:
        """Its PDUs may have their senders in several stations."""
        assert message.container
        container, bus, sealed = message.container, self._vehicle.buses[message.bus], []
        if not container.is_whole(data):
            raise InputError(f"this frame of {message.name} ends in the middle of a PDU")
        self._start_sync(message.bus)
        for place, pdu in container.split(data):
            member = bus.messages.get(container.slot_at[place].name) if place in container.slot_at else None
            if isinstance(member, Secured):
                pdu = self._sender_of(member).sealed_pdu(pdu, self._time.now)
            self._counts["protected" if isinstance(member, Secured) else "unsecured"] += 1
            sealed.append((place, pdu))
        data = container.join(sealed)
        if isinstance(message, Secured):
            return self._send(message, message.id, data, message.flags)
        self._record(bus.name, message.id, data.ljust(padded(len(data)), b"\0"), message.flags)

    def _retell(self, bus: str, transfer: LoggedTransfer) -> None:
        """The secured transfer takes the plain one's times. One with packets missing stays as it is."""
        if not transfer.retold and (payload := transfer.pdu) is not None:
            message = self._vehicle.buses[bus].message_at(transfer.can_id)
            assert isinstance(message, Secured)
            sender = self._sender_of(message)
            assert isinstance(sender, TransportSender)
            self._start_sync(bus)
            transfer.retell(sender.pdu(sender.fitted(payload), transfer.can_id))
            self._counts["protected"] += 1
        elif not transfer.retold:
            transfer.retold.extend([frame] for frame in transfer.frames)
            self._counts["unsecured"] += len(transfer.frames)
        for can_id, data in transfer.retold.popleft():
            self._record(bus, can_id, data, 0)

    def _start_sync(self, bus: str) -> None:
        clock = self._static.static.clocks.get(bus)
        if clock and clock.period == NO_PERIOD:
            self._lead(bus, self._time.now)

    def _lead(self, bus: str, now: float) -> None:
        clock = self._static.static.clocks[bus]
        self._leaders[bus].set(now + clock.sync.period_ms / 1000)
        self._record_sync(bus, clock.advance())

    def _adopt_sync(self, bus: str, data: bytes) -> None:
        """The log's counters under our key."""
        clock = self._static.static.clocks[bus]
        if len(data) < clock.sync.length:
            raise InputError(
                f"a sync has {clock.sync.length} bytes, not {len(data)}; check the bus's sync table"
            )
        frame = clock.frame(clock.period_in(data))
        if clock.follow(frame) is None:
            self._leaders[bus].cancel()
        self._record_sync(bus, frame)

    def _record_sync(self, bus: str, frame: bytes) -> None:
        port = self._static.ports[bus]
        assert port.bus.sync
        self._record(
            bus, port.bus.sync.id, frame.ljust(padded(len(frame)), b"\0"), port.flags_for(len(frame))
        )

    def _transmit(self, port: Port, can_id: int, data: bytes, flags: int) -> None:
        if self._forwarding:
            origin, far, far_id = self._forwarding
            if can_id == origin.companion_id and far.companion_id is not None:
                far_id = far.companion_id
            return self._record(far.bus, far_id, data, flags if far.bus_is_fd else 0)
        self._record(port.bus.name, can_id, data, flags)
        if (port.bus.name, port.bus.listed(can_id)) in self._listeners:
            self._in_flight.append((port, can_id, data, flags))
            self._pump.set(self._time.now)

    def _dispatch(self, now: float) -> None:
        while self._in_flight:
            source, can_id, data, flags = self._in_flight.popleft()
            for port in self._listeners[source.bus.name, source.bus.listed(can_id)]:
                if port is not source:
                    port.receive(can_id, data, flags, now)

    def _record(self, bus: str, can_id: int, data: bytes, flags: int) -> None:
        self._counts["frames"] += 1
        time = self._time
        self._write(
            max(self._earliest, time.timestamp), self._channels[bus], can_id, data, flags, time.direction
        )


def _session_part(role: Role) -> Role:
    sends, receives = (tuple(m for m in side if m.has_session_key) for side in (role.sends, role.receives))
    return role._replace(sends=sends, receives=receives)


def _relay(port: Port, far_id: int, can_id: int, data: bytes, flags: int, now: float) -> None:
    port.transmit(far_id, data, flags)


def _drop(*_: object) -> None:
    pass
