import os
import threading
import time
from random import Random

import pytest

from dbc.config.load import load_vehicle
from dbc.errors import SecocError
from gateway.daemons.keyserver import KeyServer
from keymgmt import EntropySource
from keymgmt.entropy.pool import KeyPool
from keymgmt.entropy.sources import KERNEL, Conditioner, HealthTests, proportion_cutoff
from keymgmt.hsm.backends import open_hsm
from tests.support import cli, until


class Source(EntropySource):
    def __init__(self, make=os.urandom, seconds=0):
        self.make, self.seconds, self.flowing, self.given = make, seconds, threading.Event(), 0
        self.flowing.set()

    def read(self, count):
        self.flowing.wait()
        time.sleep(self.seconds)
        self.given += count
        return self.make(count)


@pytest.fixture
def pool():
    pools, events = [], []

    def make(source, stall_s=30, stop=False):
        conditioner = Conditioner({"chip": source}, 4, stall_s, events.append)
        pools.append(
            KeyPool(open_hsm("cryptography"), conditioner, 4, 8, events.append, stop_on_failure=stop)
        )
        return pools[-1], events

    yield make
    for each in pools:
        each.close()


def test_cutoffs_are_those_of_sp_800_90b():
    assert [proportion_cutoff(bits, 20) for bits in (0.5, 1, 2, 4, 8)] == [410, 311, 177, 62, 13]
    assert HealthTests(4).repetition_cutoff == 11


def test_health_tests_pass_noise_and_catch_stuck_and_biased_output():
    HealthTests(8).check(Random(1).randbytes(100_000))
    HealthTests(4).check(bytes(10))
    for samples, cause in ((bytes(11), "stuck"), (b"\0\1\0\2" * 128, "biased")):
        with pytest.raises(SecocError, match=cause):
            HealthTests(4).check(samples)


def test_a_predictable_source_cannot_weaken_a_key():
    sources = [Source(Random(1).randbytes) for _ in range(2)]
    first, second = (Conditioner({"chip": source}, 4, 30, None).material() for source in sources)
    assert first != second
    assert sources[0].given == 1024 + 48


def test_the_pool_serves_while_the_source_is_blocked_and_refills_from_a_slow_one(pool):
    keys, events = pool(source := Source(seconds=0.0184))  # an NXP SE050
    until(lambda: len(keys) == 8)
    source.flowing.clear()
    taken = keys.take(3) + keys.take(5)
    assert keys.take(1) is None
    source.flowing.set()
    until(lambda: len(keys) == 8)
    assert len({key.export() for key in taken + keys.take(8)}) == 16
    assert keys.sources == ["chip", KERNEL]
    assert events == []


@pytest.mark.parametrize("stop", [False, True])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (bytes, "stuck"),
        (lambda n: b"", "dry"),
        (lambda n: 1 / 0, "division"),
        (lambda n: time.sleep(1), "stalled"),
    ],
)
def test_a_failed_source_raises_an_alarm(pool, make, cause, stop):
    keys, events = pool(Source(make), 0.1 if cause == "stalled" else 30, stop)
    until(lambda: events and (keys.stopped or len(keys) == 8))
    assert events[0].kind == "entropy_failed"
    assert cause in events[0].detail
    assert (keys.take(1) is None) == stop
    assert keys.sources == [KERNEL]
    assert "TRNG" not in KERNEL


def test_a_rotation_completes_while_the_device_is_blocked(truck):
    os.mkfifo(truck.with_name("rng"))
    truck.write_text(
        truck.read_text().replace("[key_service]", '[key_service]\nentropy = ["./rng"]\nentropy_stall_s = 60')
    )
    server = KeyServer(load_vehicle(truck), lambda event: None)
    with truck.with_name("rng").open("wb", buffering=0) as device:
        device.write(os.urandom(1024 + 48 * 48))
        until(lambda: server.status()["serving"] and len(server.pool) >= 40)
        server.rotate()
        until(lambda: server.status()["generation"] == 2)
        assert server.status()["entropy"] == {"sources": ["./rng", KERNEL], "failed": {}}
        server.close()


def test_a_stuck_device_stops_the_service_and_fails_the_doctor(truck, spawn):
    truck.write_text(truck.read_text().replace("[key_service]", '[key_service]\nentropy = ["/dev/zero"]'))
    server = spawn("keyserver", truck, "--metrics", "off")
    assert server.wait() == 1
    assert "/dev/zero: it is stuck" in server.err
    assert "stuck" in cli("doctor", truck, status=1).stdout
