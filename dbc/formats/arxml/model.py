"""One or more ARXML files as one model, in which references can be followed.

It knows no schema, so a maker's own elements and those of any AUTOSAR version cannot stop it.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring
from xml.parsers import expat

from dbc.errors import InputError, check_limit
from dbc.limits import MAX_ARXML_DEPTH, MAX_ARXML_TAGS, MAX_NAME_CHARS

_OCTAL = re.compile(r"0[0-7]+")
_WORDS = {"true": 1, "false": 0}


class Unreadable(Exception):
    """A part of the model that cannot be used. Its text says what that element has or lacks."""

    def __init__(self, element: Element, text: str) -> None:
        super().__init__(text)
        self.element = element


class File:
    """`named` has each element that has a path, and its references are all absolute."""

    def __init__(self, path: Path, text: str) -> None:
        check_limit(path, text.count("<"), MAX_ARXML_TAGS, "tags", "export one cluster")
        self.path, self._text = path, text.lstrip()
        self._first_line = text.count("\n", 0, len(text) - len(self._text))
        try:
            self.root = fromstring(self._text)
        except ParseError as error:
            line, why = error.position[0] + self._first_line, expat.ErrorString(error.code)
            raise InputError(f"{path}:{line}: is not whole XML ({why}); export it again") from None
        self.named: list[tuple[str, Element]] = []
        self.references: set[str] = set()
        local_names: dict[str, str] = {}
        for element in self.root.iter():
            tag = element.tag
            element.tag = local_names.get(tag) or local_names.setdefault(tag, tag.rpartition("}")[2])
        if self.root.tag != "AUTOSAR":
            raise InputError(f"{path}: is XML, but not AUTOSAR's; give an ARXML file or a DBC")
        self._index(self.root, "", {}, 0)

    @cached_property
    def lines(self) -> dict[Element, int]:
        """Worked out only when something is to be reported."""
        parser, numbers = expat.ParserCreate(), []
        parser.StartElementHandler = lambda *_: numbers.append(parser.CurrentLineNumber + self._first_line)
        parser.Parse(self._text, True)
        return dict(zip(self.root.iter(), numbers, strict=True))

    def _index(self, element: Element, path: str, bases: dict[str | None, str], depth: int) -> None:
        check_limit(self.path, depth, MAX_ARXML_DEPTH, "levels of elements", "is it the right file?")
        if (name := element.findtext("SHORT-NAME")) is not None:
            path = f"{path}/{name.strip()}"
            self.named.append((path, element))
            if element.tag == "AR-PACKAGE":
                bases = bases | _reference_bases(element)
        for child in element:
            if len(child):
                self._index(child, path, bases, depth + 1)
            elif child.tag.endswith("-REF"):
                target = (child.text or "").strip()
                child.text = target if target[:1] == "/" else f"{bases.get(child.get('BASE'), '')}/{target}"
                self.references.add(child.text)


def _reference_bases(package: Element) -> dict[str | None, str]:
    bases: dict[str | None, str] = {}
    for base in package.iterfind("REFERENCE-BASES/REFERENCE-BASE"):
        target = (base.findtext("PACKAGE-REF") or "").strip()
        bases[(base.findtext("SHORT-LABEL") or "").strip()] = target
        if (base.findtext("IS-DEFAULT") or "").strip().lower() in ("true", "1"):
            bases[None] = target
    return bases


class Model:
    """A `route` is tags joined by slashes, where `*` is any tag and `A|B` either.

    An element may be split over several files. The first part stands for all of them.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        self._at: dict[str, Element] = {}
        self._paths: dict[Element, str] = {}
        self._parts: dict[Element, list[Element]] = {}
        self._of_kind: dict[str, list[Element]] = defaultdict(list)
        for path, element in (each for file in files for each in file.named):
            first = self._at.setdefault(path, element)
            self._paths[element] = path
            if first is element:
                self._of_kind[element.tag].append(element)
            else:
                self._parts.setdefault(first, [first]).append(element)

    def of_kind(self, *tags: str) -> Iterator[Element]:
        return (element for tag in tags for element in self._of_kind.get(tag, ()))

    def path(self, element: Element) -> str:
        return self._paths[element]

    def at(self, path: str) -> Element | None:
        return self._at.get(path)

    def name(self, element: Element) -> str:
        name = self.text(element, "SHORT-NAME")
        if len(name) > MAX_NAME_CHARS:
            file, line = self.place(element)
            raise InputError(f"{file}:{line}: a name is longer than {MAX_NAME_CHARS} characters; shorten it")
        return name if name.isidentifier() else re.sub(r"[^\w.+-]", "_", name) or "_"

    def place(self, element: Element) -> tuple[str, int]:
        return next((str(file.path), file.lines[element]) for file in self.files if element in file.lines)

    def all(self, element: Element | None, route: str) -> list[Element]:
        found = [] if element is None else [element]
        for step in route.split("/"):
            parts = [part for each in found for part in self._parts.get(each, (each,))]
            if step == "*" or "|" in step:
                tags = step.split("|")
                found = [child for part in parts for child in part if step == "*" or child.tag in tags]
            else:
                found = [child for part in parts for child in part.findall(step)]
            if self._parts:
                found = list(dict.fromkeys(self._at.get(self._paths.get(each, ""), each) for each in found))
            if not found:
                break
        return found

    def first(self, element: Element | None, route: str) -> Element | None:
        return next(iter(self.all(element, route)), None)

    def text(self, element: Element | None, route: str) -> str:
        found = self.first(element, route)
        return "" if found is None else (found.text or "").strip()

    def word(self, element: Element | None, route: str) -> str:
        """A value of one of the schema's enumerations."""
        return self.text(element, route).upper().replace("_", "-")

    def is_set(self, element: Element | None, route: str) -> bool:
        return self.word(element, route) in ("TRUE", "1")

    def number(self, element: Element | None, route: str) -> float | None:
        found = self.first(element, route)
        return None if found is None else number_in(found)

    def whole(self, element: Element | None, route: str, most: int) -> int | None:
        found = self.first(element, route)
        if found is None or (number := number_in(found)) is None:
            return None
        if number % 1 or not 0 <= number <= most:
            raise Unreadable(found, f"its {found.tag} is not a whole number from 0 to {most}")
        return int(number)

    def required(self, element: Element, route: str, most: int) -> int:
        if (number := self.whole(element, route, most)) is None:
            raise Unreadable(element, f"it has no {route.rpartition('/')[2]}")
        return number

    def targets(self, element: Element | None, route: str) -> list[Element]:
        """Those that the files have."""
        found = (self._at.get(reference.text or "") for reference in self.all(element, route))
        return list(dict.fromkeys(each for each in found if each is not None))

    def target(self, element: Element | None, route: str) -> Element | None:
        return next(iter(self.targets(element, route)), None)

    def follow(self, reference: Element) -> Element:
        if (target := self._at.get(reference.text or "")) is None:
            raise Unreadable(reference, f"{(reference.text or '')[:200]} is in none of the files")
        return target

    def description(self, element: Element | None) -> str:
        texts = {each.get("L"): "".join(each.itertext()) for each in self.all(element, "DESC/L-2")}
        text = texts.get("FOR-ALL") or texts.get("EN") or next(iter(texts.values()), "")
        return "\n".join(map(str.strip, text.split("\n")))


def number_in(element: Element) -> float | None:
    """None if it is empty, or an open limit."""
    text = (element.text or "").strip().lower()
    if not text or text.lstrip("+-") == "inf":
        return None
    try:
        if _OCTAL.fullmatch(text):
            return int(text, 8)
        is_whole = text.lstrip("+-").isdecimal() or text.startswith(("0x", "0b"))
        number = int(text, 10 if text.isdecimal() else 0) if is_whole else float(_WORDS.get(text, text))
        if math.isfinite(number):
            return number
    except (ValueError, OverflowError):
        pass
    raise Unreadable(element, f"its {element.tag} is {text[:40]!r}, which is no number")
