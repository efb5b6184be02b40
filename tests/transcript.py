"""The worked transcript of docs/protocol-1.md, from the real agent and service. Run it to print the block."""

import tempfile
from collections import deque
from itertools import count
from pathlib import Path

from dbc.config.load import load_vehicle
from dbc.message import SESSION_COUNTERS
from keymgmt.hsm import Use
from keymgmt.hsm.backends import open_hsm
from keymgmt.session.v1.agent import Agent
from keymgmt.session.v1.keyring import Keyring
from keymgmt.session.v1.protocol import Kind, listing_text
from keymgmt.session.v1.service import Service
from keymgmt.store import Contents, KeyStore
from secoc.core.freshness.periods import PeriodCounter
from secoc.core.pdu import Codec

DBC = 'BO_ 128 Stop: 2 Cruise\n SG_ Force : 0|16@1+ (1,0) [0|0] "" Brake\n'
TOML = """format = 1
key_service.node = "Gateway"
buses.chassis.dbc = "chassis.dbc"
buses.chassis.messages.Stop = { data_id = 0x21, carrier = "append", freshness_bits = 8, mac_bits = 40 }
"""


class Wire:
    def __init__(self):
        self.messages = deque()

    def send(self, node, route, message):
        if node == "Cruise" and message[1] != Kind.PROMPT:
            self.messages.append(message)

    def sending(self, node, patience_s):
        return False


def transcript():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chassis.dbc").write_text(DBC)
        Path(folder, "vehicle.toml").write_text(TOML)
        vehicle = load_vehicle(Path(folder, "vehicle.toml"))
    hsm, numbers, lines = open_hsm("cryptography"), count(0x10, 0x10), []
    store = KeyStore(Contents("", "cryptography"), hsm)
    store.keep_device("Cruise", b"\xd1" * 16, b"\xd2" * 16)
    role, up, down, keyring = vehicle.role("Cruise"), Wire(), Wire(), Keyring(lambda: None)

    def draw(number):
        return [hsm.import_key(bytes([next(numbers)]) * 16, Use.MAC | Use.WRAP) for _ in range(number)]

    def show(label, data):
        text = data.hex(" ", -8)
        lines.extend(
            f"{'' if at else label:10}{text[at : at + 68].strip()}" for at in range(0, len(text), 68)
        )

    def sync(frame):
        show("sync", frame)
        agent.sync(frame, 0)

    def exchange(now):
        service.tick(now)
        while up.messages or down.messages:
            message = (up.messages or down.messages)[0]
            show(Kind(message[1]).name, message)
            if up.messages:
                service.receive("Cruise", 0, up.messages.popleft(), now)
            else:
                agent.receive(0, down.messages.popleft(), now)
            service.tick(now)

    def send():
        held, message = keyring.sending(role.groups[0]), role.sends[0]
        freshness = PeriodCounter(held.run, SESSION_COUNTERS, 8).next()
        show("Stop", b"".join(Codec(message.layout).seal(held.key, b"\xe8\x03", freshness)))

    service = Service(
        vehicle,
        store,
        draw(2),
        draw=draw,
        channels=down,
        broadcast=sync,
        random=lambda n: b"\x5e" * n,
        report=lambda event: None,
        now=0,
    )
    agent = Agent(role, store, keyring, 1, up, lambda n: b"\xa7" * n, lambda event: None)
    lines.append(f"{'listing':10}{listing_text(role).decode().strip()}")
    agent.tick(0)
    exchange(0)
    exchange(0.1)
    send()
    service.rotate()
    exchange(0.3)
    send()
    return "\n".join(lines)


if __name__ == "__main__":
    print(transcript())
