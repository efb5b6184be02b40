"""A `vehicle.toml` that is being edited: what it now means, and what to tell the user about the edits."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from dbc.config import schema
from dbc.config.document import Place, Source
from dbc.config.drafts import Draft
from dbc.config.load import build_vehicle
from dbc.config.resolve import Resolver
from dbc.database import Database
from dbc.errors import VehicleError
from dbc.model import Vehicle
from dbc.planner.editing import Editor


class Revision:
    def __init__(self, editor: Editor, databases: Mapping[str, Database]) -> None:
        self.editor, self._databases = editor, databases
        self._parsed: tuple[str, schema.Document] | None = None
        self.news: dict[str, list[str]] = defaultdict(list)

    def note(self, what: str, labels: list[str]) -> None:
        if labels:
            self.news[what] += labels

    def set_all(self, at: Place, keys: Mapping[str, Any]) -> None:
        for key, value in keys.items():
            self.editor.set((*at, key), value)

    def document(self) -> schema.Document:
        return self._document_of(self.editor.source)

    def resolved(self) -> Resolver:
        document = self._document_of(source := self.editor.source)
        return Resolver(source, document, {bus: self._databases[bus] for bus in document.buses})

    def drafts(self) -> list[Draft]:
        return drafts_of(self.resolved())

    def build(self) -> Vehicle:
        source = self.editor.source
        return build_vehicle(source, self._document_of(source), self._databases)

    def _document_of(self, source: Source) -> schema.Document:
        """Most steps change nothing, so it is parsed only if the text is another."""
        if self._parsed is None or self._parsed[0] != source.text:
            scratch = Source(source.path, source.text)
            if (document := scratch.parse()) is None:
                raise VehicleError(scratch.problems)
            self._parsed = source.text, document
        return self._parsed[1]


def drafts_of(resolved: Resolver) -> list[Draft]:
    return [draft for drafts in resolved.drafts.values() for draft in drafts.values()]
