"""A gateway between two buses, and figures that are taken in turns."""

import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from dbc.config.load import load_vehicle
from keymgmt.storage.provision import provision
from secoc.runtime.live_node import Listener, LiveNode
from tests.support import PATIENCE_S, Process, message

os.environ.setdefault("SECOC_DATA_PLANE", "native")  # or a missing extension would go unnoticed

SECOC = (sys.executable, "-m", "secoc_tools")
PEER = (sys.executable, "-m", "benchmarks.peers")
BUS = """[buses.{name}]
dbc = "{name}.dbc"
interface = "{interface}"
channel = "{channel}"
data_bitrate = 2_000_000
messages.Data = {{ mac_bits = 48, freshness_bits = 16 }}
"""


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"SECOC_RUNTIME_DIR": folder, "SECOC_SOFTCAN": f"{folder}/hub"}
        yield Path(folder)


@contextmanager
def running(folder, *arguments, ready, **options):
    process = Process(arguments, folder / f"process-{len(list(folder.iterdir()))}", **options)
    try:
        yield process.expect(ready)
    finally:
        process.kill()


def built_peers(folder):
    source = Path(__file__).with_name("peers.c")
    subprocess.run(["cc", "-O2", source, "-o", folder / "peers"], check=True)
    return folder / "peers"


def two_buses(folder, interface, channels, sync_period_ms=1000):
    (folder / "near.dbc").write_text(message("Data", 0x100, 8, "Source", "Gateway"))
    (folder / "far.dbc").write_text(message("Data", 0x100, 8, "Gateway", "Sink"))
    text = f'format = 3\nkey_service = {{ node = "Gateway", sync_period_ms = {sync_period_ms} }}\ngateway.node = "Gateway"\n'
    text += "".join(
        BUS.format(name=n, interface=interface, channel=c)
        for n, c in zip(("near", "far"), channels, strict=True)
    )
    (folder / "vehicle.toml").write_text(
        text + '[[routes]]\nfrom = "near"\nto = "far"\nmessages = ["Data"]\naction = "resign"\n'
    )
    provision(vehicle := load_vehicle(folder / "vehicle.toml"))
    return vehicle


@contextmanager
def source(vehicle):
    """A joined sender. Yields a function that gives the next secured frame without sending it."""
    with closing(
        LiveNode(vehicle, vehicle.role("Source"), Listener(lambda *_: None, lambda event: None))
    ) as run:
        run.attachments["near"].port.handlers.pop(0x100, None)
        run.loop.start()
        run.loop.call(run.wake).result()  # it sends nothing itself, and would fall asleep
        run.wait_until_ready(PATIENCE_S)
        (sender,) = run.station.senders.values()

        def frame(payload):
            ((key, freshness),) = sender.keying.keys
            return 0x100, b"".join(sender.codec.seal(key, payload, freshness.next())), 5

        yield frame


def in_turns(rounds, **measures):
    """Each measure once a round, so that a slow spell of the machine hits all alike."""
    samples = {name: [] for name in measures}
    for _ in range(rounds):
        for name, measure in measures.items():
            samples[name].append(measure())
    return samples


def figure(samples, unit):
    middle, least, most = (
        f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        for value in (statistics.median(samples), min(samples), max(samples))
    )
    return f"{middle} {unit} ({least} to {most})"


def row(work, ours, theirs, unit, *, inverse=False):
    ratio = statistics.median(ours) / statistics.median(theirs)
    verdict = f"{1 / ratio:.1f}x faster" if inverse else f"{ratio:.2f}x"
    print(f"| {work} | {figure(ours, unit)} | {figure(theirs, unit)} | {verdict} |", flush=True)
