"""kill -9 a sender, a receiver or the service at random, while everything recorded is replayed."""

import os
import random
import select
import signal
import time
from collections import Counter
from contextlib import closing

from dbc.config.load import load_vehicle
from dbc.model import SERVICE
from gateway.daemons.keyserver import KeyServer
from keymgmt.storage.folder import open_store
from keymgmt.storage.provision import provision
from secoc.core.pdu import Codec
from secoc.links import open_link
from tests.soak.nodes import chatter, started
from tests.support import message, quiet, write_vehicle

CHECKPOINT_S = 0.1
KILL_TOML = """data_bitrate = 2_000_000
timekeepers = ["A"]
messages.Stored = {}
messages.Session = { algorithm = "gcm" }
messages.Static = { key = "k", data_id = 9, mac_bits = 64 }
"""


def kills(folder, number):
    top = f'key_service.node = "S"\nstores.checkpoint_ms = {1000 * CHECKPOINT_S}'
    dbc = message("Session", 1, 8) + message("Static", 2, 8) + message("Stored", 3, 8)
    vehicle = load_vehicle(write_vehicle(folder, KILL_TOML, dbc, top))
    replayed_ids = {1, 2, 3, *vehicle.buses["pt"].time_ids.values()}
    provision(vehicle)
    journal = os.open(folder / "journal", os.O_CREAT | os.O_WRONLY | os.O_APPEND)

    def note(*words):
        os.write(journal, f"{' '.join(map(str, words))}\n".encode())

    def sender():
        seal = Codec.seal

        def noting(self, key, payload, freshness, can_id):
            note("nonce", key.cmac(b"").hex(), freshness)
            return seal(self, key, payload, freshness, can_id)

        Codec.seal = noting
        run = started(vehicle, "A")
        chatter(run, run.role.sends, 0.002)

    def service():
        server = KeyServer(vehicle, quiet)
        while True:  # so that kills also land in writes of its store
            time.sleep(0.05)
            server.loop.call(lambda: server._store.set_static("spare", os.urandom(16))).result()

    def start(role):
        if child := os.fork():
            return child
        try:
            role()
            time.sleep(3600)
        except BaseException as error:
            note("failed", repr(error))
        os._exit(1)

    def receiver():
        started(vehicle, "B", lambda bus, message, can_id, data, *_: note(message.name, data.hex()))

    running, recorded = {role: start(role) for role in (sender, receiver, service)}, []
    with closing(open_link(vehicle.buses["pt"])) as link:
        for _ in range(number):
            until_s = time.monotonic() + random.uniform(0.01, 0.6)
            while time.monotonic() < until_s:
                select.select([link], [], [], 0.005)
                recorded += [frame[:3] for frame in link.read() if frame[0] in replayed_ids]
                if recorded and random.random() < 0.3:
                    link.write(*recorded[-1 - int(len(recorded) * random.random() ** 8)])
            role = random.choice(list(running))
            os.kill(running[role], signal.SIGKILL)
            os.waitpid(running[role], 0)
            note("killed", role.__name__)
            running[role] = start(role)
    for child in running.values():
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    for owner in ("A", "B", SERVICE):
        open_store(vehicle, owner).close()
    notes = [line.split() for line in (folder / "journal").read_text().splitlines()]
    seen = Counter(kind for kind, *_ in notes)
    twice = [each for each, count in Counter(map(tuple, notes)).items() if count > 1 and each[0] != "killed"]
    print(f"{dict(seen)}; {len(twice)} nonces or payloads came twice")
    return not (seen["failed"] or twice) and all(seen[name] for name in ("Session", "Static", "Stored"))
