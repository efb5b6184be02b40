"""A supplier's Brake, built from its kit alone: `python -m tests.suppliers.stand_in KIT MEMORY`.

It imports nothing of secoc, so it agrees with the product only where the kit has said enough. SIGHUP cuts its
power for a moment, and it then starts again with nothing but the file MEMORY.
"""

import argparse
import json
import signal
import time
from pathlib import Path

import can
import cantools
import isotp

from tests.suppliers.stand_in_faults import FAULTS
from tests.suppliers.stand_in_she import KEY_USAGE, MASTER_SLOT, Memory, She
from tests.suppliers.stand_in_stack import Stack

COUNTER_DID = 0xFD01
DARK_S = 0.1


def give_test_keys(she, tables):
    for key in tables["keys"]:
        she.put(key["slot"], bytes.fromhex(key["test_key"]), 1, KEY_USAGE)


class Brake:
    """All that a power cut wipes."""

    def __init__(self, bus, tables, database, stack):
        self.bus, self.tables, self.stack = bus, tables, stack
        self.request, self.status = map(database.get_message_by_name, ("Request", "Status"))
        self.due = time.monotonic()
        self.diagnostic = []
        address = isotp.Address(rxid=tables["uds"]["request"]["id"], txid=tables["uds"]["answer"]["id"])
        self.uds = isotp.TransportLayerLogic(
            rxfn=lambda timeout: self.diagnostic.pop() if self.diagnostic else None,
            txfn=lambda frame: self.send(frame.arbitration_id, frame.data),
            address=address,
            params={"tx_padding": 0xCC},
        )

    def send(self, can_id, data, fd=False):
        self.bus.send(
            can.Message(arbitration_id=can_id, data=data, is_extended_id=False, is_fd=fd, bitrate_switch=fd)
        )

    def step(self):
        frame = self.bus.recv(max(0, self.due - time.monotonic()))
        if frame and not (frame.is_extended_id or frame.is_remote_frame or frame.is_error_frame):
            if frame.arbitration_id == self.tables["uds"]["request"]["id"]:
                self.diagnostic.append(isotp.CanMessage(frame.arbitration_id, frame.dlc, bytes(frame.data)))
            else:
                self.stack.on_frame(frame.arbitration_id, bytes(frame.data))
        self.uds.process()
        if request := self.uds.recv():
            self.uds.send(self.answer(bytes(request)))
            self.uds.process()
        if (now := time.monotonic()) >= self.due:
            cycle = self.stack.tx.cycle_ms / 1000
            self.due += cycle * (1 + (now - self.due) // cycle)
            for can_id, data in self.stack.next_frames(self.echo()):
                self.send(can_id, data, self.stack.tx.frames[0]["fd"])

    def echo(self):
        # The DBC has whole frames, which may be longer than their payloads.
        payload = (self.stack.payload or b"").ljust(self.request.length, b"\0")
        values = {signal.name: 0 for signal in self.status.signals}
        values["Pressure"] = self.request.decode(payload, scaling=False)["Decel"]
        return self.status.encode(values, scaling=False, strict=False)[: self.stack.tx.payload_bytes]

    def answer(self, request):
        load = b"\x01" + self.tables["she"]["routine"].to_bytes(2)
        service, rest = request[0], request[1:]
        if service == 0x3E:
            return b"\x7e\x00"
        if service == 0x22 and rest == COUNTER_DID.to_bytes(2):
            return b"\x62" + rest + self.stack.taken.to_bytes(4)
        if service == 0x31 and rest[:3] == load and len(rest) == 67:
            proof = self.stack.she.update(rest[3:19], rest[19:51], rest[51:])
            return b"\x71" + load + proof if proof else b"\x7f\x31\x22"
        return bytes([0x7F, service, 0x31 if service in (0x22, 0x31) else 0x11])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path)
    parser.add_argument("memory", type=Path)
    parser.add_argument("--master-key", type=bytes.fromhex, default=bytes(16), help="As delivered.")
    parser.add_argument("--test-keys", action="store_true", help="Deliver it with the kit's test keys.")
    parser.add_argument("--fault", choices=FAULTS)
    options = parser.parse_args()

    tables = json.loads((options.kit / "secoc.json").read_text())
    name = tables["buses"][0]["name"]
    database = cantools.database.load_file(options.kit / f"{name}.dbc")
    if not options.memory.exists():
        she = She(Memory(options.memory))
        she.put(MASTER_SLOT, options.master_key)
        if options.test_keys:
            give_test_keys(she, tables)

    cuts = []
    signal.signal(signal.SIGHUP, lambda *_: cuts.append(True))
    while True:
        with can.Bus(interface="softcan", channel=name, fd=True) as bus:
            stack = FAULTS.get(options.fault, Stack)(tables, She(Memory(options.memory)))
            brake = Brake(bus, tables, database, stack)
            print("running", flush=True)
            while not cuts:
                brake.step()
        cuts.clear()
        time.sleep(DARK_S)


if __name__ == "__main__":
    main()
