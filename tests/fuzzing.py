"""Every parser of ours, as a function of bytes that must never raise.

With no argument it lists the targets. `python -m tests.fuzzing TARGET [libFuzzer options]` runs atheris on one.
"""

import json
import socket
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

if __name__ == "__main__" and sys.argv[1:]:
    import atheris

    atheris.instrument_imports(include=["dbc", "keymgmt", "secoc", "gateway"]).__enter__()


from dbc.algorithms import Algorithm
from dbc.config.document import Source
from dbc.config.load import build_vehicle, load_vehicle
from dbc.errors import InputError
from dbc.formats.reader import parse_dbc
from dbc.frames import FD_FLAGS, frame_text, padded, parse_frame
from gateway.daemons.control import answer
from gateway.daemons.examiner import Authority
from gateway.routing.login import Claim
from gateway.routing.passage import Refusal
from keymgmt.hsm import Use
from keymgmt.session import messages
from keymgmt.session.peers import Page
from secoc.links.hub import HUB_FRAME, Hub
from secoc_tools.recording.format_1 import messages as old_messages
from secoc_tools.recording.format_1.keys import Group, GroupKeys
from secoc_tools.simulation.world import World
from tests.gateway.diagnosed import TODAY, Workshop, certificate, write_diagnosed
from tests.gateway.hostile import is_open
from tests.gateway.planes import Gateway
from tests.protocol.bench import Bench
from tests.rig import key
from tests.support import MIXED


@cache
def folder():
    folder.kept = tempfile.TemporaryDirectory()
    return Path(folder.kept.name)


def pieces(data):
    while data:
        yield data[0], data[2 : 2 + int.from_bytes(data[1:2])]
        data = data[2 + int.from_bytes(data[1:2]) :]


def dbc(data):
    with suppress(InputError):
        for message in parse_dbc(Path("x.dbc"), data.decode(errors="replace")).messages.values():
            message.decode(bytes(8))


def vehicle_toml(data):
    source = Source(MIXED, data.decode(errors="replace"))
    with suppress(InputError):
        document = source.parse()
        if document is None or all(bus.dbc in ("front.dbc", "rear.dbc") for bus in document.buses.values()):
            build_vehicle(source, document)


def frame(data):
    try:
        parsed = parse_frame(data.decode(errors="replace"))
    except ValueError:
        return
    assert parse_frame(frame_text(*parsed)) == parsed


@cache
def joined_world(path):
    world = World(load_vehicle(path))
    world.start()
    world.schedule.run(0.5)
    return world


def bus_frames(data):
    """Secured PDUs, syncs and ISO-TP, at every node and the service."""
    world = joined_world(MIXED)
    ids = [(name, can_id) for name, bus in world.vehicle.buses.items() for can_id in bus.security_ids]
    for which, body in pieces(data):
        bus, can_id = ids[which % len(ids)]
        body = body[:64].ljust(padded(len(body[:64])), b"\0") if world.vehicle.buses[bus].fd else body[:8]
        for controller in world.wires[bus].controllers:
            controller.hear(controller, (can_id, body, FD_FLAGS * (len(body) > 8)), False)
    world.schedule.run(0.01)
    assert not world.observer.violations


def key_messages(data):
    """Pages and replies behind a valid MAC, and with the number that is due."""
    bench = Bench(folder(), "SA")
    agent, service = bench["A"].machine.membership.agent, bench["S"].machine.service
    for which, body in pieces(data):
        session = service.peers["A"].session
        if session and which & 0x80:
            service.peers["A"].start_page(Page(which & 7, body, 1, lambda reply: None), 0)
            bench["S"].command(lambda station: station.rotate())
        elif session:
            session.inventory = None
            bench["S"].command(lambda station: station.rotate())
            bench.wait(0)
            reply = messages.seal(
                session.key, messages.Kind.REPLY, messages.REPLY.pack(session.pages, 0) + body
            )
            service.receive("A", 0, reply, 0)
        agent.receive(0, body, 0)
        service.receive("A", 0, body, 0)
        bench.wait(0.05)
        bench.send()


