"""Write values as C. Whatever a user's file holds stays a name, a string or a comment."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping

from dbc.errors import readable

_WIDTH = 110
_MAX_COMMENT_CHARS = 400

Value = bool | int | bytes | str | list["Value"] | Mapping[str, "Value"]  # a str is C already


def identifiers(names: Iterable[str]) -> list[str]:
    """To go after a prefix. Names that would come out alike are numbered."""
    made: dict[str, None] = {}
    for name in names:
        letters = "".join(
            each for each in unicodedata.normalize("NFKD", name) if not unicodedata.combining(each)
        )
        stem = candidate = re.sub(r"[^A-Za-z0-9_]", "_", letters)
        number = 1
        while candidate in made:
            number += 1
            candidate = f"{stem}_{number}"
        made[candidate] = None
    return list(made)


def string(text: str) -> str:
    """A question mark is escaped too, since two of them begin a trigraph."""
    plain = range(0x20, 0x7F)
    characters = (
        chr(byte) if byte in plain and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in readable(text).encode()
    )
    return f'"{"".join(characters)}"'


def comment(text: str) -> str:
    """With nothing in it that a compiler reads: no mark of a comment, no trigraph, and no joined lines."""
    printable = "".join(each if each.isprintable() else " " for each in readable(text[:_MAX_COMMENT_CHARS]))
    harmless = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", printable.replace("\\", "/"))
    lines = textwrap.wrap(harmless, _WIDTH - 6, break_long_words=False)
    return "/* " + "\n * ".join(lines) + " */"


def can_id(number: int | None) -> str:
    return "SECOC_NO_ID" if number is None else f"0x{number:03X}U"


def index(number: int | None) -> Value:
    return "SECOC_NO_INDEX" if number is None else number


def value(item: Value) -> str:
    if isinstance(item, bool):
        return "true" if item else "false"
    if isinstance(item, int):
        return f"{item}U"
    if isinstance(item, str):
        return item
    if isinstance(item, bytes):
        parts = [f"0x{byte:02X}U" for byte in item]
    elif isinstance(item, list):
        parts = [value(each) for each in item]
    else:
        parts = [f".{name}\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}{value(each)}" for name, each in item.items()]
    return "{" + ", ".join(parts) + "}"


def initialiser(declaration: str, rows: Iterable[str]) -> str:
    return "\n".join([f"{declaration} = {{", *(f"{row}," for row in rows), "};\n"])


def array(declaration: str, items: list[Value]) -> str:
    """Numbers fill their lines, and anything else has lines of its own."""
    if all(isinstance(item, int) for item in items):
        return initialiser(declaration, [row(", ".join(map(value, items)))])
    return initialiser(declaration, map(row, items))


def row(item: Value) -> str:
    """Lines break between fields. A string is never broken."""
    text = value(item)
    if '"' not in text:
        text = textwrap.fill(
            text, _WIDTH - 5, subsequent_indent=" ", break_long_words=False, break_on_hyphens=False
        )
    return textwrap.indent(text, "    ").replace("\N{NO-BREAK SPACE}", " ")
