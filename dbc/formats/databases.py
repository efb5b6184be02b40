"""Read each bus's file with the reader that its suffix names."""

from collections.abc import Mapping
from pathlib import Path

from dbc.database import Database
from dbc.errors import check_limit
from dbc.formats.reader import read_dbc
from dbc.limits import MAX_SIGNALS, MAX_VEHICLE_MESSAGES


def read_databases(files: Mapping[str, tuple[Path, str | None]]) -> dict[str, Database]:
    """One for each bus, from its file and the cluster in that."""
    databases, messages, signals = {}, 0, 0
    for bus, (path, cluster) in files.items():
        database = databases[bus] = read_database(path, cluster)
        messages += len(database.messages)
        signals += sum(len(message.signals) for message in database.messages.values())
        check_limit(path, messages, MAX_VEHICLE_MESSAGES, "messages in a vehicle")
        check_limit(path, signals, MAX_SIGNALS, "signals in a vehicle")
    return databases


def read_database(path: Path, cluster: str | None = None) -> Database:
    if path.suffix.lower() == ".arxml":
        from dbc.formats.arxml import read_arxml  # only here, since it loads cantools

        return read_arxml(path, cluster)
    return read_dbc(path)
