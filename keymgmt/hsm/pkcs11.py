"""Keys inside a PKCS#11 token. Device keys are token objects; session keys are session objects."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pkcs11 import Attribute, KeyType, Mechanism, MechanismFlag, ObjectClass, exceptions
from pkcs11.mechanisms import GCMParams

from dbc.errors import InputError, suggest
from keymgmt.hsm import KEY_BYTES, Hsm, HsmError, Key, KeyLostError, Use
from keymgmt.hsm.pkcs11_token import Token
from keymgmt.storage.secret_files import read_secret

T = TypeVar("T")

_OPTIONS = ("module", "token", "pin_file", "pin_credential")
_BAD_TAG = (exceptions.EncryptedDataInvalid, exceptions.GeneralError, exceptions.SignatureInvalid)
_AES = {Attribute.CLASS: ObjectClass.SECRET_KEY, Attribute.KEY_TYPE: KeyType.AES}


def _template(use: Use, *, wrappable: bool = False, exportable: bool = False, record: str = "") -> Any:
    return {
        Attribute.TOKEN: bool(record),
        Attribute.ID: bytes.fromhex(record),
        Attribute.LABEL: "secoc",
        Attribute.PRIVATE: True,
        Attribute.SENSITIVE: not exportable,
        Attribute.EXTRACTABLE: wrappable or exportable,
        Attribute.SIGN: Use.MAC in use,
        Attribute.VERIFY: False,
        Attribute.ENCRYPT: Use.AEAD in use,
        Attribute.DECRYPT: Use.AEAD in use,
        Attribute.WRAP: Use.WRAP in use,
        Attribute.UNWRAP: Use.WRAP in use,
    }


class Pkcs11Hsm(Hsm):
    def __init__(self, options: Mapping[str, Any], folder: Path) -> None:
        super().__init__(options, folder)
        for name in options.keys() - set(_OPTIONS):
            raise InputError(f"unknown pkcs11 option {name!r}{suggest(name, _OPTIONS)}")
        module, label, file, credential = (str(options.get(name, "")) for name in _OPTIONS)
        pin = read_secret(folder, file, credential)
        if not (module and label and pin):
            raise InputError("pkcs11 needs the options module, token, and pin_file or pin_credential")
        self.token = Token.acquire(str((folder / module).resolve()) if "/" in module else module, label, pin)
        self.volatile: set[Pkcs11Key] = set()

    def import_key(self, material: bytes, use: Use) -> Key:
        template = _AES | _template(use, wrappable=True) | {Attribute.VALUE: material}
        return self.token.call("importing a key", lambda s: Pkcs11Key(self, s.create_object(template)))

    def generate(self, use: Use) -> Pkcs11Key:
        template = _template(use, wrappable=True)
        return self.token.call(
            "generating a key (CKM_AES_KEY_GEN)",
            lambda s: Pkcs11Key(self, s.generate_key(KeyType.AES, 8 * KEY_BYTES, template=template)),
        )

    def random(self, count: int) -> bytes:
        return bytes(self.token.call("drawing random bytes", lambda s: s.generate_random(8 * count)))

    def store(self, material: bytes, use: Use) -> str:
        record = os.urandom(16).hex()
        template = _AES | _template(use, record=record) | {Attribute.VALUE: material}
        self.token.call("storing a key", lambda session: session.create_object(template))
        return record

    def store_shared(self, peer: Hsm, use: Use) -> tuple[str, str]:
        if not isinstance(peer, Pkcs11Hsm):
            return super().store_shared(peer, use)
        key = self.generate(use)
        try:
            return self._receive(key, use), peer._receive(key, use)
        finally:
            key.destroy()

    def _receive(self, key: Pkcs11Key, use: Use) -> str:
        """Bring a key from any token under a one-off RSA key, so that it never passes through memory."""
        record, oaep = os.urandom(16).hex(), Mechanism.RSA_PKCS_OAEP

        def transport(session: Any) -> None:
            wrapping = MechanismFlag.WRAP | MechanismFlag.UNWRAP
            made = list(session.generate_keypair(KeyType.RSA, 2048, capabilities=wrapping))
            try:
                public, private = made
                template = {name: public[name] for name in (Attribute.MODULUS, Attribute.PUBLIC_EXPONENT)}
                template |= {Attribute.CLASS: ObjectClass.PUBLIC_KEY, Attribute.KEY_TYPE: KeyType.RSA}
                made.append(key.handle.session.create_object(template | {Attribute.WRAP: True}))
                wrapped = made[-1].wrap_key(key.handle, mechanism=oaep)
                kept = _template(use, record=record)
                private.unwrap_key(
                    ObjectClass.SECRET_KEY, KeyType.AES, wrapped, mechanism=oaep, template=kept
                )
            finally:
                for handle in made:
                    handle.destroy()

        self.token.call("moving a device key (CKM_RSA_PKCS_OAEP)", transport)
        return record

    def load(self, record: str, use: Use) -> Key:
        return Pkcs11Key(self, None, record)

    def erase(self, record: str) -> None:
        def destroy(session: Any) -> None:
            for handle in list(session.get_objects({Attribute.ID: bytes.fromhex(record)})):
                handle.destroy()

        self.token.call("erasing a key", destroy)

    def close(self) -> None:
        for key in list(self.volatile):
            key.destroy()
        self.token.release()


class Pkcs11Key(Key):
    def __init__(self, hsm: Pkcs11Hsm, handle: Any, record: str = "") -> None:
        self._hsm, self.handle, self._record = hsm, handle, record
        if not record:
            hsm.volatile.add(self)

    def cmac(self, data: bytes) -> bytes:
        # Tokens refuse to verify a truncated MAC, so callers sign and compare.
        return bytes(self._call("CKM_AES_CMAC", lambda key: key.sign(data, mechanism=Mechanism.AES_CMAC)))

    def encrypt(self, nonce: bytes, associated: bytes, plaintext: bytes) -> bytes:
        gcm = {"mechanism": Mechanism.AES_GCM, "mechanism_param": GCMParams(nonce, associated or None)}
        return bytes(self._call("CKM_AES_GCM", lambda key: key.encrypt(plaintext, **gcm)))

    def decrypt(self, nonce: bytes, associated: bytes, ciphertext: bytes, tag: bytes) -> bytes | None:
        parameters = GCMParams(nonce, associated or None, 8 * len(tag))

        def attempt(key: Any) -> bytes | None:
            with suppress(*_BAD_TAG):
                return bytes(
                    key.decrypt(ciphertext + tag, mechanism=Mechanism.AES_GCM, mechanism_param=parameters)
                )
            return None

        return self._call("CKM_AES_GCM", attempt)

    def wrap(self, key: Key) -> bytes:
        assert isinstance(key, Pkcs11Key)

        def under_this(inner: Any) -> bytes:
            return bytes(self._live(inner.session).wrap_key(inner, mechanism=Mechanism.AES_KEY_WRAP))

        return key._call("CKM_AES_KEY_WRAP", under_this)

    def unwrap(self, wrapped: bytes, use: Use, *, exportable: bool = False) -> Key:
        how = {"mechanism": Mechanism.AES_KEY_WRAP, "template": _template(use, exportable=exportable)}
        return self._call(
            "CKM_AES_KEY_WRAP",
            lambda key: Pkcs11Key(
                self._hsm, key.unwrap_key(ObjectClass.SECRET_KEY, KeyType.AES, wrapped, **how)
            ),
        )

    def export(self) -> bytes:
        return bytes(self._call("reading a key's value", lambda key: key[Attribute.VALUE]))

    def destroy(self) -> None:
        with Token.lock, suppress(exceptions.PKCS11Error):
            if self in self._hsm.volatile:
                self._hsm.volatile.remove(self)
                handle, self.handle = self.handle, None
                if handle.session is self._hsm.token.session:
                    handle.destroy()

    def _call(self, what: str, work: Callable[[Any], T]) -> T:
        return self._hsm.token.call(f"using {what}", lambda session: work(self._live(session)))

    def _live(self, session: Any) -> Any:
        """A handle from an earlier session may by now mean another key."""
        if self.handle is None or self.handle.session is not session:
            if not self._record:
                raise KeyLostError(f"token {self._hsm.token.label!r} no longer holds the session keys")
            try:
                self.handle = session.get_key(ObjectClass.SECRET_KEY, id=bytes.fromhex(self._record))
            except (exceptions.NoSuchKey, exceptions.MultipleObjectsReturned):
                if not list(session.get_objects({Attribute.TOKEN: True, Attribute.LABEL: "secoc"})):
                    raise exceptions.DeviceRemoved from None  # some modules show a lost token as empty
                text = f"token {self._hsm.token.label!r} lacks a key that the store names; key it anew"
                raise HsmError(text) from None
        return self.handle
