"""The second software back end, which shares no code with OpenSSL."""

from Crypto.Cipher import AES
from Crypto.Hash import CMAC

from keymgmt.hsm import Hsm, HsmError, Key, Use


class PycryptodomeHsm(Hsm):
    def import_key(self, material: bytes, use: Use) -> Key:
        return PycryptodomeKey(material)


class PycryptodomeKey(Key):
    def __init__(self, material: bytes) -> None:
        self._material = material

    def cmac(self, data: bytes) -> bytes:
        return CMAC.new(self._material, data, ciphermod=AES).digest()

    def encrypt(self, nonce: bytes, associated: bytes, plaintext: bytes) -> bytes:
        cipher = AES.new(self._material, AES.MODE_GCM, nonce=nonce)
        cipher.update(associated)
        return b"".join(cipher.encrypt_and_digest(plaintext))

    def decrypt(self, nonce: bytes, associated: bytes, ciphertext: bytes, tag: bytes) -> bytes | None:
        cipher = AES.new(self._material, AES.MODE_GCM, nonce=nonce, mac_len=len(tag))
        cipher.update(associated)
        try:
            return cipher.decrypt_and_verify(ciphertext, tag)
        except ValueError:
            return None

    def wrap(self, key: Key) -> bytes:
        return AES.new(self._material, AES.MODE_KW).seal(key.export())

    def unwrap(self, wrapped: bytes, use: Use, *, exportable: bool = False) -> Key:
        try:
            return PycryptodomeKey(AES.new(self._material, AES.MODE_KW).unseal(wrapped))
        except ValueError:
            raise HsmError("a wrapped key is damaged, or wrapped under another key") from None

    def export(self) -> bytes:
        return self._material
