"""Errors that reach the user as a message, never as a traceback."""

import difflib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

Severity = Literal["error", "finding", "warning"]


class SecocError(Exception):
    """The work failed. The message names the cause."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(SecocError, ValueError):
    """A file or an argument cannot be used."""


class Problem(NamedTuple):
    """An `error` stops every command, a `finding` fails only `check`, a `warning` fails nothing."""

    severity: Severity
    where: str
    text: str

    def __str__(self) -> str:
        return printable(f"{self.where}: {self.text}")


class VehicleError(InputError):
    """The vehicle's files were read, and are wrong."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__("\n".join(str(p) for p in self.problems if p.severity == "error"))


def check_limit(where: object, count: int, limit: int, what: str, advice: str = "") -> None:
    if count > limit:
        raise InputError(f"{where}: more than the limit of {limit:,} {what}; {advice or 'leave some out'}")


def some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that is not among `known`."""
    names = {candidate.casefold(): candidate for candidate in known}
    if close := difflib.get_close_matches(name[:100].casefold(), names, n=1):
        return f"; did you mean {names[close[0]]!r}?"
    shown = sorted(names.values())
    return f"; choose from {some(shown, 12)}" if shown else ""


def spelled(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` spells, give or take what `folded` takes away."""
    if isinstance(known, Mapping) and name in known:
        return name
    wanted = folded(name)
    alike = [candidate for candidate in known if folded(candidate) == wanted]
    if name in alike:
        return name
    return alike[0] if len(alike) == 1 else None


def readable(text: str) -> str:
    """A DBC's text keeps the bytes that did not decode, for the export. People get U+FFFD in their place."""
    return text if text.isascii() else text.encode(errors="surrogateescape").decode(errors="replace")


def printable(text: str) -> str:
    """With whatever a terminal would obey written as Python escapes it. Only line breaks stay."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def folded(name: str) -> str:
    """Without letter case, surrounding spaces, or Unicode's choice of how to write a letter."""
    return unicodedata.normalize("NFKC", name).strip().casefold()
