"""Keep the statements of a DBC that secoc has no use for, so that an export loses none of them."""

import re
from collections.abc import Callable, Iterable

from dbc.database import Annotation, Definition
from dbc.formats.statements import Statement, unquote

_VERBATIM = ("VAL_TABLE_", "EV_", "ENVVAR_DATA_")
_SIGNAL_GROUP = re.compile(r"\S+\s+([0-9]{1,10})\s+(\w+\s+[0-9]+)\s*:([^;]*)", re.ASCII)


class Annotations:
    """Give it statements before any signal is renamed. Those about a message go to that message."""

    def __init__(self, find: Callable[[str], Definition | None]) -> None:
        self._find = find
        self.others: list[Annotation] = []

    def take(self, statement: Statement) -> None:
        keyword, fields = statement.keyword, statement.fields
        name, node = fields.get("name", ""), fields.get("node", "")
        rest = statement.text[len(keyword) :].strip().removesuffix(";").strip()
        if keyword in _VERBATIM or (keyword == "VAL_" and not fields["id"]):
            self.others.append(Annotation(keyword, rest))
        elif keyword in ("BA_DEF_", "BA_DEF_REL_"):
            kind = rest.split('"', 2)[2].strip()[len(fields["type"]) :]
            head = f'{keyword} {fields["scope"].upper()} "{name}"'
            self.others.append(Annotation(head, f"{fields['type'].upper()}{kind}", name))
        elif keyword.startswith("BA_DEF_DEF_"):
            self.others.append(Annotation(f'{keyword} "{name}"', fields["value"], name))
        elif keyword == "CM_" and node:
            self.others.append(Annotation("CM_ BU_", quoted(unquote(fields["text"])), node=node))
        elif keyword == "CM_" and not (fields["id"] or fields["signal_id"]):
            subject = rest.partition('"')[0].split()
            head = " ".join(["CM_", *map(str.upper, subject[:1]), *subject[1:]])
            self.others.append(Annotation(head, quoted(unquote(fields["text"]))))
        elif keyword in ("BA_", "BA_REL_"):
            self._value(statement)
        elif keyword == "SIG_GROUP_" and (group := _SIGNAL_GROUP.match(statement.text)):
            self._add(group[1], Annotation(keyword, f"{group[2]} :"), group[3].replace(",", " ").split())

    def _value(self, statement: Statement) -> None:
        fields = statement.fields
        name, node, signal = fields["name"], fields["node"], fields["signal"]
        head = f'{statement.keyword} "{name}"'
        if statement.keyword == "BA_REL_":
            relation = fields["relation"].upper()
            number = fields["id"] or (fields["subject"] if fields["subject"].isdecimal() else "")
            annotation = Annotation(f"{head} {relation}", fields["value"], name, node)
            if number and len(number) <= 10:
                self._add(number, annotation, filter(None, [signal]))
        elif number := fields["id"] or fields["signal_id"]:
            self._add(number, Annotation(head, fields["value"], name), filter(None, [signal]))
        else:
            subject = "BU_" if node else f"EV_ {fields['variable']}" if fields["variable"] else ""
            self.others.append(Annotation(f"{head} {subject}".strip(), fields["value"], name, node))

    def _add(self, number: str, annotation: Annotation, names: Iterable[str]) -> None:
        message, names = self._find(number), list(names)
        if message and all(name in message.signals for name in names):
            message.annotations.append(annotation._replace(signals=tuple(message.signals[n] for n in names)))


def quoted(text: str) -> str:
    """A backslash at the end would escape the closing quotation mark, so a space follows it."""
    escaped = re.sub(r'\\*"', r'\\"', text)
    return f'"{escaped} "' if escaped.endswith("\\") else f'"{escaped}"'
