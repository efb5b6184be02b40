"""The real gateway's CPU and latency at 4,000 frames/s, on softcan."""

import statistics
import sys
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.common import PEER, SECOC, built_peers, in_turns, row, running, source, two_buses
from dbc.model import SERVICE
from gateway.daemons.control import Request, ask
from secoc.links import open_link

RATE = 4000
FRAMES = 2 * RATE
ROTATIONS_HZ = 4
SLOW_CHIP = """
import time, keymgmt.hsm.openssl as o, secoc_tools.cli as cli
class Slow(o.OpensslKey): pass
for name in ("cmac", "wrap", "unwrap"):
    setattr(Slow, name, lambda *a, name=name, **k: time.sleep(0.05) or getattr(o.OpensslKey, name)(*a, **k))
o.OpensslHsm.load = lambda self, record, use: Slow(bytes.fromhex(record))
cli.main()
"""


def cpu_s(process):
    threads = Path(f"/proc/{process.popen.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def plain_frame(payload):
    return 0x100, payload + bytes(8), 5


def paced(vehicle, process, frame, rotate=False):
    """CPU per frame, and the latency's p50 and p99, in microseconds.

    Arrivals are timed in a process of their own, since this one also holds the sender's keys and rotates them.
    """
    folder, sent = vehicle.path.parent, []
    with (
        running(folder, "stopwatch", folder / "hub", FRAMES, ready="ready", command=PEER) as stopwatch,
        closing(open_link(vehicle.buses["near"], ())) as near,
    ):
        cpu, began = cpu_s(process), time.monotonic()
        for number in range(FRAMES):
            if rotate and number % (RATE // ROTATIONS_HZ) == 0:
                threading.Thread(target=ask, args=(vehicle, SERVICE, Request("rotate"))).start()
            time.sleep(max(0, began + number / RATE - time.monotonic()))
            secured = frame(number.to_bytes(8))
            sent.append(time.monotonic())
            near.write(*secured)
        time.sleep(0.01)
        cpu = cpu_s(process) - cpu
        assert stopwatch.wait() == 0, "frames were lost"
    arrived = map(float, stopwatch.out.split()[1:])
    latencies = statistics.quantiles([b - a for a, b in zip(sent, arrived, strict=True)], n=100)
    return 1e6 * cpu / FRAMES, 1e6 * latencies[49], 1e6 * latencies[98]


def secured(vehicle, rotate=False, command=SECOC, plane="native"):
    arguments = ("gateway", vehicle.path, "--metrics", "off", "--data-plane", plane)
    with (
        running(vehicle.path.parent, *arguments, ready="joined: ", command=command) as process,
        source(vehicle) as frame,
    ):
        return paced(vehicle, process, frame, rotate)


def unsecured(vehicle):
    plain, text = vehicle.path.with_name("plain.toml"), vehicle.path.read_text().replace("resign", "pass")
    plain.write_text(text.replace("mac_bits = 48, freshness_bits = 16", "secured = false, length_bytes = 16"))
    with running(plain.parent, "gateway", plain, "--metrics", "off", ready="started") as process:
        return paced(vehicle, process, plain_frame)


def copy(vehicle):
    folder = vehicle.path.parent
    with running(folder, "asyncio_copy", folder / "hub", ready="ready", command=PEER) as process:
        return paced(vehicle, process, plain_frame)


def copy_in_c(vehicle, peers):
    folder = vehicle.path.parent
    with running(folder, "copy", folder / "hub", ready="ready", command=(peers,)) as process:
        return paced(vehicle, process, plain_frame)


def gateway(folder):
    vehicle = two_buses(folder, "softcan", ("near", "far"))
    got = in_turns(
        9,
        steady=partial(secured, vehicle),
        unsecured=partial(unsecured, vehicle),
        copy=partial(copy, vehicle),
        in_c=partial(copy_in_c, vehicle, built_peers(folder)),
        python=partial(secured, vehicle, plane="python"),
        rotating=partial(secured, vehicle, True),
        slow=partial(secured, vehicle, True, (sys.executable, "-c", SLOW_CHIP)),
    )
    cpu, p50, p99 = ({name: [each[n] for each in samples] for name, samples in got.items()} for n in range(3))
    row("Gateway CPU per frame at 4,000 frames/s / a bare asyncio copy", cpu["steady"], cpu["copy"], "us")
    row("The same / a bare copy in C", cpu["steady"], cpu["in_c"], "us")
    row("The same / the Python plane", cpu["steady"], cpu["python"], "us")
    row("The same / the gateway on a `pass` route, with no security", cpu["steady"], cpu["unsecured"], "us")
    for label, latency in (("p50", p50), ("p99", p99)):
        row(f"Latency through it, {label} / the same copy", latency["steady"], latency["copy"], "us")
        row(f"The same, with {ROTATIONS_HZ} rotations a second", latency["rotating"], latency["copy"], "us")
        row("Rotating, with 50 ms device keys / with fast ones", latency["slow"], latency["rotating"], "us")
