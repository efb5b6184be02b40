"""A program's own thread secures and verifies its frames, and the node's thread takes all that it cannot."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import can
import pytest

from secoc.core.pdu import Codec
from tests.garage import REQUEST
from tests.support import arrives, frame, offer, until


@pytest.fixture
def pair(garage):
    cruise, brake = garage.start("Cruise"), garage.start("Brake")
    assert arrives(cruise, brake, REQUEST)
    return cruise, brake


def numbered(number):
    return frame(0x100, number.to_bytes(4))


def test_most_frames_never_wake_the_nodes_thread(pair, monkeypatch):
    cruise, brake = pair
    threads = {"seal": [], "open": []}
    for name, noted in threads.items():
        work = getattr(Codec, name)
        monkeypatch.setattr(Codec, name, lambda *a, w=work, n=noted: n.append(threading.get_ident()) or w(*a))

    def waits_and_gets(number):
        (timer := threading.Timer(0.005, cruise.send, [numbered(number)])).start()
        assert brake.recv(5).data == number.to_bytes(4)
        return (threads["seal"][-1], threads["open"][-1]) == (timer.ident, threading.get_ident())

    assert sum(map(waits_and_gets, range(30))) > 3


def test_a_program_that_stops_reading_still_gets_its_keys_and_loses_nothing(garage, pair):
    cruise, brake = pair
    garage.start_service()
    garage.start("Radio")
    garage.settle()
    brake.recv(0.01)
    garage.run("rotate")
    for number in range(500):
        cruise.send(numbered(number))
    assert [int.from_bytes(brake.recv(5).data) for _ in range(500)] == list(range(500))


def test_threads_that_share_a_bus_get_each_frame_once(pair):
    cruise, brake = pair
    taken = []

    def read():
        with pytest.raises(can.CanOperationError, match="shut down"):
            taken.extend(int.from_bytes(each.data) for each in iter(brake.recv, None))

    def send(first):
        for number in range(first, first + 200):
            cruise.send(numbered(number))

    with ThreadPoolExecutor(6) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        try:
            list(pool.map(send, (0, 200, 400)))
            until(lambda: len(taken) >= 600)
        finally:
            brake.shutdown()
    assert [reader.result() for reader in readers] == [None] * 3
    assert sorted(taken) == list(range(600))


def test_ctrl_c_in_the_middle_of_a_frame_costs_only_that_frame(pair):
    cruise, brake = pair

    def interrupted(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    def send():
        monkeypatch.setattr(Codec, "seal", lambda *a: interrupted() if is_main() else seal(*a))
        try:
            cruise.send(numbered(1))
        except KeyboardInterrupt:
            return True

    seal = Codec.seal
    with pytest.MonkeyPatch.context() as monkeypatch:
        until(send)
    assert arrives(cruise, brake, numbered(2))


def test_a_signal_handler_may_use_the_bus_in_the_middle_of_a_send(pair):
    cruise, brake = pair
    seal, statuses = Codec.seal, []
    before = signal.signal(signal.SIGUSR1, lambda *_: statuses.append(cruise.status()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Codec, "seal", lambda *a: (is_main() and signal.raise_signal(signal.SIGUSR1)) or seal(*a)
        )
        until(lambda: offer(cruise, numbered(1)) or statuses)
    signal.signal(signal.SIGUSR1, before)
    assert arrives(cruise, brake, numbered(2))


def is_main():
    return threading.current_thread() is threading.main_thread()
