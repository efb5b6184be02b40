"""Keep the statements of a DBC that secoc has no use for, so that an export loses none of them."""

import re
from collections.abc import Callable, Iterable

from dbc.database import Annotation, Definition
from dbc.formats.attribute_types import AttributeType
from dbc.formats.statements import Statement, quoted, unquote

_SIGNAL_GROUP = re.compile(r"\S+\s+([0-9]{1,10})\s+(\w+\s+[0-9]+)\s*:([^;]*)", re.ASCII)
_NUMBER = r"\s*+[-+]?[0-9]++(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?\s*+"
_VARIABLES = {
    "EV_": re.compile(
        rf'\w++\s*+:\s*+[0-2]\s*+\[{_NUMBER}\|{_NUMBER}\]\s*+"[^"\\]*+"{_NUMBER}[0-9]++\s++\w++\s++\w++',
        re.ASCII,
    ),
    "ENVVAR_DATA_": re.compile(r"\w++\s*+:\s*+[0-9]++", re.ASCII),
}
_LABELS = re.compile(r'(?<!\S)(-?[0-9]{1,20}+)\s*+("(?>\\"|[^"])*+")')
_WORD = re.compile(r"[A-Za-z_]\w*", re.ASCII)


class Annotations:
    """Those about a message go to that message. One that no tool could read is left out of an export."""

    def __init__(self, find: Callable[[str], Definition | None]) -> None:
        self._find = find
        self._types: dict[str, AttributeType] = {}
        self.others: list[Annotation] = []

    def take_all(self, statements: list[Statement]) -> None:
        """Call it before any signal is renamed."""
        for statement in sorted(statements, key=lambda each: "type" not in each.fields):  # definitions first
            self._take(statement)

    def _take(self, statement: Statement) -> None:
        keyword, fields = statement.keyword, statement.fields
        node = fields.get("node", "")
        rest = statement.text[len(keyword) :].strip().removesuffix(";").strip()
        if keyword in _VARIABLES and _VARIABLES[keyword].fullmatch(rest):
            self.others.append(Annotation(keyword, rest))
        elif (keyword == "VAL_TABLE_" or (keyword == "VAL_" and not fields["id"])) and (
            name := _WORD.match(rest)
        ):
            pairs = (f" {number} {quoted(unquote(label))}" for number, label in _LABELS.findall(rest))
            self.others.append(Annotation(keyword, f"{name[0]}{''.join(pairs)} "))
        elif keyword in ("BA_DEF_", "BA_DEF_REL_"):
            self._define(statement, rest.split('"', 2)[2].strip()[len(fields["type"]) :])
        elif keyword.startswith("BA_") and fields["name"] in self._types:
            self._value(statement)
        elif keyword == "CM_" and node:
            self.others.append(Annotation("CM_ BU_", quoted(unquote(fields["text"])), node=node))
        elif keyword == "CM_" and not (fields["id"] or fields["signal_id"]):
            subject = _WORD.findall(rest.partition('"')[0])
            head = " ".join(["CM_", *map(str.upper, subject[:1]), *subject[1:2]])
            self.others.append(Annotation(head, quoted(unquote(fields["text"]))))
        elif keyword == "SIG_GROUP_" and (group := _SIGNAL_GROUP.match(statement.text)):
            self._add(group[1], Annotation(keyword, f"{group[2]} :"), group[3].replace(",", " ").split())

    def _define(self, statement: Statement, rest: str) -> None:
        name, kind = statement.fields["name"], AttributeType.read(statement.fields["type"], rest)
        if kind and "\\" not in name and name not in self._types:
            self._types[name] = kind
            head = f'{statement.keyword} {statement.fields["scope"].upper()} "{name}"'
            self.others.append(Annotation(head, kind.text, name))

    def _value(self, statement: Statement) -> None:
        fields = statement.fields
        name, node, signal = fields["name"], fields.get("node", ""), fields.get("signal", "")
        head, default = f'{statement.keyword} "{name}"', statement.keyword.startswith("BA_DEF_DEF_")
        value = self._types[name].value(fields["value"], default=default)
        if value is None or not _WORD.fullmatch(fields.get("variable") or "_"):
            return
        if default:
            self.others.append(Annotation(head, value, name))
        elif statement.keyword == "BA_REL_":
            relation = fields["relation"].upper()
            number = fields["id"] or (fields["subject"] if fields["subject"].isdecimal() else "")
            annotation = Annotation(f"{head} {relation}", value, name, node)
            if number and len(number) <= 10:
                self._add(number, annotation, filter(None, [signal]))
        elif number := fields["id"] or fields["signal_id"]:
            self._add(number, Annotation(head, value, name), filter(None, [signal]))
        else:
            subject = f"EV_ {fields['variable']}" if fields["variable"] else ""
            if node:
                subject = "BU_"
            self.others.append(Annotation(f"{head} {subject}".strip(), value, name, node))

    def _add(self, number: str, annotation: Annotation, names: Iterable[str]) -> None:
        message, names = self._find(number), list(names)
        if message and all(name in message.signals for name in names):
            message.annotations.append(annotation._replace(signals=tuple(message.signals[n] for n in names)))
