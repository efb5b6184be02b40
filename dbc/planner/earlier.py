"""The version of a vehicle that an update starts from. Its DBCs may have been overwritten since."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from dbc.config.document import Source
from dbc.config.load import build_vehicle, location_of, vehicle_file
from dbc.database import Location
from dbc.errors import InputError, VehicleError, folded, spelled
from dbc.files import read_text
from dbc.formats.databases import read_database
from dbc.limits import MAX_TOML_BYTES
from dbc.model import Vehicle


class Earlier:
    """`vehicle` is None if the file no longer loads with the DBCs that it names."""

    def __init__(self, path: Path) -> None:
        self.path = vehicle_file(path)
        self.text = read_text(self.path, MAX_TOML_BYTES)
        source = Source(self.path, self.text)
        document = source.parse()
        if document is None or source.problems:
            raise VehicleError(source.problems)
        if document.format == 1:
            raise InputError(
                f"{self.path}: format 1 cannot be updated one ECU at a time; run `secoc upgrade`"
            )
        self.document = document
        self.locations = {name: location_of(self.path, bus) for name, bus in document.buses.items()}
        self.given: set[str] = set()  # the buses for which a DBC was given
        self.vehicle: Vehicle | None = None
        with suppress(InputError):
            self.vehicle = build_vehicle(source, document)

    def adopt(
        self, given: Mapping[str, Location], channels: Mapping[str, str]
    ) -> tuple[dict[str, Location], dict[str, str]]:
        """Every bus's file and channel. A given DBC replaces its forerunner, or else is a new bus."""
        buses = self.document.buses
        located = dict(self.locations)
        all_channels = {
            name: name if bus.channel is None else str(bus.channel) for name, bus in buses.items()
        }
        unclaimed = list(buses)
        for name, location in given.items():
            bus = self._named(name, location, channels[name], unclaimed, all_channels) or self._alike(
                location, unclaimed
            )
            if bus:
                unclaimed.remove(bus)
                self.given.add(bus)
                if (
                    spelled(channels[name], [name, *buses]) is None
                ):  # it is given, and not just to name the bus
                    all_channels[bus] = channels[name]
                located[bus] = location._replace(encoding=location.encoding or buses[bus].encoding)
            elif name in located:
                raise InputError(f"{location.path}: another DBC has replaced the bus {name}; rename this one")
            else:
                located[name], all_channels[name] = location, channels[name]
        return located, all_channels

    def _named(
        self, name: str, location: Location, channel: str, buses: list[str], channels: Mapping[str, str]
    ) -> str | None:
        tables = self.document.buses
        by_channel = (bus for bus in buses if channels[bus] == channel)
        by_file = (
            bus
            for bus in buses
            if folded(self.locations[bus].path.name) == folded(location.path.name)
            and tables[bus].cluster in (None, location.cluster)
        )
        return (
            next(by_channel, None) or spelled(channel, buses) or spelled(name, buses) or next(by_file, None)
        )

    def _alike(self, location: Location, buses: list[str]) -> str | None:
        """A bus of which the DBC has at least half of the listed messages."""
        names = set(map(folded, read_database(location).messages))

        def share(bus: str) -> float:
            listed = self.document.buses[bus].messages
            return sum(folded(name) in names for name in listed) / max(len(listed), 1)

        return max((bus for bus in buses if share(bus) >= 0.5), key=share, default=None)
