"""Write a plan as TOML that a person would enjoy editing. tomlkit quotes every name and string."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import tomlkit

from dbc.frames import EXTENDED, ID_MASK, MAX_STANDARD_ID

Notes = Mapping[tuple[str | int, ...], list[str]]  # the comment lines above a table or a key


_WIDTH = 100


class Hex(int):
    """An id, which reads better in hex."""

    @classmethod
    def of_frame(cls, can_id: int) -> "Hex":
        """Only an extended id that would fit 11 bits needs its flag."""
        return cls(can_id & ~EXTENDED if (can_id & ID_MASK) > MAX_STANDARD_ID else can_id)


def toml_text(document: Mapping[str, Any], notes: Notes) -> str:
    return "\n".join([*_comments(notes, ()), *_table(document, (), notes)]) + "\n"


def _table(table: Mapping[str, Any], at: tuple[str | int, ...], notes: Notes) -> Iterator[str]:
    nested = {key: value for key, value in table.items() if isinstance(value, dict) or key == "routes"}
    for key, value in table.items():
        if key not in nested:
            yield from _comments(notes, (*at, key))
            yield f"{_key(key)} = {value_text(value)}"
    for key, value in nested.items():
        path = ".".join(_key(str(part)) for part in (*at, key))
        if isinstance(value, list):
            for number, row in enumerate(value):
                yield from ("", *_comments(notes, (key, number)), f"[[{path}]]", *_dotted(row))
            continue
        if not value or not all(isinstance(inner, dict) for inner in value.values()):
            yield from ("", *_comments(notes, (*at, key)), f"[{path}]")
        yield from _table(value, (*at, key), notes)


def _dotted(row: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{_key(key)}.")
        else:
            yield f"{prefix}{_key(key)} = {value_text(value)}"


def _comments(notes: Notes, at: tuple[str | int, ...]) -> Iterator[str]:
    for note in notes.get(at, ()):
        printable = "".join(character if character.isprintable() else " " for character in note)
        yield from (f"# {line}" for line in textwrap.wrap(printable, _WIDTH))


def _key(key: str) -> str:
    return tomlkit.key(key).as_string()


def _list_text(items: list[str]) -> str:
    if len(text := ", ".join(items)) <= _WIDTH:
        return f"[{text}]"
    lines = [""]
    for item in items:
        if lines[-1] and len(lines[-1]) + len(item) >= _WIDTH:
            lines.append("")
        lines[-1] += f" {item},"
    return "[\n" + "".join(f"   {line}\n" for line in lines) + "]"


def value_text(value: Any) -> str:
    if isinstance(value, Hex):
        return f"0x{value:03X}"
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_key(key)} = {value_text(inner)}' for key, inner in value.items())} }}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + "".join(f"    {value_text(row)},\n" for row in value) + "]"
    if isinstance(value, list):
        return _list_text([value_text(item) for item in value])
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return f"{value:_}" if type(value) is int and value > 9999 else tomlkit.item(value).as_string()
