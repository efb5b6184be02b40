"""Read one CAN cluster of an ARXML file through cantools."""

from pathlib import Path
from xml.etree import ElementTree

import cantools

from dbc.database import Database, Definition, Repair, Signal
from dbc.errors import InputError, Problem, VehicleError, check_limit, suggest
from dbc.files import read_text
from dbc.frames import EXTENDED
from dbc.limits import MAX_ARXML_BYTES, MAX_ARXML_TAGS, MAX_MESSAGES

# cantools passes over these, and a PDU secured without them would not be the one described.
_UNREAD = {
    "USE-AS-CRYPTOGRAPHIC-I-PDU": 'carrier = "companion"',
    "USE-SECURED-PDU-HEADER": "header_bytes",
    "SECURED-AREA-LENGTH": "area_length_bytes",
    "MESSAGE-LINK-LENGTH": "link_bits",
}


def read_arxml(path: Path, cluster: str | None) -> Database:
    text = read_text(path, MAX_ARXML_BYTES)
    check_limit(path, text.count("<"), MAX_ARXML_TAGS, "tags", "export one cluster")
    try:
        secured_pdus = ElementTree.fromstring(text).findall(".//{*}SECURED-I-PDU")
        loaded = cantools.database.load_string(text, "arxml", strict=False)
    except Exception as error:  # cantools raises many kinds on an incomplete file
        raise InputError(f"{path}: cannot be read as ARXML: {error}; export it again, or as a DBC") from None
    assert isinstance(loaded, cantools.database.Database)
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
    ] + [
        f"{pdu.findtext('{*}SHORT-NAME')} sets {tag}, which is not read; set {key} in vehicle.toml"
        for pdu in secured_pdus
        for tag, key in _UNREAD.items()
        if pdu.findtext(f".//{{*}}{tag}", "0").strip().lower() not in ("0", "false", "no-header")
    ]
    repairs = tuple(Repair(str(path), 0, "unread", note) for note in notes)
    return Database(path, definitions, tuple(node.name for node in loaded.nodes), repairs)


def _definition(message: cantools.database.Message) -> Definition:
    definition = Definition(
        name=message.name,
        id=message.frame_id | (EXTENDED if message.is_extended_frame else 0),
        length=message.length,
        fd=message.is_fd or message.length > 8,
        senders=tuple(message.senders),
        receivers=tuple(sorted(message.receivers)),
        cycle_ms=message.cycle_time,
        comment=message.comment or "",
        signals={signal.name: _signal(signal) for signal in message.signals},
    )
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
        choices={number: str(text) for number, text in (signal.choices or {}).items()},
        is_selector=signal.is_multiplexer,
        selector=signal.multiplexer_signal,
        selected_by=signal.multiplexer_ids,
    )
