"""The shipped unit under systemd, with the gateway's device key in a TPM and the service's keys in a token."""

import json
import os
import re
import shutil
import sys
import sysconfig
import time
from pathlib import Path

import can
import pytest

from tests.conftest import SOFTHSM
from tests.controllers.hardware import no_ack, shell
from tests.gateway.layouts import plain, route, routed, secured
from tests.manual.pages import blocks
from tests.support import PATIENCE_S, ROOT, arrives, frame, until

pytestmark = pytest.mark.controllers

UNIT, UNITS, LOG = "secoc-gateway.service", Path("/run/units"), Path("/var/log/secoc.log")
SETTINGS = f"""gateway.node = "G"
stores.folder = "/var/lib/secoc"
nodes.G.hsm.backend = "tpm"
key_service.hsm.backend = "pkcs11"
key_service.hsm.options = {{ module = "{SOFTHSM}", token = "service", pin_credential = "pin" }}
"""
AS_SECOC = "setpriv --reuid secoc --regid secoc --init-groups env CREDENTIALS_DIRECTORY=/etc/secoc SECOC_RUNTIME_DIR=/run/secoc"


def secoc(arguments):
    return shell(f"{AS_SECOC} /opt/secoc/bin/secoc {arguments}")


def status():
    return json.loads(secoc("top /etc/secoc --json"))


def logged(text, count=1):
    until(lambda: time.sleep(0.2) or LOG.read_text().count(text) >= count)


def install():
    """The unit hides /tmp and the home folders, where the checkout and its venv may be."""
    for source, target in (
        (sys.base_prefix, "python"),
        (sysconfig.get_path("purelib"), "packages"),
        (ROOT, "source"),
    ):
        shell(f"mkdir -p /opt/{target} && mount --bind {source} /opt/{target}")
    Path("/opt/secoc/bin").mkdir(parents=True)
    Path("/opt/secoc/bin/secoc").write_text(
        "#!/bin/sh\nexport LD_LIBRARY_PATH=/opt/python/lib PYTHONPATH=/opt/source:/opt/packages\n"
        'exec /opt/python/bin/python3 -P -m secoc_tools "$@"\n'
    )
    shell("chmod +x /opt/secoc/bin/secoc && useradd --system secoc && groupadd -f tss && groupadd -f softhsm")
    shell("usermod -aG tss,softhsm secoc && chgrp tss /dev/tpmrm0 && chmod 660 /dev/tpmrm0")
    shell("install -d -o secoc -m 700 /var/lib/secoc /run/secoc /etc/secoc")
    shell(f"{AS_SECOC} softhsm2-util --init-token --free --label service --pin 1234 --so-pin 5678")
    shell("echo 1234 >/etc/secoc/pin")
    (UNITS / f"{UNIT}.d").mkdir(parents=True)
    shutil.copy(ROOT / "deploy" / UNIT, UNITS)
    for number, text in enumerate(
        [*blocks("deployment.md", "ini"), f"[Service]\nStandardError=append:{LOG}\nStandardOutput=null\n"]
    ):
        (UNITS / f"{UNIT}.d" / f"{number}.conf").write_text(text)
    for target, text in (("sysinit", ""), ("basic", ""), ("default", f"Wants={UNIT}")):
        (UNITS / f"{target}.target").write_text(f"[Unit]\nDefaultDependencies=no\n{text}\n")
    LOG.touch()


def write_files(folder, channels):
    routes = route("a", "b", "resign"), route("b", "c", "pass", "id = 0x7E0")
    sides = [secured(), secured(can_id=0x140), plain(can_id=0x150)]
    path = routed(folder, sides, *routes, top=SETTINGS, format=2, session=True).path
    text = path.read_text().replace('key_service.node = "S"', 'key_service.node = "G"')
    for bus, channel in zip("abc", channels, strict=True):
        text = text.replace(f'"{bus}.dbc"', f'"{bus}.dbc"\ninterface = "socketcan"\nchannel = "{channel}"')
    path.write_text(text)
    return path


