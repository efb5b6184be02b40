"""A planned vehicle with live ECUs and a live key service, driven only through commands and `can.Bus`."""

import shutil
from contextlib import ExitStack, closing

import can

from dbc.config.load import load_vehicle
from gateway.daemons.control import ControlServer, socket_path
from gateway.daemons.hosted_service import HostedService
from tests.support import cli, cli_json, frame, message, quiet, until

BRAKE = message("BrakeRequest", 0x100, sender="Cruise", receivers="Brake")
VOLUME = message("Volume", 0x200, sender="Radio", receivers="Brake")
STATUS = message("BrakeStatus", 0x300, sender="Brake", receivers="Cruise")
DBC = "BU_: Brake Cruise Radio\n" + BRAKE + VOLUME + STATUS
REQUEST = frame(0x100, b"stop")


class Garage:
    def __init__(self, folder, dbc=DBC):
        self.folder, self.dbc, self.vehicle = folder, folder / "pt.dbc", folder / "vehicle"
        self.file, self.keys = self.vehicle / "vehicle.toml", self.vehicle / "keys"
        self.running, self._service = {}, ExitStack()
        (folder / "phrase").write_text("correct horse")
        self.plan(dbc)
        cli("provision", self.vehicle)

    def plan(self, dbc, *options):
        self.dbc.write_text(dbc)
        return cli_json("plan", self.dbc, "-o", self.vehicle, *options)

    def edit(self, old, new, file=None):
        text = (file or self.file).read_text()
        assert old in text
        (file or self.file).write_text(text.replace(old, new))

    def copy(self, name):
        """The files and stores as they are now."""
        shutil.copytree(self.vehicle, self.folder / name)
        shutil.copy(self.dbc, self.folder / name)
        self.edit("../pt.dbc", "pt.dbc", self.folder / name / "vehicle.toml")
        return self.folder / name

    def run(self, *arguments, status=0):
        return cli("keys", arguments[0], self.vehicle, *arguments[1:], status=status)

    def with_phrase(self, *arguments, status=0):
        return self.run(*arguments, "--passphrase-file", self.folder / "phrase", status=status)

    def start(self, node, files=None):
        self.stop(node)
        self.running[node] = can.Bus("pt", "secoc", vehicle=files or self.vehicle, node=node, wait=False)
        return self.running[node]

    def stop(self, node):
        if node in self.running:
            self.running.pop(node).shutdown()

    def start_service(self):
        self.stop_service()
        vehicle = load_vehicle(self.file)
        service = self._service.enter_context(closing(HostedService(vehicle, quiet)))
        self._service.enter_context(
            closing(ControlServer(socket_path(vehicle, "@service"), [], service.command))
        )

    def stop_service(self):
        self._service.close()

    def status(self):
        return cli_json("keys", "status", self.vehicle)

    def settle(self):
        """Until the service has told each running ECU all that it has to."""

        def settled():
            status = self.status()
            return not status["rotating"] and self.running.keys().isdisjoint(status["pending"])

        until(settled)

    def close(self):
        for node in list(self.running):
            self.stop(node)
        self.stop_service()


def drained(bus, timeout=0.1):
    return list(iter(lambda: bus.recv(timeout), None))
