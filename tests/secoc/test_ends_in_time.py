"""What a sender and a receiver make of the time: arrivals, gaps, and a time that is in doubt."""

from dataclasses import replace

import pytest

from dbc.config.load import load_vehicle
from dbc.timings import LEAST_GAP_S, SETTLING_S
from secoc.core.freshness import SendError
from tests.ecu import Ecu
from tests.support import flipped, message, write_vehicle


@pytest.fixture
def ends(tmp_path):
    def make(carrier="companion", length=4):
        toml = f'min_mac_bits = 24\nmessages.Door = {{ carrier = "{carrier}", freshness_bits = 8, mac_bits = 24 }}'
        path = write_vehicle(tmp_path, toml, message(length=length), 'key_service.node = "S"')
        return (Ecu(load_vehicle(path), name) for name in "AB")

    return make


def verifier_of(ecu):
    (receiver,) = ecu.station.receivers.values()
    return receiver.verifier


@pytest.mark.parametrize(("carrier", "length"), [("append", 4), ("companion", 4), ("isotp", 3)])
def test_a_frame_counts_from_its_arrival_however_late_it_is_read(ends, carrier, length):
    a, b = ends(carrier, length)
    port = b.ports["pt"]
    for frame in a.send(bytes(length)):
        port.replay(port.receive, frame, 3, 5)
    assert verifier_of(b).vitals.verified_at == 3


@pytest.mark.parametrize(("gap_s", "reason"), [(0.03, "bad_mac"), (LEAST_GAP_S, "resync")])
def test_a_counter_is_searched_for_only_once_its_sender_could_have_outrun_it(ends, gap_s, reason):
    a, b = ends("append")
    b.hear(*a.send())
    *_, far_ahead = (a.send() for _ in range(70))
    b.wait(gap_s)
    assert (b.hear(*far_ahead), b.counts()["rejected"]) == ([], {reason: 1})


@pytest.mark.parametrize(("after_s", "reason"), [(1.1495, "resync"), (1 + SETTLING_S, "bad_mac")])
def test_after_missed_frames_it_blames_nobody_until_a_period_has_begun(ends, after_s, reason):
    a, b = ends("append")
    b.ports["pt"].on_gap(0)
    b.wait(after_s)
    b.hear(flipped(*a.send()))
    assert (b.counts()["rejected"], b.counts()["state"]) == ({reason: 1}, "failing")


def test_or_until_a_frame_has_verified(ends):
    a, b = ends("append")
    b.ports["pt"].on_gap(0)
    b.hear(*a.send(), flipped(*a.send()))
    assert b.counts()["rejected"] == {"bad_mac": 1}


def test_the_time_is_in_doubt_from_the_instant_at_which_a_sync_was_due(ends):
    a, b = ends("append")
    held = a.send()
    for ecu, end in ((a, a.sender()), (b, verifier_of(b))):
        end.rekey(replace(end.keying, unbroken_s=0.5))
        ecu.now = ecu.clock.trusted_until = 1
    assert (b.hear(*held), b.counts()["rejected"]) == ([], {"no_sync": 1})
    with pytest.raises(SendError, match="no timekeeper"):
        a.send()
