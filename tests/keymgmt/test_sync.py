"""The key service's syncs, and nodes that miss them."""

import pytest

from dbc.errors import SecocError
from keymgmt.session.v1 import protocol
from keymgmt.session.v1.protocol import Kind
from tests.keymgmt.network import TICK_S
from tests.rig import key


def test_forged_and_replayed_syncs_move_nothing(net):
    old, agent = net.syncs[0][1], net.run(2).agents["A"]
    deadline, period = agent.deadline, net.rings["A"].newest.period
    assert [agent.sync(frame, net.now) for frame in (old, bytes(8), net.syncs[-1][1])] == [False, False, True]
    assert agent.deadline == deadline
    assert net.rings["A"].newest.period == period


@pytest.mark.parametrize(
    ("known", "sent", "read"),
    [
        ((1, 1, 4090), (1, 4100), True),
        ((1, 1, 5), (1, 4100), True),
        ((1, 1, 5), (1, 4101), False),
        ((1, 1, 5), (1, 4), False),
        ((1, 21, 5), (21, 6), True),
        ((1, 21, 5), (1, 6), True),
        ((1, 21, 5), (17, 6), False),
        ((3, 3, 5), (18, 6), True),
        ((3, 3, 5), (19, 6), False),
        ((1, 1, 2**32 - 2), (1, 2**32 - 1), True),
        ((1, 1, 2**32 - 2), (1, 0), False),
    ],
)
def test_generation_and_period_are_rebuilt_from_their_low_bits(known, sent, read):
    assert protocol.read_sync(key(), protocol.sync_frame(key(), *sent), *known) == (sent if read else None)


def test_the_service_reports_a_sync_that_it_did_not_send(net):
    forged = protocol.sync_frame(net.service.keys.sync_key, 1, 99)
    for frame in (net.syncs[-1][1], bytes(8), forged):
        net.service.overhear(frame)
    assert [detail[-9:] for _, detail in net.said("foreign_sync")] == ["period 99"]


def test_revocation_brings_back_a_period_that_was_driven_ahead(net):
    net.agents["A"].sync(protocol.sync_frame(net.service.keys.sync_key, 9, 99), net.now)
    net.revoke("C")
    run = net.run(0.25).rings["A"].newest
    assert run.period == net.service.period
    assert run.active == 2
    assert len(run.keys[None]) == 1


def test_the_last_period_stops_the_service(net):
    net.service.period = 2**32 - 2
    net.run(1)
    with pytest.raises(SecocError, match="last period"):
        net.run(1)


def test_three_silent_periods_bring_a_rejoin_that_rotates_nothing(net):
    held, last_sync = net.rings["A"].sending(net.group("Sealed")), net.syncs[-1][0]
    floor, net.lose = held.run.floor, {"sync"}
    net.run(3.5)
    assert net.times(Kind.HELLO, since=last_sync) == [pytest.approx(3.2, abs=TICK_S)]
    assert net.rings["A"].sending(net.group("Sealed")) == held
    assert held.run.floor == floor
    assert net.service.keys.issued == 1
    assert len(net.said("service_silent")) == 3
    assert ("A", "again") in net.said("joined")
    assert len(net.hsms["A"].alive) == 5
    assert len(net.store.hsm.alive) == 10
    assert net.sent(Kind.STOP) == []


def test_returning_syncs_do_not_call_off_a_join(net):
    net.lose = {"sync", Kind.GRANT, Kind.KEYS}
    net.run(3.5).lose = {Kind.KEYS}
    assert net.run(2.5).service.pending() == []


def test_a_state_moves_a_node_that_hears_no_sync(net):
    net.lose = {"sync"}
    for _ in range(2):
        net.service.rotate()
        net.run(0.25)
    run = net.rings["A"].newest
    assert run.active == 2
    assert run.period == net.service.period - 1


def test_syncs_do_not_put_off_a_retry(net):
    net.lose = {"sync", Kind.HELLO}
    net.run(3.25).lose = {Kind.HELLO}
    began = net.now
    assert len(net.run(6).times(Kind.HELLO, since=began)) >= 4


def test_a_sync_before_the_first_period_and_a_late_period(cold):
    cold.service.overhear(protocol.sync_frame(cold.service.keys.sync_key, 1, 1))
    assert len(cold.said("foreign_sync")) == 1
    cold.service.tick(cold.now)
    cold.service.tick(cold.now + 0.9995)
    assert cold.service.period == 1
