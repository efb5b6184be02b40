"""Run all of a vehicle but the ECUs on the bench, in one process."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, Self

from dbc.config.load import load_vehicle
from dbc.errors import InputError, SecocError, spelled, suggest
from dbc.frames import id_text
from dbc.message import Message, Secured
from dbc.model import SERVICE, Role, Vehicle
from keymgmt.events import Report
from keymgmt.session.time.sleep import SleepOrder
from keymgmt.storage.folder import STORE_FILE, store_folder
from secoc.core.counters import CounterStore
from secoc.core.plane import Plane
from secoc.core.port import Port
from secoc.core.station import Station
from secoc.core.verifier import Verified
from secoc.runtime.loop import Loop
from secoc_tools.restbus.cast import Cast
from secoc_tools.restbus.keying import KeyChoice, host_service, keys_of, with_chosen_keys
from secoc_tools.restbus.programs import Program
from secoc_tools.restbus.switchboard import Switchboard

_LISTEN_S, _LISTEN_ON_SOFTCAN_S = 1.1, 0.25  # before it sends
_LOOK_S, _POLL_S = 0.2, 0.002
_READY_S = 3.0
_PHASES = 10  # messages are spread over so many milliseconds, and share wake-ups


class Restbus:
    """`with Restbus("vehicle.toml", ["Brake"]) as bench`, then `set`, `get` and `wait_for`.

    `keys` is "test" for those of the kit, or "stored". On softcan it may be left out, for the stored ones.
    `buses` are those that it opens, by default all.
    """

    def __init__(
        self,
        vehicle: str | PathLike[str] | Vehicle,
        without: Collection[str] | str = (),
        *,
        keys: KeyChoice = None,
        buses: Collection[str] | None = None,
        on_event: Report = lambda event: None,
        plane: Plane | None = None,
    ) -> None:
        vehicle = vehicle if isinstance(vehicle, Vehicle) else load_vehicle(vehicle)
        vehicle.check_unblocked()
        names = [without] if isinstance(without, str) else without
        self.left_out = frozenset(spelled(n, vehicle.legacy_nodes) or vehicle.role(n).name for n in names)
        self.vehicle = with_chosen_keys(_with_masters(vehicle, self.left_out), keys)
        self.on_delivery: list[Callable[[Message, bytes], object]] = []  # for the verified ones
        self.boards: dict[str, Switchboard] = {}
        self.stations: dict[str, Station] = {}
        self.programs: dict[Message, Program] = {}
        self._linked, self._report, self._plane = buses, on_event, plane
        self._cast = Cast(self.vehicle, self.left_out)
        self._latest: dict[Message, bytes] = {}
        self._everyone = Role("the bench", tuple(self.vehicle.buses.values()), (), ())

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self.loop = Loop("restbus")
            cleanup.callback(self.loop.close)
            self._listen(cleanup)
            if self.vehicle.has_key_service and self.vehicle.key_service.node not in self.left_out:
                host_service(self.vehicle, self._report, cleanup)
            with ExitStack() as stores:
                self.loop.call(partial(self._begin, stores)).result()
                cleanup.enter_context(stores.pop_all())
            cleanup.callback(self._end)
            deadline = time.monotonic() + _READY_S
            while not self.loop.call(self._is_ready).result() and time.monotonic() < deadline:
                time.sleep(_POLL_S)
            self.loop.call(self._start_programs).result()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def check(self) -> None:
        """Raises SecocError if it has had to stop."""
        if self.loop.ended.done() and (error := self.loop.ended.exception()):
            raise SecocError(str(error))

    def set(self, name: str, signals: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """They hold until they are set again. A message with no cycle time is sent once."""
        self.check()
        self.loop.call(partial(self.program_of(name).set, {**(signals or {}), **more})).result()

    def stop(self, name: str) -> None:
        """Until `resume`, as if its sender had failed."""
        self.program_of(name).is_running = False

    def resume(self, name: str) -> None:
        self.program_of(name).is_running = True

    def get(self, name: str) -> dict[str, Any] | None:
        """The latest signals of a message that the bench receives. A secured one must have verified."""
        self.check()
        message = self.message(name, lambda each: each not in self.programs)
        return message.decode(self._latest[message]) if message in self._latest else None

    def wait_for(self, name: str, timeout_s: float = 5.0, /, **signals: Any) -> dict[str, Any]:
        """Until a message has these values. Raises TimeoutError with the latest ones."""
        deadline = time.monotonic() + timeout_s
        while (latest := self.get(name)) is None or any(latest.get(s) != v for s, v in signals.items()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{name} is {latest}, and not {signals}")
            time.sleep(_POLL_S)
        return latest

    def message(self, name: str, preferred: Callable[[Message], bool]) -> Message:
        """By its name, or as BUS/NAME."""
        bus, _, bare = name.rpartition("/")
        buses = (each for each in self.vehicle.buses.values() if not bus or spelled(bus, [each.name]))
        found = [each.messages[known] for each in buses if (known := spelled(bare, each.messages))]
        if not found:
            names = (known for each in self.vehicle.buses.values() for known in each.messages)
            raise InputError(f"{self.vehicle.path} has no message {name!r}{suggest(bare, names)}")
        found = list(filter(preferred, found)) or found
        if len(found) > 1:
            raise InputError(f"{name} is on several buses; write {found[0].label}")
        return found[0]

    def program_of(self, name: str) -> Program:
        message = self.message(name, self.programs.__contains__)
        if message not in self.programs:
            raise InputError(f"the bench does not send {message.name}")
        return self.programs[message]

    def _listen(self, cleanup: ExitStack) -> None:
        for name, bus in self.vehicle.buses.items():
            is_linked = self._linked is None or name in self._linked
            board = self.boards[name] = Switchboard(self.loop, bus, self._report, link=is_linked)
            cleanup.callback(board.close)
            board.on_heard.append(partial(self._hear, board, self._cast.own_ids(bus)))
            if any(near == name for near, _ in self._cast.relays):
                relay = partial(self._relay, name)
                board.on_heard.append(relay)
                board.on_sent.append(relay)
        self._relay_ports = {name: board.new_port() for name, board in self.boards.items()}
        cleanup.callback(self.loop.close)
        self.loop.start()
        on_softcan = all(bus.interface == "softcan" for bus in self.vehicle.buses.values())
        time.sleep(_LISTEN_ON_SOFTCAN_S if on_softcan else _LISTEN_S)
        self.check()

    def _begin(self, cleanup: ExitStack) -> None:
        for board in self.boards.values():
            board.is_muted = False
        for role in self._cast.roles:
            store, static, counters = keys_of(self.vehicle, role, self._report, cleanup)
            station = self.stations[role.name] = self._station(role, static, counters)
            if store:
                station.join(store, os.urandom)
            station.obey(SleepOrder.AWAKE)
        self.stations[""] = self._station(self._everyone._replace(name=""), None, CounterStore())
        for port in self.stations[""].ports.values():
            port.on_unpacked = self._take_unpacked
        self.programs = {m: Program(self.stations[node], m) for m, node in self._cast.senders.items()}
        if self.vehicle.pool_keys:
            self._store_written = self._store_time()
            self._watchman = self.loop.timers.timer(self._follow_rotations)
            self._watchman.set(0)

    def _station(self, role: Role, static: Any, counters: CounterStore) -> Station:
        ports: dict[str, Port] = {bus.name: self.boards[bus.name].new_port() for bus in role.buses}
        return Station(
            self.vehicle,
            role,
            ports,
            self.loop.timers,
            static_key=static,
            counters=counters,
            deliver=self._deliver,
            report=lambda event: self._report(replace(event, node=event.node or role.name)),
            plane=self._plane,
        )

    def _is_ready(self) -> bool:
        members = (station.membership for station in self.stations.values() if station.membership)
        return all(membership.is_settled() for membership in members)

    def _start_programs(self) -> None:
        now = self.loop.timers.clock()
        for number, program in enumerate(self.programs.values()):
            program.start(now + number % _PHASES / 1000)

    def _end(self) -> None:
        self.loop.close()
        for station in self.stations.values():
            with suppress(SecocError):  # what was reserved before still holds
                station.close()

    def _hear(
        self, board: Switchboard, own_ids: Collection[int], can_id: int, data: bytes, *_: float
    ) -> None:
        message = board.bus.message_at(can_id)
        if can_id in own_ids:
            what = message.name if message else board.bus.security_use(can_id)
            raise SecocError(
                f"stopped, since another node on {board.bus.name} sends {id_text(can_id)} ({what}), as the "
                "bench would; leave that node out too, or take the bench off the vehicle"
            )
        if message and not isinstance(message, Secured):
            self._latest[message] = data

    def _relay(self, bus: str, can_id: int, data: bytes, flags: int, now: float) -> None:
        if far := self._cast.relays.get((bus, can_id)):
            self._relay_ports[far[0]].transmit(far[1], data, flags if self.vehicle.buses[far[0]].fd else 0)

    def _deliver(
        self, message: Secured, payload: Verified | None, can_id: int, data: bytes, *_: float
    ) -> None:
        if payload is not None:
            self._latest[message] = data = bytes(data)
            for callback in self.on_delivery:
                callback(message, data)

    def _take_unpacked(self, message: Message, data: bytes, flags: int, verdict: str, arrived: float) -> None:
        if message.within and not isinstance(message, Secured):
            self._latest[message] = data
            for callback in self.on_delivery:
                callback(message, data)

    def _follow_rotations(self, now: float) -> None:
        """The stand-ins for suppliers' ECUs need no `keys load`."""
        self._watchman.set(now + _LOOK_S)
        if (written := self._store_time()) != self._store_written:
            self._store_written = written
            for node in self.vehicle.shes.keys() & self.stations.keys():
                self.stations[node].renew_static_keys(self.vehicle.roles[node].pool_keys)

    def _store_time(self) -> int:
        with suppress(OSError):
            return (store_folder(self.vehicle, SERVICE) / STORE_FILE).stat().st_mtime_ns
        return 0


def _with_masters(vehicle: Vehicle, left_out: frozenset[str]) -> Vehicle:
    """Where the files leave a sync to some other maker's ECU, a node of the bench sends it."""
    for bus in vehicle.buses.values():
        followers = [r.name for r in vehicle.roles.values() if r.follows(bus) and r.name not in left_out]
        if bus.sync and not bus.sync.master and followers:
            vehicle = vehicle.with_bus(replace(bus, sync=replace(bus.sync, master=followers[0])))
    return vehicle
