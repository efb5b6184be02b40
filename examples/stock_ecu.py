"""A stand-in for a supplier's ECU, on which to try `keys load` and `test-ecu` before the real one comes.

Usage: stock_ecu.py VEHICLE NODE FOLDER IN.SIGNAL=OUT.SIGNAL

It copies that signal. FOLDER is its flash, and gets the master key of its delivery as delivery.hex.
"""

import secrets
import sys
from contextlib import closing, suppress
from pathlib import Path

from dbc.config.load import load_vehicle
from secoc_tools.suppliers.stock_ecu import StockEcu

path, node, flash, echo = sys.argv[1:]
(source, signal), (target, copy) = (each.split(".") for each in echo.split("="))
delivery = Path(flash, "delivery.hex")
if not delivery.exists():
    delivery.parent.mkdir(parents=True, exist_ok=True)
    delivery.touch(0o600)
    delivery.write_text(secrets.token_hex(16))


def deliver(message, payload, can_id, data, flags, arrived):
    if message.name == source and payload is not None:
        ecu.programs[target].set({copy: message.decode(data)[signal]})


key = bytes.fromhex(delivery.read_text())
ecu = StockEcu(load_vehicle(path), node, Path(flash), key, deliver, lambda event: None)
with closing(ecu), suppress(KeyboardInterrupt):
    print(f"{node} is running.", flush=True)
    ecu.loop.ended.result()
