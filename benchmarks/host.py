"""Figures on this host: python -m benchmarks.host [NAME...]. Each row is work, ours, its peer, ratio."""

import gc
import select
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path

from Crypto.Cipher import AES
from Crypto.Hash import CMAC

from benchmarks.common import PEER, SECOC, in_turns, row, running, scratch
from benchmarks.gateway import gateway
from benchmarks.maps import maps
from benchmarks.programs import programs
from benchmarks.pump import pump
from benchmarks.restbus import restbus
from dbc.config.load import load_vehicle
from dbc.frames import segments
from dbc.message import KEY_BLOCK_FRAMES, blocks
from dbc.model import SERVICE
from keymgmt.enrolment import development_ca
from keymgmt.enrolment.exchange import Applicant, Registrar, tls_context
from keymgmt.hsm.backends import open_hsm
from secoc.core.pdu import Codec
from secoc.links import open_link
from secoc_tools.simulation.world import World
from tests.protocol.key_parts import vehicle_of
from tests.protocol.switchboard import Switchboard
from tests.support import cli, message, quiet, write_vehicle


def each_us(work, items):
    began = time.perf_counter()
    for item in items:
        work(*item)
    return 1e6 * (time.perf_counter() - began) / len(items)


def fleet(folder, nodes, messages):
    """Each node sends to the next three."""
    dbc = "".join(
        message(
            f"M{n}", 0x80000000 | 0x100000 + n, 8, f"N{n % nodes}", f"N{(n + 1 + n // nodes % 3) % nodes}"
        )
        for n in range(messages)
    )
    toml = "data_bitrate = 2_000_000\nsecured = true\nmac_bits = 48\nfreshness_bits = 16\n"
    folder.mkdir()
    return write_vehicle(folder, toml, dbc, 'key_service.node = "S"')


class Joined:
    """Real stations with session keys, cut loose from the simulator's bus, HSM and observer."""

    def __init__(self, path):
        gc.collect()
        gc.freeze()  # vehicles made earlier are not this one's garbage
        began = time.perf_counter()
        vehicle = load_vehicle(path)
        self.load_s, world, cpu_s = time.perf_counter() - began, World(vehicle), Counter()

        def timed(name, work, *arguments):
            began = time.perf_counter()
            result = work(*arguments)
            cpu_s[name] += time.perf_counter() - began
            return result

        for host in world.hosts:
            host.hardware.import_key = open_hsm("cryptography").import_key
            host.hardware.load = open_hsm("cryptography").load
            host._boot, host.run = partial(timed, host.name, host._boot), partial(timed, host.name, host.run)
        gc.disable()  # one ECU would pay for walking the heaps of all
        world.start()
        while not all(host.machine.ready for host in world.nodes.values()):
            world.schedule.run(0.01)
        gc.enable()
        self.service_ms, self.node_ms = 1e3 * cpu_s.pop(SERVICE), 1e3 * max(cpu_s.values())
        self.wire_s, self.frames = world.schedule.now, []
        world.schedule.run(0.2)
        self.sends, self.ports, self.verifiers = [], {}, []
        for host in world.nodes.values():
            port = host.machine.ports["pt"]
            port.transmit = lambda *frame: self.frames.append(frame)
            self.sends.append([(sender.send, secured.id) for secured, sender in host.machine.senders.items()])
            for secured, sender in host.machine.senders.items():
                sender.codec = Codec(secured.layout)
            for secured, receiver in host.machine.receivers.items():
                receiver.deliver, receiver.verifier._report = (
                    lambda message, payload, can_id, data, flags, now: None,
                    quiet,
                )
                self.ports[secured.id] = port
                self.verifiers.append(receiver.verifier)

    def protect(self, repeats=10_000, by_ecu=False):
        """`by_ecu` lets one ECU after another have the CPU and its cache, as in a vehicle."""
        self.frames.clear()
        turns = self.sends if by_ecu else [list(chain(*self.sends))]
        sends = [send for turn in turns for send in turn * repeats]
        return each_us(lambda send, can_id: send(can_id, b"12345678", 0, 0), sends)

    def verify(self, forged=False, by_ecu=False):
        frames = [(self.ports[i], i, data[:-1] + bytes([data[-1] ^ forged])) for i, data, _ in self.frames]
        if by_ecu:
            frames.sort(key=lambda frame: id(frame[0]))
        before = sum(verifier.verified for verifier in self.verifiers)
        took = each_us(lambda port, can_id, data: port.receive(can_id, data, 5, 0), frames)
        assert sum(verifier.verified for verifier in self.verifiers) - before == len(frames) * (not forged)
        return took

    def both(self, by_ecu):
        return self.protect(25, by_ecu) + self.verify(by_ecu=by_ecu)


