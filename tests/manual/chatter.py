"""ECUs' programs for the migration: they send their messages twice a second, and print what they send and get.

    python -m tests.manual.chatter DBC FILE NODE...

FILE is a vehicle's, or `plain`. Every byte of a payload is the tick in which it is sent.
"""

import sys
import time

import can

TICKS_PER_S = 2


def main(dbc, vehicle, *nodes):
    rows = [line.split() for line in open(dbc, encoding="latin-1") if line.startswith("BO_ ")]  # noqa: SIM115
    lengths = {int(can_id): int(length) for _, can_id, _, length, _ in rows}
    own = [int(can_id) for _, can_id, _, _, sender in rows if sender in nodes]
    settings = {"interface": "secoc", "vehicle": vehicle, "node": nodes[0]}
    with can.Bus(channel="chassis", **({"interface": "softcan"} if vehicle == "plain" else settings)) as bus:
        print("up", time.monotonic(), flush=True)
        tick = int(time.monotonic() * TICKS_PER_S)
        while True:
            tick += 1
            lines = []
            while frame := bus.recv(max(tick / TICKS_PER_S - time.monotonic(), 0)):
                if frame.arbitration_id in lengths:
                    lines.append(f"got {frame.arbitration_id} {frame.data.hex()} {tick}\n")
            for can_id in own:
                data = bytes([tick % 256]) * lengths[can_id]
                try:
                    bus.send(can.Message(arbitration_id=can_id, data=data, is_extended_id=False))
                except can.CanOperationError as error:
                    print(error, file=sys.stderr)
            print("".join(lines), end="", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
