"""The secured bus as a DBC, for tools that know nothing of secoc."""

import re
from collections.abc import Iterator
from dataclasses import replace

from dbc.database import Annotation, Definition, Signal
from dbc.formats.statements import quoted
from dbc.frames import EXTENDED, padded
from dbc.limits import MAX_BITRATE
from dbc.message import Message, Secured
from dbc.model import SERVICE, Bus, Vehicle

_NO_NODE = "Vector__XXX"
_FRAME_FORMATS = ["StandardCAN", "ExtendedCAN", "reserved", "J1939PG", *["reserved"] * 10]
_FRAME_FORMATS += ["StandardCAN_FD", "ExtendedCAN_FD"]
_ATTRIBUTES = {  # name: type, default
    "GenMsgCycleTime": ("INT 0 1000000000", "0"),
    "VFrameFormat": ("ENUM " + ",".join(f'"{name}"' for name in _FRAME_FORMATS), '"StandardCAN"'),
    "CANFD_BRS": ('ENUM "0","1"', '"1"'),
    "SC_Message": ('ENUM "No","Yes"', '"No"'),
    "SCP_DataId": ("INT 0 65535", "0"),
    "SCP_AuthInfoTxLength": ("INT 0 512", "0"),
    "SCP_FreshnessValueLength": ("INT 0 512", "0"),
    "SCP_FreshnessValueTxLength": ("INT 0 512", "0"),
    "SecOC_PayloadLength": ("INT 0 65535", "0"),
}
# We write these ourselves, and long names in full.
_REPLACED = {
    *map(str.lower, (*_ATTRIBUTES, "Baudrate", "BaudrateCANFD")),
    *(f"system{kind}longsymbol" for kind in ("node", "message", "signal")),
}
_ORDER = [
    *("VAL_TABLE_", "BO_TX_BU_", "EV_", "ENVVAR_DATA_", "CM_", "BA_DEF_", "BA_DEF_REL_", "BA_DEF_DEF_"),
    *("BA_DEF_DEF_REL_", "BA_", "BA_REL_", "VAL_", "SIG_GROUP_", "SIG_VALTYPE_", "SG_MUL_VAL_"),
]


