"""The real commands in a random order, with ECUs and the service on and off. Most may refuse; none may harm."""

import json
import re
import shutil
import time
import tomllib
from collections import defaultdict
from contextlib import suppress
from random import Random

import can
import pytest

from dbc.errors import SecocError
from tests.support import arrives, cli, frame, message

NODES = ("Brake", "Cruise", "Radio")
IDS = {"BrakeRequest": 0x100, "Volume": 0x200, "BrakeStatus": 0x300, "Lamp": 0x400}
SERVICE = "@service"
SETTLING_S = 0.15


class Mechanic:
    """Each `do_` method is one step. What he expects comes from his own DBCs, and not from secoc."""

    def __init__(self, garage, seed):
        self.garage, self.random = garage, Random(seed)
        self.design = {
            "BrakeRequest": ("Cruise", "Brake", 4),
            "Volume": ("Radio", "Brake", 4),
            "BrakeStatus": ("Brake", "Cruise", 4),
        }
        self.versions = [(garage.file.read_text(), self.design)]
        self.open_designs = [self.design]  # since the last finished update
        self.backups, self.made = [], 0
        self.stores, self.retired = self.read_stores(), set()
        self.holders, self.served, self.allowed = defaultdict(set), {}, {}
        self.accepted()
        self.check_holders()

    def attempt(self, *arguments):
        return self.garage.run(*arguments, status=None).exit_code == 0

    def node(self):
        return self.random.choice(NODES)

    def output(self):
        """Mostly a new file, and now and then one that must not be replaced."""
        self.made += 1
        precious = [self.garage.file, *(self.garage.keys / name / "store.json" for name in self.stores)]
        return self.random.choice([self.garage.folder / f"{self.made}.out"] * 12 + precious)

    def write_dbc(self, design):
        self.design = design
        self.open_designs.append(design)
        rows = [message(name, IDS[name], size, a, b) for name, (a, b, size) in design.items()]
        self.garage.dbc.write_text(f"BU_: {' '.join(NODES)}\n{''.join(rows)}")

    def do_edit(self):
        design, name = dict(self.design), self.random.choice(list(IDS))
        if name in design and len(design) > 2 and self.random.random() < 0.3:
            del design[name]
        else:
            design[name] = *self.random.sample(NODES, 2), self.random.choice((4, 4, 3))
        self.write_dbc(dict(self.random.sample(list(design.items()), len(design))))

    def do_swap_data_ids(self):
        text = self.garage.file.read_text()
        ids = re.findall(r"data_id = \w+\n", text)
        self.garage.file.write_text(re.sub(r"data_id = \w+\n", lambda _: ids.pop(), text))

    def do_plan(self, *options):
        if cli("plan", self.garage.dbc, "-o", self.garage.vehicle, *options, status=None).exit_code == 0:
            self.versions.append((self.garage.file.read_text(), self.design))

    def do_plan_afresh(self):
        self.do_plan("--fresh")

    def do_update(self):
        self.do_edit()
        self.do_plan()
        self.do_reload()

    def do_roll_back(self):
        text, design = self.random.choice(self.versions)
        self.garage.file.write_text(text)
        self.write_dbc(design)
        self.do_reload()

    def do_provision(self):
        if cli("provision", self.garage.vehicle, status=None).exit_code == 0:
            self.accepted()

    def do_reload(self):
        if self.attempt("reload"):
            self.accepted()

    def do_finish(self):
        reloaded = self.attempt("reload")
        if self.attempt("finish", "--force") and reloaded:
            self.accepted()
            self.open_designs = [self.design]

    def do_rotate(self):
        self.attempt("rotate", *self.random.choice([(), ["--force"]]))

    def do_revoke(self):
        self.attempt("revoke", self.node())

    def do_replace(self, node=None):
        self.garage.stop(node := node or self.node())
        if self.attempt("replace", node):
            self.replaced |= {(node, node), (SERVICE, node)}

    def do_back_up(self):
        if self.garage.with_phrase("backup", "-o", file := self.output(), status=None).exit_code == 0:
            self.backups.append((file, list(self.open_designs)))

    def do_restore(self):
        if self.backups:
            file, designs = self.random.choice(self.backups)
            self.garage.stop_service()
            if self.random.random() < 0.7:
                self.do_plan()
                shutil.rmtree(self.garage.keys / SERVICE)
                self.replaced |= {(SERVICE, node) for node in NODES}
                self.served = {key: name for key, name in self.served.items() if isinstance(key, int)}
                if self.garage.with_phrase("restore", file, status=None).exit_code:
                    self.garage.with_phrase("restore", file, *(f"--revoke={node}" for node in NODES))
            self.garage.with_phrase("restore", file, status=None)
            self.open_designs += designs
            self.do_start_service()

    def do_recover(self):
        if self.attempt("recover"):
            self.replaced |= {(SERVICE, node) for node in NODES}

    def do_export(self):
        if self.attempt("export", self.node(), "-o", file := self.output()):
            assert not [key for key in self.retired if key.to_bytes(4) in file.read_bytes()]

    def do_start(self):
        for node in self.random.sample(NODES, 2):
            with suppress(can.CanInitializationError):
                self.accepted(node, self.garage.start(node).status()["blocked"])

    def do_stop(self):
        self.garage.stop(self.node())

    def do_start_service(self):
        with suppress(SecocError):
            self.garage.start_service()
            self.accepted()

    def do_stop_service(self):
        self.garage.stop_service()

    def accepted(self, node=SERVICE, blocked=()):
        """The files are in use, so each key that they name serves that message."""
        listed = tomllib.loads(self.garage.file.read_text())["buses"]["pt"]["messages"]
        names = {keys["data_id"]: name for name, keys in listed.items() if name in self.design}
        for subject, keys in self.read_stores()[node]["keys"].items():
            name = names.get(data_id_of(subject))
            if name and f"pt/{name}" not in blocked and node in (SERVICE, *self.design[name][:2]):
                assert {self.served.setdefault(key, name) for key in keys} <= {name}
                assert self.served.setdefault(subject, name) == name

    def read_stores(self):
        stores = {}
        for name in (SERVICE, *NODES):
            content = json.loads((self.garage.keys / name / "store.json").read_text())["content"]
            if name == SERVICE:
                held = {s: (k["current"], k["next"]) for s, k in content["ledger"]["keys"].items()}
            else:
                held = content.get("holdings", {}).get("keys", {})
            keys = {subject: {key["id"] for key in each if key} for subject, each in held.items()}
            stores[name] = {"keys": keys, "devices": content["devices"]}
        return stores

    def step(self, action):
        self.replaced = set()
        backups = {file: file.read_bytes() for file, _ in self.backups}
        action()
        before, self.stores = self.stores, self.settled_stores()
        assert all(file.read_bytes() == content for file, content in backups.items())
        for name, store in self.stores.items():
            assert self.retired.isdisjoint(ids_in(store) - ids_in(before[name])), f"{name}: a key is back"
            for node, record in before[name]["devices"].items():
                is_kept = store["devices"].get(node) == record or (name, node) in self.replaced
                assert is_kept or action == self.do_revoke, f"{name} has lost the device key of {node}"
        self.retired |= ids_in(before[SERVICE]) - ids_in(self.stores[SERVICE])
        self.check_holders()

    def settled_stores(self):
        deadline = time.monotonic() + SETTLING_S
        while self.garage.running and time.monotonic() < deadline:
            result = self.garage.run("status", "--json", status=None)
            status = json.loads(result.stdout) if result.exit_code == 0 else {}
            if not status.get("rotating") and self.garage.running.keys().isdisjoint(
                status.get("pending", ())
            ):
                break
        return self.read_stores()

    def check_holders(self):
        """A key is for the ends that its message has had since before the key was made."""
        for name, store in self.stores.items():
            for subject, keys in store["keys"].items():
                if owner := self.served.get(subject):
                    ends = {end for each in self.open_designs if owner in each for end in each[owner][:2]}
                    for key in keys:
                        self.allowed[key] = self.allowed.get(key, {SERVICE}) | ends
                        assert name in self.allowed[key], f"{name} holds the key of {owner}"

    def mend(self):
        """The manual's way back to a vehicle that works, from any state."""
        self.garage.close()
        self.do_plan_afresh()
        self.garage.start_service()
        self.accepted()
        for node in NODES:
            self.do_replace(node)
        ecus = {node: self.garage.start(node) for node in NODES}
        self.garage.settle()
        self.accepted()  # only now are the new keys sure to be made
        self.garage.run("finish", "--force")
        for name, (sender, receiver, size) in self.design.items():
            assert arrives(ecus[sender], ecus[receiver], frame(IDS[name], bytes(size)))


def data_id_of(subject):
    found = re.fullmatch(r"message/(\d+)", subject)
    return found and int(found[1])


def ids_in(store):
    return set().union(*store["keys"].values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 40))]
)
def test_keys_stay_with_their_messages_never_return_and_are_never_lost(garage, seed):
    mechanic = Mechanic(garage, seed)
    steps = [name for name in vars(Mechanic) if name.startswith("do_")]
    steps += ["do_start", "do_start_service", "do_update"] * 2
    for name in mechanic.random.sample(steps * 2, 2 * len(steps)):
        print(name)
        mechanic.step(getattr(mechanic, name))
    mechanic.step(mechanic.mend)
    assert len(mechanic.allowed) > len(mechanic.design)
