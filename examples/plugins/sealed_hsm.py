"""A back end whose stored keys are sealed to one board, so that a copied store is useless.

[hsm]
backend = "sealed"
options = { board_secret = "/sys/bus/nvmem/devices/imx-ocotp0/nvmem" }
"""

import hashlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import keywrap
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.cmac import CMAC

from keymgmt import Hsm, HsmError, Key, Use


class SealedHsm(Hsm):
    def import_key(self, material, use):
        return SealedKey(material)

    def store(self, material, use):
        return self._board_key().wrap(SealedKey(material)).hex()

    def load(self, record, use):
        return self._board_key().unwrap(bytes.fromhex(record), use)

    def _board_key(self):
        try:
            secret = (self.folder / self.options["board_secret"]).read_bytes()
        except (KeyError, OSError) as error:
            raise HsmError(f"cannot read the option board_secret: {error}") from None
        return SealedKey(hashlib.sha256(secret).digest())


class SealedKey(Key):
    def __init__(self, material):
        self._aes = algorithms.AES(material)

    def cmac(self, data):
        context = CMAC(self._aes)
        context.update(data)
        return context.finalize()

    def encrypt(self, nonce, associated, plaintext):
        context = Cipher(self._aes, modes.GCM(nonce)).encryptor()
        context.authenticate_additional_data(associated)
        return context.update(plaintext) + context.finalize() + context.tag

    def decrypt(self, nonce, associated, ciphertext, tag):
        context = Cipher(self._aes, modes.GCM(nonce, tag, min_tag_length=12)).decryptor()
        context.authenticate_additional_data(associated)
        try:
            return context.update(ciphertext) + context.finalize()
        except InvalidTag:
            return None

    def wrap(self, key):
        return keywrap.aes_key_wrap(self._aes.key, key._aes.key)

    def unwrap(self, wrapped, use: Use, *, exportable=False):
        try:
            return SealedKey(keywrap.aes_key_unwrap(self._aes.key, wrapped))
        except keywrap.InvalidUnwrap:
            raise HsmError("this key is damaged, or was sealed on another board") from None