def test_a_gateways_life(tmp_path, controllers, slcan, spawn):
    install()
    files = write_files(Path("/etc/secoc"), ("can0", "can2", slcan.name))
    ecus = write_files(tmp_path, ("can1", "can3", "vcan0"))
    secoc("provision /etc/secoc")
    checked = secoc("doctor /etc/secoc --node G; test $? = 1")
    assert "a TPM 2.0" in checked
    assert re.findall(r"^problem +(\w+)", checked, re.MULTILINE) == [
        "stores"
    ]  # this machine plays the ECUs too

    # A cold start, and traffic
    shell("mount --make-rshared /")
    init = [
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "--propagation",
        "shared",
        "/lib/systemd/systemd",
    ]
    systemd = spawn(*init, command=("unshare",), env={"SYSTEMD_UNIT_PATH": str(UNITS), "container": "test"})
    try:
        logged(" started: ")
        (pid_1,) = Path(f"/proc/{systemd.popen.pid}/task/{systemd.popen.pid}/children").read_text().split()
        live(
            files,
            ecus,
            slcan,
            lambda arguments: shell(f"nsenter -t {pid_1} -p -m systemctl {arguments} {UNIT}"),
        )
    finally:
        print(LOG.read_text(), systemd.err)


def live(files, ecus, slcan, systemctl):
    def secure(node, bus):
        return can.Bus(interface="secoc", channel=bus, vehicle=ecus, node=node, timeout_s=PATIENCE_S)

    with secure("Source", "a") as source, secure("On_b", "b") as sink, can.Bus("can3", "socketcan") as tester:
        assert arrives(source, sink, frame(0x100, b"cold"), 0x140)
        assert systemctl("show -P ActiveState") == "active\n"
        assert status()["data_plane"] == "native"

        # A rotation
        generation = sink.status()["generation"]
        secoc("keys rotate /etc/secoc --force")
        until(lambda: sink.status()["generation"] > generation)
        assert arrives(source, sink, frame(0x100, b"next"), 0x140)

        # Bus-off and recovery
        slcan.enter("bus_off")
        logged("bus_off c")
        for _ in range(20):
            tester.send(frame(0x7E0, b"\xde\xad"), 5)
            time.sleep(0.02)
        until(lambda: status()["buses"]["c"]["dropped"] == {"bus_off": 20})
        assert arrives(source, sink, frame(0x100, b"else"), 0x140)
        shell(f"ip link set {slcan.name} down && ip link set {slcan.name} up")
        logged("link_up c")
        until(
            lambda: tester.send(frame(0x7E0, b"\xbe\xef")) or time.sleep(0.1) or b"7E02BEEF" in slcan.written
        )
        assert b"DEAD" not in slcan.written

        # No ACK. What the kernel has held meanwhile is late, and not forged.
        before = sink.status()["messages"][0]["rejected"]
        assert arrives(source, sink, frame(0x100, b"last"), 0x140)
        task = source.send_periodic(frame(0x100, b"held"), 0.1)
        with no_ack("can2"):
            logged("no_ack b")
            time.sleep(4)
        logged("frames leave again")
        task.stop()
        assert arrives(source, sink, frame(0x100, b"back"), 0x140)
        rejected = sink.status()["messages"][0]["rejected"]
        print(rejected)
        assert rejected.get("bad_mac") == before.get("bad_mac")

        # A reload
        files.write_text(files.read_text() + route("b", "c", "pass", "id = 0x7E1"))
        systemctl("reload")
        logged("reloaded: 3 routes")
        until(lambda: tester.send(frame(0x7E1, b"")) or time.sleep(0.1) or b"t7E10" in slcan.written)

        # A watchdog restart
        assert systemctl("show -P NRestarts") == "0\n"
        systemctl("kill --signal STOP")
        logged(" started: ", 2)
        assert systemctl("show -P NRestarts") == "1\n"
        assert arrives(source, sink, frame(0x100, b"anew"), 0x140)
    systemctl("stop")
    assert systemctl("show -P Result") == "success\n"
    assert os.path.exists("/var/lib/secoc/@service/audit.log")
