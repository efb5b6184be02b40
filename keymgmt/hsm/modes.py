"""CMAC (RFC 4493) and key wrap (RFC 3394) over a chip that offers only AES. The key stays in the chip."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from hmac import compare_digest
from typing import Protocol

from keymgmt.hsm import WRAPPED_BYTES, Hsm, HsmError, Key, Use

BLOCK_BYTES = 16

_HALF_BYTES = 8
_ZERO = bytes(BLOCK_BYTES)
_CHUNK_BYTES = 512  # chips limit what one call takes
_REDUCTION = (1 << 128) | 0x87
_WRAP_CHECK = b"\xa6" * _HALF_BYTES
_WRAP_STEPS = range(1, 13)  # six for each half of a 128-bit key


class Aes(Protocol):
    def encrypt(self, iv: bytes, blocks: bytes) -> bytes:
        """In CBC mode."""

    def decrypt(self, block: bytes) -> bytes: ...


class ModesKey(Key):
    """`loaded` makes the key ready for one operation. What it wraps or unwraps passes through memory."""

    def __init__(self, hsm: Hsm, loaded: Callable[[], AbstractContextManager[Aes]]) -> None:
        self._hsm, self._loaded = hsm, loaded

    def cmac(self, data: bytes) -> bytes:
        with self._loaded() as aes:
            subkey = _doubled(aes.encrypt(_ZERO, _ZERO))
            if not data or len(data) % BLOCK_BYTES:
                subkey = _doubled(subkey)
                data += b"\x80"
                data += bytes(-len(data) % BLOCK_BYTES)
            data = data[:-BLOCK_BYTES] + xor(data[-BLOCK_BYTES:], subkey)
            chained = _ZERO
            for start in range(0, len(data), _CHUNK_BYTES):
                chained = aes.encrypt(chained, data[start : start + _CHUNK_BYTES])[-BLOCK_BYTES:]
        return chained

    def wrap(self, key: Key) -> bytes:
        check, (first, second) = _WRAP_CHECK, _halves(key.export())
        with self._loaded() as aes:
            for step in _WRAP_STEPS:
                high, low = _halves(aes.encrypt(_ZERO, check + first))
                check = xor(high, step.to_bytes(_HALF_BYTES))
                first, second = second, low
        return check + first + second

    def unwrap(self, wrapped: bytes, use: Use, *, exportable: bool = False) -> Key:
        if len(wrapped) != WRAPPED_BYTES:
            raise HsmError("a wrapped key has the wrong length")
        check, (first, second) = wrapped[:_HALF_BYTES], _halves(wrapped[_HALF_BYTES:])
        with self._loaded() as aes:
            for step in reversed(_WRAP_STEPS):
                check, low = _halves(aes.decrypt(xor(check, step.to_bytes(_HALF_BYTES)) + second))
                first, second = low, first
        if not compare_digest(check, _WRAP_CHECK):
            raise HsmError("a wrapped key is damaged, or wrapped under another key")
        return self._hsm.import_key(first + second, use)

    def encrypt(self, nonce: bytes, associated: bytes, plaintext: bytes) -> bytes:
        raise HsmError("a stored key is never used for GCM")

    def decrypt(self, nonce: bytes, associated: bytes, ciphertext: bytes, tag: bytes) -> bytes | None:
        raise HsmError("a stored key is never used for GCM")


def xor(one: bytes, other: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(one, other, strict=True))


def _doubled(block: bytes) -> bytes:
    value = int.from_bytes(block) << 1
    return (value ^ (_REDUCTION * (value >> 128))).to_bytes(BLOCK_BYTES)


def _halves(block: bytes) -> tuple[bytes, bytes]:
    return block[:_HALF_BYTES], block[_HALF_BYTES:]
