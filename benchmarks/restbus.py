"""What `restbus` takes to run all of Ford's powertrain bus. It needs the corpus."""

import os
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from select import select

from benchmarks.common import running
from benchmarks.gateway import cpu_s
from dbc.config.load import load_vehicle
from secoc.links import open_link
from tests.suppliers.mixed import plan_ford
from tests.support import cli

SECONDS = 20


def restbus(folder):
    if "SECOC_CORPUS" not in os.environ:
        return print("`restbus` is left out, since SECOC_CORPUS is not set.")
    cli("provision", path := plan_ford(folder, Path(os.environ["SECOC_CORPUS"])))
    bus, times = load_vehicle(path).buses["pt"], defaultdict(list)
    with running(folder, "restbus", path, ready="Running") as process, closing(open_link(bus)) as link:
        cpu, began = cpu_s(process), time.monotonic()
        while time.monotonic() < began + SECONDS:
            select([link], [], [], 1)
            for can_id, _, _, stamp in link.read():
                times[can_id].append(stamp)
        share = (cpu_s(process) - cpu) / (time.monotonic() - began)
    cyclic = [each for each in bus.messages.values() if each.cycle_ms and each.cycle_ms < 1000 * SECONDS / 3]
    errors = [
        abs(1000 * (times[m.id][-1] - times[m.id][0]) / (len(times[m.id]) - 1) / m.cycle_ms - 1)
        for m in cyclic
    ]
    rate = sum(map(len, times.values())) / SECONDS
    print(
        f"| `restbus` on Ford's bus, {len(cyclic)} cyclic messages and {rate:,.0f} frames/s | "
        f"{share:.0%} of a core | The worst cycle time is off by {max(errors):.2%} | |"
    )
