"""Frames a second from vcan0 to vcan1, saturated: python -m benchmarks.vcan. Needs root, for cangw.

The same load generator drives every forwarder. It keeps a window of frames in flight, so that the
forwarder is never idle and no frame overflows a buffer; a lost frame stops the benchmark.
"""

import socket
import struct
import subprocess
import time
from functools import partial

from benchmarks.common import PEER, in_turns, row, running, scratch, source, two_buses
from secoc.links.link import FD_FRAME

WINDOW = 128
ROUNDS = 3


def raw(channel, filters):
    end = socket.socket(socket.AF_CAN, socket.SOCK_RAW, socket.CAN_RAW)
    end.setsockopt(socket.SOL_CAN_RAW, socket.CAN_RAW_FD_FRAMES, 1)
    end.setsockopt(socket.SOL_CAN_RAW, socket.CAN_RAW_FILTER, filters)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 10, 0))
    end.bind((channel,))
    return end


def rate(frames):
    records = [FD_FRAME.pack(can_id, len(data), flags, data) for can_id, data, flags in frames]
    with raw("vcan0", b"") as near, raw("vcan1", struct.pack("=II", 0x100, 0x7FF)) as far:
        began = time.perf_counter()
        for number, record in enumerate(records):
            if number >= WINDOW:
                far.recv(72)
            near.send(record)
        for _ in range(WINDOW):
            far.recv(72)
        return len(records) / (time.perf_counter() - began)


def ours(folder, vehicle):
    with running(folder, "gateway", vehicle.path, "--metrics", "off", ready="joined: "):
        with source(vehicle) as frame:
            frames = [frame(bytes(8)) for _ in range(8000)]
        return rate(frames)


def peer(folder, count, *arguments):
    with running(folder, "python_can", *arguments, ready="ready", command=PEER):
        return rate([(0x100, bytes(16), 5)] * count)


def kernel():
    rule = ["-X", "-s", "vcan0", "-d", "vcan1", "-e"]
    subprocess.run(["cangw", "-A", *rule], check=True)
    try:
        return rate([(0x100, bytes(16), 5)] * 8000)
    finally:
        subprocess.run(["cangw", "-D", *rule], check=True)


if __name__ == "__main__":
    with scratch() as scratch_folder:
        # The load is secured ahead of time, so its period must not pass while it is sent.
        model = two_buses(scratch_folder, "socketcan", ("vcan0", "vcan1"), sync_period_ms=30_000)
        plain, secure = partial(peer, scratch_folder, 4000), partial(peer, scratch_folder, 600, "secure")
        got = in_turns(
            ROUNDS, ours=partial(ours, scratch_folder, model), plain=plain, secure=secure, kernel=kernel
        )
    row("Gateway on vcan, `resign` / python-can with no security", got["ours"], got["plain"], "frames/s")
    row("The same / python-can with PyCryptodome", got["ours"], got["secure"], "frames/s")
    row("The same / the kernel's `cangw`", got["ours"], got["kernel"], "frames/s")
