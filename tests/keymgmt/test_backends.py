import json
from contextlib import closing
from unittest.mock import Mock

import pytest

import keymgmt
from dbc.errors import InputError
from keymgmt import HsmError, Use
from keymgmt.hsm.backends import open_hsm
from keymgmt.hsm.contract import RULES
from tests.support import KEY, ROOT


@pytest.fixture(params=["cryptography", "pycryptodome", "pkcs11", "sealed"])
def hsm(request, tmp_path):
    options = request.getfixturevalue("token")() if request.param == "pkcs11" else {"board_secret": "fuses"}
    if request.param == "sealed":
        request.getfixturevalue("plugins")
        (tmp_path / "fuses").write_text("board 1")
    with closing(open_hsm(request.param, options, tmp_path)) as opened:
        yield opened


@pytest.mark.parametrize("rule", RULES)
def test_contract(hsm, rule):
    assert rule(hsm) is None


def test_nist_vectors(hsm, corpus):
    def rows(name, *fields):
        vectors = json.loads((corpus / "vectors" / name).read_text())["vectors"]
        return [[bytes.fromhex(row[field]) for field in fields] for row in vectors]

    for material, text, mac in rows("cmac.json", "key", "message", "mac"):
        assert hsm.import_key(material, Use.MAC).cmac(text) == mac
    for material, nonce, associated, tag in rows("gmac.json", "key", "iv", "aad", "tag"):
        assert hsm.import_key(material, Use.AEAD).encrypt(nonce, associated, b"")[: len(tag)] == tag


def test_the_contract_catches_a_back_end_that_skips_the_tag(monkeypatch):
    monkeypatch.setattr("keymgmt.hsm.openssl.OpensslKey.decrypt", lambda *_: b"body")
    with pytest.raises(HsmError, match="wrong tag"):
        keymgmt.check_backend(open_hsm("cryptography"))


def test_the_example_back_end_is_short_and_unknown_ones_are_named():
    assert len((ROOT / "examples" / "plugins" / "sealed_hsm.py").read_text().splitlines()) < 80
    with pytest.raises(InputError, match="did you mean 'cryptography'"):
        open_hsm("cryptografy")


class TestPkcs11:
    def test_keys_cannot_be_read_and_an_ecus_cannot_be_wrapped(self, token):
        with (
            closing(open_hsm("pkcs11", token("service"))) as service,
            closing(open_hsm("pkcs11", token())) as ecu,
        ):
            ours, theirs = (
                h.load(r, Use.WRAP)
                for h, r in zip((service, ecu), service.store_shared(ecu, Use.WRAP), strict=True)
            )
            made = service.generate(Use.MAC)
            received = theirs.unwrap(ours.wrap(made), Use.MAC)
            assert made.cmac(b"x") == received.cmac(b"x")
            for key in (ours, theirs, made, received):
                with pytest.raises(HsmError, match="AttributeSensitive"):
                    key.export()
            with pytest.raises(HsmError, match="Unextractable"):
                theirs.wrap(received)

    def test_each_failure_is_named(self, token, tmp_path):
        (tmp_path / "pin").write_text("0000")
        for change, cause in (
            ({"module": "/no/such.so"}, "cannot load"),
            ({"token": "x"}, "not present"),
            ({"pin_file": str(tmp_path / "pin")}, "refused the PIN"),
        ):
            with pytest.raises(HsmError, match=cause):
                open_hsm("pkcs11", token() | change)

    def test_pkcs11_3s_answer_to_a_bad_tag_is_no_failure_of_the_token(self, token):
        from pkcs11 import PKCS11Error

        with closing(open_hsm("pkcs11", token())) as hsm:
            key = hsm.import_key(KEY, Use.AEAD)
            key.handle = Mock(wraps=key.handle, session=key.handle.session)
            key.handle.decrypt.side_effect = [
                PKCS11Error(f"Unmapped error code {n}") for n in ("0x35", "0x135")
            ]
            assert key.decrypt(bytes(12), b"", b"body", bytes(16)) is None
            with pytest.raises(HsmError, match="0x135"):
                key.decrypt(bytes(12), b"", b"body", bytes(16))

    def test_pin_from_a_systemd_credential(self, token, softhsm_folder, monkeypatch):
        monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(softhsm_folder))
        with closing(open_hsm("pkcs11", token() | {"pin_file": "", "pin_credential": "pin"})) as hsm:
            assert len(hsm.random(7)) == 7
            assert hsm.import_key(KEY, Use.MAC)
