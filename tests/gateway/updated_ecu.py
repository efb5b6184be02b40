"""An ECU's program: python -m tests.gateway.updated_ecu VEHICLE NODE MARK MESSAGE...

It sends those of the messages that are its own. Each payload has the mark of its version and the time.
"""

import sys
import time
from contextlib import suppress

import can

from dbc.config.load import load_vehicle

CYCLE_S = 0.05
STAMPS = 1 << 24


def stamp():
    return round(time.monotonic() * 100) % STAMPS


def main(path, node, mark, *names):
    (bus,) = load_vehicle(path).buses.values()
    known = {message.id: message for message in bus.secured if message.name in names}
    with can.Bus(bus.name, "secoc", vehicle=path, node=node) as link:
        print("open", flush=True)
        while True:
            now, until = stamp(), time.monotonic() + CYCLE_S
            for message in (message for message in known.values() if node in message.senders):
                print("sent", message.name, mark, now, flush=True)
                data = (mark.encode() + now.to_bytes(3)).ljust(message.length)
                with suppress(can.CanOperationError):  # it then counts as lost
                    link.send(can.Message(arbitration_id=message.id, data=data, is_extended_id=False))
            while got := link.recv(max(until - time.monotonic(), 0)):
                if message := known.get(got.arbitration_id):
                    print("got", message.name, chr(got.data[0]), int.from_bytes(got.data[1:4]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
