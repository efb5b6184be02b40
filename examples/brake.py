"""The Brake, with asyncio: report the pressure, and follow requests. Usage: brake.py FOLDER"""

import asyncio
import sys

import secoc


async def main(vehicle):
    async with secoc.Node(vehicle, "Brake", on_timeout=lambda name: print(f"no {name}", flush=True)) as node:
        status = node.send_cyclic("BrakeStatus", {"Pressure": 0})
        async for message in node:
            if message.name == "BrakeRequest":
                print(message.status, message.signals, flush=True)
                status.update({"Pressure": 3 * message.signals["Deceleration"]})


asyncio.run(main(sys.argv[1]))