def pdus(folder):
    one = Joined(fleet(folder / "one", 2, 1))
    peer = partial(each_us, lambda: CMAC.new(bytes(16), bytes(18), ciphermod=AES).digest(), [()] * 1000)
    got = in_turns(9, protect=one.protect, forged=partial(one.verify, True), verify=one.verify, peer=peer)
    row("Protect an 8-byte PDU / one PyCryptodome CMAC", got["protect"], got["peer"], "us", inverse=True)
    row("Verify it / the same", got["verify"], got["peer"], "us", inverse=True)
    row("Reject a forged frame / verify a good one", got["forged"], got["verify"], "us")


def scale(folder):
    paths = fleet(folder / "large", 100, 2000), fleet(folder / "small", 10, 200)
    large, small = zip(*([Joined(path) for path in paths] for _ in range(5)), strict=True)
    for label, by_ecu in (
        ("Protect and verify at each ECU, 100 ECUs and 2,000 messages / 10 and 200", True),
        ("The same, with one core going round all the messages", False),
    ):
        got = in_turns(15, large=partial(large[0].both, by_ecu), small=partial(small[0].both, by_ecu))
        row(label, got["large"], got["small"], "us")
    for label, name, unit in (
        ("Loading", "load_s", "s"),
        ("Joining, in simulated time on CAN FD", "wire_s", "s"),
        ("Joining, in CPU of the key service", "service_ms", "ms"),
        ("Starting and joining, in CPU of the busiest ECU", "node_ms", "ms"),
    ):
        row(f"{label}, the same", *([getattr(each, name) for each in side] for side in (large, small)), unit)


def whole_process(*command):
    """Seconds, and peak memory in MB."""
    began = time.perf_counter()
    probe = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL); print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    peak = subprocess.run(
        [sys.executable, "-S", "-c", probe, *map(str, command)], check=True, capture_output=True
    ).stdout
    return time.perf_counter() - began, int(peak) / 1024


def logs(folder):
    cli("provision", path := fleet(folder / "log", 10, 50))
    for frames in (300_000, 3_000_000):
        with (folder / "plain.log").open("w") as plain:
            plain.writelines(
                f"({1 + n / 4000:.6f}) can0 {0x100000 + n % 50:08X}#{n:016X}\n" for n in range(frames)
            )
        cli("protect", path, folder / "plain.log", "-o", folder / f"{frames}.log")
    memory_mb = []
    for frames, rounds in ((300_000, 3), (3_000_000, 1)):
        log = folder / f"{frames}.log"
        got = in_turns(
            rounds,
            ours=partial(whole_process, *SECOC, "verify", path, log),
            peer=partial(whole_process, *PEER, "log_reader", log),
        )
        seconds = ([took for took, _ in samples] for samples in got.values())
        label = f"`secoc verify`, {frames:,} frames / `can.LogReader` and PyCryptodome"
        row(label, *seconds, "s", inverse=True)
        memory_mb.append([peak for _, peak in got["ours"]])
    row("Its memory, 3,000,000 frames / 300,000", *reversed(memory_mb), "MB")


def vector_logs(folder):
    cli("provision", path := fleet(folder / "log", 10, 50))
    with (folder / "plain.log").open("w") as plain:
        plain.writelines(
            f"({1 + n / 4000:.6f}) can0 {0x100000 + n % 50:08X}#{n:016X}\n" for n in range(300_000)
        )
    for suffix in ("blf", "asc"):
        cli("protect", path, folder / "plain.log", "-o", log := folder / f"secured.{suffix}")
        got = in_turns(
            5,
            ours=partial(whole_process, *SECOC, "verify", path, log),
            peer=partial(whole_process, *PEER, "only_read", log),
        )
        seconds = ([took for took, _ in samples] for samples in got.values())
        row(
            f"`secoc verify` of 300,000 frames in {suffix.upper()} / python-can only reading it",
            *seconds,
            "s",
        )


