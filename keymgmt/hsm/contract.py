"""What every back end must do, checked against published vectors."""

from collections.abc import Callable

from keymgmt.hsm import Hsm, HsmError, Use

_hex = bytes.fromhex

# RFC 4493, example 3
_CMAC_KEY = _hex("2b7e151628aed2a6abf7158809cf4f3c")
_CMAC_TEXT = _hex("6bc1bee22e409f96e93d7e117393172aae2d8a571e03ac9c9eb76fac45af8e5130c81c46a35ce411")
_CMAC_TAG = _hex("dfa66747de9ae63030ca32611497c827")
# RFC 3394, section 4.1
_KEK = _hex("000102030405060708090a0b0c0d0e0f")
_INNER = _hex("00112233445566778899aabbccddeeff")
_WRAPPED = _hex("1fa68b0a8112b447aef34bd8fb5a7b829d3e862371d2cfe5")
# McGrew and Viega, "The Galois/Counter Mode of Operation", test cases 1 and 2: all inputs zero
_GCM_EMPTY = _hex("58e2fccefa7e3061367f1d57a4e7455a")
_GCM_BLOCK = _hex("0388dace60b6a392f328c2b971b2fe78ab6e47d42cec13bdf53a67b21257bddf")


def _expect(holds: bool, rule: str) -> None:
    if not holds:
        raise HsmError(f"the back end breaks the contract: {rule}")


def cmac_equals_rfc_4493(hsm: Hsm) -> None:
    key = hsm.import_key(_CMAC_KEY, Use.MAC)
    _expect(key.cmac(_CMAC_TEXT) == key.cmac(_CMAC_TEXT) == _CMAC_TAG, "cmac must equal RFC 4493, each time")
    key.destroy()


def gcm_equals_its_vectors(hsm: Hsm) -> None:
    key = hsm.import_key(bytes(16), Use.AEAD)
    _expect(key.encrypt(bytes(12), b"", b"") == _GCM_EMPTY, "encrypt with no plaintext must be GMAC")
    _expect(key.encrypt(bytes(12), b"", bytes(16)) == _GCM_BLOCK, "encrypt must give ciphertext and tag")
    key.destroy()


def gcm_checks_short_tags(hsm: Hsm) -> None:
    key, nonce = hsm.import_key(_KEK, Use.AEAD), bytes(12)
    sealed = key.encrypt(nonce, b"head", b"body")
    for tag in (sealed[4:16], sealed[4:18], sealed[4:]):
        wrong = tag[:-1] + bytes([tag[-1] ^ 1])
        _expect(key.decrypt(nonce, b"head", sealed[:4], wrong) is None, "decrypt must refuse a wrong tag")
        _expect(key.decrypt(nonce, b"hear", sealed[:4], tag) is None, "decrypt must cover associated data")
        _expect(key.decrypt(nonce, b"head", sealed[:4], tag) == b"body", "decrypt must take 12 to 16 bytes")
    key.destroy()


def wrap_equals_rfc_3394(hsm: Hsm) -> None:
    kek, inner = hsm.import_key(_KEK, Use.WRAP), hsm.import_key(_INNER, Use.MAC)
    _expect(kek.wrap(inner) == _WRAPPED, "wrap must equal RFC 3394")
    unwrapped = kek.unwrap(_WRAPPED, Use.MAC)
    _expect(unwrapped.cmac(b"text") == inner.cmac(b"text"), "unwrap must undo wrap")
    try:
        kek.unwrap(bytes(len(_WRAPPED)), Use.MAC)
    except HsmError:
        return
    finally:
        for key in (kek, inner, unwrapped):
            key.destroy()
    _expect(False, "unwrap must raise HsmError on damaged input")


def stored_keys_come_back(hsm: Hsm) -> None:
    record = hsm.store(_CMAC_KEY, Use.MAC)
    _expect(hsm.load(record, Use.MAC).cmac(_CMAC_TEXT) == _CMAC_TAG, "load must give the stored key")
    shared = hsm.store_shared(hsm, Use.MAC)
    ours, theirs = (hsm.load(each, Use.MAC).cmac(_CMAC_TEXT) for each in shared)
    _expect(ours == theirs != _CMAC_TAG, "store_shared must give both sides one new key")
    for each in (record, *shared):
        hsm.erase(each)


def generated_keys_differ_and_can_be_wrapped(hsm: Hsm) -> None:
    if (first := hsm.generate(Use.MAC | Use.WRAP)) and (second := hsm.generate(Use.MAC | Use.WRAP)):
        copy = first.unwrap(first.wrap(second), Use.MAC)
        _expect(
            first.cmac(b"text") != second.cmac(b"text") == copy.cmac(b"text"), "generate must make new keys"
        )
        for key in (first, second, copy):
            key.destroy()


def keys_do_not_print(hsm: Hsm) -> None:
    key = hsm.import_key(_CMAC_KEY, Use.MAC)
    shown = f"{key} {key!r} {hsm!r}".lower()
    _expect(_CMAC_KEY.hex() not in shown and repr(_CMAC_KEY).lower() not in shown, "a key must not print")
    key.destroy()


RULES: tuple[Callable[[Hsm], None], ...] = (
    cmac_equals_rfc_4493,
    gcm_equals_its_vectors,
    gcm_checks_short_tags,
    wrap_equals_rfc_3394,
    stored_keys_come_back,
    generated_keys_differ_and_can_be_wrapped,
    keys_do_not_print,
)
