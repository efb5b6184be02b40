"""How keys are named, and how one is derived from another."""

import hashlib
from functools import cache

from dbc.model import Secured
from keymgmt.hsm import KEY_BYTES, Hsm, Key, Use

NAME_BYTES = 8
CODE_BYTES = 6

_MESSAGE = "message/"


def message_subject(message: Secured) -> str:
    return f"{_MESSAGE}{message.layout.data_id}"


def sync_subject(bus: str) -> str:
    return f"sync/{bus}"


def time_subject(bus: str, timekeeper: str) -> str:
    return f"time/{bus}/{timekeeper}"


def pair_subject(bus: str, timekeeper: str) -> str:
    return f"pair/{bus}/{timekeeper}"


def storage_subject(node: str) -> str:
    return f"storage/{node}"


def subject_code(subject: str) -> bytes:
    """A subject on the wire: a message's data id, or else a digest of its name."""
    if subject.startswith(_MESSAGE):
        return int(subject.removeprefix(_MESSAGE)).to_bytes(CODE_BYTES)
    return _digest(subject)[:CODE_BYTES]


def is_volatile(message: Secured) -> bool:
    """A repeated nonce breaks GMAC and GCM, so their keys never outlive a sender's memory."""
    return message.layout.algorithm != "cmac"


@cache
def name_code(name: str) -> bytes:
    return _digest(name)[:NAME_BYTES]


def layout_digest(message: Secured) -> bytes:
    """All that decides how a PDU is read, and nothing about one node or one bus."""
    layout = message.layout
    numbers = (
        *(layout.data_id, layout.length, layout.dynamic, layout.header_bytes),
        *(layout.mac_bits, layout.freshness_bits, layout.link_position, layout.link_bits),
        *(layout.area_offset, layout.area_bytes, layout.addressed),
    )
    return _digest(" ".join((layout.algorithm, *(str(int(number)) for number in numbers))))[:NAME_BYTES]


def agreement_digest(message: Secured) -> bytes:
    """All that its sender, its receivers and the service must agree on."""
    return _digest(f"{layout_digest(message).hex()} {message.home} {message.sender}")[:4]


def derive(hsm: Hsm, parent: Key, label: bytes, context: bytes, use: Use) -> Key:
    """SP 800-108 in counter mode, with CMAC. One block is one call, which every back end can make."""
    block = (1).to_bytes(4) + label + b"\0" + context + (8 * KEY_BYTES).to_bytes(4)
    return hsm.import_key(parent.cmac(block), use)


def derive_pair_key(hsm: Hsm, time_key: Key, node: str) -> Key:
    return derive(hsm, time_key, b"secoc pair", name_code(node), Use.MAC)


def derive_join_key(hsm: Hsm, device_mac: Key, context: bytes) -> Key:
    return derive(hsm, device_mac, b"secoc join", context, Use.MAC)


def derive_working_key(hsm: Hsm, base_key: Key, run: bytes, message: Secured) -> Key:
    context = run + name_code(message.sender or "") + layout_digest(message)
    return derive(hsm, base_key, b"secoc work", context, Use.AEAD if is_volatile(message) else Use.MAC)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
