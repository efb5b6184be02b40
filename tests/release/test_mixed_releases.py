"""The released commit's programs and ours, in one running vehicle."""

import shutil

import pytest

from tests.support import MIXED, QUIET, RELEASE, ROOT

pytestmark = pytest.mark.slow

# Every algorithm and counter scheme, and a route: the sender, its message, and who must hear it.
FLOWS = [
    ("Engine", "Appended", ["Brake", "Display"]),
    ("Engine", "Long", ["Brake"]),
    ("Legacy", "Counted", ["Brake"]),
    ("Legacy", "Tripped", ["Brake"]),
    ("Camera", "Objects", ["Display"]),
    ("Camera", "Secret", ["Display"]),
]


@pytest.mark.parametrize("old_parts", [("provision", "gateway", "receivers"), ("senders",)], ids="+".join)
def test_a_vehicle_of_mixed_releases_joins_talks_rotates_and_revokes(released, spawn, tmp_path, old_parts):
    def start(part, *arguments):
        return spawn(*arguments, **released) if part in old_parts else spawn(*arguments)

    for name in ("front.dbc", "rear.dbc"):
        shutil.copy(MIXED.with_name(name), tmp_path)
    vehicle = tmp_path / "vehicle.toml"
    vehicle.write_text(MIXED.read_text().replace("reserve_resets = 1", "period_ms = 100"))
    assert start("provision", "provision", vehicle).wait() == 0
    spawn("bus").expect("listening")
    start("gateway", "gateway", vehicle, *QUIET)
    receivers = {
        node: start("receivers", "dump", vehicle, "--node", node, "--signals")
        for node in ("Brake", "Display")
    }
    for receiver in receivers.values():
        receiver.expect("Listening")
    assert start("senders", "keys", "rotate", vehicle).wait() == 0
    for sender, name, listeners in FLOWS:
        sending = start("senders", "send", vehicle, "--node", sender, name, "Value=7", "-n", 9999)
        for listener in listeners:
            receivers[listener].expect(f"{name} verified Value=7")
        sending.stop()
    receivers["Brake"].stop()
    start("senders", "send", vehicle, "--node", "Brake", "--bus", "front", "Paired", "Value=7", "-n", 9999)
    receivers["Display"].expect("Paired verified Value=7")  # a companion, forwarded
    assert start("senders", "keys", "revoke", vehicle, "Display").wait() == 0
    assert receivers["Display"].expect("revoked").wait() == 1


def test_the_released_programs_are_not_ours(released, spawn):
    where = spawn(
        "-c", "import secoc; print(secoc.__file__)", command=released["command"][:2], env=released["env"]
    )
    assert where.wait() == 0
    assert not where.out.startswith(str(ROOT)), f"{RELEASE} was not installed"
