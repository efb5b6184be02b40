"""kill -9 the truck's gateway, which hosts the key service, while most ECUs are off."""

import time
from contextlib import closing
from statistics import median

from dbc.config.load import load_vehicle
from keymgmt.storage.provision import provision
from secoc_tools.demo import copy_truck
from tests.soak.nodes import chatter, started
from tests.support import QUIET, Process, until

LIMIT_S = 0.2


def gateway_restarts(folder, number):
    """Times from the daemon's first frame on any bus to the first routed frame that verifies."""
    provision(vehicle := load_vehicle(copy_truck(folder)))
    routed, first_frames, pauses = [], [], []

    def at_doors(bus, message, can_id, data, flags, status, arrived):
        if status == "verified" and message.name == "VehicleSpeed":
            routed.append(time.monotonic())

    with (
        closing(started(vehicle, "Steering")) as steering,
        closing(started(vehicle, "Brake")) as brake,
        closing(started(vehicle, "Doors", at_doors)),
    ):
        chassis = vehicle.buses["chassis"]
        port = steering.station.ports["chassis"]
        ids = [chassis.time_ids["chassis", speaker] for speaker in ("Gateway", "@service")]
        taps = dict.fromkeys(ids, lambda *frame: first_frames.append(time.monotonic()))
        steering.loop.call(lambda: port.tap(taps, port.fallback, None)).result()
        chatter(brake, [chassis.messages["VehicleSpeed"]], 0.02)
        for _ in range(number):
            routed.clear()
            first_frames.clear()
            began = time.monotonic()
            gateway = Process(["gateway", vehicle.path, *QUIET], folder / "gateway")
            try:
                until(lambda: routed)
                pauses.append((first_frames[0] - began, routed[0] - first_frames[0]))
                time.sleep(0.5)
            finally:
                gateway.kill()
            time.sleep(0.05)
    own, more = zip(*pauses, strict=True)
    print(
        f"own start-up: median {median(own):.3f} s; then median {median(more):.3f} s, worst {max(more):.3f} s"
    )
    return max(more) < LIMIT_S
