"""DBCs and vehicle.toml in, one validated vehicle out."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path

from dbc.config import rules, schema
from dbc.config.builder import Builder
from dbc.config.defaults import OF_FORMAT
from dbc.config.document import Source
from dbc.database import Database, Location
from dbc.errors import InputError, Problem, VehicleError, check_limit
from dbc.files import read_text
from dbc.formats.databases import is_arxml, read_databases
from dbc.limits import MAX_TOML_BYTES, MAX_VEHICLE_PAYLOAD_BYTES
from dbc.model import Vehicle, beside

SAMPLE_TRUCK = Path(__file__).parents[1] / "truck"


def load_vehicle(path: str | PathLike[str]) -> Vehicle:
    """Raises InputError if a file is unusable, and VehicleError with every problem if it is wrong."""
    vehicle = load_stored_vehicle(path)
    if vehicle.needs_upgrade:
        text = "the session keys of format 1 no longer run; stop the vehicle, and run `secoc upgrade`"
        raise VehicleError([Problem("error", str(vehicle.path), text)])
    return vehicle


def load_stored_vehicle(path: str | PathLike[str]) -> Vehicle:
    """Even one that cannot run, for work on its stores and recordings."""
    path = vehicle_file(path)
    source = Source(path, read_text(path, MAX_TOML_BYTES))
    return build_vehicle(source, source.parse())


def vehicle_file(path: str | PathLike[str]) -> Path:
    return Path(path, "vehicle.toml") if Path(path).is_dir() else Path(path)


def build_vehicle(
    source: Source, document: schema.Document | None, databases: Mapping[str, Database] | None = None
) -> Vehicle:
    if document is None:
        raise VehicleError(source.problems)
    earlier = not OF_FORMAT[document.format].reads_whole_arxml
    files = {
        name: location_of(source.path, bus)._replace(as_before_format_3=earlier)
        for name, bus in document.buses.items()
    }
    vehicle = Builder(source, document, databases or read_databases(files)).vehicle()
    lengths = [message.length for bus in vehicle.buses.values() for message in bus.messages.values()]
    check_limit(source.path, sum(lengths), MAX_VEHICLE_PAYLOAD_BYTES, "bytes in all messages together")
    problems = source.problems + list(dict.fromkeys(rules.problems(vehicle)))
    if any(problem.severity == "error" for problem in problems):
        raise VehicleError(problems)
    return replace(vehicle, problems=tuple(problems))


def location_of(vehicle: Path, bus: schema.BusTable) -> Location:
    first, *others = (beside(vehicle, file) for file in ([bus.dbc] if isinstance(bus.dbc, str) else bus.dbc))
    if others and not all(map(is_arxml, (first, *others))):
        raise InputError(f"{vehicle}: a bus has one DBC, or else only ARXML files; correct its `dbc`")
    return Location(first, bus.cluster, bus.encoding, tuple(others))
