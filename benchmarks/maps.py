"""200 mapped signals at 10 ms, beside 4,000 routed frames a second, through the real gateway on softcan."""

import select
import shutil
import statistics
import time
from contextlib import closing
from functools import partial
from itertools import pairwise

from benchmarks.common import in_turns, row, running, two_buses
from benchmarks.gateway import RATE, cpu_s
from dbc.config.load import load_vehicle
from gateway.daemons.control import Request, ask
from keymgmt.storage.provision import provision
from secoc.core.port import ignore
from secoc.links import open_link
from secoc.runtime.live_node import Listener, LiveNode
from tests.support import PATIENCE_S

MESSAGES, SIGNALS, SECONDS, CYCLE_S = 25, 8, 3, 0.01


def mapped_vehicle(folder):
    path = two_buses(folder, "softcan", ("near", "far")).path
    text = path.read_text().replace("messages.Data", "secured = true\nmessages.Data")
    for bus, ends, layout in (
        ("near", ("Source", "Gateway"), "{}|8@1+ (0.5,0)"),
        ("far", ("Gateway", "Sink"), "{}|8@0+ (1,-10)"),
    ):
        with (folder / f"{bus}.dbc").open("a") as dbc:
            for m in range(MESSAGES):
                dbc.write(f"BO_ {0x200 + m} M{m}: 8 {ends[0]}\n")
                starts = (8 * n + 7 * (bus == "far") for n in range(SIGNALS))
                dbc.writelines(
                    f' SG_ S{n} : {layout.format(at)} [0|0] "" {ends[1]}\n' for n, at in enumerate(starts)
                )
            dbc.writelines(f'BA_ "GenMsgCycleTime" BO_ {0x200 + m} 10;\n' for m in range(MESSAGES))
    path.write_text(text)
    for m in range(MESSAGES):
        text += f'[[routes]]\nfrom = "near"\nto = "far"\naction = "map"\nmessage = "M{m}"\n'
        text += "".join(f'signals.S{n} = "M{(m + n) % MESSAGES}.S{n}"\n' for n in range(SIGNALS))
    path.with_name("mapped.toml").write_text(text)
    shutil.rmtree(folder / "keys")
    provision(vehicle := load_vehicle(path.with_name("mapped.toml")))
    return vehicle


def driven(vehicle, mapping):
    """The gateway's share of a core in percent, and the p99 of how far one message's period is off, in us."""
    folder = vehicle.path.parent
    source = LiveNode(vehicle, vehicle.role("Source"), Listener(lambda *_: None, lambda event: None))
    with (
        running(folder, "gateway", vehicle.path, "--metrics", "off", ready="joined: ") as gateway,
        closing(source),
        closing(open_link(vehicle.buses["near"], ())) as near,
        closing(open_link(vehicle.buses["far"], [0x200])) as far,
    ):
        for can_id in (
            0x100,
            *range(0x200, 0x200 + MESSAGES),
        ):  # or it would take these frames for an impostor's
            source.attachments["near"].port.handlers[can_id] = ignore
        source.start()
        source.loop.call(source.wake).result()
        source.wait_until_ready(PATIENCE_S)
        routed, *mapped = sorted(source.station.senders.values(), key=lambda sender: sender.message.id)
        cpu, began, times = cpu_s(gateway), time.monotonic(), []
        for number in range(RATE * SECONDS):
            time.sleep(max(0, began + number / RATE - time.monotonic()))
            turn = number % round(RATE * CYCLE_S)
            for sender in (routed, *mapped[turn : turn + mapping]):
                ((key, freshness),) = sender.keying.keys
                near.write(
                    sender.message.id,
                    b"".join(sender.codec.seal(key, bytes([number % 250] * 8), freshness.next())).ljust(
                        sender.message.frames()[0][1], b"\0"
                    ),
                    5,
                )
        share = 100 * (cpu_s(gateway) - cpu) / (time.monotonic() - began)
        while select.select([far], [], [], 0)[0] and len(times) < SECONDS / CYCLE_S - 5:
            times += [frame[3] for frame in far.read()]
        time.sleep(0.02)
        status = ask(vehicle, "Gateway", Request("status"))
    counts = {row["message"]: row["verified"] for row in status["messages"] if "verified" in row}
    assert (counts.pop("Data"), set(counts.values())) == (RATE * SECONDS, {mapping * SECONDS / CYCLE_S}), (
        "frames were lost"
    )
    assert all(route["forwarded"] >= mapping * (SECONDS / CYCLE_S - 2) for route in status["routes"])
    errors = [1e6 * abs(b - a - CYCLE_S) for a, b in pairwise(times)]
    return share, statistics.quantiles(errors, n=100)[98] if mapping else 0


def bare_timer():
    """The same for a Python loop that only sleeps until each slot."""
    began, times = time.monotonic(), []
    for number in range(round(SECONDS / CYCLE_S)):
        select.select([], [], [], max(0, began + number * CYCLE_S - time.monotonic()))
        times.append(time.monotonic())
    return statistics.quantiles([1e6 * abs(b - a - CYCLE_S) for a, b in pairwise(times)], n=100)[98]


def maps(folder):
    vehicle = mapped_vehicle(folder)
    got = in_turns(
        3, mapped=partial(driven, vehicle, True), routed=partial(driven, vehicle, False), timer=bare_timer
    )
    shares = ([share for share, _ in got[name]] for name in ("mapped", "routed"))
    row(
        "Gateway CPU with 200 mapped signals at 10 ms and 4,000 routed frames/s / the frames alone",
        *shares,
        "%",
    )
    row(
        "Jitter of a mapped message, p99 / an idle Python timer",
        [jitter for _, jitter in got["mapped"]],
        got["timer"],
        "us",
    )
