"""docs/migration.md on Hyundai's bus, with a process for each ECU and half of the ECUs legacy."""

import math
import shutil
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import cantools
import pytest

from dbc.config.load import load_vehicle
from tests.manual.chatter import TICKS_PER_S
from tests.manual.pages import blocks, shell
from tests.support import QUIET, ROOT, cli_json, until

pytestmark = [pytest.mark.slow, pytest.mark.alone]

OBSERVE, ENFORCE = "vehicle/observe.toml", "vehicle/vehicle.toml"
UNWRITTEN_S = 1.5  # a program that is killed has not printed its latest ticks


class Life(NamedTuple):
    file: str
    process: object
    end: float = math.inf

    @property
    def ticks(self):
        start = float(self.process.out.split(maxsplit=2)[1])
        return range(int(start * TICKS_PER_S) + 2, int((self.end - UNWRITTEN_S) * TICKS_PER_S))

    @property
    def frames(self):
        rows = map(str.split, self.process.out.splitlines()[1:-1])
        return [(int(can_id), bytes.fromhex(data), int(tick)) for _, can_id, data, tick in rows]


class Fleet:
    def __init__(self, spawn):
        self._spawn, self.lives = spawn, defaultdict(list)

    def start(self, file, *nodes):
        command = (sys.executable, "-m", "tests.manual.chatter")
        process = self._spawn("chassis.dbc", file, *nodes, command=command, env={"PYTHONPATH": str(ROOT)})
        for node in nodes:
            self.lives[node].append(Life(file, process))
        return process

    def kill(self, node):
        life = self.lives[node][-1]
        assert life.process.popen.poll() is None, life.process.err
        self.lives[node][-1] = life._replace(end=time.monotonic())
        life.process.kill()
        return life.file

    def move(self, nodes, file):
        for node in nodes:
            self.kill(node)
            self.start(file, node).expect("up ")

    def lose_the_time(self, timekeepers, restarted):
        """For longer than a run is trusted. One observing ECU restarts meanwhile."""
        files = {node: self.kill(node) for node in timekeepers}
        time.sleep(4)
        self.move([restarted], OBSERVE)
        time.sleep(3)
        for process in [self.start(file, node) for node, file in files.items()]:
            process.expect("up ")


def test_there_and_back(tmp_path, monkeypatch, corpus, spawn):
    monkeypatch.chdir(tmp_path)
    shutil.copy(corpus / "dbc" / "hyundai_2015_ccan.dbc", "chassis.dbc")
    messages = cantools.database.load_file("chassis.dbc", strict=False).messages
    nodes = sorted({node for message in messages for node in (*message.senders, *message.receivers)})
    legacy = nodes[1::2] if "CGW" in nodes[::2] else nodes[::2]
    plan, copy, status = blocks("migration.md", "sh")
    copy, serve = copy.splitlines()
    shell(plan.replace("Dashboard", ",".join(legacy)) + copy)
    vehicle = load_vehicle(Path(ENFORCE))
    timekeepers = vehicle.domains[0].timekeepers[:2]
    ours = [*timekeepers, *(node for node in nodes if node in vehicle.roles and node not in timekeepers)]
    half = len(ours) // 2

    spawn("bus").expect("istening")
    fleet = Fleet(spawn)
    plain = [node for node in nodes if node not in ours]
    for process in [fleet.start("plain", *plain), *(fleet.start("plain", node) for node in ours)]:
        process.expect("up ")

    def with_the_service(is_done):
        service = spawn(*serve.split()[1:], *QUIET).expect("started:")
        until(lambda: is_done(cli_json(*status.split()[1:], status=None)["observing"]))
        service.kill()  # since it keeps the time too

    fleet.move(ours[:half], OBSERVE)
    fleet.lose_the_time(timekeepers, ours[2])
    fleet.move(ours[half:], OBSERVE)
    receivers = {node for node in ours if vehicle.roles[node].receives}
    with_the_service(lambda observing: set(observing) == receivers)
    fleet.lose_the_time(timekeepers, ours[3])
    fleet.move(ours[:half], ENFORCE)
    fleet.lose_the_time(timekeepers, ours[-1])
    fleet.move(ours[half:], ENFORCE)
    with_the_service(lambda observing: not observing)
    fleet.move(ours, OBSERVE)
    fleet.lose_the_time(timekeepers, ours[4])
    fleet.move(ours[half:], "plain")
    fleet.lose_the_time(timekeepers, ours[5])
    fleet.move(ours[:half], "plain")
    time.sleep(2 * UNWRITTEN_S)
    for node in nodes:
        fleet.lives[node][-1] = fleet.lives[node][-1]._replace(end=time.monotonic())

    lengths = {message.frame_id: message.length for message in messages}
    heard = fleet.lives[legacy[0]][0].frames
    assert all(data == data[:1] * lengths[can_id] for can_id, data, _ in heard)
    assert {can_id for can_id, *_ in heard} == {each.frame_id for each in messages if each.senders[0] in ours}

    owed, lost = 0, []
    sent = {
        node: {t for life in fleet.lives[node] if life.file != ENFORCE for t in life.ticks} for node in nodes
    }
    for node in (*ours, legacy[0]):
        for life in (life for life in fleet.lives[node] if life.file != ENFORCE):
            got = {(can_id, tick - (tick - data[0]) % 256) for can_id, data, tick in life.frames}
            for message in messages:
                sender = message.senders[0]
                if sender != node and (node in message.receivers if node in ours else sender in ours):
                    ticks = sent[sender].intersection(life.ticks)
                    owed += len(ticks)
                    lost += [
                        (node, life.file, message.name, t) for t in ticks if (message.frame_id, t) not in got
                    ]
    print(len(ours), "ECUs with secoc;", owed, "deliveries")
    assert (lost[:20], owed > 10_000) == ([], True)
