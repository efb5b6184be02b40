"""What a frame costs the pump as its table grows. The pump has no thread here, and only its turns are timed."""

import time
from contextlib import closing
from functools import partial

from benchmarks.common import in_turns, row
from dbc.config.load import load_vehicle
from secoc.links.link import READ_BATCH
from tests.ecu import Ecu
from tests.gateway.planes import NativeGateway
from tests.support import message

FRAMES = 320 * READ_BATCH
BUS = """[buses.{name}]
dbc = "{name}.dbc"
data_bitrate = 2_000_000
secured = true
mac_bits = 48
freshness_bits = 16
"""


def routed(folder, messages):
    folder.mkdir()
    text = 'format = 3\nkey_service.node = "S"\ngateway.node = "G"\n'
    for name, sender, receiver in (("a", "Source", "G"), ("b", "G", "Sink")):
        dbc = (message(f"M{n}", 0x80100000 + n, 8, sender, receiver) for n in range(messages))
        (folder / f"{name}.dbc").write_text("".join(dbc))
        text += BUS.format(name=name)
    names = ", ".join(f'"M{n}"' for n in range(messages))
    text += f'[[routes]]\nfrom = "a"\nto = "b"\naction = "resign"\nmessages = [{names}]\n'
    (folder / "vehicle.toml").write_text(text)
    return load_vehicle(folder)


def each_frame_us(gateway, source):
    """The frames go round all the messages, and are secured before the first is timed."""
    senders, took = list(source.station.senders.values()), 0
    for number in range(FRAMES):
        sender = senders[number % len(senders)]
        sender.send(sender.message.id, b"12345678", sender.message.flags, 0)
    frames = source.take()
    for first in range(0, FRAMES, READ_BATCH):
        gateway.write(*frames[first : first + READ_BATCH])
        began = time.perf_counter()
        gateway.plane.pump.step(0)
        took += time.perf_counter() - began
        assert len(gateway.sockets["b"].recv(1 << 16)) == 72 * READ_BATCH, "frames were lost"
    return 1e6 * took / FRAMES


def pump(folder):
    large, small = (routed(folder / str(messages), messages) for messages in (2000, 200))
    with closing(NativeGateway(large)) as of_large, closing(NativeGateway(small)) as of_small:
        got = in_turns(
            15,
            large=partial(each_frame_us, of_large, Ecu(large, "Source")),
            small=partial(each_frame_us, of_small, Ecu(small, "Source")),
        )
    row("`resign` in the pump, a frame, 2,000 messages / 200", got["large"], got["small"], "us")
