"""Read an ARXML file through cantools.

It reads an ECU's own configuration, which has no cluster. Vehicles of formats 1 and 2 have their wire from it
too, so they keep it until they are planned again.
"""

from pathlib import Path

import cantools

from dbc.database import Database, Definition, Signal
from dbc.errors import check_limit
from dbc.files import read_text
from dbc.frames import EXTENDED
from dbc.limits import MAX_ARXML_BYTES, MAX_BITRATE, MAX_MESSAGES, MIN_BITRATE
from dbc.services import NETWORK_MANAGEMENT


def read_with_cantools(path: Path, cluster: str | None) -> tuple[Database, str | None] | None:
    """With its cluster's name. None if it cannot, and so no stored vehicle rests on its reading."""
    try:
        loaded = cantools.database.load_string(read_text(path, MAX_ARXML_BYTES), "arxml", strict=False)
    except Exception:  # cantools raises many kinds on a file that it was not made for
        return None
    assert isinstance(loaded, cantools.database.Database)
    messages = [message for message in loaded.messages if cluster in (None, message.bus_name)]
    check_limit(path, len(messages), MAX_MESSAGES, "messages")
    definitions = {message.name: _definition(message) for message in messages}
    is_complete = all(None not in each.security.values() for each in definitions.values())
    if not (messages and is_complete) or (cluster is None and len(loaded.buses) > 1):
        return None
    bus = next((bus for bus in loaded.buses if cluster in (None, bus.name)), None)
    rates = [_bitrate(bus.baudrate), _bitrate(bus.fd_baudrate)] if bus else [None, None]
    nodes = tuple(node.name for node in loaded.nodes)
    if len(loaded.buses) > 1:
        used = {node for each in definitions.values() for node in each.senders + each.receivers}
        nodes = tuple(node for node in nodes if node in used)
    return Database(path, definitions, nodes, (), rates[0], rates[1]), bus.name if bus else None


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
        start_value=signal.raw_initial or 0,
    )
