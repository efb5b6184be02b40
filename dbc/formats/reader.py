"""Read a DBC, repairing in memory what does not change its meaning, and reporting each repair."""

import re
from itertools import islice
from pathlib import Path

from dbc.database import Database, Definition, Repair, Signal
from dbc.errors import InputError, Problem, VehicleError, check_limit, readable
from dbc.files import read_text
from dbc.formats import own_settings
from dbc.formats.annotations import Annotations
from dbc.formats.attributes import SECURITY_NAME, Attributes
from dbc.formats.statements import Statement, integer, real, statements, unquote
from dbc.frames import EXTENDED, ID_MASK, MAX_STANDARD_ID, id_text, with_flag
from dbc.limits import (
    MAX_DATABASE_BYTES,
    MAX_MESSAGES,
    MAX_NAME_CHARS,
    MAX_NODES,
    MAX_PDU_BYTES,
    MAX_REPAIRS,
    MAX_SIGNALS,
    MAX_STATEMENTS,
)

_NO_NODE = {"xxx", "vector__xxx", "vector_xxx"}
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_MESSAGE_HEADER = re.compile(r"BO_\s*+[0-9]\w*+[^\S\n]++[^\s:\"]++\s*+:", re.IGNORECASE)
_MULTIPLEX = re.compile(r"(?<=\s)(?:m([0-9]{1,9})(M?)|[Mm])$")
_MAX_SELECTED_VALUES = 1024


def read_dbc(path: Path, encoding: str | None = None) -> Database:
    advice = "secoc reads DBC and ARXML files, as UTF-8 text; is it a DBC file?"
    text = read_text(path, MAX_DATABASE_BYTES, encoding or "utf-8", "surrogateescape", if_binary=advice)
    return parse_dbc(path, text.removeprefix("\ufeff"), encoding or "UTF-8")


def parse_dbc(path: Path, text: str, encoding: str = "UTF-8") -> Database:
    reader = _Reader(path, encoding)
    for number, statement in enumerate(statements(text), 1):
        check_limit(f"{path}:{statement.line}", number, MAX_STATEMENTS, "statements")
        reader.take(statement)
    return reader.finish()