def old_key_messages(data):
    """The states and syncs in a recording of format 1, as if their tags were right."""
    keys, groups = GroupKeys(lambda: None), [Group("A", ("B",), Algorithm.CMAC)]
    for which, body in pieces(data):
        if state := old_messages.unpack_state(body, len(groups)):
            wrapped = key(use=Use.WRAP).wrap(key())
            entries = [entry._replace(wrapped=wrapped) for entry in state.entries]
            keys.take(bytes([which]), state._replace(entries=entries), groups, key(use=Use.WRAP))
        keys.follow(body[:8])


@cache
def diagnosed():
    return write_diagnosed(folder(), obd="data_bitrate = 2_000_000")


def diagnostics(data):
    """The first byte of each piece says where it goes. With nobody logged in, only reading may arrive."""
    shop = Workshop(diagnosed(), Gateway)
    for where, piece in pieces(data):
        if where % 4 == 3:
            shop.say(piece or b"\0")
        else:
            shop.raw(
                piece[:64].ljust(padded(len(piece[:64])), b"\0"), can_id=(0x7E0, 0x7DF, 0x710)[where % 4]
            )
    assert all(map(is_open, shop.brake.got))
    assert all(is_open(data[1 : 1 + data[0]]) for can_id, data, _ in shop.on_chassis if can_id == 0x7DF)


@cache
def authority():
    return Authority(load_vehicle(diagnosed()))


def tester_certificate(data):
    assert isinstance(authority().verdict(Claim(data, b"challenge", data[:70]), TODAY), Refusal)


def control(data):
    assert json.loads(answer(data, lambda request: request.command)).keys() & {"result", "error"}


@cache
def the_hub():
    return Hub(folder() / "hub")


def hub(data):
    hub, pairs = the_hub(), [socket.socketpair() for _ in range(2)]
    listener, talker = (hub.adopt(inner) for inner, _ in pairs)
    hub.take(listener, b'{"channel": "x"}\n')
    for chunk in (data[:30], data[30:], b""):
        if talker.socket.fileno() >= 0:
            hub.take(talker, chunk)
    hub.take(listener, b"")
    with pairs[0][1] as heard, pairs[1][1]:
        assert len(heard.recv(1 << 20)) % HUB_FRAME.size == 1


SEEDS = {
    dbc: (
        MIXED.with_name("front.dbc").read_text()[:200]
        + 'CM_ BO_ 128 "x";\nVAL_ 128 Value 0 "a";\nBA_ "SC_Message" BO_ 128 1;\nSG_MUL_VAL_ 128 Value Value 1-2;'
    ).encode(),
    vehicle_toml: MIXED.read_bytes(),
    frame: b"12345678##1AABB",
    bus_frames: b"\4\x08\x10\x20abcdef\0\x08abcdefgh\x1a\x08\x10\x20abcdef\x1a\x08\x30bcdefgh",
    old_key_messages: b"\1\x30" + bytes(17) + b"\xff\xff\0\0\0\1" + bytes(25),
    key_messages: b"\x84\x0c\0\0\0\0\0\1\1\0\0\0\7\0\1\x12" + bytes(18),
    diagnostics: b"\0\x08\x10\x09\x22abcde\0\x08\x10\x09\x2eabcde\0\x04\x21abc\1\3\2\1\0\3\x08\x29\1\0\0\1x\0\0",
    tester_certificate: certificate("workshop"),
    control: b'{"command": "admit", "node": "A", "seconds": 1}',
    hub: b'{"channel": "x", "only": [1]}\n' + HUB_FRAME.pack(1, 8, 0, b""),
}

if __name__ == "__main__":
    targets = {target.__name__: target for target in SEEDS}
    if not sys.argv[1:]:
        sys.exit(print(*targets))
    (folder() / "corpus").mkdir()
    (folder() / "corpus" / "seed").write_bytes(SEEDS[targets[sys.argv[1]]])
    atheris.Setup([sys.argv[0], str(folder() / "corpus"), "-timeout=10", *sys.argv[2:]], targets[sys.argv[1]])
    atheris.Fuzz()
