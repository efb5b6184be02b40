"""Updates with real processes."""

import re
import shutil
import signal
import sys
import time
import urllib.request
from collections import defaultdict
from random import Random

import pytest

from dbc.config.load import load_vehicle
from tests.gateway.updated_ecu import stamp
from tests.hyundai import changed_in_five_ways
from tests.manual.pages import blocks, shell
from tests.support import QUIET, arrives, cli, cli_json, frame, free_port, message, until, write_vehicle

SERVICE = 'key_service.node = "S"'


@pytest.mark.slow
def test_the_manuals_steps(tmp_path, open_bus, spawn, monkeypatch):
    vehicle = tmp_path / "vehicle"
    for folder, dbc in {"old": message(), "new": message() + message("Horn", 0x200)}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "chassis.dbc").write_text(dbc)
    cli("plan", tmp_path / "old" / "chassis.dbc", "-o", vehicle)
    cli("provision", vehicle)
    spawn("keyserver", vehicle, *QUIET).expect("started:")
    monkeypatch.chdir(tmp_path)
    *first, finish = blocks("updating.md", "sh")
    said = "".join(shell(block).stdout for block in first)
    assert "added    chassis/Horn" in said
    assert "waiting for A, B" in said
    a, b = (open_bus("chassis", vehicle, node) for node in "AB")
    assert arrives(a, b, frame(0x200, b"beep"))
    until(lambda: "ready for `secoc keys finish`" in " ".join(cli("keys", "status", vehicle).stdout.split()))
    assert "update from" not in shell(finish).stdout


def test_sighup_opens_an_update_and_bad_files_change_nothing(tmp_path, open_bus, spawn):
    path, port = write_vehicle(tmp_path, "messages.Door.data_id = 1", top=SERVICE), free_port()
    cli("provision", path)
    service, good = spawn("keyserver", path, "--metrics", port).expect("started:"), path.read_text()
    first = cli_json("keys", "reload", path)
    assert first["update"] is None
    assert "no update is open" in cli("keys", "finish", path, status=2).stderr
    path.write_text(good + "\nbitrate = 1")
    service.popen.send_signal(signal.SIGHUP)
    service.expect("the key service keeps the old files")
    for bad, cause in {
        good.replace(SERVICE, f'{SERVICE}\nkey_service.entropy = ["/absent"]'): "takes a restart",
        good.replace(SERVICE, f'{SERVICE}\nhsm.backend = "pycryptodome"'): "takes a restart",
        good.replace("messages.Door.data_id = 1", ""): "no session keys",
        good + '\nchannel = "tp"': "takes a restart",
        good.replace("format = 3", "format = 1"): "format 1",
    }.items():
        path.write_text(bad)
        assert cause in cli("keys", "reload", path, status=2).stderr
    path.write_text(good.replace("data_id = 1", "data_id = 2"))
    assert cli_json("keys", "status", path)["version"] == first["version"]
    service.popen.send_signal(signal.SIGHUP)
    service.expect("the key service has version")
    assert cli_json("keys", "status", path)["update"]["earlier"] == [first["version"]]
    assert "An update is open." in cli("keys", "reload", path).stdout
    assert arrives(open_bus("pt", path, "A"), open_bus("pt", path, "B"), frame(0x100, b"open"))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    assert "secoc_update_open 1" in page
    assert 'secoc_files_version{node="A",version="' in page


def test_a_proxy_for_a_backup_sender_never_signs_what_it_has_received(tmp_path, open_bus, spawn):
    toml = 'timekeepers = ["B"]\nmessages.Door = { senders = ["A", "C"], receivers = ["B", "C"] }'
    cli("provision", path := write_vehicle(tmp_path, toml, top=SERVICE))
    b, a, plain = open_bus("pt", path, "B"), open_bus("pt", path, "A"), open_bus("inner")
    spawn("proxy", path, "--node", "C", "--plain", "inner", *QUIET)
    assert arrives(a, plain, frame(0x100, b"main"))
    assert arrives(plain, b, frame(0x100, b"back"))
    a.send(frame(0x100, b"once"))
    until(lambda: plain.recv(0.05))
    plain.send(frame(0x100, b"last"))
    assert [bytes(got.data) for got in iter(lambda: b.recv(0.3), None)].count(b"once") == 1


ECUS = ["CLU", "EMS", "MDPS", "ACU", "HUD", "ODS"]
UNCHANGED = ["CLU13", "CLU15", "EMS11", "MDPS11", "ODS11", "ACU11", "HUD11", "EMS12", "EMS15"]
MARGIN = 30  # hundredths of a second around a restart, for frames in flight and for the next period


