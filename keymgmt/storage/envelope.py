"""The file format of key stores and counters: versioned, checked, owner-only, optionally encrypted."""

import hashlib
import json
import os
import shlex
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from dbc.errors import InputError, check_limit
from dbc.files import read_text, write_bytes
from dbc.limits import MAX_STORE_BYTES

FORMAT = 2  # the newest; a file has the oldest format that can hold it
_PASSPHRASES = 64

T = TypeVar("T")


class DamagedError(InputError):
    pass


class _Envelope(msgspec.Struct, omit_defaults=True):
    format: int
    content: Any = None
    sha256: str = ""
    salt: bytes = b""
    nonce: bytes = b""
    encrypted: bytes = b""


class _Version(msgspec.Struct):
    format: int


def read(path: Path, kind: type[T]) -> T:
    return decode(path, read_file(path), kind)[0]


def write(path: Path, content: object) -> None:
    write_file(path, encode(content))


def read_file(path: Path) -> str:
    text = read_text(path, MAX_STORE_BYTES)
    if path.stat().st_mode & 0o077:
        raise InputError(f"{path}: others have access to it; run `chmod 600 {shlex.quote(str(path))}`")
    return text


def write_file(path: Path, encoded: bytes) -> None:
    check_limit(path, len(encoded), MAX_STORE_BYTES, "bytes")  # or it could not be read again
    write_bytes(path, encoded, mode=0o600)


def decode(path: Path, text: str, kind: type[T], passphrase: str | None = None) -> tuple[T, bool]:
    """The content, and whether it was encrypted."""
    damaged = DamagedError(f"{path}: damaged; restore it, or key this node anew (docs/keys.md)")
    try:
        if (number := msgspec.json.decode(text, type=_Version).format) not in range(1, FORMAT + 1):
            raise InputError(
                f"{path}: has format {number}, and this secoc reads 1 to {FORMAT}; upgrade secoc"
            )
        envelope = msgspec.json.decode(text, type=_Envelope)
        if not envelope.encrypted:
            if envelope.sha256 != _digest(envelope.content):
                raise damaged
            return msgspec.convert(envelope.content, kind, str_keys=True), False
        if passphrase is None:
            raise InputError(f"{path}: encrypted; set passphrase_file or passphrase_credential under [hsm]")
        if len(envelope.nonce) != 12:
            raise damaged
        content = _cipher(passphrase, envelope.salt).decrypt(envelope.nonce, envelope.encrypted, None)
        return msgspec.json.decode(content, type=kind), True
    except InvalidTag:
        raise InputError(
            f"{path}: the passphrase is wrong, or the file is damaged; check the one, or restore the other"
        ) from None
    except (msgspec.DecodeError, RecursionError):  # its text could quote a key
        raise damaged from None


def encode(content: object, passphrase: str | None = None, number: int = 1) -> bytes:
    if passphrase is None:
        plain = msgspec.to_builtins(content, str_keys=True)
        envelope = _Envelope(number, plain, _digest(plain))
    else:
        salt, nonce = _salt(passphrase), os.urandom(12)
        encrypted = _cipher(passphrase, salt).encrypt(nonce, msgspec.json.encode(content), None)
        envelope = _Envelope(number, salt=salt, nonce=nonce, encrypted=encrypted)
    return msgspec.json.format(msgspec.json.encode(envelope)) + b"\n"


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@lru_cache(maxsize=_PASSPHRASES)
def _salt(passphrase: str) -> bytes:
    """One for a process, since scrypt takes a tenth of a second. Every write has a nonce of its own."""
    return os.urandom(16)


@lru_cache(maxsize=_PASSPHRASES)
def _cipher(passphrase: str, salt: bytes) -> AESGCM:
    return AESGCM(
        hashlib.scrypt(passphrase.encode(), salt=salt, n=1 << 15, r=8, p=1, maxmem=1 << 26, dklen=32)
    )
