"""Read vehicle.toml against its schema, collecting every problem with its line."""

import re
import tomllib
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from dbc.config import schema
from dbc.errors import InputError, Problem, Severity, check_limit, spelled, suggest
from dbc.limits import MAX_NESTING, MAX_TOML_MARKS

Place = tuple[str | int, ...]

_KEY = r"""(?:[\w-]++|"(?>\\.|[^"\\])*+"|'[^']*+')"""
_HEAD = re.compile(rf"\s*+(\[{{0,2}})\s*+({_KEY}(?>\s*+\.\s*+{_KEY})*+)\s*+[\]=]")
_STRING_OR_COMMENT = re.compile(
    r"""(?s)"{3}(?>\\.|(?!"{3})[^\\])*+"{0,5}|'{3}(?>(?!'{3}).)*+'{0,5}"""
    r"""|"(?>\\.|[^"\\\n])*+"?|'[^'\n]*+'?|#[^\n]*+"""
)
_TOO_DEEP = re.compile(rf"(?m)(?:^|[\[{{,])[ \t]*+(?:[\w-]++[ \t]*+\.[ \t]*+){{{MAX_NESTING}}}")
_TOO_LONG = re.compile(r"\b0[xob]\w{1000}")
_MAX_PROBLEMS = 1000
_MAX_SUGGESTIONS = 20  # each compares a name with every known one
_BAD_TEXT = "is empty, or has a control character"
_INVALID: Any = object()


