"""CMAC and key wrap over bare AES, against published vectors and OpenSSL."""

import json
from contextlib import nullcontext

import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st

from keymgmt import HsmError, Use
from keymgmt.hsm.backends import open_hsm
from keymgmt.hsm.modes import ModesKey
from tests.support import KEY

SOFTWARE = open_hsm("cryptography")
# RFC 3394, section 4.1
INNER = bytes.fromhex("00112233445566778899aabbccddeeff")
WRAPPED = bytes.fromhex("1fa68b0a8112b447aef34bd8fb5a7b829d3e862371d2cfe5")


class Chip:
    def __init__(self, material):
        self._aes = algorithms.AES(material)

    def encrypt(self, iv, blocks):
        return Cipher(self._aes, modes.CBC(iv)).encryptor().update(blocks)

    def decrypt(self, block):
        return Cipher(self._aes, modes.ECB()).decryptor().update(block)


def in_chip(material):
    return ModesKey(SOFTWARE, lambda: nullcontext(Chip(material)))


def test_nists_cmac_vectors(corpus):
    for row in json.loads((corpus / "vectors" / "cmac.json").read_text())["vectors"]:
        assert (
            in_chip(bytes.fromhex(row["key"])).cmac(bytes.fromhex(row["message"])).hex() == row["mac"].lower()
        )


@given(st.binary(min_size=16, max_size=16), st.sampled_from([0, 1, 15, 16, 17, 32, 511, 512, 513, 4095]))
def test_cmac_equals_openssls(material, length):
    data = bytes(n % 251 for n in range(length))
    assert in_chip(material).cmac(data) == SOFTWARE.import_key(material, Use.MAC).cmac(data)


def test_wrap_and_unwrap_equal_rfc_3394():
    assert in_chip(KEY).wrap(SOFTWARE.import_key(INNER, Use.MAC)) == WRAPPED
    assert in_chip(KEY).unwrap(WRAPPED, Use.MAC).export() == INNER


def test_no_damaged_key_is_unwrapped():
    flipped = [(int.from_bytes(WRAPPED) ^ 1 << bit).to_bytes(24) for bit in range(192)]
    for damaged in (*flipped, WRAPPED[:-1], WRAPPED + bytes(8), b""):
        with pytest.raises(HsmError):
            in_chip(KEY).unwrap(damaged, Use.MAC)
