"""A DBC's attributes: bit rates, cycle times, frame formats, long names, and SC_* and SCP_* for security.

A fault in an ordinary attribute is a repair. A fault in a security attribute is an error, since
passing over it would leave a message open.
"""

import difflib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dbc.database import Definition
from dbc.formats.statements import Statement, unquote
from dbc.frames import EXTENDED, J1939_NO_ADDRESS, with_flag
from dbc.limits import MAX_BITRATE, MIN_BITRATE
from dbc.services import DIAGNOSTICS, NETWORK_MANAGEMENT

SECURITY_NAME = re.compile(r"\b(?:SC_Message|SC_Verification|SCP_\w)", re.IGNORECASE)

_WIDTHS = {  # attribute: vehicle.toml's key, largest value
    "scp_dataid": ("data_id", 0xFFFF),
    "scp_authinfotxlength": ("mac_bits", 512),
    "scp_freshnessvaluelength": ("freshness_full_bits", 512),
    "scp_freshnessvaluetxlength": ("freshness_bits", 512),
    "secoc_payloadlength": ("length_bytes", 0xFFFF),  # written by export-dbc, where padding hides it
}
_SECURITY = {"sc_message", "sc_verification", "secoc_settings", *_WIDTHS}
_UNUSED = "scp_freshnessvalueid"
# A first id and a count, as Vector's tools give them for each kind of network management
_MANAGEMENT_RANGES = [(f"{kind}baseaddress", f"{kind}messagecount") for kind in ("nmasr", "nm", "nmh")]
_USUAL_MANAGEMENT_IDS, _MOST_MANAGEMENT_IDS = 64, 0x10000
_ANSWERS = {"no": False, "0": False, "false": False, "yes": True, "1": True, "true": True}
_J1939_PROTOCOLS = ("j1939", "iso11783", "iso 11783", "isobus")
_SERVICES = {
    **dict.fromkeys(("diagrequest", "diagresponse", "diagstate", "diaguudtresponse"), DIAGNOSTICS),
    **dict.fromkeys(("nmmessage", "nmasrmessage", "nmhmessage"), NETWORK_MANAGEMENT),
}
_FRAME_FORMATS = {"3": "j1939pg", "14": "standardcan_fd", "15": "extendedcan_fd"}


