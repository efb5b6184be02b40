"""The default back end: OpenSSL through `cryptography`, so AES-NI and ARMv8 crypto are used."""

from functools import cached_property

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import keywrap
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.cmac import CMAC

from keymgmt.hsm import Hsm, HsmError, Key, Use


class OpensslHsm(Hsm):
    def import_key(self, material: bytes, use: Use) -> Key:
        return OpensslKey(material)


class OpensslKey(Key):
    def __init__(self, material: bytes) -> None:
        self._material = material
        self._aes = algorithms.AES(material)
        self._fresh_cmac = CMAC(self._aes).copy  # a copy skips the key schedule

    @cached_property
    def _gcm(self) -> AESGCM:
        return AESGCM(self._material)

    def cmac(self, data: bytes) -> bytes:
        context = self._fresh_cmac()
        context.update(data)
        return context.finalize()

    def encrypt(self, nonce: bytes, associated: bytes, plaintext: bytes) -> bytes:
        return self._gcm.encrypt(nonce, plaintext, associated)

    def decrypt(self, nonce: bytes, associated: bytes, ciphertext: bytes, tag: bytes) -> bytes | None:
        try:
            if len(tag) == 16:
                return self._gcm.decrypt(nonce, ciphertext + tag, associated)
            context = Cipher(self._aes, modes.GCM(nonce, tag, min_tag_length=12)).decryptor()
            context.authenticate_additional_data(associated)
            return context.update(ciphertext) + context.finalize()
        except InvalidTag:
            return None

    def wrap(self, key: Key) -> bytes:
        return keywrap.aes_key_wrap(self._material, key.export())

    def unwrap(self, wrapped: bytes, use: Use, *, exportable: bool = False) -> Key:
        try:
            return OpensslKey(keywrap.aes_key_unwrap(self._material, wrapped))
        except keywrap.InvalidUnwrap:
            raise HsmError("a wrapped key is damaged, or wrapped under another key") from None

    def export(self) -> bytes:
        return self._material
