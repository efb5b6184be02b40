"""Nodes that run inside the soak's own process."""

import random
from collections import Counter
from contextlib import suppress
from itertools import count

from dbc.errors import SecocError
from secoc.runtime.live_node import Listener, LiveNode
from tests.support import quiet


def started(vehicle, node, deliver=quiet):
    run = LiveNode(vehicle, vehicle.role(node), Listener(deliver, quiet))
    run.loop.start()
    return run


def chatter(run, messages, period_s):
    """Sends payloads that never repeat, as far as their length allows."""
    serial = count(random.SystemRandom().getrandbits(60))

    def send():
        for each in messages:
            with suppress(SecocError):
                run.send(
                    each.bus,
                    each.id,
                    next(serial).to_bytes(8, "little").ljust(64, b"\0")[: each.length],
                    each.flags,
                )
        return True

    run.repeat(period_s, send)


def print_losses(*statuses):
    for status in statuses:
        losses = Counter(overflows=sum(bus["overflows"] for bus in status["buses"].values()))
        for row in (*status["buses"].values(), *status["messages"], *status.get("routes", ())):
            for column in ("dropped", "rejected", "not_sent"):
                losses.update(row.get(column, {}))
        if +losses:
            print(f"{status['node']} lost {dict(+losses)}")
