"""Programs for the sample truck, used by the demo and by docker compose.

python -m secoc_tools.sample ecu VEHICLE NODE HEARTBEAT_FILE
python -m secoc_tools.sample add-supplier VEHICLE
python -m secoc_tools.sample supplied VEHICLE FLASH_FOLDER HEARTBEAT_FILE
python -m secoc_tools.sample inject VEHICLE BUS

On a slow machine, SLOWDOWN in the environment stretches the cycle times, and the programs' own pauses.
"""

import asyncio
import json
import math
import os
import select
import shutil
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from dbc.config.load import SAMPLE_TRUCK, load_vehicle
from dbc.errors import SecocError
from dbc.frames import frame_text
from dbc.message import Message, Secured
from dbc.model import Bus, Vehicle
from secoc.links import open_link
from secoc.links.link import Frame, Link
from secoc.node import Message as Received
from secoc.node import Node
from secoc_tools.suppliers.stock_ecu import StockEcu

SUPPLIED = "RearAxle"
DELIVERY_KEY = bytes(16)  # its master key, as its supplier ships it

_UPDATE_S = 0.2
_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 20.0
_CRUISING = {  # signal: mean, swing
    "Speed": (82, 4),
    "EngineSpeed": (1250, 60),
    "Torque": (1400, 300),
    "Coolant": (88, 2),
    "Load": (55, 12),
    "Gear": (12, 0),
    "Deceleration": (0.4, 0.4),
    "Pressure": (1.2, 1.2),
    "Angle": (0, 6),
    "Range1": (64, 15),
    "AxleLoad": (7800, 40),
    "FuelLevel": (72, 0),
    "FuelRate": (27, 6),
    "EngineHours": (8412, 0),
    "Latitude": (57.7, 0.0005),
    "Longitude": (11.97, 0.0005),
}


def add_supplier(path: Path) -> Path:
    """Give a copy of the truck one more bus, with a supplier's ECU."""
    shutil.copyfile(SAMPLE_TRUCK / "supplier" / "axle.dbc", path.with_name("axle.dbc"))
    path.write_text(path.read_text() + (SAMPLE_TRUCK / "supplier" / "more.toml").read_text())
    return path


def supplied_ecu(vehicle: Vehicle, flash: Path, on_request: Callable[[], object] = lambda: None) -> StockEcu:
    """It steers as it is asked to."""

    def steer(message: Secured, payload: bytes | None, *_: object) -> None:
        ecu.programs["RearStatus"].set(message.decode(payload or b""))
        on_request()

    ecu = StockEcu(vehicle, SUPPLIED, flash, DELIVERY_KEY, steer, lambda event: None)
    return ecu


def cruising(message: Message) -> dict[str, float]:
    wave = math.sin(time.monotonic() / 2)
    return {
        name: mean + swing * wave
        for name, (mean, swing) in _CRUISING.items()
        if name in message.definition.signals
    }


async def drive(
    node: Node, vehicle: Vehicle, on_message: Callable[[Received], object], slowdown: float = 1
) -> None:
    """Send the node's messages at their cycle times and receive the others', until cancelled."""
    own = [
        m
        for bus in vehicle.buses.values()
        for m in bus.messages.values()
        if node.name in m.senders and m.cycle_ms
    ]
    own = [message for message in own if not (isinstance(message, Secured) and message.forwarded)]
    cyclics = {
        m: node.send_cyclic(m.name, cruising(m), period_s=slowdown * (m.cycle_ms or 0) / 1000, bus=m.bus)
        for m in own
    }
    update_s, update_at = slowdown * _UPDATE_S, 0.0
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(update_s):
                on_message(await node.receive())
        if time.monotonic() > update_at:
            update_at = time.monotonic() + update_s
            for message, cyclic in cyclics.items():
                cyclic.update(cruising(message))


def capture(link: Link, can_id: int) -> Frame:
    while select.select([link], [], [], 60)[0]:
        for frame in link.read():
            if frame[0] == can_id:
                return frame[:3]
    raise SecocError("no frame to record")


def attacks(bus: Bus, message: Secured) -> Iterator[tuple[str, Frame]]:
    """From someone on the bus with no key: a recorded frame with another payload, and then unchanged."""
    with closing(open_link(bus, {message.id})) as link:
        can_id, data, flags = capture(link, message.id)
        for kind, frame in (
            ("forged", (can_id, b"\xff\xff" + data[2:], flags)),
            ("replayed", (can_id, data, flags)),
        ):
            link.write(*frame)
            yield kind, frame


def forge(bus: Bus, message: Secured, count: int) -> None:
    """So many frames, each a recorded one with a payload of its own."""
    with closing(open_link(bus, {message.id})) as link:
        can_id, data, flags = capture(link, message.id)
        for number in range(count):
            link.write(can_id, bytes([0xFF, number % 256]) + data[2:], flags)


def _slowdown() -> float:
    return float(os.environ.get("SLOWDOWN", 1))


def _pause_s() -> float:
    """Short enough for the health check, which wants a heartbeat each minute."""
    return min(_PAUSE_S * _slowdown(), _LONGEST_PAUSE_S)


async def _ecu(path: str, name: str, heartbeat: Path) -> None:
    """The heartbeat is touched while verified traffic is coming in, or for a pure sender going out."""
    vehicle = load_vehicle(path)
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with Node(path, name, timeout_s=300) as node, asyncio.TaskGroup() as tasks:
        tasks.create_task(drive(node, vehicle, lambda message: None, _slowdown()))
        receives, before = bool(vehicle.role(name).receives), 0
        while True:
            await asyncio.sleep(_pause_s())
            rows = (await node.status())["messages"]
            verified, sent = (
                sum(row.get("verified", 0) for row in rows),
                sum(row.get("sent", 0) for row in rows),
            )
            rejected = sum((Counter(row.get("rejected", {})) for row in rows), Counter[str]())
            print(
                json.dumps({"node": name, "verified": verified, "sent": sent, "rejected": rejected}),
                flush=True,
            )
            if not rows or (verified if receives else sent) > before:
                heartbeat.touch()
            before = verified if receives else sent


def _supplied(path: str, flash: str, heartbeat: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with closing(supplied_ecu(load_vehicle(path), Path(flash), Path(heartbeat).touch)) as ecu:
        ecu.loop.ended.result()


def _inject(path: str, bus_name: str) -> None:
    bus = load_vehicle(path).buses[bus_name]
    while True:
        for kind, frame in attacks(bus, bus.secured[0]):
            print(f"{kind} {frame_text(*frame)}", flush=True)
        time.sleep(_pause_s())


if __name__ == "__main__":
    try:
        if sys.argv[1] == "inject":
            _inject(*sys.argv[2:])
        elif sys.argv[1] == "add-supplier":
            add_supplier(Path(sys.argv[2]))
        elif sys.argv[1] == "supplied":
            _supplied(*sys.argv[2:])
        else:
            asyncio.run(_ecu(sys.argv[2], sys.argv[3], Path(sys.argv[4])))
    except SecocError as error:
        sys.exit(str(error))
    except (asyncio.CancelledError, KeyboardInterrupt):
        pass
