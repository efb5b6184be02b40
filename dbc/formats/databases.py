"""Read each bus's file with the reader that its suffix names."""

from collections.abc import Mapping
from pathlib import Path

from dbc.database import Database, Location
from dbc.errors import check_limit
from dbc.formats.reader import read_dbc
from dbc.limits import MAX_SIGNALS, MAX_VEHICLE_MESSAGES


def read_databases(files: Mapping[str, Location]) -> dict[str, Database]:
    """One for each bus."""
    databases, messages, signals = {}, 0, 0
    for bus, location in files.items():
        database = databases[bus] = read_database(*location)
        messages += len(database.messages)
        signals += sum(len(message.signals) for message in database.messages.values())
        check_limit(location.path, messages, MAX_VEHICLE_MESSAGES, "messages in a vehicle")
        check_limit(location.path, signals, MAX_SIGNALS, "signals in a vehicle")
    return databases


def read_database(path: Path, cluster: str | None = None, encoding: str | None = None) -> Database:
    if _is_arxml(path):
        from dbc.formats.arxml import read_arxml  # only here, since it loads cantools

        return read_arxml(path, cluster)
    return read_dbc(path, encoding)


def locations_in(path: Path, encoding: str | None) -> list[Location]:
    """Each bus that the file describes."""
    if not _is_arxml(path):
        return [Location(path, encoding=encoding)]
    from dbc.formats.arxml import clusters_in

    clusters = clusters_in(path)
    return [Location(path, cluster) for cluster in clusters] or [Location(path)]


def _is_arxml(path: Path) -> bool:
    return path.suffix.lower() == ".arxml"
