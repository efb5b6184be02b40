"""What a user's program pays for a frame, in CPU of its whole process, against plain python-can.

A sender and a receiver run side by side, each a process; this module is their program too.
"""

import asyncio
import os
import sys
import time
from functools import partial

import can

RATE = 2000 / float(os.environ.get("SECOC_TEST_SLOWDOWN", 1))
SECONDS, WARM_UP, PATIENCE_S = 2, 100, 200
LAYOUTS = {
    "CAN FD": "data_bitrate = 2_000_000\nmessages.Data = { mac_bits = 56, freshness_bits = 8, fd = true }",
    "classic CAN, with a companion": 'messages.Data = { carrier = "companion", mac_bits = 56, freshness_bits = 8 }',
}


class Meter:
    """Go through it once for each frame. It prints the microseconds that one has taken."""

    def __init__(self, frames):
        self._frames = frames

    def __iter__(self):
        print("ready", flush=True)
        yield from range(WARM_UP)
        began = time.process_time()
        yield from range(WARM_UP, WARM_UP + self._frames)
        print(1e6 * (time.process_time() - began) / self._frames, flush=True)


def open_bus(kind, node, path, interface, channel):
    if kind == "SecureBus":
        return can.Bus("pt", "secoc", vehicle=path, node=node)
    return can.Bus(channel, interface, fd=True)


def with_threads(kind, node, meter, is_fd, *where):
    with open_bus(kind, node, *where) as bus:
        began = time.monotonic()
        for number in meter:
            if node == "B":
                got = bus.recv(PATIENCE_S)
                assert got and got.data == number.to_bytes(8), "frames were lost"
                continue
            time.sleep(max(0, began + number / RATE - time.monotonic()))
            bus.send(
                can.Message(arbitration_id=0x100, is_extended_id=False, is_fd=is_fd, data=number.to_bytes(8))
            )


async def with_asyncio(node, meter, send, receive):
    began = time.monotonic()
    for number in meter:
        if node == "B":
            assert (await receive()).data == number.to_bytes(8), "frames were lost"
            continue
        await asyncio.sleep(began + number / RATE - time.monotonic())
        await send(number.to_bytes(8))


async def plain_asyncio(node, meter, is_fd, *where):
    with open_bus("plain", node, *where) as bus:

        async def send(data):
            bus.send(can.Message(arbitration_id=0x100, is_extended_id=False, is_fd=is_fd, data=data))

        reader = can.AsyncBufferedReader()
        with can.Notifier(bus, [reader], timeout=0.1, loop=asyncio.get_running_loop()):
            await with_asyncio(node, meter, send, reader.get_message)


async def secured_asyncio(node, meter, path):
    from secoc import Node

    async with Node(path, node) as opened:
        await with_asyncio(node, meter, partial(opened.send, "Data"), opened.receive)


def pair(kind, path, *link):
    """The sender's microseconds, and the receiver's."""
    from benchmarks.common import running

    def program(node):
        command = sys.executable, "-m", "benchmarks.programs"
        return running(path.parent, kind, node, path, *link, ready="ready", command=command)

    with program("B") as receiver, program("A") as sender:
        assert sender.wait() == receiver.wait() == 0, sender.err + receiver.err
        return [float(each.out.split()[1]) for each in (sender, receiver)]


def programs(folder, interface="softcan", channel="pt", rounds=7):
    from benchmarks.common import in_turns, row
    from tests.support import cli, message, write_vehicle

    for number, (layout, toml) in enumerate(LAYOUTS.items()):
        (home := folder / str(number)).mkdir()
        link = f'interface = "{interface}"\nchannel = "{channel}"\ntimekeepers = ["B"]\n'
        path = write_vehicle(home, link + toml, message("Data", length=8), 'key_service.node = "S"')
        cli("provision", path)
        is_fd = "fd" if "data_bitrate" in toml else ""
        kinds = ("SecureBus", "plain", "Node", "asyncio") if is_fd else ("SecureBus", "plain")
        got = in_turns(
            rounds, **{kind: partial(pair, kind, path, interface, channel, is_fd) for kind in kinds}
        )
        for ours, peer in zip(kinds[::2], kinds[1::2], strict=True):
            for side, work in enumerate(("send", "receive")):
                label = f"`{ours}` on {interface}, to {work} on {layout} / {peer} python-can"
                row(label, *([each[side] for each in got[kind]] for kind in (ours, peer)), "us")


if __name__ == "__main__":
    kind, node, path, interface, channel, is_fd = sys.argv[1:]
    meter, where = Meter(int(SECONDS * RATE)), (path, interface, channel)
    if kind == "Node":
        asyncio.run(secured_asyncio(node, meter, path))
    elif kind == "asyncio":
        asyncio.run(plain_asyncio(node, meter, bool(is_fd), *where))
    else:
        with_threads(kind, node, meter, bool(is_fd), *where)
