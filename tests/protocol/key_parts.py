"""What the tests of a node's and the service's side of the key protocol share. There is no bus."""

from functools import cache
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from dbc.config.load import load_vehicle
from dbc.model import SERVICE
from keymgmt.hsm import POOL_USE, HsmError
from keymgmt.session.disk import Disk
from keymgmt.session.issuer import Issuer, start_ledger
from keymgmt.session.needs import Files
from secoc_tools.simulation.hardware import Hardware
from tests.support import message, write_vehicle

DOOR, LOCK = "message/1", "message/2"
DBC = "BU_: A B C\n" + message("Door", 0x100) + message("Lock", 0x110, sender="B", receivers="C")
DBC += message("Secret", 0x120)
BUS = 'timekeepers = ["A"]\ndata_bitrate = 2_000_000\n'
STORED = "messages.Door.data_id = 1\nmessages.Lock.data_id = 2\n"
VOLATILE = 'messages.Secret = { data_id = 3, algorithm = "gcm" }\n'
INSTANT = 1e-6


@cache
def vehicle_of(toml=STORED, top="", dbc=DBC):
    """A sends Door and Secret to B, and B sends Lock to C."""
    with TemporaryDirectory() as folder:
        return load_vehicle(write_vehicle(Path(folder), BUS + toml, dbc, f'key_service.node = "S"\n{top}'))


class CountingHardware(Hardware):
    """It knows which of its session keys are still open."""

    def __init__(self, owner):
        super().__init__(owner, lambda: 0)
        self.made = []

    @property
    def open_keys(self):
        return sum(not key._destroyed for key in self.made)

    def import_key(self, material, use):
        self.made.append(super().import_key(material, use))
        return self.made[-1]


class Stores:
    """As `provision` leaves them. `keys_left` is what the pool still has."""

    def __init__(self, vehicle):
        self.random, self.keys_left = Random(0).randbytes, 1000
        self.hardware = {name: CountingHardware(name) for name in (SERVICE, *"ABC")}
        for node in "ABC":
            records = self.random(16).hex(), self.random(16).hex()
            for owner in (SERVICE, node):
                self[owner].set_device(node, records)
        self[SERVICE].set_device(SERVICE, (self.random(16).hex(), self.random(16).hex()))
        start_ledger(self[SERVICE], self.draw)
        issuer = self.issuer(vehicle)
        issuer.save(issuer.complete()[0])
        for node in issuer.needs.by_node:
            self[node].set_holdings(issuer.holdings_for(node, self[node].holdings))
        issuer.close()

    def __getitem__(self, owner):
        return self.hardware[owner].keys

    @property
    def ledger(self):
        return self[SERVICE].ledger

    def issuer(self, vehicle):
        return Issuer(self[SERVICE], Files(vehicle), self.draw, self.random)

    def draw(self, count):
        if count > self.keys_left:
            return None
        self.keys_left -= count
        return [self.hardware[SERVICE].import_key(self.random(16), POOL_USE) for _ in range(count)]


class Outbox(list):
    """Channels that only note what is sent, as (node, route, message)."""

    busy = False

    def send(self, node, route, message):
        self.append((node, route, message))

    def sending(self, node, patience_s):
        self.patience_s = patience_s
        return self.busy


def is_destroyed(key):
    try:
        key.cmac(b"")
    except (AssertionError, HsmError):
        return True
    return False


class SlowDisk(Disk):
    """Its writes end only when they are waited for."""

    def __init__(self):
        self.writes = []

    @property
    def busy(self):
        return bool(self.writes)

    def write(self, work, then):
        self.writes.append((work, then))

    def wait(self):
        while self.writes:
            work, then = self.writes.pop(0)
            then(work())
