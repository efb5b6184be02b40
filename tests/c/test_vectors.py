"""The modes that the library builds over the port's AES, on the standards' vectors."""

import ctypes
from random import Random

import pytest
from cryptography.hazmat.primitives.ciphers import algorithms
from cryptography.hazmat.primitives.kdf.kbkdf import KBKDFCMAC, CounterLocation, Mode
from cryptography.hazmat.primitives.keywrap import aes_key_wrap

from secoc_tools.firmware.folder import LIBRARY
from tests.c.build import HERE, WARNINGS, mbedtls_aes, run

pytestmark = pytest.mark.c

RFC_4493_KEY = "2b7e151628aed2a6abf7158809cf4f3c"
RFC_4493_TEXT = (
    "6bc1bee22e409f96e93d7e117393172aae2d8a571e03ac9c9eb76fac45af8e51"
    "30c81c46a35ce411e5fbc1191a0a52eff69f2445df4f9b17ad2b417be66c3710"
)
RFC_4493_TAGS = {
    0: "bb1d6929e95937287fa37d129b756746",
    16: "070a16b46b4d4144f79bdd9dd04a287c",
    40: "dfa66747de9ae63030ca32611497c827",
    64: "51f0bebf7e3b9d92fc49741779363cfe",
}


@pytest.fixture(scope="module", params=["openssl", "mbedtls", "psa"])
def modes(request, tmp_path_factory):
    """Calls a function of modes.c, and returns its 16 bytes, or None."""
    path = tmp_path_factory.mktemp("modes") / "modes.so"
    aes = {
        "openssl": lambda: [LIBRARY / "ports" / "aes_openssl.c", "-lcrypto"],
        "mbedtls": lambda: mbedtls_aes(LIBRARY),
        "psa": lambda: ["-DSECOC_PSA", LIBRARY / "ports" / "aes_psa.c", "-lmbedcrypto"],
    }[request.param]()
    folders = [
        f"-I{each}" for each in (HERE / "everything", *(LIBRARY / n for n in ("include", "src", "ports")))
    ]
    sources = HERE / "modes.c", LIBRARY / "src" / "crypto.c", LIBRARY / "src" / "bytes.c"
    run("gcc", *WARNINGS[:4], "-O2", "-shared", "-fPIC", *folders, *sources, *aes, "-o", path)
    library = ctypes.CDLL(str(path))

    def call(name, key, data):
        result = ctypes.create_string_buffer(16)
        return result.raw if getattr(library, name)(key, data, len(data), result) else None

    return call


@pytest.mark.parametrize(("length", "tag"), RFC_4493_TAGS.items())
def test_cmac_on_rfc_4493(modes, length, tag):
    assert modes("cmac", bytes.fromhex(RFC_4493_KEY), bytes.fromhex(RFC_4493_TEXT)[:length]).hex() == tag
    if length:
        assert (
            modes("pdu_cmac", bytes.fromhex(RFC_4493_KEY), bytes.fromhex(RFC_4493_TEXT)[:length]).hex() == tag
        )


def test_unwrap_on_rfc_3394(modes):
    wrapped = bytes.fromhex("1fa68b0a8112b447aef34bd8fb5a7b829d3e862371d2cfe5")
    assert modes("unwrap", bytes(range(16)), wrapped).hex() == "00112233445566778899aabbccddeeff"


def test_no_bit_of_a_wrapped_key_can_change(modes):
    wrapped = int.from_bytes(aes_key_wrap(bytes(16), bytes(16)))
    assert {modes("unwrap", bytes(16), (wrapped ^ 1 << bit).to_bytes(24)) for bit in range(192)} == {None}


@pytest.mark.parametrize("length", range(0, 50, 7))
def test_the_kdf_is_that_of_sp_800_108(modes, length):
    key, context = Random(length).randbytes(16), Random(1).randbytes(length)
    kdf = KBKDFCMAC(
        algorithms.AES, Mode.CounterMode, 16, 4, 4, CounterLocation.BeforeFixed, b"secoc work", context, None
    )
    assert modes("derive", key, context) == kdf.derive(key)
