"""Every ECU of the Hyundai DBC starts at once, and no frame may be lost through the rotations."""

import os
import threading
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from dbc.config.load import load_vehicle
from gateway.daemons.keyserver import KeyServer
from keymgmt.storage.provision import provision
from tests.soak.nodes import started
from tests.support import cli, quiet, until


def rotations(folder, number):
    cli("plan", Path(os.environ["SECOC_CORPUS"], "dbc", "hyundai_2015_ccan.dbc"), "-o", folder)
    provision(vehicle := load_vehicle(folder / "vehicle.toml"))
    with ExitStack() as stack:
        server = stack.enter_context(closing(KeyServer(vehicle, quiet)))
        runs = [stack.enter_context(closing(started(vehicle, role.name))) for role in vehicle.session_roles]
        runs[0].loop.call(runs[0].wake)  # nobody sends yet
        until(lambda: server.status().get("pending") == [] and all(run.station.ready for run in runs))
        stopping = threading.Event()

        def send_all(run):
            for each in run.role.sends:
                run.send(each.bus, each.id, bytes(each.length), 0)
            return not stopping.is_set()

        for run in runs:
            run.repeat(0.4, partial(send_all, run))
        for _ in range(number):
            server.rotate()
            until(lambda: not server.status()["rotating"])
        stopping.set()
        time.sleep(2)
        rows = [row for run in runs for row in run.loop.call(run.status).result()["messages"]]
        sent = {row["message"]: row["sent"] for row in rows if "sent" in row}
        due, verified = (
            sum(n(row) for row in rows if "verified" in row)
            for n in (lambda r: sent[r["message"]], lambda r: r["verified"])
        )
        print(
            f"{len(runs)} ECUs, generation {server.status()['generation']}: {sum(sent.values())} PDUs sent, {verified} of {due} deliveries"
        )
    return verified == due > 0
