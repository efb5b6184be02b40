"""The stand-in's non-volatile memory, and a SHE that keeps its keys there."""

import hmac
import json

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.cmac import CMAC

UID = (1).to_bytes(15)
MASTER_SLOT = 1
WRITE_PROTECTED, KEY_USAGE, NO_WILDCARD = 0b10000, 0b00010, 0b00001
ENC_C = bytes.fromhex("010153484500800000000000000000b0")
MAC_C = bytes.fromhex("010253484500800000000000000000b0")


def cmac(key, data):
    mac = CMAC(algorithms.AES(key))
    mac.update(data)
    return mac.finalize()


def cbc(key):
    return Cipher(algorithms.AES(key), modes.CBC(bytes(16)))


def derive(key, constant):
    """SHE's Miyaguchi-Preneel compression."""
    state = bytes(16)
    for block in (key, constant):
        encrypted = cbc(state).encryptor().update(block)
        state = bytes(a ^ b ^ c for a, b, c in zip(encrypted, block, state, strict=True))
    return state


class Memory(dict):
    """All that survives a power cut."""

    def __init__(self, path):
        super().__init__(json.loads(path.read_text()) if path.exists() else {})
        self.path = path

    def __setitem__(self, name, value):
        super().__setitem__(name, value)
        draft = self.path.with_suffix(".new")
        draft.write_text(json.dumps(self))
        draft.replace(self.path)


class She:
    def __init__(self, memory):
        self.memory = memory

    def put(self, slot, key, counter=0, flags=0):
        self.memory[f"slot {slot}"] = {"key": key.hex(), "counter": counter, "flags": flags}

    def slot(self, slot):
        return self.memory.get(f"slot {slot}", {"key": "", "counter": 0, "flags": 0})

    def mac_key(self, slot):
        entry = self.slot(slot)
        return bytes.fromhex(entry["key"]) if entry["flags"] & KEY_USAGE else None

    def update(self, m1, m2, m3):
        """M4 and M5, or None for a refusal."""
        uid, slot, authority = m1[:15], *divmod(m1[15], 16)
        old, secret = self.slot(slot), bytes.fromhex(self.slot(authority)["key"])
        if not secret or authority not in (MASTER_SLOT, slot) or old["flags"] & WRITE_PROTECTED:
            return None
        if not hmac.compare_digest(cmac(derive(secret, MAC_C), m1 + m2), m3):
            return None
        if uid != UID and (any(uid) or old["flags"] & NO_WILDCARD):
            return None
        plain = cbc(derive(secret, ENC_C)).decryptor().update(m2)
        (counter, flags), key = divmod(int.from_bytes(plain[:16]) >> 95, 32), plain[16:]
        if counter <= old["counter"]:
            return None
        self.put(slot, key, counter, flags)
        proof = cbc(derive(key, ENC_C)).encryptor().update((counter << 100 | 1 << 99).to_bytes(16))
        m4 = UID + m1[15:] + proof
        return m4 + cmac(derive(key, MAC_C), m4)
