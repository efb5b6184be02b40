"""Build an ARXML file. Its callers add each element's parts in the schema's order."""

import re
from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from dbc.errors import readable

_NAMESPACE, _SCHEMA = "http://autosar.org/schema/r4.0", "AUTOSAR_00049.xsd"
_NAME_CHARS = 120  # of 128, which leaves room for a number
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def short_name(name: str) -> str:
    word = re.sub(r"\W", "_", name, flags=re.ASCII)
    return (word if word[:1].isalpha() else f"X{word}")[:_NAME_CHARS]


class Named:
    """An element that others can refer to."""

    def __init__(self, element: Element, path: str) -> None:
        self.element, self.path = element, path
        self._taken: dict[str, int] = defaultdict(int)
        self._packages: dict[str, Named] = {}

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def named(self, route: str, name: str, under: Element | None = None) -> "Named":
        """A new part. Names that differ only in letter case count as one."""
        unique = wanted = short_name(name)
        while self._taken[unique.lower()]:
            self._taken[wanted.lower()] += 1
            unique = f"{wanted}_{self._taken[wanted.lower()]}"
        self._taken[unique.lower()] = 1
        element = add(self.element if under is None else under, route)
        add(element, "SHORT-NAME", unique)
        return Named(element, f"{self.path}/{unique}")

    def package(self, name: str) -> "Named":
        """A package holds either elements or packages."""
        if name not in self._packages:
            self._packages[name] = self.named("AR-PACKAGES/AR-PACKAGE", name)
        return self._packages[name]

    def new(self, tag: str, name: str) -> "Named":
        return self.named(f"ELEMENTS/{tag}", name)

    def add(self, route: str, value: object = None) -> Element:
        return add(self.element, route, value)

    def refer(self, route: str, target: "Named") -> None:
        refer(self.element, route, target)

    def describe(self, text: str) -> None:
        if text.strip():
            self.add("DESC/L-2", text).set("L", "FOR-ALL")

    def keep(self, own_settings: str) -> None:
        if own_settings:
            group = self.add("ADMIN-DATA/SDGS/SDG")
            group.set("GID", "secoc")
            add(group, "SD", own_settings).set("GID", "settings")


def add(parent: Element, route: str, value: object = None) -> Element:
    """The route's last tag is a new element. Those before it are shared with the part that was added last."""
    *wrappers, last = route.split("/")
    for tag in wrappers:
        parent = parent[-1] if len(parent) and parent[-1].tag == tag else SubElement(parent, tag)
    element = SubElement(parent, last)
    if value is not None:
        text = str(value).lower() if isinstance(value, bool) else str(value)
        element.text = _NOT_XML.sub("\ufffd", readable(text))
    return element


def refer(parent: Element, route: str, target: Named) -> None:
    add(parent, route, target.path).set("DEST", target.element.tag)


def refer_if(parent: Element, wrapper: str, tag: str, target: Named) -> None:
    """A reference that the schema wraps, so that it could depend on a variant."""
    refer(add(parent, f"{wrapper}/{tag}-CONDITIONAL"), tag, target)


def new_file() -> Named:
    root = Element("AUTOSAR", {"xmlns": _NAMESPACE, "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance"})
    root.set("xsi:schemaLocation", f"{_NAMESPACE} {_SCHEMA}")
    return Named(root, "")


def text_of(file: Named) -> bytes:
    indent(file.element, " ")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(file.element, "unicode")}\n'.encode()
