"""Device keys in tokens that lack mechanisms, in a TPM, and in a token that is slow."""

import json
import os
import re
import shutil
import socket
import socketserver
import struct
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import pytest

import keymgmt
from dbc.config.load import load_vehicle
from dbc.errors import SecocError
from gateway.daemons.forwarder import Forwarder, gateway_routes
from gateway.daemons.keyserver import KeyServer
from gateway.daemons.watchdog import Watchdog
from keymgmt import HsmError, Use
from keymgmt.hsm.backends import open_hsm
from keymgmt.storage.folder import open_store
from tests.conftest import SOFTHSM
from tests.gateway.test_hardware_keys import on_token, secure
from tests.support import (
    KEY,
    PATIENCE_S,
    QUIET,
    arrives,
    cli,
    cli_json,
    frame,
    offer,
    quiet,
    until,
    write_truck,
)

pytestmark = pytest.mark.slow

RSA = "RSA_PKCS_KEY_PAIR_GEN RSA_PKCS_OAEP"
# What each token's source lists. SoftHSM stands in for it, so its other habits are not tested.
TOKENS = {
    "OP-TEE": f"AES_ECB AES_CBC AES_CMAC AES_GCM AES_KEY_GEN {RSA}",
    "SE05x": f"AES_ECB AES_CBC AES_KEY_GEN {RSA}",
    "YubiHSM": f"AES_ECB AES_CBC AES_KEY_WRAP_PAD AES_KEY_GEN {RSA}",
    "Nitrokey HSM": "AES_CBC AES_CMAC AES_KEY_GEN",
    "only ECB": "AES_ECB",
}


@pytest.fixture
def masked(tmp_path, program):
    """Returns the options of a new token that has only these mechanisms, and what `spawn` needs to see it."""

    def make(mechanisms):
        (tmp_path / "tokens").mkdir()
        (tmp_path / "pin").write_text("1234")
        listed = ",".join(f"CKM_{name}" for name in mechanisms.split())
        settings = (
            f"directories.tokendir = {tmp_path}/tokens\nlog.level = ERROR\nslots.mechanisms = {listed}\n"
        )
        (tmp_path / "softhsm2.conf").write_text(settings)
        env = {"SOFTHSM2_CONF": str(tmp_path / "softhsm2.conf")}
        command = [
            program("softhsm2-util"),
            *["--init-token", "--free", "--label", "t", "--pin", "1234", "--so-pin", "5678"],
        ]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | env)
        return {"module": str(SOFTHSM), "token": "t", "pin_file": "pin"}, {"env": env}

    return make


def doctor_on(spawn, truck, subject, **options):
    doctor = spawn("doctor", truck, "--json", **options)
    doctor.wait()
    return next(each for each in json.loads(doctor.out)["findings"] if each["subject"] == subject)


@pytest.mark.parametrize("name", TOKENS)
def test_a_node_and_the_service_run_on_each_tokens_mechanisms(tmp_path, masked, spawn, name):
    options, seeing = masked(TOKENS[name])
    truck = write_truck(tmp_path)
    truck.write_text(
        truck.read_text() + on_token("nodes.Brake.hsm", options) + on_token("key_service.hsm", options)
    )
    assert spawn("provision", truck, **seeing).wait() == 0
    finding = doctor_on(spawn, truck, "token Brake", **seeing)
    assert finding["level"] == "ok"
    assert re.search("lacks .*key wrap.*session keys are in memory", finding["text"])
    spawn("bus").expect("listening")
    # SoftHSM rewrites a token's file at each login, and a process that starts just then finds no token.
    spawn("keyserver", truck, *QUIET, **seeing).expect("started:")
    brake = spawn("dump", truck, "--node", "Brake", **seeing).expect("joined")
    with secure(truck, "Cruise") as cruise:
        assert until(lambda: offer(cruise, frame(0x80, b"stop")) or "73746F70" in brake.out)


def test_a_token_without_aes_is_named(tmp_path, masked, spawn):
    options, seeing = masked(RSA)
    truck = write_truck(tmp_path)
    truck.write_text(truck.read_text() + on_token("nodes.Brake.hsm", options))
    assert spawn("provision", truck, **seeing).expect("use another token").wait() == 1
    assert "cannot hold a device key" in doctor_on(spawn, truck, "token Brake", **seeing)["text"]


@pytest.fixture
def swtpm(program, spawn):
    @contextmanager
    def start(state=None):
        with tempfile.TemporaryDirectory() as folder:
            device = Path(folder, "tpm")
            arguments = f"socket --tpm2 --tpmstate dir={state or folder} --server type=unixio,path={device}"
            tpm = spawn(
                *arguments.split(), "--flags", "not-need-init,startup-clear", command=(program("swtpm"),)
            )
            until(partial(is_listening, device))
            yield {"device": str(device)}
            tpm.kill()

    return start