class Hyundai:
    """Six of its ECUs. Each has its own copy of the files, and the stores lie outside those."""

    def __init__(self, corpus, folder, spawn):
        self.folder, self.spawn, self.service = folder, spawn, None
        dbc, old = corpus / "dbc" / "hyundai_2015_ccan.dbc", folder / "o" / "vehicle.toml"
        cli("plan", dbc, "-o", old.parent)
        absent = load_vehicle(old).roles.keys() - {*ECUS, "CGW"}
        edits = "".join(f"\n[nodes.{node}]\nfitted = false\n" for node in sorted(absent))
        old.write_text(
            old.read_text().replace("[nodes.CGW]", "[nodes.CGW]\nfitted = false")
            + edits
            + '\n[stores]\nfolder = "../keys"\n'
        )
        (folder / "next.dbc").write_text(changed_in_five_ways(dbc))
        cli("provision", old)
        cli("plan", folder / "next.dbc", "-o", folder / "n", "--from", old)
        self.messages = {
            mark: next(iter(load_vehicle(folder / mark).buses.values())).messages for mark in "on"
        }
        self.files = shutil.copytree(old.parent, folder / "service") / old.name
        self.marks, self.running = dict.fromkeys(ECUS, "o"), {}
        self.lives, self.restarts = [], defaultdict(list)

    def start(self, nodes):
        names = [*UNCHANGED, "SAS11", "ODS13", "Horn"]
        for node in nodes:
            arguments = self.folder / self.marks[node], node, self.marks[node], *names
            self.running[node] = self.spawn(
                *arguments, command=(sys.executable, "-m", "tests.gateway.updated_ecu")
            )
            self.lives.append((node, self.marks[node], self.running[node]))
        for node in nodes:
            self.running[node].expect("open")

    def start_service(self):
        self.service = self.spawn("keyserver", self.files, *QUIET).expect("started:")
        self.served()

    def served(self):
        until(lambda: not cli_json("keys", "status", self.files)["pending"])

    def update(self, node):
        if node == "service":
            shutil.copy(self.folder / "n" / "vehicle.toml", self.files)
            if self.service:
                cli("keys", "reload", self.files)
                self.served()
            return
        began = stamp()
        self.running[node].kill()
        self.marks[node] = "n"
        self.start([node])
        self.restarts[node].append(range(began - MARGIN, stamp() + MARGIN))
        time.sleep(0.6)

    def cut_power(self):
        for process in filter(None, (*self.running.values(), self.service)):
            process.kill()

    def lines(self, kind):
        """The node, its version, the message, the sender's version, and when it was sent."""
        for node, mark, process in self.lives:
            for name, senders_mark, when in re.findall(rf"{kind} (\w+) (\w) (\d+)\n", process.out):
                yield node, mark, name, senders_mark, int(when)

    def paths(self):
        old, new = self.messages.values()
        return [
            (name, node)
            for name in UNCHANGED
            for node in ECUS
            if node in old[name].receivers and node in new[name].receivers
        ]

    def flows(self, paths):
        since = stamp()
        return until(
            lambda: (
                set(paths) <= {(name, node) for node, _, name, _, when in self.lines("got") if when > since}
            )
        )

    def lost(self, during):
        """Of the unchanged messages, while both their ends ran. Also how many arrived."""
        got = {(name, node, when) for node, _, name, _, when in self.lines("got")}
        sent = [(sender, name, when) for sender, _, name, _, when in self.lines("sent") if when in during]
        due = {
            (name, node, when)
            for sender, name, when in sent
            for each, node in self.paths()
            if each == name and not any(when in gap for gap in self.restarts[sender] + self.restarts[node])
        }
        return sorted(due - got), len(due & got)

    def rescaled_across_versions(self):
        return [line for line in self.lines("got") if line[2] == "SAS11" and line[1] != line[3]]


@pytest.fixture
def hyundai(corpus, tmp_path, open_bus, spawn):
    return Hyundai(corpus, tmp_path, spawn)


ORDERS = {
    "service first": ["service", *ECUS],
    "service last": [*ECUS, "service"],
    "shuffled": Random(3).sample([*ECUS, "service"], 7),
    "service dead": ECUS[::-1],
}


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
def test_an_unchanged_message_is_lost_only_while_its_own_ends_restart(hyundai, order):
    hyundai.start(ECUS)
    if "service" in ORDERS[order]:
        hyundai.start_service()
    hyundai.flows([*hyundai.paths(), ("SAS11", "ACU"), ("ODS13", "ACU"), ("EMS12", "ACU")])
    began = stamp()
    for node in ORDERS[order]:
        hyundai.update(node)
    if hyundai.service:
        hyundai.flows([("SAS11", "ACU"), ("Horn", "ACU"), ("EMS15", "HUD")])
        hyundai.served()
        cli("keys", "finish", hyundai.files)
        until(lambda: not cli_json("keys", "status", hyundai.files)["rotating"])
    during = range(began, stamp())
    hyundai.flows(hyundai.paths())
    lost, arrived = hyundai.lost(during)
    print(f"{order}: {arrived} deliveries, {len(lost)} lost")
    assert (lost, hyundai.rescaled_across_versions()) == ([], [])
    assert arrived > 1000


@pytest.mark.slow
def test_after_a_power_cut_at_each_step_the_vehicle_starts_with_no_service(hyundai):
    hyundai.start(ECUS)
    for step in [*ORDERS["shuffled"], "finish"]:
        hyundai.start_service()
        cli("keys", "finish", hyundai.files) if step == "finish" else hyundai.update(step)
        hyundai.cut_power()
        hyundai.start(ECUS)
        assert hyundai.flows(hyundai.paths())
    assert hyundai.flows([("SAS11", "ACU"), ("Horn", "ACU"), ("EMS15", "HUD")])
    assert hyundai.rescaled_across_versions() == []
