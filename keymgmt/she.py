"""The SHE memory update protocol, M1 to M5, for the tool that sends it and the device that takes it."""

import enum
from dataclasses import dataclass, field
from hmac import compare_digest
from typing import NamedTuple

from Crypto.Cipher import AES
from Crypto.Hash import CMAC
from Crypto.Util.strxor import strxor

from dbc.errors import InputError, SecocError

UID_BYTES = 15
WILDCARD_UID = bytes(UID_BYTES)
MAX_COUNTER = (1 << 28) - 1
SECRET_KEY, MASTER_ECU_KEY, BOOT_MAC_KEY, BOOT_MAC, RAM_KEY = 0, 1, 2, 3, 14
_USER_KEYS = range(4, 14)
_ENCRYPTION = bytes.fromhex("010153484500800000000000000000b0")
_MAC = bytes.fromhex("010253484500800000000000000000b0")


class Flags(enum.IntFlag):
    """In M2's order. The last bit is SHE+, and zero on plain SHE."""

    WRITE_PROTECTION = 0b100000
    BOOT_PROTECTION = 0b010000
    DEBUGGER_PROTECTION = 0b001000
    KEY_USAGE = 0b000100
    WILDCARD = 0b000010  # set: later updates must name the device's UID
    VERIFY_ONLY = 0b000001


NO_FLAGS = Flags(0)


class Messages(NamedTuple):
    m1: bytes
    m2: bytes
    m3: bytes
    m4: bytes
    m5: bytes


@dataclass(frozen=True)
class SlotContent:
    key: bytes = field(repr=False)
    counter: int = 0
    flags: Flags = NO_FLAGS


def update(uid: bytes, slot: int, auth_slot: int, auth_key: bytes, new: SlotContent) -> Messages:
    """M1 to M3 for the device, and the M4 and M5 that a device with this UID will answer."""
    if not may_authorise(auth_slot, slot):
        raise InputError(f"slot {auth_slot} cannot authorise an update of slot {slot}; see docs/hsm.md")
    m1 = uid + bytes([(slot << 4) | auth_slot])
    head = ((new.counter << 100) | (new.flags << 94)).to_bytes(16)
    m2 = AES.new(derive(auth_key, _ENCRYPTION), AES.MODE_CBC, iv=bytes(16)).encrypt(head + new.key)
    return Messages(m1, m2, _cmac(auth_key, m1 + m2), *_answer(m1, new))


def confirm(m1: bytes, new: SlotContent, m4: bytes, m5: bytes) -> bytes:
    """The UID of the device whose answer proves that it stored the key."""
    uid = m4[:UID_BYTES] if m1[:UID_BYTES] == WILDCARD_UID else m1[:UID_BYTES]
    if not compare_digest(b"".join(_answer(uid + m1[UID_BYTES:], new)), m4 + m5):
        raise SecocError(
            "M4 and M5 do not match: the device did not store this key, counter and slot; "
            "give the options that made the update"
        )
    return uid


@dataclass
class Device:
    """The receiving side, for test benches. An empty slot holds `empty_key`, which varies by chip."""

    uid: bytes
    slots: dict[int, SlotContent]
    empty_key: bytes = field(default=bytes(16), repr=False)

    def load_key(self, m1: bytes, m2: bytes, m3: bytes) -> tuple[bytes, bytes]:
        """M4 and M5. A refusal, named as the specification names it, changes nothing."""
        if (len(m1), len(m2)) != (16, 32):
            raise SecocError("ERC_KEY_UPDATE_ERROR: M1 has 16 bytes and M2 has 32")
        uid, slot, auth_slot = m1[:UID_BYTES], m1[-1] >> 4, m1[-1] & 0xF
        old = self.slots.get(slot, SlotContent(self.empty_key))
        if not may_authorise(auth_slot, slot):
            raise SecocError(f"ERC_KEY_INVALID: slot {auth_slot} cannot authorise slot {slot}")
        if Flags.WRITE_PROTECTION in old.flags:
            raise SecocError("ERC_KEY_WRITE_PROTECTED: the slot is write-protected")
        if auth_slot not in self.slots and auth_slot != slot:
            raise SecocError("ERC_KEY_EMPTY: the authorising slot is empty")
        auth_key = self.slots.get(auth_slot, old).key
        if not compare_digest(_cmac(auth_key, m1 + m2), m3):
            raise SecocError("ERC_KEY_UPDATE_ERROR: M3 is wrong")
        if uid != self.uid and (uid != WILDCARD_UID or Flags.WILDCARD in old.flags):
            raise SecocError("ERC_KEY_UPDATE_ERROR: the UID is not this device's")
        text = AES.new(derive(auth_key, _ENCRYPTION), AES.MODE_CBC, iv=bytes(16)).decrypt(m2)
        head = int.from_bytes(text[:16])
        new = SlotContent(text[16:], head >> 100, Flags((head >> 94) & 0x3F))
        if slot == RAM_KEY:
            new = SlotContent(new.key)
        elif new.counter <= old.counter:
            raise SecocError("ERC_KEY_UPDATE_ERROR: the counter is stale")
        self.slots[slot] = new
        return _answer(self.uid + m1[UID_BYTES:], new)


def may_authorise(auth_slot: int, slot: int) -> bool:
    if slot == RAM_KEY:
        return auth_slot == SECRET_KEY or auth_slot in _USER_KEYS
    if slot in (BOOT_MAC_KEY, BOOT_MAC):
        return auth_slot in (MASTER_ECU_KEY, BOOT_MAC_KEY)
    return slot in (MASTER_ECU_KEY, *_USER_KEYS) and auth_slot in (MASTER_ECU_KEY, slot)


def derive(key: bytes, constant: bytes) -> bytes:
    """SHE's Miyaguchi-Preneel compression, which no library offers. The constant holds the padding."""
    if len(key) != 16:
        raise InputError("SHE keys are AES-128: 32 hex digits")
    state = bytes(16)
    for block in (key, constant):
        state = strxor(strxor(AES.new(state, AES.MODE_ECB).encrypt(block), block), state)
    return state


def _cmac(key: bytes, data: bytes) -> bytes:
    return CMAC.new(derive(key, _MAC), data, ciphermod=AES).digest()


def _answer(m1: bytes, new: SlotContent) -> tuple[bytes, bytes]:
    block = ((new.counter << 100) | (1 << 99)).to_bytes(16)
    m4 = m1 + AES.new(derive(new.key, _ENCRYPTION), AES.MODE_ECB).encrypt(block)
    return m4, _cmac(new.key, m4)
