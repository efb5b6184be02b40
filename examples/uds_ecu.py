"""A stand-in for an ECU's diagnostics on softcan, which agrees to every request that reaches it."""

import argparse
from contextlib import suppress

import can
import isotp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("bus")
for name in ("request_id", "answer_id"):
    parser.add_argument(name, type=lambda text: int(text, 0))
arguments = parser.parse_args()

with can.Bus(interface="softcan", channel=arguments.bus) as bus, suppress(KeyboardInterrupt):
    stack = isotp.CanStack(bus, address=isotp.Address(rxid=arguments.request_id, txid=arguments.answer_id))
    stack.start()
    print("The ECU is running.", flush=True)
    while True:
        if request := stack.recv(block=True, timeout=1):
            print(f"request {request.hex(' ')}", flush=True)
            stack.send(bytes([request[0] | 0x40]) + request[1:3])
