"""Frames a second from one vcan interface to another, saturated: python -m benchmarks.vcan. Needs root.

Each forwarder has a pair of interfaces, and the load generator of peers.c drives them in turns from another CPU.
A lost frame stops it.
"""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice, repeat

import can

from benchmarks.common import PEER, built_peers, in_turns, row, running, scratch, source, two_buses
from benchmarks.programs import programs
from keymgmt.session.time.frames import AWAKE
from secoc.links.link import FD_FRAME
from tests.support import frame as can_frame

ROUNDS = 11
# About a second's worth in QEMU
FRAMES = {"native": 20_000, "python": 3000, "plain": 2000, "secure": 400, "kernel": 20_000}


def rate(generator, channels, frames, count):
    records = (FD_FRAME.pack(can_id, len(data), flags, data) for can_id, data, flags in islice(frames, count))
    (path := generator.with_name("load")).write_bytes(b"".join(records))
    return float(subprocess.check_output([generator, "load", *channels, path]))


@contextmanager
def interface(name):
    subprocess.run(["ip", "link", "add", name, "mtu", "72", "up", "type", "vcan"], check=True)
    try:
        yield name
    finally:  # which takes its cangw rules with it
        subprocess.run(["ip", "link", "delete", name], check=True)


def keep_awake(vehicle, stack):
    """As the ECUs would between a forwarder's turns. The kernel times these frames."""
    for bus, node in zip(vehicle.buses.values(), ("Source", "Sink"), strict=True):
        deaf = [{"can_id": 0, "can_mask": 0x7FF}]
        wire = stack.enter_context(can.Bus(bus.channel, "socketcan", can_filters=deaf))
        wire.send_periodic(can_frame(bus.time_ids[bus.name, node], AWAKE), 1)


def measure(folder, stack):
    pairs = {name: [stack.enter_context(interface(f"{name}{n}")) for n in (0, 1)] for name in FRAMES}
    frames = {name: repeat((0x100, bytes(16), 5)) for name in FRAMES}
    subprocess.run(
        ["cangw", "-A", "-X", "-e", "-s", pairs["kernel"][0], "-d", pairs["kernel"][1]], check=True
    )
    *_, generator_cpu, forwarder_cpu = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {forwarder_cpu})  # which the forwarders inherit
    for name in ("plain", "secure"):
        stack.enter_context(running(folder, "python_can", *pairs[name], name, ready="ready", command=PEER))
    for plane in ("native", "python"):
        (folder / plane).mkdir()
        # The load is secured ahead of time, so the receiver must stay within two periods of it.
        vehicle = two_buses(folder / plane, "socketcan", pairs[plane], sync_period_ms=60_000)
        options = ("--metrics", "off", "--data-plane", plane)
        stack.enter_context(running(folder, "gateway", vehicle.path, *options, ready="joined: "))
        keep_awake(vehicle, stack)
        with source(vehicle) as frame:
            frames[plane] = iter([frame(bytes(8)) for _ in range(ROUNDS * FRAMES[plane])])
    os.sched_setaffinity(0, {generator_cpu})
    generator = built_peers(folder)
    return in_turns(
        ROUNDS, **{name: partial(rate, generator, pairs[name], frames[name], n) for name, n in FRAMES.items()}
    )


if __name__ == "__main__":
    with scratch() as scratch_folder, ExitStack() as cleanup:
        got = measure(scratch_folder, cleanup)
    row("Gateway on vcan, `resign` / the kernel's `cangw`", got["native"], got["kernel"], "frames/s")
    row("The same / python-can with no security", got["native"], got["plain"], "frames/s")
    row("The same / python-can with PyCryptodome", got["native"], got["secure"], "frames/s")
    row("The same / the Python plane", got["native"], got["python"], "frames/s")
    os.sched_setaffinity(0, range(os.cpu_count()))
    with scratch() as scratch_folder, interface("programs0") as channel:
        programs(scratch_folder, "socketcan", channel, rounds=3)