class Source:
    """The file's text, and what is wrong with it."""

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.problems: list[Problem] = []
        self.text = text

    def parse(self) -> schema.Document | None:
        """The document without its faulty keys, or None if it cannot do without them."""
        if self.path.suffix.lower() in (".dbc", ".arxml"):
            raise InputError(f"{self.path}: not a vehicle file; make one from it with `secoc plan`")
        self._check_size()
        try:
            data = tomllib.loads(self.text)
        except RecursionError:
            raise InputError(f"{self.path}: a value is nested too deeply; correct it") from None
        except ValueError as error:
            line = re.search(r"at line (\d+)", str(error))
            raise InputError(f"{self.path}{f':{line[1]}' if line else ''}: not valid TOML: {error}") from None
        number = data.get(spelled("format", data) or "")
        if isinstance(number, str):
            raise InputError(
                f"{self.where(('format',))}: format is a number; write it without quotation marks"
            )
        if type(number) is not int:
            raise InputError(f"{self.path}: not a vehicle file; its first key is `format = {schema.FORMAT}`")
        if not 1 <= number <= schema.FORMAT:
            raise InputError(
                f"{self.path}: has format {number!r}, and this secoc reads formats 1 to {schema.FORMAT}; "
                "a newer file needs a newer secoc"
            )
        return self.document(data)

    def document(self, data: dict[str, Any]) -> schema.Document | None:
        cleaned = self._table(data, schema.Document, ())
        if cleaned is not _INVALID and "routes" not in cleaned and spelled("routes", data):
            return None  # what they lend to other buses would be reported as unknown
        try:
            return None if cleaned is _INVALID else msgspec.convert(cleaned, schema.Document)
        except msgspec.ValidationError as error:  # a table's name
            self.report((), f"the name of a table {_BAD_TEXT}" if "regex" in str(error) else str(error))
            return None

    def report(self, at: Place, text: str, severity: Severity = "error") -> None:
        if len(self.problems) >= _MAX_PROBLEMS and severity == "error":
            raise InputError(
                f"{self.where(at)}: {text} (and {_MAX_PROBLEMS} other problems; start with this one)"
            )
        self.problems.append(Problem(severity, self.where(at), text))

    def suggest(self, name: str, known: Iterable[str]) -> str:
        return suggest(name, known) if len(self.problems) < _MAX_SUGGESTIONS else ""

    def where(self, at: Place) -> str:
        place = _spelling(at)
        while place and place not in self._lines:
            place = place[:-1]
        return f"{self.path}:{self._lines[place]}" if place else str(self.path)

    def line(self, at: Place) -> int | None:
        """The first line that names this very place."""
        return self._lines.get(_spelling(at))

    def lines_under(self, at: Place) -> list[int]:
        prefix = _spelling(at)
        return [number for place, number in self._lines.items() if place[: len(prefix)] == prefix]

    @cached_property
    def _lines(self) -> dict[tuple[str, ...], int]:
        lines: dict[tuple[str, ...], int] = {}
        counts: dict[tuple[str, ...], int] = {}
        table: tuple[str, ...] = ()
        for number, line in enumerate(self.text.split("\n"), 1):
            if line and (head := _HEAD.match(line)):
                place = tuple(key.strip("\"' ").casefold() for key in re.findall(_KEY, head[2]))
                if head[1] == "[[":
                    counts[place] = counts.get(place, -1) + 1
                    place += (str(counts[place]),)
                table, place = (place, place) if head[1] else (table, table + place)
                for depth in range(len(place)):
                    lines.setdefault(place[: depth + 1], number)
        return lines

    def _check_size(self) -> None:
        """Before tomllib sees it, which has no limits of its own."""
        bare = _STRING_OR_COMMENT.sub(lambda found: "_" + "\n" * found[0].count("\n"), self.text)
        check_limit(self.path, sum(map(bare.count, "=.[{")), MAX_TOML_MARKS, "keys, tables and points")
        for pattern, text in (
            (_TOO_DEEP, f"a key is nested deeper than {MAX_NESTING} levels"),
            (_TOO_LONG, "a number is far too long"),
        ):
            if found := pattern.search(bare):
                line = bare.count("\n", 0, found.end()) + 1
                raise InputError(f"{self.path}:{line}: {text}; correct it")

    def _table(self, data: Any, kind: type[msgspec.Struct], at: Place) -> Any:
        if not isinstance(data, dict):
            self.report(at, f"{at[-1]} must be a table")
            return _INVALID
        fields = _fields(kind)
        cleaned, seen = {}, set()
        for written, value in data.items():
            key = written.strip().lower()
            if key not in fields:
                self.report((*at, written), f"unknown key {written!r}{suggest(written, fields)}")
            elif key in seen:
                self.report((*at, written), f"{key} is set twice; remove one")
            elif (value := self._value(value, *fields[key], (*at, key))) is not _INVALID:
                cleaned[key] = value
            seen.add(key)
        required = [key for key, (field, _) in fields.items() if field.required]
        for key in required:
            if key not in seen:
                self.report(at, f"the key {key} is missing")
        return cleaned if all(key in cleaned for key in required) else _INVALID

    def _value(self, value: Any, field: msgspec.structs.FieldInfo, info: inspect.Type, at: Place) -> Any:
        if isinstance(value, list | dict) and (most := getattr(info, "max_length", None)):
            check_limit(self.where(at), len(value), most, str(at[-1]))
        if isinstance(info, inspect.StructType):
            return self._table(value, info.cls, at)
        if isinstance(info, inspect.DictType) and isinstance(info.value_type, inspect.StructType):
            if isinstance(value, dict):
                tables = {name: self._table(v, info.value_type.cls, (*at, name)) for name, v in value.items()}
                return _INVALID if _INVALID in tables.values() else tables
        elif isinstance(info, inspect.ListType) and isinstance(info.item_type, inspect.StructType):
            if isinstance(value, list):
                rows = [self._table(row, info.item_type.cls, (*at, n)) for n, row in enumerate(value)]
                return _INVALID if _INVALID in rows else rows
        elif isinstance(value, str):
            value = value.strip().lower() if isinstance(info, inspect.LiteralType) else value.strip()
        try:
            msgspec.convert(value, field.type)
        except msgspec.ValidationError as error:
            why = str(error).replace(" | null", "").replace("`", "").replace("object", "table")
            if "regex" in why:
                why = "it is not as `plan` wrote it" if at[-1] == "meaning" else f"a name in it {_BAD_TEXT}"
                why = "a serial number is written in hex" if at[-1] == "barred" else why
                why = "the name is empty; give one" if value == "" else why
            if isinstance(info, inspect.LiteralType):
                why = f"{value!r} is not known{suggest(str(value), map(str, info.values))}"
            self.report(at, f"{at[-1]}: {why}")
            return _INVALID
        return value


def _spelling(at: Place) -> tuple[str, ...]:
    return tuple(str(part).strip().casefold() for part in at)


@cache
def _fields(kind: type[msgspec.Struct]) -> dict[str, tuple[msgspec.structs.FieldInfo, inspect.Type]]:
    infos = (inspect.type_info(field.type) for field in msgspec.structs.fields(kind))
    plain = (info.types[0] if isinstance(info, inspect.UnionType) else info for info in infos)
    return {f.encode_name: (f, info) for f, info in zip(msgspec.structs.fields(kind), plain, strict=True)}
