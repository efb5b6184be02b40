"""Keys inside a PKCS#11 token. Device keys are token objects; session keys are session objects.

A token without CMAC or key wrap still holds the stored keys, and its session keys are in memory.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pkcs11 import Attribute, KeyType, Mechanism, ObjectClass, exceptions
from pkcs11.mechanisms import GCMParams

from dbc.errors import InputError, suggest
from keymgmt.hsm import KEY_BYTES, Hsm, HsmError, Key, KeyLostError, Use
from keymgmt.hsm.modes import BLOCK_BYTES, ModesKey, xor
from keymgmt.hsm.openssl import OpensslKey
from keymgmt.hsm.pkcs11_abilities import template
from keymgmt.hsm.pkcs11_token import Token
from keymgmt.hsm.pkcs11_transport import transport
from keymgmt.storage.secret_files import read_secret

T = TypeVar("T")

_OPTIONS = ("module", "token", "pin_file", "pin_credential")
_BAD_TAG = (exceptions.EncryptedDataInvalid, exceptions.GeneralError, exceptions.SignatureInvalid)
_AEAD_DECRYPT_FAILED = "code 0x35"  # PKCS#11 3.0's bad tag, which python-pkcs11 gives only as a number
_MODES = "aes:"  # begins the record of a key that is plain AES to its token
_AES = {Attribute.CLASS: ObjectClass.SECRET_KEY, Attribute.KEY_TYPE: KeyType.AES}


class Pkcs11Hsm(Hsm):
    def __init__(self, options: Mapping[str, Any], folder: Path) -> None:
        super().__init__(options, folder)
        if unknown := options.keys() - set(_OPTIONS):
            name = min(unknown)
            raise InputError(f"unknown pkcs11 option {name!r}{suggest(name, _OPTIONS)}")
        module, label, file, credential = (str(options.get(name, "")) for name in _OPTIONS)
        pin = read_secret(folder, file, credential)
        if not (module and label and pin):
            raise InputError("pkcs11 needs the options module, token, and pin_file or pin_credential")
        self.token = Token.acquire(str((folder / module).resolve()) if "/" in module else module, label, pin)
        self.volatile: set[Pkcs11Key] = set()

    def import_key(self, material: bytes, use: Use) -> Key:
        if not self.token.abilities.holds_session_keys:
            return OpensslKey(material)
        attributes = _AES | template(use, wrappable=True) | {Attribute.VALUE: material}
        return self.token.call("importing a key", lambda s: Pkcs11Key(self, s.create_object(attributes)))

    def generate(self, use: Use) -> Pkcs11Key | None:
        if not self.token.abilities.makes_keys:
            return None
        attributes = template(use, wrappable=True)
        return self.token.call(
            "generating a key (CKM_AES_KEY_GEN)",
            lambda s: Pkcs11Key(self, s.generate_key(KeyType.AES, 8 * KEY_BYTES, template=attributes)),
        )

    def random(self, count: int) -> bytes:
        return bytes(self.token.call("drawing random bytes", lambda s: s.generate_random(8 * count)))

    def store(self, material: bytes, use: Use) -> str:
        abilities, key_id = self.token.abilities, os.urandom(16).hex()
        modes = abilities.needs_modes(use)
        if modes and not (abilities.cbc or abilities.ecb):
            raise HsmError(
                f"token {self.token.label!r} has neither CKM_AES_CMAC with CKM_AES_KEY_WRAP, "
                "nor CKM_AES_CBC or CKM_AES_ECB; use another token"
            )

        def create(session: Any) -> None:
            try:
                session.create_object(
                    _AES | template(use, key_id=key_id, modes=modes) | {Attribute.VALUE: material}
                )
            except (exceptions.AttributeValueInvalid, exceptions.FunctionNotSupported):
                raise HsmError(
                    f'token {self.token.label!r} takes no AES key; if it is a TPM, set backend = "tpm"'
                ) from None

        self.token.call("storing a key", create)
        return _MODES + key_id if modes else key_id

    def store_shared(self, peer: Hsm, use: Use) -> tuple[str, str]:
        if not (isinstance(peer, Pkcs11Hsm) and self.transports and peer.transports):
            return super().store_shared(peer, use)
        key = self.generate(use)
        if key is None:
            return super().store_shared(peer, use)
        try:
            return self._receive(key, use), peer._receive(key, use)
        finally:
            key.destroy()

    @property
    def transports(self) -> bool:
        """Whether a device key can reach it from another token without passing through memory."""
        return self.token.abilities.holds_session_keys and self.token.abilities.rsa_transport

    def _receive(self, key: Pkcs11Key, use: Use) -> str:
        record = transport(self.token, use, key.wrapped_for)
        # SoftHSM overlooks another process's new object for good, unless it looks before its own next write.
        Pkcs11Key(self, None, record).call("a key that has just been moved", lambda handle: None)
        return record

    def load(self, record: str, use: Use) -> Key:
        key = Pkcs11Key(self, None, record.removeprefix(_MODES))
        return ModesKey(self, lambda: nullcontext(_TokenAes(key, self.token))) if _MODES in record else key

    def erase(self, record: str) -> None:
        key_id = bytes.fromhex(record.removeprefix(_MODES))

        def destroy(session: Any) -> None:
            for handle in list(session.get_objects({Attribute.ID: key_id})):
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
        return bytes(self.call("CKM_AES_CMAC", lambda key: key.sign(data, mechanism=Mechanism.AES_CMAC)))

    def encrypt(self, nonce: bytes, associated: bytes, plaintext: bytes) -> bytes:
        gcm = {"mechanism": Mechanism.AES_GCM, "mechanism_param": GCMParams(nonce, associated or None)}
        return bytes(self.call("CKM_AES_GCM", lambda key: key.encrypt(plaintext, **gcm)))

    def decrypt(self, nonce: bytes, associated: bytes, ciphertext: bytes, tag: bytes) -> bytes | None:
        parameters = GCMParams(nonce, associated or None, 8 * len(tag))

        def attempt(key: Any) -> bytes | None:
            try:
                return bytes(
                    key.decrypt(ciphertext + tag, mechanism=Mechanism.AES_GCM, mechanism_param=parameters)
                )
            except exceptions.PKCS11Error as error:
                if isinstance(error, _BAD_TAG) or str(error).endswith(_AEAD_DECRYPT_FAILED):
                    return None
                raise

        return self.call("CKM_AES_GCM", attempt)

    def wrap(self, key: Key) -> bytes:
        assert isinstance(key, Pkcs11Key)

        def under_this(inner: Any) -> bytes:
            return bytes(self._live(inner.session).wrap_key(inner, mechanism=Mechanism.AES_KEY_WRAP))

        return key.call("CKM_AES_KEY_WRAP", under_this)

    def unwrap(self, wrapped: bytes, use: Use, *, exportable: bool = False) -> Key:
        how = {"mechanism": Mechanism.AES_KEY_WRAP, "template": template(use, exportable=exportable)}
        return self.call(
            "CKM_AES_KEY_WRAP",
            lambda key: Pkcs11Key(
                self._hsm, key.unwrap_key(ObjectClass.SECRET_KEY, KeyType.AES, wrapped, **how)
            ),
        )

    def wrapped_for(self, public_key: dict[Attribute, Any]) -> bytes:
        def wrap(key: Any) -> bytes:
            public = key.session.create_object(public_key)
            try:
                return bytes(public.wrap_key(key, mechanism=Mechanism.RSA_PKCS_OAEP))
            finally:
                public.destroy()

        return self.call("CKM_RSA_PKCS_OAEP", wrap)

    def export(self) -> bytes:
        return bytes(self.call("reading a key's value", lambda key: key[Attribute.VALUE]))

    def destroy(self) -> None:
        with self._hsm.token.lock, suppress(exceptions.PKCS11Error):
            if self in self._hsm.volatile:
                self._hsm.volatile.remove(self)
                handle, self.handle = self.handle, None
                if handle.session is self._hsm.token.session:
                    handle.destroy()

    def call(self, what: str, work: Callable[[Any], T]) -> T:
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


class _TokenAes(NamedTuple):
    key: Pkcs11Key
    token: Token

    def encrypt(self, iv: bytes, blocks: bytes) -> bytes:
        if self.token.abilities.cbc:
            return self._run("encrypt", blocks, iv)
        result = iv
        for start in range(0, len(blocks), BLOCK_BYTES):
            result += self._run("encrypt", xor(blocks[start : start + BLOCK_BYTES], result[-BLOCK_BYTES:]))
        return result[BLOCK_BYTES:]

    def decrypt(self, block: bytes) -> bytes:
        return self._run("decrypt", block, bytes(BLOCK_BYTES) if self.token.abilities.cbc else None)

    def _run(self, direction: str, data: bytes, iv: bytes | None = None) -> bytes:
        mechanism = Mechanism.AES_CBC if iv else Mechanism.AES_ECB
        how = {"mechanism": mechanism, "mechanism_param": iv}
        return bytes(self.key.call(f"CKM_{mechanism.name}", lambda key: getattr(key, direction)(data, **how)))
