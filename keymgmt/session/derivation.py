"""How keys are named, and how one is derived from another."""

import hashlib
from collections.abc import Iterable
from functools import cache

from dbc.errors import folded
from dbc.frames import J1939_PRIORITY
from dbc.message import Message, Secured
from dbc.model import Vehicle
from keymgmt.hsm import KEY_BYTES, Hsm, Key, Use
from keymgmt.static_state import STATIC

NAME_BYTES = 8
CODE_BYTES = 6
AGREEMENT_BYTES = 4

_STORED, _VOLATILE, _UNNAMED = "message/", "volatile/", "code/"


def message_subject(message: Secured, sender: str) -> str:
    """Senders share a stored key. A volatile one is for one sender, and only for files that agree."""
    data_id = message.layout.data_id
    if is_volatile(message):
        return f"{_VOLATILE}{agreement_digest(message, [sender]).hex()}{data_id:04x}"
    return f"{_STORED}{data_id}"


def is_stored_message(subject: str) -> bool:
    return subject.startswith(_STORED)


def is_volatile_subject(subject: str) -> bool:
    return subject.startswith(_VOLATILE)


def sync_subject(bus: str) -> str:
    return f"sync/{bus}"


def time_subject(bus: str, timekeeper: str) -> str:
    return f"time/{bus}/{timekeeper}"


def pair_subject(bus: str, timekeeper: str) -> str:
    return f"pair/{bus}/{timekeeper}"


def static_subject(name: str) -> str:
    return f"{STATIC}{name}"


def storage_subject(node: str) -> str:
    return f"storage/{node}"


def clearance_subject(message: Message) -> str:
    """Its key secures nothing. That a node holds it shows that security has left the message's id."""
    can_id = message.id & ~J1939_PRIORITY if message.by_pgn else message.id
    return f"{_UNNAMED}{clearance_prefix(message.bus):04x}{can_id:08x}"


def moves_subject(vehicle: Vehicle) -> str:
    """The clearance of all the ids that an update has moved. It is empty if there are none."""
    moved = sorted(f"{bus.name}/{can_id}" for bus in vehicle.buses.values() for can_id in bus.moved_ids)
    return f"{_UNNAMED}ffff{_digest(' '.join(moved))[:4].hex()}" if moved else ""


def clearance_prefix(bus: str) -> int:
    """It is never 0, which would make the subject a message's."""
    return int.from_bytes(_digest(bus)[:2]) or 1


def owner_code(label: str, data_id: int) -> bytes:
    """Tells a node whose key it is given, where its files do not. No subject has this code."""
    return _digest(f"owner {folded(label)}")[:AGREEMENT_BYTES] + data_id.to_bytes(2)


def stored_data_id(subject: str) -> int:
    return int(subject.removeprefix(_STORED))


def subject_code(subject: str) -> bytes:
    """A subject on the wire. A message's ends in its data id, and any other is a digest of its name."""
    if is_stored_message(subject):
        return stored_data_id(subject).to_bytes(CODE_BYTES)
    if subject.startswith((_VOLATILE, _UNNAMED)):
        return bytes.fromhex(subject.partition("/")[2])
    return _digest(subject)[:CODE_BYTES]


def stored_subject_at(code: bytes) -> str:
    """What a node files a key under that its files do not name."""
    return f"{_UNNAMED}{code.hex()}" if any(code[:AGREEMENT_BYTES]) else f"{_STORED}{int.from_bytes(code)}"


def data_id_at(code: bytes) -> int:
    return int.from_bytes(code[AGREEMENT_BYTES:])


def unknown_message_at(code: bytes) -> str:
    """What a report calls a message that the files lack."""
    return f"data id {data_id_at(code)}"


def is_volatile(message: Secured) -> bool:
    """A repeated nonce breaks GMAC and GCM, so their keys never outlive a sender's memory."""
    return message.layout.algorithm.needs_nonce


@cache
def name_code(name: str) -> bytes:
    return _digest(name)[:NAME_BYTES]


def layout_digest(message: Secured) -> bytes:
    """With the name in it, no data id that an edit has moved lets one message pass for another."""
    return _digest(f"{message.layout.text} {folded(message.name)}")[:NAME_BYTES]


def agreement_digest(message: Secured, senders: Iterable[str]) -> bytes:
    """All that its senders, its receivers and the service must agree on."""
    words = layout_digest(message).hex(), message.home, *sorted(senders)
    return _digest(" ".join(words))[:AGREEMENT_BYTES]


def derive(hsm: Hsm, parent: Key, label: bytes, context: bytes, use: Use) -> Key:
    """SP 800-108 in counter mode, with CMAC. One block is one call, which every back end can make."""
    return hsm.import_key(parent.cmac(_block(label, context)), use)


def _block(label: bytes, context: bytes) -> bytes:
    return (1).to_bytes(4) + label + b"\0" + context + (8 * KEY_BYTES).to_bytes(4)


def derive_pair_key(hsm: Hsm, time_key: Key, node: str) -> Key:
    return derive(hsm, time_key, b"secoc pair", name_code(node), Use.MAC)


def she_master_key(device_mac: Key, node: str, epoch: int) -> bytes:
    """It is derived, so that every backup of the service's store opens the SHE."""
    return device_mac.cmac(_block(b"secoc she", name_code(node) + epoch.to_bytes(4)))


def derive_join_key(hsm: Hsm, device_mac: Key, context: bytes) -> Key:
    return derive(hsm, device_mac, b"secoc join", context, Use.MAC)


def derive_working_key(hsm: Hsm, base_key: Key, run: bytes, message: Secured, sender: str) -> Key:
    context = run + name_code(sender) + layout_digest(message)
    return derive(hsm, base_key, b"secoc work", context, Use.AEAD if is_volatile(message) else Use.MAC)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
