"""The service and its agents, exchanging whole messages on an injected clock."""

from collections import deque
from itertools import pairwise
from random import Random

from dbc.config.load import load_vehicle
from keymgmt.hsm import HsmError
from keymgmt.hsm.openssl import OpensslHsm, OpensslKey
from keymgmt.session.v1.agent import Agent
from keymgmt.session.v1.keyring import Keyring
from keymgmt.session.v1.protocol import Kind
from keymgmt.session.v1.service import Service
from keymgmt.store import Contents, KeyStore
from tests.support import message, write_vehicle

DBC = message("AtoB", 1) + message("Sealed", 2, 16) + message("BtoC", 3, sender="B", receivers="C")
TOML = 'data_bitrate = 2_000_000\nmessages = { AtoB = {}, BtoC = {}, Sealed = { algorithm = "gcm" } }\n'
TICK_S = 1 / 64  # exact in binary, so that times can be compared


class Hsm(OpensslHsm):
    """Knows which volatile keys are alive, and fails after `uses_left` operations."""

    def __init__(self):
        super().__init__({}, None)
        self.alive, self.uses_left, self.uses = set(), None, 0

    def import_key(self, material, use):
        self.alive.add(key := Key(self, material, use))
        return key

    def load(self, record, use):
        return Key(self, bytes.fromhex(record), use, stored=True)


class Key(OpensslKey):
    def __init__(self, hsm, material, use, stored=False):
        super().__init__(material)
        self.hsm, self.use, self.stored = hsm, use, stored

    def cmac(self, data):
        self.check()
        return super().cmac(data)

    def wrap(self, key):
        self.check()
        key.check()
        return super().wrap(key)

    def unwrap(self, wrapped, use, *, exportable=False):
        self.check()
        return self.hsm.import_key(super().unwrap(wrapped, use).export(), use)

    def destroy(self):
        self.hsm.alive.remove(self)

    def check(self):
        assert self.stored or self in self.hsm.alive
        self.hsm.uses += self.stored
        if self.hsm.uses_left is not None:
            self.hsm.uses_left -= 1
            if self.hsm.uses_left < 0:
                raise HsmError("gone")


class Wire:
    def __init__(self, network, up):
        self.network, self.up = network, up

    def send(self, node, route, data):
        self.network.log.append((self.network.now, node, Kind(data[1]), route, data))
        self.network.flying.append((self.up, node, route, data))

    def sending(self, node, patience_s):
        self.network.patience[node] = patience_s
        return node in self.network.busy


class Network:
    def __init__(self, folder, settings="", toml=TOML, dbc=DBC):
        self.folder, self.random, self.now = folder, Random(1), 1.0
        self.vehicle = load_vehicle(
            write_vehicle(folder, toml, dbc, f'[key_service]\nnode = "S"\n{settings}')
        )
        self.store = KeyStore(Contents("S", ""), Hsm())
        for name in self.vehicle.roles.keys() - {"S"}:
            self.store.keep_device(name, name.encode() * 16, name.lower().encode() * 16)
        self.flying, self.log, self.events, self.syncs = deque(), [], [], []
        self.agents, self.rings, self.hsms, self.changes = {}, {}, {}, {}
        self.cut, self.lose, self.busy, self.keys_left = set(), set(), set(), 10**6
        self.patience = {}
        self.start_service()

    def start_service(self):
        wire, report = Wire(self, False), self.events.append
        self.service = Service(
            self.vehicle,
            self.store,
            self.draw(1 + len(self.vehicle.groups)),
            draw=self.draw,
            channels=wire,
            broadcast=self.broadcast,
            random=self.random.randbytes,
            report=report,
            now=self.now,
        )

    def start(self, *names, vehicle=None, hsm=None):
        for name in names:
            self.hsms[name], self.changes[name] = hsm or Hsm(), []
            self.rings[name] = Keyring(lambda name=name: self.changes[name].append(self.now))
            store, role = KeyStore(self.store.contents, self.hsms[name]), (vehicle or self.vehicle).role(name)
            self.agents[name] = Agent(
                role, store, self.rings[name], 1, Wire(self, True), self.random.randbytes, self.events.append
            )
        return self

    def draw(self, count):
        if count > self.keys_left:
            return None
        self.keys_left -= count
        return [self.store.hsm.import_key(self.random.randbytes(16), None) for _ in range(count)]

    def broadcast(self, frame):
        self.syncs.append((self.now, frame))
        for name, agent in self.agents.items():
            if name not in self.cut and "sync" not in self.lose:
                agent.sync(frame, self.now)

    def revoke(self, name):
        self.store.revoke(name)
        self.service.expel(name)

    def run(self, seconds):
        """Each machine is ticked only when its deadline says so."""
        until = self.now + seconds
        while True:
            for _ in range(1000):
                due = [m for m in (self.service, *self.agents.values()) if m and m.deadline <= self.now]
                if due:
                    due[0].tick(self.now)
                elif self.flying:
                    self.deliver(*self.flying.popleft())
                else:
                    break
            else:
                raise AssertionError("a deadline never moves")
            if self.now >= until:
                return self
            self.now += TICK_S

    def deliver(self, up, node, route, data):
        if node in self.cut or data[1] in self.lose:
            return
        if up and self.service:
            self.service.receive(node, route, data, self.now)
        elif not up and node in self.agents:
            self.agents[node].receive(route, data, self.now)

    def sent(self, kind, node="A", since=0):
        return [entry for entry in self.log if entry[0] >= since and entry[1:3] == (node, kind)]

    def last(self, kind, node="A"):
        return self.sent(kind, node)[-1][4]

    def times(self, kind, node="A", since=0):
        return [entry[0] - since for entry in self.sent(kind, node, since)]

    def group(self, name):
        return self.vehicle.buses["pt"].messages[name].group

    def sending(self, name):
        held = self.rings[self.group(name).sender].sending(self.group(name))
        return held and held.key.export()

    def receiving(self, name):
        return [
            held.key.export()
            for held in self.rings[self.group(name).receivers[0]].receiving(self.group(name))
        ]

    def talking(self, *names):
        return all(self.sending(name) in self.receiving(name) for name in names or ("AtoB", "BtoC", "Sealed"))

    def said(self, kind):
        return [(event.node, event.reason or event.detail) for event in self.events if event.kind == kind]


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


def proof_in_hand(net, node="A"):
    net.lose = {Kind.PROOF}
    net.start(node).run(0.05)
    net.lose = set()
    return net.last(Kind.PROOF, node)
