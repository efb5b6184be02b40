"""Change a vehicle.toml as its author would, leaving every other line and comment as it is."""

from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Table

from dbc.config.document import Place, Source
from dbc.errors import spelled
from dbc.planner.toml_text import value_text


class Editor:
    """A place is matched in any letter case, as the loader matches it."""

    def __init__(self, path: Path, text: str) -> None:
        # tomlkit would put a new key on a last line that has no end.
        self._path, self._document = path, tomlkit.parse(text.removesuffix("\n") + "\n")

    @property
    def text(self) -> str:
        return self._document.as_string()

    @property
    def source(self) -> Source:
        return Source(self._path, self.text)

    def get(self, at: Place) -> Any:
        found: Any = self._document
        for name in at:
            key = name if isinstance(name, int) else spelled(name, found)
            if key is None:
                return None
            found = found[key]
        return found

    def set(self, at: Place, value: object) -> None:
        """Tables on the way are made if they are missing."""
        if self.get(at) == value:
            return
        if self.get(at[:-1]) is None:
            self.set(at[:-1], {})
        table, key = self.get(at[:-1]), str(at[-1])
        item = tomlkit.inline_table() if value == {} else tomlkit.value(value_text(value))
        if written := spelled(key, table):
            table[written] = item
            return
        # tomlkit counts the comments above the next table as the end of this one.
        body = table.value.body if isinstance(table, Table) else []
        trailing = []
        while body and body[-1][0] is None:
            trailing.append(body.pop())
        table[key] = item
        body += reversed(trailing)

    def remove(self, at: Place) -> None:
        """A table with a header goes with the comments above it."""
        lines, number = self.text.split("\n"), self.source.line(at)
        if number and lines[number - 1].lstrip().startswith("["):
            start, end = _above(lines, number - 1), _next_table(lines, number)
            self._document = tomlkit.parse("\n".join(lines[:start] + lines[end:]))
        else:
            table = self.get(at[:-1])
            del table[at[-1] if isinstance(at[-1], int) else spelled(at[-1], table)]

    def add(self, text: str, after: Place = ()) -> None:
        """Put tables behind the last that lies under `after`."""
        lines = self.text.split("\n")
        end = _next_table(lines, max(self.source.lines_under(after), default=len(lines)))
        self._document = tomlkit.parse("\n".join([*lines[:end], text.rstrip("\n"), *lines[end:]]))


def _next_table(lines: list[str], start: int) -> int:
    """Where the next table begins, with its comments, or else where the text ends."""
    headers = (at for at in range(start, len(lines)) if lines[at].lstrip().startswith("["))
    return _above(lines, next(headers, len(lines)))


def _above(lines: list[str], header: int) -> int:
    while header and lines[header - 1].lstrip().startswith("#"):
        header -= 1
    while header and not lines[header - 1].strip():
        header -= 1
    return header
