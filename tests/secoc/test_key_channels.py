from dbc.config.load import load_vehicle
from secoc.core.key_channels import KeyChannels
from secoc.core.port import Port
from secoc.core.timers import Timers
from tests.support import quiet, write_vehicle


def test_a_forged_flow_control_cannot_slow_a_key_message_below_200_frames_a_second(tmp_path):
    path = write_vehicle(tmp_path, "messages.Door = {}", top='key_service.node = "S"')
    bus, sent, timers = load_vehicle(path).buses["pt"], [], Timers(lambda: 0)
    port = Port(bus, lambda *frame: sent.append(frame), quiet)
    KeyChannels({"pt": port}, timers, "service", ["A"], quiet).send("A", 0, bytes(100))
    port.receive(bus.key_ids["A"][0], b"\x30\x00\x7f", 0, 0)  # asks for 127 ms between frames
    counts = [timers.run(now) or len(sent) for now in (0.004, 0.0051, 0.0102)]
    assert counts == [2, 3, 4]
