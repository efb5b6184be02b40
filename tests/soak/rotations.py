"""Every ECU of the Hyundai DBC starts at once, and no frame may be lost through the rotations."""

import gc
import os
import threading
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from dbc.config.load import load_vehicle
from dbc.model import SERVICE
from gateway.daemons.control import Request, ask
from keymgmt.storage.provision import provision
from tests.soak.nodes import print_losses, started
from tests.support import Process, cli, until


def rotations(folder, number):
    cli("plan", Path(os.environ["SECOC_CORPUS"], "dbc", "hyundai_2015_ccan.dbc"), "-o", folder)
    provision(vehicle := load_vehicle(folder / "vehicle.toml"))
    service = partial(ask, vehicle, SERVICE, Request("status"))
    with ExitStack() as stack:
        keyserver = Process(["keyserver", folder, "--metrics", "off"], folder / "keyserver")
        stack.callback(keyserver.expect("started").kill)
        runs = [stack.enter_context(closing(started(vehicle, role.name))) for role in vehicle.session_roles]
        runs[0].loop.call(runs[0].wake)  # nobody sends yet
        until(lambda: service().get("pending") == [] and all(run.station.ready for run in runs))
        gc.freeze()  # the ECUs share one heap here, and a full collection would stop all of them at once
        stopping = threading.Event()

        def send_all(run):
            for each in run.role.sends:
                run.send(each.bus, each.id, bytes(each.length), 0)
            return not stopping.is_set()

        for run in runs:
            run.repeat(0.4, partial(send_all, run))
        for _ in range(number):
            ask(vehicle, SERVICE, Request("rotate"))
            until(lambda: not service()["rotating"])
        stopping.set()
        time.sleep(2)
        statuses = [run.loop.call(run.status).result() for run in runs]
        print_losses(*statuses)
        rows = [row for status in statuses for row in status["messages"]]
        sent = {row["message"]: row["sent"] for row in rows if "sent" in row}
        due, verified = (
            sum(n(row) for row in rows if "verified" in row)
            for n in (lambda r: sent[r["message"]], lambda r: r["verified"])
        )
        print(
            f"{len(runs)} ECUs, generation {service()['generation']}: {sum(sent.values())} PDUs sent, {verified} of {due} deliveries"
        )
    return verified == due > 0
