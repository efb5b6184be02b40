"""Long runs with real processes, on softcan: python -m tests.soak kills|rotations|endurance COUNT"""

import os
import random
import select
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import count
from pathlib import Path

from dbc.errors import SecocError
from dbc.load import load_vehicle
from gateway.control import Request, ask
from gateway.keyserver import KeyServer
from keymgmt.provision import provision
from keymgmt.store import SERVICE, KeyStore
from secoc.links import open_link
from secoc.pdu import Codec
from secoc.run import Listener, Run
from secoc_tools.demo import copy_truck
from tests.support import Process, cli, message, quiet, until, write_vehicle

CHECKPOINT_S = 0.1
KILL_TOML = """data_bitrate = 2_000_000
messages.Session = { algorithm = "gcm" }
messages.Static = { key = "k", data_id = 9, mac_bits = 64 }
"""


def started(vehicle, node, deliver=quiet):
    run = Run(vehicle, vehicle.role(node), Listener(deliver, quiet))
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


def kills(folder, number):
    """kill -9 a sender, a receiver or the service at random, while everything recorded is replayed."""
    top = f'key_service.node = "S"\nstores.checkpoint_ms = {1000 * CHECKPOINT_S}'
    vehicle = load_vehicle(
        write_vehicle(folder, KILL_TOML, message("Session", 1, 8) + message("Static", 2, 8), top)
    )
    provision(vehicle)
    journal = os.open(folder / "journal", os.O_CREAT | os.O_WRONLY | os.O_APPEND)

    def note(*words):
        os.write(journal, f"{time.monotonic()} {' '.join(map(str, words))}\n".encode())

    def sender():
        seal = Codec.seal

        def noting(self, key, payload, freshness):
            note("nonce", key.cmac(b"").hex(), freshness)
            return seal(self, key, payload, freshness)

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
        started(vehicle, "B", lambda bus, m, can_id, data, flags, status: note(m.name, data.hex()))

    running, recorded = {role: start(role) for role in (sender, receiver, service)}, []
    with closing(open_link(vehicle.buses["pt"])) as link:
        for _ in range(number):
            until_s = time.monotonic() + random.uniform(0.01, 0.6)
            while time.monotonic() < until_s:
                select.select([link], [], [], 0.005)
                recorded += [frame for frame in link.read() if frame[0] in (1, 2, 0x10)]
                if recorded and random.random() < 0.3:
                    link.write(*recorded[-1 - int(len(recorded) * random.random() ** 8)])
            role = random.choice(list(running))
            os.kill(running[role], signal.SIGKILL), os.waitpid(running[role], 0)
            note("killed", role.__name__)
            running[role] = start(role)
    for child in running.values():
        os.kill(child, signal.SIGKILL), os.waitpid(child, 0)
    for owner in ("A", "B", SERVICE):
        KeyStore.open(vehicle, owner).close()
    seen, first, ages, killed_at = Counter(), {}, [0.0], 0.0
    for when, kind, *rest in map(str.split, (folder / "journal").read_text().splitlines()):
        seen[kind] += 1
        killed_at = float(when) if rest == ["receiver"] else killed_at
        if kind != "killed" and (earlier := first.setdefault((kind, *rest), float(when))) != float(when):
            seen[f"{kind} twice"] += 1
            ages.append(killed_at - earlier)
            first[kind, *rest] = float(when)
    print(f"{dict(seen)}; the oldest static replay was first delivered {max(ages):.3f} s before a kill")
    return (
        not (seen["failed"] or seen["nonce twice"] or seen["Session twice"])
        and seen["Session"]
        and max(ages) < 3 * CHECKPOINT_S
    )


def rotations(folder, number):
    """Every ECU of the Hyundai DBC starts at once, and no frame may be lost through the rotations."""
    cli("plan", Path(os.environ["SECOC_CORPUS"], "dbc", "hyundai_2015_ccan.dbc"), "-o", folder)
    provision(vehicle := load_vehicle(folder / "vehicle.toml"))
    with ExitStack() as stack:
        server = stack.enter_context(closing(KeyServer(vehicle, quiet)))
        runs = [stack.enter_context(closing(started(vehicle, role.name))) for role in vehicle.session_roles]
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


def endurance(folder, seconds):
    """The gateway with its key service under traffic, junk, rotations and restarts."""
    provision(vehicle := load_vehicle(copy_truck(folder)))
    gateway = Process(("gateway", vehicle.path, "--metrics", "off"), folder / "gateway").expect("joined: ")
    tester = Process(
        ("dump", vehicle.path, "--node", "Tester", "--bus", "trailer"), folder / "tester"
    ).expect("Listening")

    def boot(name):
        run = started(vehicle, name)
        chatter(run, run.role.sends, 0.1)
        return run

    def usage():
        for process in (gateway, tester):
            status = Path(f"/proc/{process.popen.pid}/status").read_text()
            yield (
                int(status.partition("VmRSS:")[2].split()[0]),
                len(os.listdir(f"/proc/{process.popen.pid}/fd")),
            )

    runs = {name: boot(name) for name in ("Brake", "Radar", "Cruise", "Engine", "Lights", "Telematics")}
    bus, began, early, rounds = vehicle.buses["chassis"], time.monotonic(), None, 0
    try:
        while (elapsed := time.monotonic() - began) < seconds:
            ask(vehicle, SERVICE, Request("rotate"))
            runs[name := random.choice(list(runs))].close()
            runs[name] = boot(name)
            time.sleep(1)
            with closing(open_link(bus, ())) as link:
                for can_id in random.choices(list(dict(bus.security_ids())), k=500):
                    link.write(can_id, os.urandom(random.choice((8, 12))), 5)
            time.sleep(1)
            early, rounds = early or (list(usage()) if elapsed > seconds / 5 else None), rounds + 1
        late = list(usage())
    finally:
        gateway.kill(), tester.kill()
    print(
        f"{rounds} rotations and restarts; (kB, descriptors) of gateway and monitor: {early} -> {late}; {len(gateway.err.splitlines())} log lines"
    )
    return all(
        after[0] < before[0] + 1024 and after[1] <= before[1] + 1
        for before, after in zip(early, late, strict=True)
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"SECOC_RUNTIME_DIR": scratch, "SECOC_SOFTCAN": f"{scratch}/hub"}
        hub = Process(["bus"], Path(scratch, "bus")).expect("listening")
        try:
            sys.exit(
                not {"kills": kills, "rotations": rotations, "endurance": endurance}[sys.argv[1]](
                    Path(scratch), int(sys.argv[2])
                )
            )
        finally:
            hub.kill()