class _Reader:
    def __init__(self, path: Path, encoding: str) -> None:
        self._path, self._encoding = path, encoding
        self._repairs: list[Repair] = []
        self._problems: list[Problem] = []
        self._nodes: dict[str, None] = {}
        self._messages: dict[int, Definition] = {}
        self._placeholders: set[int] = set()
        self._current: Definition | None = None
        self._signals = 0
        self._later: list[Statement] = []  # they may name a message that is defined further down

    def take(self, statement: Statement) -> None:
        if statement.broken:
            return self._leave_out(statement, "cannot be read")
        if statement.fields.get("semicolon") == "":
            self._repair(statement.line, "semicolon", "added the missing semicolon")
        if "\ufffd" in readable(statement.text):
            advice = 'set `encoding` on the bus or `plan --encoding`; Vector\'s editor saves "cp1252"'
            self._repair(
                statement.line, "encoding", f"replaced characters that are not {self._encoding}; {advice}"
            )
        if statement.keyword == "BU_":
            self._node_names(statement.fields["names"], statement.line)
        elif statement.keyword == "BO_":
            self._message(statement)
        elif statement.keyword == "SG_":
            self._signal(statement)
        else:
            self._later.append(statement)

    def finish(self) -> Database:
        if not self._messages and not self._problems:
            raise InputError(f"{self._path}: defines no message (no BO_ line); is it a DBC file?")
        attributes = Attributes(self._find, self._repair, self._error)
        annotations = Annotations(self._find)
        annotations.take_all(self._later)
        for statement in sorted(self._later, key=lambda each: each.keyword.startswith("BA_")):  # these rename
            if statement.keyword.startswith("BA_") or statement.keyword == "BS_":
                attributes.take(statement)
            elif statement.fields.get("signal_id"):
                self._comment_on_signal(statement)
            elif statement.fields.get("id"):
                self._annotate(statement)
        by_name: dict[str, Definition] = {}
        for message in self._messages.values():
            _link_selectors(message)
            receivers = (node for signal in message.signals.values() for node in signal.receivers)
            message.receivers = tuple(dict.fromkeys(receivers))
            attributes.apply(message)
            while message.name in by_name:
                message.name += f"_{id_text(message.id)}"
                self._repair(message.line, "name", f"the name is taken; this one is {message.name}")
            own, where = attributes.own_settings(message), f"{self._path}:{message.line}"
            for each in own_settings.restore(message, own, where) if own else [message]:
                if by_name.setdefault(each.name, each) is not each:
                    self._error(message.line, f"{message.name} holds a PDU with the name of {each.name}")
                self._nodes |= dict.fromkeys(each.senders + each.receivers if each.within else ())
        if self._problems:
            raise VehicleError(self._problems)
        nodes = tuple(attributes.node_name(node) for node in self._nodes)
        network = attributes.network()
        network["sync"] = own_settings.read_sync(attributes.own_settings(None), str(self._path))
        others = tuple(each._replace(node=attributes.node_name(each.node)) for each in annotations.others)
        return Database(
            self._path, by_name, nodes, tuple(sorted(self._repairs)), annotations=others, **network
        )

    def _message(self, statement: Statement) -> None:
        fields, line = statement.fields, statement.line
        number, length = integer(fields["id"]), integer(fields["length"])
        can_id = _normal_id(number)
        name = self._name(fields["name"], line) or f"Message_{id_text(can_id)}"
        self._current = Definition(name, can_id, length, line, fd=8 < length <= 64)
        if name.upper() == "VECTOR__INDEPENDENT_SIG_MSG":
            self._placeholders.add(can_id)
            return self._repair(line, "placeholder", f"{name} only holds unused signals; it is no message")
        if length > MAX_PDU_BYTES or number >> 32:
            return self._error(line, f"{name}: the id exceeds 32 bits or the length {MAX_PDU_BYTES:,} bytes")
        if number != can_id:
            self._repair(line, "extended_id", f"{name}: read id {number} as the 29-bit id {id_text(can_id)}")
        if earlier := self._messages.get(can_id):
            text = f"{name} has the id of {earlier.name} (line {earlier.line}) and replaces it"
            self._repair(line, "duplicate_id", text)
        self._current.senders = self._node_names(fields["senders"], line)
        self._messages[can_id] = self._current
        check_limit(f"{self._path}:{line}", len(self._messages), MAX_MESSAGES, "messages")

    def _signal(self, statement: Statement) -> None:
        fields, line = statement.fields, statement.line
        self._signals += 1
        check_limit(f"{self._path}:{line}", self._signals, MAX_SIGNALS, "signals")
        if self._current is None or not int(fields["length"]):
            return self._leave_out(statement, "has no message or no bits")
        head = fields["name"].strip()
        mark = _MULTIPLEX.search(head)
        low, high = real(fields["low"] or "0"), real(fields["high"] or "0")
        signal = Signal(
            name=self._name(head[: mark.start()] if mark else head, line),
            start=int(fields["start"]),
            length=int(fields["length"]),
            big_endian=fields["order"] == "0",
            signed=fields["sign"] == "-",
            scale=real(fields["scale"]),
            offset=real(fields["offset"]),
            minimum=low if low or high else None,
            maximum=high if low or high else None,
            unit=unquote(fields["unit"]),
            receivers=self._node_names(fields["receivers"], line),
            is_selector=bool(mark and (not mark[1] or mark[2])),
            selected_by=[int(mark[1])] if mark and mark[1] else None,
        )
        if any(fields[part].lstrip("+-").startswith(".") for part in ("scale", "offset", "low", "high")):
            self._repair(line, "number", f"{signal.name}: read a number that starts with a point")
        if not (fields["low"] and fields["unit"] and fields["receivers"].strip()):
            self._repair(line, "signal", f"{signal.name}: took the missing range, unit or receiver as none")
        if signal.name in self._current.signals:
            signal.name += f"_{line}"
            self._repair(line, "name", f"the signal's name is taken; this one is {signal.name}")
        if signal.byte_span.stop > self._current.length and self._current.id not in self._placeholders:
            self._repair(line, "signal", f"{signal.name} reaches past its message and is not decoded")
        self._current.signals[signal.name] = signal

    def _annotate(self, statement: Statement) -> None:
        fields = statement.fields
        message = self._find(fields["id"])
        if message is None:
            if _normal_id(integer(fields["id"])) not in self._placeholders:
                self._leave_out(statement, "names no message")
        elif statement.keyword == "CM_":
            message.comment = unquote(fields["text"])
        elif statement.keyword == "BO_TX_BU_":
            more = self._node_names(fields["senders"], statement.line)
            message.senders = tuple(dict.fromkeys(message.senders + more))
        elif (signal := message.signals.get(fields["name"])) is None:
            self._leave_out(statement, "names no signal")
        elif statement.keyword == "VAL_":
            pairs = re.findall(r'([^\s"]++)\s*+("(?>\\"|[^"])*+")', fields["pairs"])
            values = ((real(number), unquote(text)) for number, text in pairs)
            signal.choices = {int(number): text for number, text in values if abs(number) <= 1 << 64}
        elif statement.keyword == "SIG_VALTYPE_":
            signal.floating = fields["type"] != "0"
        else:
            ranges = [
                range(int(a), int(b) + 1) for a, b in re.findall(r"(\d+)\s*-\s*(\d+)", fields["ranges"])
            ]
            if fields["selector"] not in message.signals or sum(map(len, ranges)) > _MAX_SELECTED_VALUES:
                return self._leave_out(statement, "names no signal, or too many values")
            signal.selector = fields["selector"]
            signal.selected_by = [value for values in ranges for value in values]

    def _comment_on_signal(self, statement: Statement) -> None:
        message = self._find(statement.fields["signal_id"])
        if message and (signal := message.signals.get(statement.fields["signal"])):
            signal.comment = unquote(statement.fields["text"])

    def _find(self, number: str) -> Definition | None:
        return self._messages.get(_normal_id(integer(number)))

    def _name(self, text: str, line: int) -> str:
        name = readable(text).strip()
        if len(name) > MAX_NAME_CHARS:
            raise InputError(
                f"{self._path}:{line}: a name is longer than {MAX_NAME_CHARS} characters; shorten it"
            )
        if not _IDENTIFIER.fullmatch(name):
            name = "".join(c if c.isprintable() and not c.isspace() else "_" for c in name)
            self._repair(line, "name", f"accepted the name {name!r}, which is no identifier")
        return name

    def _node_names(self, text: str, line: int) -> tuple[str, ...]:
        names = dict.fromkeys(text.partition("//")[0].replace(",", " ").replace(";", " ").split())
        named = (self._name(name, line) for name in names if name.lower() not in _NO_NODE)
        nodes = dict.fromkeys(islice(named, MAX_NODES + 1))
        self._nodes |= nodes
        check_limit(f"{self._path}:{line}", len(self._nodes), MAX_NODES, "nodes")
        return tuple(nodes)

    def _leave_out(self, statement: Statement, why: str) -> None:
        shown = repr(readable(statement.text).partition("\n")[0].strip()[:70])
        comment = statement.keyword == "CM_"
        if statement.keyword == "BO_" or (not comment and _MESSAGE_HEADER.search(statement.text)):
            self._error(statement.line, f"{shown} {why}; a message is `BO_ ID NAME: LENGTH SENDER`")
        elif SECURITY_NAME.search(statement.text) and statement.keyword not in ("SG_", "VAL_"):
            self._error(statement.line, f"{shown} {why}, and it bears on security; correct it")
        else:
            self._repair(statement.line, "left_out", f"left out {shown}, which {why}")

    def _repair(self, line: int, kind: str, text: str) -> None:
        self._repairs.append(Repair(str(self._path), line, kind, readable(text)))
        self._stop_if_hopeless(line)

    def _error(self, line: int, text: str) -> None:
        self._problems.append(Problem("error", f"{self._path}:{line}", readable(text)))
        self._stop_if_hopeless(line)

    def _stop_if_hopeless(self, line: int) -> None:
        if len(self._repairs) + len(self._problems) > MAX_REPAIRS:
            raise InputError(f"{self._path}:{line}: more than {MAX_REPAIRS:,} faults; is it a DBC file?")


def _normal_id(number: int) -> int:
    return number if number <= MAX_STANDARD_ID else with_flag(number) & (ID_MASK | EXTENDED)


def _link_selectors(message: Definition) -> None:
    """Simple multiplexing names no selector: it is the one signal marked M."""
    selectors = [s.name for s in message.signals.values() if s.is_selector and not s.selected_by]
    for signal in message.signals.values():
        if signal.selected_by and not signal.selector:
            if selectors:
                signal.selector = selectors[0]
            else:
                signal.selected_by = None