class Attributes:
    def __init__(
        self,
        find: Callable[[str], Definition | None],
        repair: Callable[[int, str, str], None],
        error: Callable[[int, str], None],
    ) -> None:
        self._find, self._repair, self._error = find, repair, error
        self._labels: dict[str, list[str]] = {}
        self._defaults: dict[str, Statement] = {}
        self._values: dict[Definition, dict[str, Statement]] = defaultdict(dict)
        self._verification: dict[Definition, list[Statement]] = defaultdict(list)
        self._long_nodes: dict[str, str] = {}
        self._of_network: dict[str, Statement] = {}
        self._addresses: dict[str, Statement] = {}
        self._faulted: set[int] = set()

    def take(self, statement: Statement) -> None:
        fields = statement.fields
        if statement.keyword == "BS_":  # the old place for the bit rate
            if fields["rate"].strip("0"):
                self._of_network["bs_"] = statement._replace(fields={"name": "BS_", "value": fields["rate"]})
            return
        name = fields["name"].strip().lower()
        if (
            name not in _SECURITY
            and name.startswith("sc")
            and (like := _resembles(name)) not in (None, _UNUSED)
        ):
            self._error(statement.line, f"unknown attribute {fields['name']!r}; did you mean {like}?")
        elif "labels" in fields:
            self._labels[name] = re.findall(r'"([^"]*)"', fields["labels"])
        elif statement.keyword.startswith("BA_DEF_DEF_"):
            self._defaults[name] = statement
        else:
            self._assign(name, statement)

    def apply(self, message: Definition) -> None:
        own = self._values[message]
        values = self._defaults | own
        if cycle := values.get("genmsgcycletime"):
            message.cycle_ms = self._number(cycle) or None
        if found := values.get("vframeformat"):
            frame_format = _FRAME_FORMATS.get(text := self._text(found).lower(), text)
            message.marked_fd = frame_format.endswith("_fd")
            message.marked_j1939 = frame_format == "j1939pg" and bool(message.id & EXTENDED)
        message.fd |= message.marked_fd
        message.j1939 = message.marked_j1939 or (bool(message.id & EXTENDED) and self._is_j1939)
        message.brs = "canfd_brs" not in values or self._is_set(values["canfd_brs"])
        message.service = next((kind for name, kind in _SERVICES.items() if self._is_set(own.get(name))), "")
        if (long_name := own.get("systemmessagelongsymbol")) and self._text(long_name).isidentifier():
            message.name = self._text(long_name)
        secured = "sc_message" in values and self._answer(values["sc_message"])
        if secured:
            message.security |= {"secured": True, "carrier": "inline"}
        for name, (key, largest) in _WIDTHS.items():
            if found := (values if secured else own).get(name):
                message.security[key] = self._whole(found, largest)
        if secured and (verifiers := self._verifiers(message)):
            message.receivers = verifiers
        message.senders = tuple(map(self.node_name, message.senders))
        message.receivers = tuple(map(self.node_name, message.receivers))
        if self._long_nodes:
            for signal in message.signals.values():
                signal.receivers = tuple(map(self.node_name, signal.receivers))
        message.annotations = [each._replace(node=self.node_name(each.node)) for each in message.annotations]

    def network(self) -> dict[str, Any]:
        """What the file says of its whole bus, as fields of a `Database`."""
        values = self._defaults | self._of_network
        addresses = {self.node_name(node): self._number(found) for node, found in self._addresses.items()}
        rate = self._of_network.get("baudrate") or self._of_network.get("bs_") or values.get("baudrate")
        return {
            "bitrate": self._bitrate(rate),
            "data_bitrate": self._bitrate(values.get("baudratecanfd")),
            "marked_fd": "fd" in self._network_text("bustype"),
            "reserved_ids": frozenset(self._management_ids(values)),
            "addresses": {
                node: int(address)
                for node, address in addresses.items()
                if address is not None and address < J1939_NO_ADDRESS
            },
        }

    def own_settings(self, message: Definition | None) -> str:
        """What `export-dbc` has written for a message, or for the bus's sync."""
        found = self._values[message].get("secoc_settings") if message else self._of_network.get("secoc_sync")
        return self._text(found) if found else ""

    def _management_ids(self, values: Mapping[str, Statement]) -> Iterator[int]:
        for base, count in _MANAGEMENT_RANGES:
            if first := int((base in values and self._number(values[base])) or 0):
                number = int((count in values and self._number(values[count])) or _USUAL_MANAGEMENT_IDS)
                yield from map(with_flag, range(first, first + min(number, _MOST_MANAGEMENT_IDS)))

    def node_name(self, short: str) -> str:
        return self._long_nodes.get(short, short)

    @property
    def _is_j1939(self) -> bool:
        return any(name in self._network_text("protocoltype") for name in _J1939_PROTOCOLS)

    def _network_text(self, name: str) -> str:
        found = self._of_network.get(name) or self._defaults.get(name)
        return self._text(found).lower() if found else ""

    def _bitrate(self, statement: Statement | None) -> int | None:
        rate = statement and self._number(statement)
        if not (statement and rate):
            return None
        name = statement.fields["name"]
        if MIN_BITRATE <= rate <= MAX_BITRATE:
            return round(rate)
        if MIN_BITRATE <= 1000 * rate < 1000 * MIN_BITRATE:
            self._repair(statement.line, "bitrate", f"read {name} {rate:g} as kbit/s")
            return round(1000 * rate)
        self._repair(statement.line, "left_out", f"left out {name} {rate:g}, which is no bit rate of CAN")
        return None

    def _is_set(self, statement: Statement | None) -> bool:
        return statement is not None and _ANSWERS.get(self._text(statement).lower(), False)

    def _assign(self, name: str, statement: Statement) -> None:
        fields, line = statement.fields, statement.line
        number = fields["id"] or fields.get("signal_id")
        message = self._find(number) if number else None
        if name in _SECURITY:
            relation = statement.keyword == "BA_REL_"
            if not message or not fields["id"] or relation != (name == "sc_verification"):
                self._error(line, f"{fields['name']} is set on no message of this file; correct the id")
            elif relation:
                self._verification[message].append(statement)
            elif self._text(self._values[message].setdefault(name, statement)) != self._text(statement):
                self._error(line, f"{fields['name']} is set twice on {message.name}; remove one")
        elif name == _UNUSED:
            pass
        elif name.startswith(("sc_", "scp_")):
            self._repair(line, "attribute", f"{fields['name']} is not an attribute that secoc reads")
        elif number and not message:
            self._repair(line, "left_out", f"left out {fields['name']!r}, which names no message")
        elif message and statement.keyword == "BA_" and fields["id"]:
            self._values[message][name] = statement
        elif not (number or fields["node"] or fields.get("variable")):
            self._of_network[name] = statement
        elif name == "gensigstartvalue" and message and fields.get("signal") in message.signals:
            message.signals[fields["signal"]].start_value = (
                _as_number(self._text(statement), least=-math.inf) or 0
            )
        elif name == "nmstationaddress":
            self._addresses[fields["node"]] = statement
        elif (long_name := self._text(statement)).isidentifier():
            if name == "systemnodelongsymbol":
                self._long_nodes[fields["node"]] = long_name
            elif name == "systemsignallongsymbol" and message:
                _rename_signal(message, fields.get("signal", ""), long_name)

    def _verifiers(self, message: Definition) -> tuple[str, ...]:
        default = self._defaults.get("sc_verification")
        nodes = list(message.receivers) if default and self._answer(default) else []
        nodes += [s.fields["node"] for s in self._verification[message] if self._answer(s)]
        return tuple(dict.fromkeys(nodes))

    def _text(self, statement: Statement) -> str:
        """An enumeration's value is a label if it is quoted, else an index."""
        value = statement.fields["value"]
        labels = self._labels.get(statement.fields["name"].strip().lower(), [])
        if value.isdecimal() and len(value) < 6 and int(value) < len(labels):
            return labels[int(value)].strip()
        return unquote(value).strip()

    def _answer(self, statement: Statement) -> bool:
        answer = _ANSWERS.get(self._text(statement).lower())
        if answer is None:
            self._fault(statement, "must be No or Yes")
        return bool(answer)

    def _whole(self, statement: Statement, largest: int) -> int:
        number = _as_number(self._text(statement))
        if number is None or number % 1 or number > largest:
            self._fault(statement, f"must be a whole number from 0 to {largest}")
        return int(number or 0)

    def _number(self, statement: Statement) -> float | None:
        number = _as_number(self._text(statement))
        if number is None and statement.line not in self._faulted:
            self._faulted.add(statement.line)
            self._repair(statement.line, "left_out", f"left out {statement.fields['name']}: no number")
        return number

    def _fault(self, statement: Statement, text: str) -> None:
        if statement.line not in self._faulted:  # a default is read once per message
            self._faulted.add(statement.line)
            self._error(statement.line, f"{statement.fields['name']} {text}, not {self._text(statement)!r}")


def _as_number(text: str, least: float = 0) -> float | None:
    try:
        number = float.fromhex(text) if text.lower().startswith("0x") else float(text)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and number >= least else None


def _resembles(name: str) -> str | None:
    return next(iter(difflib.get_close_matches(name[:100], {*_SECURITY, _UNUSED}, n=1, cutoff=0.88)), None)


def _rename_signal(message: Definition, short: str, long_name: str) -> None:
    if short in message.signals and long_name not in message.signals:
        message.signals[short].name = long_name
        for signal in message.signals.values():
            if signal.selector == short:
                signal.selector = long_name
        message.signals = {signal.name: signal for signal in message.signals.values()}
