"""How long a node waits for a grant, after joins that went well or badly."""

from keymgmt.session.v1.protocol import Kind
from tests.keymgmt.network import gaps


def wait_for_a_lost_grant(net):
    began, net.lose = net.now, {"sync", Kind.GRANT, Kind.KEYS}
    return gaps(net.run(30).times(Kind.PROOF, since=began))[0]


def test_a_grant_that_no_sync_follows_doubles_the_wait_only_once(cold):
    cold.lose = {"sync"}
    cold.start("A").run(0.25)
    cold.lose = {"sync", Kind.HELLO}
    assert wait_for_a_lost_grant(cold.run(10)) == 2


def test_a_sync_after_a_slow_join_brings_the_wait_back_to_a_second(cold):
    cold.lose = {Kind.GRANT}
    cold.start("A").run(2)
    cold.lose = set()
    assert wait_for_a_lost_grant(cold.run(5)) == 1
