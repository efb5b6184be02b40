"""Read each bus's file with the reader that its suffix names."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from dbc.database import Database, Location
from dbc.errors import check_limit
from dbc.formats.reader import read_dbc
from dbc.limits import MAX_SIGNALS, MAX_VEHICLE_MESSAGES


def read_databases(files: Mapping[str, Location]) -> dict[str, Database]:
    """One for each bus."""
    databases, messages, signals = {}, 0, 0
    for bus, location in files.items():
        database = databases[bus] = read_database(location)
        messages += len(database.messages)
        signals += sum(len(message.signals) for message in database.messages.values())
        check_limit(location.path, messages, MAX_VEHICLE_MESSAGES, "messages in a vehicle")
        check_limit(location.path, signals, MAX_SIGNALS, "signals in a vehicle")
    if any(is_arxml(location.path) for location in files.values()):
        from dbc.formats import arxml

        arxml.forget()
    return databases


def read_database(location: Location) -> Database:
    if not is_arxml(location.path):
        return read_dbc(location.path, location.encoding)
    from dbc.formats import arxml  # only here, since most vehicles have none

    return arxml.read_arxml(location)


def locations_in(paths: Sequence[Path], encoding: str | None) -> list[Location]:
    """Each bus that one DBC describes, or that some ARXML files do."""
    if not is_arxml(paths[0]):
        return [Location(paths[0], encoding=encoding)]
    from dbc.formats import arxml

    return arxml.buses_in(paths)


def is_arxml(path: Path) -> bool:
    return path.suffix.lower() == ".arxml"
