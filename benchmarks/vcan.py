"""Frames a second from one vcan interface to another, saturated: python -m benchmarks.vcan. Needs root.

Each forwarder has a pair of interfaces, and the same load generator drives them in turns from another CPU. It
keeps a window of frames in flight, so that no forwarder is idle and no buffer overflows. A lost frame stops it.
"""

import os
import socket
import struct
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice, repeat

from benchmarks.common import PEER, in_turns, row, running, scratch, source, two_buses
from secoc.links.link import FD_FRAME

WINDOW = 128
ROUNDS = 11
FRAMES = {"ours": 4000, "plain": 2000, "secure": 400, "kernel": 8000}  # a second's worth or so, in QEMU


def raw(channel, filters):
    end = socket.socket(socket.AF_CAN, socket.SOCK_RAW, socket.CAN_RAW)
    end.setsockopt(socket.SOL_CAN_RAW, socket.CAN_RAW_FD_FRAMES, 1)
    end.setsockopt(socket.SOL_CAN_RAW, socket.CAN_RAW_FILTER, filters)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 10, 0))
    end.bind((channel,))
    return end


def rate(channels, frames, count):
    records = [FD_FRAME.pack(can_id, len(data), flags, data) for can_id, data, flags in islice(frames, count)]
    with raw(channels[0], b"") as near, raw(channels[1], struct.pack("=II", 0x100, 0x7FF)) as far:
        began = time.perf_counter()
        for number, record in enumerate(records):
            if number >= WINDOW:
                far.recv(72)
            near.send(record)
        for _ in range(WINDOW):
            far.recv(72)
        return len(records) / (time.perf_counter() - began)


@contextmanager
def interface(name):
    subprocess.run(["ip", "link", "add", name, "mtu", "72", "up", "type", "vcan"], check=True)
    try:
        yield name
    finally:  # which takes its cangw rules with it
        subprocess.run(["ip", "link", "delete", name], check=True)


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
    # The load is secured ahead of time, so the receiver must stay within two periods of it.
    vehicle = two_buses(folder, "socketcan", pairs["ours"], sync_period_ms=60_000)
    stack.enter_context(running(folder, "gateway", vehicle.path, "--metrics", "off", ready="joined: "))
    os.sched_setaffinity(0, {generator_cpu})
    with source(vehicle) as frame:
        frames["ours"] = iter([frame(bytes(8)) for _ in range(ROUNDS * FRAMES["ours"])])
    return in_turns(
        ROUNDS, **{name: partial(rate, pairs[name], frames[name], n) for name, n in FRAMES.items()}
    )


if __name__ == "__main__":
    with scratch() as scratch_folder, ExitStack() as cleanup:
        got = measure(scratch_folder, cleanup)
    row("Gateway on vcan, `resign` / python-can with no security", got["ours"], got["plain"], "frames/s")
    row("The same / python-can with PyCryptodome", got["ours"], got["secure"], "frames/s")
    row("The same / the kernel's `cangw`", got["ours"], got["kernel"], "frames/s")
