"""A stand-in for a supplier's ECU, on which to try `keys load` and `test-ecu` before the real one comes.

It copies one signal into another. Its flash is a folder, which gets the key of its delivery as delivery.hex.
"""

import argparse
import re
import secrets
from contextlib import closing, suppress
from pathlib import Path

from dbc.config.load import load_vehicle
from dbc.errors import SecocError
from secoc_tools.suppliers.stock_ecu import StockEcu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("vehicle")
parser.add_argument("node")
parser.add_argument("flash", type=Path)
parser.add_argument("echo", metavar="IN.SIGNAL=OUT.SIGNAL")
given = parser.parse_args()
try:
    vehicle = load_vehicle(given.vehicle)
except SecocError as error:
    parser.error(str(error))
if given.node not in vehicle.shes:
    parser.error(f'{given.node} is not a node with stack = "autosar"')
role = vehicle.roles[given.node]
ins, outs = (
    {f"{each.name}.{name}" for each in messages for name in each.definition.signals}
    for messages in (role.receives, role.sends)
)
if not ((echo := given.echo.partition("="))[0] in ins and echo[2] in outs):
    parser.error(f"give a signal that {given.node} receives and one that it sends, as IN.SIGNAL=OUT.SIGNAL")
source, signal, target, copy = re.split("[.=]", given.echo)
delivery = given.flash / "delivery.hex"
if not delivery.exists():
    delivery.parent.mkdir(parents=True, exist_ok=True)
    delivery.touch(0o600)
    delivery.write_text(secrets.token_hex(16))


def deliver(message, payload, can_id, data, flags, arrived):
    if message.name == source and payload is not None:
        ecu.programs[target].set({copy: message.decode(data)[signal]})


key = bytes.fromhex(delivery.read_text())
ecu = StockEcu(vehicle, given.node, given.flash, key, deliver, lambda event: None)
with closing(ecu), suppress(KeyboardInterrupt):
    print(f"{given.node} is running.", flush=True)
    ecu.loop.ended.result()
