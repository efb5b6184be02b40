"""The secured bus as a DBC, for tools that know nothing of secoc."""

import re
from collections.abc import Iterator

from dbc.database import Annotation, Definition, Signal
from dbc.formats import own_settings
from dbc.formats.drawing import Drawn, frames_of
from dbc.formats.statements import quoted
from dbc.frames import EXTENDED
from dbc.limits import MAX_BITRATE
from dbc.message import Message, Secured
from dbc.model import Bus, Vehicle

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
    "SecOC_Settings": ("STRING", '""'),
}
_SAID = {"data_id", "mac_bits", "freshness_bits", "freshness_full_bits", "length_bytes", "brs"}  # by those
_START = "GenSigStartValue"
# We write these ourselves, and long names in full.
_REPLACED = {
    *map(str.lower, (*_ATTRIBUTES, "Baudrate", "BaudrateCANFD", "SecOC_Sync")),
    *(f"system{kind}longsymbol" for kind in ("node", "message", "signal")),
}
_ORDER = [
    *("VAL_TABLE_", "BO_TX_BU_", "EV_", "ENVVAR_DATA_", "CM_", "BA_DEF_", "BA_DEF_REL_", "BA_DEF_DEF_"),
    *("BA_DEF_DEF_REL_", "BA_", "BA_REL_", "VAL_", "SIG_GROUP_", "SIG_VALTYPE_", "SG_MUL_VAL_"),
]


def export_dbc(vehicle: Vehicle, bus: Bus, node: str | None = None) -> bytes:
    """In the bus's `encoding`, or else in Windows-1252 as DBC tools expect, unless that lacks a letter.

    With a `node`, it has only the frames which that sends or receives.
    """
    text = "\n".join(_statements(vehicle, bus, node))
    try:
        return text.encode(bus.encoding or "cp1252", errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape")


def _concerns(bus: Bus, drawn: Drawn, node: str) -> bool:
    members = bus.containers.get(drawn.message, []) if drawn.message else []
    ends = (each for each in (drawn.frame, drawn.message, drawn.serves, *members) if each)
    return any(node in (*each.senders, *each.receivers) for each in ends)


def _statements(vehicle: Vehicle, bus: Bus, node: str | None) -> list[str]:
    drawn = [each for each in frames_of(vehicle, bus) if node is None or _concerns(bus, each, node)]
    frames = {each.frame.id: each.frame for each in drawn}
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
    if bus.sync:
        rest += [
            'BA_DEF_ "SecOC_Sync" STRING;',
            f'BA_ "SecOC_Sync" "{own_settings.sync_text(bus.sync, _word)}";',
        ]
    signals = (signal for frame in frames.values() for signal in frame.signals.values())
    if lacks_starts := _START.lower() not in map(str.lower, defined) and any(s.start_value for s in signals):
        rest.append(f'BA_DEF_ SG_ "{_START}" FLOAT 0 0;')
    names: set[str] = set()
    for frame, message, _ in drawn:
        sender = _word(frame.senders[0]) if frame.senders else _NO_NODE
        body += ["", f"BO_ {frame.id} {_unique(frame.name, names)}: {frame.length} {sender}"]
        signal_names: set[str] = set()
        words = {name: _unique(name, signal_names) for name in frame.signals}
        for signal in frame.signals.values():
            body.append(_signal_line(signal, words[signal.name], frame))
            rest += _signal_details(signal, words, frame)
            if lacks_starts and signal.start_value:
                rest.append(f'BA_ "{_START}" SG_ {frame.id} {words[signal.name]} {signal.start_value};')
        rest += _frame_details(frame, _security(bus, message))
        rest += [
            _about(frame, each, words)
            for each in frame.annotations
            if each.attribute in carried and all(signal.name in words for signal in each.signals)
        ]
    rest.sort(key=lambda line: _ORDER.index(line.partition(" ")[0]))
    tables = [line for line in rest if line.startswith("VAL_TABLE_")]
    return [*body[:7], *tables, *body[7:], "", *rest[len(tables) :], ""]


def _security(bus: Bus, message: Message | None) -> dict[str, object]:
    """To other tools, SC_Message means that the trailer is in the message's own frame."""
    if message is None:
        return {"SecOC_Settings": f'"{own_settings.OWN_FRAME}"'}
    attributes: dict[str, object] = {}
    said = _SAID
    if isinstance(message, Secured):
        layout = message.layout
        attributes = {
            "SC_Message": int(message.carrier in ("inline", "append")),
            "SCP_DataId": layout.data_id & 0xFFFF,
            "SCP_AuthInfoTxLength": layout.mac_bits,
            "SCP_FreshnessValueLength": layout.freshness_full_bits,
            "SCP_FreshnessValueTxLength": layout.freshness_bits,
            "SecOC_PayloadLength": layout.length,
        }
        said = _SAID - {"data_id"} if layout.data_id >> 16 else _SAID
    return attributes | {"SecOC_Settings": f'"{own_settings.text_for(bus, message, said, _word)}"'}


def _frame_details(frame: Definition, security: dict[str, object]) -> Iterator[str]:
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
    yield from (f'BA_ "{name}" BO_ {frame.id} {value};' for name, value in (attributes | security).items())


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
