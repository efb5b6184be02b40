"""A gateway between four CAN FD buses, each of which brings it 10,000 frames a second."""

import os
import select
import signal
import time
from contextlib import ExitStack, closing
from functools import partial
from itertools import count

from dbc.config.load import load_vehicle
from dbc.model import SERVICE
from gateway.daemons.control import Request, ask
from keymgmt.storage.provision import provision
from secoc.links.link import FD_FRAME
from tests.soak.memory import Usage
from tests.soak.metered import MeteredProcess
from tests.soak.nodes import print_losses, started
from tests.support import message

BUSES = "abcd"
MESSAGES = 20  # from each bus to the next
FRAMES_PER_S = 10_000
TICK_S = 0.01
BUS = """[buses.{bus}]
dbc = "{bus}.dbc"
data_bitrate = 8_000_000
secured = true
mac_bits = 48
freshness_bits = 16
[[routes]]
from = "{bus}"
to = "{next}"
action = "resign"
messages = {names}
"""


def ring(folder):
    text = 'format = 2\nkey_service.node = "G"\ngateway.node = "G"\n'
    for at, bus in enumerate(BUSES):
        before, after = BUSES[at - 1], BUSES[(at + 1) % len(BUSES)]
        sent = [message(f"{bus}{n}", 0x100 + n, 8, f"Ecu_{bus}", "G") for n in range(MESSAGES)]
        heard = [message(f"{before}{n}", 0x200 + n, 8, "G", f"Ecu_{bus}") for n in range(MESSAGES)]
        (folder / f"{bus}.dbc").write_text("".join(sent + heard))
        text += BUS.format(bus=bus, next=after, names=[f"{bus}{n}" for n in range(MESSAGES)])
    (folder / "vehicle.toml").write_text(text)
    provision(vehicle := load_vehicle(folder))
    return vehicle


class Ecu:
    """It sends and verifies as any node does, but writes a tick's frames at once, which Python needs at this rate."""

    def __init__(self, run):
        self.run, self.sent, self.sending = run, 0, True
        self._senders, self._began = list(run.station.senders.values()), time.monotonic()
        (self._attachment,) = run.attachments.values()
        run.loop.call(partial(run.repeat, TICK_S, self._send))

    def _send(self):
        port, records, now = self._attachment.port, [], time.monotonic()
        transmit = port.transmit
        port.transmit = lambda can_id, data, flags: records.append(
            FD_FRAME.pack(can_id, len(data), flags, data)
        )
        try:
            while self.sent < FRAMES_PER_S * (now - self._began) and len(records) < 2 * FRAMES_PER_S * TICK_S:
                sender = self._senders[self.sent % MESSAGES]
                sender.send(sender.message.id, self.sent.to_bytes(8), sender.message.flags, now)
                self.sent += 1
        finally:  # a send before the first sync raises
            port.transmit = transmit
            write_all(self._attachment.link, b"".join(records))
        return self.sending

    def verified(self):
        return sum(row.get("verified", 0) for row in self.run.loop.call(self.run.station.counts).result())


def write_all(link, data):
    while data:
        select.select([], [link], [])
        data = data[os.write(link.fileno(), data) :]


def four_buses(folder, seconds, change_ms=5000):
    """A rotation and a reload take turns, with `change_ms` between them."""
    vehicle = ring(folder)
    with ExitStack() as cleanup:
        gateway = MeteredProcess(
            ["gateway", folder, "--metrics", "off", "--data-plane", "native"], folder / "gateway"
        )
        cleanup.callback(gateway.expect("started").kill)
        runs = [cleanup.enter_context(closing(started(vehicle, f"Ecu_{bus}"))) for bus in BUSES]
        ecus, usage, began = [Ecu(run) for run in runs], Usage(seconds, gateway=gateway), time.monotonic()
        for changes in count():
            if not usage.running():
                break
            if changes % 2:
                gateway.popen.send_signal(signal.SIGHUP)
            else:
                ask(vehicle, SERVICE, Request("rotate"))
            time.sleep(change_ms / 1000)
        for ecu in ecus:
            ecu.sending = False
        took = time.monotonic() - began
        time.sleep(1)
        sent, verified = sum(ecu.sent for ecu in ecus), sum(ecu.verified() for ecu in ecus)
        print_losses(
            ask(vehicle, "G", Request("status")), *(run.loop.call(run.status).result() for run in runs)
        )
        reloads = gateway.err.count("reloaded")
    print(f"{verified:,} of {sent:,} frames were verified on the far bus, {sent / took:,.0f} a second")
    print(f"{(changes + 1) // 2} rotations and {reloads} reloads")
    return usage.flat() and verified == sent >= 0.99 * len(BUSES) * FRAMES_PER_S * took
