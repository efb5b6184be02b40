"""The sample truck, live on softcan in one process. Every line reports something that was observed."""

import asyncio
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from pathlib import Path

from rich.console import Console
from rich.text import Text

from dbc.config.load import SAMPLE_TRUCK, load_vehicle
from dbc.errors import InputError, SecocError
from dbc.frames import frame_text
from dbc.model import Secured, Vehicle
from gateway.daemons.forwarder import Forwarder, gateway_routes
from gateway.daemons.keyserver import KeyServer
from keymgmt.events import Event
from keymgmt.storage.provision import provision
from secoc.node import Message, Node
from secoc_tools.sample import attacks, drive

_PATIENCE_S = 10


def copy_truck(folder: Path) -> Path:
    files = [file for file in SAMPLE_TRUCK.iterdir() if file.is_file()]
    for taken in (file for file in files if (folder / file.name).exists()):
        raise InputError(f"{folder / taken.name} exists already; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, folder / file.name)
    return folder / "vehicle.toml"


def run_demo(console: Console) -> None:
    with tempfile.TemporaryDirectory(prefix="secoc-") as folder:
        os.environ["SECOC_SOFTCAN"] = f"{folder}/bus"  # a hub of its own
        vehicle = load_vehicle(copy_truck(Path(folder)))
        provision(vehicle)
        asyncio.run(_Demo(vehicle, console).play())


class _Demo:
    def __init__(self, vehicle: Vehicle, console: Console) -> None:
        self._vehicle, self._console, self._start = vehicle, console, time.monotonic()
        self._latest: dict[tuple[str, str], Message] = {}
        self._rejections: list[Event] = []
        self._verified = 0
        self._running: dict[str, AsyncExitStack] = {}

    async def play(self) -> None:
        vehicle = self._vehicle
        names = [
            name
            for name in vehicle.roles
            if name not in (vehicle.gateway.node, *vehicle.key_service.monitors)
        ]
        self._step(f"{len(names) + 1} ECUs power up on {len(vehicle.buses)} buses and join the key service")
        with (
            closing(KeyServer(vehicle, lambda event: None)) as server,
            closing(Forwarder(vehicle, gateway_routes, lambda event: None)) as gateway,
        ):
            try:
                await asyncio.gather(*map(self._power_up, names))
                await self._until(lambda: gateway.run.station.ready)
                joined = [node for node, state in server.status()["nodes"].items() if state != "not joined"]
                self._say("joined", f"{', '.join(joined)}; {len(vehicle.groups)} session keys")
                await self._traffic()
                await self._attack()
                await self._rotate(server)
                await self._restart("Brake")
                forwarded = sum(route["forwarded"] for route in gateway.status()["routes"])
            finally:
                await asyncio.gather(*(stack.aclose() for stack in self._running.values()))
        reasons = ", ".join(
            f"{n} {reason}" for reason, n in Counter(e.reason for e in self._rejections).items()
        )
        self._step(f"{self._verified} PDUs verified, {forwarded} crossed the gateway; rejected: {reasons}")
        self._console.print("Next, with your own DBC: secoc plan your.dbc -o vehicle")

    async def _power_up(self, name: str) -> None:
        def heard(message: Message) -> None:
            self._latest[name, message.name] = message
            self._verified += message.status == "verified"

        def noted(event: Event) -> None:
            if event.kind == "rejected" and (name, event.message) == ("Brake", "BrakeRequest"):
                self._rejections.append(event)

        stack = self._running[name] = AsyncExitStack()
        node = await stack.enter_async_context(Node(self._vehicle.path, name, on_event=noted))
        stack.callback(asyncio.create_task(drive(node, self._vehicle, heard)).cancel)

    async def _traffic(self) -> None:
        self._step("Secured traffic")
        for receiver, name in (
            ("Brake", "BrakeRequest"),
            ("Gearbox", "EngineStatus"),
            ("Cruise", "RadarTargets"),
            ("Dashboard", "Position"),
        ):
            await self._show(receiver, name)
        self._step("Across the gateway")
        await self._show("Dashboard", "VehicleSpeed", "chassis to body, resign")
        await self._show("Dashboard", "FuelStatus", "powertrain to body, forward")
        await self._show("Brake", "TrailerLoad", "trailer to chassis, sign")

    async def _attack(self) -> None:
        self._step("Someone with no key sends the Brake a BrakeRequest")
        bus = self._vehicle.buses["chassis"]
        request = bus.messages["BrakeRequest"]
        assert isinstance(request, Secured)
        self._rejections.clear()
        for number, (kind, frame) in enumerate(await asyncio.to_thread(list, attacks(bus, request))):
            await self._until(lambda: len(self._rejections) > number)  # noqa: B023 - awaited at once
            self._say("rejected", f"{kind} {frame_text(*frame)}: {self._rejections[number].reason}", "red")

    async def _rotate(self, server: KeyServer) -> None:
        self._step("Key rotation under traffic")
        server.rotate()
        await self._until(lambda: not server.status()["rotating"])
        self._say(
            "rotated", f"all {len(self._vehicle.groups)} keys; now generation {server.status()['generation']}"
        )
        await self._show("Brake", "BrakeRequest")

    async def _restart(self, name: str) -> None:
        self._step(f"The {name} restarts")
        await self._running[name].aclose()
        began = time.monotonic()
        await self._power_up(name)
        self._say("joined", f"{name} is back after {1000 * (time.monotonic() - began):.0f} ms")
        await self._show(name, "BrakeRequest")
        await self._show("Cruise", "BrakeStatus")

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