def planning(folder):
    """The next version has one more message."""

    def continued(messages):
        home = folder / str(messages)
        if not home.exists():
            cli(
                "plan",
                fleet(home, 20, messages).with_name("pt.dbc"),
                "--fd",
                "--bitrate",
                1_000_000,
                "-o",
                home / "first",
            )
            fleet(home / "next", 20, messages + 1)
        return whole_process(
            *SECOC, "plan", home / "next" / "pt.dbc", "--from", home / "first", "-o", home / "second"
        )[0]

    got = in_turns(3, large=partial(continued, 5000), small=partial(continued, 500))
    row("`plan --from`, 5,000 messages / 500", got["large"], got["small"], "s")


def start_up(folder):
    cli("demo", "--copy-to", folder / "truck")
    cli("provision", folder / "truck")
    bus, resident = load_vehicle(folder / "truck" / "vehicle.toml").buses["chassis"], []
    plain = "import sys; sys.modules['asammdf'] = None; import can, cantools"  # as without the extra `mf4`
    program = f"{plain}; can.Bus(interface='secoc', vehicle='{folder}/truck/vehicle.toml', node='Brake')"

    def node():
        with closing(open_link(bus)) as link:
            began, child = time.perf_counter(), subprocess.Popen([sys.executable, "-c", program])
            select.select([link], [], [])
            took = time.perf_counter() - began
            resident.append(
                int(Path(f"/proc/{child.pid}/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024
            )
            child.kill()
            child.wait()
        return took

    def peer():
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", plain], check=True)
        return time.perf_counter() - began

    got = in_turns(9, ours=node, peer=peer)
    row(
        f"A node's start, up to its join request, at {max(resident):.0f} MB / importing can and cantools",
        got["ours"],
        got["peer"],
        "s",
    )


def joins(folder):
    development_ca.make_certificates(folder, "S", ["A"])
    server, client = (
        tls_context(folder / "ca.pem", folder / f"{n}.pem", folder / f"{n}.key", service=n == "service")
        for n in ("service", "node-A")
    )
    net, sizes = Switchboard(vehicle_of(), ""), {}

    def enrol():
        began, registrar = time.process_time(), Registrar(lambda: server, lambda *_: None, print)
        registrar.open("A", 1)
        applicant, sizes["enrolment"] = Applicant(client, "S", lambda *_: None), []
        sent = applicant.start()
        while sent:
            answer = registrar.receive("A", sent, 0)
            sizes["enrolment"] += [len(sent), len(answer)]
            sent = applicant.receive(answer)
        return 1e3 * (time.process_time() - began)

    def join():
        net.agents.clear()
        net.start_service()
        net.run(0).sizes.clear()
        began = time.process_time()
        net.start("A")
        sizes["join"] = list(net.sizes)
        return 1e3 * (time.process_time() - began)

    got = in_turns(21, enrolment=enrol, join=join)
    row("CPU of an enrolment / of a join, both sides", got["enrolment"], got["join"], "ms")
    for label, cost in (
        ("Bytes", lambda n: n),
        *(
            (
                f"{name} frames",
                lambda n, fd=fd: len(segments(n, fd)) + blocks(len(segments(n, fd)), KEY_BLOCK_FRAMES),
            )
            for name, fd in (("Classic", False), ("FD", True))
        ),
    ):
        print(
            f"| {label}, the same | {sum(map(cost, sizes['enrolment']))} | {sum(map(cost, sizes['join']))} | |"
        )


if __name__ == "__main__":
    benchmarks = {
        each.__name__: each
        for each in (
            programs,
            pdus,
            gateway,
            maps,
            pump,
            restbus,
            logs,
            vector_logs,
            planning,
            scale,
            start_up,
            joins,
        )
    }
    for name in sys.argv[1:] or benchmarks:
        with scratch() as scratch_folder, running(scratch_folder, "bus", ready="listening"):
            benchmarks[name](scratch_folder)
