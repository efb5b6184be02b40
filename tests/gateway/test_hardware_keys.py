"""Whole vehicles on SoftHSM, and enrolment."""

import json
import shutil
from contextlib import ExitStack, closing

import can
import pytest

from dbc.config.load import load_vehicle
from dbc.errors import SecocError
from gateway.daemons.keyserver import KeyServer
from keymgmt.enrolment import development_ca
from keymgmt.enrolment.exchange import Applicant, Registrar, tls_context
from keymgmt.hsm import POOL_USE
from keymgmt.hsm.backends import open_hsm
from tests.protocol.bench import Bench
from tests.support import QUIET, arrives, cli, cli_json, frame, offer, until, write_truck


def on_token(table, options):
    pairs = ", ".join(f"{name} = {json.dumps(value)}" for name, value in options.items())
    return f'\n[{table}]\nbackend = "pkcs11"\noptions = {{ {pairs} }}\n'


def secure(path, node):
    return can.Bus(interface="secoc", channel="chassis", vehicle=path, node=node)


@pytest.mark.slow
def test_the_truck_on_all_three_back_ends_and_two_tiers(tmp_path, token):
    truck = write_truck(tmp_path)
    extra = on_token("key_service.hsm", token("service")) + on_token("nodes.Radar.hsm", token())
    extra += on_token("nodes.Steering.hsm", token()) + 'session_backend = "cryptography"\n'
    truck.write_text(truck.read_text() + extra + '[nodes.Cruise.hsm]\nbackend = "pycryptodome"\n')
    cli("provision", truck)
    cli("doctor", truck)
    with ExitStack() as stack:
        server = stack.enter_context(closing(KeyServer(load_vehicle(truck), lambda event: None)))
        radar, cruise, brake, steering = (
            stack.enter_context(secure(truck, n)) for n in ("Radar", "Cruise", "Brake", "Steering")
        )
        targets = can.Message(arbitration_id=0x120, is_extended_id=False, is_fd=True, data=bytes(32))
        for change in (server.rotate, lambda: server.revoke("Suspension")):
            generation = server.status()["generation"]
            change()
            until(lambda: brake.status()["generation"] > generation)  # noqa: B023
            assert arrives(radar, cruise, targets)
            assert arrives(steering, brake, frame(0xA0, b"turn"))
        assert server.status()["entropy"]["sources"] == ["key generation inside the HSM"]


@pytest.mark.slow
def test_100_rotations_leave_no_more_objects_than_10(tmp_path, token):
    b, objects = Bench(tmp_path, ""), {}
    with closing(open_hsm("pkcs11", token("service"))) as hsm:
        for name in "STAB":
            b[name].hardware.keys.session_hsm = hsm
        b["S"].draw = lambda count: [hsm.generate(POOL_USE) for _ in range(count)]
        b.start("STABC", seconds=1)
        for number in range(1, 101):
            b.rotate(force=True)
            b.drive(1.5, "Door", "Secret") if number in (10, 100) else b.wait(1.5)
            objects[number] = len(list(hsm.token.session.get_objects()))
        assert b.stored("B").generation == 101
        assert objects[100] == objects[10] > 0


@pytest.mark.slow
@pytest.mark.parametrize("table", ["nodes.Brake.hsm", "key_service.hsm"])
def test_a_lost_token_is_named_fails_closed_and_recovers(tmp_path, token, softhsm_folder, spawn, table):
    truck = write_truck(tmp_path)
    truck.write_text(
        truck.read_text().replace("[key_service]", "[key_service]\nsync_period_ms = 100")
        + on_token(table, token())
    )
    assert spawn("provision", truck).wait() == 0
    spawn("bus").expect("listening")
    server, dump = (
        spawn("keyserver", truck, *QUIET),
        spawn("dump", truck, "--node", "Brake").expect("Listening"),
    )
    dump.expect("joined")  # it listens before that, on its stored keys
    with secure(truck, "Cruise") as cruise:
        shutil.move(softhsm_folder / "tokens", softhsm_folder / "unplugged")
        try:
            (softhsm_folder / "tokens").mkdir()
            if "Brake" in table:  # SoftHSM notices only when a stored key is used, as in a join
                server.kill()
                spawn("keyserver", truck, *QUIET)
            else:
                dump.kill()
                dump = spawn("dump", truck, "--node", "Brake", "--timeout", 60)
            (dump if "Brake" in table else server).expect("token 'ecu'")
        finally:
            (softhsm_folder / "tokens").rmdir()
            shutil.move(softhsm_folder / "unplugged", softhsm_folder / "tokens")
        dump.expect("joined", 2 if "Brake" in table else 1)
        assert until(lambda: offer(cruise, frame(0x80, b"back")) or "6261636B" in dump.out)