def export_dbc(vehicle: Vehicle, bus: Bus) -> bytes:
    """In the bus's `encoding`, or else in Windows-1252 as DBC tools expect, unless that lacks a letter."""
    text = "\n".join(_statements(vehicle, bus))
    try:
        return text.encode(bus.encoding or "cp1252", errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape")


def _statements(vehicle: Vehicle, bus: Bus) -> list[str]:
    frames = {frame.id: frame for frame in _frames(vehicle, bus)}  # a companion replaces its drawing
    nodes = {node for frame in frames.values() for node in frame.senders + frame.receivers} | bus.nodes
    nodes.update(
        node for frame in frames.values() for each in frame.signals.values() for node in each.receivers
    )
    body = ['VERSION ""', "", "NS_ :", "", "BS_:", "", f"BU_: {' '.join(sorted(set(map(_word, nodes))))}"]
    defined = {
        each.attribute for each in bus.annotations if each.head.startswith(("BA_DEF_ ", "BA_DEF_REL_"))
    }
    carried = {name for name in defined if name.strip().lower() not in _REPLACED} | {""}
    rest = [
        " ".join(filter(None, (each.head, each.node and _word(each.node), each.tail))) + ";"
        for each in bus.annotations
        if each.attribute in carried and (not each.node or each.node in nodes)
    ]
    for name, (kind, default) in _ATTRIBUTES.items():
        rest += [f'BA_DEF_ BO_ "{name}" {kind};', f'BA_DEF_DEF_ "{name}" {default};']
    for name, rate in {"Baudrate": bus.bitrate, "BaudrateCANFD": bus.data_bitrate}.items():
        if rate:
            rest += [f'BA_DEF_ "{name}" INT 0 {MAX_BITRATE};', f'BA_ "{name}" {rate};']
    names: set[str] = set()
    for frame in frames.values():
        sender = _word(frame.senders[0]) if frame.senders else _NO_NODE
        body += ["", f"BO_ {frame.id} {_unique(frame.name, names)}: {frame.length} {sender}"]
        signal_names: set[str] = set()
        words = {name: _unique(name, signal_names) for name in frame.signals}
        for signal in frame.signals.values():
            body.append(_signal_line(signal, words[signal.name], frame))
            rest += _signal_details(signal, words, frame)
        rest += _frame_details(frame)
        rest += [
            _about(frame, each, words)
            for each in frame.annotations
            if each.attribute in carried and all(signal.name in words for signal in each.signals)
        ]
    rest.sort(key=lambda line: _ORDER.index(line.partition(" ")[0]))
    tables = [line for line in rest if line.startswith("VAL_TABLE_")]
    return [*body[:7], *tables, *body[7:], "", *rest[len(tables) :], ""]


def _frame_details(frame: Definition) -> Iterator[str]:
    if len(frame.senders) > 1:
        yield f"BO_TX_BU_ {frame.id} : {','.join(map(_word, frame.senders))};"
    if frame.comment:
        yield f"CM_ BO_ {frame.id} {quoted(frame.comment)};"
    attributes = {
        "VFrameFormat": _FRAME_FORMATS.index(_frame_format(frame)),
        "GenMsgCycleTime": round(frame.cycle_ms or 0),
    }
    if not frame.brs:
        attributes["CANFD_BRS"] = 0
    yield from (
        f'BA_ "{name}" BO_ {frame.id} {value};' for name, value in (attributes | frame.security).items()
    )


def _frame_format(frame: Definition) -> str:
    if frame.j1939 and not frame.fd:
        return "J1939PG"
    classic = "ExtendedCAN" if frame.id & EXTENDED else "StandardCAN"
    return f"{classic}_FD" if frame.fd else classic


def _about(frame: Definition, annotation: Annotation, words: dict[str, str]) -> str:
    signals = " ".join(words[signal.name] for signal in annotation.signals)
    if annotation.head == "SIG_GROUP_":
        return f"SIG_GROUP_ {frame.id} {annotation.tail} {signals};"
    subject = f"SG_ {frame.id} {signals}" if signals else f"{'' if annotation.node else 'BO_ '}{frame.id}"
    node = f" {_word(annotation.node)}" if annotation.node else ""
    return f"{annotation.head}{node} {subject} {annotation.tail};"


def _frames(vehicle: Vehicle, bus: Bus) -> Iterator[Definition]:
    for message in bus.messages.values():
        if not isinstance(message, Secured):
            yield _as_sent(message, message.id, message.length, message.definition.signals)
    for message in bus.secured:
        yield from _secured_frames(message)
    if (sync := bus.sync) and not any(message.id == sync.id for message in bus.messages.values()):
        fields = _fields(0, Trip=sync.trip_bits, Reset=sync.reset_bits, Authenticator=sync.mac_bits)
        frame = Definition("SecOC_Sync", sync.id, padded(sync.length), fd=sync.length > 8, signals=fields)
        yield replace(frame, senders=(sync.master,) if sync.master else (), cycle_ms=sync.period_ms)
    service = (vehicle.key_service.node or "",)
    for (home, speaker), can_id in bus.time_ids.items():
        senders = service if speaker == SERVICE else (speaker,)
        yield Definition(
            f"SecOC_Time_{home}_{speaker}", can_id, 8, senders=senders, signals=_fields(0, Kind=4, Body=60)
        )
    if bus.key_sync_id is not None and not bus.time_ids:
        fields = _fields(0, Generation=4, Period=12, Authenticator=48)
        cycle_ms = vehicle.key_service.sync_period_ms
        yield Definition(
            "SecOC_KeySync", bus.key_sync_id, 8, senders=service, signals=fields, cycle_ms=cycle_ms
        )
    for node, (up, down) in bus.key_ids.items():
        for name, can_id, senders in ((f"KeysFrom_{node}", up, (node,)), (f"KeysTo_{node}", down, service)):
            yield Definition(
                f"SecOC_{name}", can_id, 64 if bus.fd else 8, fd=bus.fd, senders=senders, comment="ISO-TP"
            )


def _secured_frames(message: Secured) -> Iterator[Definition]:
    layout, name = message.layout, message.name
    widths = {f"{name}_Freshness": layout.freshness_bits, f"{name}_Authenticator": layout.mac_bits}
    widths[f"{name}_MsgLink"] = layout.link_bits
    signals: dict[str, Signal] = {}
    if message.carrier != "isotp" and not layout.algorithm.encrypts:
        shift = 0 if message.carrier == "inline" else 8 * layout.header_bytes
        fitting = (s for s in message.definition.signals.values() if s.byte_span.stop <= message.length)
        signals = {signal.name: replace(signal, start=signal.start + shift) for signal in fitting}
    start = layout.header_bytes + layout.length
    drawn = any(signal.byte_span.stop > start for signal in signals.values())
    if message.carrier in ("inline", "append") and not (layout.dynamic or drawn):
        signals |= _fields(8 * start, **widths)
    if layout.header_bytes and message.carrier in ("append", "companion"):
        signals |= _fields(0, **{f"{name}_Length": 8 * layout.header_bytes})
    length = {"inline": message.length, "j1939": layout.pdu_bytes}.get(
        message.carrier, message.frames()[0][1]
    )
    frame = _as_sent(message, message.id, length, signals)
    frame.fd = bool(message.frames()[0][2])
    frame.comment = f"{frame.comment} Secured: {layout.algorithm}, {message.carrier}.".strip()
    frame.security = {
        "SC_Message": 1,
        "SCP_DataId": layout.data_id,
        "SCP_AuthInfoTxLength": layout.mac_bits,
        "SCP_FreshnessValueLength": layout.freshness_full_bits,
        "SCP_FreshnessValueTxLength": layout.freshness_bits,
        "SecOC_PayloadLength": layout.length,
    }
    yield frame
    if message.companion_id is not None:
        trailer = _as_sent(message, message.companion_id, layout.trailer_bytes, _fields(0, **widths))
        yield replace(trailer, name=f"{name}_Trailer", annotations=[], comment=f"The trailer of {name}.")
    if message.flow_control_id is not None:
        yield Definition(f"{name}_FlowControl", message.flow_control_id, 8, fd=message.bus_is_fd)


def _as_sent(message: Message, can_id: int, length: int, signals: dict[str, Signal]) -> Definition:
    """A signal keeps its own receivers, unless the vehicle's file has named others for the message."""
    as_drawn = set(message.receivers) == set(message.definition.receivers) - {message.sender}
    kept = message.definition.signals if as_drawn else {}
    signals = {n: s if n in kept else replace(s, receivers=message.receivers) for n, s in signals.items()}
    return replace(
        message.definition,
        id=can_id,
        length=length if message.by_transport else padded(length),
        fd=message.fd or (length > 8 and not message.by_transport),
        brs=message.brs,
        senders=message.senders,
        receivers=message.receivers,
        cycle_ms=message.cycle_ms,
        signals=signals,
        security={},
    )


def _fields(position: int, /, **widths: int) -> dict[str, Signal]:
    """Big-endian fields end to end. Most tools stop at 64 bits, so a longer one is split."""
    signals = {}
    for name, bits in widths.items():
        for part, done in enumerate(range(0, bits, 64)):
            label = f"{name}{part + 1}" if part else name
            signals[label] = Signal(label, (position + done) ^ 7, min(64, bits - done), big_endian=True)
        position += bits
    return signals


def _signal_line(signal: Signal, word: str, frame: Definition) -> str:
    mark = f"m{signal.selected_by[0]}" if signal.selected_by else ""
    if signal.is_selector:
        mark += "M"
    layout = f"{signal.start}|{signal.length}@{int(not signal.big_endian)}{'-' if signal.signed else '+'}"
    scaling = f"({signal.scale},{signal.offset}) [{signal.minimum or 0}|{signal.maximum or 0}]"
    receivers = ",".join(map(_word, signal.receivers)) or _NO_NODE
    return f" SG_ {f'{word} {mark}'.strip()} : {layout} {scaling} {_text(signal.unit)} {receivers}"


def _signal_details(signal: Signal, words: dict[str, str], frame: Definition) -> Iterator[str]:
    subject = f"{frame.id} {words[signal.name]}"
    if signal.comment:
        yield f"CM_ SG_ {subject} {quoted(signal.comment)};"
    if signal.choices:
        yield f"VAL_ {subject} {' '.join(f'{n} {_text(label)}' for n, label in signal.choices.items())} ;"
    if signal.floating:
        yield f"SIG_VALTYPE_ {subject} : {1 if signal.length == 32 else 2};"
    extended = sum(other.is_selector for other in frame.signals.values()) > 1
    if signal.selector in words and signal.selected_by and (extended or len(signal.selected_by) > 1):
        ranges = ", ".join(f"{n}-{n}" for n in signal.selected_by)
        yield f"SG_MUL_VAL_ {subject} {words[signal.selector]} {ranges};"


def _word(name: str) -> str:
    return re.sub(r"^(?=\d)|\W", "_", name, flags=re.ASCII) or "_"


def _unique(name: str, taken: set[str]) -> str:
    word = _word(name)
    while word in taken:
        word += "_"
    taken.add(word)
    return word


def _text(text: str) -> str:
    """A unit or a label, which has one line."""
    return quoted(" ".join(text.splitlines()))
