"""Write a DBC's attributes again in the strict form that every tool reads, however loosely they came."""

import math
import re
from typing import NamedTuple

from dbc.formats.statements import quoted, unquote


class AttributeType(NamedTuple):
    kind: str
    labels: list[str]
    bounds: list[float]

    @classmethod
    def read(cls, kind: str, rest: str) -> "AttributeType | None":
        labels = [unquote(label) for label in re.findall(r'"(?>\\"|[^"])*+"', rest)]
        known = kind.upper() in ("INT", "HEX", "FLOAT", "STRING") or (kind.upper() == "ENUM" and labels)
        bounds = [_number(word) or 0 for word in (*rest.split(), "0", "0")[:2]]
        return cls(kind.upper(), labels, bounds) if known else None

    @property
    def text(self) -> str:
        if self.kind == "ENUM":
            return "ENUM " + ",".join(map(quoted, self.labels))
        return self.kind if self.kind == "STRING" else " ".join([self.kind, *map(self._written, self.bounds)])

    def value(self, written: str, *, default: bool = False) -> str | None:
        """None if it does not fit the type. An enumeration has a label as its default, and else an index."""
        text = unquote(written)
        if self.kind == "STRING" or (self.kind == "ENUM" and default and text != written):
            return quoted(text)
        number = _number(text)
        if self.kind != "ENUM":
            return None if number is None else self._written(number)
        index = (
            self.labels.index(text) if text in self.labels and (text != written or number is None) else number
        )
        if index not in range(len(self.labels)):
            return None
        return quoted(self.labels[int(index or 0)]) if default else str(int(index or 0))

    def _written(self, number: float) -> str:
        return str(number if self.kind == "FLOAT" else int(number))


def _number(text: str) -> float | None:
    try:
        return int(text, 16 if text.lower().startswith("0x") else 10) if len(text) < 40 else None
    except ValueError:
        pass
    try:
        return float(text) if math.isfinite(float(text)) else None
    except ValueError:
        return None
