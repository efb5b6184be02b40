"""The service and real agents, joined by channels that take no time. There is no bus and no time protocol."""

import operator

from dbc.model import SERVICE
from dbc.version import version_of
from keymgmt.session import messages
from keymgmt.session.agent import Agent
from keymgmt.session.messages import Kind, Order
from keymgmt.session.needs import needs_of
from keymgmt.session.reports import Reporter
from keymgmt.session.service import Service
from keymgmt.session.wallet import Wallet
from tests.protocol.key_parts import Outbox, Stores
from tests.support import quiet


class Owner:
    labels = {}

    def __init__(self, vehicle):
        self.version, self.observing = version_of(vehicle), False

    keys_changed = drop_runs = staticmethod(quiet)
    converse = staticmethod(operator.call)


class Switchboard:
    def __init__(self, vehicle, running="ABC"):
        self.vehicle, self.stores = vehicle, Stores(vehicle)
        self.now, self.awake, self.agents, self.wallets = 0, True, {}, {}
        self.down, self.up, self.log, self.events = Outbox(), Outbox(), [], []
        self.sizes = []  # of all messages, for the benchmark
        self.start_service()
        self.start(running)

    def start_service(self, vehicle=None):
        options = {"draw": self.stores.draw, "random": self.stores.random, "report": self.events.append}
        store = self.stores[SERVICE]
        self.service = Service(vehicle or self.vehicle, store, channels=self.down, now=self.now, **options)

    def start(self, nodes, vehicle=None):
        vehicle = vehicle or self.vehicle
        for node in nodes:
            role, store = vehicle.roles[node], self.stores[node]
            self.wallets[node] = wallet = Wallet(store, node, needs_of(role))
            options = {"random": self.stores.random, "report": quiet, "reporter": Reporter(role)}
            self.agents[node] = Agent(node, store, wallet, Owner(vehicle), channels=self.up, **options)
            self.agents[node].tick(self.now)
        self.run(0)

    def stop(self, node):
        del self.agents[node]

    def run(self, seconds):
        end = self.now + seconds
        for _ in range(2000):
            self._deliver()
            due = min([self.service.deadline, *(agent.next_tick for agent in self.agents.values())])
            if due > end:
                self.now = end
                return self
            self.now = max(self.now, due)
            for agent in self.agents.values():
                agent.tick(self.now)
            if self.service.deadline <= self.now:
                self.service.tick(self.now, awake=self.awake)
        raise AssertionError("a deadline does not move")

    def told(self, node):
        """What the service has sent to the node since the last call."""
        return " ".join(what for _, what in self.told_when(node))

    def told_when(self, node):
        said = [(round(at, 6), what) for at, whom, what in self.log if whom == node]
        self.log = [entry for entry in self.log if entry[1] != node]
        return said

    def forget(self):
        self.log.clear()
        self.events.clear()
        return self

    def ids(self, node, subject):
        return [key.id for key in self.wallets[node].held(subject)]

    def status(self, field):
        return self.service.status()[field]

    def said(self):
        events, self.events[:] = [f"{event.kind}: {event.detail}" for event in self.events], []
        return events

    def revoke(self, node):
        self.stores[SERVICE].revoke(node)
        self.service.expel(node)
        return self.run(0)

    def _deliver(self):
        while self.up or self.down:
            ups, downs = list(self.up), list(self.down)
            self.sizes += [len(message) for *_, message in ups + downs]
            self.up.clear()
            self.down.clear()
            for node, route, message in ups:
                self.service.receive(node, route, message, self.now)
            for node, route, message in downs:
                kind = Kind(message[1])
                what = Order(messages.PAGE.unpack_from(message, 2)[2]) if kind == Kind.PAGE else kind
                self.log.append((self.now, node, what.name))
                if node in self.agents:
                    self.agents[node].receive(route, message, self.now)
