"""The sample truck, live on softcan in one process. Every line reports something that was observed."""

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from pathlib import Path

from rich.console import Console
from rich.text import Text

from dbc.config.load import SAMPLE_TRUCK, load_vehicle
from dbc.errors import InputError, SecocError
from dbc.frames import frame_text
from dbc.message import Secured
from dbc.model import Bus, Vehicle
from gateway.daemons.forwarder import Forwarder, gateway_routes
from gateway.daemons.keyserver import KeyServer
from keymgmt.events import Event
from keymgmt.storage.provision import provision
from secoc.node import Message, Node
from secoc_tools.sample import DELIVERY_KEY, SUPPLIED, add_supplier, attacks, drive, forge, supplied_ecu
from secoc_tools.suppliers.loading import load

_PATIENCE_S = 30
_FORGERIES = 50


def copy_truck(folder: Path) -> Path:
    files = [file for file in SAMPLE_TRUCK.iterdir() if file.is_file()]
    for file in files:
        if (folder / file.name).exists():
            raise InputError(f"{folder / file.name} exists already; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, folder / file.name)
    return folder / "vehicle.toml"


def run_demo(console: Console) -> None:
    with tempfile.TemporaryDirectory(prefix="secoc-") as folder:
        os.environ["SECOC_SOFTCAN"] = f"{folder}/bus"  # a hub of its own
        vehicle = load_vehicle(add_supplier(copy_truck(Path(folder))))
        provision(vehicle)
        asyncio.run(_Demo(vehicle, console).play())


class _Demo:
    def __init__(self, vehicle: Vehicle, console: Console) -> None:
        self._vehicle, self._console, self._start = vehicle, console, time.monotonic()
        self._latest: dict[tuple[str, str], Message] = {}
        self._rejections: list[Event] = []
        self._reports: list[Event] = []
        self._verified = 0
        self._nodes: dict[str, Node] = {}
        self._running: dict[str, AsyncExitStack] = {}

    async def play(self) -> None:
        vehicle = self._vehicle
        names = [
            name
            for name in vehicle.roles
            if name not in (vehicle.gateway.node, *vehicle.key_service.monitors, SUPPLIED)
        ]
        self._step(f"{len(names) + 1} ECUs power up on {len(vehicle.buses)} buses, with no key service")
        with closing(Forwarder(vehicle, gateway_routes, lambda event: None)) as gateway:
            try:
                await asyncio.gather(*map(self._power_up, names))
                await self._until(lambda: gateway.live.station.ready)
                times = gateway.status()["time"]
                self._say("in step", "; ".join(f"{times[bus]['timekeeper']} times {bus}" for bus in times))
                await self._traffic()
                reasons = await self._attack()
                dead = await self._kill_timekeeper("chassis")
                await self._power_up(dead)
                await self._key_supplied_ecu()
                await self._serve()
                forwarded = sum(route["forwarded"] for route in gateway.status()["routes"])
            finally:
                await asyncio.gather(*(stack.aclose() for stack in self._running.values()))
        self._step(f"{self._verified} PDUs verified, {forwarded} crossed the gateway; the attacks: {reasons}")
        self._console.print("Next, with your own DBC: secoc plan your.dbc -o vehicle")

    async def _power_up(self, name: str) -> None:
        def heard(message: Message) -> None:
            self._latest[name, message.name] = message
            self._verified += message.status == "verified"

        def noted(event: Event) -> None:
            if event.kind == "rejected" and (name, event.message) == ("Brake", "BrakeRequest"):
                self._rejections.append(event)

        stack = self._running[name] = AsyncExitStack()
        node = self._nodes[name] = await stack.enter_async_context(
            Node(self._vehicle.path, name, on_event=noted)
        )
        stack.callback(asyncio.create_task(drive(node, self._vehicle, heard)).cancel)

    async def _traffic(self) -> None:
        self._step("Secured traffic")
        await self._show("Brake", "BrakeRequest")
        await self._show("Gearbox", "EngineStatus")
        self._step("Across the gateway")
        await self._show("Dashboard", "VehicleSpeed", "chassis to body, resign")
        await self._show("Dashboard", "FuelStatus", "powertrain to body, forward")
        await self._show("Brake", "TrailerLoad", "trailer to chassis, sign")

    async def _attack(self) -> str:
        """Returns the reasons for which the frames were rejected."""
        self._step("Someone with no key sends the Brake a BrakeRequest")
        bus, request = self._target()
        self._rejections.clear()
        for number, (kind, frame) in enumerate(await asyncio.to_thread(list, attacks(bus, request))):
            await self._until(lambda: len(self._rejections) > number)  # noqa: B023 - awaited at once
            self._say("rejected", f"{kind} {frame_text(*frame)}: {self._rejections[number].reason}", "red")
        return ", ".join(str(event.reason) for event in self._rejections)

    def _target(self) -> tuple[Bus, Secured]:
        bus = self._vehicle.buses["chassis"]
        request = bus.messages["BrakeRequest"]
        assert isinstance(request, Secured)
        return bus, request

    async def _kill_timekeeper(self, bus: str) -> str:
        """Returns its name."""
        dead = await self._timekeeper(bus)
        self._step(f"{dead}, which keeps the time of {bus}, is killed")
        await self._running[dead].aclose()
        await self._show("Brake", "BrakeRequest")
        self._step("The Brake restarts")
        await self._running["Brake"].aclose()
        began = time.monotonic()
        await self._power_up("Brake")
        took_ms = 1000 * (time.monotonic() - began)
        self._say(
            "in step", f"Brake is back after {took_ms:.0f} ms; {await self._timekeeper(bus)} keeps time"
        )
        await self._show("Brake", "BrakeRequest")
        await self._show("Cruise", "BrakeStatus")
        return dead

    async def _timekeeper(self, bus: str) -> str:
        return str((await self._nodes["Brake"].status())["time"][bus]["timekeeper"])

    async def _key_supplied_ecu(self) -> None:
        self._step(f"{SUPPLIED}, a supplier's ECU with a stock AUTOSAR stack, is fitted and keyed over UDS")
        ecu = supplied_ecu(self._vehicle, self._vehicle.path.parent)
        self._running.setdefault(SUPPLIED, AsyncExitStack()).callback(ecu.close)
        state = await asyncio.to_thread(load, self._vehicle, SUPPLIED, DELIVERY_KEY)
        self._say(
            "loaded", f"a new master key, and slots {', '.join(map(str, state.loaded))}; M4 and M5 match"
        )
        await self._show("Steering", "RearStatus", "standard SecOC, static key")

    async def _serve(self) -> None:
        self._step("The key service boots at last. Only GMAC and GCM messages have waited for it")
        with closing(KeyServer(self._vehicle, self._note_report)) as server:
            await self._until(lambda: not server.status()["pending"])
            joined = [node for node, state in server.status()["nodes"].items() if state == "joined"]
            self._say("joined", ", ".join(joined))
            await self._show("Cruise", "RadarTargets")
            await self._show("Dashboard", "Position")
            await self._attack_again()
            self._step("Key rotation under traffic")
            server.rotate()
            await self._until(lambda: not server.status()["rotating"])
            status = server.status()
            self._say("rotated", f"all {status['groups']} keys; now generation {status['generation']}")
            await self._show("Brake", "BrakeRequest")

    def _note_report(self, event: Event) -> None:
        if event.kind == "reported" and event.message == "BrakeRequest":
            self._reports.append(event)

    async def _attack_again(self) -> None:
        # The Brake has restarted since the attack, and has forgotten it.
        self._step(f"Cruise reports that someone has used its id. Then come {_FORGERIES} more forged frames")
        await self._until(lambda: self._reported("Cruise") >= 2)
        self._reports = [event for event in self._reports if event.node == "Cruise"]
        self._say_reports(None)
        began = time.time()
        await asyncio.to_thread(forge, *self._target(), _FORGERIES)
        await self._until(lambda: self._reported("Brake") >= _FORGERIES)
        self._say_reports(began)

    def _reported(self, node: str) -> int:
        return sum(event.count or 0 for event in self._reports if event.node == node)

    def _say_reports(self, began: float | None) -> None:
        reports, self._reports = self._reports, []
        for event in reports:
            delay = f", after {event.time - began:.1f} s" if began and event.time else ""
            text = f"{event.node}: {event.count} x {event.reason} on {event.bus}/{event.message}{delay}"
            self._say("reported", text, "yellow")

    async def _show(self, receiver: str, name: str, how: str = "") -> None:
        self._latest.pop((receiver, name), None)
        await self._until(lambda: (receiver, name) in self._latest)
        heard = self._latest[receiver, name]
        message = self._vehicle.buses[heard.bus].messages[name]
        assert isinstance(message, Secured)
        values = " ".join(
            f"{signal}={value:.5g}"
            for signal, value in list(heard.signals.items())[:2]
            if isinstance(value, int | float)
        )
        how = how or f"{message.layout.algorithm}, {message.carrier}"
        self._say(heard.status, f"{name} at {receiver}: {values} ({how})")

    async def _until(self, happened: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while not happened():
            if time.monotonic() > deadline:
                raise SecocError("the demo got stuck at the step above; is the machine overloaded?")
            await asyncio.sleep(0.005)

    def _step(self, title: str) -> None:
        self._console.print(Text(f"\n{title}", "bold"))

    def _say(self, verdict: str, text: str, colour: str = "green") -> None:
        clock = f"{time.monotonic() - self._start:5.2f} s  "
        self._console.print(Text.assemble((clock, "dim"), (f"{verdict:9}", colour), text))
