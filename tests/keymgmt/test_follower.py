"""Following the key traffic of a recording."""

from keymgmt.session.v1.follower import Follower
from keymgmt.session.v1.keyring import Keyring
from keymgmt.session.v1.protocol import Kind


def test_a_follower_collects_every_key_and_takes_no_join_twice(net):
    net.service.rotate()
    net.run(1).start("A").run(1)
    ring = Keyring(lambda: None)
    follower = Follower(net.vehicle, net.store, ring)
    assert all(follower.receive(node, data) for _, node, _, _, data in net.log)
    for name in ("AtoB", "BtoC", "Sealed"):
        assert net.sending(name) in [held.key.export() for held in ring.receiving(net.group(name))]
    assert {kind for _, node, kind, _, data in net.log if not follower.receive(node, data)} >= {Kind.GRANT}
