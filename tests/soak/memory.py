"""Daemons under load for minutes, which must not grow."""

import os
import random
import time
from contextlib import ExitStack, closing
from pathlib import Path

from dbc.config.load import load_vehicle
from dbc.frames import FD_FLAGS, FD_LENGTHS, padded
from dbc.model import SERVICE
from gateway.daemons.audit import AUDIT_FILE
from gateway.daemons.control import Request, ask
from keymgmt.session import messages
from keymgmt.session.messages import Kind
from keymgmt.storage.folder import store_folder
from keymgmt.storage.provision import provision
from secoc.links import open_link
from secoc_tools.demo import copy_truck
from tests.soak.metered import MeteredProcess
from tests.soak.nodes import chatter, started
from tests.support import PATIENCE_S, Process, message, write_vehicle

SAMPLES = 10
SLACK_KB = 64  # the allocator's own coming and going
JUNK_PER_S = 8000  # a bus of 500 kbit/s and 2 Mbit/s carries about 6,000 such frames
FLOOD_TOML = """data_bitrate = 2_000_000
mac_bits = 48
freshness_bits = 16
messages.Appended = { carrier = "append" }
messages.Inlined = { carrier = "inline" }
"""


class Usage:
    """Heap and descriptors, sampled evenly. The second half of the run is judged."""

    def __init__(self, seconds, **processes):
        self._processes, self._step_s, self._began = processes, seconds / SAMPLES, time.monotonic()
        self._samples = []

    def running(self):
        if time.monotonic() >= self._began + self._step_s * (len(self._samples) + 1):
            self._samples.append([_usage(process) for process in self._processes.values()])
        return len(self._samples) < SAMPLES

    def flat(self):
        flat = True
        for name, samples in zip(self._processes, zip(*self._samples, strict=True), strict=True):
            heap, descriptors = zip(*samples, strict=True)
            print(f"{name}: heap {heap} kB, descriptors {descriptors}")
            half = SAMPLES // 2
            flat &= heap[-1] <= max(heap[:half]) + SLACK_KB and min(descriptors[half:]) <= max(
                descriptors[:half]
            )
        return flat


def _usage(process):
    folder = Path(f"/proc/{process.popen.pid}")
    descriptors = len(os.listdir(folder / "fd"))
    if isinstance(process, MeteredProcess):
        return process.heap_in_use_kb(), descriptors
    return int((folder / "status").read_text().partition("RssAnon:")[2].split()[0]), descriptors


def junk(bus):
    """Random bytes on any secured id, and on key channels also whole messages of the right sizes."""
    can_id = random.choice(list(bus.security_ids))
    data = random.randbytes(random.choice((8, 16, 16, random.choice(FD_LENGTHS))))
    if "key channel" in bus.security_ids[can_id] and random.random() < 0.5:
        text = messages.plain(random.choice(list(Kind)), random.randbytes(random.choice((0, 16, 17, 21, 24))))
        data = bytes([0] * (len(text) > 7) + [len(text)]) + text
    return can_id, data.ljust(padded(len(data)), b"\0"), FD_FLAGS


def open_every_transfer(vehicle):
    """Each key channel makes its four reassemblers on first use, which random junk takes an hour to reach."""
    for bus in vehicle.buses.values():
        with closing(open_link(bus, ())) as link:
            for can_id in [can_id for pair in bus.key_ids.values() for can_id in pair] * 4:
                link.write(can_id, b"\x10\x40" + bytes(6), 0)


def endurance(folder, seconds):
    """The gateway with its key service, and a monitor, under traffic, junk, rotations and restarts."""
    provision(vehicle := load_vehicle(copy_truck(folder)))

    def boot(name):
        run = started(vehicle, name)
        chatter(run, run.role.sends, 0.1)
        return run

    with ExitStack() as stack:
        gateway = _spawn(stack, folder, "gateway", vehicle.path, "--metrics", "off", kind=MeteredProcess)
        gateway.expect("joined: ")
        monitor = _spawn(stack, folder, "dump", vehicle.path, "--node", "Tester", kind=MeteredProcess)
        monitor.expect("Listening")
        runs = {name: boot(name) for name in ("Brake", "Radar", "Cruise", "Engine", "Lights", "Telematics")}
        open_every_transfer(vehicle)
        bus, usage, rounds = vehicle.buses["chassis"], Usage(seconds, gateway=gateway, monitor=monitor), 0
        while usage.running():
            ask(vehicle, SERVICE, Request("rotate"))
            runs[name := random.choice(list(runs))].close()
            runs[name] = boot(name)
            time.sleep(1)
            with closing(open_link(bus, ())) as link:
                for _ in range(500):
                    link.write(*junk(bus))
            time.sleep(1)
            rounds += 1
        for run in runs.values():
            run.close()
    print(f"{rounds} rotations and restarts; {len(gateway.err.splitlines())} log lines")
    return usage.flat()


def flood(folder, seconds):
    """Junk at more than a bus's rate must cost no genuine frame, no key change, no memory and few lines."""
    dbc = message("Appended", 0x100, 8) + message("Inlined", 0x101, 16)
    path = write_vehicle(folder, FLOOD_TOML, dbc, 'key_service.node = "S"')
    provision(vehicle := load_vehicle(path))
    bus, audit = vehicle.buses["pt"], store_folder(vehicle, SERVICE) / AUDIT_FILE
    with ExitStack() as stack:
        service = _spawn(stack, folder, "keyserver", vehicle.path, "--metrics", "off")
        receiver = _spawn(stack, folder, "dump", vehicle.path, "--node", "B").expect("Listening")
        sender = started(vehicle, "A")
        sender.wait_until_ready(PATIENCE_S)
        chatter(sender, sender.role.sends, 0.01)
        link = stack.enter_context(closing(open_link(bus, ())))
        usage, began, injected = Usage(seconds, service=service, receiver=receiver), time.monotonic(), 0
        while usage.running():
            while injected < JUNK_PER_S * (time.monotonic() - began):
                injected += link.write(*junk(bus))
            time.sleep(0.001)
        sender.close()
        sent = sum(each.sent for each in sender.station.senders.values())
        time.sleep(1)
        status = ask(vehicle, SERVICE, Request("status"))
        receiver.stop()
    lines = [len(text.splitlines()) for text in (service.err, receiver.err, audit.read_text())]
    joins = service.err.count(" joined ")
    print(f"{injected:,} junk frames and {sent:,} genuine ones: {receiver.err.splitlines()[-1]}")
    print(f"generation {status['generation']}, {joins} joins; lines of service, receiver, audit log: {lines}")
    unmoved = (status["generation"], joins, len(receiver.out.splitlines())) == (1, 2, sent)
    return usage.flat() and unmoved and max(lines) < 5 * seconds


def _spawn(stack, folder, *arguments, kind=Process):
    process = kind(arguments, folder / arguments[0])
    stack.callback(process.kill)
    return process
