"""The released commit's programs and ours, in one running vehicle."""

import json
import re
import shutil

import pytest

from tests.support import FIRMWARE, MIXED, QUIET, RELEASE, ROOT, cli, cli_json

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
    rotation = start("senders", "keys", "rotate", vehicle, "--force")
    assert rotation.wait() == 0, rotation.err
    for sender, name, listeners in FLOWS:
        sending = start("senders", "send", vehicle, "--node", sender, name, "Value=7", "-n", 9999)
        for listener in listeners:
            receivers[listener].expect(f"{name} verified Value=7")
        sending.stop()
    receivers["Brake"].stop()
    start("senders", "send", vehicle, "--node", "Brake", "--bus", "front", "Paired", "Value=7", "-n", 9999)
    receivers["Display"].expect("Paired verified Value=7")  # a companion, forwarded
    revocation = start("senders", "keys", "revoke", vehicle, "Display")
    assert revocation.wait() == 0, revocation.out + revocation.err
    assert receivers["Display"].expect("revoked").wait() == 1


@pytest.mark.parametrize("source", ["its truck", "its plan", "its J1939 plan", MIXED, FIRMWARE], ids=str)
def test_its_files_have_the_same_ids_and_layouts_here(released, spawn, corpus, tmp_path, source):
    def by_the_release(*arguments):
        process = spawn(*arguments, **released)
        assert process.wait() in (0, 1), process.err

    vehicle = tmp_path / "vehicle" if isinstance(source, str) else source
    if source == "its truck":
        by_the_release("demo", "--copy-to", vehicle)
    elif isinstance(source, str):
        dbc = "j1939-demo.dbc" if "J1939" in source else "tesla_Model3CAN.dbc"
        by_the_release("plan", corpus / "dbc" / dbc, "-o", vehicle)
    by_the_release("export-dbc", vehicle, "-o", tmp_path / "theirs")
    cli("export-dbc", vehicle, "-o", tmp_path / "ours")
    theirs, ours = (
        {f.name: frames_in(f) for f in (tmp_path / each).iterdir()} for each in ("theirs", "ours")
    )
    assert theirs
    assert ours == theirs


def frames_in(dbc):
    """Without what says that a frame is secured, and who sends flow control, which have changed."""
    text = re.sub(r"(_FlowControl: 8) \w+", r"\1", dbc.read_text("cp1252"))
    return [
        line
        for line in text.splitlines()
        if not re.search("SC_Message|SecOC_Settings|SecOC_Sync|(Trip|Reset|Authenticator) :", line)
    ]


def test_each_verifies_what_the_other_protects(released, spawn, tmp_path):
    vehicle, plain, secured = tmp_path / "truck", tmp_path / "plain.log", tmp_path / "secured.log"
    assert spawn("demo", "--copy-to", vehicle, **released).wait() == 0
    assert spawn("provision", vehicle, **released).wait() == 0
    plain.write_text("".join(f"({n / 10:.1f}) chassis 080#C409{n:02X}00\n" for n in range(30)))
    assert spawn("protect", vehicle, plain, "-o", secured, **released).wait() == 0
    assert cli_json("verify", vehicle, secured)["verified"] == 30
    cli("protect", vehicle, plain, "-o", secured)
    verifying = spawn("verify", vehicle, secured, "--json", **released)
    assert (verifying.wait(), json.loads(verifying.out)["verified"]) == (0, 30)


def test_the_released_programs_are_not_ours(released, spawn):
    where = spawn(
        "-c", "import secoc; print(secoc.__file__)", command=released["command"][:2], env=released["env"]
    )
    assert where.wait() == 0
    assert not where.out.startswith(str(ROOT)), f"{RELEASE} was not installed"