@pytest.fixture
def enrolling(truck):
    for folder in ("ours", "theirs"):
        cli("keys", "dev-ca", truck, "-o", truck.with_name(folder))
    files = 'ca = "ours/ca.pem"\ncertificate = "ours/service.pem"\nprivate_key = "ours/service.key"\n'
    truck.write_text(f"{truck.read_text()}\n[key_service.enrolment]\n{files}")
    shutil.rmtree(truck.parent / "keys" / "Brake")

    def enrol(holder="Brake", issuer="ours", ca="ours", status=0):
        stem = truck.parent / issuer / f"node-{holder}"
        files = (
            "--ca",
            truck.parent / ca / "ca.pem",
            "--certificate",
            f"{stem}.pem",
            "--private-key",
            f"{stem}.key",
        )
        return cli("enrol", truck, "--node", "Brake", *files, "--timeout", 200, status=status).stderr

    return enrol


@pytest.mark.parametrize(
    "interface",
    [pytest.param("softcan", marks=pytest.mark.slow), pytest.param("socketcan", marks=pytest.mark.vcan)],
)
def test_a_blank_ecu_enrols_joins_and_talks_and_others_are_refused(truck, enrolling, spawn, interface):
    text = truck.read_text()
    for number, bus in enumerate(("powertrain", "chassis", "body", "trailer")):
        text = text.replace(
            f'"{bus}.dbc"', f'"{bus}.dbc"\ninterface = "{interface}"\nchannel = "vcan{number}"'
        )
    truck.write_text(text)
    spawn("keyserver", truck, *QUIET).expect("service_started")
    assert "not open" in enrolling(status=1)
    cli("keys", "admit", truck, "Brake")
    assert "certificates' CA" in enrolling(issuer="theirs", status=1)
    assert "certificate" in enrolling(ca="theirs", status=1)
    assert "another node" in enrolling("Radar", status=1)
    enrolling()
    shutil.rmtree(truck.parent / "keys" / "Brake")  # the power went before the key was stored
    enrolling()
    with secure(truck, "Brake") as brake, secure(truck, "Cruise") as cruise:
        assert arrives(brake, cruise, frame(0x90, b"new!"))
    assert cli_json("keys", "status", truck)["enrolment_open"] == []
    cli("keys", "revoke", truck, "Brake")
    cli("keys", "admit", truck, "Brake")
    assert "revoked device" in enrolling(status=1)


def contexts(folder):
    service, node = (folder / name for name in ("service", "node-Brake"))
    return (
        tls_context(folder / "ca.pem", s.with_suffix(".pem"), s.with_suffix(".key"), service=s == service)
        for s in (service, node)
    )


def handshake(folder, service_name="Gateway", now=0):
    server, client = contexts(folder)
    installed, events = [], []
    registrar = Registrar(lambda: server, lambda node, *keys: installed.append(keys[:2]), events.append)
    registrar.open("Brake", until=10)
    applicant = Applicant(client, service_name, lambda *keys: installed.append(keys))
    message = applicant.start()
    while message:
        message = applicant.receive(registrar.receive("Brake", message, now))
    return installed


def test_the_window_closes_and_the_service_must_bear_its_name(tmp_path):
    development_ca.make_certificates(tmp_path, "Gateway", ["Brake"])
    ours, theirs = handshake(tmp_path, now=9.9)
    assert ours == theirs
    with pytest.raises(SecocError, match="not open"):
        handshake(tmp_path, now=10)
    with pytest.raises(SecocError, match="not Other"):
        handshake(tmp_path, "Other")


@pytest.mark.parametrize(("expired", "works"), [("service", True), ("node-Brake", False)])
def test_only_the_service_looks_at_dates(tmp_path, monkeypatch, expired, works):
    development_ca.make_certificates(tmp_path, "Gateway", ["Brake"])
    (tmp_path / f"{expired}.pem").unlink()
    monkeypatch.setattr(development_ca, "_DAYS", 0.5)
    development_ca.make_certificates(tmp_path, "Gateway", ["Brake"])
    with ExitStack() if works else pytest.raises(SecocError, match="expired"):
        assert len(handshake(tmp_path)) == 2
