"""Read one CAN cluster of an ARXML file through cantools."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree

import cantools

from dbc.database import Annotation, Database, Definition, Repair, Signal
from dbc.errors import InputError, Problem, VehicleError, check_limit, suggest
from dbc.files import read_text
from dbc.frames import EXTENDED
from dbc.limits import MAX_ARXML_BYTES, MAX_ARXML_TAGS, MAX_BITRATE, MAX_MESSAGES, MIN_BITRATE
from dbc.services import NETWORK_MANAGEMENT

_START = "GenSigStartValue"
_SECURITY_ELEMENTS = (
    "SECURED-I-PDU",
    "SECURE-COMMUNICATION-AUTHENTICATION-PROPS",
    "SECURE-COMMUNICATION-FRESHNESS-PROPS",
    "CRYPTO-SERVICE-PRIMITIVE",
)
# cantools reads the first few, and the rest do not change a PDU. Any other setting in those is reported.
_NOT_REPORTED = re.compile(
    r"DATA-ID|LENGTH|AUTH-INFO-TX-LENGTH|FRESHNESS-VALUE-(TX-)?LENGTH"
    r"|SHORT-NAME|CATEGORY|L-\d+|SD|.*-REF|FRESHNESS-VALUE-ID|KEY-ID|.*-ATTEMPTS|.*-RETRIES|PRIMITIVE-FAMILY"
)
_OURS = re.compile(r"0|false|no-header|.*cmac.*|(crypto_algofam_)?(aes(-?128)?|not_set)", re.IGNORECASE)
_KEYS = {
    "USE-AS-CRYPTOGRAPHIC-I-PDU": 'carrier = "companion"',
    "USE-SECURED-PDU-HEADER": "header_bytes",
    "SECURED-AREA-LENGTH": "area_length_bytes",
    "SECURED-AREA-OFFSET": "area_offset_bytes",
    "MESSAGE-LINK-LENGTH": "link_bits",
    "MESSAGE-LINK-POSITION": "link_position_bits",
}


def clusters_in(path: Path) -> list[str]:
    """Those that have a frame."""
    loaded, _ = _load(path, _text_of(path))
    return [bus.name for bus in loaded.buses if any(m.bus_name == bus.name for m in loaded.messages)]


def _text_of(path: Path) -> str:
    text = read_text(path, MAX_ARXML_BYTES)
    check_limit(path, text.count("<"), MAX_ARXML_TAGS, "tags", "export one cluster")
    return text


@lru_cache(maxsize=1)  # each cluster asks for the same file
def _load(path: Path, text: str) -> tuple[cantools.database.Database, list[ElementTree.Element]]:
    """Also the elements that bear on security."""
    try:
        root = ElementTree.fromstring(text)
        loaded = cantools.database.load_string(text, "arxml", strict=False)
    except Exception as error:  # cantools raises many kinds on an incomplete file
        raise InputError(f"{path}: cannot be read as ARXML: {error}; export it again, or as a DBC") from None
    assert isinstance(loaded, cantools.database.Database)
    return loaded, [element for tag in _SECURITY_ELEMENTS for element in root.findall(f".//{{*}}{tag}")]


def read_arxml(path: Path, cluster: str | None) -> Database:
    loaded, security = _load(path, _text_of(path))
    secured_pdus = [element for element in security if _tag(element) == "SECURED-I-PDU"]
    clusters = [bus.name for bus in loaded.buses]
    if cluster is None and len(clusters) > 1:
        raise InputError(f"{path}: holds the clusters {', '.join(clusters)}; set `cluster` on the bus")
    if cluster is not None and cluster not in clusters:
        raise InputError(f"{path}: has no cluster {cluster!r}{suggest(cluster, clusters)}")
    messages = [message for message in loaded.messages if cluster in (None, message.bus_name)]
    if not messages:
        lacking = "".join(
            f"; the secured PDU {pdu.findtext('{*}SHORT-NAME')} has no DATA-ID"
            for pdu in secured_pdus
            if pdu.find(".//{*}DATA-ID") is None
        )
        raise InputError(
            f"{path}: cantools finds no CAN frame in it{lacking}. "
            "Export a complete AUTOSAR 4 system description, or a DBC"
        )
    check_limit(path, len(messages), MAX_MESSAGES, "messages")
    definitions = {message.name: _definition(message) for message in messages}
    if problems := [
        Problem("error", str(path), f"the secured PDU of {name} gives no {key}; complete its *-PROPS")
        for name, definition in definitions.items()
        for key, value in definition.security.items()
        if value is None
    ]:
        raise VehicleError(problems)
    notes = [
        f"{message.name} is a container: the secured PDU {inner.name} inside it is not verified"
        for message in messages
        for inner in message.contained_messages or ()
        if inner.autosar and inner.autosar.is_secured
    ] + [note for element in security for note in _unread(element)]
    repairs = tuple(Repair(str(path), 0, "unread", note) for note in notes)
    bus = next((bus for bus in loaded.buses if cluster in (None, bus.name)), None)
    rates = [_bitrate(bus.baudrate), _bitrate(bus.fd_baudrate)] if bus else [None, None]
    nodes = tuple(node.name for node in loaded.nodes)
    if len(clusters) > 1:
        used = {node for each in definitions.values() for node in each.senders + each.receivers}
        nodes = tuple(node for node in nodes if node in used)
    annotations = (Annotation(f'BA_DEF_ SG_ "{_START}"', "FLOAT 0 0", _START),)
    return Database(path, definitions, nodes, repairs, rates[0], rates[1], annotations=annotations)


def _unread(element: ElementTree.Element) -> Iterator[str]:
    for setting in element.iter():
        tag, value = _tag(setting), (setting.text or "").strip()
        if value and not _NOT_REPORTED.fullmatch(tag) and not _OURS.fullmatch(value):
            effect = f"set {_KEYS[tag]} in vehicle.toml" if tag in _KEYS else "PDUs made so will not verify"
            owner = element.findtext("{*}SHORT-NAME")
            yield f"{owner} sets {tag} to {value[:40]!r}, which is not read; {effect}"


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _bitrate(rate: int | None) -> int | None:
    return rate if rate and MIN_BITRATE <= rate <= MAX_BITRATE else None


def _definition(message: cantools.database.Message) -> Definition:
    definition = Definition(
        name=message.name,
        id=message.frame_id | (EXTENDED if message.is_extended_frame else 0),
        length=message.length,
        fd=message.is_fd or message.length > 8,
        marked_fd=message.is_fd,
        service=NETWORK_MANAGEMENT if message.autosar and message.autosar.is_nm else "",
        senders=tuple(message.senders),
        receivers=tuple(sorted(message.receivers)),
        cycle_ms=message.cycle_time,
        comment=message.comment or "",
        signals={signal.name: _signal(signal) for signal in message.signals},
    )
    definition.annotations = [
        Annotation(
            f'BA_ "{_START}"', f"{signal.raw_initial + 0}", _START, signals=(definition.signals[signal.name],)
        )
        for signal in message.signals
        if signal.raw_initial
    ]
    if message.autosar and (secoc := message.autosar.secoc):
        definition.security = {
            "secured": True,
            "carrier": "inline",
            "data_id": secoc.data_id,
            "mac_bits": secoc.auth_tx_bit_length,
            "freshness_bits": secoc.freshness_tx_bit_length,
            "freshness_full_bits": secoc.freshness_bit_length,
            "length_bytes": secoc.payload_length,
        }
    return definition


def _signal(signal: cantools.database.Signal) -> Signal:
    return Signal(
        name=signal.name,
        start=signal.start,
        length=signal.length,
        big_endian=signal.byte_order == "big_endian",
        signed=signal.is_signed,
        scale=signal.scale,
        offset=signal.offset,
        minimum=signal.minimum,
        maximum=signal.maximum,
        unit=signal.unit or "",
        receivers=tuple(signal.receivers),
        floating=signal.is_float,
        choices={int(n): str(text) for n, text in (signal.choices or {}).items() if n % 1 == 0},
        comment=signal.comment or "",
        is_selector=signal.is_multiplexer,
        selector=signal.multiplexer_signal,
        selected_by=signal.multiplexer_ids,
    )
