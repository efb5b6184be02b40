"""Every ECU of the Hyundai DBC starts at once, and no frame may be lost through the rotations."""

import gc
import multiprocessing
import os
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from dbc.config.load import load_vehicle
from dbc.model import SERVICE
from gateway.daemons.control import Request, ask
from keymgmt.storage.provision import provision
from tests.soak.nodes import print_losses, started
from tests.support import PATIENCE_S, Process, cli, until

FORK = multiprocessing.get_context("fork")


class Ecus:
    """Each has a process. As threads, one would now and then wait longer for its turn than a trailer may."""

    def __init__(self, vehicle):
        self._vehicle = vehicle
        self._ready = FORK.Barrier(len(vehicle.session_roles))
        self._sending, self._stopping, self._statuses = FORK.Event(), FORK.Event(), FORK.Queue()
        gc.freeze()  # or each ECU's collections would walk and copy the planner's heap, for 0.4 s
        for role in vehicle.session_roles:
            FORK.Process(target=self._run, args=[role.name], daemon=True).start()
        assert self._sending.wait(PATIENCE_S)

    def stop(self):
        """Returns the status of each."""
        self._stopping.set()
        return [self._statuses.get(timeout=PATIENCE_S) for _ in self._vehicle.session_roles]

    def _run(self, name):
        def send_all():
            for each in run.role.sends:
                run.send(each.bus, each.id, bytes(each.length), 0)
            return not self._stopping.is_set()

        with closing(started(self._vehicle, name)) as run:
            run.loop.call(run.wake)  # nobody sends yet
            run.wait_until_ready(PATIENCE_S)
            self._ready.wait(PATIENCE_S)
            self._sending.set()
            run.repeat(0.4, send_all)
            self._stopping.wait()
            time.sleep(2)
            self._statuses.put(run.loop.call(run.status).result())


def rotations(folder, number):
    cli("plan", Path(os.environ["SECOC_CORPUS"], "dbc", "hyundai_2015_ccan.dbc"), "-o", folder)
    provision(vehicle := load_vehicle(folder / "vehicle.toml"))
    service = partial(ask, vehicle, SERVICE, Request("status"))
    with ExitStack() as stack:
        keyserver = Process(["keyserver", folder, "--metrics", "off"], folder / "keyserver")
        stack.callback(keyserver.expect("started").kill)
        ecus = Ecus(vehicle)
        until(lambda: service().get("pending") == [])
        for _ in range(number):
            ask(vehicle, SERVICE, Request("rotate"))
            until(lambda: not service()["rotating"])
        statuses = ecus.stop()
        generation = service()["generation"]
    print_losses(*statuses)
    rows = [row for status in statuses for row in status["messages"]]
    sent = {row["message"]: row["sent"] for row in rows if "sent" in row}
    received = [row for row in rows if "verified" in row]
    due = sum(sent[row["message"]] for row in received)
    verified = sum(row["verified"] for row in received)
    print(f"{len(statuses)} ECUs, generation {generation}: {sum(sent.values()):,} PDUs sent")
    print(f"{verified:,} of {due:,} deliveries")
    return verified == due > 0
