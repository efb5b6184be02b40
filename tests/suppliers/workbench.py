"""The mixed vehicle with live ECUs, of which those with a stock stack are the product's own stand-in."""

from collections import defaultdict
from contextlib import ExitStack, closing

import can

from dbc.config.load import load_vehicle
from gateway.daemons.control import ControlServer, socket_path
from gateway.daemons.hosted_service import HostedService
from secoc_tools.suppliers.stock_ecu import StockEcu
from tests.suppliers.mixed import DELIVERY_KEY
from tests.support import cli, cli_json, quiet


class Workbench:
    def __init__(self, path):
        self.path, self.folder = path, path.parent
        self.running, self.taken = {}, defaultdict(list)
        (self.folder / "phrase").write_text("correct horse")
        cli("provision", path)

    def keys(self, command, *arguments, status=0):
        return cli("keys", command, self.path, *arguments, status=status)

    def with_phrase(self, *arguments):
        return self.keys(*arguments, "--passphrase-file", self.folder / "phrase")

    def status(self):
        return cli_json("keys", "status", self.path, status=None)

    def first_load(self, node="Brake", status=0):
        return self.keys("load", node, "--auth-key", self.folder / "delivery.hex", status=status)

    def fit(self, node="Brake", flash="first", kind=StockEcu):
        """Each `flash` is another ECU. The Brake echoes the request."""

        def deliver(message, payload, *_):
            if payload is not None:
                self.taken[node].append(message.name)
                if message.name == "Request":
                    ecu.programs["Status"].set({"Pressure": min(20, message.decode(payload)["Decel"])})

        (folder := self.folder / node / flash).mkdir(parents=True, exist_ok=True)
        self.stop(node)
        ecu = kind(load_vehicle(self.path), node, folder, DELIVERY_KEY, deliver, quiet)
        self.running[node] = ecu.close
        return ecu

    def start(self, node):
        self.stop(node)
        bus = can.Bus("pt", "secoc", vehicle=self.path, node=node, wait=False)
        self.running[node] = bus.shutdown
        return bus

    def start_service(self):
        vehicle = load_vehicle(self.path)
        with ExitStack() as stack:
            service = stack.enter_context(closing(HostedService(vehicle, quiet)))
            stack.enter_context(closing(ControlServer(socket_path(vehicle, "@service"), [], service.command)))
            self.running["@service"] = stack.pop_all().close

    def stop(self, name):
        self.running.pop(name, quiet)()

    def close(self):
        for name in reversed(list(self.running)):
            self.stop(name)