def is_listening(device):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(device)) == 0


@contextmanager
def without_cbc(options, command, refusal):
    """In front of the emulator, it refuses that command wherever it names AES-CBC."""

    class Filter(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as tpm:
                tpm.connect(options["device"])
                while request := self.request.recv(4096):
                    names_cbc = command == 0x193 or bytes.fromhex("000600800042") in request
                    if int.from_bytes(request[6:10]) == command and names_cbc:
                        self.request.send(struct.pack(">HII", 0x8001, 10, refusal))
                    else:
                        tpm.send(request)
                        self.request.send(tpm.recv(4096))

    with socketserver.UnixStreamServer(options["device"] + "2", Filter) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield {"device": server.server_address}
        finally:
            server.shutdown()


def on_tpm(table, options):
    return on_token(table, options).replace('"pkcs11"', '"tpm"')


class TestTpm:
    def test_it_keeps_the_contract(self, swtpm):
        with swtpm() as options:
            keymgmt.check_backend(hsm := open_hsm("tpm", options))
            assert len(hsm.random(100)) == 100

    def test_a_key_outlasts_power_cuts_and_works_in_no_other_tpm(self, swtpm, tmp_path):
        expected = open_hsm("cryptography").import_key(KEY, Use.MAC).cmac(b"text")
        with swtpm(tmp_path) as options:
            record = open_hsm("tpm", options).store(KEY, Use.MAC)
        for _ in range(5):  # swtpm locks out a key that has a password after three
            with swtpm(tmp_path) as options:
                assert open_hsm("tpm", options).load(record, Use.MAC).cmac(b"text") == expected
        with swtpm() as options, pytest.raises(HsmError, match="another TPM"):
            open_hsm("tpm", options).load(record, Use.MAC).cmac(b"text")

    def test_each_failure_is_named(self, swtpm, tmp_path):
        (tmp_path / "file").write_text("precious")
        with swtpm() as options:
            for change, cause in (
                ({"device": "none"}, "cannot open"),
                ({"device": "file"}, "ordinary file"),
                ({"parent": 0x81000001}, "no key at the handle"),
                ({"parent": "srk"}, "persistent handle"),
                ({"devise": ""}, "did you mean 'device'"),
            ):
                with pytest.raises(SecocError, match=cause):
                    open_hsm("tpm", options | change, tmp_path).store(KEY, Use.MAC)
        assert (tmp_path / "file").read_text() == "precious"

    def test_with_an_owners_password_it_takes_a_persistent_parent(self, swtpm, program):
        with swtpm() as options, tempfile.TemporaryDirectory() as folder:
            tcti = {"TPM2TOOLS_TCTI": f"cmd:{program('socat')} - UNIX-CONNECT:{options['device']}"}
            for command in (
                "createprimary -G ecc -c weak",
                "evictcontrol -c weak 0x81000002",
                "flushcontext -t",
                "createprimary -G ecc -c srk -a fixedtpm|fixedparent|sensitivedataorigin|userwithauth|restricted|decrypt|noda",
                "evictcontrol -c srk 0x81000001",
                "flushcontext -t",
                "changeauth -c o secret",
            ):
                subprocess.run(
                    [program("tpm2"), *command.split()],
                    cwd=folder,
                    env=os.environ | tcti,
                    check=True,
                    capture_output=True,
                )
            with pytest.raises(HsmError, match="owner has a password"):
                open_hsm("tpm", options).store(KEY, Use.MAC)
            keymgmt.check_backend(open_hsm("tpm", options | {"parent": 0x81000001}))
            with pytest.raises(SecocError, match="lacks noDA"):
                open_hsm("tpm", options | {"parent": 0x81000002}).store(KEY, Use.MAC)

    @pytest.mark.parametrize(("command", "refusal"), [(0x193, 0x143), (0x193, 0x3C9), (0x153, 0x2C9)])
    def test_one_without_aes_cbc_seals_its_keys(self, swtpm, tmp_path, command, refusal):
        expected = open_hsm("cryptography").import_key(KEY, Use.MAC).cmac(b"text")
        with swtpm(tmp_path) as options, without_cbc(options, command, refusal) as options:
            keymgmt.check_backend(open_hsm("tpm", options))
            record = open_hsm("tpm", options).store(KEY, Use.MAC)
            truck = write_truck(tmp_path / "truck")
            truck.write_text(truck.read_text() + on_tpm("nodes.Brake.hsm", options))
            cli("provision", truck)
            assert "in memory while the node runs" in json.dumps(cli_json("doctor", truck, status=None))
        assert KEY.hex() not in record
        for _ in range(4):
            with swtpm(tmp_path) as options:
                assert open_hsm("tpm", options).load(record, Use.MAC).cmac(b"text") == expected
        with swtpm() as options, pytest.raises(HsmError, match="another TPM"):
            open_hsm("tpm", options).load(record, Use.MAC)

    def test_a_node_is_provisioned_starts_alone_joins_and_is_revoked(self, swtpm, tmp_path, spawn):
        (state := tmp_path / "tpm").mkdir()
        with swtpm(state) as options:
            truck = write_truck(tmp_path)
            truck.write_text(truck.read_text() + on_tpm("nodes.Brake.hsm", options))
            cli("provision", truck)
            spawn("bus").expect("listening")
            assert "a TPM 2.0" in json.dumps(cli_json("doctor", truck))
            with (
                secure(truck, "Steering"),
                secure(truck, "Brake") as brake,
                secure(truck, "Cruise") as cruise,
            ):
                assert arrives(cruise, brake, frame(0x80, b"solo"))
                assert not brake.status()["joined"]
                spawn("keyserver", truck, *QUIET)
                until(lambda: brake.status()["joined"])
                cli("keys", "rotate", truck, "--force")
                assert arrives(cruise, brake, frame(0x80, b"next"))
                cli("keys", "revoke", truck, "Brake")
                until(lambda: "revoked" in brake.status()["cause"])
        with open_store(load_vehicle(truck), "@service", "read") as service:
            halves = [half.export() for half in service.device("Brake")]
        shutil.rmtree(tmp_path / "keys" / "@service")
        files = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        assert not any(half in files or half.hex().encode() in files for half in halves)

    def test_the_service_can_live_in_it_too(self, swtpm, tmp_path, spawn):
        with swtpm() as options:
            truck = write_truck(tmp_path)
            truck.write_text(truck.read_text() + on_tpm("nodes.Gateway.hsm", options))
            cli("provision", truck)
            spawn("bus").expect("listening")
            spawn("gateway", truck, *QUIET).expect("joined: ")
            cli("keys", "replace", truck, "Brake")
            with secure(truck, "Brake") as brake, secure(truck, "Cruise") as cruise:
                assert arrives(cruise, brake, frame(0x80, b"new!"))


@pytest.mark.usefixtures("plane")
def test_routes_go_on_while_a_join_waits_for_the_token(tmp_path, token, open_bus, monkeypatch):
    from keymgmt.hsm.pkcs11 import Pkcs11Key

    truck = write_truck(tmp_path)
    tiers = on_token("nodes.Gateway.hsm", token()) + 'session_backend = "cryptography"\n'
    truck.write_text(truck.read_text() + tiers + '[key_service.hsm]\nbackend = "cryptography"\n')
    cli("provision", truck)
    asked, answers, cmac, events = threading.Event(), threading.Event(), Pkcs11Key.cmac, []
    monkeypatch.setattr(
        Pkcs11Key, "cmac", lambda *call: (asked.set(), answers.wait(PATIENCE_S), cmac(*call))[-1]
    )
    vehicle = load_vehicle(truck)
    with (
        closing(KeyServer(vehicle, quiet)),
        closing(Forwarder(vehicle, gateway_routes, events.append)) as gateway,
    ):
        assert asked.wait(PATIENCE_S)
        gateway.loop.call(quiet).result(PATIENCE_S / 2)
        assert arrives(open_bus("body"), open_bus("powertrain"), frame(0x7E0, b"diag"))
        assert "joined" not in [event.kind for event in events]
        answers.set()
        until(lambda: "joined" in [event.kind for event in events])


def test_a_token_answers_others_while_an_rsa_key_is_made(token, monkeypatch):
    from keymgmt.hsm import pkcs11_transport

    hear, answers = pkcs11_transport._hear, []
    with closing(open_hsm("pkcs11", token())) as hsm, ThreadPoolExecutor() as other:

        def hear_later(pipe):
            answers.append(other.submit(hsm.random, 1).result(PATIENCE_S))
            return hear(pipe)

        monkeypatch.setattr(pkcs11_transport, "_hear", hear_later)
        one, same = (hsm.load(record, Use.MAC).cmac(b"") for record in hsm.store_shared(hsm, Use.MAC))
    assert one == same
    assert answers


@pytest.mark.parametrize(("patience_s", "fed"), [(120, True), (0.1, False)])
def test_the_watchdog_is_fed_only_while_a_busy_loop_is_within_its_patience(monkeypatch, patience_s, fed):
    busy, watchdog = threading.Event(), Watchdog()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := os.environ["SECOC_RUNTIME_DIR"] + "/notify")
        monkeypatch.setenv("NOTIFY_SOCKET", address)
        watchdog.watch(busy.wait, patience_s)
        watchdog.start()
        busy.wait(1.8)
        watchdog.close()
        busy.set()
        heard = list(iter(lambda: systemd.recv(99), b"STOPPING=1"))
    assert (heard.count(b"WATCHDOG=1") > 1) == fed
